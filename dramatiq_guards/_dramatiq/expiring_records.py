"""Other middleware that forgets a message which waits too long. Its records get a longer life, or a warning."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dramatiq import Actor, Broker
from dramatiq.middleware import GroupCallbacks

from .._config.values import DAY
from .neighbours import middleware_from

#: A wait has no bound, so this stands for one. It covers a daily quota's backlog, or an outage over a weekend.
LONG_WAIT = 7 * DAY
#: The libraries' own defaults.
_ABORT_LIFE, _BARRIER_LIFE, _GROUP_LIFE = 90_000, 900_000, DAY


def lengthen_default_lives(broker: Broker) -> None:
    """A life that the user has chosen stays as it is."""
    for abortable in middleware_from(broker, "dramatiq_abort.middleware", "Abortable"):
        if abortable.abort_ttl == _ABORT_LIFE:
            abortable.abort_ttl = LONG_WAIT
    for workflows in middleware_from(broker, "dramatiq_workflow", "WorkflowMiddleware"):
        if _workflow_barrier_of(workflows).lasts == _BARRIER_LIFE:
            workflows.barrier_type = _long_lived(workflows.barrier_type)
    for callbacks in middleware_from(broker, GroupCallbacks.__module__, "GroupCallbacks"):
        if getattr(*_group_setting(callbacks)) == _GROUP_LIFE:
            setattr(*_group_setting(callbacks), LONG_WAIT)


def _long_lived(barrier_type: Any) -> type:
    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        barrier_type.__init__(self, *args, **keywords | {"ttl": LONG_WAIT})

    return type(barrier_type.__name__, (barrier_type,), {"__init__": __init__})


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


def _group_setting(callbacks: Any) -> tuple[Any, str]:
    """What has the life of a group's barrier, and under which name. Dramatiq 1 has only a global."""
    if hasattr(callbacks, "barrier_ttl"):
        return callbacks, "barrier_ttl"
    return sys.modules[GroupCallbacks.__module__], "GROUP_CALLBACK_BARRIER_TTL"


def _group_barrier_of(callbacks: Any) -> ExpiringRecord:
    owner, name = _group_setting(callbacks)
    setting = name if owner is callbacks else "the variable dramatiq_group_callback_barrier_ttl"
    harm = "its group's callback runs early"
    return ExpiringRecord("A barrier of GroupCallbacks", getattr(owner, name), harm, setting)
