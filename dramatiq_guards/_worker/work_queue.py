"""Where a worker's threads get their work: from its queues, as ever, or from the lines."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from math import inf
from queue import Empty
from typing import Any

from dramatiq import MessageProxy

from .._dramatiq import WorkItem
from .._lines import Step
from .._store import Store
from .heartbeat import Heartbeat
from .line import MOST_A_STEP, Finish, Line, TakenMessage


class _Thread:
    """One of a worker's. Dramatiq's ``task_done`` does not say which message it is about."""

    def __init__(self, queue: "WorkQueue") -> None:
        self.queue = queue
        self.taken: TakenMessage | None = None


_this_thread: ContextVar[_Thread] = ContextVar("dramatiq_guards_thread")


class WorkQueue:
    """Stands in for a worker's ``work_queue``."""

    def __init__(self, line: Line, heartbeat: Heartbeat, threads: int, on_task_done: Callable[[], None]) -> None:
        self._on_task_done = on_task_done
        self.line, self._heartbeat, self._threads = line, heartbeat, threads
        self._delivered: list[tuple[int, int, WorkItem]] = []
        self._numbers = itertools.count()
        #: The threads that wait for work, and when each will wake by itself.
        self._idle: dict[_Thread, float] = {}
        #: The threads that have a message, and those of them that took it from a line or may be about to.
        self._busy: set[_Thread] = set()
        self._from_line: set[_Thread] = set()
        self._line_went_last = False
        #: Idle threads wait to acquire this. Releasing it wakes one, which wakes the next if there is more to do.
        self._wake_up = threading.Lock()
        self._counting = threading.Lock()
        self._unfinished_deliveries = 0
        #: Grows whenever a thread gets or ends a message, so that a test can tell that nothing happened.
        self.activity = 0

    # What Dramatiq calls.

    def put(self, item: Any) -> None:
        item = WorkItem.of(item)
        with self._counting:
            self._unfinished_deliveries += 1
        heapq.heappush(self._delivered, (item.priority, next(self._numbers), item))
        self.wake_a_thread()

    def get(self, block: bool = True, timeout: float | None = None) -> WorkItem:
        if not block:
            return self.get_nowait()
        thread = _this_thread.get(None)
        if thread is None:
            _this_thread.set(thread := _Thread(self))
        item = self._find_work(thread) or self._wait_for_work(thread, timeout or 1)
        if item is None:
            raise Empty
        self._busy.add(thread)
        self.activity += 1
        self.pass_on_watch(timeout or 1)
        return item

    def get_nowait(self) -> WorkItem:
        """A stopping worker drains its queue with this, to requeue what the broker delivered."""
        try:
            return heapq.heappop(self._delivered)[2]
        except IndexError:
            raise Empty from None

    def task_done(self) -> None:
        thread = _this_thread.get(None)
        self._on_task_done()
        self.activity += 1
        if thread and thread.taken:
            thread.taken.send_finish()
            self.line.end(thread.taken)
            thread.taken = None
            self._from_line.discard(thread)
        else:
            with self._counting:
                self._unfinished_deliveries -= 1
        if thread:
            self._busy.discard(thread)
        if self.line.priorities and not self.line.is_serving:
            # This thread will not come for more work.
            self.line.tidy()

    @property
    def unfinished_tasks(self) -> int:
        line = self.line
        return self._unfinished_deliveries + len(self._from_line) + len(line.done) + len(line.steps) + len(line.offers)

    def join(self) -> None:
        while self.unfinished_tasks:
            time.sleep(0.005)

    def qsize(self) -> int:
        return len(self._delivered)

    def empty(self) -> bool:
        return not self._delivered

    # Choosing between the line and the queue.

    @property
    def free_threads(self) -> int:
        """Those for which there is no work yet."""
        return self._threads - len(self._busy) - len(self._delivered) - len(self.line.offers)

    @contextmanager
    def lend(self, is_wanted: Callable[[MessageProxy], bool]) -> Iterator[list[MessageProxy]]:
        """Keep some delivered messages from the threads for now. Those left in the list return to their places."""
        entries = []
        if any(is_wanted(item.message) for _, _, item in self._delivered.copy()):
            with suppress(IndexError):
                while True:
                    entries.append(heapq.heappop(self._delivered))
        self._put_back(entry for entry in entries if not is_wanted(entry[2].message))
        lent = [entry for entry in entries if is_wanted(entry[2].message)]
        messages = [item.message for _, _, item in lent]
        try:
            yield messages
        finally:
            staying = set(map(id, messages))
            self._put_back(entry for entry in lent if id(entry[2].message) in staying)
            with self._counting:
                self._unfinished_deliveries -= len(lent) - len(messages)

    def _put_back(self, entries: Iterable[tuple[int, int, WorkItem]]) -> None:
        for entry in entries:
            heapq.heappush(self._delivered, entry)
            self.wake_a_thread()

    def wake_a_thread(self) -> None:
        if self._idle and self._wake_up.locked():
            # Another thread may have released it since.
            with suppress(RuntimeError):
                self._wake_up.release()

    def tidy(self) -> None:
        """For the heartbeat. While its step is on its way, idle threads leave the line to it."""
        must_tell = bool(self.line.done)
        self.line.tidy()
        if must_tell:
            self.wake_a_thread()

    def pass_on_watch(self, timeout: float = 1) -> None:
        """This thread is about to be busy. Wake an idle one if there will be work before one would wake by itself."""
        line = self.line
        if not (self._delivered or line.priorities or line.done):
            return
        due_at, now = line.first_due(list(line.priorities)), time.monotonic()
        must_tell = line.done and not (line.steps or line.offers)
        if must_tell and len(self._busy) == self._threads:
            self._heartbeat.soon(self.tidy)
        has_work = must_tell or self._delivered or line.offers or due_at <= now
        if has_work or (due_at < now + timeout and not self._is_watched(due_at)):
            self.wake_a_thread()

    def _is_watched(self, due_at: float) -> bool:
        return min(self._idle.copy().values(), default=inf) <= due_at

    def _wait_for_work(self, thread: _Thread, timeout: float) -> WorkItem | None:
        """One thread waits for the line to be due. If all did, all would wake for each waiter."""
        line, now = self.line, time.monotonic()
        self._idle[thread] = now + timeout
        try:
            # Work may have come before this thread counted as idle. A thread whose step is on its way sees to the rest.
            if not (self._delivered or line.offers or (line.done and not line.steps)):
                due_at = inf if line.steps else line.first_due(self._addresses_in_turn(thread))
                if due_at <= now or not self._is_watched(due_at):
                    self._idle[thread] = min(due_at, now + timeout)
                self._wake_up.acquire(timeout=max(self._idle[thread] - now, 0))
        finally:
            self._idle.pop(thread, None)
        return self._find_work(thread)

    def _find_work(self, thread: _Thread) -> WorkItem | None:
        line = self.line
        if line.priorities or line.offers or line.done:
            self._from_line.add(thread)
            # What comes up during one step goes together in the next, so batches form with no waiting.
            if not (line.offers or line.steps):
                self.step(thread)
            if taken := line.next_offer():
                thread.taken, self._line_went_last = taken, True
                return WorkItem(0, taken)
            self._from_line.discard(thread)
        try:
            item = heapq.heappop(self._delivered)[2]
        except IndexError:
            return None
        self._line_went_last = False
        return item

    def _addresses_in_turn(self, thread: _Thread) -> list[str]:
        """The addresses whose waiters this thread would run before the next delivered message."""
        line = self.line
        if not (line.priorities and line.is_open):
            return []
        next_delivered = self._delivered[:1]
        # A lone thread must take turns, or the line would have it for good.
        if not next_delivered or (self._threads > 1 and 2 * self._line_threads(thread) < self._threads):
            return list(line.priorities)
        # Lower goes first, and a tie goes to whichever did not go last.
        worst_allowed = next_delivered[0][0] - (1 if self._line_went_last else 0)
        return [address for address, priority in line.priorities.copy().items() if priority <= worst_allowed]

    def _line_threads(self, but: _Thread) -> int:
        return len(self._from_line) - (but in self._from_line) + len(self.line.offers)

    def step(self, thread: _Thread, finish: Finish | None = None) -> None:
        """If a line is due, or a lock is being freed, also take a waiter for this thread and each that is free."""
        line, addresses, wanted = self.line, self._addresses_in_turn(thread), 0
        if addresses and (finish or line.first_due(addresses) <= time.monotonic()):
            free = self.free_threads + (thread in self._busy) - sum(line.steps.copy().values())
            wanted = min(max(free, 0 if line.offers else 1), MOST_A_STEP)
        if finish or wanted or line.done:
            line.step(finish, addresses, wanted)


def send_finish(store: Store, finish: Finish, *, is_last_work: bool) -> None:
    """End this thread's run, and take the waiter that comes next in the same round trip."""
    if not (thread := _this_thread.get(None)):
        # Some code calls a broker's hooks itself, on a thread that takes no waiters.
        return finish.on_answer(Step([finish.ending]).run(store).finished[0])
    thread.queue.step(thread, finish)
    if not is_last_work:
        # An idle thread can start on it while this one runs its message's last hooks.
        thread.queue.pass_on_watch()
    return None
