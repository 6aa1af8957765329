"""How many Redis commands the line's scripts run. Unlike a timing, a count is the same on every machine."""

from contextlib import closing, contextmanager

import pytest
from support.clocks import SteppedRedis
from support.world import World, circuit, lock, rate

pytestmark = pytest.mark.newest_only

#: What the test itself sends.
NOT_IN_SCRIPTS = {"evalsha", "eval", "script", "ping", "config", "info", "hmset"}
#: For the shape "one quota", measured in the same way.
COMMANDS_IN_0_2_0 = 49


@pytest.fixture
def new_world(module_redis, monkeypatch):
    return lambda: closing(World(SteppedRedis(module_redis, monkeypatch), [16]))


@contextmanager
def counting(world):
    """Gives a list, which has the count afterwards."""
    client, count = world.clock.client, []
    client.config_resetstat()
    yield count
    calls = {name.removeprefix("cmdstat_"): row["calls"] for name, row in client.info("commandstats").items()}
    count.append(sum(each for name, each in calls.items() if name.partition("|")[0] not in NOT_IN_SCRIPTS))


def message(claims, lasts=1, **options):
    return {"claims": claims, "lasts": lasts, "intake": True, **options}


def own(name):
    return rate(f"own:{name}", 2, 3000)


A, B = rate("a", 5, 1000), rate("b", 7, 1700)
#: The message of the nth tenant, actor or record.
SHAPES = {
    "one quota": lambda n: message([A]),
    "tenants: own and shared quota": lambda n: message([own(n), A], tenant=n),
    "tenants: own, two shared, a total cap": lambda n: message([own(n), A, B, lock("cap", 3)], tenant=n, lasts=700),
    "tenants: two shared quotas": lambda n: message([A, B], tenant=n, fair=True),
    "tenants on two actors with own quotas: two shared": lambda n: message(
        [A, B, rate(f"@{int(n) % 2}", 30, 1000)], actor=str(int(n) % 2), tenant=str(int(n) // 2), fair=True
    ),
    "actors with circuits: a tenant's quota": lambda n: message([own(0), circuit(n)], tenant="0", actor=n),
    "actors with circuits: two shared quotas": lambda n: message([A, B, circuit(n)], actor=n),
    "a circuit for each message: two shared quotas": lambda n: message([A, B, circuit(f"job:{n}")]),
    "locks: a tenant's quota and cap, and a shared quota": lambda n: message(
        [lock(f"record:{n}"), own(0), lock("cap:0", 2), A], tenant="0", lasts=2000
    ),
    "hosts of one tenant: own and shared": lambda n: message(
        [rate(f"host:{n}", 5, 1000), rate("own:0", 4, 700), A], tenant="0"
    ),
    "actors with own quotas: one shared": lambda n: message([A, rate(f"@{n}", 3, 1000)], actor=n),
    "actors: one quota": lambda n: message([A], actor=n),
    "actors: one lock": lambda n: message([lock("shared")], actor=n, lasts=20),
    "tenants: one lock": lambda n: message([lock("shared")], tenant=n, fair=True, lasts=20),
}


def commands_a_start(new_world, shape, size, messages=400, starts=120):
    with new_world() as world:
        for number in range(max(size, messages)):
            world.send(**shape(str(number % size)))
            if number == 20:
                world.work()
        world.wait(50)
        before = len(world.started)
        with counting(world) as count:
            world.wait(10**6, until=lambda: len(world.started) >= before + starts)
        assert len(world.started) >= before + starts
        return count[0] / (len(world.started) - before)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_start_costs_the_same_however_many_wait_in_other_lanes(new_world, shape):
    few, many = (commands_a_start(new_world, shape, size) for size in (50, 400))
    assert max(few, many) <= 200 and many <= 1.5 * few


def test_one_quota_costs_no_more_than_in_the_last_release(new_world):
    assert commands_a_start(new_world, SHAPES["one quota"], 1) <= COMMANDS_IN_0_2_0


@pytest.mark.parametrize("shape", ["actors: one quota", "actors: one lock"])
def test_a_hundred_actors_on_one_key_cost_about_as_much_as_one(new_world, shape):
    one, hundred = (commands_a_start(new_world, SHAPES[shape], size) for size in (1, 100))
    assert hundred <= 1.5 * one


def test_a_start_costs_in_step_with_its_locks_under_a_fair_key(new_world):
    def cost_with(count):
        locks = [lock(f"record:{number}") for number in range(count)]
        return commands_a_start(
            new_world, lambda n: message(locks, tenant=n, fair=True, lasts=99), 5, messages=30, starts=20
        )

    assert cost_with(100) <= min(10 * cost_with(10), 5000)


def test_waiters_behind_a_spent_quota_at_many_locks_cost_nothing_while_none_can_run(new_world):
    def commands_while_stopped(locks):
        with new_world() as world:
            spent = rate("hourly", 1, 3_600_000)
            world.send([spent], lasts=1)
            world.work()
            for actor, others in (("job", [spent]), ("other", [])):
                for number in range(locks):
                    world.send([lock(f"record:{number}"), *others], actor=actor, intake=True)
            world.wait(1000)
            with counting(world) as count:
                world.wait(10_000)
            assert len(world.waiting) == 2 * locks
            return count[0]

    assert commands_while_stopped(300) <= 1.5 * commands_while_stopped(0)
