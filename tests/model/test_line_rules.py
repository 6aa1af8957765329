"""Short histories in which features meet. support/rules.py judges each, beside what the test asserts."""

import random
import shutil
import subprocess
from pathlib import Path

import pytest
from support.clocks import SteppedRedis
from support.rules import BEAT, BUSY_AFTER, GONE_AFTER, LEASE
from support.servers import RedisServer
from support.world import Pool, World, lock, rate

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


def test_tenants_that_give_two_locks_different_limits_all_run(world_of):
    world = world_of(8)
    world.pause("lock:d")
    for claims in ([lock("d", 2)], [lock("d", 2)], [lock("d", 2), lock("b")]):
        world.send(claims, "1", fair=True, lasts=10)
    world.send([lock("b"), lock("d")], "0", fair=True, lasts=10)
    world.work()
    world.resume()
    world.wait(100)
    assert len(world.started) == 4


@pytest.mark.parametrize("priority", [0, -1])
def test_a_message_that_needs_three_busy_quotas_runs_within_three_periods(world_of, priority):
    world, quotas = world_of(4), [rate(name, 1, 6000) for name in "abc"]
    for quota in quotas:
        world.send([quota], lasts=1)
        world.wait(1999)
    needs_all = world.send(quotas, priority=priority)
    for quota in quotas * 6:
        world.send([quota], lasts=1)
    world.wait(18_000)
    assert needs_all in world.started


@pytest.mark.parametrize("seed", range(12))
def test_no_mix_of_claims_starves_in_a_stream_that_keeps_every_key_busy(world_of, seed):
    chance, world = random.Random(seed), world_of(12, 12)
    keys = [rate("a", 1, 170), rate("b", 2, 290), rate("own:c", 1, 230), lock("x"), lock("y", 2), lock("own:z", 2)]
    fair = chance.random() < 0.5

    def send(claims, **options):
        options |= {"fair": fair, "lasts": chance.randrange(60, 200)}
        return world.send(claims, chance.choice("pq"), chance.randrange(2), **options)

    def keep_busy():
        for key in keys:
            for _ in range(3 - sum(each.needs.claims == (key,) for each in world.waiting + world.queued)):
                send([key])
        world.wait(100)

    keep_busy()
    several = [send(chance.sample(keys, chance.randint(2, 4))) for _ in range(4)]
    for _ in range(100):
        if set(several) <= set(world.started):
            return
        keep_busy()
    pytest.fail(f"{set(several) - set(world.started)} starve")


def test_a_tenant_that_waits_for_its_own_quota_on_two_actors_keeps_none_of_a_shared_one(world_of):
    world, shared = world_of(8), rate("shared", 6, DAY)
    for actor in ("job", "other", "job", "other"):
        world.send([rate("own:a", 1, HOUR), shared], "a", actor=actor, lasts=1)
    world.wait(1000)
    others = [world.send([rate("own:b", 9, HOUR), shared], "b") for _ in range(4)]
    world.work()
    assert world.started[1:] == others


def test_a_wide_lock_keeps_one_place_for_a_waiter_whose_pool_is_busy(world_of):
    world, wide = world_of(1, 16), lock("wide", 10)
    world.pause(wide.key)
    kept = world.send([wide])
    world.work()
    world.send([])
    others = [world.send([wide], queue=1) for _ in range(12)]
    world.work()
    world.resume()
    world.wait(2 * GONE_AFTER)
    assert world.started[1:] == others[:9]
    world.finish()
    assert world.started[-1] is kept


def test_a_lock_passes_on_when_the_pool_of_its_next_waiter_is_gone(world_of):
    world = world_of(1, 1)
    world.pause("lock:x")
    _, later = world.send([lock("x")]), world.send([lock("x")], queue=1)
    world.work()
    world.kill(0)
    world.resume()
    world.wait(GONE_AFTER + BEAT)
    assert world.started == [later]


