"""Who runs a waiting message: queues that are behind, busy and missing workers, and several pools and brokers."""

import threading
import time

import dramatiq
import pytest
from conftest import App, usual_middleware
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import SkipMessage
from support import wait_until
from support.servers import RedisServer

from dramatiq_guards import Limit


@pytest.fixture
def go(cleanup):
    """Jobs that wait for this end with the test."""
    yield (event := threading.Event())
    event.set()


def appending(ran, name="job", **options):
    return dramatiq.actor(lambda tag=None: ran.append(tag), actor_name=name, **options)


def send_in_order(app, actor, tags):
    for tag in tags:
        before = app.control.count()
        actor.send(tag)
        wait_until(lambda before=before: app.control.count() > before, interval=0.002)


def filler(go, ran=None, **options):
    """An unguarded job that sends itself again, so that its queue stays behind."""

    @dramatiq.actor(**options)
    def filler():
        time.sleep(0.02)
        if ran is not None:
            ran.append("filler")
        if not go.is_set():
            filler.send()

    return filler


@pytest.mark.parametrize("guard", [{"overlap_key": True}, {"rate_limit": "20/200ms"}])
def test_a_line_empties_before_its_backed_up_queue_has_gone_round_once(deploy, go, guard):
    app, ran = deploy(), []
    job, plain = appending(ran, max_retries=1, **guard), filler(go, ran)
    app.control.pause("@job")
    worker = app.work()
    send_in_order(app, job, range(60))
    worker.pause()
    for _ in range(1500):
        plain.send()
    app.control.resume("@job")
    worker.resume()
    wait_until(lambda: set(ran) >= set(range(60)))
    assert ran.count("filler") < 1500 and app.pickups.count("job") <= 120


@pytest.mark.parametrize("threads", [1, 4])
def test_line_and_queue_do_not_starve_each_other(deploy, go, threads):
    app, ran = deploy(), []
    job = dramatiq.actor(lambda: time.sleep(0.02) or ran.append("job"), actor_name="job", rate_limit="999/s")
    plain = filler(go, ran)
    app.control.pause("@job")
    app.work(threads)
    for _ in range(100):
        job.send()
    wait_until(lambda: app.control.count() == 100)
    for _ in range(200):
        plain.send()
    app.control.resume("@job")
    wait_until(lambda: ran.count("job") == 100)
    during = ran[ran.index("job") : len(ran) - ran[::-1].index("job")]
    assert during.count("filler") >= 10


def test_beyond_half_of_the_threads_the_better_priority_goes_first(on_redis, go):
    app, running = on_redis(), []

    def actor(name, **options):
        return dramatiq.actor(lambda tag=None: running.append(name) or go.wait(60), actor_name=name, **options)

    waiting, urgent = actor("waiting", rate_limit="999/s", priority=5), actor("urgent", priority=0)
    held = threading.Semaphore(0)
    blocker = dramatiq.actor(lambda: running.append("blocker") or held.acquire(timeout=60), actor_name="blocker")
    app.control.pause("@waiting")
    worker = app.work(threads=4)
    send_in_order(app, waiting, range(4))
    for _ in range(4):
        blocker.send()
    wait_until(lambda: len(running) == 4)
    for _ in range(4):
        urgent.send()
    wait_until(lambda: worker.work_queue.qsize() == 4)
    app.control.resume("@waiting")
    wait_until(lambda: worker.work_queue.line.first_due(list(worker.work_queue.line.priorities)) <= time.monotonic())
    for count in range(5, 9):
        held.release()
        wait_until(lambda count=count: len(running) == count)
    assert running[4:] == ["waiting", "waiting", "urgent", "urgent"]


def test_quota_is_not_kept_for_a_busy_pool(deploy, go):
    app, ran = deploy(limiters={"api": "10/200ms"}), []
    limits = ["api", Limit("999/s", by="{tenant}")]
    slow = dramatiq.actor(lambda tenant: go.wait(60), actor_name="slow", queue_name="slow", rate_limit=limits)
    quick = appending(ran, "quick", queue_name="quick", rate_limit="api")
    app.control.pause("api")
    app.work(threads=2, queues={"slow"})
    for tenant in range(200):
        slow.send(tenant)
    wait_until(lambda: app.control.count() == 200)
    app.work(queues={"quick"})
    for _ in range(50):
        quick.send()
    wait_until(lambda: app.control.count() == 250)
    app.control.resume("api")
    wait_until(lambda: len(ran) == 50)
    assert app.control.count() == 198


