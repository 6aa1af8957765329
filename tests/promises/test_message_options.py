"""Options for one message: the sender checks and encodes them, and the worker obeys them."""

from datetime import datetime, timedelta, timezone
from uuid import UUID

import dramatiq
import pytest
from dramatiq.middleware import GroupCallbacks
from dramatiq.rate_limits.backends import StubBackend
from support import wait_until

from dramatiq_guards import DROP, PER_MESSAGE, WAIT, Backoff, ConfigurationError, Jitter, Limit, install
from dramatiq_guards._config.message_options import decoded, encodable
from dramatiq_guards._config.policies import policy


def declare(ran, **options):
    return dramatiq.actor(lambda tag=None, *results: ran.append(tag), actor_name="job", **options)


def as_third_step(job, options):
    (job.message() | job.message() | job.message_with_options(**options)).run()


def as_group_callback(job, options):
    job.broker.add_middleware(GroupCallbacks(StubBackend()))
    group = dramatiq.group([job.message() | job.message()])
    group.add_completion_callback(job.message_with_options(**options))
    group.run()


def plainly(job, options):
    job.send_with_options(**options)


WAYS = [plainly, as_third_step, as_group_callback]


@pytest.mark.parametrize("send", WAYS)
@pytest.mark.parametrize(
    "options, words",
    [
        ({"overlap_kye": "k"}, "Did you mean 'overlap_key'"),
        ({"rateLimit": "1/s"}, "Did you mean 'rate_limit'"),
        ({"rate_limits": "1/s"}, "Did you mean 'rate_limit'"),
        ({"retry_untill": "1h"}, "Did you mean 'retry_until'"),
        ({"overlap_limit": 2}, "Put it on the actor"),
        ({"count_releases": False}, "Put it on the actor"),
        ({"rate_limit": "100"}, "rate_limit of a message.*100/min"),
        ({"rate_limit": {"rate": "1/s", "bye": "k"}}, "a Limit"),
        ({"rate_limit": Limit("1/s", by=lambda: 1)}, "callable"),
        ({"rate_limit": Limit("1/s", cost=2)}, "never fits"),
        ({"rate_limit_release": "soon"}, "WAIT"),
        ({"overlap_release": lambda: DROP}, "callable"),
        ({"overlap_key": 1.5}, "overlap_key"),
        ({"overlap_key": DROP}, "overlap_key"),
        ({"overlap_key": PER_MESSAGE}, "overlap_key"),
        ({"retry_until": "600"}, "no unit"),
        ({"retry_until": timedelta(seconds=-1)}, "between"),
        ({"retry_until": datetime(2030, 1, 1)}, "time zone"),
    ],
)
def test_the_sender_refuses_a_mistake_and_sends_nothing(stub, send, options, words):
    install(stub)
    with pytest.raises(ConfigurationError, match=words):
        send(declare([]), options)
    assert stub.queues["default"].empty()


@pytest.mark.parametrize("guard", [{}, {"overlap_key": True}])
@pytest.mark.parametrize("mistake", [{"overlap_kye": "a"}, {"rate_limit": "5/fortnite"}])
def test_a_send_from_inside_an_actor_is_refused_too(start, guard, mistake):
    guards, ran = start(), []
    job = declare(ran)
    dramatiq.actor(lambda: job.send_with_options(**mistake), actor_name="sender", max_retries=0, **guard).send()
    guards.run_due()
    assert [(each.actor_name, type(each._exception)) for each in guards.broker.dead_letters] == [
        ("sender", ConfigurationError)
    ]
    assert ran == []


@pytest.mark.parametrize("written", ["jitter(1M, 2M)", "Jitter(1s, 2M)", "backoff(5M)", "BACKOFF('5M', rate=3)"])
def test_a_lone_m_is_refused_inside_a_policy(stub, written):
    install(stub)
    with pytest.raises(ConfigurationError, match="minutes or months"):
        declare([]).send_with_options(rate_limit="1/s", rate_limit_release=written)
    assert repr(policy(written.upper().replace("M", "MIN"))) == repr(policy(written.lower()))


def test_other_options_pass_untouched(stub):
    install(stub)
    dramatiqs = "broker_priority eta max_age max_retries redis_message_id requeue_timestamp retry_when traceback"
    users = "rate_limit_group rate_limit_reason retry_count exception exception_type tenant_key overlap max_executions"
    options = dict.fromkeys(f"{dramatiqs} {users}".split(), 1) | {"overlap_limit": None, "rate_limit": None}
    assert declare([]).send_with_options(**options).options == options


