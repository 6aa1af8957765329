"""What operators read from the store, and change in it. Times are the store's, in milliseconds.

A question may take several reads, and a waiter may go between them.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cached_property
from itertools import chain, islice
from typing import Any, Literal, TypeVar, cast

from msgspec import Struct

from .._config.errors import ConfigurationError
from .._lines.claims import BROKER_LENGTH, Items
from .._lines.totals import Totals, milliseconds, pairs, read_totals
from .._store import Store
from .._store.clients import pattern_for
from .._worker.gate import Gate
from .records import (
    KeyState,
    Needs,
    Pools,
    Priority,
    Waiter,
    name_for,
    name_in_order,
    priority_text,
    rank_text,
    tenant_text,
)

T = TypeVar("T")
Condition = Literal["open", "paused", "overridden"]

#: How many keys one script is given, and how many entries one command reads, so that each stays short.
_KEYS_AT_ONCE, _PAGE = 100, 500
_INDEXES = {"open": "v1:open", "paused": "v2:paused", "overridden": "v2:override_ends"}


class _Reading(Struct):
    """The answer of read.lua."""

    waiters: list[Waiter | None]
    needs: list[Needs | None]
    needs_names: Items[str]
    #: By lane, the key that its group stands at.
    places: dict[str, str]
    names: Items[str] = ()
    states: Items[KeyState] = ()
    keys_read: int = 0
    pools: Pools | None = None

    def found(self, names: Iterable[str]) -> list[Waiter]:
        """The waiters that are still there, with their names and their needs."""
        needs, found = dict(zip(self.needs_names, self.needs, strict=True)), []
        for name, waiter in zip(names, self.waiters, strict=True):
            if waiter and (its_needs := needs[waiter.needs_name]):
                waiter.name, waiter.needs = name, its_needs
                inherited = waiter.inherited_priority
                waiter.priority = its_needs.priority if inherited is None else min(inherited, its_needs.priority)
                found.append(waiter)
        return found


class ChangedError(ConfigurationError):
    """A change was not made, because its key is no longer as the operator saw it."""


_ANSWERS: Any = list | dict


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


def _pattern(start: str, part: str | None) -> str:
    """For names that have this start, and later this ASCII text in any letter case."""
    in_either_case = re.sub("[a-zA-Z]", lambda letter: f"[{letter[0]}{letter[0].swapcase()}]", pattern_for(part or ""))
    return pattern_for(start) + (in_either_case if part else "")


def _placed(waiters: list[Waiter], places: dict[str, str]) -> list[Waiter]:
    for waiter in waiters:
        waiter.at = waiter.at if waiter.state else places.get(waiter.lane)
    return waiters


def _scored(reply: list[str]) -> Iterator[tuple[str, float]]:
    return zip(reply[::2], map(float, reply[1::2]), strict=True)


class Operator:
    """It lasts for one question, so it reads the pools only once."""

    def __init__(self, store: Store, *, salvaged: bool = False) -> None:
        self._store, self._prefix, self._salvaged = store, store.prefix, salvaged
        self.read, self.lines = store.read, store.prefix + "v3:" + "salvaged:" * salvaged

    def _ask(self, **question: object) -> _Reading:
        reading = self._store.run("read", question | {"pools": "pools" not in vars(self)}, _Reading)
        vars(self).setdefault("pools", reading.pools)
        return reading

    @cached_property
    def pools(self) -> Pools:
        """They come with the first answer, whatever it is to."""
        return cast(Pools, self._ask().pools)

    def _long_reply(self, *command: object) -> list[Any]:
        return self._store.run("read", {"command": list(map(str, command))}, _ANSWERS) or []

    def totals(self) -> Totals:
        return read_totals(self._store)

    def now(self) -> int:
        return milliseconds(self.read([("TIME",)])[0])

    def describe(
        self, keys: Iterable[str], *, idle_too: bool = False, most_lanes: int = 0, most_starts: int = 0
    ) -> Iterator[KeyState]:
        def run(batch: list[str]) -> list[KeyState]:
            reading = self._ask(keys=batch, idle_too=idle_too, most_lanes=most_lanes, most_starts=most_starts)
            found = {each.name: each for each in reading.found(reading.names)}
            for state in reading.states:
                state.firsts = [found[front[0]] for front in state.fronts if front[0] in found]
            rest = batch[reading.keys_read :]
            return [*reading.states, *(run(rest) if rest else ())]

        # A key's line costs as much to read as its state.
        parts = list(batches(keys, _KEYS_AT_ONCE * 3 // 5 if most_lanes else _KEYS_AT_ONCE))
        # Of a long list, the store works on one part while the caller works on the last.
        with ThreadPoolExecutor(2) if len(parts) > 10 else nullcontext() as threads:
            yield from chain.from_iterable((threads.map if threads else map)(run, parts))

    def _scan(self, *command: str, pattern: str) -> Iterator[list[str]]:
        cursor = None
        while str(cursor) != "0":
            cursor, page = self._long_reply(*command, cursor or 0, "MATCH", pattern, "COUNT", 2 * _PAGE)
            yield page or []

    def _entries(self, command: str, name: str, start: str, part: str | None) -> Iterator[tuple[str, float]]:
        return chain.from_iterable(
            map(_scored, self._scan(command, self._prefix + name, pattern=_pattern(start, part)))
        )

    def list_active_keys(self, start: str = "", part: str | None = None, *, thorough: bool = False) -> Iterator[str]:
        """Those that have a state, or lately had one. Only a ``thorough`` search finds those of format 1."""
        if not thorough:
            return (key for key, _ in self._entries("ZSCAN", "v2:idle", start, part))
        prefix = self._prefix + "v1:state:"
        pages = self._scan("SCAN", pattern=_pattern(prefix + start, part))
        return (name.removeprefix(prefix) for page in pages for name in page)

    def list_blocked_keys(
        self, start: str = "", part: str | None = None, *, most: int | None = None
    ) -> Iterator[tuple[str, int]]:
        """With how many wait for each. With ``most``, so many of the longest lines will do."""
        counts = dict(
            _scored(self._long_reply("ZREVRANGE", self.lines + "counts", 0, most - 1, "WITHSCORES"))
            if most
            else self._entries("ZSCAN", "v3:counts", start, part)
        )
        # Waiters of formats 1 and 2, until they have been migrated.
        for key, count in dict(self._entries("HSCAN", "v1:counts", start, part)).items():
            counts[key] = counts.get(key, 0) + count
        return ((key, int(count)) for key, count in counts.items())

    def list_unusual_keys(self, condition: Condition, start: str = "", part: str | None = None) -> Iterator[str]:
        """The keys and scopes that have an open circuit, a pause or an override."""
        now = self.now()
        return (key for key, ends in self._entries("ZSCAN", _INDEXES[condition], start, part) if ends > now)

    def count_unusual_keys(self, condition: Condition, now: int, most: int) -> tuple[int, list[str]]:
        """How many there are, and those that will last longest."""
        name = self._prefix + _INDEXES[condition]
        count, keys = self.read(
            [("ZCOUNT", name, now + 1, "+inf"), ("ZREVRANGEBYSCORE", name, "+inf", now + 1, "LIMIT", 0, most)]
        )
        return count, [key.decode() for key in keys]

    def names_in(self, hash: str) -> list[str]:
        return list(map(bytes.decode, self.read([("HKEYS", self.lines + hash)])[0]))

    def bodies(self, names: Sequence[str]) -> Iterator[bytes | None]:
        """Messages may be large, so each command reads few."""
        for batch in batches(names, 100):
            yield from chain(*self.read([("HMGET", self.lines + "bodies", *some) for some in batches(batch, 10)]))

    def waiters(self, names: Sequence[str]) -> list[Waiter]:
        """Those that are still there, with their needs. ``place`` finds the key of one that is in its lane."""
        parts = batches(names, _PAGE)
        return [waiter for part in parts for waiter in self._ask(names=part, salvaged=self._salvaged).found(part)]

    def place(self, waiters: list[Waiter]) -> list[Waiter]:
        """Gives each that is in its lane the key that its group stands at."""
        lanes = batches({waiter.lane for waiter in waiters if not waiter.state}, _KEYS_AT_ONCE)
        return _placed(waiters, dict(item for part in lanes for item in self._ask(lanes=part).places.items()))

    def find(self, id: str) -> list[Waiter]:
        """The waiters of one message. It has more than one if it has been delivered twice."""
        reading = self._ask(twins=name_for(id))
        return _placed([each for each in reading.found(reading.names) if each.id == id], reading.places)

    def oldest_first(self, actor: str) -> Iterator[list[str]]:
        """Pages of the names of an actor's waiters. ``actor`` is as ``names_in("actors")`` has it."""
        name, start, size = f"{self.lines}ages:{actor}", "-inf", 50
        while True:
            # A page ends at a ticket, so that nobody is missed when others leave meanwhile.
            last = pairs(self.read([("ZRANGEBYSCORE", name, start, "+inf", "WITHSCORES", "LIMIT", size - 1, 1)])[0])
            end = f"{last[0][1]:.0f}" if last else "+inf"
            if names := self._long_reply("ZRANGEBYSCORE", name, start, end):
                yield names
            if not last:
                return
            start, size = f"({end}", min(size * 4, 2 * _PAGE)

    def oldest_of_each_actor(self) -> list[str]:
        firsts = self.read([("ZRANGE", f"{self.lines}ages:{actor}", 0, 0) for actor in self.names_in("actors")])
        return [name.decode() for name in chain(*firsts)]

    def list_line(self, key: str, most: int) -> list[str]:
        """The names of some waiters from the front of a key's line, without a search through all the others."""
        fronts = [each for state in self.describe([key], most_lanes=most) for each in state.firsts]
        lanes = [f"{self.lines}lane:{each.lane}" for each in fronts if not each.state]
        order, *members = self.read(
            [("ZRANGE", f"{self.lines}order:{key}", 0, most - 1)]
            + [("ZRANGE", lane, 0, (most - 1) // len(lanes)) for lane in lanes]
        )
        names = [*(each.name for each in fronts), *map(bytes.decode, chain(*members)), *map(name_in_order, order)]
        return list(dict.fromkeys(names))[:most]

    def timers(self, timers: Iterable[tuple[str, str]]) -> list[float]:
        """The time of each, by its address and its name (see timers.lua), or 0 if it is not set."""
        times = self.read([("ZSCORE", f"{self.lines}due:{address}", name) for address, name in timers])
        return [float(time or 0) for time in times]

    def wake_times(self, waiters: Sequence[Waiter]) -> dict[str, float]:
        """By name, for those that sleep."""
        times = self.timers((each.address, "!" + each.name) for each in waiters)
        return {waiter.name: time or self.pools.now for waiter, time in zip(waiters, times, strict=True)}

    def turns(self, places: Iterable[tuple[str, Priority]], most: int) -> list[dict[str, float]]:
        """What turns.lua keeps for each key and priority."""
        names = [f"{self.lines}turns:{priority_text(priority)}:{key}" for key, priority in places]
        return [dict(pairs(tags)) for tags in self.read([("ZRANGE", name, 0, most, "WITHSCORES") for name in names])]

    def older_in_lanes(self, waiter: Waiter, lanes: Iterable[str]) -> list[int]:
        return self.read([("ZCOUNT", f"{self.lines}lane:{lane}", "-inf", waiter.ticket - 1) for lane in lanes])

    def older_of_its_actor(self, waiter: Waiter) -> int:
        ages = f"{self.lines}ages:{waiter.needs.address[:BROKER_LENGTH]}{waiter.needs.actor}"
        return int(self.read([("ZRANK", ages, waiter.name)])[0] or 0)

    def ahead_in_order(self, waiter: Waiter) -> tuple[int, Waiter | None]:
        """For one that is behind at a lock: how many it is behind, and the first of them. See orders.lua."""
        tenant = tenant_text(dict(waiter.orders).get(waiter.at or ""))
        name, rank = f"{self.lines}order:{waiter.at}", rank_text(waiter.rank_in_order)
        spans = [(name, f"[{tenant}{each}\t", f"({tenant}{each}\t{rank}") for each in self.pools.due]
        counts = self.read([("ZLEXCOUNT", *span) for span in spans])
        firsts = self.read([("ZRANGEBYLEX", *span, "LIMIT", 0, 1) for span in spans])
        found = self.place(self.waiters([name_in_order(member) for first in firsts for member in first]))
        return sum(counts), min(found, key=lambda each: each.rank_in_order, default=None)

    def steer(self, action: str, names: Sequence[str], **more: object) -> list[Any]:
        """See steer.lua."""
        requests = (_given(action=action, names=batch, **more) for batch in batches(names, _KEYS_AT_ONCE))
        answers = [answer for request in requests for answer in self._store.run("steer", request, _ANSWERS)]
        if {"changed": True} in answers:
            raise ChangedError("It has changed since you saw it, so nothing was done. Look again.")
        return answers


def operator_of(gate: Gate) -> Operator:
    return Operator(gate.runtime.store)


def _given(**fields: object) -> dict[str, object]:
    """Lua would read a null as a value."""
    return {name: value for name, value in fields.items() if value is not None}
