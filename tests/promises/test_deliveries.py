"""The end of a delivery: when its locks are freed, what goes on from it, and how its message comes back."""

import time

import dramatiq
import dramatiq_abort
import pytest
import redis
from dramatiq.middleware import CurrentMessage, GroupCallbacks, Retries, group_callbacks
from dramatiq.rate_limits.backends import RedisBackend, StubBackend
from dramatiq.results import Results
from dramatiq_abort.backends import RedisBackend as AbortBackend
from dramatiq_workflow import Chain, Group, Workflow, WorkflowMiddleware
from support import wait_until

from dramatiq_guards import DROP, WAIT, RetryAfter

DAY = 86_400_000


@pytest.fixture(autouse=True)
def default_life_of_groups(monkeypatch):
    """Dramatiq 1 keeps it in a global."""
    monkeypatch.setattr(group_callbacks, "GROUP_CALLBACK_BARRIER_TTL", DAY, raising=False)


def attempt():
    return CurrentMessage.get_current_message().options["attempts"]


def holders(control):
    return sum(row.holders or 0 for row in control.status())


class Watcher(dramatiq.Middleware):
    """Counts the holders of locks when it would commit, and when a worker sends a message."""

    control = None

    def __init__(self):
        self.at_commit, self.at_send = [], []

    def after_process_message(self, broker, message, *, result=None, exception=None):
        if message.actor_name == "job":
            self.at_commit.append(holders(self.control))

    def before_enqueue(self, broker, message, delay):
        if self.control:
            self.at_send.append(holders(self.control))


SENDS = {
    "a pipeline": lambda job, then: (job.message() | then.message()).run(),
    "a callback": lambda job, then: job.send_with_options(on_success="then"),
    "a group": lambda job, then: with_callback(dramatiq.group([job.message()]), then.message()).run(),
    "a workflow": lambda job, then: Workflow(Chain(job.message(), then.message())).run(),
    "a failure's callback": lambda job, then: job.send_with_options(args=(True,), on_failure="then", max_retries=0),
    "the last retry": lambda job, then: job.send_with_options(args=(True,), on_retry_exhausted="then", max_retries=0),
    "a retry": lambda job, then: job.send(True),
}


def with_callback(group, message):
    group.add_completion_callback(message)
    return group


@pytest.mark.parametrize("place", [0, 99], ids=["listed first", "listed last"])
@pytest.mark.parametrize("send", SENDS)
def test_a_lock_is_freed_after_all_middleware_and_before_anything_goes_on(stub, start, send, place):
    stub.add_middleware(GroupCallbacks(StubBackend()))
    stub.add_middleware(WorkflowMiddleware(StubBackend()))
    stub.middleware.insert(place, watcher := Watcher())
    guards = start()
    then = dramatiq.actor(lambda *results: None, actor_name="then")

    @dramatiq.actor(overlap_key=True)
    def job(fails=False):
        watcher.control = guards.control
        assert not fails

    SENDS[send](job, then)
    guards.run_due()
    assert (watcher.at_commit, watcher.at_send) == ([1], [0])


@pytest.mark.parametrize("error, options", [(OSError(), {"exception_threshold": 5}), (RetryAfter("1h"), {})])
def test_a_lock_lasts_until_middleware_has_rolled_back_a_released_message(stub, start, error, options):
    stub.add_middleware(watcher := Watcher(), before=Retries)
    guards = start()

    @dramatiq.actor(overlap_key=True, **options)
    def job():
        watcher.control = guards.control
        raise error

    job.send()
    guards.run_due()
    assert (watcher.at_commit, holders(guards.control), guards.control.count()) == ([1], 0, 1)


@pytest.mark.parametrize("asked_by", ["actor", "message", "middleware"])
def test_a_result_is_stored_after_the_commit_and_once_the_lock_is_free(stub, start, monkeypatch, asked_by):
    stub.middleware.insert(0, watcher := Watcher())
    guards, seen = start(), []
    watcher.control = guards.control
    results = next(each for each in stub.middleware if isinstance(each, Results))
    backend, results.store_results = results.backend, asked_by == "middleware"
    monkeypatch.setattr(backend, "store_result", lambda *_: seen.append((*watcher.at_commit, holders(guards.control))))
    options = {asked_by: {"store_results": True}}
    job = dramatiq.actor(lambda: "done", actor_name="job", overlap_key=True, **options.get("actor", {}))
    job.send_with_options(**options.get("message", {}))
    guards.run_due()
    assert seen == [(1, 0)]


@pytest.mark.parametrize("has_waited", [False, True])
@pytest.mark.parametrize("fails_in", ["enqueue", "do_enqueue"])
def test_a_retry_that_the_broker_refuses_once_still_comes_on_time(on_redis, monkeypatch, fails_in, has_waited):
    app, attempts, errors = on_redis(), [], []
    real = getattr(app.broker, fails_in)

    def flaky(*args, **keywords):
        if errors:
            raise errors.pop()
        return real(*args, **keywords)

    @dramatiq.actor(overlap_key=True, min_backoff=10, max_backoff=10)
    def job():
        attempts.append(attempt())
        if len(attempts) == 1:
            errors.append(redis.ConnectionError())
            raise OSError

    monkeypatch.setattr(app.broker, fails_in, flaky, raising=False)
    if has_waited:
        app.control.pause("job")
    job.send()
    app.work()
    if has_waited:
        wait_until(app.control.count)
        app.control.resume("job")
    wait_until(lambda: len(attempts) == 2, 10)
    assert attempts == [1 + has_waited, 2 + has_waited]


