"""What the store is asked about the sends of unique keys. lua/lib/sends.lua describes what it keeps."""

from msgspec import Struct

from ..._lines.replies import Nothing
from ..._lines.requests import Request
from ..._store.runner import Runner
from ..lock.demand import LockClaim


class Send(Struct, frozen=True):
    """A send's place among those of its key."""

    number: int
    #: Only the numbers of one era are sure to be in order.
    era: int
    #: When its burst began, by the store's clock.
    since: int


class Numbered(Struct):
    send: Send | None = None
    during_run: bool = False


class UniqueClaim(LockClaim, frozen=True, tag="lock"):
    """To the store's lines, it is a lock like any other."""

    kind = "unique"


class Unique(Request):
    """What collapsing.lua is told of a message that asks to start."""

    key: str
    send: Send | None = None
    debounce: int | None = None
    max_wait: int | None = None
    #: Whether the message should have a number, but the store was down or its key has changed.
    unnumbered: bool = False


class NewSend(Request):
    key: str
    delay: int
    debounce: int
    until_end: bool
    #: The execution that sends it, if any.
    token: str | None = None


class Sequel(Request):
    """What became of a message. With neither ``back_in`` nor ``waiter``, it has ended for good."""

    key: str
    id: str
    send: Send | None = None
    back_in: int | None = None
    waiter: str | None = None


class Sends:
    def __init__(self, runner: Runner) -> None:
        self._run = runner.run

    def number_send(self, send: NewSend) -> Numbered:
        return self._run("number_send", send, Numbered)

    def follow_send(self, sequel: Sequel) -> None:
        self._run("follow_send", sequel, Nothing)
