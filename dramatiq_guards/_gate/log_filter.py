"""The worker would warn of every release as a skipped message, and print its arguments."""

import logging

from .delivery import current


def _is_news(record: logging.LogRecord) -> bool:
    delivery = current.get()
    if delivery is None or delivery.job is None or not delivery.job.quiet:
        return True
    return not (isinstance(record.args, tuple) and record.args and record.args[0] is delivery.message)


def quieten_releases() -> None:
    logging.getLogger("dramatiq.worker.WorkerThread").addFilter(_is_news)
