"""Sending, acknowledging and dead-lettering, as each kind of broker needs it done."""

import base64
import math
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from dramatiq import Broker, Consumer, Message, MessageProxy
from dramatiq.brokers.redis import RedisBroker
from dramatiq.brokers.stub import StubBroker
from dramatiq.common import dq_name, xq_name
from dramatiq.errors import ConnectionClosed

from .._config.events import logger
from .._store.connection import REDIS_ERRORS
from .history import History, with_more_history

#: RabbitMQ closes a channel that holds a delayed message for 30 minutes, and SQS delays by at most 15.
LONGEST_DELAY = 15 * 60_000

#: What brokers let through in an outage, by module. Dramatiq 2 has renamed the first.
_OUTAGES = {
    "dramatiq.errors": ("ConnectionError", "BrokerConnectionError"),
    "amqp.exceptions": ("ConnectionError",),
    "botocore.exceptions": ("ConnectionError", "HTTPClientError", "ClientError"),
    "kombu.exceptions": ("OperationalError",),
    "pika.exceptions": ("AMQPError",),
    "psycopg2": ("OperationalError", "InterfaceError"),
}

#: Marks a message that has failed for good, on a broker whose dead letters can only be reached by a nack.
DEAD = "guards_dead"

RETRY_SECONDS = 0.25
#: AMQP has 16 bits for it.
_LARGEST_PREFETCH = 65_535

# What a RedisBroker's own script does for one message.
_ACK_ALL = """
for _, id in ipairs(ARGV) do
  if redis.call('SREM', KEYS[1], id) > 0 then redis.call('HDEL', KEYS[2], id) end
end
"""

_SET_BY_BROKER = ("eta", "redis_message_id")
_options_being_resent: ContextVar[dict[str, Any] | None] = ContextVar("dramatiq_guards_resent", default=None)


def loaded_classes(module: str, *names: str) -> tuple[Any, ...]:
    """The classes that the program has imported. Importing one here would need its package."""
    classes = vars(sys.modules[module]) if module in sys.modules else {}
    return tuple(classes[name] for name in names if name in classes)


def _is_a(broker: Broker, module: str, name: str) -> bool:
    return isinstance(broker, loaded_classes(module, name))


def _is_rabbitmq(broker: Broker) -> bool:
    return _is_a(broker, "dramatiq.brokers.rabbitmq", "RabbitmqBroker")


def _is_kombu(broker: Broker) -> bool:
    return _is_a(broker, "dramatiq_kombu_broker", "KombuBroker")


def broker_errors() -> tuple[type[Exception], ...]:
    """Those after which trying again may help."""
    return (*REDIS_ERRORS, *(error for module, names in _OUTAGES.items() for error in loaded_classes(module, *names)))


def has_delay_queue(broker: Broker, queue_name: str) -> bool:
    """Whether workers hold its delayed messages. Otherwise they see one only when its delay has ended."""
    return dq_name(queue_name) in broker.get_declared_delay_queues()


def resend(broker: Broker, message: Message[Any], delay: int = 0) -> None:
    """A long delay goes in parts. The message says how much remains."""
    if delay > LONGEST_DELAY:
        message = with_more_history(message, History(remaining=delay - LONGEST_DELAY))
    if _is_a(broker, "dramatiq_pg", "PostgresBroker"):
        # It overlooks a message that comes back before its last delivery is acknowledged.
        delay = max(delay, 1000)
    elif delay and not has_delay_queue(broker, message.queue_name):
        # SQS would round down to whole seconds.
        delay = math.ceil(delay / 1000) * 1000
    token = _options_being_resent.set({k: v for k, v in message.options.items() if k not in _SET_BY_BROKER})
    try:
        broker.enqueue(message, delay=min(delay, LONGEST_DELAY) or None)
    finally:
        _options_being_resent.reset(token)


def is_resending() -> bool:
    return _options_being_resent.get() is not None


