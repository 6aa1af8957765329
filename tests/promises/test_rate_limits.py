import time
from collections import Counter

import dramatiq
import pytest
from support import most_in_window, wait_until
from support.proxy import Proxy

from dramatiq_guards import DROP, Backoff, ConfigurationError, Jitter, Limit, RetryAfter, settle


def recording(ran, name="job", **options):
    def job(tag=None, cost=1):
        ran.append((tag, time.time()))

    return dramatiq.actor(job, actor_name=name, **options)


def send(guards, actor, *tags, **kwargs):
    """One at a time, so that the order of arrival is known."""
    for tag in tags:
        actor.send(tag, **kwargs)
        guards.run_due()


def tags(ran):
    return [tag for tag, _ in ran]


def test_the_window_rolls_and_each_wait_is_one_release(start):
    guards, ran = start(), []
    job = recording(ran, rate_limit="2/min", max_retries=1)
    send(guards, job, 0)
    guards.travel("40s")
    send(guards, job, 1, 2, 3, 4)
    assert tags(ran) == [0, 1]
    guards.travel("21s")
    assert tags(ran) == [0, 1, 2]
    guards.travel("61s")
    assert tags(ran) == [0, 1, 2, 3, 4]
    assert most_in_window([at for _, at in ran], 60) == 2
    assert guards.kinds().count("released") == 3
    assert not guards.broker.dead_letters


def test_a_named_limiter_is_shared_and_an_inline_limit_is_not(start):
    guards, ran = start(limiters={"Geo-Coding": "1/hour"}), []
    for name, limit in [("a", "geo-coding"), ("b", " GEO_CODING "), ("c", "1/hour"), ("d", "1/hour")]:
        send(guards, recording(ran, name, rate_limit=limit), name)
    assert tags(ran) == ["a", "c", "d"]


def test_a_limiter_and_an_actor_of_one_name_do_not_share_a_quota(start):
    guards, ran = start(limiters={"job": "1/hour"}), []
    send(guards, recording(ran, "job", rate_limit="1/hour"), 1)
    send(guards, recording(ran, "other", rate_limit="job"), 2)
    assert tags(ran) == [1, 2]


def test_positional_keyword_and_default_arguments_give_one_key(start):
    guards, ran = start(), []

    @dramatiq.actor(rate_limit=Limit("1/hour", by="{shop}:{order[id]}"))
    def sync(order, shop="acme"):
        ran.append(order["id"])

    sync.send({"id": 1}, "acme")
    sync.send(shop="acme", order={"id": 1})
    sync.send({"id": 1})
    sync.send({"id": 2})
    guards.run_due()
    assert sorted(ran) == [1, 2]


@pytest.mark.parametrize("limit", ["2/s; 3/min", ["2/s", "3/min"], [Limit("2/s"), Limit("3/min")]])
def test_every_rate_of_a_list_applies(start, limit):
    guards, ran = start(), []
    job = recording(ran, rate_limit=limit)
    for number in range(7):
        job.send(number)
    guards.travel("3min")
    times = [at for _, at in ran]
    assert (len(ran), most_in_window(times, 1), most_in_window(times, 60)) == (7, 2, 3)


def test_two_limits_with_one_key_and_period_count_apart(start):
    guards, ran = start(), []
    job = recording(ran, rate_limit=[Limit("3/min"), Limit("100/min", cost=lambda cost: cost)])
    send(guards, job, 1, 2, 3, 4, cost=10)
    assert tags(ran) == [1, 2, 3]
    assert [quota.used for quota in sorted(guards.control.status()[0].quotas, key=lambda q: q.limit)] == [3, 30]


def test_two_keys_with_the_same_text_count_apart(start):
    guards, ran = start(), []

    @dramatiq.actor(rate_limit=[Limit("1/min", by="{user}"), Limit("1/min", by="{team}")])
    def job(user, team):
        ran.append((user, team))

    job.send(1, 2)
    job.send(2, 1)
    guards.run_due()
    assert len(ran) == 2


def test_a_blocked_message_spends_no_quota_on_its_other_limit(start):
    guards, ran = start(limiters={"wide": "3/hour", "narrow": "1/hour"}), []
    send(guards, recording(ran, "both", rate_limit=["wide", "narrow"]), *"aaaaa")
    send(guards, recording(ran, "one", rate_limit="wide"), *"bbb")
    assert tags(ran) == ["a", "b", "b"]


