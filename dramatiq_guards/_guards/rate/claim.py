"""The rate claim, as rate.lua reads it, and which of several claims a response is about."""

import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ..._config.headers import Quota
from ..._config.limits import singular
from ..._config.values import DAY, HOUR
from ..._lines.claims import Claim


class Rule(Struct, frozen=True, omit_defaults=True):
    """One rate of a rate claim, with what this message costs."""

    #: Names the rule's counter.
    id: str
    count: int
    period: int
    margin: int
    cost: float
    burst: int | None = None
    #: Whether the limit has a cost of its own, which ``settle()`` replaces.
    weighted: bool = False
    #: For a calendar quota: the calendar's name, and its last reset and the next two.
    calendar: str | None = None
    resets: tuple[int, int, int] | None = None
    #: What its costs count, such as "tokens".
    unit: str | None = None

    @classmethod
    def of(
        cls, id: str, count: int, period: int, burst: int | None, cost: float, weighted: bool, unit: str | None = None
    ) -> "Rule":
        """The margin is added to the window, because a request follows its start by a few uneven milliseconds.

        A longer window frees more starts at once, and their requests queue up in the worker.
        """
        span = period * (burst or count) / count
        margin = round(min(max(span / 20 - 30, 20), 250, span / 10))
        return cls(id, count, period, margin, cost, burst, weighted, unit=unit)

    @property
    def capacity(self) -> int:
        return self.burst or self.count

    @property
    def memory(self) -> float:
        """The longest that a start can go on counting, as in ``rate.memory``."""
        return self.period * self.capacity / self.count + self.margin


class RateClaim(Claim, frozen=True, tag="rate"):
    kind = "rate"

    rules: tuple[Rule, ...]
    #: The value of the limit's ``by``, if it has one.
    by: str | None = None
    #: The limiters that name this claim's own.
    within: tuple[str, ...] = ()

    @property
    def limiters(self) -> tuple[str, ...]:
        scope = re.split("[:~]", self.key)[1]
        return () if scope.startswith("@") else (scope, *self.within)

    def without_cost(self) -> Claim:
        return replace(self, rules=tuple(replace(rule, cost=0, resets=None) for rule in self.rules))


def rules_of(claims: Sequence[Claim]) -> Iterator[tuple[str, int, Rule]]:
    """Each rule with its claim's key, and its place in that claim."""
    for claim in claims:
        if isinstance(claim, RateClaim):
            for index, rule in enumerate(claim.rules):
                yield claim.key, index, rule


def never_fitting(claims: Sequence[Claim]) -> tuple[str, Rule] | None:
    """A rule whose cost is more than it ever allows, with its key."""
    # Every message passes here, so it does without the generator ``rules_of``.
    for claim in claims:
        for rule in claim.rules if isinstance(claim, RateClaim) else ():
            if rule.cost > rule.capacity:
                return claim.key, rule
    return None


def units_of(rules: Iterable[Rule]) -> set[str]:
    return {singular(rule.unit) for rule in rules if rule.unit}


def keys_to_pause(claims: Sequence[Claim], wait: int) -> list[str]:
    return [claim.key for claim in _narrowest(_soon_refilled(claims, wait))]


def _soon_refilled(claims: Sequence[Claim], wait: float) -> list[RateClaim]:
    """A short wait is not about a quota of a day or more, which is often a budget of the user's own."""
    rates = [claim for claim in claims if isinstance(claim, RateClaim)]
    return [claim for claim in rates if wait > HOUR or min(rule.period for rule in claim.rules) < DAY] or rates


def _narrowest(claims: list[RateClaim]) -> list[RateClaim]:
    """A service that refuses one tenant has not refused the others."""
    return [claim for claim in claims if claim.by is not None] or claims


def limits_for(claims: Sequence[Claim], quotas: list[Quota]) -> Iterator[tuple[Quota, str, Rule]]:
    """Each of a service's quotas, with each key that it is about, and the rule there that counts the same thing."""
    units = [_unit_of(quota) for quota in quotas]

    def counts(rule: Rule, quota: Quota, unit: str | None) -> bool:
        own = singular(rule.unit or "")
        if unit is None:
            is_named = bool(own) and own in map(singular, f"{quota.name} requests".split())
            return is_named or not (rule.weighted or own.endswith("token"))
        # Input, output and all tokens stand in for each other only where the headers lack the limit's own.
        return own == unit or (own.endswith("token") and own not in units and "token" in (own, unit))

    for quota, unit in zip(quotas, units, strict=True):
        candidates = _soon_refilled(claims, (quota.seconds or 0) * 1000)
        rules = {claim.key: [rule for rule in claim.rules if counts(rule, quota, unit)] for claim in candidates}
        for claim in _narrowest([claim for claim in candidates if rules[claim.key]]):
            yield quota, claim.key, rules[claim.key][0]


def _unit_of(quota: Quota) -> str | None:
    """Returns nothing unless it counts tokens."""
    found = re.search(r"\b(?:input |output )?token", quota.name)
    return found[0].replace(" ", "_") if found else None
