import logging
import random
import threading
import time

import dramatiq
import pytest
from dramatiq.middleware import Shutdown, TimeLimitExceeded
from support import wait_until
from support.clocks import takes
from werkzeug.test import Client

from dramatiq_guards import DROP, PER_MESSAGE, Backoff, ConfigurationError, MaxAttemptsExceeded, install, web


class Service:
    def __init__(self, error=ConnectionError):
        self.error, self.calls = error, []

    def actor(self, name="call", **options):
        def call(tag=None):
            self.calls.append(tag)
            if self.error:
                raise self.error("service is down")

        return dramatiq.actor(call, actor_name=name, **options)


def send(guards, actor, *tags):
    for tag in tags:
        actor.send(tag)
        guards.run_due()


def test_the_circuit_opens_for_a_full_decay_and_probes_with_one_message_at_a_time(start):
    guards, service = start(), Service()
    call = service.actor(exception_threshold=2, exception_decay="10min", exception_backoff="5min")
    send(guards, call, "a")
    guards.travel("1min")
    send(guards, call, "b", "c", "d")
    guards.travel("9m30s")
    assert service.calls == ["a", "b"]
    guards.travel("31s")
    assert service.calls == ["a", "b", "c"]
    guards.travel("10min")
    assert service.calls == ["a", "b", "c", "d"]
    service.error = None
    guards.travel("10min")
    assert sorted(service.calls[4:]) == list("abcd")
    assert [kind for kind in guards.kinds() if "circuit" in kind] == ["circuit_opened"] * 3 + ["circuit_closed"]


def test_one_probe_runs_at_a_time_and_the_next_is_another_message(anywhere):
    app, calls, answer = anywhere(), [], threading.Semaphore(0)

    @dramatiq.actor(exception_threshold=1, exception_probe_after="100ms", exception_backoff=0)
    def call(number):
        calls.append(number)
        if len(calls) <= 3:
            assert len(calls) == 1 or answer.acquire(timeout=30)
            raise ConnectionError

    call.send(0)
    app.work()
    wait_until(lambda: app.count("circuit_opened"))
    app.work()
    for number in range(1, 6):
        call.send(number)
    wait_until(lambda: len(calls) == 2 and app.control.count() == 5)
    answer.release()
    wait_until(lambda: len(calls) == 3 and app.control.count() == 5)
    assert calls[1] != calls[2]
    answer.release()
    wait_until(lambda: sorted(calls[3:]) == list(range(6)))


def test_true_means_ten_exceptions_and_ten_minutes(start):
    guards, service = start(), Service()
    send(guards, service.actor(exception_threshold=True), *range(12))
    assert len(service.calls) == 10
    assert [event.delay for event in guards.events if event.kind == "circuit_opened"] == [600_000]
    assert next(event.delay for event in guards.events if event.kind == "released") == 5000


def test_a_success_clears_the_count_and_old_exceptions_do_not_count(start):
    guards, service = start(), Service()
    call = service.actor(exception_threshold=3, exception_decay="1min", exception_backoff="1day")
    for error in [OSError, OSError, None, OSError, OSError]:
        service.error = error
        send(guards, call, 1)
    guards.travel("61s")
    send(guards, call, 1, 2)
    assert "circuit_opened" not in guards.kinds()
    send(guards, call, 3)
    assert "circuit_opened" in guards.kinds()


@pytest.mark.parametrize(
    "key, calls",
    [(None, ["a1", "b1"]), ("api", ["a1"]), (lambda tag: tag[1], ["a1", "a2"]), (PER_MESSAGE, ["a1", "a2", "b1"])],
)
def test_what_a_circuit_is_keyed_by(start, key, calls):
    guards, service = start(), Service()
    send(guards, service.actor("a", exception_threshold=1, exception_key=key), "a1", "a2")
    send(guards, service.actor("b", exception_threshold=1, exception_key=key), "b1")
    guards.travel("1min")
    assert service.calls == calls


def test_a_message_names_its_own_circuit(start):
    guards, service = start(), Service()
    call = service.actor(exception_threshold=1)
    for key in ("{a}", "{a}", PER_MESSAGE):
        call.send_with_options(exception_key=key)
        guards.run_due()
    assert len(service.calls) == 2


@pytest.mark.parametrize(
    "backoff, delays",
    [("2min", [120, 120]), (0, [0, 0]), (Backoff("5s"), [5, 15]), (lambda error: f"{len(error.args)}s", [1, 1])],
)
def test_the_backoff_replaces_the_actors_own(start, backoff, delays):
    guards = start()
    call = Service().actor(exception_threshold=9, exception_backoff=backoff, min_backoff=10**9, max_retries=2)
    send(guards, call, 1)
    guards.travel("5min")
    assert [event.delay / 1000 for event in guards.events if event.kind == "released"] == delays
    assert len(guards.broker.dead_letters) == 1


