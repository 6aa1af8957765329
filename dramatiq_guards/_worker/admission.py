"""Asking the store whether a message may start."""

import time
from collections.abc import Sequence

from .._config.errors import ConfigurationError, ScriptError, StoreError
from .._config.events import logger
from .._config.keys import printable
from .._config.policies import DROP, WAIT, Action, Policy
from .._dramatiq.history import History, has_run
from .._guards import RATE, UNIQUE, split_key
from .._guards.rate.claim import Rule, never_fitting, rules_of
from .._lines import Admission, Admit, Start
from .._store import Request
from . import outcomes
from .job import Job, first_of_each_kind
from .line import TakenMessage
from .ordered import has_order, join_on_arrival
from .outcomes import Drop, Fail, Outcome, Release, Wait

#: How long a message stays away from a key whose state is damaged, or a script that fails on it.
_DAMAGE_DELAY = 10_000


def admit(job: Job) -> Outcome | None:
    """Returns nothing once every claim is taken, and otherwise what ends this delivery."""
    if job.remaining and not (job.plan.is_ordered and job.ticket is not None):
        # A long delay goes through the broker in parts, and this was not the last (see `resend`).
        next_message = job.next_message(History(paid=job.has_paid), costs_attempt=False)
        return Release(None, next_message, job.remaining, is_release=False)
    # A taken waiter is never turned away here: the store must pass its place in line to the message that replaces it.
    if job.plan.unique and not job.taken and (key := job.plan.unique.turn_away(job.message)):
        return Drop(key)
    job.work_out_claims()
    if job.plan.unique and (claim := job.claim_of(UNIQUE.name)) and job.plan.unique.gives_way(job.message, claim):
        return Drop(claim.key, "collapsed")
    if found := never_fitting(job.claims):
        return _too_costly(job, *found)
    if job.taken and outcomes.FREE_LAPSES < job.taken.waiter.lapses != job.history.get("lapses"):
        return outcomes.after_lapses(job, job.taken.waiter.lapses)
    if job.taken and not job.plan.unique and _grant_stands(job, job.taken):
        job.accept(job.taken.waiter.grant, job.taken.asked_at)
        return None
    if not (job.claims or job.taken or job.attempts.deadline):
        return None
    try:
        return _ask(job)
    except ScriptError as error:
        job.report("store_error", exception=error)
        return outcomes.postponed(job, _DAMAGE_DELAY)
    except StoreError as error:
        job.report("store_error", exception=error)
        return outcomes.undecided(job) if job.runtime.on_store_error == "hold" and job.plan.guarded else None


def _too_costly(job: Job, key: str, rule: Rule) -> Fail:
    error = ConfigurationError(
        f"A message for actor {job.actor_name!r} costs {rule.cost:g}, which can never fit "
        f"the {rule.capacity:,} that {split_key(key)[1]!r} allows. Split the message or raise the limit."
    )
    return Fail(key, error)


def _grant_stands(job: Job, taken: TakenMessage) -> bool:
    """Whether the store took just these claims, and other middleware has not held the message up since.

    A start that is a little late is charged again (see charges.py). That must reach the store well within the period.
    """
    lag = (time.perf_counter() - taken.asked_at) * 1000
    periods = (rule.period for _, _, rule in rules_of(job.claims))
    longest_lag = min([job.runtime.store.lease / 3, *(min(period, 1000) / 10 for period in periods)])
    return lag <= longest_lag and taken.waiter.needs == job.needs.name and not job.attempts.past_deadline()


def _ask(job: Job) -> Outcome | None:
    """The quick request knows nothing of lines or unique keys, so it is skipped if they are likely to matter."""
    if error := job.runtime.store.health.error:
        # Only the heartbeat tries a store that is down, so that threads do not each wait for a timeout.
        raise StoreError(*error.args)
    if job.plan.is_ordered and not job.taken and has_order(job):
        return join_on_arrival(job)
    is_unique = job.plan.unique and job.claim_of(UNIQUE.name)
    has_lately_waited = job.actor_name in job.runtime.crowded
    if has_lately_waited or job.taken or job.ticket or is_unique:
        return _start_or_wait(job)
    return None if _start(job) else _start_or_wait(job)