def test_a_waiter_whose_actor_no_worker_has_holds_up_nobody_and_keeps_its_age(world_of):
    world = world_of(Pool(2, ["queue"], lacks=["rare"]), Pool(1, ["queue"]))
    world.pause("lock:x")
    rare = world.send([lock("x")], actor="rare")
    world.work()
    others = [world.send([lock("x")]) for _ in range(2)]
    world.work()
    world.kill(1)
    world.resume()
    world.work()
    assert world.started == others[:1]
    world.drain()
    assert world.started == [others[0], rare, others[1]]


def test_a_paused_tenant_gives_up_its_places_at_a_lock_until_the_pause_ends(world_of):
    world = world_of(4)
    world.pause("lock:x")
    sent = [world.send([lock("x"), rate(f"own:{tenant}", 99, 1000)], tenant) for tenant in "aaabb"]
    world.work()
    world.pause("rate:own:a")
    world.resume("lock:x")
    world.work()
    world.resume()
    world.work()
    world.drain()
    assert world.started == [sent[3], *sent[:3], sent[4]]


def test_an_operators_pause_holds_a_message_whose_quota_drops(world_of):
    world, quota = world_of(4), rate("drops", 2, 1000, waits=False)
    world.pause(quota.key, 5000)
    sent = [world.send([quota], lasts=1) for _ in range(3)]
    world.wait(4999)
    assert world.waiting == sent
    world.wait(5)
    assert [each.ends for each in sent] == [["ran"], ["ran"], ["refused"]]


def test_waiters_of_one_age_all_start_on_a_server_whose_locale_sorts_names_otherwise(tmp_path, monkeypatch, cleanup):
    if not (shutil.which("localedef") and Path("/usr/share/i18n/locales/en_US").exists()):
        pytest.skip("the sources of locales are not installed")
    subprocess.run(["localedef", "-i", "en_US", "-f", "ISO-8859-1", tmp_path / "en_US"], check=True)
    monkeypatch.setenv("LOCPATH", str(tmp_path))
    monkeypatch.setenv("LC_ALL", "en_US")
    server = cleanup.enter_context(RedisServer())
    assert server.client.eval("return 'a' < 'B'", 0)
    cleanup.callback((world := World(SteppedRedis(server, monkeypatch), [20])).close)
    for number in range(20):
        world.send([rate("shared", 20, 1000)], actor=f"job {number}", lasts=1, failures=1, sleep=None)
    world.drain()


def test_messages_that_a_pause_held_on_two_queues_are_not_dropped_while_their_quota_has_room(world_of):
    world, quota = world_of(2, 2), rate("drops", 9, 1000, waits=False)
    world.pause(quota.key)
    for queue in (1, 0, 1, 0):
        world.send([quota], queue=queue)
        world.work()
    world.resume()
    world.work()
    assert len(world.started) == 4


def test_a_paused_waiter_gives_up_its_lock_though_the_one_before_it_has_none(world_of):
    world, quota = world_of(2), rate("own:a", 1, HOUR)
    *_, last = (world.send(claims, lasts=1) for claims in ([quota], [quota], [quota, lock("x")], [lock("x")]))
    world.wait(BEAT)
    world.pause(quota.key)
    world.review()
    world.wait(10)
    assert last in world.started


def test_workers_rest_while_a_booking_leaves_too_little_of_a_bucket_for_the_next_waiter(world_of):
    world, busy = world_of(8), lock("busy", 2)
    whole, small = (rate("bucket", 2, 500, cost, burst=3) for cost in (3, 0.01))
    for claims in ([busy], [busy], [whole, busy]):
        world.send(claims)
    world.work()
    world.pause(whole.key, MINUTE)
    world.finish()
    world.send([busy])
    world.work()
    world.resume()
    last = world.send([small])
    world.wait(5000)
    assert last in world.waiting and world.idle_steps <= 10
    world.drain()
