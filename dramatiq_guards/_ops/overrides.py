"""From the value given to ``set`` to the record that the store applies."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import islice

from .._config import values
from .._config.errors import ConfigurationError
from .._config.keys import KeyPattern
from .._config.limits import LimiterName, Rate, matched_rates, rates
from .._config.locks import holder_count
from .._guards.lock import LockClaim
from .._guards.rate import RateClaims
from .._guards.rate.claim import RateClaim, Rule
from .._lines.claims import Claim
from .._store import Request
from .._worker.gate import Gate
from .keys import is_in, is_scope, kind_of, name_of, scope_of
from .operator import operator_of
from .records import RuleChange

SETTABLE_KINDS = (RateClaim.kind, LockClaim.kind)
#: How many of a limiter's keys are asked which periods its callable gives.
_SAMPLED_KEYS = 200


class OverrideRecord(Request):
    """overrides.lua describes the fields."""

    value: str
    original: str | None = None
    limit: int | None = None
    changes: Sequence[RuleChange] | None = None


def override_for(gate: Gate, keys: Sequence[str], value: str | int) -> tuple[str, OverrideRecord]:
    """``keys`` are one name under several guards. A bare number means the lock, and a rate the quota."""
    is_number = not any(char.isalpha() for char in str(value))
    kinds = SETTABLE_KINDS[::-1] if is_number else SETTABLE_KINDS
    key = next((key for kind in kinds for key in keys if kind_of(key).name == kind), None)
    if key is None:
        raise ConfigurationError(f"{name_of(keys[0])!r} is no quota or lock, so it has no limit to set. Pause it.")
    build = _lock_record if kind_of(key).name == LockClaim.kind else _rate_record
    return key, values.explained(partial(build, gate, key), value, f"The limit for {name_of(key)!r}")


def _declared(gate: Gate, key: str) -> dict[KeyPattern, Claim]:
    """The limits that the code gives this key, or the keys in this scope."""
    kind, _, name = key.partition(":")
    by_guard = [plan.guards[kind].declared for plan in gate.plans() if kind in plan.guards]
    limiter = name_of(scope_of(key) or "")
    if kind == RateClaim.kind and (limiter in gate.settings.limiters or limiter in gate.settings.limit_variables):
        by_guard.insert(0, RateClaims.for_callers(LimiterName(limiter), gate.settings).declared)
    # The messages whose `by` gave nothing count as one more tenant, as in overrides.lua.
    name = re.sub(r"^([^:]*)~none$", r"\1:", name)
    return {
        pattern: claim
        for declared in by_guard
        for pattern, claim in declared.items()
        if pattern.matches(name) or is_in(f"{kind}:{pattern.start}", key)
    }


def _lock_record(gate: Gate, key: str, value: str | int) -> OverrideRecord:
    if str(value).strip() == "0":
        raise ValueError("to let nothing start, pause it.")
    limit = holder_count(value)
    declared = {claim.limit for claim in _declared(gate, key).values() if isinstance(claim, LockClaim)}
    return OverrideRecord(str(limit), ", ".join(map(str, sorted(declared))) or None, limit=limit)


def _rate_record(gate: Gate, key: str, value: str | int) -> OverrideRecord:
    new, declared = rates(value), _declared(gate, key).items()
    rules = [(pattern, rule) for pattern, claim in declared if isinstance(claim, RateClaim) for rule in claim.rules]
    old = [Rate(rule.count, rule.period) for _, rule in rules] or _rates_in_use(gate, key)
    replacements = _replacements(old, new)
    if moved := {rate.period for rate in replacements.values()} - {rate.period for rate in old}:
        _check_not_meant_for_others(gate, key, old, moved)
    if rules:
        changes = [_declared_change(*rules[index], rate) for index, rate in replacements.items()]
    else:
        # A callable may give other periods to keys that are idle now, so these changes go by the period.
        by_period = {rate.period: rate for rate in new}
        by_period |= {old[index].period: rate for index, rate in replacements.items()}
        changes = [_change(period, None, rate) for period, rate in by_period.items()]
    # The keys of a callable's limiter have no one rate.
    has_original = rules or not is_scope(key)
    original = "; ".join(str(old[index]) for index in replacements) if has_original else None
    return OverrideRecord("; ".join(map(str, new)), original or None, changes=changes)


def _check_not_meant_for_others(gate: Gate, key: str, old: list[Rate], periods: set[int]) -> None:
    """A new period may replace a key's own, but not if it is that of another of its limiter's rates."""
    scope = scope_of(key)
    if not scope or scope == key:
        return
    claims = [claim for claim in _declared(gate, scope).values() if isinstance(claim, RateClaim)]
    all_rates = [Rate(rule.count, rule.period) for claim in claims for rule in claim.rules]
    # A callable may give each tenant another period, so only its shared limits count.
    for other in all_rates or _rates_in_use(gate, scope, with_tenants=False):
        if other.period in periods:
            raise ValueError(
                f"its own rate is '{'; '.join(map(str, old))}', and {other} is another limit of {name_of(scope)!r}. "
                f"Keep its period, or set {name_of(scope)!r}."
            )


def _replacements(old: list[Rate], new: tuple[Rate, ...]) -> dict[int, Rate]:
    """The new rates, by the index of the old one that each replaces."""
    matched = matched_rates(old, new) if old else []
    return {index: rate for index, rate in enumerate(matched) if rate is not old[index]}


def _rates_in_use(gate: Gate, key: str, *, with_tenants: bool = True) -> list[Rate]:
    """What a callable has lately chosen: one rate for each period."""
    operator = operator_of(gate)
    others = (
        (each for each in operator.list_active_keys(key) if is_in(each, key)) if with_tenants and is_scope(key) else ()
    )
    quotas = [quota for state in operator.describe([key, *islice(others, _SAMPLED_KEYS)]) for quota in state.quotas]
    in_use = (Rate(*quota.original or (quota.count, quota.period)) for quota in quotas)
    return sorted({rate.period: rate for rate in in_use}.values())


def _change(old_period: int, burst: int | None, rate: Rate) -> RuleChange:
    change = RuleChange(rate.starts, old_period)
    if rate.period != old_period:
        change.period, change.margin = rate.period, Rule.of("", *rate, burst, cost=1, weighted=False).margin
    return change


def _declared_change(pattern: KeyPattern, rule: Rule, rate: Rate) -> RuleChange:
    if rule.cost > (rule.burst or rate.starts):
        raise ValueError(f"a message's cost of {rule.cost:g} never fits in {rate.starts:,}. To stop them, pause it.")
    if rule.calendar is not None and rate.period != rule.period:
        raise ValueError(f"it resets by the calendar, so keep its period, as in '{Rate(rate.starts, rule.period)}'.")
    change = _change(rule.period, rule.burst, rate)
    change.id, change.start, change.open_ended = rule.id, f"{RateClaim.kind}:{pattern.start}", pattern.open_ended
    return change
