"""What the apps of real workers import: a broker that reports to the test through a file."""

import contextlib
import json
import os
import time
from pathlib import Path

import dramatiq
from dramatiq import middleware

from dramatiq_guards import install

_records = os.open(Path(os.environ["TEST_FOLDER"], "records"), os.O_WRONLY | os.O_APPEND)


def record(what, **fields):
    # The monotonic clock is the same for all processes, also those whose wall clock a test shifts.
    os.write(
        _records, json.dumps({"what": what, "at": time.monotonic(), "pid": os.getpid(), **fields}).encode() + b"\n"
    )


@contextlib.contextmanager
def span(**fields):
    start = time.monotonic()
    message = middleware.CurrentMessage.get_current_message()
    record("start", start=start, **fields)
    yield
    record("run", start=start, end=time.monotonic(), attempt=message.options.get("attempts"), **fields)


def once(name):
    """True for the first caller over all processes."""
    try:
        os.close(os.open(Path(os.environ["TEST_FOLDER"], name), os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


class Recorder(dramatiq.Middleware):
    def after_worker_boot(self, broker, worker):
        record("boot")

    def before_process_message(self, broker, message):
        record("pickup", actor=message.actor_name)

    def after_nack(self, broker, message):
        record("dead", actor=message.actor_name, args=message.args)


def record_event(event):
    record(event.kind, key=event.key, guard=event.guard, attempt=event.attempt, message_id=event.message_id)


def plain_broker(extra=()):
    kinds = ("AgeLimit", "TimeLimit", "ShutdownNotifications", "Callbacks", "Pipelines", "Retries", "CurrentMessage")
    chain = [Recorder(), *(getattr(middleware, kind)() for kind in kinds), *extra]
    url = os.environ["TEST_BROKER_URL"]
    if url.startswith("amqp"):
        from dramatiq.brokers.rabbitmq import RabbitmqBroker

        broker = RabbitmqBroker(url=url, middleware=chain)
    else:
        from dramatiq.brokers.redis import RedisBroker

        # A killed worker's messages return in seconds, where the defaults take many minutes.
        quick = {"heartbeat_timeout": 3000, "maintenance_chance": 200_000} if "TEST_REDELIVER" in os.environ else {}
        broker = RedisBroker(url=url, middleware=chain, **quick)
    dramatiq.set_broker(broker)
    return broker


def make_broker(extra=(), **settings):
    broker = plain_broker(extra)
    install(broker, on_event=record_event, **settings)
    return broker
