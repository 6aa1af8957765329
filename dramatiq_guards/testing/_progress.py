"""Whether the tester's worker has more to do, and when it next will."""

import math
import time
from typing import Any

from dramatiq import Broker, Message, MessageProxy, Middleware, Worker

from .._config import values
from .._ops import Control
from .._worker.line import TakenMessage
from .._worker.review import AGE as REVIEW_AGE
from .._worker.runtime import Runtime
from ._clock import TravellingCallers


class Enqueued(Middleware):
    def __init__(self) -> None:
        self.count = 0
        #: When each delayed message is due, in milliseconds since 1970.
        self.etas: list[int] = []

    def after_enqueue(self, broker: Broker, message: Message[Any], delay: int) -> None:
        self.count += 1
        # An ordered message waits out its delay in the store.
        if delay is not None and "eta" in message.options:
            self.etas.append(message.options["eta"])


class Progress:
    def __init__(
        self, worker: Worker, runtime: Runtime, control: Control, enqueued: Enqueued, callers: TravellingCallers
    ) -> None:
        self._broker, self._threads = worker.broker, worker.worker_threads
        self._runtime, self._work_queue = runtime, runtime.work_queues[worker]
        self._control, self._enqueued, self._callers = control, enqueued, callers
        self._reviewed_at, self._reviewed_activity = 0.0, 0

    def is_quiet(self, *, counting_waiters: bool) -> bool:
        """Whether nothing can run now. With ``counting_waiters``, nothing may be left for later either."""
        before = self._activity()
        if not counting_waiters and len(self._sleeping_messages()) == self._threads:
            return True
        if self._has_work(counting_waiters):
            return False
        self._review_lines()
        if any(due_in <= 0 for due_in in self.lines_due_in()) or (counting_waiters and self._control.count()):
            return False
        # A message may have moved from a place that we had yet to look at to one that we had passed.
        return not self._has_work(counting_waiters) and before == self._activity()

    def is_stuck(self, seconds: float) -> bool:
        """Whether nothing runs, and the next message is due after this time."""

        def is_far_off() -> bool:
            return (self._next_due() or 0) > seconds * 1000

        # A message that ends may leave a retry, and one that falls due leaves the list of those to come.
        return is_far_off() and self.is_quiet(counting_waiters=False) and is_far_off()

    def next_stop(self, travelled: float) -> float:
        """The milliseconds until something may happen, on a journey that has gone on for ``travelled``."""
        # The test may have changed what a callable allows, which the next review finds.
        review = REVIEW_AGE - travelled if travelled < REVIEW_AGE else math.inf
        # A start brings another waiter to the front, whose calendar may be out of date.
        if self._work_queue.activity != self._reviewed_activity:
            review = min(review, REVIEW_AGE)
        review = review if review < math.inf and self._control.count() else math.inf
        return min(review, self._next_due() or math.inf)

    def _activity(self) -> tuple[int, int, int]:
        return self._enqueued.count, self._work_queue.activity, self._callers.sleeps

    def _next_due(self) -> int | None:
        now = time.time() * 1000
        delays = [each.until * 1000 - now for each in self._callers.asleep()]
        if len(self._sleeping_messages()) < self._threads:
            delays += [eta - now for eta in self._enqueued.etas if eta > now] + self.lines_due_in()
        return max(math.ceil(min(delays)), 1) if delays else None

    def _sleeping_messages(self) -> list[MessageProxy]:
        """Those whose actors wait in ``acquire``."""
        return [delivery.message for delivery in {each.delivery for each in self._callers.asleep()} if delivery]

    def lines_due_in(self) -> list[float]:
        """Also brings the worker up to date with the clock."""
        runtime = self._runtime
        with runtime.heartbeat.stepping:
            runtime.heartbeat.deliver_owed()
            due_in = runtime.heartbeat.beat().due_in
        # A timer that is further off than any duration belongs to a pause with no end.
        return [
            due_in[each]
            for each in runtime.served_addresses()
            if due_in.get(each, math.inf) < values.LONGEST_DURATION * 2
        ]

    def _review_lines(self) -> None:
        """Do at once what a worker does every few seconds."""
        if 0 <= time.time() - self._reviewed_at < REVIEW_AGE / 1000:
            return
        runtime, self._reviewed_at, self._reviewed_activity = self._runtime, time.time(), self._work_queue.activity
        with runtime.review.stepping:
            for address in runtime.served_addresses():
                while any(runtime.review.review(address, REVIEW_AGE)):
                    pass

    def _has_work(self, counting_waiters: bool) -> bool:
        now = int(time.time() * 1000)
        not_due = 0 if counting_waiters else sum(eta > now for eta in self._enqueued.etas)
        in_broker: int = sum(queue.unfinished_tasks for queue in self._broker.queues.values())
        sleeping = [] if counting_waiters else self._sleeping_messages()
        # A message that was taken from a line is no longer in the broker.
        sleeping_in_broker = sum(not isinstance(message, TakenMessage) for message in sleeping)
        return in_broker > not_due + sleeping_in_broker or self._work_queue.unfinished_tasks > len(sleeping)
