"""Safety copies, when the broker loses an acknowledgement, drops a connection, or delivers a copy again."""

import threading
import uuid

import dramatiq
import pytest
from conftest import App
from dramatiq.brokers.redis import RedisBroker
from dramatiq.errors import ConnectionClosed
from dramatiq.middleware import MiddlewareError
from support import wait_until

from dramatiq_guards._copies import Copies
from dramatiq_guards._dramatiq.brokers import resend_all
from dramatiq_guards._worker import gate_of, install
from dramatiq_guards._worker.consumer import wrap_consumers
from dramatiq_guards._worker.gate import find_gate

DELAY_QUEUE, WAITERS = "default.DQ", "{dramatiq-guards}:v3:waiters"


class Waiting:
    """One message that waits, with a safety copy that the worker holds."""

    def __init__(self, app, client):
        self.app, self.client, self.ran = app, client, []
        job = dramatiq.actor(lambda: self.ran.append("job"), actor_name="job", rate_limit="9/s")
        self.last = dramatiq.actor(lambda: self.ran.append("last"), actor_name="last")
        app.control.pause("@job")
        app.work(threads=1)
        job.send()
        wait_until(lambda: any(b"keeper" in record for record in client.hvals(WAITERS)))
        (self.copy_id,) = self.copies()

    def copies(self):
        return self.client.hkeys(f"dramatiq:{DELAY_QUEUE}.msgs")

    def deliver_the_copy_again(self):
        self.app.broker.do_requeue(DELAY_QUEUE, self.copy_id)

    def runs_so_far(self):
        """A delayed message follows everything that the delay queue and then the queue have."""
        self.last.send_with_options(delay=1)
        wait_until(lambda: "last" in self.ran)
        return self.ran[:-1]


@pytest.fixture
def waiting(on_redis, redis_server):
    return Waiting(on_redis(waiting="broker"), redis_server.client)


def test_a_copy_that_the_broker_delivers_to_its_keeper_again_stays_in_the_broker(waiting):
    waiting.deliver_the_copy_again()
    assert waiting.runs_so_far() == []
    assert waiting.copy_id in waiting.copies()


@pytest.mark.parametrize("fate", ["discarded", "sent on"])
def test_a_copy_whose_acknowledgement_is_lost_does_not_run_its_message_again(waiting, monkeypatch, fate):
    broker, lost = waiting.app.broker, []
    acknowledge = broker.do_ack

    def loses_one(queue_name, message_id):
        return (
            lost.append(message_id) if queue_name == DELAY_QUEUE and not lost else acknowledge(queue_name, message_id)
        )

    monkeypatch.setitem(vars(broker), "do_ack", loses_one)
    if fate == "discarded":
        waiting.app.control.resume("@job")
    else:
        waiting.client.delete(*waiting.client.keys("{dramatiq-guards}*"))
    wait_until(lambda: lost and waiting.ran)
    # Wait until the keeper has reported the copy. Before that, the store would remember it for a year.
    spent, in_an_hour = "{dramatiq-guards}:v2:spent", (waiting.client.time()[0] + 3600) * 1000
    wait_until(lambda: not waiting.client.zcount(spent, in_an_hour, "+inf"))
    waiting.deliver_the_copy_again()
    wait_until(lambda: not waiting.copies())
    assert waiting.runs_so_far() == ["job"]


def test_a_finished_message_is_not_repeated_if_the_store_is_lost_before_its_keeper_hears(waiting):
    waiting.client.execute_command("ACL", "SETUSER", "default", "-publish")
    waiting.app.control.resume("@job")
    wait_until(lambda: waiting.ran and not waiting.client.exists(WAITERS))
    waiting.client.delete(*waiting.client.keys("{dramatiq-guards}*"))
    wait_until(lambda: not waiting.copies())
    assert waiting.runs_so_far() == ["job"]


def test_a_message_that_comes_back_as_its_copy_stores_its_result(on_redis, redis_server):
    app, client = on_redis(waiting="broker"), redis_server.client
    job = dramatiq.actor(lambda: 7, actor_name="job", rate_limit="9/s", store_results=True)
    app.control.pause("@job")
    app.work()
    message = job.send()
    wait_until(lambda: any(b"keeper" in record for record in client.hvals(WAITERS)))
    client.delete(*client.keys("{dramatiq-guards}*"))
    assert message.get_result(block=True, timeout=15_000) == 7


def test_a_backlog_runs_once_if_the_broker_refuses_a_copy(stub, cleanup):
    class Refusing(dramatiq.Middleware):
        def before_enqueue(self, broker, message, delay):
            if delay and message.args == (5,):
                raise MiddlewareError("It is too large.")

    app, ran = App(stub, cleanup), []
    stub.add_middleware(Refusing())
    job = dramatiq.actor(lambda number: ran.append(number), actor_name="job", rate_limit="99/s")
    app.control.pause("@job")
    app.work(threads=1)
    job.send(0)
    wait_until(lambda: app.count("released"))
    for number in range(1, 8):
        job.send(number)
    wait_until(lambda: not stub.queues["default"].qsize() and app.control.count() >= 8)
    app.control.resume("@job")
    wait_until(lambda: not app.control.count())
    app.stop()
    assert sorted(ran) == list(range(8))


