"""Adapting other middleware, which would misread a release, or go on from a message that still has its locks."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

from dramatiq import Actor, Broker, MessageProxy
from dramatiq.middleware import Callbacks, GroupCallbacks, Pipelines, Retries
from dramatiq.results import Results

from .._config.keys import UUID_TEXT
from .neighbours import CALLBACKS, close_old_connections, middleware_from
from .sending import is_resending

#: Set on a middleware whose hooks have been wrapped.
_ADAPTED = "_adapted_to_guards"


class Delivery(Protocol):
    actor: Actor[..., Any]
    options: dict[str, Any]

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
    admin = middleware_from(broker, "django_dramatiq.middleware", "AdminMiddleware")
    for each in _not_yet_adapted(broker.middleware):
        if isinstance(each, Results):
            vars(each)["after_skip_message"] = _after_the_locks(each, each.after_skip_message, current)
        if isinstance(each, Pipelines | Callbacks | GroupCallbacks | Results) or each in workflows:
            each.after_process_message = _after_the_locks(each, each.after_process_message, current)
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


def _after_the_locks(middleware: Any, hook: Callable[..., None], current: Current) -> Any:
    """A next step, a callback or a caller that waits for the result may need the locks of this message."""
    is_results = isinstance(middleware, Results)

    def goes_on(options: dict[str, Any], of_actor: dict[str, Any]) -> bool:
        if is_results:
            return bool(options.get("store_results", of_actor.get("store_results", middleware.store_results)))
        return not (options.keys().isdisjoint(CALLBACKS) and of_actor.keys().isdisjoint(CALLBACKS))

    def postponing(broker: Broker, message: MessageProxy, **ending: Any) -> None:
        if (delivery := current()) and is_results and delivery.will_come_back:
            # The message is not done, so it has no result yet.
            return
        if delivery and delivery.has_locks and goes_on(delivery.options, delivery.actor.options):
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


def show_as_delayed(broker: Broker, ids: Sequence[str]) -> None:
    """For Django's admin, which has not seen that these messages were put in line."""
    if ids and middleware_from(broker, "django_dramatiq.middleware", "AdminMiddleware"):
        close_old_connections()
        _mark_as_delayed([id for id in ids if UUID_TEXT.fullmatch(id)], "enqueued")


def _mark_as_delayed(ids: Sequence[str], status: str) -> None:
    models = sys.modules["django_dramatiq.models"]
    tasks = models.Task.tasks.using(models.DATABASE_LABEL).filter(id__in=ids, status=status)
    tasks.update(status=models.Task.STATUS_DELAYED)


def _show_waits_as_delayed(admin: Any, current: Current) -> None:
    """Django's admin would list a waiting message as skipped or failed.

    Another thread may take the message from its line and finish it before these hooks run. So they write
    nothing over a task that has ended.
    """
    record_end, record_enqueue = admin.after_process_message, admin.after_enqueue

    def after_process_message(broker: Broker, message: MessageProxy, **ending: Any) -> None:
        if (delivery := current()) and delivery.will_come_back:
            _mark_as_delayed([message.message_id], "running")
        else:
            record_end(broker, message, **ending)

    def after_enqueue(broker: Broker, message: MessageProxy, delay: int | None) -> None:
        if not is_resending():
            record_enqueue(broker, message, delay)

    admin.after_process_message, admin.after_enqueue = after_process_message, after_enqueue
