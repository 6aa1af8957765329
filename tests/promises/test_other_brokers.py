"""Other packages' brokers, and RabbitMQ's two kinds of queue, each on its own server with a Redis store."""

import base64
import json
import os
import threading
import time
import uuid
from datetime import timedelta

import dramatiq
import pytest
from conftest import App, usual_middleware
from dramatiq.middleware import CurrentMessage, MiddlewareError
from support import wait_until
from support.servers import PostgresServer, SqsServer

from dramatiq_guards import Limit

ON_RABBITMQ = [pytest.param(kind, marks=pytest.mark.rabbitmq) for kind in ("classic", "quorum", "kombu")]
WITH_COPIES = [*ON_RABBITMQ, pytest.param("sqs", marks=pytest.mark.sqs)]
ALL = [*WITH_COPIES, pytest.param("postgres", marks=pytest.mark.postgres)]


@pytest.fixture(scope="session")
def moto():
    with SqsServer() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    from dramatiq_pg import generate_init_sql

    with PostgresServer() as server:
        server.execute(generate_init_sql())
        yield server


class Deployment(App):
    """Its actors have a queue of their own, since tests share the broker's server."""

    def __init__(self, broker, cleanup, dead_letters, **settings):
        cleanup.callback(broker.close)
        super().__init__(broker, cleanup, **settings)
        self.queue_name = f"q{uuid.uuid4().hex}"
        #: Reads the broker's own dead letters, as dictionaries.
        self.dead_letters = lambda: dead_letters(self.queue_name)

    def actor(self, function, name="job", **options):
        return dramatiq.actor(function, actor_name=name, queue_name=self.queue_name, **options)


def rabbits_dead_letters(rabbit):
    def read(queue_name):
        with rabbit.connect() as connection:
            body = connection.channel().basic_get(f"{queue_name}.XQ")[2]
        return [json.loads(body)] if body else []

    return read


@pytest.fixture
def classic(rabbit, redis_server, cleanup):
    from dramatiq.brokers.rabbitmq import RabbitmqBroker

    def deploy(queue_arguments=None, **settings):
        class Broker(RabbitmqBroker):
            def _build_queue_arguments(self, queue_name):
                return super()._build_queue_arguments(queue_name) | (queue_arguments or {})

        broker = Broker(url=rabbit.url, middleware=usual_middleware())
        return Deployment(broker, cleanup, rabbits_dead_letters(rabbit), url=redis_server.url, **settings)

    return deploy


@pytest.fixture
def quorum(classic):
    return lambda arguments=None, **settings: classic({"x-queue-type": "quorum", **(arguments or {})}, **settings)


@pytest.fixture
def kombu(rabbit, redis_server, cleanup):
    from dramatiq_kombu_broker import ConnectionPooledKombuBroker

    def deploy(topology=None, **settings):
        options = {"hostname": rabbit.url}
        broker = ConnectionPooledKombuBroker(usual_middleware(), kombu_connection_options=options, topology=topology)
        return Deployment(broker, cleanup, rabbits_dead_letters(rabbit), url=redis_server.url, **settings)

    return deploy


@pytest.fixture
def sqs(moto, redis_server, cleanup, monkeypatch):
    from dramatiq_sqs import SQSBroker

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def deploy(**settings):
        broker = SQSBroker(middleware=usual_middleware(), dead_letter=True, **moto.options)

        def dead_letters(queue_name):
            letters = broker.dead_letter_queues[queue_name].receive_messages()
            return [json.loads(base64.b64decode(letter.body)) for letter in letters]

        return Deployment(broker, cleanup, dead_letters, url=redis_server.url, **settings)

    return deploy


@pytest.fixture
def postgres(postgres_server, redis_server, cleanup):
    from dramatiq_pg import PostgresBroker

    def dead_letters(queue_name):
        query = f"SELECT message FROM dramatiq.queue WHERE state = 'rejected' AND queue_name = '{queue_name}'"
        return [row[0] for row in postgres_server.execute(query)]

    def deploy(waiting="store", **settings):
        broker = PostgresBroker(url=postgres_server.url, results=False, middleware=usual_middleware())
        cleanup.callback(broker.pool.closeall)
        settings |= {"waiting": waiting} if waiting else {}
        app = Deployment(broker, cleanup, dead_letters, url=redis_server.url, **settings)
        # It counts a worker's timeout in whole seconds, and would spin on less.
        app.work = lambda threads=4: App.work(app, threads, worker_timeout=1000)
        return app

    return deploy


@pytest.fixture
def app(request, kind):
    return request.getfixturevalue(kind)(lease="600ms")


def attempt():
    return CurrentMessage.get_current_message().options.get("attempts")


def hold(app, job, count):
    """Leave so many messages of the actor "job" waiting."""
    app.control.pause("@job")
    app.work()
    for number in range(count):
        job.send(number)
    wait_until(lambda: app.control.count() == count, 90)


