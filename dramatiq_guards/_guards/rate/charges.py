"""What a message or a caller does to its quotas after it has started."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial

from msgspec import Struct

from ..._config import values
from ..._config.events import logger
from ..._config.limits import cost as parse_cost
from ..._config.retry_after import RetryAfter
from ..._lines.claims import Claim
from ..._lines.replies import Grant
from ..._lines.store import Store
from ..._store.runner import Runner
from .claim import RateClaim, Rule, rules_of

Request = Callable[[], object]


class Change(Struct):
    """A correction to what a start was charged under one rule."""

    key: str
    rule: Rule
    receipt: float
    refund: float
    charge: float


def correct(runner: Runner, changes: Sequence[Change]) -> None:
    runner.run("correct", {"changes": changes}, object)


class Corrections:
    """How one process sends its corrections to the store.

    Parameters:
      now: Makes a request, and returns whether it got through.
      soon: Makes a request in the background, if the process has a thread for that. Then ``now`` never gives up.
    """

    def __init__(self, store: Store, now: Callable[[Request], bool], soon: Callable[[Request], None] | None) -> None:
        self._store, self._now, self._soon = store, now, soon
        self.logged: set[str] = set()

    def send(self, changes: list[Change]) -> bool:
        """Returns false if they were given up."""

        def request() -> None:
            nonlocal changes
            # After an outage a change may apply twice, which is safe for a charge but not for a refund.
            sent, changes = changes, [change for change in changes if not change.refund]
            if sent:
                correct(self._store.runner, sent)

        return not changes or self._now(request) or self._soon is not None

    def send_late(self, changes: list[Change]) -> None:
        (self._soon or self._now)(partial(correct, self._store.runner, changes))

    def pause(self, keys: list[str], duration: int) -> bool:
        return self._now(partial(self._store.pause, keys, duration))


class Charges:
    """What one start was charged. ``owner`` names the actor or the limiter in the log."""

    _claims: Sequence[Claim] = ()
    _grant: Grant | None = None
    _settled: float | None = None

    def __init__(self, corrections: Corrections, owner: str) -> None:
        self._corrections, self._owner = corrections, owner

    def accept(self, claims: Sequence[Claim], grant: Grant | None, lag: float) -> None:
        """The work starts now, ``lag`` milliseconds after the store was asked. With no grant, the store was down."""
        self._claims, self._grant = claims, grant
        # The store dated the start when it granted it. A later start must count from now, or it would free quota early.
        if lag > 2:
            late = [(key, rule, at) for key, rule, at in self._charged() if lag > rule.margin / 2]
            if late:
                self._corrections.send_late([Change(key, rule, at, rule.cost, rule.cost) for key, rule, at in late])

    def begin(self, claims: Sequence[Claim], grant: Grant | None, lag: float) -> None:
        """Like ``accept``, for a message: ``settle()`` finds these charges from its actor, until ``end``."""
        self.accept(claims, grant, lag)
        _running.set(self)

    def end(self) -> None:
        """It may be called again, or with no ``begin``."""
        _running.set(None)

    def settle(self, cost: float) -> None:
        if not any(rule.weighted for _, _, rule in rules_of(self._claims)):
            # The work is done by now, so an exception would only have it done again.
            if self._owner not in self._corrections.logged:
                self._corrections.logged.add(self._owner)
                logger.warning(
                    "settle() changed nothing for %r, because none of its limits has a cost. "
                    "Give the Limit, or acquire(), an estimate, as in cost=1.",
                    self._owner,
                )
            return
        changes = []
        for key, rule, receipt in self._charged():
            if rule.weighted and (extra := cost - (rule.cost if self._settled is None else self._settled)):
                changes.append(Change(key, rule, receipt, max(-extra, 0), max(extra, 0)))
        if self._corrections.send(changes):
            self._settled = cost

    def refund(self) -> None:
        self._corrections.send([Change(key, rule, at, rule.cost, 0) for key, rule, at in self._charged()])

    def pause(self, retry: RetryAfter) -> tuple[list[str], bool]:
        """Do what the exception asks. Returns the keys that it pauses, and whether the store has heard yet."""
        keys = keys_to_pause(self._claims)
        return keys, bool(keys) and self._corrections.pause(keys, retry.delay)

    def _charged(self) -> Iterator[tuple[str, Rule, float]]:
        """Each rule with its key and its receipt."""
        if self._grant:
            for key, index, rule in rules_of(self._claims):
                yield key, rule, self._grant.receipts[key][index]


def keys_to_pause(claims: Sequence[Claim]) -> list[str]:
    """A service that refuses one tenant has not refused the others."""
    rates = [claim for claim in claims if isinstance(claim, RateClaim)]
    return [claim.key for claim in rates if claim.by is not None] or [claim.key for claim in rates]


#: The charges of the message that this thread runs. An async actor's task inherits them.
_running: ContextVar[Charges | None] = ContextVar("dramatiq_guards_charges", default=None)


def settle(cost: float) -> None:
    """Replace the estimated cost of this message's limits that have a ``cost`` with the real one.

    It does nothing when the actor is called directly, as a function.
    """
    real = values.explained(parse_cost, cost, "The cost given to settle()")
    if charges := _running.get():
        charges.settle(real)
