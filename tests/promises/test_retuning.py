"""A limiter's variable changes rates, and never removes a limit."""

import random

import dramatiq
import pytest

from dramatiq_guards import ConfigurationError, Limit, Limiter, install
from dramatiq_guards._config.limits import retuned

CRM = (Limit("100/10s"), Limit("120/day"))
LLM = (Limit("500/min"), Limit("30,000/min", cost=50))


def test_the_limit_that_a_variable_leaves_out_still_holds(start, monkeypatch):
    monkeypatch.setenv("DRAMATIQ_GUARDS_LIMIT_CRM", "2/10s")
    guards, ran = start(limiters={"crm": ["100/10s", "3/day"]}), []
    job = dramatiq.actor(lambda: ran.append(1), actor_name="job", rate_limit="crm")
    for _ in range(6):
        job.send()
    guards.run_due()
    assert len(ran) == 2
    guards.travel("1h")
    assert len(ran) == 3


@pytest.mark.parametrize(
    "original, text, expected",
    [
        (CRM, "50/10s", "50/10s; 120/d"),
        (CRM, "200/24h", "100/10s; 200/d"),
        (CRM, "200/day; 50/10s", "50/10s; 200/d"),
        ((Limit("100/10s; 120/day"),), "50/10s", "50/10s; 120/d"),
        (LLM, "400/min; 20,000/min", "400/m; 20,000/m"),
        (LLM, "40/6s; 2,000/6s", "40/6s; 2,000/6s"),
        ((*LLM, Limit("9/day")), "5/day", "500/m; 30,000/m; 5/d"),
        ((Limit("100/min"),), "2/s", "2/s"),
        ((), "2/s; 9/day", "2/s; 9/d"),
    ],
)
def test_each_rate_replaces_the_one_with_its_period(original, text, expected):
    assert "; ".join(str(rate) for limit in retuned(original, text, "X") for rate in limit.rates) == expected


@pytest.mark.parametrize(
    "original, text, words",
    [
        (CRM, "5/s", "no rate per 1s"),
        (CRM, "50/10s; 5/s", "no rate per 1s"),
        (CRM, "50/10s; 60/10s", "Give 1 rate"),
        (LLM, "400/min", "Give 2 rate"),
        (LLM, "4/hour", "no rate per 1h"),
        (LLM, "400/min; 9,000/day", "Give 2 rate"),
        (LLM, "400/min; 20/min", "never fits"),
    ],
)
def test_a_variable_that_does_not_match_is_refused(stub, monkeypatch, original, text, words):
    monkeypatch.setenv("DRAMATIQ_GUARDS_LIMIT_API", text)
    install(stub, limiters={"api": original})
    with pytest.raises(ConfigurationError, match=f"DRAMATIQ_GUARDS_LIMIT_API is '{text}'.*{words}"):
        dramatiq.actor(lambda: None, actor_name="job", rate_limit="api")


def test_every_limit_survives_any_retuning_with_its_terms():
    chance, accepted = random.Random(1), 0

    def rate():
        return f"{chance.randint(10, 99)}/{chance.choice(['s', 'min', 'day'])}"

    for _ in range(500):
        old = tuple(Limit(rate(), by=f"k{n}", cost=n + 1, burst=n + 5) for n in range(chance.randint(1, 4)))
        text = "; ".join(rate() for _ in range(chance.randint(1, 3)))
        try:
            new = retuned(old, text, "X")
        except ConfigurationError:
            continue
        accepted += 1
        assert [(each.by, each.cost, each.burst) for each in new] == [(each.by, each.cost, each.burst) for each in old]
        assert set(Limit(text).rates) <= {each.rates[0] for each in new}
        periods = [each.rates[0].period for each in old]
        assert len(set(periods)) == 1 or [each.rates[0].period for each in new] == periods
    assert accepted > 50


@pytest.mark.parametrize("limit", [Limit("20/day"), Limit("20/day", burst=20), lambda: "20/day"])
def test_the_limit_in_the_code_goes_on_counting_under_an_override(start, limit):
    guards, ran = start(limiters={"api": limit}), []
    job = dramatiq.actor(lambda: ran.append(1), actor_name="job", rate_limit="api")
    for _ in range(45):
        job.send()
    guards.run_due()
    guards.control.set("api", "1/10s", "15s")
    guards.travel("11s")
    (quota,) = guards.control.status()[0].quotas
    assert len(ran) == 21 and (quota.limit, quota.period) == (1, 10_000)
    guards.travel("34s")
    (quota,) = guards.control.status()[0].quotas
    assert len(ran) == 21 and (quota.limit, round(quota.used) >= 20) == (20, True)


def test_an_override_with_a_shorter_period_has_its_whole_rate(start):
    guards, ran = start(limiters={"api": "5/day"}), []
    job = dramatiq.actor(lambda: ran.append(1), actor_name="job", rate_limit="api")
    guards.control.set("api", "10/10s")
    for _ in range(40):
        job.send()
    guards.travel("21s")
    assert len(ran) == 30


@pytest.mark.parametrize("is_callable", [False, True])
def test_a_tenants_rate_cannot_be_set_to_the_period_of_another_of_its_limiters(start, is_callable):
    limits = ["5/s", Limit("100/day", by="{tenant}")]
    guards = start(limiters={"api": (lambda: limits) if is_callable else limits})
    Limiter("api").by(tenant="acme").acquire()
    key = "api:tenant=acme" if is_callable else "api:acme"
    with pytest.raises(ConfigurationError, match="5/s is another limit of 'api'"):
        guards.control.set(key, "2/s")
    guards.control.set(key, "2/hour")


def test_a_bucket_does_not_drain_at_the_rate_of_an_override_that_has_ended(start):
    guards, api = start(limiters={"api": Limit("20/day", burst=20)}), Limiter("api")
    api.acquire(cost=20)
    guards.control.set("api", "1/s", "1min")
    guards.travel("50s")
    api.acquire(timeout=0)
    guards.travel("11s")
    assert round(guards.control.status()[0].quotas[0].used) == 20
