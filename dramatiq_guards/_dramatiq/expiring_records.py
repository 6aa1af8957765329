"""Other middleware that forgets a message which waits too long."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dramatiq import Actor, Broker
from dramatiq.middleware import GroupCallbacks

from .._config.values import DAY
from .neighbours import middleware_from


class ExpiringRecord(NamedTuple):
    name: str
    lasts: int
    harm: str
    setting: str
    applies_to: Callable[[Actor[..., Any]], bool] = lambda actor: True


def expiring_records(broker: Broker) -> Iterator[ExpiringRecord]:
    yield from map(_abort_of, middleware_from(broker, "dramatiq_abort.middleware", "Abortable"))
    yield from map(_workflow_barrier_of, middleware_from(broker, "dramatiq_workflow", "WorkflowMiddleware"))
    yield from map(_group_barrier_of, middleware_from(broker, GroupCallbacks.__module__, "GroupCallbacks"))


def _abort_of(abortable: Any) -> ExpiringRecord:
    def is_abortable(actor: Actor[..., Any]) -> bool:
        given = actor.options.get("abortable")
        return bool(abortable.abortable if given is None else given)

    harm = "it runs although it was aborted"
    return ExpiringRecord("An abort by dramatiq-abort", abortable.abort_ttl, harm, "abort_ttl", is_abortable)


def _workflow_barrier_of(workflows: Any) -> ExpiringRecord:
    # It creates a barrier for a day. Each step that ends then renews it for the barrier type's default.
    lasts = min(workflows.barrier_type(workflows.rate_limiter_backend, "", **ttl).ttl for ttl in ({"ttl": DAY}, {}))
    harm = "the workflow's next step may run early, or never"
    return ExpiringRecord("A barrier of dramatiq-workflow", lasts, harm, "the ttl of its barrier_type")


def _group_barrier_of(callbacks: Any) -> ExpiringRecord:
    name, harm = "A barrier of GroupCallbacks", "its group's callback runs early"
    if hasattr(callbacks, "barrier_ttl"):
        return ExpiringRecord(name, callbacks.barrier_ttl, harm, "barrier_ttl")
    # Dramatiq 1 has only the variable.
    lasts = sys.modules[GroupCallbacks.__module__].GROUP_CALLBACK_BARRIER_TTL
    return ExpiringRecord(name, lasts, harm, "the variable dramatiq_group_callback_barrier_ttl")
