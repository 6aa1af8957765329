"""What has happened to a message, as the guards write it in its option ``guards``."""

from collections.abc import Mapping
from typing import Any, TypedDict

from dramatiq import Message, MessageProxy
from dramatiq.errors import DecodeError

from .._config.schema import HISTORY

#: The version of what is stored.
_FORMAT = 3


class History(TypedDict, total=False):
    #: The stored format.
    v: int

    # These stay for all of a message's attempts.

    #: When it was first due, if that was well after it was made.
    first_due: int
    #: When it first waited for a guard, by the store's clock.
    first_waited: int
    #: Its last exception, as text.
    error: str
    #: Whether it has run and been released with no error, as by ``RetryAfter``.
    ran: bool
    #: How many lapsed leases it had when it was last released for them.
    lapses: int
    #: How many of its exceptions no circuit counted.
    exceptions: int
    #: When a circuit first counted an exception of it.
    failing_since: int
    #: How often each kind of guard has released it for a fixed time.
    releases: dict[str, int]
    #: Its unique key, and its place among that key's sends.
    send: list[Any]

    # These belong to one wait, and the next delivery takes them off.

    #: The origin of its waiter.
    id: str
    #: Its place in line.
    ticket: int
    #: Whether its last release also pays for a wait that follows.
    paid: bool
    #: Whether an operator has cut its wait short. If it is blocked again, that is still the same release.
    early: bool
    #: How much of a long delay is left after this part.
    remaining: int
    #: In a safety copy: its waiter's id, and when a release for a fixed time ends.
    copy_of: str
    wakes_at: int


OF_ONE_WAIT = frozenset(("id", "ticket", "paid", "early", "remaining"))


def decoded(body: bytes, *, counts_attempt: bool = False) -> Message[Any] | None:
    """A waiter's message, or nothing if it cannot be read. The store has it as it was before its wait."""
    try:
        message: Message[Any] = Message.decode(body)
    except DecodeError:
        return None
    if counts_attempt:
        message.options["attempts"] += 1
    return message


def history_of(options: Mapping[str, Any]) -> History:
    history: History = options.get(HISTORY) or History()
    return history


def has_run(options: Mapping[str, Any]) -> bool:
    """Whether the message is back after a run of its actor."""
    history = history_of(options)
    return bool(options.get("retries")) or "error" in history or "ran" in history


def add_history(options: dict[str, Any], more: History) -> History:
    options[HISTORY] = history = history_of(options) | more | History(v=_FORMAT)
    return history


def with_history(message: Message[Any] | MessageProxy, history: History, **options: Any) -> Message[Any]:
    copy: Message[Any] = message.copy(options={**options, HISTORY: {**history, "v": _FORMAT}})
    return copy


def with_more_history(message: Message[Any], more: History) -> Message[Any]:
    return with_history(message, history_of(message.options) | more)
