"""``overlap_ordered``: one key's messages start in the order sent, and each only when the one before has ended."""

import time
from unittest.mock import Mock

import dramatiq
import pytest
from dramatiq.middleware import CurrentMessage, MiddlewareError, Shutdown
from support import endpoints, wait_until
from support.proxy import Proxy

from dramatiq_guards import DROP, ConfigurationError, Limit, Overlap, RetryAfter, StoreError, install


def ordered(ran, errors=None, name="job", **options):
    """``errors`` has, by number, what its first runs raise."""

    def run(key, number):
        ran.append(f"{key}{number}")
        if left := (errors or {}).get(f"{key}{number}"):
            raise left.pop()

    return dramatiq.actor(run, actor_name=name, **{"overlap_key": "{key}", "overlap_ordered": True} | options)


def of(key, ran):
    return [each for each in ran if each.startswith(key)]


@pytest.mark.parametrize(
    "error, options",
    [
        (OSError(), {}),
        (dramatiq.Retry(delay=5000), {}),
        (RetryAfter("5s"), {}),
        (RetryAfter("5s"), {"rate_limit": Limit("9/s", by="{key}")}),
        (OSError(), {"exception_threshold": 1, "exception_key": "{key}", "exception_decay": "1min"}),
        (OSError(), {"exception_threshold": 9, "exception_backoff": 0}),
    ],
    ids=str,
)
def test_a_message_keeps_the_front_until_it_succeeds_and_other_keys_go_on(start, error, options):
    guards, ran = start(), []
    job = ordered(ran, {"a0": [error, error]}, **options)
    for number in range(3):
        job.send("a", number), job.send("b", number)
    guards.run_due()
    assert of("b", ran) == ["b0", "b1", "b2"]
    guards.travel("5min")
    assert of("a", ran) == ["a0", "a0", "a0", "a1", "a2"] and guards.broker.dead_letters == []


def test_a_delay_and_a_priority_change_nothing_within_a_key(start):
    guards, ran = start(), []
    job = ordered(ran)
    job.send_with_options(args=("a", 0), delay=60_000)
    job.send_with_options(args=("a", 1), wait_priority=-5)
    job.send_with_options(args=("a", 2), delay=1000)
    guards.travel("59s")
    assert ran == []
    guards.travel("2s")
    assert ran == ["a0", "a1", "a2"]


def test_tenants_take_no_turns_within_a_key(start):
    guards, ran = start(), []
    job = ordered(ran, {"a0": [OSError()]}, fair_key="{number}")
    for number in range(3):
        job.send("a", number)
    guards.travel("5min")
    assert ran == ["a0", "a0", "a1", "a2"]


def test_a_message_keeps_the_front_while_no_worker_serves_its_queue(on_redis):
    app, ran = on_redis(), []
    first, second = (ordered(ran, name=name, queue_name=name, overlap_shared=True) for name in ("first", "second"))
    first.send("a", 0), second.send("a", 1), second.send("b", 0)
    app.work(queues={"second"})
    wait_until(lambda: "b0" in ran)
    # After 3 s with no worker, a lock that is not ordered would pass over that queue.
    time.sleep(4)
    assert ran == ["b0"]
    app.work(queues={"first"})
    wait_until(lambda: len(ran) == 3)
    assert ran == ["b0", "a0", "a1"]


def test_priority_chooses_between_keys(start):
    guards, ran = start(), []
    job = ordered(ran, rate_limit="1/min")
    guards.control.pause("@job", guard="rate")
    job.send("a", 0), job.send_with_options(args=("b", 0), wait_priority=-1)
    guards.control.resume("@job", guard="rate")
    guards.travel("2min")
    assert ran == ["b0", "a0"]


@pytest.mark.parametrize("ending", ["dead letter", "drop", "purge", "deadline"])
def test_the_next_starts_when_the_one_before_has_ended_in_any_way(start, ending):
    guards, ran = start(), []
    options = {"exception_threshold": 9, "exception_delete_when": KeyError, "exception_when": KeyError}
    job = ordered(ran, {"a0": [KeyError() if ending == "drop" else OSError()] * 9}, max_retries=1, **options)
    terms = {"retry_until": "20s"} if ending == "deadline" else {}
    first, _ = job.send_with_options(args=("a", 0), **terms), job.send("a", 1)
    guards.run_due()
    if ending == "purge":
        assert guards.control.purge(ids=first.message_id) == 1
    guards.travel("2min")
    assert ran[-1] == "a1" and ran.count("a1") == 1 and guards.control.count() == 0