def restore_if_resent(options: dict[str, Any]) -> bool:
    """Other middleware takes a message that we resend for a new one. A tracer would move it to another trace."""
    original = _options_being_resent.get()
    if original is not None:
        options.update(original)
    return original is not None


def why_no_copies(broker: Any) -> str | None:
    """What keeps a broker from holding safety copies."""
    if _is_a(broker, "dramatiq_pg", "PostgresBroker"):
        return "it has one row for a message, so a copy and a retry would overwrite each other"
    longest = broker.topology.max_delay_time if _is_kombu(broker) else None
    if longest is not None and longest.total_seconds() * 1000 < LONGEST_DELAY:
        return "its max_delay_time is under 15 minutes"
    return None


def rabbitmq_address(broker: Any) -> str | None:
    if not _is_rabbitmq(broker):
        return None
    hosts = broker.parameters if isinstance(broker.parameters, list) else [broker.parameters]
    return min(f"{each.host.replace('localhost', '127.0.0.1')}:{each.port}/{each.virtual_host}" for each in hosts)


def confirm_deliveries(broker: Any) -> None:
    """Without confirms, RabbitMQ may take a message's acknowledgement and lose the one that replaces it."""
    if _is_rabbitmq(broker):
        broker.confirm_delivery = True


def dead_letter(broker: Any, message: MessageProxy) -> None:
    """Put a message where a nack would. A ``ConnectionClosed`` makes Dramatiq try again."""
    letter, queue_name = message._message, message.queue_name
    try:
        if isinstance(broker, StubBroker):
            # Dramatiq clears the exception of the proxy that it ran, and the stub's `join` raises it.
            kept = MessageProxy(letter)
            kept.failed, kept._exception = True, message._exception
            broker.dead_letters_by_queue[queue_name].append(kept)
        elif isinstance(broker, RedisBroker):
            name, letter_id = f"{broker.namespace}:{xq_name(queue_name)}", str(uuid.uuid4())
            broker.client.hset(f"{name}.msgs", letter_id, letter.copy(options={"redis_message_id": letter_id}).encode())
            broker.client.zadd(name, {letter_id: int(time.time() * 1000)})
        elif _is_rabbitmq(broker):
            _publish(broker, xq_name(queue_name), letter.encode())
        elif _is_kombu(broker):
            broker._enqueue_message(broker.topology.get_dead_letter_queue_name(queue_name), letter)
        elif _is_a(broker, "dramatiq_sqs", "SQSBroker") and hasattr(broker, "dead_letter_queues"):
            if broker.dead_letter:
                broker.dead_letter_queues[queue_name].send_message(
                    MessageBody=base64.b64encode(letter.encode()).decode()
                )
        else:
            resend(broker, letter.copy(options={DEAD: True}))
    except broker_errors() as error:
        raise ConnectionClosed(error) from None


def consume_all(broker: Broker, consume: Callable[..., Any], queue_name: str, prefetch: int, timeout: int) -> Consumer:
    """A consumer that goes on delivering, however many of its messages are unacknowledged."""
    if not _is_rabbitmq(broker):
        prefetch = sys.maxsize if isinstance(broker, RedisBroker | StubBroker) else _LARGEST_PREFETCH
    consumer: Consumer = consume(queue_name=queue_name, prefetch=prefetch, timeout=timeout)
    if _is_rabbitmq(broker):
        vars(consumer)["iterator"] = _all_deliveries(consumer, queue_name, prefetch, timeout / 1000)
    return consumer


