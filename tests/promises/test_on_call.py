"""Finding one message, selecting many, and steering a whole limiter."""

import json
import logging
from datetime import datetime, timedelta, timezone

import dramatiq
import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st
from support import most_in_window, wait_until
from support.clocks import takes
from support.histories import repeatable
from support.on_call import ODD_TENANT, SECRET, troubled_app
from support.servers import cluster, replicated, sentinel_of
from test_command import command

from dramatiq_guards import ConfigurationError, Limit, Limiter, LimitExceeded, RetryAfter

HOUR = 3_600_000


@pytest.fixture(params=["store", "broker"])
def app(request, on_redis, cleanup):
    return troubled_app(on_redis, cleanup, waiting=request.param)


def recording(**options):
    """An actor `sync(tenant, number)`, and the list of what it has run."""
    ran = []

    @dramatiq.actor(**options)
    def sync(tenant, number=0):
        ran.append(tenant)

    return sync, ran


def send(guards, actor, *tenants):
    """One at a time, so that they wait in this order."""
    return [(actor.send(tenant, number), guards.run_due())[0] for number, tenant in enumerate(tenants)]


def test_why_says_what_holds_a_message(app):
    *_, last = app.control.list("crm:acme")
    told = json.loads(command("why", last.id, "--json"))
    assert (told["actor"], told["state"], told["ahead"], told["attempt"]) == ("sync", "in line", 4, 2)
    assert told["held_by"]["key"] == "crm:acme" and round(told["starts_in"] / HOUR) == 3
    text = command("why", f" '{last.id.upper().replace('-', '')}' ")
    assert "It waits for the quota crm:acme, which has used 2 of 2/h." in text and SECRET not in text

    assert [app.control.why(each.id).ahead for each in app.control.list("report")] == [0, 1, 2]
    (failed,) = app.control.list("mailer")
    text = command("why", failed.id)
    assert "mailer" in text and "ConnectionError: <b>no route</b>" in text
    assert "dead letters" in command("why", "no-such-id", fails=True)
    app.end_reports()
    app.stop()
    wait_until(lambda: "No worker runs actor 'sync'" in command("why", last.id), interval=0.3)


@pytest.mark.parametrize("kind", ["cluster", "sentinel", "decoding 2", "decoding 3", "full"])
@pytest.mark.newest_only
def test_operators_can_read_and_remove_on_every_kind_of_store(on_redis, cleanup, kind):
    (store, *_) = cluster(cleanup, 2) if kind == "cluster" else replicated(cleanup, int(kind == "sentinel"))
    if kind == "cluster":
        client = redis.RedisCluster(host="127.0.0.1", port=store.port)
    elif kind == "sentinel":
        client = redis.Sentinel([("127.0.0.1", sentinel_of(cleanup, store).port)]).master_for("store")
    else:
        client = redis.Redis("127.0.0.1", store.port, decode_responses=True, protocol=3 if "3" in kind else 2)
    app = on_redis(client=client, waiting="store", limiters={"crm": Limit("1/hour", by="{tenant}")})
    sync, ran = recording(rate_limit="crm")
    app.work(1)
    for tenant in "éééébb":
        sync.send(tenant)
    wait_until(lambda: len(ran) == 2 and app.control.count() == 4)
    if kind == "full":
        store.client.config_set("maxmemory", 1)
    assert [(row.key, row.waiting) for row in app.control.status()] == [("crm:é", 3), ("crm:b", 1)]
    *_, last = app.control.list("crm:é", show_args=True)
    assert (last.args, app.control.why(last.id).ahead, app.control.summary().waiting) == (("é",), 2, 4)
    app.stop()
    assert (app.control.purge("crm:b"), app.control.release(), app.control.count()) == (1, 3, 0)


def test_why_foretells_the_order_and_the_time_among_tenants(start):
    guards = start(limiters={"crm": [Limit("1/min"), Limit("100/min", by="{tenant}")]})
    sync, ran = recording(rate_limit="crm")
    _, *waiting = send(guards, sync, "first", "a", "a", "a", "a", "b", "b")
    told = [guards.control.why(message.message_id) for message in waiting]
    assert [each.ahead for each in told] == [0, 2, 4, 5, 1, 3]
    assert [round(each.starts_in / 60_000) for each in told] == [1, 3, 5, 6, 2, 4]
    guards.travel("6 min")
    assert ran == ["first", "a", "b", "a", "b", "a", "a"]


