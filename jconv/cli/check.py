"""Validate every algorithm against lax on the attached device, and cache which passed."""

from __future__ import annotations

import argparse

import jax
from rich.table import Table

from jconv import algorithms
from jconv.api import explain
from jconv.autotuning import cache, validation, worker
from jconv.cli import terminal
from jconv.cli.terminal import JsonObject


def _get_algorithm_names() -> list[str]:
    return [name for name in algorithms.ALGORITHMS if name != "lax"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", action="append", choices=_get_algorithm_names(), help="default: all"
    )
    parser.add_argument(
        "--time-limit",
        type=float,
        default=validation.VALIDATION_TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="the timeout for each algorithm; default: %(default)s",
    )


def run_command(args: argparse.Namespace) -> int:
    """Print the report. The exit code is 1 if an algorithm failed or the cache is not writable."""
    # The worker queries the device, so that this process does not initialize and hold it.
    target = worker.run_in_worker(None, worker.STARTUP_TIMEOUT_SECONDS, explain.get_attached_target)
    results, cache_directory, write_error = [], None, None
    for name in terminal.track_progress(args.only or _get_algorithm_names()):
        algorithm = algorithms.ALGORITHMS[name]
        result = validation.validate_algorithm(algorithm, target, args.time_limit)
        results.append(result)
        if result.status != "skipped" and validation.requires_validation(algorithm, target):
            try:
                cache.write_validation_result(
                    target, name, result.status == "passed", result.detail
                )
                cache_directory = str(cache.get_cache_directory(target))
            except OSError as error:
                write_error = error

    if write_error:
        note = f"The cache could not be written ({write_error}); set JCONV_CACHE_DIR to move it."
    elif cache_directory:
        note = f"Cached in {cache_directory}"
    else:
        note = "No kernel ran on this device, so there is nothing to cache."
    report = {
        "device": target.device_kind,
        "jax": jax.__version__,
        "record": cache_directory,
        "results": [
            {"algorithm": name, "status": status, "problems": problem_count, "detail": detail}
            for name, status, problem_count, detail in results
        ],
        "note": note,
    }
    terminal.print_report(report, _format_report, args.json)
    return 1 if write_error or any(result.status == "failed" for result in results) else 0


def _format_report(report: JsonObject) -> list[Table | str]:
    table = terminal.make_table("algorithm", "result", "problems", "detail", numeric=["problems"])
    for result in report["results"]:
        table.add_row(*map(str, result.values()))
    return [f"{report['device']}, jax {report['jax']}\n", table, f"\n{report['note']}"]
