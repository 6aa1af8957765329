"""Short histories in which features meet. support/rules.py judges each, beside what the test asserts."""

import pytest
from support.clocks import SteppedRedis
from support.rules import BUSY_AFTER, LEASE
from support.world import World, lock, rate

pytestmark = pytest.mark.newest_only

MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000


@pytest.fixture
def world_of(module_redis, monkeypatch, cleanup):
    def world_of(*pools):
        cleanup.callback((world := World(SteppedRedis(module_redis, monkeypatch), pools)).close)
        return world

    return world_of


@pytest.mark.parametrize("threads, is_kept", [(1, False), (3, True)])
def test_quota_is_kept_for_a_better_waiter_only_while_its_pool_has_a_free_thread(world_of, threads, is_kept):
    world = world_of(threads, 1)
    first, second = world.pools
    world.pause("rate:shared")
    for queue in (0, 0, 1):
        world.send([rate("shared", 3, 1000)], queue=queue)
        world.work()
    world.resume()
    for pool in (second, first, second):
        if not (is_kept and pool is first):
            world.step(pool)
    assert len(second.runs) == (not is_kept)
    world.wait(BUSY_AFTER + 1)
    assert len(second.runs) == 1


def test_a_dead_workers_message_keeps_its_turn_at_a_lock_when_no_worker_was_left(world_of):
    world = world_of(2, 1)
    world.pause("lock:x", 700)
    first, _ = (world.send([lock("x")]) for _ in range(2))
    world.wait(2500)
    world.kill(0)
    world.wait(2 * LEASE)
    world.revive()
    world.work()
    assert world.started == [first, first]


def test_a_waiter_that_gets_its_place_back_after_a_pause_is_kept_though_no_thread_is_free(world_of):
    world, quota = world_of(1), rate("shared", 9, 1000)
    world.pause(quota.key)
    sent = [world.send([quota], "a"), world.send([lock("x"), quota], "b")]
    world.work()
    world.resume()
    world.drain()
    assert world.started == sent


def test_a_waiter_with_a_quota_that_drops_keeps_its_turn_at_a_lock(world_of):
    world = world_of(4)
    sent = [
        world.send(claims) for claims in ([lock("x")], [lock("x"), rate("drops", 9, 1000, waits=False)], [lock("x")])
    ]
    world.drain()
    assert world.started == sent and sent[1].pickups == 1


def test_an_ordered_message_sleeps_on_when_the_one_before_it_ends(world_of):
    world = world_of(2)
    first, delayed = world.send([lock("x")], ordered=True, lasts=10), world.send([lock("x")], ordered=True, delay=900)
    world.wait(899)
    assert world.started == [first]
    world.wait(1)
    assert world.started == [first, delayed]


def test_an_ordered_message_that_has_slept_stops_waiting_at_its_deadline(world_of):
    world = world_of(2)
    world.send([lock("x")], ordered=True)
    late = world.send([lock("x")], ordered=True, delay=100, patience=500)
    world.wait(500)
    assert late.ends == ["expired"]
