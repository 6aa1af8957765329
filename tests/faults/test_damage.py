"""Keys of the store that someone has deleted or overwritten, and scripts that fail."""

import dramatiq
import pytest
from support import wait_until

from dramatiq_guards import StoreError
from dramatiq_guards._lines import Join
from dramatiq_guards._store import Store, scripts

DELETED = ["waiters", "needs", "users", "lanes", "groups", "counts", "actors", "addresses"]
DELETED += ["due:*", "line:*", "lane:*", "group:*", "order:*", "ages:*"]


@pytest.mark.parametrize("deleted", DELETED)
@pytest.mark.newest_only
def test_release_recovers_every_message_and_leaves_the_store_usable(on_redis, redis_server, deleted):
    app, ran, client = on_redis(), [], redis_server.client
    options = {"rate_limit": "5/100ms", "overlap_key": lambda number: number % 3 or None}
    job = dramatiq.actor(lambda number: ran.append(number), actor_name="job", **options)
    app.control.pause("@job", guard="rate")
    app.work()
    for number in range(9):
        job.send(number)
    wait_until(lambda: app.count("released") == 9)
    app.stop()
    app.control.resume("@job", guard="rate")
    client.delete(*client.keys(f"{{dramatiq-guards}}:v3:{deleted}"))
    assert app.control.release(found=app.control.find()) == 9
    app.work()
    for number in range(9, 15):
        job.send(number)
    wait_until(lambda: sorted(ran) == list(range(15)) and client.keys("*:v3:*") == [b"{dramatiq-guards}:v3:epoch"])


@pytest.mark.parametrize("place", [0, 1], ids=["first", "second"])
def test_half_a_script_that_redis_replays_stops_no_lock(on_redis, redis_server, place):
    app, ran, client = on_redis(), [], redis_server.client
    job = dramatiq.actor(lambda number: ran.append(number), actor_name="job", overlap_key=True)
    app.control.pause("@job")
    app.work()
    sent = []
    for number in range(4):
        sent.append(job.send(number))
        wait_until(lambda: app.control.count() == len(sent))
    member = client.zrange(order := "{dramatiq-guards}:v3:order:lock:@job", place, place)[0]
    app.control.purge(ids=sent[place].message_id)
    # What half of a script leaves: an entry in the lock's order, with no waiter's record.
    client.zadd(order, {member: 0})
    app.control.resume("@job")
    wait_until(lambda: len(ran) == 3)
    assert ran == [number for number in range(4) if number != place]


@pytest.mark.parametrize(
    "damage",
    [("SET", "not json"), ("SET", "7"), ("SET", '{"counters": {"a": 1}}'), ("SET", '{"paused": "x"}'), ("LPUSH", "x")],
    ids=str,
)
def test_a_damaged_state_holds_only_its_own_messages_until_it_is_reset(on_redis, redis_server, caplog, damage):
    app, ran = on_redis(on_store_error="run"), []
    broken, hourly = (
        dramatiq.actor(lambda name=name: ran.append(name), actor_name=name, rate_limit="1/hour", max_retries=1)
        for name in ("broken", "hourly")
    )
    redis_server.client.execute_command(damage[0], "{dramatiq-guards}:v1:state:rate:@broken", damage[1])
    app.work()
    for _ in range(5):
        broken.send(), hourly.send()
    wait_until(lambda: app.control.count() == 9)
    assert ran == ["hourly"] and "unavailable" not in caplog.text and caplog.text.count("is damaged") == 1
    assert "damaged" in app.control.status(key="broken")[0].reason
    app.control.reset("@broken")
    app.control.release("@broken")
    wait_until(lambda: ran == ["hourly", "broken"] and app.control.count() == 8)
    assert app.dead == []


def test_a_lost_log_errs_to_the_safe_side(start):
    guards, ran = start(), []
    job = dramatiq.actor(lambda: ran.append(1), actor_name="job", rate_limit="4/hour")
    for _ in range(2):
        job.send()
        guards.travel("1min")
    client = guards._gate.runtime.store.connections.primary._client
    client.set(*client.keys("*:log:*"), "damaged")
    for _ in range(4):
        job.send()
        guards.travel("1min")
    assert len(ran) == 4


def test_a_scripts_error_names_its_file_and_line_and_is_no_outage(redis_server):
    store, problems = Store(redis_server.client, prefix="test", lease=1000), []
    store.connections.on_problem = problems.append
    with pytest.raises(StoreError, match=r"_lines/join\.lua:(\d+)") as error:
        Join(None, {}).run(store)
    place = error.value.args[0].split(":")
    line = scripts.lua_files()["join"].read_text().splitlines()[int(place[1]) - 1]
    assert problems == [f"A script of the guards failed: {error.value}"]
    assert "input.arrivals" in line and store.health.error is None


def test_purge_and_release_read_no_message_that_they_do_not_send(on_redis, redis_server):
    app, client = on_redis(), redis_server.client
    large, small = (dramatiq.actor(lambda text: None, actor_name=name, rate_limit="1/s") for name in ("large", "small"))
    app.control.pause("@large"), app.control.pause("@small")
    for _ in range(20):
        large.send("x" * 100_000), small.send("")
    app.work()
    wait_until(lambda: app.control.count() == 40)
    app.stop()
    client.config_set("slowlog-log-slower-than", 0), client.config_set("slowlog-max-len", 10_000)
    assert (app.control.release("@small"), app.control.purge()) == (20, 20)
    commands = [entry["command"].split() for entry in client.slowlog_get(10_000)]
    assert sum(len(words) - 2 for words in commands if b"GET" in words[0] and words[1].endswith(b":bodies")) == 20


def test_a_recovered_message_that_is_back_in_line_at_once_is_not_lost(on_redis, redis_server):
    app, ran = on_redis(), []
    job = dramatiq.actor(lambda: ran.append(1), actor_name="job", rate_limit="9/s")
    app.control.pause("@job")
    app.work()
    job.send()
    wait_until(app.control.count)
    redis_server.client.delete(waiters := "{dramatiq-guards}:v3:waiters")

    class WaitsForTheWorker(dramatiq.Middleware):
        def after_enqueue(self, broker, message, delay):
            wait_until(lambda: redis_server.client.exists(waiters))

    app.broker.add_middleware(WaitsForTheWorker())
    assert app.control.release() == 1
    app.control.resume("@job")
    wait_until(lambda: ran)


def test_a_release_of_damaged_lines_leaves_another_brokers_messages_to_it(on_redis, redis_server):
    apps = []
    for name in ("one", "two"):
        apps.append(app := on_redis(broker_name=name))
        job = dramatiq.actor(lambda: None, actor_name=name, queue_name=name, rate_limit="9/s")
        app.control.pause(f"@{name}")
        app.work()
        job.send()
        wait_until(lambda app=app, name=name: app.control.count(actor=name))
        app.stop()
    redis_server.client.delete("{dramatiq-guards}:v3:lanes")
    assert [apps[0].control.release(), apps[0].control.release(), apps[1].control.release()] == [1, 0, 1]
    assert redis_server.client.keys("*salvaged*") == []
