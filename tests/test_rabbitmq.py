"""RabbitMQ as the broker, with a Redis store."""

import json
import uuid

import pytest
from support import most_at_once, most_in_window, wait_until
from support.servers import RabbitServer

pytestmark = pytest.mark.rabbitmq


@pytest.fixture(scope="module")
def rabbit():
    with RabbitServer() as server:
        yield server


@pytest.fixture
def on_rabbit(rabbit, fleet, redis_server):
    def on_rabbit(options, work="pass", **variables):
        source = f"""
            broker = make_broker()

            @dramatiq.actor(queue_name=os.environ["QUEUE"], {options})
            def job(number):
                with span(number=number):
                    {work}
        """
        queue = f"q{uuid.uuid4().hex}"
        return fleet(source, rabbit.url, QUEUE=queue, DRAMATIQ_GUARDS_REDIS_URL=redis_server.url, **variables)

    return on_rabbit


def backlog(workers, count):
    workers.start()
    workers.run(f"for number in range({count}): job.send(number)\nbroker.close()")


def each_ran_once(workers, count):
    runs = workers.wait_for("run", count, timeout=120)
    assert sorted(run["number"] for run in runs) == list(range(count))
    assert workers.records("dead") == []
    return runs


def test_600_jobs_at_20_a_second_wait_in_the_broker(on_rabbit):
    backlog(workers := on_rabbit('rate_limit="20/s", max_retries=1'), 600)
    runs = each_ran_once(workers, 600)
    assert most_in_window([run["start"] for run in runs], 1) <= 20
    assert len(workers.records("pickup")) <= 3 * 600
    assert "Messages wait in the broker" in workers.log


def test_flushing_the_store_loses_no_message(on_rabbit, redis_server):
    backlog(workers := on_rabbit('rate_limit="20/s", max_retries=1'), 100)
    workers.wait_for("run", 30)
    redis_server.client.flushall()
    each_ran_once(workers, 100)


@pytest.mark.parametrize("waiting", ["broker", "store"])
def test_all_three_guards(on_rabbit, waiting):
    options = """rate_limit="20/s", overlap_key=lambda number: number % 10, max_retries=4,
                 exception_threshold=1, exception_decay="1s", exception_backoff=0"""
    work = 'time.sleep(0.02); assert number != 30 or not once("failed")'
    backlog(workers := on_rabbit(options, work, DRAMATIQ_GUARDS_WAITING=waiting), 80)
    runs = each_ran_once(workers, 80)
    assert most_in_window([each["start"] for each in workers.records("start")], 1) <= 20
    assert all(most_at_once([(r["start"], r["end"]) for r in runs if r["number"] % 10 == k]) == 1 for k in range(10))
    assert len(workers.records("circuit_closed")) == 1


@pytest.mark.parametrize("policy", ["WAIT", "'5h'"])
def test_a_wait_of_hours_goes_in_hops(on_rabbit, rabbit, policy):
    workers = on_rabbit(f'rate_limit="1/5h", rate_limit_release={policy}')
    group = workers.start(1)
    workers.run("job.send(0), job.send(1)\nbroker.close()")
    workers.wait_for("released")
    workers.stop(group)
    with rabbit.connect() as connection:
        channel = connection.channel()
        body = wait_until(lambda: channel.basic_get(workers.environment["QUEUE"] + ".DQ")[2])
    message = json.loads(body)
    assert 14 < (message["options"]["eta"] - message["message_timestamp"]) / 60_000 < 16


def test_a_workers_next_copies_are_confirmed(on_rabbit):
    backlog(workers := on_rabbit('rate_limit="9/s"', 'record("confirms", on=broker.channel._delivery_confirmation)'), 1)
    assert workers.wait_for("confirms")[0]["on"]
