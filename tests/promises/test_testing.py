"""The fixtures of dramatiq_guards.testing."""

import time

import dramatiq
import freezegun
import pytest
from dramatiq import QueueJoinTimeout
from dramatiq.middleware import MiddlewareError, SkipMessage

from dramatiq_guards import ConfigurationError, Control, Limiter, install
from dramatiq_guards.testing import GuardTester


@pytest.fixture
def ran(guards):
    return []


@pytest.fixture
def hourly(ran):
    return dramatiq.actor(lambda: ran.append(1), actor_name="hourly", rate_limit="1/hour")


def test_travel_runs_each_message_when_it_falls_due(guards, hourly, ran):
    for _ in range(6):
        hourly.send()
    guards.travel("59min")
    assert len(ran) == 1
    guards.travel("1min")
    assert len(ran) == 2
    guards.travel("3h")
    assert len(ran) == 5


def test_travel_counts_from_a_message_that_ran_while_the_clock_was_stopping(guards, hourly, ran, monkeypatch):
    freeze_time = freezegun.freeze_time

    def slow_freeze_time(*arguments, **options):
        if not ran:
            time.sleep(0.5)
            hourly.send(), hourly.send()
            guards.run_due()
        return freeze_time(*arguments, **options)

    monkeypatch.setattr(freezegun, "freeze_time", slow_freeze_time)
    guards.travel("1h")
    assert len(ran) == 2


def test_a_short_delay_does_not_wait_behind_long_ones(guarded_broker):
    ran = []
    job = dramatiq.actor(lambda tag: ran.append(tag), actor_name="job")
    with GuardTester(guarded_broker) as guards:
        for _ in range(50):
            job.send_with_options(args=["late"], delay=3_600_000)
        job.send_with_options(args=["soon"], delay=60_000)
        guards.travel("2min")
        assert ran == ["soon"]


def test_a_tests_own_freezegun_works_too(guards, hourly, ran):
    with freezegun.freeze_time("2030-05-05") as clock:
        hourly.send(), hourly.send()
        guards.run_due()
        assert len(ran) == 1
        clock.tick(3601)
        guards.join()
        assert len(ran) == 2


def test_travel_moves_a_tests_own_frozen_clock_and_leaves_it_stopped(guards, hourly, ran):
    with freezegun.freeze_time() as clock:
        hourly.send(), hourly.send()
        guards.travel("30min")
        arrived = time.time()
        guards.run_due()
        assert (len(ran), time.time()) == (1, arrived)
        clock.tick(31 * 60)
        guards.run_due()
        assert len(ran) == 2
    assert time.time() < arrived


def test_the_real_clock_is_back_after_a_tester_that_travelled(guarded_broker):
    real_time = time.time
    with GuardTester(guarded_broker) as tester:
        tester.travel("1h")
    assert time.time is real_time


def test_a_tester_that_cannot_start_leaves_nothing_changed(guarded_broker):
    class Refusal(dramatiq.Middleware):
        def before_worker_boot(self, broker, worker):
            raise MiddlewareError

    guarded_broker.add_middleware(Refusal())
    ignored = freezegun.config.settings.default_ignore_list
    with pytest.raises(MiddlewareError), GuardTester(guarded_broker):
        pass
    assert freezegun.config.settings.default_ignore_list == ignored


def test_join_waits_for_lines_and_says_what_is_left(guards, hourly, ran):
    quick = dramatiq.actor(lambda: ran.append(1), actor_name="quick", rate_limit="1/50ms")
    for _ in range(4):
        quick.send()
    guards.join()
    assert len(ran) == 4
    hourly.send(), hourly.send()
    guards.run_due()
    with pytest.raises(QueueJoinTimeout, match="1 on '@hourly'"):
        guards.join(timeout="50ms")


def test_reset_forgets_everything(guards, hourly, ran):
    hourly.send(), hourly.send(), hourly.send_with_options(delay=5000)
    guards.run_due()
    guards.reset()
    hourly.send()
    guards.join()
    assert (len(ran), guards.events) == (2, [])


def test_the_switch_runs_actors_unguarded(guards, hourly, ran):
    hourly.send(), hourly.send()
    guards.run_due()
    with guards.disabled():
        hourly.send()
    assert len(ran) == 3
    hourly.send()
    guards.run_due()
    assert len(ran) == 3


