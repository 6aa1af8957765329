"""What the guards do when a message is enqueued.

They stand in for the broker's ``enqueue``, because some brokers encode a message before they call any hook.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from dramatiq import Broker, Message, MessageProxy

from .._config.message_options import encode_for_sending, prepare_for_sending
from .._config.schema import HISTORY, MESSAGE_OPTIONS
from .._dramatiq import is_consumer_thread, is_worker_thread
from .._dramatiq.brokers import is_resending
from .._dramatiq.history import History, add_history
from .delivery import Delivery, Phase, current
from .gate import Gate
from .job import Job
from .line import TakenMessage
from .ordered import keeps_place, retry_in_place, send_in_order
from .plan import Plan

_WRAPPED = "_enqueue_is_guarded"


def wrap_enqueue(broker: Broker, gate_of: Callable[[Broker], Gate | None]) -> bool:
    """Returns false if that had been done already."""
    attributes = vars(broker)
    if _WRAPPED in attributes:
        return False
    own = attributes.get("enqueue")

    def enqueue(message: Message[Any], *args: Any, **keywords: Any) -> Any:
        delay, delivery = keywords.get("delay", args[0] if args else None), current.get()
        # The class is asked each time, because a tracer or a test may patch it later.
        send = own or partial(type(broker).enqueue, broker)
        if delivery and delivery.job:
            if delivery.phase is Phase.RETRYING and message.message_id == delivery.message.message_id:
                return delivery.hold_retry(delivery.job, message, delay)
            if delivery.has_locks and _is_notice_of_failure(message, delivery):
                delivery.postpone(partial(enqueue, message, *args, **keywords))
                return message
            if isinstance(delivery.message, TakenMessage):
                delivery.message.note_send()
        if not is_resending() and (gate := gate_of(broker)):
            if isinstance(message, MessageProxy) and _is_before_actor(delivery):
                return _retry_early(gate, message, delay) or send(message, *args, **keywords)
            # The sender may use its message again.
            message = message.copy()
            plan = prepare(gate, message, int(delay or 0))
            # What a worker passes on, such as a pipeline's next step, would be lost if it were refused.
            may_raise = not delivery or delivery.phase is Phase.RUNNING
            if plan and plan.is_ordered and send_in_order(gate.runtime, plan, message, delay, may_raise=may_raise):
                return message
        return send(message, *args, **keywords)

    attributes.update({"enqueue": enqueue, _WRAPPED: True})
    return True


def _is_before_actor(delivery: Delivery | None) -> bool:
    """A hook that fails may keep the gate's from being called."""
    return delivery.phase is Phase.RECEIVED if delivery else is_worker_thread()


def _retry_early(gate: Gate, message: MessageProxy, delay: int | None) -> Message[Any] | None:
    """A hook has failed, and ``Retries`` sends the message back. Returns nothing if it is to go to the broker."""
    if not isinstance(message, TakenMessage):
        return None
    job = Job(gate.runtime, gate.plan_for(gate.broker.get_actor(message.actor_name)), message)
    if not keeps_place(job):
        message.note_send()
        return None
    retry: Message[Any] = message.copy()
    retry_in_place(gate.broker, job, retry, delay)
    return retry


def _is_notice_of_failure(message: Message[Any], delivery: Delivery) -> bool:
    """``Retries`` sends it from a hook that cannot be postponed, since it decides between an ack and a nack."""
    failed, name = delivery.message, "on_retry_exhausted"
    return failed.failed and message.actor_name == (failed.options.get(name) or delivery.actor.options.get(name))


def prepare(gate: Gate, message: Message[Any], delay: int) -> Plan | None:
    """Change the message's options in place. For a new send, returns its actor's plan."""
    options, delivery, broker = message.options, current.get(), gate.broker
    gate.meet_neighbours()
    if is_consumer_thread():
        # It is a delayed message that is due.
        encode_for_sending(options)
        return None
    if delivery and delivery.phase is not Phase.RUNNING:
        # A message that a worker passes on would be lost if it were refused.
        encode_for_sending(options)
        if message.message_id == delivery.message.message_id:
            return None
    elif options:
        prepare_for_sending(options, broker.actor_options)
    actor = broker.actors.get(message.actor_name)
    plan = gate.plan_for(actor) if actor else None
    if is_again := _has_been_seen(options, plan):
        _start_afresh(options)
    if is_again or "retry_until" in options or (plan and plan.has_deadline):
        # A `retry_until` counts from here. A delay, or a pipeline's earlier steps, must not use it up.
        due = int(time.time() * 1000) + delay
        if due > message.message_timestamp + 1000 and "retries" not in options:
            add_history(options, History(first_due=due))
    if plan and plan.unique:
        token = delivery.job.token if delivery and delivery.job else None
        plan.unique.before_send(message, gate.runtime.store, delay, token, is_again)
    return plan


def _has_been_seen(options: dict[str, Any], plan: Plan | None) -> bool:
    """Whether the guards have written in it. On an actor with no guards, ``attempts`` may be the user's own option."""
    if HISTORY in options:
        return True
    return "attempts" in options and (plan is None or plan.guarded or not MESSAGE_OPTIONS.isdisjoint(options))


def _start_afresh(options: dict[str, Any]) -> None:
    """The user's code enqueues it again, as from the dead letters. It keeps only what Unique wrote."""
    options.pop("attempts", None)
    options.pop("retries", None)
    if send := options.pop(HISTORY, {}).get("send"):
        add_history(options, History(send=send))
