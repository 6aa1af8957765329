"""What a message or a caller does to its quotas after it has started."""

from collections.abc import Iterator, Sequence

from ..._lines.claims import Claim
from ..._lines.replies import Grant
from .claim import Change, RateClaim, Rule, rules_of


def _charges(claims: Sequence[Claim], grant: Grant | None) -> Iterator[tuple[str, Rule, float]]:
    """Each rule with its key and its receipt."""
    if grant:
        for key, index, rule in rules_of(claims):
            yield key, rule, grant.receipts[key][index]


def settlement(
    claims: Sequence[Claim], grant: Grant | None, settled: float | None, cost: float
) -> tuple[list[Change], list[Change]]:
    """The further charges, and the refunds, that put ``cost`` in place of the estimates or of the last settlement."""
    charges, refunds = [], []
    for key, rule, receipt in _charges(claims, grant):
        extra = cost - (rule.cost if settled is None else settled) if rule.weighted else 0
        if extra > 0:
            charges.append(Change(key, rule, receipt, 0, extra))
        elif extra < 0:
            refunds.append(Change(key, rule, receipt, -extra, 0))
    return charges, refunds


def late_charges(claims: Sequence[Claim], grant: Grant, lag: float) -> list[Change]:
    """Moves to the present each charge whose start came later than the margin allows for."""
    charges = _charges(claims, grant)
    return [Change(key, rule, at, rule.cost, rule.cost) for key, rule, at in charges if lag > rule.margin / 2]


def full_refund(claims: Sequence[Claim], grant: Grant) -> list[Change]:
    return [Change(key, rule, at, rule.cost, 0) for key, rule, at in _charges(claims, grant)]


def keys_to_pause(claims: Sequence[Claim]) -> list[str]:
    """A service that refuses one tenant has not refused the others."""
    rates = [claim for claim in claims if isinstance(claim, RateClaim)]
    return [claim.key for claim in rates if claim.by is not None] or [claim.key for claim in rates]
