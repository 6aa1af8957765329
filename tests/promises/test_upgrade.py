"""Upgrading from released versions, with real workers of those."""

import uuid

import pytest
from support import most_at_once, most_in_window, released, wait_until
from support.servers import RabbitServer

APP = """
    import dramatiq_guards

    broker = make_broker()
    VERSION = "old" if dramatiq_guards.__file__.startswith(os.environ["TEST_FOLDER"]) else "new"
    QUEUE = os.environ.get("QUEUE", "default")

    def actor(name, queue_name=QUEUE, **options):
        def run(number):
            with span(name=name, number=number, version=VERSION):
                time.sleep(0.02)
                assert name != "flaky" or Path("mended").exists()
                while name in ("wide", "held") and not Path(f"end-{name}").exists():
                    time.sleep(0.02)

        return dramatiq.actor(run, actor_name=name, queue_name=queue_name, **options)

    hourly = actor("hourly", rate_limit="3/hour", max_retries=1)
    paused = actor("paused", overlap_key=True, max_retries=1)
    purged = actor("purged", rate_limit="1/s", max_retries=1)
    timed = actor("timed", rate_limit="1/hour", rate_limit_release="1h")
    flaky = actor("flaky", exception_threshold=1, exception_backoff=0)
    busy = actor("busy", rate_limit="30/s", overlap_key=lambda number: number % 3, max_retries=1)
    wide = actor("wide", overlap_key=True, overlap_limit=13, max_retries=1)
    held = actor("held", overlap_key=True, max_retries=1)
    # Only the rolling deploy has this, because 0.1.0 had no unique jobs.
    latest = actor("latest", unique_key=lambda number: "one", rate_limit="2/s") if "QUEUE" in os.environ else None
    elsewhere = actor("elsewhere", "other", rate_limit="10/s", max_retries=1)
"""


@pytest.fixture
def upgrading(fleet):
    def upgrading(commit, url=None, **variables):
        workers = fleet(APP, url, dramatiq_worker_timeout="100", **variables)
        workers.old = workers.on_release(commit)
        return workers

    return upgrading


@pytest.fixture(scope="module")
def rabbit():
    with RabbitServer() as server:
        yield server


def runs_of(workers, name, what="run"):
    return [run for run in workers.records(what) if run["name"] == name]


def numbers(workers, name):
    return [run["number"] for run in runs_of(workers, name)]


@pytest.mark.newest_only
@pytest.mark.parametrize("waiting", ["store", "broker"])
def test_what_the_first_release_stored_is_kept(upgrading, redis_server, waiting):
    workers = upgrading(released.FORMAT_1, DRAMATIQ_GUARDS_WAITING=waiting)
    old = workers.start(1, 1, dramatiq_queue_prefetch="1", **workers.old)
    send = """
        control = Control(broker)
        control.pause("@paused"), control.pause("@purged", "1h")
        for number in range(5):
            for each in (hourly, paused, flaky, purged):
                each.send(number)
        timed.send(0), timed.send(1)
    """
    workers.run(send, **workers.old)
    workers.wait_for("released", 2 + 5 + 6 + 5 + 1)
    workers.stop(old)
    workers.run("assert Control(broker).purge('@purged') == 5; Control(broker).resume('@purged')", **workers.old)

    workers.start(1)
    look = (
        "print(sorted((row.key, row.waiting) for row in Control(broker).status(blocked=True) if 'tim' not in row.key))"
    )
    wait_until(lambda: not redis_server.client.exists("{dramatiq-guards}:v1:waiters"))
    wait_until(lambda: workers.run(look) == "[('@flaky', 5), ('@hourly', 2), ('@paused', 5)]\n")
    assert len(workers.records("run")) == 4
    workers.touch("mended")
    workers.run(
        "control = Control(broker); control.resume('@paused'); control.reset('@flaky'); control.reset('@hourly')"
    )
    workers.wait_for("run", 16)
    assert numbers(workers, "paused") == list(range(5))
    assert sorted(numbers(workers, "hourly")) == sorted(numbers(workers, "flaky")) == list(range(5))
    assert (numbers(workers, "purged"), numbers(workers, "timed"), workers.records("dead")) == ([], [0], [])
    assert runs_of(workers, "timed")[0]["version"] == "old"
    assert {run["attempt"] for run in workers.records("run") if run["name"] == "paused"} == {2}
    wait_until(lambda: released.old_keys(redis_server) == [])


