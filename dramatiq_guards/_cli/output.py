"""Writing to the terminal: tables, JSON and progress bars."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

import click
import msgspec
import rich.progress
from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from .._config import Setting
from .._config.keys import one_line, printable
from .._ops import wording
from .._ops.explain import Explanation
from .._ops.messages import MessageStatus, WaitingMessage
from .._ops.selection import Progress
from .._ops.status import KeyStatus

#: ``Control.ending``
Ending = Callable[[KeyStatus], str | None]


def console() -> Console:
    # Keys are users' text, not markup.
    return Console(markup=False, highlight=False, emoji=False)


def print_lines(lines: list[str]) -> None:
    click.echo("\n".join(lines))


def _plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    # A custom encoder may have given a message arguments that JSON has no type for.
    return repr(value)


_any_json = json.JSONEncoder(default=_plain).encode


def json_text(value: Any) -> str:
    """msgspec is ten times as quick for the many rows of ``status``, but leaves what is not ASCII unescaped."""
    if not (isinstance(value, list) and value and isinstance(value[0], KeyStatus)):
        return _any_json(value)
    text = msgspec.json.encode(value).decode()
    is_plain = text.isascii() and "\x7f" not in text
    return text if is_plain else re.sub(r"[^ -~]+", lambda run: json.dumps(run[0])[1:-1], text)


def print_json_rows(rows: Iterable[Any]) -> None:
    """One row at a time, because there may be millions."""
    click.echo("[", nl=False)
    for number, row in enumerate(rows):
        click.echo((",\n" if number else "") + json_text(row), nl=False)
    click.echo("]")


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    errors = Console(stderr=True)
    with rich.progress.Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _state(row: KeyStatus) -> Text:
    parts = [Text(wording.pause_text(row), "bold red")] if row.paused else []
    if row.circuit == "closed":
        parts.append(Text(wording.closed_circuit_text(row)))
    elif row.circuit:
        parts.append(Text(wording.circuit_text(row), "bold red"))
    elif row.holder_limit:
        parts.append(Text(f"{row.holders} of {row.holder_limit} running"))
    else:
        parts += [Text(wording.quota_text(quota), "yellow" if quota.is_full else "") for quota in row.quotas]
    notes = (
        (wording.failure_text(row), "red"),
        (row.override and wording.override_text(row.override, row.key), "cyan"),
        *((wording.observed_text(each), "yellow") for each in row.observed),
        (row.note, ""),
        (row.reason, "bold red"),
    )
    return Text("\n").join([*parts, *(Text(text, style) for text, style in notes if text)] or [Text("-")])


def status_table(rows: Sequence[KeyStatus], ending: Ending, *, more: bool = False) -> RenderableType:
    table = Table(
        Column("Guard", no_wrap=True),
        Column("Key", overflow="fold"),
        Column("State"),
        *(Column(name, justify="right", no_wrap=True) for name in ("Waiting", "Oldest", "Drains")),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for row in rows:
        waiting = Text(f"{row.waiting:,}", "bold" if row.waiting else "dim")
        key = wording.key_text(row.key) + (f"\nends in …{end}" if (end := ending(row)) else "")
        times = wording.time_text(row.oldest_wait), wording.drain_text(row)
        table.add_row(row.guard, Text(key), _state(row), waiting, *times)
    return Group(table, Text("There are more keys: use --blocked, --key, --limit or --json.", "dim")) if more else table


def explanation_tables(explanation: Explanation) -> RenderableType:
    table = Table(
        Column("Option", overflow="fold"),
        Column("Value", overflow="fold"),
        Column("From", overflow="fold"),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
    )

    def section(title: str, settings: dict[str, Setting]) -> None:
        if settings:
            table.add_row(Text(title, "bold"))
        for name, setting in settings.items():
            style = "dim" if setting.source == "default" else ""
            table.add_row(Text("  " + name), Text(setting.value), Text(printable(setting.source)), style=style)

    section("Settings", explanation.settings)
    section("Limiters", explanation.limiters)
    for name, options in explanation.actors.items():
        section(f"Actor {printable(name)}", options)
    warnings = [Text(f"Warning: {warning}", "yellow") for warning in explanation.warnings]
    return Group(table, *warnings)


def message_table(message: MessageStatus, ending: Ending) -> RenderableType:
    table = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    facts = {
        "Actor": message.actor + (f", on queue {message.queue}" if message.queue else ""),
        "Waited": wording.time_text(message.waited),
        "Ahead of it": wording.ahead_text(message),
        "Starts": None if message.state == "running" else wording.start_text(message),
        "Gives up": None if message.expires_in is None else f"in {wording.time_text(message.expires_in)}",
        "Attempt": None if message.attempt is None else str(message.attempt),
        "Last exception": message.last_exception or "none",
    }
    for name, text in facts.items():
        if text:
            table.add_row(name, Text(text))
    needs = ["", status_table(message.needs, ending)] if message.needs else []
    return Group(Text(wording.hold_text(message) + "\n", "bold"), table, *needs)


def list_line(id: str, waited: str, actor: str, held_by: str) -> str:
    """Rows are printed as they are found, so the columns cannot be fitted to them."""
    return f"{id:36}  {waited:>8}  {actor:20}  {held_by}"


def message_line(message: WaitingMessage) -> str:
    line = list_line(message.id, wording.time_text(message.waited), message.actor, message.key or "-")
    if message.args is None or message.kwargs is None:
        return line
    arguments = [*map(repr, message.args), *(f"{name}={value!r}" for name, value in message.kwargs.items())]
    return f"{line}  ({one_line(', '.join(arguments))})"
