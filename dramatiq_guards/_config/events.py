"""Events, and the log lines that go with them."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from .values import duration_text

logger = logging.getLogger("dramatiq_guards")

EventKind = Literal[
    "limit_exceeded",
    "overlap",
    "exception",
    "slow_run",
    "circuit_opened",
    "circuit_closed",
    "released",
    "dropped",
    "collapsed",
    "exhausted",
    "stopped",
    "lease_lost",
    "store_error",
]

_LOG_LINES: dict[EventKind, tuple[int, str]] = {
    "limit_exceeded": (logging.DEBUG, "Limit reached"),
    "overlap": (logging.DEBUG, "Lock is held"),
    "exception": (logging.DEBUG, "Exception counted"),
    "slow_run": (logging.INFO, "Slow run counted"),
    "circuit_opened": (logging.WARNING, "Circuit opened"),
    "circuit_closed": (logging.INFO, "Circuit closed"),
    "released": (logging.DEBUG, "Message released"),
    "dropped": (logging.INFO, "Message dropped"),
    "collapsed": (logging.DEBUG, "Message collapsed into a newer one"),
    "exhausted": (logging.WARNING, "Message dead-lettered"),
    "stopped": (logging.DEBUG, "Messages stopped"),
    "lease_lost": (logging.WARNING, "Lease lost while the actor ran"),
    "store_error": (logging.DEBUG, "Store error"),
}


@dataclass(frozen=True, slots=True)
class GuardEvent:
    """Something that a guard saw or did. A field that does not apply is ``None``."""

    kind: EventKind
    #: The guard's class name.
    guard: str | None = None
    actor: str | None = None
    key: str | None = None
    message_id: str | None = None
    attempt: int | None = None
    #: In milliseconds. For a message that waits its turn, an estimate.
    delay: int | None = None
    exception: BaseException | None = None


class Reporter:
    def __init__(self, listeners: Iterable[Callable[[GuardEvent], object]]) -> None:
        self.listeners = list(listeners)

    def report(self, event: GuardEvent, *, as_error: bool = False) -> None:
        level, text = _LOG_LINES[event.kind]
        level = logging.ERROR if as_error else level
        if logger.isEnabledFor(level):
            names = ("guard", "actor", "key", "message_id", "attempt", "delay")
            fields = {name: getattr(event, name) for name in names}
            shown = fields | {
                "delay": None if event.delay is None else duration_text(event.delay),
                "exception": event.exception and type(event.exception).__name__,
            }
            details = " ".join(f"{name}={value!r}" for name, value in shown.items() if value is not None)
            traceback = event.exception if as_error else None
            logger.log(level, "%s: %s", text, details, exc_info=traceback, extra=fields | {"kind": event.kind})
        for listener in self.listeners:
            try:
                listener(event)
            except Exception:
                logger.exception("The on_event listener %r failed.", listener)
