import itertools
import logging
import time
import typing
from datetime import datetime, timedelta

import dramatiq
import pytest
import redis
from dramatiq import Broker, Worker
from dramatiq.brokers.redis import RedisBroker
from dramatiq.brokers.stub import StubBroker
from support import wait_until

from dramatiq_guards import (
    DROP,
    PER_MESSAGE,
    Backoff,
    ConfigurationError,
    Control,
    Jitter,
    Limit,
    RateLimited,
    RetryAfter,
    ThrottlesExceptions,
    Unique,
    WithoutOverlapping,
    install,
)
from dramatiq_guards._config.schema import FIELDS, GuardSettings

GUARDS = (RateLimited, WithoutOverlapping, ThrottlesExceptions)


def declare(ran=None, **options):
    def job(shop=None):
        ran.append(shop)

    return dramatiq.actor(job, **options)


async def coroutine_function(shop):
    return False


def effective(broker, option):
    return tuple(Control(broker).check().actors["job"][option])


@pytest.mark.parametrize("order", [each for size in (1, 3) for each in itertools.permutations(GUARDS, size)])
def test_each_guard_works_alone_and_in_any_order(order, cleanup):
    broker, ran = StubBroker(middleware=[guard() for guard in order]), []
    options = {"rate_limit": "1/100ms", "overlap_key": True, "exception_threshold": 1}
    job = declare(ran, broker=broker, **{guard.option: options[guard.option] for guard in order})
    for shop in range(3):
        job.send(shop)
    (worker := Worker(broker, worker_timeout=10)).start()
    cleanup.callback(worker.stop)
    broker.join("default", timeout=30_000)
    assert sorted(ran) == [0, 1, 2]


@pytest.mark.parametrize(
    "spellings, rates",
    [
        (["100/min", "100/MIN", " 100 / minute ", "100 per minute", "100/m", "100/60s", "100 rpm"], [(100, 60_000)]),
        (["100 requests per minute", "100 a minute", "100 req/mins", "100\u00a0every 1 Minutes"], [(100, 60_000)]),
        (["1,000/hour", "1_000/h", "1 000 an hour", "1k/hr", "1000/1h"], [(1000, 3_600_000)]),
        (["5/2s", "5 per 2 seconds", "5 in 2000ms"], [(5, 2000)]),
        (["100k tokens/min", "100ktokens/min", "100K TPM", "100ktpm", "100 k input tokens/m"], [(100_000, 60_000)]),
        (["1,000/month", "1000 per Month", "1k/mo", "1000 emails a month", "1000/31d"], [(1000, 31 * 86_400_000)]),
        (["5/\uff12s", "\u0665/\u0662s", "5/2S", "5/ 2 s"], [(5, 2000)]),
        (["5/1H30M", "5/90 MIN", "5/1.5h"], [(5, 5_400_000)]),
        (["0.5/s", "1/2s"], [(1, 2000)]),
        (["1/s; 300/min", "1/s,300/min", "1/s, 300/min;"], [(1, 1000), (300, 60_000)]),
    ],
)
def test_rates_as_people_type_them(stub, spellings, rates):
    install(stub)
    for number, spelling in enumerate(spellings):
        assert list(Limit(spelling).rates) == rates, spelling
        declare(actor_name=f"job{number}", rate_limit=spelling)


@pytest.mark.parametrize(
    "value",
    [
        "90s",
        "1m30s",
        " 1.5 Minutes ",
        "1 min 30 secs",
        "1 minute and 30 seconds",
        "1M30S",
        "1m, 30s.",
        90_000,
        timedelta(0, 90),
    ],
)
def test_durations_as_people_type_them(stub, value):
    install(stub)
    declare(exception_threshold=1, exception_decay=value)
    assert effective(stub, "exception_decay") == ("1m30s", "actor")


