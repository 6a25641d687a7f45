"""Time layers against lax: one given by flags, a CSV table, or the bundled suite."""

from __future__ import annotations

import argparse
import dataclasses
import statistics

import jax
import numpy as np
from rich.table import Table

from jconv.algorithms.candidate import canonicalize_implementation
from jconv.api import explain
from jconv.autotuning import timing
from jconv.autotuning.roofline import Roofline, measure_roofline
from jconv.benchmarking import comparison, programs
from jconv.benchmarking.workloads import Workload
from jconv.cli import terminal, workload_arguments
from jconv.cli.terminal import JsonObject
from jconv.version import __version__


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload_arguments.add_arguments(parser)
    parser.add_argument("--implementation", help="as for jconv.conv")
    parser.add_argument("--fast-math", action="store_true", help="as for jconv.conv")
    parser.add_argument("--sample", action="store_true", help="estimate from part of the batch")
    parser.add_argument("--sample-size", type=int, metavar="N", help="estimate from a batch of N")


def run_command(args: argparse.Namespace) -> int:
    """Print the report. The exit code is 1 if every layer was skipped."""
    args.implementation = canonicalize_implementation(args.implementation)
    args.passes = args.passes or programs.PASSES
    if args.sample_size is not None and args.sample_size < 1:
        raise ValueError(f"--sample-size {args.sample_size} must be at least 1")
    target = explain.get_attached_target()
    on_cpu = target.platform == "cpu"
    workloads = workload_arguments.select_workloads(args, on_cpu)
    dtype = workload_arguments.get_dtype(args, on_cpu)
    timer = timing.get_platform_timer(target.platform)

    layers = []
    with jax.enable_x64(dtype.itemsize == 8):
        roofline = measure_roofline(timer, dtype, on_cpu)
        for workload in terminal.track_progress(workloads, lambda workload: workload.name):
            timed_batch = workload.geometry.batch
            if args.sample_size:
                timed_batch = min(timed_batch, args.sample_size)
            elif args.sample:
                timed_batch = comparison.get_sample_batch(workload, dtype, on_cpu)
            layers.append(_benchmark_workload(workload, timed_batch, dtype, args, timer, roofline))

    timed_passes = [layer["passes"] for layer in layers if "skipped" not in layer]
    report = {
        "device": target.device_kind,
        "jax": jax.__version__,
        "jconv": __version__,
        "dtype": dtype.name,
        "clock": timer.name,
        "roofline": roofline._asdict(),
        "layers": layers,
        "geometric_mean_speedup": {
            name: statistics.geometric_mean(passes[name]["speedup"] for passes in timed_passes)
            for name in args.passes
            if timed_passes
        },
    }
    terminal.print_report(report, _format_report, args.json)
    return 0 if timed_passes else 1


def _benchmark_workload(
    workload: Workload,
    timed_batch: int,
    dtype: np.dtype,
    args: argparse.Namespace,
    timer: timing.Timer,
    roofline: Roofline,
) -> JsonObject:
    """Return the report's entry for ``workload``, with times scaled up from ``timed_batch``."""
    batch, timed_workload = workload.geometry.batch, workload.replace_batch(timed_batch)
    entry: JsonObject = {
        "name": workload.name,
        "family": workload.family,
        "geometry": str(workload.geometry),
        "transposed": workload.transposed,
        "estimate": timed_batch < batch,
        "timed_batch": timed_batch,
        "passes": {},
    }
    try:
        operands = comparison.make_operands(timed_workload, dtype)
        for pass_name in args.passes:
            result = comparison.compare_pass(
                pass_name,
                timed_workload,
                operands,
                implementation=args.implementation,
                fast_math=args.fast_math,
                timer=timer,
                roofline=roofline,
            ).scale_times(batch / timed_batch)
            entry["passes"][pass_name] = dataclasses.asdict(result) | {"speedup": result.speedup}
    except (ValueError, MemoryError, jax.errors.JaxRuntimeError) as error:
        entry["skipped"] = str(error)  # the other layers are still reported
    return entry


def _format_report(report: JsonObject) -> list[Table | str]:
    layers, roofline = report["layers"], Roofline(**report["roofline"])
    sections: list[Table | str] = [
        f"{report['device']}, jax {report['jax']}, {report['dtype']}, {report['clock']}",
        f"Measured roofline: {roofline.flops_per_second / 1e9:,.0f} GFLOP/s, "
        f"{roofline.bytes_per_second / 1e9:,.0f} GB/s\n",
        _format_timings(layers),
        *terminal.format_skipped_layers(layers),
    ]
    sections += [
        f"~ {layer['name']} is an estimate, scaled up from a batch of {layer['timed_batch']}"
        for layer in layers
        if layer["estimate"] and layer["passes"]
    ]

    means = [f"{name} {mean:.2f}×" for name, mean in report["geometric_mean_speedup"].items()]
    qualifier = ", with estimates" if any(layer["estimate"] for layer in layers) else ""
    sections.append(
        f"\nGeometric mean speed-up{qualifier}: {', '.join(means) or 'nothing was timed'}"
    )
    speedups = [
        (result["speedup"], layer["name"], pass_name)
        for layer in layers
        for pass_name, result in layer["passes"].items()
    ]
    if speedups:
        speedup, layer_name, pass_name = min(speedups)
        sections.append(f"Minimum speed-up: {speedup:.2f}× ({layer_name}, {pass_name})")
    return sections


def _format_timings(layers: list[JsonObject]) -> Table:
    numeric = ("jconv ms", "lax ms", "speed-up", "error", "roofline")
    table = terminal.make_table("layer", "pass", "algorithm", *numeric, numeric=numeric)
    for layer in layers:
        prefix = "~" if layer["estimate"] else ""
        for index, (pass_name, result) in enumerate(layer["passes"].items()):
            table.add_row(
                layer["name"] if index == 0 else "",
                pass_name,
                ", ".join(result["algorithms"]),
                f"{prefix}{result['jconv_seconds'] * 1e3:.3f}",
                f"{prefix}{result['lax_seconds'] * 1e3:.3f}",
                f"{prefix}{result['speedup']:.2f}×",
                f"{result['error']:.0e}",
                f"{result['roofline_share']:.0%}",
            )
    return table
