"""Unique and debounced jobs, through workers in this process."""

import threading
import time
from decimal import Decimal

import dramatiq
import pytest
from dramatiq import group, pipeline
from dramatiq.middleware import MiddlewareError
from support import released, wait_until
from support.clocks import takes
from support.proxy import Proxy
from support.servers import RedisServer

from dramatiq_guards import DROP, ConfigurationError, RetryAfter, install
from dramatiq_guards._ops.wording import hold_text

HOUR = 3_600_000


class Indexer:
    """An actor that notes its runs. While ``free`` is clear, they do not end."""

    def __init__(self, fails=0, error=None, **options):
        self.runs, self.times, self.free = [], [], threading.Event()
        self.free.set()

        def index(record, version=0):
            self.runs.append(version)
            self.times.append(time.time())
            assert self.free.wait(30)
            if len(self.runs) <= fails:
                raise error or ValueError("not yet")
            return version

        self.actor = dramatiq.actor(index, **{"unique_key": "{record}", "max_retries": 0} | options)
        self.send = self.actor.send

    def burst(self, first, last, record=7):
        return [self.send(record, version) for version in range(first, last + 1)]


class Refusal(dramatiq.Middleware):
    """Makes an enqueue fail after the guards have seen it."""

    def before_enqueue(self, broker, message, delay):
        if message.options.get("refused"):
            raise MiddlewareError("refused")


def fail_to_send(actor, *args):
    if not any(isinstance(each, Refusal) for each in actor.broker.middleware):
        actor.broker.add_middleware(Refusal())
    with pytest.raises(MiddlewareError):
        actor.send_with_options(args=args, refused=True)


def settle_down(app, index, sends):
    wait_until(lambda: app.count("collapsed") + app.count("dropped") + len(index.runs) >= sends)
    wait_until(lambda: not app.control.status())
    assert app.dead == []


def test_sends_while_no_worker_runs_give_one_run_with_the_last_arguments(anywhere):
    app, index = anywhere(), Indexer()
    index.burst(1, 50)
    app.work(), app.work()
    settle_down(app, index, 50)
    assert index.runs == [50]
    assert {(event.kind, event.guard, event.key) for event in app.events} == {("collapsed", "Unique", "@index:7")}


def test_sends_during_a_run_give_exactly_one_more(anywhere):
    app, index = anywhere(), Indexer()
    app.work()
    index.free.clear()
    index.send(7, 1)
    wait_until(lambda: index.runs)
    for version in range(2, 21):
        index.send(7, version)
        wait_until(lambda: app.count("collapsed") == version - 2 and app.control.count() == 1)  # noqa: B023
    (row,) = app.control.status(guard="unique")
    assert (row.guard, row.key, row.holders, row.waiting) == ("Unique", "@index:7", 1, 1)
    index.free.set()
    settle_down(app, index, 20)
    assert index.runs == [1, 20]
    assert app.count("released") == 0


def test_sends_collapse_across_other_work_in_a_backed_up_queue(on_redis):
    app, index = on_redis(), Indexer()
    other = dramatiq.actor(lambda: time.sleep(0.05), actor_name="other")
    for version in (1, 2):
        index.send(7, version)
        # The gap is longer than a message waits for one that its queue has passed.
        for _ in range(60 if version == 1 else 0):
            other.send()
    app.work(2)
    settle_down(app, index, 2)
    assert index.runs == [2]


def test_endless_sends_on_a_backed_up_queue_still_run(on_redis):
    app, index = on_redis(), Indexer()
    other, versions = dramatiq.actor(lambda: time.sleep(0.005), actor_name="other"), iter(range(10**6))

    @dramatiq.actor
    def sender():
        index.send(7, next(versions))
        other.send()
        sender.send()

    for _ in range(30):
        sender.send()
    app.work(2)
    wait_until(lambda: len(index.runs) >= 3)
    assert index.runs == sorted(index.runs)
    assert app.count("collapsed") > len(index.runs)


