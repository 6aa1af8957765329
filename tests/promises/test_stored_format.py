"""What a released version stored still opens. A file in stored/ is never edited: a new format adds one."""

import json
from collections import Counter
from pathlib import Path

import dramatiq
import pytest
from conftest import App, usual_middleware
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import CurrentMessage
from support import clocks, released, wait_until

from dramatiq_guards import Limit


def load(server, name):
    for line in (Path(__file__).parents[1] / "stored" / name).read_text().splitlines():
        server.client.execute_command(*json.loads(line))


def declare(ran, failing=False):
    def actor(name, **options):
        def run(number, key=None):
            assert not (failing and name == "flaky")
            message = CurrentMessage.get_current_message()
            ran.append((name, number, message and message.options["attempts"]))

        return dramatiq.actor(run, actor_name=name, **options)

    return {
        "hourly": actor("hourly", rate_limit=Limit("2/hour", cost=lambda number: 2 if number == 0 else 1)),
        "rare": actor("rare", rate_limit="1/3600 days"),
        "locked": actor("locked", overlap_key="{key}"),
        "flaky": actor("flaky", exception_threshold=1),
    }


def test_format_1(on_redis, redis_server):
    """The file holds a store of June 2026, with messages in each kind of line and one asleep after an exception."""
    load(redis_server, "format-1.jsonl")
    app, ran = on_redis(), []
    declare(ran)
    waiting = {row.key: row.waiting for row in app.control.status(blocked=True)}
    assert waiting == {"@hourly": 2, "@rare": 1, "@locked:a": 3, "@flaky": 2}
    app.work()
    wait_until(lambda: len(ran) == 7 and app.control.count() == 1)
    assert [number for name, number, _ in ran if name == "locked"] == [0, 1, 2]
    assert sorted(run[:2] for run in ran if run[0] != "locked") == [
        ("flaky", 0),
        ("flaky", 1),
        ("hourly", 1),
        ("hourly", 2),
    ]
    assert {attempt for name, _, attempt in ran if name != "flaky"} == {2}
    (rare,) = app.control.status(blocked=True)
    assert (rare.key, rare.quotas[0].used) == ("@rare", 1)
    wait_until(lambda: released.old_keys(redis_server) == [])


def test_format_1_of_a_message_that_waits_in_the_broker(on_redis, redis_server):
    app, ran = on_redis(waiting="broker"), []
    note = {"v": 1, "id": "AAAAAAAAAAAAAA", "ticket": 4458240000001, "free": 1, "error": "OSError: down"}
    message = declare(ran)["hourly"].message_with_options(args=(1,), attempts=4, guards=note)
    # The guards would take it for one that the user's code enqueues again.
    RedisBroker(url=redis_server.url, middleware=[]).enqueue(message)
    app.work()
    assert wait_until(lambda: ran) == [("hourly", 1, 4)]


@pytest.mark.parametrize("state", ["booked", "purged"])
def test_format_1_of_a_message_in_the_delay_queue_runs_unless_it_was_purged(on_redis, redis_server, state):
    app, ran, origin = on_redis(waiting="broker"), [], "AAAAAAAAAAAAAA"
    waiter = {"state": state, "ticket": 4458240000001, "actor": "hourly", "at": "rate:@hourly"}
    redis_server.client.hset("{dramatiq-guards}:v1:waiters", origin, json.dumps(waiter))
    note = {"v": 1, "id": origin, "ticket": waiter["ticket"]}
    message = declare(ran)["hourly"].message_with_options(args=(1,), attempts=2, guards=note)
    RedisBroker(url=redis_server.url, middleware=[]).enqueue(message, delay=3_600_000)
    app.work()
    wait_until(lambda: not redis_server.client.exists("dramatiq:default.DQ.msgs", "dramatiq:default.msgs"))
    assert ran == ([("hourly", 1, 2)] if state == "booked" else [])


