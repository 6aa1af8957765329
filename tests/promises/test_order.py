"""Priority, turns between tenants and several locks, through the public API."""

import threading
from collections import Counter
from enum import IntEnum

import dramatiq
import pytest
from support import tenants, wait_until

from dramatiq_guards import DROP, ConfigurationError, Limit, Overlap


def actor(ran, name="job", **options):
    def job(tenant, tag=None):
        ran.append(tenant if tag is None else tag)

    return dramatiq.actor(job, actor_name=name, **options)


def in_order_of_starting(app, ran, key, sends):
    """Lines the messages up behind a pause, and lets one thread run them."""
    app.control.pause(key)
    app.work(threads=1)
    for count, (job, arguments, options) in enumerate(sends, 1):
        job.send_with_options(args=arguments, **options)
        wait_until(lambda count=count: app.control.count() == count, interval=0.002)
    app.control.resume(key)
    wait_until(lambda: len(ran) == len(sends))
    assert app.dead == []
    return ran


GUARDS = {
    "quota": {"rate_limit": "api"},
    "lock": {"overlap_key": "api", "overlap_shared": True},
    "lock for three": {"overlap_key": Overlap("api", limit=3, shared=True)},
}
each_guard = pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)


@each_guard
def test_priority_comes_from_the_message_then_the_option_then_the_actor(anywhere, guard):
    app, ran = anywhere(limiters={"api": "999/s"}), []
    plain = actor(ran, "plain", priority=5, **guard)
    fixed = actor(ran, "fixed", priority=0, wait_priority=7, **guard)
    chosen = actor(ran, "chosen", priority=9, wait_priority=lambda tenant: {"vip": 1}.get(tenant), **guard)
    sends = [
        (chosen, ("other", 9), {}),
        (fixed, ("a", 7), {}),
        (plain, ("a", 5), {}),
        (chosen, ("vip", 1), {}),
        (fixed, ("a", 0), {"wait_priority": 0}),
        (chosen, ("vip", -3), {"wait_priority": "-3"}),
    ]
    assert in_order_of_starting(app, ran, "api", sends) == [-3, 0, 1, 5, 7, 9]


@each_guard
def test_tenants_take_turns_by_weight_and_each_keeps_its_order(anywhere, guard):
    app, ran = anywhere(limiters={"api": "999/s"}), []
    job = actor(ran, fair_key="{tenant}", fair_weight=lambda tenant: 2 if tenant == "c" else 1, **guard)
    sends = [(job, (tenant, f"{tenant}{number}"), {}) for tenant in "abc" for number in range(8)]
    in_order_of_starting(app, ran, "api", sends)
    assert Counter(tag[0] for tag in ran[:12]) == {"a": 3, "b": 3, "c": 6}
    assert sorted(ran, key=lambda tag: tag[0]) == sorted(ran)


def test_the_tenants_recipe_shares_the_total_by_plan(start):
    guards, ran, plans = start(), [], {"free": "10/min", "pro": "600/min"}

    @dramatiq.actor(
        rate_limit=lambda tenant, plan: [Limit(plans[plan], by="{tenant}"), "6/10s"],
        fair_key="{tenant}",
        fair_weight=lambda plan: 2 if plan == "pro" else 1,
    )
    def send_email(tenant, plan):
        ran.append(tenant)

    for tenant, plan in (("first", "pro"), ("second", "pro"), ("third", "free")):
        for _ in range(24):
            send_email.send(tenant, plan)
        guards.run_due()
    ran.clear()
    guards.travel("50s")
    assert dict(Counter(ran)) == pytest.approx({"first": 12, "second": 12, "third": 6}, abs=1)


def test_a_tenant_is_the_same_whether_its_limit_is_fixed_or_chosen_by_a_callable(start):
    guards, ran, own = start(limiters={"api": "1/min"}), [], Limit("99/s", by="{tenant}")
    fixed, chosen = actor(ran, "fixed", rate_limit=["api", own]), actor(ran, "chosen", rate_limit=lambda: ["api", own])
    guards.control.pause("api")
    for job, tenant in [(fixed, "a"), (chosen, "a"), (fixed, "b")] * 3:
        job.send(tenant)
        guards.run_due()
    guards.control.resume("api")
    guards.travel("5min")
    assert Counter(ran) == {"a": 3, "b": 3}


