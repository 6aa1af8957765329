"""Each kind of Redis as the store."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import dramatiq
import pytest
import redis
import valkey
from conftest import App, usual_middleware
from dramatiq.brokers.redis import RedisBroker
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry
from support import most_at_once, most_in_window, wait_until
from support.proxy import Proxy
from support.servers import RedisServer, cluster, replicated, sentinel_of

from dramatiq_guards import ConfigurationError, install
from dramatiq_guards._store import failover
from dramatiq_guards._store.clients import client_for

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


def client_of(*sentinels):
    return f"redis.Sentinel({[('127.0.0.1', each.port) for each in sentinels]}).master_for('store')"


def client_through_promotion(server):
    """Sentinel closes the connections of the replica that it promotes."""
    return redis.Redis("127.0.0.1", server.port, retry=Retry(NoBackoff(), 3), retry_on_error=[redis.ConnectionError])


def subscribers(server):
    return client_through_promotion(server).pubsub_numsub("{dramatiq-guards}:v2:news")[0][1]


def waits(server):
    return server.client.info("commandstats").get("cmdstat_wait", {}).get("calls", 0)


def check_everything_ran(workers, count=80):
    wait_until(lambda: {run["number"] for run in workers.records("run")} == set(range(count)), 90)
    assert workers.records("dead") == []
    workers.run("Control(broker).pause('@job'); assert Control(broker).status()")


def check_the_guards_held(workers, count=80):
    runs = workers.records("run")
    assert len(runs) == count and most_in_window([run["start"] for run in runs], 1) <= 20
    assert all(most_at_once([(r["start"], r["end"]) for r in runs if r["number"] % 8 == k]) == 1 for k in range(8))


@pytest.mark.parametrize("options", ["decode_responses=True", "protocol=2", "protocol=3"])
def test_a_users_own_client(fleet, redis_server, options):
    workers = begin(fleet, f"redis.Redis(host='127.0.0.1', port={redis_server.port}, db=3, {options})", "store")
    check_everything_ran(workers)
    check_the_guards_held(workers)


def test_cluster_through_a_failover_with_a_client_that_reads_from_replicas(fleet, cleanup):
    *primaries, replica = cluster(cleanup, 3, spares=1)
    owner = primaries[key_slot(b"{dramatiq-guards}") * 3 // 16384]
    owner_id = owner.client.execute_command("CLUSTER", "MYID")
    wait_until(lambda: owner_id.decode() in str(replica.client.execute_command("CLUSTER", "NODES")))
    replica.client.execute_command("CLUSTER", "REPLICATE", owner_id)
    wait_until(lambda: all(str(each.client.execute_command("CLUSTER", "NODES")).count("slave") for each in primaries))
    wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up")
    client = f"redis.RedisCluster(host='127.0.0.1', port={owner.port}, read_from_replicas=True)"
    workers = begin(fleet, client, "store")
    replica.client.execute_command("CLUSTER", "FAILOVER")
    wait_until(lambda: owner.client.info("replication")["role"] == "slave")
    workers.run("job.send(80)")
    check_everything_ran(workers, 81)
    check_the_guards_held(workers, 81)
    wait_until(lambda: subscribers(replica) == 2)


def test_cluster_while_the_stores_slot_moves(fleet, cleanup):
    nodes, slot = cluster(cleanup, 2), key_slot(b"{dramatiq-guards}")
    source, target = nodes if slot < 8192 else reversed(nodes)
    source_id, target_id = (node.client.execute_command("CLUSTER", "MYID") for node in (source, target))
    workers = begin(fleet, f"redis.RedisCluster(host='127.0.0.1', port={source.port})", "store")
    target.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    workers.wait_for("store_error")
    while keys := source.client.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 10):
        source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)
    for node in (target, source):
        node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
    check_everything_ran(workers)
    check_the_guards_held(workers)


def test_sentinel_when_the_primary_is_killed(fleet, cleanup):
    primary, replica = replicated(cleanup, 1)
    workers = begin(fleet, client_of(sentinel_of(cleanup, primary, down_after=1000)), "store")
    primary.kill()
    check_everything_ran(workers)
    assert replica.client.info("replication")["role"] == "master"
    assert most_in_window([run["start"] for run in workers.records("run")], 1) <= 20


@pytest.mark.parametrize("waiting", ["store", "broker"])
def test_sentinel_through_a_planned_failover(fleet, cleanup, waiting):
    primary, *replicas = replicated(cleanup, 2)
    # Workers ask first a Sentinel that is not the one that runs the failover.
    bystander, leader = sentinel_of(cleanup, primary), sentinel_of(cleanup, primary)
    workers = begin(fleet, client_of(bystander, leader), waiting)
    workers.run(f"""
        for number in range(80, 120):
            job.send(number)
            time.sleep(0.03)
            if number == 85:
                redis.Redis("127.0.0.1", {leader.port}).execute_command("SENTINEL", "FAILOVER", "store")
    """)
    wait_until(lambda: sum(map(subscribers, replicas)) == 2)
    assert primary.client.info("replication")["role"] == "master", "workers moved only when they were thrown off"
    check_everything_ran(workers, 120)
    check_the_guards_held(workers, 120)


@pytest.mark.parametrize("ending", ["retry", "dead letter"])
def test_sentinel_as_the_broker_too_keeps_what_a_taken_message_sends_to_the_former_primary(cleanup, ending):
    primary, replica = replicated(cleanup, 1)
    sentinel = sentinel_of(cleanup, primary)
    broker = RedisBroker(
        client=redis.Sentinel([("127.0.0.1", sentinel.port)]).master_for("store"), middleware=usual_middleware()
    )
    app, runs = App(broker, cleanup, lease="2s"), []
    successor = client_through_promotion(replica)

    @dramatiq.actor(overlap_key=True, throws=KeyError)
    def job():
        runs.append("job")
        if len(runs) == 1:
            sentinel.client.execute_command("SENTINEL", "FAILOVER", "store")
            wait_until(lambda: successor.info("replication")["role"] == "master", interval=0)
        raise ValueError if ending == "retry" else KeyError

    app.control.pause("@job")
    app.work()
    job.send()
    app.broker.join("default")
    app.control.resume("@job")
    wait_until(lambda: runs and not successor.exists("{dramatiq-guards}:v3:waiters"))
    assert successor.exists("dramatiq:default.DQ.msgs" if ending == "retry" else "dramatiq:default.XQ")


def test_sentinel_with_a_replica_that_freezes_and_dies(on_redis, cleanup):
    primary, replica = replicated(cleanup, 1)
    client = redis.Sentinel([("127.0.0.1", sentinel_of(cleanup, primary).port)]).master_for("store")
    app, runs = on_redis(client=client), []
    job = dramatiq.actor(lambda: runs.append(1), actor_name="job", overlap_key=True)
    app.work()
    for count, fault in enumerate([replica.freeze, replica.kill], 1):
        fault()
        job.send()
        wait_until(lambda count=count: len(runs) == count)
    assert app.count("store_error") == 0


@pytest.mark.parametrize("fate", ["promoted", "killed"])
def test_the_broker_keeps_a_message_until_the_stores_replica_has_it(on_redis, cleanup, monkeypatch, fate):
    """The store is behind one address, as with a proxy, so there is no Sentinel to ask."""
    monkeypatch.setattr(failover, "DOUBT_SECONDS", 1 if fate == "killed" else 60)
    primary, replica = replicated(cleanup, 1)
    proxy = cleanup.enter_context(Proxy(primary.port))
    app, runs = on_redis(url=proxy.url, waiting="store"), []
    job = dramatiq.actor(lambda: runs.append(1), actor_name="job", overlap_key=True)
    app.control.pause("@job")
    app.work()
    replica.kill() if fate == "killed" else replica.client.execute_command("REPLICAOF", "NO", "ONE")
    job.send()
    wait_until(lambda: primary.client.exists("{dramatiq-guards}:v3:waiters"))
    if fate == "promoted":
        proxy.upstream = ("127.0.0.1", replica.port)
        primary.client.execute_command("REPLICAOF", "127.0.0.1", replica.port)
    app.broker.join("default", timeout=30_000)
    app.control.resume("@job")
    assert wait_until(lambda: runs) == [1]


def test_a_store_with_no_replica_is_never_waited_for(on_redis, cleanup):
    store = cleanup.enter_context(RedisServer())
    app = on_redis(url=store.url, waiting="store")
    job = dramatiq.actor(lambda: None, actor_name="job", rate_limit="1/hour")
    app.work()
    store.client.config_resetstat()
    for _ in range(20):
        job.send()
    wait_until(lambda: app.count("released") == 19)
    assert waits(store) == 0


def test_a_client_that_cannot_be_the_store_is_refused_with_the_fix():
    broker = RedisBroker(client=valkey.Valkey())
    install(broker)
    with pytest.raises(ConfigurationError, match=r"broker's client.* use a redis\.Redis"):
        dramatiq.actor(lambda: None, actor_name="job", broker=broker, rate_limit="1/s")
    with pytest.raises(ConfigurationError, match="master_for"):
        install(RedisBroker(), client=redis.Sentinel([]).slave_for("store"))


def test_a_broker_with_a_valkey_client_and_a_url_for_the_guards(redis_server, cleanup):
    broker = RedisBroker(client=valkey.Valkey("127.0.0.1", redis_server.port), middleware=usual_middleware())
    app, runs = App(broker, cleanup, url=redis_server.url), []
    job = dramatiq.actor(lambda: runs.append(1), actor_name="job", rate_limit="2/200ms", max_retries=1)
    app.work()
    for _ in range(5):
        job.send()
    wait_until(lambda: len(runs) == 5)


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