def test_why_knows_a_release_for_a_fixed_time_and_a_deadline(start):
    guards = start()
    sync, _ = recording(rate_limit="1/hour", rate_limit_release="10m")
    patient = dramatiq.actor(lambda: None, actor_name="patient", rate_limit="1/hour", retry_until="30m")
    guards.control.pause("@patient")
    hurried, (_, released) = patient.send(), send(guards, sync, "a", "a")
    told = guards.control.why(released.message_id)
    assert (told.state, told.ahead, round(told.wakes_in / 60_000)) == ("released", None, 10)
    assert (told.starts_in, round(told.not_before / 60_000)) == (None, 60)
    told = guards.control.why(hurried.message_id)
    assert (told.held_by.paused, told.starts_in, round(told.expires_in / 60_000)) == (True, None, 30)


@pytest.mark.parametrize(
    ("steps", "minutes"),
    [
        ([("set", "crm:a", "1/hour", "10m")], 13),
        ([("set", "crm:a", "1/hour", "5m"), ("set", "crm", "1/hour", "10m")], 13),
        ([("set", "crm", "1/min", "210s")], 5),
        ([("set", "crm", "1/min", "1h")], 8),
        ([("pause", "crm", "10m")], 13),
    ],
)
def test_estimates_follow_a_pause_or_an_override_that_ends(start, steps, minutes):
    guards = start(limiters={"crm": Limit("2/min", by="{tenant}")})
    sync, ran = recording(rate_limit="crm")
    *_, last = send(guards, sync, *"a" * 10)
    for method, *arguments in steps:
        getattr(guards.control, method)(*arguments)
    told = guards.control.why(last.message_id)
    assert told.starts_in == pytest.approx(minutes * 60_000, abs=45_000)
    assert told.held_by.time_to_drain == pytest.approx(told.starts_in, abs=5000)
    guards.travel(told.starts_in - 61_000)
    assert len(ran) < 10
    guards.travel("2m")
    assert len(ran) == 10


def test_why_knows_that_a_message_too_large_for_an_override_waits_for_its_end(start):
    guards = start(limiters={"llm": Limit("1000/min", cost=lambda number: number)})
    sync, _ = recording(rate_limit="llm")
    guards.control.set("llm", "500/min", "1h")
    message = sync.send("large", 900)
    guards.run_due()
    assert round(guards.control.why(message.message_id).starts_in / 60_000) == 60


@pytest.mark.parametrize("options", [{"rate_limit": "9/s"}, {"overlap_key": True}])
def test_the_oldest_wait_counts_messages_that_more_urgent_ones_have_passed(start, options):
    guards = start()
    sync, _ = recording(**options)
    guards.control.pause("@sync")
    sync.send_with_options(args=("patient",), wait_priority=5)
    guards.travel("10m")
    send(guards, sync, *"a" * 11)
    assert round(guards.control.status()[0].oldest_wait / 60_000) == 10


def test_a_key_that_is_no_guards_cannot_be_paused(start):
    guards = start()

    @dramatiq.actor
    def refused():
        raise RetryAfter("1h")

    refused.send()
    guards.run_due()
    for change in (guards.control.pause, guards.control.resume, guards.control.reset):
        with pytest.raises(ConfigurationError, match="release or purge"):
            change("@refused")
    assert guards.control.purge("@refused") == 1


def test_list_shows_the_front_of_a_line_without_a_search(start, monkeypatch):
    guards = start(limiters={"crm": Limit("1/hour", by="{tenant}")})
    send(guards, recording(rate_limit="crm")[0], *"aabb")
    monkeypatch.delattr("dramatiq_guards._ops.operator.Operator.oldest_first")
    assert next(guards.control.list("crm:b", show_args=True)).args == ("b", 3)


def test_a_search_that_may_end_early_does_so_however_many_actors_wait(start):
    guards = start(limiters={"crm": "1/hour"})
    guards.control.pause("crm")
    for name in "abc":
        send(guards, recording(actor_name=name, rate_limit="crm")[0], "x", "y")
    assert len(list(guards.control.list(most_examined=2))) == 2
    assert len(list(guards.control.list(most_examined=6))) == 6


