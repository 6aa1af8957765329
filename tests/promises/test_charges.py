"""What follows a start: settling by unit, which limits a 429 pauses, refunds and late charges."""

import asyncio
import contextvars
import time
from concurrent.futures import ThreadPoolExecutor

import dramatiq
import pytest
from dramatiq.middleware import AsyncIO
from support import wait_until
from support.proxy import Proxy

from dramatiq_guards import ConfigurationError, Limit, Limiter, RetryAfter, settle


def used(guards):
    return {row.key: sorted(quota.used for quota in row.quotas) for row in guards.control.status()}


def run(guards, function, *arguments, **options):
    dramatiq.actor(function, actor_name="job", **options).send(*arguments)
    guards.run_due()


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize(
    "costs", [{"tokens": 6000, "cents": 3}, {"Token": 6000, "cent": 3}, {"cost": 3, "tokens": 6000}]
)
def test_each_unit_is_settled_by_itself(start, caplog, costs):
    guards = start(
        limiters={"llm": [Limit("30k tokens/min", cost=9000), Limit("500/day", cost=5, unit=" Cents"), "9/s"]}
    )
    run(guards, lambda: settle(**costs), rate_limit="llm")
    assert used(guards) == {"llm": [1, 3, 6000]}
    Limiter("llm").acquire().settle(**costs)
    assert used(guards) == {"llm": [2, 6, 12_000]} and not errors(caplog)


def test_a_unit_lasts_through_a_variable_and_in_a_messages_own_limit(start, monkeypatch):
    monkeypatch.setenv("DRAMATIQ_GUARDS_LIMIT_LLM", "9000/min")
    guards = start(limiters={"llm": "500 requests/s; 30k input tokens/min"})
    job = dramatiq.actor(lambda: settle(input_tokens=70), actor_name="job", rate_limit="llm")
    job.send()
    job.send_with_options(rate_limit=Limit("100/min", unit="input-tokens"))
    guards.run_due()
    assert used(guards) == {"llm": [1, 70], "@job": [70]}


@pytest.mark.parametrize(
    "limits, estimates",
    [
        (lambda: [Limit("30,000/min", cost=9000), Limit("500/day", cost=5)], [10, 18_000]),
        (lambda: [Limit("30k tokens/min", cost=1), Limit("500 credits/day", cost=1)], [2, 2]),
    ],
)
def test_a_bare_cost_changes_nothing_on_limits_that_count_different_things(start, caplog, limits, estimates):
    guards = start()
    job = dramatiq.actor(lambda: settle(6000), actor_name="job", rate_limit=limits())
    job.send(), job.send()
    guards.run_due()
    assert used(guards) == {"@job": estimates}
    (error,) = errors(caplog)
    assert "settle(tokens=" in error


def test_acquire_refuses_one_cost_for_two_units(start):
    guards = start(limiters={"llm": [Limit("30k tokens/min", cost=1), Limit("9000 credits/day", cost=1)]})
    with pytest.raises(ConfigurationError, match="cannot stand for credits and tokens"):
        Limiter("llm").acquire(cost=6000)
    assert used(guards) == {}


def test_an_unknown_unit_is_logged_and_the_others_are_settled(start, caplog):
    guards = start()
    limits = [Limit("30k tokens/min", cost=900), Limit("500 cents/day", cost=5)]
    run(guards, lambda: settle(tokns=600, cents=3), rate_limit=limits)
    assert used(guards) == {"@job": [3, 900]} and "Did you mean 'tokens'" in caplog.text


@pytest.mark.parametrize(
    "mistake, fix",
    [
        (lambda: Limit("5/s", unit=5), "use a word"),
        (lambda: Limit("5/s", unit="cost"), "use a word"),
        (lambda: Limit("5 tokens/s", unit="cents"), "its rate counts tokens"),
        (lambda: settle(tokens="many"), "tokens is 'many'"),
        (lambda: settle(), "cost given to settle"),
        (lambda: RetryAfter("1s", limiter=5), "a name is text"),
        (lambda: RetryAfter("1s", refund="perhaps"), "true or false"),
    ],
)
def test_a_mistake_is_explained(mistake, fix):
    with pytest.raises(ConfigurationError, match=fix):
        mistake()


