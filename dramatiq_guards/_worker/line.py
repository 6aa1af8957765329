"""A worker's view of the lines: which addresses it serves, when each is due, and the waiters that it has taken."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from typing import Any

from dramatiq import Message, Worker
from dramatiq.errors import DecodeError

from .._config.errors import StoreError
from .._config.events import logger
from .._dramatiq.consumers import LineMessage
from .._dramatiq.worker import consumed_queues, is_paused
from .._guards.kinds import UNREADABLE
from .._lines.placement import Placement
from .._lines.replies import Offer, Taken
from .._lines.requests import Arrival, Done, Wish
from .heartbeat import Heartbeat

#: A later deploy may be able to read a message that this one cannot.
_UNREADABLE_RETRY = 5 * 60_000
#: The keepers of older safety copies have long since been told to discard them. One script can restore this many.
_SPENT_COPIES_KEPT = 1000

Ask = Callable[[Wish], Offer]


class TakenMessage(LineMessage):
    """A message that a thread has taken from a line. The store keeps it until it is acknowledged."""

    has_run = False
    #: Whether it waits again, so that there is nothing to acknowledge.
    stays_in_store = False
    #: The server that got the first thing that it sent, if a failover could lose that.
    _sent_to: object = None

    def __init__(self, message: Message[Any], waiter: Taken, token: str, asked_at: float, line: "Line") -> None:
        super().__init__(message)
        self.waiter, self.token, self.asked_at, self._line = waiter, token, asked_at, line

    def give_back(self) -> None:
        self._line.give_back(self.token)
        self.stays_in_store = True

    def note_send(self) -> None:
        connections = self._line.store.runner.connections
        if connections.moves_with_broker:
            self._sent_to = self._sent_to or connections.server

    def _sends_are_safe(self) -> bool:
        """If not, its retry or its next step may be lost. It then runs again, when its lease has ended."""
        if self._sent_to is None:
            return True
        try:
            self._line.store.confirm_writes()
        except StoreError:
            return False
        return self._line.store.runner.connections.server == self._sent_to

    def acknowledge(self) -> None:
        if not self.stays_in_store and self._sends_are_safe():
            waiter = self.waiter
            if waiter.copied:
                self._line.spent_copies.append(waiter.origin)
            self._line.on_done(Done(self.token, waiter.id, waiter.origin, waiter.copied, not self.has_run))


class Line:
    """A time limit can interrupt a thread while it asks, so this takes no locks: each change is one dict operation."""

    #: Told of each waiter that a thread has dealt with.
    on_done: Callable[[Done], None]

    def __init__(self, worker: Worker, placement: Placement, heartbeat: Heartbeat) -> None:
        self._worker, self._placement, self._heartbeat = worker, placement, heartbeat
        self.store = placement.store
        self.is_stopping = False
        #: For each address that has waiters and that this worker serves: its actor's priority, and when it is due.
        self.priorities: dict[str, int] = {}
        self._due_at: dict[str, float] = {}
        #: By token, the waiters that no thread has in hand yet. It is ``None`` while the store is being asked.
        self.offers: dict[str, TakenMessage | None] = {}
        #: The origins of the last waiters with safety copies that ended here.
        self.spent_copies: deque[str] = deque(maxlen=_SPENT_COPIES_KEPT)
        self._runnable: dict[str, int] = {}
        self._runnable_for: tuple[int, int] | None = None

    @property
    def is_serving(self) -> bool:
        return not (self.is_stopping or is_paused(self._worker))

    @property
    def is_open(self) -> bool:
        return self.is_serving and not self.store.health.error

    def _priority_of(self, address: str) -> int | None:
        """Nothing if this worker cannot run the address's waiters."""
        queues, actors = consumed_queues(self._worker), self._worker.broker.actors
        if self._runnable_for != (sizes := (len(queues), len(actors))):
            route = self._placement.route
            every = list(actors.values())
            self._runnable = {route(q, actor.actor_name).address: actor.priority for q in queues for actor in every}
            self._runnable_for = sizes
        return self._runnable.get(address)

    def learn_due(self, address: str, due_in: float) -> bool:
        """Note that an address is due within so many milliseconds. Returns whether that is news to this worker."""
        if address not in self.priorities:
            if (priority := self._priority_of(address)) is None:
                return False
            self.priorities[address] = priority
        due_at = time.monotonic() + due_in / 1000
        is_sooner = due_at < self._due_at.setdefault(address, inf)
        if is_sooner:
            self._due_at[address] = due_at
        return is_sooner

    def forget_all_but(self, addresses: Mapping[str, float]) -> None:
        for address in self.priorities.keys() - addresses.keys():
            # One that is due soon may be news that overtook the heartbeat.
            if self._due_at.get(address, inf) > time.monotonic() + 3:
                self.priorities.pop(address, None)
                self._due_at.pop(address, None)

    def first_due(self, addresses: Sequence[str]) -> float:
        """When the first of these addresses is due, by the monotonic clock."""
        return min([self._due_at.get(address, inf) for address in addresses], default=inf)

    def ask(self, ask: Ask, addresses: Sequence[str], *, has_free_thread: bool, token: str) -> Offer:
        """Make a request that may take a waiter, which then is among the ``offers``."""
        self.offers[token] = None
        for address in addresses:
            # Other threads need not ask as well. The answer says when they should.
            self._due_at[address] = inf
        asked_at = time.perf_counter()
        priorities = [self.priorities.get(address, 0) for address in addresses]
        offer = ask(Wish(token, addresses, priorities, has_free_thread))
        for address, due_in in zip(addresses, offer.due_in, strict=True):
            self.learn_due(address, due_in)
        message = offer.taken and self._decoded(offer.taken, token)
        if offer.taken and message:
            self.offers[token] = TakenMessage(message, offer.taken, token, asked_at, self)
        else:
            del self.offers[token]
        return offer

    def _decoded(self, taken: Taken, token: str) -> Message[Any] | None:
        if self.store.health.error and taken.grant.leased:
            # The request was on its way during the outage, and may have overtaken a holder whose lease lapsed.
            raise StoreError(*self.store.health.error.args)
        try:
            return Message.decode(taken.body)
        except DecodeError:
            logger.error("Waiting message %r cannot be decoded. It is set aside in the store.", taken.id)
        arrival = Arrival(
            taken.id.removesuffix(f"~{taken.origin}"), taken.origin, taken.address, "", copied=taken.copied
        )
        self.store.sleep(arrival, UNREADABLE.key("messages"), _UNREADABLE_RETRY, taken.body, token)
        return None

    def abandon(self, token: str) -> None:
        """If the answer to a request was never read, return whatever it took."""
        if self.offers.get(token, False) is None:
            del self.offers[token]
            self.give_back(token)
            # The request went on another connection, and may come second.
            self._heartbeat.soon(partial(self.store.give_back, token))
            self._heartbeat.beat_soon()

    def next_offer(self, asked_before: float = inf) -> TakenMessage | None:
        for token, message in self.offers.copy().items():
            if message is not None and message.asked_at < asked_before and self.offers.pop(token, None) is not None:
                self._heartbeat.start_renewing_taken(token, message.waiter.origin if message.waiter.copied else None)
                return message
        return None

    def end(self, message: TakenMessage) -> None:
        """If it was not acknowledged, it returns to its place when its lease ends."""
        self._heartbeat.stop_renewing_taken(message.token)

    def give_back(self, token: str) -> None:
        self._heartbeat.insist(partial(self.store.give_back, token))

    def restore_spent_copies(self) -> None:
        """Tell the store again which waiters ended here. If it died before it told the workers that keep their
        safety copies, those would send the finished messages to run again.
        """
        if origins := list(self.spent_copies.copy()):
            self._heartbeat.soon(partial(self.store.restore_spent, origins))

    def return_unwanted_offers(self) -> None:
        """Give back all offers if the line is closed, and otherwise those that no thread has come for.

        Nothing renews an offer's lease. Once that had ended, the waiter could run both elsewhere and here.
        """
        while self.offers and (
            message := self.next_offer(time.perf_counter() - self._heartbeat.interval if self.is_open else inf)
        ):
            message.give_back()
            self.end(message)
