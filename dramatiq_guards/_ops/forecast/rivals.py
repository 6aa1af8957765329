"""What replays of a small backlog say for sure.

Some things cannot be known, such as how long a run will take. So there is a replay for each of several such lengths,
from none to for ever. Where the times differ, the earliest is only a time before which the waiter will not start. Where
the order differs too, that time counts only those that are sure to go first.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from functools import cached_property
from typing import NamedTuple

from ..keys import name_of
from ..records import NEVER, Pools, Waiter
from .replay import Backlog, Replay

#: For each further replay: how long the unknown lasts, and by what part runs are longer than they have been. A wait
#: for one key lets others pass at the next, and a small difference can change who goes next.
_UNKNOWNS = (1, 0.05), (4000, -0.05), (NEVER, 0.05)


class Outlook(NamedTuple):
    #: The earliest that it can start, which may be ``NEVER``.
    at: float
    #: Why it may start much later.
    doubt: str | None = None
    #: How many start before it, of those that need the key that holds it.
    ahead: int | None = None


def agree(earliest: float, latest: float, now: int) -> bool:
    return latest - earliest <= max(1000, (earliest - now) / 10) or earliest >= NEVER


def doubt_of(waiter: Waiter, pools: Pools, by_key: Iterable[tuple[str, str | None]]) -> str:
    """The first that one of its keys gives, or else a general one."""
    for key, doubt in by_key:
        if doubt:
            return doubt.format(name_of(key))
    if pools.lacks_threads(waiter):
        return "it depends on when worker threads come free"
    return "it depends on how others fare at their other keys"


class Rivals:
    """Waiters that may hold each other up, and no others."""

    def __init__(self, backlog: Backlog, waiters: dict[str, Waiter]) -> None:
        self._backlog, self._waiters = backlog, waiters
        #: How many of them need each key.
        self._needed = Counter(key for waiter in waiters.values() for key in waiter.keys)
        self._replays_alone: dict[object, Replay] = {}

    @cached_property
    def _replays(self) -> list[Replay]:
        backlog, waiters = self._backlog, list(self._waiters.values())
        first = Replay(backlog, waiters)
        has_doubt = any(room.doubt or backlog.states[key].hold_time for key, room in first.rooms.items())
        has_doubt = has_doubt or any(map(backlog.pools.lacks_threads, waiters))
        return [first, *(Replay(backlog, waiters, *each) for each in _UNKNOWNS if has_doubt)]

    @cached_property
    def _keys_that_count(self) -> set[str]:
        """All but the locks that are free, and that only one waiter needs."""
        states = self._backlog.states
        return {
            key
            for key, count in self._needed.items()
            if not key.startswith("lock:") or count > 1 or states[key].holders or states[key].paused_by
        }

    def _kin_of(self, waiter: Waiter) -> object:
        """Kin keep their order whatever others do: by the orders of their locks, or else by their lane."""
        orders = tuple(order for order in waiter.orders if order[0] in self._keys_that_count)
        return orders or (waiter.lane, frozenset(self._keys_that_count.intersection(waiter.keys)))

    @cached_property
    def _kins(self) -> dict[object, list[Waiter]]:
        kins = defaultdict(list)
        for waiter in self._waiters.values():
            kins[self._kin_of(waiter)].append(waiter)
        return kins

    def _has_rough_turns(self) -> bool:
        """Tenants take exact turns only within one group, at its first quota. Elsewhere, age has a say too."""
        keys, groups = self._keys_that_count, {tuple(each.needs.fixed) for each in self._waiters.values()}
        turns = [(key, stored) for (key, _), (stored, _) in self._backlog.turns.items() if key in keys]
        if not turns:
            return False
        later_keys = next(iter(groups))[1:]
        has_locks = any(key.startswith("lock:") for key in keys)
        return len(groups) > 1 or has_locks or any(stored and key in later_keys for key, stored in turns)

    @cached_property
    def _sure_of_place(self) -> Container[str]:
        keys, (first, *others) = self._keys_that_count, self._replays
        if len(self._kins) == 1:
            return self._waiters
        if self._has_rough_turns():
            return ()
        # No number of replays can try every length of a run, which may let those with other keys pass.
        have_same_keys = all(self._needed[key] == len(self._waiters) for key in keys)
        names = first.starts if have_same_keys else first.unguessed
        return {name for name in names if all(play.ahead.get(name) in (None, first.ahead[name]) for play in others)}

    @cached_property
    def _stopped_locks(self) -> set[str | None]:
        """Those whose order waits for a message's backoff."""
        sleeping = (each.needs for each in self._waiters.values() if each.state == "asleep")
        return {key for needs in sleeping if needs.ordered for key in needs.orders}

    def outlook(self, waiter: Waiter) -> Outlook | None:
        """Nothing if the replay was cut short before its start."""
        backlog, name, first = self._backlog, waiter.name, self._replays[0]
        if name not in first.starts:
            return None
        times, ahead = [play.starts.get(name, NEVER) for play in self._replays], first.ahead[name]
        if name not in self._sure_of_place:
            # It cannot start sooner than it would with only its kin.
            if (kin := self._kin_of(self._waiters[name])) not in self._replays_alone:
                self._replays_alone[kin] = Replay(backlog, self._kins[kin])
            alone = self._replays_alone[kin]
            times, ahead = [alone.starts.get(name, backlog.pools.now)], alone.ahead.get(name, 0)
        elif waiter.state == "behind" and waiter.at in self._stopped_locks:
            return Outlook(min(times), "an earlier message keeps its place if it fails again", ahead)
        elif agree(min(times), max(times), backlog.pools.now):
            return Outlook(times[0], None, ahead)
        doubts = [(key, first.rooms[key].doubt) for key in self._waiters[name].keys]
        return Outlook(min(times), doubt_of(waiter, backlog.pools, doubts), ahead)
