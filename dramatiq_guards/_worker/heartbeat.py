"""The thread that reports to the store, renews leases, and delivers the requests that are owed."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from .._config.errors import ScriptError, StoreError
from .._lines.protocol import Beat, Ending, Execution, Step
from .._lines.store import Store
from .._store.background import Background

#: pools.lua and timers.lua count on a beat at least this often.
_LONGEST_INTERVAL = 1
_RETRY_SECONDS = 0.2
_RENEWALS_A_SCRIPT = 100


class _Leased(NamedTuple):
    execution: Execution
    on_lost: Callable[[str], None]


class Heartbeat(Background):
    def __init__(self, store: Store, addresses: Callable[[], Sequence[str]], on_beat: Callable[[Beat], None]) -> None:
        super().__init__("heartbeat")
        self._store, self._addresses, self._on_beat = store, addresses, on_beat
        self.interval = min(store.lease / 3000, _LONGEST_INTERVAL)
        # By token: executions that hold locks, and waiters that threads have taken.
        self._holders: dict[str, _Leased] = {}
        self._taken: dict[str, Execution] = {}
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

    def start_renewing(self, execution: Execution, on_lost: Callable[[str], None]) -> None:
        self._holders[execution.token] = _Leased(execution, on_lost)

    def stop_renewing(self, token: str) -> None:
        self._holders.pop(token, None)

    def start_renewing_taken(self, token: str, copy_origin: str | None) -> None:
        """A taken waiter has a lease of its own, which lasts beyond its locks', until it is acknowledged."""
        self._taken[token] = Execution(token, 0, 0, (), is_taken=True, copy_origin=copy_origin)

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

    def beat(self) -> Beat:
        failures, self._beaten_at = self._store.health.failures, time.monotonic()
        # Renewals go first: the store keeps a silent worker's leases only until it beats again.
        self._renew_all(after_outage=failures != self._failures_seen)
        beat = self._store.beat(self._addresses(), renewed_since=self._store_time)
        if self._epoch not in (None, beat.epoch):
            self._renew_all(after_outage=True)
        self._failures_seen, self._epoch, self._store_time = failures, beat.epoch, beat.now
        if beat.has_more:
            self.beat_soon()
        self._on_beat(beat)
        return beat

    def _renew_all(self, *, after_outage: bool) -> None:
        holders, taken = self._holders.copy(), self._taken.copy()
        executions = [leased.execution for leased in holders.values()] + list(taken.values())
        for first in range(0, len(executions), _RENEWALS_A_SCRIPT):
            for token, key in self._store.renew(executions[first : first + _RENEWALS_A_SCRIPT], after_outage):
                if token in self._holders:
                    holders[token].on_lost(key)
        for token, leased in holders.items() if after_outage else ():
            if token not in self._holders:
                # Its actor has ended in the meantime, so its lock may have been taken again for nothing.
                self.soon(partial(self._store.step, Step([Ending(token, leased.execution.claims)])))
