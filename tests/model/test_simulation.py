"""Random histories against the store's scripts, on a clock that the test steps. support/rules.py judges them."""

import random
from contextlib import closing
from math import inf

import pytest
from msgspec.structs import replace
from support import most_in_window
from support.clocks import SteppedRedis
from support.histories import history_count
from support.rules import LEASE
from support.world import ACTORS, Pool, World, circuit, lock, rate

from dramatiq_guards._lines import Start
from dramatiq_guards._store import Store

pytestmark = pytest.mark.newest_only

HISTORIES = history_count(100)

#: What a message with this tenant and cost may claim.
CLAIMS = [
    lambda tenant, cost: rate("shared", 3, 1000, cost),
    lambda tenant, cost: rate("other", 2, 1700),
    lambda tenant, cost: rate("third", 1, 600),
    lambda tenant, cost: rate(f"own:{tenant}", 3, 3000, cost),
    lambda tenant, cost: rate(f"host:{cost}", 1, 400),
    lambda tenant, cost: rate("bucket", 2, 500, cost, burst=3),
    lambda tenant, cost: rate("drops", 4, 1000, waits=False),
    lambda tenant, cost: lock("x"),
    lambda tenant, cost: lock("y"),
    lambda tenant, cost: lock("wide", 2),
    lambda tenant, cost: lock("mixed", 1 if cost > 1 else 3),
    lambda tenant, cost: lock("opposite", 3 if cost > 1 else 1),
    lambda tenant, cost: lock(f"mine:{tenant}"),
    lambda tenant, cost: lock(f"cap:{tenant}", 2),
    lambda tenant, cost: lock("turns away", 2, waits=False),
    lambda tenant, cost: circuit("service"),
]


def random_pools(chance):
    """Each is its threads, its queues, and the actors that it lacks."""
    shapes = chance.choice(
        [
            [(["q0"], ())],
            [(["q0"], ()), (["q1"], ())],
            [(["q0"], ()), (["q1"], ()), (["q2"], ())],
            [(["q0", "q1"], ()), (["q1"], ())],
            [(["q0"], ["rare"]), (["q0", "q1"], ())],
            [(["q0"], ["rare"]), (["q1"], ())],
        ]
    )
    return [(chance.choice([1, 2, 4, 8]), *shape) for shape in shapes]


def random_history(chance):
    """A history has only a few kinds of key, so that its messages contend for them."""
    kinds = chance.sample(CLAIMS, chance.randint(1, 6))
    fair, ordered, intake = chance.choice([0, 0, 0.5, 1]), chance.choice([0, 0, 0.3, 0.8]), chance.choice([0, 0.5, 1])
    actors = chance.sample(list(ACTORS), chance.randint(1, len(ACTORS)))

    def some_claims(tenant):
        cost = chance.choice([1, 1, 2, 3, 0.5])
        return [kind(tenant, cost) for kind in chance.sample(kinds, chance.randint(1, min(4, len(kinds))))]

    def send():
        tenant, actor = chance.choice("abc"), chance.choice(actors)
        claims = some_claims(tenant)
        options = {
            "priority": chance.choice([0, 0, 0, -1]),
            "weight": chance.choice([1, 1, 3, 0.5]),
            "fair": chance.random() < fair,
            "intake": chance.random() < intake,
            "patience": chance.choice([None] * 6 + [300, 2500]),
            "lasts": chance.choice([1, 50, 900, inf]),
            "failures": chance.choice([0, 0, 0, 0, 1, 2]),
            "sleep": chance.choice([100, 1200, None]),
        }
        if actor == "other":
            options["fixed"] = ()
        if chance.random() < ordered:
            claims = [each for each in claims if each.waits and (each.kind != "lock" or each.limit == 1)]
            if any(each.kind == "lock" for each in claims):
                options |= {"ordered": True, "delay": chance.choice([None, None, None, 800])}
        return "send", (claims, tenant, chance.randrange(6), actor), options

    def upset():
        key = some_claims(chance.choice("abc"))[0].key
        return chance.choice(
            [
                ("kill", [chance.randrange(6)], {}),
                ("purge", [chance.randrange(99)], {}),
                ("pause", [key, chance.choice([700, 5000, None]), chance.random() < 0.5], {}),
                ("change_limit", [key, chance.choice([1, 2, 3]), chance.choice([1, 1, 3])], {}),
                *((action, [], {}) for action in ("revive", "resume", "review", "review")),
            ]
        )

    def progress():
        finish = "finish", [chance.randrange(99), chance.choice([1, 1, 4]), chance.random() < 0.3], {}
        return chance.choice([finish, ("wait", [chance.choice([30, 400, 1100, 3500])], {})])

    # Each round has some of each kind of step, so that lines form and then have time to move.
    rounds = [(send, 3, 9), (upset, 0, 3), (progress, 1, 4)] * chance.randint(2, 6)
    return [kind() for kind, least, most in rounds for _ in range(chance.randint(least, most))]


