"""The migration from formats 1 and 2. Keys' states are stored alike in all formats, so only waiters move."""

import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from dramatiq import Message
from msgspec import Struct

from .._config.keys import printable
from .._dramatiq.history import decoded
from .._lines.claims import Needs, Route, StoredNeeds, stored
from .._lines.placement import Placement

#: Gives a message's needs and deadline by the running code, if it can.
Describe = Callable[[Message[Any]], tuple[Needs, int | None] | None]

#: Format 1 had no addresses.
_FORMAT_1 = ""
_ROUTE = re.compile(r"actor .* on queue '([^']*)' of (.*)", re.DOTALL)
_RETRY_SECONDS = 0.05


class OldRoute(Struct):
    address: str
    #: The address in words.
    text: str
    #: Whether a worker of 0.2.0 has served it within a lease.
    is_served: bool


class OldWaiter(Struct, omit_defaults=True):
    address: str
    id: str
    ticket: int
    # These are worked out here.
    message_id: str | None = None
    needs: str | None = None
    deadline: int | None = None


class Batch(Struct):
    #: Whether the script had other work, and picked no waiters.
    has_more: bool
    #: Whether it left some waiters that may be free to move in a moment.
    must_wait: bool = False
    cursor: str = "0"
    routes: list[OldRoute] = []
    waiters: list[OldWaiter] = []
    bodies: list[bytes] = []


def upgrade(placement: Placement, describe: Describe, can_run: Callable[[Route], bool]) -> Iterator[None]:
    """Move a batch of this broker's waiters at each step, oldest first. It is safe to do twice at once.

    Those that this process cannot run are left to the old workers that can, for as long as there are any.
    """
    batch, routes = Batch(has_more=True), dict[str, Route]()
    needs: list[StoredNeeds] = []
    while True:
        request = {"moves": batch.waiters, "needs": dict(needs), "old_addresses": list(routes), "cursor": batch.cursor}
        batch = placement.store.run("upgrade", request, Batch)
        pairs = zip(batch.waiters, batch.bodies, strict=True)
        needs = [_work_out(waiter, body, routes[waiter.address], describe) for waiter, body in pairs]
        asked_for, routes = routes, _wanted(batch.routes, placement.broker_name, can_run)
        if not (batch.waiters or batch.has_more or batch.must_wait or routes.keys() - asked_for):
            return
        if batch.must_wait and not batch.waiters:
            time.sleep(_RETRY_SECONDS)
        yield


def _wanted(old_routes: list[OldRoute], broker: str, can_run: Callable[[Route], bool]) -> dict[str, Route]:
    routes = {_FORMAT_1: Route(broker, "default", "")}
    for old in old_routes:
        if (words := _ROUTE.fullmatch(old.text)) and words[2] == printable(broker):
            # An address was six characters for the broker, six for the queue, and the actor's name.
            route = Route(broker, words[1], old.address[12:])
            if can_run(route) or not old.is_served:
                routes[old.address] = route
    return routes


def _work_out(waiter: OldWaiter, body: bytes, route: Route, describe: Describe) -> StoredNeeds:
    described = None
    if message := decoded(body):
        waiter.message_id = printable(str(message.message_id))
        route, described = Route(route.broker, message.queue_name, message.actor_name), describe(message)
    # With unknown needs it waits only for a thread, in its order. That thread then asks for it with its ticket.
    needs, waiter.deadline = described or (Needs(route, fair=True), None)
    record = stored(needs)
    waiter.needs = record.name
    return record
