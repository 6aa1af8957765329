"""What operators ask of the store. Each method runs the command of its name, which lua/commands describes."""

from collections.abc import Iterator, Sequence
from typing import Literal, TypeVar

from .._store.runner import Runner
from .operator_replies import (
    Counted,
    KeyState,
    Listed,
    Located,
    Page,
    Place,
    Purged,
    Released,
    Rows,
    Totals,
    UnusualKeys,
)
from .replies import Nothing
from .requests import OverrideRecord

T = TypeVar("T")

#: How many keys or waiters one script is given, so that it stays short.
_BATCH_SIZE = 30


def _given(**fields: object) -> dict[str, object]:
    """Lua would read a null as a value."""
    return {name: value for name, value in fields.items() if value is not None}


def _whole_pages(runner: Runner, command: str, kind: type[Page[T]], **request: object) -> Iterator[Page[T]]:
    cursor = None
    while cursor != "0":
        page = runner.run(command, _given(cursor=cursor or "0", **request), kind)
        cursor = page.cursor
        yield page


def pages(runner: Runner, command: str, kind: type[Page[T]], **request: object) -> Iterator[T]:
    return (row for page in _whole_pages(runner, command, kind, **request) for row in page.rows)


def _batches(names: Sequence[str]) -> Iterator[Sequence[str]]:
    return (names[first : first + _BATCH_SIZE] for first in range(0, len(names), _BATCH_SIZE))


class Operator:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def totals(self) -> Totals:
        return self._runner.run("totals", {}, Totals)

    def describe(self, keys: Sequence[str], *, idle_too: bool = False) -> Iterator[KeyState]:
        for batch in _batches(keys):
            yield from self._runner.run("describe", {"keys": batch, "idle_too": idle_too}, Rows[KeyState]).rows

    def describe_waiters(self, ids: Sequence[str]) -> Iterator[Listed]:
        for batch in _batches(ids):
            yield from self._runner.run("describe_waiters", {"ids": batch}, Rows[Listed]).rows

    def count_unusual_keys(self, most: int) -> UnusualKeys:
        return self._runner.run("count_unusual_keys", {"most": most}, UnusualKeys)

    def list_active_keys(self, start: str = "", part: str | None = None, *, thorough: bool = False) -> Iterator[str]:
        return pages(self._runner, "list_active_keys", Page[str], start=start, part=part, thorough=thorough)

    def list_blocked_keys(
        self, start: str = "", part: str | None = None, *, most: int | None = None
    ) -> Iterator[tuple[str, int]]:
        return pages(self._runner, "list_blocked_keys", Page[tuple[str, int]], start=start, part=part, most=most)

    def list_unusual_keys(
        self, condition: Literal["open", "paused", "overridden"], start: str = "", part: str | None = None
    ) -> Iterator[str]:
        return pages(self._runner, "list_unusual_keys", Page[str], condition=condition, start=start, part=part)

    def list_waiters(self, address: str, keys: Sequence[str] | None) -> Iterator[Page[str]]:
        return _whole_pages(self._runner, "list_waiters", Page[str], address=address, keys=keys)

    def list_line(self, key: str, most: int) -> list[str]:
        return self._runner.run("list_line", {"key": key, "most": most}, Rows[str]).rows

    def list_strays(self) -> Iterator[str]:
        return pages(self._runner, "list_strays", Page[str])

    def locate(self, id: str) -> Place | None:
        return self._runner.run("locate", {"id": id}, Located).place

    def read_messages(self, ids: Sequence[str]) -> Iterator[bytes]:
        while ids:
            bodies = self._runner.run_for_messages("read_messages", {"ids": ids}, Nothing)[1]
            yield from bodies
            ids = ids[len(bodies) :]

    def pause(self, keys: Sequence[str], scopes: Sequence[str], duration: int | None) -> None:
        self._runner.run("pause", _given(keys=keys, scopes=scopes, duration=duration), Nothing)

    def resume(self, keys: Sequence[str]) -> None:
        self._run_on_keys("resume", keys)

    def reset(self, keys: Sequence[str]) -> None:
        self._run_on_keys("reset", keys)

    def wake(self, keys: Sequence[str]) -> None:
        self._run_on_keys("wake", keys)

    def override(self, key: str, record: OverrideRecord, duration: int | None) -> None:
        self._runner.run("override", _given(key=key, record=record, duration=duration), Nothing)

    def end_override(self, key: str) -> bool:
        return self._runner.run("end_override", {"key": key}, Counted).count > 0

    def purge(self, ids: Sequence[str]) -> list[str]:
        return self._runner.run("purge", {"ids": ids}, Purged).ids

    def remove_stray(self, id: str) -> None:
        self._runner.run("remove_stray", {"id": id}, Nothing)

    def release(self, id: str, token: str) -> Released:
        released, (body,) = self._runner.run_for_messages("release", {"id": id, "token": token}, Released)
        released.body = body
        return released

    def _run_on_keys(self, command: str, keys: Sequence[str]) -> None:
        for batch in _batches(keys):
            self._runner.run(command, {"keys": batch}, Nothing)
