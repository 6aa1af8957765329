"""What differs from one kind of broker to another."""

import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from dramatiq import Broker, Message, MessageProxy
from dramatiq.brokers.redis import RedisBroker
from dramatiq.brokers.stub import StubBroker
from dramatiq.common import dq_name, xq_name
from dramatiq.errors import ConnectionClosed

from .._config.events import logger
from .._store.connection import REDIS_ERRORS
from .sending import BROKER_ERRORS, resend

#: Marks a message that has failed for good, on a broker whose dead letters can only be reached by a nack.
DEAD = "guards_dead"

RETRY_SECONDS = 0.25

# What a RedisBroker's own script does for one message.
_ACK_ALL = """
for _, id in ipairs(ARGV) do
  if redis.call('SREM', KEYS[1], id) > 0 then redis.call('HDEL', KEYS[2], id) end
end
"""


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


def prefetched(broker: Broker, consumer: Any) -> int:
    """How many more messages the consumer can give without waiting."""
    if is_rabbitmq(broker):
        return int(consumer.channel.get_waiting_message_count())
    return len(getattr(consumer, "message_cache", ()))


def ack_all(broker: Broker, consumer: Any, messages: Sequence[MessageProxy]) -> None:
    """Acknowledge one consumer's messages, with no hooks. After one of ``BROKER_ERRORS`` it can be called again."""
    if isinstance(broker, RedisBroker) and type(consumer).__module__ == RedisBroker.__module__ and len(messages) > 1:
        space, queue_name = broker.namespace, consumer.queue_name
        keys = [f"{space}:__acks__.{broker.broker_id}.{queue_name}", f"{space}:{queue_name}.msgs"]
        broker.client.register_script(_ACK_ALL)(keys, [each.options["redis_message_id"] for each in messages])
        consumer.queued_message_ids.difference_update(each.message_id for each in messages)
    elif is_rabbitmq(broker):
        # These only queue up. A connection that has closed has given its messages back, and cannot be asked again.
        with suppress(ConnectionClosed):
            for message in messages:
                consumer.ack(message)
    else:
        for message in messages:
            consumer.ack(message)


def resend_all(broker: Broker, messages: Sequence[tuple[Message[Any], int]]) -> None:
    """Send messages, each with its delay, and return once the broker has them. An outage may make it send one twice."""
    if len(messages) > 1 and is_rabbitmq(broker) and _resend_in_transaction(broker, messages):
        return
    for message, delay in messages:
        while True:
            try:
                resend(broker, message, delay)
                break
            except BROKER_ERRORS as error:
                logger.debug("The broker did not take message %s back: %r", message.message_id, error)
                time.sleep(RETRY_SECONDS)


def _resend_in_transaction(broker: Any, messages: Sequence[tuple[Message[Any], int]]) -> bool:
    """pika waits for each confirm in turn, but only once for a transaction. Returns whether all have arrived."""
    import pika

    state = broker.state
    try:
        usual = broker.channel
        batch: Any = getattr(state, "guards_channel", None)
        if not (batch and batch.is_open):
            batch = state.guards_channel = broker.connection.channel()
            batch.tx_select()
            # A message comes back if its queue has been deleted.
            batch.add_on_return_callback(lambda channel, *_: channel.is_open and channel.close())
        # The broker publishes on the thread's channel, and forgets that if it breaks.
        state.channel = batch
        broker.channels.add(batch)
        try:
            for message, delay in messages:
                resend(broker, message, delay)
        finally:
            if getattr(state, "channel", None) is batch:
                state.channel = usual
        batch.tx_commit()
        batch.connection.process_data_events(0)
        return bool(batch.is_open)
    except (pika.exceptions.AMQPError, *BROKER_ERRORS):
        return False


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
