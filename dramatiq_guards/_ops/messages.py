"""What operators are told about single messages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from uuid import UUID

from dramatiq import Message
from dramatiq.errors import DecodeError

from .._config import values
from .._config.errors import ConfigurationError
from .._config.keys import UUID_TEXT, one_line, printable
from .._dramatiq.note import note_of
from .._lines.operator import Operator
from .._lines.operator_replies import Listed, Place
from .._lines.routes import actor_of
from .keys import kind_of, name_of
from .status import KeyStatus, describe, no_worker_for


@dataclass(frozen=True, slots=True)
class WaitingMessage:
    """One row of ``Control.list``. Times are in milliseconds."""

    id: str
    actor: str
    #: The guard and the key that hold it now.
    guard: str | None
    key: str | None
    waited: int
    #: Only when they were asked for.
    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class MessageStatus:
    """The answer of ``Control.why``. Times are in milliseconds, and ``None`` where unknown or not applicable."""

    id: str
    actor: str
    queue: str | None
    #: "released" is away for a fixed time, in no line.
    state: Literal["in line", "released", "running"]
    waited: int
    held_by: KeyStatus | None
    #: Every key that it needs.
    needs: tuple[KeyStatus, ...]
    #: How many go before it, and how soon it should start. Both are estimates.
    ahead: int | None
    starts_in: int | None
    #: How soon its ``retry_until`` passes.
    expires_in: int | None
    attempt: int | None
    last_exception: str | None
    #: Why it waits, if it is not for a guard.
    reason: str | None


def read_messages(operator: Operator, ids: Sequence[str]) -> Iterator[Message[Any] | None]:
    """It gives ``None`` for a message that has gone, or cannot be decoded."""
    return map(_decoded, operator.read_messages(ids))


def _decoded(body: bytes) -> Message[Any] | None:
    try:
        return Message.decode(body) if body else None
    except DecodeError:
        return None


def waiting_message(waiter: Listed, message: Message[Any] | None) -> WaitingMessage:
    guard, key = (kind_of(waiter.key).guard, name_of(waiter.key)) if waiter.key else (None, None)
    args, kwargs = (tuple(message.args), message.kwargs) if message else (None, None)
    return WaitingMessage(waiter.id, actor_of(waiter.address), guard, key, waiter.waited, args, kwargs)


def locate(operator: Operator, typed: str) -> Place | None:
    """An id is often pasted from a log with its quotes, or from a database in capitals or without its dashes."""
    bare = typed.strip().strip("'\"")
    spellings = [typed, bare, printable(typed), *([str(UUID(bare))] if UUID_TEXT.fullmatch(bare) else [])]
    return next(filter(None, map(operator.locate, dict.fromkeys(map(one_line, spellings)))), None)


def unknown_id(id: str) -> ConfigurationError:
    return ConfigurationError(
        f"No message with the id {values.shown(id)} waits for a guard. It may be in its queue, delayed or waiting "
        "for a retry in the broker, running, done, purged, or among the broker's dead letters. "
        "If a guard dead-lettered it, the workers' log has a warning with its id. Nothing records a success by "
        "default: to follow later messages to their end, start the workers with --verbose."
    )


def message_status(operator: Operator, id: str) -> MessageStatus:
    if not (place := locate(operator, id)):
        raise unknown_id(id)
    waiter, keys = place.waiter, list(dict.fromkeys(place.needs))
    needs = dict(zip(keys, describe(operator, keys, idle_too=True), strict=True))
    (message,) = read_messages(operator, [waiter.id])
    held_by = needs.get(waiter.key or "")
    return MessageStatus(
        id=waiter.id,
        actor=actor_of(waiter.address),
        queue=printable(message.queue_name) if message else None,
        state="running" if place.state == "taken" else "released" if place.state == "asleep" else "in line",
        waited=waiter.waited,
        held_by=held_by,
        needs=tuple(needs.values()),
        ahead=place.ahead,
        starts_in=None if place.unserved else place.starts_in,
        expires_in=place.expires_in,
        attempt=message.options.get("attempts") if message else None,
        last_exception=_last_exception(message) if message else None,
        reason=no_worker_for([place.unserved]) if place.unserved else None,
    )


def _last_exception(message: Message[Any]) -> str | None:
    # A message may have failed before its actor had guards.
    traceback = str(message.options.get("traceback") or "").strip()
    return one_line(note_of(message.options).get("error") or traceback.rpartition("\n")[2][:300]) or None
