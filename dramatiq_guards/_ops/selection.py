"""Finding the waiting messages that an operator means."""

import heapq
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import repeat
from typing import Any, NamedTuple, TypedDict

from dramatiq import Message, MessageProxy

from .._config import values
from .._config.errors import ConfigurationError
from .._config.keys import printable
from .._config.parameters import Reader
from .._lines.claims import BROKER_LENGTH, broker_prefix
from .._lines.totals import pairs
from .._worker.gate import Gate
from .keys import is_in, kind_of, kinds_of, resolve, resolve_to_change
from .messages import locate, read_messages, unknown_id
from .operator import operator_of
from .records import Waiter

#: Called with how many are done, and how many there are.
Progress = Callable[[int, int], object]

#: How many waiters count as the front of a line.
_FRONT = 50


class Filters(TypedDict, total=False):
    """A message must pass each filter that is given."""

    #: With a key, that key under this guard. Alone, the messages that this guard holds now.
    guard: str | None
    actor: str | None
    #: Arguments by their parameters' names, compared as text.
    args: Mapping[str, Any] | None
    ids: str | Iterable[str] | None


class Match(NamedTuple):
    waiter: Waiter
    #: Only if it was asked for, and can be decoded.
    message: Message[Any] | None
    now: int


def _ticket(match: Match) -> int:
    return match.waiter.ticket


class Selection:
    def __init__(
        self, gate: Gate, key: str | None, filters: Filters, *, with_messages: bool = False, to_change: bool = False
    ) -> None:
        for name in filters.keys() - Filters.__annotations__.keys():
            # Passing over a misspelt filter would select too much.
            raise TypeError(f"There is no filter {name!r}.{values.suggestion(name, Filters.__annotations__)}")
        guard, actor, args, ids = filters.get("guard"), filters.get("actor"), filters.get("args"), filters.get("ids")
        self._operator, self._with_messages = operator_of(gate), with_messages
        self._broker_prefix = broker_prefix(gate.runtime.placement.broker_name)
        self.keys = None if key is None else (resolve_to_change if to_change else resolve)(gate, key, guard)
        self._held_by_kinds = kinds_of(guard) if key is None and guard is not None else None
        self._actor = None if actor is None else _known_actor(gate, actor)
        self._arguments = ArgumentFilter(gate, args, self._actor) if args else None
        self._ids = None if ids is None else [ids] if isinstance(ids, str) else list(ids)
        self._passed: dict[tuple[str, str | None], bool] = {}
        self.has_filters = bool(self._held_by_kinds or self._actor or self._arguments) or self._ids is not None
        self.is_everything = key is None and not self.has_filters

    def oldest_first(self, progress: Progress | None = None, most_examined: int | None = None) -> Iterator[Match]:
        if self._ids is None:
            return self._search(progress, most_examined)
        return iter(sorted(self._matches(self._with_ids(self._ids)), key=_ticket))

    def line_first(self, most_examined: int | None) -> Iterator[Match]:
        """The front of the key's own line needs no search, so it comes at once however many others wait."""
        keys = self.keys if self.keys and self._ids is None else ()
        front = dict.fromkeys(name for key in keys for name in self._operator.list_line(key, _FRONT))
        yield from sorted(self._matches(self._operator.waiters(list(front))), key=_ticket)
        yield from (match for match in self.oldest_first(None, most_examined) if match.waiter.name not in front)

    def _search(self, progress: Progress | None, most_examined: int | None) -> Iterator[Match]:
        operator, examined = self._operator, 0
        counts = pairs(operator.read([("HGETALL", operator.lines + "actors")])[0])
        actors = {actor: int(count) for actor, count in counts if self._is_wanted(actor, actor[BROKER_LENGTH:])}
        total = sum(actors.values())

        def matches_of(actor: str) -> Iterator[Match]:
            nonlocal examined
            pages = operator.oldest_first(actor)
            while (most_examined is None or examined < most_examined) and (names := next(pages, None)):
                examined += len(names)
                if progress:
                    progress(examined, max(total, examined))
                yield from self._matches(operator.waiters(names))

        return heapq.merge(*map(matches_of, actors), key=_ticket)

    def _with_ids(self, typed: list[str]) -> list[Waiter]:
        """It is an error if the store knows none of them."""
        waiters = {waiter.name: waiter for id in typed for waiter in locate(self._operator, id)}
        if typed and not waiters:
            raise unknown_id(typed[0])
        return list(waiters.values())

    def _matches(self, waiters: list[Waiter]) -> Iterator[Match]:
        operator = self._operator
        waiters = [each for each in waiters if each.state != "taken" and self._passes(each)]
        if self._arguments:
            read = zip(waiters, read_messages(operator, waiters), strict=True)
            waiters = [waiter for waiter, message in read if message and self._arguments.passes(message)]
        if not waiters:
            return iter(())
        operator.place(waiters)
        if self._held_by_kinds:
            waiters = [each for each in waiters if each.at and kind_of(each.at).name in self._held_by_kinds]
        messages = read_messages(operator, waiters) if self._with_messages else repeat(None)
        return map(Match, waiters, messages, repeat(operator.now()))

    def _passes(self, waiter: Waiter) -> bool:
        """Whether it is of the broker and the actor, and needs the key. That is the same for many waiters."""
        if (passes := self._passed.get((waiter.needs_name, waiter.at))) is None:
            has_key = self.keys is None or any(is_in(need, key) for need in waiter.keys for key in self.keys)
            passes = has_key and self._is_wanted(waiter.needs.address, waiter.needs.actor)
            self._passed[waiter.needs_name, waiter.at] = passes
        return passes

    def _is_wanted(self, address: str, actor: str) -> bool:
        return address.startswith(self._broker_prefix) and self._actor in (None, actor)


