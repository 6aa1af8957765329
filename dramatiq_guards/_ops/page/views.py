"""What each of the page's templates is given, and how the pages that are open share that."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ..._config.errors import ConfigurationError
from .. import Control
from ..keys import ExactKey

_MOST_KEYS, _MOST_MESSAGES = 50, 20
#: How many open circuits, pauses and overrides are listed: at first, and on request.
_FEW_ALERTS, _MOST_ALERTS = 10, 200
#: The page asks again and again, so it never searches a long backlog to its end.
_MOST_EXAMINED = 200
#: How long a reading is shared, in seconds.
_SHORTEST_LIFE, _LONGEST_LIFE = 1, 10
#: A search is shared for this many times as long as it took, so that the workers keep most of the store's time.
_LIFE_PER_COST = 25

Query = Mapping[str, str]


class Reading(NamedTuple):
    template: str
    values: dict[str, Any]
    #: Whether it may have gone through all keys.
    is_search: bool = False
    status: int = 200


def _overview(control: Control, query: Query) -> Reading:
    if text := query.get("q", "").strip():
        # The search box takes a message's id as well as a part of a key.
        with suppress(ConfigurationError):
            return Reading("message.html", {"message": control.why(text)})
        (rows, idle), summary = control.search(text, limit=_MOST_KEYS + 1), None
    else:
        rows, idle = control.status(limit=_MOST_KEYS + 1), []
        summary = control.summary(limit=_MOST_ALERTS if "all" in query else _FEW_ALERTS)
    values = {"summary": summary, "rows": rows[:_MOST_KEYS], "idle": idle, "has_more": len(rows) > _MOST_KEYS}
    return Reading("overview.html", values, is_search=bool(text))


def _key(control: Control, query: Query) -> Reading:
    key, guard = ExactKey(query["key"]), query["guard"]
    row, *below = control.describe(key, guard=guard, limit=_MOST_KEYS + 1)
    messages = list(control.list(key, guard=guard, limit=_MOST_MESSAGES, most_examined=_MOST_EXAMINED))
    waiting, is_partial = sum(each.waiting for each in (row, *below)), False
    if len(below) > _MOST_KEYS and below[-1].waiting:
        waiting, is_partial = control.count_held(key, guard=guard)
    values = {
        "row": row,
        "below": below[:_MOST_KEYS],
        "has_more": len(below) > _MOST_KEYS,
        "waiting": waiting,
        "is_partial": is_partial,
        "messages": messages,
        "is_complete": len(messages) < _MOST_MESSAGES and control.count() <= _MOST_EXAMINED,
    }
    return Reading("key.html", values, is_search=len(below) > _MOST_KEYS)


def _message(control: Control, query: Query) -> Reading:
    try:
        return Reading("message.html", {"message": control.why(query["id"])})
    except ConfigurationError as error:
        values = {"title": "This message is not waiting now", "text": str(error)}
        return Reading("problem.html", values, status=404)


VIEWS = {"overview": _overview, "key": _key, "message": _message}


class _Entry:
    """While one request reads, others for the same address wait at the lock."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.reading: Reading | None = None
        self.ends = time.monotonic() + _LONGEST_LIFE


class Readings:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}

    def get(self, address: str, read: Callable[[], Reading]) -> Reading:
        with self._lock:
            self._entries = {each: entry for each, entry in self._entries.items() if entry.ends > time.monotonic()}
            entry = self._entries.setdefault(address, _Entry())
        with entry.lock:
            if entry.reading is None:
                began = time.monotonic()
                entry.reading = read()
                cost = time.monotonic() - began if entry.reading.is_search else 0
                entry.ends = time.monotonic() + max(min(cost * _LIFE_PER_COST, _LONGEST_LIFE), _SHORTEST_LIFE)
            return entry.reading

    def forget(self) -> None:
        with self._lock:
            self._entries = {}
