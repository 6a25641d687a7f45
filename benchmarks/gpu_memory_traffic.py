"""Count the memory traffic and launches of the suite's training steps, compiled for an H100."""

from __future__ import annotations

import argparse
import collections
import json
import statistics
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp

from benchmarks.support import results
from jconv.benchmarking import cross_compile, workloads
from jconv.cli import inspect, terminal
from jconv.cli.terminal import JsonObject


def _summarize_family(entries: Sequence[JsonObject]) -> JsonObject:
    """Return geometric means over ``entries``, which are results of `inspect.inspect_pass`."""
    return {
        implementation: {
            "bytes_over_minimum": statistics.geometric_mean(
                entry[implementation]["bytes"] / entry["least_bytes"] for entry in entries
            ),
            "launches": statistics.geometric_mean(
                entry[implementation]["launches"] for entry in entries
            ),
        }
        for implementation in ("jconv", "lax")
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--table", type=Path, default=workloads.SUITE_PATH, help="default: the suite"
    )
    results.add_store_argument(parser)
    args = parser.parse_args(argv)
    if not cross_compile.is_available():
        parser.error('the CUDA compiler is not installed; run pip install ".[test-cuda]"')

    entries_by_family, all_entries = collections.defaultdict(list), []
    table = workloads.read_workloads(args.table, on_cpu=False)
    for workload in terminal.track_progress(table, lambda workload: workload.name):
        entry = inspect.inspect_pass("step", workload, jnp.dtype("bfloat16"), "pallas")
        entries_by_family[workload.family].append(entry)
        all_entries.append(entry)
    entries_by_family["all"] = all_entries
    families = {name: _summarize_family(entries) for name, entries in entries_by_family.items()}
    print(json.dumps(families, indent=1))
    if args.store:
        target = f"Compiled for {cross_compile.H100.kind} and not run"
        results.store_results("gpu_memory_traffic", {"machine": target, "families": families})


if __name__ == "__main__":
    main()
