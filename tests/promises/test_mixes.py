"""The line where features meet: nothing deadlocks, starves, stalls or spins, and a start stays cheap."""

import threading
import time

import dramatiq
import pytest
from conftest import App, usual_middleware
from dramatiq.brokers.stub import StubBroker
from support import wait_until
from support.proxy import Proxy

from dramatiq_guards import DROP, PER_MESSAGE, Limit, Overlap, RetryAfter


def recorder(ran, name, **options):
    def run(label=None, tenant=None, locks=()):
        ran.append(label)

    return dramatiq.actor(run, actor_name=name, **options)


def send(guards, actor, *args, **options):
    actor.send_with_options(args=args, **options)
    guards.run_due()


def test_mixed_limits_on_two_locks_with_a_fair_key_all_run(start):
    guards, ran = start(), []
    locks = lambda locks: [Overlap(key, limit=limit) for key, limit in locks]  # noqa: E731
    job = recorder(ran, "job", overlap_key=locks, fair_key="{tenant}")
    guards.control.pause("@job", guard="lock")
    for label, tenant, wanted in [(0, 1, "D2"), (1, 1, "D2"), (2, 1, "D2 B1"), (3, 0, "B1 D1")]:
        send(guards, job, label, tenant, [(each[0], int(each[1])) for each in wanted.split()])
    guards.control.resume("@job", guard="lock")
    guards.travel("1min")
    assert sorted(ran) == [0, 1, 2, 3]


def test_a_message_that_needs_three_busy_limits_runs_within_three_periods(start):
    guards, ran = start(limiters=dict.fromkeys("abc", "1/min")), []
    busy = [recorder(ran, name, rate_limit=name) for name in "abc"]
    for actor in busy:
        send(guards, actor)
        guards.travel("19s")
    send(guards, recorder(ran, "needs_all", rate_limit=list("abc")), "all", wait_priority=-1)
    for actor in busy * 8:
        send(guards, actor)
    guards.travel("3min")
    assert "all" in ran


def test_a_tenant_that_waits_for_its_own_quota_leaves_a_shared_one_to_others(start):
    guards, ran = start(limiters={"own": Limit("1/hour", by="{tenant}"), "shared": "6/day"}), []
    actors = [recorder(ran, name, rate_limit=["own", "shared"]) for name in ("one", "other")]
    guards.control.pause("shared", "10s")
    for actor in actors * 4:
        send(guards, actor, "busy", "busy")
    # Its messages go back and forth between the two lines.
    for key in ("own:busy", "shared"):
        guards.travel("7s")
        guards.control.pause(key, "10s")
    guards.travel("1min")
    for number in range(4):
        send(guards, actors[0], "calm", f"calm {number}")
    assert ran == ["busy"] + ["calm"] * 4


@pytest.mark.newest_only
def test_a_limit_that_rises_for_one_waiter_picks_no_other_up(on_redis):
    app, ran, lucky = on_redis(), [], []
    job = recorder(ran, "job", rate_limit=lambda label: "100/hour" if label in lucky else "1/hour")
    for label in range(10):
        job.send(label)
    app.work(threads=1)
    wait_until(lambda: app.control.count() == 9)
    lucky.append(1)
    wait_until(lambda: 1 in ran)
    # A spin would have gone round many times by the end of these.
    plain = recorder([], "plain")
    for count in range(1, 21):
        plain.send()
        wait_until(lambda count=count: app.pickups.count("plain") == count)
    assert ran == [0, 1] and app.pickups.count("job") <= 20


class Counted(App):
    """An app whose store has nothing else to do, so that its commands can be counted."""

    def __init__(self, server, cleanup, **settings):
        broker, self.client = StubBroker(middleware=usual_middleware()), server.client
        self.client.flushall()
        super().__init__(broker, cleanup, **{"url": server.url, "waiting": "store"} | settings)

    def commands(self):
        return sum(each["calls"] for each in self.client.info("commandstats").values())

    def line_up(self, sends):
        """Puts the messages in line behind whatever is paused, and stops."""
        for actor, args in sends:
            actor.send(*args)
        self.work()
        wait_until(lambda: self.count("released") == len(sends), 120)
        self.stop()

    def commands_a_start(self, ran, starts):
        before = self.commands()
        self.work()
        wait_until(lambda: len(ran) >= starts, 120)
        count, commands = len(ran), self.commands() - before
        self.stop()
        return commands / count


