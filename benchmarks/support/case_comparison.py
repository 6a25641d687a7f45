"""The command line of the benchmarks that time each case against its own baseline."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable, Sequence

import jax

from benchmarks.support import results
from benchmarks.support.compilation import BoundCall, time_calls
from jconv.cli import terminal


def compare_cases(
    result_name: str,
    description: str | None,
    case_generators: Iterable[Callable[[], Iterable[tuple[str, BoundCall, str, BoundCall]]]],
    library_names: Sequence[str],
    argv: Sequence[str] | None,
) -> None:
    """Print each case's speed-up; with ``--store`` in ``argv``, store it as ``result_name``."""
    parser = argparse.ArgumentParser(description=description)
    results.add_store_argument(parser)
    args = parser.parse_args(argv)
    table = terminal.make_table("case", "ms", "baseline", "speed-up", numeric=("ms", "speed-up"))
    rows = []
    for generate_cases in case_generators:
        for name, call, baseline_name, baseline_call in generate_cases():
            seconds, baseline_seconds = time_calls([call, baseline_call])
            time_ratio = seconds / baseline_seconds
            table.add_row(name, f"{seconds * 1e3:.2f}", baseline_name, f"{1 / time_ratio:.2f}")
            rows.append({"name": name, "baseline": baseline_name, "time_ratio": time_ratio})
    terminal.print_sections(f"jax {jax.__version__}, {results.describe_machine()}\n", table)
    if args.store:
        results.store_results(result_name, {"cases": rows}, library_names)
