"""Seeded random histories against the store's scripts, on a clock that the test steps."""

import hashlib
import json
import os
import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import timedelta

import freezegun
import pytest
from support import most_in_window
from support.servers import RedisServer

from dramatiq_guards._store import Rule, Store, circuit_claim, client_for, lock_claim, rate_claim, scripts, store

LEASE = 3000


class SteppedRedis:
    """A real Redis whose scripts read the time from a key. Its keys do not expire by that clock."""

    def __init__(self, server, monkeypatch):
        self.client, self.now = server.client, 1_800_000_000_000
        self.client.flushall()
        self.step(0)

        def script(name):
            source = scripts.script(name).source.replace(b"redis_call('TIME')", b"redis_call('HMGET', 'clock', 0, 1)")
            return scripts.Script(source, hashlib.sha1(source).hexdigest().encode())

        cache = {name: script(name) for name in ("admit", "finish", "running", "dispatch", "inspect")}
        monkeypatch.setattr(store, "script", cache.get)

    def step(self, milliseconds):
        self.now += milliseconds
        self.client.hset("clock", mapping={0: self.now // 1000, 1: self.now % 1000 * 1000})


class SteppedMemory:
    def __init__(self, cleanup):
        self._clock = cleanup.enter_context(freezegun.freeze_time("2027-01-01", ignore=["_pytest.timing"]))
        self.client = client_for("memory://")
        self.step(0)

    def step(self, milliseconds):
        self._clock.tick(timedelta(milliseconds=milliseconds))
        self.now = round(time.time() * 1000)


@pytest.fixture(scope="module")
def server():
    with RedisServer() as server:
        yield server


@dataclass
class Message:
    id: str
    claims: list
    queue: str
    ticket: int | None = None
    releases: int = 0
    fails: int = 0
    started: list = field(default_factory=list)


class World:
    """Plays the workers, the broker and the dispatchers."""

    def __init__(self, seed, clock, books, faults):
        self.random, self.clock, self.books, self.faults = random.Random(seed), clock, books, faults
        self.store = Store(
            clock.client, prefix="test", lease=LEASE, lead=self.random.choice([0, 80]), warm_up=seed % 2 * 250
        )
        self.messages, self.in_broker, self.running, self.receipts = {}, [], [], []
        self.charges, self.lock_order, self.lock_starts = defaultdict(list), defaultdict(list), defaultdict(list)
        self.sizes = {name: self.random.randint(3, 9) for name in ("shared", "other", "tenant", "bucket")}
        self.holders = self.random.choice([1, 1, 3])

    def rate(self, name, key, period, cost, burst=False):
        size = self.sizes[name]
        rules = [Rule("a", 2 if burst else size, period, size if burst else None, cost, True)]
        rules += [Rule("b", size * 3, period * 5, None, 1, False)] * (name == "shared")
        return rate_claim(key, rules, waits=True, has_by=False)

    def arrive(self):
        choice, cost = self.random.choice, self.random.choice([1, 1, 1, 2, 3, 0.5])
        possible = [
            self.rate("shared", "shared", 1000, cost),
            self.rate("other", "other", 1700, 1),
            self.rate("tenant", f"tenant:{choice('abc')}", 3000, cost),
            self.rate("bucket", "bucket", 500, cost, burst=True),
            lock_claim(choice("xyz"), self.holders, None, waits=True),
            circuit_claim("service", 2, 1500),
        ]
        claims = [claim for claim in possible if self.random.random() < 0.4]
        message = Message(f"m{len(self.messages)}", claims, choice("pq"), fails=self.random.random() < 0.15)
        self.messages[message.id] = message
        for claim in claims:
            self.lock_order[claim.key].append(message.id)
        self.admit(message)

    def used(self, message):
        keys = [claim.key for claim in message.claims if claim.rules]
        rows = self.store.ask("inspect.describe", keys=keys)["rows"]
        return {(row["key"], quota["period"]): quota["used"] for row in rows for quota in row["quotas"]}

    def admit(self, message):
        now, before, token = self.clock.now, self.used(message), f"{message.id}.{len(message.started)}"
        reply = self.store.ask(
            "admit",
            message.claims,
            message.id.encode(),
            id=message.id,
            token=token,
            ticket=message.ticket,
            actor="job",
            queue=message.queue,
            books=900_000 if self.books else None,
            wait_for={claim.key: True for claim in message.claims},
            patience=250 if message.ticket and self.random.random() < 0.8 else None,
        )
        if reply["verdict"] == "start":
            return self.start(message, token, reply)
        assert self.used(message) == before, "promise 4: a blocked message spent quota"
        if reply["verdict"] == "waiting":
            assert message.ticket in (None, reply["ticket"]), "promise 3: a message lost its place"
            message.releases += message.ticket is None
            message.ticket = reply["ticket"]
        if reply["verdict"] != "waiting" or self.books:
            self.in_broker.append((now + reply.get("delay", 20), message))

    def start(self, message, token, reply):
        now = self.clock.now
        message.started.append(now)
        rules = [(claim.key, rule) for claim in message.claims for rule in claim.rules]
        charges = [
            [now, rule.cost, key, rule, receipt] for (key, rule), receipt in zip(rules, reply["receipts"], strict=True)
        ]
        for charge in charges:
            self.charges[charge[2], charge[3].id].append(charge)
        self.running.append((now + self.random.choice([0, 30, 200, 900]), message, token, charges, "probe" in reply))
        locks = Counter(claim.key for _, each, *_ in self.running for claim in each.claims if claim.kind == "lock")
        assert max(locks.values(), default=0) <= self.holders, "promise 2: too many holders"
        assert sum(probe for *_, probe in self.running) <= 1, "two probes at once"
        for claim in message.claims:
            self.lock_starts[claim.key].append(message.id)

    def finish(self, message, token, charges):
        for charge in charges:
            _, cost, key, rule, receipt = charge
            if rule.weighted and self.random.random() < 0.3:
                charge[1] = cost / 2
                change = {"key": key, "rule": json.loads(rule.encode()), "receipt": receipt, "refund": cost / 2}
                self.store.ask("running.correct", changes=[change | {"charge": 0}])
        reply = self.store.ask("finish", message.claims, token=token, outcome="failure" if message.fails else "success")
        assert "lost" not in reply

    def dispatch(self):
        budget, spare = self.random.choice([2, 32]), self.random.randint(0, 3)
        reply = self.store.ask("dispatch.dispatch", receipts=self.receipts, budget=budget, spare=spare)
        self.receipts = []
        for call in reply["calls"]:
            assert call.message.decode() == call.id
            if self.faults and self.random.random() < 0.1:
                continue  # The dispatcher dies before it enqueues.
            delay = self.random.choice([0, 10, 40] + [2000, 7000] * self.faults)
            self.in_broker.append((self.clock.now + delay, self.messages[call.id]))
            self.receipts.append(call.receipt("sent"))
        return reply.get("next_timer")

    def step(self):
        now = self.clock.now
        for entry in [each for each in self.running if each[0] <= now]:
            self.running.remove(entry)
            self.finish(*entry[1:4])
        for entry in [each for each in self.in_broker if each[0] <= now]:
            self.in_broker.remove(entry)
            self.admit(entry[1])
        due_in = self.dispatch()
        times = [each[0] - now for each in self.running + self.in_broker] + [due_in] * (due_in is not None)
        return 0 if self.receipts else min(times, default=None)

    def play(self, count):
        while len(self.messages) < count:
            for _ in range(self.random.choice([0, 1, 1, 8])):
                self.arrive()
            self.step()
            self.clock.step(self.random.choice([0, 1, 20, 150, 600]))
        for _ in range(200 * count):
            if (pause := self.step()) is None:
                return
            self.clock.step(max(int(pause), 0) + self.random.choice([0, 0, 5]))
        pytest.fail("the lines never drained")

    def check(self):
        assert {len(message.started) for message in self.messages.values()} == {1}, "every message runs once"
        assert max(message.releases for message in self.messages.values()) == 1
        for charges in self.charges.values():
            rule = charges[0][3]
            for first, (start, *_) in enumerate(charges):
                spent = 0
                for at, cost, *_ in charges[first:]:
                    spent += cost
                    if rule.burst:
                        assert spent <= rule.burst + (at - start) * rule.starts / rule.period + 1e-6, "promise 1"
                    elif at - start < rule.period:
                        assert spent <= rule.starts + 1e-6, "promise 1"
        if self.holders == 1 and not self.faults:
            for key in ("lock:x", "lock:y", "lock:z"):
                assert self.lock_starts[key] == self.lock_order[key]
        client = self.clock.client
        assert [key for key in client.keys("{test}*") if client.pttl(key) == -1] == [], "promise 9"


WAYS = {"store": (False, False), "store with faults": (False, True), "broker": (True, False)}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", range(int(os.environ.get("GUARDS_TEST_SEEDS", 8))))
def test_random_histories_on_redis(server, monkeypatch, seed, way):
    world = World(seed, SteppedRedis(server, monkeypatch), *WAYS[way])
    world.play(80)
    world.check()


@pytest.mark.parametrize("way", WAYS)
def test_random_histories_in_process(cleanup, way):
    world = World(99, SteppedMemory(cleanup), *WAYS[way])
    world.play(40)
    world.check()


def test_a_million_a_day_stays_under_64_kb_and_within_its_quota(server, monkeypatch):
    clock = SteppedRedis(server, monkeypatch)
    guards = Store(clock.client, prefix="test", lease=LEASE, lead=0)
    claim = rate_claim("daily", [Rule("a", 1_000_000, 86_400_000, None, 250, True)], waits=True, has_by=False)
    starts = []
    for _ in range(9000):
        if guards.ask("admit", [claim], id="m", token="t", actor="job", queue="q")["verdict"] == "start":
            starts.append(clock.now)
        clock.step(20_000)
    assert 3990 <= most_in_window(starts, 86_400_000) <= 4000
    assert sum(clock.client.memory_usage(key, samples=0) for key in clock.client.keys("{test}*")) < 64 * 1024
