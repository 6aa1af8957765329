"""Collapsing a backlog of one unique key inside the worker, to spare the store a request for each message."""

import threading
import time
from dataclasses import dataclass

from .sends import Send


@dataclass(slots=True)
class _Newest:
    send: Send
    #: When a message of its key last went on to the store, or else when the first was delivered.
    asked_at: float
    #: How many have given way here that the store has not been told of.
    collapsed: int = 0
    #: Whether it came right behind another of its key.
    is_in_a_row: bool = False


class NewerDeliveries:
    """The newest message of each key that waits for a thread of this process.

    It is unacknowledged, and so safe in the broker. An older one can give way to it with no round trip.
    """

    #: Under a flood there is always a newer one, so now and then the store must decide.
    _ASK_EVERY_SECONDS = 0.1
    #: RabbitMQ delivers a backlog one message at a time, so the newer one may be this far behind.
    _LINGER_SECONDS = 0.003
    #: An entry stays behind if other middleware skips its message.
    _MOST_KEYS = 10_000

    def __init__(self) -> None:
        self._by_key: dict[str, _Newest] = {}
        self._last_key, self._last_at = "", 0.0
        self._lock = threading.RLock()

    def add(self, key: str, send: Send) -> None:
        with self._lock:
            now = time.monotonic()
            newest = self._by_key.setdefault(key, _Newest(send, now))
            newest.is_in_a_row = key == self._last_key and now - self._last_at < self._ASK_EVERY_SECONDS
            self._last_key, self._last_at = key, now
            if send.number > newest.send.number:
                newest.send = send
            if len(self._by_key) > self._MOST_KEYS:
                del self._by_key[next(iter(self._by_key))]

    def collapses(self, key: str, send: Send) -> bool:
        """Whether this send gives way to a newer one. If so, it is counted."""
        if (newest := self._by_key.get(key)) and newest.is_in_a_row and newest.send == send:
            time.sleep(self._LINGER_SECONDS)
        with self._lock:
            newest = self._by_key.get(key)
            if not (newest and newest.send.era == send.era and newest.send.number > send.number):
                return False
            if time.monotonic() - newest.asked_at > self._ASK_EVERY_SECONDS:
                newest.asked_at = time.monotonic()
                return False
            newest.collapsed += 1
            return True

    def take_count(self, key: str, send: Send) -> int:
        """For a message that goes on to the store: how many have collapsed here since the last one did."""
        with self._lock:
            newest = self._by_key.get(key)
            if newest is None:
                return 0
            if send.number >= newest.send.number:
                del self._by_key[key]
            count, newest.collapsed = newest.collapsed, 0
            return count
