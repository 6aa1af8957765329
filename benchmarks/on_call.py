"""What operators do, on a store with a very long backlog. One tenant has half of it, and many share the rest."""

import multiprocessing
import statistics
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from contextlib import contextmanager

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from support import wait_until
from support.fleet import Fleet
from support.servers import RedisServer
from werkzeug.test import Client

from dramatiq_guards import Control, Limit, install, web
from dramatiq_guards._cli.output import json_text
from dramatiq_guards._lines import Arrival, Join, Start
from dramatiq_guards._lines.claims import stored
from dramatiq_guards._store.scripts import lua_files, script
from dramatiq_guards._worker import gate_of

JOINED_AT_ONCE = 100
OPEN_PAGES, REFRESH_SECONDS, SHARE_SECONDS = 10, 2, 10
#: The workers' speed is taken for this long with the pages open and with them closed, so many times in turn.
WATCHED_SECONDS, TURNS = REFRESH_SECONDS, 15

#: The workers do not have the backlog's actor. They are as busy as can be with one that has all three guards.
WORKERS = """
    from dramatiq.brokers.redis import RedisBroker

    dramatiq.set_broker(broker := RedisBroker(url=os.environ["TEST_BROKER_URL"], middleware=[]))
    install(broker)

    @dramatiq.actor(queue_name="busy", rate_limit="1000000/s", overlap_key="{number}", exception_threshold=5)
    def busy(number):
        broker.client.incr("runs")
        busy.send(number + 1000)
"""


def put_in_line(job, arguments, count=1):
    """Does what a worker does with messages that must wait, only sooner. Returns the last of them."""
    gate = gate_of(job.broker)
    plan, store = gate.plan_for(job), gate.runtime.store
    proxy = dramatiq.MessageProxy(job.message(*arguments))
    claims = plan.claims(proxy)
    needs = stored(plan.needs(proxy, claims, gate.runtime.placement.route(job.queue_name, job)))
    # This uses up the quota, or takes the lock.
    Start("first", claims, 0).run(store)
    for first in range(0, count, JOINED_AT_ONCE):
        size = min(JOINED_AT_ONCE, count - first)
        messages = [job.message_with_options(args=arguments, attempts=1) for _ in range(size)]
        arrivals = [Arrival(each.message_id, uuid.uuid4().hex[:12], needs.name) for each in messages]
        Join(arrivals, dict([needs])).run(store, *[each.encode() for each in messages])
    return messages[-1]


def fill(job, tenants):
    return [put_in_line(job, (tenant, 0), count) for tenant, count in tenants][-1]


def load(job, size, keys):
    each = size // 2 // keys
    small = [(f"tenant{number}", each) for number in range(keys - 1)]
    (helper := multiprocessing.get_context("fork").Process(target=fill, args=(job, small))).start()
    last = fill(job, [("large", size - len(small) * each)])
    helper.join()
    return last


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def typical(work):
    times = [seconds(work) * 1000 for _ in range(5)]
    return f"{statistics.median(times):,.0f} ms; the slowest of five {max(times):,.0f} ms"


def page_of(broker):
    return Client(web.app(broker, authorize=lambda request: "view"))


def show_page(page, address):
    assert page.get(address, follow_redirects=True).status_code == 200


@contextmanager
def open_pages(page, addresses):
    stop = threading.Event()

    def keep_open(number, address):
        wait = REFRESH_SECONDS * number / len(addresses)
        while not stop.wait(wait):
            wait = REFRESH_SECONDS - seconds(lambda: show_page(page, address))

    threads = [threading.Thread(target=keep_open, args=each) for each in enumerate(addresses)]
    for thread in threads:
        thread.start()
    yield
    stop.set()
    for thread in threads:
        thread.join()


def store_share(server, broker, addresses):
    """The share of the store's one thread that the pages take, which is what they cost if the store is the limit."""
    before = server.cpu_seconds()
    with open_pages(page_of(broker), addresses):
        time.sleep(SHARE_SECONDS)
    return f"{(server.cpu_seconds() - before) / SHARE_SECONDS:.1%} of the store's time"


