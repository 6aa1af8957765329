"""A model of a queue, senders and workers around the real scripts, for one unique key."""

import itertools
import json
from dataclasses import dataclass
from math import inf

from dramatiq_guards._guards.unique.sends import NewSend, Send, Sends, Sequel, Unique, UniqueClaim
from dramatiq_guards._lines.requests import Arrival, Done, Ending, Execution, Needs, Wish
from dramatiq_guards._lines.routes import Route
from dramatiq_guards._lines.store import Store

LEASE, DAY = 3000, 86_400_000
KEY, ROUTE = "unique:key", Route.of("broker", "queue", "job")
CLAIM = UniqueClaim(KEY, True, 1)
NEEDS = Needs([CLAIM], ROUTE.address, 0, 1, 10**6, "digest")


@dataclass(eq=False)
class Message:
    version: int
    send: Send | None
    due: int
    has_arrived: bool = False
    has_run: bool = False
    was_flushed: bool = False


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
        self.sends = Sends(self.store.runner)
        self.names = map("n{}".format, itertools.count())
        self.messages, self.queue, self.waiting, self.run = [], [], {}, None
        #: Until when a send may count as made during a run.
        self.busy_until = 0
        #: The newest send that has run, since the store last forgot the key.
        self.newest_run = None

    # What happens.

    def send(self, delay=0, fate="enqueued"):
        send = None
        if fate != "store down":
            reply = self.sends.number_send(NewSend(KEY, delay, self.debounce or 0, self.until_end))
            if reply.during_run:
                assert self.until_end and (self.run or self.waiting or self.clock.now < self.busy_until), "key is stuck"
                return None
            assert not (self.until_end and self.run), "a send during a run was kept"
            send = reply.send
        if fate == "not enqueued":
            return None
        self.messages.append(message := Message(len(self.messages), send, self.clock.now + delay))
        self.queue.append(message)
        return message

    def deliver(self, place=0, fate="acknowledged"):
        """Workers fetch side by side, so a message may overtake others."""
        if due := [each for each in self.queue if each.due <= self.clock.now]:
            message = due[min(place, len(due) - 1)]
            if fate == "acknowledged":
                self.queue.remove(message)
            self._admit(message, next(self.names), None)

    def take(self, fate="acknowledged"):
        token = next(self.names)
        taken = self.store.take(Wish(token, [ROUTE.address], [0], False)).taken
        if taken and fate == "acknowledged":
            self._admit(self.waiting[taken.origin], token, taken)
        return taken

    def finish(self, fate="success"):
        if not (run := self.run):
            return
        self.run, message = None, run.message
        self.busy_until = max(self.busy_until, self.clock.now + 500 + LEASE) if fate != "success" else 0
        if fate != "killed":
            self.store.finish(Ending(run.token, [CLAIM], "success" if fate == "success" else None))
        if fate.startswith("killed"):
            self.queue += [] if run.taken else [message]
            return
        if fate == "retry":
            message.due = self.clock.now + 500
            self.queue.append(message)
        if fate != "success":
            self.sends.follow_send(Sequel(KEY, f"m{message.version}", message.send, 500 if fate == "retry" else None))
        self._acknowledge(run.token, run.taken)

    def flush(self):
        for message in self.queue:
            message.was_flushed = True
        self.queue = []

    def lose_store(self):
        """The safety copies come back as ordinary messages."""
        self.finish()
        self.clock.client.flushall()
        self.clock.step(1)
        self.queue += self.waiting.values()
        self.waiting, self.newest_run = {}, None

    def wait(self, milliseconds):
        for _ in range(0, milliseconds, 1000):
            self.clock.step(min(milliseconds, 1000))
            if self.run:
                execution = Execution(self.run.token, self.clock.now, 10**6, [CLAIM], bool(self.run.taken))
                assert not self.store.renew([execution], False)
            self._beat()

    # What workers do.

    def _record(self):
        return json.loads(self.clock.client.get(f"{{test}}:v1:state:{KEY}") or "{}").get("sends", {})

    def _beat(self):
        due_in = self.store.beat([ROUTE.address]).due_in.get(ROUTE.address, inf)
        if not self._record():
            self.newest_run = None
        return due_in

    def _acknowledge(self, token, taken):
        if taken:
            self.store.acknowledge(Done(token, taken.id, taken.origin, False, False))
            self.waiting.pop(taken.origin, None)

    def _admit(self, message, token, taken):
        message.has_arrived, origin = True, taken.origin if taken else next(self.names)
        arrival = Arrival(f"m{message.version}", origin, ROUTE.address, ROUTE.text, taken and taken.ticket)
        max_wait = self.debounce and 3 * self.debounce
        unique = Unique(KEY, message.send, self.debounce, max_wait, unnumbered=not message.send)
        verdict = self.store.admit(token, NEEDS, arrival, [ROUTE.address], [], b"body", unique).verdict
        if verdict == "start":
            return self._start(Run(message, token, taken))
        if verdict == "waiting":
            self.waiting[origin] = message
            return
        if verdict == "requeue":
            self.queue.append(message)
        else:
            assert verdict == "collapsed" and message.send
            newer = self.messages[message.version + 1 :]
            assert any(each.has_arrived for each in newer), "it gave way to a message that may not exist"
        self._acknowledge(token, taken)

    def _start(self, run):
        assert self.run is None, "one key ran twice at once"
        self.run, run.message.has_run, send = run, True, run.message.send
        if send and send.era == self._record().get("era"):
            assert send.number >= (self.newest_run or send).number, "older arguments ran after newer ones"
            self.newest_run = send

    def drain(self):
        for _ in range(20 * len(self.messages) + 50):
            self.finish()
            self.deliver()
            self.take()
            if not (self.queue or self.waiting or self.run):
                return
            if self._beat() > 0 and all(each.due > self.clock.now for each in self.queue):
                self.wait(500)
        raise AssertionError("messages never came to rest")

    def check_the_end(self):
        self.drain()
        # A flush may also take a message that others have given way to.
        last = next((each for each in reversed(self.messages) if each.has_arrived), None)
        assert last is None or last.has_run or last.was_flushed, "the last send was lost"
        self.wait(LEASE + 1000)
        probe = self.send()
        self.drain()
        assert probe and probe.has_run, "key is stuck"
        self.clock.step(2 * DAY)
        self._beat()
        client = self.clock.client
        assert [key for key in client.keys("{test}*") if client.pttl(key) == -1] == [], "idle state is left"
