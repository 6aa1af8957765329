"""A model of workers around the real scripts. It keeps its own books, and holds the store to them."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import inf

from dramatiq_guards._lines.routes import Route

from dramatiq_guards._guards.circuit.demand import CircuitClaim
from dramatiq_guards._guards.lock.demand import LockClaim
from dramatiq_guards._guards.rate.charges import Change, correct
from dramatiq_guards._guards.rate.claim import RateClaim, Rule
from dramatiq_guards._lines.requests import Arrival, Done, Ending, Execution, Needs, Revision, Wish
from dramatiq_guards._lines.store import Store
from dramatiq_guards._ops.operator import Operator

LEASE, BEAT = 3000, 1000
#: The store passes over a pool once it has been silent, or busy, for this long.
GONE_AFTER, BUSY_AFTER = 3000, 50


def rate(key, count, period, cost=1, burst=None):
    return RateClaim(f"rate:{key}", True, (Rule.of("a", count, period, burst, cost, True),))


#: By name: what a message with this tenant and cost claims.
CLAIMS = {
    "shared": lambda tenant, cost: rate("shared", 3, 1000, cost),
    "other": lambda tenant, cost: rate("other", 2, 1700),
    "own": lambda tenant, cost: rate(f"own:{tenant}", 3, 3000, cost),
    "bucket": lambda tenant, cost: rate("bucket", 2, 500, cost, burst=3),
    "x": lambda tenant, cost: LockClaim("lock:x", True, 1),
    "y": lambda tenant, cost: LockClaim("lock:y", True, 1),
    "wide": lambda tenant, cost: LockClaim("lock:wide", True, 2),
    "broad": lambda tenant, cost: LockClaim("lock:broad", True, 2),
    "mixed": lambda tenant, cost: LockClaim("lock:mixed", True, 1 if cost > 1 else 3),
    "opposite": lambda tenant, cost: LockClaim("lock:opposite", True, 3 if cost > 1 else 1),
    "mine": lambda tenant, cost: LockClaim(f"lock:mine:{tenant}", True, 1),
    "circuit": lambda tenant, cost: CircuitClaim(Restart.KEY, True, 2, Restart.DECAY),
}


@dataclass(eq=False)
class Message:
    number: int
    pool: "Pool"
    needs: Needs
    fails: bool
    ticket: int | None = None
    ends: list = field(default_factory=list)

    @property
    def id(self):
        return f"m{self.number}"

    def __repr__(self):
        return f"{self.id}({self.pool.name}, {[claim.key for claim in self.needs.claims]})"


@dataclass(eq=False)
class Run:
    message: Message
    token: str
    grant: object
    is_taken: bool
    charges: list
    #: When its leases were last renewed.
    renewed: int


class Pool:
    """The workers of one address. Like real ones, they ask for a waiter only when they have heard that one is due."""

    def __init__(self, name, threads):
        self.name, self.threads, self.route = name, threads, Route.of("broker", name, "job")
        self.joined_at = -inf
        self.is_alive, self.beaten_at, self.due_at, self.runs = True, -inf, inf, []

    @property
    def free_threads(self):
        return self.threads - len(self.runs) if self.is_alive else 0


class Restart:
    """A circuit that has just closed lets two messages run at once, and one more after each success."""

    KEY, DECAY = "circuit:service", 1500

    def __init__(self, clock):
        self.clock, self.at_once, self.ends, self.runs = clock, 0, -inf, []

    def has_room(self, slack=0):
        now = self.clock.now - slack
        return now >= self.ends or len(self._holding(now)) < self.at_once

    def _holding(self, now):
        return [run for run in self.runs if now < run.grant.now + self.DECAY]

    def start(self, run):
        assert self.has_room(), "a circuit restarted too fast"
        if run.grant.probe or self.clock.now < self.ends:
            self.runs.append(run)

    def finish(self, run, finished, has_line):
        now = self.clock.now
        held, self.runs = run in self._holding(now), [each for each in self.runs if each is not run]
        if finished and finished.closed:
            self.at_once, self.ends = 2, now + self.DECAY
        elif now < self.ends and (finished and finished.opened or held and not run.message.fails and not has_line):
            self.ends, self.runs = -inf, []
        elif now < self.ends and held and not run.message.fails:
            self.at_once, self.ends = self.at_once + 1, now + self.DECAY


class World:
    def __init__(self, clock, threads):
        self.clock, self.store = clock, Store(clock.client, prefix="test", lease=LEASE, warm_up=250)
        self.operator = Operator(self.store.runner)
        self.pools = [Pool(f"pool{number}", count) for number, count in enumerate(threads)]
        self.messages, self.waiting, self.orphans, self.redelivered = [], [], [], []
        self.charges, self.paused, self.is_open = defaultdict(list), {}, False
        #: Every start's message, in order.
        self.started = []
        self.restart = Restart(clock)
        self.tokens = map("t{}".format, itertools.count())
        self.news = clock.client.pubsub()
        self.news.subscribe("{test}:v2:news")
        self.beat()

    # What happens.

    def arrive(self, pool, names, tenant, cost=1, priority=0, patience=None, fails=False, weight=1, fair=False):
        pool = self.pools[pool % len(self.pools)]
        claims = [CLAIMS[name](tenant, cost) if isinstance(name, str) else name for name in names]
        needs = Needs(claims, pool.route.address, priority, weight, 10**6, "digest", tenant, fair)
        needs.deadline = patience and self.clock.now + patience
        self.messages.append(message := Message(len(self.messages), pool, needs, fails))
        self.redelivered.append(message)
        return message

    def finish(self, choice, settles):
        runs = [run for pool in self.pools for run in pool.runs]
        if not runs:
            return
        run = runs[choice % len(runs)]
        message, pool = run.message, run.message.pool
        for charge in run.charges if settles else ():
            correct(
                self.store.runner, [Change(charge["key"], charge["rule"], charge["receipt"], charge["cost"] / 2, 0)]
            )
            charge["cost"] /= 2
        claims = [claim for claim in message.needs.claims if claim.needs_finish]
        ending = Ending(run.token, claims, "failure" if message.fails else "success", run.grant.probe, message.id)
        pool.runs.remove(run)
        message.ends.append("ran")

        def finish_and_take(wish):
            has_line = self.clock.client.exists("{test}:v2:lines:" + Restart.KEY)
            offer = self.store.finish_and_take(ending, wish)
            self.restart.finish(run, offer.finished, has_line)
            return offer

        offer = self._ask(pool, finish_and_take)
        assert not (offer.finished and offer.finished.lost), "a renewed lease was lost"
        if run.is_taken:
            self.store.acknowledge(Done(run.token, message.id, message.id, False, False))

    def kill(self, pool):
        pool = self.pools[pool % len(self.pools)]
        self.orphans += pool.runs
        self.redelivered += [run.message for run in pool.runs if not run.is_taken]
        pool.is_alive, pool.runs, pool.due_at = False, [], inf

    def revive(self):
        for pool in self.pools:
            pool.is_alive = True
        self.beat()

    def pause(self, name, duration):
        key = CLAIMS[name]("a", 1).key
        self.store.pause([key], duration)
        self.paused[key] = max(self.paused.get(key, 0), self.clock.now + (duration or inf))

    def resume(self):
        self.operator.resume(list(self.paused))
        self.paused.clear()

    def purge(self, choice):
        if self.waiting:
            message = self.waiting.pop(choice % len(self.waiting))
            assert self.operator.purge([message.id]) == [message.id]
            message.ends.append("purged")

    def review(self):
        for pool in self.pools:
            reviews = self.store.review(pool.route.address, 0, 100).reviews
            revisions = [Revision(r.subject, r.id, r.origin, self.messages[int(r.body)].needs) for r in reviews]
            assert self.store.revise(revisions, [pool.route.address]) == 0, "the same code moved a waiter"

    def wait(self, milliseconds):
        """Time passes, and workers act whenever they have reason to."""
        end = self.clock.now + milliseconds
        self.work()
        while self.clock.now < end:
            times = [pool.beaten_at + BEAT for pool in self.pools if pool.is_alive]
            times += [pool.due_at for pool in self.pools if pool.free_threads]
            self.clock.step(int(max(min([end, *times]) - self.clock.now, 1)))
            self.beat(only_if_due=True)
            self.work()

    # What workers do.

    def beat(self, only_if_due=False):
        now = self.clock.now
        for pool in self.pools:
            if pool.is_alive and (not only_if_due or now >= pool.beaten_at + BEAT):
                for run in pool.runs:
                    leased = [claim for claim in run.message.needs.claims if claim.key in run.grant.leased]
                    assert not self.store.renew([Execution(run.token, now, 10**6, leased, run.is_taken)], False)
                    run.renewed = now
                due_in = self.store.beat([pool.route.address]).due_in.get(pool.route.address, inf)
                pool.beaten_at, pool.due_at = now, min(pool.due_at, now + due_in)

    def work(self):
        for _ in range(1000):
            self._hear_news()
            if pool := next((p for p in self.pools if p.free_threads and p.due_at <= self.clock.now), None):
                self._ask(pool, self.store.take)
            elif message := next((each for each in self.redelivered if each.pool.free_threads), None):
                self.redelivered.remove(message)
                self._admit(message, next(self.tokens), is_taken=False)
            else:
                return
        raise AssertionError("workers never came to rest")

    def take_once(self, pool):
        self._ask(pool, self.store.take)

    def _hear_news(self):
        self.news.ping()
        while (news := self.news.get_message(timeout=30))["type"] != "pong":
            if news["type"] == "message":
                _, due_in, address = news["data"].decode().split()
                (pool,) = [pool for pool in self.pools if pool.route.address == address]
                pool.due_at = min(pool.due_at, self.clock.now + int(due_in))

    def _ask(self, pool, request):
        # News is dated by when it is heard.
        self._hear_news()
        token = next(self.tokens)
        offer = request(Wish(token, [pool.route.address], [0], pool.free_threads > 1))
        pool.due_at = self.clock.now + offer.due_in[0]
        if offer.finished and (offer.finished.opened or offer.finished.closed):
            self.is_open = bool(offer.finished.opened)
        if taken := offer.taken:
            message = self.messages[int(taken.body)]
            assert message.pool is pool, "a pool took what it cannot run"
            assert taken.ticket == message.ticket, "a message lost its place"
            orphan = next((run for run in self.orphans if run.message is message and run.is_taken), None)
            if orphan:
                assert self.clock.now >= orphan.renewed + LEASE, "a waiter was taken again within its lease"
                self.orphans.remove(orphan)
            else:
                self.waiting.remove(message)
            if taken.digest:
                self._start(message, token, taken.grant, is_taken=True)
            else:
                self._admit(message, token, is_taken=True)
        return offer

    def _admit(self, message, token, is_taken):
        needs, route = message.needs, message.pool.route
        arrival = Arrival(message.id, message.id, route.address, route.text, message.ticket)
        if not is_taken and (grant := self.store.start(token, needs.claims, 10**6, needs.tenant, needs.deadline)):
            return self._start(message, token, grant, is_taken)
        keys = [claim.key for claim in needs.claims]
        reply = self.store.admit(token, needs, arrival, [route.address], keys, b"%d" % message.number)
        if reply.verdict == "start":
            self._start(message, token, reply.grant, is_taken)
        elif reply.verdict == "expired":
            assert self.clock.now >= needs.deadline
            message.ends.append("expired")
            self.store.acknowledge(Done(token, message.id, message.id, False, True))
        else:
            assert reply.verdict == "waiting" and not is_taken, "one wait took a second release"
            message.ticket, message.pool.joined_at = reply.ticket, self.clock.now
            self.waiting.append(message)

    def _start(self, message, token, grant, is_taken):
        now, charges = self.clock.now, []
        for claim in message.needs.claims:
            assert self.paused.get(claim.key, 0) <= now, "a message started on a paused key"
            if isinstance(claim, LockClaim):
                assert self._holders()[claim.key] < claim.limit, "too many holders"
            if isinstance(claim, LockClaim) and claim.limit == 1:
                passed = [
                    each for each in self.waiting if claim in each.needs.claims and self._must_lead(each, message)
                ]
                assert not [each for each in passed if now < each.pool.beaten_at + GONE_AFTER], "a lock lost its order"
            if isinstance(claim, RateClaim):
                passed = [each for each in self.waiting if self._leads_at_quota(each, message, claim.key)]
                assert not passed, "a quota lost its order"
                (rule,), (receipt,) = claim.rules, grant.receipts[claim.key]
                assert self._has_room(claim, slack=0), "a quota was exceeded"
                charges.append({"key": claim.key, "rule": rule, "at": now, "cost": rule.cost, "receipt": receipt})
                self.charges[claim.key].append(charges[-1])
        assert not grant.probe or not any(run.grant.probe and now < run.grant.now + 1500 for run in self._runs())
        self.started.append(message)
        message.pool.runs.append(Run(message, token, grant, is_taken, charges, now))
        if any(claim.key == Restart.KEY for claim in message.needs.claims):
            self.restart.start(message.pool.runs[-1])

    # The books.

    @property
    def has_fair_keys(self):
        return any(message.needs.fair for message in self.messages)

    def _runs(self):
        orphans = [run for run in self.orphans if self.clock.now < run.renewed + LEASE]
        return [run for pool in self.pools for run in pool.runs] + orphans

    def _holders(self):
        return Counter(claim.key for run in self._runs() for claim in run.message.needs.claims)

    @staticmethod
    def _is_ahead(one, other):
        return (one.needs.priority, one.ticket) < (other.needs.priority, other.ticket or inf)

    def _must_lead(self, one, other):
        """At a lock for one, only a ``fair_key`` may change the order of a priority, and never within a tenant."""
        if one.needs.priority == other.needs.priority and (one.needs.fair or other.needs.fair):
            are_alike = one.needs.fair == other.needs.fair and one.needs.tenant == other.needs.tenant
            return are_alike and one.pool is other.pool and self._is_ahead(one, other)
        return self._is_ahead(one, other)

    def _leads_at_quota(self, one, other, key):
        """Of a message that waits for nothing else, and that the same thread could have run."""
        if one.pool is not other.pool or [claim.key for claim in one.needs.claims] != [key]:
            return False
        have_turns = one.needs.priority == other.needs.priority and one.needs.tenant != other.needs.tenant
        return not have_turns and self._is_ahead(one, other)

    def _has_room(self, claim, slack):
        """``slack`` is how much later than they happened the store may count the starts."""
        (rule,), charges, now = claim.rules, self.charges[claim.key], self.clock.now - slack
        if not rule.burst:
            return sum(each["cost"] for each in charges if now - each["at"] < rule.period) + rule.cost <= rule.count
        # A refund may come too late to be of use, so with slack the whole estimate counts.
        costs = [each["rule"].cost if slack else each["cost"] for each in charges]
        leaked = [max(now - each["at"], 0) * rule.count / rule.period for each in charges]
        return all(sum(costs[n:]) + rule.cost <= rule.burst + leaked[n] + 1e-6 for n in range(len(charges)))

    def _is_free(self, claim):
        if self.paused.get(claim.key, 0) > self.clock.now - 2 * BUSY_AFTER:
            return False
        if isinstance(claim, RateClaim):
            return self._has_room(claim, slack=500)
        if isinstance(claim, CircuitClaim):
            return not self.is_open and self.restart.has_room(slack=2 * BUSY_AFTER)
        return self._holders()[claim.key] < claim.limit

    def _may_be_held_by(self, message, other):
        # Putting a message in line can also show the store that a pool is alive.
        if self.clock.now >= max(other.pool.beaten_at, other.pool.joined_at) + GONE_AFTER:
            return False
        for claim in other.needs.claims:
            if claim.key not in [each.key for each in message.needs.claims]:
                continue
            if isinstance(claim, LockClaim):
                # Nobody is passed over at a lock while its pool lives. A lock for one also waits for its next holder.
                have_turns = self.has_fair_keys and other.needs.priority == message.needs.priority
                may_lead = have_turns or self._is_ahead(other, message)
                if may_lead and (claim.limit == 1 or not other.pool.free_threads or not self._is_free(claim)):
                    return True
            elif not self._is_free(claim):
                # A small message does not jump a large one.
                return True
            if len(other.needs.claims) > 1 and self._is_starving(other):
                return True
        return False

    def _is_starving(self, message):
        """Whether its lane keeps a second place, against being passed back and forth between two limits."""
        waiter = self.clock.client.hget("{test}:v2:waiters", message.id).decode()
        return any(b"kept_until" in lane and id.decode() in waiter for id, lane in self._lanes().items())

    def _lanes(self):
        return self.clock.client.hgetall("{test}:v2:lanes")

    def check_promptness(self):
        """While a thread is free, no waiter that it could start is left waiting."""
        self.wait(2 * BUSY_AFTER + 1)
        returned = [run.message for run in self.orphans if run.is_taken and self.clock.now >= run.renewed + LEASE]
        assert not [each for each in returned if each.pool.free_threads and not each.needs.claims]
        for message in self.waiting:
            if not message.pool.free_threads:
                continue
            assert self.clock.now < (message.needs.deadline or inf), f"{message} waits past its deadline"
            others = [each for each in self.waiting + returned if each is not message]
            if all(map(self._is_free, message.needs.claims)):
                assert any(self._may_be_held_by(message, other) for other in others), f"{message} could start"

    def drain(self):
        self.revive()
        self.resume()
        for _ in range(40 * len(self.messages) + 40):
            self.finish(0, False)
            self.wait(0 if any(pool.runs for pool in self.pools) else 700)
            if all(message.ends for message in self.messages):
                break
        assert [message for message in self.messages if len(message.ends) != 1] == [], "each message ends once"
        self.wait(10_000)
        client = self.clock.client
        left = [key for key in client.keys("{test}*") if client.pttl(key) == -1]
        assert not left, f"idle state is left: {left}"

    def close(self):
        self.news.close()
        self.store.close()
