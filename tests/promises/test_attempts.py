import logging
from datetime import datetime, timedelta, timezone
from unittest import mock

import dramatiq
import pytest
from dramatiq.middleware import CurrentMessage, GroupCallbacks, Retries
from dramatiq.rate_limits.backends import StubBackend
from dramatiq.results import ResultFailure, ResultMissing
from support import wait_until

from dramatiq_guards import Backoff, Limiter, MaxAttemptsExceeded


def attempt():
    return CurrentMessage.get_current_message().options["attempts"]


def collecting(name, calls):
    return dramatiq.actor(lambda *args: calls.append(args), actor_name=name)


def test_releases_failures_and_retries_share_one_budget(start):
    guards, attempts = start(), []

    @dramatiq.actor(rate_limit="1/hour", max_retries=5, min_backoff=1000, max_backoff=1000)
    def job():
        attempts.append(attempt())
        raise dramatiq.Retry(delay=10) if len(attempts) == 2 else ValueError()

    job.send()
    guards.travel("1day")
    assert attempts == [1, 3, 5]
    assert [type(message._exception) for message in guards.broker.dead_letters] == [MaxAttemptsExceeded]


def test_a_failure_on_the_last_attempt_is_final_and_keeps_its_exception(start):
    guards, attempts = start(), []

    @dramatiq.actor(rate_limit="1/hour", max_retries=1)
    def job(fail):
        attempts.append(attempt())
        assert not fail

    for fail in (False, True):
        job.send(fail)
        guards.run_due()
    guards.travel("1day")
    assert attempts == [1, 2]
    assert [type(message._exception) for message in guards.broker.dead_letters] == [AssertionError]


def test_with_no_retries_the_first_release_is_fatal_and_everyone_hears_once(anywhere, caplog):
    app, ran, failures, exhausted = anywhere(), [], [], []
    collecting("failed", failures), collecting("exhausted", exhausted)
    options = {"on_failure": "failed", "on_retry_exhausted": "exhausted", "store_results": True}
    job = dramatiq.actor(lambda tag: ran.append(tag), actor_name="job", rate_limit="1/hour", max_retries=0, **options)
    job.send("first")
    app.work(threads=1)
    wait_until(lambda: ran)
    second = job.send("secret argument")
    wait_until(lambda: failures and exhausted and app.dead)
    with pytest.raises(ResultFailure, match="MaxAttemptsExceeded"):
        second.get_result(block=True)
    app.stop()
    assert (ran, len(failures), len(exhausted)) == (["first"], 1, 1)
    assert failures[0][1]["type"] == "MaxAttemptsExceeded"
    assert app.control.status()[0].quotas[0].used == 1
    assert "secret argument" not in caplog.text


def test_a_message_may_have_a_budget_of_its_own(start):
    guards = start()
    job = collecting("job", [])
    for _ in range(2):
        job.send_with_options(rate_limit="1/hour", max_retries=0)
    guards.run_due()
    assert len(guards.broker.dead_letters) == 1


def test_releases_do_not_lengthen_the_backoff_of_a_real_failure(start):
    guards, attempts = start(), []

    @dramatiq.actor(rate_limit=lambda: None if attempts else "1/10s", rate_limit_release="1s", min_backoff=1000)
    def job(fail):
        if fail:
            attempts.append(attempt())
            assert len(attempts) > 1

    for fail in (False, True):
        job.send(fail)
        guards.run_due()
    guards.travel("14s")
    assert len(attempts) == 2 and attempts[0] > 8


def test_free_releases_leave_the_budget_to_failures(start):
    guards, attempts = start(), []

    @dramatiq.actor(rate_limit="1/min", rate_limit_release="10s", count_releases=False, max_retries=0)
    def job():
        attempts.append(attempt())

    for _ in range(3):
        job.send()
    guards.travel("3min")
    assert attempts == [1, 1, 1]


@pytest.mark.parametrize(
    "until",
    [
        lambda: "90min",
        lambda: timedelta(minutes=90),
        lambda: datetime.now(timezone(timedelta(hours=-7))) + timedelta(minutes=90),
    ],
)
@pytest.mark.parametrize("given_to", ["actor", "callable", "message"])
def test_retry_until_replaces_the_count_and_ends_a_wait_on_time(start, until, given_to):
    guards, ran, until = start(), [], until()
    on_actor = {"actor": until, "callable": lambda: until, "message": None}[given_to]
    job = dramatiq.actor(
        lambda: ran.append(1), actor_name="job", rate_limit="1/hour", max_retries=0, retry_until=on_actor
    )
    for _ in range(3):
        job.send_with_options(retry_until=until if given_to == "message" else None)
    guards.travel("89min")
    assert (len(ran), len(guards.broker.dead_letters)) == (2, 0)
    guards.travel("2min")
    assert [type(message._exception) for message in guards.broker.dead_letters] == [MaxAttemptsExceeded]
    assert guards.control.count() == 0


@pytest.mark.parametrize("text", ["2020-01-31T09:00:00.5+0100", " 2020-01-31 09:00 +01:00", "2020-01-31t08:00z"])
def test_a_deadline_may_be_written_in_any_iso_form(start, text):
    guards, ran = start(), []
    dramatiq.actor(lambda: ran.append(1), actor_name="job", rate_limit="1/hour").send_with_options(retry_until=text)
    guards.run_due()
    assert (ran, guards.kinds()) == ([], ["exhausted"])


