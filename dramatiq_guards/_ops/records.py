"""The store's records as operators read them, and how waiters rank. Times are the store's, in milliseconds.

records.lua and states.lua describe the fields.
"""

import hashlib
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from .._guards.rate.claim import Rule
from .._lines.claims import Items, NeedsRecord
from .._lines.totals import time_of_ticket
from .._store import Request

#: Later than any time, as in request.lua.
NEVER = 9e13
#: As in pools.lua.
_GONE_AFTER, _BUSY_AFTER = 3000, 50

#: A waiter's sort key in a line: whether it has failed before (at a circuit only), and then its priority.
Priority = tuple[bool, int]
#: A waiter's sort key in a lock's order: its priority, and then its ticket.
Rank = tuple[int, int]


def name_for(id: str) -> str:
    """The name of a message's first waiter, as in waiters.lua."""
    return hashlib.sha1(id.encode(), usedforsecurity=False).hexdigest()[:14]


# These three give the text that ranks.lua does.


def tenant_text(tenant: str | None) -> str:
    return "-" * 9 if tenant is None else name_for(tenant)[:9]


def priority_text(priority: Priority) -> str:
    return f"{priority[0]:d}{priority[1] + 2**31:010}"


def rank_text(rank: Rank) -> str:
    return f"{priority_text((False, rank[0]))}{rank[1] + int(NEVER):015}"


def name_in_order(member: bytes) -> str:
    """After its tab, a member of an order has a rank and a waiter's name."""
    return member.decode().partition("\t")[2][len(rank_text((0, 0))) :]


class Claim(Struct, gc=False):
    kind: str
    key: str
    waits: bool
    rules: Items[Rule] = ()
    limit: int = 0
    failed: bool = False


Needs = NeedsRecord[Claim]


class Lease(Struct):
    since: int
    message: str | None = None
    actor: str | None = None


class Waiter(Struct, gc=False):
    id: str
    ticket: int
    needs_name: str = msgspec.field(name="needs")
    state: str | None = None
    #: The key that holds it. For one that is in its lane, that is its group's.
    at: str | None = None
    free: bool = False
    copied: bool = False
    deadline: int | None = None
    inherited_priority: int | None = msgspec.field(name="priority", default=None)
    aside: bool = False
    yielded: bool = False
    moves: int = 0
    lease: Lease | None = None
    first_waited: int | None = None
    #: These three are not in its record.
    name: str = ""
    priority: int = msgspec.field(name="__", default=0)
    needs: Needs = msgspec.field(name="_", default=None)  # type: ignore[arg-type]

    @property
    def since(self) -> int:
        """When its message first waited."""
        return self.first_waited or time_of_ticket(self.ticket)

    # These two are as `records.needs_of` has them.

    @property
    def address(self) -> str:
        return f"{self.needs.address} {self.needs.actor}" if self.aside else self.needs.address

    @property
    def lane(self) -> str:
        priority = "" if self.inherited_priority is None else self.inherited_priority
        return f"{self.needs.lane}{priority}{'a' * self.aside}{'y' * self.yielded}"

    @property
    def keys(self) -> list[str]:
        """Every key that it needs, whichever holds it now."""
        keys = [claim.key for claim in self.needs.claims]
        return keys if self.at is None or self.at in keys else [*keys, self.at]

    def claim_on(self, key: str) -> Claim | None:
        return next((claim for claim in self.needs.claims if claim.key == key), None)

    # The rest are as ranks.lua has them.

    def priority_at(self, key: str) -> Priority:
        return self.needs.failed and key.startswith("circuit:"), self.priority

    def tenant_at(self, key: str) -> str | None:
        return self.needs.tenant if self.needs.fair or not key.startswith("lock:") else None

    @property
    def orders(self) -> list[tuple[str, str | None]]:
        """Each is a key, and whose order it is there."""
        needs = self.needs
        return [(key, needs.tenant if needs.fair and not needs.ordered else None) for key in needs.orders]

    @property
    def rank_in_order(self) -> Rank:
        return 0 if self.needs.ordered else self.priority, self.ticket


class QuotaState(Struct, gc=False):
    id: str
    used: float
    count: int
    period: int
    #: When it was last charged. For a rolling window, also by how much, and the times and amounts of its oldest starts.
    time: float
    latest: float
    starts: Items[tuple[float, float]] = ()
    burst: int | None = None
    resets_in: int | None = None
    #: The count and the period that an override has replaced.
    original: tuple[int, int] | None = None


class ObservedState(Struct):
    name: str
    #: The id of the rule whose costs count against it.
    rule: str
    left: float
    resets_in: int
    unit: str | None = None
    limit: float | None = None


class RuleChange(Request):
    """What an override does to some rules. overrides.lua describes the fields."""

    count: int
    old_period: int
    period: int | None = None
    margin: int | None = None
    id: str | None = None
    start: str | None = None
    open_ended: bool = False


class OverrideState(Struct, gc=False):
    #: The key or scope that it was set on.
    key: str
    value: str
    original: str | None = None
    ends: float = NEVER
    limit: int | None = None
    changes: Items[RuleChange] = ()


class OpeningState(Struct):
    since: int
    actor: str
    error: str | None = None


class KeyState(Struct, gc=False):
    key: str
    now: int
    waiting: int
    quotas: Items[QuotaState]
    #: Under an override: as they will count when that has ended.
    code_quotas: Items[QuotaState] = ()
    observed: Items[ObservedState] = ()
    #: Some waiters that are first in their lanes: each one's name, its lane's size or 0 for the whole line, and how
    #: many lanes it stands for.
    fronts: Items[tuple[str, int, float]] = ()
    #: Those waiters.
    firsts: Sequence[Waiter] = ()
    last_tenant: str | None = None
    holders: int = 0
    #: Those of the first ten holders.
    leases: Items[Lease] = ()
    hold_time: int | None = None
    limit: int | None = None
    #: A lock's limit with no override.
    original_limit: int | None = None
    #: The key's own comes before its scope's.
    overrides: Sequence[OverrideState] = ()
    paused_until: float = 0
    #: The key itself, or its scope.
    paused_by: str | None = None
    open_until: int | None = None
    #: Whether so few messages opened it that they may be at fault themselves.
    doubtful: bool = False
    opening: OpeningState | None = None
    #: For a circuit: the runs that it has counted, and how many may run at once while it restarts.
    runs: int | None = None
    restart_limit: int | None = None
    damaged: bool = False


class Pools(Struct):
    now: int
    lease: int
    waiters: int
    #: By address: when its workers last reported, and its first timer.
    served: dict[str, float]
    due: dict[str, float]

    def serves(self, waiter: Waiter) -> bool:
        return self.served.get(waiter.address, 0) + _GONE_AFTER > self.now

    def lacks_threads(self, waiter: Waiter) -> bool:
        """Whether its workers have left a waiter that could start."""
        return self.due.get(waiter.address, NEVER) <= self.now - _BUSY_AFTER
