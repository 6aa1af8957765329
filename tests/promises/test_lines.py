"""Slow queues, deploys and idle state, on a real Redis."""

import itertools
import threading
import time

import dramatiq
import freezegun
import pytest
from dramatiq.middleware import CurrentMessage
from support import wait_until

from dramatiq_guards import Limit, install


def recording(ran, name="job", **options):
    def job(tag):
        ran.append((tag, CurrentMessage.get_current_message().options.get("attempts")))

    return dramatiq.actor(job, actor_name=name, **options)


def line_up(app, job, count, **worker):
    """Leaves ``count`` messages waiting in order, after one that ran, and no worker running."""
    waiting = app.control.count()
    for number in range(count + 1):
        job.send(number)
    app.work(threads=1, **worker)
    wait_until(lambda: app.control.count() == waiting + count)
    app.stop()


def test_a_queue_with_no_worker_keeps_its_line_holds_up_no_other_and_costs_no_attempt(on_redis):
    ran = []
    app = on_redis(limiters={"api": "1/hour"})
    line_up(app, recording(ran, "slow", rate_limit="api", queue_name="slow"), 60)

    app = on_redis(limiters={"api": "5/100ms"})
    recording(ran, "slow", rate_limit="api", queue_name="slow", max_retries=1)
    quick = recording(ran, "quick", rate_limit="api", queue_name="quick")
    app.work(queues={"quick"})
    for _ in range(10):
        quick.send("quick")
    wait_until(lambda: len(ran) == 11)
    (row,) = app.control.status(blocked=True)
    assert row.waiting == 60 and "No worker runs actor 'slow' on queue 'slow'" in row.reason
    app.work(queues={"slow"})
    wait_until(lambda: len(ran) == 71)
    assert sorted(ran[11:]) == [(number, 2) for number in range(1, 61)]


@pytest.mark.parametrize(
    "after, variables",
    [
        ({"rate_limit": "api"}, {"LIMIT_API": "100/hour"}),
        ({"rate_limit": "api"}, {"LIMIT_API": "5/100ms"}),
        ({"rate_limit": "api"}, {"ENABLED": "false"}),
        ({"rate_limit": Limit("1/hour", by="{tag}")}, {}),
        ({}, {}),
    ],
    ids=["count", "period", "disabled", "key", "removed"],
)
def test_a_deploy_applies_to_the_messages_that_wait(on_redis, monkeypatch, after, variables):
    # test_reviews.py waits for the real interval.
    monkeypatch.setattr("dramatiq_guards._worker.review.AGE", 500)
    app, ran = on_redis(limiters={"api": "1/hour"}), []
    line_up(app, recording(ran, rate_limit="api"), 20)
    for name, value in variables.items():
        monkeypatch.setenv(f"DRAMATIQ_GUARDS_{name}", value)
    app = on_redis(limiters={"api": "1/hour"})
    recording(ran, max_retries=1, **after)
    app.work()
    wait_until(lambda: len(ran) == 21 and not app.control.count())
    assert sorted(ran[1:]) == [(number, 2) for number in range(1, 21)]


def test_changing_a_count_keeps_the_history_and_the_line(on_redis):
    app, ran = on_redis(), []
    line_up(app, recording(ran, rate_limit="1/hour"), 5)
    app = on_redis()
    recording(ran, rate_limit="3/hour")
    app.work(threads=1)
    wait_until(lambda: len(ran) == 3 and app.control.count() == 3)
    assert [tag for tag, _ in ran] == [0, 1, 2]
    assert app.control.status()[0].quotas[0].used == 3


def test_a_restart_with_the_same_options_picks_nothing_up(on_redis):
    app = on_redis()
    line_up(app, recording([], rate_limit="1/hour"), 5)
    app = on_redis()
    recording([], rate_limit="1/hour")
    app.work()
    time.sleep(0.5)
    assert (app.pickups, app.control.count()) == ([], 5)


def test_messages_whose_actor_is_gone_free_the_line_and_can_be_released_to_the_dead_letters(on_redis, redis_server):
    app, ran = on_redis(limiters={"api": "1/hour"}), []
    line_up(app, recording(ran, "gone", rate_limit="api"), 5)
    app = on_redis(limiters={"api": "1/hour"})
    recording(ran, "kept", rate_limit="api").send("kept")
    app.work()
    wait_until(lambda: app.count("released"))
    app.control.reset("api")
    wait_until(lambda: len(ran) == 2)
    assert app.control.release() == 5
    wait_until(lambda: redis_server.client.zcard("dramatiq:default.XQ") == 5)


def test_a_message_that_does_not_decode_is_set_aside_until_it_does(on_redis, cleanup):
    class Picky(dramatiq.JSONEncoder):
        def decode(self, data):
            return super().decode(b"?" if b'"args":[1]' in data else data)

    app, ran = on_redis(), []
    line_up(app, recording(ran, rate_limit="1/hour"), 2)
    cleanup.callback(dramatiq.set_encoder, encoder := dramatiq.get_encoder())
    dramatiq.set_encoder(Picky())
    app.work()
    app.control.reset("@job")
    wait_until(lambda: len(ran) == 2 and app.control.count() == 1)
    assert [(row.guard, row.waiting) for row in app.control.status(blocked=True)] == [("Unreadable", 1)]
    dramatiq.set_encoder(encoder)
    app.control.reset("@job")
    assert app.control.release() == 1
    wait_until(lambda: [tag for tag, _ in ran] == [0, 2, 1])