def test_endless_sends_do_not_lose_their_place_in_a_busy_line(on_redis):
    app, index = on_redis(), Indexer(rate_limit="1/100ms", max_retries=1)

    @dramatiq.actor
    def sender():
        index.send(7, "endless")
        sender.send()

    app.control.pause("@index", guard="rate")
    app.work(2)
    index.send(7, "endless")
    wait_until(app.control.count)
    for record in range(100, 140):
        index.send(record, "other")
    for _ in range(10):
        sender.send()
    wait_until(lambda: app.control.count() > 40)
    app.control.resume("@index", guard="rate")
    wait_until(lambda: "endless" in index.runs)
    assert index.runs.index("endless") < 30


def test_a_newer_send_takes_its_place_in_line_and_spends_no_more_quota(start):
    guards, index = start(), Indexer(rate_limit="1/min", max_retries=1)
    for record, version in [(1, 1), (2, 2), (3, 3), (2, 4), (2, 5)]:
        index.send(record, version)
        guards.run_due()
    assert guards.control.count() == 2
    guards.travel("2min")
    assert index.runs == [1, 5, 3]
    assert guards.kinds().count("collapsed") == 2


def test_a_collapsed_message_ends_as_a_dropped_one_does(start):
    guards, index = start(), Indexer(debounce="5s", store_results=True)
    first = index.send(7, 1)
    guards.run_due()
    last = index.send(7, 2)
    guards.travel("5s")
    assert (first.get_result(), last.get_result()) == (None, 2)


def test_the_send_after_a_run_is_not_lost_to_another_guards_drop(anywhere):
    app, index = anywhere(), Indexer(overlap_key="{record}", overlap_release=DROP, exception_threshold=3)
    app.work()
    index.free.clear()
    index.send(7, 1)
    wait_until(lambda: index.runs)
    index.send(7, 2)
    wait_until(app.control.count)
    index.free.set()
    wait_until(lambda: index.runs == [1, 2])


def test_a_failed_enqueue_does_not_cost_the_send_before_it(anywhere):
    app, index = anywhere(), Indexer()
    index.burst(1, 3)
    fail_to_send(index.actor, 7, 4)
    app.work()
    settle_down(app, index, 3)
    assert index.runs == [3]


@pytest.mark.parametrize("until", ["start", "end"])
def test_a_flushed_queue_or_a_dead_letter_blocks_no_later_send(on_redis, until):
    app, index = on_redis(), Indexer(fails=1, unique_until=until)
    index.send(7, 1)
    app.broker.flush_all()
    app.work()
    index.send(7, 2)
    wait_until(lambda: app.dead)
    index.send(7, 3)
    wait_until(lambda: index.runs == [2, 3])


@pytest.mark.parametrize(("sends", "runs"), [([1], [1, 1]), ([1, 2], [1, 2])])
def test_a_retry_runs_unless_a_newer_send_has_arrived(start, sends, runs):
    guards, index = start(), Indexer(fails=1, max_retries=1)
    for version in sends:
        index.send(7, version)
        guards.run_due()
    guards.travel("5min")
    assert index.runs == runs


def test_a_second_delivery_runs_after_the_first(on_redis, redis_server):
    app, index = on_redis(), Indexer()
    message = index.send(7, 1)
    app.broker.do_enqueue("default", "twin", message.copy(options={"redis_message_id": "twin"}).encode())
    app.work()
    wait_until(lambda: index.runs == [1, 1])


def test_until_end_drops_sends_during_a_run_even_if_they_arrive_after_it(on_redis):
    app, index = on_redis(), Indexer(unique_until="end")
    app.work(1)
    index.free.clear()
    index.send(7, 1)
    wait_until(lambda: index.runs)
    index.burst(2, 5)
    index.free.set()
    wait_until(lambda: app.count("dropped") == 4)
    index.send(7, 6)
    wait_until(lambda: index.runs == [1, 6])