def actors_on_a_limiter(ran, size):
    actors = [recorder(ran, f"job{n}", rate_limit="a", exception_threshold=5) for n in range(size)]
    return [(actors[n % size], ()) for n in range(200)]


def actors_on_a_lock(ran, size):
    options = {"overlap_key": "one", "overlap_shared": True, "rate_limit": "wide"}
    actors = [recorder(ran, f"job{n}", **options) for n in range(size)]
    return [(actors[n % size], ()) for n in range(200)]


def tenants_on_two_quotas(ran, size):
    job = recorder(ran, "job", rate_limit=["a", "b"], fair_key="{tenant}")
    return [(job, (n, n % (4 * size + 4))) for n in range(400)]


def circuits_on_two_quotas(ran, size):
    job = recorder(ran, "job", rate_limit=["a", "b"], exception_threshold=5, exception_key=PER_MESSAGE)
    return [(job, ())] * (70 + 10 * size)


@pytest.mark.newest_only
@pytest.mark.parametrize(
    "shape", [actors_on_a_limiter, actors_on_a_lock, tenants_on_two_quotas, circuits_on_two_quotas]
)
def test_a_start_costs_a_worker_about_the_same_at_any_size(redis_server, cleanup, shape):
    costs, limiters = [], {"a": "5/100ms", "b": "7/170ms", "wide": "1000/s"}
    for size in (1, 100):
        app, ran = Counted(redis_server, cleanup, limiters=limiters), []
        sends = shape(ran, size)
        app.control.pause("a"), app.control.pause("wide")
        app.line_up(sends)
        app.control.resume("a"), app.control.resume("wide")
        costs.append(app.commands_a_start(ran, 60))
    # Reviews and heartbeats count too, and a slow machine has more of them.
    assert costs[1] <= 2 * costs[0] + 50, costs


@pytest.mark.newest_only
def test_many_locks_with_a_fair_key_cost_in_proportion(redis_server, cleanup):
    costs = []
    for count in (10, 100):
        app, ran = Counted(redis_server, cleanup), []
        job = recorder(ran, "job", overlap_key=lambda locks: list(range(locks)), fair_key="{tenant}")
        app.control.pause("@job", guard="lock")
        app.line_up([(job, (n, n % 3, count)) for n in range(9)])
        app.control.resume("@job", guard="lock")
        costs.append(app.commands_a_start(ran, 9))
    assert costs[1] <= 15 * costs[0], costs


@pytest.mark.newest_only
def test_waiters_behind_another_actors_cost_nothing_while_nothing_can_run(redis_server, cleanup):
    app, ran = Counted(redis_server, cleanup), []
    locked = {"overlap_key": "{label}", "overlap_shared": True}
    first, second = recorder(ran, "first", rate_limit="1/hour", **locked), recorder(ran, "second", **locked)
    app.work()
    for actor, labels, waiting in ((first, range(501), 500), (second, set(range(501)), 1000)):
        for label in labels:
            actor.send(label)
        wait_until(lambda waiting=waiting: app.count("released") >= waiting)
    before, began = app.commands(), time.monotonic()
    beats = lambda: app.client.info("commandstats")["cmdstat_evalsha"]["calls"]  # noqa: E731
    enough = beats() + 8
    wait_until(lambda: beats() >= enough and time.monotonic() - began > 3, interval=0.2)
    assert (app.commands() - before) / (time.monotonic() - began) < 100


