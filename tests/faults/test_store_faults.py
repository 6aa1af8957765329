"""A Redis that is killed, frozen, full or forgetful."""

import re
import threading
import time

import dramatiq
import pytest
from support import most_at_once, most_in_window, numbers, wait_until
from support.clocks import SteppedRedis
from support.proxy import Proxy
from support.servers import RedisServer

from dramatiq_guards._guards.lock import LockClaim
from dramatiq_guards._lines import Start, Step
from dramatiq_guards._store import Store
from dramatiq_guards._store.subscription import Listener
from dramatiq_guards._worker import heartbeat
from dramatiq_guards._worker.heartbeat import Beat, Renew

APP = """
    broker = make_broker(lease="2s")

    @dramatiq.actor(rate_limit="20/s", overlap_key=lambda number: number % 8, exception_threshold=5, max_retries=1)
    def job(number):
        with span(number=number):
            time.sleep(0.01)

    @dramatiq.actor
    def plain():
        record("plain")
"""

OUTAGES = {
    "killed": (RedisServer.kill, RedisServer.start),
    "frozen": (RedisServer.freeze, RedisServer.thaw),
    "full": (lambda s: s.client.config_set("maxmemory", 1), lambda s: s.client.config_set("maxmemory", 0)),
}


@pytest.mark.parametrize("outage", OUTAGES)
def test_hold_runs_nothing_costs_nothing_and_logs_once(fleet, cleanup, outage):
    store, (begin, end) = cleanup.enter_context(RedisServer()), OUTAGES[outage]
    workers = fleet(
        APP.replace("max_retries=1", "max_retries=0").replace("% 8", ""), DRAMATIQ_GUARDS_REDIS_URL=store.url
    )
    workers.start(1)
    begin(store)
    workers.run("for number in range(20): job.send(number)\nplain.send()")
    workers.wait_for("plain")
    workers.wait_for("store_error", 41)
    assert workers.records("start") == []
    end(store)
    runs = workers.wait_for("run", 20)
    assert [(run["number"], run["attempt"]) for run in sorted(runs, key=lambda run: run["number"])] == [
        (number, 1) for number in range(20)
    ]
    at_boot, in_outage = re.findall("(?:ERROR|WARNING|CRITICAL).*", workers.log)
    assert "max_retries=0" in at_boot and "store is unavailable" in in_outage


@pytest.mark.parametrize("outage", OUTAGES)
@pytest.mark.newest_only
def test_run_goes_on_without_the_store(fleet, cleanup, outage):
    store = cleanup.enter_context(RedisServer())
    workers = fleet(APP, DRAMATIQ_GUARDS_REDIS_URL=store.url, DRAMATIQ_GUARDS_ON_STORE_ERROR="run")
    workers.start(1)
    OUTAGES[outage][0](store)
    workers.run("for number in range(50): job.send(number)")
    assert numbers(workers.wait_for("run", 50)) == list(range(50))


def test_a_separate_store_that_loses_its_data_loses_no_message(fleet, cleanup):
    store = cleanup.enter_context(RedisServer())
    workers = fleet(APP, DRAMATIQ_GUARDS_REDIS_URL=store.url)
    workers.start()
    workers.run("for number in range(80): job.send(number)")
    workers.wait_for("run", 25)
    store.kill()
    store.start()
    assert numbers(workers.wait_for("run", 80)) == list(range(80))
    assert workers.records("dead") == []


