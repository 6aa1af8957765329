"""Other people's middleware, beside the guards."""

import asyncio
import logging
import os
import time
from functools import partial
from pathlib import Path

import dramatiq
import dramatiq_abort
import flask
import flask_dramatiq
import pendulum
import periodiq
import pytest
from dramatiq.middleware import AsyncIO, Callbacks, GroupCallbacks, Retries, TimeLimit, group_callbacks
from dramatiq.rate_limits.backends import StubBackend
from dramatiq.results import ResultMissing
from dramatiq_abort.backends import StubBackend as AbortBackend
from dramatiq_workflow import WorkflowMiddleware
from dramatiq_workflow._barrier import AtMostOnceBarrier
from support import wait_until

from dramatiq_guards import DROP, Control, RateLimited, RetryAfter, ThrottlesExceptions, WithoutOverlapping, install
from dramatiq_guards.testing import GuardTester

HOUR, WEEK = 3_600_000, 7 * 86_400_000

#: Each way in which the guards take over an actor's exception.
TAKEN_OVER = [
    (ConnectionError(), {"exception_threshold": 5}),
    (KeyError(), {"exception_threshold": 5, "exception_delete_when": KeyError}),
    (RetryAfter("1h"), {}),
    (RetryAfter("1h"), {"rate_limit": "5/s"}),
]


@pytest.fixture
def tasks():
    """The extension of a Flask app, with the guards listed as the docs do."""
    middleware = [Callbacks(), Retries(), RateLimited(), WithoutOverlapping(), ThrottlesExceptions()]
    return flask_dramatiq.Dramatiq(flask.Flask("shop"), "dramatiq.brokers.stub:StubBroker", middleware=middleware)


@pytest.mark.parametrize(
    "error, options",
    [*TAKEN_OVER, (KeyError(), {"exception_threshold": 5, "exception_fail_when": KeyError})],
)
def test_flasks_teardown_gets_the_actors_exception(tasks, cleanup, error, options):
    torn_down = []
    tasks.app.teardown_appcontext(torn_down.append)

    @tasks.actor(**options)
    def charge():
        assert flask.current_app.name == "shop"
        raise error

    guards = cleanup.enter_context(GuardTester(tasks.broker))
    charge.send()
    guards.run_due()
    assert torn_down == [error]


def test_a_lock_lasts_until_flasks_teardown_has_committed(tasks, cleanup):
    account, errors = {"balance": 0}, [ConnectionError]

    @tasks.actor(overlap_key=True, exception_threshold=1)
    def deposit():
        if errors:
            raise errors.pop()
        flask.g.balance = account["balance"] + 1

    @tasks.app.teardown_appcontext
    def commit(error):
        if "balance" in flask.g:
            time.sleep(0.05)
            account["balance"] = flask.g.balance

    guards = cleanup.enter_context(GuardTester(tasks.broker))
    for _ in range(5):
        deposit.send()
    guards.travel("11min")
    assert account["balance"] == 5
    assert guards.kinds().count("circuit_closed") == 1


@pytest.mark.parametrize("error, options", TAKEN_OVER)
def test_callbacks_retries_and_results_see_no_failure_in_a_release(start, error, options):
    guards, heard, runs = start(), [], []
    dramatiq.actor(lambda *args: heard.append(args), actor_name="hear")

    @dramatiq.actor(on_failure="hear", on_success="hear", store_results=True, max_backoff=10**6, **options)
    def charge():
        runs.append(1)
        raise error

    message = charge.send()
    guards.run_due()
    is_dropped = "exception_delete_when" in options
    assert (heard, runs, guards.control.count()) == ([], [1], 0 if is_dropped else 1)
    assert not any(queue.unfinished_tasks for queue in guards.broker.queues.values())
    if is_dropped:
        assert message.get_result() is None
    else:
        with pytest.raises(ResultMissing):
            message.get_result()