@pytest.mark.parametrize(
    "options, error, counted",
    [
        ({}, ValueError, True),
        ({}, TimeLimitExceeded, True),
        ({}, Shutdown, False),
        ({}, dramatiq.Retry, False),
        ({}, dramatiq.RateLimitExceeded, False),
        ({"exception_when": Exception}, dramatiq.RateLimitExceeded, False),
        ({"exception_when": (OSError, dramatiq.RateLimitExceeded)}, dramatiq.RateLimitExceeded, True),
        ({"throws": KeyError}, KeyError, False),
        ({"exception_when": OSError}, ConnectionError, True),
        ({"exception_when": (OSError, KeyError)}, ValueError, False),
        ({"exception_when": lambda error: "down" in str(error)}, ValueError, True),
        ({"exception_when": lambda error: False}, ValueError, False),
    ],
)
def test_which_exceptions_count(start, options, error, counted):
    guards = start()
    send(guards, Service(error).actor(exception_threshold=1, **options), 1)
    assert ("circuit_opened" in guards.kinds()) == counted


@pytest.mark.parametrize("option, dead", [("exception_delete_when", 0), ("exception_fail_when", 1)])
def test_an_exception_may_end_the_message_at_once_without_counting(start, option, dead):
    guards, service = start(), Service(KeyError)
    send(guards, service.actor(exception_threshold=1, **{option: KeyError}), 1)
    guards.travel("1day")
    assert service.calls == [1]
    assert guards.kinds() == [["dropped"], ["exhausted"]][dead]
    assert [type(message._exception) for message in guards.broker.dead_letters] == [KeyError] * dead


@pytest.mark.parametrize("report, logged", [(None, 1), (False, 0), (lambda error: False, 0), (lambda error: True, 1)])
def test_a_counted_exception_is_logged_with_its_traceback(start, caplog, report, logged):
    guards = start()
    send(guards, Service().actor(exception_threshold=5, exception_report=report), "secret argument")
    errors = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert [record.exc_info[0] for record in errors] == [ConnectionError] * logged
    assert "secret argument" not in caplog.text


def test_on_failure_waits_for_the_final_failure_which_names_the_last_exception(start):
    guards, failures = start(), []
    failed = dramatiq.actor(lambda message, error: failures.append(error), actor_name="failed")
    send(guards, Service().actor(exception_threshold=2, max_retries=2, on_failure=failed.actor_name), 1)
    guards.travel("9min")
    assert failures == []
    guards.travel("2min")
    assert [failure["type"] for failure in failures] == [MaxAttemptsExceeded.__name__]
    assert "ConnectionError: service is down" in failures[0]["message"]


def test_a_probe_that_ends_without_a_verdict_is_replaced(start):
    guards, service = start(), Service()
    call = service.actor(exception_threshold=1, exception_when=OSError, exception_backoff="1day", throws=KeyError)
    send(guards, call, "opens", "first probe", "second probe")
    service.error = KeyError
    guards.travel("11min")
    assert service.calls == ["opens", "first probe", "second probe"]
    assert "circuit_closed" not in guards.kinds()


def test_a_predicate_that_raises_fails_the_message_and_frees_its_lock(start):
    guards, service = start(), Service()
    call = service.actor(exception_threshold=1, exception_when=lambda error: 1 / 0, overlap_key=True, max_retries=0)
    send(guards, call, 1, 2)
    assert [type(message._exception) for message in guards.broker.dead_letters] == [ZeroDivisionError] * 2


def delays_of(guards, kind):
    return [event.delay / 1000 for event in guards.events if event.kind == kind]


def page_of(guards):
    return Client(web.app(guards.broker, authorize=lambda request: "view")).get("/").text


# Adding a circuit loses nothing


def test_the_default_backoff_doubles_up_to_max_backoff(start):
    guards = start()
    send(guards, Service().actor(exception_threshold=99, max_backoff=30_000), 1)
    guards.travel("70s")
    assert delays_of(guards, "released") == [5, 10, 20, 30, 30]


def test_a_counted_exception_and_the_wait_after_it_cost_one_attempt(start):
    guards, service = start(), Service()
    send(guards, service.actor(exception_threshold=1, exception_decay="1min", exception_backoff="1s"), 1)
    guards.travel("150s")
    assert [event.attempt for event in guards.events if event.kind == "exception"] == [1, 2, 3]


