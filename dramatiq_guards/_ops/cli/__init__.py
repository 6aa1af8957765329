"""The ``dramatiq-guards`` command, which is also ``manage.py guards``.

This file gives each subcommand its broker, and turns what goes wrong into one clear line.
"""

import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click
from dramatiq import Broker
from dramatiq.cli import import_broker
from dramatiq.errors import DramatiqError

from ..._config.errors import ConfigurationError, StoreError
from ..._dramatiq.neighbours import import_django_actors
from ..._store.connection import REDIS_ERRORS
from ..control import Control
from .commands import COMMANDS, check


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
