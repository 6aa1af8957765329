"""What the line promises, as rules that read nothing from the store.

They know what was sent, what the store answered, and what started. world.py tells them.
"""

from collections import Counter, defaultdict
from math import inf

LEASE, BEAT = 3000, 1000
#: The store passes over a pool once it has been silent, or busy, for this long.
GONE_AFTER, BUSY_AFTER = 3000, 50
#: How long a waiter that could start may be left. The store may count a start as later than it was by LATE_COUNT.
PROMPT, LATE_COUNT = 2 * BUSY_AFTER, 500


class Circuit:
    """An open circuit lets one message probe it. Once closed it lets two run at once, and one more each success."""

    def __init__(self, claim):
        self.key, self.decay = claim.key, claim.decay
        self.open_until, self.at_once, self.restart_ends, self.runs = None, 0, -inf, []
        #: A restart ends once its line is empty, and a message with several claims may wait in another line.
        self.surely_restarts = False

    def _holding(self, now):
        return [run for run in self.runs if now < run.grant.now + self.decay]

    def is_free(self, now):
        if self.open_until:
            return now >= self.open_until and not self._holding(now)
        return now >= self.restart_ends or len(self._holding(now)) < self.at_once

    def start(self, run, now):
        assert run.grant.probe or now >= (self.open_until or 0), "a message ran through an open circuit"
        assert not (run.grant.probe and self._holding(now)), "two probes at once"
        assert self.open_until or not self.surely_restarts or self.is_free(now), "a circuit restarted too fast"
        if not run.grant.probe:
            self.open_until = None
        if run.grant.probe or now < self.restart_ends:
            self.runs.append(run)

    def finish(self, run, finished, waiting, now):
        held, self.runs = run in self._holding(now), [each for each in self.runs if each is not run]
        if finished.closed:
            self.open_until, self.at_once, self.restart_ends, self.surely_restarts = None, 2, now + self.decay, True
        elif finished.opened:
            self.runs = self.runs if self.open_until else []
            self.open_until, self.restart_ends = now + finished.open_for, -inf
        elif held and now < self.restart_ends and not run.fails:
            self.at_once, self.restart_ends = self.at_once + 1, now + self.decay
            self.surely_restarts &= any(each.waits_only_for(self.key) for each in waiting)
            if not any(self.key in each.claims for each in waiting):
                self.restart_ends, self.runs = -inf, []


