"""Other middleware: what it needs to hear from the guards, and where it would misread a release or a long wait."""

import importlib
import io
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from dramatiq import Actor, Broker, MessageProxy
from dramatiq.middleware import Callbacks, GroupCallbacks, Pipelines, Retries, TimeLimit
from dramatiq.results import Results

from .._config.keys import UUID_TEXT
from .._config.values import DAY, LONGEST_DURATION
from .brokers import is_resending

_DEFAULT_TIME_LIMIT = 600_000
#: The options by which Dramatiq, or dramatiq-workflow, sends another message when this one ends.
CALLBACKS = {"on_success", "on_failure", "pipe_target", "group_completion_uuid", "workflow_completion_callbacks"}
#: Set on a middleware whose hooks have been wrapped.
_ADAPTED = "_adapted_to_guards"
#: A wait has no bound, so this stands for one. It covers a daily quota's backlog, or an outage over a weekend.
LONG_WAIT = 7 * DAY
#: The libraries' own defaults.
_ABORT_LIFE, _BARRIER_LIFE, _GROUP_LIFE = 90_000, 900_000, DAY
_ADMIN = "django_dramatiq.middleware", "AdminMiddleware"


def middleware_from(broker: Broker, module: str, name: str) -> list[Any]:
    # If its module was never imported, the broker cannot have it.
    kind = getattr(sys.modules.get(module), name, ())
    return [each for each in broker.middleware if isinstance(each, kind)]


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


# Middleware that would misread a release, or go on from a message that still has its locks.


class Delivery(Protocol):
    actor: Actor[..., Any]

    @property
    def has_callbacks(self) -> bool: ...

    @property
    def was_sent_away(self) -> bool: ...

    @property
    def will_come_back(self) -> bool: ...

    @property
    def has_locks(self) -> bool: ...

    def postpone(self, call: Callable[[], object]) -> None: ...


#: Gives this thread's delivery.
Current = Callable[[], Delivery | None]


def adapt_neighbours(broker: Broker, current: Current) -> None:
    workflows = middleware_from(broker, "dramatiq_workflow", "WorkflowMiddleware")
    periodiq = middleware_from(broker, "periodiq", "PeriodiqMiddleware")
    admin = middleware_from(broker, *_ADMIN)
    for each in _not_yet_adapted(broker.middleware):
        if isinstance(each, Results):
            for name in ("after_skip_message", "after_process_message"):
                setattr(each, name, _store_after_the_locks(each, getattr(each, name), current))
        if isinstance(each, Pipelines | Callbacks | GroupCallbacks) or each in workflows:
            each.after_process_message = _go_on_after_the_locks(each.after_process_message, current)
        if isinstance(each, Retries | Callbacks | Results):
            _hide_releases(each, current)
        if each in periodiq:
            _let_late_ticks_run(each)
        if each in admin:
            _show_waits_as_delayed(each, current)


def _not_yet_adapted(middleware: list[Any]) -> Iterator[Any]:
    for each in middleware:
        if _ADAPTED not in vars(each):
            vars(each)[_ADAPTED] = True
            yield each


def _go_on_after_the_locks(hook: Callable[..., None], current: Current) -> Any:
    """A next step or a callback may need the locks of this message."""

    def postponing(broker: Broker, message: MessageProxy, *, result: Any = None, exception: Any = None) -> None:
        if (delivery := current()) and delivery.has_callbacks and delivery.has_locks:
            delivery.postpone(partial(hook, broker, message, result=result, exception=exception))
        else:
            hook(broker, message, result=result, exception=exception)

    return postponing


def _store_after_the_locks(results: Results, hook: Callable[..., None], current: Current) -> Any:
    """A caller that waits for the result may need the locks of this message."""

    def postponing(broker: Broker, message: MessageProxy, **ending: Any) -> None:
        if (delivery := current()) and delivery.will_come_back:
            # The message is not done, so it has no result yet.
            return
        of_actor = delivery and delivery.actor.options.get("store_results", results.store_results)
        if delivery and delivery.has_locks and message.options.get("store_results", of_actor):
            delivery.postpone(partial(hook, broker, message, **ending))
        else:
            hook(broker, message, **ending)

    return postponing


def _hide_releases(middleware: Any, current: Current) -> None:
    """It would take a release for a failure. All others still get the exception, so that transactions roll back."""
    hook = middleware.after_process_message

    def after_process_message(
        broker: Broker, message: MessageProxy, *, result: Any = None, exception: Any = None
    ) -> None:
        if exception is not None and (delivery := current()) and delivery.was_sent_away:
            middleware.after_skip_message(broker, message)
        else:
            hook(broker, message, result=result, exception=exception)

    middleware.after_process_message = after_process_message


def _let_late_ticks_run(periodiq: Any) -> None:
    """periodiq discards a message that is late. One that the guards have seen was on time when it first came."""
    discard_if_late = periodiq.before_process_message

    def before_process_message(broker: Broker, message: MessageProxy) -> None:
        if "attempts" not in message.options:
            discard_if_late(broker, message)

    periodiq.before_process_message = before_process_message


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
    if ids and middleware_from(broker, *_ADMIN):
        close_old_connections()
        _tasks(ids, "enqueued").update(status="delayed")


def show_as_purged(broker: Broker, ids: Sequence[str]) -> None:
    """Django's admin would otherwise list purged messages as delayed for ever."""
    if middleware_from(broker, *_ADMIN):
        # An ordered message waits from its send on, and no worker has marked it as delayed.
        waiting = _tasks(ids, "delayed", "enqueued")
        waiting.update(status="skipped", updated_at=sys.modules["django.utils.timezone"].now())


def _tasks(ids: Sequence[str], *statuses: str) -> Any:
    """The admin knows a message only by an id that is a UUID."""
    models, known = sys.modules["django_dramatiq.models"], [id for id in ids if UUID_TEXT.fullmatch(str(id))]
    return models.Task.tasks.using(models.DATABASE_LABEL).filter(id__in=known, status__in=statuses)


def _show_waits_as_delayed(admin: Any, current: Current) -> None:
    """Django's admin would list a waiting message as skipped or failed.

    Another thread may take the message from its line and finish it before these hooks run. So they write
    nothing over a task that has ended.
    """
    record_end, record_enqueue = admin.after_process_message, admin.after_enqueue

    def after_process_message(broker: Broker, message: MessageProxy, **ending: Any) -> None:
        if (delivery := current()) and delivery.will_come_back:
            _tasks([message.message_id], "running").update(status="delayed")
        else:
            record_end(broker, message, **ending)

    def after_enqueue(broker: Broker, message: MessageProxy, delay: int | None) -> None:
        if not is_resending():
            record_enqueue(broker, message, delay)

    admin.after_process_message, admin.after_enqueue = after_process_message, after_enqueue


# Middleware that forgets a message which waits too long. Its records get a longer life, or a warning.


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
