"""When waiters will start, and in what order, if no more arrive.

A small backlog is read whole and played forward by the rules of the line. Of a large one, only the front of a line is
read. Some things cannot be known, such as how long a run will take. So it is worked out for several such lengths, from
none to for ever. Where the times differ, the earliest is only a time before which the waiter will not start. Where the
order differs too, that time counts only those that are sure to go first.
"""

import hashlib
import math
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property
from heapq import heappop, heappush
from operator import attrgetter
from statistics import fmean, pstdev
from typing import NamedTuple

from msgspec.structs import replace

from .._lines.claims import BROKER_LENGTH
from .._lines.totals import pairs, time_of_ticket
from .keys import name_of
from .operator import NEVER, Claim, KeyState, Operator, Waiter, name_in_order
from .room import Room

#: The largest backlog that is played forward, and how many looks at a waiter that may take.
_MOST_WAITERS, _MOST_LOOKS = 1000, 40_000
#: How many lanes or waiters of a long line are read. The rest are taken to be like those.
_SAMPLE = 50
#: So much is read only for a question about no more keys than these.
_FEW_KEYS = 10
#: As in pools.lua.
_GONE_AFTER, _BUSY_AFTER = 3000, 50
#: As in obstacles.lua.
_MOVES_WHEN_PASSED_OVER = 2
#: For each further playing: how long the unknown lasts, and by what part runs are longer than they have been. A wait
#: for one key lets others pass at the next, and a small difference can change who goes next.
_UNKNOWNS = (1, 0.05), (4000, -0.05), (NEVER, 0.05)
_THREADS = "it depends on when worker threads come free"
_OTHERS = "it depends on how others fare at their other keys"
_COSTS = "the messages that wait for {} differ in their costs"
_TURNS = "it depends on where its tenant's turn falls in the round"
_ticket = attrgetter("ticket")


class Outlook(NamedTuple):
    #: The earliest that it can start, which may be ``NEVER``.
    at: float
    #: Why it may start much later.
    doubt: str | None = None
    #: How many start before it, of those that need the key that holds it.
    ahead: int | None = None


def _agree(earliest: float, latest: float, now: int) -> bool:
    return latest - earliest <= max(1000, (earliest - now) / 10) or earliest >= NEVER


def _tenant_at(key: str, waiter: Waiter) -> str:
    """As in ranks.lua."""
    tenant = waiter.needs.tenant if waiter.needs.fair or not key.startswith("lock:") else None
    return "-" * 9 if tenant is None else tenant


def _band_at(key: str, waiter: Waiter) -> tuple[bool, int]:
    return waiter.needs.failed and key.startswith("circuit:"), waiter.priority


def _stored(tenant: str | None) -> str:
    is_none = tenant in (None, "-" * 9)
    return "-" * 9 if is_none else hashlib.sha1(str(tenant).encode(), usedforsecurity=False).hexdigest()[:9]


def _orders_of(waiter: Waiter) -> list[tuple[str, str | None]]:
    needs = waiter.needs
    return [(key, needs.tenant if needs.fair and not needs.ordered else None) for key in needs.orders]


def _rank_in_order(waiter: Waiter) -> tuple[int, int]:
    return 0 if waiter.needs.ordered else waiter.priority, waiter.ticket


class _Round:
    """The turns of one band at a key, as in turns.lua. A turn is a tag, and whether its tenant has had one."""

    def __init__(self, stored: dict[str, float], tenants: Iterable[str], last_tenant: str | None) -> None:
        stored = stored or {"c": 1, "1" + _stored(last_tenant): 1}
        self._clock, self._entry = stored.get("c", 1), stored.get("e", 0)
        self._turns = {
            tenant: (tag, mark == "1")
            for tenant in tenants
            for mark in "01"
            if (tag := stored.get(mark + _stored(tenant), 0)) >= self._clock
        }

    def turn_of(self, tenant: str) -> tuple[float, bool]:
        if self._turns.get(tenant, (0,))[0] < self._clock:
            self._turns[tenant] = max(self._clock, self._entry), False
        return self._turns[tenant]

    def charge(self, tenant: str, share: float) -> None:
        self._clock, is_regular = self.turn_of(tenant)
        self._turns[tenant] = round(self._clock + share, 9), True
        if not is_regular:
            later = [tag for tag, _ in self._turns.values() if tag > self._clock]
            self._entry = max(self._entry, min(later, default=0))


