"""The thread that keeps safety copies.

With waiting="broker", each waiter also has a copy in its broker's delay queue. The worker that receives
one keeps it, unacknowledged, and never runs it. When the waiter has ended, the copy is discarded. If the
store has lost the waiter, the copy is sent on to its queue.
"""

import math
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from dramatiq import Broker, Consumer, Message, MessageProxy
from dramatiq.common import q_name
from msgspec import Struct

from .._config.errors import StoreError
from .._config.keys import printable
from .._config.schema import HISTORY
from .._dramatiq.brokers import (
    LONGEST_DELAY,
    ack_all,
    broker_errors,
    has_delay_queue,
    nears_delivery_limit,
    resend,
    resend_all,
)
from .._dramatiq.history import History, history_of, with_history
from .._lines.claims import broker_prefix
from .._lines.placement import Placement
from .._store import Request
from .._store.background import Background

_COPIES_A_SCRIPT = 100
_RETRY_SECONDS = 0.5
#: Copies that arrive together are asked about together.
_GATHER_SECONDS = 0.02
#: News of a spent copy can come before the copy does.
_EARLY_NEWS_KEPT = 10_000


def delay_of_copy(broker: Broker, queue_name: str, expected_wait: int | None) -> int:
    """A broker with no delay queue returns a copy only when its delay ends."""
    if has_delay_queue(broker, queue_name):
        return LONGEST_DELAY
    return min(max(expected_wait or 0, 1000), LONGEST_DELAY)


class Copy(Request):
    """A safety copy, by its waiter's names."""

    id: str
    origin: str


class Keep(Request):
    #: How the broker's addresses start, and its name.
    broker: str = ""
    broker_name: str = ""
    kept: Sequence[Copy] = ()
    #: The origins of copies that the worker has discarded or sent on.
    discarded: Sequence[str] = ()
    #: The origins of waiters that it has ended. The store may have lost its data before it told their copies' keepers.
    spent: Sequence[str] = ()


class _Fates(Struct):
    #: For each kept copy: its waiter is in the store, has ended, has been lost, or it is too soon to tell.
    fates: list[Literal["keep", "discard", "send", "ask"]] = []


class _Kept(NamedTuple):
    message: MessageProxy
    consumer: Consumer


def _is_redelivery(message: MessageProxy, earlier: MessageProxy) -> bool:
    """A Redis broker requeues the messages of a worker that was silent. Acknowledging either delivery deletes both."""
    copy_id = message.options.get("redis_message_id")
    return copy_id is not None and copy_id == earlier.options.get("redis_message_id")


def _now() -> int:
    return int(time.time() * 1000)


