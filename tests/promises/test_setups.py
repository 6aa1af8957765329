"""The ways that people run Dramatiq, and the middleware that they run it with."""

import os
import re
import sys
import urllib.request
from pathlib import Path

import pytest
from support import most_at_once, most_in_window, wait_until
from support.servers import free_port

OPTIONS = 'rate_limit=Limit("20/s", cost=2), overlap_key="{key}", exception_threshold=5, max_retries=1'

FUNCTION = f"""
    broker = make_broker()

    @dramatiq.actor({OPTIONS})
    def job(key):
        with span(key=key):
            time.sleep(0.02)
            settle(1)
"""

COROUTINE = f"""
    import asyncio

    broker = make_broker([dramatiq.middleware.AsyncIO()])

    @dramatiq.actor({OPTIONS})
    async def job(key):
        with span(key=key):
            await asyncio.sleep(0.02)
            settle(1)
"""

CLASS = f"""
    broker = make_broker()

    class job(dramatiq.GenericActor):
        class Meta:
            {OPTIONS.replace("2), ", "2); ").replace('}", ', '}"; ').replace("5, ", "5; ")}

        def perform(self, key):
            with span(key=key):
                time.sleep(0.02)
                settle(1)
"""

GEVENT = (str(Path(sys.executable).with_name("dramatiq-gevent")),)
FORK = (
    "-c",
    "import multiprocessing, sys, app, dramatiq.cli as cli; multiprocessing.set_start_method('fork');"
    "app.Control(app.broker).status(); sys.exit(cli.main())",
)


@pytest.mark.parametrize(
    "source, arguments, command",
    [
        (COROUTINE, (), ("-m", "dramatiq")),
        (CLASS, (), ("-m", "dramatiq")),
        (FUNCTION, ("--use-spawn",), ("-m", "dramatiq")),
        (FUNCTION, (), FORK),
        (FUNCTION, (), GEVENT),
    ],
    ids=["async", "GenericActor", "spawn", "fork after the store was used", "gevent"],
)
def test_the_guards_hold(fleet, source, arguments, command):
    workers = fleet(source)
    workers.start(2, 8, *arguments, command=command)
    workers.run("for number in range(60): job.send(number % 4)")
    runs = workers.wait_for("run", 60)
    assert 10 < most_in_window([run["start"] for run in runs], 1) <= 20
    assert all(most_at_once([(r["start"], r["end"]) for r in runs if r["key"] == key]) == 1 for key in range(4))
    assert not re.search("WARNING|ERROR|CRITICAL", workers.log), workers.log


def test_django_with_the_guards_listed_as_strings(fleet):
    workers = fleet("", DJANGO_SETTINGS_MODULE="settings", DRAMATIQ_GUARDS_LIMIT_BILLING="1/hour")
    workers.environment["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent.with_name("django_project"))

    def in_django(code):
        setup = "import django; django.setup(); from shop.tasks import *; from django_dramatiq.models import Task\n"
        return workers.run(setup + code).strip()

    assert workers.python("-m", "django", "migrate").returncode == 0
    workers.start(1, 1, app="django_dramatiq.setup shop.tasks")
    in_django("charge.send(1), charge.send(2)")
    wait_until(lambda: in_django("print(sorted(t.status for t in Task.tasks.all()))") == "['delayed', 'done']")
    reset = workers.python("-m", "dramatiq_guards", "reset", "django_dramatiq.setup", "billing")
    assert reset.returncode == 0, reset.stderr
    results = "print(sorted(t.message.get_result(block=True) for t in Task.tasks.all()))"
    assert in_django(results) == "[2, 4]"


def test_prometheus_serves_the_guards_metrics_and_counts_no_release_as_an_error(fleet, tmp_path):
    port = free_port()
    workers = fleet(
        """
        from dramatiq.middleware.prometheus import Prometheus

        broker = make_broker()
        broker.add_middleware(Prometheus())

        @dramatiq.actor(rate_limit=Limit("1/hour", by="{key}"))
        def waits(key): pass

        @dramatiq.actor(rate_limit="9/s")
        def soon(): pass

        @dramatiq.actor(rate_limit="1/hour", rate_limit_release=DROP)
        def drops(): pass

        @dramatiq.actor(exception_threshold=1, exception_backoff="1h")
        def fails(): raise OSError

        @dramatiq.actor(debounce="100ms")
        def collapses(): pass
        """,
        dramatiq_prom_host="127.0.0.1",
        dramatiq_prom_port=str(port),
        dramatiq_prom_db=str(tmp_path / "metrics"),
    )
    workers.run("Control(broker).pause('@soon')\nfor n in range(4): collapses.send()")
    workers.start()
    workers.run("""
        for n in range(60): waits.send(n // 3)
        for n in range(3): drops.send(), soon.send()
        fails.send()
        while Control(broker).count("@soon") < 3:
            time.sleep(0.05)
        Control(broker).resume("@soon")
    """)
    expected = {
        'dramatiq_guards_collapsed_total{actor_name="collapses",guard="Unique"} 3.0',
        'dramatiq_guards_releases_total{actor_name="waits",guard="RateLimited"} 40.0',
        'dramatiq_guards_drops_total{actor_name="drops",guard="RateLimited"} 2.0',
        'dramatiq_guards_exceptions_total{actor_name="fails",guard="ThrottlesExceptions"} 1.0',
        'dramatiq_guards_wait_seconds_count{actor_name="soon"} 3.0',
        'dramatiq_guards_messages_waiting{actor_name="waits"} 40.0',
        "dramatiq_guards_open_circuits 1.0",
        'dramatiq_guards_circuit_open_seconds{actor_name="waits"} 0.0',
    }
    growing = (
        'dramatiq_guards_oldest_waiting_seconds{actor_name="waits"}',
        'dramatiq_guards_circuit_open_seconds{actor_name="fails"}',
    )

    def complete_page():
        try:
            page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}")
        except OSError:
            return None
        lines = page.read().decode().splitlines()
        ages = {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}
        return expected <= set(lines) and all(0 < ages.get(name, 0) < 180 for name in growing) and lines

    lines = wait_until(complete_page, interval=0.3)
    manual = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    rules = "".join(re.findall(r"```yaml(.*?)```", manual, re.S))
    assert set(re.findall(r"dramatiq_guards_\w+", rules)) < {re.split("[{ ]", line)[0] for line in lines}
    assert not [line for line in lines if "key=" in line]
    assert [line for line in lines if line.startswith("dramatiq_message_errors_total")] == [
        'dramatiq_message_errors_total{actor_name="fails",queue_name="default"} 1.0'
    ]
    assert {line.split()[-1] for line in lines if line.startswith("dramatiq_messages_inprogress")} == {"0.0"}


