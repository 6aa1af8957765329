"""Limits that refill by the calendar."""

import random
import time
from collections import Counter
from datetime import datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

import dramatiq
import freezegun
import pytest
from msgspec.structs import replace
from support import wait_until
from support.clocks import SteppedRedis

from dramatiq_guards import ConfigurationError, Limit, Limiter, LimitExceeded, install
from dramatiq_guards._guards.rate.charges import Change, Correct
from dramatiq_guards._guards.rate.claim import RateClaim, Rule
from dramatiq_guards._limiter.acquisition import Acquire
from dramatiq_guards._lines import Arrival, Done, Join, Step
from dramatiq_guards._lines.claims import Needs, Route, stored
from dramatiq_guards._ops.operator import Operator
from dramatiq_guards._ops.wording import quota_text
from dramatiq_guards._store import Store
from dramatiq_guards._worker.review import Review, Revision

LA = "America/Los_Angeles"
MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000


def stamp(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.fixture
def start_at(start, cleanup):
    def start_at(text, **settings):
        cleanup.enter_context(freezegun.freeze_time(text, tick=True, ignore=["_pytest.timing"]))
        return start(**settings)

    return start_at


def recording(starts, **options):
    return dramatiq.actor(lambda zone=None: starts.append((zone, time.time())), actor_name="job", **options)


@pytest.mark.parametrize(
    ("rate", "resets", "times"),
    [
        ("2/day", LA, ["2027-03-13 23:00-08:00", "2027-03-14 00:00-08:00", "2027-03-15 00:00-07:00"]),
        ("2/day", LA, ["2027-11-06 23:00-07:00", "2027-11-07 00:00-07:00", "2027-11-08 00:00-08:00"]),
        ("2/week", "UTC", ["2027-03-05 12:00+00:00", "2027-03-08 00:00+00:00", "2027-03-15 00:00+00:00"]),
        ("2/month", "Asia/Tokyo", ["2028-01-31 20:00+09:00", "2028-02-01 00:00+09:00", "2028-03-01 00:00+09:00"]),
        (
            "2/month",
            datetime(2026, 8, 31, 9, tzinfo=ZoneInfo("Europe/Paris")),
            ["2028-02-20 12:00+01:00", "2028-02-29 09:00+01:00", "2028-03-31 09:00+02:00", "2028-04-30 09:00+02:00"],
        ),
    ],
    ids=["23 hours", "25 hours", "a week", "a leap year", "a billing day"],
)
def test_the_line_starts_at_each_reset(start_at, rate, resets, times):
    guards, starts = start_at(times[0]), []
    job = recording(starts, rate_limit=Limit(rate, resets=resets), max_retries=1)
    for _ in range(2 * len(times)):
        job.send()
    guards.travel("80 days")
    assert [at for _, at in starts[2:]] == pytest.approx(sorted(map(stamp, times[1:] * 2)), abs=0.01, rel=0)
    assert guards.kinds().count("released") == 2 * len(times) - 2


def test_each_tenant_may_have_its_own_zone(start_at):
    guards, starts = start_at("2027-06-01 12:00+00:00"), []
    job = recording(starts, rate_limit=Limit("1/day", by="{zone}", resets=lambda zone: zone), max_retries=1)
    for zone in [LA, "Asia/Tokyo"] * 2:
        job.send(zone)
    guards.travel("1 day")
    assert [(zone, round(at)) for zone, at in starts[2:]] == [
        ("Asia/Tokyo", stamp("2027-06-02 00:00+09:00")),
        (LA, stamp("2027-06-02 00:00-07:00")),
    ]
    job.send_with_options(args=("Atlantis",), max_retries=0)
    with pytest.raises(ConfigurationError, match="What a resets in the rate_limit of actor 'job' returned"):
        guards.join()


@pytest.mark.parametrize("resets", [LA, ZoneInfo(LA), datetime(2027, 1, 1, tzinfo=ZoneInfo(LA))], ids=str)
def test_a_messages_own_limit_keeps_its_zone(start_at, resets):
    guards, starts = start_at("2027-06-01 12:00+00:00"), []
    job = recording(starts)
    for _ in range(2):
        job.send_with_options(rate_limit=Limit("1/day", resets=resets))
    guards.travel("1 day")
    assert round(starts[1][1]) == stamp("2027-06-02 00:00-07:00")


def test_status_check_and_a_caller_know_the_reset(start_at, monkeypatch):
    monkeypatch.setenv("DRAMATIQ_GUARDS_LIMIT_MAPS", "2/day")
    guards = start_at("2027-06-01 21:00-07:00", limiters={"maps": Limit("9/day", resets=LA)})
    job = recording([], rate_limit="maps")
    for _ in range(5):
        job.send()
    guards.run_due()
    (row,) = guards.control.status()
    assert quota_text(row.quotas[0]).startswith(("2 of 2/d, resets in 3h", "2 of 2/d, resets in 2h 59m"))
    assert round(row.time_to_drain / 3_600_000) == 27
    assert f"resets='{LA}'" in guards.control.check().limiters["maps"].value
    with pytest.raises(LimitExceeded) as caught:
        Limiter("maps").acquire()
    assert timedelta(minutes=179) < caught.value.retry_after <= timedelta(hours=3)
    Limiter("maps").acquire(2, timeout="4h")
    assert guards.control.status()[0].waiting == 3


class NamelessZone(tzinfo):
    def utcoffset(self, time):
        return time and time.replace(tzinfo=ZoneInfo(LA)).utcoffset()


def test_mistakes_are_refused_before_any_message_runs(stub, monkeypatch):
    with pytest.raises(ConfigurationError, match="never resets"):
        Limit("10/day", burst=5, resets="UTC")
    with pytest.raises(ConfigurationError, match="no calendar has a period of 1s"):
        Limit("5/s; 10/day", resets="UTC")
    monkeypatch.setenv("DRAMATIQ_GUARDS_LIMIT_MAPS", "5/2d")
    install(stub, limiters={"maps": Limit("9/day", resets=LA)})
    with pytest.raises(ConfigurationError, match="LIMIT_MAPS.*no calendar has"):
        recording([], rate_limit="maps")
    with pytest.raises(ConfigurationError, match="no parameter 'tenant'"):
        recording([], rate_limit=Limit("1/day", resets=lambda tenant: "UTC"))
    job = recording([])
    for resets, fix in [(NamelessZone(), "Use a ZoneInfo"), (lambda: LA, "cannot carry a callable")]:
        with pytest.raises(ConfigurationError, match=fix):
            job.send_with_options(rate_limit=Limit("1/day", resets=resets))


def test_a_line_starts_at_the_reset_wherever_it_waits(anywhere):
    app, starts = anywhere(), []
    reset = datetime.now(timezone.utc) + timedelta(seconds=1.5)
    job = recording(starts, rate_limit=Limit("3/day", resets=reset), max_retries=1)
    for _ in range(7):
        job.send()
    app.work()
    # On a slow machine, the first three may be too late to leave the next day's quota alone.
    wait_until(lambda: sum(at >= reset.timestamp() - 0.25 for _, at in starts) >= 3)
    wait_until(lambda: app.control.count() == 7 - len(starts))
    assert len(starts) <= 6 and not app.dead


class Quota:
    """One rule on a real store whose clock is stepped."""

    def __init__(self, server, monkeypatch):
        self.clock = SteppedRedis(server, monkeypatch)
        self.store, self.midnight = Store(self.clock.client, prefix="test", lease=3000), self.clock.now

    def rule(self, cost, period=DAY, last_reset=0):
        resets = last_reset is not None and tuple(self.midnight + last_reset + n * period for n in range(3))
        return Rule("a", 10, period, 250, cost, weighted=True, calendar="any", resets=resets or None)

    def go_to(self, time):
        self.clock.step(self.midnight + time - self.clock.now)

    def take(self, rule):
        return Acquire([RateClaim("rate:a", True, (rule,))], 0, None).run(self.store)

    def refund(self, rule, taken, amount):
        Correct([Change("rate:a", rule, taken.grant.receipts["rate:a"][0], amount, 0)]).run(self.store)

    def used(self):
        return next(Operator(self.store).describe(["rate:a"])).quotas[0].used


@pytest.fixture
def quota(redis_server, monkeypatch):
    return Quota(redis_server, monkeypatch)


def test_a_start_just_before_a_reset_counts_on_both_sides(quota):
    quota.take(quota.rule(4))
    quota.go_to(DAY - 100)
    quota.refund(quota.rule(5), quota.take(quota.rule(5)), 2)
    assert quota.used() == 7 and quota.take(quota.rule(4)).wait == 100
    quota.go_to(DAY)
    assert quota.used() == 3 and quota.take(quota.rule(7)).grant and quota.take(quota.rule(1)).wait == DAY
    quota.go_to(2 * DAY)
    assert quota.take(quota.rule(10)).grant


def test_a_refund_from_before_a_reset_gives_no_room_after_it(quota):
    quota.go_to(DAY - MINUTE)
    early = quota.take(quota.rule(10))
    quota.go_to(DAY)
    quota.take(quota.rule(6))
    quota.refund(quota.rule(10), early, 9)
    assert quota.used() == 6


@pytest.mark.parametrize(("before", "after"), [(None, 0), (0, None), (0, DAY // 4)])
def test_a_deploy_that_changes_the_reset_keeps_what_was_used(quota, before, after):
    for at in (DAY // 2, DAY // 2 + 10 * MINUTE):
        quota.go_to(at)
        assert quota.take(quota.rule(4, last_reset=before)).grant
    assert quota.take(quota.rule(2, last_reset=after)).grant
    quota.go_to(DAY + (after or 0) - 1)
    assert not quota.take(quota.rule(1, last_reset=after)).grant


def test_a_review_updates_the_resets_of_a_line_whose_first_waiter_has_just_left(quota):
    store, route = quota.store, Route("broker", "default", "job")

    def needs(rule):
        return stored(Needs(route, (RateClaim("rate:a", True, (rule,)),)))

    def take(token, done=None):
        (taken,) = Step(done=done, tokens=[token], addresses=[route.address], priorities=[0]).run(store).taken
        return taken.id

    old = needs(quota.rule(10, last_reset=-2 * DAY))
    Join([Arrival(name, name, old.name) for name in ("first", "second")], dict([old])).run(store, *[b"body"] * 2)
    (review,) = Review(route.address, 0, 10).run(store).waiters
    assert take("token") == review.id
    resets = quota.midnight, quota.midnight + DAY - HOUR, quota.midnight + 2 * DAY
    short_day, offered = needs(replace(quota.rule(10), resets=resets)), [review]
    # The store answers a revision that came too late with the lane's next waiter.
    for _ in range(2):
        revisions = [Revision(each.id, each.origin, each.lane, short_day.name) for each in offered]
        offered = Review(route.address, MINUTE, 10, revisions, dict([short_day])).run(store).waiters
    quota.go_to(DAY - HOUR)
    assert take("next token", [Done("token", review.id, review.origin, False, False)]) == "second"


def test_the_stores_clock_decides_whatever_the_workers_clocks_say(quota):
    chance, used = random.Random(1), Counter()
    for _ in range(600):
        quota.clock.step(chance.choice([0, 90, 7000, 20_000]))
        minute, into = divmod(quota.clock.now - quota.midnight, MINUTE)
        cost = chance.randint(1, 4)
        reply = quota.take(quota.rule(cost, MINUTE, (minute + chance.randint(-5, 5)) * MINUTE))
        assert bool(reply.grant) == (used[minute] + cost <= 10)
        if reply.grant:
            used[minute] += cost
            used[minute + 1] += cost if into >= MINUTE - 250 else 0
        else:
            assert reply.wait == MINUTE - into
