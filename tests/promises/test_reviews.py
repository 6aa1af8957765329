"""The limits of waiting messages follow the running code, with no pickup and no trip through the broker."""

import threading
import uuid

import dramatiq
import pytest
from support import wait_until

from dramatiq_guards import Limit
from dramatiq_guards._worker.gate import find_gate


def test_a_deploy_that_raises_a_locks_limit_starts_its_line_while_a_holder_runs(deploy):
    started, go = [], threading.Event()

    def declare(limit):
        return dramatiq.actor(lambda: started.append(1) or go.wait(60), actor_name="job", overlap_key=True, **limit)

    old, job = deploy(), declare({})
    worker = old.work(threads=2)
    for _ in range(12):
        job.send()
    wait_until(lambda: old.control.count() == 11)
    threading.Thread(target=worker.stop).start()
    new = deploy()
    declare({"overlap_limit": 10})
    new.work(threads=12)
    wait_until(lambda: len(started) == 10 and new.control.count() == 2, timeout=15)
    assert len(new.pickups) == 9
    go.set()


@pytest.mark.newest_only
def test_a_callable_that_now_allows_more_reaches_every_tenants_line(on_redis):
    app, ran, plan = on_redis(), [], ["1/hour"]
    job = dramatiq.actor(
        lambda tenant: ran.append(tenant), actor_name="job", rate_limit=lambda tenant: Limit(plan[0], by="{tenant}")
    )
    for number in range(900):
        job.send(number // 3)
    app.work()
    wait_until(lambda: app.control.count() == 600)
    plan[0] = "3/hour"
    wait_until(lambda: len(ran) == 900)
    assert len(app.pickups) <= 1500


def test_a_key_that_is_new_each_time_does_not_keep_the_review_busy(on_redis):
    app = on_redis()
    job = dramatiq.actor(lambda: None, actor_name="job", rate_limit="1/hour", overlap_key=lambda: uuid.uuid4().hex)
    for _ in range(30):
        job.send()
    app.work()
    wait_until(lambda: app.control.count() == 29)
    runtime = find_gate(app.broker).runtime
    assert runtime.review.review(runtime.placement.route("default", job).address, age=0) == (1, 0)


def test_a_callable_that_now_allows_less_is_obeyed_at_once(start):
    guards, ran, plan = start(), [], ["5/min"]
    job = dramatiq.actor(lambda: ran.append(1), actor_name="job", rate_limit=lambda: plan[0], max_retries=1)
    guards.control.pause("@job")
    for _ in range(5):
        job.send()
    guards.run_due()
    plan[0] = "2/min"
    guards.control.resume("@job")
    guards.run_due()
    assert (len(ran), guards.control.count(), guards.kinds().count("released")) == (2, 3, 5)


def test_messages_with_different_limits_on_one_key_do_not_bounce(on_redis):
    app, ran = on_redis(), []
    job = dramatiq.actor(lambda rate: ran.append(rate), actor_name="job", rate_limit=lambda rate: rate)
    app.work()
    for _ in range(101):
        job.send("1/hour")
    wait_until(lambda: app.control.count() == 100)
    for _ in range(10):
        job.send("1000/hour")
    wait_until(lambda: len(ran) + app.control.count() == 111)
    pickups = len(app.pickups)
    (runtime,) = [each.runtime for each in app.broker.middleware if hasattr(each, "runtime")]
    for address in runtime.served_addresses():
        assert runtime.review.review(address, age=0) == (2, 0)
    assert len(app.pickups) == pickups <= 111


@pytest.mark.newest_only
def test_a_restart_on_the_same_callable_picks_nothing_up(on_redis):
    def declare(reviewed):
        def limit(tenant):
            reviewed.add(tenant)
            return Limit("1/hour", by="{tenant}")

        return dramatiq.actor(lambda tenant: None, actor_name="job", rate_limit=limit)

    old, job = on_redis(), declare(set())
    for number in range(400):
        job.send(number // 2)
    old.work()
    wait_until(lambda: old.control.count() == 200)
    old.stop()
    new, reviewed = on_redis(), set()
    declare(reviewed)
    new.work()
    wait_until(lambda: len(reviewed) == 200)
    assert (new.pickups, new.control.count()) == ([], 200)


def test_a_small_message_starts_as_soon_as_the_large_one_ahead_of_it_expires(start):
    guards, ran = start(), []
    job = dramatiq.actor(
        lambda cost: ran.append(cost), actor_name="job", rate_limit=Limit("10/hour", cost=lambda cost: cost)
    )
    for cost, until in ((5, None), (10, "1min"), (1, None)):
        job.send_with_options(args=(cost,), retry_until=until)
        guards.run_due()
    assert ran == [5]
    guards.travel("61s")
    assert ran == [5, 1] and len(guards.broker.dead_letters) == 1


def test_the_tester_follows_a_callable_as_time_passes(start):
    guards, ran, plan = start(), [], ["1/hour"]
    job = dramatiq.actor(lambda: ran.append(1), actor_name="job", rate_limit=lambda: plan[0])
    for _ in range(3):
        job.send()
    guards.run_due()
    plan[0] = "3/hour"
    guards.travel("5s")
    assert len(ran) == 3
