"""Backlogs on real workers: how much of a quota or a lock gets used, on an idle queue and on one that is behind."""

import statistics
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack
from typing import NamedTuple

from support import most_at_once, most_in_window
from support.fleet import Fleet
from support.servers import RabbitServer, RedisServer

PROCESSES, THREADS = 2, 8
FILLER_SECONDS = 0.1
#: Each run is measured for this long, from a second after the last message was sent.
SECONDS = 6


class Load(NamedTuple):
    """Jobs under a limit of ``count`` a second, or with none, jobs of ``work`` seconds on one lock."""

    count: int = 0
    work: float = 0
    #: How many seconds of unguarded jobs the queue holds. Each of those sends itself again.
    behind: int = 0

    def __str__(self):
        guard = f"{self.count}/s" if self.count else f"lock, {self.work * 1000:.0f} ms jobs"
        return f"{guard}, {self.behind} s behind" if self.behind else guard

    @property
    def jobs(self):
        """Enough to last through the sending and the measuring."""
        return round((SECONDS + 6) * (self.count or 1 / self.work)) if self.count or self.work else 0


GUARDS = """
    make_broker()
    guard = {"rate_limit": f"{COUNT}/{PERIOD}s"} if COUNT else {"overlap_key": True}
    job = dramatiq.actor(work, actor_name="job", queue_name=QUEUE, max_retries=1, **guard)
"""

DRAMATIQ = """
    from dramatiq.rate_limits import ConcurrentRateLimiter, WindowRateLimiter
    from dramatiq.rate_limits.backends import RedisBackend

    backend = RedisBackend(client=plain_broker().client)
    limiter = ConcurrentRateLimiter(backend, "key", limit=1)
    if COUNT:
        limiter = WindowRateLimiter(backend, "key", limit=COUNT, window=PERIOD)

    @dramatiq.actor(queue_name=QUEUE, max_retries=20, min_backoff=100, max_backoff=1000)
    def job(number):
        with limiter.acquire():
            work(number)
"""

LIMITS = """
    import limits

    plain_broker()
    window = limits.strategies.MovingWindowRateLimiter(limits.storage.RedisStorage(os.environ["TEST_BROKER_URL"]))
    item = limits.RateLimitItemPerSecond(COUNT, PERIOD)

    @dramatiq.actor(queue_name=QUEUE, max_retries=20)
    def job(number):
        if not window.hit(item, "key"):
            reset = window.get_window_stats(item, "key").reset_time
            raise dramatiq.Retry(delay=max(1, int((reset - time.time()) * 1000)))
        work(number)
"""

DOCKET = """
    import asyncio
    from datetime import timedelta
    from docket import ConcurrencyLimit, CurrentDocket, Docket, RateLimit, Worker

    limit = RateLimit(COUNT, per=timedelta(seconds=PERIOD)) if COUNT else ConcurrencyLimit(max_concurrent=1)

    async def job(number, limit=limit):
        start = time.monotonic()
        await asyncio.sleep(WORK)
        record("run", start=start, end=time.monotonic(), number=number)

    async def filler(docket=CurrentDocket()):
        await asyncio.sleep(FILLER_SECONDS)
        record("filler")
        await docket.add(filler)()

    class CountingWorker(Worker):
        async def _execute(self, execution, *rest):
            record("pickup", actor=execution.function.__name__)
            await super()._execute(execution, *rest)

    async def serve():
        often = timedelta(milliseconds=25)
        async with (
            Docket(url=os.environ["TEST_BROKER_URL"]) as docket,
            CountingWorker(docket, concurrency=16, minimum_check_interval=often, scheduling_resolution=often) as worker,
        ):
            docket.register(job)
            docket.register(filler)
            Writer().before_worker_boot(None, None)
            record("boot")
            await worker.run_forever()

    async def send():
        async with Docket(url=os.environ["TEST_BROKER_URL"]) as docket:
            for number in range(JOBS):
                await docket.add(job)(number)
            for _ in range(FILLERS):
                await docket.add(filler)()
"""

COMMON = """
    import collections, threading
    import support.app
    from support.app import plain_broker

    JOBS, COUNT, PERIOD, WORK, QUEUE = {load.jobs}, {load.count}, 1, {load.work}, {queue!r}
    FILLERS, FILLER_SECONDS = {fillers}, {filler_seconds}

    # Writing a record would take longer than passing a lock on, so records are written in the background.
    unwritten, write = collections.deque(), support.app.record

    def record(what, **fields):
        unwritten.append((what, {{**fields, "at": time.monotonic()}}))

    def write_records():
        while True:
            time.sleep(0.25)
            while unwritten:
                what, fields = unwritten.popleft()
                write(what, **fields)

    class Writer(dramatiq.Middleware):
        def before_worker_boot(self, broker, worker):
            threading.Thread(target=write_records, daemon=True).start()

    support.app.record = record

    def work(number):
        start = time.monotonic()
        time.sleep(WORK)
        record("run", start=start, end=time.monotonic(), number=number)
"""

