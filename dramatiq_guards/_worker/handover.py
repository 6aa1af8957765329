"""Making sure that a message that was sent away will come back, before this delivery is acknowledged."""

import math
import time
from typing import Any

from dramatiq import Broker, Message
from dramatiq.middleware import MiddlewareError

from .._config.errors import StoreError
from .._config.events import logger
from .._copies.keeper import delay_of_copy
from .._dramatiq.note import Note, note_of, with_note
from .._dramatiq.sending import BROKER_ERRORS, resend
from .._lines.replies import Waiter
from .job import Job
from .outcomes import GiveBack, Outcome, Release, Wait

_RETRY_SECONDS = 0.25


def hand_over(broker: Broker, job: Job, outcome: Outcome | None) -> None:
    if isinstance(outcome, GiveBack) and job.taken:
        job.taken.give_back()
    elif isinstance(outcome, Wait):
        _leave_in_store(
            broker, job, outcome.next_message, outcome.waiter, outcome.expected_wait, Note(ticket=outcome.waiter.ticket)
        )
    elif isinstance(outcome, Release):
        if waiter := _sleep_in_store(job, outcome):
            wakes_at = int(time.time() * 1000) + outcome.delay
            _leave_in_store(broker, job, outcome.next_message, waiter, outcome.delay, Note(wakes_at=wakes_at))
        else:
            _enqueue(broker, outcome.next_message, outcome.delay)


def _leave_in_store(
    broker: Broker, job: Job, message: Message[Any], waiter: Waiter, expected_wait: int | None, note: Note
) -> None:
    # The worker must know that the address has waiters, to take one when it frees a lock. Its heartbeat is too late.
    job.runtime.learn_due(job.route.address, math.inf)
    if job.taken:
        # It is the same waiter as before, with the safety copy that it had.
        job.taken.stays_in_store = True
    elif job.runtime.waits_in_broker:
        copy = with_note(message, note_of(message.options) | note | Note(id=job.origin, copy_of=waiter.id))
        _enqueue(broker, copy, delay_of_copy(broker, copy.queue_name, expected_wait))


def _sleep_in_store(job: Job, release: Release) -> Waiter | None:
    """The store is punctual, and unlike a delay queue it strands nothing in an outage."""
    runtime = job.runtime
    if not (release.key and release.delay):
        return None
    unused_token = job.token if job.taken and not job.taken.has_run else None
    arrival = job.arrival()
    arrival.keys = [claim.key for claim in job.claims] or None
    while runtime.placement.shares_redis or not runtime.store.health.error:
        try:
            return runtime.store.sleep(arrival, release.key, release.delay, release.next_message.encode(), unused_token)
        except StoreError as error:
            # If the broker is down with it, there is nothing better to do than wait.
            if not (runtime.placement.shares_redis and error.unreachable):
                break
            time.sleep(_RETRY_SECONDS)
    return None


def _enqueue(broker: Broker, message: Message[Any], delay: int) -> None:
    while True:
        try:
            return resend(broker, message, delay)
        except BROKER_ERRORS as error:
            logger.debug("The broker did not take message %s back: %r", message.message_id, error)
            time.sleep(_RETRY_SECONDS)
        except Exception as error:
            # This is the one kind of error that stops Dramatiq from acknowledging.
            raise MiddlewareError(f"Message {message.message_id} could not be released.") from error
