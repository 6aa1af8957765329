"""Playing a small backlog forward, as placing.lua would. A change to who goes next must be made here too."""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Iterable
from heapq import heappop, heappush
from operator import attrgetter

from msgspec.structs import replace

from ..._lines.totals import time_of_ticket
from ..operator import Operator
from ..records import NEVER, Claim, KeyState, Priority, Waiter, tenant_text
from .room import Room

#: How many looks at a waiter one replay may take.
_MOST_LOOKS = 40_000
#: As in obstacles.lua.
_MOVES_WHEN_PASSED_OVER = 2
_ticket, _rank_in_order = attrgetter("ticket"), attrgetter("rank_in_order")


class Backlog:
    """What a replay of these waiters starts from."""

    def __init__(self, operator: Operator, waiters: list[Waiter], states: dict[str, KeyState]) -> None:
        self.pools, self.states = operator.pools, states
        self.wakes_at = operator.wake_times([waiter for waiter in waiters if waiter.state == "asleep"])
        parts = list({(each.at, each.address) for each in waiters if each.at and each.at.startswith("rate:")})
        times = zip(operator.timers((address, f"k{key}") for key, address in parts), parts, strict=True)
        #: By quota, the first timer of its line.
        self.line_times = {key: time for time, (key, _) in sorted(times, reverse=True) if time < NEVER}
        tenants: dict[tuple[str, Priority], set[str | None]] = defaultdict(set)
        for waiter in waiters:
            for claim in waiter.needs.claims:
                tenants[claim.key, waiter.priority_at(claim.key)].add(waiter.tenant_at(claim.key))
        shared = [place for place, names in tenants.items() if len(names) > 1]
        stored = operator.turns(shared, most=2 * self.pools.waiters + 1000)
        #: For each key and priority at which tenants meet: the stored tags, and the tenants.
        self.turns = {place: (tags, tenants[place]) for place, tags in zip(shared, stored, strict=True)}


class _Round:
    """The turns of one priority at a key, as in turns.lua. A turn is a tag, and whether its tenant has had one."""

    def __init__(self, stored: dict[str, float], tenants: Iterable[str | None], last_tenant: str | None) -> None:
        stored = stored or {"c": 1, "1" + tenant_text(last_tenant): 1}
        self._clock, self._entry = stored.get("c", 1), stored.get("e", 0)
        self._turns = {
            tenant: (tag, mark == "1")
            for tenant in tenants
            for mark in "01"
            if (tag := stored.get(mark + tenant_text(tenant), 0)) >= self._clock
        }

    def turn_of(self, tenant: str | None) -> tuple[float, bool]:
        if self._turns.get(tenant, (0,))[0] < self._clock:
            self._turns[tenant] = max(self._clock, self._entry), False
        return self._turns[tenant]

    def charge(self, tenant: str | None, share: float) -> None:
        self._clock, is_regular = self.turn_of(tenant)
        self._turns[tenant] = round(self._clock + share, 9), True
        if not is_regular:
            later = [tag for tag, _ in self._turns.values() if tag > self._clock]
            self._entry = max(self._entry, min(later, default=0))


