"""What the store answers to operators. Times are in milliseconds. Lua leaves out whatever is nil or empty."""

from typing import Generic, TypeVar

from msgspec import Struct

from .replies import Taken

T = TypeVar("T")


class Rows(Struct, Generic[T]):
    rows: list[T] = []


class Page(Struct, Generic[T]):
    cursor: str
    rows: list[T] = []
    #: How many were looked at, for a search that shows its progress.
    examined: int = 0


class Listed(Struct):
    """A waiter, as operators select it."""

    ticket: int
    id: str
    address: str
    waited: int
    #: The key that holds it.
    key: str | None = None


class Place(Struct):
    """Where a waiter stands."""

    waiter: Listed
    state: str
    #: Every key that it needs.
    needs: list[str] = []
    ahead: int | None = None
    starts_in: int | None = None
    #: How soon its deadline comes.
    expires_in: int | None = None
    #: Its route, if no worker serves that.
    unserved: str | None = None


class Located(Struct):
    place: Place | None = None


class Purged(Struct):
    ids: list[str] = []


class Counted(Struct):
    count: int


class Released(Struct):
    has_record: bool
    taken: Taken | None = None
    #: Whether the store has left the message to its safety copy.
    forgotten: bool = False
    body: bytes = b""


class QuotaState(Struct):
    used: float
    count: int
    period: int
    burst: int | None = None
    resets_in: int | None = None
    #: The count and the period that an override has replaced.
    original: tuple[int, int] | None = None


class OverrideState(Struct):
    #: The key or scope that it was set on.
    key: str
    value: str
    original: str | None = None
    ends_in: int | None = None


class OpeningState(Struct):
    age: int
    actor: str
    error: str | None = None


class KeyState(Struct):
    key: str
    waiting: int = 0
    holders: int = 0
    quotas: list[QuotaState] = []
    limit: int | None = None
    #: Whether the first in line has a limit of 0.
    admits_none: bool = False
    paused: bool = False
    paused_for: int | None = None
    #: The key itself, or its scope.
    paused_by: str | None = None
    override: OverrideState | None = None
    #: A lock's limit with no override.
    original_limit: int | None = None
    open_for: int | None = None
    opening: OpeningState | None = None
    #: For a circuit: the runs that it has counted, and how many may run at once while it restarts.
    runs: int | None = None
    restart_limit: int | None = None
    #: How long the oldest in line has waited, and how soon the last should start.
    oldest: int | None = None
    drains_in: int | None = None
    #: The routes of waiters that no worker serves.
    unserved: list[str] = []
    damaged: bool = False


class Totals(Struct):
    open_circuits: int
    #: Those that have waiters.
    addresses: list[str] = []
    waiting_by_actor: dict[str, int] = {}
    #: The timers that are due. A line has one, however long it is.
    due_by_actor: dict[str, int] = {}
    #: How long each actor's oldest waiter has waited, and its longest open circuit has been open.
    oldest_by_actor: dict[str, int] = {}
    open_for_by_actor: dict[str, int] = {}


class SomeKeys(Struct):
    count: int
    keys: list[str] = []


class UnusualKeys(Struct):
    open: SomeKeys
    paused: SomeKeys
    overridden: SomeKeys
