"""Senders, workers and an operator around the real scripts, on a clock that a test steps. rules.py judges them."""

import itertools
from dataclasses import dataclass, field
from functools import partial
from math import inf

from msgspec.structs import replace

from dramatiq_guards._guards.circuit import CircuitClaim
from dramatiq_guards._guards.lock import LockClaim
from dramatiq_guards._guards.rate.charges import Change, Correct
from dramatiq_guards._guards.rate.claim import RateClaim, Rule
from dramatiq_guards._lines import Admit, Arrival, Done, Ending, Join, Start, Step
from dramatiq_guards._lines.claims import Needs, Route, stored
from dramatiq_guards._ops.operator import Operator
from dramatiq_guards._ops.records import name_for
from dramatiq_guards._store import Store
from dramatiq_guards._worker import heartbeat
from dramatiq_guards._worker.heartbeat import Beat, Renew
from dramatiq_guards._worker.review import Review, Revision

from .rules import BEAT, LEASE, PROMPT, Rules

#: With each actor's priority.
ACTORS = {"job": 0, "other": 0, "rare": 0, "urgent": -1}
TIME_LIMIT = 10**6


def rate(name, count, period, cost=1, burst=None, waits=True):
    return RateClaim(f"rate:{name}", waits, (Rule.of("a", count, period, burst, cost, True),))


def lock(name, limit=1, waits=True):
    return LockClaim(f"lock:{name}", waits, limit)


def circuit(name):
    return CircuitClaim(f"circuit:{name}", True, 2, 1500)


class Message:
    """``needs`` are as the store was last told them, and ``wanted`` as the running code has them."""

    def __init__(self, number, needs, deadline, lasts, failures, sleep):
        self.number, self.id, self.wanted, self.deadline = number, f"m{number}", needs, deadline
        #: How long a run takes, unless the test ends it; how many runs fail; and how long it sleeps after each.
        #: With no sleep it goes back to its place, which for one that never waited is its start.
        self.lasts, self.failures, self.sleep = lasts, failures, sleep
        self.ticket, self.wakes_at, self.is_newcomer, self.is_reviewed, self.ends = None, None, True, False, []
        #: How often a thread has taken it from the store, and how often there was a reason to.
        self.pickups, self.reasons = 0, 1
        self.tell(needs)

    def tell(self, needs, set_aside_at=-inf):
        self.needs, self.set_aside_at, self.may_have_yielded = needs, set_aside_at, False
        self.address = needs.route.address + (f" {needs.route.actor}" if set_aside_at > -inf else "")
        self.claims = {claim.key: claim for claim in needs.claims}
        self.has_failed = any(claim.kind == "circuit" and claim.failed for claim in needs.claims)
        tenant = needs.tenant if needs.fair and not needs.ordered else None
        locks = [claim for claim in needs.claims if claim.kind == "lock"]
        self.orders = {(claim.key, tenant) for claim in locks if claim.limit == 1 or not claim.waits}

    @property
    def age(self):
        return inf if self.is_newcomer else self.ticket

    @property
    def rank(self):
        return 0 if self.needs.ordered else self.needs.priority, self.age

    def waits_only_for(self, key):
        return len(self.claims) == 1 and key in self.claims and self.claims[key].waits and not self.needs.fair

    def __repr__(self):
        return f"{self.id}({self.needs.route.queue}, {self.needs.tenant}, {list(self.claims)})"


@dataclass(eq=False)
class Run:
    message: Message
    pool: "Pool"
    token: str
    grant: object
    is_taken: bool
    claims: dict
    fails: bool
    ends_at: float
    #: When its leases were last renewed.
    renewed: int
    charges: list = field(default_factory=list)


