"""The parts of requests to the store. Times are in milliseconds. A field that has its default is not sent."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from .claims import Claim


class Request(Struct, omit_defaults=True):
    pass


class Arrival(Request):
    """A delivery that may become a waiter."""

    id: str
    #: Names this delivery. A message that is sent again has the same id and another origin.
    origin: str
    #: The name of its needs. With none, its waiter keeps those that it has.
    needs: str | None = None
    #: Its place in line, if it has had one.
    ticket: int | None = None
    #: With no ticket: when it started, which is the place that it goes back to.
    started: int | None = None
    deadline: int | None = None
    #: When its message first waited, if it has.
    first_waited: int | None = None
    #: Whether the broker will keep a safety copy.
    copied: bool = False
    #: Whether a wait costs it no attempt.
    free: bool = False

    # The rest are for ``Store.join``.

    #: Whether it is left to a thread if nothing blocks it.
    if_blocked: bool = False
    #: To keep it in no line for a time, under the key that operators see. By default that is its first lock.
    sleep: int | None = None
    sleep_key: str | None = None
    #: If it has a waiter that this token has not taken, that stays as it is.
    taken_with: str | None = None
    #: Whether its actor never ran, so that it gives back what it was granted.
    unused: bool = False


class Ending(Request):
    """The end of an execution."""

    token: str
    claims: Sequence[Claim]
    ended_as: Literal["success", "failure"] | None = None
    #: Whether it started as a circuit's probe.
    probe: bool = False
    #: Given with a failure.
    message_id: str | None = None
    actor: str | None = None
    error: str | None = None


class Done(Request):
    """A taken waiter that has been dealt with."""

    token: str
    id: str
    origin: str
    copied: bool
    #: Whether its actor never ran, so that it spends no quota.
    unused: bool


class Execution(Request):
    """A message in a thread's hands, whose leases must be renewed."""

    token: str
    since: int
    time_limit: int
    #: The claims that it holds under a lease.
    claims: Sequence[Claim]
    is_taken: bool = False
    #: The origin of its safety copy.
    copy_origin: str | None = None


class Step(Request):
    """See step.lua."""

    endings: Sequence[Ending] | None = None
    done: Sequence[Done] | None = None
    returned: Sequence[str] | None = None
    aside: Sequence[str] | None = None
    tokens: Sequence[str] | None = None
    addresses: Sequence[str] | None = None
    priorities: Sequence[int] | None = None


class Revision(Request):
    """A reviewed waiter's needs, as the running code has them."""

    id: str
    origin: str
    #: The lane that it was in.
    lane: str
    #: Nothing if this process lacks its actor.
    needs: str | None = None
    deadline: int | None = None


class Copy(Request):
    """A safety copy, by its waiter's names."""

    id: str
    origin: str


class RuleChange(Request):
    """What an override does to some rules. overrides.lua describes the fields, and those of ``OverrideRecord``."""

    count: int
    old_period: int
    period: int | None = None
    margin: int | None = None
    id: str | None = None
    start: str | None = None
    open_ended: bool = False


class OverrideRecord(Request):
    value: str
    original: str | None = None
    limit: int | None = None
    changes: Sequence[RuleChange] | None = None
