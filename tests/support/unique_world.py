"""A model of a queue, senders and workers around the real scripts, for one unique key.

Its rules know what was sent, delivered and started. They read nothing from the store.
"""

import itertools
from dataclasses import dataclass
from math import inf

from dramatiq_guards._guards.unique import FollowSend, Numbered, NumberSend, Send, Unique, UniqueClaim
from dramatiq_guards._lines import Admit, Arrival, Done, Ending, Join, Step
from dramatiq_guards._lines.claims import Needs, Route, stored
from dramatiq_guards._store import Store
from dramatiq_guards._worker import heartbeat
from dramatiq_guards._worker.heartbeat import Beat, Renew

LEASE, HOUR, DAY = 3000, 3_600_000, 86_400_000
KEY, ROUTE = "unique:key", Route("broker", "queue", "job")
CLAIM = UniqueClaim(KEY, True, 1)


def needs_of(message):
    return stored(Needs(ROUTE, (CLAIM,), message.priority, 10**6))


@dataclass(eq=False)
class Message:
    #: A message that is enqueued again keeps its version.
    version: int
    send: Send | None
    first_due: int
    priority: int = 0
    is_again: bool = False
    #: One that is not is like a step of a pipeline.
    is_unique: bool = True
    #: Whether the store has a right to have forgotten it.
    is_forgotten: bool = False
    has_arrived: bool = False
    has_collapsed: bool = False
    has_run: bool = False

    def __post_init__(self):
        self.due = self.first_due

    def outdates(self, other):
        return self.send and not self.is_again and self.version > other.version


@dataclass(eq=False)
class Run:
    message: Message
    token: str
    #: Its waiter, if it came from the line.
    taken: object