class Pool:
    """A worker process. Like a real one, it asks for waiters only when it has heard that some are due."""

    def __init__(self, threads, queues, lacks=()):
        self.threads, self.queues, self.is_alive, self.beaten_at = threads, queues, True, -inf
        self.runs, self.due_at = [], {}
        self.deploy(lacks)

    def deploy(self, lacks=()):
        routes = [Route("broker", queue, *actor) for queue in self.queues for actor in ACTORS.items()]
        #: With their priorities.
        self.lacks, self.addresses = lacks, {route.address: route.priority for route in routes}
        self.addresses |= {f"{each.address} {each.actor}": each.priority for each in routes if each.actor not in lacks}

    def consumes(self, message):
        return (
            self.is_alive and message.needs.route.queue in self.queues and message.needs.route.actor not in self.lacks
        )

    def learn(self, address, due_at):
        if self.is_alive and address in self.addresses:
            self.due_at[address] = min(self.due_at.get(address, inf), due_at)

    @property
    def free_threads(self):
        return self.threads - len(self.runs) if self.is_alive else 0

    @property
    def next_ask(self):
        return min(self.due_at.values(), default=inf) if self.free_threads else inf


class World:
    def __init__(self, clock, pools):
        """A number in ``pools`` stands for so many threads on a queue of their own."""
        self.clock, self.store = clock, Store(clock.client, prefix="test", lease=LEASE, warm_up=250)
        self.pools = [each if isinstance(each, Pool) else Pool(each, [f"q{n}"]) for n, each in enumerate(pools)]
        self.queues = sorted({queue for pool in self.pools for queue in pool.queues})
        self.operator, self.rules = Operator(self.store), Rules(clock, self.pools)
        self.waiting, self.started = self.rules.waiting, self.rules.started
        #: All messages; those that the broker has; and those of these that a consumer will offer to the line.
        self.messages, self.queued, self._prefetched = [], [], []
        #: How many steps have taken nothing since anything happened, and when that was.
        self.idle_steps, self._idle_since = 0, clock.now
        self._tokens = map("t{}".format, itertools.count())
        self._news = clock.client.pubsub()
        self._news.subscribe("{test}:v2:news")
        self._beat(self.pools)

    def close(self):
        self._news.close()
        self.store.connections.close()

    @property
    def runs(self):
        return [run for pool in self.pools for run in pool.runs]

    # Senders.

    def send(
        self,
        claims,
        tenant=None,
        queue=0,
        actor="job",
        *,
        patience=None,
        lasts=inf,
        failures=0,
        sleep=400,
        delay=None,
        intake=False,
        **needs,
    ):
        """A key with a second colon is a tenant's or a record's own. The others are fixed, unless ``fixed`` says."""
        route = Route("broker", self.queues[queue % len(self.queues)], actor, ACTORS.get(actor, 0))
        needs.setdefault("fixed", tuple(c.key for c in claims if c.key.count(":") == 1 and c.kind != "circuit"))
        needs["yields"] = tuple(claim.key for claim in claims if claim.kind == "rate")
        needs = Needs(route, tuple(claims), time_limit=TIME_LIMIT, tenant=tenant, **needs)
        message = Message(len(self.messages), needs, patience and self.clock.now + patience, lasts, failures, sleep)
        self.messages.append(message)
        self._note_change()
        if needs.ordered:
            self.rules.sent_in_order(message)
            self._join([message], sleep=delay)
        else:
            self.queued.append(message)
            if intake and all(claim.waits for claim in claims):
                self._prefetched.append(message)
        return message

    def change(self, messages, claims_of):
        """The code now gives these messages other claims. The store hears of it at a review, or when one is taken."""
        for message in messages:
            wanted = message.wanted._replace(claims=tuple(claims_of(message.wanted.claims)))
            message.wanted, message.reasons = wanted, message.reasons + (wanted != message.wanted)

    # Operators, and accidents.

    def pause(self, key, duration=None, by_operator=True):
        # Only an operator's pause can have no end.
        if by_operator or not duration:
            self.operator.steer("pause", [key], scopes={}, duration=duration)
        else:
            Correct(paused=[key], pause_for=duration).run(self.store)
        self._note_change()
        self.rules.pause(key, self.clock.now + (duration or inf), by_operator)

    def resume(self, *keys):
        """With no keys, all of them."""
        keys = keys or list(self.rules.paused)
        self.operator.steer("resume", keys)
        self.rules.resume(keys)
        self._note_change()

    def purge(self, choice):
        if stored_messages := self.rules.asleep + self.waiting:
            message = stored_messages[choice % len(stored_messages)]
            assert self.operator.steer("purge", [name_for(message.id)])
            self.rules.leaves(message)
            message.ends.append("purged")
            self._note_change()

    def kill(self, choice):
        pool = self.pools[choice % len(self.pools)]
        for run in pool.runs:
            run.message.reasons, run.message.is_newcomer = run.message.reasons + 1, not run.is_taken
            if not run.is_taken:
                self.queued.append(run.message)
        self.rules.orphans += pool.runs
        pool.is_alive, pool.runs, pool.due_at = False, [], {}
        self._note_change()

    def revive(self):
        for pool in self.pools:
            pool.is_alive = True
        self._beat(self.pools)
        self._note_change()

    # Time.

    def wait(self, milliseconds, until=lambda: False):
        """Time passes, and workers act whenever they have reason to."""
        end = self.clock.now + milliseconds
        self.work()
        while self.clock.now < end and not until():
            times = [min(pool.beaten_at + BEAT, pool.next_ask) for pool in self.pools if pool.is_alive]
            self.clock.step(int(max(min([end, *times, *(run.ends_at for run in self.runs)]) - self.clock.now, 1)))
            self._beat([pool for pool in self.pools if pool.is_alive and self.clock.now >= pool.beaten_at + BEAT])
            self.end([run for run in self.runs if run.ends_at <= self.clock.now])
            self.work()

    def check_promptness(self):
        self.wait(PROMPT + 1)
        while self.clock.now <= self._idle_since + PROMPT:
            self.wait(PROMPT + 1)
        self.rules.check_promptness()

    def drain(self):
        """With everything put right, each message ends once, and the store is left with nothing."""
        for pool in self.pools:
            pool.deploy()
        self.revive()
        self.resume()
        for _ in range(40 * len(self.messages) + 40):
            if all(message.ends for message in self.messages):
                break
            self.end(self.runs)
            self.wait(700, until=lambda: self.runs)
        assert [message for message in self.messages if len(message.ends) != 1] == [], "each message ends once"
        self.clock.step(100_000_000)
        while Beat([], 0).run(self.store).has_more:
            pass
        # A circuit that one heartbeat forgets leaves the list of open ones at the next.
        Beat([], 0).run(self.store)
        client = self.clock.client
        left = [key for key in client.keys("{test}*") if client.pttl(key) == -1]
        assert not left, f"idle state is left: {left}"

    # Workers.

    def work(self):
        while True:
            self._hear_news()
            if pool := next((each for each in self.pools if each.next_ask <= self.clock.now), None):
                self._step(pool)
            elif not (self._take_in() or self._consume()):
                return

    def finish(self, choice=0, count=1, settles=False):
        """Ends some of the runs, whose actors may find that they cost half as much."""
        runs = self.runs
        runs = (runs[choice % len(runs) :] + runs[: choice % len(runs)])[:count] if runs else []
        for charge in [charge for run in runs for charge in run.charges] if settles else ():
            charge["cost"] /= 2
            Correct([Change(charge["key"], charge["rule"], charge["receipt"], charge["cost"], 0)]).run(self.store)
        self.end(runs)

    def end(self, runs):
        """Each pool tells of all its endings in one step, which also takes for its free threads."""
        for pool in self.pools:
            if own := [run for run in runs if run.pool is pool]:
                self.step(pool, own)

    def step(self, pool, ended=()):
        self._hear_news()
        self._step(pool, ended)

    def _step(self, pool, ended=()):
        pool.runs = [run for run in pool.runs if run not in ended]
        step = Step(endings=list(map(self._ending, ended)), done=[])
        for run in ended:
            if not run.fails:
                run.message.ends.append("ran")
                step.done += [Done(run.token, run.message.id, run.message.id, False, False)] * run.is_taken
        if pool.due_at:
            step.addresses, step.priorities = list(pool.due_at), [pool.addresses[each] for each in pool.due_at]
            step.tokens = [next(self._tokens) for _ in range(pool.free_threads)]
        reply = step.run(self.store)
        for run, finished in zip(ended, reply.finished, strict=True):
            self.rules.finish(run, finished)
        pool.due_at = {each: self.clock.now + due for each, due in zip(pool.due_at, reply.due_in, strict=True)}
        self._note_step(bool(ended or reply.taken))
        # The store has granted them all before any thread can ask again.
        in_hand = dict(filter(None, map(partial(self._receive, pool), reply.taken, reply.bodies)))
        for message in list(in_hand):
            self._ask_again(pool, message, in_hand.pop(message), in_hand)
        for run in ended:
            if run.fails:
                self._retry(run)

    @staticmethod
    def _ending(run):
        ending, ended_as = Ending.of(run.token, list(run.claims.values())), "failure" if run.fails else "success"
        return replace(ending, ended_as=ended_as, probe=run.grant.probe, message_id=run.message.id)

    def _retry(self, run):
        message = run.message
        message.failures, message.reasons = message.failures - 1, message.reasons + 1
        self.change([message], lambda old: [replace(c, failed=True) if c.kind == "circuit" else c for c in old])
        if not message.sleep:
            return self._join([message], started=run.grant.now)
        # It asks like a newcomer when it wakes, and may then have to wait.
        message.reasons += not message.needs.ordered
        message.is_newcomer = not message.needs.ordered
        self._join([message], sleep=message.sleep)

    def _receive(self, pool, taken, body):
        """Starts a taken waiter if its grant will do, and otherwise returns it."""
        message = self.messages[int(body)]
        assert message.address in pool.addresses, f"a pool took {message} from another's address"
        self.rules.taken(message, taken)
        is_in_time = self.clock.now < (message.deadline or inf)
        if not (pool.consumes(message) and is_in_time and taken.needs == stored(message.wanted).name):
            return message, taken
        self._start(pool, message, taken.token, taken.grant, is_taken=True)

    def _ask_again(self, pool, message, taken, in_hand):
        if pool.consumes(message):
            return self._admit(pool, message, taken.token, taken, in_hand)
        Step(aside=[taken.token]).run(self.store)
        message.reasons += 1
        self._set_aside(message)

    def _set_aside(self, message):
        message.tell(message.needs, set_aside_at=self.clock.now)
        heard = self.rules.heard[message.address]
        self.rules.waits(message)
        # It holds up nobody until a worker that has its actor reports.
        self.rules.heard[message.address] = heard

    def _take_in(self):
        """What a consumer has prefetched joins its line in one script, if it is blocked or takes turns."""
        offered = [each for each in self._prefetched if any(pool.consumes(each) for pool in self.pools)][:16]
        if offered:
            self._prefetched = [each for each in self._prefetched if each not in offered]
            joined = self._join(offered, if_blocked=True)
            self.queued = [each for each in self.queued if each not in joined]
        return bool(offered)

    def _consume(self):
        for pool in self.pools:
            if message := pool.free_threads and next(filter(pool.consumes, self.queued), None):
                self.queued.remove(message)
                self._admit(pool, message, next(self._tokens))
                return True
        return False

    @staticmethod
    def _arrival(message, **more):
        message.tell(message.wanted)
        name, ticket = stored(message.needs).name, None if message.is_newcomer else message.ticket
        return Arrival(message.id, message.id, name, ticket, deadline=message.deadline, **more)

    def _join(self, messages, sleep=None, **more):
        arrivals = [self._arrival(each, sleep=sleep, **more) for each in messages]
        needs, bodies = [stored(each.needs) for each in messages], [b"%d" % each.number for each in messages]
        for message, joined in zip(messages, Join(arrivals, dict(needs)).run(self.store, *bodies), strict=True):
            message.ticket = joined.ticket
            if joined.ticket:
                self.rules.waits(message, sleep and self.clock.now + sleep)
        self._note_change()
        return [each for each in messages if each.ticket]

    def _admit(self, pool, message, token, taken=None, in_hand=()):
        self._note_change()
        won = set(message.claims) if taken and taken.needs else ()
        arrival, needs = self._arrival(message), message.needs
        start = Start(token, needs.claims, TIME_LIMIT, needs.tenant, message.deadline)
        if needs.claims and not (taken or needs.fair) and (grant := start.run(self.store)):
            return self._start(pool, message, token, grant, is_taken=False)
        wait_for = [claim.key for claim in needs.claims if claim.waits]
        request = Admit(token, arrival, dict([stored(needs)]), list(pool.due_at), wait_for)
        reply = request.run(self.store, b"%d" % message.number)
        if reply.answer == "start":
            return self._start(pool, message, token, reply.grant, bool(taken), won)
        if reply.answer == "waiting":
            assert arrival.ticket in (None, reply.ticket), f"{message} lost its place"
            message.ticket = reply.ticket
            return self.rules.waits(message)
        if reply.answer == "refused":
            self.rules.refused(message, reply.blocked, in_hand)
        else:
            assert reply.answer == "expired" and self.clock.now >= message.deadline
        message.ends.append(reply.answer)
        if taken:
            Step(done=[Done(token, message.id, message.id, False, True)]).run(self.store)

    def _start(self, pool, message, token, grant, is_taken, won=()):
        now, fails = self.clock.now, message.failures > 0
        run = Run(message, pool, token, grant, is_taken, message.claims, fails, now + message.lasts, now)
        self.rules.start(run, won)
        pool.runs.append(run)

    def review(self):
        """Each pool works out again what its waiters need, until the store offers nothing that has changed."""
        for pool in filter(lambda each: each.is_alive, self.pools):
            for address in list(pool.due_at):
                changed = []
                while changed := self._review(pool, address, changed):
                    pass
        for message in self.waiting:
            message.is_reviewed |= any(pool.is_alive and message.address in pool.due_at for pool in self.pools)
        self._note_change()

    def _review(self, pool, address, changed):
        revisions, needs = [], []
        for message, review in changed:
            needs += [stored(message.wanted)] * pool.consumes(message)
            name = needs[-1].name if pool.consumes(message) else None
            revisions.append(Revision(review.id, review.origin, review.lane, name, message.deadline))
            self.rules.leaves(message)
            if name:
                message.tell(message.wanted)
                self.rules.waits(message)
            else:
                self._set_aside(message)
        picks = Review(address, 0, 100, revisions, dict(needs), list(pool.due_at)).run(self.store)
        messages = {self.messages[int(body)]: each for each, body in zip(picks.waiters, picks.bodies, strict=True)}
        return [
            (message, review)
            for message, review in messages.items()
            if not pool.consumes(message) or review.needs != stored(message.wanted).name
        ]

    def _beat(self, pools):
        now = self.clock.now
        for pool in pools:
            runs = []
            for run in pool.runs:
                leased = [claim for key, claim in run.claims.items() if key in run.grant.leased]
                runs.append(heartbeat.Run(run.token, now, TIME_LIMIT, leased, run.is_taken))
                run.renewed = now
            assert not (runs and Renew(runs, False).run(self.store)), "a renewed lease was lost"
            pool.beaten_at, pool.due_at = now, {}
            for address, due_in in Beat(list(pool.addresses), 0).run(self.store).due_in.items():
                pool.learn(address, now + due_in)
            self.rules.heard.update(dict.fromkeys(pool.addresses, now))

    def _hear_news(self):
        self._news.ping()
        while (news := self._news.get_message(timeout=30))["type"] != "pong":
            if news["type"] == "message":
                _, due_in, address = news["data"].decode().split(" ", 2)
                for pool in self.pools:
                    pool.learn(address, self.clock.now + int(due_in))

    def _note_change(self):
        self.idle_steps, self._idle_since = 0, self.clock.now

    def _note_step(self, did_anything):
        """A step serves many timers. Those that watch a lease, a quota or a silent pool come about once a second."""
        if did_anything:
            return self._note_change()
        self.idle_steps += 1
        seconds = (self.clock.now - self._idle_since) / 1000
        assert self.idle_steps <= 10 + len(self.waiting) / 10 + 3 * len(self.pools) * seconds, "workers spin"