def test_a_tenant_blocked_on_its_own_limit_does_not_hold_up_the_shared_one(start):
    guards, ran = start(), []
    job = recording(ran, rate_limit=[Limit("1/hour", by="{tag}"), Limit("2/min")])
    send(guards, job, *"aaaaaa", *"bcde")
    guards.travel("2min")
    assert sorted(tags(ran)) == list("abcde")


def test_two_busy_limits_do_not_starve_a_message_that_needs_both(start):
    guards, ran = start(limiters={"x": "1/10s", "y": "1/10s"}), []
    only_x, only_y = recording(ran, "x", rate_limit="x"), recording(ran, "y", rate_limit="y")
    send(guards, only_x, "x")
    guards.travel("5s")
    send(guards, only_y, "y")
    send(guards, recording(ran, "both", rate_limit=["x", "y"]), "both")
    send(guards, only_x, *"x" * 8)
    send(guards, only_y, *"y" * 8)
    guards.travel("45s")
    assert "both" in tags(ran)


def test_a_small_newcomer_does_not_jump_a_large_message(start):
    guards, ran = start(), []
    job = recording(ran, rate_limit=Limit("10/min", cost=lambda cost: cost))
    send(guards, job, "first", cost=5)
    send(guards, job, "large", cost=10)
    send(guards, job, "small", cost=1)
    assert tags(ran) == ["first"]
    guards.travel("2min")
    assert tags(ran) == ["first", "large", "small"]


def test_a_callable_chooses_the_limit_by_plan(start):
    plans = {"free": "1/hour", "pro": "3/hour"}
    guards, ran = start(limiters={"plan": lambda tag: Limit(plans[tag], by="{tag}") if tag in plans else None}), []
    send(guards, recording(ran, rate_limit="plan"), *["free", "pro", "vip"] * 5)
    assert Counter(tags(ran)) == {"free": 1, "pro": 3, "vip": 5}


def test_an_argument_passed_as_by_is_text_and_not_a_template(start):
    guards, ran = start(), []
    job = recording(ran, rate_limit=lambda tag: Limit("1/hour", by=tag))
    send(guards, job, "{cost}", "1", "{", "{")
    assert tags(ran) == ["{cost}", "1", "{"]


def test_a_bucket_lets_a_burst_through_and_then_leaks(start):
    guards, ran = start(), []
    send(guards, recording(ran, rate_limit=Limit("1/min", burst=3)), *range(6))
    assert len(ran) == 3
    guards.travel("61s")
    assert len(ran) == 4
    guards.travel("2min")
    assert tags(ran) == list(range(6))


@pytest.mark.parametrize("burst", [None, 100])
@pytest.mark.parametrize("real, runs", [(10, 5), (100, 1), (0, 8)])
def test_settle_replaces_the_estimate(start, burst, real, runs):
    guards, ran = start(), []

    @dramatiq.actor(rate_limit=[Limit("100/day", cost=55, burst=burst), Limit("8/day")])
    def ask(number):
        ran.append(number)
        settle(20)
        settle(real)

    send(guards, ask, *range(10))
    assert len(ran) == runs


@pytest.mark.parametrize("cost, used, warnings", [({"cost": 1}, 80, 0), ({}, 2, 1)])
def test_settle_replaces_an_estimate_of_one_and_says_when_there_is_none(start, caplog, cost, used, warnings):
    guards = start()
    send(guards, dramatiq.actor(lambda _: settle(40), actor_name="ask", rate_limit=Limit("100/day", **cost)), 1, 2)
    assert guards.control.status()[0].quotas[0].used == used
    assert caplog.text.count("none of its limits has a cost") == warnings


def test_a_refund_lets_a_waiting_message_start(start):
    guards, ran = start(), []

    @dramatiq.actor(rate_limit=Limit("100/day", cost=60))
    def ask(number):
        if number == 0:
            ask.send(1)
            while not guards.control.count():
                time.sleep(0.01)
        ran.append(number)
        settle(10)

    send(guards, ask, 0)
    assert ran == [0, 1]


def test_settle_is_harmless_in_a_direct_call_and_refuses_nonsense():
    settle(5)
    for cost in (-1, float("nan"), "5", None):
        with pytest.raises(ConfigurationError, match="settle"):
            settle(cost)