def test_waiting_for_an_earlier_message_costs_no_attempt_and_why_names_it(start):
    guards, attempts = start(), []

    @dramatiq.actor(overlap_key=True, overlap_ordered=True, max_retries=0)
    def job():
        attempts.append(CurrentMessage.get_current_message().options["attempts"])

    first, second = job.send_with_options(delay=1000), job.send()
    guards.run_due()
    assert first.message_id in repr(guards.control.why(second.message_id))
    guards.travel("2s")
    assert attempts == [1, 1]


def test_the_order_holds_over_actors_and_several_locks(start):
    guards, ran = start(), []
    both = ordered(ran, {"ab1": [OSError()]}, "both", overlap_key=lambda key: list(key), overlap_shared=True)
    one = ordered(ran, {"a0": [OSError()]}, "one", overlap_shared=True, queue_name="other")
    one.send("a", 0), both.send("ab", 1), one.send("b", 2), one.send("c", 3)
    guards.travel("5min")
    assert [each for each in ran if each != "c3"] == ["a0", "a0", "ab1", "ab1", "b2"] and "c3" in ran[:2]


def test_a_pipelines_next_step_takes_its_place_when_it_is_sent(start):
    guards, ran = start(), []
    job, first = ordered(ran), dramatiq.actor(lambda: 7, actor_name="first")
    (first.message() | job.message("a")).run()
    guards.run_due()
    assert ran == ["a7"]


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"overlap_limit": 2}, "a limit above 1"),
        ({"overlap_key": ["{key}", Overlap("all", limit=3)]}, "a limit above 1"),
        ({"overlap_release": DROP}, "overlap_release other than WAIT"),
        ({"rate_limit": "1/s", "rate_limit_release": "5s"}, "rate_limit_release other than WAIT"),
        ({"unique_key": True}, "unique_key"),
    ],
    ids=str,
)
def test_what_cannot_keep_an_order_is_refused_at_start_up(stub, options, cause):
    install(stub)
    with pytest.raises(ConfigurationError, match=cause):
        ordered([], **options)


def test_it_needs_a_key(stub):
    install(stub)
    with pytest.raises(ConfigurationError, match="overlap_key"):
        dramatiq.actor(lambda: None, overlap_ordered=True)


def test_what_a_message_brings_is_refused_at_the_send(start):
    guards, ran = start(), []
    job = ordered(ran, overlap_limit=lambda number: number)
    with pytest.raises(ConfigurationError, match="a limit above 1"):
        job.send("a", 2)
    with pytest.raises(ConfigurationError, match="other than WAIT"):
        job.send_with_options(args=("a", 1), overlap_release=DROP)
    guards.run_due()
    assert (ran, guards.control.count()) == ([], 0)


def test_a_send_makes_one_request_and_a_flushed_queue_blocks_nothing(deploy, redis_server, cleanup):
    proxy = cleanup.enter_context(Proxy(redis_server.port))
    app, ran = deploy(url=proxy.url), []
    job = ordered(ran)
    for number in range(5):
        job.send("a", number)
    assert len(proxy.requests) == 5
    app.broker.flush_all()
    app.work()
    wait_until(lambda: len(ran) == 5)
    assert ran == [f"a{number}" for number in range(5)]


def test_a_failed_enqueue_blocks_nothing(on_redis, monkeypatch):
    app, ran = on_redis(waiting="broker"), []
    job = ordered(ran)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(app.broker, "do_enqueue", Mock(side_effect=OSError), raising=False)
        job.send("a", 0)
    job.send("a", 1)
    app.work()
    wait_until(lambda: "a1" in ran)


@pytest.mark.parametrize("on_store_error", ["hold", "run"])
def test_a_send_raises_while_the_store_is_down_unless_told_to_run(stub, redis_server, cleanup, on_store_error):
    install(stub, url=redis_server.url, on_store_error=on_store_error)
    job = ordered([])
    redis_server.kill()
    if on_store_error == "hold":
        with pytest.raises(StoreError):
            job.send("a", 0)
    else:
        job.send("a", 0)
    assert stub.queues["default"].qsize() == (on_store_error == "run")


def test_a_message_that_was_sent_before_the_option_keeps_the_front_too(on_redis):
    ran = []
    on_redis()
    ordered(ran, overlap_ordered=False).send("a", 0)
    app = on_redis()
    job = ordered(ran, {"a0": [OSError()]}, min_backoff=300, max_backoff=300)
    app.work()
    wait_until(lambda: ran)
    job.send("a", 1)
    wait_until(lambda: "a1" in ran)
    assert ran == ["a0", "a0", "a1"]


