"""What workers send to the store's scripts, and what those answer. Times are in milliseconds.

A request leaves out each field that has its default, and Lua leaves out whatever is nil or empty.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from .claims import Claim


class Request(Struct, omit_defaults=True):
    pass


class Start(Request):
    token: str
    claims: Sequence[Claim]
    time_limit: int = 0
    tenant: str | None = None
    deadline: int | None = None
    #: For operators, if it takes a lock: its id and its actor.
    message: str | None = None
    actor: str | None = None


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

    def only_unlocks(self) -> bool:
        if self.done or self.returned or self.aside or self.tokens or len(endings := self.endings or ()) != 1:
            return False
        claims = endings[0].claims
        return len(claims) == 1 and claims[0].kind == "lock" and claims[0].has_order()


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


# The answers.


class Nothing(Struct):
    pass


class Grant(Struct):
    """A message's claims, taken."""

    #: The store's time.
    now: int
    #: By key, what a refund under each rule must show.
    receipts: dict[str, list[float]] = {}
    #: The keys that it holds under a lease.
    leased: list[str] = []
    #: Whether it probes an open circuit.
    probe: bool = False
    #: Whether a success would change its circuit's counts.
    counts_success: bool = False


class Started(Struct):
    grant: Grant | None = None


class Joined(Struct):
    #: Nothing if it was left to a thread.
    ticket: int | None = None
    #: If its wait is a release: the keys that hold it back, the one that matters most first.
    blocked: list[str] = []
    expected_wait: int | None = None


class AllJoined(Struct):
    joined: list[Joined]


class Admission(Struct):
    #: "damaged" means that a key's state cannot be read. The last two are a unique key's.
    answer: Literal["start", "waiting", "refused", "expired", "damaged", "collapsed", "requeue"]
    now: int
    grant: Grant | None = None
    #: The keys that hold the message back, the one that matters most first.
    blocked: list[str] = []
    ticket: int = 0
    #: Whether it waits for something that costs no attempt.
    free: bool = False
    expected_wait: int | None = None


class Finished(Struct):
    """Each of the texts is a key."""

    lost: str | None = None
    opened: str | None = None
    open_for: int | None = None
    closed: str | None = None


class Taken(Struct):
    """A waiter that a thread has been handed."""

    token: str
    id: str
    origin: str
    grant: Grant
    copied: bool = False
    #: Whether its wait cost no attempt. Otherwise the message has yet to count one.
    free: bool = False
    #: How many of its leases have lapsed.
    lapses: int = 0
    #: Its place in line, and how long it had that. A message that was released for a fixed time has neither.
    ticket: int | None = None
    waited: int | None = None
    first_waited: int = 0
    #: The name of its needs, if the grant is for those.
    needs: str | None = None
    body: bytes = b""


class Stepped(Struct):
    finished: list[Finished] = []
    taken: list[Taken] = []
    #: How soon each of the step's addresses is next due.
    due_in: list[float] = []


class Renewal(Struct):
    #: The token and the key of each lease that had ended.
    lost: list[tuple[str, str]] = []


class Notice(Struct):
    """The start or the end of an override, or a long stop."""

    event: Literal["set", "unset", "expired", "paused", "spent", "aside"]
    #: For waiters that were set aside, their actor.
    key: str
    value: str = ""
    original: str | None = None
    duration: int | None = None


class Beat(Struct):
    now: int
    #: Changes when the store loses its data, or has heard no worker for a lease.
    epoch: int
    is_subscribed: bool
    #: Whether it left some tidying undone.
    has_more: bool
    #: Whether the store has waiters of an earlier format, or what is left of them, or such workers.
    has_old_waiters: bool
    #: How soon each address that has waiters is next due.
    due_in: dict[str, float] = {}
    notices: list[Notice] = []


class Review(Struct):
    id: str
    origin: str
    lane: str
    needs: str
    has_deadline: bool
    body: bytes = b""


class Reviews(Struct):
    looked_at: int
    has_more: bool
    reviews: list[Review] = []


Fate = Literal["keep", "discard", "send", "ask"]


class Fates(Struct):
    fates: list[Fate] = []