class Copies(Background):
    def __init__(self, broker: Broker, placement: Placement) -> None:
        super().__init__("keeper of copies")
        self._broker, self._store = broker, placement.store
        self._broker_names = broker_prefix(placement.broker_name), printable(placement.broker_name)
        # All of these go by origin.
        self._kept: dict[str, _Kept] = {}
        self._to_ask: deque[str] = deque()
        #: Those that must not be held: they fill a plain queue's prefetch, or their broker counts their deliveries.
        self._overdue: set[str] = set()
        #: The store's news of waiters that have ended, and what is left of it after looking among the kept copies.
        self._spent: deque[str] = deque()
        self._spent_early: OrderedDict[str, None] = OrderedDict()
        #: Copies that have served their purpose, and that the store has yet to hear of.
        self._discarded: list[str] = []
        self._ask_again: list[str] = []
        self._next_round = 0.0

    def keeps(self, message: MessageProxy, consumer: Consumer) -> bool:
        """Called by a consumer's thread with every message that it receives."""
        options = message.options
        if HISTORY not in options:
            return False
        history = history_of(options)
        # Format 1 had no copies, but a message that it left in a delay queue is one whose waiter the store lacks.
        is_old_waiter = history.get("v") == 1 and "ticket" in history and "eta" in options
        if "id" not in history or not ("copy_of" in history or is_old_waiter):
            return False
        kept = _Kept(message, consumer)
        earlier = self._kept.setdefault(history["id"], kept)
        if earlier is kept and (options.get("eta", 0) <= _now() or nears_delivery_limit(consumer)):
            self._overdue.add(history["id"])
        elif earlier is not kept and not _is_redelivery(message, earlier.message):
            # One copy is enough.
            consumer.ack(message)
        self.ask_about(history["id"])
        return True

    def let_go(self, consumer: Consumer) -> None:
        """The consumer is closing, so its copies go back to the broker."""
        with self.stepping:
            # The connection may be closing because it broke.
            with suppress(*broker_errors()):
                self._discard_spent()
            its_own = {origin: kept.message for origin, kept in self._kept.copy().items() if kept.consumer is consumer}
            # If a Redis broker is down, it still counts them as this process's, which can acknowledge them later.
            with suppress(*broker_errors()):
                consumer.requeue(list(its_own.values()))
                for origin in its_own:
                    self._forget(origin)

    def ask_about(self, origin: str) -> None:
        self._to_ask.append(origin)
        self.wake()

    def ask_about_all(self) -> None:
        """The store may have lost waiters, or this process some news."""
        self._to_ask.extend(self._kept.copy())
        self.wake()

    def hear_spent(self, origin: str) -> None:
        self._spent.append(origin)
        self.wake()

    def step(self) -> float:
        outages: tuple[type[Exception], ...] = (StoreError, *broker_errors())
        try:
            self._discard_spent()
            if not 0 < self._next_round - time.monotonic() <= _RETRY_SECONDS:
                self._next_round = time.monotonic() + _RETRY_SECONDS
                self._to_ask.extend(self._ask_again)
                self._ask_again = []
                self._renew_delays()
            if (health := self._store.health).error:
                # The longer an outage has lasted, the less often these come round.
                lasted = time.monotonic() - (health.outage_began or 0)
                self._delay_again(list(self._overdue)[:_COPIES_A_SCRIPT], int(lasted * 1000))
                return 0 if self._overdue or not self._next_round else _RETRY_SECONDS
            self._ask()
        except outages:
            time.sleep(_RETRY_SECONDS)
            return 0
        if len(self._to_ask) < _COPIES_A_SCRIPT and not self.stopping:
            time.sleep(_GATHER_SECONDS)
        return 0 if self._to_ask or self._discarded or not self._next_round else _RETRY_SECONDS

    def _discard_spent(self) -> None:
        origins = [self._spent.popleft() for _ in range(len(self._spent))]
        self._spent_early.update(dict.fromkeys(origins))
        try:
            self._discard([origin for origin in dict.fromkeys(origins) if origin in self._kept])
        except BaseException:
            self._spent.extend(origins)
            raise
        while len(self._spent_early) > _EARLY_NEWS_KEPT:
            self._spent_early.popitem(last=False)

    def _ask(self) -> None:
        batch = dict.fromkeys(self._to_ask.popleft() for _ in range(min(len(self._to_ask), _COPIES_A_SCRIPT)))
        origins = [origin for origin in batch if origin in self._kept]
        discarded = self._discarded[: 10 * _COPIES_A_SCRIPT]
        if not (origins or discarded):
            return
        try:
            copies = [Copy(history_of(self._kept[each].message.options).get("copy_of", each), each) for each in origins]
            fates = self._store.run("keep", Keep(*self._broker_names, copies, discarded), _Fates).fates
            del self._discarded[: len(discarded)]
            by_fate = defaultdict[str, list[str]](list)
            for origin, fate in zip(origins, fates, strict=True):
                by_fate["discard" if origin in self._spent_early else fate].append(origin)
            self._discard(by_fate["discard"])
            for origin in by_fate["send"]:
                self._send_on(origin)
            self._ask_again += by_fate["ask"]
            self._delay_again([origin for origin in by_fate["ask"] if origin in self._overdue], 0)
            self._delay_again([origin for origin in by_fate["keep"] if origin in self._overdue])
        except BaseException:
            self._to_ask.extend(origins)
            raise

    def _forget(self, origin: str) -> _Kept:
        self._overdue.discard(origin)
        return self._kept.pop(origin)

    def _acknowledge(self, copies: Iterable[_Kept]) -> None:
        by_consumer = defaultdict(list)
        for message, consumer in copies:
            by_consumer[consumer].append(message)
        for consumer, messages in by_consumer.items():
            ack_all(self._broker, consumer, messages)

    def _discard(self, origins: list[str]) -> None:
        self._acknowledge(self._kept[origin] for origin in origins)
        for origin in origins:
            self._forget(origin)
            self._spent_early.pop(origin, None)
        self._discarded += origins

    def _as_sent(self, origin: str) -> tuple[Message[Any], History]:
        kept = self._kept[origin].message
        message = kept.copy(queue_name=q_name(kept.queue_name))
        message.options.pop("eta", None)
        return message, history_of(message.options).copy()

    def _send_on(self, origin: str) -> None:
        message, history = self._as_sent(origin)
        is_copy = history.pop("copy_of", None) is not None
        # It will have a new waiter and a new copy.
        history.pop("id", None)
        delay = max(history.pop("wakes_at", 0) - _now(), 0)
        if delay and "ticket" in history:
            # It has a place to keep in an order, which it can do only in the store.
            history["remaining"], delay = delay, 0
        resend(self._broker, with_history(message, history), delay)
        if is_copy:
            # Should the acknowledgement fail, the store must not have it sent again.
            self._discarded.append(origin)
        self._acknowledge([self._kept[origin]])
        self._forget(origin)

    def _delay_again(self, origins: list[str], wait: int | None = None) -> None:
        """Replace copies with new ones. ``wait`` matters only to a broker with no delay queue."""
        self._overdue.difference_update(origin for origin in origins if origin not in self._kept)
        renewals = {origin: self._renewal(origin, wait) for origin in origins if origin in self._kept}
        # A new copy may arrive at once, and must not be taken for one too many.
        old = {origin: self._forget(origin) for origin in renewals}
        try:
            resend_all(self._broker, list(renewals.values()), keeps_trying=False)
        except BaseException:
            self._overdue.update(old)
            self._to_ask.extend(old)
            self._acknowledge([kept for origin, kept in old.items() if self._kept.setdefault(origin, kept) is not kept])
            raise
        self._acknowledge(old.values())

    def _renewal(self, origin: str, wait: int | None) -> tuple[Message[Any], int]:
        message, history = self._as_sent(origin)
        if wait is None:
            # With no better estimate, what has waited long will wait about as long again.
            wait = history["wakes_at"] - _now() if "wakes_at" in history else (_now() - message.message_timestamp) // 2
        return message, delay_of_copy(self._broker, message.queue_name, wait)

    def _renew_delays(self) -> None:
        """RabbitMQ must not see a message held for long. Copies are in the order of their arrival."""
        now, oldest = _now(), list(self._kept)[: 10 * _COPIES_A_SCRIPT]
        if due := [origin for origin in oldest if self._kept[origin].message.options.get("eta", math.inf) <= now]:
            self._delay_again(due[:_COPIES_A_SCRIPT])
            self._next_round = 0
