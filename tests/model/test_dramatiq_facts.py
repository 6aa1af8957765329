"""What the guards rely on in Dramatiq. If one of these changes, so must the gate."""

import queue
import types

import dramatiq
import pytest
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import MiddlewareError, SkipMessage
from support import wait_until

from dramatiq_guards import ConfigurationError, install
from dramatiq_guards._dramatiq import WorkItem, replace_work_queue


class Hooks(dramatiq.Middleware):
    def __init__(self, **hooks):
        vars(self).update(hooks)


def raising(error):
    def hook(*arguments, **keywords):
        raise error

    return hook


@pytest.fixture
def run(stub, cleanup):
    def run(function, hooks=None, **options):
        stub.add_middleware(hooks or Hooks())
        dramatiq.actor(function, actor_name="job", **options).send()
        (worker := dramatiq.Worker(stub, worker_threads=1, worker_timeout=5)).start()
        cleanup.callback(worker.stop)
        return worker

    return run


def test_an_error_in_a_before_hook_lets_the_actor_run(run):
    ran = []
    run(lambda: ran.append(1), Hooks(before_process_message=raising(dramatiq.Retry())))
    wait_until(lambda: ran)


def test_a_skip_from_inside_the_actor_is_a_skip_and_no_failure(run):
    seen = []
    hooks = Hooks(
        after_skip_message=lambda *_: seen.append("skip"),
        after_process_message=lambda *_, **__: seen.append("processed"),
        after_ack=lambda *_: seen.append("ack"),
    )
    run(raising(SkipMessage()), hooks)
    wait_until(lambda: "ack" in seen)
    assert seen == ["skip", "ack"]


def test_a_retry_that_cannot_be_enqueued_is_acknowledged(run):
    seen = []

    def before_enqueue(broker, message, delay):
        if delay is not None:
            raise MiddlewareError

    run(raising(ValueError()), Hooks(before_enqueue=before_enqueue, after_ack=lambda *_: seen.append("ack")))
    wait_until(lambda: seen)


def test_a_middleware_error_in_before_ack_keeps_the_message(run, stub):
    ran = []
    worker = run(lambda: ran.append(1), Hooks(before_ack=raising(MiddlewareError())))
    wait_until(lambda: ran)
    worker.join()
    assert stub.queues["default"].unfinished_tasks == 1


def test_retry_when_beats_max_retries(run):
    calls = []
    run(lambda: calls.append(1) or 1 / 0, retry_when=lambda retries, _: retries < 2, max_retries=0, max_backoff=5)
    wait_until(lambda: len(calls) == 3)


def test_only_a_middleware_error_stops_a_declaration(stub):
    stub.add_middleware(hooks := Hooks(before_declare_actor=raising(ValueError())))
    dramatiq.actor(lambda: None, actor_name="declared")
    hooks.before_declare_actor = raising(MiddlewareError())
    with pytest.raises(MiddlewareError):
        dramatiq.actor(lambda: None, actor_name="refused")


def test_threads_get_their_work_from_the_queue_that_a_boot_hook_sets(run):
    calls = []

    class Watched(queue.PriorityQueue):
        def get(self, block=True, timeout=None):
            item = WorkItem.of(super().get(block, timeout))
            calls.append("get")
            return item

        def task_done(self):
            calls.append("task_done")

    hooks = Hooks(before_worker_boot=lambda _, worker: replace_work_queue(worker, Watched()))
    run(lambda: calls.append("actor"), hooks)
    wait_until(lambda: calls == ["get", "actor", "task_done"])


def test_a_thread_acknowledges_through_the_consumer_of_its_messages_queue(run, stub):
    worker, acknowledged = run(lambda: None), []
    stub.join("default")
    worker.consumers["default"].consumer.ack = acknowledged.append
    message = dramatiq.MessageProxy(stub.get_actor("job").message())
    worker.work_queue.put(getattr(dramatiq.worker, "_WorkQueueItem", WorkItem)(0, message))
    wait_until(lambda: acknowledged == [message])


def test_a_delayed_message_has_an_eta_and_the_name_of_its_delay_queue(stub):
    message = dramatiq.actor(lambda: None, actor_name="job").send_with_options(delay=1000)
    assert message.queue_name == "default.DQ" and "eta" in message.options


def test_a_nack_on_redis_leaves_the_message_where_the_guards_put_theirs(redis_server):
    broker = RedisBroker(url=redis_server.url)
    dramatiq.actor(lambda: None, actor_name="job", broker=broker).send()
    consumer = broker.consume("default")
    consumer.nack(message := next(consumer))
    letter_id = message.options["redis_message_id"].encode()
    assert redis_server.client.zrange("dramatiq:default.XQ", 0, -1) == [letter_id]
    assert redis_server.client.hkeys("dramatiq:default.XQ.msgs") == [letter_id]


def test_a_worker_of_another_shape_stops_at_start_up(stub, monkeypatch):
    install(stub)
    elsewhere = types.FunctionType((lambda self: self.inbox.receive()).__code__, vars(dramatiq.worker))
    monkeypatch.setattr(dramatiq.worker._WorkerThread, "run", elsewhere)
    with pytest.raises(ConfigurationError, match="do not know the worker of Dramatiq"):
        dramatiq.Worker(stub).start()
