"""What a worker process shares between its messages: the store, its work queues, its threads and its reports."""

import asyncio
import time
from collections.abc import Callable

from dramatiq import Broker, Worker

from .._config import Settings
from .._config.errors import StoreError
from .._config.events import GuardEvent, Reporter, logger
from .._config.values import duration_text
from .._copies import Copies
from .._dramatiq import replace_work_queue, will_consume
from .._dramatiq.brokers import confirm_deliveries
from .._dramatiq.libraries import has_prometheus
from .._guards import split_key
from .._guards.rate.charges import Corrections
from .._lines.claims import Route
from .._lines.placement import Placement
from .._store.background import Background
from .._store.scripts import script
from .._store.subscription import Listener
from .heartbeat import BeatReply, Heartbeat, Notice
from .line import Line
from .metrics import Metrics
from .plan import Planner
from .review import Reviewer
from .work_queue import WorkQueue

#: Dramatiq cannot interrupt a thread while it sleeps, so a long sleep is made of short ones.
_NAP_SECONDS = 0.25
#: In seconds. The rest of a longer backlog moves while the worker runs.
_LONGEST_UPGRADE_AT_BOOT = 5


class Callers:
    """The clock that callers of ``acquire`` sleep by. The tester puts its own in its place."""

    def now(self) -> float:
        return time.monotonic()

    def deadline(self, timeout: float) -> float:
        return self.now() + timeout

    def sleep_until(self, end: float) -> None:
        while (left := end - self.now()) > 0:
            time.sleep(min(left, _NAP_SECONDS))

    async def sleep_until_async(self, end: float) -> None:
        await asyncio.sleep(end - self.now())


