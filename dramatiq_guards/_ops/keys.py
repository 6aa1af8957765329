"""The store's keys as operators see them, and the way back from what they type.

A scope is a limiter or an actor. It is written like a key, and stands for all the keys in it.
"""

import re
import unicodedata

from .._config import values
from .._config.errors import ConfigurationError
from .._config.keys import KeyPattern, printable, scoped_key
from .._config.limits import LimiterName
from .._guards import KINDS, SLEEP, THREADS, UNREADABLE, Kind
from .._guards.rate.claim import RateClaim
from .._worker.gate import Gate
from .operator import operator_of

_MOST_NAMES_SHOWN = 20
_UNGUARDED = {kind.name: kind for kind in (SLEEP, UNREADABLE, THREADS)}
# overrides.lua reads a key's scope in the same way.
_SCOPE = re.compile(r"(rate:|\w+:@)(\\.|[^:~\\])+")
_ESCAPE = re.compile(r"\\([\\nrt#@:~]|[xuU][0-9a-f]{2})")


class ExactKey(str):
    """A key that no person typed, such as one from a link. It is never taken for another that is spelt much like it."""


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


def scope_of(key: str) -> str | None:
    match = _SCOPE.match(key)
    return match[0] if match else None


def is_scope(key: str) -> bool:
    return scope_of(key) == key


def is_in(key: str, key_or_scope: str) -> bool:
    return key_or_scope in (key, scope_of(key))


def is_below(key: str, scope: str) -> bool:
    return key != scope and scope_of(key) == scope


def scopes_with_keys(gate: Gate, guard: str | None) -> set[str]:
    """The scopes that have other keys in them, as a limiter with a ``by`` does."""
    keys = (f"{kind}:{pattern}" for kind, pattern in gate.key_patterns(kinds_of(guard)))
    return {scope for key in keys if (scope := scope_of(key)) and scope != key}


def resolve(gate: Gate, typed: str, guard: str | None, *, every_scope: bool = False) -> list[str]:
    """The keys and scopes of this name that are active, or that the options could give.

    An actor's name means its quota and its circuit. Unless ``every_scope``, it means all its locks only if the
    guard is named or nothing else fits, so that resetting a quota never frees them by accident.
    """
    kinds = kinds_of(guard)
    patterns, scopes = gate.key_patterns(kinds), scopes_with_keys(gate, guard)
    preferred_scopes = {scope for scope in scopes if every_scope or kind_of(scope).name == RateClaim.kind}
    # A pattern that matches anything would also match a typo.
    telling = [(kind, pattern) for kind, pattern in patterns if pattern.start or guard]
    for name in _spellings(gate, typed, kinds, scopes):
        candidates = [f"{kind}:{name}" for kind in kinds]
        active = {state.key for state in operator_of(gate).describe(candidates)}
        possible = {f"{kind}:{name}" for kind, pattern in telling if pattern.matches(name)}
        for known in (active | possible | preferred_scopes, scopes):
            if found := [key for key in candidates if key in known]:
                return found
    raise _unknown_key(typed, {pattern for _, pattern in patterns})


def resolve_to_change(gate: Gate, typed: str, guard: str | None, *, every_scope: bool = False) -> list[str]:
    """A change must not reach the tenant "acme" because the tenant "acme " has gone idle."""
    keys = resolve(gate, typed, guard, every_scope=every_scope)
    if typed.endswith(" ") and not keys[0].endswith(" "):
        patterns = gate.key_patterns([kind_of(key).name for key in keys])
        if any(pattern.open_ended and pattern.matches(name_of(keys[0])) for _, pattern in patterns):
            raise ConfigurationError(
                f"The key {values.shown(typed)} ends in a space, and is not in use. "
                f"If you mean {name_of(keys[0])!r}, which is another key, leave the space out."
            )
    return keys


def resolve_guarded(gate: Gate, typed: str, guard: str | None) -> list[str]:
    """Only a guard's key has a state that can be paused or reset."""
    keys = resolve_to_change(gate, typed, guard)
    if guarded := [key for key in keys if kind_of(key).name in KINDS]:
        return guarded
    raise ConfigurationError(
        f"{values.shown(typed)} is no quota, lock or circuit: its messages only wait for a fixed time. "
        "You can release or purge them."
    )


def possible_keys(gate: Gate, typed: str, guard: str | None) -> tuple[list[str], list[str]]:
    """The keys and scopes in the options whose names contain this text, and those that it would give as a value."""
    kinds = kinds_of(guard)
    patterns, scopes = gate.key_patterns(kinds), scopes_with_keys(gate, guard)
    fixed = {f"{kind}:{pattern.start}" for kind, pattern in patterns if not pattern.open_ended}
    named = {key for key in fixed | scopes if folded(typed) in folded(name_of(key))}
    whole = _as_shown(typed, kinds, scopes)
    templates = [(kind, pattern) for kind, pattern in patterns if pattern.open_ended]
    as_whole = {f"{kind}:{whole}" for kind, pattern in templates if pattern.start and pattern.matches(whole)}
    as_value = {f"{kind}:{pattern.start}{printable(typed)}" for kind, pattern in templates}
    return sorted(named), sorted(as_whole or as_value)


def folded(text: str) -> str:
    """Text as a search compares it."""
    return unicodedata.normalize("NFC", text).casefold()


def accent_forms(text: str) -> list[str]:
    """An accent may be part of its letter or follow it, and the two look the same."""
    return list(dict.fromkeys([text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]))


def _spellings(gate: Gate, typed: str, kinds: list[str], scopes: set[str]) -> list[str]:
    """The names that may be meant, the likeliest first."""
    if isinstance(typed, ExactKey):
        return [typed]
    # Spaces around a key count as part of it only if such a key is active.
    names = [name for form in accent_forms(typed) for name in (form, _as_shown(form, kinds, scopes))]
    literal = [f"{kind}:{name}" for name in dict.fromkeys(names) for kind in kinds]
    active = [name_of(state.key) for state in operator_of(gate).describe(literal)]
    bare = typed.strip()
    head, colon, rest = bare.partition(":")
    as_limiter, as_actor = values.explained(LimiterName.of, head, "The key") + colon + rest, "@" + bare
    tidied = [name if _is_escaped(name) else _as_shown(name, kinds, scopes) for name in (bare, as_limiter, as_actor)]
    return list(dict.fromkeys(active + tidied))


def _is_escaped(name: str) -> bool:
    """Whether it has backslashes, all of which could come from ``status``."""
    return "\\" in name and "\\" not in _ESCAPE.sub("", name)


def _as_shown(name: str, kinds: list[str], scopes: set[str]) -> str:
    """An operator may type a tenant as the message has it, while the store has it escaped or shortened."""
    head, colon, rest = name.partition(":")
    has_scope = colon and any(scope_of(f"{kind}:{name}") in scopes for kind in kinds)
    return scoped_key(head, rest) if has_scope else printable(name)


def _unknown_key(typed: str, patterns: set[KeyPattern]) -> ConfigurationError:
    names = sorted(str(pattern) for pattern in patterns if pattern.start)
    hint = " For a key made from a message's arguments, name its guard." if KeyPattern("", True) in patterns else ""
    return ConfigurationError(
        f"No guard has the key {values.shown(typed)}.{values.suggestion(typed, names)} "
        f"The actors use: {', '.join(names[:_MOST_NAMES_SHOWN]) or 'none'}. 'status' lists the keys in use.{hint}"
    )
