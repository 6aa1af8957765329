"""``Limiter``: quota for code that is not a message."""

import asyncio
import pickle
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import dramatiq
import pytest
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import AsyncIO
from support import most_in_window, shared_quota, wait_until
from support.servers import RedisServer

from dramatiq_guards import ConfigurationError, Limit, Limiter, LimitExceeded, StoreError, install


def used(control):
    return {row.key: [quota.used for quota in row.quotas] for row in control.status()}


def refusal(limiter, cost=None, timeout=0):
    with pytest.raises(LimitExceeded) as caught:
        limiter.acquire(cost, timeout)
    return caught.value


def reservations(server):
    return sum(server.client.zcard(key) for key in server.client.keys("*:callers:*"))


def test_callers_and_actors_share_the_counters(start):
    guards, ran = start(limiters={"crm": Limit("2/hour", by="{account}")}), []
    job = dramatiq.actor(lambda account: ran.append(account), actor_name="job", rate_limit="crm")
    crm = Limiter("CRM")
    crm.by(account=7).acquire()
    job.send(7)
    job.send(7)
    guards.run_due()
    assert ran == [7]
    error = refusal(crm.by(account="7"), timeout="30s")
    assert error.key == "crm:7" and timedelta(minutes=59) < error.retry_after < timedelta(minutes=61)
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.retry_after) == (str(error), error.retry_after)
    asyncio.run(crm.by(account=8).acquire_async())
    assert used(guards.control) == {"crm:7": [2], "crm:8": [1]}


def test_a_cost_is_for_the_limits_that_have_one_or_else_for_all(start, caplog):
    tokens = Limit("1,000/day", cost=lambda text: len(text))
    guards = start(limiters={"model": ["5/hour", tokens], "plain": "100/hour"})
    model, plain = Limiter("model"), Limiter("plain")
    grant = model.acquire(cost=900)
    assert refusal(model, 101).key == "model"
    grant.settle(640)
    grant.settle(650)
    model.by(text="four").acquire()
    plain.acquire(cost=30).settle(40)
    plain.acquire().settle(50)
    assert used(guards.control) == {"model": [2, 654], "plain": [41]}
    assert "settle() changed nothing" in caplog.text


def test_callables_and_variables_apply(start, monkeypatch):
    monkeypatch.setenv("DRAMATIQ_GUARDS_LIMIT_PAID", "2/hour")
    monkeypatch.setenv("DRAMATIQ_GUARDS_LIMIT_SCRIPT", "1/hour")
    plans = {"free": Limit("1/hour", by="{user}"), "paid": "paid", "staff": None}
    guards = start(limiters={"paid": "9/hour", "api": lambda plan="free": plans[plan]})
    api, script = Limiter("api").by(user=1), Limiter("script")
    for limiter, count in [(api, 1), (api.by(plan="paid"), 2), (script, 1)]:
        for _ in range(count):
            limiter.acquire(timeout=0)
        refusal(limiter)
    api.by(plan="staff").acquire(timeout=0).settle(3)
    assert guards.control.check().warnings == []
    with guards.disabled():
        api.acquire(timeout=0)


def test_a_pause_holds_one_tenants_callers_and_messages(start):
    guards, ran = start(limiters={"crm": ["100/s", Limit("10/s", by="{account}")]}), []
    job = dramatiq.actor(lambda account: ran.append(account), actor_name="job", rate_limit="crm")
    crm = Limiter("crm")
    crm.by(account=1).pause("10 min")
    assert refusal(crm.by(account=1), timeout="30s").retry_after > timedelta(minutes=9)
    crm.by(account=2).acquire(timeout=0)
    job.send(1)
    guards.travel("9 min")
    assert ran == []
    guards.travel("1 min")
    assert ran == [1]


def test_an_operator_can_pause_a_limiter_that_no_actor_names(start):
    guards = start(limiters={"crm": "10/s"})
    guards.control.pause("crm")
    error = refusal(Limiter("crm"), timeout="1h")
    assert "is paused" in str(error) and error.retry_after == timedelta(minutes=1)


