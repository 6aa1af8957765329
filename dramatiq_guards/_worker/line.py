"""A worker's view of the lines: which addresses it serves, when each is due, and its steps to the store."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from typing import Any, TypeVar

from dramatiq import Message, MessageProxy, Worker
from msgspec import Struct

from .._config.errors import ScriptError, StoreError
from .._config.events import logger
from .._config.keys import printable
from .._copies import Keep
from .._dramatiq import consumed_queues, is_paused
from .._dramatiq.history import decoded
from .._guards import UNREADABLE
from .._lines import Arrival, Done, Ending, Finished, Join, Step, Stepped, Taken
from .._lines.claims import pool_of, split_address
from .._lines.placement import Placement
from .heartbeat import Heartbeat

T = TypeVar("T")

#: A later deploy may be able to read a message that this one cannot.
_UNREADABLE_RETRY = 5 * 60_000
#: The keepers of older safety copies have long since been told to discard them. One script can restore this many.
_SPENT_COPIES_KEPT = 1000
#: Of each thing that a step carries, so that its script stays short.
MOST_A_STEP = 32


class Finish(Struct):
    ending: Ending
    #: Given the store's answer, or nothing if the store is down.
    on_answer: Callable[[Finished | None], None]


class TakenMessage(MessageProxy):
    """A message that a thread has taken from a line. The store keeps it until it is acknowledged."""

    has_run = False
    #: Whether it waits again, so that there is nothing to acknowledge.
    stays_in_store = False
    #: Sends the end of its run, if that is to go in one step with its acknowledgement.
    finish: Callable[[], None] | None = None
    is_acknowledged = False
    #: The server that got the first thing that it sent, if a failover could lose that.
    _sent_to: object = None

    def __init__(self, message: Message[Any], waiter: Taken, asked_at: float, line: "Line") -> None:
        super().__init__(message)
        # RabbitMQ's messages have this, and actors read it.
        self.redelivered = waiter.lapses > 0
        self.waiter, self.token, self.asked_at, self._line = waiter, waiter.token, asked_at, line

    def give_back(self) -> None:
        self._line.give_back([self.token])
        self.stays_in_store = True

    def note_send(self) -> None:
        """Something is about to go to the broker on its behalf."""
        connections = self._line.store.connections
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
        return self._line.store.connections.server == self._sent_to

    def acknowledge(self) -> None:
        if not (self.stays_in_store or self.is_acknowledged) and self._sends_are_safe():
            waiter, self.is_acknowledged = self.waiter, True
            if waiter.copied:
                self._line.spent_copies.append(waiter.origin)
            self._line.done.append(Done(self.token, waiter.id, waiter.origin, waiter.copied, not self.has_run))
        self.send_finish()

    def send_finish(self) -> None:
        finish, self.finish = self.finish, None
        if finish:
            finish()


class Line:
    """All of a worker's threads use it at once. Each change is one operation on a dict or a deque."""

    def __init__(self, worker: Worker, placement: Placement, heartbeat: Heartbeat) -> None:
        self._worker, self._broker_name, self._heartbeat = worker, placement.broker_name, heartbeat
        self.store = placement.store
        self.is_stopping = False
        #: For each address that has waiters and that this worker serves: its priority, and when it is due.
        self.priorities: dict[str, int] = {}
        self._due_at: dict[str, float] = {}
        #: The waiters that have been taken, and that no thread has in hand yet.
        self.offers: deque[TakenMessage] = deque()
        #: The acknowledgements that go with the next step.
        self.done: deque[Done] = deque()
        #: By thread, how many waiters its step has asked for.
        self.steps: dict[int, int] = {}
        #: The origins of the last waiters with safety copies that ended here.
        self.spent_copies: deque[str] = deque(maxlen=_SPENT_COPIES_KEPT)

    @property
    def is_serving(self) -> bool:
        return not (self.is_stopping or is_paused(self._worker))

    @property
    def is_open(self) -> bool:
        return self.is_serving and not self.store.health.error

    def is_this_threads(self) -> bool:
        """Whether one of its worker's consumers is asking. A process can have several workers."""
        return threading.current_thread() in list(self._worker.consumers.values())

    def learn_due(self, address: str, due_in: float) -> bool:
        """Note that an address is due within so many milliseconds. Returns whether that is news to this worker."""
        if address not in self.priorities and not self._start_serving(address):
            return False
        due_at = time.monotonic() + due_in / 1000
        is_sooner = due_at < self._due_at.setdefault(address, inf)
        if is_sooner:
            self._due_at[address] = due_at
        return is_sooner

    def _start_serving(self, address: str) -> bool:
        pools = {pool_of(self._broker_name, queue) for queue in consumed_queues(self._worker)}
        if not address.startswith(tuple(pools)):
            return False
        priority, actor = split_address(address)
        if actor and actor not in map(printable, list(self._worker.broker.actors)):
            return False
        self.priorities[address] = priority
        return True

    def forget_all_but(self, addresses: Mapping[str, float]) -> None:
        for address in self.priorities.keys() - addresses.keys():
            # One that is due soon may be news that overtook the heartbeat.
            if self._due_at.get(address, inf) > time.monotonic() + 3:
                self.priorities.pop(address, None)
                self._due_at.pop(address, None)

    def first_due(self, addresses: Sequence[str]) -> float:
        """When the first of these addresses is due, by the monotonic clock."""
        return min([self._due_at.get(address, inf) for address in addresses], default=inf)

    def step(self, finish: Finish | None = None, addresses: Sequence[str] = (), wanted: int = 0) -> None:
        """Tell the store all that there is to tell, and take up to ``wanted`` waiters, which become ``offers``."""
        self.steps[thread := threading.get_ident()] = wanted
        try:
            step = Step([finish.ending] if finish else None, _first(self.done, MOST_A_STEP) or None)
            if wanted:
                step.tokens = [self.store.new_token() for _ in range(wanted)]
                step.addresses, step.priorities = addresses, [self.priorities.get(each, 0) for each in addresses]
                # Other threads need not ask as well. The answer says when they should.
                self._due_at.update(dict.fromkeys(addresses, inf))
            finished = self._send(step) if step.endings or step.done or wanted else None
            for done in step.done or ():
                self._heartbeat.stop_renewing_taken(done.token)
            if finish:
                finish.on_answer(finished)
        finally:
            del self.steps[thread]

    def _send(self, step: Step) -> Finished | None:
        store, asked_at = self.store, time.perf_counter()
        if store.health.error:
            self._owe(Step(step.endings, step.done))
            return None
        try:
            reply = step.run(store)
            if store.health.error and any(taken.grant.leased for taken in reply.taken):
                # The request was on its way during the outage, and may have overtaken a holder whose lease lapsed.
                raise StoreError(*store.health.error.args)
        except StoreError as error:
            # After an error in a script, the next heartbeat has the lines tried again.
            self._owe(Step(step.endings, step.done, None if isinstance(error, ScriptError) else step.tokens))
            return None
        for address, due_in in zip(step.addresses or (), reply.due_in, strict=True):
            self.learn_due(address, due_in)
        if reply.taken:
            self._offer(reply, asked_at)
        return reply.finished[0] if reply.finished else None

    def _owe(self, step: Step) -> None:
        """The answer was never read, so whatever the step took goes back."""
        if step.endings or step.done or step.returned:
            self._heartbeat.soon(partial(step.run, self.store))

    def _offer(self, reply: Stepped, asked_at: float) -> None:
        aside, actors = [], self._worker.broker.actors
        for taken, body in zip(reply.taken, reply.bodies, strict=False):
            message = decoded(body, counts_attempt=not taken.free)
            if message is None:
                logger.error("Waiting message %r cannot be decoded. It is set aside in the store.", taken.id)
                arrival = Arrival(taken.id, taken.origin, free=taken.free, taken_with=taken.token, unused=True)
                arrival.ticket, arrival.first_waited = taken.ticket, taken.first_waited
                arrival.sleep, arrival.sleep_key = _UNREADABLE_RETRY, UNREADABLE.key("messages")
                self._heartbeat.insist(partial(Join([arrival], {}).run, self.store, body))
            elif message.actor_name in actors:
                self.offers.append(TakenMessage(message, taken, asked_at, self))
            else:
                aside.append(taken.token)
        if aside:
            self._heartbeat.insist(partial(Step(aside=aside).run, self.store))

    def next_offer(self) -> TakenMessage | None:
        for message in _first(self.offers, 1):
            waiter = message.waiter
            self._heartbeat.start_renewing_taken(waiter.token, waiter.origin if waiter.copied else None)
            return message
        return None

    def end(self, message: TakenMessage) -> None:
        """If it was not acknowledged, it returns to its place when its lease ends."""
        if not message.is_acknowledged:
            self._heartbeat.stop_renewing_taken(message.token)

    def give_back(self, tokens: Sequence[str]) -> None:
        self._heartbeat.insist(partial(Step(returned=tokens).run, self.store))

    def restore_spent_copies(self) -> None:
        """Tell the store again which waiters ended here. If it died before it told the workers that keep their
        safety copies, those would send the finished messages to run again.
        """
        if origins := list(self.spent_copies.copy()):
            self._heartbeat.soon(partial(self.store.run, "keep", Keep(spent=origins), object))

    def tidy(self) -> None:
        """Send the acknowledgements that no thread has. Give back all offers if the line is closed, and otherwise
        those that no thread has come for: nothing renews an offer's lease, so it could then run twice at once.
        """
        while self.done:
            self.step()
        oldest = [message.asked_at for message in self.offers.copy()][:1]
        if oldest and (not self.is_open or oldest[0] < time.perf_counter() - self._heartbeat.interval):
            self.give_back([message.token for message in _first(self.offers, len(self.offers))])


def _first(items: deque[T], most: int) -> list[T]:
    """Removes them. Another thread may be doing the same."""
    first: list[T] = []
    try:
        while len(first) < most:
            first.append(items.popleft())
    except IndexError:
        pass
    return first
