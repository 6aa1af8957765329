"""Random callers on a real store whose clock is stepped."""

import heapq
import random

import pytest
from support.clocks import SteppedRedis

from dramatiq_guards._guards.rate.charges import Correct
from dramatiq_guards._guards.rate.claim import RateClaim, Rule
from dramatiq_guards._limiter.acquisition import Acquire
from dramatiq_guards._lines import Start
from dramatiq_guards._store import Store

pytestmark = pytest.mark.newest_only

COUNT, PERIOD, MARGIN = 6, 1000, 20


def rule(kind, cost, origin):
    resets = (origin, origin + PERIOD, origin + 2 * PERIOD) if kind == "calendar" else None
    return Rule("a", COUNT, PERIOD, MARGIN, cost, COUNT if kind == "bucket" else None, resets=resets)


def fits(kind, starts, now, cost):
    if kind == "window":
        return sum(spent for at, spent in starts if now - at < PERIOD) + cost <= COUNT
    if kind == "calendar":
        return sum(spent for at, spent in starts if at // PERIOD == now // PERIOD) + cost <= COUNT
    levels = (sum(spent for _, spent in starts[n:]) - (now - at) * COUNT / PERIOD for n, (at, _) in enumerate(starts))
    return max(levels, default=0) + cost <= COUNT + 1e-6


@pytest.mark.parametrize("kind", ["window", "bucket", "calendar"])
@pytest.mark.parametrize("has_mixed_costs", [False, True])
def test_callers_start_on_time_within_the_quota_and_leave_nothing(redis_server, monkeypatch, kind, has_mixed_costs):
    clock, chance = SteppedRedis(redis_server, monkeypatch), random.Random(kind)
    store, origin = Store(clock.client, prefix="test", lease=60_000), clock.now
    costs = [chance.randint(1, COUNT) if has_mixed_costs else 1 for _ in range(80)]
    arrivals = sorted(origin + chance.randrange(8 * PERIOD) for _ in costs)
    asks = [(at, number, None) for number, at in enumerate(arrivals)]
    starts, order, promised, left = [], [], {}, set()
    while asks:
        at, number, ticket = heapq.heappop(asks)
        clock.step(at - clock.now)
        reply = Acquire([RateClaim("rate:a", True, (rule(kind, costs[number], origin),))], 10**6, ticket).run(store)
        if reply.grant:
            assert fits(kind, starts, at, costs[number])
            starts.append((at, costs[number]))
            order.append(number)
        elif chance.random() < 0.03:
            left.add(number)
            if chance.random() < 0.5:
                Correct(withdrawn=["rate:a"], ticket=reply.ticket).run(store)
        else:
            promised.setdefault(number, at + reply.wait)
            heapq.heappush(asks, (at + reply.sleep, number, reply.ticket))
    assert sorted(order) == [number for number in range(80) if number not in left] and len(promised) > 30
    # Mixed costs can leave part of a window unused, which the first estimate does not foresee.
    for (at, _), number in zip(starts, order, strict=True):
        assert has_mixed_costs or at <= promised.get(number, at) + MARGIN
    clock.step(5 * PERIOD)
    assert Start("token", [RateClaim("rate:a", True, (rule(kind, COUNT, origin),))], 0).run(store)
    assert clock.client.keys("*:callers:*") == clock.client.keys("*:reserved:*") == []


def test_a_caller_that_asks_again_reads_only_a_few_reservations(redis_server, monkeypatch):
    clock = SteppedRedis(redis_server, monkeypatch)
    store, claims = Store(clock.client, prefix="test", lease=60_000), [RateClaim("rate:a", True, (rule("", 1, 0),))]
    *_, last = [Acquire(claims, 10**7, None).run(store) for _ in range(500)]
    with redis_server.client.monitor() as monitor:
        again = Acquire(claims, 10**7, last.ticket).run(store)
        clock.client.echo("end")
        commands = list(iter(lambda: monitor.next_command()["command"], "ECHO end"))
    assert again.wait == last.wait
    reads = [each.split() for each in commands if each.startswith("ZRANGE")]
    assert reads and max(len(clock.client.execute_command(*each)) for each in reads) <= 10
