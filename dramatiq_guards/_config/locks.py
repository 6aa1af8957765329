"""The locks that ``overlap_key`` names."""

from collections.abc import Callable, Sequence
from typing import Any

from . import values
from .keys import Key, named_key

MOST_HOLDERS = 10_000
MOST_LOCKS = 100


def holder_count(value: Any) -> int:
    return values.whole_number(value, MOST_HOLDERS)


def holder_count_from_callable(value: Any) -> int:
    """A callable may allow none, since it can change its answer later."""
    return values.whole_number(value, MOST_HOLDERS, least=0)


class Overlap:
    """One lock of ``overlap_key``, with settings of its own.

    Parameters:
      key: A template or a callable. If a callable returns this lock, or a message carries it, the key's value.
      limit: How many may hold it at once, or a callable.
      shared: Whether other actors that share this key use the same lock.
    """

    def __init__(self, key: Any, *, limit: int | Callable[..., int] = 1, shared: bool = False) -> None:
        self.key = values.explained(_one_key, key, "The key of an Overlap")
        self.limit = limit if callable(limit) else values.explained(holder_count, limit, "The limit of an Overlap")
        self.shared = values.explained(values.flag, shared, "The shared of an Overlap")

    def __repr__(self) -> str:
        limit = "" if self.limit == 1 else f", limit={self.limit!r}"
        return f"Overlap({self.key!r}{limit}{', shared=True' * self.shared})"


OverlapKey = Key | Overlap | Sequence[Key | Overlap]


def _one_key(value: Any) -> Any:
    if isinstance(value, list | Overlap):
        raise ValueError("an Overlap is one lock. Make one for each key, and put them in a list.")
    return value


def overlap_option(value: Any) -> Any:
    if isinstance(value, tuple):
        raise ValueError("for several locks use a list, and for one a template such as '{shop}:{order_id}'.")
    if not isinstance(value, list):
        return value if value is False else _lock(value)
    check_lock_count(len(value))
    return [_lock(item) for item in value]


def _lock(value: Any) -> Any:
    if isinstance(value, Overlap):
        return Overlap(_lock(value.key), limit=value.limit, shared=value.shared)
    return value if value is True else named_key(value)


def check_lock_count(count: int) -> None:
    if count > MOST_LOCKS:
        raise ValueError(f"a message takes at most {MOST_LOCKS} locks. Split it, or use one key for them all.")
