"""What the callers of ``acquire`` in one process share. There may be no worker, and so no heartbeat."""

import asyncio
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from .._config.errors import ScriptError, StoreError
from .._config.events import GuardEvent, Reporter, logger

T = TypeVar("T")

#: A failure older than this says nothing about the store.
_OUTAGE_SECONDS = 5
#: Dramatiq cannot interrupt a thread while it sleeps, so a long sleep is made of short ones.
_NAP_SECONDS = 0.25


class Callers:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._error: StoreError | None = None
        self._failed_at = 0.0
        self._trying = threading.Lock()

    def ask(self, request: Callable[..., T], *arguments: Any) -> T:
        """Only one caller at a time tries a store that is down, so that the others do not each wait for a timeout."""
        error = self._error
        if error is None or self.now() > self._failed_at + _OUTAGE_SECONDS:
            return self._try(request, arguments)
        if not self._trying.acquire(blocking=False):
            raise StoreError(*error.args)
        try:
            return self._try(request, arguments)
        finally:
            self._trying.release()

    def _try(self, request: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        try:
            reply = request(*arguments)
        except ScriptError:
            raise
        except StoreError as error:
            is_worth_logging, self._error, self._failed_at = self._error is None, error, self.now()
            if is_worth_logging:
                logger.error("The guards' store is unavailable to a Limiter. %s", error)
                self._reporter.report(GuardEvent("store_error", exception=error))
            raise
        self._error = None
        return reply

    def now(self) -> float:
        return time.monotonic()

    def sleep_until(self, end: float) -> None:
        while (left := end - self.now()) > 0:
            time.sleep(min(left, _NAP_SECONDS))

    async def sleep_until_async(self, end: float) -> None:
        await asyncio.sleep(end - self.now())
