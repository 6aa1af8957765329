"""A worker's queue, its threads and its log."""

import logging
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import dramatiq
from dramatiq import MessageProxy, Worker
from dramatiq.common import q_name

from .._config.errors import ConfigurationError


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