def _all_deliveries(consumer: Any, queue_name: str, prefetch: int, timeout: float) -> Iterator[tuple[Any, ...]]:
    """A quorum queue has no unlimited prefetch. But each subscription of a channel has a prefetch of its own."""
    channel, room, arrived = consumer.channel, 0, deque[tuple[Any, ...]]()
    # A subscription ends if its queue is deleted or its channel closed. Dramatiq then makes a new consumer.
    while not room or channel.consumer_tags:
        if len(consumer.known_tags) >= room:
            more = min(max(room, prefetch, 1), _LARGEST_PREFETCH)
            channel.basic_qos(prefetch_count=more)
            channel.basic_consume(queue_name, lambda _, *delivery: arrived.append(delivery))
            room += more
        # Dramatiq sends on its due delayed messages only when this yields. So it yields within the timeout, however
        # many acknowledgements wake the connection.
        ends = time.monotonic() + timeout
        while not arrived and channel.consumer_tags and (left := ends - time.monotonic()) > 0:
            consumer.connection.process_data_events(left)
        method, properties, body = arrived.popleft() if arrived else (None, None, None)
        consumer.earlier_deliveries = (properties and properties.headers or {}).get("x-delivery-count", 0)
        yield method, properties, body


def nears_delivery_limit(consumer: Consumer) -> bool:
    """Of the message that it has just given. A quorum queue dead-letters one that has come back too often."""
    return bool(getattr(consumer, "earlier_deliveries", 0))


def prefetched(broker: Broker, consumer: Any) -> int:
    """How many more messages the consumer can give without waiting."""
    if _is_rabbitmq(broker):
        return int(consumer.channel.get_waiting_message_count())
    return len(getattr(consumer, "message_cache", ()))


def ack_all(broker: Broker, consumer: Any, messages: Sequence[MessageProxy]) -> None:
    """Acknowledge one consumer's messages, with no hooks. After one of ``broker_errors`` it can be called again."""
    if isinstance(broker, RedisBroker) and type(consumer).__module__ == RedisBroker.__module__ and len(messages) > 1:
        space, queue_name = broker.namespace, consumer.queue_name
        keys = [f"{space}:__acks__.{broker.broker_id}.{queue_name}", f"{space}:{queue_name}.msgs"]
        broker.client.register_script(_ACK_ALL)(keys, [each.options["redis_message_id"] for each in messages])
        consumer.queued_message_ids.difference_update(each.message_id for each in messages)
    elif _is_rabbitmq(broker):
        # These only queue up. A connection that has closed has given its messages back, and cannot be asked again.
        with suppress(ConnectionClosed):
            for message in messages:
                consumer.ack(message)
    elif _is_kombu(broker):
        for message in messages:
            # It would wait for the consumer's thread, which may be waiting for this one.
            consumer.ack(message, block=False)
    else:
        for message in messages:
            consumer.ack(message)


def resend_all(broker: Broker, messages: Sequence[tuple[Message[Any], int]], *, keeps_trying: bool = True) -> None:
    """Send messages, each with its delay, and return once the broker has them. An outage may make it send one twice."""
    if len(messages) > 1 and _is_rabbitmq(broker) and _resend_in_transaction(broker, messages):
        return
    for message, delay in messages:
        while True:
            try:
                resend(broker, message, delay)
                break
            except broker_errors() as error:
                if not keeps_trying:
                    raise
                logger.debug("The broker did not take message %s back: %r", message.message_id, error)
                time.sleep(RETRY_SECONDS)


def _resend_in_transaction(broker: Any, messages: Sequence[tuple[Message[Any], int]]) -> bool:
    """pika waits for each confirm in turn, but only once for a transaction. Returns whether all have arrived."""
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
    except broker_errors():
        return False


def flush_acknowledgements(broker: Broker, consumer: Any) -> None:
    """Send those that have queued up for the consumer's next read. Only its own thread may, or the one closing it."""
    if _is_kombu(broker):
        consumer._process_queued_ack_events()
    elif _is_rabbitmq(broker):
        # The consumer's next read meets the same error, and reconnects.
        with suppress(*broker_errors()):
            consumer.connection.process_data_events(0)


def _publish(broker: Any, queue_name: str, body: bytes) -> None:
    import pika

    # A thread's connection may have timed out since it last sent anything.
    for is_last_try in (False, True):
        try:
            broker.channel.basic_publish("", queue_name, body, pika.BasicProperties(delivery_mode=2), mandatory=True)
            return
        except pika.exceptions.AMQPError:
            del broker.connection
            if is_last_try:
                raise
