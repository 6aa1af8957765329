import sys


def main() -> None:
    try:
        import click  # noqa: F401
        import rich  # noqa: F401
    except ImportError:
        sys.exit("The dramatiq-guards command needs the extra 'cli': pip install 'dramatiq-guards[cli]'")
    from ._cli import cli

    cli(prog_name="dramatiq-guards")


if __name__ == "__main__":
    main()
