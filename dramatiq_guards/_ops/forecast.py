"""When waiters will start, and in what order, if no more arrive.

A small backlog is read whole and played forward by the rules of the line. Of a large one, only the front of a line is
read. Either way it is worked out twice: once as if all that is unknown turns out well, and once as if none of it does.
Where the two differ, the first is only a time before which the waiter will not start.
"""

import hashlib
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from .._lines.totals import pairs
from .keys import name_of
from .operator import NEVER, Claim, KeyState, Operator, Waiter, name_in_order
from .room import Room

#: The largest backlog that is played forward, and how many looks at a waiter that may take.
_MOST_WAITERS, _MOST_LOOKS = 1000, 40_000
#: How many lanes or waiters of a long line are read. The rest are taken to be like those.
_SAMPLE = 50
#: As in pools.lua.
_GONE_AFTER, _BUSY_AFTER = 3000, 50
_THREADS = "it depends on when worker threads come free"
_OTHERS = "other guards may hold it, or those ahead of it"
_ticket = attrgetter("ticket")


class Outlook(NamedTuple):
    #: The earliest that it can start, which may be ``NEVER``.
    at: float
    #: Why it may start much later.
    doubt: str | None = None
    #: How many start before it, of those that need the key that holds it.
    ahead: int | None = None


