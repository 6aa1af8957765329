"""What a message needs, as the store's scripts read it."""

import base64
import hashlib
from functools import lru_cache
from typing import ClassVar, NamedTuple

import msgspec
from msgspec import Raw, Struct

from .._config.keys import printable

#: An address starts with so many characters for its broker, and then has so many for its queue.
BROKER_LENGTH, _QUEUE_LENGTH = 4, 5


def _digest(value: object, length: int) -> str:
    return base64.urlsafe_b64encode(hashlib.blake2b(msgspec.json.encode(value)).digest())[:length].decode()


class Claim(Struct, frozen=True, omit_defaults=True, tag_field="kind"):
    """What a guard needs for one message. A rate limit, a lock and a circuit each have a Lua module too."""

    kind: ClassVar[str]
    #: Whether the store may have to hear when the actor ends.
    needs_finish: ClassVar[bool] = True
    #: Whether it counts the actor's successes and failures.
    counts_runs: ClassVar[bool] = False

    #: The kind, a colon, and the name that operators see.
    key: str
    #: Whether the message's release policy may be to wait for it.
    waits: bool

    def has_order(self) -> bool:
        """Whether its waiters keep their places by priority and age, while they wait for anything else."""
        return False

    def has_failed(self) -> bool:
        """Whether its message goes after those that have not."""
        return False

    def limits(self) -> "Claim":
        """The claim without what is the message's own, such as its cost."""
        return self


class ThreadsClaim(Claim, frozen=True, tag="threads"):
    """The claim on a queue's worker threads."""

    kind = "threads"
    needs_finish = False


class Route(NamedTuple):
    """Where a message comes from, and what it is for."""

    broker: str
    queue: str
    actor: str
    #: The actor's, by which a worker chooses between its lines and its queues.
    priority: int = 0

    @property
    def address(self) -> str:
        """Says who can run a waiter. One that is set aside has a space and its actor's name after this."""
        return f"{pool_of(self.broker, self.queue)}{self.priority}"


@lru_cache(maxsize=4096)
def pool_of(broker: str, queue: str) -> str:
    """How the addresses of one queue start. It is short, because it is part of every member of a line."""
    return broker_prefix(broker) + _digest(printable(queue), _QUEUE_LENGTH)


def broker_prefix(broker: str) -> str:
    return _digest(printable(broker), BROKER_LENGTH)


def split_address(address: str) -> tuple[int, str]:
    """Its priority, and its actor if it has one."""
    priority, _, actor = address[BROKER_LENGTH + _QUEUE_LENGTH :].partition(" ")
    return int(priority), actor


class Needs(NamedTuple):
    """What a message needs in order to start, and what orders it in a line. Times are in milliseconds."""

    route: Route
    claims: tuple[Claim, ...] = ()
    #: Lower goes first.
    priority: int = 0
    #: How long its actor may run, which is the longest that a stalled worker keeps its leases.
    time_limit: int = 0
    #: Tenants take turns, and get shares by their weights.
    tenant: str | None = None
    weight: float = 1
    #: Whether they take turns at locks and at the threads too.
    fair: bool = False
    #: Whether it keeps its place at its locks until it has ended.
    ordered: bool = False
    #: The keys that are the same for all its actor's messages.
    fixed: tuple[str, ...] = ()
    #: The keys of the quotas whose pause makes it give up its place at its locks.
    yields: tuple[str, ...] = ()


class StoredNeeds(NamedTuple):
    #: It differs whenever the needs do.
    name: str
    record: Raw


@lru_cache(maxsize=4096)
def stored(needs: Needs) -> StoredNeeds:
    """The record that the store keeps once for all the waiters that have these needs.

    Its name and its lane's may change with a release. Reviews then move the waiters that have the old ones.
    """
    route, claims = needs.route, needs.claims
    if needs.fair or needs.ordered or not claims:
        claims += (ThreadsClaim(f"threads:{printable(route.queue)}", True),)
    orders = [claim.key for claim in claims if claim.has_order()]
    # Tenants compete for a fair lock like any other claim. Otherwise its order is all that the waiter needs there.
    # Nor does a lane wait for a quota whose policy is not to.
    takes_turns = needs.fair and not needs.ordered
    outside = {each.key: True for each in claims if not (takes_turns if each.has_order() else each.waits)}
    in_lane = [claim for claim in claims if claim.key not in outside]
    yields = list(needs.yields) if orders and not needs.ordered else []
    # Only a lane's first waiter is looked at, so it must notice a pause if the others should.
    lane = (route, needs.priority, needs.tenant, needs.fair, bool(yields), [claim.limits() for claim in in_lane])
    fixed = [claim for claim in in_lane if claim.key in needs.fixed or isinstance(claim, ThreadsClaim)]
    record = {
        "address": route.address,
        "route": f"queue {printable(route.queue)!r} of {printable(route.broker)}",
        "actor": printable(route.actor),
        "claims": claims,
        "priority": needs.priority,
        "time_limit": needs.time_limit,
        "weight": needs.weight,
        "lane": _digest(lane, 12),
        # Stands for all but its costs, so that a review can tell whether the next waiters may have changed too.
        "limits": _digest((lane, needs.weight, needs.ordered, [each.limits() for each in claims]), 8),
        "orders": orders,
        "outside_lane": outside,
        "fixed": [claim.key for claim in sorted(fixed, key=lambda claim: (claim.kind != "rate", claim.key))],
        "yields": yields,
    }
    flags = {"fair": needs.fair, "ordered": needs.ordered, "failed": any(claim.has_failed() for claim in claims)}
    record |= {name: True for name, is_set in flags.items() if is_set}
    if needs.tenant is not None:
        record["tenant"] = needs.tenant
    encoded = Raw(msgspec.json.encode(record))
    return StoredNeeds(_digest(encoded, 12), encoded)
