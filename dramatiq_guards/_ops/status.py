"""A key's state as operators see it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import Literal

from .._config.limits import Rate
from .._config.values import duration_text
from .._guards.circuit import CircuitClaim
from .._lines.totals import time_of_ticket
from .forecast import Forecast
from .forecast.rivals import Outlook
from .keys import kind_of, name_of, scope_of
from .operator import Operator
from .records import NEVER, KeyState, Waiter

#: How many keys of one answer have their lines read, for their times and reasons. That doubles the cost of a key.
_MOST_FORETOLD = 10_000
_DAMAGED = "Its state in the store is damaged. Reset the key."
_period, _since, _ticket = map(attrgetter, ("period", "since", "ticket"))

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
class Observed:
    """What a service has said of one of its quotas, less what has started since."""

    name: str
    unit: str | None
    left: float
    limit: float | None
    resets_in: int


@dataclass(frozen=True, slots=True)
class Holder:
    """A run that holds a lock, or probes a circuit. A worker of 0.2.0 does not say which message it runs."""

    id: str | None
    actor: str | None
    held_for: int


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
    #: If ``time_to_drain`` cannot be known: the least that it can be.
    drains_not_before: int | None = None
    #: Up to ten of its holders, the longest first.
    running: tuple[Holder, ...] = ()
    #: What holds the messages that need it, if they are not in its line.
    note: str | None = None
    observed: tuple[Observed, ...] = ()
    #: The store's time when it was read.
    read_at: int = field(default=0, compare=False)


def describe(operator: Operator, keys: Sequence[str], *, idle_too: bool = False) -> list[KeyStatus]:
    if not keys:
        return []
    first, rest = keys[:_MOST_FORETOLD], keys[_MOST_FORETOLD:]
    forecast = Forecast(operator, first)
    rows = [status_of(state, forecast) for state in forecast.read(first, idle_too=idle_too)]
    return rows + [_status(state) for state in operator.describe(rest, idle_too=idle_too)]


def status_of(state: KeyState, forecast: Forecast) -> KeyStatus:
    held = [*state.firsts, *forecast.known_at(state)]
    oldest, outlook = (min(map(_ticket, held)), forecast.of_line(state)) if held else (None, None)
    return _status(state, oldest, outlook, _reason(state, held, forecast), _note(state, forecast))


def times_until(outlook: Outlook | None, now: int) -> tuple[int | None, int | None]:
    """How soon it comes if that is known, and otherwise how soon it can at best."""
    if not outlook or outlook.at >= NEVER:
        return None, None
    time = max(0, round(outlook.at - now))
    return (None, time) if outlook.doubt else (time, None)


def _status(
    state: KeyState,
    oldest: int | None = None,
    outlook: Outlook | None = None,
    reason: str | None = None,
    note: str | None = None,
) -> KeyStatus:
    kind, scope, opening, now = kind_of(state.key), scope_of(state.key), state.opening, state.now
    quotas, leases = sorted(state.quotas, key=_period), state.leases and sorted(state.leases, key=_since)
    time_to_drain, drains_not_before = times_until(outlook, now)
    return KeyStatus(
        guard=kind.guard,
        key=name_of(state.key),
        waiting=state.waiting,
        oldest_wait=None if oldest is None else max(0, now - time_of_ticket(oldest)),
        time_to_drain=time_to_drain,
        quotas=tuple([Quota(each.used, each.count, each.period, each.burst, each.resets_in) for each in quotas]),
        holders=state.holders if kind.has_holders else None,
        holder_limit=state.limit,
        circuit=_circuit(state) if kind.name == CircuitClaim.kind else None,
        open_for=None if state.open_until is None else max(0, state.open_until - now),
        paused=state.paused_until > now,
        paused_for=_time_left(state.paused_until, now),
        reason=_DAMAGED if state.damaged else reason,
        runs=state.runs,
        restart_limit=state.restart_limit,
        scope=name_of(scope) if scope and scope != state.key else None,
        paused_by=state.paused_by and name_of(state.paused_by),
        override=_override(state),
        opening=Opening(max(0, now - opening.since), opening.actor, opening.error or None) if opening else None,
        drains_not_before=drains_not_before,
        running=tuple([Holder(each.message, each.actor, max(0, now - each.since)) for each in leases]),
        note=note,
        read_at=now,
        observed=tuple([Observed(o.name, o.unit, o.left, o.limit, o.resets_in) for o in state.observed]),
    )


def _time_left(ends: float, now: int) -> int | None:
    return int(ends - now) if now < ends < NEVER else None


@lru_cache
def _rate_text(count: int, period: int) -> str:
    return str(Rate(count, period))


def _circuit(state: KeyState) -> CircuitState:
    if state.open_until is None:
        return "closed"
    return "probing" if state.holders else "open"


def _override(state: KeyState) -> Override | None:
    if not state.overrides:
        return None
    override = state.overrides[0]
    # A deploy may have changed the code since the override began, so the key's last start knows best.
    replaced = "; ".join(_rate_text(*quota.original) for quota in state.quotas if quota.original)
    original = replaced or (str(state.original_limit) if state.original_limit else override.original)
    return Override(name_of(override.key), override.value, original, _time_left(override.ends, state.now))


def _reason(state: KeyState, held: list[Waiter], forecast: Forecast) -> str | None:
    if unserved := [each for each in held if not forecast.pools.serves(each)]:
        return no_worker_for(unserved)
    claims = held[0].needs.claims if held and not state.overrides else ()
    if any(claim.key == state.key and claim.kind == "lock" and not claim.limit for claim in claims):
        return "Its limit is 0 for the first message in line."
    return None


def _note(state: KeyState, forecast: Forecast) -> str | None:
    if state.fronts and not forecast.is_whole:
        return None
    needing = forecast.by_key.get(state.key, ())
    if asleep := [each for each in needing if each.at == state.key and each.state == "asleep"]:
        due_in = time_text(max(0, min(forecast.wakes_at[each.name] for each in asleep) - state.now))
        how = "for their sends to pause" if state.key.startswith("unique:") else "for a fixed time, as in a backoff"
        return f"{len(asleep):,} of its messages wait {how}. The first is due in {due_in}."
    if state.waiting and not state.fronts and not forecast.is_whole:
        return "Its messages wait for a fixed time, as in a backoff."
    if not state.waiting and (elsewhere := Counter(each.at for each in needing if each.at)):
        ((key, _),) = elsewhere.most_common(1)
        others = " and other keys" if len(elsewhere) > 1 else ""
        return f"{elsewhere.total():,} of the messages that need it wait for {name_of(key)}{others}."
    # In a large backlog they cannot be counted, but a tenant's usually wait for its limiter's total.
    scope = None if state.waiting or forecast.is_whole else scope_of(state.key)
    for total in forecast.describe([scope] if scope else []).values():
        if total.waiting:
            return f"Its messages may be among the {total.waiting:,} that wait for {name_of(total.key)}."
    return None


def no_worker_for(waiters: list[Waiter]) -> str:
    routes = {f"actor {each.needs.actor!r} on {each.needs.route}" for each in waiters}
    return f"No worker {'has' if all(each.aside for each in waiters) else 'runs'} {', or '.join(sorted(routes))}."


def time_text(milliseconds: float | None) -> str:
    """A duration to the nearest second, such as ``12m 50s``."""
    if milliseconds is None:
        return "-"
    text = duration_text(milliseconds if milliseconds < 1000 else round(milliseconds, -3))
    return re.sub(r"(?<=[a-z])(?=\d)", " ", text)