class _Play:
    """One playing of a backlog, as placing.lua would do it. ``starts`` has the waiters' times, in their order."""

    def __init__(self, forecast: "Forecast", waiters: list[Waiter], unknown: float = 0, skew: float = 0) -> None:
        self.starts: dict[str, float] = {}
        #: Those that start before anything unknown has mattered.
        self.unguessed: set[str] = set()
        self._has_guessed, self._skew = False, skew
        keys = sorted({key for waiter in waiters for key in waiter.keys})
        # Each lock has a pace of its own, so that no two come free at the same time.
        paces = {key: 1 + skew * number / len(keys) for number, key in enumerate(keys, 1)}
        self.rooms = {key: Room(forecast.states[key], unknown, pace) for key, pace in paces.items()}
        self._forecast, self._unknown, self._now = forecast, unknown, float(forecast.now)
        self._rounds = {
            (key, band): _Round(stored, tenants, forecast.states[key].last_tenant)
            for (key, band), (stored, tenants) in forecast.turns.items()
            if key in paces
        }
        #: A line has the first waiter of each of its lanes, and those that stand alone.
        self._lines: dict[str, dict[str, Waiter]] = defaultdict(dict)
        self._lanes: dict[str, list[Waiter]] = defaultdict(list)
        self._orders: dict[tuple[str, str | None], list[Waiter]] = defaultdict(list)
        #: By key: whose it is, and from when.
        self._bookings: dict[str, tuple[Waiter, float]] = {}
        #: Each has a time, and then a waiter's rank and name, or ``NEVER`` in place of a priority, and a key.
        self._timers: list[tuple[float, tuple[float, int], str]] = []
        self._waiters = {each.name: replace(each) for each in sorted(waiters, key=_ticket)}
        self._looks = 0
        for waiter in self._waiters.values():
            self._add(waiter)
        # Nobody looks at a quota's line before its timer, even if its first waiter is held elsewhere by now.
        self._timers = sorted(
            (max(at, forecast.line_times.get(name, 0)), rank, name) for at, rank, name in self._timers
        )
        while self._timers and self._looks < _MOST_LOOKS and (not unknown or self._now < NEVER):
            self._serve(*heappop(self._timers))
        #: For each waiter that started: how many did before it, of those that need the key that held it.
        self.ahead: dict[str, int] = {}
        started, by_name = Counter[str](), {each.name: each for each in waiters}
        for waiter in map(by_name.__getitem__, self.starts):
            self.ahead[waiter.name] = started[waiter.at or ""]
            started.update(waiter.keys)

    def _add(self, waiter: Waiter) -> None:
        """One that sleeps comes back as a newcomer. One whose quota is paused is out of its orders until then."""
        forecast = self._forecast
        at = max([self._now, *(forecast.states[key].paused_until for key in waiter.needs.yields)])
        if waiter.state == "asleep":
            at = max(at, forecast.wakes_at[waiter.name])
            waiter.ticket += 0 if waiter.needs.ordered else int(at - time_of_ticket(waiter.ticket)) * 100
        if not forecast.is_served(waiter) or (self._unknown and forecast.lacks_threads(waiter)):
            at = NEVER
        if at > self._now or waiter.yielded or not waiter.at:
            waiter.state, waiter.yielded = "asleep", False
        if waiter.state != "asleep" or waiter.needs.ordered:
            self._enter_orders(waiter)
        if waiter.state is None:
            self._enter_lane(waiter)
        elif waiter.state == "alone":
            self._stand(waiter, waiter.at)
        else:
            waiter.at = None
            self._look_at(waiter, at)

    def _serve(self, at: float, rank: tuple[float, int], name: str) -> None:
        if self._timers and self._timers[0] == (at, rank, name):
            return
        self._now = max(self._now, at)
        if not (waiter := self._front(name) if rank[0] == NEVER else self._waiters.get(name)):
            return
        if waiter.state == "asleep" and not waiter.needs.ordered:
            self._enter_orders(waiter)
        self._place(waiter)

    def _enter_orders(self, waiter: Waiter) -> None:
        for order in _orders_of(waiter):
            insort(self._orders[order], waiter, key=_rank_in_order)

    def _enter_lane(self, waiter: Waiter) -> None:
        waiter.state, lane = None, self._lanes[waiter.lane]
        if lane and waiter.ticket < lane[0].ticket:
            self._leave_line(lane[0])
        insort(lane, waiter, key=_ticket)
        if lane[0] is waiter:
            self._stand(waiter, waiter.at)

    def _stand(self, waiter: Waiter, key: str | None) -> None:
        waiter.at = key
        self._lines[key or ""][waiter.name] = waiter
        self._wake(key)

    def _leave_line(self, waiter: Waiter) -> None:
        if self._lines[waiter.at or ""].pop(waiter.name, None):
            self._wake(waiter.at)

    def _wake(self, key: str | None, at: float = 0) -> None:
        """If a lock and a quota come free together, either line may be served first, so the playings differ."""
        is_later = self._skew > 0 and str(key).startswith("lock:")
        heappush(self._timers, (max(at, self._now), (NEVER, is_later), key or ""))

    def _look_at(self, waiter: Waiter, at: float) -> None:
        heappush(self._timers, (at, _rank_in_order(waiter), waiter.name))

    def _lift(self, waiter: Waiter) -> None:
        """The next of its lane inherits its place."""
        self._leave_line(waiter)
        if waiter.state is None:
            lane = self._lanes[waiter.lane]
            lane.pop(index := next(index for index, each in enumerate(lane) if each is waiter))
            if lane and index == 0:
                self._stand(lane[0], waiter.at)
        for key in waiter.keys if waiter.state == "booked" else ():
            if self._bookings.get(key, (None,))[0] is waiter:
                del self._bookings[key]
                self._wake(key)
        waiter.state, waiter.at = "behind", None

    def _front(self, key: str) -> Waiter | None:
        front = None
        for waiter in self._lines[key].values():
            # Priority alone settles most pairs, and is quicker than the full comparison.
            is_less_urgent = front and waiter.priority > front.priority and not front.needs.failed
            front = waiter if front is None or (not is_less_urgent and self._goes_first(waiter, front, key)) else front
        self._looks += 1 + len(self._lines[key])
        return front

    def _goes_first(self, one: Waiter, other: Waiter, key: str) -> bool:
        """A group ranks its lanes by the bands at its last key and the turns at its first."""
        band_key, fixed = key, one.needs.fixed
        if key in fixed and fixed == other.needs.fixed and one.address == other.address:
            key, band_key = fixed[0], fixed[-1]
        if (band := _band_at(band_key, one)) != _band_at(band_key, other):
            return band < _band_at(band_key, other)
        if not (turns := self._rounds.get((key, band))):
            return one.ticket < other.ticket
        return (turns.turn_of(_tenant_at(key, one)), one.ticket) < (turns.turn_of(_tenant_at(key, other)), other.ticket)

    def _place(self, waiter: Waiter) -> None:
        if any(self._orders[order][0] is not waiter for order in _orders_of(waiter)):
            return self._lift(waiter)
        lane, was_at = self._lanes[waiter.lane], waiter.at if waiter.state in (None, "alone") else None
        if lane and lane[0] is not waiter and (lane[0].ticket < waiter.ticket or waiter.state is None):
            self._lift(waiter)
            return self._enter_lane(waiter)
        key, at = self._obstacle(waiter, was_at)
        if key is None:
            return self._start(waiter)
        if key == was_at:
            return self._wake(key, at) if at > self._now else None
        waiter.moves += was_at is not None
        if waiter.moves >= _MOVES_WHEN_PASSED_OVER and self._book(waiter):
            return self._look_at(waiter, at)
        fixed = waiter.needs.fixed
        if was_at in fixed and key in fixed:
            for other in [each for each in self._lines[was_at or ""].values() if each.needs.fixed == fixed]:
                self._leave_line(other)
                self._stand(other, key)
            return None
        self._lift(waiter)
        if key in waiter.needs.outside_lane:
            waiter.state = "alone"
            return self._stand(waiter, key)
        waiter.at = key
        return self._enter_lane(waiter)

    def _obstacle(self, waiter: Waiter, was_at: str | None) -> tuple[str | None, float]:
        """The key that holds it back longest and until when, or else a line in which it must give way."""
        times = {claim.key: self._ready_at(claim, waiter) for claim in waiter.needs.claims}
        # The store takes a lock to be held until its lease ends.
        ends = self._now + self._forecast.lease
        seen = {key: max(at, ends) if key.startswith("lock:") and at > self._now else at for key, at in times.items()}
        key = max(seen, key=lambda key: (seen[key], key == was_at))
        if times[key] > self._now:
            return key, times[key]
        for key in times:
            if key != was_at and (front := self._front(key)) and front is not waiter:
                has_had_turn = waiter.moves >= _MOVES_WHEN_PASSED_OVER
                if (
                    _band_at(key, front) < _band_at(key, waiter)
                    if has_had_turn
                    else self._goes_first(front, waiter, key)
                ):
                    return key, self._now
        return None, self._now

    def _better_booking(self, key: str, waiter: Waiter) -> tuple[Waiter, float] | None:
        booking = self._bookings.get(key)
        return booking if booking and _rank_in_order(booking[0]) < _rank_in_order(waiter) else None

    def _ready_at(self, claim: Claim, waiter: Waiter) -> float:
        room, booking = self.rooms[claim.key], self._better_booking(claim.key, waiter)
        at = room.start_of(claim, self._now)
        self._has_guessed |= room.doubt is not None
        if booking and booking[1] <= at and (booked := _claim_on(claim.key, booking[0])):
            shares = [(its.cost + own.cost) / own.cost for own, its in zip(claim.rules, booked.rules) if own.cost]  # noqa: B905
            return room.start_of(claim, self._now, max(shares, default=2))
        return at

    def _book(self, waiter: Waiter) -> bool:
        claims = [each for each in waiter.needs.claims if each.kind in ("rate", "lock")]
        times = {each.key: self.rooms[each.key].start_of(each, self._now) for each in waiter.needs.claims}
        short = [key for key, at in times.items() if at > self._now]
        paused = any(self._forecast.states[key].paused_until > self._now for key in times)
        if not short or paused or any(key.startswith("circuit:") for key in short):
            return False
        if any(self._better_booking(each.key, waiter) for each in claims):
            return False
        self._lift(waiter)
        waiter.state, at = "booked", max([self._now, *(times[each.key] for each in claims if each.rules)])
        for claim in claims:
            if loser := self._bookings.get(claim.key):
                self._look_at(loser[0], self._now)
            memories = (each.period * (each.burst or each.count) / each.count + each.margin for each in claim.rules)
            self._bookings[claim.key] = waiter, at - max(memories, default=1) + 1
        return True

    def _start(self, waiter: Waiter) -> None:
        self._lift(waiter)
        self.starts[self._waiters.pop(waiter.name).name] = self._now
        if not self._has_guessed:
            self.unguessed.add(waiter.name)
        # One whose deadline has passed has left by now, and uses nothing.
        for claim in waiter.needs.claims if self._now < (waiter.deadline or float("inf")) else ():
            self.rooms[claim.key].take(claim, self._now)
            if turns := self._rounds.get((claim.key, _band_at(claim.key, waiter))):
                cost = max([rule.cost for rule in claim.rules if rule.weighted], default=0) or 1
                turns.charge(_tenant_at(claim.key, waiter), cost / waiter.needs.weight)
        for order in map(self._orders.__getitem__, _orders_of(waiter)):
            del order[0]
            if order and order[0].state == "behind":
                self._look_at(order[0], self._now)