@pytest.mark.parametrize(
    "options", [{"min_backoff": 600_000}, {"exception_threshold": 9, "exception_backoff": "10min"}], ids=str
)
def test_until_end_drops_sends_between_retries(start, options):
    guards, index = start(), Indexer(fails=1, unique_until="end", max_retries=1, **options)
    index.send(7, 1)
    guards.travel("4min")
    index.send(7, 2)
    guards.travel("30min")
    index.send(7, 3)
    guards.join()
    assert index.runs == [1, 1, 3]


def test_until_end_drops_sends_while_a_retry_waits_in_line(start):
    guards = start()
    index = Indexer(fails=1, unique_until="end", max_retries=5, max_backoff=1000, rate_limit="1/hour")
    index.send(7, 1)
    guards.travel("30min")
    index.send(7, 2)
    guards.travel("3h")
    assert index.runs == [1, 1]


def test_until_end_keeps_the_send_after_a_run_that_a_circuit_counts_as_slow(start):
    guards, runs = start(), []

    @dramatiq.actor(unique_key="one", unique_until="end", exception_threshold=9, exception_slow="1ms")
    def slow(number):
        runs.append(number)
        takes(1)

    for number in range(2):
        slow.send(number)
        guards.join()
    assert runs == [0, 1] and "slow_run" in guards.kinds()


def test_until_end_forgets_a_retry_that_was_flushed(on_redis):
    app, index = on_redis(lease="300ms"), Indexer(fails=1, unique_until="end", max_retries=1, max_backoff=500)
    app.work(queues={"default"}).consumers["default.DQ"].pause()
    index.send(7, 1)
    wait_until(lambda: app.broker.client.hlen("dramatiq:default.DQ.msgs"))
    app.stop()
    app.broker.flush_all()
    app.work()
    wait_until(lambda: index.send(7, 2) and 2 in index.runs, interval=0.1)


@pytest.mark.parametrize("until", ["start", "end"])
def test_a_job_may_send_its_own_successor(start, until):
    guards, pages = start(), []

    @dramatiq.actor(unique_key="crawl", unique_until=until, max_retries=0)
    def crawl_page(page):
        pages.append(page)
        if page < 4:
            crawl_page.send_with_options(args=(page + 1,), delay=60_000 if page % 2 else None)

    crawl_page.send(0)
    guards.travel("5min")
    assert pages == [0, 1, 2, 3, 4]


def test_a_delayed_send_holds_up_no_earlier_one_and_outlasts_a_later_one_that_runs_before_it_is_due(start):
    guards, index = start(), Indexer()
    guards.control.pause("@index:7")
    index.send(7, 1)
    index.actor.send_with_options(args=(7, 2), delay=3_600_000)
    guards.control.resume("@index:7")
    guards.run_due()
    assert index.runs == [1]
    index.send(7, 3)
    guards.travel("2h")
    assert index.runs == [1, 3, 2]


@pytest.mark.parametrize(("paused_for", "runs"), [("1h", [2, 1]), ("9h", [2])])
def test_a_delayed_send_gives_way_only_to_a_run_that_starts_once_it_is_due(start, paused_for, runs):
    guards, index = start(), Indexer()
    guards.control.pause("@index:7", paused_for)
    index.actor.send_with_options(args=(7, 1), delay=8 * HOUR)
    index.send(7, 2)
    guards.travel("10h")
    assert index.runs == runs


def test_delayed_sends_that_come_due_after_a_later_run_collapse_into_one(start):
    guards, index = start(), Indexer(debounce="1min")
    for version in range(1, 4):
        index.actor.send_with_options(args=(7, version), delay=8 * HOUR + version * 1000)
    index.send(7, 4)
    guards.travel("9h")
    assert index.runs == [4, 3]


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (dramatiq.Retry(delay=30 * HOUR), {}),
        (RetryAfter("30h"), {}),
        (ValueError(), {"exception_threshold": 9, "exception_backoff": "30h"}),
    ],
    ids=["retry", "retry after", "circuit"],
)
def test_a_retry_gives_way_to_a_newer_run_however_late_it_comes(start, error, options):
    guards, index = start(), Indexer(fails=1, error=error, max_retries=3, **options)
    for version in (1, 2):
        index.send(7, version)
        guards.run_due()
    guards.travel("31h")
    assert index.runs == [1, 2]


