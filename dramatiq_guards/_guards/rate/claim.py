"""The rate claim, as rate.lua reads it."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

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

    @classmethod
    def of(cls, id: str, count: int, period: int, burst: int | None, cost: float, weighted: bool) -> "Rule":
        """The margin is added to the window, because a request follows its start by a few uneven milliseconds.

        A longer window frees more starts at once, and their requests queue up in the worker.
        """
        span = period * (burst or count) / count
        return cls(id, count, period, round(min(max(span / 20 - 30, 20), 250, span / 10)), cost, burst, weighted)

    @property
    def capacity(self) -> int:
        return self.burst or self.count


class RateClaim(Claim, frozen=True, tag="rate"):
    kind = "rate"
    needs_finish = False

    rules: tuple[Rule, ...]
    #: The value of the limit's ``by``, if it has one.
    by: str | None = None

    def limits(self) -> Claim:
        return replace(self, rules=tuple(replace(rule, cost=0, resets=None) for rule in self.rules))


def rules_of(claims: Sequence[Claim]) -> Iterator[tuple[str, int, Rule]]:
    """Each rule with its claim's key, and its place in that claim."""
    for claim in claims:
        if isinstance(claim, RateClaim):
            for index, rule in enumerate(claim.rules):
                yield claim.key, index, rule
