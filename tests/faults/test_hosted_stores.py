"""The store as hosted services set it up: it evicts, its user has few rights, it is old, or its clock steps."""

import re
import threading
import time
from pathlib import Path

import dramatiq
import pytest
import redis
from support import wait_until
from support.clocks import SteppedRedis
from support.proxy import Proxy
from support.servers import RedisServer

from dramatiq_guards import Limit, Limiter, LimitExceeded
from dramatiq_guards._store import clients, scripts

STORE_PAGE = (Path(__file__).parents[2] / "docs" / "store.md").read_text()
RIGHTS = re.search(r"ACL SETUSER guards on >\S+ (.*?)```", STORE_PAGE, re.DOTALL)[1].split()
HOUR = 3_600_000


@pytest.fixture
def store(cleanup):
    return cleanup.enter_context(RedisServer())


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]


def counting(**options):
    """An actor, and the list of its starts."""
    starts = []
    return dramatiq.actor(lambda: starts.append(1), actor_name="job", **options), starts


def evict_all_that_may_be(store):
    store.client.config_set("maxmemory-policy", "volatile-lru")
    store.client.set("cached", 1, ex=999)
    store.client.config_set("maxmemory", 1)
    wait_until(lambda: not store.client.info("keyspace")["db0"]["expires"])
    store.client.config_set("maxmemory", 0)


@pytest.mark.parametrize("waiting", ["store", "broker"])
def test_eviction_forgets_no_quota_lock_circuit_pause_or_message(on_redis, store, cleanup, waiting):
    app, starts, done = on_redis(url=store.url, waiting=waiting), [], threading.Event()
    cleanup.callback(done.set)

    def run(name):
        starts.append(name)
        assert name != "circuit"
        if name == "lock":
            done.wait(60)

    guards = {
        "window": {"rate_limit": "2/hour"},
        "bucket": {"rate_limit": Limit("1/hour", burst=2)},
        "lock": {"overlap_key": True},
        "circuit": {"exception_threshold": 1, "exception_backoff": "1h"},
        "paused": {"rate_limit": "9/s"},
    }
    actors = {name: dramatiq.actor(run, actor_name=name, **options) for name, options in guards.items()}
    app.control.pause("@paused", "1h")
    app.work()
    for name in ("window", "window", "window", "bucket", "bucket", "lock", "circuit"):
        actors[name].send(name)
    wait_until(lambda: len(starts) == 6 and app.control.count() == 2)
    evict_all_that_may_be(store)
    for name, actor in actors.items():
        actor.send(name)
    wait_until(lambda: len(starts) > 6 or app.control.count() == 7)
    assert len(starts) == 6 and app.count("lease_lost") == 0


def test_idle_state_is_removed(on_redis, store):
    # A discarded safety copy is remembered for five leases.
    app = on_redis(url=store.url, lease="600ms")
    job, starts = counting(rate_limit="2/100ms", overlap_key=True)
    app.work()
    for _ in range(5):
        job.send()
    wait_until(lambda: len(starts) == 5)
    wait_until(lambda: all(store.client.pttl(key) != -1 for key in store.client.scan_iter()))


@pytest.mark.parametrize("policy, count", [("allkeys-lru", 1), ("volatile-lru", 0), ("noeviction", 0)])
def test_a_policy_that_evicts_any_key_is_an_error_in_the_log(on_redis, store, caplog, policy, count):
    store.client.config_set("maxmemory", "1gb")
    store.client.config_set("maxmemory-policy", policy)
    app = on_redis(url=store.url)
    job, starts = counting(rate_limit="9/s")
    app.work()
    store.client.client_kill_filter(_type="normal")
    job.send()
    wait_until(lambda: starts)
    assert [f"maxmemory-policy {policy}" in error for error in errors(caplog)] == [True] * count


def url_with(store, rights):
    store.client.execute_command("ACL", "SETUSER", "guards", "reset", "resetchannels", "on", ">secret", *rights)
    return store.url.replace("//", "//guards:secret@").replace("/0", "/1")


