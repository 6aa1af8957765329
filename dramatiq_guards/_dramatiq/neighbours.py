"""The few things that other middleware needs to hear from the guards, or tells them."""

import importlib
import io
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from dramatiq import Actor, Broker
from dramatiq.middleware import TimeLimit

from .._config.keys import UUID_TEXT
from .._config.values import LONGEST_DURATION

_DEFAULT_TIME_LIMIT = 600_000
#: The options by which Dramatiq, or dramatiq-workflow, sends another message when this one ends.
CALLBACKS = ("on_success", "on_failure", "pipe_target", "group_completion_uuid", "workflow_completion_callbacks")


def middleware_from(broker: Broker, module: str, name: str) -> list[Any]:
    # If its module was never imported, the broker cannot have it.
    kind = getattr(sys.modules.get(module), name, ())
    return [each for each in broker.middleware if isinstance(each, kind)]


def callbacks_of(options: Mapping[str, Any]) -> list[str]:
    return [name for name in CALLBACKS if options.get(name)]


def has_prometheus(broker: Broker) -> bool:
    """Whether Dramatiq's Prometheus middleware is present and has been set up by the ``dramatiq`` command."""
    found = middleware_from(broker, "dramatiq.middleware.prometheus", "Prometheus")
    return any(hasattr(each, "total_messages") for each in found)


def show_as_purged(broker: Broker, ids: Sequence[str]) -> None:
    """Django's admin would otherwise list purged messages as delayed for ever."""
    if not middleware_from(broker, "django_dramatiq.middleware", "AdminMiddleware"):
        return
    from django.utils.timezone import now
    from django_dramatiq.models import DATABASE_LABEL, Task

    # The admin knows a message only by an id that is a UUID.
    tasks = Task.tasks.using(DATABASE_LABEL).filter(id__in=[id for id in ids if UUID_TEXT.fullmatch(id)])
    # An ordered message waits from its send on, and no worker has marked it as delayed.
    waiting = tasks.filter(status__in=[Task.STATUS_DELAYED, Task.STATUS_ENQUEUED])
    waiting.update(status=Task.STATUS_SKIPPED, updated_at=now())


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


def time_limit_of(actor: Actor[..., Any], given: float | None = None) -> int:
    """``given`` is a message's own."""
    default = next((m.time_limit for m in actor.broker.middleware if isinstance(m, TimeLimit)), _DEFAULT_TIME_LIMIT)
    return int(min(given or actor.options.get("time_limit") or default, LONGEST_DURATION))
