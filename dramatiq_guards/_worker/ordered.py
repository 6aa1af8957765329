"""``overlap_ordered``: the send itself stores the waiter, so a key's order is the one in which the store heard.

The waiter stays in its locks' orders until it has ended. So its retries and releases go to the store too, and
never through the broker.
"""

from functools import partial
from typing import Any

from dramatiq import Broker, Message, MessageProxy

from .._config.errors import StoreError
from .._dramatiq.brokers import resend
from .._dramatiq.history import History, with_more_history
from .._guards import LOCK
from .._lines import Arrival
from .job import Job
from .outcomes import Wait
from .plan import Plan
from .runtime import Runtime

#: Waiters that the store has lost come back from the broker in any order. Each waits so many milliseconds for the rest.
_GATHER = 2000


def has_order(job: Job) -> bool:
    return job.plan.is_ordered and job.claim_of(LOCK.name) is not None


def send_in_order(runtime: Runtime, plan: Plan, message: Message[Any], delay: int | None, *, may_raise: bool) -> bool:
    """Returns false if the message is to go to the broker after all. It then takes its place when a worker has it."""
    message.options.pop("redis_message_id", None)
    # Its keys must be the ones that a worker will work out, from the arguments as they arrive.
    job = Job(runtime, plan, MessageProxy(Message.decode(message.encode())))
    try:
        job.work_out_claims()
    except Exception:
        if may_raise:
            raise
        return False
    if not has_order(job):
        return False
    broker, arrival = runtime.broker, _arrival(job, delay)
    broker.emit_before("enqueue", message, delay)
    body = message.copy(options={"attempts": job.attempts.number})
    try:
        ticket = runtime.store.health.ask(job.join, arrival, body)
    except StoreError:
        if may_raise and runtime.on_store_error == "hold":
            raise
        job.name_origin_in(message.options)
        return False
    if runtime.waits_in_broker:
        history = History(ticket=ticket)
        if delay:
            history["wakes_at"] = job.attempts.now() + delay
        resend(broker, *job.safety_copy(with_more_history(body, history), delay))
    broker.emit_after("enqueue", message, delay)
    return True


def join_on_arrival(job: Job) -> Wait:
    """For a message that has come through the broker. Only a waiter keeps its place through a failure."""
    arrival = _arrival(job, None if job.ticket is None else max(job.remaining, _GATHER))
    # If the broker has delivered it twice, its waiter stays as it is.
    arrival.taken_with = job.token
    ticket = job.join(arrival, job.message)
    if job.remaining:
        job.history["wakes_at"] = job.attempts.now() + job.remaining
    return Wait(None, ticket, None, is_release=False, costs_attempt=False)


def keeps_place(job: Job) -> bool:
    """Whether it waits again where it is. A job has no claims if a callable or a hook has raised."""
    return bool(job.taken and job.plan.is_ordered and (has_order(job) or not job.claims))


def keep_place(job: Job, message: Message[Any], delay: int | None) -> None:
    """Have a taken waiter sleep at the front of its key. If the store is down, it returns when its lease has ended."""
    assert job.taken
    arrival, job.taken.stays_in_store = _arrival(job, delay), True
    arrival.taken_with, arrival.unused = job.token, not job.taken.has_run
    if not job.claims:
        arrival.needs = None
    job.runtime.heartbeat.insist(partial(job.join, arrival, message))


def retry_in_place(broker: Broker, job: Job, message: Message[Any], delay: int | None) -> None:
    broker.emit_before("enqueue", message, delay)
    keep_place(job, message, delay)
    broker.emit_after("enqueue", message, delay)


def _arrival(job: Job, delay: int | None) -> Arrival:
    arrival = job.arrival(costs_attempt=False)
    if delay and delay > 0:
        arrival.sleep = int(delay)
    return arrival
