"""``observe()``: starts stay within what a service says is left."""

import heapq
import itertools
import math
import random

import dramatiq
import pytest
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import AsyncIO
from support import wait_until
from support.clocks import SteppedRedis
from support.service import ServiceQuota

from dramatiq_guards import ConfigurationError, Limit, Limiter, LimitExceeded, install, observe

PERIOD, CALLS_A_PERIOD, IN_FLIGHT = 20, 100, 16


def says(left, reset="10m", unit="requests", **more):
    facts = {"remaining": left, "reset": reset} | more
    return {f"x-ratelimit-{name}-{unit}": str(value) for name, value in facts.items()}


def room(limiter, cost=None):
    """Takes all that there is now, and returns how many calls that was."""
    for count in itertools.count():
        try:
            limiter.acquire(cost, timeout=0)
        except LimitExceeded:
            return count


@pytest.mark.parametrize("is_async", [False, True])
def test_messages_stay_within_what_is_left_until_the_reset(stub, start, is_async):
    stub.add_middleware(AsyncIO())
    guards, ran = start(), []

    def call(number):
        ran.append(number)
        observe(says(2) if number == 0 else {"Server": "says nothing"})

    async def call_async(number):
        call(number)

    job = dramatiq.actor(call_async if is_async else call, rate_limit="100/min")
    for number in range(6):
        job.send(number)
        guards.run_due()
    guards.travel("9min")
    assert ran == [0, 1, 2]
    guards.travel("1min")
    assert sorted(ran) == list(range(6))


@pytest.mark.parametrize("burst", [None, 50])
@pytest.mark.parametrize("answered, left", [(0, 3), (1, 4), (2, 5)])
def test_the_starts_that_began_later_count_against_it(start, burst, answered, left):
    start(limiters={"api": Limit("100/min", burst=burst)})
    grants = [Limiter("api").acquire() for _ in range(3)]
    grants[answered].observe(says(5))
    assert room(Limiter("api")) == left


def test_it_never_allows_more_than_the_code(start):
    start(limiters={"api": "3/min"})
    Limiter("api").acquire().observe(says(500))
    assert room(Limiter("api")) == 2


@pytest.mark.parametrize("older, newer", [(0, 4), (50, 4)])
def test_an_older_response_is_ignored(start, older, newer):
    start(limiters={"api": "100/min"})
    first, second = Limiter("api").acquire(), Limiter("api").acquire()
    second.observe(says(newer))
    first.observe(says(older))
    assert room(Limiter("api")) == newer


def test_a_newer_response_lets_waiting_messages_start(start):
    guards, ran = start(limiters={"api": "100/min"}), []
    first, second = Limiter("api").acquire(), Limiter("api").acquire()
    first.observe(says(0))
    dramatiq.actor(lambda: ran.append(1), actor_name="job", rate_limit="api").send()
    guards.run_due()
    assert not ran
    second.observe(says(9))
    guards.run_due()
    assert ran


def test_it_outlasts_the_window_in_the_code_and_a_reset_gives_only_the_services_limit(start):
    guards = start(limiters={"api": "100/s"})
    Limiter("api").acquire().observe(says(3, limit=5))
    Limiter("api").acquire()
    guards.travel("5min")
    assert room(Limiter("api")) == 2
    guards.travel("5min")
    assert room(Limiter("api")) == 5
    guards.travel("11min")
    assert room(Limiter("api")) == 100


def test_each_of_several_quotas_holds(start):
    guards = start(limiters={"api": "100/s"})
    Limiter("api").acquire().observe({"X-RateLimit-Remaining": "1, 3", "X-RateLimit-Reset": "1, 9000"})
    assert room(Limiter("api")) == 1
    guards.travel("2s")
    assert room(Limiter("api")) == 2


@pytest.mark.parametrize(
    "headers, calls",
    [
        (says(350, unit="tokens") | says(9), 3),
        (says(350, unit="tokens") | says(2), 2),
        (says(350, unit="input-tokens"), 3),
        (says(350, unit="tokens") | says(50, unit="output-tokens"), 3),
    ],
)
def test_tokens_go_to_limits_in_tokens_and_the_rest_to_limits_with_no_cost(start, headers, calls):
    start(limiters={"llm": [Limit("9000/min", cost=50, unit="cents"), Limit("30k TPM", cost=100), "500/min"]})
    Limiter("llm").acquire().observe(headers)
    assert room(Limiter("llm")) == calls


def test_a_later_start_counts_at_its_real_cost(start):
    start(limiters={"llm": Limit("30k tokens/min", cost=100)})
    first, second = Limiter("llm").acquire(), Limiter("llm").acquire()
    first.observe(says(500, unit="tokens"))
    first.settle(10)
    second.settle(300)
    assert room(Limiter("llm")) == 2