@pytest.mark.parametrize("options", [{}, {"exception_threshold": 1, "rate_limit": "100/s"}])
def test_uncaught_in_an_actor_it_releases_the_message_until_there_is_quota(start, options):
    guards, tries, failures = start(limiters={"crm": "1/hour"}), [], []
    on_failure = dramatiq.actor(lambda *details: failures.append(details), actor_name="on_failure")

    @dramatiq.actor(**options)
    def job():
        tries.append(time.time())
        Limiter("crm").acquire()

    Limiter("crm").acquire()
    job.send_with_options(on_failure=on_failure)
    guards.travel("59 min")
    assert len(tries) == 1 and guards.kinds() == ["limit_exceeded", "released"]
    assert [(row.key, row.waiting) for row in guards.control.status() if row.waiting or row.paused] == [("crm", 1)]
    guards.travel("2 min")
    guards.join()
    assert len(tries) == 2 and not failures


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: Limiter("crn"), "Did you mean 'crm'"),
        (lambda: Limiter("5/s"), "Give the limiter a name"),
        (lambda: Limiter("crm", broker=StubBroker()), r"install\(broker\)"),
        (lambda: Limiter("crm").acquire(), r"Add \.by\(account=\.\.\.\)"),
        (lambda: Limiter("crm").by(acount=1).pause("1s"), "It was given: acount"),
        (lambda: Limiter("crm").by(account=object()).acquire(), "Use its id"),
        (lambda: Limiter("crm").by(account=1).acquire(11), "can never fit the 10"),
        (lambda: Limiter("crm").by(account=1).acquire(-1), "not negative"),
        (lambda: Limiter("crm").by(account=1).acquire(timeout=2), "'2s'"),
        (lambda: Limiter("crm").by(account=1).acquire(timeout=None), "'30s'"),
        (lambda: Limiter("crm").by(account=1).pause(30), "'30s'"),
        (lambda: Limiter("crm").by(account=1).acquire(1).settle("3"), "use a number"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(stub, mistake, fix):
    install(stub, limiters={"crm": Limit("10/s", by="{account}")})
    with pytest.raises(ConfigurationError, match=fix):
        mistake()


def test_a_limiter_may_be_made_before_its_broker():
    crm = Limiter("crm")
    with pytest.raises(ConfigurationError, match="set_broker"):
        crm.acquire()
    for _ in range(2):
        install(broker := StubBroker(), limiters={"crm": "1/hour"})
        dramatiq.set_broker(broker)
        crm.acquire()
        refusal(crm)


def test_the_first_callers_of_a_process_share_one_in_process_store(stub):
    install(stub, limiters={"crm": "1/hour"})
    crm, together = Limiter("crm"), threading.Barrier(8)

    def call():
        together.wait()
        crm.acquire(timeout=0)

    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(call) for _ in range(8)]
    assert sum(isinstance(each.exception(), LimitExceeded) for each in calls) == 7


def test_a_caller_in_a_test_moves_the_clock_in_place_of_sleeping(start):
    start(limiters={"crm": "20/hour"})
    calls = [Limiter("crm").acquire(timeout="2h") and time.time() for _ in range(50)]
    assert most_in_window(calls, 3600) == 20 and calls[-1] - calls[0] < 7300


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.parametrize("messages", [1, 6])
def test_the_tester_travels_while_actors_sleep(start, stub, kind, messages):
    stub.add_middleware(AsyncIO())
    guards, calls = start(limiters={"crm": "2/min"}), []

    def pages():
        for _ in range(5):
            Limiter("crm").acquire(timeout="1h")
            calls.append(time.time())

    async def pages_async():
        for _ in range(5):
            await Limiter("crm").acquire_async(timeout="1h")
            calls.append(time.time())

    job = dramatiq.actor(pages if kind == "sync" else pages_async, time_limit=float("inf"))
    for _ in range(messages):
        job.send()
    guards.run_due()
    assert len(calls) == 2
    guards.travel("1 min")
    assert len(calls) == 4
    guards.travel("15 min")
    guards.join()
    assert len(calls) == 5 * messages and most_in_window(calls, 60) == 2


