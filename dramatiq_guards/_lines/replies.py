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


class Waiter(Struct):
    id: str
    ticket: int


class Admission(Struct):
    #: "damaged" means that a key's state cannot be read. The last two are a unique key's.
    verdict: Literal["start", "waiting", "refused", "expired", "damaged", "collapsed", "requeue"]
    now: int
    grant: Grant | None = None
    #: The keys that hold the message back, the one that matters most first.
    blocked: list[str] = []
    id: str = ""
    ticket: int = 0
    expected_wait: int | None = None


class Finished(Struct):
    """Each of the texts is a key."""

    lost: str | None = None
    opened: str | None = None
    open_for: int | None = None
    closed: str | None = None


class Taken(Struct):
    """A waiter that a thread has been handed."""

    id: str
    origin: str
    address: str
    grant: Grant
    copied: bool = False
    #: Its place in line, and how long it had that. A message that was released for a fixed time has neither.
    ticket: int | None = None
    waited: int | None = None
    #: The digest of its claims, if the grant is for exactly those.
    digest: str | None = None
    #: How many of its leases have lapsed, as when it kills its worker.
    lapses: int = 0
    body: bytes = b""


class Offer(Struct):
    taken: Taken | None = None
    #: How soon each of the wish's addresses is next due.
    due_in: list[float] = []
    finished: Finished | None = None


class Renewal(Struct):
    #: The token and the key of each lease that had ended.
    lost: list[tuple[str, str]] = []


class Notice(Struct):
    """The start or the end of an override."""

    event: Literal["set", "unset", "expired"]
    key: str
    value: str
    original: str | None = None
    duration: int | None = None


class Beat(Struct):
    now: int
    #: Changes when the store loses its data, or has heard no worker for a lease.
    epoch: int
    is_subscribed: bool
    more_to_sweep: bool
    has_format_1: bool
    #: How soon each address that has waiters is next due.
    due_in: dict[str, float] = {}
    notices: list[Notice] = []


class Review(Struct):
    subject: str
    id: str
    origin: str
    body: bytes = b""


class Reviews(Struct):
    looked_at: int
    reviews: list[Review] = []


class Revised(Struct):
    moved: int


Fate = Literal["keep", "discard", "send", "ask"]


class Fates(Struct):
    fates: list[Fate] = []
