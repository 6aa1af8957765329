"""Very long lines, very many lines and keys, and workers with nothing to do."""

import multiprocessing
import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager

import dramatiq
import psutil
from backlogs import Load, share_used
from dramatiq.brokers.redis import RedisBroker
from on_call import put_in_line
from overhead import microseconds_a_message
from support import wait_until
from support.fleet import Fleet
from support.servers import RabbitServer, RedisServer

from dramatiq_guards import Control, Limit, install

APP = """
    from dramatiq.brokers.rabbitmq import RabbitmqBroker
    from dramatiq.brokers.redis import RedisBroker

    class Boot(dramatiq.Middleware):
        def after_worker_boot(self, broker, worker):
            record("boot")

    url = os.environ["TEST_BROKER_URL"]
    kind, waiting = (RabbitmqBroker, None) if url.startswith("amqp") else (RedisBroker, "store")
    broker = kind(url=url, middleware=[Boot(), dramatiq.middleware.Retries()])
    install(broker, waiting=waiting, limiters={{"api": Limit({rate!r}, by={by!r})}})
    dramatiq.set_broker(broker)

    @dramatiq.actor(rate_limit="api")
    def job(tenant):
        record("run", tenant=tenant)

    @dramatiq.actor
    def plain(tenant):
        record("run", tenant=tenant)
"""


@contextmanager
def deployment(rate, by="{tenant}", *, rabbit=None):
    """Two processes, with a store apart from the broker so that its work can be told apart."""
    with ExitStack() as cleanup:
        folder, store = cleanup.enter_context(tempfile.TemporaryDirectory()), cleanup.enter_context(RedisServer())
        queue = rabbit or cleanup.enter_context(RedisServer())
        variables = {"DRAMATIQ_GUARDS_REDIS_URL": store.url} | ({} if rabbit else {"dramatiq_queue_prefetch": "100"})
        workers = cleanup.enter_context(Fleet(folder, APP.format(rate=rate, by=by), queue.url, **variables))
        workers.start()
        if rabbit:
            from dramatiq.brokers.rabbitmq import RabbitmqBroker

            # With no heartbeat, because it sends only now and then.
            cleanup.callback((broker := RabbitmqBroker(url=f"{queue.url}?heartbeat=0", middleware=[])).close)
        else:
            broker = RedisBroker(url=queue.url, middleware=[])
        install(broker, url=store.url, limiters={"api": Limit(rate, by=by)})
        job = dramatiq.actor(lambda tenant: None, actor_name="job", broker=broker, rate_limit="api")
        yield workers, store, job, [psutil.Process(each["pid"]) for each in workers.records("boot")]


def scripts_run(store):
    return store.client.info("commandstats")["cmdstat_evalsha"]["calls"]


def idle():
    with deployment("1/hour") as (_, store, job, processes):
        for state in ("Idle workers", "Idle workers, with a line"):
            time.sleep(1)
            before = scripts_run(store)
            time.sleep(4)
            yield state, f"{(scripts_run(store) - before) / 4 / len(processes):.1f} store calls a second a process"
            job.send("one"), job.send("one")


def long_line(sizes):
    with deployment("200/s") as (workers, store, job, processes):
        control, empty = Control(job.broker), store.client.info("memory")["used_memory"]
        store.client.config_set("slowlog-log-slower-than", 1000)
        for size in sizes:
            control.pause("api:large")
            share = (size - control.count()) // 2
            arguments = job, ("large",), share
            (helper := multiprocessing.get_context("fork").Process(target=put_in_line, args=arguments)).start()
            message = put_in_line(*arguments)
            helper.join()
            store.client.slowlog_reset()
            extra = (store.client.info("memory")["used_memory"] - empty) / size - len(message.encode())
            control.resume("api:large")
            delays = [delay_of(workers, job.send, f"small {size} {each}") for each in range(10)]
            memory = max(process.memory_info().rss for process in processes) / 2**20
            slowest = max([1000, *(entry["duration"] for entry in store.client.slowlog_get(128))]) / 1000
            yield (
                f"{size:,} waiting on one key",
                f"another tenant starts within {max(delays) * 1000:.0f} ms; {memory:.0f} MB a worker process; "
                f"{extra:.0f} B a message beyond its size; no script over {slowest:.1f} ms",
            )


def long_line_on_rabbitmq(size):
    with RabbitServer() as rabbit, deployment("200/s", rabbit=rabbit) as (workers, store, job, processes):

        def memory():
            return sum(process.memory_info().rss for process in processes)

        def send_delayed(tenant):
            job.broker.enqueue(job.message(tenant).copy(actor_name="plain"), delay=1000)

        control = Control(job.broker)
        delay_of(workers, job.send, "warm-up")
        empty = memory()
        control.pause("api:large")
        for _ in range(size):
            job.send("large")
        wait_until(lambda: control.count() >= size, 600, 1)
        time.sleep(2)
        extra, began = (memory() - empty) / size, time.monotonic() + 1
        control.resume("api:large")
        tenant = max(delay_of(workers, job.send, f"small {each}") for each in range(5))
        delayed = max(delay_of(workers, send_delayed, f"plain {each}") for each in range(5)) - 1
        time.sleep(max(began + 10 - time.monotonic(), 0))
        starts = sorted(run["at"] for run in workers.records("run") if run["tenant"] == "large")
        used = share_used(Load(200), [(at, at) for at in starts if began <= at < began + 10], began + 10)
        yield (
            f"{size:,} waiting on RabbitMQ",
            f"{used:.1%} of 200/s used; another tenant starts within {tenant * 1000:.0f} ms; an unguarded delayed "
            f"message is at most {delayed * 1000:.0f} ms late; {extra:.0f} B of the workers' memory a message",
        )


def delay_of(workers, send, tenant):
    time.sleep(0.37)
    sent = time.monotonic()
    send(tenant)
    (run,) = wait_until(lambda: [run for run in workers.records("run") if run["tenant"] == tenant], 30, 0.2)
    return run["at"] - sent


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


def many_lines(count=5000, rounds=3):
    """The contenders take turns, because a shared machine changes speed."""
    contenders = {
        "A message that waits in the only line": (f"{count}/12s", None, count),
        f"One that waits in one of {count:,}": ("1/12s", "{tenant}", count),
    }
    samples = [[cost_of_waiting(*each) for each in contenders.values()] for _ in range(rounds)]
    costs = [list(map(statistics.median, zip(*each, strict=True))) for each in zip(*samples, strict=True)]
    for name, cost in zip(contenders, costs, strict=True):
        share = sum(cost) / sum(costs[0])
        yield name, f"{cost[0]:.0f} µs of the store's CPU and {cost[1]:.0f} µs of a worker's: {share:.2f}x"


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
    show(
        "Scale",
        ("Load", "Result"),
        [*idle(), *many_lines(), *status(), *long_line(sizes), *long_line_on_rabbitmq(50_000)],
    )
