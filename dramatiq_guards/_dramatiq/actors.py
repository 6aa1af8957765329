"""Standing in for an actor's function."""

import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from dramatiq import Actor
from dramatiq.asyncio import EventLoopThread
from dramatiq.middleware import Interrupt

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


def is_composing() -> bool:
    """Whether a pipeline or a group is sending a message. A group's messages, and a last step, bear no mark."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in _COMPOSERS:
        frame = frame.f_back
    return frame is not None
