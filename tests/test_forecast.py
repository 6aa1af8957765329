"""What operators are told of a message's place, its start and what holds it, against what then happens."""

import os
import random
import threading

import dramatiq
import pytest
from support import wait_until
from support.clocks import SteppedRedis
from test_command import command
from test_on_call import recording, send

from dramatiq_guards import Limit

MINUTE = 60_000
LIMITERS = {
    "shared": "3/10s",
    "steady": Limit("1/3s", burst=2),
    "own": Limit("2/15s", by="{tenant}"),
    "tokens": Limit("10/12s", cost=lambda cost: cost),
}


class Workers:
    """Runs waiters through the real scripts on a stepped clock. Every run takes the same time."""

    def __init__(self, app, clock, run_time):
        from dramatiq_guards._worker.guard import gate_of

        self.gate, self.clock, self.run_time = gate_of(app.broker), clock, run_time
        self.store, self.addresses = self.gate.runtime.store, set()
        #: By message id. The starts are in their order.
        self.claims, self.starts, self.running = {}, {}, []

    def send(self, actor, *arguments, **options):
        from dramatiq_guards._lines.claims import stored
        from dramatiq_guards._lines.requests import Arrival

        message = actor.message_with_options(args=arguments, attempts=1, **options)
        id, proxy = f"m{len(self.claims)}", dramatiq.MessageProxy(message)
        plan = self.gate.plan_for(actor).for_message(message.options)
        self.claims[id], route = plan.claims(proxy), self.gate.runtime.placement.route(actor.queue_name, actor)
        needs = stored(plan.needs(proxy, self.claims[id], route))
        self.addresses.add(route.address)
        self.store.join([Arrival(id, id, needs.name)], [needs], [message.encode()], list(self.addresses))
        self.run(7)

    def run(self, milliseconds, ended_as="success"):
        from dramatiq_guards._lines.requests import Done, Ending, Step

        clock, addresses, end = self.clock, list(self.addresses), self.clock.now + milliseconds
        while True:
            self.store.beat(addresses)
            step = Step([], [], tokens=[f"{len(self.starts)}.{n}" for n in range(8)], addresses=addresses)
            step.priorities = [0] * len(addresses)
            while self.running and self.running[0][0] <= clock.now:
                taken = self.running.pop(0)[1]
                claims = [claim for claim in self.claims[taken.id] if claim.needs_finish]
                step.endings.append(Ending(taken.token, claims, ended_as, taken.grant.probe, taken.id))
                step.done.append(Done(taken.token, taken.id, taken.origin, copied=False, unused=False))
            stepped = self.store.step(step)
            for taken in stepped.taken:
                self.starts[taken.id] = clock.now
                self.running.append((clock.now + self.run_time, taken))
            due_in = max(0, min([*stepped.due_in, *(at - clock.now for at, _ in self.running)]))
            if due_in and (clock.now >= end or due_in > 1e12):
                return
            clock.step(int(min(due_in, end - clock.now)))


def random_actor(chance, name):
    options = {"rate_limit": chance.sample(sorted(LIMITERS), chance.choice([0, 1, 1, 1, 2]))}
    options |= chance.choice(
        [{}, {}, {"overlap_key": "{tenant}"}, {"overlap_key": True}, {"overlap_key": True, "overlap_limit": 2}]
    )
    options |= chance.choice([{}, {}, {"fair_key": "{tenant}"}])
    options |= chance.choice([{}, {"exception_threshold": 1, "exception_decay": "20s"}])
    if not options["rate_limit"]:
        options |= {"rate_limit": None, "overlap_key": options.get("overlap_key", True)}
    return dramatiq.actor(lambda tenant, cost: None, actor_name=name, **options), options


def play(seed, app, clock):
    """Returns what was told of each waiter, with how soon it then started and how many went before it."""
    chance = random.Random(seed)
    workers = Workers(app, clock, run_time=chance.choice([50, 700, 3000]))
    actors = [random_actor(chance, f"job{number}") for number in range(chance.randint(1, 3))]
    for _ in range(chance.randint(15, 30)):
        options = {"wait_priority": chance.choice([-1, 1])} if chance.random() < 0.2 else {}
        workers.send(chance.choice(actors)[0], chance.choice("aaabbc"), chance.randint(1, 5), **options)
    workers.run(chance.choice([3500, 7000]), chance.choice(["success", "success", "failure"]))
    if (rows := app.control.status(blocked=True)) and chance.random() < 0.4:
        row = chance.choice(sorted(rows, key=lambda row: (row.guard, row.key)))
        app.control.pause(row.key, chance.choice(["10s", "1m"]), guard=row.guard)
        workers.run(0)
    asked_at, keys = clock.now, {each.id: (each.guard, each.key) for each in app.control.list()}
    told = {id: app.control.why(id) for id in keys}
    workers.run(60 * MINUTE)
    order = [id for id in workers.starts if id in told]
    for place, id in enumerate(order):
        ahead = sum(keys[id] in [(row.guard, row.key) for row in told[each].needs] for each in order[:place])
        yield told[id], workers.starts[id] - asked_at, ahead
    assert len(order) == len(told)
    if os.environ.get("SHOW"):
        print([o for _, o in actors], workers.run_time)


@pytest.fixture
def clock(redis_server, monkeypatch):
    clock = SteppedRedis(redis_server, monkeypatch)
    monkeypatch.setattr("dramatiq_guards._ops.operator.Operator.now", lambda _: clock.now)
    return clock


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 40))))
def test_the_forecast_is_what_then_happens(on_redis, clock, seed):
    rows = list(play(seed, on_redis(limiters=LIMITERS), clock))
    bad = False
    for told, start, ahead in rows:
        slack = max(2000, start / 5)
        wrong = abs(told.starts_in - start) > slack if told.starts_in is not None else told.not_before > start + slack
        place = told.ahead != ahead
        bad = bad or wrong or (place and told.starts_in is not None)
        print("TIME" * wrong, "PLACE" * place, told.id, told.actor, told.held_by.key, [r.key for r in told.needs], told.starts_in, told.not_before, start, told.ahead, ahead, told.doubt)
        open("/tmp/reads_stats", "a").write(f"known={told.starts_in is not None} time={wrong} place={place}\n")
    assert not bad
