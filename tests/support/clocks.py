"""Clocks that a test steps."""

import hashlib
import time
from datetime import timedelta
from functools import cache

import freezegun

from dramatiq_guards import _store
from dramatiq_guards._store import scripts
from dramatiq_guards._store.clients import client_for


def takes(seconds):
    """Lets an actor under a tester last this long."""
    freezegun.api.freeze_factories[-1].tick(seconds)


@cache
def _on_a_stepped_clock(command):
    script = scripts.script(command)
    source = script.source.replace(b"redis.call('TIME')", b"redis.call('HMGET', 'clock', 0, 1)")
    return script._replace(source=source, sha=hashlib.sha1(source).hexdigest().encode())


def set_store_clock(monkeypatch, timestamp):
    """Has the scripts' clock run on from this time."""
    shift, shifted = round(timestamp - time.time()), "local clock = redis.call('TIME') clock[1] = clock[1] + {}"

    @cache
    def script(command):
        script = scripts.script(command)
        source = script.source.replace(b"local clock = redis.call('TIME')", shifted.format(shift).encode())
        return script._replace(source=source, sha=hashlib.sha1(source).hexdigest().encode())

    monkeypatch.setattr(_store, "script", script)


class SteppedRedis:
    """A real Redis whose scripts read the time from a key. Its keys do not expire by that clock."""

    def __init__(self, server, monkeypatch):
        self.client, self.now = server.client, 1_800_000_000_000
        self.client.flushall()
        self.step(0)
        monkeypatch.setattr(_store, "script", _on_a_stepped_clock)

    def step(self, milliseconds):
        self.now += milliseconds
        # No script uses this command, so a count of theirs can leave it out.
        self.client.execute_command("HMSET", "clock", 0, self.now // 1000, 1, self.now % 1000 * 1000)


class SteppedMemory:
    def __init__(self, cleanup):
        self._clock = cleanup.enter_context(freezegun.freeze_time("2027-01-01", ignore=["_pytest.timing"]))
        self.client = client_for("memory://")
        self.step(0)

    def step(self, milliseconds):
        self._clock.tick(timedelta(milliseconds=milliseconds))
        self.now = round(time.time() * 1000)
