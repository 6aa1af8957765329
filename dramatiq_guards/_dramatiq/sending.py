"""Sending a message that a worker or an operator has in hand back to its broker."""

from contextvars import ContextVar
from typing import Any

from dramatiq import Broker, Message
from dramatiq.errors import ConnectionClosed, ConnectionFailed

from .._store.connection import REDIS_ERRORS
from .note import Note, note_of, with_note

#: RabbitMQ closes a channel that holds a delayed message for 30 minutes, and SQS delays by at most 15.
LONGEST_DELAY = 15 * 60_000

BROKER_ERRORS = (ConnectionClosed, ConnectionFailed, *REDIS_ERRORS)

_SET_BY_BROKER = ("eta", "redis_message_id")
_options_being_resent: ContextVar[dict[str, Any] | None] = ContextVar("dramatiq_guards_resent", default=None)


def resend(broker: Broker, message: Message[Any], delay: int = 0) -> None:
    """A long delay goes in parts. The message says how much remains."""
    if delay > LONGEST_DELAY:
        message = with_note(message, note_of(message.options) | Note(remaining=delay - LONGEST_DELAY))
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
