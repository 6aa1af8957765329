"""What operators are told of a message's place, its start and what holds it, against what then happens."""

import random
import threading
from collections import Counter

import dramatiq
import pytest
from support import wait_until
from support.clocks import SteppedRedis
from test_command import command
from test_on_call import recording, send

import dramatiq_guards
from dramatiq_guards import Limit
from dramatiq_guards._lines import Join
from dramatiq_guards._worker.heartbeat import Beat

MINUTE = 60_000
#: The last ones have locks that come free together, groups that take turns at their second quota, and buckets whose
#: margins decide who goes next.
SEEDS = [*range(30), 55, 101, 121, 1168, 1328]
LIMITERS = {
    "shared": "3/10s",
    "steady": Limit("1/3s", burst=2),
    "own": Limit("2/15s", by="{tenant}"),
    "tokens": Limit("10/12s", cost=lambda cost: cost),
}


class Workers:
    """Runs waiters through the real scripts on a stepped clock. Every run takes the same time."""

    def __init__(self, app, clock, run_time):
        from dramatiq_guards._worker import gate_of

        self.gate, self.clock, self.run_time = gate_of(app.broker), clock, run_time
        self.store, self.addresses = self.gate.runtime.store, set()
        #: By message id. The starts are in their order.
        self.claims, self.starts, self.running = {}, {}, []

    def send(self, actor, *arguments, **options):
        from dramatiq_guards._lines import Arrival
        from dramatiq_guards._lines.claims import stored

        message = actor.message_with_options(args=arguments, attempts=1, **options)
        id, proxy = f"m{len(self.claims)}", dramatiq.MessageProxy(message)
        plan = self.gate.plan_for(actor).for_message(message.options)
        self.claims[id], route = plan.claims(proxy), self.gate.runtime.placement.route(actor.queue_name, actor)
        needs = stored(plan.needs(proxy, self.claims[id], route))
        self.addresses.add(route.address)
        Join([Arrival(id, id, needs.name)], dict([needs]), list(self.addresses)).run(self.store, message.encode())
        self.run(7)

    def run(self, milliseconds, ended_as="success"):
        from dramatiq_guards._lines import Done, Ending, Step

        clock, addresses, end = self.clock, list(self.addresses), self.clock.now + milliseconds
        while True:
            Beat(addresses, 0).run(self.store)
            step = Step([], [], tokens=[f"{len(self.starts)}.{n}" for n in range(8)], addresses=addresses)
            step.priorities = [0] * len(addresses)
            while self.running and self.running[0][0] <= clock.now:
                taken = self.running.pop(0)[1]
                step.endings.append(ending := Ending.of(taken.token, self.claims[taken.id]))
                ending.ended_as, ending.probe, ending.message_id = ended_as, taken.grant.probe, taken.id
                step.done.append(Done(taken.token, taken.id, taken.origin, copied=False, unused=False))
            stepped = step.run(self.store)
            for taken in stepped.taken:
                self.starts[taken.id] = clock.now
                self.running.append((clock.now + self.run_time, taken))
            due_in = max(0, min([*stepped.due_in, *(at - clock.now for at, _ in self.running)]))
            if due_in and (clock.now >= end or due_in > 1e12):
                return
            clock.step(int(min(due_in, end - clock.now)))


def random_actor(chance, name, has_turns):
    limiters = [each for each in sorted(LIMITERS) if has_turns or each != "own"]
    options = {"rate_limit": chance.sample(limiters, chance.choice([0, 1, 1, 1, 2]))}
    options |= chance.choice(
        [{}, {}, {"overlap_key": "{tenant}"}, {"overlap_key": True}, {"overlap_key": True, "overlap_limit": 2}]
    )
    options |= chance.choice([{}, {}, {"fair_key": "{tenant}"} if has_turns else {}])
    options |= chance.choice([{}, {"exception_threshold": 1, "exception_decay": "20s"}])
    if not options["rate_limit"]:
        options |= {"rate_limit": None, "overlap_key": options.get("overlap_key", True)}
    return dramatiq.actor(lambda tenant, cost: None, actor_name=name, **options)


def play(seed, app, clock, has_turns):
    """Returns what was told of each waiter, with how soon it then started and how many went before it."""
    chance = random.Random(seed)
    clock.client.flushall(), clock.step(0)
    workers = Workers(app, clock, run_time=chance.choice([50, 700, 3000]))
    actors = [random_actor(chance, f"job{number}", has_turns) for number in range(chance.randint(1, 3))]
    for _ in range(chance.randint(15, 30)):
        options = {"wait_priority": chance.choice([-1, 1])} if chance.random() < 0.2 else {}
        workers.send(chance.choice(actors), chance.choice("aaabbc"), chance.randint(1, 5), **options)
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


