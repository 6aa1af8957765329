"""What the guards know of other middleware: Dramatiq's, django_dramatiq's, and those whose records expire."""

import importlib
import io
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from dramatiq import Actor, Broker, MessageProxy
from dramatiq.middleware import GroupCallbacks, TimeLimit

from .._config.keys import UUID_TEXT
from .._config.values import DAY, LONGEST_DURATION
from .brokers import loaded_classes

_DEFAULT_TIME_LIMIT = 600_000
#: The options by which Dramatiq, or dramatiq-workflow, sends another message when this one ends.
CALLBACKS = {"on_success", "on_failure", "pipe_target", "group_completion_uuid", "workflow_completion_callbacks"}
#: A wait has no bound, so this stands for one. It covers a daily quota's backlog, or an outage over a weekend.
LONG_WAIT = 7 * DAY
ADMIN = "django_dramatiq.middleware", "AdminMiddleware"


def middleware_from(broker: Broker, module: str, name: str) -> list[Any]:
    return [each for each in broker.middleware if isinstance(each, loaded_classes(module, name))]


def callbacks_of(options: Mapping[str, Any]) -> list[str]:
    return sorted(filter(options.get, CALLBACKS))


def has_prometheus(broker: Broker) -> bool:
    """Whether Dramatiq's Prometheus middleware is present and has been set up by the ``dramatiq`` command."""
    found = middleware_from(broker, "dramatiq.middleware.prometheus", "Prometheus")
    return any(hasattr(each, "total_messages") for each in found)


def time_limit_of(actor: Actor[..., Any], given: float | None = None) -> int:
    """``given`` is a message's own."""
    default = next((m.time_limit for m in actor.broker.middleware if isinstance(m, TimeLimit)), _DEFAULT_TIME_LIMIT)
    return int(min(given or actor.options.get("time_limit") or default, LONGEST_DURATION))


def needs_hooks_on_arrival(message: MessageProxy) -> bool:
    """periodiq must see whether a tick has come late, before it waits. And Dramatiq holds a message until its eta."""
    return "scheduled_at" in message.options or "eta" in message.options


# django_dramatiq.


def close_old_connections() -> None:
    """For a thread that runs no hooks. Django would go on using a connection that its database has dropped."""
    if "django_dramatiq.models" in sys.modules:
        sys.modules["django.db"].close_old_connections()


def import_django_actors() -> None:
    """Import the modules that ``manage.py rundramatiq`` gives its workers. Outside such a project, do nothing."""
    if "django_dramatiq.models" not in sys.modules:
        return
    from django_dramatiq.management.commands.rundramatiq import Command

    for module in Command(stdout=io.StringIO()).discover_tasks_modules():
        # That module would set Django up a second time, and with it the project's logging.
        if module != "django_dramatiq.setup":
            importlib.import_module(module)


def show_as_delayed(broker: Broker, ids: Sequence[str]) -> None:
    """For Django's admin, which has not seen that these messages were put in line."""
    if ids and middleware_from(broker, *ADMIN):
        close_old_connections()
        admin_tasks(ids, "enqueued").update(status="delayed")


def show_as_purged(broker: Broker, ids: Sequence[str]) -> None:
    """Django's admin would otherwise list purged messages as delayed for ever."""
    if middleware_from(broker, *ADMIN):
        # An ordered message waits from its send on, and no worker has marked it as delayed.
        waiting = admin_tasks(ids, "delayed", "enqueued")
        waiting.update(status="skipped", updated_at=sys.modules["django.utils.timezone"].now())


def admin_tasks(ids: Sequence[str], *statuses: str) -> Any:
    """The admin knows a message only by an id that is a UUID."""
    models, known = sys.modules["django_dramatiq.models"], [id for id in ids if UUID_TEXT.fullmatch(str(id))]
    return models.Task.tasks.using(models.DATABASE_LABEL).filter(id__in=known, status__in=statuses)


# Middleware that forgets a message which waits too long. Its records get a longer life, or a warning.


class ExpiringRecord(NamedTuple):
    name: str
    lasts: int
    #: How long it lasts unless the user says otherwise.
    default: int
    lengthen: Callable[[], None]
    #: What happens when it has expired, and what sets its life.
    harm: str
    setting: str
    applies_to: Callable[[Actor[..., Any]], bool] = lambda actor: True


def expiring_records(broker: Broker) -> Iterator[ExpiringRecord]:
    yield from map(_abort_of, middleware_from(broker, "dramatiq_abort.middleware", "Abortable"))
    yield from map(_workflow_barrier_of, middleware_from(broker, "dramatiq_workflow", "WorkflowMiddleware"))
    yield from map(_group_barrier_of, middleware_from(broker, GroupCallbacks.__module__, "GroupCallbacks"))


def lengthen_default_lives(broker: Broker) -> None:
    """A life that the user has chosen stays as it is."""
    for record in expiring_records(broker):
        if record.lasts == record.default:
            record.lengthen()


def _abort_of(abortable: Any) -> ExpiringRecord:
    def is_abortable(actor: Actor[..., Any]) -> bool:
        given = actor.options.get("abortable")
        return bool(abortable.abortable if given is None else given)

    name, harm = "An abort by dramatiq-abort", "it runs although it was aborted"
    lengthen = partial(setattr, abortable, "abort_ttl", LONG_WAIT)
    return ExpiringRecord(name, abortable.abort_ttl, 90_000, lengthen, harm, "abort_ttl", is_abortable)


def _workflow_barrier_of(workflows: Any) -> ExpiringRecord:
    barrier = workflows.barrier_type

    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        barrier.__init__(self, *args, **keywords | {"ttl": LONG_WAIT})

    def lengthen() -> None:
        workflows.barrier_type = type(barrier.__name__, (barrier,), {"__init__": __init__})

    # It creates a barrier for a day. Each step that ends then renews it for the barrier type's default.
    lasts = min(barrier(workflows.rate_limiter_backend, "", **ttl).ttl for ttl in ({"ttl": DAY}, {}))
    name, harm = "A barrier of dramatiq-workflow", "the workflow's next step may run early, or never"
    return ExpiringRecord(name, lasts, 900_000, lengthen, harm, "the ttl of its barrier_type")


def _group_barrier_of(callbacks: Any) -> ExpiringRecord:
    owner, attribute, setting = callbacks, "barrier_ttl", "barrier_ttl"
    if not hasattr(callbacks, attribute):
        # Dramatiq 1 has only a global.
        owner, attribute = sys.modules[GroupCallbacks.__module__], "GROUP_CALLBACK_BARRIER_TTL"
        setting = "the variable dramatiq_group_callback_barrier_ttl"
    name, harm = "A barrier of GroupCallbacks", "its group's callback runs early"
    lengthen = partial(setattr, owner, attribute, LONG_WAIT)
    return ExpiringRecord(name, getattr(owner, attribute), DAY, lengthen, harm, setting)
