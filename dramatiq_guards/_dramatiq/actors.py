"""Standing in for an actor's function, and for the hooks that would take a release for a failure."""

import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from dramatiq import Actor, Broker, MessageProxy
from dramatiq.asyncio import EventLoopThread
from dramatiq.middleware import Callbacks, Interrupt, Retries
from dramatiq.results import Results

_COMPOSERS = {"dramatiq.composition", "dramatiq.middleware.pipelines", "dramatiq.middleware.group_callbacks"}


class GuardedFunction:
    """Stands in for an actor's function, so that any error of the guards keeps the actor from running.

    Dramatiq ignores most errors in a hook, and runs the actor anyway.
    """

    def __init__(self, actor: Actor[..., Any], call: Callable[..., Any]) -> None:
        self.__wrapped__, self._actor, self._call = actor.fn, actor, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._actor, self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


def wrap_function(actor: Actor[..., Any], call: Callable[..., Any]) -> None:
    if type(actor.fn) is not GuardedFunction:
        actor.fn = GuardedFunction(actor, call)


def wait_for_cancelled_coroutine(error: BaseException) -> None:
    """Dramatiq gives an interrupted async actor one second to clean up, and then leaves it running."""
    if not isinstance(error.__cause__ or error, Interrupt):
        return
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "run_coroutine" and isinstance(frame.f_locals.get("self"), EventLoopThread):
            loop, done = frame.f_locals["self"].loop, frame.f_locals.get("done")
            while done and loop.is_running() and not done.is_set():
                with suppress(Interrupt):
                    done.wait(0.1)


class _UnlessReleased:
    """Stands in for the ``after_process_message`` of a middleware that would take an exception for a failure."""

    def __init__(self, middleware: Any, was_sent_away: Callable[[], bool]) -> None:
        self._hook, self._as_skip = middleware.after_process_message, middleware.after_skip_message
        self._was_sent_away = was_sent_away

    def __call__(self, broker: Broker, message: MessageProxy, *, result: Any = None, exception: Any = None) -> None:
        if exception is not None and self._was_sent_away():
            self._as_skip(broker, message)
        else:
            self._hook(broker, message, result=result, exception=exception)


def hide_releases_from_failure_handlers(broker: Broker, was_sent_away: Callable[[], bool]) -> None:
    """All other middleware still gets the actor's exception, so that transactions roll back."""
    for middleware in broker.middleware:
        is_handler = isinstance(middleware, Retries | Callbacks | Results)
        if is_handler and not isinstance(middleware.after_process_message, _UnlessReleased):
            vars(middleware)["after_process_message"] = _UnlessReleased(middleware, was_sent_away)


def is_composing() -> bool:
    """Whether a pipeline or a group is sending a message. A group's messages, and a last step, bear no mark."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in _COMPOSERS:
        frame = frame.f_back
    return frame is not None
