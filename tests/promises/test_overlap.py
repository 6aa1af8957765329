import threading
import time

import dramatiq
import pytest
from dramatiq.middleware import Shutdown, SkipMessage, TimeLimitExceeded
from support import most_at_once, wait_until

from dramatiq_guards import DROP


class Jobs:
    """Actors that run until the test lets them go."""

    def __init__(self):
        self.started, self.go = [], threading.Event()

    def actor(self, name="job", **options):
        def job(key, tag=None):
            self.started.append(tag or key)
            assert self.go.wait(30)

        return dramatiq.actor(job, actor_name=name, **options)

    def send(self, app, actor, *args, **options):
        """Returns once the message has started or been turned away."""

        def handled():
            return len(self.started) + sum(map(app.count, ("released", "dropped", "exhausted")))

        before = handled()
        actor.send_with_options(args=args, **options)
        wait_until(lambda: handled() > before)


@pytest.fixture
def jobs():
    yield (jobs := Jobs())
    jobs.go.set()


def test_one_key_runs_alone_and_in_order_with_one_release_each(anywhere, jobs):
    app = anywhere()
    job = jobs.actor(overlap_key="{key}", max_retries=1)
    app.work()
    for number in range(1, 9):
        jobs.send(app, job, "a", number)
    jobs.send(app, job, "b")
    assert jobs.started == [1, "b"]
    jobs.go.set()
    wait_until(lambda: len(jobs.started) == 9)
    assert jobs.started[2:] == list(range(2, 9))
    assert (app.count("released"), app.dead) == (7, [])


def test_one_key_keeps_its_order_under_a_rate_limit_too(anywhere, jobs):
    app = anywhere()
    job = jobs.actor(overlap_key="{key}", rate_limit="3/300ms", exception_threshold=5, max_retries=1)
    app.work()
    for number in range(12):
        jobs.send(app, job, "ab"[number % 2], ("ab"[number % 2], number))
    jobs.go.set()
    wait_until(lambda: len(jobs.started) == 12)
    for key in "ab":
        numbers = [number for each, number in jobs.started if each == key]
        assert numbers == sorted(numbers)
    assert app.dead == []


def test_a_message_that_waits_for_a_lock_spends_no_quota(anywhere, jobs):
    app = anywhere()
    job = jobs.actor(overlap_key="{key}", rate_limit="2/hour")
    app.work()
    for key in "aaaab":
        jobs.send(app, job, key)
    assert jobs.started == ["a", "b"]
    jobs.go.set()


@pytest.mark.parametrize("limit", [3, lambda key: 3])
def test_overlap_limit_is_the_number_of_holders(anywhere, limit):
    app, spans, together = anywhere(), [], threading.Barrier(3)

    @dramatiq.actor(overlap_key="{key}", overlap_limit=limit, max_retries=1)
    def job(key):
        start = time.monotonic()
        together.wait(30)
        # Long enough for a fourth holder to show.
        time.sleep(0.05)
        spans.append((start, time.monotonic()))

    for _ in range(12):
        job.send("a")
    app.work(threads=8)
    wait_until(lambda: len(spans) == 12)
    assert most_at_once(spans) == 3


@pytest.mark.parametrize("shared, started", [(False, ["a", "a"]), (True, ["a"])])
def test_a_key_belongs_to_its_actor_unless_shared(on_redis, jobs, shared, started):
    app = on_redis()
    actors = [jobs.actor(name, overlap_key="{key}", overlap_shared=shared) for name in ("one", "two")]
    app.work()
    for actor in actors:
        jobs.send(app, actor, "a")
    assert jobs.started == started
    jobs.go.set()


def test_a_prefix_keeps_two_apps_apart(on_redis, jobs):
    for prefix in ("one", "two"):
        app = on_redis(prefix=prefix)
        job = jobs.actor(overlap_key=True, queue_name=prefix)
        app.work()
        jobs.send(app, job, prefix)
    assert jobs.started == ["one", "two"]
    jobs.go.set()


def test_a_callable_may_ask_for_no_lock_and_a_message_may_name_its_key(on_redis, jobs):
    app = on_redis()
    job = jobs.actor(overlap_key=lambda key: None)
    app.work()
    for options in ({}, {}, {"overlap_key": "{text}"}, {"overlap_key": "{text}"}):
        jobs.send(app, job, "a", **options)
    assert len(jobs.started) == 3
    assert [(row.key, row.waiting) for row in app.control.status()] == [("@job:{text}", 1)]
    jobs.go.set()


