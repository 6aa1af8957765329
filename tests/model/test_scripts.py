"""The scripts that go to Redis are the files on disk."""

from pathlib import Path

import pytest
from support.clocks import SteppedRedis

import dramatiq_guards
from dramatiq_guards._guards.lock import LockClaim
from dramatiq_guards._lines import Ending, Start, Step
from dramatiq_guards._ops.operator import Operator
from dramatiq_guards._store import Store
from dramatiq_guards._store.scripts import lua_files, script

PACKAGE = Path(dramatiq_guards.__file__).parent


def test_no_two_lua_files_have_one_name():
    assert len(lua_files()) == len(list(PACKAGE.rglob("*.lua")))


def test_redis_compiles_every_file_with_its_modules_whole(redis_server):
    for name in lua_files():
        linked = script(name)
        assert redis_server.client.script_load(linked.source).encode() == linked.sha
        for path in {each.partition(":")[0] for each in linked.locations if ":" in each}:
            assert (PACKAGE / path).read_bytes() in linked.source + b"\n"


def test_a_start_does_without_the_code_for_lines():
    assert not [each for each in script("start").locations if "waiters.lua" in each]


@pytest.mark.parametrize("others", [0, 1, 12])
@pytest.mark.parametrize("is_paused", [False, True])
@pytest.mark.parametrize("has_expired", [False, True])
def test_the_quick_unlock_frees_only_its_own_lease(module_redis, monkeypatch, others, is_paused, has_expired):
    clock = SteppedRedis(module_redis, monkeypatch)
    store = Store(clock.client, prefix="test", lease=60_000)
    # Lua keeps holders in the order of their tokens' hashes, so several tokens are tried.
    for token in "abcdefgh":
        narrow, wide = LockClaim(f"lock:{token}", True, 1, 1000), LockClaim(f"lock:{token}", True, 20)
        assert Start(token, [narrow], 60_000).run(store)
        assert all(Start(f"other{number}", [wide], 60_000).run(store) for number in range(others))
        # Of twelve, those that stay are the ones that the state had no room for.
        for number in range(others - 3):
            Step([Ending(f"other{number}", [wide.key])]).run(store)
        if is_paused:
            Operator(store).steer("pause", [narrow.key], scopes={})
        clock.step(1000 * has_expired)
        (finished,) = Step([Ending(token, [narrow.key])]).run(store).finished
        (state,) = Operator(store).describe([narrow.key], idle_too=True)
        assert (bool(finished.lost), state.holders, bool(state.paused_by)) == (has_expired, min(others, 3), is_paused)
