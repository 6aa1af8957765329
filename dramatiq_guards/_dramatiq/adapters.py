"""Adapting other middleware that would misread a wait."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from dramatiq import Broker, MessageProxy

from .neighbours import middleware_from
from .sending import is_resending

#: Set on a middleware whose hooks have been wrapped.
_ADAPTED = "_adapted_to_guards"


def adapt_neighbours(broker: Broker, will_come_back: Callable[[], bool]) -> None:
    """``will_come_back`` says whether this thread's message has been sent away to run later."""
    for periodiq in _not_yet_adapted(middleware_from(broker, "periodiq", "PeriodiqMiddleware")):
        _let_late_ticks_run(periodiq)
    for admin in _not_yet_adapted(middleware_from(broker, "django_dramatiq.middleware", "AdminMiddleware")):
        _show_waits_as_delayed(admin, will_come_back)


def _not_yet_adapted(middleware: list[Any]) -> Iterator[Any]:
    for each in middleware:
        if _ADAPTED not in vars(each):
            setattr(each, _ADAPTED, True)
            yield each


def _let_late_ticks_run(periodiq: Any) -> None:
    """periodiq discards a message that is late. One that the guards have seen was on time when it first came."""
    discard_if_late = periodiq.before_process_message

    def before_process_message(broker: Broker, message: MessageProxy) -> None:
        if "attempts" not in message.options:
            discard_if_late(broker, message)

    periodiq.before_process_message = before_process_message


def _show_waits_as_delayed(admin: Any, will_come_back: Callable[[], bool]) -> None:
    """Django's admin would list a waiting message as skipped or failed.

    Another thread may take the message from its line and finish it before these hooks run. So they write
    nothing over a task that has ended.
    """
    record_end, record_enqueue = admin.after_process_message, admin.after_enqueue

    def after_process_message(broker: Broker, message: MessageProxy, **ending: Any) -> None:
        if not will_come_back():
            record_end(broker, message, **ending)
            return
        models = sys.modules["django_dramatiq.models"]
        task = models.Task.tasks.using(models.DATABASE_LABEL).filter(id=message.message_id)
        task.filter(status=models.Task.STATUS_RUNNING).update(status=models.Task.STATUS_DELAYED)

    def after_enqueue(broker: Broker, message: MessageProxy, delay: int | None) -> None:
        if not is_resending():
            record_enqueue(broker, message, delay)

    admin.after_process_message, admin.after_enqueue = after_process_message, after_enqueue