class Runtime:
    def __init__(self, broker: Broker, settings: Settings, planner: Planner) -> None:
        self.broker, self.planner = broker, planner
        self.placement = placement = Placement(broker, settings)
        self.store = store = placement.store
        self.waits_in_broker = placement.waiting == "broker"
        self.on_store_error: str = settings["on_store_error"]
        self.reporter = Reporter(settings.listeners)
        self.callers = Callers()
        self.work_queues: dict[Worker, WorkQueue] = {}
        #: The actors whose last message had to wait, in which case the next probably will.
        self.crowded: set[str] = set()
        self.heartbeat = Heartbeat(store, self.served_addresses, self._hear_beat)
        self.corrections = Corrections(store, self.heartbeat.insist, self.heartbeat.soon)
        self.review = Reviewer(broker, placement, planner, self.served_addresses, self._can_run)
        self.copies = Copies(broker, placement)
        self._listener = Listener(store, self._hear_news)
        self._metrics: Metrics | None = None
        self._epoch: int | None = None
        self._reported: set[str] = set()
        store.connections.on_problem = self._report_problem
        store.health.on_outage = self._report_outage

    def _threads(self) -> list[Background]:
        return [each for each in (self.review, self.copies, self._metrics, self.heartbeat, self._listener) if each]

    def add_worker(self, worker: Worker, on_task_done: Callable[[], None]) -> None:
        line = Line(worker, self.placement, self.heartbeat)
        self.work_queues[worker] = WorkQueue(line, self.heartbeat, worker.worker_threads, on_task_done)
        replace_work_queue(worker, self.work_queues[worker])
        if len(self.work_queues) > 1:
            return
        self.store.take_new_name()
        # Otherwise each thread would link them for its first message, while that has a lock or a place in a window.
        for name in ("start", "admit", "join", "step", "unlock"):
            script(name)
        self.store.health.is_watched = True
        confirm_deliveries(self.broker)
        if self._metrics is None and has_prometheus(self.broker):
            self._metrics = Metrics(self.store)
            self.reporter.listeners.append(self._metrics.count)
        placement = self.placement
        logger.info("Guards keep their state in %s. Messages wait in the %s.", placement.address, placement.waiting)
        for thread in self._threads():
            thread.start()
        if self.review.has_old_waiters:
            # Otherwise messages from the queue would pass them.
            self.review.has_upgraded.wait(_LONGEST_UPGRADE_AT_BOOT)

    def wind_down(self, worker: Worker) -> None:
        """Take no more waiters. Leases are still renewed, for the actors that have yet to end."""
        if queue := self.work_queues.get(worker):
            queue.line.is_stopping = True
            queue.line.tidy()

    def remove_worker(self, worker: Worker) -> bool:
        """Returns whether it was the last."""
        self.wind_down(worker)
        if not self.work_queues.pop(worker, None) or self.work_queues:
            return False
        for thread in self._threads():
            thread.stop()
        self.store.connections.close()
        return True

    @property
    def wants_intake(self) -> bool:
        return bool(self.crowded) or self.planner.has_fair_actor

    def served_addresses(self) -> list[str]:
        """Those that have waiters, and that this process would run now."""
        lines = [queue.line for queue in list(self.work_queues.values()) if queue.line.is_serving]
        return list({address: None for line in lines for address in list(line.priorities)})

    def _can_run(self, route: Route) -> bool:
        is_consumed = any(will_consume(worker, route.queue) for worker in list(self.work_queues))
        return is_consumed and route.actor in self.broker.actors

    def learn_due(self, address: str, due_in: float) -> None:
        for queue in list(self.work_queues.values()):
            if queue.line.learn_due(address, due_in):
                queue.wake_a_thread()

    def is_first_report(self, subject: str) -> bool:
        """For a warning that one process should give only once."""
        is_first = subject not in self._reported
        self._reported.add(subject)
        return is_first

    def observe_wait(self, actor_name: str, milliseconds: float) -> None:
        if self._metrics:
            self._metrics.waited.labels(actor_name).observe(milliseconds / 1000)

    def _hear_beat(self, beat: BeatReply) -> None:
        served = set(self.served_addresses())
        for address, due_in in beat.due_in.items():
            self.learn_due(address, due_in)
        for queue in list(self.work_queues.values()):
            queue.line.forget_all_but(beat.due_in)
            queue.tidy()
        if not served.issuperset(self.served_addresses()):
            # Other pools pass over an address until they hear that it is served.
            self.heartbeat.beat_soon()
            self.review.wake()
        if beat.has_old_waiters != self.review.has_old_waiters:
            self.review.has_old_waiters = beat.has_old_waiters
            self.review.wake()
        if beat.epoch != self._epoch:
            self._epoch = beat.epoch
            for queue in list(self.work_queues.values()):
                queue.line.restore_spent_copies()
            self.copies.ask_about_all()
        self._listener.check(beat.is_subscribed)
        for notice in beat.notices:
            self._report_notice(notice)

    def _hear_news(self, news: str, subject: str) -> None:
        if news == "due":
            due_in, _, address = subject.partition(" ")
            self.learn_due(address, float(due_in))
        elif news == "spent":
            self.copies.hear_spent(subject)
        elif news == "ask":
            self.copies.ask_about(subject)
        elif news == "missed":
            # News may have been missed, and this may be another server.
            self.heartbeat.beat_soon()
            self.copies.ask_about_all()

    def _report_notice(self, notice: Notice) -> None:
        """The store hands each notice to one worker."""
        (kind, name), original = split_key(notice.key), notice.original or "the code's limit"
        how_long = duration_text(notice.duration) if notice.duration else None
        if notice.event == "set":
            ends = f"for {how_long}" if how_long else "until it is unset"
            logger.warning("Override started: %r has %s in place of %s, %s.", name, notice.value, original, ends)
        elif notice.event in ("unset", "expired"):
            cause = "Its time was up" if notice.event == "expired" else "It was unset"
            logger.warning("Override ended: %r has %s again, in place of %s. %s.", name, original, notice.value, cause)
        elif notice.event == "aside":
            logger.warning("A worker lacks the actor %r, so its messages wait for one that has it.", notice.key)
            self.reporter.report(GuardEvent("stopped", actor=notice.key))
        else:
            cause = "is spent" if notice.event == "spent" else "was paused by RetryAfter or a Limiter"
            logger.warning("Nothing starts on %r for %s, because the quota %s.", name, how_long, cause)
            self.reporter.report(GuardEvent("stopped", kind and kind.guard, key=name, delay=notice.duration))

    def _report_problem(self, problem: str) -> None:
        if self.is_first_report(problem):
            logger.error("%s", problem)

    def _report_outage(self, error: StoreError | None) -> None:
        self.heartbeat.beat_soon()
        if error is None:
            logger.info("The guards' store is back.")
            return
        effect = "are held" if self.on_store_error == "hold" else "run unguarded"
        effect = f"Guarded messages {effect}" if self.work_queues else "Limiters and unique sends cannot use it"
        logger.error("The guards' store is unavailable. %s until it is back. %s", effect, error)
        self.reporter.report(GuardEvent("store_error", exception=error))