@pytest.mark.parametrize("changes", [{}, {"retries": 0}])
@pytest.mark.parametrize("budget", [{"max_retries": 2}, {"retry_until": "1min"}, {"max_exceptions": 2}], ids=str)
def test_dead_letters_that_are_enqueued_again_start_afresh(start, budget, changes):
    guards, runs, is_broken = start(), [], True

    @dramatiq.actor(rate_limit="1/s", min_backoff=20_000, max_backoff=20_000, **budget)
    def job(number):
        runs.append((number, attempt()))
        if is_broken or (number == 0 and attempt() == 1):
            raise OSError

    for number in range(3):
        job.send(number)
    guards.travel("5min")
    letters = sorted(guards.broker.dead_letters, key=lambda letter: letter.args)
    assert len(letters) == 3
    runs.clear()
    is_broken = False
    for letter in letters:
        guards.broker.enqueue(letter.copy(options=changes))
        guards.run_due()
    guards.travel("1min")
    assert runs == [(0, 1), (1, 2), (2, 2), (0, 2)]
    assert len(guards.broker.dead_letters) == 3


def test_an_unguarded_message_keeps_its_own_option_called_attempts(start):
    guards, seen = start(), []
    dramatiq.actor(lambda: seen.append(attempt()), actor_name="job").send_with_options(attempts=7)
    guards.run_due()
    assert seen == [7]


@pytest.mark.parametrize("policy", [DROP, lambda: DROP], ids=["constant", "callable"])
@pytest.mark.parametrize(
    "error, options",
    [(OSError(), {}), (OSError(), {"exception_threshold": 5}), (dramatiq.Retry(), {}), (RetryAfter("1s"), {})],
)
def test_a_retry_waits_for_a_quota_that_drops_new_messages(start, policy, error, options):
    guards, runs = start(), []

    @dramatiq.actor(rate_limit="1/10min", rate_limit_release=policy, **options)
    def job():
        runs.append(time.time())
        if len(runs) == 1:
            raise error

    job.send()
    guards.travel("5min")
    newcomer = job.send()
    guards.travel("6min")
    assert len(runs) == 2 and runs[1] - runs[0] >= 600
    assert [event.message_id for event in guards.events if event.kind == "dropped"] == [newcomer.message_id]


@pytest.mark.parametrize("policies", [["1h", "1h"], ["1h", WAIT], [WAIT, "1h"]], ids=str)
def test_an_operators_release_costs_no_attempt(start, policies):
    guards, attempts, policy = start(), [], policies[0]

    @dramatiq.actor(rate_limit="1/30min", rate_limit_release=lambda: policy, max_retries=1)
    def job():
        attempts.append(attempt())

    job.send(), job.send()
    guards.run_due()
    policy = policies[1]
    for _ in range(2):
        assert guards.control.release() == 1
        guards.run_due()
    guards.travel("61min")
    assert (attempts, guards.broker.dead_letters) == ([1, 2], [])


@pytest.mark.parametrize("is_added_late", [False, True])
def test_aborts_and_barriers_outlast_a_long_wait(on_redis, redis_server, is_added_late):
    app, client = on_redis(), redis_server.client
    abortable = dramatiq_abort.Abortable(backend=AbortBackend(client=client))
    neighbours = [abortable, *(kind(RedisBackend(client=client)) for kind in (GroupCallbacks, WorkflowMiddleware))]
    for each in () if is_added_late else neighbours:
        app.broker.add_middleware(each)
    job = dramatiq.actor(lambda: None, actor_name="job", rate_limit="2/day")
    for each in neighbours if is_added_late else ():
        app.broker.add_middleware(each)
    dramatiq_abort.abort(job.send_with_options(delay=DAY).message_id, middleware=abortable)
    with_callback(dramatiq.group([job.message(), job.message()]), job.message()).run()
    Workflow(Chain(Group(job.message(), job.message(), job.message()), job.message())).run()
    app.work()
    wait_until(lambda: app.control.count() >= 3)
    ours = (b"dramatiq:", b"{dramatiq-guards")
    lives = [client.pttl(key) for key in client.scan_iter() if not key.startswith(ours)]
    assert len(lives) >= 3 and min(lives) > 6 * DAY


def test_a_lock_is_freed_when_another_middleware_stops_the_acknowledgement(on_redis):
    class Refuses(dramatiq.Middleware):
        def before_ack(self, broker, message):
            if message.args == (0,):
                raise dramatiq.middleware.MiddlewareError

    app, ran = on_redis(), []
    app.broker.add_middleware(Refuses(), before=dramatiq.middleware.AgeLimit)
    job = dramatiq.actor(lambda number: ran.append(number), actor_name="job", overlap_key=True)
    app.work()
    job.send(0)
    wait_until(lambda: ran)
    job.send(1)
    wait_until(lambda: ran == [0, 1], 20)
