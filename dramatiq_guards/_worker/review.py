"""The thread that keeps waiting messages' limits in step with the running code.

It works out again what the first waiter of each lane needs, and tells the store. That is how a deploy,
or a callable's new answer, reaches messages that wait. It also moves the waiters of format 1.
"""

from collections.abc import Callable, Sequence
from typing import Any

from dramatiq import Actor, Broker, Message, MessageProxy
from dramatiq.errors import DecodeError

from .._config.errors import StoreError
from .._config.events import logger
from .._lines.placement import Placement
from .._lines.requests import Arrival, Needs, Revision
from .._migrate.upgrade import upgrade
from .._store.background import Background
from .needs import arrival_of, claims_of, needs_of, unknown_needs
from .plan import Plan

#: How long a review lasts, in milliseconds. With the most a second, 1,000 lanes are reviewed within 10 s.
AGE = 4000
_MOST_A_SECOND = 250
_MOST_A_SCRIPT = 25


class Review(Background):
    def __init__(
        self,
        broker: Broker,
        placement: Placement,
        plan_for: Callable[[Actor[..., Any]], Plan],
        addresses: Callable[[], Sequence[str]],
    ) -> None:
        super().__init__("review")
        self._broker, self._placement, self._plan_for, self._addresses = broker, placement, plan_for, addresses
        self._store = placement.store
        #: Whether the store has waiters of format 1. It is unknown until the first heartbeat.
        self.has_format_1: bool | None = None
        self.has_upgraded = False
        self._to_visit: list[str] = []

    def step(self) -> float:
        if self.stopping or self._store.health.error:
            return 1
        try:
            if self.has_format_1:
                self.upgrade()
            self.has_upgraded = self.has_upgraded or self.has_format_1 is not None
            return 0 if self._review_some() else 1
        except StoreError:
            # An address that a script fails on must not keep the others from their reviews.
            del self._to_visit[-1:]
            return 1

    def upgrade(self) -> None:
        for _ in upgrade(self._store.runner, self._describe):
            if self.stopping:
                return

    def _review_some(self) -> bool:
        """Returns whether any waiter moved, so that the one behind it is due at once."""
        addresses = self._addresses()
        self._to_visit = self._to_visit or list(addresses)
        # Every address is visited within a few seconds, at a few requests a second.
        visits, budget, moved = max(len(addresses) // 4, 2), _MOST_A_SECOND, False
        while self._to_visit and visits and budget > 0 and not self.stopping:
            address = self._to_visit[-1]
            looked_at, moves = self.review(address, AGE)
            budget, moved = budget - looked_at + moves, moved or moves > 0
            if moves:
                budget -= 1
            elif looked_at < _MOST_A_SCRIPT:
                self._to_visit.pop()
                visits -= 1
        return moved

    def review(self, address: str, age: int) -> tuple[int, int]:
        """Returns how many lanes were looked at, and how many waiters moved."""
        reply = self._store.review(address, age, _MOST_A_SCRIPT)
        revisions = [
            Revision(review.subject, review.id, review.origin, needs)
            for review in reply.reviews
            if (message := _decoded(review.body)) and (needs := self._needs_of(message))
        ]
        return reply.looked_at, self._store.revise(revisions, self._addresses()) if revisions else 0

    def _needs_of(self, message: Message[Any]) -> Needs | None:
        proxy, route = MessageProxy(message), self._placement.route(message.queue_name, message.actor_name)
        try:
            plan = self._plan_for(self._broker.get_actor(message.actor_name)).for_message(message.options)
            return needs_of(plan, proxy, claims_of(plan, proxy), route, plan.deadline(proxy))
        except Exception as error:
            # The message keeps what it has. When it is taken, the same error counts as its actor's.
            logger.debug("Message %r could not be reviewed: %s", message.message_id, type(error).__name__)
            return None

    def _describe(self, body: bytes, origin: str) -> tuple[Arrival, Needs] | None:
        if not (message := _decoded(body)):
            return None
        route = self._placement.route(message.queue_name, message.actor_name)
        return arrival_of(message, origin, route), self._needs_of(message) or unknown_needs(route)


def _decoded(body: bytes) -> Message[Any] | None:
    try:
        return Message.decode(body)
    except DecodeError:
        return None
