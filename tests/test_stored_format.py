"""What a released version stored still opens. A file in stored/ is never edited: a new format adds one."""

import json
from pathlib import Path

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import CurrentMessage
from support import wait_until

from dramatiq_guards import Limit


def declare(ran, failing=False):
    def actor(name, **options):
        def run(number, key=None):
            assert not (failing and name == "flaky")
            message = CurrentMessage.get_current_message()
            ran.append((name, number, message and message.options["attempts"]))

        return dramatiq.actor(run, actor_name=name, **options)

    return {
        "hourly": actor("hourly", rate_limit=Limit("2/hour", cost=lambda number: 2 if number == 0 else 1)),
        "rare": actor("rare", rate_limit="1/3600 days"),
        "locked": actor("locked", overlap_key="{key}"),
        "flaky": actor("flaky", exception_threshold=1),
    }


def test_format_1(on_redis, redis_server):
    """The file holds a store of June 2026, with messages in each kind of line and one asleep after an exception."""
    for line in (Path(__file__).parent / "stored" / "format-1.jsonl").read_text().splitlines():
        redis_server.client.execute_command(*json.loads(line))
    app, ran = on_redis(), []
    declare(ran)
    waiting = {row.key: row.waiting for row in app.control.status(blocked=True)}
    assert waiting == {"@hourly": 2, "@rare": 1, "@locked:a": 3, "@flaky": 2}
    app.work()
    wait_until(lambda: len(ran) == 7 and app.control.count() == 1)
    assert [number for name, number, _ in ran if name == "locked"] == [0, 1, 2]
    assert sorted(run[:2] for run in ran if run[0] != "locked") == [
        ("flaky", 0),
        ("flaky", 1),
        ("hourly", 1),
        ("hourly", 2),
    ]
    assert {attempt for name, _, attempt in ran if name != "flaky"} == {2}
    (rare,) = app.control.status(blocked=True)
    assert (rare.key, rare.quotas[0].used) == ("@rare", 1)


def test_format_1_of_a_message_that_waits_in_the_broker(on_redis, redis_server):
    app, ran = on_redis(waiting="broker"), []
    note = {"v": 1, "id": "AAAAAAAAAAAAAA", "ticket": 4458240000001, "free": 1, "error": "OSError: down"}
    message = declare(ran)["hourly"].message_with_options(args=(1,), attempts=4, guards=note)
    # The guards would take it for one that the user's code enqueues again.
    RedisBroker(url=redis_server.url, middleware=[]).enqueue(message)
    app.work()
    assert wait_until(lambda: ran) == [("hourly", 1, 4)]
