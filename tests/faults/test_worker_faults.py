"""Workers that are killed, frozen, interrupted and replaced."""

import signal
import time

import pytest
from support import most_at_once, most_in_window, numbers, wait_until

LEASE = 2

# The first message to start never ends, unless the test lets it.
STUCK_HOLDER = f"""
    broker = make_broker(lease="{LEASE}s")

    @dramatiq.actor(overlap_key=True, max_retries=1)
    def job(number):
        with span(number=number):
            while number == 0 and not Path("go").exists():
                time.sleep(0.02)
"""


def spans(runs):
    return [(run["start"], run["end"]) for run in runs]


def test_a_killed_holders_lock_passes_on_within_a_lease(fleet, redis_server):
    workers = fleet(STUCK_HOLDER)
    doomed = workers.start(1)
    workers.run("job.send(0)")
    workers.wait_for("start")
    workers.start(1)
    workers.run("for number in range(1, 6): job.send(number)")
    workers.wait_for("released", 5)
    # The broker has only the holder's message left.
    wait_until(lambda: redis_server.client.hlen("dramatiq:default.msgs") == 1)
    workers.kill(doomed)
    killed = time.monotonic()
    runs = workers.wait_for("run", 5)
    assert runs[0]["start"] - killed < LEASE + 2
    assert numbers(runs) == [1, 2, 3, 4, 5]


@pytest.mark.newest_only
def test_a_job_many_leases_long_keeps_its_lock(fleet):
    workers = fleet(STUCK_HOLDER.replace(f"{LEASE}s", "1s"))
    workers.start()
    workers.run("job.send(0)")
    workers.wait_for("start")
    workers.run("job.send(1)")
    time.sleep(4)
    workers.touch("go")
    assert most_at_once(spans(workers.wait_for("run", 2))) == 1
    assert workers.records("lease_lost") == []


@pytest.mark.newest_only
def test_a_worker_frozen_past_its_lease_keeps_its_lock_until_its_time_limit_and_then_reports_it(fleet):
    workers = fleet(STUCK_HOLDER.replace("max_retries=1", "max_retries=1, time_limit=6000"))
    frozen = workers.start(1)
    workers.run("job.send(0)")
    (first,) = workers.wait_for("start")
    workers.signal(frozen, signal.SIGSTOP)
    workers.start(1)
    workers.run("job.send(1)")
    assert workers.wait_for("run")[0]["start"] - first["start"] > 5.5
    workers.signal(frozen, signal.SIGCONT)
    workers.wait_for("lease_lost")
    wait_until(lambda: "Lease lost" in workers.log)
    assert len(workers.records("lease_lost")) == 1


@pytest.mark.newest_only
def test_a_killed_probe_is_replaced(fleet):
    workers = fleet(f"""
        broker = make_broker(lease="{LEASE}s")

        @dramatiq.actor(exception_threshold=1, exception_decay="2s", exception_backoff=0)
        def job(number):
            assert not once("failed")
            if once("probed"):
                record("probe")
                os.kill(os.getpid(), signal.SIGKILL)
            record("run", number=number)
    """)
    workers.start(1), workers.start(1)
    # One script sends them all, so that they are in line, and not in the worker that is about to die.
    workers.run("""
        job.send(0)
        while not Control(broker).count():
            time.sleep(0.01)
        for number in range(1, 5):
            job.send(number)
    """)
    (probe,) = workers.wait_for("probe")
    assert LEASE - 0.5 < workers.wait_for("run", 4)[0]["at"] - probe["at"] < LEASE + 2


@pytest.mark.parametrize("hook", ["before_process_message", "after_process_message", "before_ack"])
def test_a_worker_killed_at_each_step_of_a_taken_message(fleet, hook):
    workers = fleet(
        f"""
        class Dies(dramatiq.Middleware):
            def {hook}(self, broker, message, **outcome):
                if type(message).__name__ == "TakenMessage" and message.args[0] > 1 and once("died"):
                    record("died")
                    os.kill(os.getpid(), signal.SIGKILL)

        broker = make_broker([Dies()], lease="{LEASE}s")

        @dramatiq.actor(overlap_key=True, rate_limit="1/500ms", max_retries=1)
        def job(number):
            with span(number=number):
                pass
        """,
        TEST_REDELIVER="1",
    )
    workers.start(1), workers.start(1)
    workers.run("for number in range(6): job.send(number)")
    (died,) = workers.wait_for("died")
    wait_until(lambda: set(numbers(workers.records("run"))) == set(range(6)), 60)
    wait_until(lambda: workers.records("run")[-1]["start"] > died["at"])
    runs = workers.records("run")
    assert min(run["start"] for run in runs if run["start"] > died["at"]) - died["at"] < LEASE + 2
    assert most_in_window([run["start"] for run in runs], 0.5) == 1
    assert workers.records("dead") == []


