"""Whether requests are getting through to the store, as all of a process's threads see it."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from .._config.errors import StoreError

T = TypeVar("T")

#: A store that refuses writes still answers reads, so its outage ends only after this long without a refusal.
_QUIET_SECONDS = 10
#: After an outage in which leases may have ended, their holders get this long to take them again.
_HEAD_START_SECONDS = 1
#: A process with no worker may ask seldom, and a failure older than this says nothing about the store.
_STALE_SECONDS = 5
_PROBE_SECONDS = 0.2
#: A process that has stopped sending stops probing too.
_IDLE_SECONDS = 60


class Health:
    def __init__(self, renewal_seconds: float, probe: Callable[[], object]) -> None:
        self._renewal_seconds, self._probe = renewal_seconds, probe
        #: What the last request failed with, until the store is fit for admissions again.
        self.error: StoreError | None = None
        self.failures = 0
        self.outage_began: float | None = None
        #: Moves on when an outage begins or ends. Threads learn their outcomes in any order,
        #: so a request from an earlier phase can do neither.
        self.phase = 0
        #: Told when an outage begins, and with ``None`` when it ends.
        self.on_outage: Callable[[StoreError | None], None] = lambda error: None
        #: Outages are told only once there is a worker, a caller or a sender. An operator sees the error itself.
        self.is_watched = False
        self._last_well = self._failed_at = self._wanted_at = float("-inf")
        self._back_since: float | None = None
        self._outage_lasts_until = 0.0
        self._lock, self._trying = threading.Lock(), threading.Lock()
        self._prober: threading.Thread | None = None

    def ask(self, request: Callable[..., T], *arguments: Any) -> T:
        """Only one thread at a time tries a store that is down, so that the others do not each wait for a timeout."""
        self.is_watched = True
        if not (error := self._recent_error()):
            return request(*arguments)
        if not self._trying.acquire(blocking=False):
            raise StoreError(*error.args)
        try:
            return request(*arguments)
        finally:
            self._trying.release()

    def ask_unless_down(self, request: Callable[..., T], *arguments: Any) -> T | None:
        """For a request that can be done without. A background thread waits for a store that is down."""
        self.is_watched, self._wanted_at = True, time.monotonic()
        with suppress(StoreError):
            if not self._recent_error():
                return request(*arguments)
        with self._lock:
            if not (self._prober and self._prober.is_alive()):
                self._prober = threading.Thread(target=self._keep_probing, name="dramatiq-guards-prober", daemon=True)
                self._prober.start()
        return None

    def _keep_probing(self) -> None:
        while self._recent_error() and time.monotonic() - self._wanted_at < _IDLE_SECONDS:
            time.sleep(_PROBE_SECONDS)
            with suppress(StoreError):
                self._probe()

    def _recent_error(self) -> StoreError | None:
        if self.error and self._back_since is None and 0 <= time.monotonic() - self._failed_at < _STALE_SECONDS:
            return self.error
        return None

    def failed(self, phase: int, error: StoreError) -> None:
        now = time.monotonic()
        with self._lock:
            self.failures += 1
            if self.outage_began is None and phase != self.phase:
                return
            self.error, self._failed_at, self._back_since = error, now, None
            if not error.unreachable:
                self._outage_lasts_until = now + _QUIET_SECONDS
            if self.outage_began is not None:
                return
            self.outage_began, self.phase = now, self.phase + 1
        if self.is_watched:
            self.on_outage(error)

    def answered(self, phase: int) -> None:
        now = time.monotonic()
        if self.outage_began is None:
            self._last_well = now
            return
        with self._lock:
            if phase != self.phase:
                return
            back_since = self._back_since = self._back_since or now
            if back_since - self._last_well > self._renewal_seconds and now < back_since + _HEAD_START_SECONDS:
                return
            self.error = None
            if now < self._outage_lasts_until:
                return
            self.outage_began, self.phase, self._last_well = None, self.phase + 1, now
        if self.is_watched:
            self.on_outage(None)
