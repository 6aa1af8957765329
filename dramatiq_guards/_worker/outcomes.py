"""The ways in which a delivery can end short of success, and which of them a release or an exception comes to.

These functions only choose. delivery.py acts on their choice.
"""

import random
import time
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from dramatiq import Message, RateLimitExceeded

from .._config.errors import LimitExceeded, MaxAttemptsExceeded, StoreError
from .._config.events import EventKind, logger
from .._config.headers import RetryAfter
from .._config.keys import actor_scope
from .._config.policies import DOUBLING, WAIT, Timed, delay_of
from .._dramatiq.history import History, with_history
from .._guards import CIRCUIT, RATE, SLEEP, split_key
from .attempts import max_backoff, plain_retry_after, would_retry
from .job import Job

#: A deploy or a lost machine ends the leases of jobs that are not to blame, so the first lapses cost nothing.
FREE_LAPSES = 2


@dataclass(frozen=True, slots=True)
class Wait:
    """The message is in line already."""

    key: str | None
    ticket: int
    expected_wait: int | None
    #: Whether this is a new wait, as opposed to a return to its place.
    is_release: bool
    costs_attempt: bool


@dataclass(frozen=True, slots=True)
class Release:
    """The message must come back after a fixed time."""

    #: With none, it goes through the broker.
    key: str | None
    next_message: Message[Any]
    delay: int
    #: Whether this is a new release, as opposed to the rest of one or a fault of the store.
    is_release: bool = True


@dataclass(frozen=True, slots=True)
class GiveBack:
    """The message came from a line, and goes back to its place."""


@dataclass(frozen=True, slots=True)
class Drop:
    key: str | None
    event: EventKind = "dropped"


@dataclass(frozen=True, slots=True)
class Retried:
    """The actor has failed, and ``Retries`` has chosen to try again."""

    next_message: Message[Any]
    delay: int | None
    #: That of the hook of ``Retries``, so that a tracer finds its span.
    context: Context


@dataclass(frozen=True, slots=True)
class Fail:
    """The message is dead-lettered, whatever attempts it has left."""

    key: str | None
    error: BaseException


Outcome = Wait | Release | GiveBack | Drop | Retried | Fail


# Sending a message away, given the attempts that it has left.


def has_attempt_left(job: Job) -> bool:
    return not (job.plan.options["count_releases"] and job.attempts.used_up())


def _can_release(job: Job, delay: int) -> bool:
    return has_attempt_left(job) and not job.attempts.past_deadline(delay)


def _kind_of(key: str) -> str:
    return key.partition(":")[0]


def delay_for(job: Job, policy: Timed, key: str) -> int:
    """A backoff grows with the releases of its own kind of guard."""
    return delay_of(policy, job.history.get("releases", {}).get(_kind_of(key), 0) + 1)


def release(job: Job, key: str, delay: int, *, paid: bool = False, free: bool = False) -> Release | Fail:
    """With ``paid``, a wait that follows is part of this release. With ``free``, it costs no attempt."""
    if not (free or _can_release(job, delay)):
        return exhausted(job, key)
    counts = job.history.get("releases", {})
    history = History(releases=counts | {_kind_of(key): counts.get(_kind_of(key), 0) + 1})
    next_message = job.next_message(history | History(paid=True) if paid else history, costs_attempt=not free)
    # If the actor has put something in its arguments that cannot be sent, fail while we still can.
    next_message.encode()
    return Release(key, next_message, delay)


def postponed(job: Job, delay: int = 0, key: str | None = None) -> Release:
    """Try again at no cost, and in the same place."""
    history = History(paid=job.has_paid)
    if job.is_early:
        history["early"] = True
    if not (job.taken or key):
        # The store may have made it a waiter before it failed, and will know it by this.
        history["id"] = job.origin
    if job.ticket is not None:
        history["ticket"] = job.ticket
    if job.remaining:
        history["remaining"] = job.remaining
    return Release(key, job.next_message(history, costs_attempt=False), delay, is_release=False)


def undecided(job: Job) -> Release | GiveBack:
    """For a message that the guards could not decide on."""
    if job.taken:
        return GiveBack()
    began = job.runtime.store.health.outage_began
    if began is None:
        return postponed(job)
    if job.runtime.placement.shares_redis:
        # The queue is down too, and an outage strands the delayed messages that workers hold.
        time.sleep(0.25)
        return postponed(job)
    return postponed(job, int(min(max((time.monotonic() - began) * 250, 500), 4000) * random.uniform(1, 1.5)))