def test_variables_give_the_defaults_and_check_shows_them(on_redis, monkeypatch):
    for name, value in {"WAIT_PRIORITY": " -1,000 ", "FAIR_KEY": "{tenant}", "FAIR_WEIGHT": "2.5"}.items():
        monkeypatch.setenv(f"DRAMATIQ_GUARDS_{name}", value)
    app = on_redis()
    actor([], overlap_key=["{tenant}", Overlap("all", limit=3)])
    dramatiq.actor(lambda: None, actor_name="unguarded")
    (shown,) = app.control.check().actors.values()
    assert shown["wait_priority"] == ("-1000", "DRAMATIQ_GUARDS_WAIT_PRIORITY")
    assert (shown["fair_key"].value, shown["fair_weight"].value) == ("{tenant}", "2.5")
    assert shown["overlap_key"].value == "[{tenant}, Overlap('all', limit=3)]"


@pytest.mark.parametrize(
    "options, words",
    [
        ({"fair_weight": 0}, "pause its key"),
        ({"fair_weight": -1}, "from 0.001"),
        ({"fair_weight": float("nan")}, "from 0.001"),
        ({"fair_weight": "1,5"}, "from 0.001"),
        ({"fair_weight": True}, "from 0.001"),
        ({"fair_weight": lambda plan: 1}, "no parameter 'plan'"),
        ({"wait_priority": 1.5}, "whole number"),
        ({"wait_priority": "high"}, "whole number"),
        ({"wait_priority": 2**31}, "whole number"),
        ({"fair_key": "tenant"}, "Write '{tenant}'"),
        ({"fair_key": "{tennant}"}, "Did you mean 'tenant'"),
        ({"fair_key": True}, "template"),
        ({"overlap_limit": 0}, "from 1 to"),
        ({"overlap_key": ("{tenant}", "{tag}")}, "use a list"),
        ({"overlap_key": ["{tenant}", "tag"]}, "Write '{tag}'"),
        ({"overlap_key": ["{tenant}", None]}, "template"),
        ({"overlap_key": [["{tenant}"]]}, "template"),
        ({"overlap_key": [Overlap("")]}, "it is empty"),
        ({"overlap_key": Overlap(True, shared=True)}, "Give a shared lock a name"),
        ({"overlap_key": Overlap("all", limit=lambda plan: 1)}, "no parameter 'plan'"),
        ({"overlap_key": list(range(101))}, "at most 100 locks"),
    ],
)
def test_a_bad_option_is_refused_at_start_up(start, options, words):
    start()
    with pytest.raises(ConfigurationError, match=words):
        actor([], **{"overlap_key": True} | options)


def test_other_mistakes_name_their_fix(start):
    start()
    with pytest.raises(ConfigurationError, match="no guard to wait for"):
        actor([], "unguarded", fair_weight=2)
    with pytest.raises(ConfigurationError, match="from 1 to"):
        Overlap("all", limit=0)
    with pytest.raises(ConfigurationError, match="put them in a list"):
        Overlap(["a", "b"])
    job = actor([], overlap_key=True)
    for options, words in [
        ({"wait_priority": "soon"}, "whole number"),
        ({"fair_key": "a"}, "Put it on the actor"),
        ({"overlap_key": ("a", "b")}, "use a list"),
        ({"overlap_key": [Overlap("a", limit=lambda: 1)]}, "cannot carry a callable"),
    ]:
        with pytest.raises(ConfigurationError, match=words):
            job.send_with_options(args=("a",), **options)
    job.send_with_options(args=("a",), wait_priority=IntEnum("Urgency", ["HIGH"]).HIGH)


@pytest.mark.parametrize(
    "options",
    [
        {"fair_weight": lambda: 0},
        {"wait_priority": lambda: 0.5},
        {"overlap_limit": lambda: -1},
        {"overlap_key": lambda: list(range(101))},
    ],
)
def test_a_callables_bad_answer_fails_the_message_even_if_it_need_not_wait(start, options):
    guards, ran = start(), []
    actor(ran, max_retries=0, **{"overlap_key": True} | options).send("a")
    with pytest.raises(ConfigurationError):
        guards.join()
    assert ran == []


