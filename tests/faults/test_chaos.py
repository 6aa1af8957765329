"""Real senders, workers and stores that are killed at random."""

import os
import random
import time
from collections import defaultdict

import pytest
from support import chaos, most_at_once, wait_until
from support.servers import RedisServer


@pytest.mark.newest_only
def test_a_short_chaos_run(tmp_path):
    report = chaos.run(messages=1500, rate=100, seed=1, folder=tmp_path)
    assert report.worker_kills and report.redis_kills
    assert (report.lost, report.windows_over_quota, report.overlaps, report.keys_out_of_order) == (0, 0, 0, 0)
    assert report.repeats <= report.most_repeats


UNIQUE_APP = """
    def die_at(step, message):
        if message.options.get("dies") == step and once(message.message_id):
            os.kill(os.getpid(), signal.SIGKILL)

    class Faults(dramatiq.Middleware):
        def before_process_message(self, broker, message):
            die_at("at pickup", message)

        def after_process_message(self, broker, message, **ending):
            die_at("after the run", message)

        def after_skip_message(self, broker, message):
            die_at("after a skip", message)

    broker = make_broker([Faults()], lease="1s")

    def work(key, version):
        start, message = time.monotonic(), dramatiq.middleware.CurrentMessage.get_current_message()
        die_at("in the run", message)
        time.sleep(0.02)
        record("run", key=key, version=version, start=start)
        assert not (message.options.get("fails") and once(f"failed {key} {version}"))

    usual = {"unique_key": "{key}", "max_backoff": 100}
    actors = [
        dramatiq.actor(work, actor_name="plain", **usual),
        dramatiq.actor(work, actor_name="debounced", debounce="100ms", **usual),
        dramatiq.actor(work, actor_name="limited", rate_limit="50/s", overlap_key=True, overlap_limit=3, **usual),
    ]

    def send(key, version, fault=None, **options):
        def enqueue(queue, id, body):
            if fault == "fails":
                raise ConnectionError
            if fault != "killed before":
                do_enqueue(queue, id, body)
                record("sent", key=key, version=version)
            if fault == "duplicated":
                do_enqueue(queue, id[::-1], body.replace(id.encode(), id[::-1].encode()))
            if fault in ("killed before", "killed after"):
                os.kill(os.getpid(), signal.SIGKILL)

        if pid := os.fork():
            return os.waitpid(pid, 0)
        do_enqueue, broker.do_enqueue = broker.do_enqueue, enqueue
        try:
            actors[key % 3].send_with_options(args=(key, version), **options)
        finally:
            os._exit(0)
"""
SENDERS_FAULTS = [None] * 4 + ["fails", "killed before", "killed after", "duplicated"]
WORKERS_DEATHS = ["at pickup", "in the run", "after the run", "after a skip"]
KEYS = 24


@pytest.mark.newest_only
@pytest.mark.parametrize("seed", [int(os.environ.get("GUARDS_TEST_SEED", 1))])
def test_real_senders_and_workers_are_killed_and_no_last_send_is_lost(fleet, redis_server, cleanup, seed):
    chance, store = random.Random(seed), cleanup.enter_context(RedisServer("--appendfsync", "always", durable=True))
    workers = fleet(UNIQUE_APP, TEST_REDELIVER="1", DRAMATIQ_GUARDS_REDIS_URL=store.url)
    groups, versions = [workers.start(1, 4, wait=False) for _ in range(2)], iter(range(10**6))

    def send(plans):
        workers.run(f"for key, version, options in {plans}: send(key, version, **options)")

    def plan(**options):
        faults = {"fault": chance.choice(SENDERS_FAULTS), "fails": chance.random() < 0.2}
        return chance.randrange(KEYS), next(versions), faults | options

    def unanswered(since):
        for index, group in enumerate(groups):
            if group.poll() is not None:
                groups[index] = workers.start(1, 4, wait=False)
        last = {each["key"]: each["version"] for each in workers.records("sent") if each["at"] > since}
        return last.items() - {(run["key"], run["version"]) for run in workers.records("run")}

    send([plan() for _ in range(30)])
    redis_server.client.delete("dramatiq:default", "dramatiq:default.msgs")
    flushed_at = time.monotonic()
    for deaths in (WORKERS_DEATHS[:2], (), WORKERS_DEATHS[2:]):
        plans = [plan(dies=each, fault=None) for each in deaths] + [plan() for _ in range(30)]
        chance.shuffle(plans)
        if not deaths:
            store.kill()
        send([(key, next(versions), options) for key, _, options in plans])
        if not deaths:
            store.start()
        unanswered(flushed_at)
    wait_until(lambda: not unanswered(flushed_at), 90, 0.1)

    calm_at = time.monotonic()
    send([(key, next(versions), {}) for key in range(KEYS)])
    wait_until(lambda: not unanswered(calm_at), 90, 0.1)
    spans = defaultdict(list)
    for run in workers.records("run"):
        spans[run["key"]].append((run["start"], run["at"]))
    assert max(map(most_at_once, spans.values())) == 1
    assert workers.records("collapsed") and workers.records("dead") == []
