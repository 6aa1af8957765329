"""When a key will have room, as starts use it up. It goes on from where read.lua found the key.

The first three classes have the arithmetic of window.lua, bucket.lua and calendar.lua, for times that have yet to come.
"""

import math
import re
from bisect import insort
from collections import deque

from msgspec.structs import replace

from ..._guards.rate.claim import Rule
from ..records import NEVER, Claim, KeyState, QuotaState

_EPSILON = 1e-9


class _Window:
    def __init__(self, quota: QuotaState | None, is_late: bool) -> None:
        """Starts that were not read came between the last that was and the newest. ``is_late`` says which to take."""
        self._starts = deque[tuple[float, float]](quota.starts if quota else ())
        self._used = quota.used if quota else 0
        unread = quota.used - quota.latest - sum(n for _, n in self._starts) if quota and self._starts else 0
        self.is_guess = unread > 0.5
        if quota and self.is_guess:
            self._starts.append((quota.time if is_late else self._starts[-1][0], unread))
        if quota:
            self._starts.append((quota.time, quota.latest))

    def room_at(self, rule: Rule, wanted: float, at: float) -> float:
        span, windows = rule.period + rule.margin, max(0, math.ceil(wanted / rule.count - _EPSILON) - 1)
        excess = self._used + wanted - (windows + 1) * rule.count
        for time, amount in self._starts:
            if excess <= _EPSILON:
                break
            at, excess = max(at, time + span), excess - amount
        return at + windows * span

    def take(self, rule: Rule, amount: float, at: float) -> None:
        while self._starts and self._starts[0][0] + rule.period + rule.margin <= at:
            self._used -= self._starts.popleft()[1]
        self._starts.append((at, min(amount, rule.count)))
        self._used += min(amount, rule.count)


class _Bucket:
    def __init__(self, quota: QuotaState | None, now: int) -> None:
        self._level: float = quota.used if quota else 0
        self._time: float = max(quota.time, now) if quota else now

    def _level_at(self, rule: Rule, at: float) -> float:
        return max(0, self._level - max(0, at - self._time) * rule.count / rule.period)

    def room_at(self, rule: Rule, wanted: float, at: float) -> float:
        excess = self._level_at(rule, at) + wanted - (rule.burst or 0)
        return math.ceil(max(at, self._time) + excess * rule.period / rule.count) if excess > 1e-6 else at

    def take(self, rule: Rule, amount: float, at: float) -> None:
        # One that has all but run empty starts to leak again a margin later.
        lag = rule.margin if self._time + self._level * rule.period / rule.count <= at + rule.margin else 0
        self._level, self._time = min(self._level_at(rule, at) + amount, rule.capacity), max(at + lag, self._time)