class _Contest:
    """Waiters that may hold each other up, and no others."""

    def __init__(self, forecast: "Forecast") -> None:
        self._forecast = forecast
        self.keys: set[str] = set()
        self.waiters: dict[str, Waiter] = {}
        self._plays_alone: dict[object, _Play] = {}

    @cached_property
    def _plays(self) -> list[_Play]:
        forecast, waiters = self._forecast, list(self.waiters.values())
        first = _Play(forecast, waiters)
        has_doubt = any(room.doubt or forecast.states[key].hold_time for key, room in first.rooms.items())
        has_doubt = has_doubt or any(map(forecast.lacks_threads, waiters))
        return [first, *(_Play(forecast, waiters, *each) for each in _UNKNOWNS if has_doubt)]

    @cached_property
    def _keys_that_count(self) -> set[str]:
        """All but the locks that are free, and that only one waiter needs."""
        states, by_key = self._forecast.states, self._forecast.by_key
        return {
            key
            for key in self.keys
            if not key.startswith("lock:") or len(by_key[key]) > 1 or states[key].holders or states[key].paused_by
        }

    def _kin_of(self, waiter: Waiter) -> object:
        """Kin keep their order whatever others do: by the orders of their locks, or else by their lane."""
        orders = tuple(order for order in _orders_of(waiter) if order[0] in self._keys_that_count)
        return orders or (waiter.lane, frozenset(self._keys_that_count.intersection(waiter.keys)))

    @cached_property
    def _kins(self) -> dict[object, list[Waiter]]:
        kins = defaultdict(list)
        for waiter in self.waiters.values():
            kins[self._kin_of(waiter)].append(waiter)
        return kins

    def _has_rough_turns(self) -> bool:
        """Tenants take exact turns only within one group, at its first quota. Elsewhere, age has a say too."""
        keys, groups = self._keys_that_count, {tuple(each.needs.fixed) for each in self.waiters.values()}
        turns = [(key, stored) for (key, _), (stored, _) in self._forecast.turns.items() if key in keys]
        if not turns:
            return False
        later_keys = next(iter(groups))[1:]
        has_locks = any(key.startswith("lock:") for key in keys)
        return len(groups) > 1 or has_locks or any(stored and key in later_keys for key, stored in turns)

    @cached_property
    def _sure_of_place(self) -> Container[str]:
        forecast, keys, (first, *others) = self._forecast, self._keys_that_count, self._plays
        if len(self._kins) == 1:
            return self.waiters
        if self._has_rough_turns():
            return ()
        # No number of playings can try every length of a run, which may let those with other keys pass.
        have_same_keys = all(len(forecast.by_key[key]) == len(self.waiters) for key in keys)
        names = first.starts if have_same_keys else first.unguessed
        return {name for name in names if all(play.ahead.get(name) in (None, first.ahead[name]) for play in others)}

    @cached_property
    def _stopped_locks(self) -> set[str | None]:
        """Those whose order waits for a message's backoff."""
        sleeping = (each.needs for each in self.waiters.values() if each.state == "asleep")
        return {key for needs in sleeping if needs.ordered for key in needs.orders}

    def outlook(self, waiter: Waiter) -> Outlook | None:
        """Nothing if the playing was cut short before its start."""
        forecast, name, first = self._forecast, waiter.name, self._plays[0]
        if name not in first.starts:
            return None
        times, ahead = [play.starts.get(name, NEVER) for play in self._plays], first.ahead[name]
        if name not in self._sure_of_place:
            # It cannot start sooner than it would with only its kin.
            if (kin := self._kin_of(self.waiters[name])) not in self._plays_alone:
                self._plays_alone[kin] = _Play(forecast, self._kins[kin])
            alone = self._plays_alone[kin]
            times, ahead = [alone.starts.get(name, forecast.now)], alone.ahead.get(name, 0)
        elif waiter.state == "behind" and waiter.at in self._stopped_locks:
            return Outlook(min(times), "an earlier message keeps its place if it fails again", ahead)
        elif _agree(min(times), max(times), forecast.now):
            return Outlook(times[0], None, ahead)
        doubts = [(key, first.rooms[key].doubt) for key in self.waiters[name].keys]
        return Outlook(min(times), forecast.doubt(waiter, doubts), ahead)


