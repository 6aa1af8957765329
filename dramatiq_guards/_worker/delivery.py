"""One delivery of a message, from the call of its actor to its acknowledgement.

Admission and judgement only return an outcome. This is the one place that acts on it.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn, Protocol

from dramatiq import Actor, Message, MessageProxy, Retry
from dramatiq.middleware import Interrupt, SkipMessage, TimeLimitExceeded

from .._config.errors import LimitExceeded, MaxAttemptsExceeded
from .._config.retry_after import RetryAfter
from .._config.schema import MESSAGE_OPTIONS, NOTE
from .._dramatiq.actors import hide_releases_from_failure_handlers, wait_for_cancelled_coroutine
from .._dramatiq.note import with_note
from .._guards.demand import Return
from .admission import admit
from .attempts import retries_of
from .handover import hand_over
from .holding import Holding
from .job import Job
from .judgement import judge, retry_later
from .line import TakenMessage
from .outcomes import Drop, Fail, GiveBack, Outcome, Release, Wait
from .plan import Plan
from .releases import undecided
from .runtime import Runtime
from .shared_budget import SharedBudget

_GUARD_OPTIONS = MESSAGE_OPTIONS | {NOTE}

Call = Callable[..., Any]


class PlanSource(Protocol):
    @property
    def runtime(self) -> Runtime: ...

    def plan_for(self, actor: Actor[..., Any]) -> Plan: ...


class Delivery:
    #: ``entered`` tells the worker's call of the actor's function from any later one, such as the actor's own.
    entered = actor_is_running = False
    job: Job | None = None
    outcome: Outcome | None = None
    #: Whether ``Retries`` has chosen to retry the message but not yet enqueued it, and whether it has done both.
    retrying = was_retried = False
    #: Dramatiq's least backoff by default, until ``Retries`` names the real delay.
    retry_delay = 15_000
    _holding: Holding | None = None
    _handed_over = False
    #: Whether the actor has succeeded, and keeps its locks until other middleware has committed its transaction.
    _awaits_commit = False

    def __init__(self, message: MessageProxy, actor: Actor[..., Any], gate: PlanSource) -> None:
        self.message, self.actor, self._gate = message, actor, gate

    def run(self, function: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.entered = True
        plan, message = self._gate.plan_for(self.actor), self.message
        if plan.guarded or isinstance(message, TakenMessage) or not _GUARD_OPTIONS.isdisjoint(message.options):
            return self._run_guarded(*self._take_up(plan), function, args, kwargs)
        try:
            return self._call(function, args, kwargs)
        except (RetryAfter, LimitExceeded) as retry:
            job, holding = self._take_up(plan)
            self._end(job, retry_later(job, holding, retry), retry)

    def _call(self, function: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            self.actor_is_running = True
            return function(*args, **kwargs)
        except (Interrupt, RuntimeError) as error:
            if self._holding and self._holding.grant and self._holding.grant.leased:
                wait_for_cancelled_coroutine(error)
            raise
        finally:
            self.actor_is_running = False

    def _take_up(self, plan: Plan) -> tuple[Job, Holding]:
        if type(self.actor.options.get("retry_when")) is not SharedBudget and retries_of(self.actor):
            self.actor.options["retry_when"] = SharedBudget(self.actor, current.get)
        self.job = Job(self._gate.runtime, plan, self.message)
        self._holding = Holding(self.job)
        return self.job, self._holding

    def _run_guarded(self, job: Job, holding: Holding, function: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            if not self._is_admitted(job, holding):
                return self._end(job, self.outcome, None)
            result = self._call(function, args, kwargs)
        except (RetryAfter, LimitExceeded) as retry:
            self._end(job, retry_later(job, holding, retry), retry)
        except (SkipMessage, Retry):
            raise
        except (Exception, TimeLimitExceeded) as exception:
            if self.outcome is None and (outcome := judge(job, holding, exception)):
                self._end(job, outcome, exception)
            raise
        else:
            # The work is done, and an interrupt must not undo that. `close` finishes what this leaves.
            with suppress(Interrupt):
                self._awaits_commit = job.plan.commits_in_hooks
                if not self._awaits_commit:
                    holding.finish("success")
            return result
        finally:
            holding.charges.end()
            if not self._awaits_commit:
                holding.finish()

    def _is_admitted(self, job: Job, holding: Holding) -> bool:
        try:
            self.outcome = admit(job, holding)
            if self.outcome is None:
                holding.begin()
        except Interrupt:
            # The actor has not run, so this is no failure of its own.
            self.outcome = self.outcome or undecided(job)
        return self.outcome is None

    def _end(self, job: Job, outcome: Outcome | None, exception: BaseException | None) -> NoReturn:
        """Leave the actor's function. Once the actor has run, that is by its own exception, for middleware to see."""
        self.outcome = outcome
        if isinstance(outcome, Fail):
            self.give_up(job, outcome)
            if outcome.error is exception:
                raise exception
            raise outcome.error from exception
        if exception:
            # Middleware may have been added since the worker booted.
            hide_releases_from_failure_handlers(self.actor.broker, was_sent_away)
        if isinstance(outcome, Drop):
            job.report(outcome.event, outcome.key, exception=exception)
        else:
            # The message is not done, so it has no result yet.
            job.options["store_results"] = False
        if isinstance(outcome, Wait) and outcome.is_release:
            job.report("released", outcome.key, delay=outcome.expected_wait)
        elif isinstance(outcome, Release) and outcome.is_release:
            job.report("released", outcome.key, delay=outcome.delay, exception=exception)
        raise exception or SkipMessage("Sent away by a guard.")

    def give_up(self, job: Job, failure: Fail) -> None:
        self.outcome = failure
        self.message.fail()
        job.report("exhausted", failure.key, exception=failure.error)

    def is_retried_as(self, message: Message[Any]) -> bool:
        return self.retrying and message.message_id == self.message.message_id

    def close(self) -> None:
        """Do what must be done before the message is acknowledged. Dramatiq may call for it twice."""
        job = self.job
        if job and self._holding and not self._handed_over:
            self._holding.finish("success" if self._awaits_commit else None)
            if self.retrying:
                # Dramatiq acknowledges a message even if its retry could not be enqueued.
                retry = with_note(self.message, job.note, attempts=job.attempts.number + 1)
                self.outcome, self.retrying = Release(None, retry, self.retry_delay, is_release=False), False
            if self.outcome:
                hand_over(self.actor.broker, job, self.outcome)
            self._handed_over = True
            if job.plan.trackers and not self._holding.ended_as_success:
                self._tell_trackers(job, self._holding.has_begun)

    def _tell_trackers(self, job: Job, has_run: bool) -> None:
        outcome, back = self.outcome, None
        if not has_run and _store_has_seen(outcome):
            return
        if isinstance(outcome, Wait):
            back = Return(waiter=outcome.waiter.id)
        elif isinstance(outcome, Release):
            back = Return(delay=outcome.delay)
        elif self.was_retried:
            back = Return(delay=int(self.retry_delay or 0))
        for claim in job.claims:
            if demand := job.plan.trackers.get(claim.kind):
                tell = partial(demand.after_delivery, self.message, claim, back, job.runtime.store)
                job.runtime.heartbeat.insist(tell)


