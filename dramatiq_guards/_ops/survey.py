"""Which keys to show, and the totals over them all."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from .._config.keys import printable
from .keys import accent_forms, folded, is_below
from .operator import Condition, Operator
from .status import KeyStatus, describe

#: With a limit, how many more keys with nothing waiting are read, so that the fullest of them can be shown.
_SPARE_QUIET_KEYS = 300
#: With a limit, how many of the longest lines are tried before all keys are searched.
_LONGEST_LINES = 200
#: How many open circuits, pauses and overrides are compared to find the worst. Past that, so are the longest lines.
_COMPARED = 50
_CONDITIONS: tuple[Condition, ...] = ("overridden", "paused", "open")


@dataclass(frozen=True, slots=True)
class Summary:
    """The totals over all keys."""

    waiting: int
    oldest_wait: int | None
    open_circuits: int
    pauses: int
    overrides: int
    #: The worst of the keys behind each of those three counts, the most blocked first.
    unusual: tuple[KeyStatus, ...]


class Search:
    """The keys of these kinds, and in this scope, that contain a text as it is shown or as a message has it."""

    def __init__(self, kinds: Sequence[str], containing: str = "", scope: str | None = None) -> None:
        self._kinds, self._scope = kinds, scope
        spellings = {containing}
        for text in accent_forms(containing):
            head, colon, rest = text.partition(":")
            spellings |= {printable(text), head + colon + printable(rest)}
        self._spellings = set(map(folded, spellings))
        # The store knows the letter cases only of ASCII, and has only the start of a long name.
        start = printable(unicodedata.normalize("NFC", containing))[:80]
        #: By these the store passes over most other keys.
        self.start_and_part = scope or "", max(re.findall(r"[ -\[\]-~]+", start), key=len, default=None)

    def is_wanted(self, key: str) -> bool:
        kind, _, name = key.partition(":")
        if kind not in self._kinds or (self._scope and not is_below(key, self._scope)):
            return False
        return "" in self._spellings or any(map(folded(name).__contains__, self._spellings))


def summarize(operator: Operator, most: int) -> Summary:
    compared = max(most, _COMPARED)
    totals = operator.totals()
    counts, keys = {}, []
    for condition in _CONDITIONS:
        counts[condition], its_keys = operator.count_unusual_keys(condition, totals.now, compared)
        keys += its_keys
    if max(counts.values()) > compared:
        keys += [key for key, _ in islice(operator.list_blocked_keys(most=compared), compared)]
    rows = sorted(describe(operator, list(dict.fromkeys(keys))), key=_most_blocked_first)
    # A whole limiter has no line of its own, but its pause or override reaches the furthest.
    rows_by_reach = sorted(rows, key=lambda row: row.scope is not None)
    worst = [
        *[row for row in rows if row.open_for is not None][:most],
        *[row for row in rows_by_reach if row.paused_by == row.key][:most],
        *[row for row in rows_by_reach if row.override and row.override.key == row.key][:most],
    ]
    return Summary(
        waiting=sum(totals.waiting_by_actor.values()),
        oldest_wait=max(totals.oldest_by_actor.values(), default=None),
        open_circuits=counts["open"],
        pauses=counts["paused"],
        overrides=counts["overridden"],
        unusual=tuple(row for row in rows if row in worst),
    )


def survey(operator: Operator, search: Search, limit: int | None, *, blocked_only: bool = False) -> list[KeyStatus]:
    blocked = _blocked_keys(operator, search, limit)
    keys = sorted(blocked, key=lambda key: -blocked[key])[:limit]
    if not blocked_only and (limit is None or len(keys) < limit):
        active = _active_keys(operator, search, thorough=limit is None)
        quiet = (key for key in active if key not in blocked and search.is_wanted(key))
        keys += dict.fromkeys(islice(quiet, None if limit is None else limit + _SPARE_QUIET_KEYS))
    rows = [row for row in describe(operator, keys) if not _is_free_lock(row)]
    return sorted(rows, key=_most_blocked_first)[:limit]


def _blocked_keys(operator: Operator, search: Search, limit: int | None) -> dict[str, int]:
    """How many wait on each wanted key that has a line, or on enough of those with the longest."""
    if limit:
        most = max(limit, _LONGEST_LINES)
        longest = list(operator.list_blocked_keys(most=most))
        wanted = {key: waiting for key, waiting in longest if search.is_wanted(key)}
        if len(wanted) >= limit or len(longest) < most:
            return wanted
    return {key: count for key, count in operator.list_blocked_keys(*search.start_and_part) if search.is_wanted(key)}


def _active_keys(operator: Operator, search: Search, *, thorough: bool) -> Iterator[str]:
    """The unusual ones come first, so that a limit does not cut them off. A key may come twice."""
    for condition in _CONDITIONS:
        yield from operator.list_unusual_keys(condition, *search.start_and_part)
    yield from operator.list_active_keys(*search.start_and_part, thorough=thorough)


def _is_unusual(row: KeyStatus) -> bool:
    return row.paused or row.open_for is not None or bool(row.override and row.override.key == row.key)


def _is_free_lock(row: KeyStatus) -> bool:
    """Such a lock still has a state while a message that needs it waits for another guard."""
    return row.holders == 0 and not row.waiting and not _is_unusual(row)


def _most_blocked_first(row: KeyStatus) -> tuple[int, bool, float, str]:
    fullness = max([quota.used / quota.capacity for quota in row.quotas], default=row.holders or 0)
    return -row.waiting, not _is_unusual(row), -fullness, row.key
