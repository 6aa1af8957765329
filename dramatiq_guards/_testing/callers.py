"""Sleeping in ``acquire`` by the tester's clock."""

import asyncio
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple

from dramatiq.middleware import SkipMessage

from .._config.values import Duration
from .._worker.callers import Callers
from .._worker.delivery import Delivery, current
from .clock import POLL_SECONDS


class Sleeper(NamedTuple):
    until: float
    #: The delivery whose actor sleeps, if it is an actor.
    delivery: Delivery | None


class TravellingCallers(Callers):
    """The test's own thread travels in place of sleeping. Any other sleeps until the clock has been moved."""

    def __init__(self, travel: Callable[[Duration], None]) -> None:
        self._travel, self._test_thread = travel, threading.current_thread()
        self._sleepers: list[Sleeper] = []
        self.sleeps, self.is_stopped = 0, False
        #: How far the last journey would have gone on for a message, through the margin of a window.
        self.reach = 0.0

    def now(self) -> float:
        # The monotonic clock jumps when freezegun takes it over.
        return time.time()

    def deadline(self, timeout: float) -> float:
        return max(super().deadline(timeout), self.reach if self._is_test_thread() else 0)

    def _is_test_thread(self) -> bool:
        return threading.current_thread() is self._test_thread

    def asleep(self) -> list[Sleeper]:
        return [each for each in self._sleepers.copy() if each.until > self.now()]

    def sleep_until(self, end: float) -> None:
        if self._is_test_thread():
            return self._travel(max(end - self.now(), 0) * 1000)
        for _ in self._naps(end):
            time.sleep(POLL_SECONDS)

    async def sleep_until_async(self, end: float) -> None:
        if self._is_test_thread() and end <= self.reach:
            return self.sleep_until(end)
        with closing(self._naps(end)) as naps:
            for _ in naps:
                # The loop's own timers stop with the clock.
                await asyncio.to_thread(time.sleep, POLL_SECONDS)

    def _naps(self, end: float) -> Generator[None, None, None]:
        self.sleeps += 1
        self._sleepers.append(sleeper := Sleeper(end, current.get()))
        try:
            while self.now() < end:
                if self.is_stopped:
                    raise SkipMessage("The tester has stopped.")
                yield
        finally:
            self._sleepers.remove(sleeper)