def test_list_filters_and_shows_arguments_only_when_asked(app):
    def listed(*arguments):
        return json.loads(command("list", "--json", *arguments))

    assert [len(listed(*each)) for each in ([], ["CRM"], ["crm:acme"], ["-a", "report"], ["-g", "circuit"])] == [
        11,
        7,
        5,
        3,
        1,
    ]
    assert {row["key"] for row in listed("--arg", f"tenant={ODD_TENANT}")} == {f"crm:{ODD_TENANT}"}
    assert listed("crm:acme", "--actor", "report") == listed("--arg", "tenant=nobody") == []
    assert SECRET not in command("list") + command("list", "--json")
    assert f"('acme', '{SECRET}')" in command("list", "crm:acme", "--show-args")
    assert listed("crm:acme", "--show-args")[0]["args"] == ["acme", SECRET]
    assert "There are more" in command("list", "-n", "10") and "There are more" not in command("list", "-n", "11")


def test_a_mistaken_filter_selects_nothing(app):
    for arguments, words in (
        (["--actor", "synk"], "Did you mean 'sync'"),
        (["--actor", ""], "No actor"),
        (["--arg", "tenat=acme"], "Did you mean 'tenant'"),
        (["--arg", "tenant"], "name=value"),
        (["--arg", "tenant=a", "--arg", "tenant=b"], "twice"),
        (["--id", ""], "waits for a guard"),
        ([""], "No guard has the key"),
        (["cmr:acme"], "'status' lists"),
    ):
        assert words in command("purge", "--yes", *arguments, fails=True)
    with pytest.raises(TypeError, match="Did you mean 'ids'"):
        app.control.purge(id="one")
    assert app.control.purge(ids=[]) == 0 and app.control.count() == 11


def test_purge_and_release_take_the_filters(app):
    first, second, *_ = app.control.list("crm:acme")
    assert "Would purge 7 " in command("purge", "crm", "--dry-run")
    assert "Would release 3 " in command("release", "--actor", "report", "--dry-run")
    assert "Purged 0 " in command("purge", "report", "--id", first.id, "--yes")
    assert "Purged 2 " in command("purge", "--id", first.id, "--id", second.id, "--id", "gone", "--yes")
    assert "Delete 2 message" in command("purge", "--arg", f"tenant={ODD_TENANT}", input="y\n")
    assert sorted(each.actor for each in app.control.list()) == ["mail"] + ["report"] * 3 + ["sync"] * 3
    before = app.pickups.count("sync")
    assert "Released 3 " in command("release", "--actor", "sync")
    wait_until(lambda: app.pickups.count("sync") == before + 3 and app.control.count() == 7)


def test_a_key_means_every_message_that_needs_it(start):
    guards = start(limiters={"crm": Limit("100/min", by="{tenant}"), "all": "1/hour"})
    in_line, _ = recording(actor_name="in_line", rate_limit=["crm", "all"])
    locked, _ = recording(actor_name="locked", rate_limit="crm", overlap_key=True)
    timed, _ = recording(actor_name="timed", rate_limit=["crm", "all"], rate_limit_release="5m")
    dropping, _ = recording(actor_name="dropping", rate_limit="crm", rate_limit_release="drop", overlap_key=True)
    for lock in ("@locked", "@dropping"):
        guards.control.pause(lock)
    send(guards, in_line, "first")
    for actor in (in_line, locked, timed, dropping):
        send(guards, actor, "beta", "beta2", "beta")
    assert "crm:beta" not in [row.key for row in guards.control.status(blocked=True)]
    steps = []
    assert guards.control.purge("crm:beta", progress=lambda *step: steps.append(step)) == 8
    assert [each.args[0] for each in guards.control.list(show_args=True)] == ["beta2"] * 4
    assert (12, 12) in steps and steps[-1] == (8, 8)


def test_a_key_may_be_typed_as_it_is_shown_or_as_the_message_has_it(start):
    guards = start(limiters={"crm": Limit("1/hour", by="{tenant}")})
    sync, _ = recording(rate_limit="crm")
    tenants = ["acme", "spaced ", "https://shop.example/" + "x" * 200, "corp\\user", "two\nlines"]
    send(guards, sync, *tenants * 2)
    for tenant, row in zip(tenants, guards.control.list(), strict=True):
        assert list(guards.control.list(f"crm:{tenant}"))[0].id == list(guards.control.list(row.key))[0].id == row.id
    assert guards.control.count("crm:acme ") == guards.control.count("crm:acme\n") == 1
    guards.control.pause("CRM:" + "y" * 200)
    send(guards, sync, "y" * 200)
    assert guards.control.count() == 6


