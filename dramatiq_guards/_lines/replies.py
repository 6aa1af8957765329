"""What the store answers to workers. Times are in milliseconds. Lua leaves out whatever is nil or empty."""

from typing import Literal

from msgspec import Struct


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
