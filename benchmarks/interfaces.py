"""Each feature through each interface that has it, at a usual size and at ten times that.

A figure is CPU time, of the store and the client together, so it changes little on a busy machine.
"""

import logging
import resource
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import dramatiq
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import AsyncIO, Retries
from on_call import put_in_line
from support import wait_until
from support.fleet import Fleet
from support.servers import RedisServer
from werkzeug.test import Client

from dramatiq_guards import Control, Limit, Limiter, Overlap, install, web
from dramatiq_guards._config.keys import scoped_key
from dramatiq_guards.testing import GuardTester

SCALES = (1, 10)
#: At the usual size. The tester's store is far slower than Redis, and tests send few messages.
MESSAGES, TESTER_MESSAGES = 50, 10
WAITING, TESTER_WAITING = 1000, 30
PLENTY = "1000000/min"
INTERFACES = ("Actor", "Async actor", "`acquire`", "Command", "Page", "Tester")


class Case(NamedTuple):
    """An actor ``job(n)``, which is sent with n = 0, 1, 2..."""

    options: dict
    #: The limiter "api".
    limit: object = PLENTY
    #: A key that is paused until all the messages are in line.
    paused: str | None = "api"
    #: Keys that get an override.
    overridden: tuple = ()
    fails: Callable = lambda n: False
    has_acquire: bool = False


def limited(limit=PLENTY, overridden=(), **options):
    return Case({"rate_limit": "api", **options}, limit, overridden=overridden, has_acquire=not options)


def locked(keys, **options):
    return Case({"overlap_key": keys, **options}, paused="@job")


def among(count):
    """A key with so many values. Neighbours in the queue have different ones."""
    return lambda n: n * 7919 % count


#: By the feature and its usual size, the case at some times that size.
FEATURES = {
    "No guard": lambda scale: Case({}, paused=None),
    "3 limits": lambda scale: limited([f"1000000/{60 + step}s" for step in range(3 * scale)]),
    "10 priorities": lambda scale: limited(wait_priority=among(10 * scale)),
    "20 tenants with a limit each": lambda scale: limited([Limit(PLENTY), Limit(PLENTY, by=among(20 * scale))]),
    "10 weighted tenants at a lock": lambda scale: locked(
        "one", fair_key=among(10 * scale), fair_weight=lambda n: 1 + n % 3
    ),
    "Keys of 1,000 characters": lambda scale: limited(Limit(PLENTY, by=lambda n: "é/" * 500 * scale + str(n % 10))),
    "2 locks of 40 a message": lambda scale: locked(
        lambda n: [(n * 31 + step * 7) % (40 * scale) for step in range(2 * scale)]
    ),
    "20 locks under a total cap": lambda scale: locked([among(20 * scale), Overlap("all", limit=3)]),
    "20 calendar quotas": lambda scale: limited(Limit("1000000/day", by=among(20 * scale), resets="Asia/Kolkata")),
    "`exception_rate`, 1 run in 10 fails": lambda scale: Case(
        {"exception_threshold": 5, "exception_rate": "90%", "exception_backoff": 0},
        paused=None,
        fails=lambda n: n % 10 == 9,
    ),
    "20 unique keys": lambda scale: Case({"unique_key": among(20 * scale)}, paused=None),
    "20 debounced keys": lambda scale: Case({"unique_key": among(20 * scale), "debounce": "100ms"}, paused=None),
    "5 overrides": lambda scale: limited(
        Limit(PLENTY, by=among(10 * scale)), ("api", *(f"api:{tenant}" for tenant in range(5 * scale - 1)))
    ),
}