def test_a_caller_goes_ahead_of_a_backlog(anywhere):
    app, starts = anywhere(limiters={"crm": "4/500ms"}), []
    job = dramatiq.actor(lambda: starts.append(time.time()), actor_name="job", rate_limit="crm")
    app.control.pause("crm")
    for _ in range(100):
        job.send()
    app.work()
    wait_until(lambda: app.control.count() == 100, interval=0.1)
    app.control.resume("crm")
    wait_until(lambda: starts)
    # The backlog would take 13 s, and nothing less than a whole window will do for this caller.
    Limiter("crm").acquire(cost=4, timeout="6s")
    so_far = len(starts)
    wait_until(lambda: len(starts) > so_far + 4)


@pytest.mark.newest_only
def test_web_callers_and_a_backlog_share_a_services_quota(tmp_path, redis_server):
    # On a busy machine, requests take longer than the margin allows for. The benchmark's service forgives nothing.
    outcome = shared_quota.run(tmp_path, redis_server.url, seconds=5, service_period=0.7)
    assert outcome.refused == 0 and outcome.jobs > 0
    assert all(len(waits) >= 6 for waits in outcome.waits.values())


def test_a_loop_makes_each_call_once_and_does_not_poll(on_redis, redis_server):
    app, calls, scripts = on_redis(limiters={"crm": "20/s"}), [], redis_server.client
    for _ in range(30):
        Limiter("crm").acquire()
        calls.append(time.time())
    assert most_in_window(calls, 1) <= 20
    assert scripts.info("commandstats")["cmdstat_evalsha"]["calls"] < 60
    assert reservations(redis_server) == 0 and app.count("limit_exceeded") >= 1


def test_callers_keep_their_order_and_count_those_ahead(on_redis, redis_server):
    on_redis(limiters={"crm": "2/300ms"})
    crm, order = Limiter("crm"), []
    crm.pause("1s")
    with ThreadPoolExecutor(3) as pool:
        for number, cost in enumerate([1, 2, 1]):
            pool.submit(lambda number=number, cost=cost: (crm.acquire(cost), order.append(number)))
            wait_until(lambda number=number: reservations(redis_server) + len(order) > number, interval=0.002)
    assert order == [0, 1, 2]


async def waiting(limiter, server, count=1, **options):
    task = asyncio.create_task(limiter.acquire_async(timeout="1 day", **options))
    await asyncio.to_thread(wait_until, lambda: reservations(server) >= count)
    return task


def test_a_cancelled_caller_gives_its_place_to_the_messages(on_redis, redis_server):
    app, ran = on_redis(limiters={"crm": "2/hour"}), threading.Event()
    job, crm = dramatiq.actor(lambda: ran.set(), actor_name="job", rate_limit="crm"), Limiter("crm")
    crm.acquire()
    app.work()

    async def main():
        task = await waiting(crm, redis_server, cost=2)
        assert refusal(crm, 2).retry_after > timedelta(minutes=119)
        job.send()
        await asyncio.to_thread(wait_until, lambda: app.count("released"))
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert ran.wait(30)
    assert redis_server.client.keys("*:callers:*") == redis_server.client.keys("*:reserved:*") == []


def is_asking(frames):
    return any(each.f_code.co_name == "evaluate" for frame in frames for each, _ in traceback.walk_stack(frame))


def test_a_caller_that_is_cancelled_as_it_asks_spends_nothing(on_redis, redis_server):
    app = on_redis(limiters={"crm": "2/hour"})
    Limiter("crm").acquire()

    async def main():
        redis_server.freeze()
        task = asyncio.create_task(Limiter("crm").acquire_async())
        await asyncio.sleep(0)
        await asyncio.to_thread(wait_until, lambda: is_asking(sys._current_frames().values()))
        task.cancel()
        await asyncio.sleep(0)
        redis_server.thaw()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
    assert used(app.control) == {"crm": [1]}