@pytest.mark.newest_only
@pytest.mark.parametrize("waiting", ["store", "broker"])
@pytest.mark.parametrize("broker", ["redis", pytest.param("rabbitmq", marks=pytest.mark.rabbitmq)])
def test_a_rolling_deploy_keeps_every_promise(upgrading, redis_server, request, broker, waiting):
    url, queue = broker == "rabbitmq" and request.getfixturevalue("rabbit").url, f"q{uuid.uuid4().hex}"
    settings = {"WAITING": waiting, "REDIS_URL": redis_server.url}
    settings = {f"DRAMATIQ_GUARDS_{name}": value for name, value in settings.items()}
    workers = upgrading(released.FORMAT_2, url, QUEUE=queue, **settings)
    old = workers.start(1, 4, **workers.old)
    workers.run("for number in range(90): busy.send(number), number < 23 and hourly.send(number)", **workers.old)
    workers.wait_for("run", 10)

    # The old worker keeps the safety copies of a backlog that moves, and each kind of worker makes more.
    workers.start(1, 20)
    send = """
        for number in range(90, 180):
            busy.send(number), latest.send(number), time.sleep(0.02)
        for number in range(40):
            wide.send(number)
    """
    workers.run(send)
    wait_until(lambda: len(runs_of(workers, "wide", "start")) >= 12)
    workers.touch("end-wide")
    wait_until(lambda: len(numbers(workers, "wide")) >= 40 and len(numbers(workers, "busy")) >= 180)
    wait_until(lambda: 179 in numbers(workers, "latest"))
    workers.stop(old)
    # The sign that old workers are running would last for a lease more.
    redis_server.client.pexpire("{dramatiq-guards}:v2:epoch", 1)
    wait_until(lambda: released.old_keys(redis_server) == [])

    busy, wide = runs_of(workers, "busy"), runs_of(workers, "wide")
    assert sorted(numbers(workers, "busy")) == list(range(180)) and sorted(numbers(workers, "wide")) == list(range(40))
    assert {run["version"] for run in busy} == {"old", "new"}
    assert most_in_window([run["start"] for run in busy], 1) <= 30
    assert {most_at_once([(r["start"], r["end"]) for r in busy if r["number"] % 3 == key]) for key in range(3)} == {1}
    assert most_at_once([(run["start"], run["end"]) for run in wide]) <= 13
    assert numbers(workers, "latest") == sorted(set(numbers(workers, "latest")))
    assert len(numbers(workers, "hourly")) == 3 and workers.run("print(Control(broker).count())") == "20\n"
    assert workers.records("dead") == [] and "ERROR" not in workers.log, workers.log


@pytest.mark.newest_only
def test_old_workers_see_every_holder_of_a_wide_lock(upgrading):
    workers = upgrading(released.FORMAT_2)
    workers.start(1, 13, "-Q", "default")
    workers.run("for number in range(13): wide.send(number)")
    workers.wait_for("start", 13)
    workers.start(1, 4, "-Q", "other", **workers.old)
    workers.run("for number in range(13, 16): broker.enqueue(wide.message(number).copy(queue_name='other'))")
    workers.wait_for("released", 3)
    assert len(workers.records("start")) == 13


@pytest.mark.newest_only
def test_a_new_worker_leaves_other_pools_alone_and_follows_an_old_holder(upgrading):
    workers = upgrading(released.FORMAT_2, DRAMATIQ_GUARDS_LEASE="10min")
    workers.start(1, **workers.old)
    workers.run("held.send(0); held.send(1); Control(broker).pause('@elsewhere'); elsewhere.send(0)", **workers.old)
    workers.wait_for("released", 2)
    workers.start(1, 2, "-Q", "default")
    workers.touch("end-held")
    workers.run("Control(broker).resume('@elsewhere')", **workers.old)
    runs = {(run["name"], run["version"]) for run in workers.wait_for("run", 3)}
    assert runs == {("held", "old"), ("held", "new"), ("elsewhere", "old")}


@pytest.mark.newest_only
def test_an_old_worker_that_comes_late_sends_no_safety_copy_on(upgrading, redis_server):
    workers = upgrading(released.FORMAT_2, DRAMATIQ_GUARDS_WAITING="broker")
    workers.start(1, 2, "-Q", "other")
    new = workers.start(1, 2, "-Q", "default")
    workers.run("for number in range(23): hourly.send(number)")
    workers.wait_for("released", 20)
    workers.stop(new)
    workers.start(1, **workers.old)
    # It would send them on after two seconds. Its own messages mark the time.
    workers.run("for number in range(40): elsewhere.send(number)")
    wait_until(lambda: len(numbers(workers, "elsewhere")) == 40)
    assert (
        sum(
            each["actor"] == "hourly" and each["pid"] == workers.records("boot")[2]["pid"]
            for each in workers.records("pickup")
        )
        == 0
    )
    assert redis_server.client.hlen("dramatiq:default.DQ.msgs") == 20


@pytest.mark.newest_only
def test_several_workers_move_a_long_backlog_once_and_in_order(upgrading):
    workers = upgrading(released.FORMAT_2)
    old = workers.start(1, 1, dramatiq_queue_prefetch="1", **workers.old)
    workers.run("Control(broker).pause('@paused')\nfor number in range(160): paused.send(number)", **workers.old)
    workers.wait_for("released", 160)
    workers.stop(old)
    workers.run("Control(broker).resume('@paused'); paused.send(160)", **workers.old)
    workers.start(3, 2)
    workers.wait_for("run", 161)
    assert numbers(workers, "paused") == list(range(161))
