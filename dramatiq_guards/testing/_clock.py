"""The clock that a test moves, on freezegun, and sleeping by it in ``acquire``."""

import asyncio
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple

import freezegun
from dramatiq.middleware import SkipMessage
from freezegun.api import freeze_factories

from .._config.values import Duration
from .._worker.delivery import Delivery, current
from .._worker.runtime import Callers

POLL_SECONDS = 0.002


def real_seconds() -> float:
    """A clock that goes on when time is frozen."""
    return freezegun.api.real_monotonic()


class Clock:
    """It is the real clock until it is first stopped. ``cleanup`` puts that back."""

    def __init__(self, cleanup: ExitStack) -> None:
        # A stack of its own, because the caller may move its callbacks to another one.
        self._cleanup, self._earlier_freezes = cleanup.enter_context(ExitStack()), len(freeze_factories)
        # freezegun's default leaves threads on the real clock some of the time.
        cleanup.callback(freezegun.configure, default_ignore_list=freezegun.config.settings.default_ignore_list)
        freezegun.configure(default_ignore_list=["queue", "_pytest.timing"])

    @contextmanager
    def stopped(self) -> Iterator[Any]:
        """Gives a freezegun clock that moves only by ``tick``. Time then goes on from where that has got to."""
        began, now = real_seconds(), datetime.now(timezone.utc)
        # Inside the test's own freeze_time, that is the clock to move. One of ours would outlast its block.
        if len(freeze_factories) <= self._earlier_freezes:
            self._cleanup.enter_context(freezegun.freeze_time(now, tick=True))
        lasting = freeze_factories[-1]
        with freezegun.freeze_time(now) as stopped:
            # Messages may have started while the clock was stopping. It must not go back behind them.
            stopped.tick(timedelta(seconds=real_seconds() - began))
            yield stopped
            lasting.move_to(datetime.now(timezone.utc))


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