def test_a_far_store_serves_many_threads_in_one_round_trip(redis_server, cleanup):
    proxy = cleanup.enter_context(Proxy(redis_server.port))
    app, ran = Counted(redis_server, cleanup, url=proxy.url), []
    job = recorder(ran, "job", rate_limit="1000/s")
    app.control.pause("@job")
    app.line_up([(job, ())] * 300)
    app.control.resume("@job")
    proxy.delay_of_reply, before = lambda reply: 0.02, len(proxy.requests)
    app.work(threads=32)
    wait_until(lambda: len(ran) == 300)
    assert sum(b'"priorities"' in request for request in proxy.requests[before:]) < 200


@pytest.mark.newest_only
def test_a_review_reaches_many_lines_of_large_messages_in_one_round(on_redis):
    app, ran, plan = on_redis(), [], ["1/hour"]
    job = recorder(ran, "job", rate_limit=lambda tenant: Limit(plan[0], by="{tenant}"))
    for number in range(600):
        job.send(number, number % 300, "x" * 100_000)
    app.work()
    wait_until(lambda: app.control.count() == 300, 60)
    plan[0] = "2/hour"
    # At one script a second, this would take a minute.
    wait_until(lambda: len(ran) == 600, 35)


def test_a_lock_for_ten_keeps_one_place_for_a_busy_pool(on_redis):
    app, holders, go = on_redis(), [], threading.Event()
    locked = {"overlap_key": "wide", "overlap_shared": True, "overlap_limit": 10}
    hold = lambda: holders.append(1) or go.wait(60)  # noqa: E731
    busy, free = (dramatiq.actor(hold, actor_name=name, queue_name=name, **locked) for name in ("busy", "free"))
    app.control.pause("wide")
    app.work(threads=1, queues={"busy"})
    busy.send()
    wait_until(lambda: app.control.count() == 1)
    dramatiq.actor(lambda: go.wait(60), actor_name="long", queue_name="busy").send()
    app.work(threads=12, queues={"free"})
    for _ in range(12):
        free.send()
    wait_until(lambda: app.control.count() == 13 and "long" in app.pickups)
    app.control.resume("wide")
    wait_until(lambda: len(holders) >= 9, 10)
    assert app.control.count() == 4
    go.set()


def test_pausing_one_tenant_leaves_their_lock_to_the_others(start):
    guards, ran = start(limiters={"api": Limit("100/min", by="{tenant}")}), []
    job = recorder(ran, "job", overlap_key=True, rate_limit="api")
    guards.control.pause("api:paused")
    for number, tenant in enumerate(["paused", "other", "paused", "other"]):
        send(guards, job, number, tenant)
    assert ran == [1, 3]
    guards.control.resume("api:paused")
    guards.run_due()
    assert ran == [1, 3, 0, 2]


def test_a_pause_also_moves_aside_the_waiters_that_were_there_before_it(start):
    guards, ran = start(limiters={"api": Limit("1/hour", by="{tenant}")}), []
    job = recorder(ran, "job", overlap_key=lambda locks: locks, rate_limit="api")
    for number, tenant, lock in [(0, "a", "x"), (1, "a", "x"), (2, "a", "y"), (3, "b", "x"), (4, "c", "y")]:
        send(guards, job, number, tenant, lock)
    assert ran == [0]
    guards.control.pause("api:a")
    guards.run_due()
    assert sorted(ran) == [0, 3, 4]


@pytest.mark.parametrize(
    "options",
    [
        {"rate_limit": "9/s", "rate_limit_release": DROP},
        {"rate_limit": "9/s", "rate_limit_release": "1s", "max_retries": 1},
        {"rate_limit": "9/s", "max_retries": 0},
        {"overlap_key": True, "overlap_release": DROP},
        {"overlap_key": True, "overlap_release": lambda: DROP},
        {"exception_threshold": 3, "exception_backoff": "1s", "max_retries": 0},
    ],
)
def test_an_operators_pause_holds_every_message_at_no_cost(start, options):
    guards, attempts = start(), []

    @dramatiq.actor(**options)
    def job():
        attempts.append(dramatiq.middleware.CurrentMessage.get_current_message().options["attempts"])

    guards.control.pause("@job", "1h")
    for _ in range(3):
        send(guards, job)
    guards.travel("30min")
    assert (attempts, guards.control.count()) == ([], 3)
    guards.travel("31min")
    assert (attempts, guards.broker.dead_letters, guards.kinds()) == ([1, 1, 1], [], [])


