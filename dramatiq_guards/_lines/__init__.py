"""Where messages wait, and who goes next.

Here are the four requests on a message's way, each named after its script, and their replies. Times are milliseconds.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Raw, Struct

from .._store import Request, Store
from .claims import Claim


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


_GRANT_OR_NONE: Any = Grant | None


class Start(Request):
    token: str
    claims: Sequence[Claim]
    time_limit: int
    tenant: str | None = None
    deadline: int | None = None
    #: For operators, if it takes a lock: its id and its actor.
    message: str | None = None
    actor: str | None = None

    def run(self, store: Store) -> Grant | None:
        """Returns nothing if ``Admit`` must decide."""
        return store.run("start", self, _GRANT_OR_NONE)  # type: ignore[no-any-return]


class Arrival(Request):
    """A delivery that may become a waiter."""

    id: str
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

    # The rest are for ``Join``.

    #: Whether it is left to a thread if nothing blocks it.
    if_blocked: bool = False
    #: To keep it in no line for a time, under the key that operators see. By default that is its first lock.
    sleep: int | None = None
    sleep_key: str | None = None
    #: If it has a waiter that this token has not taken, that stays as it is.
    taken_with: str | None = None
    #: Whether its actor never ran, so that it gives back what it was granted.
    unused: bool = False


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


class Admit(Request):
    token: str
    arrival: Arrival
    #: What the message needs in order to start, encoded, under the name that the arrival gives.
    needs: Mapping[str, Raw]
    #: Those that the asking process serves.
    addresses: Sequence[str]
    #: The keys that the message may wait for.
    wait_for: Sequence[str]
    unique: Request | None = None

    def run(self, store: Store, body: bytes) -> Admission:
        return store.run("admit", self, Admission, body)


class Joined(Struct):
    #: Nothing if it was left to a thread.
    ticket: int | None = None
    #: If its wait is a release: the keys that hold it back, the one that matters most first.
    blocked: list[str] = []
    expected_wait: int | None = None


class Join(Request):
    arrivals: Sequence[Arrival]
    needs: Mapping[str, Raw]
    addresses: Sequence[str] = ()

    def run(self, store: Store, *bodies: bytes) -> list[Joined]:
        return store.run("join", self, list[Joined], *bodies)


class Ending(Request):
    """The end of a run, whose locks are to be freed and whose circuit told."""

    token: str
    #: The keys of its locks, and its circuit if that must hear.
    locks: Sequence[str] = ()
    circuit: Claim | None = None
    ended_as: Literal["success", "failure"] | None = None
    #: Whether it started as a circuit's probe.
    probe: bool = False
    #: Given with a failure.
    message_id: str | None = None
    actor: str | None = None
    error: str | None = None

    @classmethod
    def of(cls, token: str, claims: Sequence[Claim]) -> "Ending":
        locks = [claim.key for claim in claims if claim.kind in ("lock", "unique")]
        return cls(token, locks, next((claim for claim in claims if claim.kind == "circuit"), None))


class Finished(Struct):
    """The reply to an ending. Each of the texts is a key."""

    lost: str | None = None
    opened: str | None = None
    open_for: int | None = None
    closed: str | None = None


class Done(Request):
    """A taken waiter that has been dealt with."""

    token: str
    id: str
    origin: str
    copied: bool
    #: Whether its actor never ran, so that it spends no quota.
    unused: bool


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


class Stepped(Struct):
    finished: Sequence[Finished] = ()
    taken: Sequence[Taken] = ()
    #: The message of each that was taken.
    bodies: Sequence[bytes] = ()
    #: How soon each of the step's addresses is next due.
    due_in: Sequence[float] = ()


class Step(Request):
    """All that a process has to tell and to take, in one round trip."""

    endings: Sequence[Ending] | None = None
    done: Sequence[Done] | None = None
    #: The tokens of taken waiters that go back to their places, as their actors have not run.
    returned: Sequence[str] | None = None
    #: The same, for waiters whose actor this process lacks.
    aside: Sequence[str] | None = None
    #: A token for each free thread, whose waiters they may take, and the priority of each of those addresses.
    tokens: Sequence[str] | None = None
    addresses: Sequence[str] | None = None
    priorities: Sequence[int] | None = None

    def run(self, store: Store) -> Stepped:
        return store.run("unlock" if self._only_unlocks() else "step", self, Stepped)

    def _only_unlocks(self) -> bool:
        if self.done or self.returned or self.aside or self.tokens or len(endings := self.endings or ()) != 1:
            return False
        locks = endings[0].locks
        return len(locks) == 1 and locks[0].startswith("lock:") and not endings[0].circuit