@pytest.mark.parametrize("is_a_retry", [False, True])
def test_a_message_gives_way_to_a_newer_one_however_long_it_has_waited_in_line(start, is_a_retry):
    guards = start()
    index = Indexer(fails=is_a_retry, error=RetryAfter("3d"), max_retries=3, rate_limit="100/s")
    if not is_a_retry:
        guards.control.pause("@index", "3d")
    index.send(7, 1)
    guards.travel("2d")
    index.actor.send_with_options(args=(7, 2), wait_priority=-1)
    guards.travel("1min")
    assert guards.control.count() == 1
    guards.travel("2d")
    assert index.runs == [1] * is_a_retry + [2]


@pytest.mark.parametrize("idle_for", ["1s", "2d"])
@pytest.mark.parametrize(("newer_waits", "runs"), [(True, [1, 2]), (False, [1, 2, 1])])
def test_a_dead_letter_that_is_enqueued_again_replaces_no_other(start, idle_for, newer_waits, runs):
    guards, index = start(), Indexer(fails=1)
    index.send(7, 1)
    guards.travel(idle_for)
    (dead,) = guards.broker.dead_letters
    if newer_waits:
        guards.control.pause("@index:7", "1h")
    index.send(7, 2)
    guards.run_due()
    guards.broker.enqueue(dramatiq.Message.decode(dead.encode()))
    guards.travel("2h")
    assert index.runs == runs


@pytest.mark.parametrize("priorities", [(-1, 10), (10, -1, 10, 10)], ids=str)
@pytest.mark.parametrize("options", [{}, {"debounce": "100ms"}], ids=str)
def test_the_most_urgent_priority_of_collapsed_sends_survives(start, priorities, options):
    guards, index = start(), Indexer(rate_limit="1/hour", max_retries=1, **options)
    for record in (1, 2):
        index.send(record, f"other {record}")
        guards.travel("200ms")
    for version, priority in enumerate(priorities, 1):
        index.actor.send_with_options(args=(7, version), wait_priority=priority)
        guards.run_due()
    guards.travel("3h")
    assert index.runs == ["other 1", len(priorities), "other 2"]


def test_pipelines_groups_and_messages_with_callbacks_never_collapse(start):
    guards, index = start(), Indexer(debounce="1min", pipe_ignore=True)
    done = dramatiq.actor(lambda *args: None, actor_name="done")
    guards.control.pause("@index:7")
    group([index.actor.message(7, 1), index.actor.message(7, 2)]).run()
    pipeline([index.actor.message(7, 3), index.actor.message(7, 4)]).run()
    index.actor.send_with_options(args=(7, 5), on_success=done)
    index.actor.send_with_options(args=(7, 6), on_failure=done)
    index.burst(7, 8)
    guards.run_due()
    guards.control.resume("@index:7")
    guards.run_due()
    assert sorted(index.runs) == [1, 2, 3, 4, 5, 6]
    guards.travel("1min")
    assert index.runs[6:] == [8]


def test_one_message_object_may_be_sent_again(start):
    guards, index = start(), Indexer()
    message = index.send(7, 1)
    guards.join()
    index.send(7, 2)
    guards.join()
    guards.broker.enqueue(message)
    guards.join()
    assert index.runs == [1, 2, 1]


def test_a_debounced_job_runs_when_its_key_has_been_quiet(start):
    guards, index = start(), Indexer(debounce="10s")
    for version in range(3):
        index.send(7, version)
        sent_at = time.time()
        guards.travel("8s")
    assert (index.runs, guards.control.count("@index:7")) == ([], 1)
    guards.travel("1min")
    assert index.runs == [2]
    assert index.times[0] - sent_at == pytest.approx(10, abs=1)
    assert guards.kinds() == ["collapsed"] * 2


