import os
from contextlib import ExitStack

import dramatiq
import freezegun
import pytest
from dramatiq import Worker, middleware
from dramatiq.brokers.redis import RedisBroker
from dramatiq.brokers.stub import StubBroker
from dramatiq.results import Results
from dramatiq.results.backends import StubBackend
from support.fleet import Fleet
from support.servers import RabbitServer, RedisServer

from dramatiq_guards import Control, install
from dramatiq_guards.testing import GuardTester

pytest_plugins = ["pytester"]


def pytest_addoption(parser):
    parser.addoption("--first-cases", action="store_true", help="run only the first case of each parametrized test")


def pytest_collection_modifyitems(config, items):
    if config.getoption("first_cases"):
        firsts = {}
        for item in items:
            firsts.setdefault(item.nodeid.partition("[")[0], item)
        items[:] = firsts.values()


@pytest.fixture(autouse=True)
def quick_consumers(monkeypatch):
    """Dramatiq waits 3 s before it consumes again, after an outage and also after a pause."""
    monkeypatch.setattr(dramatiq.worker, "CONSUMER_RESTART_DELAY_SECS", 0.2)


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    for name in os.environ.copy():
        if name.upper().startswith("DRAMATIQ_GUARDS_"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(dramatiq.broker, "global_broker", None)


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def redis_server(cleanup):
    return cleanup.enter_context(RedisServer())


@pytest.fixture(scope="module")
def module_redis():
    """One server for a file's tests, which empty it."""
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def rabbit():
    with RabbitServer() as server:
        yield server


def usual_middleware():
    kinds = ("AgeLimit", "TimeLimit", "Callbacks", "Pipelines", "Retries", "CurrentMessage")
    return [*(getattr(middleware, kind)() for kind in kinds), Results(backend=StubBackend())]


@pytest.fixture
def stub():
    """Makes the global broker a StubBroker with no guards yet."""
    broker = StubBroker(middleware=usual_middleware())
    dramatiq.set_broker(broker)
    return broker


class PatientTester(GuardTester):
    """Its timeouts only keep a failure from hanging."""

    def run_due(self, timeout="60s"):
        super().run_due(timeout)

    def join(self, timeout="60s", **options):
        super().join(timeout, **options)


@pytest.fixture
def start(stub, cleanup):
    """Starts a GuardTester with the given settings. Only travel moves its clock, however slow the machine is."""

    def start(**settings):
        install(stub, **settings)
        # The clock is stopped once the tester has configured freezegun, and stays so until the worker has ended.
        clock = cleanup.enter_context(ExitStack())
        tester = cleanup.enter_context(PatientTester(stub))
        clock.enter_context(freezegun.freeze_time())
        return tester

    return start


class App(dramatiq.Middleware):
    """A guarded broker in this process, on the real clock."""

    def __init__(self, broker, cleanup, **settings):
        self.broker, self._cleanup = broker, cleanup
        self.events, self.pickups, self.dead, self._workers = [], [], [], []
        broker.add_middleware(self, before=middleware.AgeLimit)
        install(broker, on_event=self.events.append, **settings)
        dramatiq.set_broker(broker)
        self.control = Control(broker)
        cleanup.callback(self.stop)

    def before_process_message(self, broker, message):
        self.pickups.append(message.actor_name)

    def after_nack(self, broker, message):
        self.dead.append(message)

    def work(self, threads=4, **options):
        self._workers.append(worker := Worker(self.broker, worker_threads=threads, **{"worker_timeout": 20} | options))
        if threads == 1:
            # Dramatiq 1.17 shuffles the messages that a worker has prefetched.
            worker.queue_prefetch = 1
        worker.start()
        return worker

    def stop(self):
        while self._workers:
            self._workers.pop().stop(timeout=5000)

    def count(self, kind):
        return sum(event.kind == kind for event in self.events)


@pytest.fixture
def on_redis(redis_server, cleanup):
    """Makes an App on a RedisBroker. Each call is another deploy on the same Redis."""
    return lambda **settings: App(RedisBroker(url=redis_server.url, middleware=usual_middleware()), cleanup, **settings)


@pytest.fixture(params=["store", "broker"])
def deploy(request, on_redis):
    """Like ``on_redis``, for each place where messages can wait."""
    return lambda **settings: on_redis(waiting=request.param, **settings)


@pytest.fixture(params=["redis", "redis, waiting in the broker", "stub"])
def anywhere(request, cleanup):
    """Makes an App for each way of waiting."""
    if request.param == "stub":
        return lambda **settings: App(StubBroker(middleware=usual_middleware()), cleanup, **settings)
    make = request.getfixturevalue("on_redis")
    return lambda **settings: make(waiting="store" if request.param == "redis" else "broker", **settings)


@pytest.fixture
def fleet(tmp_path, redis_server, cleanup):
    """Makes a Fleet for an app's source, by default on this test's Redis."""
    return lambda source, url=None, **variables: cleanup.enter_context(
        Fleet(tmp_path, source, url or redis_server.url, **variables)
    )