def test_drop_discards_only_while_the_lock_is_held(anywhere, jobs):
    app = anywhere()
    job = jobs.actor(overlap_key=True, overlap_release=DROP)
    app.work()
    jobs.send(app, job, "first")
    jobs.send(app, job, "dropped")
    jobs.go.set()
    wait_until(lambda: not app.control.status())
    jobs.send(app, job, "later")
    assert jobs.started == ["first", "later"]


def test_release_zero_bounces_as_laravel_does(anywhere, jobs):
    app = anywhere()
    job = jobs.actor(overlap_key=True, overlap_release=0, max_retries=5)
    app.work()
    jobs.send(app, job, "holder")
    job.send("bouncer")
    wait_until(lambda: app.dead)
    assert app.count("released") == 5
    jobs.go.set()


@pytest.mark.parametrize("error", [ValueError, TimeLimitExceeded, Shutdown, SkipMessage, dramatiq.Retry])
def test_the_lock_is_freed_however_the_actor_ends(start, error):
    guards, ran = start(), []

    @dramatiq.actor(overlap_key=True)
    def job(fail):
        ran.append(fail)
        if fail:
            raise error()

    for fail in (True, False):
        job.send(fail)
        guards.run_due()
    assert ran == [True, False]


def test_a_later_middleware_that_skips_leaves_no_lock_and_spends_no_quota(start):
    guards, ran = start(), []

    class Skips(dramatiq.Middleware):
        def before_process_message(self, broker, message):
            if message.args[0] == "skip":
                raise SkipMessage()

    guards.broker.add_middleware(Skips())
    job = dramatiq.actor(lambda tag: ran.append(tag), actor_name="job", overlap_key=True, rate_limit="1/hour")
    for tag in ("skip", "run"):
        job.send(tag)
        guards.run_due()
    assert ran == ["run"]


def test_an_expired_holder_is_reported_and_cannot_free_the_next_ones_lock(on_redis, jobs):
    app, first_may_end = on_redis(), threading.Event()

    @dramatiq.actor(overlap_key="k", overlap_shared=True, overlap_expire_after="300ms")
    def slow():
        jobs.started.append("slow")
        first_may_end.wait(30)

    job = jobs.actor(overlap_key="k", overlap_shared=True)
    app.work()
    jobs.send(app, slow)
    job.send("second")
    wait_until(lambda: "second" in jobs.started)
    first_may_end.set()
    wait_until(lambda: app.count("lease_lost"))
    jobs.send(app, job, "third")
    assert jobs.started == ["slow", "second"]
    jobs.go.set()


def test_the_same_message_delivered_twice_does_not_overlap_itself(on_redis, jobs):
    app = on_redis()
    message = jobs.actor(overlap_key=True).message("a")
    app.work()
    for _ in range(3):
        app.broker.enqueue(message)
    wait_until(lambda: app.count("released") == 2)
    assert jobs.started == ["a"]
    jobs.go.set()
    wait_until(lambda: len(jobs.started) == 3)


def test_keys_hold_any_text_without_colliding(on_redis, jobs, caplog):
    keys = ["a", "A", "a ", "a\n", "a\\n", "", "\x00", "\x1b[31m", "\ud800", "é", "e\u0301", "{x}", "}", "*", "'\"]]"]
    keys += ["@job", "\\@job", "x" * 100_000, "x" * 100_000 + "y", "\\" * 200, "\\" * 201]
    app = on_redis()
    job = jobs.actor(overlap_key="{key}", overlap_shared=True)
    app.work(threads=len(keys) + 1)
    for key in keys * 2:
        jobs.send(app, job, key)
    rows = app.control.status()
    assert len(jobs.started) == len(rows) == len(keys)
    assert all(row.waiting == 1 and row.key.isprintable() and len(row.key) < 130 for row in rows)
    jobs.go.set()
    wait_until(lambda: len(jobs.started) == 2 * len(keys))


def test_a_set_gives_the_same_key_in_every_process(start):
    guards = start()
    options = {"overlap_key": lambda accounts: ("transfer", frozenset(accounts))}
    seen = []
    job = dramatiq.actor(lambda accounts: seen.extend(guards.control.status()), actor_name="job", **options)
    job.send(list("hgfedcba"))
    guards.join()
    assert [row.key for row in seen] == [f"@job:{('transfer', list('abcdefgh'))}"]