@pytest.mark.parametrize("release", ["wait", "45s"])
def test_a_periodic_message_runs_however_long_it_has_waited(stub, start, release):
    stub.add_middleware(periodiq.PeriodiqMiddleware(skip_delay=30))
    guards, ran = start(), []
    options = {"periodic": periodiq.cron("* * * * *"), "rate_limit": "1/2min", "rate_limit_release": release}
    tick = dramatiq.actor(lambda: ran.append(1), actor_name="tick", **options)
    scheduler = periodiq.Scheduler([tick])
    scheduler.send_actors([tick], pendulum.now().subtract(minutes=1))
    guards.run_due()
    assert ran == [], "periodiq still discards a message that reaches the worker late"
    scheduler.send_actors([tick, tick], pendulum.now())
    guards.travel("3min")
    assert ran == [1, 1]


def test_a_lock_lasts_until_a_cancelled_coroutine_has_cleaned_up(on_redis):
    app, steps = on_redis(), []
    app.broker.add_middleware(AsyncIO())
    time_limit = next(each for each in app.broker.middleware if isinstance(each, TimeLimit))
    time_limit.manager.interval = 0.05

    @dramatiq.actor(overlap_key=True, min_backoff=10**7)
    async def export(name):
        steps.append(f"{name} starts")
        try:
            await asyncio.sleep(60 if name == "first" else 0)
        except asyncio.CancelledError:
            # Dramatiq waits for one second.
            await asyncio.sleep(1.5)
            steps.append(f"{name} has cleaned up")
            raise

    export.send_with_options(args=("first",), time_limit=200)
    app.work()
    wait_until(lambda: steps)
    # Time limits are enforced only from here, once the coroutine is sure to be running.
    time_limit.after_process_boot(app.broker)
    export.send("second")
    wait_until(lambda: len(steps) == 3)
    assert steps == ["first starts", "first has cleaned up", "second starts"]


def barrier_for(life):
    class Barrier(AtMostOnceBarrier):
        def __init__(self, backend, key, ttl=None):
            super().__init__(backend, key, ttl=life)

    return Barrier


def group_callbacks_for(life, monkeypatch):
    if dramatiq.__version__.startswith("1."):
        monkeypatch.setattr(group_callbacks, "GROUP_CALLBACK_BARRIER_TTL", life)
        return GroupCallbacks(StubBackend())
    return GroupCallbacks(StubBackend(), barrier_ttl=life)


def abortable(**settings):
    return dramatiq_abort.Abortable(backend=AbortBackend(), **settings)


@pytest.mark.parametrize(
    "middleware, options, words",
    [
        (lambda _: abortable(), {}, None),
        (lambda _: abortable(abort_ttl=120_000), {}, ["dramatiq-abort lasts 2m", "'job'", "abort_ttl to 604_800_000"]),
        (lambda _: abortable(abort_ttl=120_000), {"retry_until": "1h"}, ["abort_ttl to 3_600_000 (1h)"]),
        (lambda _: abortable(abort_ttl=120_000), {"retry_until": "1min"}, None),
        (lambda _: abortable(abort_ttl=120_000), {"abortable": False}, None),
        (lambda _: abortable(abort_ttl=120_000), {"rate_limit_release": DROP}, None),
        (lambda _: abortable(abort_ttl=WEEK), {}, None),
        (lambda _: WorkflowMiddleware(StubBackend()), {}, None),
        (
            lambda _: WorkflowMiddleware(StubBackend(), barrier_for(HOUR)),
            {},
            ["dramatiq-workflow lasts 1h", "barrier_type"],
        ),
        (lambda _: WorkflowMiddleware(StubBackend(), barrier_for(WEEK)), {}, None),
        (lambda _: GroupCallbacks(StubBackend()), {}, None),
        (partial(group_callbacks_for, HOUR), {}, ["GroupCallbacks lasts 1h", "barrier_ttl"]),
        (partial(group_callbacks_for, WEEK), {}, None),
    ],
)
def test_check_warns_of_middleware_that_forgets_a_waiting_message(stub, monkeypatch, middleware, options, words):
    stub.add_middleware(middleware(monkeypatch))
    install(stub)
    dramatiq.actor(lambda: None, actor_name="unguarded")
    dramatiq.actor(lambda: None, actor_name="job", rate_limit="1/hour", **options)
    assert [all(word in each for word in words) for each in Control(stub).check().warnings] == [True] * bool(words)


