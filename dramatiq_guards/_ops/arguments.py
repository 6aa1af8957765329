"""Selecting messages by their arguments, which are compared as text."""

import json
from collections.abc import Mapping
from typing import Any

from dramatiq import Message, MessageProxy

from .._config import values
from .._config.errors import ConfigurationError
from .._config.keys import printable
from .._config.parameters import Reader
from .._worker.gate import Gate


def _texts(value: Any) -> tuple[str, ...]:
    """The ways in which a person would type a value: as Python shows it, or as JSON."""
    if isinstance(value, str):
        return (value,)
    return (str(value),) if type(value) is int else (str(value), json.dumps(value, default=str))


def _is_typed_as(value: Any, texts: set[str]) -> bool:
    return not texts.isdisjoint(_texts(value))


class ArgumentFilter:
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