def test_the_documented_rights_are_enough(on_redis, store, caplog):
    app = on_redis(url=url_with(store, RIGHTS), waiting="store")
    job, starts = counting(rate_limit="3/200ms", overlap_key=True, exception_threshold=2)
    app.work()
    for _ in range(8):
        job.send()
    wait_until(lambda: len(starts) == 8)
    app.control.pause("@job")
    assert app.control.status() and errors(caplog) == []
    # A client may introduce itself, and carries on if it is not allowed to.
    assert [each["object"] for each in store.client.acl_log() if not each["object"].startswith("client")] == []


def test_the_documented_rights_cover_every_command_of_the_scripts(store):
    source = b"".join(scripts.script(name).source for name in scripts.lua_files()).decode()
    grouped = [
        each.decode()
        for right in RIGHTS
        if right.startswith("+@")
        for each in store.client.execute_command("ACL", "CAT", right[2:])
    ]
    allowed = {name.lstrip("+").partition("|")[0].upper() for name in RIGHTS + grouped}
    assert set(re.findall(r"redis\.p?call\('(\w+)'", source)) - allowed == set()


def without(right):
    if right.startswith("+") and right not in RIGHTS:
        return [*RIGHTS, right.replace("+", "-")]
    return [each for each in RIGHTS if each != right]


@pytest.mark.parametrize("right", ["~{dramatiq-guards}:*", "+time", "+evalsha", "+set"])
def test_a_missing_right_is_named_and_messages_wait_for_it(on_redis, store, caplog, right):
    app = on_redis(url=url_with(store, ["~dramatiq*", *without(right)]))
    job, starts = counting(rate_limit="9/s", max_retries=0)
    app.work()
    job.send()
    wait_until(lambda: app.count("store_error") > 1)
    (error,) = errors(caplog)
    assert f"lacks the ACL right {right}." in error and "secret" not in error and starts == []
    store.client.execute_command("ACL", "SETUSER", "guards", right)
    wait_until(lambda: starts)


@pytest.mark.parametrize(
    "right", ["&{dramatiq-guards}:*", "+subscribe", "+publish", "+pubsub|numsub", "+info", "+wait"]
)
def test_without_a_lesser_right_the_guards_hold_and_one_error_names_it(on_redis, store, caplog, right):
    app = on_redis(url=url_with(store, without(right)), waiting="store")
    job, starts = counting(rate_limit=["2/200ms", "4/hour"], overlap_key=True, max_retries=1)
    app.work()
    for _ in range(6):
        job.send()
    wait_until(lambda: len(starts) == 4 and app.control.count() == 2)
    (error,) = errors(caplog)
    # Redis 6 names only the command.
    assert right.partition("|")[0] in error and app.dead == []


def test_without_channels_safety_copies_are_still_discarded(on_redis, store, monkeypatch):
    monkeypatch.setattr("dramatiq_guards._store.subscription._REFUSED_SECONDS", 0.5)
    app = on_redis(url=url_with(store, without("&{dramatiq-guards}:*")))
    job, starts = counting(rate_limit="2/500ms")
    app.work()
    for _ in range(4):
        job.send()
    app.broker.join("default", timeout=30_000)
    assert len(starts) == 4


@pytest.mark.parametrize("command", ["PUBSUB", "SUBSCRIBE", "PUBLISH", "TIME", "EVALSHA"])
def test_a_disabled_command_is_named_in_one_error_and_causes_no_stream_of_connections(
    on_redis, cleanup, caplog, command
):
    store = cleanup.enter_context(RedisServer("--rename-command", command, ""))
    app = on_redis(url=store.url)
    job, starts = counting(rate_limit="9/s")
    app.work(threads=1)
    job.send()
    wait_until(lambda: starts or app.count("store_error") > 1)
    before = store.client.info()["total_connections_received"]
    time.sleep(1.5)
    assert store.client.info()["total_connections_received"] - before <= 3
    (error,) = errors(caplog)
    assert f"has the command {command} disabled" in error and bool(starts) == (command not in ("TIME", "EVALSHA"))


