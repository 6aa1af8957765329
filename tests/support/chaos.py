"""Messages under all four guards, while workers and a persistent Redis are killed at random."""

import random
import time
from collections import defaultdict
from typing import NamedTuple

from . import most_at_once, wait_until
from .fleet import Fleet
from .servers import RedisServer

THREADS = 8
#: A message takes one lock from each of these sets.
LOCK_COUNTS = (200, 77)

APP = """
    import random

    broker = make_broker(lease="5s", limiters={{"api": "{rate}/s"}})

    @dramatiq.actor(queue_name="chaos", rate_limit="api", max_retries=50, unique_key=True,
                    overlap_key=lambda number: [f"{{count}} {{number % count}}" for count in {locks}],
                    wait_priority=lambda number: number % 3,
                    exception_threshold=10, exception_decay="1s", exception_backoff="100ms", exception_report=False)
    def job(number):
        with span(number=number):
            time.sleep(0.005)
            assert not (random.Random(number).random() < 0.01 and once(f"failed {{number}}"))
"""


class Report(NamedTuple):
    messages: int
    worker_kills: int
    redis_kills: int
    lost: int
    windows_over_quota: int
    overlaps: int
    repeats: int
    #: A kill may cut off, in each process that it affects, two messages a thread.
    most_repeats: int


def run(messages, rate, seed, folder, rabbit=None):
    chance, kills = random.Random(seed), {"worker": 0, "redis": 0}
    with (
        RedisServer(durable=True) as redis,
        Fleet(
            folder,
            APP.format(rate=rate, locks=LOCK_COUNTS),
            (rabbit or redis).url,
            TEST_REDELIVER="1",
            DRAMATIQ_GUARDS_REDIS_URL=redis.url,
        ) as workers,
    ):

        def done():
            return len({each["number"] for each in workers.records("run")})

        workers.run(f"for number in range({messages}): job.send(number)\nbroker.close()")
        groups, victims = [workers.start(1, THREADS) for _ in range(2)], []
        give_up = time.monotonic() + 60 + 5 * messages / rate
        while done() < messages and time.monotonic() < give_up:
            time.sleep(chance.uniform(1, 5))
            victims = victims or chance.sample(["worker", "worker", "redis"], 3)
            kills[victim := victims.pop()] += 1
            if victim == "redis":
                redis.kill()
                time.sleep(chance.uniform(0, 1))
                redis.start()
            else:
                # The oldest, because Dramatiq returns a fetch whose reply was lost only when its worker ends.
                workers.kill(groups.pop(0))
                groups.append(workers.start(1, THREADS))
        wait_until(lambda: not redis.client.exists("{dramatiq-guards}:v3:waiters") or done() < messages, 60)

        runs, by_key = workers.records("run"), defaultdict(list)
        for each in runs:
            for count in LOCK_COUNTS:
                by_key[count, each["number"] % count].append((each["start"], each["end"]))
        starts = sorted(each["start"] for each in workers.records("start"))
        return Report(
            messages=messages,
            worker_kills=kills["worker"],
            redis_kills=kills["redis"],
            lost=messages - done(),
            windows_over_quota=sum(last - first < 1 for first, last in zip(starts, starts[rate:], strict=False)),
            overlaps=sum(most_at_once(spans) > 1 for spans in by_key.values()),
            repeats=len(runs) - done(),
            most_repeats=(kills["worker"] + 2 * kills["redis"]) * 2 * THREADS,
        )