def test_sentry_sees_counted_exceptions_and_no_releases(fleet):
    workers = fleet("""
        import sentry_sdk
        from sentry_sdk.integrations.dramatiq import DramatiqIntegration
        from sentry_sdk.integrations.logging import LoggingIntegration

        class InMemory(sentry_sdk.transport.Transport):
            def capture_envelope(self, envelope):
                if event := envelope.get_event():
                    record("sentry", error=event.get("exception", {"values": [{}]})["values"][-1].get("type"))

        logging = LoggingIntegration(event_level=int(os.environ.get("EVENT_LEVEL", 0)) or None)
        sentry_sdk.init("http://key@127.0.0.1:1/1", transport=InMemory, integrations=[DramatiqIntegration(), logging])
        broker = make_broker()

        @dramatiq.actor(rate_limit="2/200ms", exception_threshold=5, exception_backoff=0)
        def job(number):
            if number in (3, 4) and once(f"refused {number}"):
                raise ConnectionError() if number == 3 else RetryAfter("10ms")
            record("run")
    """)
    for round, level in enumerate(("0", "40"), 1):
        for number in (3, 4):
            (workers.folder / f"refused {number}").unlink(missing_ok=True)
        group = workers.start(1, EVENT_LEVEL=level)
        workers.run("for number in range(10): job.send(number)")
        workers.wait_for("run", 10 * round)
        workers.stop(group)
        assert [each["error"] for each in workers.records("sentry")] == ["ConnectionError"] * round


@pytest.mark.parametrize("waiting", ["store", "broker"])
def test_messages_that_wait_stay_in_their_senders_trace(fleet, redis_server, waiting):
    source = """
        import sentry_sdk
        from sentry_sdk.integrations.dramatiq import DramatiqIntegration

        class Nowhere(sentry_sdk.transport.Transport):
            def capture_envelope(self, envelope):
                pass

        sentry_sdk.init("http://key@127.0.0.1:1/1", transport=Nowhere, integrations=[DramatiqIntegration()])
        broker = make_broker(limiters={"api": "20/200ms"})

        def trace():
            return sentry_sdk.get_traceparent().split("-")[0]

        @dramatiq.actor(max_retries=None, rate_limit="api",
                        rate_limit_release=lambda number: WAIT if number % 2 else "200ms")
        def job(number, sent_in):
            record("run", same=trace() == sent_in)
    """
    workers = fleet(source, DRAMATIQ_GUARDS_WAITING=waiting)
    workers.start(1)
    workers.run("Limiter('api').pause('1h')\nfor number in range(60): job.send(number, trace())")
    wait_until(lambda: len({each["message_id"] for each in workers.records("released")}) == 60, 60)
    if waiting == "broker":
        # They then come back from their safety copies.
        redis_server.client.eval("redis.call('DEL', unpack(redis.call('KEYS', '{dramatiq-guards}*')))", 0)
    else:
        workers.run("Control(broker).resume('api')")
    assert {run["same"] for run in workers.wait_for("run", 60)} == {True}