@pytest.fixture
def clock(redis_server, monkeypatch):
    clock = SteppedRedis(redis_server, monkeypatch)
    monkeypatch.setattr("dramatiq_guards._ops.operator.milliseconds", lambda _: clock.now)
    return clock


def is_on_time(told, start):
    slack = max(2000, start / 5)
    return told.not_before <= start + slack if told.starts_in is None else abs(told.starts_in - start) <= slack


def is_true(told, start, ahead):
    return is_on_time(told, start) and (told.ahead <= ahead if told.doubt else told.ahead == ahead)


@pytest.mark.parametrize("has_turns", [False, True])
@pytest.mark.newest_only
def test_the_forecast_is_what_then_happens(on_redis, clock, has_turns):
    rows = [row for seed in SEEDS for row in play(seed, on_redis(limiters=LIMITERS), clock, has_turns)]
    assert [row for row in rows if not is_true(*row)] == []
    assert sum(told.starts_in is not None for told, _, _ in rows) > len(rows) / 2 > 100
    assert all(told.doubt for told, _, _ in rows if told.starts_in is None)


@pytest.mark.newest_only
def test_a_time_from_only_the_front_of_the_lines_is_true_too(on_redis, clock, monkeypatch):
    monkeypatch.setattr("dramatiq_guards._ops.forecast._MOST_WAITERS", 0)
    rows = [row for seed in range(5, 22) for row in play(seed, on_redis(limiters=LIMITERS), clock, seed % 2)]
    assert [told for told, start, _ in rows if not is_on_time(told, start)] == []
    assert sum(told.starts_in is not None for told, _, _ in rows) > len(rows) / 5 > 20


def test_a_backlog_too_large_to_read_is_foretold_from_the_front_of_its_line(on_redis, clock, monkeypatch):
    monkeypatch.setattr("dramatiq_guards._ops.forecast._MOST_WAITERS", 5)
    app = on_redis(limiters=LIMITERS)
    workers = Workers(app, clock, run_time=3000)
    fair, _ = recording(actor_name="fair", rate_limit="shared", fair_key="{tenant}")
    locked, _ = recording(actor_name="locked", overlap_key=True)
    both, _ = recording(actor_name="both", rate_limit=["own", "steady"])
    for number in range(30):
        workers.send(fair, "ab"[number % 3 == 0]), workers.send(locked, "a"), workers.send(both, "ab"[number % 2])
    workers.run(4000)
    asked_at, told = clock.now, [app.control.why(each.id) for each in app.control.list()]
    drains = {row.key: row.time_to_drain for row in app.control.status(blocked=True)}
    workers.run(60 * MINUTE)
    assert [each for each in told if not is_on_time(each, workers.starts[each.id] - asked_at)] == []
    # A place among tenants may be out by one, which is a whole window where a window ends.
    unsure = Counter(each.actor for each in told if each.starts_in is None)
    assert all(each.starts_in is None for each in told if each.actor == "both")
    assert unsure["locked"] == 0 and unsure["fair"] < 10
    for key, actor in (("shared", "fair"), ("@locked", "locked")):
        last = max(workers.starts[each.id] for each in told if each.actor == actor)
        assert drains[key] == pytest.approx(last - asked_at, rel=0.05)


def failing(**options):
    """An actor `call(number)`, the numbers that it fails on once, and those that it has run."""
    fails, ran = set(), []

    @dramatiq.actor(**options)
    def call(number, _=0):
        if number in fails:
            fails.remove(number)
            raise OSError("down")
        ran.append(number)

    return call, fails, ran


def why(guards, message):
    return guards.control.why(message.message_id)


def in_words(guards, message):
    """What the command prints, which cannot reach a tester's store itself."""
    from dramatiq_guards._cli import output

    console = output.console()
    with console.capture() as printed:
        console.print(output.message_table(why(guards, message), guards.control.ending))
    return " ".join(printed.get().split())


def test_behind_an_open_circuit_the_quota_counts_and_the_time_is_only_the_earliest(start):
    guards = start()
    call, fails, _ = failing(rate_limit="1/s", exception_threshold=1, exception_decay="20s", exception_backoff=0)
    fails.add(0)
    *_, last = send(guards, call, *range(12))
    assert why(guards, last).starts_in is None
    assert why(guards, last).not_before == pytest.approx(30_000, rel=0.1)
    assert "s from now: the circuit @call may stay open" in in_words(guards, last)


