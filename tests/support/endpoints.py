"""Ordered webhooks from two senders, while runs fail, a service is down, and a worker and the store are killed."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from . import wait_until
from .fleet import Fleet
from .servers import RedisServer

APP = """
    import random

    broker = make_broker(lease="3s")

    @dramatiq.actor(queue_name="endpoints", overlap_key="{endpoint}", overlap_ordered=True, max_retries=50,
                    min_backoff=20, max_backoff=50, exception_when=ConnectionError, exception_threshold=5,
                    exception_decay="500ms", exception_backoff="20ms", exception_report=False)
    def deliver(endpoint, number):
        with span(endpoint=endpoint, number=number):
            if Path("outage").exists():
                raise ConnectionError
            assert not (random.Random(f"{endpoint} {number}").random() < 0.1 and once(f"{endpoint} {number}"))
"""


def check_order(keys, each, folder, rabbit=None):
    with (
        RedisServer(durable=True) as redis,
        Fleet(folder, APP, (rabbit or redis).url, TEST_REDELIVER="1", DRAMATIQ_GUARDS_REDIS_URL=redis.url) as workers,
        ThreadPoolExecutor() as senders,
    ):

        def send(numbers, endpoints):
            workers.run(f"for n in {numbers}:\n for e in {endpoints}: deliver.send(e, n)\nbroker.close()")

        def done():
            return len({(run["endpoint"], run["number"]) for run in workers.records("run")})

        def send_from_two(numbers, halves):
            for sent in [senders.submit(send, numbers, range(half, keys, 2)) for half in halves]:
                sent.result()

        groups = [workers.start(1) for _ in range(2)]
        send_from_two(range(each // 2), (0, 1))
        workers.touch("outage")
        # Each key's later messages come from another process than its earlier ones.
        send_from_two(range(each // 2, each), (1, 0))
        workers.wait_for("circuit_opened")
        (workers.folder / "outage").unlink()
        for share, fault in ((0.6, "worker"), (0.75, "redis")):
            wait_until(lambda share=share: done() >= share * keys * each, 120, 0.005)
            if fault == "worker":
                workers.kill(groups[0])
                workers.start(1, wait=False)
            else:
                redis.kill()
                redis.start()
        wait_until(lambda: done() == keys * each, 120)
        wait_until(lambda: workers.run("print(Control(broker).count())") == "0\n")

        started = defaultdict(list)
        for start in sorted(workers.records("start"), key=lambda start: start["start"]):
            started[start["endpoint"]].append(start["number"])
        assert [endpoint for endpoint, numbers in started.items() if numbers != sorted(numbers)] == []
        assert workers.records("dead") == []