class Forecast:
    """For the waiters that need these keys."""

    def __init__(self, operator: Operator, keys: Sequence[str]) -> None:
        self._operator, self._keys, self._pools = operator, keys, operator.pools
        self.now, self.is_whole = self._pools.now, self._pools.waiters <= _MOST_WAITERS
        self.lease = self._pools.lease
        self._known: dict[str, KeyState] = {}

    def is_served(self, waiter: Waiter) -> bool:
        return self._pools.served.get(waiter.address, 0) + _GONE_AFTER > self.now

    def lacks_threads(self, waiter: Waiter) -> bool:
        """Whether its workers have left a waiter that could start."""
        return self._pools.due.get(waiter.address, NEVER) <= self.now - _BUSY_AFTER

    @cached_property
    def by_key(self) -> dict[str, list[Waiter]]:
        """The waiters that need each key, if the backlog is small."""
        operator, by_key = self._operator, defaultdict(list)
        for waiter in operator.place(operator.waiters(operator.names_in("waiters") if self.is_whole else [])):
            for key in waiter.keys if waiter.state != "taken" else ():
                by_key[key].append(waiter)
        return dict(by_key)

    def known_at(self, state: KeyState) -> list[Waiter]:
        """All that the key holds, if the backlog is small. Otherwise the oldest of all, which a sample could miss."""
        is_sample = not self.is_whole and any(front[2] > 1 for front in state.fronts)
        return [
            each for each in (self._oldest if is_sample else self.by_key.get(state.key, ())) if each.at == state.key
        ]

    @cached_property
    def _oldest(self) -> list[Waiter]:
        return self._operator.place(self._operator.waiters(self._operator.oldest_of_each_actor()))

    @cached_property
    def _contests(self) -> dict[str, _Contest]:
        """By key: those that need it, those that share a key with them, and so on."""
        contests: dict[str, _Contest] = {}
        for first in filter(self.by_key.__contains__, self._keys):
            keys, contest = [first], _Contest(self)
            for key in keys:
                if contests.setdefault(key, contest) is contest and key not in contest.keys:
                    contest.keys.add(key)
                    contest.waiters |= {each.name: each for each in self.by_key[key]}
                    keys += {other for each in self.by_key[key] for other in each.keys}
        return contests

    @cached_property
    def _rivals(self) -> list[Waiter]:
        return [waiter for contest in set(self._contests.values()) for waiter in contest.waiters.values()]

    @cached_property
    def states(self) -> dict[str, KeyState]:
        return self.describe(list(self._contests))

    def read(self, keys: Sequence[str], *, idle_too: bool) -> Iterator[KeyState]:
        """The more keys there are, the less of each is read."""
        lanes, starts = _SAMPLE if len(keys) <= _FEW_KEYS else 10, max(10, 3000 // (len(keys) or 1))
        return self._operator.describe(keys, idle_too=idle_too, most_lanes=lanes, most_starts=starts)

    def describe(self, keys: Sequence[str]) -> dict[str, KeyState]:
        """Each is read once, even if it is idle."""
        if new := [key for key in dict.fromkeys(keys) if key not in self._known]:
            self._known |= {state.key: state for state in self.read(new, idle_too=True)}
        return {key: self._known[key] for key in keys}

    @cached_property
    def wakes_at(self) -> dict[str, float]:
        return self.wake_times([waiter for waiter in self._rivals if waiter.state == "asleep"])

    @cached_property
    def line_times(self) -> dict[str, float]:
        parts = list({(each.at, each.address) for each in self._rivals if each.at and each.at.startswith("rate:")})
        times = self._operator.read([("ZSCORE", f"{self._operator.lines}due:{at}", f"k{key}") for key, at in parts])
        found = sorted((float(time or 0), key) for time, (key, _) in zip(times, parts, strict=True))
        return {key: time for time, key in reversed(found) if time < NEVER}

    def wake_times(self, waiters: Sequence[Waiter]) -> dict[str, float]:
        lines = self._operator.lines
        times = self._operator.read([("ZSCORE", f"{lines}due:{each.address}", "!" + each.name) for each in waiters])
        return {waiter.name: float(time or self.now) for waiter, time in zip(waiters, times, strict=True)}

    @cached_property
    def turns(self) -> dict[tuple[str, tuple[bool, int]], tuple[dict[str, float], set[str]]]:
        """For each key and band at which tenants meet: the stored tags, and the tenants."""
        tenants = defaultdict(set)
        for waiter in self._rivals:
            for claim in waiter.needs.claims:
                tenants[claim.key, _band_at(claim.key, waiter)].add(_tenant_at(claim.key, waiter))
        shared = {place: names for place, names in tenants.items() if len(names) > 1}
        names = [
            f"{self._operator.lines}turns:{failed:d}{priority + 2**31:010}:{key}" for key, (failed, priority) in shared
        ]
        stored = self._operator.read([("ZRANGE", name, 0, 2 * _MOST_WAITERS, "WITHSCORES") for name in names])
        return {place: (dict(pairs(tags)), shared[place]) for place, tags in zip(shared, stored, strict=True)}

    def _played(self, waiter: Waiter) -> Outlook | None:
        contest = self._contests.get(waiter.keys[0])
        return contest.outlook(waiter) if contest else None

    def doubt(self, waiter: Waiter, doubts: Iterable[tuple[str, str | None]]) -> str:
        own = (doubt.format(name_of(key)) for key, doubt in doubts if doubt)
        return next(own, _THREADS if self.lacks_threads(waiter) else _OTHERS)

    def of_waiter(self, waiter: Waiter) -> Outlook:
        return self._played(waiter) or self._sampled(waiter)

    def of_line(self, state: KeyState) -> Outlook | None:
        """For the last that the key holds."""
        if held := [waiter for waiter in self.by_key.get(state.key, ()) if waiter.at == state.key]:
            outlooks = list(filter(None, map(self._played, held)))
            if len(outlooks) == state.waiting:
                doubt = next(filter(None, (each.doubt for each in outlooks)), None)
                return Outlook(max(each.at for each in outlooks), doubt)
        if not state.firsts or not (claim := _claim_on(state.key, state.firsts[0])):
            return None
        is_plain = all(_needs_only(state.key, each) for each in state.firsts)
        return self._bounded(state.firsts[0], [(state, claim, state.waiting)], self.now, is_plain)

    def _bounded(self, waiter: Waiter, places: list[tuple[KeyState, Claim, int]], at: float, is_plain: bool) -> Outlook:
        """By its place at each of some keys. If ``is_plain``, nothing else holds it or those ahead of it."""
        if not self.is_served(waiter):
            return Outlook(NEVER)
        cheapest = [(state, *self._at_least(waiter, claim, place)) for state, claim, place in places]

        def start(unknown: float) -> tuple[float, list[tuple[str, str]]]:
            latest, doubts = at, []
            for state, claim, place, _ in cheapest:
                room = Room(state, unknown)
                latest = max(latest, room.start_of(claim, at, place))
                doubts += [(claim.key, room.doubt)] if room.doubt else []
            return latest, doubts

        earliest, doubts = start(0)
        if doubts and _agree(earliest, start(NEVER)[0], self.now):
            doubts = []
        doubts += [(state.key, _COSTS) for state, _, _, costs_vary in cheapest if costs_vary]
        is_sure = is_plain and not doubts and not self.lacks_threads(waiter)
        return Outlook(earliest, None if is_sure else self.doubt(waiter, doubts))

    def _at_least(self, waiter: Waiter, claim: Claim, place: int) -> tuple[Claim, int, bool]:
        """A claim and a place for the least that so many are likely to cost, and whether their costs vary."""
        if place == 1 or not any(rule.weighted for rule in claim.rules):
            return claim, place, False
        if len(self._keys) > _FEW_KEYS:
            return claim, 1, True
        names = self._operator.list_line(waiter.at or claim.key, _SAMPLE)
        claims = filter(None, (_claim_on(claim.key, each) for each in [waiter, *self._operator.waiters(names)]))
        sample, rules = [rule for each in claims for rule in each.rules], []
        for rule in claim.rules:
            costs = [each.cost for each in sample if each.id == rule.id]
            least = fmean(costs) - 2 * pstdev(costs) / math.sqrt(min(place, len(costs)))
            rules.append(replace(rule, cost=max(least, min(costs))))
        return replace(claim, rules=rules), place, len({(each.id, each.cost) for each in sample}) > len(rules)

    def _sampled(self, waiter: Waiter) -> Outlook:
        states, key, claims = self.describe(waiter.keys), waiter.at or "", waiter.needs.claims
        if waiter.state == "asleep":
            at = max(self.now, self.wake_times([waiter])[waiter.name])
            is_alone = all(states[each.key].waiting <= (each.key == key) for each in claims)
            return self._bounded(waiter, [(states[each.key], each, 1) for each in claims], at, is_alone)
        if waiter.state == "behind":
            (ahead, first), leeway = self.ahead_in_order(waiter), 0
            is_plain = all(_needs_only(key, each) for each in (waiter, first or waiter))
            shared = {key, *(set(waiter.needs.fixed) & set(first.keys if first else ()))}
        else:
            own = self._operator.read([("ZRANK", f"{self._operator.lines}lane:{waiter.lane}", waiter.name)])[0] or 0
            ahead, leeway, rivals = self._ahead_in_line(waiter, own)
            is_plain = all(_needs_only(key, each) for each in [waiter, *rivals]) and not self._may_be_passed(
                waiter, ahead
            )
            # Other lanes may be held at their other keys, so then only its own lane is sure to go first.
            ahead, shared = ahead if is_plain else own, {key, *(set(waiter.keys) - set(waiter.needs.orders))}
        # Those ahead of it cannot start either while another of their keys is stopped.
        stopped = [state.key for state in states.values() if state.paused_by or state.open_until is not None]
        is_plain = is_plain and (not ahead or stopped in ([], [key]))

        def outlook_behind(count: int) -> Outlook:
            places = [(states[each.key], each, 1 + count * (each.key in shared)) for each in claims]
            return self._bounded(waiter, places, self.now, is_plain)._replace(ahead=ahead)

        outlook = outlook_behind(ahead)
        if leeway and not outlook.doubt and not _agree(outlook.at, outlook_behind(ahead + leeway).at, self.now):
            return outlook._replace(doubt=_TURNS)
        return outlook

    def _may_be_passed(self, waiter: Waiter, ahead: int) -> bool:
        """Whether older ones of its actor, which need the same key, wait at their locks."""
        needs = waiter.needs
        if not needs.orders or waiter.at not in needs.fixed:
            return False
        ages = f"{self._operator.lines}ages:{needs.address[:BROKER_LENGTH]}{needs.actor}"
        return int(self._operator.read([("ZRANK", ages, waiter.name)])[0] or 0) > ahead

    def _ahead_in_line(self, waiter: Waiter, own: int) -> tuple[int, int, list[Waiter]]:
        """How many are sure to be ahead, how many more may be, and the first waiters of the other lanes that were read.

        ``own`` are ahead of it in its lane.
        """
        operator, key = self._operator, waiter.at or ""
        state = self._known.get(key)
        lanes = {name: lane for name, *lane in (state.fronts if state else ())}
        others = [each for each in (state.firsts if state else ()) if each.name != waiter.name and lanes[each.name][0]]
        rivals = [each for each in others if each.state or each.lane != waiter.lane]
        older = operator.read(
            [("ZCOUNT", f"{operator.lines}lane:{each.lane}", "-inf", waiter.ticket) for each in rivals]
        )
        ahead, leeway = float(own), 0.0
        for other, count in zip(rivals, older, strict=True):
            size, stands_for = lanes[other.name]
            if _band_at(key, other) != _band_at(key, waiter):
                count = size * (_band_at(key, other) < _band_at(key, waiter))
            elif _tenant_at(key, other) != _tenant_at(key, waiter):
                # The other tenant's turn in this round may be past or still to come.
                share = other.needs.weight / waiter.needs.weight
                count = min(size, int(own * share))
                leeway += (min(size, math.ceil((own + 1) * share)) - count) * stands_for
            elif other.state:
                count = other.ticket < waiter.ticket
            ahead += count * stands_for
        return round(ahead), round(leeway), rivals

    def ahead_in_order(self, waiter: Waiter) -> tuple[int, Waiter | None]:
        """For one that is behind at a lock: how many it is behind, and the first of them. See orders.lua."""
        operator, tenant = self._operator, _stored(_orders_of(waiter)[0][1] if waiter.needs.orders else None)
        priority, ticket = _rank_in_order(waiter)
        name, rank = f"{operator.lines}order:{waiter.at}", f"0{priority + 2**31:010}{ticket + int(NEVER):015}"
        spans = [(name, f"[{tenant}{each}\t", f"({tenant}{each}\t{rank}") for each in self._pools.due]
        counts = operator.read([("ZLEXCOUNT", *span) for span in spans])
        firsts = operator.read([("ZRANGEBYLEX", *span, "LIMIT", 0, 1) for span in spans])
        found = operator.place(operator.waiters([name_in_order(member) for first in firsts for member in first]))
        return sum(counts), min(found, key=_rank_in_order, default=None)


def _claim_on(key: str, waiter: Waiter) -> Claim | None:
    return next((claim for claim in waiter.needs.claims if claim.key == key), None)


def _needs_only(key: str, waiter: Waiter) -> bool:
    """Whether it has no other quota, and no other lock that all its actor's messages need."""
    others = (claim for claim in waiter.needs.claims if claim.key != key)
    return not any(each.kind == "rate" or (each.kind == "lock" and each.key in waiter.needs.fixed) for each in others)