FILLER = """
    dramatiq.get_broker().add_middleware(Writer())

    @dramatiq.actor(queue_name=QUEUE)
    def filler():
        time.sleep(FILLER_SECONDS)
        record("filler")
        filler.send()

    def send():
        for number in range(JOBS):
            job.send(number)
        for _ in range(FILLERS):
            filler.send()
        dramatiq.get_broker().close()
"""

OURS = "Guards"
PEERS = {"Dramatiq's limiter": DRAMATIQ, "limits + Retry": LIMITS, "docket": DOCKET}
REDIS, RABBITMQ = "Redis", "RabbitMQ"

LOADS = [
    Load(work=0.02),
    Load(work=0.002),
    Load(work=0.05, behind=3),
    Load(work=0.05, behind=60),
    Load(20),
    Load(20, behind=3),
    Load(20, behind=60),
    Load(200),
]


def contenders(load):
    yield from ((OURS, broker) for broker in (REDIS, RABBITMQ))
    peers = [name for name in PEERS if load.count or name != "limits + Retry"]
    # The harder loads have only the peer that retries in the actor.
    is_hard = load.behind > 3 or load.count > 20 or 0 < load.work < 0.01
    yield from ((name, REDIS) for name in (peers[-2:-1] if is_hard else peers))


class Result(NamedTuple):
    used: float
    #: Up to the end of the run, for each job that was sent.
    pickups: float
    dead: int
    #: The most starts in a window, or the most holders at once.
    peak: int
    #: Unguarded jobs a second.
    fillers: float


def measure(load, name, rabbit=None, release=None):
    with ExitStack() as cleanup:
        folder, redis = cleanup.enter_context(tempfile.TemporaryDirectory()), cleanup.enter_context(RedisServer())
        fillers = round(load.behind * PROCESSES * THREADS / FILLER_SECONDS)
        source = COMMON.format(load=load, queue=f"q{uuid.uuid4().hex}", fillers=fillers, filler_seconds=FILLER_SECONDS)
        source += PEERS.get(name, GUARDS) + FILLER * (name != "docket")
        url = rabbit.url if rabbit else redis.url
        workers = cleanup.enter_context(Fleet(folder, source, url, DRAMATIQ_GUARDS_REDIS_URL=redis.url))
        if release:
            workers.environment |= workers.on_release(release)
        if name == "docket":
            workers.start(1, command=("-c", "from app import *; asyncio.run(serve())"))
            workers.run("asyncio.run(send())")
        else:
            workers.start(PROCESSES, THREADS)
            workers.run("send()")
        began = time.monotonic() + 1
        time.sleep(SECONDS + 1.5)
        spans = sorted((run["start"], run["end"]) for run in workers.records("run"))
        pickups = [each for each in workers.records("pickup") if each["actor"] == "job"]
        assert pickups or not load.jobs, f"{name} picked nothing up:\n{workers.log}"
        return Result(
            used=share_used(load, [span for span in spans if began <= span[0] < began + SECONDS], began + SECONDS),
            pickups=len(pickups) / max(load.jobs, 1),
            dead=len(workers.records("dead")),
            peak=most_in_window([start for start, _ in spans], 1) if load.count else most_at_once(spans),
            fillers=sum(began <= each["at"] < began + SECONDS for each in workers.records("filler")) / SECONDS,
        )


def share_used(load, spans, ended):
    if not load.count:
        return sum(min(end, ended) - start for start, end in spans) / SECONDS
    starts = [start for start, _ in spans]
    if len(starts) < 0.8 * load.count * SECONDS:
        return len(starts) / load.count / SECONDS
    # A window frees its starts in a burst, so a count would be off by up to a tenth. This compares each start
    # with the one a full quota earlier.
    return 1 / statistics.mean(late - early for early, late in zip(starts, starts[load.count :], strict=False))


def typical(results):
    """The median of each figure, but the worst peak."""
    medians = Result(*(statistics.median(column) for column in zip(*results, strict=True)))
    return medians._replace(peak=max(result.peak for result in results))


def report(show, rounds):
    results = {(load, *contender): [] for load in LOADS for contender in contenders(load)}
    # The unguarded jobs' own throughput, with no guarded job beside them.
    results |= {(Load(behind=3), OURS, broker): [] for broker in (REDIS, RABBITMQ)}
    with RabbitServer() as rabbit:
        for _ in range(rounds):
            for (load, name, broker), each in results.items():
                each.append(measure(load, name, rabbit if broker == RABBITMQ else None))
                print(f"{load}, {name}, {broker}: {each[-1]}", file=sys.stderr)
    results = {run: typical(each) for run, each in results.items()}
    rows = []
    for (load, name, broker), (used, pickups, dead, peak, fillers) in results.items():
        kept = f"{fillers / results[Load(behind=3), OURS, broker].fillers:.0%}" if load.behind else ""
        if load.jobs:
            rows.append((str(load), name, broker, f"{used:.1%}", f"{pickups:.1f}", f"{dead:.0f}", str(peak), kept))
    show("Backlogs", ("Load", "Limiter", "Broker", "Used", "Pickups a job", "Dead", "Peak", "Unguarded jobs"), rows)
    return results