class App:
    """A case on a stub broker, so that the figures hold no broker's work. With no server, it is for the tester."""

    def __init__(self, case, server=None, is_async=False):
        self.case, self.ended, failed = case, [], set()
        self.broker = StubBroker(middleware=[Retries(), AsyncIO()] if is_async else [Retries()])
        store = {"url": server.url, "waiting": "store"} if server else {}
        install(self.broker, limiters={"api": case.limit}, on_event=self._note_collapse, **store)
        self.control = Control(self.broker)

        def job(n):
            if case.fails(n) and n not in failed:
                failed.add(n)
                raise OSError
            self.ended.append(n)

        async def async_job(n):
            job(n)

        self.job = dramatiq.actor(async_job if is_async else job, actor_name="job", broker=self.broker, **case.options)

    def _note_collapse(self, event):
        if event.kind == "collapsed":
            self.ended.append(event)

    def override(self):
        for key in self.case.overridden:
            self.control.set(key, "2000000/min")

    def send(self, count, wait_for_queue):
        if self.case.paused:
            self.control.pause(self.case.paused)
        for n in range(count):
            self.job.send(n)
        wait_for_queue()
        if self.case.paused:
            self.control.resume(self.case.paused)


def cpu_of(work, server=None):
    """In milliseconds, with that of the processes that the work runs to their end."""

    def used():
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime + (server.cpu_seconds() if server else 0)

    before = used()
    work()
    return (used() - before) * 1000


def through_actor(case, count, server, is_async=False):
    server.client.flushall()
    app = App(case, server, is_async)
    app.override()
    worker = dramatiq.Worker(app.broker, worker_threads=4, worker_timeout=50)

    def start_and_take_all():
        worker.start()
        app.broker.join("default")

    def work():
        app.send(count, start_and_take_all)
        wait_until(lambda: len(app.ended) == count, 120, 0.02)

    try:
        return cpu_of(work, server) / count
    finally:
        worker.stop()


def through_acquire(case, count, server):
    server.client.flushall()
    app = App(case, server)
    app.override()
    limiter = Limiter("api", broker=app.broker)
    return cpu_of(lambda: [limiter.by(n=n).acquire() for n in range(count)], server) / count


def through_tester(case, count):
    app = App(case)
    with GuardTester(app.broker) as tester:
        app.override()
        took = cpu_of(lambda: (app.send(count, lambda: tester.run_due("2m")), tester.join("2m")))
    assert len(app.ended) == count
    return took / count


def feature_figures(case, scale, server):
    count = MESSAGES * scale
    return {
        "Actor": through_actor(case, count, server),
        "Async actor": through_actor(case, count, server, is_async=True),
        "`acquire`": through_acquire(case, count, server) if case.has_acquire else None,
        "Tester": through_tester(case, TESTER_MESSAGES * scale),
    }


def travel_figures(scale):
    app, count = App(Case({"rate_limit": "api"}, "1/min", paused=None)), TESTER_MESSAGES * scale
    with GuardTester(app.broker) as tester:
        took = cpu_of(lambda: (app.send(count, tester.run_due), tester.travel(f"{count}m")))
    assert len(app.ended) == count
    return {"Tester": took / count}


#: The commands import this. Its backlog is spread over several actors, priorities and tenants, whose keys are long.
BACKLOG_APP = """
import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.brokers.stub import StubBroker
from dramatiq_guards import Limit, install

broker = RedisBroker(url=URL) if URL else StubBroker()
install(broker, limiters={"api": [Limit("1/day"), Limit("9/day", by="{tenant}")]})
options = {"broker": broker, "rate_limit": "api", "wait_priority": lambda n: n % 7}
jobs = [dramatiq.actor(lambda tenant, n: None, actor_name=f"job{each}", **options) for each in range(ACTORS)]
"""


def tenant_name(number):
    return f"https://shop.example/{'é' * 120}/{number}"


def backlog_app(url, scale):
    source, names = f"URL, ACTORS = {url!r}, {3 * scale}\n{BACKLOG_APP}", {}
    exec(source, names)
    return source, names["broker"], names["jobs"]