def test_a_backoff_that_ends_while_its_circuit_is_open_is_not_the_start(start):
    guards = start()
    call, fails, _ = failing(exception_threshold=1, exception_decay="10m", exception_backoff="5s")
    fails.add(0)
    (message,) = send(guards, call, 0)
    assert why(guards, message).starts_in == pytest.approx(10 * MINUTE, rel=0.05)
    assert "The circuit @call has been open" in in_words(guards, message)


def test_a_message_that_has_failed_is_told_its_place_behind_those_that_have_not(start):
    guards = start()
    call, fails, ran = failing(rate_limit="9/s", exception_threshold=1, exception_decay="1m", exception_backoff=0)
    fails.add(0)
    failed, *_ = send(guards, call, *range(8))
    ahead = why(guards, failed).ahead
    guards.travel("2m")
    assert ahead == ran.index(0) == 7


def test_a_message_behind_another_at_a_lock_is_told_what_holds_that_one(start):
    guards = start(limiters={"crm": "1/10s"})
    sync, _ = recording(rate_limit="crm", overlap_key=True)
    _, first, *_, last = send(guards, sync, *"aaaaaa")
    told = why(guards, last)
    assert (told.held_by.key, told.ahead) == ("crm", 4)
    assert (told.starts_in or told.not_before) == pytest.approx(51_000, rel=0.05)
    text = in_words(guards, last)
    assert f"behind message {first.message_id} at the lock @sync. That one waits for the quota crm" in text


def test_an_ordered_message_is_told_which_earlier_one_it_waits_for(start):
    guards = start()
    call, fails, _ = failing(overlap_key=True, overlap_ordered=True, min_backoff=MINUTE, max_backoff=MINUTE)
    fails.add(0)
    first, second = send(guards, call, 0, 1)
    told = why(guards, second)
    assert told.behind == first.message_id and told.not_before >= why(guards, first).wakes_in > 0
    assert "keeps its place if it fails again" in told.doubt
    assert "That one waits for a fixed time" in in_words(guards, second)


def test_a_release_ends_an_ordered_messages_backoff_and_keeps_its_order(start, monkeypatch):
    guards = start()
    call, fails, ran = failing(overlap_key=True, overlap_ordered=True, min_backoff=MINUTE)
    fails.add(0)
    first, *_ = send(guards, call, 0, 1, 2)
    # A broker may take any time to deliver what it is sent.
    monkeypatch.setattr(guards.broker.queues["default"], "put", lambda message: None)
    assert guards.control.release(ids=first.message_id) == 1
    guards.run_due()
    assert ran == [0, 1, 2]


def test_a_message_at_a_lock_is_told_who_holds_it_and_its_wait_stops_when_it_runs(on_redis, cleanup):
    app, began, may_end = on_redis(), [], threading.Semaphore(0)
    job = dramatiq.actor(lambda: (began.append(1), may_end.acquire()), actor_name="job", overlap_key=True)
    app.work()
    cleanup.callback(may_end.release, 2)
    holder = job.send()
    wait_until(lambda: began)
    second = job.send()
    wait_until(app.control.count)
    text = " ".join(command("why", second.message_id).split())
    assert f"held by message {holder.message_id} of job for" in text and "for how long @job will be held" in text
    may_end.release()
    wait_until(lambda: len(began) == 2)
    told = why(app, second)
    wait_until(lambda: app.control.status()[0].running[0].held_for > 50)
    assert (told.state, told.waited) == ("running", why(app, second).waited)


@pytest.mark.parametrize("options", [{"exception_threshold": 9, "exception_backoff": "1m"}, {"min_backoff": 1000}])
def test_a_messages_wait_goes_on_after_a_backoff(start, options):
    guards = start()
    call, fails, _ = failing(rate_limit="1/10m", **options)
    fails.add(1)
    _, message = send(guards, call, 0, 1)
    guards.travel("15m")
    assert not fails and round(why(guards, message).waited / MINUTE) == 15
    assert [round(each.waited / MINUTE) for each in guards.control.list()] == [15]


def test_a_paused_line_drains_at_its_rate_after_the_pause(start):
    guards = start(limiters={"crm": "2/min"})
    guards.control.pause("crm", "1m")
    send(guards, recording(rate_limit="crm")[0], *"a" * 21)
    assert guards.control.status()[0].time_to_drain == pytest.approx(11 * MINUTE, rel=0.02)


