"""What a line costs and how much of a limit it uses, in turns with the last release."""

import statistics
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager

import backlogs
import psutil
from backlogs import Load, share_used
from dramatiq import Message
from support import released, wait_until
from support.fleet import Fleet
from support.proxy import Proxy
from support.servers import RabbitServer, RedisServer

APP = """
    import threading
    from dramatiq.brokers.redis import RedisBroker

    starts = []

    class Report(dramatiq.Middleware):
        def after_worker_boot(self, broker, worker):
            threading.Thread(target=report, daemon=True).start()
            record("boot")

    def report():
        while True:
            time.sleep(0.2)
            if count := len(starts):
                record("starts", times=starts[:count])
                del starts[:count]

    def work():
        starts.append(time.monotonic())

    broker = RedisBroker(url=os.environ["TEST_BROKER_URL"], middleware=[Report(), dramatiq.middleware.Retries()])
    install(broker, waiting="store", limiters={{"api": "{rate}/s"}})
    dramatiq.set_broker(broker)
    dramatiq.actor(work, actor_name="plain")
    for number in range({actors}):
        dramatiq.actor(work, actor_name=f"job{{number}}", rate_limit="api", exception_threshold={threshold})
"""


class Deployment:
    """Workers with a store apart from the broker, so that its work can be told apart."""

    def __init__(self, workers, queue, store):
        self.workers, self.queue, self.store = workers, queue.client, store
        self.processes = [psutil.Process(each["pid"]) for each in workers.records("boot")]

    def send_at_once(self, actors):
        """Returns the seconds until the workers have emptied the queue, and the size of a message."""
        ids = {str(uuid.uuid4()): name for name in actors}
        messages = {id: Message("default", name, (), {}, {"redis_message_id": id}).encode() for id, name in ids.items()}
        self.queue.hset("dramatiq:default.msgs", mapping=messages)
        self.queue.rpush("dramatiq:default", *ids)
        wait_until(lambda: self.queue.llen("dramatiq:default") < len(ids), interval=0.002)
        began = time.monotonic()
        wait_until(lambda: not self.queue.exists("dramatiq:default.msgs"), 300)
        return time.monotonic() - began, len(messages.popitem()[1])

    def starts(self):
        return sorted(at for each in self.workers.records("starts") for at in each["times"])

    def cpu(self):
        return self.store.cpu_seconds(), sum(sum(each.cpu_times()[:2]) for each in self.processes)


@contextmanager
def deployment(release, rate, *, actors=1, threshold=None, processes=2, threads=8, round_trip=0):
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        queue, store = cleanup.enter_context(RedisServer()), cleanup.enter_context(RedisServer())
        url = store.url
        if round_trip:
            proxy = cleanup.enter_context(Proxy(store.port))
            url, proxy.delay_of_reply = proxy.url, lambda reply: round_trip
        variables = {
            "DRAMATIQ_GUARDS_REDIS_URL": url,
            "dramatiq_queue_prefetch": "100",
            "dramatiq_worker_timeout": "50",
        }
        source = APP.format(rate=rate, actors=actors, threshold=threshold)
        workers = cleanup.enter_context(Fleet(folder, source, queue.url, **variables))
        workers.environment |= workers.on_release(release) if release else {}
        workers.start(processes, threads)
        workers.run("Control(broker).pause('api')")
        yield Deployment(workers, queue, store)


def long_backlog(release, count=10_000):
    with deployment(release, 1_000_000) as each:
        plain_seconds, _ = each.send_at_once(["plain"] * count)
        # Connections and scripts take their memory with the first messages.
        each.send_at_once(["job0"] * 200)
        memory, before = each.store.client.info("memory")["used_memory"], each.cpu()
        seconds, size = each.send_at_once(["job0"] * count)
        memory = each.store.client.info("memory")["used_memory"] - memory
        each.workers.run("Control(broker).resume('api')")
        wait_until(lambda: len(each.starts()) == 2 * count + 200, 300, 0.2)
        store, workers = ((late - early) / count * 1e6 for early, late in zip(before, each.cpu(), strict=False))
    return {
        "A message of a long backlog: Redis's CPU, µs": store,
        "The same: the workers' CPU, µs": workers,
        "A backlog leaves its queue, against an unguarded actor, %": 100 * plain_seconds / seconds,
        "Store memory for a waiting message, beyond its size, B": memory / count - size,
    }


def paced(release, rate, actors=1, **terms):
    """The share of the quota that a backlog uses, and the share of a core that the store does."""
    with deployment(release, rate, actors=actors, **terms) as each:
        each.send_at_once([f"job{number % actors}" for number in range(rate * 12)])
        each.workers.run("Control(broker).resume('api')")
        time.sleep(1)
        began, cpu = time.monotonic(), each.cpu()[0]
        time.sleep(backlogs.SECONDS)
        ended, cpu = time.monotonic(), each.cpu()[0] - cpu
        time.sleep(0.3)
        used = share_used(Load(rate), [(at, at) for at in each.starts() if began <= at < ended], ended)
        return 100 * used, 100 * cpu / (ended - began)


def many_actors(release):
    (_, cpu_of_one), (used, cpu) = (paced(release, 50, actors, threshold=5) for actors in (1, 100))
    return {
        "100 actors with circuits on one 50/s: quota used, %": used,
        "The same: Redis's CPU, as a multiple of one actor's": cpu / cpu_of_one,
    }


def far_store(release):
    used, _ = paced(release, 300, processes=1, threads=32, round_trip=0.01)
    return {"300/s from one process, with the store 10 ms away, %": used}


def short_jobs(release):
    loads = {f"A lock with {work * 1000:.0f} ms jobs, %": Load(work=work) for work in (0.02, 0.002)}
    return {name: 100 * backlogs.measure(load, backlogs.OURS, release=release).used for name, load in loads.items()}


def in_turns(measure, rounds, choose=statistics.median):
    """A shared machine changes speed, so the two versions alternate."""
    samples = [[measure(release) for release in (released.FORMAT_2, None)] for _ in range(rounds)]
    for name in samples[0][0]:
        yield name, *(f"{choose(each[side][name] for each in samples):,.1f}" for side in (0, 1))


def report(show, rounds=3):
    rows = [row for measure in (long_backlog, many_actors, far_store, short_jobs) for row in in_turns(measure, rounds)]
    with RabbitServer() as rabbit:

        def on_rabbitmq(release):
            used = backlogs.measure(Load(200), backlogs.OURS, rabbit, release=release).used
            return {"200/s on RabbitMQ, the worst of ten runs, %": 100 * used}

        rows += in_turns(on_rabbitmq, 10, min)
    show("The line", ("Work", "The last release", "This code"), rows)