class Delays(dramatiq.Middleware):
    def __init__(self, broker):
        self.given = []
        broker.add_middleware(self)

    def after_enqueue(self, broker, message, delay):
        self.given += [delay] if delay else []


@pytest.mark.parametrize("kind", ALL)
def test_limited_jobs_that_wait_and_then_fail_once_are_each_retried_once(app):
    calls = []

    def work(number):
        calls.append(number)
        assert calls.count(number) == 2

    hold(app, app.actor(work, rate_limit="10/s", min_backoff=1000, max_backoff=1000), 6)
    app.control.resume("@job")
    wait_until(lambda: len(calls) >= 12 and not app.control.count())
    app.stop()
    assert sorted(calls) == sorted(2 * list(range(6))) and app.dead == []


@pytest.mark.parametrize("kind", ALL)
def test_sends_of_one_key_collapse(app):
    ran = []
    job = app.actor(lambda number: ran.append(number), unique_key="all")
    for number in range(5):
        job.send(number)
    app.work()
    wait_until(lambda: len(ran) + app.count("collapsed") == 5)
    assert ran == [4]


@pytest.mark.parametrize("kind", ALL)
def test_a_delay_does_not_use_up_retry_until(app):
    job = app.actor(lambda: None, rate_limit="1/hour", retry_until="2s")
    app.control.pause("@job")
    job.send_with_options(delay=3000)
    app.work()
    wait_until(lambda: app.control.count() or app.dead)
    assert app.dead == []


@pytest.mark.parametrize("kind", ALL)
def test_a_wait_and_each_failure_count_as_one_attempt(app):
    attempts, is_locked = [], threading.Event()

    def work(fails):
        if not fails:
            is_locked.set()
            wait_until(app.control.count)
            return
        attempts.append(attempt())
        raise ValueError

    job = app.actor(work, overlap_key=True, max_retries=3, min_backoff=1000, max_backoff=1000)
    app.work()
    job.send(False)
    wait_until(is_locked.is_set)
    job.send(True)
    wait_until(lambda: app.dead)
    assert attempts == [2, 3, 4]


@pytest.mark.parametrize("kind", ALL)
def test_a_message_may_bring_its_own_limit(app):
    ran = []
    job = app.actor(lambda: ran.append(1), rate_limit="9/s")
    for _ in range(2):
        job.send_with_options(rate_limit=Limit("1/hour"))
    app.work()
    wait_until(lambda: ran and app.control.count())
    assert ran == [1]


@pytest.mark.parametrize("kind", ALL)
def test_a_message_that_has_waited_and_fails_for_good_reaches_the_dead_letters_without_running_again(app):
    calls = []
    hold(app, app.actor(lambda number: calls.append(number) or 1 / 0, overlap_key=True, throws=ZeroDivisionError), 1)
    app.control.resume("@job")
    (letter,) = wait_until(app.dead_letters, interval=0.1)
    assert letter["args"] == calls == [0]
    # An operator moves it back, as it is.
    app.broker.enqueue(dramatiq.Message(**letter))
    wait_until(lambda: len(calls) == 2)


@pytest.mark.parametrize("kind", ALL)
def test_unguarded_actors_run_while_the_store_is_down_and_held_messages_follow_when_it_is_back(app, redis_server):
    ran = []
    job = app.actor(lambda number: ran.append(number), rate_limit="99/s")
    plain = app.actor(lambda: ran.append("plain"), "plain")
    hold(app, job, 12)
    redis_server.client.save()
    redis_server.kill()
    job.send(12)
    # On SQS, the safety copies are back in the queue by then.
    plain.send_with_options(delay=3000)
    wait_until(lambda: ran)
    redis_server.start()
    app.control.resume("@job")
    wait_until(lambda: len(ran) >= 14)
    assert ran[0] == "plain" and sorted(ran[1:]) == list(range(13))
    # Nothing went round the broker without a pause.
    assert app.pickups.count("job") < 2 * 12 + 25


@pytest.mark.parametrize("kind", WITH_COPIES)
def test_safety_copies_save_messages_from_a_wipe_and_then_leave_the_broker(app, kind, redis_server):
    ran = []
    hold(app, app.actor(lambda number: ran.append(number), rate_limit="2/200ms"), 5)
    redis_server.client.flushall()
    wait_until(lambda: len(ran) >= 5 and not redis_server.client.keys("*:spent"), 60)
    app.stop()
    app.broker.join(app.queue_name, timeout=30 if kind == "sqs" else 30_000)
    assert sorted(ran) == list(range(5))