def test_the_codes_limit_holds_again_in_the_forecast_when_an_override_ends(start):
    guards = start(limiters={"crm": "2/day"})
    sync, _ = recording(rate_limit="crm")
    *_, last = send(guards, sync, *"a" * 6)
    guards.control.set("crm", "1/10s", "25s")
    guards.travel("12s")
    assert why(guards, last).starts_in == pytest.approx(24 * 60 * MINUTE, rel=0.01)


def test_what_a_service_says_is_left_shows_and_counts(start):
    guards = start(limiters={"crm": "1/s"})

    @dramatiq.actor(rate_limit="crm")
    def sync(tenant, number):
        dramatiq_guards.observe({"X-RateLimit-Limit": "60", "X-RateLimit-Remaining": "1", "X-RateLimit-Reset": "300"})

    _, second, third = send(guards, sync, *"aaa")
    assert why(guards, second).starts_in < 2000
    assert (why(guards, third).starts_in, round(why(guards, third).not_before / MINUTE)) == (None, 5)
    assert "the service allows 1 of 60" in in_words(guards, third)
    assert guards.control.status()[0].observed[0].left == 1


def test_in_a_large_backlog_a_tenant_points_to_its_limiters_total(start, monkeypatch):
    monkeypatch.setattr("dramatiq_guards._ops.forecast._MOST_WAITERS", 1)
    guards = start(limiters={"crm": [Limit("1/hour"), Limit("99/hour", by="{tenant}")]})
    send(guards, recording(rate_limit="crm")[0], *"aaab")
    assert guards.control.describe("crm:a")[0].note == "Its messages may be among the 3 that wait for crm."


def test_a_key_says_what_holds_messages_that_are_not_in_its_line(start):
    guards = start(limiters={"crm": [Limit("1/hour"), Limit("99/hour", by="{tenant}")]})
    call, fails, _ = failing(exception_threshold=1, exception_backoff="10m")
    fails.add(0)
    send(guards, call, 0)
    guards.control.reset("@call")
    send(guards, recording(actor_name="debounced", unique_key=True, debounce="1m")[0], "a")
    send(guards, recording(rate_limit="crm")[0], *"aaaa")
    notes = {row.key: getattr(row, "note", None) or "" for row in guards.control.status()}
    assert "for a fixed time" in notes["@call"] and "due in 10m" in notes["@call"]
    assert "for their sends to pause" in next(note for key, note in notes.items() if "debounced" in key)
    assert notes["crm:a"] == "3 of the messages that need it wait for crm."


def test_a_wait_for_a_thread_reads_as_one(on_redis, cleanup):
    app, may_end = on_redis(), threading.Event()
    job = dramatiq.actor(lambda tenant: may_end.wait(), actor_name="job", fair_key="{tenant}")
    app.work(2)
    cleanup.callback(may_end.set)
    job.send("a"), job.send("a")
    wait_until(lambda: len(app.pickups) == 2)
    *_, last = [job.send("a") for _ in range(3)]
    wait_until(lambda: app.control.count() == 3)
    assert "its turn at a free worker thread" in in_words(app, last)
    wait_until(lambda: why(app, last).starts_in is None and "threads" in why(app, last).doubt)


def test_a_message_whose_actor_no_worker_has_says_so(start):
    guards = start()
    sync, _ = recording(rate_limit="1/min")
    _, message = send(guards, sync, "a", "a")
    del guards.broker.actors["sync"]
    guards.travel("2m")
    told = why(guards, message)
    assert told.reason.startswith("No worker has actor 'sync'") and told.starts_in is None


def test_a_released_message_that_is_back_in_line_at_once_keeps_its_id(on_redis):
    app = on_redis()
    job = dramatiq.actor(lambda: None, actor_name="job", rate_limit="9/s")
    app.control.pause("@job")
    app.work()
    message = job.send()
    wait_until(app.control.count)

    class WaitsForTheWorker(dramatiq.Middleware):
        def after_enqueue(self, broker, message, delay):
            wait_until(app.control.count)

    app.broker.add_middleware(WaitsForTheWorker())
    assert app.control.release() == 1
    assert [each.id for each in app.control.list()] == [message.message_id]
    assert (why(app, message).state, why(app, message).attempt) == ("in line", 2)
    assert app.control.purge(found=[message.message_id]) == 1
