"""The parts of requests to the store. Times are in milliseconds. A field that has its default is not sent."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from .claims import Claim


class Request(Struct, omit_defaults=True):
    pass


class Needs(Request):
    """What a message needs in order to start, and what orders it in a line."""

    claims: Sequence[Claim]
    address: str
    #: Lower goes first.
    priority: int
    #: A tenant's share of a line, against the others'.
    weight: float
    #: How long its actor may run, which is the longest that a stalled worker keeps its leases.
    time_limit: int
    #: Stands for the claims, so that a worker can tell whether the store took the ones that it would ask for.
    digest: str
    #: Tenants take turns.
    tenant: str | None = None
    #: Whether they take turns at locks too.
    fair: bool = False
    deadline: int | None = None


class Arrival(Request):
    """A delivery that may become a waiter."""

    id: str
    #: Names this delivery. A message that is sent again has the same id and another origin.
    origin: str
    address: str
    #: The address in words, for operators.
    route: str
    #: Its place in line, if it has had one.
    ticket: int | None = None
    #: With no ticket: when it started, which is the place that it goes back to.
    started: int | None = None
    #: Whether the broker will keep a safety copy.
    copied: bool = False
    #: For a message that will stand in no line: the keys that it needs.
    keys: Sequence[str] | None = None


class Wish(Request):
    """A free thread's request for a waiter."""

    #: Names the execution, if there will be one.
    token: str
    addresses: Sequence[str]
    #: Of each address's actor.
    priorities: Sequence[int]
    #: Whether the process has another free thread.
    has_free_thread: bool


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


class Revision(Request):
    """A reviewed waiter's needs, as the running code has them."""

    subject: str
    id: str
    origin: str
    needs: Needs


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