def test_a_worker_logs_the_warnings_of_check_at_boot(stub, caplog):
    install(stub)
    job = dramatiq.actor(lambda: None, actor_name="job", rate_limit="1/hour", max_retries=0)
    with GuardTester(stub) as guards:
        (warning,) = guards.control.check().warnings
        assert [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING] == [warning]
        job.send(), job.send()
        guards.run_due()
        (dead,) = stub.dead_letters
    assert "count_releases=False" in warning and "count_releases=False" in str(dead._exception)


OVERTAKEN = """
import threading, django
django.setup()
import dramatiq
from django_dramatiq.models import Task
from dramatiq_guards import Control, RetryAfter

broker, runs = dramatiq.get_broker(), []

class Overtaken(dramatiq.Middleware):
    "Holds up the hooks of the delivery that puts a message in line, until another thread has finished it."
    finished, acknowledged = threading.Event(), threading.Semaphore(0)

    def after_skip_message(self, broker, message):
        Control(broker).resume("billing")
        assert self.finished.wait(30)

    def after_process_message(self, broker, message, *, result=None, exception=None):
        if exception:
            assert self.finished.wait(30)

    def after_ack(self, broker, message):
        if runs[-1:] == ["done"]:
            self.finished.set()
        self.acknowledged.release()

@dramatiq.actor(rate_limit="billing")
def bill(refused):
    if refused and not runs:
        runs.append("refused")
        raise RetryAfter("1ms")
    runs.append("done")

broker.add_middleware(Overtaken())
for refused in (False, True):
    runs.clear(), Overtaken.finished.clear()
    if not refused:
        Control(broker).pause("billing")
    message = bill.send(refused)
    worker = dramatiq.Worker(broker, worker_threads=2, worker_timeout=20)
    worker.start()
    assert Overtaken.acknowledged.acquire(timeout=30) and Overtaken.acknowledged.acquire(timeout=30)
    worker.stop()
    print(Task.tasks.get(id=message.message_id).status)
"""


@pytest.mark.parametrize("waiting", ["store", "broker"])
def test_djangos_admin_shows_a_message_as_done_when_it_overtakes_its_own_release(fleet, waiting):
    variables = {"DRAMATIQ_GUARDS_LIMIT_BILLING": "100/s", "DRAMATIQ_GUARDS_WAITING": waiting}
    workers = fleet("", DJANGO_SETTINGS_MODULE="settings", **variables)
    workers.environment["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent.with_name("django_project"))
    assert workers.python("-m", "django", "migrate").returncode == 0
    done = workers.python("-c", OVERTAKEN)
    assert done.stdout.split() == ["done", "done"], done.stderr


WITH_A_DATABASE = """
import threading, django
django.setup()
import dramatiq
from django.db import connection
from django_dramatiq.models import Task
from dramatiq_guards import Control
from support import wait_until

broker, plan, ran = dramatiq.get_broker(), "1/hour", []

@dramatiq.actor(overlap_key=True, overlap_ordered=True)
def in_order(): ...

message = in_order.send()
Control(broker).purge(ids=message.message_id)
print(Task.tasks.get(id=message.message_id).status)

def look_up():
    global plan
    Task.tasks.count()
    if plan == "1/hour" and threading.current_thread().name.endswith("review"):
        # The database drops this thread's connection, and then the plan changes.
        connection.connection.close()
        plan = "100/hour"
        return "1/hour"
    return plan

job = dramatiq.actor(lambda: ran.append(1), actor_name="job", rate_limit=look_up)
job.send(), job.send()
worker = dramatiq.Worker(broker, worker_threads=1, worker_timeout=20)
worker.start()
wait_until(lambda: len(ran) == 2, timeout=20)
worker.stop()
"""


@pytest.mark.newest_only
def test_django_shows_a_purged_ordered_message_as_skipped_and_a_review_outlives_its_connection(fleet):
    workers = fleet("", DJANGO_SETTINGS_MODULE="settings", DRAMATIQ_GUARDS_LIMIT_BILLING="100/s")
    workers.environment["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent.with_name("django_project"))
    assert workers.python("-m", "django", "migrate").returncode == 0
    done = workers.python("-c", WITH_A_DATABASE)
    assert (done.stdout.split(), done.returncode) == (["skipped"], 0), done.stderr
