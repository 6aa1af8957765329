"""The news that scripts publish. Being subscribed is also how the store knows that a worker is connected."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import redis

from . import Store
from .background import Background
from .clients import what_is_refused
from .connection import REDIS_ERRORS
from .failover import server_of

#: How long a refusal stands before the store is asked again.
_REFUSED_SECONDS = 5
_LISTEN_SECONDS = 0.2
#: A proxy may drop a quiet connection and tell neither end. So one is pinged after this long, and must answer.
_QUIET_SECONDS = 10


class Listener(Background):
    """The thread that hears the news: a timer that has come forward, or a safety copy that is spent.

    ``on_news`` gets each piece of news and its subject. After a connection is made, the news is "missed".
    """

    def __init__(self, store: Store, on_news: Callable[[str, str], None]) -> None:
        super().__init__("listener")
        self._store, self._on_news = store, on_news
        self._connection: Any = None
        self._refused_at = self._pinged_at = self._heard_at = float("-inf")
        self._unheard_beats = 0

    def start(self) -> None:
        # The first actor may stall the process, which then keeps its locks only if it has subscribed.
        self.stopping, self._unheard_beats = False, 0
        self.step()
        super().start()

    def wake(self) -> None:
        super().wake()
        self._ping()

    def check(self, is_subscribed: bool) -> None:
        """A connection can die unnoticed, or lead to a former primary. The store says whether it has this one."""
        self._unheard_beats = 0 if is_subscribed else self._unheard_beats + 1

    def step(self) -> float:
        if self.stopping or self._unheard_beats > 1:
            self._unheard_beats = 0
            self.close()
            return 0
        try:
            self._listen()
        except REDIS_ERRORS:
            self.close()
            # The heartbeat reports an outage, and brings the timers in the meantime.
            time.sleep(_LISTEN_SECONDS)
        return 0

    def _listen(self) -> None:
        if self._connection and self._store.connections.server not in (None, server_of(self._connection)):
            self.close()
        if self._connection is None:
            if 0 <= time.monotonic() - self._refused_at < _REFUSED_SECONDS:
                return time.sleep(_LISTEN_SECONDS)
            self._subscribe()
            self._heard_at = time.monotonic()
            return self._on_news("missed", "")
        if not self._connection.can_read(_LISTEN_SECONDS):
            return self._check_silence()
        self._heard_at = time.monotonic()
        reply = self._connection.read_response(disable_decoding=True, push_request=True)
        if reply and reply[0] == b"message":
            news, _, subject = reply[2].decode().partition(" ")
            self._on_news(news, subject)

    def _check_silence(self) -> None:
        if time.monotonic() - max(self._heard_at, self._pinged_at) < _QUIET_SECONDS:
            return
        if self._pinged_at > self._heard_at:
            return self.close()
        self._pinged_at = time.monotonic()
        self._ping()

    def _subscribe(self) -> None:
        prefix = f"{self._store.prefix}v2:"
        own = f"{prefix}worker:{self._store.worker}"
        self._connection = connection = self._store.connections.primary.connect()
        # Scripts use the first two, and carry on in silence if they are refused.
        for command in (("PUBSUB", "NUMSUB", own), ("PUBLISH", own, ""), ("SUBSCRIBE", f"{prefix}news", own)):
            connection.send_command(*command)
            try:
                connection.read_response(disable_decoding=True, push_request=True)
            except redis.ResponseError as error:
                if not (refusal := what_is_refused(str(error), self._store.prefix)):
                    raise
                return self._go_without(refusal)

    def _go_without(self, refusal: str) -> None:
        self.close()
        self._refused_at = time.monotonic()
        self._store.connections.on_problem(
            f"{refusal} Until that changes, waiting messages may start a second late, and a worker that stalls for a "
            "whole lease loses its locks."
        )

    def _ping(self) -> None:
        """Another thread may do this, to end a step early."""
        if connection := self._connection:
            with suppress(*REDIS_ERRORS):
                connection.send_command("PING", check_health=False)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(*REDIS_ERRORS):
                connection.disconnect()
