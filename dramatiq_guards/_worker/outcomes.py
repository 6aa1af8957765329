"""The ways in which a delivery can end short of success. Policies return one of these, and the delivery acts on it."""

from dataclasses import dataclass
from typing import Any

from dramatiq import Message

from .._config.events import EventKind
from .._lines.replies import Waiter


@dataclass(frozen=True, slots=True)
class Wait:
    """The message is in line already."""

    key: str | None
    #: The message as it waits.
    next_message: Message[Any]
    waiter: Waiter
    expected_wait: int | None
    #: Whether this is a new wait, as opposed to a return to its place.
    is_release: bool


@dataclass(frozen=True, slots=True)
class Release:
    """The message must come back after a fixed time."""

    #: With none, it goes through the broker.
    key: str | None
    next_message: Message[Any]
    delay: int
    #: Whether this is a new release, as opposed to the rest of one or a fault of the store.
    is_release: bool = True


@dataclass(frozen=True, slots=True)
class GiveBack:
    """The message came from a line, and goes back to its place."""


@dataclass(frozen=True, slots=True)
class Drop:
    key: str | None
    event: EventKind = "dropped"


@dataclass(frozen=True, slots=True)
class Fail:
    """The message is dead-lettered, whatever attempts it has left."""

    key: str | None
    error: BaseException


Outcome = Wait | Release | GiveBack | Drop | Fail