@pytest.mark.newest_only
@pytest.mark.parametrize("seed", range(12))
def test_what_survives_an_outage_without_a_circuit_survives_it_with_one(start, monkeypatch, seed):
    chance, guards, done = random.Random(seed), start(), set()
    # Dramatiq's jitter is at its longest, which is when most survives.
    monkeypatch.setattr(dramatiq.common, "uniform", max)
    retries = {
        "max_retries": seed % 4,
        "min_backoff": chance.choice([1000, 15_000, 120_000]),
        "max_backoff": chance.choice([200_000, 10**8]),
    }
    if chance.random() < 0.3:
        retries["retry_when"] = lambda retries, error: retries < 4
    circuit = {
        "exception_threshold": chance.choice([1, 2, 5]),
        "exception_decay": chance.choice(["20s", "10min"]),
        "exception_probe_after": chance.choice([None, "5s"]),
        "exception_rate": chance.choice([None, "30%"]),
    }
    outage = chance.uniform(1, 16) * retries["min_backoff"] / 1000
    recovers_at = time.time() + outage

    def call(kind, number):
        if time.time() < recovers_at:
            raise ConnectionError
        done.add((kind, number))

    plain = dramatiq.actor(call, actor_name="plain", **retries)
    guarded = dramatiq.actor(call, actor_name="guarded", **retries, **circuit)
    # The last is sent just after the outage, when the circuit has yet to learn that it is over.
    times = [*sorted(chance.uniform(0, outage) for _ in range(chance.choice([1, 4]))), outage + 1]
    for number, (before, at) in enumerate(zip([0, *times], times, strict=False)):
        guards.travel(f"{at - before:.3f}s")
        plain.send("plain", number), guarded.send("guarded", number)
    guards.travel("1day")
    survivors = {kind: {number for each, number in done if each == kind} for kind in ("plain", "guarded")}
    assert survivors["plain"] and survivors["plain"] <= survivors["guarded"]
    assert len(done) + len(guards.broker.dead_letters) == 2 * len(times)


@pytest.mark.parametrize(
    "options, run_time, last_start",
    [
        ({"max_retries": 3}, 0, 30 + 60 + 120),
        ({"max_retries": 3}, 25, 30 + 60 + 120 + 3 * 25),
        ({"max_retries": 0, "retry_when": lambda retries, error: retries < 2}, 0, 30 + 60),
        ({"max_retries": 0, "retry_when": lambda retries, error: retries < 34, "max_backoff": 1000}, 0, 34),
    ],
)
def test_the_last_attempt_lasts_as_long_as_dramatiq_could_have_tried(start, options, run_time, last_start):
    guards, starts = start(lease="1h"), []

    @dramatiq.actor(exception_threshold=99, **options)
    def call():
        starts.append(time.time())
        takes(run_time)
        raise ConnectionError

    call.send_with_options(delay=60_000)
    guards.travel("1h")
    assert last_start - 0.01 <= starts[-1] - starts[0] <= last_start + run_time + 1
    assert [type(message._exception) for message in guards.broker.dead_letters] == [MaxAttemptsExceeded]


@pytest.mark.parametrize("backoff, calls", [(None, ["opens", "waits"]), (0, ["opens"])])
def test_a_message_with_no_attempt_left_waits_for_the_circuit_unless_the_backoff_is_given(start, backoff, calls):
    guards, service = start(), Service()
    send(guards, service.actor(exception_threshold=1, exception_backoff=backoff, max_retries=0), "opens", "waits")
    service.error = None
    guards.travel("11min")
    assert service.calls == calls
    assert len(guards.control.check().warnings) == (backoff is not None)


def test_dramatiqs_own_limiters_do_not_use_up_max_exceptions(start):
    guards, service = start(), Service(dramatiq.RateLimitExceeded)
    send(guards, service.actor(exception_threshold=1, max_exceptions=1, max_retries=3, max_backoff=10), 1)
    guards.travel("1s")
    assert len(service.calls) == 4


# Probes


def test_one_bad_message_does_not_shut_out_the_good_ones(start):
    guards, ran = start(), []

    @dramatiq.actor(exception_threshold=5, exception_backoff="1s", retry_until="1day")
    def call(number):
        ran.append(1 / number)

    send(guards, call, 0)
    for minute in range(1, 4):
        guards.travel("1min")
        assert guards.control.status()[0].circuit == "open"
        send(guards, call, minute)
        assert len(ran) == minute


