"""One delivery of a message, from the call of its actor to its acknowledgement.

admission.py and outcomes.py only choose an outcome. This is the one place that acts on it.
"""

import logging
import math
import time
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from enum import Enum, auto
from functools import partial
from typing import Any, NoReturn

from dramatiq import Actor, Broker, Message, MessageProxy, Retry
from dramatiq.middleware import Interrupt, MiddlewareError, SkipMessage, TimeLimitExceeded

from .._config.errors import LimitExceeded, MaxAttemptsExceeded, StoreError
from .._config.events import logger
from .._config.headers import RetryAfter
from .._config.schema import HISTORY, MESSAGE_OPTIONS
from .._dramatiq import wait_for_cancelled_coroutine
from .._dramatiq.brokers import broker_errors, resend
from .._dramatiq.history import History, with_more_history
from .._guards import UNIQUE
from . import ordered
from .admission import admit
from .attempts import SharedBudget, min_backoff, retries_of, would_retry
from .job import Job
from .line import TakenMessage
from .outcomes import Drop, Fail, GiveBack, Outcome, Release, Retried, Wait, after_exception, retry_later, undecided
from .plan import Plan
from .runtime import Runtime

_GUARD_OPTIONS = MESSAGE_OPTIONS | {HISTORY}
_RETRY_SECONDS = 0.25

Call = Callable[..., Any]


class Phase(Enum):
    #: The hooks before the actor run.
    RECEIVED = auto()
    ADMITTING = auto()
    RUNNING = auto()
    #: The hooks after the actor run. The message still has its locks.
    ENDED = auto()
    #: Among those hooks, ``Retries`` has chosen to retry the message, and is about to enqueue it.
    RETRYING = auto()
    #: The locks are freed, the outcome is carried out, and the message is acknowledged.
    CLOSING = auto()


