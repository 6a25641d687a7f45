"""The error of `jconv bench --sample`: a step's estimated time, against the whole batch's."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import jax
import numpy as np

from benchmarks.support import results
from benchmarks.support.compilation import BoundCall, compile_call, time_calls
from jconv.benchmarking import comparison, programs
from jconv.benchmarking.workloads import Workload
from jconv.cli import terminal, workload_arguments


def _compile_step(workload: Workload, dtype: np.dtype) -> BoundCall:
    step = programs.make_training_step(programs.make_jconv_layer(workload, None))
    return compile_call(step, *programs.make_random_operands(workload, dtype)).call


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workload_arguments.add_arguments(parser)
    results.add_store_argument(parser)
    args = parser.parse_args(argv)
    on_cpu = jax.default_backend() == "cpu"
    dtype = workload_arguments.get_dtype(args, on_cpu)
    workloads = workload_arguments.select_workloads(args, on_cpu)

    columns = ("sample batch", "measured ms", "estimated / measured")
    table, rows = terminal.make_table("layer", *columns, numeric=columns), {}
    for workload in terminal.track_progress(workloads, lambda workload: workload.name):
        sample_batch = comparison.get_sample_batch(workload, dtype, on_cpu)
        sample = workload.replace_batch(sample_batch)
        seconds, sample_seconds = time_calls(
            [_compile_step(workload, dtype), _compile_step(sample, dtype)]
        )
        estimated_seconds = sample_seconds * workload.geometry.batch / sample_batch
        rows[workload.name] = {
            "batch": workload.geometry.batch,
            "sample_batch": sample_batch,
            "seconds": seconds,
            "estimated_seconds": estimated_seconds,
        }
        table.add_row(
            workload.name,
            str(sample_batch),
            f"{seconds * 1e3:.0f}",
            f"{estimated_seconds / seconds:.2f}",
        )
    terminal.print_sections(f"jax {jax.__version__}, {results.describe_machine()}\n", table)
    if args.store:
        results.store_results("sampling_error", {"dtype": dtype.name, "layers": rows})


if __name__ == "__main__":
    main()
