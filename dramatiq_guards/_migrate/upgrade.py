"""The migration from format 1, with lua/commands/upgrade.lua.

Quotas, locks, circuits and pauses are stored alike in both formats, so only waiters move.
"""

from collections.abc import Callable, Iterator

from .._lines.operator import pages
from .._lines.operator_replies import Page
from .._lines.replies import Nothing
from .._lines.requests import Arrival, Needs
from .._store.runner import Runner

#: Given an encoded message and its origin. It gives nothing for a message that cannot be decoded.
Describe = Callable[[bytes, str], tuple[Arrival, Needs] | None]


def upgrade(runner: Runner, describe: Describe) -> Iterator[None]:
    """Move one waiter at each step, oldest first, so that no line changes its order. It is safe to do twice at once."""
    for _, id in sorted(pages(runner, "upgrade", Page[tuple[int, str]], step="list")):
        _, (body,) = runner.run_for_messages("upgrade", {"step": "read", "id": id}, Nothing)
        described = describe(body, id) if body else None
        message = {"arrival": described[0], "needs": described[1]} if described else {}
        runner.run("upgrade", {"step": "move", "id": id, **message}, Nothing)
        yield