class Rules:
    def __init__(self, clock, pools):
        self._clock, self._pools = clock, pools
        #: The messages that are in line, that sleep in the store, and that have started, each in that order.
        self.waiting, self.asleep, self.started = [], [], []
        #: The runs of workers that were killed.
        self.orphans = []
        #: By key: when its pause ends, and an operator's.
        self.paused, self.halted = {}, {}
        #: By address: when the store may last have been led to think that it has workers.
        self.heard = defaultdict(lambda: -inf)
        self._charges, self._circuits, self._ordered = defaultdict(list), {}, defaultdict(list)

    @property
    def now(self):
        return self._clock.now

    # What has happened.

    def sent_in_order(self, message):
        for key, _ in message.orders:
            self._ordered[key].append(message)

    def waits(self, message, wakes_at=None):
        message.wakes_at, message.is_newcomer, message.is_reviewed = wakes_at, False, False
        (self.asleep if wakes_at else self.waiting).append(message)
        self.heard[message.address] = self.now
        self._note_pauses([message])

    def pause(self, key, ends, by_operator):
        self.paused[key] = max(self.paused.get(key, 0), ends)
        if by_operator or ends == inf:
            self.halted[key] = max(self.halted.get(key, 0), ends)
        self._note_pauses(self.waiting)

    def resume(self, keys):
        for key in keys:
            self.paused[key] = self.halted[key] = 0

    def _note_pauses(self, messages):
        for message in filter(self._yields, messages):
            message.may_have_yielded, message.is_reviewed = True, False

    def _yields(self, message):
        return not message.needs.ordered and any(self.paused.get(key, 0) > self.now for key in message.needs.yields)

    def leaves(self, message):
        if orphan := next((run for run in self.orphans if run.message is message and run.is_taken), None):
            assert self.now >= orphan.renewed + LEASE, f"{message} was back in line within its lease"
            self.orphans.remove(orphan)
        else:
            (self.asleep if message.wakes_at else self.waiting).remove(message)

    def taken(self, message, taken):
        message.pickups += 1
        assert message.pickups <= message.reasons, f"{message} was picked up again for no reason"
        assert self.now >= min(message.wakes_at or 0, message.deadline or inf), f"{message} woke early"
        self.leaves(message)
        # One that has slept asks like a newcomer.
        message.is_newcomer, message.wakes_at = message.wakes_at and not message.needs.ordered, None
        assert taken.ticket == (None if message.is_newcomer else message.ticket), f"{message} lost its place"

    def refused(self, message, blocked, in_hand):
        """Those ``in_hand`` were granted their keys in the same step, and have yet to ask again."""
        assert any(not message.claims[key].waits for key in blocked), f"{message} was refused, and may wait"
        assert not any(self.halted.get(key, 0) > self.now for key in message.claims), f"a pause lost {message}"
        wanted = {key for each in [*self._in_store(), *in_hand] for key in each.claims}
        assert any(key in wanted or not self._is_free(message.claims[key]) for key in blocked), f"{message} had room"

    def start(self, run, won=()):
        """It has ``won`` its turn at some keys under limits that have changed since."""
        message, now, holders = run.message, self.now, self._holders()
        assert now < (message.deadline or inf), f"{message} started after its deadline"
        for key, claim in message.claims.items():
            assert self.paused.get(key, 0) <= now, f"{message} started on a paused key"
            if claim.kind == "lock":
                assert holders[key] < claim.limit, f"{key} has too many holders"
            elif claim.kind == "rate":
                (rule,), receipt = claim.rules, run.grant.receipts[key][0]
                assert self._has_room(claim), f"{key} was exceeded"
                passed = [each for each in self.waiting if self._leads_at_quota(each, message, key)]
                assert key in won or not passed, f"{message} passed {passed} at a quota"
                run.charges.append({"key": key, "rule": rule, "at": now, "cost": rule.cost, "receipt": receipt})
                self._charges[key].append(run.charges[-1])
            else:
                self._circuits.setdefault(key, Circuit(claim)).start(run, now)
        orders = {order for order in message.orders if order[0] not in won and message.claims[order[0]].limit == 1}
        passed = [each for each in self.waiting if orders & each.orders and self._must_lead(each, message)]
        assert not passed, f"{message} passed {passed} at a lock"
        for key, _ in message.orders if message.needs.ordered else ():
            first = next(each for each in self._ordered[key] if not each.ends)
            assert first is message, f"{message} started before {first} had ended"
        self.started.append(message)

    def finish(self, run, finished):
        assert not finished.lost, "a renewed lease was lost"
        for key in run.claims.keys() & self._circuits.keys():
            self._circuits[key].finish(run, finished, self._in_store(), self.now)

    # Who must go first.

    def _must_lead(self, one, other):
        """Of two in one order. A pool that is gone loses its place, and so does a waiter whose quota is paused."""
        is_served = any(
            one.address in pool.addresses and one.set_aside_at < pool.beaten_at > self.now - GONE_AFTER
            for pool in self._pools
        )
        return one.rank < other.rank and is_served and not one.may_have_yielded

    @staticmethod
    def _may_lead(one, other):
        """In a line. Tenants take turns, and at a circuit a message that has failed goes last."""
        if one.needs.priority != other.needs.priority:
            return one.needs.priority < other.needs.priority or other.has_failed
        are_alike = (one.needs.tenant, one.needs.fair) == (other.needs.tenant, other.needs.fair)
        return not are_alike or one.age <= other.age or other.has_failed

    def _leads_at_quota(self, one, other, key):
        """Of a message that waits for nothing else, and that the same thread could have run."""
        if not one.waits_only_for(key) or one.address != other.address or not other.claims[key].waits:
            return False
        if one.needs.priority != other.needs.priority:
            return one.needs.priority < other.needs.priority
        # A message with several claims may have had its turn here already.
        return one.needs.tenant == other.needs.tenant and one.age < other.age and other.waits_only_for(key)

    # What has room.

    def _holders(self):
        orphans = [run for run in self.orphans if self.now < run.renewed + LEASE]
        return Counter(
            key for run in orphans + [run for pool in self._pools for run in pool.runs] for key in run.claims
        )

    def _has_room(self, claim, beside=0, slack=0):
        (rule,), charges, now = claim.rules, self._charges[claim.key], self.now - slack
        if not rule.burst:
            used = sum(each["cost"] for each in charges if now - each["at"] < rule.period)
            return used + beside + rule.cost <= rule.count
        level = 0
        for each in reversed(charges):
            # A refund may come too late to be of use, so with slack the whole estimate counts.
            level += each["rule"].cost if slack else each["cost"]
            if level + beside + rule.cost > rule.burst + max(now - each["at"], 0) * rule.count / rule.period + 1e-6:
                return False
        return beside + rule.cost <= rule.burst

    def _is_free(self, claim, beside=0):
        """Whether it has surely had room for a moment, ``beside`` what is kept for others."""
        if self.paused.get(claim.key, 0) > self.now - PROMPT:
            return False
        if claim.kind == "rate":
            return self._has_room(claim, beside, LATE_COUNT)
        if claim.kind == "lock":
            return self._holders()[claim.key] + beside < claim.limit
        return claim.key not in self._circuits or self._circuits[claim.key].is_free(self.now - PROMPT)

    # Promptness.

    def _in_store(self):
        """Those that wait, or should by now."""
        lapsed = [run.message for run in self.orphans if run.is_taken and self.now >= run.renewed + LEASE]
        return (
            self.waiting + lapsed + [each for each in self.asleep if each.needs.ordered and self.now >= each.wakes_at]
        )

    def _has_thread(self, message):
        return any(pool.free_threads and message.address in pool.addresses for pool in self._pools)

    def _may_be_served(self, message):
        """It takes a heartbeat to notice that a pool has gone."""
        return self.now <= self.heard[message.address] + GONE_AFTER + BEAT

    def _earlier_in_order(self, message):
        in_hand = [run for pool in self._pools for run in pool.runs] + self.orphans
        ordered = [each for each in self.asleep + [run.message for run in in_hand] if each.needs.ordered]
        return [
            each
            for each in self._in_store() + ordered
            if each is not message and each.orders & message.orders and each.rank <= message.rank
        ]

    def _is_behind(self, message):
        for other in self._earlier_in_order(message):
            # Unless it leads a line, it learns of its pause at a review.
            has_yielded = (
                self._yields(other)
                and other.is_reviewed
                and self._has_thread(other)
                and not self._earlier_in_order(other)
            )
            if not has_yielded and (message.needs.ordered or self._may_be_served(other)):
                return True
        return False

    def _is_short(self, message, key, rivals):
        """Whether the key lacks room for it, beside one better waiter's booking, and a place for each busy pool."""
        claim = message.claims[key]
        if claim.kind == "circuit":
            return not self._is_free(claim)
        bookers = [
            each for each in rivals if each is not message and each.rank <= message.rank and self._may_book(each)
        ]
        if claim.kind == "rate":
            return not self._is_free(claim, max((each.claims[key].rules[0].cost for each in bookers), default=0))
        busy = {each.address for each in rivals if not self._has_thread(each) and self._may_lead(each, message)}
        return not self._is_free(claim, max(len(busy), bool(bookers)))

    def _may_book(self, message):
        is_paused = any(self.halted.get(key, 0) > self.now for key in message.claims) and self._has_thread(message)
        return len(message.claims) > 1 and not is_paused

    def check_promptness(self):
        """While a thread is free, a waiter waits only for its order, or at a key that is short for it or one ahead."""
        in_store = self._in_store()
        for message in filter(self._has_thread, self.asleep):
            assert message.needs.ordered or self.now < message.wakes_at, f"{message} overslept"
        for message in filter(self._has_thread, in_store):
            assert self.now < (message.deadline or inf), f"{message} waits past its deadline"
            keys = [key for key, claim in message.claims.items() if claim.waits or claim.kind == "lock"]
            if any(self.halted.get(key, 0) > self.now for key in message.claims):
                continue
            if not all(self._is_free(message.claims[key]) for key in keys) or self._is_behind(message):
                continue
            assert any(self._is_held_at(message, key, in_store) for key in keys), f"{message} could start"

    def _is_held_at(self, message, key, in_store):
        """A small message does not jump a large one."""
        rivals = [each for each in in_store if key in each.claims and self._may_be_served(each)]
        ahead = [each for each in rivals if each is not message and self._may_lead(each, message)]
        return any(self._is_short(each, key, rivals) for each in [message, *ahead])