class TestFormat2:
    """The file holds a Redis with two brokers, as workers of 0.2.0 left it. Each actor's message 0 has run.

    The broker "dramatiq" has safety copies. Its worker was killed while it ran message 1 of `locked`, from the line.
    `flaky` failed, `export` was told to retry later, `fair` is paused, and the limiter "crm" has an override.
    """

    SAVED_AT, ONCE = 1_798_910_977, "1/3600 days"
    ACTORS = {
        "rare": {"rate_limit": ONCE},
        "locked": {"overlap_key": "{key}"},
        "fair": {"overlap_key": True, "fair_key": "{key}", "rate_limit": "100/s"},
        "timed": {"rate_limit": ONCE, "rate_limit_release": "3600 days"},
        "brief": {"rate_limit": "1/min", "rate_limit_release": "1min"},
        "flaky": {"exception_threshold": 1, "exception_decay": "3600 days"},
        "named": {"rate_limit": "crm"},
        "sync": {"unique_key": "{key}", "rate_limit": ONCE},
        "export": {"unique_key": "{key}", "unique_until": "end", "rate_limit": ONCE},
        "renamed": {"rate_limit": "100/s"},
        "picky": {"rate_limit": "100/s"},
        "foreign": {"rate_limit": "100/s"},
    }
    STILL_WAITING = {"@rare": 2, "@fair": 3, "@timed": 1, "@flaky": 1, "crm": 1, "@sync": 1, "@export": 1}

    @pytest.fixture(autouse=True)
    def five_minutes_later(self, redis_server, cleanup, monkeypatch):
        load(redis_server, "format-2.jsonl")
        clocks.set_store_clock(monkeypatch, self.SAVED_AT + 300)
        self.server, self.cleanup, self.ran = redis_server, cleanup, []

    def deploy(self, namespace="dramatiq", without=(), waiting="broker", settings=(), **changes):
        broker = RedisBroker(
            url=self.server.url, namespace=namespace, middleware=usual_middleware(), maintenance_chance=1_000_000
        )
        broker.heartbeat_timeout = 3000
        app = App(
            broker, self.cleanup, prefix="dramatiq-guards", limiters={"crm": "100/s"}, waiting=waiting, **dict(settings)
        )

        def run(number, key=None):
            message = CurrentMessage.get_current_message()
            self.ran.append((message.actor_name, number, message.options["attempts"]))

        for name in self.ACTORS.keys() - set(without):
            dramatiq.actor(run, actor_name=name, **self.ACTORS[name] | changes.get(name, {}))
        return app

    def runs(self, name):
        return [(number, attempt) for actor, number, attempt in self.ran if actor == name]

    def copies(self):
        return self.server.client.hlen("dramatiq:default.DQ.msgs")

    def test_everything_opens(self):
        app = self.deploy()
        app.broker.get_actor("locked").send(4, "a")
        app.work()
        wait_until(lambda: len(self.ran) == 9 and self.copies() == 10)
        assert self.runs("locked")[:3] == self.runs("renamed") == [(1, 2), (2, 2), (3, 2)]
        assert (self.runs("locked")[3][0], self.runs("brief"), self.runs("picky")) == (4, [(1, 2)], [(1, 2)])
        waiting = Counter(row.key for row in app.control.status(blocked=True) for _ in range(row.waiting))
        assert waiting == self.STILL_WAITING | {"@foreign": 2}

        app.broker.get_actor("sync").send(2, "a")
        app.broker.get_actor("export").send(1, "a")
        wait_until(lambda: app.count("collapsed") == app.count("dropped") == 1)
        app.control.resume("@fair"), app.control.unset("crm")
        for key in ("@rare", "@flaky", "@sync", "@export"):
            app.control.reset(key)
        wait_until(lambda: len(self.ran) == 17 and self.copies() == 2)
        assert [number for number, _ in self.runs("fair")] == [0, 2, 1]
        assert self.runs("rare") == self.runs("named") == [(1, 2)]
        assert [number for name in ("sync", "export", "flaky") for number, _ in self.runs(name)] == [2, 0, 0]

        self.deploy("other", waiting="store").work()
        wait_until(lambda: len(self.ran) == 19 and released.old_keys(self.server) == [])
        assert self.runs("foreign") == [(1, 2), (2, 2)] and app.dead == []

    def test_the_safety_copies_bring_back_what_the_store_then_loses(self):
        app = self.deploy()
        app.work()
        wait_until(lambda: len(self.ran) == 8 and self.copies() == 10)
        self.server.client.delete(*self.server.client.keys("{dramatiq-guards}:*"))
        wait_until(lambda: len(self.runs("fair")) == 3 and self.runs("rare") and self.runs("flaky"))

    def test_the_safety_copies_follow_a_broker_that_has_a_new_name(self):
        self.deploy(settings={"broker_name": "moved"}).work()
        wait_until(lambda: len(self.runs("renamed")) == 3 and self.runs("picky"))

    def test_what_a_worker_cannot_work_out_waits_for_one_that_can(self, monkeypatch):
        decode = dramatiq.Message.decode

        def all_but_brief(data):
            if (message := decode(data)).actor_name == "brief" and "copy_of" not in message.options["guards"]:
                raise dramatiq.errors.DecodeError("unknown class", data, None)
            return message

        def limit(number):
            assert self.runs("locked")[2:], "The database is not there yet."
            return "100/s"

        with monkeypatch.context() as patch:
            patch.setattr(dramatiq.Message, "decode", all_but_brief)
            app = self.deploy(without=["renamed"], picky={"rate_limit": limit, "min_backoff": 10, "max_backoff": 200})
            app.work()
            # Those of the other broker, of `renamed` and of `brief` wait too.
            wait_until(lambda: self.runs("picky") and app.control.count() == 10 + 2 + 3 + 1)
            app.stop()
        clocks.set_store_clock(monkeypatch, self.SAVED_AT + 900)
        self.deploy(renamed={"overlap_key": True}).work(threads=1)
        wait_until(lambda: len(self.ran) == 8)
        assert (self.runs("renamed"), self.runs("brief")) == ([(1, 2), (2, 2), (3, 2)], [(1, 2)])

    def test_an_operator_needs_no_worker(self):
        assert self.deploy().control.purge("@rare") == 2
        assert self.deploy("other", waiting="store").control.release() == 2
        assert self.server.client.llen("other:default") == 2


