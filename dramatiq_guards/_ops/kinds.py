"""The kinds of key that operators see: each guard's, and the two that belong to no guard."""

from .._config import values
from .._guards.kinds import KINDS, SLEEP, UNREADABLE, Kind

_UNGUARDED = {kind.name: kind for kind in (SLEEP, UNREADABLE)}


def kind_of(key: str) -> Kind:
    name = key.partition(":")[0]
    return KINDS.get(name) or _UNGUARDED[name]


def name_of(key: str) -> str:
    """A key as operators see and type it."""
    return key.partition(":")[2]


def kind_for(guard: str) -> Kind:
    """A guard may be called by its kind, its class or another usual word, in any letter case."""
    letters = "".join(filter(str.isalpha, guard.lower()))
    for kind in (KINDS | _UNGUARDED).values():
        if letters in (kind.name, kind.guard.lower(), *kind.spellings):
            return kind
    raise ValueError(f"use {', '.join(map(repr, KINDS))}, or a guard's class name.")


def kinds_of(guard: str | None) -> list[str]:
    """With no guard, all kinds."""
    return [*KINDS, *_UNGUARDED] if guard is None else [values.explained(kind_for, guard, "The guard").name]