LIMITERS = {"a": "100/min", "b": "100/min", "budget": Limit("100/day", by="{tenant}"), "outer": ["a"]}


@pytest.mark.parametrize(
    "limits, wait, keywords, paused",
    [
        (["a", "budget"], "10min", {}, ["a"]),
        (["a", "budget"], "2h", {}, ["budget:7"]),
        (["budget"], "10min", {}, ["budget:7"]),
        (["a", "b", "budget"], "10min", {}, ["a", "b"]),
        (["a", "b", "budget"], "2h", {"limiter": "B"}, ["b"]),
        (["a", "budget"], "10min", {"limiter": "budget"}, ["budget:7"]),
        (["outer", "b"], "10min", {"limiter": "outer"}, ["a"]),
        (["a"], "10min", {"limiter": "b"}, []),
    ],
)
def test_what_a_refusal_pauses(start, caplog, limits, wait, keywords, paused):
    guards, tries = start(limiters=LIMITERS), []

    def call(tenant):
        tries.append(tenant)
        if len(tries) == 1:
            raise RetryAfter(wait, **keywords)

    run(guards, call, 7, rate_limit=limits)
    assert sorted(row.key for row in guards.control.status() if row.paused) == paused
    assert len(errors(caplog)) == (not paused) and len(tries) == 1
    guards.travel(wait)
    assert len(tries) == 2


@pytest.mark.parametrize("refund, left", [(False, [1, 70]), (True, [0, 0])])
def test_a_refused_call_can_give_back_its_costs(start, refund, left):
    guards = start()

    def call():
        settle(70)
        raise RetryAfter.from_headers({"Retry-After": "5"}, refund=refund)

    run(guards, call, rate_limit=["5/min", Limit("500/day", cost=100)])
    assert used(guards) == {"@job": left}


def inheriting():
    """Gives a new thread its maker's variables, as free-threaded Python does."""
    for variable, value in inheriting.context.items():
        variable.set(value)


@pytest.mark.parametrize("inherits", [False, True])
def test_settle_on_a_shared_thread_says_that_it_cannot_tell_the_message(start, cleanup, caplog, inherits):
    guards, pool = start(), cleanup.enter_context(ThreadPoolExecutor(1, initializer=inheriting if inherits else None))

    def call(tenant):
        inheriting.context = contextvars.copy_context()
        pool.submit(settle if tenant == "second" else int, 50).result()

    job = dramatiq.actor(call, rate_limit=Limit("100/day", by="{tenant}", cost=10))
    for tenant in ("first", "second"):
        job.send(tenant)
        guards.run_due()
    assert used(guards) == {"@call:first": [10], "@call:second": [10]}
    (error,) = errors(caplog)
    assert "copy_context" in error


def test_settle_works_on_a_thread_that_is_given_the_context(stub, start, caplog):
    stub.add_middleware(AsyncIO())
    guards = start()

    async def call():
        await asyncio.to_thread(settle, 50)

    run(guards, call, rate_limit=Limit("100/day", cost=10))
    dramatiq.actor(lambda: settle(1), actor_name="unguarded").send()
    guards.run_due()
    settle(1)
    assert used(guards) == {"@job": [50]} and not errors(caplog)


def test_late_charges_go_together(on_redis, redis_server, cleanup):
    proxy, ran = cleanup.enter_context(Proxy(redis_server.port)), []
    proxy.delay_of_reply = lambda reply: 0.02
    app = on_redis(url=proxy.url, waiting="store")
    job = dramatiq.actor(lambda: ran.append(1), actor_name="job", rate_limit="2000/s")
    for _ in range(400):
        job.send()
    app.work(threads=32)
    wait_until(lambda: len(ran) == 400)

    def late_requests():
        return sum(b'"refund"' in request for request in proxy.requests)

    before = late_requests()
    time.sleep(1)
    assert before and late_requests() - before <= 3
