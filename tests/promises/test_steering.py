"""An operator finds what they look for, and a change reaches no further than what they saw."""

import logging
import unicodedata

import click
import dramatiq
import pytest
from support import wait_until
from test_command import command
from test_on_call import recording, send

from dramatiq_guards import ConfigurationError, Limit

BY_TENANT = {"crm": Limit("1/hour", by="{tenant}")}


def test_the_command_purges_only_what_it_counted(on_redis, monkeypatch):
    app = on_redis(limiters=BY_TENANT)
    sync, _ = recording(rate_limit="crm")
    app.control.pause("crm")
    app.work()
    for number in range(3):
        sync.send("acme", number)
    wait_until(lambda: app.control.count() == 3)
    later = []

    def answer_after_more_have_come(prompt):
        later.extend(sync.send("acme").message_id for _ in range(5))
        wait_until(lambda: app.control.count() == 8)
        return "y"

    monkeypatch.setattr(click, "confirm", lambda question, abort: answer_after_more_have_come(question))
    assert "Purged 3 " in command("purge", "crm:acme")
    assert {each.id for each in app.control.list()} == set(later)


def test_an_older_message_that_returns_after_the_count_is_not_purged(on_redis):
    app = on_redis(limiters=BY_TENANT)
    sync, _ = recording(rate_limit="crm")
    app.control.pause("crm")
    app.work(threads=1)
    oldest, *counted = (sync.send("acme", number).message_id for number in range(3))
    wait_until(lambda: app.control.count() == 3)
    app.stop()
    app.control.release(ids=oldest)
    found = app.control.find("crm:acme")
    assert found == counted
    app.work(threads=1)
    wait_until(lambda: app.control.count() == 3)
    assert next(app.control.list()).id == oldest
    assert app.control.purge(found=found, dry_run=True) == 2
    assert app.control.purge("crm:other", found=found) == app.control.purge(found=[]) == 0
    assert [app.control.purge(found=found) for _ in range(2)] == [2, 0]
    assert [each.id for each in app.control.list()] == [oldest]


def test_a_change_to_an_idle_key_with_a_space_never_reaches_its_neighbour(start):
    guards = start(limiters=BY_TENANT)
    send(guards, recording(rate_limit="crm")[0], "acme", "acme")
    for change in ("purge", "release", "pause", "resume", "reset", "unset"):
        with pytest.raises(ConfigurationError, match="ends in a space"):
            getattr(guards.control, change)("crm:acme ")
    assert guards.control.count("crm:acme") == 1
    assert [row.key for row in guards.control.pause(" crm ")] == ["crm"]


COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "Société Générale") for form in ("NFC", "NFD"))


@pytest.mark.parametrize(
    "tenant, typed",
    [
        ("https://shop.example/" + "x" * 109,) * 2,
        ("CORP\\jsmith",) * 2,
        (COMPOSED, DECOMPOSED),
        (DECOMPOSED, COMPOSED),
        (DECOMPOSED * 8, COMPOSED * 8),
    ],
)
def test_a_tenant_is_found_as_people_type_it(start, tenant, typed):
    guards = start(limiters=BY_TENANT)
    send(guards, recording(rate_limit="crm")[0], tenant, tenant, tenant[:-1] + "?")
    (row,) = guards.control.status(blocked=True)
    for text in (typed, f"crm:{typed}", row.key):
        assert [each.key for each in guards.control.status(key=text)] == [row.key]
    assert guards.control.count(f"crm:{typed}") == 1


def test_an_idle_tenant_with_a_backslash_can_be_paused(start):
    guards = start(limiters=BY_TENANT)
    sync, ran = recording(rate_limit="crm")
    guards.control.pause("crm:CORP\\jsmith")
    send(guards, sync, "CORP\\jsmith")
    assert ran == []


@pytest.mark.parametrize("circuits", [14, 60])
def test_the_summary_has_the_worst_open_circuits(on_redis, circuits):
    app = on_redis()

    @dramatiq.actor(exception_threshold=1, exception_key="host{number}", exception_backoff="1h")
    def call(number):
        raise OSError

    app.work()
    call.send(0)
    wait_until(lambda: app.count("circuit_opened"))
    for number in [0, 0, 0, *range(1, circuits)]:
        call.send(number)
    wait_until(lambda: app.control.count() == circuits + 3)
    summary = app.control.summary()
    assert (summary.open_circuits, len(summary.unusual), summary.unusual[0].key) == (circuits, 10, "host0")


def test_a_tenants_ended_override_logs_the_limit_that_is_in_force(on_redis, caplog):
    app = on_redis(limiters=BY_TENANT)
    app.work()
    app.control.set("crm", "3/h")
    app.control.set("crm:acme", "5/h")
    app.control.unset("crm:acme")
    wait_until(lambda: "Override ended" in caplog.text)
    assert "'crm:acme' has 3/h again, in place of 5/h" in caplog.text


def test_the_advice_for_a_message_that_has_ended_works(on_redis, caplog):
    app = on_redis()
    job = dramatiq.actor(lambda: None, actor_name="job", rate_limit="1/hour", retry_until="300ms")
    app.work()
    with caplog.at_level(logging.DEBUG):
        done = job.send()
        app.broker.join("default")
    with caplog.at_level(logging.INFO):
        dead = job.send()
        wait_until(lambda: app.count("exhausted"))
    advice = command("why", done.message_id, fails=True)
    assert "--verbose" in advice and done.message_id in caplog.text
    warnings = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert "a warning with its id" in advice and any(dead.message_id in each for each in warnings)


def test_an_open_circuit_is_probing_only_while_a_probe_runs(start):
    guards, seen = start(), []

    @dramatiq.actor(exception_threshold=1, exception_decay="10m", exception_backoff="1h")
    def mail(fails):
        if fails:
            raise OSError
        seen.append(guards.control.status()[0].circuit)

    mail.send(True)
    guards.travel("11m")
    assert [(row.circuit, row.open_for) for row in guards.control.summary().unusual] == [("open", 0)]
    mail.send(False)
    guards.run_due()
    assert seen == ["probing"]