def test_a_cost_that_can_never_fit_is_dead_lettered_at_once(start):
    guards, ran = start(), []
    job = recording(ran, rate_limit=Limit("10/min", cost=lambda cost: cost))
    send(guards, job, "huge", cost=11)
    send(guards, job, "fits", cost=10)
    assert tags(ran) == ["fits"]
    assert "can never fit" in str(guards.broker.dead_letters[0]._exception)


def test_drop_acknowledges_without_running(start):
    guards, ran = start(), []
    send(guards, recording(ran, rate_limit="1/min", rate_limit_release=DROP), 1, 2)
    guards.travel("5min")
    assert tags(ran) == [1]
    assert guards.kinds() == ["limit_exceeded", "dropped"]
    assert not guards.broker.dead_letters


@pytest.mark.parametrize(
    "policy, seconds",
    [
        ("30s", [30, 30, 30, 30]),
        (Backoff("5s"), [5, 15, 35, 75]),
        (Backoff("5s", rate=3), [5, 20, 65, 200]),
        (Backoff("5s", rate=1), [5, 10, 15, 20]),
        (lambda message: f"{message.options['attempts']}s", [1, 2, 3, 4]),
    ],
)
def test_a_timed_release_costs_an_attempt_each_time(start, policy, seconds):
    guards, ran = start(), []
    send(guards, recording(ran, rate_limit="1/day", rate_limit_release=policy, max_retries=4), 1, 2)
    guards.travel("1h")
    assert [event.delay / 1000 for event in guards.events if event.kind == "released"] == seconds
    assert guards.kinds()[-1] == "exhausted"


def test_backoff_stops_at_a_year_without_overflow():
    assert {Backoff("5s", rate).delay(attempt) for rate in (2, 1000) for attempt in (30, 10**6)} == {365 * 86_400_000}


def test_jitter_spreads_releases(start):
    guards = start()
    send(guards, recording([], rate_limit="1/day", rate_limit_release=Jitter("10s", "20s")), *range(9))
    delays = {event.delay for event in guards.events if event.kind == "released"}
    assert len(delays) > 1 and min(delays) >= 10_000 and max(delays) <= 20_000


def test_a_callable_policy_decides_for_each_message(start):
    guards, ran = start(), []
    job = recording(ran, rate_limit="1/min", rate_limit_release=lambda tag: DROP if tag == "stale" else "wait")
    send(guards, job, "first", "stale", "fresh")
    guards.travel("5min")
    assert tags(ran) == ["first", "fresh"]


def test_a_message_brings_its_own_limit(start):
    guards, ran = start(limiters={"slow": "1/hour"}), []
    job = recording(ran)
    for tag, limit in enumerate([Limit("1/hour", by="{x}")] * 2 + ["slow"] * 2 + [None] * 2):
        job.send_with_options(args=(tag,), rate_limit=limit)
        guards.run_due()
    assert tags(ran) == [0, 2, 4, 5]
    assert {row.key for row in guards.control.status()} == {"@job:{x}", "slow"}


def test_a_direct_call_is_never_guarded(start):
    guards, ran = start(), []

    @dramatiq.actor(rate_limit="1/hour", overlap_key=True)
    def job(depth):
        ran.append(depth)
        if depth:
            job(depth - 1)

    send(guards, job, 2)
    job(0)
    assert ran == [2, 1, 0, 0]


def refusing_once(ran, **options):
    @dramatiq.actor(**options)
    def call(shop, refuse=False):
        if refuse and "refused" not in ran:
            ran.append("refused")
            raise RetryAfter("10min")
        ran.append(shop)

    return call


def test_retry_after_pauses_only_the_keyed_limit(start):
    guards, ran = start(), []
    limits = [Limit("100/min", by="{shop}"), Limit("1000/min")]
    call = refusing_once(ran, rate_limit=limits, exception_threshold=1, max_retries=1)
    send(guards, call, "a", refuse=True)
    send(guards, call, "a", "b")
    guards.travel("9min")
    assert ran == ["refused", "b"]
    guards.travel("61s")
    assert ran == ["refused", "b", "a", "a"]
    assert "exception" not in guards.kinds()


def test_retry_after_pauses_every_limit_if_none_has_a_key(start):
    guards, ran = start(limiters={"api": "100/min"}), []
    send(guards, refusing_once(ran, rate_limit="api"), "a", refuse=True)
    send(guards, recording([], rate_limit="api"), "b")
    assert guards.control.count("api") == 2


