"""What operators are told about single messages."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal
from uuid import UUID

from dramatiq import Message

from .._config import values
from .._config.errors import ConfigurationError
from .._config.keys import UUID_TEXT, one_line, printable
from .._dramatiq.history import decoded, history_of
from .forecast import Forecast
from .keys import kind_of, name_of
from .operator import Operator
from .records import Waiter
from .status import KeyStatus, no_worker_for, status_of, times_until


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
    #: For a message that is behind another at a lock, this is what holds that one.
    held_by: KeyStatus | None
    #: Every key that it needs.
    needs: tuple[KeyStatus, ...]
    #: How many go before it, and how soon it should start, if no more arrive. With a ``doubt``, more may.
    ahead: int | None
    starts_in: int | None
    #: How soon its ``retry_until`` passes.
    expires_in: int | None
    attempt: int | None
    last_exception: str | None
    #: Why it waits, if it is not for a guard.
    reason: str | None
    #: If ``starts_in`` cannot be known: the least that it can be, and why it may be more.
    not_before: int | None = None
    doubt: str | None = None
    #: How soon a release for a fixed time ends. Its guards may still hold it then.
    wakes_in: int | None = None
    #: If it is behind others at a lock: the id of the first of them, and that lock.
    behind: str | None = None
    behind_at: str | None = None


def read_messages(operator: Operator, waiters: list[Waiter]) -> Iterator[Message[Any] | None]:
    """It gives ``None`` for a message that has gone, or cannot be decoded."""
    for waiter, body in zip(waiters, operator.bodies([each.name for each in waiters]), strict=True):
        yield decoded(body, counts_attempt=not waiter.free) if body else None


def waiting_message(waiter: Waiter, message: Message[Any] | None, now: int) -> WaitingMessage:
    guard, key = (kind_of(waiter.at).guard, name_of(waiter.at)) if waiter.at else (None, None)
    args, kwargs = (tuple(message.args), message.kwargs) if message else (None, None)
    return WaitingMessage(waiter.id, waiter.needs.actor, guard, key, max(0, now - waiter.since), args, kwargs)


def locate(operator: Operator, typed: str) -> list[Waiter]:
    """An id is often pasted from a log with its quotes, or from a database in capitals or without its dashes."""
    if found := operator.find(one_line(typed)):
        return found
    bare = typed.strip().strip("'\"")
    spellings = {bare, printable(typed), *([str(UUID(bare))] if UUID_TEXT.fullmatch(bare) else [])} - {typed}
    return next(filter(None, map(operator.find, map(one_line, sorted(spellings)))), [])


def unknown_id(id: str) -> ConfigurationError:
    return ConfigurationError(
        f"No message with the id {values.shown(id)} waits for a guard. It may be in its queue, delayed or waiting "
        "for a retry in the broker, running, done, purged, or among the broker's dead letters. "
        "If a guard dead-lettered it, the workers' log has a warning with its id. Nothing records a success by "
        "default: to follow later messages to their end, start the workers with --verbose."
    )


def message_status(operator: Operator, id: str) -> MessageStatus:
    if not (found := locate(operator, id)):
        raise unknown_id(id)
    # Of two waiters, the one that is taken has sent the other on.
    waiter = min(found, key=lambda each: each.state == "taken")
    forecast, is_running = Forecast(operator, waiter.keys), waiter.state == "taken"
    earlier = _earlier(operator, waiter)
    root, now = [waiter, *earlier][-1], forecast.now
    keys = list(dict.fromkeys([*waiter.keys, *filter(None, [root.at])]))
    rows = {key: status_of(state, forecast) for key, state in forecast.describe(keys).items()}
    (message,) = read_messages(operator, [waiter])
    outlook = None if is_running else forecast.of_waiter(waiter)
    starts_in, not_before = times_until(outlook, now)
    doubt = outlook and outlook.doubt
    if outlook and waiter.deadline and starts_in is not None and outlook.at >= waiter.deadline:
        starts_in, not_before, doubt = None, starts_in, "its retry_until passes first"
    is_asleep = waiter.state == "asleep"
    return MessageStatus(
        id=waiter.id,
        actor=waiter.needs.actor,
        queue=printable(message.queue_name) if message else None,
        state="running" if is_running else "released" if is_asleep else "in line",
        waited=max(0, (waiter.lease.since if waiter.lease else now) - waiter.since),
        held_by=rows.get(root.at or waiter.at or ""),
        needs=tuple(rows[key] for key in waiter.keys if key == waiter.at or not key.startswith("threads:")),
        ahead=outlook.ahead if outlook and not is_asleep else None,
        starts_in=starts_in,
        expires_in=max(0, waiter.deadline - now) if waiter.deadline and not is_running else None,
        attempt=message.options.get("attempts", 1) if message else None,
        last_exception=_last_exception(message) if message else None,
        reason=next(
            (no_worker_for([each]) for each in (waiter, root) if outlook and not forecast.pools.serves(each)), None
        ),
        not_before=not_before,
        doubt=doubt,
        wakes_in=max(0, round(operator.wake_times([waiter])[waiter.name] - now)) if is_asleep else None,
        behind=earlier[0].id if earlier else None,
        behind_at=name_of(waiter.at) if earlier and waiter.at else None,
    )


def _earlier(operator: Operator, waiter: Waiter) -> list[Waiter]:
    """The first at the lock where it is behind, the first at the lock where that one is behind, and so on."""
    found: list[Waiter] = []
    while waiter.state == "behind" and len(found) < 100 and (first := operator.ahead_in_order(waiter)[1]):
        found.append(waiter := first)
    return found


def _last_exception(message: Message[Any]) -> str | None:
    # A message may have failed before its actor had guards.
    traceback = str(message.options.get("traceback") or "").strip()
    return one_line(history_of(message.options).get("error") or traceback.rpartition("\n")[2][:300]) or None
