"""Putting prefetched messages in line from the consumer's thread, in one script and with no hooks.

A message that will have to wait needs no worker thread to say so. Nor can one with a ``fair_key`` wait for a thread in
the broker's queue, where one tenant's flood would be ahead of everyone. Anything unusual is left to a thread.
"""

import math
from collections import defaultdict
from contextlib import suppress

from dramatiq import MessageProxy
from msgspec import ValidationError

from .._config.events import logger
from .._dramatiq.brokers import resend_all
from .._dramatiq.history import OF_ONE_WAIT, History, history_of
from .._dramatiq.libraries import close_old_connections, needs_hooks_on_arrival, show_as_delayed
from .._guards.rate.claim import never_fitting
from .._lines import Join, Joined
from .job import Job
from .line import MOST_A_STEP
from .outcomes import has_attempt_left
from .plan import Plan
from .runtime import Runtime


def take_in(runtime: Runtime, batch: list[MessageProxy]) -> list[MessageProxy]:
    """For what a consumer has prefetched. Returns the messages that have joined, and can be acknowledged."""
    queue = next((queue for queue in list(runtime.work_queues.values()) if queue.line.is_this_threads()), None)
    if not (queue and queue.line.is_open):
        return []
    plan_for = runtime.planner.plan_for
    free, offered, by_unique = queue.free_threads, [], defaultdict(list)
    for message in batch:
        actor = runtime.broker.actors.get(message.actor_name)
        plan = plan_for(actor) if actor else None
        if plan and plan.unique:
            by_unique[plan.unique].append(message)
        is_wanted = plan and (message.actor_name in runtime.crowded or (plan.is_fair and free <= 0))
        if plan and is_wanted and (job := _plain_job(runtime, plan, message)):
            offered.append((message, job))
        else:
            free -= 1
    for unique, messages in by_unique.items():
        with suppress(ValidationError):
            unique.compare(messages)
    if not offered:
        return []
    # Their actors' earlier messages that still wait for a thread go first, so that they keep their order.
    plans = {message.actor_name: plan_for(job.plan.actor) for message, job in offered if job.claims}
    with queue.lend(lambda each: each.actor_name in plans and each.queue_name == batch[0].queue_name) as earlier:
        offered[:0] = [(each, job) for each in earlier if (job := _plain_job(runtime, plans[each.actor_name], each))]
        parts = (offered[first : first + MOST_A_STEP] for first in range(0, len(offered), MOST_A_STEP))
        joined = {id(message): message for part in parts for message in _join(runtime, part)}
        earlier[:] = [message for message in earlier if id(message) not in joined]
    return list(joined.values())


def _plain_job(runtime: Runtime, plan: Plan, message: MessageProxy) -> Job | None:
    if plan.unique or plan.is_ordered or needs_hooks_on_arrival(message):
        return None
    if not OF_ONE_WAIT.isdisjoint(history_of(message.options)):
        return None
    # A job writes in its message, and a thread may yet get this one.
    job = Job(runtime, plan, MessageProxy(message.copy()))
    try:
        job.work_out_claims()
    except Exception:
        # A thread meets the same error, where it counts as the actor's.
        close_old_connections()
        return None
    is_plain = all(guard.always_waits for guard in job.plan.guards.values()) and not job.plan.is_ordered
    has_attempt = has_attempt_left(job) or not job.claims
    return job if is_plain and has_attempt and not never_fitting(job.claims) else None


def _join(runtime: Runtime, offered: list[tuple[MessageProxy, Job]]) -> list[MessageProxy]:
    """Returns those that have joined."""
    jobs = [job for _, job in offered]
    try:
        arrivals = [job.arrival(costs_attempt=True) for job in jobs]
        for arrival in arrivals:
            arrival.if_blocked = True
        request = Join(arrivals, dict(job.needs for job in jobs), runtime.served_addresses())
        replies = request.run(runtime.store, *(job.message.encode() for job in jobs))
    except Exception:
        # A thread meets the same error, and knows what to do.
        for message, job in offered:
            job.name_origin_in(message.options)
        return []
    joined = {job: reply for job, reply in zip(jobs, replies, strict=True) if reply.ticket is not None}
    runtime.crowded -= {job.message.actor_name for job in jobs}
    runtime.crowded |= {job.message.actor_name for job, reply in joined.items() if reply.blocked}
    try:
        _see_off(runtime, joined)
    except Exception:
        # The store has them. If threads got them too, they would run twice.
        logger.exception("Messages were put in line, but what follows from that has failed.")
    return [message for message, job in offered if job in joined]


def _see_off(runtime: Runtime, joined: dict[Job, Joined]) -> None:
    for address in {job.route.address for job in joined}:
        runtime.learn_due(address, math.inf)
    for job, reply in joined.items():
        if reply.blocked:
            job.report_blocks(reply.blocked)
            job.report("released", reply.blocked[0], delay=reply.expected_wait)
    if runtime.waits_in_broker:
        copies = []
        for job, reply in joined.items():
            message = job.next_message(History(ticket=reply.ticket or 0), costs_attempt=bool(reply.blocked))
            copies.append(job.safety_copy(message, reply.expected_wait))
        resend_all(runtime.broker, copies)
    show_as_delayed(runtime.broker, [job.message.message_id for job in joined])
