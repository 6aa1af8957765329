"""An ordered lock beside a plain one, and beside a key that is stuck."""

import statistics
import tempfile
from contextlib import ExitStack

from support import wait_until
from support.fleet import Fleet
from support.servers import RedisServer

APP = """
    from dramatiq.brokers.redis import RedisBroker

    broker = RedisBroker(url=os.environ["TEST_BROKER_URL"])
    install(broker)
    dramatiq.set_broker(broker)

    @dramatiq.actor(overlap_key="{{key}}", overlap_ordered={is_ordered}, min_backoff=3_600_000)
    def deliver(key):
        if key == "dead":
            raise ConnectionError
        record("run")
"""


def messages_a_second(is_ordered, keys, behind_dead_key=0, count=2000):
    """The messages are sent before the workers start, and timed from the first run to the last."""
    with ExitStack() as cleanup:
        folder, redis = cleanup.enter_context(tempfile.TemporaryDirectory()), cleanup.enter_context(RedisServer())
        workers = cleanup.enter_context(Fleet(folder, APP.format(is_ordered=is_ordered), redis.url))
        workers.run(f"[deliver.send('dead') for _ in range({behind_dead_key})]")
        workers.run(f"[deliver.send(number % {keys}) for number in range({count})]")
        workers.start(wait=False)
        wait_until(lambda: len(workers.records("run")) >= count, 120, 0.5)
        times = [each["at"] for each in workers.records("run")]
        return count / (max(times) - min(times))


def report(show, rounds=3):
    loads = {
        "One key, a plain lock": (False, 1),
        "One key, ordered": (True, 1),
        "100 keys, a plain lock": (False, 100),
        "100 keys, ordered": (True, 100),
        "The same, while 10,000 wait behind a key that fails": (True, 100, 10_000),
    }
    samples = [[messages_a_second(*each) for each in loads.values()] for _ in range(rounds)]
    medians = map(statistics.median, zip(*samples, strict=True))
    rows = [(name, f"{median:,.0f}") for name, median in zip(loads, medians, strict=True)]
    show("Ordered locks", ("Load", "Messages a second"), rows)
