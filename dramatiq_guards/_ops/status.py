"""One key's state, as operators see it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .._config.rates import Rate
from .._guards.circuit.demand import CircuitClaim
from .._lines.operator import Operator
from .._lines.operator_replies import KeyState
from .keys import kind_of, name_of, scope_of

CircuitState = Literal["closed", "open", "probing"]


@dataclass(frozen=True, slots=True)
class Quota:
    used: float
    limit: int
    period: int
    burst: int | None
    #: For a calendar quota, how soon it refills.
    resets_in: int | None = None

    @property
    def capacity(self) -> int:
        return self.burst or self.limit

    @property
    def is_full(self) -> bool:
        return self.used + 1 > self.capacity


@dataclass(frozen=True, slots=True)
class Override:
    """A limit that an operator has set. The two values are text for people to read."""

    #: What it was set on: the key itself, or its whole limiter or actor.
    key: str
    value: str
    #: What the code or a variable says, if that is known.
    original: str | None
    #: ``None`` means until it is unset.
    ends_in: int | None


@dataclass(frozen=True, slots=True)
class Opening:
    """Since when and why a circuit is open."""

    #: How long ago it opened. A failed probe does not change that.
    age: int
    #: The last failure.
    actor: str
    error: str | None


@dataclass(frozen=True, slots=True)
class KeyStatus:
    """One key's state. Times are in milliseconds, and ``None`` where unknown or not applicable."""

    guard: str
    key: str
    waiting: int
    oldest_wait: int | None
    time_to_drain: int | None
    quotas: tuple[Quota, ...]
    holders: int | None
    holder_limit: int | None
    circuit: CircuitState | None
    #: How long until an open circuit is probed.
    open_for: int | None
    paused: bool
    #: ``None`` on a paused key means until it is resumed.
    paused_for: int | None
    #: Why messages wait, if it is not for the guard itself.
    reason: str | None = None
    #: The runs of the last decay, for a circuit with an ``exception_rate``.
    runs: int | None = None
    #: How many may run at once, while a circuit that has just closed restarts.
    restart_limit: int | None = None
    #: The limiter or the actor that it belongs to, if that is not the key itself.
    scope: str | None = None
    #: What was paused: the key itself, or its whole limiter or actor.
    paused_by: str | None = None
    override: Override | None = None
    opening: Opening | None = None


def describe(operator: Operator, keys: Sequence[str], *, idle_too: bool = False) -> list[KeyStatus]:
    return [_status(state) for state in operator.describe(keys, idle_too=idle_too)]


def _status(state: KeyState) -> KeyStatus:
    kind, scope, opening = kind_of(state.key), scope_of(state.key), state.opening
    quotas = sorted(state.quotas, key=lambda quota: quota.period)
    return KeyStatus(
        guard=kind.guard,
        key=name_of(state.key),
        waiting=state.waiting,
        oldest_wait=state.oldest,
        time_to_drain=state.drains_in,
        quotas=tuple([Quota(each.used, each.count, each.period, each.burst, each.resets_in) for each in quotas]),
        holders=state.holders if kind.has_holders else None,
        holder_limit=state.limit,
        circuit=_circuit(state) if kind.name == CircuitClaim.kind else None,
        open_for=state.open_for,
        paused=state.paused,
        paused_for=state.paused_for,
        reason=_reason(state),
        runs=state.runs,
        restart_limit=state.restart_limit,
        scope=name_of(scope) if scope and scope != state.key else None,
        paused_by=state.paused_by and name_of(state.paused_by),
        override=_override(state),
        opening=Opening(opening.age, opening.actor, opening.error or None) if opening else None,
    )


def _circuit(state: KeyState) -> CircuitState:
    if state.open_for is None:
        return "closed"
    return "probing" if state.holders else "open"


def _override(state: KeyState) -> Override | None:
    if not (override := state.override):
        return None
    # A deploy may have changed the code since the override began, so the key's last start knows best.
    replaced = "; ".join(str(Rate(*quota.original)) for quota in state.quotas if quota.original)
    original = replaced or (str(state.original_limit) if state.original_limit else override.original)
    return Override(name_of(override.key), override.value, original, override.ends_in)


def _reason(state: KeyState) -> str | None:
    if state.admits_none:
        return "Its limit is 0 for the first message in line."
    if state.damaged:
        return "Its state in the store is damaged. Reset the key."
    return no_worker_for(state.unserved) if state.unserved else None


def no_worker_for(routes: list[str]) -> str:
    return f"No worker runs {', or '.join(sorted(routes))}."