def test_any_filters_select_what_they_say(on_redis):
    app = on_redis(limiters={"crm": Limit("1/hour", by="{tenant}")})
    actors = {name: recording(actor_name=name, rate_limit="crm")[0] for name in ("one", "two")}
    tenants = ["a", "a:b", "a*", 'é/"', 7]
    app.control.pause("crm")
    sent = {}
    for number in range(130):
        name, tenant = ("one", "two")[number % 7 == 0], tenants[number % 5]
        by_name = number % 2
        message = (
            actors[name].send(tenant=tenant, number=number % 3) if by_name else actors[name].send(tenant, number % 3)
        )
        sent[message.message_id] = name, tenant, number % 3
    app.work()
    app.broker.join("default")
    app.stop()

    @repeatable(15)
    @given(st.sampled_from([None, *actors]), st.sampled_from([None, *tenants]), st.sampled_from([None, 0, 2]))
    def check(name, tenant, number):
        wanted = (name, tenant, number)
        expected = [id for id, facts in sent.items() if all(a in (None, b) for a, b in zip(wanted, facts, strict=True))]
        key, args = "crm" if tenant is None else f"crm:{tenant}", {} if number is None else {"number": str(number)}
        assert sorted(each.id for each in app.control.list(key, actor=name, args=args)) == sorted(expected)
        assert app.control.purge(key, actor=name, args=args, dry_run=True) == len(expected)

    check()


@pytest.mark.newest_only
def test_a_search_finds_short_lines_behind_many_longer_ones(on_redis):
    app = on_redis(limiters={"crm": Limit("1/hour", by="{tenant}"), "mail": Limit("1/hour", by="{tenant}")})
    sync, _ = recording(rate_limit="crm")
    mail, _ = recording(actor_name="mail", rate_limit="mail")
    app.control.pause("crm")
    for tenant in [*range(210)] * 2:
        sync.send(tenant)
    for tenant in ("Émile[*]?", "Émile[*]?", "émile"):
        mail.send(tenant)
    app.work()
    app.broker.join("default")
    for text, count in (("ÉMILE", 2), ("e[*]?", 1), ("é", 2), ("*", 1), ("]e", 0), ("CRM:", 5)):
        assert len(app.control.status(key=text, limit=5)) == count, text
    assert [row.key for row in app.control.describe("mail", limit=5)] == ["mail", "mail:Émile[*]?", "mail:émile"]


def test_a_limiters_name_means_all_its_tenants_also_later_ones(start):
    by_tenant = Limit("2/hour", by=lambda tenant: tenant)
    guards = start(limiters={"crm": [by_tenant, Limit("99/hour", by="{number}")], "crm2": "9/s"})
    sync, ran = recording(rate_limit="crm")
    other, other_ran = recording(actor_name="other", rate_limit="crm2")
    guards.control.pause("CRM")
    send(guards, sync, "a", "b", None, "a", "a")
    send(guards, other, "a")
    assert (ran, other_ran) == ([], ["a"])
    with pytest.raises(LimitExceeded):
        Limiter("crm").by(tenant="c", number=0).acquire(timeout=0)
    (row,) = guards.control.resume("crm:a")
    assert (row.paused, row.paused_by) == (True, "crm")
    guards.control.pause("crm:b")
    assert [row.key for row in guards.control.resume("crm")] == ["crm", "crm:b"]
    guards.run_due()
    assert sorted(ran, key=str) == [None, "a", "a", "b"]
    guards.control.reset("crm")
    guards.run_due()
    assert len(ran) == 5 and guards.control.summary().pauses == 0


def test_resetting_an_actors_quota_leaves_its_locks_alone(start):
    guards = start()
    recording(rate_limit="1/hour", overlap_key="{tenant}")
    assert [row.guard for row in guards.control.reset("@sync")] == ["RateLimited"]
    assert [row.guard for row in guards.control.pause("@sync", guard="lock")] == ["WithoutOverlapping"]
    assert guards.control.describe("@sync:any", guard="lock")[0].paused_by == "@sync"


@pytest.mark.parametrize("key", ["crm", "crm:a"])
@pytest.mark.parametrize("first", [None, "1h"])
def test_a_pause_is_never_shortened_except_by_resume(start, key, first):
    guards = start(limiters={"crm": Limit("9/s", by="{tenant}")})
    sync, ran = recording(rate_limit="crm")
    guards.control.pause(key, first)
    (row,) = guards.control.pause(key, "2s")
    assert row.paused_for == (first and pytest.approx(HOUR, abs=60_000))
    send(guards, sync, "a")
    guards.travel("59m")
    assert ran == []
    if first:
        guards.travel("2m")
    else:
        guards.control.resume(key)
        guards.run_due()
    assert ran == ["a"]


