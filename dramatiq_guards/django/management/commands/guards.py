"""``manage.py guards``: the ``dramatiq-guards`` command, on the project's broker."""

import argparse
import sys
from contextlib import redirect_stdout
from typing import Any

import dramatiq
from django.core.management.base import BaseCommand, CommandError, CommandParser

try:
    import click

    from ...._cli import command_group
except ImportError:
    raise CommandError("manage.py guards needs the extra 'cli': pip install 'dramatiq-guards[cli]'") from None

_HELP = "See and steer the guards. KEY is a key as 'status' shows it."

# Django has acted on these two before a command starts.
_DJANGO_OPTIONS = [click.Option([name], hidden=True) for name in ("--settings", "--pythonpath")]
_COMMANDS = command_group(_HELP, lambda settings, pythonpath: dramatiq.get_broker(), _DJANGO_OPTIONS)


class Command(BaseCommand):
    help = _HELP
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def print_help(self, prog_name: str, subcommand: str) -> None:
        self.run_from_argv([prog_name, subcommand, "--help"])

    def run_from_argv(self, argv: list[str]) -> None:
        """From a shell, click reads the arguments, and prints its own help and errors."""
        _COMMANDS.main(argv[2:], "manage.py guards")

    def handle(self, *arguments: str, **options: Any) -> None:
        """From ``call_command``."""
        try:
            with redirect_stdout(options.get("stdout") or sys.stdout):
                _COMMANDS.main(arguments, "manage.py guards", standalone_mode=False)
        except click.ClickException as error:
            raise CommandError(error.format_message()) from None
