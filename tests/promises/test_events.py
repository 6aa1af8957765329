import dataclasses
import logging

import dramatiq
import pytest
from support import wait_until

from dramatiq_guards import GuardEvent


def test_an_event_names_its_guard_key_attempt_and_delay(start, caplog):
    caplog.set_level(logging.DEBUG, "dramatiq_guards")
    events = []
    guards = start(on_event=events.append, limiters={"api": "1/hour"})
    job = dramatiq.actor(lambda: None, actor_name="job", rate_limit="api", rate_limit_release="30s")
    job.send()
    guards.run_due()
    message = job.send()
    guards.run_due()
    assert events == [
        GuardEvent("limit_exceeded", "RateLimited", "job", "api", message.message_id, 1),
        GuardEvent("released", "RateLimited", "job", "api", message.message_id, 1, 30_000),
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        events[0].kind = "dropped"
    record = caplog.records[-1]
    assert (record.guard, record.key, record.attempt, record.delay) == ("RateLimited", "api", 1, 30_000)
    assert "key='api'" in record.getMessage() and "delay='30s'" in record.getMessage()


def test_a_listener_that_raises_harms_nothing(start):
    guards, ran = start(on_event=lambda event: 1 / 0), []
    job = dramatiq.actor(lambda: ran.append(1), actor_name="job", rate_limit="1/min")
    job.send(), job.send()
    guards.travel("1min")
    assert (ran, guards.kinds()) == ([1, 1], ["limit_exceeded", "released"])


def test_an_open_circuit_and_an_exhausted_message_are_warnings(start, caplog):
    guards = start(exception_report=False)
    dramatiq.actor(lambda: 1 / 0, actor_name="job", exception_threshold=1, max_retries=0).send()
    guards.run_due()
    assert [(r.kind, r.levelname) for r in caplog.records if r.name == "dramatiq_guards"] == [
        ("circuit_opened", "WARNING"),
        ("exhausted", "WARNING"),
    ]


def test_releases_log_nothing(on_redis, caplog):
    app = on_redis()
    job = dramatiq.actor(lambda: None, actor_name="job", rate_limit="1/min")
    for _ in range(501):
        job.send()
    app.work()
    caplog.set_level(logging.INFO)
    wait_until(lambda: app.control.count() == 500)
    assert caplog.records == []


def test_another_middlewares_skip_is_still_logged(start, caplog):
    guards = start()

    @dramatiq.actor(overlap_key=True)
    def job():
        raise dramatiq.middleware.SkipMessage

    job.send()
    guards.run_due()
    assert "was skipped" in caplog.text
