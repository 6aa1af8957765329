"""RabbitMQ as the broker, with a Redis store."""

import json
import textwrap
import uuid
from pathlib import Path

import pytest
from support import chaos, endpoints, most_at_once, most_in_window, tenants, wait_until

pytestmark = pytest.mark.rabbitmq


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


def test_200_jobs_at_20_a_second_wait_in_the_broker(on_rabbit):
    backlog(workers := on_rabbit('rate_limit="20/s", max_retries=1'), 200)
    runs = each_ran_once(workers, 200)
    assert most_in_window([run["start"] for run in runs], 1) <= 20
    assert len(workers.records("pickup")) <= 2.05 * 200
    assert "Messages wait in the broker" in workers.log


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


def test_a_backlog_larger_than_the_prefetch_neither_stalls_nor_hides_a_delayed_message(on_rabbit):
    workers = on_rabbit('rate_limit="10/s", max_retries=1', dramatiq_delay_queue_prefetch="50")
    with open(workers.folder / "app.py", "a") as app:
        app.write("\nplain = dramatiq.actor(lambda: record('plain'), actor_name='plain', queue_name=job.queue_name)")
    backlog(workers, 1000)
    workers.wait_for("released", 900)
    workers.run("plain.send_with_options(delay=100)\nbroker.close()")
    workers.wait_for("plain")
    workers.wait_for("run", len(workers.records("run")) + 20)


def test_a_wipe_repeats_no_message_that_was_running_or_had_finished(on_rabbit, redis_server):
    work = 'while number % 10 == 9 and not Path("go").exists(): time.sleep(0.02)'
    backlog(workers := on_rabbit('rate_limit="20/s", max_retries=1', work), 100)
    workers.wait_for("run", 40)
    redis_server.client.flushall()
    workers.wait_for("run", 90)
    workers.touch("go")
    each_ran_once(workers, 100)
    assert len(workers.records("start")) == 100


@pytest.mark.parametrize("waiting", ["broker", "store"])
def test_a_taken_message_that_fails_for_good_reaches_the_dead_letters(on_rabbit, rabbit, waiting):
    workers = on_rabbit("overlap_key=True, max_retries=1", "1 / 0", DRAMATIQ_GUARDS_WAITING=waiting)
    workers.run("Control(broker).pause('@job')")
    backlog(workers, 1)
    workers.wait_for("released")
    workers.run("Control(broker).resume('@job')")
    workers.wait_for("dead")
    with rabbit.connect() as connection:
        channel = connection.channel()
        assert json.loads(wait_until(lambda: channel.basic_get(workers.environment["QUEUE"] + ".XQ")[2]))["args"] == [0]


def test_two_pools_with_different_actors_run_only_their_own(rabbit, fleet, redis_server):
    source = """
        broker = make_broker(limiters={"api": "20/s"}, waiting="store")

        @dramatiq.actor(actor_name=os.environ["POOL"], queue_name=os.environ["POOL"], rate_limit="api", max_retries=1)
        def job(pool):
            record("run", is_own=pool == os.environ["POOL"])
    """
    workers = fleet(source, rabbit.url, DRAMATIQ_GUARDS_REDIS_URL=redis_server.url)
    pools = [f"pool{uuid.uuid4().hex}" for _ in range(2)]
    for pool in pools:
        workers.start(1, POOL=pool)
    for pool in pools:
        workers.run(f"for _ in range(40): job.send({pool!r})\nbroker.close()", POOL=pool)
    assert {run["is_own"] for run in workers.wait_for("run", 80)} == {True} and workers.records("dead") == []


def test_a_short_chaos_run(tmp_path, rabbit):
    report = chaos.run(messages=1500, rate=100, seed=1, folder=tmp_path, rabbit=rabbit)
    assert report.worker_kills and report.redis_kills
    assert (report.lost, report.windows_over_quota, report.overlaps, report.keys_out_of_order) == (0, 0, 0, 0)
    assert report.repeats <= report.most_repeats


def test_the_readmes_app(rabbit, fleet, redis_server):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    source = readme.split("```python\n")[1].split("```")[0].replace("redis import RedisBroker", "rabbitmq import *")
    workers = fleet(
        "from tasks import *\nfrom support.app import Recorder\nbroker.add_middleware(Recorder())",
        DRAMATIQ_GUARDS_REDIS_URL=redis_server.url,
    )
    source = source.replace('RedisBroker(url="redis://localhost:6379/0")', f"RabbitmqBroker(url={rabbit.url!r})")
    (workers.folder / "tasks.py").write_text(source.replace("100/min", "100/8s"))
    workers.run("for number in range(150): geocode.send(number)\nbroker.close()")
    workers.start(PYTHONUNBUFFERED="1")
    wait_until(lambda: workers.log.count("Geocoded") == 150)
    assert 150 < len(workers.records("pickup")) <= 200 and "Messages wait in the broker" in workers.log


def test_shares_and_random_transfers_on_two_pools(rabbit, fleet, redis_server):
    workers = tenants.two_pools(fleet, rabbit.url, DRAMATIQ_GUARDS_REDIS_URL=redis_server.url)
    tenants.check_shares(workers)
    tenants.check_transfers(workers)


@pytest.mark.parametrize("options", ['unique_key="all"', 'unique_key="all", debounce="300ms", rate_limit="5/s"'])
def test_sends_of_one_key_collapse_with_and_without_workers(on_rabbit, options):
    workers = on_rabbit(options, "time.sleep(1)")
    workers.run("for number in range(50): job.send(number)\nbroker.close()")
    workers.start()
    workers.wait_for("run")
    workers.run("for number in range(50, 100): job.send(number)\nbroker.close()")
    wait_until(lambda: len(workers.records("run")) + len(workers.records("collapsed")) == 100)
    numbers = [run["number"] for run in workers.records("run")]
    assert (numbers[0], numbers[-1]) == (49, 99) and len(numbers) <= 3


def test_a_worker_that_dies_while_it_passes_on_delayed_messages_repeats_only_the_last(on_rabbit):
    """An outage of the store sends every guarded message through the delay queue, so there may be thousands."""
    workers = on_rabbit("max_retries=1")
    dies = """
        class Dies(dramatiq.Middleware):
            passed_on = 0

            def after_enqueue(self, broker, message, delay):
                self.passed_on += delay is None
                if self.passed_on == 150 and once("died"):
                    os.kill(os.getpid(), signal.SIGKILL)

        broker.add_middleware(Dies())
    """
    with open(workers.folder / "app.py", "a") as app:
        app.write("\n" + textwrap.dedent(dies))
    workers.run("for number in range(200): job.send_with_options(args=[number], delay=1)\nbroker.close()")
    workers.start(1, wait=False).wait(60)
    workers.start(1)
    wait_until(lambda: len({run["number"] for run in workers.records("run")}) == 200)
    # The queue is in order, so any repeat comes before the last message. Those in the threads' hands may repeat.
    assert len(workers.records("run")) <= 200 + 20


def test_no_ordered_key_loses_its_order_through_failures_an_outage_and_kills(rabbit, tmp_path):
    endpoints.check_order(300, 20, tmp_path, rabbit)
