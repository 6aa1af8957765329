"""The thread that reports to the store, renews leases, and delivers the requests that are owed."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

from msgspec import Struct

from .._config.errors import ScriptError, StoreError
from .._lines import Ending, Step
from .._lines.claims import Claim
from .._store import Request, Store
from .._store.background import Background

#: pools.lua and timers.lua count on a beat at least this often.
_LONGEST_INTERVAL = 1
_RETRY_SECONDS = 0.2
_RENEWALS_A_SCRIPT = 100


class Run(Request):
    """A message in a thread's hands, whose leases must be renewed."""

    token: str
    since: int
    time_limit: int
    #: The claims that it holds under a lease.
    claims: Sequence[Claim]
    is_taken: bool = False
    #: The origin of its safety copy.
    copy_origin: str | None = None


class _Renewed(Struct):
    lost: list[tuple[str, str]] = []


class Renew(Request):
    runs: Sequence[Run]
    after_outage: bool

    def run(self, store: Store) -> list[tuple[str, str]]:
        """Returns the token and the key of each lease that had ended."""
        return store.run("renew", self, _Renewed).lost


class Notice(Struct):
    """The start or the end of an override, or a long stop."""

    event: Literal["set", "unset", "expired", "paused", "spent", "aside"]
    #: For waiters that were set aside, their actor.
    key: str
    value: str = ""
    original: str | None = None
    duration: int | None = None


class BeatReply(Struct):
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


class Beat(Request):
    #: Those that the worker serves.
    addresses: Sequence[str]
    #: A time after which it has renewed all its leases.
    renewed_since: int

    def run(self, store: Store) -> BeatReply:
        return store.run("beat", self, BeatReply)


class _Leased(Struct):
    run: Run
    on_lost: Callable[[str], None]


class Heartbeat(Background):
    def __init__(
        self, store: Store, addresses: Callable[[], Sequence[str]], on_beat: Callable[[BeatReply], None]
    ) -> None:
        super().__init__("heartbeat")
        self._store, self._addresses, self._on_beat = store, addresses, on_beat
        self.interval = min(store.lease / 3000, _LONGEST_INTERVAL)
        # By token: runs that hold locks, and waiters that threads have taken.
        self._holders: dict[str, _Leased] = {}
        self._taken: dict[str, Run] = {}
        self._owed: deque[Callable[[], object]] = deque()
        self._beaten_at = float("-inf")
        self._failures_seen = 0
        self._epoch: int | None = None
        #: The store's time at the last beat.
        self._store_time = 0

    def start(self) -> None:
        # If the store has just come back, it must know that before this worker asks for a lock (see leases.lua).
        with suppress(StoreError):
            self.beat()
        super().start()

    def start_renewing(self, run: Run, on_lost: Callable[[str], None]) -> None:
        self._holders[run.token] = _Leased(run, on_lost)

    def stop_renewing(self, token: str) -> None:
        self._holders.pop(token, None)

    def start_renewing_taken(self, token: str, copy_origin: str | None) -> None:
        """A taken waiter has a lease of its own, which lasts beyond its locks', until it is acknowledged."""
        self._taken[token] = Run(token, 0, 0, (), is_taken=True, copy_origin=copy_origin)

    def stop_renewing_taken(self, token: str) -> None:
        self._taken.pop(token, None)

    def soon(self, request: Callable[[], object]) -> None:
        """Make a request in the background, as often as it takes."""
        self._owed.append(request)
        self.wake()

    def insist(self, request: Callable[[], object]) -> bool:
        """Make a request now. If the store is down, return false and go on in the background."""
        if not self._store.health.error:
            try:
                request()
                return True
            except StoreError:
                pass
        self.soon(request)
        return False

    def beat_soon(self) -> None:
        self._beaten_at = float("-inf")
        self.wake()

    def step(self) -> float:
        health = self._store.health
        try:
            if health.error or not 0 <= time.monotonic() - self._beaten_at < self.interval * 0.9:
                self.beat()
            self.deliver_owed()
        except StoreError:
            time.sleep(min(_RETRY_SECONDS, self.interval))
            return 0
        until_next_beat = self._beaten_at + self.interval - time.monotonic()
        if health.error:
            return min(until_next_beat, _RETRY_SECONDS)
        return 0 if self._owed else until_next_beat

    def deliver_owed(self) -> None:
        # Only so many at a time, so that renewals keep their pace.
        for _ in range(min(len(self._owed), 100)):
            # A request that its script fails on is logged and given up, or it would hold up all the others.
            with suppress(ScriptError):
                self._owed[0]()
            self._owed.popleft()

    def beat(self) -> BeatReply:
        failures, self._beaten_at = self._store.health.failures, time.monotonic()
        # Renewals go first: the store keeps a silent worker's leases only until it beats again.
        self._renew_all(after_outage=failures != self._failures_seen)
        beat = Beat(self._addresses(), renewed_since=self._store_time).run(self._store)
        if self._epoch not in (None, beat.epoch):
            self._renew_all(after_outage=True)
        self._failures_seen, self._epoch, self._store_time = failures, beat.epoch, beat.now
        if beat.has_more:
            self.beat_soon()
        self._on_beat(beat)
        return beat

    def _renew_all(self, *, after_outage: bool) -> None:
        holders, taken = self._holders.copy(), self._taken.copy()
        runs = [leased.run for leased in holders.values()] + list(taken.values())
        for first in range(0, len(runs), _RENEWALS_A_SCRIPT):
            for token, key in Renew(runs[first : first + _RENEWALS_A_SCRIPT], after_outage).run(self._store):
                if token in self._holders:
                    holders[token].on_lost(key)
        for token, leased in holders.items() if after_outage else ():
            if token not in self._holders:
                # Its actor has ended in the meantime, so its lock may have been taken again for nothing.
                self.soon(partial(Step([Ending.of(token, leased.run.claims)]).run, self._store))
