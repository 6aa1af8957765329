"""Random histories against the store's scripts, on a clock that the test steps. A failing history is shrunk."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import most_in_window
from support.clocks import SteppedRedis
from support.histories import history_count, repeatable
from support.world import BUSY_AFTER, CLAIMS, LEASE, World, rate

from dramatiq_guards._lines.store import Store

pytestmark = pytest.mark.newest_only

HISTORIES = history_count(100)

choices = st.integers(0, 20)


def steps_on(claims):
    names = st.sampled_from(claims)
    arrivals = st.tuples(
        st.just("arrive"),
        choices,
        st.lists(names, min_size=1, max_size=3, unique=True),
        st.sampled_from("abc"),
        st.sampled_from([1, 2, 3, 0.5]),
        st.sampled_from([0, 0, 0, -1]),
        st.sampled_from([None, None, None, 300, 2500]),
        st.sampled_from([False, False, True]),
        st.sampled_from([1, 1, 3, 0.5]),
        st.booleans(),
    )
    finishes = st.tuples(st.just("finish"), choices, st.booleans())
    waits = st.tuples(st.just("wait"), st.sampled_from([1100, 3500, 400, 30]))
    others = st.one_of(
        st.tuples(st.just("kill"), choices),
        st.tuples(st.just("purge"), choices),
        st.tuples(st.just("pause"), names, st.sampled_from([700, None])),
        st.tuples(st.sampled_from(["revive", "resume", "review"])),
    )
    # Each round has some of each kind of step, so that lines form and then have time to move.
    round_of_steps = st.tuples(
        *(st.lists(kind, min_size=least, max_size=most) for kind, least, most in [(arrivals, 3, 8), (others, 0, 2)]),
        st.lists(finishes | waits, min_size=3, max_size=6),
    )
    return st.lists(round_of_steps, min_size=1, max_size=8).map(lambda rounds: sum(map(list, sum(rounds, ())), []))


# A history has only a few keys, so that its messages contend for them.
histories = st.lists(st.sampled_from(list(CLAIMS)), min_size=1, max_size=4, unique=True).flatmap(steps_on)


@pytest.mark.timeout(0)
@repeatable(HISTORIES)
@given(threads=st.lists(st.sampled_from([2, 1, 4]), min_size=2, max_size=3), history=histories)
def test_random_histories(module_redis, monkeypatch, threads, history):
    world = World(SteppedRedis(module_redis, monkeypatch), threads)
    try:
        for action, *arguments in history:
            getattr(world, action)(*arguments)
            world.check_promptness()
        world.drain()
    finally:
        world.close()


@pytest.mark.parametrize("seed", range(HISTORIES // 20))
def test_a_circuit_that_keeps_opening_and_restarting(module_redis, monkeypatch, cleanup, seed):
    """Random histories seldom close a circuit that has a long line."""
    chance = random.Random(seed)
    world = World(SteppedRedis(module_redis, monkeypatch), chance.choice([[6], [4, 3]]))
    cleanup.callback(world.close)
    for step in range(120):
        if step < 40 or chance.random() < 0.3:
            others = chance.choice([[], [], [], ["mine"], ["wide"]])
            fails = step < 7 or chance.random() < 0.2
            world.arrive(chance.randrange(2), ["circuit", *others], chance.choice("abc"), fails=fails)
        if step > 5:
            world.finish(chance.randrange(20), False)
        world.wait(chance.choice([0, 0, 0, 0, 0, 1500]) if step >= 40 else 0)
        world.check_promptness()
    world.drain()


def test_a_million_a_day_stays_under_64_kb_and_within_its_quota(module_redis, monkeypatch):
    clock = SteppedRedis(module_redis, monkeypatch)
    store, starts = Store(clock.client, prefix="test", lease=LEASE), []
    for _ in range(9000):
        if store.start("token", [rate("daily", 1_000_000, 86_400_000, 250)], 0, None, None):
            starts.append(clock.now)
        clock.step(20_000)
    assert 3990 <= most_in_window(starts, 86_400_000) <= 4000
    assert sum(clock.client.memory_usage(key, samples=0) for key in clock.client.keys("{test}*")) < 64 * 1024


@pytest.mark.parametrize("threads, starts_at_once", [(1, ["m2"]), (3, [])])
def test_quota_is_kept_for_a_better_waiter_only_while_its_pool_has_a_free_thread(
    module_redis, monkeypatch, threads, starts_at_once
):
    world = World(SteppedRedis(module_redis, monkeypatch), [threads, 1])
    first, second = world.pools
    world.pause("shared", None)
    for pool in (0, 0, 1):
        world.arrive(pool, ["shared"], "a", 1, 0, None, False)
        world.work()
    world.resume()
    for pool in (first, second):
        world.take_once(pool)
    assert [run.message.id for run in second.runs] == starts_at_once
    world.wait(BUSY_AFTER + 1)
    assert len(second.runs) == 1
    world.close()


def test_a_review_mends_a_lock_whose_line_and_timers_were_deleted(module_redis, monkeypatch, cleanup):
    world = World(SteppedRedis(module_redis, monkeypatch), [2])
    cleanup.callback(world.close)
    world.pause("x", 700)
    first = world.arrive(0, ["x"], "a")
    world.work()
    client = world.clock.client
    client.delete(*client.keys("{test}:v2:line:*"), *client.keys("{test}:v2:due:*"))
    world.arrive(0, ["x"], "a")
    world.wait(1000)
    world.review()
    world.work()
    assert world.started == [first]
    world.drain()


def test_a_dead_workers_message_keeps_its_turn_at_a_lock_when_no_worker_was_left(module_redis, monkeypatch, cleanup):
    world = World(SteppedRedis(module_redis, monkeypatch), [2, 1])
    cleanup.callback(world.close)
    world.pause("x", 700)
    for _ in range(2):
        world.arrive(0, ["x"], "a")
    world.wait(2500)
    world.kill(0)
    world.wait(2 * LEASE)
    world.revive()
    world.work()
    assert [message.id for message in world.started] == ["m0", "m0"]
