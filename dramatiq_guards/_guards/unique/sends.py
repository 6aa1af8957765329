"""What the store and a message know about the sends of a unique key. sends.lua describes what the store keeps."""

import msgspec
from dramatiq import Message, MessageProxy
from msgspec import Struct, field

from ..._dramatiq.note import note_of
from ..._lines.requests import Request


class Send(Struct, frozen=True, omit_defaults=True):
    """A send's place among those of its key."""

    number: int
    #: Only the numbers of one series are sure to be in order.
    series: int = field(name="era")
    #: By the store's clock: when it is due if it has a delay, and otherwise when its burst began.
    since: int
    #: Whether its message was enqueued again, and so has the number of its first send.
    again: bool = False


class Numbered(Struct):
    send: Send | None = None
    during_run: bool = False


class NotedSend(Struct, array_like=True, omit_defaults=True):
    """What the store said of a send, as its message's note has it. If the store was down, there is only the key."""

    key: str
    send: Send | None = None
    #: With ``unique_until="end"``, whether a run of its key had started and not ended.
    during_run: bool = False

    @classmethod
    def of(cls, message: Message[object] | MessageProxy) -> "NotedSend | None":
        written = note_of(message.options).get("send")
        return msgspec.convert(written, cls) if written else None


class Unique(Request):
    """What collapsing.lua is told of a message that asks to start."""

    key: str
    send: Send | None = None
    debounce: int | None = None
    max_wait: int | None = None
    #: Whether the message should have a number, but the store was down or its key has changed.
    unnumbered: bool = False


class NumberSend(Request):
    key: str
    delay: int
    debounce: int
    until_end: bool
    #: The execution that sends it, if any.
    token: str | None = None
    #: For a message that is enqueued again.
    first_number: int | None = None


class FollowSend(Request):
    """What became of a message. With neither ``back_in`` nor ``origin``, it has ended for good."""

    key: str
    id: str
    send: Send | None = None
    back_in: int | None = None
    #: That of its waiter, if it is back in line.
    origin: str | None = None
