"""Where a worker's threads get their work: from its queues, as ever, or from the lines."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from math import inf
from queue import Empty
from typing import Any

from .._config.errors import ScriptError, StoreError
from .._dramatiq.worker import WorkItem
from .._lines.replies import Finished, Offer
from .._lines.requests import Done, Ending
from .heartbeat import Heartbeat
from .line import Ask, Line, TakenMessage


class _Hand:
    """What one thread has in hand. Dramatiq's ``task_done`` does not say which message it is about."""

    def __init__(self, queue: "WorkQueue") -> None:
        self.queue = queue
        self.taken: TakenMessage | None = None
        #: The token of its latest request for a waiter.
        self.asked_with: str | None = None


_hand: ContextVar[_Hand | None] = ContextVar("dramatiq_guards_hand", default=None)


class WorkQueue:
    """Stands in for a worker's ``work_queue``. Like the line, it takes no lock where a thread can be interrupted."""

    def __init__(self, line: Line, heartbeat: Heartbeat, threads: int, new_token: Callable[[], str]) -> None:
        self.line, self._heartbeat, self._threads, self._new_token = line, heartbeat, threads, new_token
        line.on_done = self._acknowledge
        self._delivered: list[tuple[int, int, WorkItem]] = []
        self._numbers = itertools.count()
        #: The threads that wait for work, and when each will wake by itself.
        self._idle: dict[_Hand, float] = {}
        #: The threads that run a waiter, or are asking for one.
        self._from_line: set[_Hand] = set()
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
        hand = _hand.get()
        if hand is None:
            _hand.set(hand := _Hand(self))
        item = self._find_work(hand) or self._wait_for_work(hand, timeout or 1)
        if item is None:
            raise Empty
        self.activity += 1
        if self._delivered or self.line.priorities:
            # This may have been the only thread that knew when to wake.
            self._pass_on_watch(timeout or 1)
        return item

    def get_nowait(self) -> WorkItem:
        """A stopping worker drains its queue with this, to requeue what the broker delivered."""
        try:
            return heapq.heappop(self._delivered)[2]
        except IndexError:
            raise Empty from None

    def task_done(self) -> None:
        hand = _hand.get()
        if hand and hand.asked_with:
            self.line.abandon(hand.asked_with)
            self.line.return_unwanted_offers()
            hand.asked_with = None
        self.activity += 1
        if hand and hand.taken:
            self.line.end(hand.taken)
            hand.taken = None
            self._from_line.discard(hand)
        else:
            with self._counting:
                self._unfinished_deliveries -= 1

    @property
    def unfinished_tasks(self) -> int:
        return self._unfinished_deliveries + len(self.line.offers) + len(self._from_line)

    def join(self) -> None:
        while self.unfinished_tasks:
            time.sleep(0.005)

    def qsize(self) -> int:
        return len(self._delivered)

    def empty(self) -> bool:
        return not self._delivered

    # Choosing between the line and the queue.

    def wake_a_thread(self) -> None:
        if self._idle and self._wake_up.locked():
            # Another thread may have released it since.
            with suppress(RuntimeError):
                self._wake_up.release()

    def _pass_on_watch(self, timeout: float) -> None:
        """Wake an idle thread if there will be work before one would wake by itself."""
        due_at, now = self.line.first_due(list(self.line.priorities)), time.monotonic()
        has_work = self._delivered or self.line.offers or due_at <= now
        if has_work or (due_at < now + timeout and not self._is_watched(due_at)):
            self.wake_a_thread()

    def _is_watched(self, due_at: float) -> bool:
        return min(self._idle.copy().values(), default=inf) <= due_at

    def _wait_for_work(self, hand: _Hand, timeout: float) -> WorkItem | None:
        """One thread waits for the line to be due. If all did, all would wake for each waiter."""
        now = time.monotonic()
        self._idle[hand] = now + timeout
        try:
            # Work may have come before this thread counted as idle.
            if not (self._delivered or any(self.line.offers.copy().values())):
                due_at = self.line.first_due(self._addresses_in_turn(hand))
                if due_at <= now or not self._is_watched(due_at):
                    self._idle[hand] = min(due_at, now + timeout)
                self._wake_up.acquire(timeout=max(self._idle[hand] - now, 0))
        finally:
            self._idle.pop(hand, None)
        return self._find_work(hand)

    def _find_work(self, hand: _Hand) -> WorkItem | None:
        if self.line.priorities or self.line.offers:
            self._from_line.add(hand)
            if taken := self.line.next_offer() or self._take(hand):
                hand.taken, self._line_went_last = taken, True
                return WorkItem(0, taken)
            self._from_line.discard(hand)
        try:
            item = heapq.heappop(self._delivered)[2]
        except IndexError:
            return None
        self._line_went_last = False
        return item

    def _addresses_in_turn(self, hand: _Hand) -> list[str]:
        """The addresses whose waiters this thread would run before the next delivered message."""
        line = self.line
        if not (line.priorities and line.is_open):
            return []
        next_delivered = self._delivered[:1]
        line_threads = len(self._from_line) - (hand in self._from_line) + len(line.offers)
        # A lone thread must take turns, or the line would have it for good.
        if not next_delivered or (self._threads > 1 and 2 * line_threads < self._threads):
            return list(line.priorities)
        # Lower goes first, and a tie goes to whichever did not go last.
        worst_allowed = next_delivered[0][0] - (1 if self._line_went_last else 0)
        return [address for address, priority in line.priorities.copy().items() if priority <= worst_allowed]

    def _due_addresses(self, hand: _Hand) -> list[str]:
        addresses = self._addresses_in_turn(hand)
        return addresses if self.line.first_due(addresses) <= time.monotonic() else []

    # Requests that may take a waiter.

    def _ask(self, hand: _Hand, ask: Ask, addresses: list[str]) -> Offer:
        if hand.asked_with:
            self.line.abandon(hand.asked_with)
        hand.asked_with = token = self._new_token()
        try:
            return self.line.ask(ask, addresses, has_free_thread=bool(self._idle), token=token)
        except StoreError as error:
            if isinstance(error, ScriptError):
                # The next heartbeat has it tried again.
                del self.line.offers[token]
            self.line.abandon(token)
            raise

    def _take(self, hand: _Hand) -> TakenMessage | None:
        if addresses := self._due_addresses(hand):
            with suppress(StoreError):
                self._ask(hand, self.line.store.take, addresses)
                return self.line.next_offer()
        return None

    def _acknowledge(self, done: Done) -> None:
        store, hand = self.line.store, _hand.get()
        # A waiter that was taken when the actor ended is this thread's next work already.
        if hand and not self.line.offers.get(hand.asked_with or "") and (addresses := self._due_addresses(hand)):
            with suppress(StoreError):
                self._ask(hand, partial(store.acknowledge_and_take, done), addresses)
                return
        self._heartbeat.insist(partial(store.acknowledge, done))

    def finish_and_take(self, hand: _Hand, ending: Ending) -> Finished | None:
        addresses = self._addresses_in_turn(hand)
        if not addresses or self.line.offers.get(hand.asked_with or ""):
            return None
        offer = self._ask(hand, partial(self.line.store.finish_and_take, ending), addresses)
        if offer.taken or self.line.first_due(addresses) < time.monotonic() + 1:
            # An idle thread can start on it while this one runs its message's last hooks.
            self.wake_a_thread()
        return offer.finished or Finished()


def finish_and_take(ending: Ending) -> Finished | None:
    """End an execution and take the next waiter in one round trip. Returns nothing if this thread wants no waiter."""
    hand = _hand.get()
    return hand.queue.finish_and_take(hand, ending) if hand else None