def slowdowns(server, broker, views):
    """How much slower busy workers are with each view's pages open. Those are served on the same machine."""
    page, speeds = page_of(broker), defaultdict(list)

    def speed():
        before, began = int(server.client.get("runs")), time.perf_counter()
        time.sleep(WATCHED_SECONDS)
        return (int(server.client.get("runs")) - before) / (time.perf_counter() - began)

    with tempfile.TemporaryDirectory() as folder, Fleet(folder, WORKERS, server.url) as workers:
        workers.run("for number in range(1000): busy.send(number)")
        workers.start(2, 8, wait=False, dramatiq_queue_prefetch="100")
        wait_until(lambda: int(server.client.get("runs") or 0) > 2000, 60)
        for _ in range(TURNS):
            for name, addresses in {None: [], **views}.items():
                with open_pages(page, addresses):
                    speeds[name].append(speed())
        assert "Traceback" not in workers.log, workers.log
    for name in views:
        losses = [1 - opened / closed for opened, closed in zip(speeds[name], speeds[None], strict=True)]
        error = statistics.stdev(losses) / len(losses) ** 0.5
        yield (
            name,
            f"{statistics.mean(losses):.1%} ± {error:.1%} slower than {statistics.mean(speeds[None]):,.0f} a second",
        )


def purge(server, control, **filters):
    waiting, before, began = control.count(), server.cpu_seconds(), time.perf_counter()
    purged = control.purge(**filters)
    took = time.perf_counter() - began
    return f"{purged:,} of {waiting:,} in {took:.1f} s, and {server.cpu_seconds() - before:.1f} s of the store's CPU"


def script_times(server, cpu_before):
    """Redis tells which were slow by the wall clock, so a busy machine lengthens them."""
    names, slow = {script(name).sha: name for name in lua_files()}, defaultdict(list)
    for entry in server.client.slowlog_get(100_000):
        words = entry["command"].split()
        slow[names.get(words[1], words[0].decode())].append(entry["duration"] / 1000)
    calls = server.client.info("commandstats")["cmdstat_evalsha"]["calls"]
    average = (server.cpu_seconds() - cpu_before) * 1000 / calls
    over = "; ".join(f"{name} {len(times)} times, up to {max(times):.0f} ms" for name, times in slow.items())
    return f"{calls:,}, at {average:.1f} ms of CPU on average. Over 10 ms: {over or 'none'}"


def measure(size, keys, with_workers):
    with RedisServer() as server:
        broker = RedisBroker(url=server.url, middleware=[])
        install(broker, limiters={"crm": Limit("1/day", by="{tenant}")})
        job = dramatiq.actor(lambda tenant, number: None, actor_name="job", broker=broker, rate_limit="crm")
        control, last = Control(broker), load(job, size, keys)
        newest = f"crm:tenant{keys - 2}"
        assert control.count() == size and control.why(last.message_id).ahead >= size // 2 - 1
        server.client.config_set("slowlog-max-len", 100_000)
        server.client.slowlog_reset()
        server.client.config_resetstat()
        cpu_before = server.cpu_seconds()

        yield "`why`, for the last of the longest line", typical(lambda: control.why(last.message_id))
        yield "`list`, the first 40 rows", typical(lambda: list(control.list(limit=40)))
        yield "`list KEY`, the first row of the newest key", typical(lambda: next(control.list(newest)))
        for name, address in (
            ("The page", "/"),
            ("The page of one key", f"/key?guard=rate&key={newest}"),
            ("The page of the whole limiter", "/key?guard=rate&key=crm"),
            ("The page's search for a key", "/?q=tenant77"),
        ):
            yield name, typical(lambda address=address: show_page(page_of(broker), address))
        key_pages = [f"/key?guard=rate&key=crm:tenant{number}" for number in range(OPEN_PAGES)]
        views = {"Ten open pages": ["/"] * OPEN_PAGES, "Ten open pages, each of another key": key_pages}
        for name, addresses in views.items():
            yield name, store_share(server, broker, addresses)
        yield "`set` on the whole limiter", f"{seconds(lambda: control.set('crm', '1/week')):.1f} s"
        yield "`purge KEY`", purge(server, control, key=newest)
        yield "`purge --arg`", purge(server, control, args={"tenant": "tenant77"})
        yield "`status --json`, once it has started", f"{seconds(lambda: json_text(control.status())):.1f} s"
        yield "Scripts", script_times(server, cpu_before)
        if with_workers:
            yield from ((f"{name}: busy workers", result) for name, result in slowdowns(server, broker, views))


def report(show, size):
    """A tenth of the size comes first, to show how each figure grows."""
    keys = min(size // 2, 100_000)
    for waiting, keys_now in ((size // 10, keys // 10), (size, keys)):
        rows = measure(waiting, keys_now, with_workers=waiting == size)
        show(f"On call, with {waiting:,} waiting on {keys_now:,} keys", ["Work", "Result"], rows)
