"""The ``dramatiq-guards`` command, which is also ``manage.py guards``. Each subcommand is one call to ``Control``."""

import importlib
import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import click
from dramatiq import Broker
from dramatiq.cli import import_broker
from dramatiq.errors import DramatiqError
from rich.console import RenderableType
from rich.live import Live

from .._config.errors import ConfigurationError, StoreError
from .._dramatiq.libraries import import_django_actors
from .._ops import Control, wording
from .._store.connection import REDIS_ERRORS
from . import output
from .output import console, json_text, print_lines, progress_bar

TABLE_ROWS = 40

limit_option = click.option(
    "--limit", "-n", type=click.IntRange(min=1), help=f"The most rows [{TABLE_ROWS}, or all with --json]."
)
guard_option = click.option("--guard", "-g", help="Only this guard, such as rate, lock or circuit.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON. Times are in milliseconds.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Only count the messages.")


def _arguments(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    arguments: dict[str, str] = {}
    for name, equals, value in (each.partition("=") for each in given):
        if not equals:
            raise click.BadParameter("write it as name=value.")
        if arguments.setdefault(name.strip(), value) != value:
            raise click.BadParameter(f"{name!r} is given twice, and no message has both values.")
    return arguments


def _ids(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...] | None:
    """An empty list of ids would select no message."""
    return given or None


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """KEY, and the ``Filters`` of ``Control``."""
    for add in (
        click.option("--id", "ids", multiple=True, callback=_ids, help="Only this message. It may be repeated."),
        click.option("--arg", "args", multiple=True, callback=_arguments, help="Only with this argument: name=value."),
        click.option("--actor", "-a", help="Only this actor's messages."),
        guard_option,
        click.argument("key", required=False),
    ):
        command = add(command)
    return command


@click.command()
@guard_option
@click.option("--key", "-k", default="", help="Only keys that contain this text.")
@click.option("--blocked", "-b", is_flag=True, help="Only keys with messages waiting.")
@limit_option
@json_option
@click.option("--watch", "-w", is_flag=True, help="Refresh every second, until Ctrl-C.")
def status(
    control: Control, guard: str | None, key: str, blocked: bool, limit: int | None, as_json: bool, watch: bool
) -> None:
    """Show the active keys, the most blocked first."""

    def table() -> RenderableType:
        most = limit or TABLE_ROWS
        rows = control.status(guard=guard, key=key, blocked=blocked, limit=most + 1)
        if not rows and key.strip() and not blocked and (idle := control.search(key, guard=guard, limit=most)[1]):
            return f"No active key matches. It could name these idle ones: {', '.join(row.key for row in idle)}"
        if not rows:
            return "No active key matches." if guard or key or blocked else "No key is active, and nothing is waiting."
        return output.status_table(rows[:most], control.ending, more=len(rows) > most)

    if as_json:
        with suppress(KeyboardInterrupt):
            while True:
                click.echo(json_text(control.status(guard=guard, key=key, blocked=blocked, limit=limit)))
                if not watch:
                    return
                time.sleep(1)
    elif watch:
        with suppress(KeyboardInterrupt), Live(table(), console=console(), auto_refresh=False) as live:
            while True:
                time.sleep(1)
                live.update(table(), refresh=True)
    else:
        console().print(table())


@click.command()
def check(control: Control) -> None:
    """Validate the options, and show where each came from."""
    explanation = control.check()
    console().print(output.explanation_tables(explanation))
    if not explanation.actors:
        raise click.ClickException(
            "No guarded actor was found, so nothing was checked. "
            "Import the actors' modules from the app, or name each with --module."
        )
    click.secho(f"\nThe configuration is valid: {len(explanation.actors)} guarded actor(s).", fg="green")


@click.command()
@click.argument("message_id", metavar="ID")
@json_option
def why(control: Control, message_id: str, as_json: bool) -> None:
    """Say what holds one message, and when it should start."""
    message = control.why(message_id)
    if as_json:
        click.echo(json_text(message))
    else:
        console().print(output.message_table(message, control.ending))


@click.command("list")
@filter_options
@limit_option
@click.option("--show-args", is_flag=True, help="Show each message's arguments.")
@json_option
def list_messages(control: Control, limit: int | None, as_json: bool, **filters: Any) -> None:
    """List the waiting messages that need KEY. Without KEY, all of them."""
    if as_json:
        output.print_json_rows(control.list(limit=limit, **filters))
        return
    most, shown = limit or TABLE_ROWS, 0
    for shown, message in enumerate(control.list(limit=most + 1, **filters), 1):
        if shown == 1:
            click.secho(output.list_line("Id", "Waited", "Actor", "Held by"), bold=True)
        click.echo(
            output.message_line(message) if shown <= most else "There are more: use a filter, --limit or --json."
        )
    if not shown:
        click.echo("No waiting message matches.")


@click.command()
@click.argument("key")
@guard_option
@click.option("--for", "duration", help="How long, such as 10m [until it is resumed].")
def pause(control: Control, key: str, guard: str | None, duration: str | None) -> None:
    """Start nothing on KEY. Its messages wait."""
    print_lines(wording.pause_outcomes(control.pause(key, duration, guard=guard)))


@click.command()
@click.argument("key")
@guard_option
def resume(control: Control, key: str, guard: str | None) -> None:
    """End the pause on KEY."""
    print_lines(wording.resume_outcomes(key, control.resume(key, guard=guard)))


@click.command()
@click.argument("key")
@guard_option
def reset(control: Control, key: str, guard: str | None) -> None:
    """Clear KEY's quota, circuit or lock."""
    print_lines(wording.reset_outcomes(control.reset(key, guard=guard)))


@click.command("set")
@click.argument("key")
@click.argument("value")
@guard_option
@click.option("--for", "duration", help="How long, such as 2h [until it is unset].")
def set_limit(control: Control, key: str, value: str, guard: str | None, duration: str | None) -> None:
    """Change KEY's limit on all workers, now.

    VALUE is a rate such as 50/min, or for a lock, how many may run at once. It beats the code and the variables.
    """
    print_lines(wording.set_outcomes(control.set(key, value, duration, guard=guard)))


@click.command()
@click.argument("key")
@guard_option
def unset(control: Control, key: str, guard: str | None) -> None:
    """End what 'set' did to KEY."""
    print_lines(wording.unset_outcomes(key, control.unset(key, guard=guard)))


@click.command()
@filter_options
@dry_run_option
def release(control: Control, dry_run: bool, **filters: Any) -> None:
    """Send the waiting messages that need KEY back to the broker.

    Without KEY, all of them. A worker that still has the guards puts them back in line.
    """
    with progress_bar("Releasing") as progress:
        released = control.release(dry_run=dry_run, progress=progress, **filters)
    click.echo(f"{'Would release' if dry_run else 'Released'} {released:,} message(s) to the broker.")
    if not dry_run and not any(filters.values()) and (left := control.count()):
        click.echo(f"{left:,} still wait, or are back in line. See 'status'.")


@click.command()
@filter_options
@dry_run_option
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def purge(control: Control, dry_run: bool, yes: bool, **filters: Any) -> None:
    """Delete the waiting messages that need KEY, for good. Without KEY, all of them."""
    if yes or dry_run:
        chosen = filters
    else:
        where = "on every key" if filters["key"] is None else f"on {filters['key']!r}"
        with progress_bar("Counting") as progress:
            chosen = {"found": control.find(progress=progress, **filters)}
        click.confirm(f"Delete {len(chosen['found']):,} message(s) waiting {where}?", abort=True)
    with progress_bar("Purging") as progress:
        purged = control.purge(dry_run=dry_run, progress=progress, **chosen)
    click.echo(f"{'Would purge' if dry_run else 'Purged'} {purged:,} message(s).")


@click.command()
@click.option("--port", "-p", type=click.IntRange(0, 65535), default=0, help="The port on 127.0.0.1 [any free one].")
@click.option("--view-only", is_flag=True, help="Show no buttons, and refuse changes.")
@click.option("--open", "open_browser", is_flag=True, help="Open the page in a browser.")
def web(control: Control, port: int, view_only: bool, open_browser: bool) -> None:
    """Serve the page on this machine, behind a random token."""
    try:
        from ..web import serve
    except ImportError as error:
        raise click.ClickException(str(error)) from None
    logging.basicConfig(format="%(asctime)s %(message)s")
    serve(click.get_current_context().obj, port=port, role="view" if view_only else "steer", open_browser=open_browser)


COMMANDS = [status, check, why, list_messages, pause, resume, reset, set_limit, unset, release, purge, web]


def command_group(text: str, find_broker: Callable[..., Broker], parameters: Sequence[click.Parameter]) -> click.Group:
    """All the subcommands. Each also takes ``parameters``, whose values go to ``find_broker``."""

    def with_broker(command: click.Command) -> click.Command:
        @click.pass_context
        def run(context: click.Context, /, **arguments: Any) -> None:
            with _plain_errors():
                context.obj = find_broker(**{each.name: arguments.pop(each.name) for each in parameters if each.name})
                import_django_actors()
                control = Control(context.obj)
                if command is not check and control.check().settings["store"].value == "in-process":
                    raise ConfigurationError("This broker's store is in-process, so no other process can see it.")
                context.invoke(command, control=control, **arguments)

        return click.Command(command.name, callback=run, params=[*parameters, *command.params], help=command.help)

    commands = [with_broker(command) for command in COMMANDS]
    return click.Group(commands=commands, help=text, context_settings={"help_option_names": ["-h", "--help"]})


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise click.ClickException(f"Cannot import the app: {error}") from None
    except ConfigurationError as error:
        raise click.ClickException(str(error)) from None
    except ValueError as error:
        # Dramatiq has no class of its own for this error.
        if "actor options are undefined" not in str(error):
            raise
        hint = "Check their spelling, and that the guards are installed before any actor is declared."
        raise click.ClickException(f"{error}\n{hint}") from None
    except StoreError as error:
        raise click.ClickException(f"The store is unavailable. {error}") from None
    except BrokenPipeError:
        # The output's reader has gone, as with `| head`. It is no fault of the broker, and click ends quietly.
        raise
    except (DramatiqError, *REDIS_ERRORS) as error:
        raise click.ClickException(f"Stopped, with no message lost: {error!r}") from None


def _import_app(app: str, modules: tuple[str, ...], paths: tuple[str, ...]) -> Broker:
    sys.path[:0] = paths
    broker: Broker = import_broker(app)[1]
    for module in modules:
        importlib.import_module(module)
    return broker


cli = command_group(
    "See and steer the guards of a Dramatiq app.\n\n"
    "APP is what you give the dramatiq command: app.module or app.module:broker. KEY is a key as 'status' shows it.",
    _import_app,
    [
        click.Argument(["app"]),
        click.Option(["--module", "-m", "modules"], multiple=True, help="Another module with actors to import."),
        click.Option(["--path", "-P", "paths"], multiple=True, default=["."], help="Where to import from."),
    ],
)
click.version_option(package_name="dramatiq-guards")(cli)