@pytest.mark.parametrize(("options", "longest"), [({}, 100), ({"debounce_max_wait": "35s"}, 35)])
def test_endless_sends_run_by_the_longest_wait(start, options, longest):
    guards, index = start(), Indexer(debounce="10s", **options)
    began = time.time()
    for version in range(longest // 8 + 1):
        index.send(7, version)
        guards.travel("8s")
    assert index.runs == [version]
    assert index.times[0] - began == pytest.approx(longest, abs=1)


def test_operators_find_a_debounced_message_by_any_of_its_keys(start):
    guards, index = start(limiters={"search": "5/s"}), Indexer(debounce="1h", rate_limit="search")
    message = index.send(7, 1)
    guards.run_due()
    assert [row.id for row in guards.control.list("search")] == [message.message_id]
    answer = guards.control.why(message.message_id)
    assert hold_text(answer) == "Unique holds it until its sends have paused, on @index:7, for another 1h."
    assert answer.starts_in == pytest.approx(3_600_000, abs=60_000)


def test_a_purged_or_failed_send_does_not_cut_a_later_debounce_short(start):
    guards, index = start(), Indexer(debounce="10s")
    index.send(7, 1)
    guards.run_due()
    assert guards.control.purge("@index:7") == 1
    fail_to_send(index.actor, 7, 2)
    guards.travel("1h")
    index.send(7, 3)
    guards.travel("5s")
    assert index.runs == []
    guards.travel("6s")
    assert index.runs == [3]


def runs_of(guards, function, calls, **options):
    runs = []
    actor = dramatiq.actor(function(runs), actor_name="job", debounce="1h", **options)
    for args, kwargs in calls:
        actor.send(*args, **kwargs)
    guards.travel("2h")
    return len(runs)


def test_equal_arguments_give_one_key_however_they_are_passed(start):
    missing = object()
    calls = [
        ((1, {"a": 1, "b": [2]}), {}),
        ((1.0,), {"data": {"b": (2,), "a": 1}}),
        ((), {"tags": ["x"], "data": {"a": 1, "b": [2]}, "id": 1}),
    ]
    assert runs_of(start(), lambda runs: lambda id, data, tags=("x",), rest=missing: runs.append(id), calls) == 1


def test_arguments_that_only_another_encoder_carries_give_exact_keys(start, cleanup):
    cleanup.callback(dramatiq.set_encoder, dramatiq.get_encoder())
    dramatiq.set_encoder(dramatiq.PickleEncoder())
    values = [{1, 9}, frozenset([9, 1]), [1, 9], Decimal("0.5"), Decimal("0.5"), "0.5"]
    assert runs_of(start(), lambda runs: lambda value: runs.append(value), [((each,), {}) for each in values]) == 4


@pytest.mark.parametrize("key", [True, "{a}:{b}", "{a}{b}", "x{a!s}1{b:>1}", lambda a, b: (a, b)])
def test_different_arguments_never_share_a_key(start, key):
    pairs = [("1:2", "3"), ("1", "2:3"), ("12", "3"), ("1", "23"), ("11", "1"), ("1", "11"), ("", ":"), (":", "")]
    if not isinstance(key, str):
        pairs += [(1, 2), ("1", 2), (True, 2), ([1], 2), (None, 2), ("None", 2)]
    calls = [(pair, {}) for pair in pairs * 2]
    assert runs_of(start(), lambda runs: lambda a, b: runs.append(a), calls, unique_key=key) == len(pairs)


def test_a_key_shows_a_templates_values_but_not_all_the_arguments(start):
    guards = start()
    dramatiq.actor(lambda shop, id: None, actor_name="a", unique_key="{shop}:{id}", debounce="1s").send("eu-1", 7)
    dramatiq.actor(lambda secret: None, actor_name="b", debounce="1s").send("hunter2")
    guards.run_due()
    first, second = sorted(row.key for row in guards.control.status())
    assert first == "@a:eu-1:7"
    assert second.startswith("@b:") and "hunter2" not in second


def test_a_key_of_none_is_unguarded_and_one_that_raises_fails_in_the_worker(start):
    guards, index = start(), Indexer(unique_key=lambda record: None if record else 1 / 0, debounce="1min")
    index.burst(1, 2)
    index.send(0)
    with pytest.raises(ZeroDivisionError):
        guards.join()
    assert sorted(index.runs) == [1, 2]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"unique_key": "record"}, "Write '{record}'"),
        ({"unique_key": "{recrod}"}, "Did you mean 'record'"),
        ({"unique_key": ""}, "it is empty"),
        ({"unique_until": "end"}, "Add unique_key"),
        ({"unique_key": True, "unique_until": "done"}, "'start'"),
        ({"unique_key": True, "debounce_max_wait": "5s"}, "Add debounce"),
        ({"debounce": "5s", "debounce_max_wait": "1s"}, "at least as long"),
        ({"debounce": True}, "debounce"),
        ({"debounce": "soon"}, "debounce"),
    ],
)
def test_a_bad_option_is_refused_with_its_fix(stub, options, advice):
    install(stub)
    with pytest.raises(ConfigurationError, match=advice):
        dramatiq.actor(lambda record: None, actor_name="job", **options)