def test_a_retry_after_pauses_only_its_own_tenant(start):
    guards, ran = start(limiters={"crm": Limit("9/s", by="{tenant}")}), []

    @dramatiq.actor(rate_limit="crm")
    def sync(tenant, number):
        if tenant == "refused":
            raise RetryAfter("1h")
        ran.append(tenant)

    send(guards, sync, "refused", "other")
    assert ran == ["other"] and [row.key for row in guards.control.summary().unusual] == ["crm:refused"]


def test_a_circuit_says_since_when_and_why_it_is_open(start):
    guards, errors = start(), ["third", "second\x1b[2J", "first"]

    @dramatiq.actor(exception_threshold=1, exception_decay="10m", exception_backoff=0)
    def mail():
        if errors:
            raise OSError(errors.pop())

    def open_seconds():
        return guards.control._operator.totals().open_for_by_actor

    mail.send()
    guards.travel("15m")
    (row,) = guards.control.summary().unusual
    assert (row.opening.actor, row.opening.error) == ("mail", "OSError: second\\x1b[2J")
    assert round(row.opening.age / 60_000) == round(open_seconds()["mail"] / 60_000) == 15
    guards.control.reset("@mail")
    guards.travel("1m")
    assert round(guards.control.status()[0].opening.age / 60_000) == 1
    guards.travel("15m")
    assert guards.kinds()[-1] == "circuit_closed" and open_seconds() == {}


def test_a_circuit_that_a_slow_run_opened_says_so(start):
    guards = start()
    dramatiq.actor(lambda: takes(1), actor_name="slow", exception_threshold=1, exception_slow="10ms").send()
    guards.run_due()
    assert guards.control.status()[0].opening.error == "The run was slow."


