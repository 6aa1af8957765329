"""Random faults at every step of a unique key's sends, against the store's scripts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.clocks import SteppedRedis
from support.histories import history_count, repeatable
from support.unique_world import HOUR, UniqueWorld

pytestmark = pytest.mark.newest_only


def step(name, *choices):
    return st.tuples(st.just(name), *map(st.sampled_from, choices))


sends = step("send", [0, 0, 0, 0, 2000, 8 * HOUR], ["enqueued"] * 4 + ["not enqueued", "store down"])
deliveries = step("deliver", [0, 0, 0, 1, 3], ["acknowledged"] * 4 + ["delivered again"])
takes = step("take", ["acknowledged"] * 4 + ["killed"])
failures = ["retry", "late retry", "back in line", "dead letter", "killed", "killed after unlocking"]
finishes = step("finish", ["success", "success", *failures])
races = step("race", [(-1, 10), (10, -1, 10), (10, 10), (10, -1)], [0, 1, 3])
waits = step("wait", [1, 300, 1000, 4000])
rare = [step("flush"), step("lose_store"), step("enqueue_again"), step("wait_long", [9, 26, 60]), races]
kinds = [sends, deliveries] * 5 + [takes, finishes, waits] * 3 + rare


@pytest.mark.timeout(0)
@repeatable(history_count(50))
@given(
    debounce=st.sampled_from([None, 700]),
    until_end=st.booleans(),
    history=st.lists(st.sampled_from(kinds).flatmap(lambda kind: kind), min_size=20, max_size=60),
)
def test_random_histories(module_redis, monkeypatch, debounce, until_end, history):
    world = UniqueWorld(SteppedRedis(module_redis, monkeypatch), debounce, until_end)
    try:
        for action, *arguments in history:
            getattr(world, action)(*arguments)
        world.check_the_end()
    finally:
        world.store.connections.close()