@pytest.mark.parametrize("outage", [*OUTAGES, "scripts flushed"])
def test_lines_survive_an_outage_of_the_brokers_own_redis(fleet, cleanup, outage):
    server = cleanup.enter_context(RedisServer(durable=True))
    begin, end = OUTAGES.get(outage) or (lambda s: s.client.script_flush(),) * 2
    workers = fleet(APP, server.url)
    group = workers.start()
    workers.run("for number in range(100): job.send(number)")
    workers.wait_for("run", 30)
    begin(server)
    time.sleep(3)
    end(server)

    def left():
        return 100 - len(set(numbers(workers.records("run"))))

    def only_unacknowledged_are_left():
        held = sum(server.client.scard(key) for key in server.client.keys("dramatiq:__acks__*"))
        return left() <= held and not server.client.exists("{dramatiq-guards}:v3:waiters")

    wait_until(only_unacknowledged_are_left, 60)
    time.sleep(0.5)
    if left():
        # If the outage cut off the reply to a fetch, Dramatiq returns those messages only when their worker ends.
        workers.stop(group)
        workers.start(1, TEST_REDELIVER="1")
    wait_until(lambda: not left(), 60)
    runs = workers.records("run")
    assert most_in_window([run["start"] for run in runs], 1) <= 20
    assert all(most_at_once([(r["start"], r["end"]) for r in runs if r["number"] % 8 == key]) == 1 for key in range(8))
    assert workers.records("dead") == []
    assert workers.log.count("store is unavailable") <= 2


@pytest.mark.parametrize("ending", ["raise ValueError", "raise RetryAfter('100ms')", "raise ConnectionError"])
def test_a_message_is_not_acknowledged_until_its_next_copy_is_safe(fleet, cleanup, ending):
    server = cleanup.enter_context(RedisServer(durable=True))
    workers = fleet(
        f"""
        dramatiq.worker.POST_PROCESS_MESSAGE_RETRY_DELAY_SECS = 0.3
        broker = make_broker()

        @dramatiq.actor(rate_limit="9/s", exception_threshold=5, exception_when=ConnectionError,
                        exception_backoff="100ms", max_backoff=100)
        def job():
            with span():
                if once("first"):
                    while not Path("redis is down").exists():
                        time.sleep(0.01)
                    {ending}
        """,
        server.url,
    )
    workers.start(1)
    workers.run("job.send()")
    workers.wait_for("start")
    server.kill()
    workers.touch("redis is down")
    time.sleep(1)
    server.start()
    assert workers.wait_for("run")[0]["attempt"] == 2


@pytest.fixture
def proxy(redis_server, cleanup):
    return cleanup.enter_context(Proxy(redis_server.port))


def is_repeat(request):
    """The flag comes before the worker's name, its lease and its warm-up."""
    return re.search(rb"\r\n\S+ \d+ 1 \S+ \d+ \d+\r\n", request)


def test_a_script_repeated_after_a_lost_reply_takes_effect_once(on_redis, proxy):
    app, calls, seen = on_redis(url=proxy.url, waiting="store", lease="2s"), [], set()

    @dramatiq.actor(rate_limit="7/hour", overlap_key=True, exception_threshold=2, exception_backoff=0, max_retries=5)
    def job(number):
        calls.append(number)
        assert len(calls) != 3

    app.work()
    job.send("warm up")
    wait_until(lambda: calls and len(app.control.status()) == 1)
    proxy.loses_reply = lambda request: b'"token"' in request and not is_repeat(request) and not seen.add(request)
    for number in range(5):
        job.send(number)
    wait_until(lambda: len(calls) == 7 and not app.control.count())
    assert len(seen) >= 12 and set(calls[1:]) == set(range(5))
    assert app.control.status(guard="rate")[0].quotas[0].used == 7
    assert [app.count(kind) for kind in ("circuit_opened", "lease_lost", "store_error")] == [0, 0, 0]


@pytest.mark.parametrize("late", ["reply", "failure"])
def test_a_request_from_before_an_outage_neither_ends_it_nor_starts_another(on_redis, proxy, caplog, late):
    caplog.set_level("INFO", "dramatiq_guards")
    app, runs = on_redis(url=f"{proxy.url}?socket_timeout=60", waiting="store"), []
    job = dramatiq.actor(lambda: runs.append(1), actor_name="job", rate_limit="9/hour")
    sent, arrives, down, admissions = threading.Event(), threading.Event(), threading.Event(), []

    def loses_reply(request):
        if b'"token"' not in request:
            return down.is_set()
        admissions.append(request)
        sent.set()
        arrives.wait(60)
        # A lost reply is asked for once more.
        return late == "failure" and len(admissions) <= 2

    def reports():
        return re.findall("store is (unavailable|back)", caplog.text)

    def after_more_requests():
        enough = len(proxy.requests) + 4
        wait_until(lambda: len(proxy.requests) >= enough)

    proxy.loses_reply = loses_reply
    app.work()
    job.send()
    wait_until(sent.is_set)
    down.set()
    wait_until(reports)
    if late == "reply":
        arrives.set()
        wait_until(lambda: runs)
        after_more_requests()
    down.clear()
    wait_until(lambda: reports()[-1] == "back")
    arrives.set()
    wait_until(lambda: runs)
    after_more_requests()
    assert reports() == ["unavailable", "back"]


