"""Locks with more holders than a key's state has room for."""

import signal
import threading
import time

import dramatiq
import pytest
from support import released, wait_until

from dramatiq_guards import DROP

STATE = "{dramatiq-guards}:v1:state:lock:@hold"


class Holders:
    """An actor whose runs last until they are let go."""

    def __init__(self, cleanup, **options):
        self.started, self.permits = [], threading.Semaphore(0)
        cleanup.callback(self.permits.release, 1000)

        def hold(number):
            self.started.append(number)
            assert self.permits.acquire(timeout=60)

        self.actor = dramatiq.actor(hold, overlap_key=True, **options)

    def send(self, count):
        for number in range(count):
            self.actor.send(number)


def test_a_start_reads_no_more_with_many_holders_than_with_ten(on_redis, redis_server, cleanup):
    app, holders = on_redis(), Holders(cleanup, overlap_limit=100, overlap_release=DROP)
    app.work(101)
    holders.send(10)
    wait_until(lambda: len(holders.started) == 10)
    size = redis_server.client.strlen(STATE)
    holders.send(91)
    wait_until(lambda: app.count("dropped") == 1 and len(holders.started) == 100)
    assert size <= redis_server.client.strlen(STATE) <= 2 * size
    assert [(row.holders, row.paused) for row in app.control.status()] == [(100, False)]
    holders.permits.release(100)
    wait_until(lambda: not app.control.status())
    assert not redis_server.client.keys("*:lease*")


def test_many_holders_keep_their_leases_and_hand_them_on_one_by_one(anywhere, cleanup):
    app, holders = anywhere(lease="1500ms"), Holders(cleanup, overlap_limit=14)
    app.work(16)
    holders.send(30)
    wait_until(lambda: len(holders.started) == 14 and app.control.count() == 16)
    time.sleep(2)
    assert len(holders.started) == 14
    for started in range(15, 31):
        holders.permits.release()
        wait_until(lambda started=started: len(holders.started) == started)
    assert app.count("lease_lost") == 0


def test_a_lock_with_many_holders_can_be_paused_resumed_and_reset(on_redis, redis_server, cleanup):
    app, holders = on_redis(), Holders(cleanup, overlap_limit=13)
    app.work(16)
    holders.send(12)
    wait_until(lambda: len(holders.started) == 12)
    app.control.pause("@hold", "1min")
    holders.send(1)
    wait_until(lambda: app.control.count() == 1)
    assert [row.paused for row in app.control.status()] == [True]
    app.control.resume("@hold")
    wait_until(lambda: len(holders.started) == 13)
    app.control.reset("@hold")
    assert not app.control.status() and not redis_server.client.keys("*:lease*")


APP = """
    broker = make_broker()

    def actor(name):
        def run():
            record("start", name=name)
            while not Path("done").exists():
                time.sleep(0.05)

        options = {"overlap_key": "pool", "overlap_shared": True, "overlap_limit": 12, "overlap_release": DROP}
        return dramatiq.actor(run, actor_name=name, queue_name=name, **options)

    first, second = actor("first"), actor("second")
"""


@pytest.mark.newest_only
@pytest.mark.parametrize("old_one", ["first", "second"])
def test_many_holders_count_across_this_release_and_the_last(fleet, old_one):
    workers = fleet(APP)
    releases = {"first": {}, "second": {}, old_one: workers.on_release(released.FORMAT_2)}
    for name, release in releases.items():
        workers.start(1, 12, "-Q", name, **release)
    workers.run("for _ in range(12): first.send()")
    workers.wait_for("start", 12)
    workers.run("second.send()")
    workers.wait_for("dropped")
    workers.touch("done")
    wait_until(lambda: workers.run("print(Control(broker).status())") == "[]\n")
    workers.run("second.send()")
    assert workers.wait_for("start", 13)[-1]["name"] == "second"


@pytest.mark.newest_only
def test_many_holders_outlast_a_stall_but_not_their_worker(fleet):
    workers = fleet(APP, DRAMATIQ_GUARDS_LEASE="1s")
    holding = workers.start(1, 12, "-Q", "first")
    workers.start(1, 12, "-Q", "second")
    workers.run("for _ in range(12): first.send()")
    workers.wait_for("start", 12)
    workers.signal(holding, signal.SIGSTOP)
    workers.run("time.sleep(1.5); second.send()")
    workers.wait_for("dropped")
    workers.kill(holding)
    wait_until(lambda: workers.run("print(Control(broker).status())") == "[]\n")
    workers.run("for _ in range(12): second.send()")
    workers.wait_for("start", 24)