@pytest.mark.newest_only
def test_a_lock_keeps_its_order_for_a_busy_pool_and_passes_over_one_that_is_gone(deploy, go):
    app, ran = deploy(), []
    lock = {"overlap_key": "report", "overlap_shared": True}
    first, second = (appending(ran, name, queue_name=name, **lock) for name in ("first", "second"))
    blocker = dramatiq.actor(lambda: ran.append("busy") or go.wait(60), actor_name="blocker", queue_name="first")
    app.control.pause("report")
    busy_pool = app.work(threads=1, queues={"first"})
    app.work(queues={"second"})
    send_in_order(app, first, [1])
    send_in_order(app, second, [2])
    send_in_order(app, first, [3, 4, 5])
    send_in_order(app, second, [6])
    blocker.send()
    wait_until(lambda: ran)
    app.control.resume("report")
    # Longer than a pool may be silent.
    time.sleep(3.5)
    assert ran == ["busy"]
    app.control.pause("report")
    go.set()
    busy_pool.stop()
    app.control.resume("report")
    wait_until(lambda: ran == ["busy", 2, 6], timeout=20)
    app.work(queues={"first"})
    assert wait_until(lambda: ran[3:] if len(ran) == 7 else None) == [1, 3, 4, 5]


def test_an_idle_worker_runs_a_line_in_order_while_another_is_busy(deploy, go):
    app, ran = deploy(), []
    job = appending(ran, overlap_key=True)
    blocker = dramatiq.actor(lambda: ran.append("busy") or go.wait(60), actor_name="blocker")
    app.control.pause("@job")
    app.work(threads=1)
    send_in_order(app, job, range(30))
    blocker.send()
    wait_until(lambda: ran)
    other = deploy()
    appending(ran, overlap_key=True)
    other.work()
    app.control.resume("@job")
    assert wait_until(lambda: ran[1:] if len(ran) == 31 else None) == list(range(30))


def test_a_lock_with_a_rate_and_mixed_costs_takes_two_pickups_a_job(deploy):
    app, ran = deploy(), []
    limit = Limit("300/100ms", cost=lambda tag: 1 + tag % 7 * 4)
    job = appending(ran, overlap_key=lambda tag: tag % 3, rate_limit=limit, max_retries=1)
    for number in range(300):
        job.send(number)
    app.work()
    wait_until(lambda: len(ran) == 300)
    assert len(app.pickups) <= 600 and app.dead == []


def test_two_brokers_on_one_store_run_only_their_own_messages_and_share_the_quota(redis_server, cleanup):
    ran, apps = [], []
    for name in ("one", "two"):
        server = cleanup.enter_context(RedisServer())
        broker = RedisBroker(url=server.url, middleware=usual_middleware())
        apps.append(app := App(broker, cleanup, url=redis_server.url, waiting="store", limiters={"api": "4/hour"}))
        job = dramatiq.actor(lambda tag, name=name: ran.append((name, tag)), actor_name="job", rate_limit="api")
        app.control.pause("api")
        app.work()
        send_in_order(app, job, [name] * 3)
    apps[0].control.resume("api")
    wait_until(lambda: len(ran) == 4 and apps[0].control.count() == 2)
    assert all(name == tag for name, tag in ran)
    left = {name: 3 - ran.count((name, name)) for name in ("one", "two")}
    assert apps[0].control.purge() == left["one"]


def test_a_paused_worker_takes_nothing(deploy):
    app, ran = deploy(), []
    job = appending(ran, overlap_key=True)
    app.control.pause("@job")
    worker = app.work()
    send_in_order(app, job, range(3))
    worker.pause()
    app.control.resume("@job")
    wait_until(lambda: app.control.status()[0].reason)
    assert ran == []
    worker.resume()
    wait_until(lambda: ran == [0, 1, 2])


@pytest.mark.parametrize("halt", ["stop", "pause"])
def test_a_waiter_that_a_halting_worker_has_taken_returns_at_once(on_redis, go, halt):
    """The next waiter is taken with the acknowledgement, while its thread still has hooks to run."""
    app, ran, in_hook = on_redis(lease="1h"), [], threading.Event()

    class Slow(dramatiq.Middleware):
        def after_ack(self, broker, message):
            if ran:
                in_hook.set()
                go.wait(60)

    job = appending(ran, overlap_key=True, rate_limit="2/hour")
    app.broker.add_middleware(Slow())
    app.control.pause("@job", guard="lock")
    worker = app.work(threads=1)
    send_in_order(app, job, range(2))
    app.control.resume("@job", guard="lock")
    wait_until(lambda: in_hook.is_set() and not app.control.count())
    threading.Thread(target=getattr(worker, halt), daemon=True).start()
    other = on_redis(lease="1h")
    appending(ran, overlap_key=True, rate_limit="2/hour")
    other.work()
    wait_until(lambda: ran == [0, 1])
    go.set()