def test_a_time_limit_in_the_actor_frees_the_lock_and_counts(fleet):
    workers = fleet("""
        broker = make_broker()

        @dramatiq.actor(overlap_key=True, exception_threshold=5, exception_backoff=0, time_limit=1000)
        def job():
            if once("slow"):
                for _ in range(3000):
                    time.sleep(0.01)
            with span():
                pass
    """)
    workers.start(1)
    workers.run("job.send()")
    assert workers.wait_for("run")[0]["attempt"] == 2
    assert len(workers.records("exception")) == 1


def test_a_shutdown_in_the_actor_frees_the_lock_for_the_next_worker(fleet):
    # For a second, a stopping worker's idle threads still take messages. The retry must come after that.
    workers = fleet(
        STUCK_HOLDER.replace("max_retries=1", "notify_shutdown=True, min_backoff=3000").replace(f"{LEASE}s", "1h")
    )
    old = workers.start(1)
    workers.run("job.send(0)")
    workers.wait_for("start")
    workers.run("job.send(1)")
    workers.wait_for("released")
    workers.stop(old)
    workers.touch("go")
    workers.start(1)
    assert numbers(workers.wait_for("run", 2)) == [0, 1]


def test_a_rolling_deploy_runs_each_message_once(fleet):
    source = """
        broker = make_broker()

        @dramatiq.actor(rate_limit="10/s", overlap_key=lambda number: number % 5, max_retries=1)
        def job(number):
            with span(number=number):
                time.sleep(0.02)
    """
    workers = fleet(source)
    old = workers.start(1)
    workers.run("for number in range(120): job.send(number)")
    workers.wait_for("run", 15)
    workers.deploy(source.replace("10/s", "20/s"))
    new = workers.start(1)
    workers.stop(old)
    workers.stop(new)
    workers.start(1)
    runs = workers.wait_for("run", 120)
    assert numbers(runs) == list(range(120))
    assert most_in_window([run["start"] for run in runs], 1) <= 20
    assert all(most_at_once(spans(run for run in runs if run["number"] % 5 == key)) == 1 for key in range(5))
    assert {run["attempt"] for run in runs} == {1, 2}


@pytest.mark.newest_only
def test_worker_clocks_a_minute_apart(fleet):
    workers = fleet(
        """
        import dramatiq.common

        real_time = time.time
        time.time = dramatiq.common.time = lambda: real_time() + float(os.environ["SKEW"])
        broker = make_broker()

        @dramatiq.actor(rate_limit="10/s", overlap_key=lambda number: number % 2, retry_until="50s")
        def job(number):
            with span(number=number):
                time.sleep(0.01)
        """,
        SKEW="0",
    )
    workers.start(1), workers.start(1, SKEW="60")
    runs = []
    # On a busy machine, one worker can be first for each of 50 messages.
    while len({run["pid"] for run in runs}) < 2:
        workers.run("for number in range(50): job.send(number)")
        runs = workers.wait_for("run", len(runs) + 50)
    assert most_in_window([run["start"] for run in runs], 1) <= 10
    assert most_at_once(spans(run for run in runs if run["number"] % 2)) == 1


@pytest.mark.parametrize("interrupt", ["TimeLimitExceeded", pytest.param("Shutdown", marks=pytest.mark.newest_only)])
def test_an_interrupt_at_every_line_of_the_guards_loses_nothing(fleet, redis_server, interrupt):
    """Message n is interrupted at the nth line that its delivery runs, here or in redis-py."""
    workers = fleet(f"""
        import sys
        from dramatiq_guards._store import scripts

        # A script is assembled once. An interrupt in that would have every later message start it again.
        for command in scripts.lua_files():
            scripts.script(command)

        class Interrupts(dramatiq.Middleware):
            def before_process_message(self, broker, message):
                left = message.args[0] // 2

                def trace(frame, event, argument):
                    nonlocal left
                    name = frame.f_code.co_filename
                    if frame.f_code.co_name == "emit_after":
                        sys.settrace(None)
                    elif "dramatiq_guards" in name or name.endswith("redis/connection.py"):
                        left -= event == "line"
                        if left < 0 and frame.f_code.co_name not in ("is_worth_logging", "__del__"):
                            record("interrupt")
                            raise dramatiq.middleware.{interrupt}
                        return trace

                if once(f"interrupted {{message.args[0]}}"):
                    sys.settrace(trace)

        broker = make_broker([Interrupts()], lease="1h")

        @dramatiq.actor(overlap_key=lambda number: number // 2, rate_limit="9999/s", exception_threshold=9999,
                        exception_backoff=0, max_backoff=10)
        def job(number):
            with span(number=number):
                time.sleep(0.01)
    """)
    count = 2400
    workers.start(1)
    workers.run(f"for number in range({count}): job.send(number)")
    wait_until(lambda: len(set(numbers(workers.records("run")))) == count, 120, 0.5)
    assert 500 < len(workers.records("interrupt")) < count, "the sweep must pass the end of a delivery"
    wait_until(lambda: not redis_server.client.keys("*state:lock:*"))
    assert workers.records("lease_lost") == []
    by_key = {}
    for run in workers.records("run"):
        by_key.setdefault(run["number"] // 2, []).append(run)
    assert {most_at_once(spans(runs)) for runs in by_key.values()} == {1}