@pytest.mark.parametrize(
    "options, message_options, held",
    [
        (
            {"overlap_key": ["{source}", "{target}", Overlap("all", limit=3)]},
            {},
            {"@job:a": 1, "@job:b": 1, "@job:all": 3},
        ),
        (
            {"overlap_key": ["{source}", Overlap("x"), True], "overlap_limit": 2},
            {},
            {"@job:a": 2, "@job:x": 1, "@job": 2},
        ),
        ({"overlap_key": ["{source}", Overlap("x")], "overlap_shared": True}, {}, {"a": 1, "@job:x": 1}),
        ({"overlap_key": Overlap(lambda target: [target, 7], limit=lambda: 4, shared=True)}, {}, {"b": 4, "7": 4}),
        ({"overlap_key": [Overlap("{source}", limit=5), "a", Overlap("a", limit=2)]}, {}, {"@job:a": 1}),
        ({"overlap_key": lambda source: [source, None, Overlap("{x}", limit=2)]}, {}, {"@job:a": 1, "@job:{x}": 2}),
        ({"overlap_key": lambda source, target: (source, target)}, {}, {"@job:('a', 'b')": 1}),
        ({"overlap_key": lambda source, target: str([source, target])}, {}, {"@job:['a', 'b']": 1}),
        ({"overlap_key": lambda: []}, {}, {}),
        ({}, {"overlap_key": ["{x}", Overlap("{y}", limit=2, shared=True)]}, {"@job:{x}": 1, "{y}": 2}),
    ],
)
def test_the_locks_that_a_key_names(start, options, message_options, held):
    guards, seen = start(), []
    job = dramatiq.actor(lambda source, target: seen.append(guards.control.status()), actor_name="job", **options)
    job.send_with_options(args=("a", "b"), **message_options)
    guards.join()
    assert {row.key: row.holder_limit for row in seen[0]} == held
    assert all(row.holders == 1 for row in seen[0]) and guards.control.status() == []


@pytest.mark.parametrize("policy", ["wait", DROP])
def test_a_message_takes_all_its_locks_or_none(anywhere, cleanup, policy):
    app, started, go = anywhere(), [], threading.Event()
    cleanup.callback(go.set)

    @dramatiq.actor(overlap_key=["{source}", "{target}"], overlap_release=policy)
    def transfer(source, target):
        started.append(source + target)
        go.wait(30)

    app.work()
    for count, accounts in enumerate(["ab", "cb", "dd", "ba"], 1):
        transfer.send(*accounts)
        wait_until(lambda count=count: len(started) + app.count("released") + app.count("dropped") == count)
    assert started == ["ab", "dd"]
    assert {row.key[-1] for row in app.control.status() if row.holders} == {"a", "b", "d"}
    go.set()
    wait_until(lambda: started[2:] == ([] if policy is DROP else ["cb", "ba"]))


@pytest.mark.parametrize("later", [1, 3])
@pytest.mark.parametrize("fair_key", [None, "{tenant}"])
def test_a_limit_of_zero_holds_the_whole_line_until_it_rises(start, later, fair_key):
    guards, ran, limit = start(), [], [0]
    job = actor(ran, overlap_key=True, overlap_limit=lambda: limit[0], fair_key=fair_key, max_retries=1)
    for number in range(12):
        job.send("a", number)
        guards.run_due()
    guards.travel("1min")
    assert ran == [] and guards.control.count() == 12
    assert "limit is 0" in guards.control.status()[0].reason
    limit[0] = later
    guards.travel("5s")
    assert (ran if later == 1 else sorted(ran)) == list(range(12))


def test_a_limit_that_rises_for_one_message_or_falls_to_zero_holds_the_others(start):
    guards, ran, allowed = start(), [], set()
    job = actor(ran, overlap_key=True, overlap_limit=lambda tenant: int(tenant in allowed), max_retries=1)
    for tenant in "aabb":
        job.send(tenant)
        guards.run_due()
    allowed.add("a")
    guards.travel("5s")
    assert ran == ["a", "a"]
    guards.control.pause("@job")
    allowed.add("b")
    guards.travel("5s")
    allowed.clear()
    guards.control.resume("@job")
    guards.run_due()
    assert ran == ["a", "a"] and guards.control.count() == 2


@pytest.mark.parametrize("waiting", ["store", "broker"])
@pytest.mark.newest_only
def test_shares_and_random_transfers_on_two_pools_of_real_workers(fleet, waiting):
    workers = tenants.two_pools(fleet, DRAMATIQ_GUARDS_WAITING=waiting)
    tenants.check_shares(workers)
    tenants.check_transfers(workers)
