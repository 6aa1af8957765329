"""Backlogs on real workers: how much of a quota or a lock gets used, and at how many pickups a job."""

import statistics
import sys
import tempfile
from contextlib import ExitStack
from typing import NamedTuple

from support import most_at_once, most_in_window, wait_until
from support.fleet import Fleet
from support.servers import RabbitServer, RedisServer


class Load(NamedTuple):
    """With no ``count``, the jobs share one lock."""

    jobs: int
    count: int = 0
    seconds: int = 1
    work: float = 0

    def __str__(self):
        if self.count:
            return f"{self.jobs:,} jobs at {self.count}/{'s' if self.seconds == 1 else 'min'}"
        return f"{self.jobs} jobs of {self.work * 1000:.0f} ms on one key"


GUARDS = """
    make_broker()
    guard = {"rate_limit": f"{COUNT}/{SECONDS}s"} if COUNT else {"overlap_key": True}
    job = dramatiq.actor(work, actor_name="job", max_retries=1, **guard)
"""

DRAMATIQ = """
    from dramatiq.rate_limits import ConcurrentRateLimiter, WindowRateLimiter
    from dramatiq.rate_limits.backends import RedisBackend

    backend = RedisBackend(client=plain_broker().client)
    limiter = ConcurrentRateLimiter(backend, "key", limit=1)
    if COUNT:
        limiter = WindowRateLimiter(backend, "key", limit=COUNT, window=SECONDS)

    @dramatiq.actor(max_retries=20, min_backoff=100, max_backoff=1000)
    def job(number):
        with limiter.acquire():
            work(number)
"""

LIMITS = """
    import limits

    plain_broker()
    window = limits.strategies.MovingWindowRateLimiter(limits.storage.RedisStorage(os.environ["TEST_BROKER_URL"]))
    item = limits.RateLimitItemPerSecond(COUNT, SECONDS)

    @dramatiq.actor(max_retries=20)
    def job(number):
        if not window.hit(item, "key"):
            reset = window.get_window_stats(item, "key").reset_time
            raise dramatiq.Retry(delay=max(1, int((reset - time.time()) * 1000)))
        work(number)
"""

DOCKET = """
    import asyncio
    from datetime import timedelta
    from docket import ConcurrencyLimit, Docket, RateLimit, Worker

    limit = RateLimit(COUNT, per=timedelta(seconds=SECONDS)) if COUNT else ConcurrencyLimit(max_concurrent=1)

    async def job(number, limit=limit):
        start = time.monotonic()
        await asyncio.sleep(WORK)
        record("run", start=start, end=time.monotonic(), number=number)

    class CountingWorker(Worker):
        async def _execute(self, *arguments):
            record("pickup")
            await super()._execute(*arguments)

    async def serve():
        often = timedelta(milliseconds=25)
        async with (
            Docket(url=os.environ["TEST_BROKER_URL"]) as docket,
            CountingWorker(docket, concurrency=16, minimum_check_interval=often, scheduling_resolution=often) as worker,
        ):
            docket.register(job)
            record("boot")
            await worker.run_forever()

    async def send():
        async with Docket(url=os.environ["TEST_BROKER_URL"]) as docket:
            for number in range(JOBS):
                await docket.add(job)(number)
"""

COMMON = """
    from support.app import plain_broker

    JOBS, COUNT, SECONDS, WORK = {load.jobs}, {load.count}, {load.seconds}, {load.work}

    def work(number):
        start = time.monotonic()
        time.sleep(WORK)
        record("run", start=start, end=time.monotonic(), number=number)
"""

OURS, IN_BROKER, ON_RABBIT, EIGHT = (
    "Guards",
    "Guards, waiting in Redis's queue",
    "Guards on RabbitMQ",
    "Guards, 8 processes",
)
PEERS = {"Dramatiq's limiter": DRAMATIQ, "limits + Retry": LIMITS, "docket": DOCKET}

RUNS = {
    Load(600, 20): [OURS, *PEERS, IN_BROKER, ON_RABBIT],
    Load(30, 1): [OURS],
    Load(4000, 200): [OURS, EIGHT],
    Load(200, 100, 60): [OURS],
    Load(300, work=0.02): [OURS, "Dramatiq's limiter", "docket", IN_BROKER, ON_RABBIT],
    Load(100, work=0.1): [OURS, "Dramatiq's limiter", "docket"],
}


class Result(NamedTuple):
    used: float
    used_in_second_half: float
    pickups: float
    dead: int
    #: The most starts in a window, or the most holders at once.
    peak: int


def measure(load, name):
    with ExitStack() as cleanup:
        folder, redis = cleanup.enter_context(tempfile.TemporaryDirectory()), cleanup.enter_context(RedisServer())
        url = cleanup.enter_context(RabbitServer()).url if name == ON_RABBIT else redis.url
        variables = {"DRAMATIQ_GUARDS_REDIS_URL": redis.url} if name == ON_RABBIT else {}
        variables |= {"DRAMATIQ_GUARDS_WAITING": "broker"} if name == IN_BROKER else {}
        source = COMMON.format(load=load) + PEERS.get(name, GUARDS)
        workers = cleanup.enter_context(Fleet(folder, source, url, **variables))
        if name == "docket":
            workers.start(1, command=("-c", "from app import *; asyncio.run(serve())"))
            workers.run("asyncio.run(send())")
        else:
            workers.start(8 if name == EIGHT else 2)
            workers.run("for number in range(JOBS): job.send(number)\ndramatiq.get_broker().close()")
        wait_until(lambda: len(workers.records("run")) + len(workers.records("dead")) >= load.jobs, 600, 0.5)
        runs = sorted(workers.records("run"), key=lambda run: run["start"])
        starts, spans = [run["start"] for run in runs], [(run["start"], run["end"]) for run in runs]
        return Result(
            used=share_used(load, spans),
            used_in_second_half=share_used(load, spans[len(spans) // 2 - load.count :]),
            pickups=len(workers.records("pickup")) / load.jobs,
            dead=len(workers.records("dead")),
            peak=most_in_window(starts, load.seconds) if load.count else most_at_once(spans),
        )


def share_used(load, spans):
    if not load.count:
        return sum(end - start for start, end in spans) / (spans[-1][1] - spans[0][0])
    # From the first window's starts to the last window's, so that the opening burst counts for nothing.
    first, last = (statistics.mean(start for start, _ in part) for part in (spans[: load.count], spans[-load.count :]))
    return (len(spans) / load.count - 1) * load.seconds / (last - first)


def typical(results):
    """The median of each figure, but the worst peak."""
    medians = Result(*(statistics.median(column) for column in zip(*results, strict=True)))
    return medians._replace(peak=max(result.peak for result in results))


def report(show, rounds):
    results = {(load, name): [] for load, names in RUNS.items() for name in names}
    for _ in range(rounds):
        for (load, name), each in results.items():
            each.append(measure(load, name))
            print(f"{load}, {name}: {each[-1]}", file=sys.stderr)
    results = {run: typical(each) for run, each in results.items()}
    rows = [
        (str(load), name, f"{used:.1%}", f"{later:.1%}", f"{pickups:.2f}", f"{dead:.0f}", str(peak))
        for (load, name), (used, later, pickups, dead, peak) in results.items()
    ]
    show("Backlogs", ("Load", "Limiter", "Used", "In second half", "Pickups a job", "Dead-lettered", "Peak"), rows)
    return results
