"""What follows from an actor's exception."""

from contextlib import suppress

from dramatiq import RateLimitExceeded

from .._config.errors import LimitExceeded, StoreError
from .._config.keys import actor_scope
from .._config.policies import DOUBLING, WAIT
from .._config.retry_after import RetryAfter
from .._dramatiq.note import Note
from .._guards.demand import Judgement
from .._guards.kinds import KINDS, SLEEP
from .._guards.rate.claim import RateClaim
from . import releases
from .attempts import max_backoff, plain_retry_after
from .holding import Holding
from .job import Job
from .outcomes import Drop, Fail, Outcome, Wait
from .shared_budget import would_retry


def judge(job: Job, holding: Holding, exception: BaseException) -> Outcome | None:
    """Returns nothing if the exception is for ``Retries`` to handle."""
    claims = job.claims if holding.has_begun else ()
    judgements = (job.plan.demands[claim.kind].judge(job.message, claim, exception) for claim in claims)
    judgement = next(filter(None, judgements), None)
    job.remember(Note(error=f"{type(exception).__name__}: {exception}"[:300]))
    if judgement is None:
        return _uncounted(job, exception)
    if judgement.action == "drop":
        return Drop(judgement.key)
    if judgement.action == "fail":
        return Fail(judgement.key, exception)
    job.report("exception", judgement.key, exception=exception, as_error=judgement.report)
    holding.finish("failure")
    return _counted(job, judgement, exception, holding.run_time)


def _uncounted(job: Job, exception: BaseException) -> Fail | None:
    # Dramatiq's own limiters turn a message away like `Retry`.
    if (most := job.plan.options["max_exceptions"]) and not isinstance(exception, RateLimitExceeded):
        job.remember(Note(exceptions=job.note.get("exceptions", 0) + 1))
        if job.note["exceptions"] >= most:
            return Fail(None, exception)
    return None


def _counted(job: Job, judgement: Judgement, exception: BaseException, run_time: int) -> Outcome:
    actor, now, key = job.plan.actor, job.attempts.now(), judgement.key
    job.remember(Note(failing_since=job.note.get("failing_since", now)))
    delay = releases.delay_for(job, judgement.backoff, key)
    if judgement.backoff is DOUBLING:
        delay = min(delay, max_backoff(actor, job.options))
        if job.attempts.used_up():
            # Adding a circuit must lose nothing. The last attempt lasts as long as Dramatiq alone would have tried.
            retries, time_left = plain_retry_after(actor, job.options, now - job.note["failing_since"], run_time)
            if would_retry(actor, job.options, retries, exception):
                return releases.release(job, key, min(delay, time_left), paid=True, free=True)
    return releases.release(job, key, delay, paid=True)


def retry_later(job: Job, holding: Holding, retry: RetryAfter | LimitExceeded) -> Outcome:
    """Release the message for as long as it asks. ``RetryAfter`` also pauses its limits."""
    if isinstance(retry, LimitExceeded):
        return releases.release(job, KINDS[RateClaim.kind].key(retry.key), retry.delay)
    keys, is_paused = holding.charges.pause(retry)
    if not keys:
        return releases.release(job, SLEEP.key(actor_scope(job.message.actor_name)), retry.delay)
    waits = job.plan.options["rate_limit_release"] is WAIT
    if is_paused and waits and holding.grant and releases.can_release(job, retry.delay):
        # Back to the head of the line, before the lock is freed, so that its key's order holds.
        next_message, arrival = job.next_message(Note(), costs_attempt=True), job.arrival()
        arrival.started = holding.grant.now
        with suppress(StoreError):
            waiter = job.runtime.store.join(job.needs, arrival, next_message.encode())
            return Wait(keys[0], next_message, waiter, retry.delay, is_release=True)
    # The pause may reach the store late, and outlast this release. Waiting it out is part of the same one.
    return releases.release(job, keys[0], retry.delay, paid=waits)
