"""The time that a guard adds to a message that is not blocked, beside the peers'."""

import importlib
import operator
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import dramatiq
import limits
import pybreaker
import redis
from dramatiq import MessageProxy
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import AsyncIO
from dramatiq.rate_limits import ConcurrentRateLimiter, WindowRateLimiter
from dramatiq.rate_limits.backends import RedisBackend
from support import released
from support.servers import RedisServer

from dramatiq_guards import Limit, install, settle

MANY = 1_000_000
RATE, LOCK, CIRCUIT = {"rate_limit": f"{MANY}/min"}, {"overlap_key": "{key}"}, {"exception_threshold": 5}

OURS = {
    "all three": RATE | LOCK | CIRCUIT,
    "rate_limit": RATE,
    "rate_limit, 1,000,000/day": {"rate_limit": f"{MANY}/day"},
    "rate_limit, 50,000/s": {"rate_limit": "50000/s"},
    "overlap_key": LOCK,
    "circuit": CIRCUIT,
    "no guard": {},
    "by key": {"rate_limit": Limit(f"{MANY}/min", by="{key}")},
    "callable limit": {"rate_limit": lambda key: Limit(f"{MANY}/min", by="{key}")},
    "three limits": {"rate_limit": [Limit(f"{MANY}/min; {MANY}/day"), Limit(f"{MANY}/min", by="{key}")]},
    "bucket": {"rate_limit": Limit(f"{MANY}/min", burst=MANY)},
    "cost and settle": {"rate_limit": Limit(f"{100 * MANY}/min", cost=lambda key: 10)},
    "per-message limit": {},
    "all three, 100 KB": RATE | LOCK | CIRCUIT,
    "all three, async": RATE | LOCK | CIRCUIT,
}

#: Our row, the peer that it is held against, and the target for peer / ours.
COMPARISONS = [
    ("all three", "limits + Lock + pybreaker", 2),
    ("all three", "Dramatiq's limiters + pybreaker", None),
    ("all three", "all three, the last release", 1),
    ("rate_limit", "rate_limit, the last release", 1),
    ("overlap_key", "overlap_key, the last release", 1),
    ("circuit", "circuit, the last release", 1),
    ("rate_limit", "limits", 0.83),
    ("rate_limit", "Dramatiq's WindowRateLimiter", None),
    ("overlap_key", "redis-py's Lock", 0.8),
    ("overlap_key", "Dramatiq's ConcurrentRateLimiter", None),
    ("circuit", "pybreaker", 1),
]


def peers(url):
    client, backend = redis.Redis.from_url(url), RedisBackend(url=url)
    window, item = (
        limits.strategies.MovingWindowRateLimiter(limits.storage.RedisStorage(url)),
        limits.parse(f"{MANY}/minute"),
    )
    breaker = pybreaker.CircuitBreaker(state_storage=pybreaker.CircuitRedisStorage(pybreaker.STATE_CLOSED, client))
    dramatiq_window = WindowRateLimiter(backend, "window", limit=MANY, window=60)

    def nothing():
        pass

    def limited(key, then=nothing):
        assert window.hit(item, "api")
        then()

    def locked(key, then=nothing):
        with client.lock(f"lock:{key}", timeout=30, blocking=False):
            then()

    def windowed(key, then=nothing):
        with dramatiq_window.acquire():
            then()

    def concurrent(key, then=nothing):
        with ConcurrentRateLimiter(backend, f"mutex:{key}", limit=1).acquire():
            then()

    def broken(key=None):
        breaker.call(nothing)

    return {
        "limits": limited,
        "redis-py's Lock": locked,
        "pybreaker": broken,
        "limits + Lock + pybreaker": lambda key: limited(key, lambda: locked(key, broken)),
        "Dramatiq's WindowRateLimiter": windowed,
        "Dramatiq's ConcurrentRateLimiter": concurrent,
        "Dramatiq's limiters + pybreaker": lambda key: windowed(key, lambda: concurrent(key, broken)),
    }


def released_package(folder):
    """The last release, under another name, so that both can run in one process."""
    (released.unpack(released.FORMAT_2, folder) / "dramatiq_guards").rename(Path(folder, "released_guards"))
    sys.path.append(folder)
    return importlib.import_module("released_guards")


