"""The dramatiq-guards command, and the Control that it calls."""

import json
import subprocess
import sys
import threading

import dramatiq
import pytest
from click.testing import CliRunner
from support import wait_until

from dramatiq_guards import ConfigurationError, Limit
from dramatiq_guards._cli import cli


def command(name, *arguments, input=None, fails=False):
    """Runs against the global broker, which importing any module leaves as it is."""
    result = CliRunner().invoke(cli, [name, "support", *arguments], input=input, env={"COLUMNS": "120"})
    assert (result.exit_code != 0) == fails, result.output
    assert result.exception is None or isinstance(result.exception, SystemExit)
    return result.output


def rows(*arguments):
    return json.loads(command("status", "--json", *arguments))


@pytest.fixture(params=["store", "broker"])
def busy(request, on_redis, cleanup):
    """An app with messages waiting on a limit, on a lock and on a circuit."""
    app, go = on_redis(limiters={"Shop-API": Limit("2/hour", by="{shop}")}, waiting=request.param), threading.Event()
    app.ran = []
    cleanup.callback(go.set)

    @dramatiq.actor(rate_limit="shop-api", overlap_key="{number}")
    def sync(shop, number):
        app.ran.append(number)

    @dramatiq.actor(overlap_key="report", overlap_shared=True, rate_limit="100/hour")
    def report():
        app.ran.append("report")
        go.wait(60)

    @dramatiq.actor(exception_threshold=1, exception_key="mailer", exception_backoff="1h")
    def mail():
        raise OSError

    app.sync = sync
    app.work()
    mail.send()
    wait_until(lambda: app.count("circuit_opened"))
    mail.send()
    for number in range(7):
        sync.send("[bold]acme", number)
    for _ in range(4):
        report.send()
    wait_until(lambda: app.count("released") == 10 and len(app.ran) == 3)
    return app


def test_status_shows_why_messages_wait_the_most_blocked_first(busy):
    limit, lock, circuit = rows("--blocked")
    assert (limit["guard"], limit["key"], limit["waiting"]) == ("RateLimited", "shop_api:[bold]acme", 5)
    assert limit["quotas"] == [{"used": 2, "limit": 2, "period": 3_600_000, "burst": None, "resets_in": None}]
    assert round(limit["time_to_drain"] / 3_600_000) == 3 and 0 <= limit["oldest_wait"] < 60_000
    assert (lock["key"], lock["waiting"], lock["holders"]) == ("report", 3, 1)
    assert (circuit["key"], circuit["circuit"]) == ("mailer", "open")
    assert sum(row["waiting"] for row in rows()) == 10

    table = command("status")
    for words in ("shop_api:[bold]acme", "2 of 2/h", "1 of 1 running", "open for", "1 of 100/h"):
        assert words in table
    assert [row["key"] for row in rows("--guard", "Without-Overlapping", "--key", "REP")] == ["report"]
    assert "more keys" in command("status", "--limit", "1")


def test_purge_asks_first(busy):
    key = "shop_api:[bold]acme"
    assert "Delete 5 message(s)" in command("purge", key, input="n\n", fails=True)
    assert busy.control.count(key) == 5
    assert "Purged 5" in command("purge", key, input="y\n")
    assert [row["key"] for row in rows("--blocked")] == ["report", "mailer"]


def test_reset_clears_a_quota_a_lock_and_a_circuit(busy):
    command("reset", "SHOP-API:[bold]acme")
    command("reset", "report", "--guard", "lock")
    wait_until(lambda: len(busy.ran) == 6 and busy.ran.count("report") == 2)
    command("reset", "mailer")
    wait_until(lambda: busy.count("exception") == 2)


def test_pause_and_resume(anywhere):
    app, ran = anywhere(limiters={"api": "100/s"}), []
    job = dramatiq.actor(lambda: ran.append(1), actor_name="job", rate_limit="api", max_retries=1)
    app.control.pause("API")
    app.work()
    job.send()
    wait_until(lambda: app.count("released"))
    (row,) = app.control.status()
    assert (ran, row.paused, row.paused_for, row.waiting) == ([], True, None, 1)
    app.control.resume("api")
    wait_until(lambda: ran)
    assert app.control.pause("api", "10 min")[0].paused_for == pytest.approx(600_000, abs=60_000)


@pytest.mark.parametrize("workers", ["running", "stopped"])
def test_a_purged_messages_safety_copy_never_runs(on_redis, redis_server, workers):
    app, ran = on_redis(waiting="broker"), []
    job = dramatiq.actor(lambda: ran.append(1), actor_name="job", rate_limit="1/2s")
    app.control.pause("@job")
    job.send()
    app.work()
    wait_until(lambda: redis_server.client.hlen("dramatiq:default.DQ.msgs"))
    if workers == "stopped":
        app.stop()
    assert app.control.purge() == 1
    app.control.resume("job")
    if workers == "stopped":
        # However much later the workers come back.
        for key in redis_server.client.keys("{dramatiq-guards}*"):
            if redis_server.client.pttl(key) > 0:
                redis_server.client.delete(key)
        app = on_redis(waiting="broker")
        dramatiq.actor(lambda: ran.append(1), actor_name="job", rate_limit="1/2s")
        app.work()
    app.broker.join("default", timeout=30_000)
    assert ran == []


