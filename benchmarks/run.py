"""Runs the guards beside their peers, on servers that it starts. With every part it takes about 40 minutes."""

import os
import platform
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.table import Table

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))

import backlogs  # noqa: E402
import callers  # noqa: E402
import chart  # noqa: E402
import interfaces  # noqa: E402
import line  # noqa: E402
import observed  # noqa: E402
import on_call  # noqa: E402
import ordered  # noqa: E402
import overhead  # noqa: E402
import scale  # noqa: E402
import tenants  # noqa: E402
import unique  # noqa: E402
from support import chaos  # noqa: E402
from support.servers import RabbitServer, RedisServer  # noqa: E402

PARTS = "overhead backlogs line ordered callers observed scale tenants unique on-call interfaces chaos".split()  # noqa: SIM905
LIBRARIES = ("dramatiq", "redis", "limits", "pybreaker", "pydocket", "pyrate-limiter", "throttled-py")


def show(title, columns, rows):
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console(width=200).print(f"## {title}", table)


def show_chaos(seed):
    rows = []
    with RabbitServer() as rabbit:
        for name, broker in (("Redis", None), ("RabbitMQ", rabbit)):
            with tempfile.TemporaryDirectory() as folder:
                rows.append([name, *(f"{figure:,}" for figure in chaos.run(20_000, 200, seed, folder, broker))])
    show("Chaos", ["Broker", *(name.replace("_", " ").capitalize() for name in chaos.Report._fields)], rows)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--rounds", default=1, show_default=True, help="Runs of each backlog.")
@click.option("--longest-line", default=1_000_000, show_default=True, help="Messages that wait, in scale and on-call.")
@click.option("--seed", default=1, show_default=True, help="For the chaos run.")
def main(parts, rounds, longest_line, seed):
    parts = parts or PARTS
    with RedisServer() as server:
        redis = server.client.info("server")["redis_version"]
    libraries = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    print(
        f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, Redis {redis}; {libraries}\n"
    )
    costs = overhead.report(show) if "overhead" in parts else None
    results = backlogs.report(show, rounds) if "backlogs" in parts else None
    if costs and results:
        chart.draw(ROOT / "docs" / "benchmarks.png", costs, results)
    if "line" in parts:
        line.report(show)
    if "ordered" in parts:
        ordered.report(show)
    if "callers" in parts:
        callers.report(show)
    if "observed" in parts:
        observed.report(show)
    if "scale" in parts:
        scale.report(show, longest_line)
    if "tenants" in parts:
        tenants.report(show)
    if "unique" in parts:
        unique.report(show)
    if "on-call" in parts:
        on_call.report(show, longest_line)
    if "interfaces" in parts:
        interfaces.report(show)
    if "chaos" in parts:
        show_chaos(seed)


if __name__ == "__main__":
    main()
