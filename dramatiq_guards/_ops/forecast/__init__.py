"""When waiters will start, and in what order, if no more arrive.

A small backlog is read whole and replayed (rivals.py). Of a large one only the front of a line is read, and a waiter's
start follows from its place there.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from statistics import fmean, pstdev

from msgspec.structs import replace

from ..operator import Operator
from ..records import NEVER, Claim, KeyState, Waiter
from .replay import Backlog
from .rivals import Outlook, Rivals, agree, doubt_of
from .room import Room

#: The largest backlog that is replayed.
_MOST_WAITERS = 1000
#: How many lanes or waiters of a long line are read. The rest are taken to be like those.
_SAMPLE = 50
#: So much is read only for a question about no more keys than these.
_FEW_KEYS = 10
_COSTS = "the messages that wait for {} differ in their costs"
_TURNS = "it depends on where its tenant's turn falls in the round"


class Forecast:
    """Estimates when the waiters that need any of ``keys`` will start."""

    def __init__(self, operator: Operator, keys: Sequence[str]) -> None:
        self.operator, self._keys, self.pools = operator, keys, operator.pools
        self.now, self.is_whole = self.pools.now, self.pools.waiters <= _MOST_WAITERS
        self._known: dict[str, KeyState] = {}

    @cached_property
    def by_key(self) -> dict[str, list[Waiter]]:
        """The waiters that need each key, if the backlog is small."""
        operator, by_key = self.operator, defaultdict(list)
        for waiter in operator.place(operator.waiters(operator.names_in("waiters") if self.is_whole else [])):
            for key in waiter.keys if waiter.state != "taken" else ():
                by_key[key].append(waiter)
        return dict(by_key)

    @cached_property
    def wakes_at(self) -> dict[str, float]:
        """By name, for those of a small backlog that sleep."""
        asleep = {each.name: each for waiters in self.by_key.values() for each in waiters if each.state == "asleep"}
        return self.operator.wake_times(list(asleep.values()))

    def known_at(self, state: KeyState) -> list[Waiter]:
        """All that the key holds, if the backlog is small. Otherwise the oldest of all, which a sample could miss."""
        is_sample = not self.is_whole and any(front[2] > 1 for front in state.fronts)
        known = self._oldest if is_sample else self.by_key.get(state.key, [])
        return [each for each in known if each.at == state.key]

    @cached_property
    def _oldest(self) -> list[Waiter]:
        return self.operator.place(self.operator.waiters(self.operator.oldest_of_each_actor()))

    @cached_property
    def _rivals(self) -> dict[str, Rivals]:
        """By key: those that need it, those that share a key with them, and so on."""
        first_keys: dict[str, str] = {}
        sets: dict[str, dict[str, Waiter]] = defaultdict(dict)
        for first in filter(self.by_key.__contains__, self._keys):
            keys = [first]
            for key in keys:
                if key not in first_keys:
                    first_keys[key] = first
                    sets[first] |= {each.name: each for each in self.by_key[key]}
                    keys += {other for each in self.by_key[key] for other in each.keys}
        everyone = [waiter for waiters in sets.values() for waiter in waiters.values()]
        backlog = Backlog(self.operator, everyone, self.describe(list(first_keys)))
        rivals = {first: Rivals(backlog, waiters) for first, waiters in sets.items()}
        return {key: rivals[first] for key, first in first_keys.items()}

    def read(self, keys: Sequence[str], *, idle_too: bool) -> Iterator[KeyState]:
        """The more keys there are, the less of each is read."""
        lanes, starts = _SAMPLE if len(keys) <= _FEW_KEYS else 10, max(10, 3000 // (len(keys) or 1))
        return self.operator.describe(keys, idle_too=idle_too, most_lanes=lanes, most_starts=starts)

    def describe(self, keys: Sequence[str]) -> dict[str, KeyState]:
        """Each is read once, even if it is idle."""
        if new := [key for key in dict.fromkeys(keys) if key not in self._known]:
            self._known |= {state.key: state for state in self.read(new, idle_too=True)}
        return {key: self._known[key] for key in keys}

    def _replayed(self, waiter: Waiter) -> Outlook | None:
        rivals = self._rivals.get(waiter.keys[0])
        return rivals.outlook(waiter) if rivals else None

    def of_waiter(self, waiter: Waiter) -> Outlook:
        return self._replayed(waiter) or self._sampled(waiter)

    def of_line(self, state: KeyState) -> Outlook | None:
        """For the last that the key holds."""
        if held := [waiter for waiter in self.by_key.get(state.key, ()) if waiter.at == state.key]:
            outlooks = list(filter(None, map(self._replayed, held)))
            if len(outlooks) == state.waiting:
                doubt = next(filter(None, (each.doubt for each in outlooks)), None)
                return Outlook(max(each.at for each in outlooks), doubt)
        if not state.firsts or not (claim := state.firsts[0].claim_on(state.key)):
            return None
        is_plain = all(_needs_only(state.key, each) for each in state.firsts)
        return self._bounded(state.firsts[0], [(state, claim, state.waiting)], self.now, is_plain)

    def _bounded(self, waiter: Waiter, places: list[tuple[KeyState, Claim, int]], at: float, is_plain: bool) -> Outlook:
        """By its place at each of some keys. If ``is_plain``, nothing else holds it or those ahead of it."""
        if not self.pools.serves(waiter):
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
        if doubts and agree(earliest, start(NEVER)[0], self.now):
            doubts = []
        doubts += [(state.key, _COSTS) for state, _, _, costs_vary in cheapest if costs_vary]
        is_sure = is_plain and not doubts and not self.pools.lacks_threads(waiter)
        return Outlook(earliest, None if is_sure else doubt_of(waiter, self.pools, doubts))

    def _at_least(self, waiter: Waiter, claim: Claim, place: int) -> tuple[Claim, int, bool]:
        """A claim and a place for the least that so many are likely to cost, and whether their costs vary."""
        if place == 1 or not any(rule.weighted for rule in claim.rules):
            return claim, place, False
        if len(self._keys) > _FEW_KEYS:
            return claim, 1, True
        names = self.operator.list_line(waiter.at or claim.key, _SAMPLE)
        claims = filter(None, (each.claim_on(claim.key) for each in [waiter, *self.operator.waiters(names)]))
        sample, rules = [rule for each in claims for rule in each.rules], []
        for rule in claim.rules:
            costs = [each.cost for each in sample if each.id == rule.id]
            least = fmean(costs) - 2 * pstdev(costs) / math.sqrt(min(place, len(costs)))
            rules.append(replace(rule, cost=max(least, min(costs))))
        return replace(claim, rules=rules), place, len({(each.id, each.cost) for each in sample}) > len(rules)

    def _sampled(self, waiter: Waiter) -> Outlook:
        states, key, claims = self.describe(waiter.keys), waiter.at or "", waiter.needs.claims
        if waiter.state == "asleep":
            at = max(self.now, self.operator.wake_times([waiter])[waiter.name])
            is_alone = all(states[each.key].waiting <= (each.key == key) for each in claims)
            return self._bounded(waiter, [(states[each.key], each, 1) for each in claims], at, is_alone)
        if waiter.state == "behind":
            (ahead, first), leeway = self.operator.ahead_in_order(waiter), 0
            is_plain = all(_needs_only(key, each) for each in (waiter, first or waiter))
            shared = {key, *(set(waiter.needs.fixed) & set(first.keys if first else ()))}
        else:
            (own,) = self.operator.older_in_lanes(waiter, [waiter.lane])
            ahead, leeway, rivals = self._ahead_in_line(waiter, own)
            is_plain = all(_needs_only(key, each) for each in [waiter, *rivals])
            if is_plain and waiter.needs.orders and key in waiter.needs.fixed:
                # Older ones of its actor, which need the same key, may wait at their locks and then pass it.
                is_plain = self.operator.older_of_its_actor(waiter) <= ahead
            # Other lanes may be held at their other keys, so then only its own lane is sure to go first.
            ahead, shared = ahead if is_plain else own, {key, *(set(waiter.keys) - set(waiter.needs.orders))}
        # Those ahead of it cannot start either while another of their keys is stopped.
        stopped = [state.key for state in states.values() if state.paused_by or state.open_until is not None]
        is_plain = is_plain and (not ahead or stopped in ([], [key]))

        def outlook_behind(count: int) -> Outlook:
            places = [(states[each.key], each, 1 + count * (each.key in shared)) for each in claims]
            return self._bounded(waiter, places, self.now, is_plain)._replace(ahead=ahead)

        outlook = outlook_behind(ahead)
        if leeway and not outlook.doubt and not agree(outlook.at, outlook_behind(ahead + leeway).at, self.now):
            return outlook._replace(doubt=_TURNS)
        return outlook

    def _ahead_in_line(self, waiter: Waiter, own: int) -> tuple[int, int, list[Waiter]]:
        """How many are sure to be ahead, how many more may be, and the first waiters of the other lanes that were read.

        ``own`` are ahead of it in its lane.
        """
        state = self._known.get(key := waiter.at or "")
        lanes = {name: (size, stands_for) for name, size, stands_for in (state.fronts if state else ())}
        others = [each for each in (state.firsts if state else ()) if each.name != waiter.name and lanes[each.name][0]]
        rivals = [each for each in others if each.state or each.lane != waiter.lane]
        older = self.operator.older_in_lanes(waiter, [each.lane for each in rivals])
        ahead, leeway = float(own), 0.0
        for other, count in zip(rivals, older, strict=True):
            size, stands_for = lanes[other.name]
            if other.priority_at(key) != waiter.priority_at(key):
                count = size * (other.priority_at(key) < waiter.priority_at(key))
            elif other.tenant_at(key) != waiter.tenant_at(key):
                # The other tenant's turn in this round may be past or still to come.
                share = other.needs.weight / waiter.needs.weight
                count = min(size, int(own * share))
                leeway += (min(size, math.ceil((own + 1) * share)) - count) * stands_for
            elif other.state:
                count = other.ticket < waiter.ticket
            ahead += count * stands_for
        return round(ahead), round(leeway), rivals


def _needs_only(key: str, waiter: Waiter) -> bool:
    """Whether it has no other quota, and no other lock that all its actor's messages need."""
    others = (claim for claim in waiter.needs.claims if claim.key != key)
    return not any(each.kind == "rate" or (each.kind == "lock" and each.key in waiter.needs.fixed) for each in others)
