"""A worker's insides: its queue, its threads, its log, and its call of an actor's function.

This folder has most of what touches Dramatiq's insides. _worker/consumer.py and _worker/hooks.py have more.
tests/model/test_dramatiq_facts.py pins what they rely on.
"""

import logging
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

import dramatiq
from dramatiq import Actor, MessageProxy, Worker
from dramatiq.asyncio import EventLoopThread
from dramatiq.common import q_name
from dramatiq.middleware import Interrupt

from .._config.errors import ConfigurationError

_COMPOSERS = {"dramatiq.composition", "dramatiq.middleware.pipelines", "dramatiq.middleware.group_callbacks"}


class WorkItem(NamedTuple):
    """Dramatiq 1 unpacks an item of its work queue, and Dramatiq 2 reads these attributes."""

    priority: int
    message: MessageProxy

    @classmethod
    def of(cls, item: Any) -> "WorkItem":
        return cls(*item) if isinstance(item, tuple) else cls(item.priority, item.message)


def check_shape(worker: Worker) -> None:
    """Stop the program if a new Dramatiq would not take its work from the line."""
    module = sys.modules[Worker.__module__]
    used_by = {
        "_WorkerThread.run": {"work_queue", "get", "paused"},
        "_WorkerThread.process_message": {"consumers", "post_process_message", "task_done"},
        "_ConsumerThread.run": {"consume", "consumer"},
        "_ConsumerThread.handle_message": {"work_queue", "put"},
        "_ConsumerThread.post_process_message": {"consumer", "ack", "nack"},
    }
    changed = [name for name in ("work_queue", "consumers", "workers") if not hasattr(worker, name)]
    for path, names in used_by.items():
        owner, method = path.split(".")
        function = getattr(getattr(module, owner, None), method, None)
        # Tracing libraries wrap some of these, which hides their code and changes nothing.
        is_wrapped = getattr(function, "__globals__", None) is not vars(module) or hasattr(function, "__wrapped__")
        if function is None or not (is_wrapped or names <= set(function.__code__.co_names)):
            changed.append(path)
    if changed or worker.workers:
        raise ConfigurationError(
            f"The guards do not know the worker of Dramatiq {dramatiq.__version__} "
            f"({', '.join(changed) or 'its threads'} changed). Upgrade dramatiq-guards, or pin Dramatiq."
        )


def replace_work_queue(worker: Worker, work_queue: Any) -> None:
    worker.work_queue = work_queue


def consumed_queues(worker: Worker) -> list[str]:
    """The queues through whose consumers this worker's threads can acknowledge."""
    return [name for name, thread in list(worker.consumers.items()) if thread.consumer and name == q_name(name)]


def will_consume(worker: Worker, queue_name: str) -> bool:
    """This is known before it has started."""
    return queue_name in (worker.consumer_whitelist or worker.broker.get_declared_queues())


def is_paused(worker: Worker) -> bool:
    return bool(worker.workers and worker.workers[0].paused)


def is_consumer_thread() -> bool:
    return type(threading.current_thread()).__name__.endswith("ConsumerThread")


def is_worker_thread() -> bool:
    return type(threading.current_thread()).__name__.endswith("WorkerThread")


def filter_worker_log(is_worth_logging: Callable[[logging.LogRecord], bool]) -> None:
    logging.getLogger("dramatiq.worker.WorkerThread").addFilter(is_worth_logging)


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