def test_a_caller_that_waits_for_its_own_limit_holds_up_nobody_on_a_shared_one(on_redis, redis_server):
    on_redis(limiters={"crm": ["2/min", Limit("1/hour", by="{account}")]})
    crm = Limiter("crm")
    crm.by(account=1).acquire()

    async def main():
        task = await waiting(crm.by(account=1), redis_server)
        crm.by(account=2).acquire(timeout=0)
        task.cancel()

    asyncio.run(main())
    assert reservations(redis_server) == 0


def test_a_killed_callers_reservation_lapses(on_redis, redis_server, cleanup):
    app, ran = on_redis(limiters={"crm": "1/s"}), threading.Event()
    job = dramatiq.actor(lambda: ran.set(), actor_name="job", rate_limit="crm")
    source = f"""
from dramatiq.brokers.redis import RedisBroker
from dramatiq_guards import Limiter, install
install(broker := RedisBroker(url={redis_server.url!r}), limiters={{"crm": "1/s"}})
while True:
    Limiter("crm", broker=broker).acquire()
"""
    caller = cleanup.enter_context(subprocess.Popen([sys.executable, "-c", source]))
    cleanup.callback(caller.kill)
    wait_until(lambda: reservations(redis_server))
    caller.kill()
    job.send()
    app.work()
    assert ran.wait(30)
    wait_until(lambda: not redis_server.client.keys("*rate:crm"))


def test_callers_sweep_idle_state_when_there_is_no_worker(on_redis, redis_server):
    on_redis(limiters={"brief": Limit("1/10ms", by="{user}"), "long": Limit("1/hour", by="{user}")})
    for user in range(20):
        Limiter("brief").by(user=user).acquire()
    users = iter(range(1000))
    wait_until(lambda: Limiter("long").by(user=next(users)).acquire() and not redis_server.client.keys("*brief*"))


def test_with_the_store_down_a_caller_is_held(on_redis, redis_server):
    app, crm = on_redis(limiters={"crm": "1/hour"}), Limiter("crm")
    redis_server.kill()
    for call in (lambda: crm.acquire(timeout=0), lambda: crm.acquire(timeout="50ms"), lambda: crm.pause("1s")):
        with pytest.raises(StoreError):
            call()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(crm.acquire)
        redis_server.start()
        held.result()
    refusal(crm)
    assert app.count("store_error") == 1


def test_a_settlement_that_finds_the_store_down_can_be_made_again(on_redis, cleanup):
    store = cleanup.enter_context(RedisServer(durable=True))
    app = on_redis(url=store.url, limiters={"model": "100/hour"})
    grant = Limiter("model").acquire(cost=90)
    store.kill()
    grant.settle(40)
    store.start()
    wait_until(lambda: grant.settle(40) or used(app.control) == {"model": [40]})
    grant.settle(40)
    assert used(app.control) == {"model": [40]}


def test_with_the_store_down_a_caller_may_run_unguarded(on_redis, redis_server):
    on_redis(limiters={"crm": "1/hour"}, on_store_error="run")
    crm = Limiter("crm")
    redis_server.kill()
    crm.acquire(1).settle(2)
    asyncio.run(crm.acquire_async())
    crm.pause("1s")
    redis_server.start()
    crm.acquire()
    refusal(crm)


@pytest.mark.parametrize("is_async", [False, True])
def test_travelling_a_whole_period_frees_the_quota_for_a_caller_as_for_a_message(start, is_async):
    guards, api = start(limiters={"api": "2/2s"}), Limiter("api")
    api.acquire(), api.acquire()
    guards.travel("2s")
    for _ in range(2):
        asyncio.run(api.acquire_async(timeout=0)) if is_async else api.acquire(timeout=0)
    refusal(api)
    guards.travel("1.9s")
    refusal(api)