@pytest.mark.parametrize("lease", ["600ms", "1h"])
def test_a_thread_that_is_stuck_in_its_hooks_neither_holds_up_the_next_waiter_nor_runs_it_again(on_redis, go, lease):
    app, ran, in_hook = on_redis(lease=lease), [], threading.Event()

    class Stuck(dramatiq.Middleware):
        def after_ack(self, broker, message):
            if ran:
                in_hook.set()
                go.wait(60)

    job = appending(ran, overlap_key=True)
    app.broker.add_middleware(Stuck())
    app.control.pause("@job")
    worker = app.work(threads=1)
    send_in_order(app, job, range(2))
    app.control.resume("@job")
    wait_until(in_hook.is_set)
    other = on_redis(lease=lease)
    appending(ran, overlap_key=True)
    other.work()
    wait_until(lambda: ran == [0, 1])
    other.stop()
    go.set()
    worker.join()
    assert ran == [0, 1]


def test_a_taken_message_that_another_middleware_skips_spends_no_quota(deploy):
    app, ran, skipped = deploy(), [], []

    class Skips(dramatiq.Middleware):
        def before_process_message(self, broker, message):
            if message.args[0] in skipped:
                raise SkipMessage

    app.broker.add_middleware(Skips())
    job = appending(ran, rate_limit="1/hour", overlap_key=True)
    app.control.pause("@job")
    app.work()
    send_in_order(app, job, ["skipped", "skipped", "runs"])
    skipped.append("skipped")
    app.control.resume("@job")
    wait_until(lambda: ran == ["runs"])


def test_a_message_that_slow_middleware_holds_up_is_charged_when_it_really_starts(on_redis):
    app, starts = on_redis(), []

    class SlowOnce(dramatiq.Middleware):
        def before_process_message(self, broker, message):
            if len(app.pickups) == 4:
                time.sleep(0.5)

    app.broker.add_middleware(SlowOnce())
    job = dramatiq.actor(lambda tag: starts.append(time.monotonic()), actor_name="job", rate_limit="1/400ms")
    app.control.pause("@job")
    app.work()
    send_in_order(app, job, range(3))
    app.control.resume("@job")
    wait_until(lambda: len(starts) == 3)
    assert starts[1] - starts[0] >= 0.4 <= starts[2] - starts[1]


def test_a_taken_message_that_fails_for_good_reaches_the_dead_letters(deploy, redis_server):
    app = deploy()
    job = dramatiq.actor(lambda tag: 1 / 0, actor_name="job", overlap_key=True, max_retries=1)
    app.control.pause("@job")
    app.work()
    send_in_order(app, job, ["fails"])
    app.control.resume("@job")
    wait_until(lambda: app.dead)
    (letter_id,) = redis_server.client.zrange("dramatiq:default.XQ", 0, -1)
    assert dramatiq.Message.decode(redis_server.client.hget("dramatiq:default.XQ.msgs", letter_id)).args == ("fails",)
    app.broker.join("default", timeout=30_000)
    assert app.control.count() == 0


def test_a_message_that_ends_before_its_safety_copy_arrives_is_not_repeated_after_a_wipe(on_redis, redis_server, go):
    app, ran, acknowledged = on_redis(waiting="broker"), [], []

    class SlowCopies(dramatiq.Middleware):
        def before_enqueue(self, broker, message, delay):
            if delay:
                go.wait(60)

        def after_ack(self, broker, message):
            acknowledged.append(message)

    app.broker.add_middleware(SlowCopies())
    job = appending(ran, rate_limit="9/s")
    app.control.pause("@job")
    app.work()
    send_in_order(app, job, ["once"])
    app.control.resume("@job")
    wait_until(lambda: acknowledged)
    redis_server.client.delete(*redis_server.client.keys("{dramatiq-guards}*"))
    go.set()
    app.broker.join("default", timeout=30_000)
    assert ran == ["once"]