def test_a_near_miss_passes_once_a_middleware_declares_it(stub):
    install(stub)
    job = declare([])
    with pytest.raises(ConfigurationError, match="actor_options"):
        job.send_with_options(rate_limiter="mine")
    stub.add_middleware(type("Mine", (dramatiq.Middleware,), {"actor_options": {"rate_limiter"}})())
    assert job.send_with_options(rate_limiter="mine").options == {"rate_limiter": "mine"}


@pytest.mark.parametrize("send", WAYS)
def test_rich_values_reach_the_worker(start, send):
    guards, ran = start(), []
    job = declare(ran, exception_threshold=5)
    options = {
        "args": ("limited",),
        "rate_limit": [Limit("1/hour", by=UUID(int=1))],
        "rate_limit_release": WAIT,
        "overlap_key": UUID(int=2),
        "overlap_release": Jitter("1s", "2s"),
        "exception_key": PER_MESSAGE,
    }
    send(job, options | {"retry_until": timedelta(days=1)})
    guards.run_due()
    job.send_with_options(**options, retry_until=datetime.now(timezone.utc) + timedelta(days=1))
    guards.run_due()
    assert ran.count("limited") == 1
    guards.travel("61m")
    assert ran.count("limited") == 2


def test_a_pipeline_can_run_twice(start):
    guards, ran = start(), []
    job = declare(ran)
    pipeline = job.message(1) | job.message_with_options(args=(2,), rate_limit=Limit("1/hour", by="{literal}"))
    pipeline.run().run()
    guards.run_due()
    assert sorted(ran) == [1, 1, 2]


@pytest.mark.parametrize("option", ["rate_limit_release", "overlap_release"])
@pytest.mark.parametrize(
    "release, delay",
    [
        (DROP, None),
        ("Drop", None),
        (timedelta(minutes=2), 120_000),
        (120_000, 120_000),
        ("2 min", 120_000),
        (Jitter("1h1m1s", "1h1m1s"), 3_661_000),
        (Backoff("2m"), 120_000),
    ],
)
def test_a_release_policy_for_one_message(start, option, release, delay):
    guards = start()

    @dramatiq.actor(**{"rate_limit": "1/day"} if option == "rate_limit_release" else {"overlap_key": True})
    def job(first):
        if first:
            job.send_with_options(args=(False,), **{option: release})
            wait_until(outcomes)

    def outcomes():
        return [(event.kind, event.delay) for event in guards.events if event.kind in ("dropped", "released")]

    job.send(True)
    guards.run_due()
    assert outcomes() == [("released" if delay else "dropped", delay)]


def test_a_message_can_wait_where_its_actor_drops(start):
    guards, ran = start(), []
    job = declare(ran, rate_limit="1/hour", rate_limit_release=DROP)
    job.send("first")
    guards.run_due()
    job.send("dropped")
    job.send_with_options(args=("kept",), rate_limit_release=WAIT)
    guards.run_due()
    guards.travel("3h")
    assert ran == ["first", "kept"]


@pytest.mark.parametrize("original", [Jitter(1, 3_661_001), Backoff(3_661_001, rate=1.2345678)])
def test_a_policy_travels_exactly(original):
    assert vars(policy(encodable(original))) == vars(original)


@pytest.mark.parametrize("cost, weighted", [(None, False), (1, True), (2, True)])
def test_a_limit_remembers_whether_it_was_given_a_cost(cost, weighted):
    limit = decoded("rate_limit", encodable(Limit("5/s", cost=cost)))
    assert (limit.cost, limit.weighted) == (cost or 1, weighted)


def test_a_worker_never_refuses_what_a_sender_without_guards_sent(anywhere):
    app, ran = anywhere(), []

    @dramatiq.actor(rate_limit="1/50ms", min_backoff=1, max_backoff=1)
    def job(tag, *results):
        ran.append(tag)
        if tag == "retried" and ran.count(tag) == 1:
            raise OSError

    def message(tag):
        return job.message_with_options(args=(tag,), overlap_kye="k", overlap_limit=2)

    middleware, app.broker.middleware = app.broker.middleware, []
    app.broker.enqueue(message("delayed"), delay=1)
    app.broker.enqueue(message("retried"))
    (message("first") | message("second")).run()
    app.broker.middleware = middleware
    app.work()
    wait_until(lambda: sorted(ran) == ["delayed", "first", "retried", "retried", "second"])
    assert app.dead == []
