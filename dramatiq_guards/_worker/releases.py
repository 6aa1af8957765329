"""What sending a message away comes to, given the attempts that it has left."""

import random
import time

from .._config.errors import MaxAttemptsExceeded
from .._config.policies import Timed, delay_of
from .._dramatiq.note import Note
from .._guards.kinds import split_key
from .job import Job
from .outcomes import Fail, GiveBack, Release


def has_attempt_left(job: Job) -> bool:
    return not (job.plan.options["count_releases"] and job.attempts.used_up())


def can_release(job: Job, delay: int) -> bool:
    return has_attempt_left(job) and not job.attempts.past_deadline(delay)


def _kind_of(key: str) -> str:
    return key.partition(":")[0]


def delay_for(job: Job, policy: Timed, key: str) -> int:
    """A backoff grows with the releases of its own kind of guard."""
    return delay_of(policy, job.note.get("releases", {}).get(_kind_of(key), 0) + 1)


def release(job: Job, key: str, delay: int, *, paid: bool = False, free: bool = False) -> Release | Fail:
    """With ``paid``, a wait that follows is part of this release. With ``free``, it costs no attempt."""
    if not (free or can_release(job, delay)):
        return exhausted(job, key)
    counts = job.note.get("releases", {})
    note = Note(releases=counts | {_kind_of(key): counts.get(_kind_of(key), 0) + 1})
    next_message = job.next_message(note | Note(paid=True) if paid else note, costs_attempt=not free)
    # If the actor has put something in its arguments that cannot be sent, fail while we still can.
    next_message.encode()
    return Release(key, next_message, delay)


def postponed(job: Job, delay: int = 0, key: str | None = None) -> Release:
    """Try again at no cost, and in the same place."""
    note = Note(paid=job.has_paid)
    if not (job.taken or key):
        # The store may have made it a waiter before it failed, and will know it by this.
        note["id"] = job.origin
    if job.ticket is not None:
        note["ticket"] = job.ticket
    return Release(key, job.next_message(note, costs_attempt=False), delay, is_release=False)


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


def exhausted(job: Job, key: str | None) -> Fail:
    attempts, message = job.attempts, job.message
    reason = "has used all its attempts" if attempts.deadline is None else "cannot run again before retry_until"
    text = f"Message {message.message_id} of actor {message.actor_name!r} {reason} (attempt {attempts.number}"
    kind, name = split_key(key or "")
    text += f", held by {kind.guard} on {name!r})." if kind else ")."
    if "error" in job.note:
        text += f" The last exception was {job.note['error']}"
    elif attempts.deadline is None:
        text += " A release costs an attempt: raise max_retries, or set count_releases=False."
    return Fail(key, MaxAttemptsExceeded(text))