@pytest.mark.parametrize("on_store_error", ["hold", "run"])
@pytest.mark.parametrize("query, idle", [("health_check_interval=1", 2), ("", 60)])
def test_a_caller_reconnects_after_a_proxy_has_silently_dropped_its_connection(
    on_redis, store, monkeypatch, on_store_error, query, idle
):
    with Proxy(store.port) as proxy:
        url = f"{proxy.url}?socket_timeout=1&{query}"
        app = on_redis(url=url, limiters={"crm": "1/hour"}, on_store_error=on_store_error)
        Limiter("crm").acquire(timeout=0)
        proxy.drop_silently()
        if query:
            time.sleep(idle)
        else:
            monotonic = time.monotonic
            monkeypatch.setattr(time, "monotonic", lambda: monotonic() + idle)
        with pytest.raises(LimitExceeded):
            Limiter("crm").acquire(timeout=0)
        assert app.count("store_error") == 0


def test_a_worker_subscribes_again_after_a_proxy_has_silently_dropped_its_connections(on_redis, store, monkeypatch):
    monkeypatch.setattr("dramatiq_guards._store.subscription._QUIET_SECONDS", 0.5, raising=False)
    with Proxy(store.port) as proxy:
        app = on_redis(url=f"{proxy.url}?socket_timeout=1")
        app.work()
        (first,) = store.client.client_list(_type="pubsub")
        proxy.drop_silently()
        wait_until(lambda: any(each["id"] != first["id"] for each in store.client.client_list(_type="pubsub")))
        app.stop()


@pytest.mark.parametrize("protocol", [2, 3])
def test_with_a_client_that_decodes_replies_all_of_a_burst_of_news_is_heard(on_redis, store, protocol):
    app = on_redis(client=redis.Redis("127.0.0.1", store.port, decode_responses=True, protocol=protocol))
    job, _ = counting(rate_limit="1/s")
    app.control.pause("@job")
    app.work()
    for _ in range(10):
        job.send()
    wait_until(lambda: app.control.count() == 10)
    # This follows the safety copies through the delay queue, and gives their keeper time to ask about them.
    last = dramatiq.actor(lambda: None, actor_name="last")
    last.send_with_options(delay=500)
    wait_until(lambda: "last" in app.pickups)
    app.control.purge("@job")
    # Only the news tells the keeper to discard them.
    app.broker.join("default", timeout=10_000)


def test_a_server_that_is_too_old_is_named_and_never_written_to(on_redis, store, caplog, monkeypatch):
    monkeypatch.setattr(clients, "OLDEST_VERSION", (99, 2))
    app = on_redis(url=store.url)
    job, starts = counting(rate_limit="9/s")
    app.work()
    job.send()
    wait_until(lambda: app.count("store_error") > 1)
    (error,) = errors(caplog)
    assert f"need Redis 99.2 or later, and this is {store.client.info()['redis_version']}" in error
    assert starts == store.client.keys() == []


@pytest.mark.parametrize("limit", ["2/min", Limit("2/min", burst=2)])
def test_a_clock_that_steps_back_stalls_a_limit_for_one_period_at_most(on_redis, store, monkeypatch, limit):
    clock, app = SteppedRedis(store, monkeypatch), on_redis(url=store.url, waiting="store")
    job, starts = counting(rate_limit=limit)
    app.work()
    for _ in range(5):
        job.send()
    wait_until(lambda: len(starts) == 2 and app.control.count() == 3)
    clock.step(-HOUR)

    def is_due_within_a_period():
        (timers,) = store.client.keys("*:due:*")
        return store.client.zcount(timers, 0, clock.now + 61_000)

    wait_until(is_due_within_a_period)
    assert len(starts) == 2
    clock.step(62_000)
    wait_until(lambda: len(starts) == 4)
    assert app.control.count() == 1