class Delivery:
    phase = Phase.RECEIVED
    #: A message that no guard concerns has none.
    job: Job | None = None
    outcome: Outcome | None = None
    #: The actor's exception, if the outcome follows from one.
    _exception: BaseException | None = None
    _postponed: tuple[Callable[[], object], ...] = ()

    def __init__(self, message: MessageProxy, actor: Actor[..., Any], runtime: Runtime) -> None:
        self.message, self.actor, self._runtime = message, actor, runtime

    # In place of the actor's function. A time limit or a shutdown may interrupt any line of this part.

    def run(self, function: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.phase = Phase.ADMITTING
        plan, message = self._runtime.planner.plan_for(self.actor), self.message
        if plan.guarded or isinstance(message, TakenMessage) or not _GUARD_OPTIONS.isdisjoint(message.options):
            return self._run_guarded(self._take_up(plan), function, args, kwargs)
        try:
            return self._call(function, args, kwargs)
        except (RetryAfter, LimitExceeded) as retry:
            job = self._take_up(plan)
            self._leave(job, retry_later(job, retry), retry)

    def _take_up(self, plan: Plan) -> Job:
        if type(self.actor.options.get("retry_when")) is not SharedBudget and retries_of(self.actor):
            self.actor.options["retry_when"] = SharedBudget(self.actor, _should_retry)
        self.job = Job(self._runtime, plan, self.message)
        return self.job

    def _run_guarded(self, job: Job, function: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            if not self._is_admitted(job):
                self._leave(job, self.outcome, None)
            result = self._call(function, args, kwargs)
        except (RetryAfter, LimitExceeded) as retry:
            self._leave(job, retry_later(job, retry), retry)
        except (SkipMessage, Retry):
            raise
        except (Exception, TimeLimitExceeded) as exception:
            if self.outcome is None and (outcome := after_exception(job, exception)):
                self._leave(job, outcome, exception)
            raise
        job.ended_as = "success"
        return result

    def _is_admitted(self, job: Job) -> bool:
        try:
            self.outcome = admit(job)
            if self.outcome is None:
                job.begin()
        except Interrupt:
            # The actor has not run, so this is no failure of its own.
            self.outcome = self.outcome or undecided(job)
        finally:
            self.phase = Phase.ENDED
        return self.outcome is None

    def _call(self, function: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            self.phase = Phase.RUNNING
            return function(*args, **kwargs)
        except (Interrupt, RuntimeError) as error:
            if self.has_locks:
                wait_for_cancelled_coroutine(error)
            raise
        finally:
            self.phase = Phase.ENDED
            if self.job:
                self.job.end()

    def _leave(self, job: Job, outcome: Outcome | None, exception: BaseException | None) -> NoReturn:
        """Leave the actor's function. Once the actor has run, that is by its own exception, for middleware to see."""
        self.outcome, self._exception = outcome, exception
        if isinstance(outcome, Fail):
            self.message.fail()
            if outcome.error is exception:
                raise exception
            raise outcome.error from exception
        raise exception or SkipMessage("Sent away by a guard.")

    # While other middleware's hooks run.

    @property
    def was_sent_away(self) -> bool:
        return isinstance(self.outcome, Wait | Release | GiveBack | Drop)

    @property
    def will_come_back(self) -> bool:
        return isinstance(self.outcome, Wait | Release | GiveBack)

    @property
    def has_locks(self) -> bool:
        return self.job is not None and bool(self.job.leased)

    def should_retry(self, job: Job, budget: SharedBudget, retries: int, exception: BaseException) -> bool:
        if isinstance(self.outcome, Fail):
            return False
        again = budget.original(retries, exception) if budget.original else not job.attempts.used_up()
        if again and not job.attempts.past_deadline():
            # Dramatiq acknowledges a message even if its retry never gets as far as `hold_retry`.
            self.hold_retry(job, self.message, min_backoff(self.actor, job.options))
            self.phase = Phase.RETRYING
        else:
            self.outcome = Fail(None, exception)
            self.message.fail()
        return self.phase is Phase.RETRYING

    def hold_retry(self, job: Job, message: Message[Any] | MessageProxy, delay: int | None) -> Message[Any]:
        """Keep the retry until the locks are freed, or it could find them taken by itself."""
        retry: Message[Any] = message.copy(options={"attempts": job.attempts.number + 1})
        self.outcome, self.phase = Retried(retry, delay, copy_context()), Phase.ENDED
        return retry

    def postpone(self, call: Callable[[], object]) -> None:
        """Keep this until the locks are freed. What goes on from the message may need them."""
        self._postponed += (partial(copy_context().run, call),)

    # Just before the acknowledgement, where no interrupt lands.

    def close(self) -> None:
        job, outcome = self.job, self.outcome
        if job is None or self.phase is Phase.CLOSING:
            return
        self.phase = Phase.CLOSING
        try:
            job.finish(with_ack=not (outcome or self._postponed))
            if outcome:
                self._report(job, outcome)
        finally:
            for call in self._postponed:
                try:
                    call()
                except Exception:
                    logger.critical("Unexpected failure in a hook after %r.", self.message.message_id, exc_info=True)
            if outcome:
                hand_over(self.actor.broker, job, outcome)
        if job.plan.unique and job.ended_as != "success":
            self._tell_unique(job)

    def _report(self, job: Job, outcome: Outcome) -> None:
        if isinstance(outcome, Fail):
            job.report("exhausted", outcome.key, exception=outcome.error)
        elif isinstance(outcome, Drop):
            job.report(outcome.event, outcome.key, exception=self._exception)
        elif isinstance(outcome, Wait) and outcome.is_release:
            job.report("released", outcome.key, delay=outcome.expected_wait)
        elif isinstance(outcome, Release) and outcome.is_release:
            job.report("released", outcome.key, delay=outcome.delay, exception=self._exception)

    def _tell_unique(self, job: Job) -> None:
        outcome, unique, claim = self.outcome, job.plan.unique, job.claim_of(UNIQUE.name)
        if not (unique and claim) or (not job.has_begun and _store_has_seen(outcome)):
            return
        origin = job.origin if isinstance(outcome, Wait) else None
        back_in = int(outcome.delay or 0) if isinstance(outcome, Release | Retried) else None
        tell = partial(unique.after_delivery, self.message, claim, job.runtime.store, back_in, origin)
        job.runtime.heartbeat.insist(tell)


def _store_has_seen(outcome: Outcome | None) -> bool:
    """Whether the store has counted this outcome of an admission, or it leaves the message as it was."""
    if isinstance(outcome, Drop):
        return outcome.event == "collapsed"
    return isinstance(outcome, Wait | GiveBack) or (isinstance(outcome, Release) and not outcome.is_release)


def hand_over(broker: Broker, job: Job, outcome: Outcome) -> None:
    """Make sure that a message will come back, if it should, before it is acknowledged."""
    if isinstance(outcome, GiveBack) and job.taken:
        job.taken.give_back()
    elif isinstance(outcome, Wait):
        message = job.next_message(History(ticket=outcome.ticket), costs_attempt=outcome.costs_attempt)
        _leave_in_store(broker, job, message, outcome.expected_wait)
    elif isinstance(outcome, Release) and ordered.keeps_place(job):
        ordered.keep_place(job, outcome.next_message, outcome.delay)
    elif isinstance(outcome, Retried) and ordered.keeps_place(job):
        outcome.context.run(ordered.retry_in_place, broker, job, outcome.next_message, outcome.delay)
    elif isinstance(outcome, Release):
        if _sleep_in_store(job, outcome):
            history = History(wakes_at=int(time.time() * 1000) + outcome.delay)
            _leave_in_store(broker, job, with_more_history(outcome.next_message, history), outcome.delay)
        else:
            _insist(job, partial(resend, broker, outcome.next_message, outcome.delay))
    elif isinstance(outcome, Retried):
        _insist(job, partial(outcome.context.run, broker.enqueue, outcome.next_message, delay=outcome.delay))


def _leave_in_store(broker: Broker, job: Job, message: Message[Any], expected_wait: int | None) -> None:
    # The worker must know that the address has waiters, to take one when it frees a lock. Its heartbeat is too late.
    job.runtime.learn_due(job.route.address, math.inf)
    if job.taken:
        # It is the same waiter as before, with the safety copy that it had.
        job.taken.stays_in_store = True
    elif job.runtime.waits_in_broker:
        _insist(job, partial(resend, broker, *job.safety_copy(message, expected_wait)))


def _sleep_in_store(job: Job, release: Release) -> bool:
    """The store is punctual, and unlike a delay queue it strands nothing in an outage."""
    runtime = job.runtime
    if not (release.key and release.delay):
        return False
    arrival = job.arrival(costs_attempt=False)
    arrival.sleep, arrival.sleep_key, arrival.deadline = release.delay, release.key, None
    if job.taken and not job.taken.has_run:
        arrival.taken_with, arrival.unused = job.token, True
    while runtime.placement.shares_redis or not runtime.store.health.error:
        try:
            job.join(arrival, release.next_message)
            return True
        except StoreError as error:
            # If the broker is down with it, there is nothing better to do than wait.
            if not (runtime.placement.shares_redis and error.unreachable):
                break
            time.sleep(_RETRY_SECONDS)
    return False


def _insist(job: Job, enqueue: Callable[[], object]) -> None:
    while True:
        try:
            enqueue()
            return
        except broker_errors() as error:
            logger.debug("The broker did not take message %s back: %r", job.message.message_id, error)
            time.sleep(_RETRY_SECONDS)
        except Exception as error:
            # This is the one kind of error that stops Dramatiq from acknowledging.
            raise MiddlewareError(f"Message {job.message.message_id} could not be released.") from error


current: ContextVar[Delivery | None] = ContextVar("dramatiq_guards_delivery", default=None)


def call_guarded(actor: Actor[..., Any], function: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Any call of an actor's function but the worker's own goes straight through."""
    delivery = current.get()
    if delivery is None or delivery.phase is not Phase.RECEIVED or delivery.actor is not actor:
        return function(*args, **kwargs)
    return delivery.run(function, args, kwargs)


def free_locks_left() -> None:
    """Another middleware can stop the acknowledgement before the gate has closed the delivery."""
    if (delivery := current.get()) and delivery.job:
        delivery.job.finish(with_ack=False)
    current.set(None)


def _should_retry(budget: SharedBudget, retries: int, exception: BaseException) -> bool:
    delivery = current.get()
    if delivery and delivery.job:
        return delivery.should_retry(delivery.job, budget, retries, exception)
    return would_retry(budget.actor, delivery.message.options if delivery else {}, retries, exception)


def is_worth_logging(record: logging.LogRecord) -> bool:
    """The worker would log every release as a skipped or failed message, with its arguments."""
    delivery = current.get()
    if delivery is None or delivery.outcome is None or isinstance(delivery.outcome, Retried):
        return True
    if isinstance(delivery.outcome, Fail) and not isinstance(delivery.outcome.error, MaxAttemptsExceeded):
        return True
    return not (isinstance(record.args, tuple) and any(each is delivery.message for each in record.args))