class ChangingWorld(World):
    def change_limit(self, key, size, every):
        """For all the messages so far, or for every third."""

        def changed(claim):
            if claim.key == key and claim.kind == "lock":
                return replace(claim, limit=size)
            if claim.key == key and claim.kind == "rate" and not claim.rules[0].burst:
                return replace(claim, rules=(replace(claim.rules[0], count=2 + size**2),))
            return claim

        messages = [each for each in self.messages[::every] if not (each.needs.ordered and key.startswith("lock:"))]
        self.change(messages, lambda claims: map(changed, claims))


def play(clock, pools, history):
    with closing(ChangingWorld(clock, [Pool(*each) for each in pools])) as world:
        for number, (action, arguments, options) in enumerate(history):
            getattr(world, action)(*arguments, **options)
            # Some messages arrive together.
            if action != "send" or number % 3 == 0:
                world.check_promptness()
        world.drain()


@pytest.mark.parametrize("seed", range(HISTORIES))
def test_random_histories(module_redis, monkeypatch, seed):
    chance = random.Random(seed)
    play(SteppedRedis(module_redis, monkeypatch), random_pools(chance), random_history(chance))


@pytest.mark.parametrize("seed", range(HISTORIES // 20))
def test_a_circuit_that_keeps_opening_and_restarting(module_redis, monkeypatch, cleanup, seed):
    """Random histories seldom close a circuit that has a long line."""
    chance = random.Random(seed)
    world = World(SteppedRedis(module_redis, monkeypatch), chance.choice([[6], [4, 3]]))
    cleanup.callback(world.close)
    for step in range(120):
        if step < 40 or chance.random() < 0.3:
            tenant = chance.choice("abc")
            others = chance.choice([[], [], [], [lock(f"mine:{tenant}")], [lock("wide", 2)]])
            failures = int(step < 7 or chance.random() < 0.2)
            world.send([circuit("service"), *others], tenant, chance.randrange(2), failures=failures)
        if step > 5:
            world.finish(chance.randrange(20))
        world.wait(chance.choice([0, 0, 0, 0, 0, 1500]) if step >= 40 else 0)
        world.check_promptness()
    world.drain()


def test_a_million_a_day_stays_under_64_kb_and_within_its_quota(module_redis, monkeypatch):
    clock = SteppedRedis(module_redis, monkeypatch)
    store, starts = Store(clock.client, prefix="test", lease=LEASE), []
    for _ in range(9000):
        if Start("token", [rate("daily", 1_000_000, 86_400_000, 250)], 0).run(store):
            starts.append(clock.now)
        clock.step(20_000)
    assert 3990 <= most_in_window(starts, 86_400_000) <= 4000
    assert sum(clock.client.memory_usage(key, samples=0) for key in clock.client.keys("{test}*")) < 64 * 1024
