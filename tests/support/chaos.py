"""Messages under all four guards, and ordered ones, while workers and a persistent Redis are killed at random."""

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
#: One message in so many is ordered, on one of so many keys.
ORDERED_EVERY, ORDERED_KEYS = 10, 7

APP = """
    import random

    broker = make_broker(lease="5s", limiters={{"api": "{rate}/s"}})

    circuit = dict(exception_threshold=10, exception_decay="1s", exception_backoff="100ms", exception_report=False)

    @dramatiq.actor(queue_name="chaos", rate_limit="api", max_retries=50, unique_key=True,
                    overlap_key=lambda number: [f"{{count}} {{number % count}}" for count in {locks}],
                    wait_priority=lambda number: number % 3, **circuit)
    def job(number):
        with span(number=number):
            time.sleep(0.005)
            assert not (random.Random(number).random() < 0.01 and once(f"failed {{number}}"))

    ordered = dramatiq.actor(job.fn, actor_name="ordered", queue_name="chaos", rate_limit="api", max_retries=50,
                             overlap_key=lambda number: number % {keys}, overlap_ordered=True, **circuit)
"""


class Report(NamedTuple):
    messages: int
    worker_kills: int
    redis_kills: int
    lost: int
    windows_over_quota: int
    overlaps: int
    keys_out_of_order: int
    repeats: int
    #: A kill may cut off, in each process that it affects, two messages a thread.
    most_repeats: int


def run(messages, rate, seed, folder, rabbit=None):
    chance, kills = random.Random(seed), {"worker": 0, "redis": 0}
    with (
        RedisServer(durable=True) as redis,
        Fleet(
            folder,
            APP.format(rate=rate, locks=LOCK_COUNTS, keys=ORDERED_KEYS),
            (rabbit or redis).url,
            TEST_REDELIVER="1",
            DRAMATIQ_GUARDS_REDIS_URL=redis.url,
        ) as workers,
    ):

        def done():
            return len({each["number"] for each in workers.records("run")})

        workers.run(f"for n in range({messages}): (job if n % {ORDERED_EVERY} else ordered).send(n)\nbroker.close()")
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
            for count in LOCK_COUNTS if each["number"] % ORDERED_EVERY else [ORDERED_KEYS]:
                by_key[count, each["number"] % count].append((each["start"], each["end"]))
        starts = sorted(each["start"] for each in workers.records("start"))
        in_order = sorted(workers.records("start"), key=lambda each: each["start"])
        ordered = [each["number"] for each in in_order if each["number"] % ORDERED_EVERY == 0]
        of_each_key = [[number for number in ordered if number % ORDERED_KEYS == key] for key in range(ORDERED_KEYS)]
        return Report(
            messages=messages,
            worker_kills=kills["worker"],
            redis_kills=kills["redis"],
            lost=messages - done(),
            windows_over_quota=sum(last - first < 1 for first, last in zip(starts, starts[rate:], strict=False)),
            overlaps=sum(most_at_once(spans) > 1 for spans in by_key.values()),
            keys_out_of_order=sum(numbers != sorted(numbers) for numbers in of_each_key),
            repeats=len(runs) - done(),
            most_repeats=(kills["worker"] + 2 * kills["redis"]) * 2 * THREADS,
        )
