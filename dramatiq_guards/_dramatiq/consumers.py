"""Standing in for a broker's consumers."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from dramatiq import Broker, Consumer, MessageProxy
from dramatiq.brokers.stub import StubBroker
from dramatiq.common import q_name
from dramatiq.errors import DecodeError

from .._config.events import logger
from .brokers import (
    DEAD,
    RETRY_SECONDS,
    ack_all,
    broker_errors,
    consume_all,
    dead_letter,
    flush_acknowledgements,
    prefetched,
)
from .worker import is_consumer_thread


class LineMessage(MessageProxy):
    """A message that came from a line. No consumer has delivered it, so none can acknowledge it."""

    #: RabbitMQ's messages have this, and actors read it.
    redelivered = False

    def note_send(self) -> None:
        """Something is about to go to the broker on its behalf."""
        raise NotImplementedError

    def acknowledge(self) -> None:
        raise NotImplementedError


class Keeper(Protocol):
    def keeps(self, message: MessageProxy, consumer: Consumer) -> bool: ...

    def let_go(self, consumer: Consumer) -> None: ...


class Hooks(NamedTuple):
    on_consuming: Callable[[], None]
    #: Asked before each batch. While it says no, nothing is read ahead.
    wants_intake: Callable[[], bool]
    #: Given what a plain queue's consumer has prefetched, on its thread. It returns the messages of that queue that
    #: it has put in line, which are then acknowledged. So it sends their safety copies first, with ``resend_all``.
    intake: Callable[[list[MessageProxy]], list[MessageProxy]]


class GuardedConsumer(Consumer):
    """Stands in for a broker's consumer. It gives safety copies to their keeper, and settles messages from a line."""

    def __init__(self, broker: Broker, queue_name: str, consumer: Consumer, keeper: Keeper, hooks: Hooks) -> None:
        self._broker, self._consumer, self._keeper, self._hooks = broker, consumer, keeper, hooks
        self._is_plain = queue_name == q_name(queue_name)
        self._read_ahead: deque[MessageProxy] = deque()

    def __iter__(self) -> "GuardedConsumer":
        self._hooks.on_consuming()
        return self

    def __next__(self) -> MessageProxy | None:
        if not self._read_ahead:
            message = self._read()
            if message is None or not (self._is_plain and self._hooks.wants_intake()):
                return message
            self._read_ahead.append(message)
            for _ in range(prefetched(self._broker, self._consumer)):
                if (message := self._read()) is not None:
                    self._read_ahead.append(message)
            self._offer_to_intake()
        return self._read_ahead.popleft() if self._read_ahead else None

    def _read(self) -> MessageProxy | None:
        message = next(self._consumer)
        if message is None or self._keeper.keeps(message, self._consumer):
            return None
        if self._is_plain and message.options.pop(DEAD, False):
            self._consumer.nack(message)
            return None
        return message

    def _offer_to_intake(self) -> None:
        try:
            taken = self._hooks.intake(list(self._read_ahead))
        except Exception:
            logger.exception("The guards could not put messages in line, so the worker's threads get them.")
            return
        taken_ids = set(map(id, taken))
        self._read_ahead = deque(message for message in self._read_ahead if id(message) not in taken_ids)
        while taken:
            try:
                return ack_all(self._broker, self._consumer, taken)
            except broker_errors():
                time.sleep(RETRY_SECONDS)

    def ack(self, message: MessageProxy) -> None:
        if isinstance(message, LineMessage):
            message.acknowledge()
        else:
            self._consumer.ack(message)
            # It would wait until every due message had been passed on, and a worker that died would repeat them all.
            if not self._is_plain and is_consumer_thread():
                flush_acknowledgements(self._broker, self._consumer)

    def nack(self, message: MessageProxy) -> None:
        if isinstance(message, LineMessage):
            message.note_send()
            dead_letter(self._broker, message)
            message.acknowledge()
        else:
            self._consumer.nack(message)

    def requeue(self, messages: Iterable[MessageProxy]) -> None:
        self._consumer.requeue(messages)

    def close(self) -> None:
        self._keeper.let_go(self._consumer)
        # Dramatiq's Redis consumer would forget what it has fetched, and safety copies make that much more.
        with suppress(DecodeError, *broker_errors()):
            while getattr(self._consumer, "message_cache", None) and (message := next(self._consumer)):
                self._read_ahead.append(message)
        if self._read_ahead:
            with suppress(*broker_errors()):
                self._consumer.requeue(list(self._read_ahead))
            self._read_ahead.clear()
        flush_acknowledgements(self._broker, self._consumer)
        self._consumer.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._consumer, name)


def wrap_consumers(broker: Broker, keeper: Keeper, hooks: Hooks, *, has_copies: bool) -> Callable[[], None]:
    """Returns the function that undoes it."""
    consume = broker.consume

    def consume_guarded(queue_name: str, prefetch: int = 1, timeout: int = 30_000) -> Consumer:
        # Safety copies must not fill the prefetch that other delayed messages need. Nor must a stub's
        # long delays: Dramatiq may give its delay queue a plain queue's small prefetch.
        if queue_name != q_name(queue_name) and (has_copies or isinstance(broker, StubBroker)):
            consumer = consume_all(broker, consume, queue_name, prefetch, timeout)
        else:
            consumer = consume(queue_name=queue_name, prefetch=prefetch, timeout=timeout)
        return GuardedConsumer(broker, queue_name, consumer, keeper, hooks)

    vars(broker)["consume"] = consume_guarded
    return lambda: vars(broker).update(consume=consume)