@pytest.mark.parametrize(
    "options, round_trips",
    [
        ({}, 0),
        ({"rate_limit": "9999/hour"}, 1),
        ({"overlap_key": True}, 2),
        ({"exception_threshold": 5}, 1),
        ({"rate_limit": "9999/hour", "overlap_key": True, "exception_threshold": 5}, 2),
    ],
)
def test_round_trips_of_a_message_that_is_not_blocked(on_redis, proxy, options, round_trips):
    app = on_redis(url=proxy.url)
    job = dramatiq.actor(lambda: None, actor_name="job", **options)
    for _ in range(100):
        job.send()
    app.work(threads=1)
    app.broker.join("default")
    # A run that the machine stalls may report its success to the circuit.
    assert 100 * round_trips <= sum(b'"token"' in request for request in proxy.requests) <= 100 * round_trips + 5


@pytest.mark.parametrize("outage", [*OUTAGES, "emptied"])
@pytest.mark.newest_only
def test_a_running_job_keeps_its_lock_through_an_outage_longer_than_its_lease(fleet, cleanup, outage):
    store = cleanup.enter_context(RedisServer(durable=outage != "emptied"))
    begin, end = OUTAGES.get(outage, OUTAGES["killed"])
    source = """
        broker = make_broker(lease="2s")

        @dramatiq.actor(overlap_key=True)
        def job(number):
            with span(number=number):
                while number == 0 and not Path("go").exists():
                    time.sleep(0.02)
    """
    workers = fleet(source, DRAMATIQ_GUARDS_REDIS_URL=store.url)
    workers.start()
    workers.run("job.send(0)")
    workers.wait_for("start")
    workers.run("for number in range(1, 30): job.send(number)")
    workers.wait_for("released", 29)
    begin(store)
    time.sleep(4)
    end(store)
    time.sleep(4)
    workers.touch("go")
    assert most_at_once([(run["start"], run["end"]) for run in workers.wait_for("run", 30)]) == 1


@pytest.fixture
def held_lock(cleanup):
    """Makes an actor whose message 0 holds its lock until the test ends, and the list of its starts."""

    def make():
        starts, done = [], threading.Event()
        cleanup.callback(done.set)

        @dramatiq.actor(overlap_key=True)
        def job(number):
            starts.append(number)
            if number == 0:
                done.wait(60)

        return job, starts

    return make


def test_a_full_store_still_renews_leases(on_redis, cleanup, held_lock):
    store = cleanup.enter_context(RedisServer())
    app = on_redis(url=store.url, lease="2s")
    job, starts = held_lock()
    app.work()
    job.send(0)
    wait_until(lambda: starts)
    store.client.config_set("maxmemory", 1)
    time.sleep(3)
    assert [row.holders for row in app.control.status()] == [1]


def test_a_lock_that_is_granted_during_an_outage_is_not_used(on_redis, proxy, held_lock):
    app = on_redis(url=f"{proxy.url}?socket_timeout=60", waiting="store")
    job, starts = held_lock()
    sent, arrives = threading.Event(), threading.Event()

    def loses_reply(request):
        if b'"token"' not in request or arrives.is_set():
            return sent.is_set()
        sent.set()
        return not arrives.wait(60)

    proxy.loses_reply = loses_reply
    app.work()
    job.send(1)
    wait_until(lambda: app.count("store_error"))
    arrives.set()
    wait_until(lambda: starts or app.count("store_error") > 1)
    assert starts == []
    proxy.loses_reply = lambda request: False
    assert wait_until(lambda: starts, 60) == [1]


