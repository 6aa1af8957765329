"""Each kind of Redis as the store."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from support import most_at_once, most_in_window, wait_until
from support.servers import RedisServer, free_port

from dramatiq_guards._store import client_for

APP = """
    import redis

    broker = make_broker(client={client}, lease="2s")

    @dramatiq.actor(rate_limit=[Limit("20/s"), Limit("9/s", by=lambda number: number % 4, burst=3)], max_retries=5,
                    overlap_key=lambda number: f"é{{number % 8}}", exception_threshold=1, exception_decay="200ms",
                    exception_backoff="100ms")
    def job(number):
        with span(number=number):
            time.sleep(0.01)
            assert number != 10 or not once("failed")
"""


def begin(fleet, client, waiting):
    workers = fleet(APP.format(client=client), DRAMATIQ_GUARDS_WAITING=waiting)
    workers.start()
    workers.run("for number in range(80): job.send(number)")
    workers.wait_for("run", 25)
    return workers


def check_everything_ran(workers):
    wait_until(lambda: {run["number"] for run in workers.records("run")} == set(range(80)), 90)
    assert workers.records("dead") == []
    workers.run("Control(broker).pause('@job'); assert Control(broker).status()")


def check_the_guards_held(workers):
    runs = workers.records("run")
    assert len(runs) == 80 and most_in_window([run["start"] for run in runs], 1) <= 20
    assert all(most_at_once([(r["start"], r["end"]) for r in runs if r["number"] % 8 == k]) == 1 for k in range(8))


@pytest.mark.parametrize("options", ["decode_responses=True", "protocol=2", "protocol=3"])
def test_a_users_own_client(fleet, redis_server, options):
    workers = begin(fleet, f"redis.Redis(host='127.0.0.1', port={redis_server.port}, db=3, {options})", "store")
    check_everything_ran(workers)
    check_the_guards_held(workers)


def test_cluster(fleet, cleanup):
    bus_ports = [free_port() for _ in range(3)]
    nodes = [
        cleanup.enter_context(RedisServer("--cluster-enabled", "yes", "--cluster-port", str(p))) for p in bus_ports
    ]
    for index, node in enumerate(nodes):
        node.client.execute_command("CLUSTER", "ADDSLOTS", *range(16384 * index // 3, 16384 * (index + 1) // 3))
        node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, bus_ports[0])
    wait_until(lambda: all("cluster_state:ok" in str(node.client.execute_command("CLUSTER", "INFO")) for node in nodes))
    workers = begin(fleet, f"redis.RedisCluster(host='127.0.0.1', port={nodes[0].port})", "store")
    check_everything_ran(workers)
    check_the_guards_held(workers)


def test_sentinel_through_a_failover(fleet, cleanup):
    primary = cleanup.enter_context(RedisServer("--repl-diskless-sync-delay", "0"))
    replica = cleanup.enter_context(RedisServer("--replicaof", "127.0.0.1", str(primary.port)))
    wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up")
    config = f"sentinel monitor store 127.0.0.1 {primary.port} 1\nsentinel down-after-milliseconds store 1000\n"
    sentinel = cleanup.enter_context(RedisServer("--sentinel", config=config))
    wait_until(lambda: redis.Sentinel([("127.0.0.1", sentinel.port)]).discover_slaves("store"))
    workers = begin(fleet, f"redis.Sentinel([('127.0.0.1', {sentinel.port})]).master_for('store')", "broker")
    primary.kill()
    check_everything_ran(workers)
    assert replica.client.info("replication")["role"] == "master"
    assert len(workers.records("run")) == 80


def test_threads_that_connect_at_once_share_one_in_process_store(cleanup):
    cleanup.callback(sys.setswitchinterval, sys.getswitchinterval())
    sys.setswitchinterval(1e-6)

    def count(client, together):
        together.wait()
        return client.incr("count")

    with ThreadPoolExecutor(3) as threads:
        for _ in range(300):
            counts = threads.map(count, [client_for("memory://")] * 3, [threading.Barrier(3)] * 3)
            assert sorted(counts) == [1, 2, 3]
