"""Sending a message that a worker or an operator has in hand back to its broker."""

import math
import sys
from contextvars import ContextVar
from typing import Any

from dramatiq import Broker, Message
from dramatiq.common import dq_name

from .._store.connection import REDIS_ERRORS
from .note import Note, note_of, with_note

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

_SET_BY_BROKER = ("eta", "redis_message_id")
_options_being_resent: ContextVar[dict[str, Any] | None] = ContextVar("dramatiq_guards_resent", default=None)


def _loaded(module: str, *names: str) -> tuple[Any, ...]:
    """The classes that the program has imported. Importing one here would need its package."""
    classes = vars(sys.modules[module]) if module in sys.modules else {}
    return tuple(classes[name] for name in names if name in classes)


def is_a(broker: Broker, module: str, name: str) -> bool:
    return isinstance(broker, _loaded(module, name))


def broker_errors() -> tuple[type[Exception], ...]:
    """Those after which trying again may help."""
    return (*REDIS_ERRORS, *(error for module, names in _OUTAGES.items() for error in _loaded(module, *names)))


def has_delay_queue(broker: Broker, queue_name: str) -> bool:
    """Whether workers hold its delayed messages. Otherwise they see one only when its delay has ended."""
    return dq_name(queue_name) in broker.get_declared_delay_queues()


def resend(broker: Broker, message: Message[Any], delay: int = 0) -> None:
    """A long delay goes in parts. The message says how much remains."""
    if delay > LONGEST_DELAY:
        message = with_note(message, note_of(message.options) | Note(remaining=delay - LONGEST_DELAY))
    if is_a(broker, "dramatiq_pg", "PostgresBroker"):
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