@pytest.mark.parametrize("options", [{}, {"overlap_key": True}])
def test_retry_after_with_no_limit_holds_only_its_message(start, options):
    guards, ran = start(), []
    call = refusing_once(ran, **options)
    send(guards, call, "a", refuse=True)
    send(guards, call, "b")
    guards.travel("9min")
    assert ran == ["refused", "b"]
    guards.travel("61s")
    assert ran == ["refused", "b", "a"]


def test_retry_after_keeps_the_order_of_an_overlap_key(start):
    guards, ran = start(), []

    @dramatiq.actor(rate_limit="100/min", overlap_key=True, max_retries=1)
    def call(number):
        if number == 0 and not ran:
            ran.append("refused")
            call.send(1)
            while not guards.control.count():
                time.sleep(0.01)
            raise RetryAfter("1min")
        ran.append(number)

    send(guards, call, 0)
    guards.travel("2min")
    assert ran == ["refused", 0, 1]


@pytest.mark.parametrize(
    "by",
    [
        lambda kind, value: "{" + kind + "}",
        lambda kind, value: {"user": lambda user: user, "team": lambda team: team}[kind],
        lambda kind, value: f"{kind} {value}",
    ],
    ids=["template", "callable", "literal"],
)
def test_a_limit_keeps_its_quota_wherever_it_stands_in_a_callables_list(start, by):
    guards, ran = start(), []

    def limits(user, team):
        return [Limit("1/hour", by=by("user", user))] * (user != "admin") + [Limit("3/hour", by=by("team", team))]

    job = dramatiq.actor(lambda user, team: ran.append(user), actor_name="job", rate_limit=limits)
    for user in ("admin", 7, 7, 8, 9, "admin"):
        job.send(user, 7)
        guards.run_due()
    assert ran == ["admin", 7, 8]


def test_equal_literal_keys_err_to_the_safe_side(start):
    guards, ran = start(), []
    options = {"rate_limit": lambda user, team: [Limit("9/hour", by=user), Limit("2/hour", by=team)]}
    job = dramatiq.actor(lambda user, team: ran.append(user), actor_name="job", **options)
    for user in (7, 8, 9):
        job.send(user, 7)
        guards.run_due()
    assert ran == [7, 8]


def test_a_waiting_message_that_a_lowered_limit_can_never_fit_does_not_block_its_line(start):
    guards, ran, plan = start(), [], ["1000/min"]
    job = recording(ran, rate_limit=lambda: Limit(plan[0], cost=lambda cost: cost))
    send(guards, job, "first", cost=1000)
    send(guards, job, "large", cost=500)
    plan[0] = "100/min"
    send(guards, job, "small", cost=50)
    guards.travel("3min")
    assert tags(ran) == ["first", "small"]
    assert [message.args[0] for message in guards.broker.dead_letters] == ["large"]


@pytest.mark.parametrize("burst", [None, 1])
def test_a_limit_leaves_a_margin_for_requests_that_lag_their_starts(start, burst):
    guards, ran = start(), []
    send(guards, recording(ran, rate_limit=Limit("1/10s", burst=burst)), 0, 1)
    guards.travel("11s")
    assert 10.2 < ran[1][1] - ran[0][1] < 10.3


@pytest.mark.parametrize("burst", [None, 1])
def test_the_first_start_on_an_idle_key_counts_as_later(on_redis, burst):
    app, ran = on_redis(), []
    job = recording(ran, rate_limit=Limit("1/2s", burst=burst))
    app.work()
    sent = time.time()
    job.send(), job.send()
    wait_until(lambda: len(ran) == 2)
    # The margin alone is 70 ms.
    assert ran[1][1] - sent >= 2.26


def test_a_thread_that_stalls_after_its_charge_is_charged_for_when_it_starts(on_redis, redis_server, cleanup):
    proxy, ran, stalls = cleanup.enter_context(Proxy(redis_server.port)), [], [0.4]
    app = on_redis(url=proxy.url, waiting="store")
    job = recording(ran, rate_limit="1/s")
    app.work()
    proxy.delay_of_reply = lambda reply: stalls.pop() if stalls and b"receipts" in reply else 0
    job.send()
    wait_until(lambda: ran)
    job.send()
    wait_until(lambda: len(ran) == 2)
    assert ran[1][1] - ran[0][1] >= 1
