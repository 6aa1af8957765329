"""Who goes next in long lines, against the store's scripts on a clock that the test steps."""

import itertools
import random
from collections import Counter

import pytest
from support.clocks import SteppedRedis
from support.world import World, lock, rate

pytestmark = pytest.mark.newest_only

#: What tenants share, for a message of some cost.
SHARED = {
    "quota": lambda cost=1: rate("shared", 4, 100, cost),
    "lock": lambda cost=1: lock("shared"),
    "lock for two": lambda cost=1: lock("shared", 2),
}
everywhere = pytest.mark.parametrize("shared", SHARED.values(), ids=SHARED)


class Lines(World):
    def send(self, count, claims, tenant, queue=0, fair=True, **options):
        messages = [World.send(self, claims, tenant, queue, fair=fair, **options) for _ in range(count)]
        self.work()
        return messages[-1]

    def run(self, count, each_time=lambda: None):
        """Ends the oldest run every 10 ms, until this many more have started. Returns their messages."""
        before = len(self.started)
        for _ in range(100 * count):
            if len(self.started) >= before + count:
                return self.started[before : before + count]
            seen, runs = len(self.started), self.runs
            self.wait(10)
            self.end(sorted(runs, key=self._age)[:1])
            for _ in range(len(self.started) - seen):
                each_time()
        raise AssertionError("the lines have stalled")

    def _age(self, run):
        return int(run.token[1:])


@pytest.fixture
def lines(module_redis, monkeypatch, cleanup):
    """Two pools, with threads to spare."""
    cleanup.callback((lines := Lines(SteppedRedis(module_redis, monkeypatch), [12, 12])).close)
    return lines


def tenants(messages):
    return Counter(message.needs.tenant for message in messages)


def assert_shares(counts, **expected):
    assert dict(counts) == pytest.approx(expected, abs=2)


@everywhere
def test_weights_give_the_shares_and_a_lone_tenant_gets_everything(lines, shared):
    for tenant, weight, count in (("a", 1, 60), ("b", 1, 20), ("c", 2, 40)):
        lines.send(count, [shared()], tenant, weight=weight)
    assert_shares(tenants(lines.run(60)), a=15, b=15, c=30)
    lines.run(30)
    assert_shares(tenants(lines.run(20)), a=20)
    lines.drain()


@pytest.mark.parametrize("seed", range(4))
def test_any_weights_share_out_the_cost_over_any_pools(lines, seed):
    draw = random.Random(seed)
    weights = {tenant: draw.choice([0.5, 1, 2, 3]) for tenant in "abc"}
    for tenant, weight in weights.items():
        costs, pools = draw.sample([1, 2, 3, 4], 2), draw.choice([[0], [1], [0, 1]])
        for _ in range(100):
            lines.send(1, [rate("shared", 8, 100, draw.choice(costs))], tenant, draw.choice(pools), weight=weight)
    spent = Counter()
    for message in lines.run(70):
        spent[message.needs.tenant] += message.needs.claims[0].rules[0].cost / message.needs.weight
    assert len(spent) == 3 and max(spent.values()) - min(spent.values()) <= 2 * 4 / min(weights.values())


@everywhere
def test_an_urgent_message_and_a_new_tenants_first_take_the_next_free_place(lines, shared):
    lines.send(40, [shared()], "a")
    for rounds in range(3):
        urgent = lines.send(1, [shared()], "a", priority=-1)
        assert lines.run(1) == [urgent]
        new = lines.send(1, [shared()], f"new {rounds}", queue=rounds)
        assert lines.run(1) == [new]
        lines.send(10, [shared()], f"backlog {rounds}")
        lines.run(8)


@everywhere
def test_many_lanes_or_two_addresses_earn_a_tenant_nothing(lines, shared):
    for number in range(40):
        lines.send(1, [shared(), rate(f"user:{number}", 9, 100)], "lanes")
        lines.send(1, [shared()], "addresses", queue=number)
        lines.send(1, [shared()], "plain")
    assert_shares(tenants(lines.run(45)), lanes=15, addresses=15, plain=15)