def after_lapses(job: Job, lapses: int) -> Release | Fail:
    """For a waiter that may be killing its workers. That is a failure, so it costs an attempt in any case."""
    message, key = job.message, job.claims[0].key if job.claims else _sleep_key(job)
    cause = f"Its worker died or stalled {lapses} times while it ran."
    logger.error("Message %r of actor %r is held back. %s", message.message_id, message.actor_name, cause)
    delay = min(DOUBLING.delay(lapses - FREE_LAPSES), max_backoff(job.plan.actor, job.options))
    if job.attempts.used_up() or job.attempts.past_deadline(delay):
        return exhausted(job, None, cause)
    history = job.history | History(lapses=lapses, paid=True, ran=True)
    return Release(key, with_history(message, history, attempts=job.attempts.number + 1), delay)


def exhausted(job: Job, key: str | None, cause: str | None = None) -> Fail:
    attempts, message = job.attempts, job.message
    reason = "has used all its attempts" if attempts.deadline is None else "cannot run again before retry_until"
    text = f"Message {message.message_id} of actor {message.actor_name!r} {reason} (attempt {attempts.number}"
    kind, name = split_key(key or "")
    text += f", held by {kind.guard} on {name!r})." if kind else ")."
    if cause:
        text += f" {cause}"
    elif "error" in job.history:
        text += f" The last exception was {job.history['error']}"
    elif attempts.deadline is None:
        text += " A release costs an attempt: raise max_retries, or set count_releases=False."
    return Fail(key, MaxAttemptsExceeded(text))


def _sleep_key(job: Job) -> str:
    return SLEEP.key(actor_scope(job.message.actor_name))


# What follows from an actor's exception.


def after_exception(job: Job, exception: BaseException) -> Outcome | None:
    """Returns nothing if the exception is for ``Retries`` to handle."""
    circuit, claim = job.plan.circuit, job.claim_of(CIRCUIT.name)
    judgement = circuit.judge(job.message, claim, exception) if circuit and claim and job.has_begun else None
    job.remember(History(error=f"{type(exception).__name__}: {exception}"[:300]))
    if judgement is None:
        return _uncounted(job, exception)
    if judgement.action == "drop":
        return Drop(judgement.key)
    if judgement.action == "fail":
        return Fail(judgement.key, exception)
    job.ended_as = "failure"
    job.report("exception", judgement.key, exception=exception, as_error=judgement.report)
    return _counted(job, judgement.key, judgement.backoff, exception)


def _uncounted(job: Job, exception: BaseException) -> Fail | None:
    # Dramatiq's own limiters turn a message away like `Retry`.
    if (most := job.plan.options["max_exceptions"]) and not isinstance(exception, RateLimitExceeded):
        job.remember(History(exceptions=job.history.get("exceptions", 0) + 1))
        if job.history["exceptions"] >= most:
            return Fail(None, exception)
    return None


def _counted(job: Job, key: str, backoff: Timed, exception: BaseException) -> Outcome:
    actor, now = job.plan.actor, job.attempts.now()
    job.remember(History(failing_since=job.history.get("failing_since", now)))
    delay = delay_for(job, backoff, key)
    if backoff is DOUBLING:
        delay = min(delay, max_backoff(actor, job.options))
        if job.attempts.used_up():
            # Adding a circuit must lose nothing. The last attempt lasts as long as Dramatiq alone would have tried.
            retries, time_left = plain_retry_after(actor, job.options, now - job.history["failing_since"], job.run_time)
            if would_retry(actor, job.options, retries, exception):
                return release(job, key, min(delay, time_left), paid=True, free=True)
    return release(job, key, delay, paid=True)


def retry_later(job: Job, retry: RetryAfter | LimitExceeded) -> Outcome:
    """Release the message for as long as it asks. ``RetryAfter`` also pauses its limits."""
    job.remember(History(ran=True))
    if isinstance(retry, LimitExceeded):
        return release(job, RATE.key(retry.key), retry.delay)
    keys, is_paused = job.charges.pause(retry)
    if not keys:
        return release(job, _sleep_key(job), retry.delay)
    waits = job.plan.options["rate_limit_release"] is WAIT
    if is_paused and waits and job.grant and _can_release(job, retry.delay):
        # Back to the head of the line, before the lock is freed, so that its key's order holds.
        arrival = job.arrival(costs_attempt=True)
        arrival.started = job.grant.now
        with suppress(StoreError):
            return Wait(keys[0], job.join(arrival, job.message), retry.delay, is_release=True, costs_attempt=True)
    # The pause may reach the store late, and outlast this release. Waiting it out is part of the same one.
    return release(job, keys[0], retry.delay, paid=waits)