def test_variables_and_check(start, monkeypatch):
    monkeypatch.setenv("DRAMATIQ_GUARDS_UNIQUE_UNTIL", "End")
    monkeypatch.setenv("DRAMATIQ_GUARDS_DEBOUNCE_MAX_WAIT", "1min")
    guards = start()
    dramatiq.actor(lambda: None, actor_name="job", debounce=5, on_success="job", max_retries=0)
    dramatiq.actor(lambda: None, actor_name="plain")
    explanation = guards.control.check()
    assert list(explanation.actors) == ["job"]
    shown = explanation.actors["job"]
    assert (shown["unique_key"], shown["debounce"]) == (("True", "debounce"), ("5ms", "actor"))
    assert shown["unique_until"] == ("end", "DRAMATIQ_GUARDS_UNIQUE_UNTIL")
    assert shown["debounce_max_wait"] == ("1m", "DRAMATIQ_GUARDS_DEBOUNCE_MAX_WAIT")
    milliseconds, callback = explanation.warnings
    assert "never collapsed" in callback and "write '5s'" in milliseconds


def test_a_send_makes_one_request_and_an_unguarded_one_makes_none(on_redis, redis_server):
    with Proxy(redis_server.port) as proxy:
        on_redis(url=proxy.url)
        dramatiq.actor(lambda: None, actor_name="other", rate_limit="1/s").send()
        assert proxy.requests == []
        Indexer(debounce="1s").burst(1, 20)
        assert len(proxy.requests) == 20


def test_a_store_that_is_down_is_asked_by_one_send_and_loses_none(on_redis, redis_server):
    with Proxy(redis_server.port) as proxy:
        app, index = on_redis(url=proxy.url), Indexer()
        index.send(7, 0)
        proxy.loses_reply = lambda request: True
        index.burst(1, 5)
        # A request whose connection broke is repeated once.
        assert sum(b"@index:7" in request for request in proxy.requests) == 1 + 2
        assert app.count("store_error") == 1
        proxy.loses_reply = lambda request: False
        wait_until(lambda: index.send(8, 9) and any(b"@index:8" in request for request in proxy.requests))
        app.work()
        wait_until(lambda: set(index.runs) >= {0, 1, 2, 3, 4, 5})
        app.stop()