class UniqueWorld:
    def __init__(self, clock, debounce, until_end):
        self.clock, self.debounce, self.until_end = clock, debounce, until_end
        self.store = Store(clock.client, prefix="test", lease=LEASE)
        self.names = map("n{}".format, itertools.count())
        self.messages, self.queue, self.waiting, self.run = [], [], {}, None
        #: Until when a send may count as made during a run.
        self.busy_until = 0
        #: Each message that has started, and when.
        self.starts = []
        self.dead_letters, self.flushed = [], []
        #: A second delivery makes the store count a message's end twice.
        self.has_doubled = False

    # What happens.

    def send(self, delay=0, fate="enqueued", priority=0, first=None):
        send = None
        if fate != "store down":
            request = NumberSend(KEY, delay, self.debounce or 0, self.until_end, None, first and first.send.number)
            reply = self.store.run("number_send", request, Numbered)
            if reply.during_run:
                assert self.until_end and (self.run or self.waiting or self.clock.now < self.busy_until), "key is stuck"
                return None
            assert not (self.until_end and self.run), "a send during a run was kept"
            send = reply.send
        if fate == "not enqueued":
            return None
        version = first.version if first else len(self.messages)
        self.messages.append(message := Message(version, send, self.clock.now + delay, priority, bool(first)))
        message.is_forgotten = bool(first and first.is_forgotten)
        self.queue.append(message)
        return message

    def enqueue_again(self):
        if self.dead_letters:
            self.send(first=self.dead_letters.pop(0))

    def deliver(self, place=0, fate="acknowledged"):
        """Workers fetch side by side, so a message may overtake others."""
        if due := [each for each in self.queue if each.due <= self.clock.now]:
            message = due[min(place, len(due) - 1)]
            if fate == "acknowledged":
                self.queue.remove(message)
            self.has_doubled |= fate != "acknowledged"
            self._admit(message, next(self.names), None)

    def take(self, fate="acknowledged"):
        token = next(self.names)
        taken = next(iter(Step(tokens=[token], addresses=[ROUTE.address], priorities=[0]).run(self.store).taken), None)
        if taken and fate == "acknowledged":
            self._admit(self.waiting[taken.origin], token, taken)
        return taken

    def finish(self, fate="success"):
        if not (run := self.run):
            return
        self.run, message = None, run.message
        back_in = {"retry": 500, "late retry": 30 * HOUR}.get(fate)
        self.busy_until = max(self.busy_until, self.clock.now + (back_in or 0) + LEASE) if fate != "success" else 0
        origin = self._rejoin(run) if fate == "back in line" else None
        if fate != "killed":
            Step([Ending(run.token, [KEY], None, "success" if fate == "success" else None)]).run(self.store)
        if fate.startswith("killed"):
            self.queue += [] if run.taken else [message]
            return
        if back_in:
            message.due = self.clock.now + back_in
            self.queue.append(message)
        if fate == "dead letter" and message.send:
            self.dead_letters.append(message)
        if fate != "success":
            request = FollowSend(KEY, f"m{message.version}", message.send, back_in, origin)
            self.store.run("follow_send", request, object)
        if not origin:
            self._acknowledge(run.token, run.taken)

    def flush(self):
        self.flushed += self.queue
        self.queue = []

    def lose_store(self):
        """The safety copies come back as ordinary messages."""
        self.finish()
        self.clock.client.flushall()
        self.clock.step(1)
        self.queue += self.waiting.values()
        self.waiting = {}
        for message in self.messages:
            message.is_forgotten = True

    def wait(self, milliseconds):
        for _ in range(0, milliseconds, 1000):
            self.clock.step(min(milliseconds, 1000))
            if self.run:
                execution = heartbeat.Run(self.run.token, self.clock.now, 10**6, [CLAIM], bool(self.run.taken))
                assert not Renew([execution], False).run(self.store)
            self._beat()

    def wait_long(self, hours):
        """Queues are served meanwhile. Lines are not."""
        self._empty_queue()
        end = self.clock.now + hours * HOUR
        while self.clock.now < end:
            # One that must give way is due at once, and the store waits only a day for a worker to take it.
            for message in self.waiting.values():
                message.is_forgotten |= any(each.outdates(message) and each.has_arrived for each in self.messages)
            self.clock.step(min(end - self.clock.now, 10 * HOUR))
            self._beat()
            self._empty_queue()

    def race(self, priorities, place):
        """Some sends collapse during a run, and then compete with a message of middling priority."""
        if self.until_end or self.debounce:
            return
        self.drain()
        self._admit(Message(-1, None, 0, is_unique=False), next(self.names), None)
        self._admit(rival := Message(-2, None, 0, 5, is_unique=False), next(self.names), None)
        *_, last = [self.send(priority=priority) for priority in priorities]
        while self.queue:
            self.deliver(place)
        while self.take():
            pass
        self.finish()
        self.take()
        assert self.run.message is (last if min(priorities) < rival.priority else rival), "a priority was lost"

    # What workers do.

    def _empty_queue(self):
        self.finish()
        while any(each.due <= self.clock.now for each in self.queue):
            self.deliver()
            self.finish()

    def _beat(self):
        return Beat([ROUTE.address], 0).run(self.store).due_in.get(ROUTE.address, inf)

    def _rejoin(self, run):
        """As after ``RetryAfter``."""
        origin = run.taken.origin if run.taken else next(self.names)
        needs = needs_of(run.message)
        Join([Arrival(f"m{run.message.version}", origin, needs.name)], dict([needs])).run(self.store, b"body")
        self.waiting[origin] = run.message
        return origin

    def _acknowledge(self, token, taken):
        if taken:
            Step(done=[Done(token, taken.id, taken.origin, False, False)]).run(self.store)
            self.waiting.pop(taken.origin, None)

    def _admit(self, message, token, taken):
        message.has_arrived, origin = True, taken.origin if taken else next(self.names)
        arrival = Arrival(f"m{message.version}", origin, needs_of(message).name, taken and taken.ticket)
        max_wait = self.debounce and 3 * self.debounce
        unique = Unique(KEY, message.send, self.debounce, max_wait, unnumbered=message.is_unique and not message.send)
        request = Admit(token, arrival, dict([needs_of(message)]), [ROUTE.address], [], unique)
        answer = request.run(self.store, b"body").answer
        if answer == "start":
            return self._start(Run(message, token, taken))
        if answer == "waiting":
            self.waiting[origin] = message
            return
        if answer == "requeue":
            self.queue.append(message)
        else:
            assert answer == "collapsed" and message.send
            message.has_collapsed = True
            newer = [each for each in self.messages if each.outdates(message)]
            assert any(each.has_arrived for each in newer), "it gave way to a message that may not exist"
        self._acknowledge(token, taken)

    def _start(self, run):
        assert self.run is None, "one key ran twice at once"
        self.run, message = run, run.message
        if message.send and not message.is_forgotten:
            since = max(message.first_due + message.is_again, self.clock.now - LEASE + 1 if self.has_doubled else 0)
            assert not self._has_newer_run(message, since), "older arguments ran after newer ones"
        message.has_run = True
        self.starts.append((message, self.clock.now))

    def _has_newer_run(self, message, since):
        return any(each.outdates(message) and start >= since for each, start in self.starts)

    def drain(self):
        for _ in range(20 * len(self.messages) + 50):
            self.finish()
            self.deliver()
            self.take()
            if not (self.queue or self.waiting or self.run):
                return
            if self._beat() > 0 and all(each.due > self.clock.now for each in self.queue):
                next_due = min((each.due for each in self.queue), default=0) - self.clock.now
                if self.waiting or next_due < HOUR:
                    self.wait(500)
                else:
                    self.clock.step(next_due)
        raise AssertionError("messages never came to rest")

    def check_the_end(self):
        self.drain()
        for message in self.messages:
            # A flush may also take a message that others have given way to.
            is_flushed = any(each.outdates(message) and each.has_arrived for each in self.flushed)
            if message.has_collapsed and not (message.has_run or is_flushed):
                assert self._has_newer_run(message, message.first_due), "a send was lost"
        # A retry that was flushed holds the key until it was due.
        self.clock.step(max(self.busy_until - self.clock.now, 0))
        self.wait(LEASE + 1000)
        probe = self.send()
        self.drain()
        assert probe and probe.has_run, "key is stuck"
        self.clock.step(3 * DAY)
        self._beat()
        client = self.clock.client
        assert [key for key in client.keys("{test}*") if client.pttl(key) == -1] == [], "idle state is left"
