"""A guarded message in this worker's hands: what it needs, and what it holds in the store.

A job needs no worker thread and no hooks, so a consumer can make one to put its message in line.
"""

import base64
import hashlib
import os
import time
from collections.abc import Sequence
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any, Literal

from dramatiq import Message, MessageProxy

from .._config.errors import StoreError
from .._config.events import EventKind, GuardEvent
from .._config.keys import one_line, printable
from .._copies import delay_of_copy
from .._dramatiq.history import History, add_history, history_of, with_history, with_more_history
from .._dramatiq.libraries import CALLBACKS
from .._guards import KINDS, split_key
from .._guards.rate.charges import Charges
from .._lines import Arrival, Ending, Finished, Grant, Join, Step
from .._lines.claims import Claim, Needs, Route, StoredNeeds, stored
from .attempts import Attempts
from .heartbeat import Run
from .line import Finish, TakenMessage
from .plan import Plan, tenant_of
from .runtime import Runtime
from .work_queue import send_finish

#: A success clears a circuit's count. A run shorter than this trusts the count that it saw at its
#: start, and saves the round trip if that was zero.
BRIEF_RUN_SECONDS = 0.02


class Hold(Enum):
    """What the store has under a job's token, which names this one run of the message."""

    NOTHING = auto()
    #: It was asked, and its answer has not been read. It may have given the locks.
    UNKNOWN = auto()
    GRANTED = auto()
    FREED = auto()