@everywhere
def test_an_idle_tenant_saves_no_credit_and_a_lone_one_runs_up_no_debt(lines, shared):
    lines.send(70, [shared()], "busy")
    lines.send(1, [shared()], "idle")
    lines.run(40)
    lines.send(30, [shared()], "idle")
    assert_shares(tenants(lines.run(20)), busy=10, idle=10)


@everywhere
def test_a_stream_of_new_tenants_starves_nobody(lines, shared):
    names = map("new {}".format, itertools.count())
    lines.send(30, [shared()], "old")
    for _ in range(3):
        lines.send(1, [shared()], next(names))
    assert tenants(lines.run(40, lambda: lines.send(1, [shared()], next(names))))["old"] >= 3


@everywhere
def test_urgent_messages_do_not_upset_the_shares_of_the_rest(lines, shared):
    lines.send(60, [shared()], "a")
    lines.send(60, [shared()], "b", weight=5)
    before = len(lines.started)
    for _ in range(24):
        lines.send(1, [shared()], "a", priority=-1)
        lines.run(3)
    assert_shares(tenants([each for each in lines.started[before:] if each.needs.priority == 0][:48]), a=8, b=40)


@everywhere
def test_a_flood_of_urgent_messages_goes_first_and_takes_turns_too(lines, shared):
    lines.send(20, [shared()], "ordinary")
    lines.send(20, [shared()], "a", priority=-1)
    lines.send(20, [shared()], "b", priority=-1, queue=1)
    assert_shares(tenants(lines.run(20)), a=10, b=10)
    assert "ordinary" not in tenants(lines.run(20))
    lines.drain()


def test_a_tenant_that_only_ever_waits_for_its_own_limit_takes_turns_at_the_shared_one(lines):
    for tenant in "ab":
        lines.send(30, [rate(f"own:{tenant}", 1, 100), rate("shared", 1, 100)], tenant, fair=False)
    assert_shares(tenants(lines.run(20)), a=10, b=10)


@everywhere
@pytest.mark.parametrize("fair", [False, True])
def test_a_tenant_that_is_out_of_its_own_quota_holds_up_nobody_but_at_a_lock_for_one(lines, shared, fair):
    lines.send(10, [rate("own:spent", 1, 60_000), shared()], "spent", fair=fair)
    lines.send(10, [shared()], "other", fair=fair)
    if shared() == lock("shared") and not fair:
        lines.finish()
        lines.wait(500)
        assert tenants(lines.started) == {"spent": 1}
    else:
        lines.run(11 - len(lines.started))
        assert tenants(lines.started) == {"spent": 1, "other": 10}


@everywhere
def test_a_tenant_owes_nothing_for_messages_that_never_started(lines, shared):
    lines.send(30, [shared()], "a")
    lines.send(30, [shared()], "b")
    lines.send(1, [shared()], "purged")
    lines.run(2)
    for _ in range(50):
        lines.send(1, [shared()], "purged")
        lines.purge(len(lines.waiting) - 1)
    lines.send(10, [shared()], "purged")
    assert_shares(tenants(lines.run(15)), a=5, b=5, purged=5)


def test_turns_go_on_when_they_have_expired_in_a_long_stop(lines):
    for tenant in "abc":
        lines.send(30, [lock("shared", 2)], tenant)
    lines.run(45)
    client = lines.clock.client
    assert client.delete(*(key for key in client.keys("*:turns:*") if client.pttl(key) > 0))
    assert_shares(tenants(lines.run(15)), a=5, b=5, c=5)


def test_with_no_fair_key_a_lock_keeps_its_order_whatever_the_tenants(lines):
    for tenant in "aaaabbbbcccc":
        lines.send(1, [lock("shared"), rate(f"own:{tenant}", 99, 100)], tenant, fair=False, weight=ord(tenant))
    lines.run(11)
    assert lines.started == lines.messages


BUSY = {
    "lock": lambda name: lock(name),
    "lock for two": lambda name: lock(name, 2),
    "quota": lambda name: rate(name, 1, 25 if name == "left" else 45),
}