def test_a_flood_with_a_fair_key_and_no_guard_shares_the_threads(anywhere):
    app, ran, go = anywhere(), [], threading.Event()

    @dramatiq.actor(fair_key="{tenant}", max_retries=0)
    def job(tenant):
        go.wait(60)
        ran.append((tenant, dramatiq.middleware.CurrentMessage.get_current_message().options["attempts"]))

    for tenant in ["flood"] * 200 + ["other"]:
        job.send(tenant)
    app.work(threads=4)
    wait_until(lambda: app.control.count() >= 193 and app.control.count(args={"tenant": "other"}))
    go.set()
    wait_until(lambda: len(ran) == 201)
    assert ran.index(("other", 1)) < 16 and ran.count(("flood", 1)) == 200
    assert (len(app.pickups), app.events) == (201, [])


def test_a_backlog_joins_its_line_with_its_events_and_without_its_hooks(anywhere):
    app, attempts = anywhere(), []

    @dramatiq.actor(rate_limit="500/s")
    def job():
        attempts.append(dramatiq.middleware.CurrentMessage.get_current_message().options["attempts"])

    app.control.pause("@job")
    app.work()
    job.send()
    wait_until(lambda: app.count("released") == 1)
    for _ in range(99):
        job.send()
    wait_until(lambda: app.count("released") == app.count("limit_exceeded") == 100)
    assert len(app.pickups) == 1
    app.control.resume("@job")
    wait_until(lambda: len(attempts) == 100)
    assert set(attempts) == {2}


@pytest.mark.newest_only
def test_a_job_that_keeps_killing_its_worker_is_held_back_and_spends_attempts(fleet):
    workers = fleet(
        """
        broker = make_broker(lease="1s")

        @dramatiq.actor(overlap_key=True)
        def job(number):
            with span(number=number):
                if number == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
        """
    )
    workers.run("Control(broker).pause('@job'); job.send(0)")
    group = workers.start(1, 2)
    workers.wait_for("released")
    workers.run("job.send(1)")
    workers.wait_for("released", 2)
    workers.run("Control(broker).resume('@job')")
    for deaths in (1, 2, 3):
        # Dramatiq's main process may not end by itself, if its worker dies before it has said that it is up.
        wait_until(lambda deaths=deaths: [each["number"] for each in workers.records("start")].count(0) == deaths)
        workers.kill(group)
        group = workers.start(1, 2, wait=False)
    assert [run["number"] for run in workers.wait_for("run", timeout=20)] == [1]
    assert "died or stalled 3 times" in workers.log
    assert [each["attempt"] for each in workers.wait_for("released", 3)] == [1, 1, 2]


@pytest.mark.parametrize("cause", ["is spent", "was paused", "lacks the actor"])
def test_a_long_stop_is_logged_once_and_has_an_event(on_redis, caplog, cause):
    def run():
        if cause == "was paused":
            raise RetryAfter("1 day")

    app = on_redis()
    job = dramatiq.actor(run, actor_name="job", rate_limit="1/day" if cause == "is spent" else "9/s")
    if cause == "lacks the actor":
        app.control.pause("@job")
    for _ in range(5):
        job.send()
    app.work()
    wait_until(lambda: app.control.count() >= 4)
    if cause == "lacks the actor":
        app.stop()
        app = on_redis()
        dramatiq.actor(run, actor_name="renamed")
        app.work()
    wait_until(lambda: app.count("stopped"))
    app.stop()
    warnings = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert len(warnings) == app.count("stopped") == 1 and cause in warnings[0]
