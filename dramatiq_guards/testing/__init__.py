"""Test guarded actors with no server and no waiting.

Put ``pytest_plugins = ["dramatiq_guards.testing"]`` in ``conftest.py`` and ask for ``guards``.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import dramatiq
import pytest
from dramatiq import Broker, MessageProxy, Middleware, QueueJoinTimeout, Worker
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import default_middleware

from .._config import values
from .._config.errors import ConfigurationError
from .._config.events import GuardEvent
from .._config.values import Duration
from .._ops import Control
from .._worker import gate_of, guards_of, install
from ._clock import POLL_SECONDS, Clock, TravellingCallers, real_seconds
from ._progress import Enqueued, Progress

__all__ = ["GuardTester", "guarded_broker", "guards"]

_OVERRIDES = {"url": "memory://", "client": None, "waiting": "store"}
#: The most that a window's safety margin can be: in milliseconds, and as a share of its period (see ``Rule.of``).
_LONGEST_MARGIN, _LARGEST_MARGIN_SHARE = 250, 1 / 19


class _Failures(Middleware):
    def __init__(self) -> None:
        #: By message id, the actor's name and the last exception of each message that has not succeeded since.
        self.latest: dict[str, tuple[str, BaseException]] = {}

    def after_process_message(
        self, broker: Broker, message: MessageProxy, *, result: Any = None, exception: BaseException | None = None
    ) -> None:
        self.latest.pop(message.message_id, None)
        if exception is not None:
            self.latest[message.message_id] = message.actor_name, exception


class GuardTester:
    """A context manager that runs a worker on a guarded ``StubBroker``, with a store of its own."""

    def __init__(self, broker: Broker, *, worker_threads: int = 4) -> None:
        if not isinstance(broker, StubBroker):
            raise ConfigurationError(f"GuardTester needs a StubBroker, not a {type(broker).__name__}.")
        self.broker, self._threads = broker, worker_threads
        self.control = Control(broker)
        #: Every event so far, in order.
        self.events: list[GuardEvent] = []
        self._gate = gate_of(broker)

    def __enter__(self) -> "GuardTester":
        with ExitStack() as cleanup:
            self._clock = Clock(cleanup)
            cleanup.callback(self._gate.override)
            self._gate.override(**_OVERRIDES)
            self._start()
            cleanup.callback(self._stop)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def _start(self) -> None:
        before = len(self.broker.middleware)
        enqueued, self._failures = Enqueued(), _Failures()
        self.broker.add_middleware(enqueued)
        self.broker.add_middleware(self._failures)
        self._gate.forget_runtime()
        runtime = self._gate.runtime
        runtime.reporter.listeners.append(self._record)
        runtime.callers = self._callers = TravellingCallers(self.travel)
        self.worker = Worker(self.broker, worker_threads=self._threads, worker_timeout=5)
        self.worker.start()
        self._progress = Progress(self.worker, runtime, self.control, enqueued, self._callers)
        self._added = self.broker.middleware[before:]

    def _record(self, event: GuardEvent) -> None:
        # A stop comes with a heartbeat, so its place among the other events would be left to chance.
        if event.kind != "stopped":
            self.events.append(event)

    def _stop(self) -> None:
        self._callers.is_stopped = True
        self.worker.stop(timeout=5000)
        self._gate.forget_runtime()
        # A worker leaves a middleware behind, which would start consumers for the next test's queues.
        self.broker.middleware[:] = [each for each in self.broker.middleware if each not in self._added]
        for queue in self.broker.queues.values():
            # The stub does not take back the messages that a stopped worker held.
            queue.queue.clear()
            queue.unfinished_tasks = 0
        self.broker.flush_all()

    def reset(self) -> None:
        """Forget every message, quota, lock, circuit and event."""
        self._stop()
        self.events.clear()
        self._start()

    def kinds(self) -> list[str]:
        """The kind of each event so far."""
        return [event.kind for event in self.events]

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Run actors unguarded, as ``enabled=False`` does. Waiting messages run too."""
        self._gate.override(**_OVERRIDES, enabled=False)
        try:
            self.control.release()
            yield
            self.run_due()
        finally:
            self._gate.override(**_OVERRIDES)

    def run_due(self, timeout: Duration = "5s") -> None:
        """Return when everything that can run now has run. Other messages go on waiting."""
        self._wait(timeout, counting_waiters=False)

    def join(self, timeout: Duration = "5s", *, fail_fast: bool = True) -> None:
        """Return when no message is left, in a queue or a line. With ``fail_fast``, raise a dead letter's error."""
        self._wait(timeout, counting_waiters=True, fail_fast=fail_fast)
        for queue_name in self.broker.get_declared_queues() - self.broker.get_declared_delay_queues():
            self.broker.join(queue_name, fail_fast=fail_fast)

    def travel(self, duration: Duration) -> None:
        """Move the clock forward, running each message at the time that it falls due."""
        length = values.explained(values.delay, duration, "The duration to travel")
        with self._clock.stopped() as clock:
            self.run_due()
            travelled, stops = 0.0, 0
            while True:
                # Each window ends a safety margin late. An hour's travel should still reach the next of 1/hour.
                margins = min(_LONGEST_MARGIN * (stops + 1), length * _LARGEST_MARGIN_SHARE)
                step = self._progress.next_stop(travelled)
                if travelled + step > length + margins:
                    break
                clock.tick(timedelta(milliseconds=step))
                travelled, stops = travelled + step, stops + 1
                self.run_due()
            clock.tick(timedelta(milliseconds=max(length - travelled, 0)))
            # Without a heartbeat, the worker would count as gone after that jump.
            self._progress.lines_due_in()
            self._callers.reach = max(self._callers.reach, time.time() + (margins - max(travelled - length, 0)) / 1000)

    def _wait(self, timeout: Duration, *, counting_waiters: bool, fail_fast: bool = False) -> None:
        deadline = real_seconds() + values.explained(values.duration, timeout, "The timeout") / 1000
        while not self._progress.is_quiet(counting_waiters=counting_waiters):
            seconds_left = deadline - real_seconds()
            has_failed = counting_waiters and self._last_failure(fail_fast)
            if seconds_left < 0 or (has_failed and self._progress.is_stuck(seconds_left)):
                self._give_up(self._last_failure(fail_fast))
            time.sleep(POLL_SECONDS)

    def _last_failure(self, counting_dead: bool) -> tuple[str, BaseException] | None:
        ended = {event.message_id for event in self.events if event.kind == "dropped"}
        if not counting_dead:
            ended.update(message.message_id for message in self.broker.dead_letters)
        return next((each for id, each in reversed(self._failures.latest.copy().items()) if id not in ended), None)

    def _give_up(self, failure: tuple[str, BaseException] | None) -> NoReturn:
        waiting = ", ".join(f"{row.waiting} on {row.key!r}" for row in self.control.status(blocked=True))
        left = f"Messages are left: {waiting or 'running or delayed'}."
        if failure is None:
            raise QueueJoinTimeout(f"{left} Try travel().")
        actor_name, exception = failure
        raise QueueJoinTimeout(f"Actor {actor_name!r} raised {exception!r}. {left}") from exception


@pytest.fixture
def guarded_broker() -> Iterator[Broker]:
    """The global ``StubBroker`` if it has guards, or else a new one for this test."""
    previous = dramatiq.broker.global_broker
    if previous and guards_of(previous):
        if not isinstance(previous, StubBroker):
            raise ConfigurationError(
                f"The app's actors would send to a real {type(previous).__name__}. Give them a StubBroker in tests."
            )
        yield previous
        return
    # Dramatiq 1 has Prometheus among its defaults, and that works only under the dramatiq command.
    broker = StubBroker(middleware=[kind() for kind in default_middleware if kind.__name__ != "Prometheus"])
    install(broker)
    dramatiq.set_broker(broker)
    yield broker
    dramatiq.broker.global_broker = previous


@pytest.fixture
def guards(guarded_broker: Broker) -> Iterator[GuardTester]:
    """A running ``GuardTester`` on ``guarded_broker``."""
    with GuardTester(guarded_broker) as tester:
        yield tester