@pytest.mark.parametrize("fair", [False, True])
@pytest.mark.parametrize("left, right", list(itertools.combinations_with_replacement(BUSY, 2)))
def test_a_message_that_needs_two_busy_keys_does_not_starve(lines, left, right, fair):
    claims = BUSY[left]("left"), BUSY[right]("right")

    def keep_both_busy():
        for queue, claim in enumerate(claims):
            waiting = sum(each.needs.claims == (claim,) for each in lines.waiting)
            for _ in range(4 - waiting):
                lines.send(1, [claim], claim.key, queue=queue, fair=fair)

    # One line's clock runs well ahead of the other's.
    lines.send(25, claims[:1], "early", fair=fair, weight=0.01)
    lines.run(20)
    keep_both_busy(), keep_both_busy()
    both = lines.send(1, claims, "both", fair=fair)
    assert both in lines.run(40, keep_both_busy)


@pytest.mark.parametrize("count, others", [(1000, 5), (4, 3)])
def test_a_starving_message_keeps_only_its_own_cost_of_a_slow_quota(lines, count, others):
    quota, busy = rate("daily", count, 86_400_000), lock("busy", 2)
    lines.send(2, [busy], "holders")
    both = lines.send(1, [quota, busy], "both")
    # It goes to the quota's line for a moment, and loses the lock meanwhile.
    lines.pause(quota.key, 60_000)
    lines.finish()
    lines.send(1, [busy], "holders")
    lines.resume()
    lines.send(5, [quota], "other", priority=1)
    assert tenants(lines.started) == {"holders": 3, "other": others}
    lines.finish()
    assert lines.started[-1] is both


@pytest.mark.parametrize("fair", [False, True])
@pytest.mark.parametrize("own_period", [20, 150], ids=["roomy", "tight"])
def test_tenants_share_a_quota_over_actors_that_each_have_their_own_too(lines, own_period, fair):
    for tenant, weight in (("a", 1), ("b", 2)):
        for actor in ("job", "other"):
            claims = [rate("shared", 2, 100), rate(actor, 2, own_period)]
            lines.send(50, claims, tenant, actor=actor, weight=weight, fair=fair)
    assert_shares(tenants(lines.run(60)), a=20, b=40)


@pytest.mark.parametrize("first_wait", ["shared", "own"])
@pytest.mark.parametrize("actor", ["job", "other"])
@pytest.mark.parametrize("shared", [rate("shared", 2, 100), lock("shared", 2)], ids=["quota", "lock for two"])
def test_a_tenant_that_uses_one_actor_gets_as_much_as_one_that_floods_both(lines, shared, actor, first_wait):
    for key in [shared.key] if first_wait == "shared" else ["rate:job", "rate:other"]:
        lines.pause(key)
    for tenant, its_actor in (("flood", "job"), ("flood", "other"), ("modest", actor)):
        lines.send(60, [shared, rate(its_actor, 99, 100)], tenant, actor=its_actor)
    lines.resume()
    lines.run(10)
    assert_shares(tenants(lines.run(40)), flood=20, modest=20)


def test_a_tenant_is_not_hidden_behind_another_that_has_a_backlog_with_other_limits_too(lines):
    claims = [rate("shared", 2, 100)]
    lines.pause("rate:shared")
    lines.send(1, claims, "modest")
    for tenant, others in (("flood", [rate("roomy", 99, 100)]), ("flood", []), ("modest", [])):
        lines.send(60, claims + others, tenant)
    lines.resume()
    assert_shares(tenants(lines.run(40)), flood=20, modest=20)


def test_tenants_take_turns_at_the_threads_when_nothing_else_is_short(lines):
    lines.send(60, [], "flood", intake=True)
    lines.send(20, [], "late", intake=True)
    assert_shares(tenants(lines.run(20)), flood=10, late=10)


@pytest.mark.parametrize("seed", [0, 5, 7])
def test_opposite_limits_on_two_locks_cannot_deadlock_under_a_fair_key(lines, seed):
    draw = random.Random(seed)
    for _ in range(60):
        limits = draw.choice([(1, 2), (2, 1), (1, 1), (2, 2)])
        lines.send(1, [lock("left", limits[0]), lock("right", limits[1])], draw.choice("abc"), draw.randrange(2))
    lines.drain()