def test_a_key_that_no_actor_could_have_is_refused(on_redis):
    app = on_redis(limiters={"geocoding": "1/s"})
    dramatiq.actor(
        lambda host: 0, actor_name="job", rate_limit="geocoding", exception_threshold=1, exception_key="{host}"
    )
    assert "Did you mean 'geocoding'" in command("pause", "geocodng", fails=True)
    with pytest.raises(ConfigurationError, match="name its guard"):
        app.control.pause("example.test")
    assert "Paused ThrottlesExceptions example.test" in command("pause", "example.test", "-g", "circuit", "--for", "1h")
    assert "idle ones: geocoding" in command("status", "--key", "GEO")
    assert "no unit" in command("pause", "geocoding", "--for", "60", fails=True)
    assert "Resumed" in command("resume", "example.test")


def test_release_is_the_way_to_uninstall(fleet):
    source = """
        broker = make_broker()

        @dramatiq.actor(rate_limit="1/hour", overlap_key=lambda number: number % 3)
        def job(number):
            record("run", number=number)
    """
    workers = fleet(source, dramatiq_queue_prefetch="1")
    group = workers.start(1, 1)
    workers.run("for number in range(130): job.send(number)")
    workers.wait_for("released", 129)
    workers.stop(group)
    released = workers.python("-m", "dramatiq_guards", "release", "app:broker")
    assert released.stdout == "Released 129 message(s) to the broker.\n"
    assert json.loads(workers.python("-m", "dramatiq_guards", "status", "app", "--json", "-b").stdout) == []
    workers.deploy(
        "from support.app import plain_broker\nplain_broker()\n"
        "dramatiq.actor(lambda number: record('run', number=number), actor_name='job')"
    )
    workers.start(1, 1)
    assert [run["number"] for run in workers.wait_for("run", 130)] == list(range(130))


@pytest.mark.newest_only
def test_status_pages_through_many_keys_without_the_keys_command(on_redis, redis_server):
    app = on_redis(prefix="odd[*prefix")
    job = dramatiq.actor(lambda key: None, actor_name="job", rate_limit=Limit("1/hour", by="{key}"))
    for key in [*range(2500), 7, 7, 9]:
        job.send(key)
    app.work()
    app.broker.join("default")
    app.stop()
    redis_server.client.config_resetstat()
    assert [(row["key"], row["waiting"]) for row in rows()[:2]] == [("@job:7", 2), ("@job:9", 1)]
    assert len(rows()) == 2500
    assert "cmdstat_keys" not in redis_server.client.info("commandstats")


def test_check_says_where_each_value_came_from(on_redis, monkeypatch):
    monkeypatch.setenv("DRAMATIQ_GUARDS_LIMIT_API", "5/s")
    monkeypatch.setenv("DRAMATIQ_GUARDS_LIMIT_APU", "5/s")
    on_redis(limiters={"api": "1/s"}, exception_decay="1h")
    dramatiq.actor(lambda: None, actor_name="job", rate_limit="api", exception_threshold=3)
    lines = [" ".join(line.split()) for line in command("check").splitlines()]
    for line in ("api 5/s (retunes 1/s) DRAMATIQ_GUARDS_LIMIT_API", "exception_decay 1h keyword", "lease 30s default"):
        assert line in lines
    assert any("LIMIT_APU" in line and "no actor names" in line for line in lines)


@pytest.mark.parametrize(
    "source, words",
    [
        ("make_broker(url='redis://:hunter2@127.0.0.1:1')", "store is unavailable"),
        ("make_broker(url='memory://')", "in-process"),
        ("make_broker(lease='long')", "lease"),
        ("import missing_module", "Cannot import"),
        ("from support.app import plain_broker\nplain_broker()", "no guards"),
    ],
)
@pytest.mark.newest_only
def test_a_failure_is_one_clear_line(fleet, source, words):
    done = fleet(source).python("-m", "dramatiq_guards", "status", "app")
    assert done.returncode == 1 and words in done.stderr
    assert len(done.stderr.splitlines()) == 1 and "hunter2" not in done.stderr


def test_without_the_extra_the_command_says_how_to_install_it():
    code = "import sys; sys.modules['rich'] = None; from dramatiq_guards.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1 and "dramatiq-guards[cli]" in done.stderr


def test_watch_prints_again_and_again(fleet):
    workers = fleet("make_broker()")
    arguments = [sys.executable, "-m", "dramatiq_guards", "status", "app", "--watch", "--json"]
    with subprocess.Popen(arguments, env=workers.environment, stdout=subprocess.PIPE) as watch:
        lines = [watch.stdout.readline() for _ in range(2)]
        watch.kill()
    assert lines == [b"[]\n"] * 2


def test_status_leaves_out_free_locks_and_resume_says_what_was_paused(start):
    guards = start()
    job = dramatiq.actor(lambda key: None, actor_name="job", rate_limit="1/hour", overlap_key="{key}")
    for key in range(5):
        job.send(key)
    guards.run_due()
    assert [(row.key, row.waiting) for row in guards.control.status()] == [("@job", 4)]
    guards.control.pause("@job:1")
    assert [len(guards.control.resume(key)) for key in ("@job:9", "@job:1", "@job:1")] == [0, 1, 0]


def test_finding_no_guarded_actor_is_not_valid(on_redis):
    on_redis()
    dramatiq.actor(lambda: None, actor_name="unguarded")
    output = command("check", fails=True)
    assert "No guarded actor was found" in output and "valid" not in output
    dramatiq.actor(lambda: None, actor_name="guarded", rate_limit="1/s")
    assert "valid: 1 guarded actor(s)" in command("check")


def test_check_explains_an_option_that_no_middleware_has(fleet):
    workers = fleet('make_broker()\ndramatiq.actor(lambda: None, actor_name="job", rate_limt="1/s")')
    done = workers.python("-m", "dramatiq_guards", "check", "app")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "rate_limt" in done.stderr and "Check their spelling" in done.stderr
