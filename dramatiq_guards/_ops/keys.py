"""From what an operator types to the store's keys and scopes."""

from .._config import values
from .._config.errors import ConfigurationError
from .._config.keys import KeyPattern, printable, scoped_key
from .._config.limits import LimiterName
from .._guards.kinds import KINDS
from .._guards.rate.claim import RateClaim
from .._worker.gate import Gate
from .kinds import kind_of, kinds_of, name_of
from .scopes import scope_of

_MOST_NAMES_SHOWN = 20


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
        active = {state.key for state in gate.runtime.operator.describe(candidates)}
        possible = {f"{kind}:{name}" for kind, pattern in telling if pattern.matches(name)}
        for known in (active | possible | preferred_scopes, scopes):
            if found := [key for key in candidates if key in known]:
                return found
    raise _unknown_key(typed, {pattern for _, pattern in patterns})


def resolve_guarded(gate: Gate, typed: str, guard: str | None) -> list[str]:
    """Only a guard's key has a state that can be paused or reset."""
    keys = resolve(gate, typed, guard)
    if guarded := [key for key in keys if kind_of(key).name in KINDS]:
        return guarded
    raise ConfigurationError(
        f"{values.shown(typed)} is no quota, lock or circuit: its messages only wait for a fixed time. "
        "You can release or purge them."
    )


def _spellings(gate: Gate, typed: str, kinds: list[str], scopes: set[str]) -> list[str]:
    """The names that may be meant, the likeliest first."""
    # Spaces around a key, and backslashes that are no escapes, count as part of it only if such a key is active.
    literal = [f"{kind}:{name}" for name in (typed, _as_shown(typed, kinds, scopes)) for kind in kinds]
    active = [name_of(state.key) for state in gate.runtime.operator.describe(literal)]
    bare = typed.strip()
    head, colon, rest = bare.partition(":")
    as_limiter, as_actor = values.explained(LimiterName.of, head, "The key") + colon + rest, "@" + bare
    tidied = [name if "\\" in name else _as_shown(name, kinds, scopes) for name in (bare, as_limiter, as_actor)]
    return list(dict.fromkeys(active + tidied))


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