def _store_has_seen(outcome: Outcome | None) -> bool:
    """Whether this outcome of an admission was the store's own verdict, or leaves the message as it was."""
    if isinstance(outcome, Drop):
        return outcome.event == "collapsed"
    return isinstance(outcome, Wait | GiveBack) or (isinstance(outcome, Release) and not outcome.is_release)


current: ContextVar[Delivery | None] = ContextVar("dramatiq_guards_delivery", default=None)


def call_guarded(actor: Actor[..., Any], function: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Any call of an actor's function but the worker's own goes straight through."""
    delivery = current.get()
    if delivery is None or delivery.entered or delivery.actor is not actor:
        return function(*args, **kwargs)
    return delivery.run(function, args, kwargs)


def was_sent_away() -> bool:
    delivery = current.get()
    return delivery is not None and delivery.outcome is not None and not isinstance(delivery.outcome, Fail)


def will_come_back() -> bool:
    delivery = current.get()
    return delivery is not None and isinstance(delivery.outcome, Wait | Release | GiveBack)


def is_worth_logging(record: logging.LogRecord) -> bool:
    """The worker would log every release as a skipped or failed message, with its arguments."""
    delivery = current.get()
    if delivery is None or delivery.outcome is None:
        return True
    if isinstance(delivery.outcome, Fail) and not isinstance(delivery.outcome.error, MaxAttemptsExceeded):
        return True
    return not (isinstance(record.args, tuple) and any(each is delivery.message for each in record.args))