class Replay:
    """Plays a backlog forward. ``starts`` has the time at which each waiter starts, in order.

    What cannot be known, such as an outage, is taken to last for ``unknown``.
    Each lock's usual run is stretched by a different share, of up to ``skew``.
    """

    def __init__(self, backlog: Backlog, waiters: list[Waiter], unknown: float = 0, skew: float = 0) -> None:
        self.starts: dict[str, float] = {}
        #: Those that start before anything unknown has mattered.
        self.unguessed: set[str] = set()
        self._has_guessed, self._skew = False, skew
        keys = sorted({key for waiter in waiters for key in waiter.keys})
        # Each lock has a pace of its own, so that no two come free at the same time.
        paces = {key: 1 + skew * number / len(keys) for number, key in enumerate(keys, 1)}
        self.rooms = {key: Room(backlog.states[key], unknown, pace) for key, pace in paces.items()}
        self._backlog, self._unknown, self._now = backlog, unknown, float(backlog.pools.now)
        self._rounds = {
            (key, priority): _Round(stored, tenants, backlog.states[key].last_tenant)
            for (key, priority), (stored, tenants) in backlog.turns.items()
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
        self._timers = sorted((max(at, backlog.line_times.get(name, 0)), rank, name) for at, rank, name in self._timers)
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
        backlog = self._backlog
        at = max([self._now, *(backlog.states[key].paused_until for key in waiter.needs.yields)])
        if waiter.state == "asleep":
            at = max(at, backlog.wakes_at[waiter.name])
            waiter.ticket += 0 if waiter.needs.ordered else int(at - time_of_ticket(waiter.ticket)) * 100
        if not backlog.pools.serves(waiter) or (self._unknown and backlog.pools.lacks_threads(waiter)):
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
        for order in waiter.orders:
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
        """If a lock and a quota come free together, either line may be served first, so the replays differ."""
        is_later = self._skew > 0 and str(key).startswith("lock:")
        heappush(self._timers, (max(at, self._now), (NEVER, is_later), key or ""))

    def _look_at(self, waiter: Waiter, at: float) -> None:
        heappush(self._timers, (at, waiter.rank_in_order, waiter.name))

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
        """A group ranks its lanes by the priorities at its last key and the turns at its first."""
        priority_key, fixed = key, one.needs.fixed
        if key in fixed and fixed == other.needs.fixed and one.address == other.address:
            key, priority_key = fixed[0], fixed[-1]
        if (priority := one.priority_at(priority_key)) != other.priority_at(priority_key):
            return priority < other.priority_at(priority_key)
        if not (turns := self._rounds.get((key, priority))):
            return one.ticket < other.ticket
        return (turns.turn_of(one.tenant_at(key)), one.ticket) < (turns.turn_of(other.tenant_at(key)), other.ticket)

    def _place(self, waiter: Waiter) -> None:
        if any(self._orders[order][0] is not waiter for order in waiter.orders):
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
        ends = self._now + self._backlog.pools.lease
        seen = {key: max(at, ends) if key.startswith("lock:") and at > self._now else at for key, at in times.items()}
        key = max(seen, key=lambda key: (seen[key], key == was_at))
        if times[key] > self._now:
            return key, times[key]
        has_had_turn = waiter.moves >= _MOVES_WHEN_PASSED_OVER
        for key in times:
            if key != was_at and (front := self._front(key)) and front is not waiter:
                is_more_urgent = front.priority_at(key) < waiter.priority_at(key)
                if is_more_urgent if has_had_turn else self._goes_first(front, waiter, key):
                    return key, self._now
        return None, self._now

    def _better_booking(self, key: str, waiter: Waiter) -> tuple[Waiter, float] | None:
        booking = self._bookings.get(key)
        return booking if booking and booking[0].rank_in_order < waiter.rank_in_order else None

    def _ready_at(self, claim: Claim, waiter: Waiter) -> float:
        room, booking = self.rooms[claim.key], self._better_booking(claim.key, waiter)
        at = room.start_of(claim, self._now)
        self._has_guessed |= room.doubt is not None
        if booking and booking[1] <= at and (booked := booking[0].claim_on(claim.key)):
            shares = [(its.cost + own.cost) / own.cost for own, its in zip(claim.rules, booked.rules) if own.cost]  # noqa: B905
            return room.start_of(claim, self._now, max(shares, default=2))
        return at

    def _book(self, waiter: Waiter) -> bool:
        claims = [each for each in waiter.needs.claims if each.kind in ("rate", "lock")]
        times = {each.key: self.rooms[each.key].start_of(each, self._now) for each in waiter.needs.claims}
        short = [key for key, at in times.items() if at > self._now]
        paused = any(self._backlog.states[key].paused_until > self._now for key in times)
        if not short or paused or any(key.startswith("circuit:") for key in short):
            return False
        if any(self._better_booking(each.key, waiter) for each in claims):
            return False
        self._lift(waiter)
        waiter.state, at = "booked", max([self._now, *(times[each.key] for each in claims if each.rules)])
        for claim in claims:
            if loser := self._bookings.get(claim.key):
                self._look_at(loser[0], self._now)
            self._bookings[claim.key] = waiter, at - max((rule.memory for rule in claim.rules), default=1) + 1
        return True

    def _start(self, waiter: Waiter) -> None:
        self._lift(waiter)
        self.starts[self._waiters.pop(waiter.name).name] = self._now
        if not self._has_guessed:
            self.unguessed.add(waiter.name)
        # One whose deadline has passed has left by now, and uses nothing.
        for claim in waiter.needs.claims if self._now < (waiter.deadline or float("inf")) else ():
            self.rooms[claim.key].take(claim, self._now)
            if turns := self._rounds.get((claim.key, waiter.priority_at(claim.key))):
                cost = max([rule.cost for rule in claim.rules if rule.weighted], default=0) or 1
                turns.charge(waiter.tenant_at(claim.key), cost / waiter.needs.weight)
        for order in map(self._orders.__getitem__, waiter.orders):
            del order[0]
            if order and order[0].state == "behind":
                self._look_at(order[0], self._now)