@pytest.mark.parametrize(
    "options, words",
    [
        ({"rate_limit": "geocodng"}, "Did you mean 'geocoding'"),
        ({"rate_limit": "100"}, "100/min"),
        ({"rate_limit": 100}, "100/min"),
        ({"rate_limit": ""}, "100/min"),
        ({"rate_limit": "0/min"}, "from 1"),
        ({"rate_limit": "-1/min"}, "100/min"),
        ({"rate_limit": "1/0s"}, "above zero"),
        ({"rate_limit": "10/60"}, "no unit"),
        ({"rate_limit": "1/fortnight"}, "a unit"),
        ({"rate_limit": "1.000/hour"}, "thousands"),
        ({"rate_limit": "1,5/s"}, "100/min"),
        ({"rate_limit": "2 million/day"}, "100/min"),
        *[
            ({"rate_limit": text}, "in digits")
            for text in (
                "2 mil/day",
                "1 bn/day",
                "2M/day",
                "2 dozen/s",
                "5 lakhs/day",
                "1 MB/s",
                "2 mtokens/min",
                "0,500/s",
            )
        ],
        ({"rate_limit": "100/M"}, "minutes or months"),
        ({"rate_limit": "100 per 3 M"}, "minutes or months"),
        ({"rate_limit": "100/day/2h"}, "a unit"),
        ({"rate_limit": "100/1d/2h"}, "a unit"),
        ({"rate_limit": "100/min 5s"}, "a unit"),
        ({"rate_limit": Limit("5/s; 100/min", cost=6)}, "never fits in 5"),
        ({"rate_limit": Limit("50/s", cost=6, burst=4)}, "never fits in 4"),
        ({"rate_limit": DROP}, "100/min"),
        ({"rate_limit": "1/s", "rate_limit_release": "1.2.3s"}, "a unit"),
        ({"overlap_key": PER_MESSAGE}, "use a template"),
        ({"overlap_key": "{shop!x}"}, "r, s or a"),
        ({"overlap_key": coroutine_function}, "plain function"),
        ({"overlap_key": True, "overlap_limit": "0,500"}, "whole number"),
        ({"overlap_key": True, "overlap_limit": True}, "whole number"),
        ({"exception_threshold": 1, "exception_key": "PER_MESSAGE"}, "Import PER_MESSAGE"),
        ({"exception_threshold": 1, "exception_decay": "5M"}, "minutes or months"),
        ({"exception_threshold": 1, "exception_decay": True}, "timedelta"),
        ({"exception_threshold": 1, "exception_delete_when": coroutine_function}, "plain function"),
        ({"exception_threshold": 1, "exception_when": lambda error: (yield)}, "plain function"),
        ({"exception_threshold": 1, "exception_report": OSError}, "true or false"),
        ({"exception_threshold": 1, "exception_backoff": Backoff}, "Backoff.base."),
        ({"retry_until": time.time() // 1 + 3600.5}, "Unix time"),
        ({"rate_limit": "2.5/s"}, "5/2s"),
        ({"rate_limit": "1/s;" * 1000}, "at most"),
        ({"rate_limit": Limit("1/s", by="{shp}")}, "Did you mean 'shop'"),
        ({"rate_limit": Limit("1/s", cost=lambda size: size)}, "no parameter 'size'"),
        ({"rate_limit": "1/s", "rate_limit_release": "soon"}, "WAIT"),
        ({"rate_limit": "1/s", "rate_limit_release": -1}, "zero"),
        ({"overlap_key": "{shp}"}, "Did you mean 'shop'"),
        ({"overlap_key": lambda shop, /: shop}, "by name"),
        ({"rate_limit": ["1/s"] * 33}, "at most 32"),
        ({"rate_limit": "loop"}, "names itself"),
        ({"overlap_key": "{}"}, "name the parameter"),
        ({"overlap_key": "{shop"}, "brace"),
        ({"overlap_key": lambda order: order}, "no parameter 'order'"),
        ({"overlap_key": True, "overlap_limit": 0}, "whole number"),
        ({"overlap_key": True, "overlap_shared": True}, "Give the key a name"),
        ({"overlap_key": "k", "overlap_shared": "maybe"}, "true or false"),
        ({"overlap_key": "k", "overlap_expire_after": float("nan")}, "between"),
        ({"overlap_limit": 2}, "Add overlap_key"),
        ({"rate_limit_release": "5s"}, "Add rate_limit"),
        ({"exception_decay": "5s"}, "Add exception_threshold"),
        ({"exception_threshold": 0}, "whole number"),
        ({"exception_threshold": 1.5}, "whole number"),
        ({"exception_threshold": 1, "exception_decay": "600"}, "no unit"),
        ({"exception_threshold": 1, "exception_decay": "1:30"}, "no unit"),
        ({"exception_threshold": 1, "exception_decay": "-5s"}, "between"),
        ({"exception_threshold": 1, "exception_when": "OSError"}, "exception class"),
        ({"exception_threshold": 1, "exception_when": lambda: True}, "one argument"),
        ({"retry_until": datetime(2030, 1, 1)}, "time zone"),
        ({"max_exceptions": -1}, "whole number"),
    ],
)
def test_a_bad_option_stops_the_program_and_names_the_fix(stub, options, words):
    install(stub, limiters={"geocoding": "1/s", "loop": ["1/s", "loop"]})
    with pytest.raises(ConfigurationError, match=words) as error:
        declare(**options)
    assert "'job'" in str(error.value) and len(str(error.value)) < 500


@pytest.mark.parametrize(
    "make",
    [
        lambda: Limit("1/s", cost=0),
        lambda: Limit("1/s", cost=float("nan")),
        lambda: Limit("1/s", burst=0),
        lambda: Limit("1/s; 2/min", burst=5),
        lambda: Limit("1/s", by=1.5),
        lambda: Jitter("2s", "1s"),
        lambda: Backoff("5"),
        lambda: Backoff("5s", rate=0.5),
        lambda: RetryAfter(30),
        lambda: RetryAfter("30"),
        lambda: RateLimited(limiters={"api": "1/"}),
        lambda: RateLimited(limiters={"a-b": "1/s", "A_B": "2/s"}),
        lambda: Limit("1/s", cost=10**400),
        lambda: Limit("1/s", cost=True),
        lambda: Limit("1/s", by=PER_MESSAGE),
        lambda: RateLimited(on_event=coroutine_function),
        lambda: RateLimited(on_event=lambda: None),
        lambda: RateLimited(on_event="app.listener"),
        lambda: RateLimited(limiters=["1/s"]),
        lambda: RateLimited(leese="5s"),
        lambda: RateLimited(lease=30),
        lambda: RateLimited(prefix="{x}"),
        lambda: RateLimited(client="redis://localhost"),
    ],
)
def test_a_bad_value_is_refused_where_it_is_written(make):
    with pytest.raises(ConfigurationError):
        make()


@pytest.mark.parametrize(
    "name, value",
    [
        ("LEASE", "30"),
        ("WAITING", "disk"),
        ("ENABLED", "maybe"),
        ("LIMIT_API", "fast"),
        ("EXCEPTION_DECAY", "0s"),
        ("LIMIT_API", "100/M"),
        ("OVERLAP_KEY", "None"),
        ("EXCEPTION_KEY", "off"),
    ],
)
def test_a_bad_variable_is_named_with_its_value(monkeypatch, name, value):
    monkeypatch.setenv(f"DRAMATIQ_GUARDS_{name}", value)
    with pytest.raises(ConfigurationError, match=f"DRAMATIQ_GUARDS_{name} is '{value}'"):
        WithoutOverlapping()


@pytest.mark.parametrize(
    "url",
    [
        "http://user:hunter2@host",
        "redis://user:hunter2@host:port",
        "redis://:hunter2/x@h",
        "redis://:my@hunter2#1@host/0",
        "redis://:my@hunter2?1@host/0",
        "redis://:hunter2@host/0?socket_timout=5",
        "redis://:hunter2@host/0?protocol=4",
    ],
)
def test_a_bad_url_is_refused_without_its_password(monkeypatch, url):
    monkeypatch.setenv("DRAMATIQ_GUARDS_REDIS_URL", url)
    with pytest.raises(ConfigurationError, match="REDIS_URL") as error:
        RateLimited()
    assert "hunter2" not in str(error.value)


def test_the_dramatiq_command_stops_on_a_bad_option(fleet):
    workers = fleet('make_broker()\ndramatiq.actor(lambda: None, actor_name="job", rate_limit="nope")')
    assert workers.start(1, wait=False).wait(60) != 0
    assert "ConfigurationError" in workers.log


def test_a_variable_that_is_set_twice_is_refused(monkeypatch):
    monkeypatch.setenv("DRAMATIQ_GUARDS_LEASE", "5s")
    monkeypatch.setenv("dramatiq_guards_lease", "6s")
    with pytest.raises(ConfigurationError, match="set twice"):
        RateLimited()


def test_a_url_and_a_client_together_are_refused(stub):
    install(stub, url="memory://", client=redis.Redis("127.0.0.1", 1))
    with pytest.raises(ConfigurationError, match="not both"):
        declare(rate_limit="1/s")


def test_a_broker_with_no_redis_needs_a_url():
    install(broker := Broker())
    with pytest.raises(ConfigurationError, match="DRAMATIQ_GUARDS_REDIS_URL"):
        declare(broker=broker, rate_limit="1/s")
    with pytest.raises(ConfigurationError, match="DRAMATIQ_GUARDS_REDIS_URL"):
        Worker(broker).start()


@pytest.mark.parametrize("second", [WithoutOverlapping(prefix="b"), RateLimited(prefix="a")])
def test_guards_that_disagree_or_repeat_are_refused(stub, second):
    stub.add_middleware(RateLimited(prefix="a"))
    stub.add_middleware(second)
    with pytest.raises(ConfigurationError, match="once"):
        declare(rate_limit="1/s")


@pytest.mark.parametrize(
    "variable, keyword, option, expected",
    [
        ("", None, None, ("10m", "default")),
        ("1m", None, None, ("1m", "dramatiq_guards_exception_decay")),
        ("1m", "2m", None, ("2m", "keyword")),
        ("1m", "2m", "3m", ("3m", "actor")),
    ],
)
def test_precedence(stub, monkeypatch, variable, keyword, option, expected):
    monkeypatch.setenv("dramatiq_guards_exception_decay", variable)
    install(stub, exception_decay=keyword)
    declare(exception_threshold=True, exception_decay=option)
    assert effective(stub, "exception_decay") == expected


@pytest.mark.parametrize(
    "name, text, shown",
    [
        ("RATE_LIMIT", "5/s", "5/s"),
        ("RATE_LIMIT_RELEASE", " Drop ", "DROP"),
        ("OVERLAP_KEY", "TRUE", "True"),
        ("OVERLAP_KEY", "on", "True"),
        ("EXCEPTION_KEY", "Per-Message", "PER_MESSAGE"),
        ("RETRY_UNTIL", "2 months 1 day", "63d"),
        ("OVERLAP_RELEASE", "jitter(1s, 2s)", "Jitter('1s', '2s')"),
        ("OVERLAP_LIMIT", "1,000", "1000"),
        ("OVERLAP_SHARED", "Yes", "True"),
        ("OVERLAP_EXPIRE_AFTER", "2 Hours", "2h"),
        ("EXCEPTION_THRESHOLD", "3", "3"),
        ("EXCEPTION_KEY", "per_message", "PER_MESSAGE"),
        ("EXCEPTION_BACKOFF", "Backoff(5s, rate=3)", "Backoff('5s', rate=3)"),
        ("EXCEPTION_REPORT", "off", "False"),
        ("RETRY_UNTIL", "6h", "6h"),
        ("MAX_EXCEPTIONS", "4", "4"),
        ("COUNT_RELEASES", "0", "False"),
    ],
)
def test_a_variable_is_the_default_of_its_option(stub, monkeypatch, name, text, shown):
    monkeypatch.setenv(f"DRAMATIQ_GUARDS_{name}", text)
    install(stub)
    options = {"rate_limit": "1/s", "overlap_key": "k"}
    options.pop(name.lower(), None)
    declare(exception_threshold=True, **options)
    assert effective(stub, name.lower()) == (shown, f"DRAMATIQ_GUARDS_{name}")


def test_every_setting_has_a_variable(monkeypatch):
    variables = {"REDIS_URL": "REDIS://:hunter2@127.0.0.1:1/2", "PREFIX": "mine", "WAITING": "Store", "LEASE": "5 s"}
    for name, text in (
        variables | {"BROKER_NAME": "main", "ON_STORE_ERROR": "RUN", "UNKNOWN_LIMITER": "run", "ENABLED": "no"}
    ).items():
        monkeypatch.setenv(f"DRAMATIQ_GUARDS_{name}", text)
    install(broker := StubBroker())
    shown = [setting.value for setting in Control(broker).check().settings.values()]
    assert shown == ["127.0.0.1:1/2", "mine", "main", "store", "5s", "run", "run", "False"]


@pytest.mark.parametrize(
    "url, waiting",
    [(None, "store"), ("redis://localhost:1", "store"), ("redis://127.0.0.1:2", "broker"), ("memory://", "broker")],
)
def test_messages_wait_in_the_store_only_if_it_is_the_brokers_redis(url, waiting):
    install(broker := RedisBroker(url="redis://127.0.0.1:1/0", namespace="shop"), url=url)
    settings = Control(broker).check().settings
    assert (settings["waiting"].value, settings["prefix"].value) == (waiting, "shop-guards")


def test_the_worker_logs_where_messages_wait(on_redis, caplog):
    caplog.set_level(logging.INFO)
    on_redis().work()
    assert "Messages wait in the store" in caplog.text


def test_an_unknown_variable_gets_one_warning_with_the_nearest_name(stub, monkeypatch, caplog):
    monkeypatch.setenv("DRAMATIQ_GUARDS_EXEPTION_DECAY", "1m")
    install(stub)
    assert caplog.text.count("Did you mean 'DRAMATIQ_GUARDS_EXCEPTION_DECAY'") == 1


@pytest.mark.parametrize(
    "limiter",
    [Limit("1/hour", by="{shop}", cost=2), lambda: Limit("1/hour", by="{shop}", cost=2)],
    ids=["fixed", "callable"],
)
def test_a_limiters_variable_beats_the_code_and_keeps_its_key_and_cost(start, monkeypatch, limiter):
    monkeypatch.setenv("DRAMATIQ_GUARDS_LIMIT_SHOP_API", "4/hour")
    guards, ran = start(limiters={"shop-api": limiter}), []
    job = declare(ran, rate_limit="shop-api")
    for shop in "aaabbb":
        job.send(shop)
    guards.run_due()
    assert sorted(ran) == list("aabb")


@pytest.mark.parametrize(
    "variable, value, runs", [("LIMIT_API", "2/hour", 2), ("UNKNOWN_LIMITER", "run", 5), ("LIMIT_API", "9/hour", 5)]
)
def test_a_limiter_that_the_code_does_not_define(start, monkeypatch, variable, value, runs):
    monkeypatch.setenv(f"DRAMATIQ_GUARDS_{variable}", value)
    guards, ran = start(), []
    job = declare(ran, rate_limit="api")
    for _ in range(5):
        job.send()
    guards.run_due()
    assert len(ran) == runs


@pytest.mark.parametrize(
    "options, message",
    # The sender does not check a message that has "retries", so its bad value reaches the worker.
    [
        ({"rate_limit": lambda shop: "1/s" if shop else "1/"}, {}),
        ({"rate_limit": lambda shop: "1/s" if shop else "unknown"}, {}),
        ({"rate_limit": Limit("9/s", cost=lambda shop: 1 if shop else float("nan"))}, {}),
        ({"overlap_key": "{shop[0]}"}, {}),
        ({"overlap_key": lambda shop: shop or 1 / 0}, {}),
        ({"overlap_key": lambda shop: shop or object()}, {}),
        ({"overlap_key": lambda shop: shop or ("shop", object())}, {}),
        ({"overlap_key": lambda shop: shop or (letter for letter in shop)}, {}),
        ({"exception_threshold": 5, "exception_key": lambda shop: shop or PER_MESSAGE}, {}),
        ({"overlap_key": True, "overlap_limit": lambda shop: len(shop)}, {}),
        ({"overlap_key": True}, {"rate_limit": "fast"}),
        ({"overlap_key": True}, {"rate_limit": {"rate": 5}, "retries": 0}),
        ({"overlap_key": True}, {"retry_until": "600", "retries": 0}),
        ({"overlap_key": True}, {"exception_key": "k"}),
    ],
)
def test_a_bad_value_at_run_time_fails_its_message_and_blocks_nothing(anywhere, options, message):
    app, ran = anywhere(), []
    job = declare(ran, max_retries=0, **options)
    job.send_with_options(args=("",), **message)
    job.send("good")
    app.work()
    wait_until(lambda: ran and app.dead)
    assert ran == ["good"]


def test_a_message_option_without_its_guard_does_not_run_unguarded(stub, cleanup):
    stub.add_middleware(WithoutOverlapping())
    declare(ran := [], max_retries=0).send_with_options(rate_limit="1/s")
    (worker := Worker(stub, worker_timeout=10)).start()
    cleanup.callback(worker.stop)
    wait_until(lambda: stub.dead_letters)
    assert ran == []


@pytest.mark.parametrize(
    "options", [{"retry_until": lambda order: order["card"]}, {"rate_limit": lambda order: order["card"]}]
)
def test_an_argument_that_a_callable_returns_is_not_shown(start, options):
    guards = start()
    dramatiq.actor(lambda order: None, actor_name="job", max_retries=0, **options).send({"card": "4111 1111"})
    guards.run_due()
    (error,) = [message._exception for message in guards.broker.dead_letters]
    assert "is an argument of the message" in str(error) and "4111" not in str(error) and not error.__context__


@pytest.mark.parametrize(
    "options",
    [
        {"overlap_key": "tenant"},
        {"exception_threshold": 5, "exception_key": "tenant"},
        {"rate_limit": Limit("1/min", by="tenant")},
    ],
)
def test_a_key_that_is_a_parameter_without_its_braces_is_refused(start, options):
    start()
    with pytest.raises(ConfigurationError, match="Write '{tenant}'"):
        dramatiq.actor(lambda tenant: None, actor_name="job", **options)


def test_a_messages_key_may_be_a_parameters_name(start):
    guards, ran = start(), []
    job = dramatiq.actor(
        lambda tenant: ran.append(tenant), actor_name="job", rate_limit=lambda tenant: Limit("9/s", by=tenant)
    )
    job.send_with_options(args=("tenant",), overlap_key="tenant")
    job.send_with_options(args=("tenant",), rate_limit=Limit("9/s", by="tenant"))
    guards.join()
    assert ran == ["tenant", "tenant"]


@pytest.mark.parametrize(
    "options, warning",
    [
        ({"overlap_key": True, "overlap_expire_after": 60}, "write '60s'"),
        ({"retry_until": 3600}, "write '3600s'"),
        ({"exception_threshold": 5, "exception_slow": 5}, "write '5s'"),
        ({"exception_threshold": 5, "max_age": 60_000}, "expire before it is probed"),
        ({"exception_threshold": 5, "retry_until": "10min"}, "expire before it is probed"),
        ({"exception_threshold": 5, "retry_until": "10min", "exception_probe_after": "5s"}, None),
        ({"rate_limit": "1/s", "max_retries": 0}, "max_retries=0"),
        ({"rate_limit": "1/s", "max_retries": 0, "rate_limit_release": "5s"}, "count_releases=False"),
        ({"rate_limit": "1/s", "max_retries": 0, "count_releases": False}, None),
        ({"rate_limit": "1/s", "max_retries": 0, "rate_limit_release": "drop"}, None),
        ({"overlap_key": True, "overlap_expire_after": "60ms"}, None),
    ],
)
def test_check_warns_of_likely_mistakes(start, options, warning):
    guards = start()
    dramatiq.actor(lambda: None, actor_name="job", **options)
    assert [warning in each for each in guards.control.check().warnings] == [True] * bool(warning)


@pytest.mark.parametrize("text", ["off", "No", "0"])
def test_a_variable_that_turns_the_lock_off_is_not_a_key(stub, monkeypatch, text):
    monkeypatch.setenv("DRAMATIQ_GUARDS_OVERLAP_KEY", text)
    install(stub)
    declare()
    assert Control(stub).check().actors == {}


def test_three_weeks_in_milliseconds_is_not_taken_for_a_unix_time(stub, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 21 * 86_400_000 - 60)
    install(stub)
    declare(retry_until=21 * 86_400_000)
    assert effective(stub, "retry_until") == ("21d", "actor")


@pytest.mark.parametrize("union", [OSError | KeyError, typing.Union[OSError, KeyError]])  # noqa: UP007
def test_a_union_of_exceptions_is_like_their_tuple(stub, union):
    install(stub)
    declare(exception_threshold=1, exception_when=union)
    assert effective(stub, "exception_when") == ("OSError, KeyError", "actor")


def test_one_limiter_cannot_have_two_definitions(stub, monkeypatch):
    stub.add_middleware(RateLimited(limiters={"api": "1/s"}))
    stub.add_middleware(WithoutOverlapping(limiters={"API": "2/s"}))
    with pytest.raises(ConfigurationError, match="disagree on the limiter 'api'"):
        declare(rate_limit="api")
    monkeypatch.setenv("DRAMATIQ_GUARDS_LIMIT_OPEN_AI", "1/s")
    monkeypatch.setenv("DRAMATIQ_GUARDS_LIMIT_OPEN-AI", "2/s")
    with pytest.raises(ConfigurationError, match="the same limiter"):
        RateLimited()


def test_a_limiter_whose_cost_never_fits_is_refused(stub):
    with pytest.raises(ConfigurationError, match="Limiter 'api'.* never fits"):
        install(stub, limiters={"api": Limit("1/s", cost=2)})
        declare(rate_limit="api")


def test_the_typed_keywords_are_the_real_ones():
    hints = typing.get_type_hints(GuardSettings)
    assert hints.keys() == FIELDS.keys() and not GuardSettings.__required_keys__
    for name in ("waiting", "on_store_error", "unknown_limiter"):
        choices = typing.get_args(typing.get_args(hints[name])[0])
        with pytest.raises(ConfigurationError, match=f"use {' or '.join(map(repr, choices))}\\.$"):
            RateLimited(**{name: "other"})


@pytest.mark.parametrize("guard", [RateLimited, WithoutOverlapping, ThrottlesExceptions, Unique])
def test_middleware_can_be_placed_beside_any_guard_that_install_has_added(stub, guard):
    install(stub)
    stub.add_middleware(mine := dramatiq.Middleware(), before=guard)
    assert isinstance(stub.middleware[stub.middleware.index(mine) + 1], guard)