def test_early_probes_end_once_as_many_messages_as_the_threshold_have_failed(start):
    guards, service = start(), Service()
    call = service.actor(exception_threshold=3, exception_backoff=0, exception_probe_after="1min")
    send(guards, call, *"abcde")
    assert service.calls == list("aaabc")
    assert delays_of(guards, "circuit_opened") == [60, 60, 60]


def test_a_probe_that_does_not_end_is_replaced_after_a_decay(anywhere, cleanup):
    app, calls, hung = anywhere(), [], threading.Event()
    cleanup.callback(hung.set)

    @dramatiq.actor(exception_threshold=1, exception_decay="300ms", exception_backoff="1day")
    def call():
        calls.append(1)
        if len(calls) == 1:
            raise ConnectionError
        if len(calls) == 2:
            hung.wait(60)

    call.send()
    app.work()
    wait_until(lambda: app.count("circuit_opened"))
    call.send(), call.send()
    wait_until(lambda: app.count("circuit_closed"))
    assert len(calls) == 3


@pytest.mark.parametrize("limit", [1, 2])
def test_ticks_that_drop_on_overlap_do_not_pile_up_behind_an_open_circuit(start, limit):
    guards, service = start(), Service()
    tick = service.actor(exception_threshold=1, overlap_key=True, overlap_limit=limit, overlap_release=DROP)
    for minute in range(12):
        send(guards, tick, minute)
        guards.travel("1min")
        assert guards.control.count() <= limit
    service.error, service.calls = None, []
    guards.travel("1h")
    assert len(service.calls) == limit


def test_probes_come_sooner_and_double_up_to_the_decay(start):
    guards, service = start(), Service()
    call = service.actor(exception_threshold=1, exception_decay="1min", exception_probe_after="5s", exception_backoff=0)
    send(guards, call, 1)
    guards.travel("140s")
    assert delays_of(guards, "circuit_opened") == [5, 10, 20, 40, 60, 60]
    service.error = None
    guards.travel("1min")
    service.error = OSError
    send(guards, call, 2)
    assert delays_of(guards, "circuit_opened")[6:] == [5]


@pytest.mark.parametrize("probe_after, seconds", [("5s", range(20, 60)), (None, range(600, 660))])
def test_what_an_outage_of_twenty_seconds_costs(start, probe_after, seconds):
    guards, began, ends = start(), time.time(), []

    @dramatiq.actor(exception_threshold=5, exception_probe_after=probe_after)
    def call():
        if time.time() < began + 20:
            raise ConnectionError
        ends.append(time.time() - began)

    for _ in range(20):
        call.send()
    guards.travel("1h")
    assert len(ends) == 20 and int(max(ends)) in seconds


# The restart


def test_the_line_restarts_with_two_at_once_then_four_then_eight(anywhere, cleanup):
    app, started, may_end = anywhere(), [], threading.Semaphore(0)
    cleanup.callback(may_end.release, 30)

    @dramatiq.actor(exception_threshold=1, exception_probe_after="100ms", exception_backoff="1day")
    def call(fails=False):
        assert not fails
        started.append(1)
        assert may_end.acquire(timeout=60)

    def state():
        row = app.control.status()[0]
        return len(started), row.waiting - 1, row.restart_limit

    call.send(True)
    app.work(threads=12)
    wait_until(lambda: app.count("circuit_opened"))
    for _ in range(20):
        call.send()
    for running, expected in [(1, (1, 19, None)), (2, (3, 17, 2)), (4, (7, 13, 4)), (8, (15, 5, 8))]:
        wait_until(lambda: state() == expected)  # noqa: B023
        may_end.release(running)
    may_end.release(5)
    wait_until(lambda: state() == (20, 0, None))


def test_a_restart_that_fails_opens_the_circuit_again(start):
    guards, errors = start(), [OSError, None, None, OSError]

    @dramatiq.actor(exception_threshold=1, exception_backoff="1day", overlap_key=True)
    def call(number):
        if errors and (error := errors.pop(0)):
            raise error

    send(guards, call, *range(6))
    guards.travel("11min")
    assert [kind for kind in guards.kinds() if "circuit" in kind][1:] == ["circuit_closed", "circuit_opened"]
    guards.travel("10min")
    assert guards.control.count() == 2


def test_a_restart_with_nothing_to_run_ends_after_a_decay(start):
    guards, service = start(), Service()
    send(guards, service.actor(exception_threshold=1), 1)
    service.error = None
    guards.travel("11min")
    assert "restarting, 2 at once" in page_of(guards)
    guards.travel("10min")
    guards.run_due()
    assert guards.control.status() == []


# Rates and slow runs