def test_a_patient_client_notices_a_frozen_store_within_a_lease(on_redis, cleanup):
    store = cleanup.enter_context(RedisServer())
    app = on_redis(url=f"{store.url}?socket_timeout=600", lease="6s")
    app.work()
    store.freeze()
    cleanup.callback(store.thaw)
    wait_until(lambda: app.count("store_error"))


def test_a_worker_that_boots_during_an_outage_gives_holders_their_head_start(on_redis, proxy, held_lock):
    app = on_redis(url=proxy.url, waiting="store")
    job, starts = held_lock()
    proxy.loses_reply = lambda request: True
    app.work()
    wait_until(lambda: app.count("store_error"))
    job.send(1)
    back = time.monotonic()
    proxy.loses_reply = lambda request: False
    wait_until(lambda: starts)
    assert time.monotonic() - back >= 0.9


def test_a_worker_that_boots_just_after_an_outage_leaves_a_running_job_its_lock(redis_server, monkeypatch):
    clock, lock = SteppedRedis(redis_server, monkeypatch), [LockClaim("lock:x", True, 1)]
    holder, newcomer = (Store(clock.client, prefix="test", lease=3000) for _ in range(2))
    grant = Start("holder", lock, 600_000).run(holder)
    clock.step(10_000)
    Beat([], 0).run(newcomer)
    assert Start("newcomer", lock, 600_000).run(newcomer) is None
    assert Renew([heartbeat.Run("holder", grant.now, 600_000, lock)], after_outage=True).run(holder) == []
    clock.step(3001)
    assert Start("newcomer", lock, 600_000).run(newcomer)


@pytest.mark.newest_only
def test_a_worker_that_holds_the_gil_for_many_leases_keeps_its_lock_and_its_message(fleet):
    workers = fleet("""
        import ctypes

        broker = make_broker(lease="600ms")

        @dramatiq.actor(overlap_key=True, max_retries=1)
        def job(number):
            with span(number=number):
                # Between two calls the heartbeat gets a turn, in which it sends only one of its requests.
                for _ in range(7 if number == 0 else 0):
                    ctypes.PyDLL(None).usleep(800_000)
    """)
    workers.run("Control(broker).pause('@job'); job.send(0)")
    workers.start()
    workers.wait_for("released")
    workers.run("Control(broker).resume('@job')")
    workers.wait_for("start")
    workers.start(1)
    workers.run("for number in range(1, 20): job.send(number)")
    runs = workers.wait_for("run", 20)
    assert numbers(workers.records("start")) == list(range(20))
    assert most_at_once([(run["start"], run["end"]) for run in runs]) == 1
    assert workers.records("lease_lost") == []


def test_a_heartbeat_that_comes_long_after_its_renewals_does_not_end_the_workers_leases(redis_server, monkeypatch):
    clock, lock = SteppedRedis(redis_server, monkeypatch), [LockClaim("lock:x", True, 1)]
    holder, other = (Store(clock.client, prefix="test", lease=3000) for _ in range(2))
    listener = Listener(holder, lambda *news: None)
    listener.step()
    before_renewals = Beat([], 0).run(holder).now
    Start("holder", lock, 600_000).run(holder)
    clock.step(10_000)
    Beat([], renewed_since=before_renewals).run(holder)
    assert Start("other", lock, 600_000).run(other) is None
    # After a whole round that did not renew it, the lease is one that the worker has abandoned.
    Beat([], renewed_since=clock.now).run(holder)
    assert Start("other", lock, 600_000).run(other)
    listener.close()


def test_a_lock_is_renewed_until_the_store_has_heard_of_its_end(on_redis, monkeypatch):
    app, step = on_redis(lease="1s"), Step.run

    def late_step(request, store):
        time.sleep(1.5)
        return step(request, store)

    monkeypatch.setattr(Step, "run", late_step)
    dramatiq.actor(lambda: None, actor_name="job", overlap_key=True).send()
    app.work()
    app.broker.join("default")
    assert app.count("lease_lost") == 0 and app.control.status() == []