class Job:
    claims: list[Claim] = []
    _needs: Needs | None = None
    ticket: int | None = None
    _origin: str | None = None
    #: What is left of a long delay, whether a wait is free of attempts, and whether an operator cut one short.
    remaining, has_paid, is_early = 0, False, False
    hold = Hold.NOTHING
    grant: Grant | None = None
    #: The keys that it has under a lease now.
    leased: Sequence[str] = ()
    #: What its circuit and its unique key are to hear of the run. An exception that no circuit counts is neither.
    ended_as: Literal["success", "failure"] | None = None
    #: When the store was asked, and when the actor began and ended, by ``perf_counter``.
    _asked_at = _began_at = _ended_at = 0.0
    _has_lost_lease = False

    def __init__(self, runtime: Runtime, plan: Plan, message: MessageProxy) -> None:
        self.runtime, self.plan, self.message = runtime, plan, message
        # Reading through Dramatiq's proxy is slow.
        self.actor_name, self.options = plan.actor.actor_name, (options := message.options)
        self.attempts = Attempts(plan.actor, options)
        self.charges = Charges(runtime.corrections, self.actor_name)
        # What belongs to this wait is taken off the history, so that a later retry does not inherit it.
        self.history = history = history_of(options)
        if history:
            self.ticket, self._origin = history.pop("ticket", None), history.pop("id", None)
            self.remaining, self.has_paid = history.pop("remaining", 0), history.pop("paid", False)
            self.is_early = history.pop("early", False)
        self.taken = message if isinstance(message, TakenMessage) else None
        if self.taken:
            self.token, self.ticket, self._origin = self.taken.token, self.taken.waiter.ticket, self.taken.waiter.origin
            self.attempts.sync(self.taken.waiter.grant.now)
            history["first_waited"] = self.taken.waiter.first_waited
        else:
            self.token = runtime.store.new_token()

    # What it needs.

    def work_out_claims(self) -> None:
        """This runs the user's callables, which may raise."""
        self.plan = plan = self.plan.for_message(self.options)
        if plan.has_deadline:
            self.attempts.deadline = plan.deadline(self.message)
        claims = plan.claims(self.message)
        if plan.is_ranked:
            self._needs = plan.needs(self.message, claims, self.route)
        self.claims = claims

    def claim_of(self, kind: str) -> Claim | None:
        """For a guard that makes at most one."""
        return next((claim for claim in self.claims if claim.kind == kind), None)

    @property
    def has_callbacks(self) -> bool:
        return not (CALLBACKS.isdisjoint(self.options) and CALLBACKS.isdisjoint(self.plan.actor.options))

    @property
    def route(self) -> Route:
        return self.runtime.placement.route(self.message.queue_name, self.plan.actor)

    @property
    def tenant(self) -> str | None:
        return self._needs.tenant if self._needs else tenant_of(self.claims)

    @cached_property
    def needs(self) -> StoredNeeds:
        if self.plan.is_ranked:
            # It has none if a callable has raised.
            return stored(self._needs or Needs(self.route))
        return stored(self.plan.needs(self.message, self.claims, self.route))

    @cached_property
    def origin(self) -> str:
        if self._origin:
            return self._origin
        # A Redis broker names each enqueue, so one that is delivered twice takes only one place.
        enqueue_id = self.options.get("redis_message_id")
        unique = hashlib.blake2b(enqueue_id.encode(), digest_size=9).digest() if enqueue_id else os.urandom(9)
        return base64.b64encode(unique).decode()

    @property
    def id(self) -> str:
        return printable(str(self.message.message_id))

    def arrival(self, *, costs_attempt: bool) -> Arrival:
        """With ``costs_attempt``, whoever takes the waiter counts one."""
        arrival = Arrival(self.id, self.origin, self.needs.name, self.ticket, deadline=self.attempts.deadline)
        arrival.first_waited = self.history.get("first_waited")
        arrival.copied = self.taken.waiter.copied if self.taken else self.runtime.waits_in_broker
        arrival.free = not (costs_attempt and self.plan.options["count_releases"])
        return arrival

    def join(self, arrival: Arrival, message: Message[Any] | MessageProxy) -> int:
        """Have the store keep this message as its waiter. Returns its ticket."""
        (joined,) = Join([arrival], dict([self.needs])).run(self.runtime.store, message.encode())
        return joined.ticket or 0

    def name_origin_in(self, options: dict[str, Any]) -> None:
        """After a request has failed. The store may have made the message a waiter first, and will know it by this."""
        add_history(options, History(id=self.origin))

    def safety_copy(self, message: Message[Any], expected_wait: int | None) -> tuple[Message[Any], int]:
        """For the message as it will come back. Also returns the copy's delay."""
        copy = with_more_history(message, History(id=self.origin, copy_of=self.id))
        return copy, delay_of_copy(self.runtime.broker, copy.queue_name, expected_wait)

    def next_message(self, history: History, *, costs_attempt: bool) -> Message[Any]:
        """The message as it will come back after a wait or a release, with these additions to its history."""
        counted = costs_attempt and self.plan.options["count_releases"]
        return with_history(self.message, self.history | history, attempts=self.attempts.number + counted)

    def remember(self, history: History) -> None:
        """Keep something for later attempts."""
        self.history = add_history(self.options, self.history | history)

    def report(self, kind: EventKind, key: str | None = None, *, as_error: bool = False, **details: Any) -> None:
        claim_kind, name = split_key(key) if key else (None, None)
        guard = claim_kind.guard if claim_kind else None
        event = GuardEvent(kind, guard, self.actor_name, name, self.message.message_id, self.attempts.number, **details)
        self.runtime.reporter.report(event, as_error=as_error)

    def report_blocks(self, blocked: Sequence[str]) -> None:
        for kind, key in first_of_each_kind(blocked).items():
            if event := KINDS[kind].blocked_event:
                self.report(event, key)

    # What it holds.

    @property
    def has_begun(self) -> bool:
        return self._began_at > 0

    @property
    def run_time(self) -> int:
        return int((self._ended_at - self._began_at) * 1000) if self._began_at and self._ended_at else 0

    def note_request(self) -> None:
        self.hold, self._asked_at = Hold.UNKNOWN, time.perf_counter()

    def note_answer(self, grant: Grant | None) -> None:
        runtime = self.runtime
        if grant is None:
            self.hold = Hold.NOTHING
        elif grant.leased and (error := runtime.store.health.error) and runtime.on_store_error == "hold":
            # The request was on its way during the outage, and may have overtaken a holder whose lease lapsed.
            raise StoreError(*error.args)
        else:
            self.accept(grant, self._asked_at)

    def accept(self, grant: Grant, asked_at: float) -> None:
        self.hold, self.grant, self.leased, self._asked_at = Hold.GRANTED, grant, grant.leased, asked_at
        self.attempts.sync(grant.now)

    def begin(self) -> None:
        """The actor starts now."""
        grant = self.grant
        if grant and grant.leased:
            leased = [claim for claim in self.claims if claim.key in grant.leased]
            run = Run(self.token, grant.now, self.plan.time_limit_of(self.options), leased)
            self.runtime.heartbeat.start_renewing(run, self._hear_not_renewed)
        if self.taken:
            self.taken.has_run = True
            if self.taken.waiter.waited is not None:
                self.runtime.observe_wait(self.actor_name, self.taken.waiter.waited)
        self._began_at = time.perf_counter()
        if self.plan.enabled:
            self.charges.begin(self.claims, grant, lag=(self._began_at - self._asked_at) * 1000)

    def end(self) -> None:
        """The actor has returned or raised. Its locks are kept until ``finish``."""
        self._ended_at = time.perf_counter()
        self.charges.end()

    def finish(self, *, with_ack: bool) -> None:
        """Free the locks and tell the circuit. This may take a waiter, so no interrupt may land in it.

        With ``with_ack`` nothing waits for that, so a waiter's acknowledgement can go in the same step.
        """
        if self.hold is Hold.NOTHING or self.hold is Hold.FREED:
            return
        self.hold, self.leased = Hold.FREED, ()
        has_only_quotas = self.grant and not (self.grant.leased or self.plan.circuit)
        if has_only_quotas or not (ending := self._ending()):
            return
        if self.grant is None:
            # An admission whose answer was never read went on another connection, and may reach the store second.
            self.runtime.heartbeat.soon(partial(Step([ending]).run, self.runtime.store))
        finish = Finish(ending, self._hear_finished)
        if self.taken and with_ack:
            self.taken.finish = partial(send_finish, self.runtime.store, finish, is_last_work=True)
        else:
            send_finish(self.runtime.store, finish, is_last_work=False)

    def _ending(self) -> Ending | None:
        grant, ending, error = self.grant, Ending.of(self.token, self.claims), self.history.get("error", "")
        if (circuit := ending.circuit) and self.plan.circuit:
            slow_run = self.plan.circuit.slow_run
            if slow_run and self.ended_as != "failure" and self.run_time > slow_run:
                self.ended_as, error = "failure", "The run was slow."
                self.report("slow_run", circuit.key)
            if grant and circuit.key not in grant.leased and not self._circuit_must_hear(grant):
                ending.circuit = None
        ending.ended_as, ending.probe = self.ended_as, bool(grant and grant.probe)
        if self.ended_as == "failure":
            ending.message_id, ending.actor, ending.error = self.id, printable(self.actor_name), one_line(error)
        return ending if ending.locks or ending.circuit else None

    def _circuit_must_hear(self, grant: Grant) -> bool:
        if self.ended_as != "success":
            return self.ended_as is not None
        return grant.counts_success or self._ended_at - self._began_at > BRIEF_RUN_SECONDS

    def _hear_finished(self, finished: Finished | None) -> None:
        # The lease is renewed until the store has freed it. After a stall, it could otherwise lapse first.
        self.runtime.heartbeat.stop_renewing(self.token)
        if finished is None:
            return
        if finished.lost and self.grant:
            self._report_lost(finished.lost)
        if finished.opened:
            self.report("circuit_opened", finished.opened, delay=finished.open_for)
        if finished.closed:
            self.report("circuit_closed", finished.closed)

    def _hear_not_renewed(self, key: str) -> None:
        # A renewal may come after the finish, whose own reply says whether the lease was lost.
        if self.hold is not Hold.FREED:
            self._report_lost(key)

    def _report_lost(self, key: str) -> None:
        if not self._has_lost_lease:
            self._has_lost_lease = True
            self.report("lease_lost", key)


def first_of_each_kind(keys: Sequence[str]) -> dict[str, str]:
    return {key.partition(":")[0]: key for key in reversed(keys)}
