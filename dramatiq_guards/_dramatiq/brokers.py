"""What differs from one kind of broker to another."""

import sys
import time
import uuid
from contextlib import suppress
from typing import Any

from dramatiq import Broker, MessageProxy
from dramatiq.brokers.redis import RedisBroker
from dramatiq.brokers.stub import StubBroker
from dramatiq.common import dq_name, xq_name
from dramatiq.errors import ConnectionClosed

from .._store.connection import REDIS_ERRORS
from .sending import resend

#: Marks a message that has failed for good, on a broker whose dead letters can only be reached by a nack.
DEAD = "guards_dead"


def is_rabbitmq(broker: Broker) -> bool:
    # Importing it would need pika.
    return isinstance(broker, getattr(sys.modules.get("dramatiq.brokers.rabbitmq"), "RabbitmqBroker", ()))


def rabbitmq_address(broker: Any) -> str | None:
    if not is_rabbitmq(broker):
        return None
    hosts = broker.parameters if isinstance(broker.parameters, list) else [broker.parameters]
    return min(f"{each.host.replace('localhost', '127.0.0.1')}:{each.port}/{each.virtual_host}" for each in hosts)


def has_delay_queue(broker: Broker, queue_name: str) -> bool:
    """Whether workers hold its delayed messages. Otherwise they see one only when its delay has ended."""
    return dq_name(queue_name) in broker.get_declared_delay_queues()


def confirm_deliveries(broker: Any) -> None:
    """Without confirms, RabbitMQ may take a message's acknowledgement and lose the one that replaces it."""
    if is_rabbitmq(broker):
        broker.confirm_delivery = True


def dead_letter(broker: Any, message: MessageProxy) -> None:
    """Put a message where a nack would. A ``ConnectionClosed`` makes Dramatiq try again."""
    letter, queue_name = message._message, message.queue_name
    if isinstance(broker, StubBroker):
        # Dramatiq clears the exception of the proxy that it ran, and the stub's `join` raises it.
        kept = MessageProxy(letter)
        kept.failed, kept._exception = True, message._exception
        broker.dead_letters_by_queue[queue_name].append(kept)
    elif isinstance(broker, RedisBroker):
        name, letter_id = f"{broker.namespace}:{xq_name(queue_name)}", str(uuid.uuid4())
        try:
            broker.client.hset(f"{name}.msgs", letter_id, letter.copy(options={"redis_message_id": letter_id}).encode())
            broker.client.zadd(name, {letter_id: int(time.time() * 1000)})
        except REDIS_ERRORS as error:
            raise ConnectionClosed(error) from None
    elif is_rabbitmq(broker):
        _publish(broker, xq_name(queue_name), letter.encode())
    else:
        resend(broker, letter.copy(options={DEAD: True}))


def flush_acknowledgements(consumer: Any) -> None:
    """They would wait until every due message had been passed on, and a worker that died would repeat them all."""
    import pika

    # The consumer's next read meets the same error, and reconnects.
    with suppress(pika.exceptions.AMQPError):
        consumer.connection.process_data_events(0)


def _publish(broker: Any, queue_name: str, body: bytes) -> None:
    import pika

    # A thread's connection may have timed out since it last sent anything.
    for is_last_try in (False, True):
        try:
            broker.channel.basic_publish("", queue_name, body, pika.BasicProperties(delivery_mode=2), mandatory=True)
            return
        except pika.exceptions.AMQPError as error:
            del broker.connection
            if is_last_try:
                raise ConnectionClosed(error) from None