def _agree(hopeful: float, gloomy: float, now: int) -> bool:
    return gloomy - hopeful <= max(1000, (hopeful - now) / 10) or hopeful >= NEVER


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
    """One playing of a backlog. ``starts`` has the waiters' times by their names, in the order in which they start."""

    def __init__(self, forecast: "Forecast", waiters: list[Waiter], is_hopeful: bool) -> None:
        self.starts: dict[str, float] = {}
        self.rooms = {key: Room(state, is_hopeful) for key, state in forecast.states.items()}
        self._forecast, self._is_hopeful, self._now = forecast, is_hopeful, float(forecast.now)
        self._rounds = {
            (key, band): _Round(stored, tenants, forecast.states[key].last_tenant)
            for (key, band), (stored, tenants) in forecast.turns.items()
        }
        self._lanes: dict[str, list[Waiter]] = defaultdict(list)
        self._orders: dict[tuple[str, str | None], list[Waiter]] = defaultdict(list)
        #: For each waiter that has been looked at: until when it waits, and for which key.
        self._waits: dict[str, tuple[float, str | None]] = {}
        self._looks = 0
        self._later = sorted(map(self._entrance, waiters), key=lambda each: (-each[0], -each[1].ticket))
        for _, waiter in self._later:
            if waiter.needs.ordered:
                self._enter_orders(waiter)
        while (self._later or self._lanes) and self._looks < _MOST_LOOKS and (is_hopeful or self._now < NEVER):
            self._step()

    def _entrance(self, waiter: Waiter) -> tuple[float, Waiter]:
        """One that sleeps comes back as a newcomer. One whose quota is paused is out of its orders until then."""
        forecast = self._forecast
        at = max([forecast.now, *(forecast.states[key].paused_until for key in waiter.needs.yields)])
        if waiter.state == "asleep":
            wakes_at = forecast.wakes_at[waiter.name]
            at = max(at, wakes_at)
            if not waiter.needs.ordered:
                waiter = replace(waiter, ticket=int(waiter.ticket + (max(wakes_at, forecast.now) - waiter.since) * 100))
        is_stalled = not forecast.is_served(waiter) or (not self._is_hopeful and forecast.lacks_threads(waiter))
        return NEVER if is_stalled else at, waiter

    def _enter_orders(self, waiter: Waiter) -> None:
        for order in _orders_of(waiter):
            insort(self._orders[order], waiter, key=_rank_in_order)

    def _is_first(self, waiter: Waiter) -> bool:
        return all(self._orders[order][0] is waiter for order in _orders_of(waiter))

    def _enter_lane(self, waiter: Waiter) -> None:
        if self._is_first(waiter) and waiter.name not in self._waits:
            self._waits[waiter.name] = self._now, waiter.at
            insort(self._lanes[waiter.lane.removesuffix("y" * waiter.yielded)], waiter, key=_ticket)

    def _step(self) -> None:
        while self._later and self._later[-1][0] <= self._now:
            waiter = self._later.pop()[1]
            if not waiter.needs.ordered:
                self._enter_orders(waiter)
            self._enter_lane(waiter)
        ready: list[Waiter] = []
        held: dict[str | None, list[Waiter]] = defaultdict(list)
        next_time = self._later[-1][0] if self._later else float("inf")
        for waiter in self._fronts():
            at, key = self._waits[waiter.name]
            if at > self._now:
                held[key].append(waiter)
                next_time = min(next_time, at)
            else:
                ready.append(waiter)
        if chosen := self._next_of(ready, held):
            self._start(chosen)
        else:
            self._now = next_time
            self._looks += _MOST_LOOKS if next_time == float("inf") else 0

    def _fronts(self) -> Iterable[Waiter]:
        """The first of each lane. One that waits for a lock of its own stands alone, and lets the next go."""
        for lane in self._lanes.values():
            for waiter in lane:
                self._looks += 1
                if waiter.needs.orders and not self._is_first(waiter):
                    continue
                if self._waits[waiter.name][0] <= self._now:
                    self._look_at(waiter)
                yield waiter
                at, key = self._waits[waiter.name]
                if at <= self._now or key not in waiter.needs.orders or waiter.needs.fair:
                    break

    def _look_at(self, waiter: Waiter) -> None:
        latest, slowest = self._now, (stands_at := self._waits[waiter.name][1])
        for claim in waiter.needs.claims:
            at = self.rooms[claim.key].start_of(claim, self._now)
            if at > latest or (at == latest and claim.key == stands_at):
                latest, slowest = at, claim.key
        self._waits[waiter.name] = latest, slowest

    def _next_of(self, ready: list[Waiter], held: dict[str | None, list[Waiter]]) -> Waiter | None:
        """The best of those that have room, unless a better one waits in the line of one of its keys."""
        ready.sort(key=lambda each: (each.priority, each.ticket))
        while ready:
            best, self._looks = ready[0], self._looks + len(ready)
            for other in ready[1:]:
                if (key := self._meeting(other, best)) and self._goes_first(other, best, key):
                    best = other
            if not any(self._goes_first(other, best, key) for key in best.keys for other in held.get(key, ())):
                return best
            ready = [each for each in ready if each is not best]
        return None

    def _meeting(self, one: Waiter, other: Waiter) -> str | None:
        """The key at which two waiters are compared, if they share any."""
        if one.needs.fixed and one.needs.fixed == other.needs.fixed:
            return str(one.needs.fixed[0])
        shared = [claim.key for claim in one.needs.claims if claim.key in other.keys]
        stands_at = self._waits[one.name][1], self._waits[other.name][1]
        return min(shared, key=lambda key: key not in stands_at, default=None)

    def _goes_first(self, one: Waiter, other: Waiter, key: str) -> bool:
        fixed = one.needs.fixed
        band_key = fixed[-1] if key in fixed and fixed == other.needs.fixed and one.address == other.address else key
        if (band := _band_at(band_key, one)) != _band_at(band_key, other):
            return band < _band_at(band_key, other)
        if not (turns := self._rounds.get((key, _band_at(key, one)))):
            return one.ticket < other.ticket
        return (turns.turn_of(_tenant_at(key, one)), one.ticket) < (turns.turn_of(_tenant_at(key, other)), other.ticket)

    def _start(self, waiter: Waiter) -> None:
        self.starts[waiter.name] = self._now
        # One whose deadline has passed has left by now, and uses nothing.
        for claim in waiter.needs.claims if self._now < (waiter.deadline or float("inf")) else ():
            self.rooms[claim.key].take(claim, self._now)
            if turns := self._rounds.get((claim.key, _band_at(claim.key, waiter))):
                cost = max([rule.cost for rule in claim.rules if rule.weighted], default=0) or 1
                turns.charge(_tenant_at(claim.key, waiter), cost / waiter.needs.weight)
        name = waiter.lane.removesuffix("y" * waiter.yielded)
        self._lanes[name].remove(waiter)
        if not self._lanes[name]:
            del self._lanes[name]
        orders = [self._orders[order] for order in _orders_of(waiter)]
        for order in orders:
            order.remove(waiter)
        for order in filter(None, orders):
            if not (order[0].needs.ordered and any(each is order[0] for _, each in self._later)):
                self._enter_lane(order[0])