def test_it_chooses_its_limits_as_retry_after_does(start):
    limiters = {"a": "100/min", "b": "100/min", "budget": Limit("100/day", by="{tenant}")}
    start(limiters=limiters | {"both": ["a", "b", "budget"], "shop": ["100/s", Limit("9/s", by="{tenant}")]})
    Limiter("both").by(tenant=1).acquire().observe(says(2), limiter="B")
    Limiter("shop").by(tenant=1).acquire().observe(says(3))
    assert [room(Limiter(name).by(tenant=1)) for name in ("a", "b", "budget", "shop")] == [99, 2, 99, 3]
    assert room(Limiter("shop").by(tenant=2)) == 9


def test_misuse_is_explained_and_changes_nothing(start, caplog):
    start(limiters={"api": Limit("1000/min", cost=100)})
    grant = Limiter("api").acquire()
    for _ in range(2):
        grant.observe(says(0, unit="tokens"))
        grant.observe(says(0), limiter="apy")
    assert caplog.text.count("unit='tokens'") == caplog.text.count("Did you mean 'api'") == 1
    assert room(Limiter("api")) == 9
    for call in (observe, grant.observe):
        with pytest.raises(ConfigurationError, match="use a response"):
            call(429)
        with pytest.raises(ConfigurationError, match="that is a rate"):
            call({}, limiter="5/s")
    observe(says(0))


def test_it_holds_on_other_workers_and_an_outage_does_not_fail_the_actor(on_redis, redis_server):
    other = on_redis(limiters={"api": "100/min"})
    app, ran = on_redis(limiters={"api": "100/min"}), []
    dramatiq.actor(lambda: (observe(says(2)), ran.append(1)), actor_name="job", rate_limit="api").send()
    app.work()
    wait_until(lambda: ran)
    app.stop()
    grant = Limiter("api", broker=other.broker).acquire()
    assert room(Limiter("api", broker=other.broker)) == 1
    redis_server.kill()
    grant.observe(says(0))


def simulate(clock, quota, limit, *, observes=True, periods=5, latency=1.0):
    """Callers that always have work, on a clock that is stepped from one event to the next."""
    broker, chance, origin = StubBroker(), random.Random(1), clock.now
    clock.client.flushall()
    clock.step(0)
    install(broker, client=clock.client, limiters={"api": limit})
    limiter, numbers, idle = Limiter("api", broker=broker), itertools.count(), IN_FLIGHT
    events, end = [(0, -1, None, ())], periods * quota.period * 1000 - 1

    def after(seconds, action, *arguments):
        heapq.heappush(events, (clock.now - origin + math.ceil(seconds * 1000), next(numbers), action, arguments))

    def arrive(grant):
        cost = chance.randint(40, 100) if quota.unit == "tokens" else 1
        is_admitted, headers = quota.call((clock.now - origin) / 1000, cost)
        after(latency * chance.uniform(0.5, 1.5), answer, grant, headers, cost * is_admitted)

    def answer(grant, headers, cost):
        nonlocal idle
        idle += 1
        if observes:
            grant.observe(headers)
        if quota.unit == "tokens":
            grant.settle(tokens=cost)

    while events[0][0] < end:
        at, _, action, arguments = heapq.heappop(events)
        clock.step(origin + at - clock.now)
        if action:
            action(*arguments)
        try:
            while idle:
                after(chance.uniform(0.005, 0.03), arrive, limiter.acquire(timeout=0))
                idle -= 1
        except LimitExceeded as error:
            if not events or events[0][0] > at + error.delay:
                after(error.delay / 1000, None)
    quota.advance(end / 1000)
    return quota


def service_and_limit(is_steady, unit, others):
    cost = 70 if unit == "tokens" else 1
    count = CALLS_A_PERIOD * cost
    limit = Limit(f"{count} {unit}/{PERIOD}s", cost=100 if cost > 1 else None, burst=count if is_steady else None)
    return ServiceQuota(count, PERIOD, unit, is_steady=is_steady, others=others, cost=cost), limit


@pytest.mark.newest_only
@pytest.mark.parametrize("unit", ["requests", "tokens"])
@pytest.mark.parametrize("is_steady", [False, True], ids=["window", "steady"])
class TestAgainstAService:
    def test_beside_another_client_few_calls_are_refused(self, module_redis, monkeypatch, is_steady, unit):
        quota = simulate(SteppedRedis(module_redis, monkeypatch), *service_and_limit(is_steady, unit, others=0.4))
        assert quota.refused <= 0.02 * quota.calls
        assert quota.share_used() >= 0.9

    def test_alone_it_costs_little(self, module_redis, monkeypatch, is_steady, unit):
        clock = SteppedRedis(module_redis, monkeypatch)
        plain, observing = (simulate(clock, *service_and_limit(is_steady, unit, 0), observes=each) for each in (0, 1))
        assert observing.share_used() >= plain.share_used() - 0.03
