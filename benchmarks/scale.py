"""Very long lines, very many lines and keys, and workers with nothing to do."""

import tempfile
import time
from contextlib import ExitStack, contextmanager

import dramatiq
import psutil
from dramatiq.brokers.redis import RedisBroker
from overhead import microseconds_a_message
from support import wait_until
from support.fleet import Fleet
from support.servers import RedisServer

from dramatiq_guards import Control, Limit, install

APP = """
    from dramatiq.brokers.redis import RedisBroker

    class Boot(dramatiq.Middleware):
        def after_worker_boot(self, broker, worker):
            record("boot")

    broker = RedisBroker(url=os.environ["TEST_BROKER_URL"], middleware=[Boot(), dramatiq.middleware.Retries()])
    install(broker, waiting="store", limiters={{"api": Limit({rate!r}, by={by!r})}})
    dramatiq.set_broker(broker)

    @dramatiq.actor(rate_limit="api")
    def job(tenant):
        record("run", tenant=tenant)
"""


@contextmanager
def deployment(rate, by="{tenant}"):
    """Two processes, with a store apart from the broker so that its work can be told apart."""
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        queue, store = (cleanup.enter_context(RedisServer()) for _ in range(2))
        variables = {"DRAMATIQ_GUARDS_REDIS_URL": store.url, "dramatiq_queue_prefetch": "100"}
        workers = cleanup.enter_context(Fleet(folder, APP.format(rate=rate, by=by), queue.url, **variables))
        workers.start()
        broker = RedisBroker(url=queue.url, middleware=[])
        install(broker, url=store.url)
        job = dramatiq.actor(lambda tenant: None, actor_name="job", broker=broker)
        yield workers, store, job, [psutil.Process(each["pid"]) for each in workers.records("boot")]


def scripts_run(store):
    return store.client.info("commandstats")["cmdstat_evalsha"]["calls"]


def idle():
    with deployment("1/s") as (_, store, _, processes):
        time.sleep(1)
        before = scripts_run(store)
        time.sleep(5)
        yield "Idle workers", f"{(scripts_run(store) - before) / 5 / len(processes):.1f} store calls a second a process"


def long_line(sizes):
    with deployment("200/s") as (workers, store, job, processes):
        control, sent, empty = Control(job.broker), 0, store.client.info("memory")["used_memory"]
        store.client.config_set("slowlog-log-slower-than", 0)
        store.client.config_set("slowlog-max-len", 20_000)
        job.send("large")
        workers.wait_for("run")
        for size in sizes:
            control.pause("api:large")
            for _ in range(size - sent):
                message = job.send("large")
            wait_until(lambda size=size: control.count() >= size, 3600, 1)
            store.client.slowlog_reset()
            extra = (store.client.info("memory")["used_memory"] - empty) / size - len(message.encode())
            memory = max(process.memory_info().rss for process in processes) / 2**20
            control.resume("api:large")
            delays = [delay_of_another_tenant(workers, job, f"small {size} {each}") for each in range(10)]
            control.pause("api:large")
            time.sleep(1)
            sent = control.count()
            slowest = max(entry["duration"] for entry in store.client.slowlog_get(20_000)) / 1000
            yield (
                f"{size:,} waiting on one key",
                f"another tenant starts within {max(delays) * 1000:.0f} ms; {memory:.0f} MB a worker process; "
                f"{extra:.0f} B a message beyond its size; slowest script {slowest:.1f} ms",
            )


def delay_of_another_tenant(workers, job, tenant):
    time.sleep(0.37)
    sent = time.monotonic()
    job.send(tenant)
    return (
        wait_until(lambda: [run for run in workers.records("run") if run["tenant"] == tenant], 30, 0.2)[0]["at"] - sent
    )


def cost_of_waiting(rate, by, count):
    """The first ``count`` messages use the quota up. Returns the CPU microseconds of each of the next."""
    with deployment(rate, by) as (workers, store, job, processes):

        def run_all(total):
            for tenant in range(count):
                job.send(tenant)
            wait_until(lambda: len(workers.records("run")) >= total, 120, 0.5)
            return store.cpu_seconds(), sum(sum(process.cpu_times()[:2]) for process in processes)

        before, after = run_all(count), run_all(2 * count)
        return [(late - early) / count * 1e6 for early, late in zip(before, after, strict=True)]


def many_lines(count=10_000):
    one, many = cost_of_waiting(f"{count}/25s", None, count), cost_of_waiting("1/25s", "{tenant}", count)
    for name, cost in (("A message that waits in the only line", one), (f"One that waits in one of {count:,}", many)):
        yield (
            name,
            f"{cost[0]:.0f} µs of the store's CPU and {cost[1]:.0f} µs of a worker's: {sum(cost) / sum(one):.2f}x",
        )


def status(count=100_000):
    with deployment("1/hour") as (workers, store, job, _):
        limit = Limit("1/hour", by=lambda message: message.message_id)
        keyed = dramatiq.actor(lambda key: None, actor_name="keyed", broker=job.broker, rate_limit=limit)
        microseconds_a_message(keyed, count)
        for options in ([], ["--json"]):
            began = time.perf_counter()
            done = workers.python("-m", "dramatiq_guards", "status", "app:broker", *options)
            assert done.returncode == 0 and "@keyed" in done.stdout, done.stderr
            yield f"`{' '.join(['status', *options])}` at {count:,} keys", f"{time.perf_counter() - began:.1f} s"


def report(show, longest):
    sizes = [size for size in (100_000, 1_000_000) if size < longest] + [longest]
    show("Scale", ("Load", "Result"), [*idle(), *many_lines(), *status(), *long_line(sizes)])
