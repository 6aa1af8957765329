"""How a process that sends messages asks the store. It has no heartbeat to tell it of an outage."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from .._config.errors import ScriptError, StoreError
from .._config.events import GuardEvent, Reporter, logger
from .._lines.operator import Operator

T = TypeVar("T")

_PROBE_SECONDS = 0.2
#: A process that has stopped sending stops probing too.
_IDLE_SECONDS = 60


class Senders:
    """After one request has failed, a background thread waits for the store, so that no send has to."""

    def __init__(self, operator: Operator, reporter: Reporter) -> None:
        self._operator, self._reporter = operator, reporter
        self._prober: threading.Thread | None = None
        self._wanted_at = 0.0

    def ask(self, request: Callable[[], T]) -> T | None:
        """Returns nothing if the store is down."""
        self._wanted_at = time.monotonic()
        if self._is_probing():
            return None
        try:
            return request()
        except ScriptError as error:
            self._reporter.report(GuardEvent("store_error", exception=error), as_error=True)
        except StoreError as error:
            if not self._is_probing():
                self._prober = threading.Thread(target=self._probe, name="dramatiq-guards prober", daemon=True)
                self._prober.start()
                logger.warning("The guards' store is unavailable, so sends do not collapse for now. %s", error)
                self._reporter.report(GuardEvent("store_error", exception=error))
        return None

    def _is_probing(self) -> bool:
        return self._prober is not None and self._prober.is_alive()

    def _probe(self) -> None:
        while time.monotonic() - self._wanted_at < _IDLE_SECONDS:
            time.sleep(_PROBE_SECONDS)
            with suppress(StoreError):
                self._operator.totals()
                return