def _start(job: Job) -> bool:
    """The quick request, for a message that is likely to find its claims free."""
    start = Start(job.token, job.claims, job.plan.time_limit_of(job.options), job.tenant, job.attempts.deadline)
    if job.plan.may_hold:
        start.message, start.actor = job.id, printable(job.actor_name)
    job.note_request()
    grant = start.run(job.runtime.store)
    job.note_answer(grant)
    return grant is not None


def _start_or_wait(job: Job) -> Outcome | None:
    """``wait_for`` has the keys for which the store may make the message wait.

    A policy that is a callable is asked only once its key blocks. If it says to wait, this asks again with that key.
    """
    is_new_wait = job.ticket is None and not (job.has_paid or job.is_early)
    # Only the attempts count here. The store checks the deadline, by its own clock.
    may_wait = not is_new_wait or outcomes.has_attempt_left(job)
    wait_for = [claim.key for claim in job.claims if may_wait and job.plan.guards[claim.kind].always_waits]
    costs_attempt = is_new_wait and may_wait
    while not (reply := _request_admission(job, wait_for, costs_attempt)).grant:
        if reply.answer == "waiting":
            is_release = is_new_wait and not reply.free
            if is_release:
                job.report_blocks(reply.blocked)
            key = reply.blocked[0] if reply.blocked else None
            return Wait(key, reply.ticket, reply.expected_wait, is_release, costs_attempt and not reply.free)
        if outcome := _instead_of_waiting(job, reply, may_wait):
            return outcome
        wait_for = wait_for + reply.blocked
    return None


def _request_admission(job: Job, wait_for: Sequence[str], costs_attempt: bool) -> Admission:
    runtime, arrival, body = job.runtime, job.arrival(costs_attempt=costs_attempt), job.message.encode()
    request = Admit(job.token, arrival, dict([job.needs]), runtime.served_addresses(), wait_for, _unique(job))
    job.note_request()
    reply = request.run(runtime.store, body)
    (runtime.crowded.discard if reply.grant else runtime.crowded.add)(job.actor_name)
    job.note_answer(reply.grant)
    if reply.grant is None:
        job.attempts.sync(reply.now)
    return reply


def _unique(job: Job) -> Request | None:
    claim = job.claim_of(UNIQUE.name)
    return job.plan.unique.unique(job.message, claim) if job.plan.unique and claim else None


def _instead_of_waiting(job: Job, reply: Admission, may_wait: bool) -> Outcome | None:
    """Returns nothing if every guard that blocks the message lets it wait."""
    if reply.answer == "collapsed":
        return Drop(reply.blocked[0], "collapsed")
    if reply.answer == "requeue":
        return outcomes.postponed(job)
    if reply.answer == "expired":
        return outcomes.exhausted(job, None)
    if reply.answer == "damaged":
        (key,) = reply.blocked
        if job.runtime.is_first_report(key):
            logger.error("The state of %r is damaged, so its messages wait. Mend it with 'dramatiq-guards reset'.", key)
        return outcomes.postponed(job, _DAMAGE_DELAY, key)
    kinds = first_of_each_kind(reply.blocked)
    may_wait = may_wait or any(job.plan.guards[kind].spares_last_attempt for kind in kinds)
    outcome = _by_policies(job, reply.blocked) or (None if may_wait else outcomes.exhausted(job, reply.blocked[0]))
    if outcome:
        job.report_blocks(reply.blocked)
    return outcome


def _by_policies(job: Job, blocked: Sequence[str]) -> Outcome | None:
    """Dropping beats a timed release, which beats waiting."""
    policies = {key: _policy(job, kind) for kind, key in first_of_each_kind(blocked).items()}
    for key, policy in policies.items():
        if policy is DROP:
            return Drop(key)
    delays = [
        (outcomes.delay_for(job, each, key), key) for key, each in policies.items() if not isinstance(each, Action)
    ]
    if not delays:
        return None
    delay, key = max(delays)
    return outcomes.release(job, key, delay, free=job.is_early)


def _policy(job: Job, kind: str) -> Policy:
    """A callable's ``DROP`` spares a retry, as the constant does (see ``Plan.for_message``)."""
    policy = job.plan.guards[kind].policy(job.message)
    return WAIT if policy is DROP and kind == RATE.name and has_run(job.options) else policy