def test_an_apps_own_broker_is_used_and_each_test_starts_clean(pytester, monkeypatch):
    # The tester must never touch a real store, even if one is configured.
    monkeypatch.setenv("DRAMATIQ_GUARDS_REDIS_URL", "redis://127.0.0.1:1")
    pytester.makeconftest('pytest_plugins = ["dramatiq_guards.testing"]')
    pytester.makepyfile("""
        import dramatiq, dramatiq_guards, pytest
        from dramatiq.brokers.stub import StubBroker

        dramatiq.set_broker(broker := StubBroker())
        dramatiq_guards.install(broker, limiters={"api": "1/hour"})

        @dramatiq.actor(rate_limit="api")
        def job(): pass

        @pytest.mark.parametrize("round", range(3))
        def test_one_waits(guards, round):
            job.send(), job.send(), job.send()
            guards.travel("1h")
            assert guards.control.count() == 1
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=3)


def test_join_raises_a_dead_letters_error(guards):
    dramatiq.actor(lambda: 1 / 0, actor_name="fails", rate_limit="9/s", max_retries=0).send()
    guards.join(fail_fast=False)
    with pytest.raises(ZeroDivisionError):
        guards.join()


@pytest.mark.parametrize(
    "options",
    [{}, {"overlap_key": True}, {"exception_threshold": 1, "exception_decay": "1day", "exception_backoff": 0}],
)
def test_join_names_an_actors_exception_without_waiting_for_its_timeout(guards, options):
    dramatiq.actor(lambda: {}["missing"], actor_name="job", min_backoff=10**7, **options).send()
    with pytest.raises(QueueJoinTimeout, match=r"Actor 'job' raised KeyError\('missing'\)") as raised:
        guards.join("1 hour")
    assert type(raised.value.__cause__) is KeyError


@pytest.mark.parametrize("options", [{"max_backoff": 100}, {"exception_threshold": 5, "exception_backoff": "100ms"}])
def test_join_waits_for_a_retry_that_comes_in_time(guards, options):
    errors = [OSError, OSError]

    @dramatiq.actor(**options)
    def job():
        if errors:
            raise errors.pop()

    job.send()
    guards.join("30s")
    assert errors == []


def test_join_blames_no_exception_whose_message_has_ended(guards, hourly):
    options = {"exception_threshold": 5, "exception_delete_when": KeyError, "exception_fail_when": ZeroDivisionError}
    job = dramatiq.actor(lambda key: 1 / {"zero": 0}[key], actor_name="job", **options)
    job.send("zero"), job.send("missing"), hourly.send(), hourly.send()
    guards.run_due()
    with pytest.raises(QueueJoinTimeout, match="Try travel"):
        guards.join("50ms", fail_fast=False)
    with pytest.raises(QueueJoinTimeout, match="ZeroDivisionError"):
        guards.join("30 minutes")


def test_a_tester_that_stops_wakes_the_actors_that_sleep_in_acquire(stub):
    install(stub, limiters={"crm": "1/hour"})
    outcomes = []

    @dramatiq.actor
    def job():
        try:
            outcomes.append(Limiter("crm").acquire(timeout="2h") and "granted")
        except SkipMessage:
            outcomes.append("woken")

    with GuardTester(stub) as guards:
        job.send(), job.send()
        guards.run_due("60s")
    assert outcomes == ["granted", "woken"]


def test_an_app_on_a_real_broker_is_refused(on_redis, request):
    with pytest.raises(ConfigurationError, match="needs a StubBroker"):
        GuardTester(on_redis().broker)
    with pytest.raises(ConfigurationError, match="real RedisBroker"):
        request.getfixturevalue("guards")


@pytest.mark.parametrize("date", ["2000-01-01", "2024-12-31 23:59:00", "2050-01-01"])
def test_a_line_keeps_its_order_and_its_ages_at_any_frozen_date(stub, date):
    install(stub)
    ran = []
    job = dramatiq.actor(lambda name: ran.append(name), actor_name="job", rate_limit="1/hour")
    with freezegun.freeze_time(date), GuardTester(stub) as guards:
        for name in "abcde":
            job.send(name)
            guards.travel("1min")
        assert Control(stub).status()[0].oldest_wait == pytest.approx(240_000, abs=1000)
        guards.travel("5 hours")
    assert ran == list("abcde")


def test_a_date_that_no_line_can_have_is_named_in_an_error(stub, caplog):
    install(stub)
    job = dramatiq.actor(lambda: None, actor_name="job", rate_limit="1/hour")
    with freezegun.freeze_time("2070-01-01"), GuardTester(stub) as guards:
        job.send(), job.send()
        guards.run_due()
        assert "clock must be between 1997 and 2053" in caplog.text and not stub.dead_letters
