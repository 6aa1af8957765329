"""The thread that keeps waiting messages' limits in step with the running code.

It works out again what the first waiter of each lane needs, and tells the store. That is how a deploy,
or a callable's new answer, reaches messages that wait. It also moves the waiters of earlier formats.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from dramatiq import Broker, Message, MessageProxy
from msgspec import Raw, Struct

from .._config.errors import StoreError
from .._config.events import logger
from .._dramatiq.history import decoded
from .._dramatiq.libraries import close_old_connections
from .._guards.rate.claim import never_fitting
from .._lines.claims import Needs, Route, stored
from .._lines.placement import Placement
from .._migrate import upgrade
from .._store import Request, Store
from .._store.background import Background
from .plan import Planner

#: How long a review lasts, in milliseconds. With the most a second, 1,000 lanes are reviewed within 10 s.
AGE = 4000
_MOST_A_SECOND = 250
_MOST_A_SCRIPT = 25


class Picked(Struct):
    """A waiter that is due for review."""

    id: str
    origin: str
    lane: str
    needs: str
    has_deadline: bool


class Revision(Request):
    """A picked waiter's needs, as the running code has them."""

    id: str
    origin: str
    #: The lane that it was in.
    lane: str
    #: Nothing if this process lacks its actor.
    needs: str | None = None
    deadline: int | None = None


class Picks(Struct):
    looked_at: int
    has_more: bool
    waiters: Sequence[Picked] = ()
    bodies: Sequence[bytes] = ()


class Review(Request):
    address: str
    #: How long ago a waiter's last review must be, and how many to pick.
    age: int
    most: int
    revisions: Sequence[Revision] = ()
    needs: Mapping[str, Raw] = {}
    #: Those that the asking process serves.
    addresses: Sequence[str] = ()

    def run(self, store: Store) -> Picks:
        return store.run("review", self, Picks)


class Reviewer(Background):
    def __init__(
        self,
        broker: Broker,
        placement: Placement,
        planner: Planner,
        addresses: Callable[[], Sequence[str]],
        can_run: Callable[[Route], bool],
    ) -> None:
        super().__init__("review")
        self._broker, self._placement, self._planner, self._addresses = broker, placement, planner, addresses
        self._store, self._can_run = placement.store, can_run
        self.has_old_waiters = False
        self.has_upgraded = threading.Event()
        self._to_visit: list[str] = []

    def step(self) -> float:
        if self.stopping or self._store.health.error:
            return 1
        if self.has_old_waiters:
            with suppress(StoreError):
                self.upgrade(self._can_run)
            self.has_upgraded.set()
        try:
            return 0 if self._review_some() else 1
        except StoreError:
            # An address that a script fails on must not keep the others from their reviews.
            del self._to_visit[-1:]
            return 1

    def upgrade(self, can_run: Callable[[Route], bool] = lambda route: True) -> None:
        for _ in upgrade(self._placement, self._describe, can_run):
            if self.stopping:
                return

    def _review_some(self) -> bool:
        """Returns whether any waiter has changed, so that those behind it are due at once."""
        addresses = self._addresses()
        self._to_visit = self._to_visit or list(addresses)
        # Every address is visited within a few seconds, at a few requests a second.
        budget, has_changed = _MOST_A_SECOND, False
        for _ in range(max(len(addresses) // 4, 2)):
            if self._to_visit and budget > 0:
                looked_at, changed = self.review(self._to_visit[-1], AGE, budget)
                budget, has_changed = budget - looked_at, has_changed or changed > 0
                self._to_visit.pop()
        return has_changed

    def review(self, address: str, age: int, most: int = _MOST_A_SECOND) -> tuple[int, int]:
        """Returns how many waiters were looked at, and how many of them have changed."""
        looked_at = changed = 0
        revisions: list[Revision] = []
        needs: dict[str, Raw] = {}
        while revisions or (looked_at < most and not self.stopping):
            wanted = 0 if self.stopping else max(min(most - looked_at, _MOST_A_SCRIPT), 0)
            reply = Review(address, age, wanted, revisions, needs, self._addresses()).run(self._store)
            needs, picked = {}, zip(reply.waiters, reply.bodies, strict=True)
            revisions = [revision for waiter, body in picked if (revision := self._revision(waiter, body, needs))]
            looked_at, changed = looked_at + reply.looked_at, changed + len(revisions)
            if not (revisions or reply.has_more):
                break
        return looked_at, changed

    def _revision(self, waiter: Picked, body: bytes, all_needs: dict[str, Raw]) -> Revision | None:
        """Returns nothing if the waiter is to stay as it is. Otherwise its needs are added to the others."""
        message = decoded(body)
        if message and message.actor_name not in self._broker.actors:
            return Revision(waiter.id, waiter.origin, waiter.lane)
        if not (message and (described := self._describe(message))):
            return None
        needs, deadline = stored(described[0]), described[1]
        if (needs.name, deadline is not None) == (waiter.needs, waiter.has_deadline):
            return None
        # A callable that never answers the same would have its whole backlog reviewed for ever.
        if not (again := self._describe(message)) or again[0] != described[0]:
            return None
        all_needs[needs.name] = needs.record
        return Revision(waiter.id, waiter.origin, waiter.lane, needs.name, deadline)

    def _describe(self, message: Message[Any]) -> tuple[Needs, int | None] | None:
        """Its needs and its deadline."""
        proxy = MessageProxy(message)
        try:
            plan = self._planner.plan_for(self._broker.get_actor(message.actor_name)).for_message(message.options)
            claims = plan.claims(proxy)
            # A cost that can never fit must not block its lane. The worker that takes the message dead-letters it.
            if never_fitting(claims):
                claims = []
            route = self._placement.route(message.queue_name, plan.actor)
            return plan.needs(proxy, claims, route), plan.deadline(proxy)
        except Exception as error:
            # The message keeps what it has. When it is taken, the same error counts as its actor's.
            logger.debug("Message %r could not be reviewed: %s", message.message_id, type(error).__name__)
            if threading.current_thread() is self._thread:
                close_old_connections()
            return None
