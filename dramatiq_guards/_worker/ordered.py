"""``overlap_ordered``: the send itself stores the waiter, so a key's order is the one in which the store heard.

The waiter stays in its locks' orders until it has ended. So its retries and releases go to the store too, and
never through the broker.
"""

from functools import partial
from typing import Any

from dramatiq import Broker, Message, MessageProxy

from .._config.errors import StoreError
from .._dramatiq.note import Note, note_of, with_note
from .._dramatiq.sending import resend
from .._guards.kinds import LOCK
from .._lines.requests import Arrival
from .job import Job
from .plan import Plan
from .runtime import Runtime


def first_lock(job: Job) -> str | None:
    """Nothing if the message keeps no order."""
    lock = job.claim_of(LOCK.name) if job.plan.is_ordered else None
    return lock.key if lock else None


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
    if not (lock := first_lock(job)):
        return False
    broker, arrival = runtime.broker, _arrival(job, lock, delay)
    broker.emit_before("enqueue", message, delay)
    body = message.copy(options={"attempts": job.attempts.number})
    try:
        (joined,) = runtime.store.health.ask(runtime.store.join, [arrival], [job.needs], [body.encode()])
    except StoreError:
        if may_raise and runtime.on_store_error == "hold":
            raise
        job.name_origin_in(message.options)
        return False
    if runtime.waits_in_broker:
        note = note_of(body.options) | Note(ticket=joined.ticket or 0)
        if delay:
            note["wakes_at"] = job.attempts.now() + delay
        resend(broker, *job.safety_copy(with_note(body, note), delay))
    broker.emit_after("enqueue", message, delay)
    return True


def keep_place(job: Job, lock: str, message: Message[Any], delay: int | None) -> None:
    """Have a taken waiter sleep at the front of its key. If the store is down, it returns when its lease has ended."""
    assert job.taken
    arrival, job.taken.stays_in_store = _arrival(job, lock, delay), True
    arrival.taken_with, arrival.unused = job.token, not job.taken.has_run
    job.runtime.heartbeat.insist(partial(job.runtime.store.join, [arrival], [job.needs], [message.encode()]))


def retry_in_place(broker: Broker, job: Job, lock: str, message: Message[Any], delay: int | None) -> None:
    broker.emit_before("enqueue", message, delay)
    keep_place(job, lock, message, delay)
    broker.emit_after("enqueue", message, delay)


def _arrival(job: Job, lock: str, delay: int | None) -> Arrival:
    arrival = job.arrival(costs_attempt=False)
    if delay and delay > 0:
        arrival.sleep, arrival.sleep_key = int(delay), lock
    return arrival