def fill(jobs, count):
    """Each tenant has ten messages. Returns the id of the last."""
    for n in range(count):
        message = put_in_line(jobs[n % len(jobs)], (tenant_name(n % (count // 10)), n))
    return message.message_id


class Operation(NamedTuple):
    command: tuple
    #: A page's address with its query, or an action's with its form.
    page: tuple | None
    method: Callable


def operations(id, tenant):
    """Each purge has a tenant of its own, so that each finds ten messages."""
    key, other = f"api:{tenant_name(tenant)}", tenant_name(tenant + 1)
    # The page's links and forms have a key as it is shown, which for a long one is shortened.
    on_key = {"key": scoped_key("api", tenant_name(tenant)), "guard": "rate"}
    return {
        "`status`": Operation(("status",), ("/", {}), lambda control: control.status(limit=40)),
        "`why`": Operation(("why", id), ("/message", {"id": id}), lambda control: control.why(id)),
        "`list KEY`": Operation(("list", key), ("/key", on_key), lambda control: list(control.list(key))),
        "`set` on a limiter": Operation(
            ("set", "api", "1/day; 8/day"),
            ("/do/set", {"key": "api", "value": "1/day; 8/day"}),
            lambda control: control.set("api", "1/day; 8/day"),
        ),
        "`purge KEY`": Operation(("purge", key, "--yes"), ("/do/purge", on_key), lambda control: control.purge(key)),
        "`purge --arg`": Operation(
            ("purge", "--arg", f"tenant={other}", "--yes"), None, lambda control: control.purge(args={"tenant": other})
        ),
    }


def run_command(workers, name, *arguments):
    done = workers.python("-m", "dramatiq_guards", name, "app:broker", *arguments)
    assert done.returncode == 0, done.stderr


def ask_page(broker, address, fields):
    page = Client(web.app(broker, authorize=lambda request: "steer"))
    if address.startswith("/do/"):
        headers = {"Sec-Fetch-Site": "same-origin"}
        response = page.post(address, data=fields, headers=headers)
        for step in response.json.get("steps", []):
            response = page.post(address, data=fields | step | {"confirmed": "yes"}, headers=headers)
    else:
        response = page.get(address, query_string=fields)
    assert response.status_code == 200, response.text


def operation_figures(scale, server):
    server.client.flushall()
    source, broker, jobs = backlog_app(server.url, scale)
    id, figures = fill(jobs, WAITING * scale), {}
    with tempfile.TemporaryDirectory() as folder, Fleet(folder, "", server.url) as workers:
        (workers.folder / "app.py").write_text(source)
        # An installed package has its bytecode, which this first command writes.
        workers.environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        run_command(workers, "check")
        for name, each in operations(id, 0).items():
            figures[name] = {"Command": cpu_of(lambda each=each: run_command(workers, *each.command), server)}
    for name, each in operations(id, 2).items():
        if each.page:
            if not each.page[0].startswith("/do/"):
                # The first request compiles the template.
                ask_page(broker, *each.page)
            figures[name]["Page"] = cpu_of(lambda each=each: ask_page(broker, *each.page), server)
    assert Control(broker).count() == WAITING * scale - 30

    _, broker, jobs = backlog_app(None, scale)
    with GuardTester(broker) as tester:
        id = fill(jobs, TESTER_WAITING * scale)
        tester.run_due("2m")
        for name, each in operations(id, 0).items():
            figures[name]["Tester"] = cpu_of(lambda each=each: each.method(tester.control))
        assert tester.control.count() == TESTER_WAITING * scale - 20
    return figures


def row(name, usual, tenfold):
    def cell(interface):
        times = [each.get(interface) for each in (usual, tenfold)]
        return " → ".join(f"{each:.2f}" if each < 10 else f"{each:,.0f}" for each in times if each is not None)

    return name, *map(cell, INTERFACES)


def rows(server):
    for name, case_at in FEATURES.items():
        yield row(name, *(feature_figures(case_at(scale), scale, server) for scale in SCALES))
    yield row("`travel` through a line at 1/min", *map(travel_figures, SCALES))
    usual, tenfold = (operation_figures(scale, server) for scale in SCALES)
    yield from (row(name, usual[name], tenfold[name]) for name in usual)


def report(show):
    title = (
        "Interfaces: ms of CPU a message or a call, at the usual size → at ten times that. "
        f"The usual size has {MESSAGES} messages, and {WAITING:,} waiting for a command or the page; "
        f"for the tester, {TESTER_MESSAGES} and {TESTER_WAITING}"
    )
    logging.disable(logging.ERROR)
    try:
        with RedisServer() as server:
            show(title, ("Feature, at its usual size", *INTERFACES), rows(server))
    finally:
        logging.disable(logging.NOTSET)
