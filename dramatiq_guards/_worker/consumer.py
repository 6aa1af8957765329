"""Standing in for a broker's consumers."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from dramatiq import Consumer, MessageProxy
from dramatiq.brokers.stub import StubBroker
from dramatiq.common import q_name
from dramatiq.errors import DecodeError

from .._config.events import logger
from .._dramatiq import brokers, is_consumer_thread
from .intake import take_in
from .line import TakenMessage
from .runtime import Runtime


class GuardedConsumer(Consumer):
    """It keeps safety copies from running, puts a backlog in line, and acknowledges what was taken from a line."""

    def __init__(self, runtime: Runtime, queue_name: str, consumer: Consumer) -> None:
        self._runtime, self._broker, self._consumer = runtime, runtime.broker, consumer
        self._is_plain = queue_name == q_name(queue_name)
        self._read_ahead: deque[MessageProxy] = deque()

    def __iter__(self) -> "GuardedConsumer":
        self._runtime.heartbeat.beat_soon()
        return self

    def __next__(self) -> MessageProxy | None:
        if not self._read_ahead:
            message = self._read()
            if message is None or not (self._is_plain and self._runtime.wants_intake):
                return message
            self._read_ahead.append(message)
            for _ in range(brokers.prefetched(self._broker, self._consumer)):
                if (message := self._read()) is not None:
                    self._read_ahead.append(message)
            self._offer_to_intake()
        return self._read_ahead.popleft() if self._read_ahead else None

    def _read(self) -> MessageProxy | None:
        message = next(self._consumer)
        if message is None or self._runtime.copies.keeps(message, self._consumer):
            return None
        if self._is_plain and message.options.pop(brokers.DEAD, False):
            self._consumer.nack(message)
            return None
        return message

    def _offer_to_intake(self) -> None:
        try:
            taken = take_in(self._runtime, list(self._read_ahead))
        except Exception:
            logger.exception("The guards could not put messages in line, so the worker's threads get them.")
            return
        taken_ids = set(map(id, taken))
        self._read_ahead = deque(message for message in self._read_ahead if id(message) not in taken_ids)
        while taken:
            try:
                return brokers.ack_all(self._broker, self._consumer, taken)
            except brokers.broker_errors():
                time.sleep(brokers.RETRY_SECONDS)

    def ack(self, message: MessageProxy) -> None:
        if isinstance(message, TakenMessage):
            message.acknowledge()
        else:
            self._consumer.ack(message)
            # It would wait until every due message had been passed on, and a worker that died would repeat them all.
            if not self._is_plain and is_consumer_thread():
                brokers.flush_acknowledgements(self._broker, self._consumer)

    def nack(self, message: MessageProxy) -> None:
        if isinstance(message, TakenMessage):
            message.note_send()
            brokers.dead_letter(self._broker, message)
            message.acknowledge()
        else:
            self._consumer.nack(message)

    def requeue(self, messages: Iterable[MessageProxy]) -> None:
        self._consumer.requeue(messages)

    def close(self) -> None:
        self._runtime.copies.let_go(self._consumer)
        # Dramatiq's Redis consumer would forget what it has fetched, and safety copies make that much more.
        with suppress(DecodeError, *brokers.broker_errors()):
            while getattr(self._consumer, "message_cache", None) and (message := next(self._consumer)):
                self._read_ahead.append(message)
        if self._read_ahead:
            with suppress(*brokers.broker_errors()):
                self._consumer.requeue(list(self._read_ahead))
            self._read_ahead.clear()
        brokers.flush_acknowledgements(self._broker, self._consumer)
        self._consumer.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._consumer, name)


def wrap_consumers(runtime: Runtime) -> Callable[[], None]:
    """Returns the function that undoes it."""
    broker = runtime.broker
    consume = broker.consume

    def consume_guarded(queue_name: str, prefetch: int = 1, timeout: int = 30_000) -> Consumer:
        # Safety copies must not fill the prefetch that other delayed messages need. Nor must a stub's
        # long delays: Dramatiq may give its delay queue a plain queue's small prefetch.
        if queue_name != q_name(queue_name) and (runtime.waits_in_broker or isinstance(broker, StubBroker)):
            consumer = brokers.consume_all(broker, consume, queue_name, prefetch, timeout)
        else:
            consumer = consume(queue_name=queue_name, prefetch=prefetch, timeout=timeout)
        return GuardedConsumer(runtime, queue_name, consumer)

    vars(broker)["consume"] = consume_guarded
    return lambda: vars(broker).update(consume=consume)