def test_any_encoder_and_a_large_message_survive_the_line(on_redis, cleanup):
    cleanup.callback(dramatiq.set_encoder, dramatiq.get_encoder())
    dramatiq.set_encoder(dramatiq.PickleEncoder())
    app, ran, payload = on_redis(), [], bytes(range(256)) * 4000
    job = recording(ran, rate_limit="1/100ms")
    for _ in range(4):
        job.send(payload)
    app.work()
    wait_until(lambda: len(ran) == 4)
    assert {tag for tag, _ in ran} == {payload}


def test_a_message_that_another_middleware_skips_passes_its_turn_on(start):
    guards, ran = start(), []
    job = recording(ran, rate_limit="1/hour")
    for tag, options in [("first", {}), ("stale", {"max_age": 60_000}), ("last", {})]:
        job.send_with_options(args=(tag,), **options)
        guards.run_due()
    assert guards.control.count() == 2
    guards.travel("1h")
    assert [tag for tag, _ in ran] == ["first", "last"]


@pytest.mark.parametrize("waiting", ["store", "broker"])
def test_all_state_expires_once_idle(on_redis, redis_server, waiting):
    app, ran, calls = on_redis(lease="500ms", waiting=waiting), [], itertools.count(1)

    @dramatiq.actor(
        rate_limit=[Limit("2/100ms", by="{key}"), Limit("50/s", burst=2)],
        overlap_key="{key}",
        exception_threshold=1,
        exception_decay="100ms",
        exception_backoff="50ms",
        retry_until="1h",
    )
    def job(key):
        ran.append(key)
        assert next(calls) not in (2, 5)

    for number in range(20):
        job.send(number % 3)
    app.work()
    wait_until(lambda: len(ran) == 22)
    # A running worker keeps only its heartbeat in the store.
    wait_until(lambda: all(b":beat:" in key or b":epoch" in key for key in redis_server.client.keys("{dram*")))
    app.stop()
    wait_until(lambda: not redis_server.client.keys("{dramatiq-guards}*"))


def test_a_waiting_message_never_expires(on_redis, redis_server):
    app, ran = on_redis(lease="200ms"), []
    job = recording(ran, rate_limit="1/100ms", overlap_key="{tag}")
    app.control.pause("@job")
    job.send(1), job.send(1)
    app.work()
    wait_until(lambda: app.count("released") == 2)
    app.stop()
    for key in redis_server.client.keys("*"):
        if redis_server.client.pttl(key) > 0:
            redis_server.client.delete(key)
    app.control.resume("@job")
    app.work()
    wait_until(lambda: len(ran) == 2)


@pytest.mark.newest_only
def test_an_idle_workers_work_does_not_grow_with_the_lines(on_redis, redis_server):
    app, client = on_redis(), redis_server.client
    job = recording([], rate_limit=Limit("1/hour", by="{tag}"))
    for number in range(2000):
        job.send(number // 2)
    app.work()
    app.broker.join("default")
    assert app.control.count() == 1000
    client.config_resetstat()
    began = time.monotonic()
    wait_until(lambda: client.info("commandstats").get("cmdstat_hkeys", {}).get("calls", 0) >= 2)
    lanes_reviewed = client.info("commandstats").get("cmdstat_zrangebylex", {}).get("calls", 0)
    assert lanes_reviewed <= 250 * (time.monotonic() - began + 1)


def test_an_unguarded_actor_does_not_wait_for_a_backlog(anywhere):
    app, ran, stop = anywhere(), [], threading.Event()
    job = recording(ran, rate_limit="2/s")
    plain = dramatiq.actor(lambda: stop.set(), actor_name="plain")
    app.control.pause("@job")
    for number in range(100):
        job.send(number)
    app.work(threads=2)
    wait_until(lambda: app.count("released") == 100, 90)
    app.control.resume("@job")
    wait_until(lambda: ran)
    plain.send()
    assert stop.wait(30) and len(ran) < 16


def test_a_long_wait_in_the_broker_goes_in_free_hops(stub, cleanup):
    cleanup.callback(freezegun.config.reset_config)
    freezegun.configure(default_ignore_list=["queue", "_pytest.timing"])
    install(stub)
    ran, delays = [], []

    class Delays(dramatiq.Middleware):
        def after_enqueue(self, broker, message, delay):
            delays.extend([delay] if delay else [])

    stub.add_middleware(Delays())
    waits = recording(ran, "waits", rate_limit="1/2h", max_retries=1)
    sleeps = recording(ran, "sleeps", rate_limit="1/2h", rate_limit_release="125min", max_retries=1)
    clock = cleanup.enter_context(freezegun.freeze_time(tick=True))
    (worker := dramatiq.Worker(stub, worker_timeout=5)).start()
    cleanup.callback(worker.stop)
    for actor in (waits, waits, sleeps, sleeps):
        actor.send(actor.actor_name)
    for hop in range(1, 9):
        wait_until(lambda hop=hop: len(delays) >= 2 * hop)
        assert len(ran) == 2
        clock.tick(15 * 60 + 1)
    wait_until(lambda: len(ran) == 3 and len(delays) >= 17)
    clock.tick(5 * 60 + 1)
    wait_until(lambda: len(ran) == 4)
    assert ran[2:] == [("waits", 2), ("sleeps", 2)]
    assert max(delays) == 15 * 60_000


def test_a_deploy_applies_to_messages_that_wait_for_a_lock(on_redis):
    app, ran = on_redis(), []
    job = recording(ran, overlap_key=True, rate_limit="1/day")
    app.work(threads=1)
    job.send(0)
    wait_until(lambda: ran)
    app.control.pause("@job", guard="lock")
    job.send(1)
    wait_until(lambda: app.control.count() == 1)
    app.stop()
    app = on_redis()
    recording(ran, overlap_key=True)
    app.work()
    time.sleep(0.5)
    app.control.resume("@job", guard="lock")
    wait_until(lambda: len(ran) == 2, timeout=4)