def _known_actor(gate: Gate, typed: str) -> str:
    """An actor that a deploy has removed is known for as long as its messages wait."""
    name = printable(typed.strip().removeprefix("@"))
    known = {*map(printable, gate.broker.actors), *operator_of(gate).totals().waiting_by_actor}
    if name not in known:
        raise ConfigurationError(f"No actor has the name {values.shown(typed)}.{values.suggestion(name, known)}")
    return name


def _texts(value: Any) -> tuple[str, ...]:
    """The ways in which a person would type a value: as Python shows it, or as JSON."""
    if isinstance(value, str):
        return (value,)
    return (str(value),) if type(value) is int else (str(value), json.dumps(value, default=str))


def _is_typed_as(value: Any, texts: set[str]) -> bool:
    return not texts.isdisjoint(_texts(value))


class ArgumentFilter:
    """Selects messages by their arguments, which are compared as text."""

    def __init__(self, gate: Gate, wanted: Mapping[str, Any], actor: str | None) -> None:
        self._wanted = {name: set(_texts(value)) for name, value in wanted.items()}
        plans = [plan for plan in gate.plans() if actor in (None, printable(plan.actor.actor_name))]
        declared = {each.name: each for plan in plans for each in plan.options.parameters.declared.values()}
        takes_any_name = any(each.kind is each.VAR_KEYWORD for each in declared.values())
        for name in wanted:
            if plans and name not in declared and not takes_any_name:
                owner = f"Actor {actor!r} has no" if actor else "No actor has a"
                raise ConfigurationError(f"{owner} parameter {values.shown(name)}.{values.suggestion(name, declared)}")
        #: By actor and parameter. They find an argument that was passed by position, or left to its default.
        self._readers: dict[tuple[str, str], Reader[Any]] = {
            (plan.actor.actor_name, name): plan.options.parameters.reader(name)
            for plan in plans
            for name in wanted.keys() & plan.options.parameters.declared.keys()
        }

    def passes(self, message: Message[Any]) -> bool:
        return all(self._has(message, name, texts) for name, texts in self._wanted.items())

    def _has(self, message: Message[Any], name: str, texts: set[str]) -> bool:
        if name in message.kwargs:
            return _is_typed_as(message.kwargs[name], texts)
        read = self._readers.get((message.actor_name, name))
        try:
            return read is not None and _is_typed_as(read(MessageProxy(message)), texts)
        except TypeError:
            # The message does not give this argument.
            return False
