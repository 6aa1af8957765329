"""Who goes next behind a very long line, what a start costs among many tenants, and the shares that they get."""

import itertools
import tempfile
import time
from collections import Counter
from contextlib import closing

from support.fleet import Fleet
from support.servers import RedisServer

from dramatiq_guards._guards.rate.claim import RateClaim, Rule
from dramatiq_guards._lines import Arrival, Done, Join, Step
from dramatiq_guards._lines.claims import Needs, Route, stored
from dramatiq_guards._ops.operator import Operator
from dramatiq_guards._store import Store

ROUTE = Route("broker", "default", "job")
#: So large that a start never waits for quota, and only the line's own cost shows.
CLAIM = RateClaim("rate:api", True, (Rule.of("a", 10**9, 1000, None, 1, False),))
STARTS = 3000

APP = """
    broker = make_broker(limiters={"api": Limit("200/s", cost=lambda cost: cost)})

    @dramatiq.actor(rate_limit="api", fair_key="{tenant}", fair_weight=lambda weight: weight)
    def job(tenant, weight, cost):
        record("run", tenant=tenant, cost=cost)
"""


class LongLine:
    """One line in the store, with no workers: filling it through a broker would take minutes."""

    def __init__(self, server):
        self.server, self.store = server, Store(server.client, prefix="benchmark", lease=3_600_000)
        self._ids, self._done = map(str, itertools.count()), []

    def close(self):
        self.store.connections.close()

    def join(self, tenant, priority=0):
        id = next(self._ids)
        needs = stored(Needs(ROUTE, (CLAIM,), priority, 60_000, tenant, fair=True, fixed=(CLAIM.key,)))
        Join([Arrival(id, id, needs.name)], dict([needs])).run(self.store, b"message")
        return id

    def fill(self, tenants):
        Operator(self.store).steer("pause", [CLAIM.key], scopes={})
        for tenant in tenants:
            self.join(tenant)
        Operator(self.store).steer("resume", [CLAIM.key])

    def start_next(self):
        """As one thread does: its acknowledgement goes with its next take."""
        step = Step(done=self._done, tokens=[next(self._ids)], addresses=[ROUTE.address], priorities=[0])
        (taken,) = step.run(self.store).taken
        self._done = [Done(taken.token, taken.id, taken.origin, False, False)]
        return taken.id

    def place_of(self, id):
        return next((f"{place}" for place in range(1, 101) if self.start_next() == id), "over 100")

    def microseconds_a_start(self):
        """The CPU time of the store and of the client together."""
        before = self.server.cpu_seconds() + time.process_time()
        for _ in range(STARTS):
            self.start_next()
        return (self.server.cpu_seconds() + time.process_time() - before) / STARTS * 1e6


def long_lines(length):
    with RedisServer() as server, closing(LongLine(server)) as line:
        line.fill(["campaign"] * length)
        alone = line.microseconds_a_start()
        line.fill(["campaign"] * STARTS)
        yield f"An urgent message behind {length:,}", f"place {line.place_of(line.join('campaign', priority=-1))}"
        yield f"A new tenant's first behind {length:,}", f"place {line.place_of(line.join('new'))}"
    with RedisServer() as server, closing(LongLine(server)) as line:
        # The tenants that start stay in the line, as the lone one did.
        line.fill(map(str, [*range(length), *range(STARTS)]))
        among_many = line.microseconds_a_start()
    yield "A start, with one tenant", f"{alone:.0f} µs"
    yield f"A start, with {length:,} tenants", f"{among_many:.0f} µs: {among_many / alone:.2f}x"


def shares(seconds=12):
    with tempfile.TemporaryDirectory() as folder, RedisServer() as server, Fleet(folder, APP, server.url) as workers:
        workers.start()
        workers.run("""
            (control := Control(broker)).pause("api")
            for tenant, weight, cost, count in [("a", 1, 1, 900), ("b", 1, 5, 200), ("c", 2, 2, 900)]:
                for _ in range(count):
                    job.send(tenant, weight, cost)
            while control.count() < 2000:
                time.sleep(0.1)
            control.resume("api")
        """)
        time.sleep(seconds + 1)
        runs = sorted(workers.records("run"), key=lambda run: run["at"])
    # Starts come in a burst for each window, so the span runs from the first of one burst to the first of another.
    costs = [run for run in runs for _ in range(run["cost"])]
    firsts = [n for n in range(1, len(costs)) if costs[n]["at"] - costs[n - 1]["at"] > 0.3]
    first, last = firsts[0], firsts[-1]
    spent = Counter(run["tenant"] for run in costs[first:last])
    used = spent.total() / 200 / (costs[last]["at"] - costs[first]["at"])
    parts = ", ".join(f"{spent[tenant] / spent.total():.1%}" for tenant in "abc")
    yield "Weights 1, 1 and 2, with costs 1, 5 and 2", f"{parts} of the cost; {used:.1%} of the quota used"


def report(show, length=100_000):
    show("Tenants", ("Load", "Result"), [*shares(), *long_lines(length)])