class _Calendar:
    def __init__(self, quota: QuotaState | None, now: int, resets: tuple[int, int, int]) -> None:
        self._used = quota.used if quota else 0
        self._reset: float = now + quota.resets_in if quota and quota.resets_in else resets[1]

    def _at(self, rule: Rule, at: float) -> tuple[float, float]:
        """What is used by then, and when the next reset comes."""
        if at < self._reset:
            return self._used, self._reset
        return 0, self._reset + ((at - self._reset) // rule.period + 1) * rule.period

    def room_at(self, rule: Rule, wanted: float, at: float) -> float:
        used, reset = self._at(rule, at)
        resets = math.ceil((used + wanted) / rule.count - _EPSILON) - 1
        return reset + (resets - 1) * rule.period if resets > 0 else at

    def take(self, rule: Rule, amount: float, at: float) -> None:
        used, self._reset = self._at(rule, at)
        self._used = min(used + amount, rule.count)


class Room:
    """``unknown`` is how long it takes whatever cannot be known to last, such as a run or an outage.

    ``pace`` scales the time for which a lock has lately been held.
    """

    def __init__(self, state: KeyState, unknown: float, pace: float = 1) -> None:
        self._state, self._unknown = state, unknown
        #: What was not known, once that has mattered.
        self.doubt: str | None = None
        self._counters: dict[tuple[str, bool], _Window | _Bucket | _Calendar] = {}
        self._left = [each.left for each in state.observed]
        #: When each holder ends, and whether any of that is a guess.
        self._ends: list[float] = []
        self._is_guess = state.hold_time is None
        # Sums of such fractions are exact, so a tie stays a tie.
        self._hold_time = unknown if state.hold_time is None else round(state.hold_time * pace * 256) / 256
        self._probed_at: float | None = state.now if state.holders else None
        if state.holders:
            sinces = [lease.since for lease in state.leases]
            self._ends = sorted(map(self._end_of, (sinces + [state.now] * state.holders)[: state.holders]))

    def _end_of(self, since: float) -> float:
        """A holder that has taken far longer than those before it may go on for any time."""
        now, hold_time = self._state.now, self._state.hold_time
        if hold_time is not None and now - since < 2 * hold_time + 1000:
            return max(since + self._hold_time, now)
        self._is_guess = True
        return max(since, now) + self._unknown

    def start_of(self, claim: Claim, at: float, place: float = 1) -> float:
        """When the last of so many with this claim can start, if none does before ``at``."""
        at = max(at, self._state.paused_until)
        for ends in sorted(each.ends for each in self._state.overrides if at < each.ends < NEVER):
            if self._start_of(claim, at, place) < ends:
                break
            # Some may start before the override ends, and the rest go on under the next limits.
            started, late = 0, int(place)
            while late - started > 1:
                middle = (started + late) // 2
                started, late = (middle, late) if self._start_of(claim, at, middle) < ends else (started, middle)
            if started and claim.rules and place > 2:
                self.take(claim, self._start_of(claim, at, started), started)
            at, place = ends, place - started
        return self._start_of(claim, at, place)

    def _start_of(self, claim: Claim, at: float, place: float) -> float:
        if claim.kind == "lock":
            return self._lock_free_at(claim, at, place)
        if claim.kind == "circuit":
            return self._circuit_closes_at(claim, at, place)
        start = at
        for rule in claim.rules:
            in_force = self._in_force(rule, at) if self._state.overrides else rule
            counter, fits = self._counter(in_force, in_force is rule), rule.cost <= in_force.capacity
            start = max(start, counter.room_at(in_force, rule.cost * place, at) if fits else NEVER)
        for each, left in zip(self._state.observed, self._left, strict=True):
            ends = self._state.now + each.resets_in
            if any(rule.id == each.rule and rule.cost * place > left for rule in claim.rules):
                self.doubt = "the service behind {} has yet to say how much it allows next"
                start = max(start, ends + self._unknown)
        if start > at and not claim.waits:
            self.doubt = "the quota {} may turn it away"
            return start + NEVER * (self._unknown >= NEVER)
        return start

    def _lock_free_at(self, claim: Claim, at: float, place: float) -> float:
        limits = (each.limit for each in self._state.overrides if each.ends > at)
        if not (limit := next(limits, None) or claim.limit):
            return max(at, NEVER)
        rounds, index = divmod(int(place) - 1, limit)
        index += len(self._ends) - limit
        if self._is_guess and (rounds or index >= 0):
            self.doubt = "it is not known for how long {} will be held"
        return max(at, self._ends[index] if index >= 0 else at) + rounds * self._hold_time

    def _circuit_closes_at(self, claim: Claim, at: float, place: float) -> float:
        state = self._state
        if state.open_until is not None and not state.holders and (claim.failed or not state.doubtful):
            at = max(at, state.open_until)
        if (state.open_until is not None or state.restart_limit) and (self._probed_at or place > 1):
            self.doubt = "the circuit {} " + ("is restarting" if state.restart_limit else "may stay open")
            return max(at, (self._probed_at or at) + self._unknown)
        return at

    def take(self, claim: Claim, at: float, count: int = 1) -> None:
        self._probed_at = self._probed_at or at
        if claim.kind == "lock":
            insort(self._ends, at + self._hold_time)
        for rule in claim.rules:
            self._counter(rule, True).take(rule, rule.cost * count, at)
            if (in_force := self._in_force(rule, at)) is not rule:
                self._counter(in_force, False).take(in_force, rule.cost * count, at)
            for index, each in enumerate(self._state.observed):
                if each.rule == rule.id and at < self._state.now + each.resets_in:
                    self._left[index] -= rule.cost * count

    def _counter(self, rule: Rule, is_original: bool) -> _Window | _Bucket | _Calendar:
        """The code's limit goes on counting under an override, as in overridden.lua."""
        if not (counter := self._counters.get((rule.id, is_original))):
            state = self._state
            quotas = state.code_quotas if is_original and state.overrides else state.quotas
            quota = next((each for each in quotas if each.id == rule.id), None)
            if rule.burst:
                counter = _Bucket(quota, state.now)
            else:
                counter = _Calendar(quota, state.now, rule.resets) if rule.resets else _Window(quota, self._unknown > 0)
            if isinstance(counter, _Window) and counter.is_guess:
                self.doubt = "only the oldest starts of {} were read"
            self._counters[rule.id, is_original] = counter
        return counter

    def _in_force(self, rule: Rule, at: float) -> Rule:
        """As overridden.lua has it."""
        for change in (change for each in self._state.overrides if each.ends > at for change in each.changes):
            key, start = re.sub(r"^([^:]*:[^:]*)~none$", r"\1:", self._state.key), change.start or ""
            is_its_key = key.startswith(start) if change.open_ended else key == start
            applies = rule.id == change.id and is_its_key if change.id else rule.period == change.old_period
            if applies and not (change.period and rule.resets):
                return replace(rule, count=change.count, period=change.period or rule.period)
        return rule
