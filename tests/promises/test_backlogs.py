"""Backlogs on 2 processes of 8 threads, with one retry allowed."""

from itertools import pairwise

import pytest
from support import most_at_once, most_in_window

pytestmark = pytest.mark.newest_only


def app(options, work=""):
    return f"""
        broker = make_broker()

        @dramatiq.actor({options})
        def job(number):
            with span(number=number):
                {work or "pass"}
    """


def test_200_jobs_at_20_a_second(fleet):
    workers = fleet(app('rate_limit="20/s", max_retries=1'))
    workers.start()
    workers.run("for number in range(200): job.send(number)")
    runs = workers.wait_for("run", 200, timeout=120)
    assert sorted(run["number"] for run in runs) == list(range(200))
    assert workers.records("dead") == []
    assert most_in_window([run["start"] for run in runs], 1) == 20
    assert len(workers.records("pickup")) <= 2.05 * 200
    assert "WARNING" not in workers.log


def test_300_jobs_on_one_key(fleet):
    workers = fleet(app("overlap_key=True, max_retries=1", "time.sleep(0.02)"))
    workers.start()
    workers.run("for number in range(300): job.send(number)")
    runs = workers.wait_for("run", 300)
    assert sorted(run["number"] for run in runs) == list(range(300))
    assert most_at_once([(run["start"], run["end"]) for run in runs]) == 1
    assert len(workers.records("pickup")) <= 2.05 * 300


def test_120_jobs_against_a_service_that_is_down(fleet):
    options = 'exception_threshold=5, exception_decay="1s", exception_backoff="100ms", max_retries=5'
    workers = fleet(app(options, 'assert Path("service is up").exists()'))
    workers.start()
    workers.run("for number in range(120): job.send(number)")
    opened = workers.wait_for("circuit_opened", 5)[0]["at"]
    probes = sorted(each["start"] for each in workers.records("start") if each["start"] > opened + 0.5)
    workers.touch("service is up")
    assert len(probes) >= 4 and all(later - earlier >= 1 for earlier, later in pairwise(probes))
    runs = workers.wait_for("run", 120)
    assert sorted(run["number"] for run in runs) == list(range(120))
    # After its backoff, a message that failed may be picked up once more to join the line. That is no release.
    assert len(workers.records("pickup")) <= 120 + len(workers.records("released")) + len(workers.records("exception"))
    assert (workers.records("dead"), len(workers.records("circuit_closed"))) == ([], 1)