def test_a_worker_that_stops_gives_back_all_that_it_has_fetched(on_redis, redis_server):
    app, has_fetched = on_redis(waiting="broker"), threading.Event()

    class Slow(dramatiq.Middleware):
        def before_delay_message(self, broker, message):
            has_fetched.set()
            wait_until(lambda: not threading.current_thread().running)

    app.broker.add_middleware(Slow())
    job = dramatiq.actor(lambda: None, actor_name="job")
    for _ in range(5):
        job.send_with_options(delay=60_000)
    app.work()
    assert has_fetched.wait(30)
    app.stop()
    assert redis_server.client.llen(f"dramatiq:{DELAY_QUEUE}") == 5


class RabbitLikeConsumer(dramatiq.Consumer):
    """The server takes its messages back when the connection closes, so there is nothing to requeue."""

    def __init__(self):
        self.is_closed, self.acknowledged = False, []

    def ack(self, message):
        if self.is_closed:
            raise ConnectionClosed("The connection is closed.")
        self.acknowledged.append(message)

    def requeue(self, messages):
        pass


def test_the_copies_of_a_broken_connection_are_kept_when_they_come_back(on_redis):
    broker = on_redis().broker
    copies = Copies(broker, find_gate(broker).runtime.placement)
    broken, new = RabbitLikeConsumer(), RabbitLikeConsumer()

    def copy_of(origin):
        options = {"guards": {"v": 2, "id": origin, "copy_of": origin}}
        return dramatiq.MessageProxy(dramatiq.Message(DELAY_QUEUE, "job", (), {}, options))

    assert copies.keeps(copy_of("ended"), broken) and copies.keeps(copy_of("waits"), broken)
    broken.is_closed = True
    copies.hear_spent("ended")
    copies.let_go(broken)
    assert copies.keeps(copy_of("waits"), new)
    assert new.acknowledged == []


@pytest.fixture(params=["redis", pytest.param("rabbitmq", marks=pytest.mark.rabbitmq)])
def queue(request, cleanup):
    """A broker, the name of a queue with ten messages, and how to count what it and its delay queue have."""
    name = f"q{uuid.uuid4().hex}"
    if request.param == "redis":
        broker = RedisBroker(url=request.getfixturevalue("redis_server").url)
        count = lambda: [broker.client.hlen(f"dramatiq:{name}{end}.msgs") for end in ("", ".DQ")]  # noqa: E731
    else:
        from dramatiq.brokers.rabbitmq import RabbitmqBroker

        broker = RabbitmqBroker(url=request.getfixturevalue("rabbit").url, confirm_delivery=True)
        count = lambda: list(broker.get_queue_message_counts(name)[:2])  # noqa: E731
    cleanup.callback(broker.close)
    for number in range(10):
        broker.enqueue(dramatiq.Message(name, "job", (number,), {}, {}))
    return broker, name, count


@pytest.fixture
def consumer_with(queue, monkeypatch):
    broker, name, _ = queue
    install(broker, url="memory://")
    runtime = gate_of(broker).runtime
    runtime.crowded.add("job")
    wrap_consumers(runtime)

    def consumer_with(intake):
        monkeypatch.setattr("dramatiq_guards._worker.consumer.take_in", lambda runtime, batch: intake(batch))
        return broker.consume(name, prefetch=10, timeout=20)

    return consumer_with


def test_what_an_intake_takes_is_acknowledged_and_what_was_read_ahead_goes_back(queue, consumer_with):
    broker, name, count = queue
    taken = []

    def intake(messages):
        taken.extend(even := [each for each in messages if each.args[0] % 2 == 0])
        resend_all(broker, [(each.copy(), 60_000) for each in even])
        return even

    consumer = consumer_with(intake)
    consumer.ack(wait_until(lambda: next(consumer)))
    consumer.close()
    wait_until(lambda: count() == [9 - len(taken), len(taken)])
    again = consumer_with(lambda messages: [])
    left = [wait_until(lambda: next(again)).args[0] for _ in range(9 - len(taken))]
    again.close()
    assert sorted([1, *left, *(each.args[0] for each in taken)]) == list(range(10))


def test_the_messages_of_an_intake_that_fails_go_to_the_threads(queue, consumer_with):
    consumer = consumer_with(lambda messages: 1 / 0)
    assert [wait_until(lambda: next(consumer)).args[0] for _ in range(10)] == list(range(10))
    consumer.close()


@pytest.mark.rabbitmq
@pytest.mark.parametrize("queue", ["rabbitmq"], indirect=True)
def test_a_batch_of_copies_arrives_though_its_queue_had_been_deleted(queue):
    broker, name, count = queue
    broker.channel.queue_delete(f"{name}.DQ")
    resend_all(broker, [(dramatiq.Message(name, "job", (), {}, {}), 60_000)] * 5)
    assert count() == [10, 5]