@pytest.mark.sqs
def test_on_sqs_a_safety_copy_is_delayed_for_the_expected_wait_in_whole_seconds(sqs):
    app = sqs()
    job, delays = app.actor(lambda: None, rate_limit="1/100500ms"), Delays(app.broker)
    for _ in range(3):
        job.send()
    app.work(threads=1)
    first, second = wait_until(lambda: delays.given if len(delays.given) == 2 else None)
    assert 60_000 < first <= 102_000 < second <= 203_000 and first % 1000 == second % 1000 == 0


@pytest.mark.sqs
def test_on_sqs_a_safety_copy_that_cannot_be_sent_is_tried_again(sqs):
    from botocore.exceptions import EndpointConnectionError

    app, failures = sqs(), []
    job = app.actor(lambda: None, rate_limit="1/s")

    def fail_twice(**_):
        if len(failures) < 2:
            failures.append(1)
            raise EndpointConnectionError(endpoint_url="http://127.0.0.1")

    job.send(), job.send()
    app.broker.sqs.meta.client.meta.events.register("before-call.sqs.SendMessage", fail_twice)
    app.work()
    # A delivery that is never acknowledged would stay for 12 hours.
    app.broker.join(app.queue_name, timeout=20)
    assert len(failures) == 2 and len(app.pickups) == 3


@pytest.mark.postgres
def test_on_postgres_a_message_that_is_released_for_no_time_comes_back(postgres, monkeypatch):
    from dramatiq_pg.broker import PostgresConsumer

    app, ran = postgres(), []
    job = app.actor(lambda: ran.append(1), rate_limit="1/3s", rate_limit_release=0)
    ack = PostgresConsumer.ack
    monkeypatch.setattr(PostgresConsumer, "ack", lambda *arguments: time.sleep(0.2) or ack(*arguments))
    app.work()
    job.send(), job.send()
    wait_until(lambda: len(ran) == 2, 15)
    assert app.count("released")


@pytest.mark.postgres
def test_postgres_is_refused_unless_messages_wait_in_the_store(postgres):
    with pytest.raises(MiddlewareError, match="one row for a message.*DRAMATIQ_GUARDS_WAITING=store"):
        postgres(waiting=None).actor(lambda: None, rate_limit="1/s")


@pytest.mark.rabbitmq
def test_a_broker_whose_delays_are_too_short_for_safety_copies_is_refused(kombu):
    from dramatiq_kombu_broker import DefaultDramatiqTopology

    topology = DefaultDramatiqTopology(max_delay_time=timedelta(minutes=5))
    with pytest.raises(MiddlewareError, match="max_delay_time.*DRAMATIQ_GUARDS_WAITING=store"):
        kombu(topology).actor(lambda: None, rate_limit="1/s")


@pytest.mark.rabbitmq
def test_on_a_quorum_queue_thousands_of_safety_copies_hide_no_delayed_message(quorum, monkeypatch):
    monkeypatch.setattr(dramatiq.worker, "DELAY_QUEUE_PREFETCH", 500, raising=False)
    app, ran = quorum(), []
    plain, delays = app.actor(lambda: ran.append(1), "plain"), Delays(app.broker)
    hold(app, app.actor(lambda number: None, rate_limit="1/s"), 2100)
    wait_until(lambda: len(delays.given) >= 2100)
    plain.send_with_options(delay=1)
    wait_until(lambda: ran)


@pytest.mark.rabbitmq
def test_on_a_quorum_queue_a_safety_copy_outlives_more_restarts_than_the_delivery_limit(quorum, redis_server):
    app, ran = quorum({"x-delivery-limit": 3}), []
    plain = app.actor(lambda: ran.append("plain"), "plain")
    hold(app, app.actor(lambda number: ran.append(number), rate_limit="1/s"), 1)
    for restart in range(1, 7):
        app.stop()
        app.work()
        plain.send_with_options(delay=300)
        wait_until(lambda: len(ran) == restart)  # noqa: B023
    assert app.dead_letters() == []
    redis_server.client.flushall()
    wait_until(lambda: 0 in ran)


@pytest.mark.rabbitmq
def test_a_message_that_has_waited_says_whether_it_was_redelivered(classic):
    app, seen = classic(), []
    job = app.actor(
        lambda _: seen.append(getattr(CurrentMessage.get_current_message(), "redelivered", None)), rate_limit="1/s"
    )
    hold(app, job, 1)
    app.control.resume("@job")
    assert wait_until(lambda: seen) == [False]


@pytest.mark.rabbitmq
def test_a_delay_queue_that_is_deleted_is_made_and_consumed_again(classic, rabbit):
    app, ran = classic(), []
    job = app.actor(lambda: ran.append(1), rate_limit="9/s")
    app.work()
    job.send_with_options(delay=1)
    wait_until(lambda: ran)
    with rabbit.connect() as connection:
        connection.channel().queue_delete(f"{app.queue_name}.DQ")
    wait_until(lambda: job.send_with_options(delay=1) and len(ran) > 1, interval=0.2)
