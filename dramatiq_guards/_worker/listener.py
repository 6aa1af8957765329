"""The thread that hears the store's news: a timer that has come forward, or a safety copy that is spent."""

import time
from collections.abc import Callable
from contextlib import suppress

from .._config.errors import StoreError
from .._store.background import Background
from .._store.subscription import Subscription

_LISTEN_SECONDS = 0.2


class Listener(Background):
    def __init__(self, subscription: Subscription, on_news: Callable[[str, str], None]) -> None:
        super().__init__("listener")
        self._subscription, self._on_news = subscription, on_news
        self._unheard_beats = 0

    def start(self) -> None:
        # The first actor may stall the process, which then keeps its locks only if it has subscribed.
        with suppress(StoreError):
            self._listen()
        super().start()

    def wake(self) -> None:
        super().wake()
        self._subscription.interrupt()

    def check(self, is_subscribed: bool) -> None:
        """A connection can die unnoticed, or lead to a former primary. The store says whether it has this one."""
        self._unheard_beats = 0 if is_subscribed else self._unheard_beats + 1

    def step(self) -> float:
        if self.stopping or self._unheard_beats > 1:
            self._unheard_beats = 0
            self._subscription.close()
            return 0
        try:
            self._listen()
        except StoreError:
            # The heartbeat reports an outage, and brings the timers in the meantime.
            time.sleep(_LISTEN_SECONDS)
        return 0

    def _listen(self) -> None:
        if news := self._subscription.read(_LISTEN_SECONDS):
            self._on_news(*news)
