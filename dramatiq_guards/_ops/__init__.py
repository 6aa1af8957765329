"""An operator's view of a broker's guards, and the ways to steer them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice, starmap

from dramatiq import Broker
from typing_extensions import Unpack

from .._config import values
from .._config.keys import one_line, printable
from .._config.values import Duration
from .._worker import gate_of
from .._worker.gate import Gate
from .explain import Explanation, explain
from .keys import (
    ExactKey,
    is_below,
    is_scope,
    kinds_of,
    possible_keys,
    resolve,
    resolve_guarded,
    resolve_to_change,
    scope_of,
    scopes_with_keys,
)
from .messages import MessageStatus, WaitingMessage, message_status, waiting_message
from .operator import Operator, operator_of
from .overrides import override_for
from .removal import find, purge, release
from .selection import Filters, Progress, Selection
from .status import KeyStatus, describe
from .survey import Search, Summary, summarize, survey

# Inside the class, `list` is a method.
Rows = list[KeyStatus]
Ids = list[str]
Removal = Callable[[Gate, Ids, Progress | None], int]
#: How many characters of a shortened value's end are shown.
_ENDING = 32
#: How many of the longest lines go into a limiter's total.
_MOST_SUMMED = 1000


class Control:
    """See and steer the guards of a broker, from any process that can import it.

    A ``key`` is written as ``status`` shows it. It means that key under every guard that has it, unless ``guard``
    names one. A limiter's name means all its ``by`` values. An unknown key or id raises ``ConfigurationError``.
    ``seen`` is for the page: what it showed, which a change must not go beyond.
    """

    def __init__(self, broker: Broker) -> None:
        self._gate = gate_of(broker)
        self._ending = lru_cache(maxsize=1000)(self._read_ending)

    @property
    def _operator(self) -> Operator:
        return operator_of(self._gate)

    def check(self) -> Explanation:
        """Validate the configuration, and say where each value came from. It needs no server."""
        return explain(self._gate)

    def summary(self, *, limit: int = 10) -> Summary:
        """The totals, with the worst ``limit`` each of the open circuits, the pauses and the overrides."""
        return summarize(self._operator, limit)

    def status(
        self, *, guard: str | None = None, key: str = "", blocked: bool = False, limit: int | None = None
    ) -> Rows:
        """The active keys that contain ``key``, the most blocked first."""
        return survey(self._operator, Search(kinds_of(guard), key.strip()), limit, blocked_only=blocked)

    def search(self, text: str, *, guard: str | None = None, limit: int | None = None) -> tuple[Rows, Rows]:
        """The active keys that contain ``text``, and the idle ones that it could name."""
        rows = self.status(guard=guard, key=text, limit=limit)
        named, as_value = possible_keys(self._gate, text.strip(), guard)
        # The store forgets an idle tenant, so any text could be one.
        possible = describe(self._operator, (named if rows or named else as_value)[:limit], idle_too=True)
        in_use = {(row.guard, name) for row in rows for name in (row.key, row.scope)}
        is_cut_short = len(rows) == limit
        return rows, [] if is_cut_short else [row for row in possible if (row.guard, row.key) not in in_use]

    def describe(self, key: str, *, guard: str | None = None, limit: int | None = None) -> Rows:
        """One key, even if it is idle. After a limiter come up to ``limit`` of its active keys."""
        keys, scopes = resolve(self._gate, key, guard), scopes_with_keys(self._gate, guard)
        rows = describe(self._operator, keys, idle_too=True)
        for scope in scopes.intersection(keys) if limit != 0 else ():
            rows += survey(self._operator, Search(kinds_of(guard), scope=scope), limit)
        return rows

    def ending(self, row: KeyStatus) -> str | None:
        """How the value in a shortened key ends. The store lacks that, so only a waiting message can tell."""
        return self._ending(row.key, row.guard) if row.waiting and "\\#" in row.key else None

    def _read_ending(self, key: str, guard: str) -> str | None:
        for message in self.list(ExactKey(key), guard=guard, show_args=True, limit=1, most_examined=0):
            for text in _texts_in([message.args, message.kwargs]):
                # Both end in a digest of the whole value.
                if "\\#" in (shortened := printable(text)) and shortened[-_ENDING:] == key[-_ENDING:]:
                    return one_line(text[-_ENDING:])
        return None

    def why(self, message_id: str) -> MessageStatus:
        """What holds one message, how many are ahead of it, and when it should start."""
        return message_status(self._operator, str(message_id))

    def list(
        self,
        key: str | None = None,
        *,
        show_args: bool = False,
        limit: int | None = None,
        most_examined: int | None = None,
        **filters: Unpack[Filters],
    ) -> Iterator[WaitingMessage]:
        """The waiting messages that need a key, as they are found: the front of its line, then the oldest first.

        ``most_examined`` ends the search early, for a caller that would rather be quick than complete.
        """
        selection = Selection(self._gate, key, filters, with_messages=show_args)
        return starmap(waiting_message, islice(selection.line_first(most_examined), limit))

    def count(self, key: str | None = None, *, progress: Progress | None = None, **filters: Unpack[Filters]) -> int:
        """How many waiting messages need a key, or how many wait at all."""
        selection = Selection(self._gate, key, filters)
        if selection.is_everything:
            return sum(self._operator.totals().waiting_by_actor.values())
        found = sum(1 for _ in selection.oldest_first(progress))
        # Waiters of formats 1 and 2 are only in the totals, until a worker, a purge or a release has moved them.
        held = [] if selection.has_filters else self._operator.describe(selection.keys or [])
        return max(found, sum(state.waiting for state in held))

    def count_held(self, limiter: str, *, guard: str | None = None) -> tuple[int, bool]:
        """How many wait on all the keys of a limiter or an actor, and whether there may be more on shorter lines."""
        scopes, lines = resolve(self._gate, limiter, guard), dict(self._operator.list_blocked_keys(most=_MOST_SUMMED))
        return sum(count for key, count in lines.items() if scope_of(key) in scopes), len(lines) >= _MOST_SUMMED

    def find(self, key: str | None = None, *, progress: Progress | None = None, **filters: Unpack[Filters]) -> Ids:
        """The ids of what ``purge`` or ``release`` would take now. As their ``found``, they keep it to just those."""
        return find(self._gate, Selection(self._gate, key, filters, to_change=True), progress)

    def release(
        self,
        key: str | None = None,
        *,
        found: Ids | None = None,
        dry_run: bool = False,
        progress: Progress | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Send messages from the store back to the broker, oldest first. Returns how many went, or would."""
        return self._remove(release, key, found, dry_run, progress, filters)

    def purge(
        self,
        key: str | None = None,
        *,
        found: Ids | None = None,
        dry_run: bool = False,
        progress: Progress | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Delete waiting messages for good. Returns how many were deleted, or would be."""
        return self._remove(purge, key, found, dry_run, progress, filters)

    def _remove(
        self,
        remove: Removal,
        key: str | None,
        found: Ids | None,
        dry_run: bool,
        progress: Progress | None,
        filters: Filters,
    ) -> int:
        if isinstance(found, str):
            raise TypeError("found must be a list from find(). For one message, use ids.")
        if found is None:
            if dry_run:
                return self.count(key, progress=progress, **filters)
            found = self.find(key, progress=progress, **filters)
        elif key is not None or filters or dry_run:
            still_found = set(self.find(key, progress=progress, **filters))
            found = [id for id in found if id in still_found]
        return len(found) if dry_run else remove(self._gate, found, progress)

    def pause(self, key: str, duration: Duration | None = None, *, guard: str | None = None) -> Rows:
        """Start nothing on a key, for a time or until it is resumed. This never shortens a pause."""
        milliseconds = None if duration is None else values.explained(values.duration, duration, "The pause")
        keys = resolve_guarded(self._gate, key, guard)
        self._operator.steer("pause", keys, scopes={each: is_scope(each) for each in keys}, duration=milliseconds)
        return describe(self._operator, keys, idle_too=True)

    def resume(self, key: str, *, guard: str | None = None, its_keys_too: bool = True, seen: str | None = None) -> Rows:
        """End a pause, also one from ``RetryAfter``. Returns the keys that were paused.

        A key stays paused for as long as its whole limiter is. Resuming a limiter ends the pauses that its keys have
        of their own, unless ``its_keys_too`` is false.
        """
        keys = resolve_guarded(self._gate, key, guard)
        were_paused = [state.key for state in self._operator.describe(keys, idle_too=True) if state.paused_by]
        scopes = filter(is_scope, keys) if its_keys_too else ()
        below = [each for scope in scopes for each in _below(scope, self._operator.list_unusual_keys("paused", scope))]
        self._operator.steer("resume", keys + below, seen=seen)
        self._wake(keys)
        return describe(self._operator, were_paused + below, idle_too=True)

    def reset(self, key: str, *, guard: str | None = None, seen: str | None = None) -> Rows:
        """Forget the quota used, close the circuit, or take the lock from its holders."""
        keys = resolve_guarded(self._gate, key, guard)
        self._operator.steer("reset", keys, seen=seen)
        for scope in scopes_with_keys(self._gate, guard).intersection(keys):
            below = _below(scope, self._operator.list_active_keys(scope, thorough=True))
            self._operator.steer("reset", below, seen=seen if scope.startswith("lock:") else None)
        return describe(self._operator, keys, idle_too=True)

    def set(
        self,
        key: str,
        value: str | int,
        duration: Duration | None = None,
        *,
        guard: str | None = None,
        seen: str | None = None,
    ) -> Rows:
        """Change a limiter's rates, one tenant's, or a lock's limit, for a time or until it is unset."""
        milliseconds = None if duration is None else values.explained(values.duration, duration, "The duration")
        target, record = override_for(self._gate, resolve_to_change(self._gate, key, guard, every_scope=True), value)
        self._operator.steer("override", [target], record=record, duration=milliseconds, seen=seen)
        self._wake([target])
        return describe(self._operator, [target], idle_too=True)

    def unset(self, key: str, *, guard: str | None = None, seen: str | None = None) -> Rows:
        """End what ``set`` did to this very key. Returns the keys that had an override."""
        keys = resolve_to_change(self._gate, key, guard, every_scope=True)
        ended = self._operator.steer("end_override", keys, seen=seen)
        self._wake(keys)
        return describe(self._operator, ended, idle_too=True)

    def _wake(self, keys: Sequence[str]) -> None:
        """Have workers look again at the lines of these keys, and of all the keys in those that are scopes."""
        self._operator.steer("wake", keys)
        for scope in filter(is_scope, keys):
            self._operator.steer("wake", _below(scope, (each for each, _ in self._operator.list_blocked_keys(scope))))


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _below(scope: str, keys: Iterable[str]) -> list[str]:
    """A scan of the store may give a key twice, and gives those of other scopes that start alike."""
    return [key for key in dict.fromkeys(keys) if is_below(key, scope)]