class Forecast:
    """For the waiters that need these keys."""

    def __init__(self, operator: Operator, keys: Iterable[str]) -> None:
        self._operator, self._keys, lines = operator, keys, operator.lines
        size, served, addresses = operator.read(
            [("HLEN", lines + "waiters"), ("HGETALL", lines + "served"), ("HKEYS", lines + "addresses")]
        )
        self.is_whole, self.now, self._served = size <= _MOST_WAITERS, operator.now(), dict(pairs(served))
        self._addresses = [address.decode() for address in addresses]
        firsts = operator.read([("ZRANGE", f"{lines}due:{each}", 0, 0, "WITHSCORES") for each in self._addresses])
        self._due = {each: at for each, first in zip(self._addresses, firsts, strict=True) for _, at in pairs(first)}

    def is_served(self, waiter: Waiter) -> bool:
        return self._served.get(waiter.address, 0) + _GONE_AFTER > self.now

    def lacks_threads(self, waiter: Waiter) -> bool:
        """Whether its workers have left a waiter that could start."""
        return self._due.get(waiter.address, NEVER) <= self.now - _BUSY_AFTER

    @cached_property
    def by_key(self) -> dict[str, list[Waiter]]:
        """The waiters that need each key, if the backlog is small."""
        operator, by_key = self._operator, defaultdict(list)
        for waiter in operator.place(operator.waiters(operator.names_in("waiters") if self.is_whole else [])):
            for key in waiter.keys if waiter.state != "taken" else ():
                by_key[key].append(waiter)
        return dict(by_key)

    @cached_property
    def _rivals(self) -> list[Waiter]:
        """Those that need the keys, those that share a key with them, and so on."""
        keys, found = list(self._keys), {}
        seen = set(keys)
        for key in keys:
            for waiter in self.by_key.get(key, ()):
                found[waiter.name] = waiter
                keys += [each for each in waiter.keys if each not in seen]
                seen.update(waiter.keys)
        return list(found.values())

    @cached_property
    def states(self) -> dict[str, KeyState]:
        return self._describe({key for waiter in self._rivals for key in waiter.keys})

    def _describe(self, keys: set[str]) -> dict[str, KeyState]:
        states = self._operator.describe(keys, idle_too=True, most_starts=most_starts(len(keys)))
        return {state.key: state for state in states}

    @cached_property
    def wakes_at(self) -> dict[str, float]:
        return self.wake_times([waiter for waiter in self._rivals if waiter.state == "asleep"])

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

    @cached_property
    def _plays(self) -> tuple[_Play, _Play]:
        hopeful = _Play(self, self._rivals, is_hopeful=True)
        has_doubt = any(room.doubt for room in hopeful.rooms.values()) or any(map(self.lacks_threads, self._rivals))
        return hopeful, _Play(self, self._rivals, is_hopeful=False) if has_doubt else hopeful

    def _played(self, waiter: Waiter) -> Outlook | None:
        hopeful, gloomy = self._plays
        if (at := hopeful.starts.get(waiter.name)) is None:
            return None
        other = gloomy.starts.get(waiter.name, NEVER)
        if _agree(min(at, other), max(at, other), self.now) and at < NEVER or at >= NEVER:
            return Outlook(at)
        doubts = [(key, hopeful.rooms[key].doubt) for key in waiter.keys if key in hopeful.rooms]
        return Outlook(min(at, other), self._doubt(waiter, doubts))

    def _doubt(self, waiter: Waiter, doubts: list[tuple[str, str | None]]) -> str:
        own = (doubt.format(name_of(key)) for key, doubt in doubts if doubt)
        return next(own, _THREADS if self.lacks_threads(waiter) else _OTHERS)

    def of_waiter(self, waiter: Waiter) -> Outlook:
        if not (outlook := self._played(waiter)):
            return self._sampled(waiter)
        order = {name: place for place, name in enumerate(self._plays[0].starts)}
        rivals = self.by_key.get(waiter.at or "", ())
        return outlook._replace(ahead=sum(order.get(each.name, NEVER) < order[waiter.name] for each in rivals))

    def of_line(self, state: KeyState, fronts: list[Waiter], *, looks_further: bool) -> Outlook | None:
        """For the last that the key holds. ``fronts`` are those of its state."""
        if held := [waiter for waiter in self.by_key.get(state.key, ()) if waiter.at == state.key]:
            outlooks = list(filter(None, map(self._played, held)))
            if len(outlooks) == state.waiting:
                doubt = next(filter(None, (each.doubt for each in outlooks)), None)
                return Outlook(max(each.at for each in outlooks), doubt)
        if not fronts or not (claim := _claim_on(state.key, fronts[0])):
            return None
        place, is_plain = state.waiting, all(_needs_only(state.key, each) for each in fronts)
        if any(rule.weighted for rule in claim.rules):
            claim, place, is_plain = (self._typical(claim), place, is_plain) if looks_further else (claim, 1, False)
        return self._bounded(fronts[0], [(state, claim, place)], self.now, is_plain)

    def _bounded(self, waiter: Waiter, places: list[tuple[KeyState, Claim, int]], at: float, is_plain: bool) -> Outlook:
        """By its place at each of some keys. If ``is_plain``, nothing else holds it or those ahead of it."""

        def start(is_hopeful: bool) -> tuple[float, list[tuple[str, str | None]]]:
            rooms = [(Room(state, is_hopeful), claim, place) for state, claim, place in places]
            latest = max([at, *(room.start_of(claim, at, place) for room, claim, place in rooms)])
            return latest, [(claim.key, room.doubt) for room, claim, _ in rooms if room.doubt]

        earliest, doubts = start(is_hopeful=True)
        if doubts and _agree(earliest, start(is_hopeful=False)[0], self.now):
            doubts = []
        is_sure = is_plain and not doubts and not self.lacks_threads(waiter)
        return Outlook(earliest if self.is_served(waiter) else NEVER, None if is_sure else self._doubt(waiter, doubts))

    def _typical(self, claim: Claim) -> Claim:
        """With the mean costs of the front of its key's line."""
        sample = self._operator.waiters(self._operator.list_line(claim.key, _SAMPLE))
        rules = [rule for each in filter(None, (_claim_on(claim.key, each) for each in sample)) for rule in each.rules]
        costs: Callable[[str], list[float]] = lambda id: [each.cost for each in rules if each.id == id]  # noqa: E731
        return replace(claim, rules=[replace(rule, cost=fmean(costs(rule.id) or [rule.cost])) for rule in claim.rules])

    def _sampled(self, waiter: Waiter) -> Outlook:
        states, key = self._describe(set(waiter.keys)), waiter.at or ""
        if waiter.state == "asleep":
            places = [
                (states[each.key], each, states[each.key].waiting * each.waits or 1) for each in waiter.needs.claims
            ]
            at = max(self.now, self.wake_times([waiter])[waiter.name])
            return self._bounded(waiter, [(*each[:2], 1) for each in places], at, all(each[2] == 1 for each in places))
        if waiter.state == "behind":
            own, (ahead, first) = 0, self.ahead_in_order(waiter)
            rivals = [first] if first else []
        else:
            own = self._operator.read([("ZRANK", f"{self._operator.lines}lane:{waiter.lane}", waiter.name)])[0] or 0
            ahead, rivals = self._ahead_in_line(waiter, own)
        places = []
        for claim in waiter.needs.claims:
            # Those ahead of it need this key too, if all that were read do.
            is_shared = claim.key == key or (rivals and all(claim.key in each.keys for each in rivals))
            place = 1 + (ahead if is_shared else 0 if claim.key in waiter.needs.orders else own)
            is_weighted = place > 1 and any(rule.weighted for rule in claim.rules)
            places.append((states[claim.key], self._typical(claim) if is_weighted else claim, place))
        is_plain = all(_needs_only(key, each) for each in [waiter, *rivals])
        return self._bounded(waiter, places, self.now, is_plain)._replace(ahead=ahead)

    def _ahead_in_line(self, waiter: Waiter, own: int) -> tuple[int, list[Waiter]]:
        """``own`` are ahead of it in its lane. Also returns the first waiters of the other lanes that were read."""
        operator, key = self._operator, waiter.at or ""
        lanes = {name: lane for state in operator.describe([key], most_lanes=_SAMPLE) for name, *lane in state.fronts}
        rivals = [each for each in operator.waiters(list(lanes)) if each.name != waiter.name]
        rivals = [each for each in rivals if each.state or each.lane != waiter.lane]
        older = operator.read(
            [("ZCOUNT", f"{operator.lines}lane:{each.lane}", "-inf", waiter.ticket) for each in rivals]
        )
        ahead = float(own)
        for other, count in zip(rivals, older, strict=True):
            size, stands_for = lanes[other.name]
            if _band_at(key, other) != _band_at(key, waiter):
                count = size * (_band_at(key, other) < _band_at(key, waiter))
            elif _tenant_at(key, other) != _tenant_at(key, waiter):
                count = min(size, own * other.needs.weight / waiter.needs.weight + (other.ticket < waiter.ticket) / 2)
            elif other.state:
                count = other.ticket < waiter.ticket
            ahead += count * stands_for
        return round(ahead), rivals

    def ahead_in_order(self, waiter: Waiter) -> tuple[int, Waiter | None]:
        """For one that is behind at a lock: how many it is behind, and the first of them. See orders.lua."""
        operator, tenant = self._operator, _stored(_orders_of(waiter)[0][1] if waiter.needs.orders else None)
        priority, ticket = _rank_in_order(waiter)
        name, rank = f"{operator.lines}order:{waiter.at}", f"0{priority + 2**31:010}{ticket + int(NEVER):015}"
        spans = [(name, f"[{tenant}{each}\t", f"({tenant}{each}\t{rank}") for each in self._addresses]
        counts = operator.read([("ZLEXCOUNT", *span) for span in spans])
        firsts = operator.read([("ZRANGEBYLEX", *span, "LIMIT", 0, 1) for span in spans])
        found = operator.place(operator.waiters([name_in_order(member) for first in firsts for member in first]))
        return sum(counts), min(found, key=_rank_in_order, default=None)


def most_starts(keys: int) -> int:
    """How many of each window's starts to read, for so many keys."""
    return max(30, 3000 // max(keys, 1))


def _claim_on(key: str, waiter: Waiter) -> Claim | None:
    return next((claim for claim in waiter.needs.claims if claim.key == key), None)


def _needs_only(key: str, waiter: Waiter) -> bool:
    """Whether it has no other quota, and no other lock that all its actor's messages need."""
    others = (claim for claim in waiter.needs.claims if claim.key != key)
    return not any(each.kind == "rate" or (each.kind == "lock" and each.key in waiter.needs.fixed) for each in others)
