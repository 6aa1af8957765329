"""Addresses, which say who can run a waiter: a worker of its broker that consumes its queue and has its actor."""

import base64
import hashlib
from functools import lru_cache
from typing import NamedTuple

from .._config.keys import printable


def _short_hash(name: str) -> str:
    return base64.urlsafe_b64encode(hashlib.blake2b(name.encode(errors="replace")).digest())[:6].decode()


def broker_prefix(broker_name: str) -> str:
    """How the addresses of one broker start."""
    return _short_hash(broker_name)


def actor_of(address: str) -> str:
    return address[12:]


class Route(NamedTuple):
    #: Short, because it is part of the name of every line. records.lua reads the actor from it.
    address: str
    #: The same in words, for operators.
    text: str

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(broker_name: str, queue_name: str, actor_name: str) -> "Route":
        broker, queue, actor = map(printable, (broker_name, queue_name, actor_name))
        address = _short_hash(broker_name) + _short_hash(queue_name) + actor
        return Route(address, f"actor {actor!r} on queue {queue!r} of {broker}")