FORMAT_3_ACTORS = {
    "rare": {"rate_limit": "1/3600 days"},
    "locked": {"overlap_key": "{key}"},
    "ordered": {"overlap_key": True, "overlap_ordered": True},
    "fair": {"rate_limit": "100/s", "fair_key": "{key}"},
    "sync": {"unique_key": "{key}", "rate_limit": "100/s"},
    "timed": {"rate_limit": "1/min", "rate_limit_release": "1min"},
}


def declare_format_3(ran):
    def run(number, key="a"):
        message = CurrentMessage.get_current_message()
        ran.append((message.actor_name, number, message.options["attempts"]))

    return {name: dramatiq.actor(run, actor_name=name, **options) for name, options in FORMAT_3_ACTORS.items()}


def test_format_3(on_redis, redis_server, monkeypatch):
    """The file holds a store in which messages 0 to 3 of each actor were sent, for the keys a, a, a and b.

    Message 0 of `rare` and of `timed` has run, and the other actors are paused. Message 2 of `locked` is urgent.
    """
    load(redis_server, "format-3.jsonl")
    clocks.set_store_clock(monkeypatch, 1_799_085_249 + 300)
    app, ran = on_redis(), []
    actors = declare_format_3(ran)
    assert app.control.count() == 20
    app.work(threads=1)
    for name in ("locked", "ordered", "fair", "sync"):
        actors[name].send(4)
    wait_until(lambda: len(ran) == 1 and app.count("collapsed") and app.control.count() == 22)
    for key in ("@locked", "@ordered", "@fair", "@sync"):
        app.control.resume(key)
    wait_until(lambda: len(ran) == 18 and app.control.count() == 5)
    runs = {name: [number for actor, number, _ in ran if actor == name] for name in actors}
    assert [number for number in runs["locked"] if number != 3] == [2, 0, 1, 4]
    assert (runs["ordered"], runs["fair"], sorted(runs["sync"])) == ([0, 1, 2, 3, 4], [0, 3, 1, 2, 4], [3, 4])
    assert {attempt for name, _, attempt in ran if name in ("locked", "fair", "timed")} == {2}
    assert {row.key: row.waiting for row in app.control.status(blocked=True)} == {"@rare": 3, "@timed": 2}