def test_a_debounced_send_that_found_the_store_down_does_not_overtake_an_earlier_one(on_redis, redis_server):
    with Proxy(redis_server.port) as proxy:
        app, index = on_redis(url=proxy.url), Indexer(debounce="1s")
        app.work()
        index.send(7, 1)
        wait_until(lambda: app.control.count() or index.runs)
        proxy.loses_reply = lambda request: b'"until_end":' in request
        index.send(7, 2)
        wait_until(lambda: index.runs[-1:] == [2] and not app.control.status())
        app.stop()
    assert index.runs == [1, 2]


def test_a_store_that_loses_its_data_loses_no_debounced_send(on_redis, cleanup):
    store = cleanup.enter_context(RedisServer())
    app, index = on_redis(url=store.url), Indexer(debounce="1s")
    # On a slow machine, this holds the message if its debounce ends too soon. It is lost with the data.
    app.control.pause("@index:7")
    index.burst(1, 5)
    app.work()
    wait_until(lambda: app.count("collapsed") == 4 and app.control.count() == 1)
    store.client.flushall()
    wait_until(lambda: index.runs == [5])


def test_most_of_a_backlog_collapses_without_a_second_trip_through_its_queue(on_redis, redis_server):
    app, index = on_redis(), Indexer()
    index.burst(1, 400)
    redis_server.client.config_resetstat()
    app.work(8)
    settle_down(app, index, 400)
    assert index.runs == [400]
    commands = redis_server.client.info("commandstats")
    assert commands.get("cmdstat_rpush", {"calls": 0})["calls"] < 240
    # Each of the guards' scripts reads the clock once.
    assert commands["cmdstat_time"]["calls"] < 300


def test_a_key_runs_although_its_worker_always_has_a_newer_send(on_redis):
    app, index = on_redis(), Indexer()

    @dramatiq.actor
    def flood():
        time.sleep(0.01)
        index.send(7), flood.send()

    for _ in range(100):
        index.send(7), flood.send()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dramatiq.worker, "QUEUE_PREFETCH", 40)
        app.work(2)
    wait_until(lambda: len(index.runs) > 1)


@pytest.mark.parametrize("by_callable", [False, True])
def test_an_urgent_send_in_the_middle_of_a_backlog_passes_its_priority_on(on_redis, by_callable):
    def priority(version):
        return {"other": 0, 150: -1}.get(version, 10)

    app = on_redis()
    index = Indexer(rate_limit="1/300ms", max_retries=1, wait_priority=priority if by_callable else None)
    app.control.pause("@index", guard="rate")
    for record, version in [(1, "other"), *((7, version) for version in range(1, 201))]:
        own = {} if by_callable else {"wait_priority": priority(version)}
        index.actor.send_with_options(args=(record, version), **own)
    app.work(8)
    wait_until(lambda: app.count("collapsed") == 199 and app.control.count() == 2)
    app.control.resume("@index", guard="rate")
    wait_until(lambda: len(index.runs) == 2)
    assert index.runs == [200, "other"]


def test_a_backlog_of_one_key_keeps_constant_state_that_then_goes_away(on_redis, redis_server):
    app, index, client = on_redis(lease="300ms"), Indexer(), redis_server.client
    index.burst(1, 1000)
    assert sum(map(client.memory_usage, client.keys("{dramatiq-guards}*"))) < 1500
    app.work()
    settle_down(app, index, 1000)
    assert index.runs == [1000]
    wait_until(lambda: [key for key in client.keys("{dramatiq-guards}*") if client.pttl(key) == -1] == [])


@pytest.mark.newest_only
@pytest.mark.parametrize("worker_is_old", [False, True])
def test_sends_collapse_across_this_release_and_the_last(fleet, worker_is_old):
    workers = fleet("""
        broker = make_broker()
        index = dramatiq.actor(lambda version: record("run", version=version), actor_name="index", unique_key="one")
    """)
    old = workers.on_release(released.FORMAT_2)
    for version, release in enumerate([old, {}, old, {}]):
        workers.run(f"index.send({version})", **release)
    workers.start(1, 1, **(old if worker_is_old else {}))
    workers.wait_for("collapsed", 3)
    assert [run["version"] for run in workers.wait_for("run")] == [3]
