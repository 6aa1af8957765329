"""The scripts that go to Redis are the files on disk."""

from pathlib import Path

import dramatiq_guards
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