@pytest.mark.parametrize("option", ["overlap_key", "wait_priority"])
def test_a_message_keeps_the_front_while_a_callable_fails_in_the_worker(start, option):
    guards, ran, is_down = start(), [], False

    def look_up():
        if is_down:
            raise OSError
        return 1

    job = ordered(ran, **{option: look_up})
    job.send_with_options(args=("a", 0), delay=1000), job.send_with_options(args=("a", 1), delay=2000)
    is_down = True
    guards.travel("1s")
    is_down = False
    guards.travel("5min")
    assert ran == ["a0", "a1"]


@pytest.mark.parametrize("place", [0, 99], ids=["before the guards", "after them"])
def test_a_message_keeps_the_front_when_a_hook_fails_it(start, place):
    guards, ran, errors = start(), [], [Shutdown(), MiddlewareError("Not now.")]

    class Failing(dramatiq.Middleware):
        def before_process_message(self, broker, message):
            if errors and message.args == ("a", 0):
                raise errors.pop()

    guards.broker.middleware.insert(place, Failing())
    job = ordered(ran)
    job.send("a", 0), job.send("a", 1)
    guards.travel("5min")
    assert ran == ["a0", "a1"]


@pytest.mark.parametrize("options", [{"overlap_key": True, "overlap_ordered": True}, {"unique_key": True}], ids=str)
def test_a_message_that_a_hook_always_fails_runs_out_of_retries(start, options):
    guards, tries = start(), []

    class Failing(dramatiq.Middleware):
        def before_process_message(self, broker, message):
            tries.append(message.message_id)
            raise MiddlewareError("Never.")

    guards.broker.middleware.insert(0, Failing())
    dramatiq.actor(lambda: None, max_retries=2, **options).send()
    guards.travel("5min")
    assert (len(tries), len(guards.broker.dead_letters)) == (3, 1)


def test_the_order_holds_when_the_key_changes_under_a_backlog(start):
    guards, ran, name = start(), [], "old"
    job = ordered(ran, overlap_key=lambda: name, rate_limit="9/s")
    guards.control.pause("@job", guard="rate")
    job.send("a", 0), job.send_with_options(args=("a", 1), delay=60_000), job.send("a", 2)
    name = "new"
    guards.travel("20s")
    guards.control.resume("@job", guard="rate")
    guards.travel("2min")
    assert ran == ["a0", "a1", "a2"]


def test_a_message_that_cannot_be_read_keeps_the_front(start, cleanup):
    class Picky(dramatiq.JSONEncoder):
        unreadable = b"no message has this"

        def decode(self, data):
            return super().decode(b"?" if self.unreadable in data else data)

    cleanup.callback(dramatiq.set_encoder, dramatiq.get_encoder())
    dramatiq.set_encoder(encoder := Picky())
    guards, ran = start(waiting="store"), []
    job = ordered(ran)
    first, _ = job.send_with_options(args=("a", 0), delay=1000), job.send("a", 1)
    encoder.unreadable = first.message_id.encode()
    guards.travel("2s")
    del encoder.unreadable
    guards.travel("6min")
    assert ran == ["a0", "a1"]


def test_a_message_that_the_broker_delivers_twice_keeps_its_place(on_redis):
    app, ran = on_redis(), []
    job = ordered(ran)
    app.control.pause("@job:a")
    sent = job.message("a", 0).copy(options={"redis_message_id": "the same"})
    app.work(threads=1)
    for number in (1, 2):
        app.broker.do_enqueue("default", "the same", sent.encode())
        wait_until(lambda: not app.broker.client.exists("dramatiq:default.msgs"))
        job.send("a", number)
    app.control.resume("@job:a")
    wait_until(lambda: len(ran) == 3)
    assert ran == ["a0", "a1", "a2"]


@pytest.mark.newest_only
def test_safety_copies_bring_the_order_back_when_the_store_has_lost_its_data(on_redis, redis_server):
    app, ran, client = on_redis(waiting="broker"), [], redis_server.client
    job = ordered(ran)
    job.send_with_options(args=("a", 0), delay=5000)
    for number in range(1, 20):
        job.send("a", number)
    client.delete(*client.keys("{dramatiq-guards}*"))
    app.work()
    wait_until(lambda: len(ran) == 20)
    assert ran == [f"a{number}" for number in range(20)]


@pytest.mark.newest_only
def test_no_key_loses_its_order_through_failures_an_outage_and_kills(tmp_path):
    endpoints.check_order(300, 20, tmp_path)
