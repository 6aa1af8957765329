"""Standing in for a broker's consumers."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from dramatiq import Broker, Consumer, MessageProxy
from dramatiq.brokers.stub import StubBroker
from dramatiq.common import q_name

from .brokers import DEAD, dead_letter, flush_acknowledgements, is_rabbitmq
from .worker import is_consumer_thread


class LineMessage(MessageProxy):
    """A message that came from a line. No consumer has delivered it, so none can acknowledge it."""

    def note_send(self) -> None:
        """Something is about to go to the broker on its behalf."""
        raise NotImplementedError

    def acknowledge(self) -> None:
        raise NotImplementedError


class Keeper(Protocol):
    def keeps(self, message: MessageProxy, consumer: Consumer) -> bool: ...

    def let_go(self, consumer: Consumer) -> None: ...


class GuardedConsumer(Consumer):
    """Stands in for a broker's consumer. It gives safety copies to their keeper, and settles messages from a line."""

    def __init__(self, broker: Broker, consumer: Consumer, keeper: Keeper, on_consuming: Callable[[], None]) -> None:
        self._broker, self._consumer, self._keeper, self._on_consuming = broker, consumer, keeper, on_consuming

    def __iter__(self) -> "GuardedConsumer":
        self._on_consuming()
        return self

    def __next__(self) -> MessageProxy | None:
        message = next(self._consumer)
        if message is None or self._keeper.keeps(message, self._consumer):
            return None
        if message.options.pop(DEAD, False):
            self._consumer.nack(message)
            return None
        return message

    def ack(self, message: MessageProxy) -> None:
        if isinstance(message, LineMessage):
            message.acknowledge()
        else:
            self._consumer.ack(message)
            if is_rabbitmq(self._broker) and is_consumer_thread():
                flush_acknowledgements(self._consumer)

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
        self._consumer.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._consumer, name)


def wrap_consumers(
    broker: Broker, keeper: Keeper, on_consuming: Callable[[], None], *, has_copies: bool
) -> Callable[[], None]:
    """Returns the function that undoes it."""
    consume = broker.consume

    def consume_guarded(queue_name: str, prefetch: int = 1, timeout: int = 30_000) -> Consumer:
        # Safety copies must not fill the prefetch that other delayed messages need. Nor must a stub's
        # long delays: Dramatiq may give its delay queue a plain queue's small prefetch.
        if queue_name != q_name(queue_name) and (has_copies or isinstance(broker, StubBroker)):
            prefetch = 0 if is_rabbitmq(broker) else sys.maxsize
        consumer = consume(queue_name=queue_name, prefetch=prefetch, timeout=timeout)
        return GuardedConsumer(broker, consumer, keeper, on_consuming)

    vars(broker)["consume"] = consume_guarded
    return lambda: vars(broker).update(consume=consume)