@pytest.mark.parametrize("failing, rate, opens", [(0.4, "30%", True), (0.05, "30%", False), (0.4, None, False)])
def test_a_rate_opens_the_circuit_of_a_service_that_fails_often(on_redis, failing, rate, opens):
    app, chance, runs = on_redis(), random.Random(1), []

    @dramatiq.actor(exception_threshold=10, exception_rate=rate, exception_backoff="1day", exception_report=False)
    def call():
        runs.append(fails := chance.random() < failing)
        assert not fails

    for _ in range(400):
        call.send()
    app.work(threads=2)
    wait_until(lambda: app.count("circuit_opened") or len(runs) == 400)
    app.stop()
    assert (app.count("circuit_opened"), sum(runs) >= 10) == (opens, True)


def test_a_rate_counts_the_runs_of_the_last_decay(start):
    guards, service = start(), Service(None)
    call = service.actor(exception_threshold=2, exception_rate="50%", exception_decay="1min", exception_backoff="1day")
    for seconds, errors in [(40, [None] * 3), (30, [None, OSError, None, OSError, None])]:
        for service.error in errors:
            send(guards, call, 1)
        shown = page_of(guards)
        guards.travel(f"{seconds}s")
    assert "2 of 8 runs failed (25%)" in shown
    assert "circuit_opened" not in guards.kinds()
    service.error = OSError
    send(guards, call, 1)
    assert "circuit_opened" in guards.kinds()


def test_slow_runs_open_the_circuit_though_their_messages_succeed(start):
    guards = start()

    @dramatiq.actor(exception_threshold=2, exception_slow="2s", store_results=True, result_ttl=10**8)
    def call(seconds):
        takes(seconds)
        return seconds

    lengths = [3, 1, 3, 3, 3, 1]
    messages = [call.send_with_options(args=(each,), delay=60_000 + 20_000 * n) for n, each in enumerate(lengths)]
    guards.travel("1h")
    assert [message.get_result() for message in messages] == lengths
    kinds = [kind for kind in guards.kinds() if kind != "released"]
    assert kinds == ["slow_run"] * 3 + ["circuit_opened", "slow_run", "circuit_opened", "circuit_closed"]


@pytest.mark.parametrize("error, kind", [(OSError, "exception"), (KeyError, "slow_run")])
def test_a_slow_run_that_raises_counts_once(start, error, kind):
    guards = start()

    @dramatiq.actor(exception_threshold=5, exception_slow="2s", exception_when=OSError, max_retries=0)
    def call():
        takes(3)
        raise error

    call.send_with_options(delay=60_000)
    guards.travel("2min")
    assert [each for each in guards.kinds() if each != "exhausted"] == [kind]
    assert guards.control.status()[0].quotas[0].used == 1


@pytest.mark.parametrize("value", ["30%", " 30 % ", "30 Percent", 0.3, "0.3", "30.0%"])
def test_a_rate_as_people_write_it(start, value):
    guards = start()
    Service().actor(exception_threshold=5, exception_rate=value)
    assert guards.control.check().actors["call"]["exception_rate"] == ("30%", "actor")


@pytest.mark.parametrize(
    "options, words",
    [
        *(({"exception_rate": bad}, "such as '30%'") for bad in (30, "30", 1, "0%", "101%", "3,5%", True, -0.3, "nan")),
        ({"exception_slow": "5"}, "no unit"),
        ({"exception_probe_after": 0}, "above zero"),
        ({"exception_probe_after": "2min", "exception_decay": "1min"}, "at most 1m"),
        ({"exception_rate": "30%", "exception_threshold": ...}, "Add exception_threshold"),
    ],
)
def test_a_bad_value_is_refused_with_the_fix(stub, options, words):
    install(stub)
    options = {name: value for name, value in {"exception_threshold": 5, **options}.items() if value is not ...}
    with pytest.raises(ConfigurationError, match=words):
        Service().actor(**options)


def test_variables_give_defaults_that_an_actor_can_do_without(start, monkeypatch):
    defaults = {"exception_rate": "25%", "exception_slow": "2s", "exception_probe_after": "1m"}
    for name, value in defaults.items():
        monkeypatch.setenv(f"DRAMATIQ_GUARDS_{name.upper()}", value)
    guards = start()
    Service().actor("without", exception_threshold=1, **dict.fromkeys(defaults, False))
    send(guards, Service().actor("brief", exception_threshold=1, exception_decay="10s"), 1)
    actors = guards.control.check().actors
    assert {name: actors["brief"][name].value for name in defaults} == defaults
    assert defaults.keys().isdisjoint(actors["without"])
    assert delays_of(guards, "circuit_opened") == [10]