@pytest.mark.parametrize("sender", ["actor", "message", "pipeline", "no guards"])
def test_retry_until_counts_from_when_a_message_was_first_due(start, sender):
    guards, attempts, day = start(), [], 86_400_000

    @dramatiq.actor(retry_until=None if sender == "message" else "6h")
    def job(*results):
        attempts.append(attempt())
        raise dramatiq.Retry(delay=day // 10)

    if sender == "pipeline":
        (collecting("first", []).message() | job.message()).run(delay=day)
    elif sender == "no guards":
        with mock.patch.object(guards.broker, "emit_before"):
            job.send_with_options(delay=day)
    else:
        job.send_with_options(delay=day, **({"retry_until": "6h"} if sender == "message" else {}))
    guards.travel("2 days")
    assert attempts == [1, 2, 3]
    assert [type(message._exception) for message in guards.broker.dead_letters] == [MaxAttemptsExceeded]


def test_each_backoff_grows_with_the_releases_of_its_own_kind(start):
    guards, errors = start(limiters={"api": "100/s"}), [OSError, OSError]

    @dramatiq.actor(rate_limit="api", rate_limit_release=Backoff("1s"), exception_threshold=5)
    def job():
        if errors:
            Limiter("api").pause("5500ms" if len(errors) == 2 else "1ms")
            raise errors.pop()

    Limiter("api").pause("3s")
    job.send()
    guards.travel("1min")
    releases = [(event.guard[0], event.delay // 1000) for event in guards.events if event.kind == "released"]
    assert releases == [("R", 1), ("R", 3), ("T", 5), ("R", 7), ("T", 10)]


def test_retry_until_ends_a_wait_on_the_real_clock(anywhere):
    app = anywhere()
    job = dramatiq.actor(lambda: None, actor_name="job", rate_limit="1/hour", retry_until="1500ms")
    job.send(), job.send()
    app.work()
    wait_until(lambda: app.dead and not app.control.count())


def test_retry_until_lets_failures_go_past_max_retries(start):
    guards, attempts = start(), []

    @dramatiq.actor(retry_until="1min", max_retries=0)
    def job():
        attempts.append(attempt())
        raise dramatiq.Retry(delay=25_000)

    job.send()
    guards.travel("10min")
    assert attempts == [1, 2, 3]
    assert len(guards.broker.dead_letters) == 1


def test_max_exceptions_sees_only_what_the_circuit_did_not_count(start):
    guards, errors = start(), [OSError, KeyError, OSError, dramatiq.Retry, OSError, KeyError, AssertionError]

    @dramatiq.actor(exception_threshold=9, exception_when=OSError, max_exceptions=2, min_backoff=1, max_backoff=10)
    def job():
        raise errors.pop(0)

    job.send()
    guards.travel("1min")
    assert errors == [AssertionError]
    assert len(guards.broker.dead_letters) == 1


def test_the_users_retry_when_still_decides_on_failures(start):
    guards, attempts = start(), []

    @dramatiq.actor(overlap_key=True, retry_when=lambda retries, error: retries < 2, max_retries=0, max_backoff=10)
    def job():
        attempts.append(attempt())
        raise ValueError

    job.send()
    guards.travel("1min")
    assert attempts == [1, 2, 3]


def test_an_unguarded_message_is_retried_as_before_beside_a_guarded_one(start):
    guards, calls = start(), []

    @dramatiq.actor(max_retries=2, max_backoff=10)
    def job(tag):
        calls.append(tag)
        raise ValueError

    job.send_with_options(args=("guarded",), overlap_key="k")
    guards.travel("1min")
    job.send("plain")
    guards.travel("1min")
    assert calls == ["guarded"] * 3 + ["plain"] * 3


def test_a_broker_with_no_retries_middleware_still_has_a_budget(stub, start):
    stub.middleware[:] = [each for each in stub.middleware if not isinstance(each, Retries)]
    guards = start()
    job = dramatiq.actor(lambda: None, actor_name="job", rate_limit="1/day", rate_limit_release="1s")
    job.send(), job.send()
    guards.travel("1min")
    assert (guards.kinds().count("released"), len(guards.broker.dead_letters)) == (20, 1)


def test_a_release_is_neither_a_failure_nor_a_result(anywhere, caplog):
    app, callbacks, finished = anywhere(limiters={"api": "100/s"}), [], []
    app.broker.add_middleware(GroupCallbacks(StubBackend()))
    collecting("callback", callbacks)

    @dramatiq.actor(rate_limit="api", store_results=True, on_success="callback", on_failure="callback")
    def double(number):
        return number * 2

    app.control.pause("api")
    single, pipeline = double.send(1), (double.message(2) | double.message()).run()
    group = dramatiq.group([double.message(3), double.message(4)])
    group.add_completion_callback(collecting("finished", finished).message())
    group.run()
    app.work()
    wait_until(lambda: app.count("released") == 4)
    with pytest.raises(ResultMissing):
        single.get_result()
    assert (callbacks, finished, pipeline.completed_count, group.completed_count) == ([], [], 0, 0)

    app.control.resume("api")
    assert single.get_result(block=True, timeout=30_000) == 2
    assert pipeline.get_result(block=True, timeout=30_000) == 8
    assert list(group.get_results(block=True, timeout=30_000)) == [6, 8]
    wait_until(lambda: finished and len(callbacks) == 5)
    assert sorted(result for _, result in callbacks) == [2, 4, 6, 8, 8]
    at_boot = app.control.check().warnings
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == at_boot
