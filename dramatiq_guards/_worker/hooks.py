"""Wrapping the hooks of middleware that would misread a release, or go on from a message that still has its locks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from dramatiq import Broker, MessageProxy
from dramatiq.middleware import Callbacks, GroupCallbacks, Pipelines, Retries
from dramatiq.results import Results

from .._dramatiq.brokers import is_resending
from .._dramatiq.libraries import ADMIN, admin_tasks, middleware_from
from .delivery import current

#: Set on a middleware whose hooks have been wrapped.
_WRAPPED = "_adapted_to_guards"

Hook = Callable[..., None]


def wrap_hooks(broker: Broker) -> None:
    workflows = middleware_from(broker, "dramatiq_workflow", "WorkflowMiddleware")
    periodiq, admin = middleware_from(broker, "periodiq", "PeriodiqMiddleware"), middleware_from(broker, *ADMIN)
    for each in broker.middleware:
        hooks = vars(each)
        if _WRAPPED in hooks:
            continue
        hooks[_WRAPPED] = True
        if isinstance(each, Results):
            for name in ("after_skip_message", "after_process_message"):
                hooks[name] = _storing_when_done(getattr(each, name), each)
        if isinstance(each, Pipelines | Callbacks | GroupCallbacks) or each in workflows:
            hooks["after_process_message"] = _going_on_after_the_locks(each.after_process_message)
        if isinstance(each, Retries | Callbacks | Results):
            hooks["after_process_message"] = _hiding_releases(each.after_process_message, each.after_skip_message)
        if each in periodiq:
            hooks["before_process_message"] = _letting_late_ticks_run(each.before_process_message)
        if each in admin:
            _show_waits_as_delayed(each)


def _going_on_after_the_locks(hook: Hook) -> Hook:
    """A next step or a callback may need the locks of this message."""

    def going_on(broker: Broker, message: MessageProxy, *, result: Any = None, exception: Any = None) -> None:
        if (delivery := current.get()) and (job := delivery.job) and job.leased and job.has_callbacks:
            delivery.postpone(partial(hook, broker, message, result=result, exception=exception))
        else:
            hook(broker, message, result=result, exception=exception)

    return going_on


def _storing_when_done(hook: Hook, results: Results) -> Hook:
    """A message that will come back has no result yet. And a caller that waits for one may need its locks."""

    def storing(broker: Broker, message: MessageProxy, **ending: Any) -> None:
        if (delivery := current.get()) and delivery.will_come_back:
            return
        of_actor = delivery and delivery.actor.options.get("store_results", results.store_results)
        if delivery and delivery.has_locks and message.options.get("store_results", of_actor):
            delivery.postpone(partial(hook, broker, message, **ending))
        else:
            hook(broker, message, **ending)

    return storing


def _hiding_releases(hook: Hook, on_skip: Hook) -> Hook:
    """It would take a release for a failure. All others still get the exception, so that transactions roll back."""

    def hiding(broker: Broker, message: MessageProxy, *, result: Any = None, exception: Any = None) -> None:
        if exception is not None and (delivery := current.get()) and delivery.was_sent_away:
            on_skip(broker, message)
        else:
            hook(broker, message, result=result, exception=exception)

    return hiding


def _letting_late_ticks_run(discard_if_late: Hook) -> Hook:
    """periodiq discards a message that is late. One that the guards have seen was on time when it first came."""

    def before_process_message(broker: Broker, message: MessageProxy) -> None:
        if "attempts" not in message.options:
            discard_if_late(broker, message)

    return before_process_message


def _show_waits_as_delayed(admin: Any) -> None:
    """Django's admin would list a waiting message as skipped or failed.

    Another thread may take the message from its line and finish it before these hooks run. So they write
    nothing over a task that has ended.
    """
    record_end, record_enqueue = admin.after_process_message, admin.after_enqueue

    def after_process_message(broker: Broker, message: MessageProxy, **ending: Any) -> None:
        if (delivery := current.get()) and delivery.will_come_back:
            admin_tasks([message.message_id], "running").update(status="delayed")
        else:
            record_end(broker, message, **ending)

    def after_enqueue(broker: Broker, message: MessageProxy, delay: int | None) -> None:
        if not is_resending():
            record_enqueue(broker, message, delay)

    admin.after_process_message, admin.after_enqueue = after_process_message, after_enqueue