class TestSet:
    def test_it_keeps_the_quota_used_and_a_tenants_value_beats_its_limiters(self, start):
        guards = start(limiters={"crm": Limit("2/hour", by=lambda tenant: tenant)})
        sync, ran = recording(rate_limit="crm")
        send(guards, sync, *"aaaaaabbbbbb")
        guards.control.set("crm", "3 per hour")
        guards.control.set("crm:b", "5/h")
        send(guards, sync, *"cccc", *[None] * 4)
        assert [ran.count(each) for each in ("a", "b", "c", None)] == [3, 5, 3, 3]
        row, *_ = guards.control.status()
        assert (row.key, row.quotas[0].limit, row.override.key, row.override.original) == ("crm:a", 3, "crm", "2/h")

        assert [row.override.value for row in guards.control.unset("crm:b")] == ["3/h"]
        assert [len(guards.control.unset("crm")) for _ in range(2)] == [1, 0]
        assert guards.control.status()[0].quotas[0].limit == 2
        guards.travel("1h")
        assert ran.count("a") == 5

    @pytest.mark.parametrize("limit", [Limit("4/min"), Limit("4/min", burst=4), lambda: "4/min"])
    @pytest.mark.parametrize("value", ["1/min", "1/hour", "2/day"])
    def test_a_lower_limit_holds_until_it_ends_by_itself(self, start, limit, value):
        guards = start(limiters={"crm": limit})
        sync, ran = recording(rate_limit="crm")
        send(guards, sync, *"aaa")
        guards.control.set("crm", value, "20s")
        send(guards, sync, *"bbbb")
        guards.travel("19s")
        has_burst = getattr(limit, "burst", None)
        assert len(ran) == (4 if has_burst else 3)
        guards.travel("2s")
        assert len(ran) == (5 if has_burst else 4) and guards.control.status()[0].override is None
        guards.travel("1m")
        assert len(ran) == 7

    def test_a_longer_period_does_not_outlast_its_override(self, start):
        guards = start(limiters={"crm": "2/min"})
        sync, ran = recording(rate_limit="crm")
        guards.control.set("crm", "2/day")
        send(guards, sync, *"aaa")
        guards.travel("10m")
        assert len(ran) == 2
        guards.control.unset("crm")
        guards.run_due()
        assert len(ran) == 3

    def test_it_changes_only_the_rates_with_its_periods(self, start):
        guards = start(limiters={"crm": [Limit("1/hour"), Limit("3/day", by="{tenant}")]})
        sync, ran = recording(rate_limit="crm")
        guards.control.set("crm", "9/hour")
        send(guards, sync, *"aaaab")
        assert ran == [*"aaab"]

    def test_a_calendar_quota_keeps_its_period(self, start):
        guards = start(limiters={"crm": Limit("1/day", resets=datetime.now(timezone.utc) - timedelta(hours=1))})
        sync, ran = recording(rate_limit="crm")
        send(guards, sync, *"aaaaa")
        with pytest.raises(ConfigurationError, match="keep its period"):
            guards.control.set("crm", "2/hour")
        guards.control.set("crm", "2/day")
        guards.run_due()
        assert len(ran) == 2
        guards.travel("23h")
        assert len(ran) == 4

    def test_an_actors_name_means_all_its_locks(self, start):
        guards = start()
        recording(rate_limit="9/s", overlap_key="{tenant}", overlap_limit=2)
        (row,) = guards.control.set("@sync", 5)
        assert (row.guard, row.override.original) == ("WithoutOverlapping", "2")
        assert guards.control.describe("@sync:new")[0].holder_limit == 5

    def test_a_bad_value_changes_nothing(self, start):
        guards = start(limiters={"crm": Limit("10/min; 100/day", cost=5)})
        recording(rate_limit="crm", overlap_key=True, exception_threshold=1, exception_key="mailer")
        for arguments, words in (
            (("crm", "50"), "write a count in digits and a period"),
            (("crm", "2 mil/day"), "write a count"),
            (("crm", "50/s"), "It has no rate per 1s"),
            (("crm", "4/min"), "never fits"),
            (("crm", "50/min", "60"), "no unit"),
            (("@sync", "5/s"), "whole number"),
            (("@sync", 0), "pause it"),
            (("mailer", 5), "no limit to set"),
            (("cmr", "5/s"), "Did you mean 'crm'"),
        ):
            with pytest.raises(ConfigurationError, match=words):
                guards.control.set(*arguments)
        assert guards.control.status() == [] and guards.control.summary().overrides == 0

    def test_a_message_that_no_longer_fits_waits_and_callers_obey_too(self, start):
        guards = start(limiters={"llm": Limit("1000/min", cost=lambda number: number)})
        sync, ran = recording(rate_limit="llm")
        guards.control.set("llm", "500/min", "1h")
        with pytest.raises(LimitExceeded):
            Limiter("llm").acquire(cost=600, timeout=0)
        sync.send("large", 900)
        guards.travel("59m")
        assert ran == [] and "exhausted" not in guards.kinds()
        guards.travel("2m")
        assert ran == ["large"]

    def test_a_locks_limit(self, app):
        assert "report is set to 3 in place of 1, until it is unset." in command("set", "report", " 3 ")
        wait_until(lambda: app.ran.count("report") == 3)
        table = " ".join(command("status").split())
        assert "3 of 3 running" in table and "set to 3 in place of 1" in table
        assert "Ended the override of report" in command("unset", "report")
        assert app.control.count("report") == 1 and "has no override" in command("unset", "report")

    def test_it_is_logged_once_when_it_starts_and_ends(self, on_redis, caplog):
        app = on_redis(limiters={"crm": "9/s"})
        app.work()

        def logged():
            return [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]

        app.control.set("crm", "5/s")
        app.control.unset("crm")
        app.control.set("crm", "1/s", "50ms")
        wait_until(lambda: len(logged()) >= 4)
        assert logged() == [
            "Override started: 'crm' has 5/s in place of 9/s, until it is unset.",
            "Override ended: 'crm' has 9/s again, in place of 5/s. It was unset.",
            "Override started: 'crm' has 1/s in place of 9/s, for 50ms.",
            "Override ended: 'crm' has 9/s again, in place of 1/s. Its time was up.",
        ]

    @pytest.mark.newest_only
    def test_it_holds_on_all_workers_through_a_deploy_and_beats_a_variable(self, fleet):
        source = """
            broker = make_broker(limiters={"crm": "RATE"})

            @dramatiq.actor(rate_limit="crm")
            def job():
                record("run")
        """
        workers = fleet(source.replace("RATE", "1/s"))
        assert workers.python("-m", "dramatiq_guards", "set", "app", "crm", "20/s").returncode == 0
        workers.deploy(source.replace("RATE", "2/s"))
        workers.start(2, 4, DRAMATIQ_GUARDS_LIMIT_CRM="1000/s")
        workers.run("for _ in range(60): job.send()")
        assert 10 < most_in_window([run["at"] for run in workers.wait_for("run", 60)], 1) <= 20
