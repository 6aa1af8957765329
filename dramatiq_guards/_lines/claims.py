"""A message's needs, as the store's scripts read them: its claims, and what ranks it among the waiters."""

import base64
import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import msgspec
from msgspec import Raw, Struct

from .._config.keys import printable

T = TypeVar("T")
#: Lua writes an empty list as an object.
Items = Sequence[T] | dict[Any, Any]

#: An address starts with so many characters for its broker, and then has so many for its queue.
BROKER_LENGTH, _QUEUE_LENGTH = 4, 5


def _digest(value: object, length: int) -> str:
    return base64.urlsafe_b64encode(hashlib.blake2b(msgspec.json.encode(value)).digest())[:length].decode()


class Claim(Struct, frozen=True, omit_defaults=True, tag_field="kind"):
    """What a guard needs for one message. A rate limit, a lock and a circuit each have a Lua module too."""

    kind: ClassVar[str]

    #: The kind, a colon, and the name that operators see.
    key: str
    #: Whether the message's release policy may be to wait for it.
    waits: bool

    def has_order(self) -> bool:
        """Whether its waiters keep their places by priority and age, while they wait for anything else."""
        return False

    def has_failed(self) -> bool:
        """Whether its message has failed, and so goes after those that have not at this key."""
        return False

    def without_cost(self) -> "Claim":
        """The claim without what is the message's own, such as its cost."""
        return self


class ThreadsClaim(Claim, frozen=True, tag="threads"):
    """The claim on a queue's worker threads."""

    kind = "threads"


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


class NeedsRecord(Struct, Generic[T], omit_defaults=True, gc=False):
    """What the store keeps once for all the waiters that have the same needs."""

    address: str
    #: The address in words.
    route: str
    actor: str
    claims: Items[T]
    priority: int
    time_limit: int
    weight: float
    #: The name of its lane.
    lane: str
    #: Stands for all but its costs, so that a review can tell whether the next waiters may have changed too.
    limits: str
    #: The keys at which it is in an order, and those for which it waits without its lane.
    orders: Items[str]
    outside_lane: dict[str, bool]
    fixed: Items[str]
    yields: Items[str]
    fair: bool = False
    ordered: bool = False
    #: Whether a circuit has counted an exception of its message.
    failed: bool = False
    tenant: str | None = None


class StoredNeeds(NamedTuple):
    #: It differs whenever the needs do.
    name: str
    record: Raw


@lru_cache(maxsize=4096)
def stored(needs: Needs) -> StoredNeeds:
    """The needs as the store keeps them, named by digests. If a digest changes, reviews move the waiters over."""
    route, claims = needs.route, needs.claims
    if needs.fair or needs.ordered or not claims:
        claims += (ThreadsClaim(f"threads:{printable(route.queue)}", True),)
    orders = [claim.key for claim in claims if claim.has_order()]
    # Tenants compete for a fair lock like any other claim. Otherwise its order is all that the waiter needs there.
    # Nor does a lane wait for a quota whose policy is not to.
    takes_turns = needs.fair and not needs.ordered
    outside = {each.key: True for each in claims if not (takes_turns if each.has_order() else each.waits)}
    in_lane = [claim for claim in claims if claim.key not in outside]
    yields = needs.yields if orders and not needs.ordered else ()
    # Only a lane's first waiter is looked at, so its waiters must be alike in all that is not blanked here.
    alike = needs._replace(claims=tuple(each.without_cost() for each in in_lane), time_limit=0, weight=1, fixed=())
    lane = _digest(alike._replace(yields=("some",) if yields else ()), 12)
    fixed = [claim for claim in in_lane if claim.key in needs.fixed or isinstance(claim, ThreadsClaim)]
    record = NeedsRecord(
        address=route.address,
        route=f"queue {printable(route.queue)!r} of {printable(route.broker)}",
        actor=printable(route.actor),
        claims=claims,
        priority=needs.priority,
        time_limit=needs.time_limit,
        weight=needs.weight,
        lane=lane,
        limits=_digest((lane, needs.weight, [each.without_cost() for each in claims]), 8),
        orders=orders,
        outside_lane=outside,
        fixed=[claim.key for claim in sorted(fixed, key=lambda claim: (claim.kind != "rate", claim.key))],
        yields=yields,
        fair=needs.fair,
        ordered=needs.ordered,
        failed=any(claim.has_failed() for claim in claims),
        tenant=needs.tenant,
    )
    encoded = Raw(msgspec.json.encode(record))
    return StoredNeeds(_digest(encoded, 12), encoded)