def microseconds_a_message(actor, count, size=0, **options):
    """Takes messages through the hooks and the actor as a worker thread does, with no queue to blur it."""
    broker, padding = actor.broker, {"padding": "x" * size} if size else {}
    messages = [
        MessageProxy(actor.message_with_options(args=(n % 50,), kwargs=padding, redis_message_id=f"{n:036}", **options))
        for n in range(count)
    ]
    began = time.perf_counter()
    for message in messages:
        broker.emit_before("process_message", message)
        broker.emit_after("process_message", message, result=actor(*message.args, **message.kwargs))
        broker.emit_before("ack", message)
        broker.emit_after("ack", message)
    return (time.perf_counter() - began) / count * 1e6


def body_for(name):
    def plain(key, padding=None):
        pass

    def settling(key):
        settle(5)

    async def coroutine(key):
        pass

    return coroutine if "async" in name else settling if "settle" in name else plain


class Cost(NamedTuple):
    microseconds: float
    store_cpu: float
    round_trips: float


def sample(server, actor, count):
    def counters():
        return server.cpu_seconds() * 1e6, server.client.info("stats")["total_reads_processed"]

    name, before = actor.actor_name, counters()
    extra = {"size": 100_000} if "KB" in name else RATE if "per-message" in name else {}
    took = microseconds_a_message(actor, count, **extra)
    return Cost(took, *((late - early) / count for early, late in zip(before, counters(), strict=True)))


def measure(rounds=40, count=150):
    """Each contender's median cost a message, less that of an actor on a broker with no guards."""
    with RedisServer() as server, ExitStack() as cleanup:
        bare, guarded, old = StubBroker(), StubBroker(), StubBroker()
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        released_package(folder).install(old, url=server.url, prefix="old")
        install(guarded, url=server.url)
        # A process has one event loop, which serves both brokers.
        guarded.add_middleware(AsyncIO())
        for broker in (bare, old):
            broker.add_middleware(type("InPlaceOfAsyncIO", (dramatiq.Middleware,), {})())
        for broker in (bare, guarded, old):
            (worker := dramatiq.Worker(broker, worker_threads=1, worker_timeout=500)).start()
            cleanup.callback(worker.stop)

        def actor(name, function, broker=bare, **options):
            return dramatiq.actor(function, actor_name=name, broker=broker, **options)

        baselines = {name: actor(name, body_for(name)) for name in ("plain", "async")}
        actors = {name: actor(name, body_for(name), guarded, **options) for name, options in OURS.items()}
        for name in ("all three", "rate_limit", "overlap_key", "circuit"):
            actors[f"{name}, the last release"] = actor(f"{name}, the last release", body_for(name), old, **OURS[name])
        actors |= {name: actor(name, function) for name, function in peers(server.url).items()}
        samples, chance = {name: [] for name in actors}, random.Random(0)
        for _ in range(rounds):
            for name in chance.sample(list(samples), len(samples)):
                # Right beside each sample, because a shared machine changes speed from moment to moment.
                baseline = sample(server, baselines["async" if "async" in name else "plain"], count)
                samples[name].append(map(operator.sub, sample(server, actors[name], count), baseline))
    return {name: Cost(*map(statistics.median, zip(*each, strict=True))) for name, each in samples.items()}


def report(show):
    costs, rows = measure(), []
    for ours, peer, target in COMPARISONS:
        mine, theirs = costs[ours].microseconds, costs[peer].microseconds
        verdict = "" if target is None else f"{target}x, {'met' if theirs / mine >= target else 'missed'}"
        rows.append((ours, f"{mine:.0f}", peer, f"{theirs:.0f}", f"{theirs / mine:.2f}x", verdict))
    show("Time added to a message", ("Guards", "µs", "Peer", "µs", "Peer / guards", "Target"), rows)
    rows = [(name, *(str(round(figure)) for figure in costs[name])) for name in OURS]
    show("Each kind of guard", ("Guards", "µs added", "Store's CPU, µs", "Round trips"), rows)
    return costs
