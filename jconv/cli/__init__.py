"""The ``jconv`` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from jconv.cli import bench, check, inspect, tune
from jconv.version import __version__

_SUBCOMMANDS = {"bench": bench, "check": check, "tune": tune, "inspect": inspect}
_EXIT_USAGE_ERROR = 2
_EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand in ``argv``, by default ``sys.argv[1:]``, and return the exit code."""
    parser = argparse.ArgumentParser(prog="jconv", description="Fast convolutions for JAX.")
    parser.add_argument("--version", action="version", version=f"jconv {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in _SUBCOMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    args = parser.parse_args(argv)
    try:
        return _SUBCOMMANDS[args.command].run_command(args)
    except (ValueError, OSError) as error:
        print(f"jconv {args.command}: error: {error}", file=sys.stderr)
        return _EXIT_USAGE_ERROR
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
