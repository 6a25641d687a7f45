"""Benchmark the candidates for some layers on the attached device, and cache the results."""

from __future__ import annotations

import argparse

import jax
import numpy as np
from rich.table import Table

from jconv.api import autotune, explain
from jconv.autotuning import cache
from jconv.benchmarking import programs
from jconv.benchmarking.workloads import Workload
from jconv.cli import terminal, workload_arguments
from jconv.cli.terminal import JsonObject
from jconv.dispatch.report import Selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload_arguments.add_arguments(parser)
    parser.add_argument("--fast-math", action="store_true", help="tune passes with fast_math=True")
    parser.add_argument("--quick", action="store_true", help="try one config of each algorithm")


def run_command(args: argparse.Namespace) -> int:
    """Print the report. The exit code is 1 if any layer was skipped."""
    target = explain.get_attached_target()
    on_cpu = target.platform == "cpu"
    workloads = workload_arguments.select_workloads(args, on_cpu)
    dtype = workload_arguments.get_dtype(args, on_cpu)
    if dtype.itemsize > 4:
        raise ValueError(f"--dtype {dtype} cannot be autotuned; use a float of 16 or 32 bits")
    cache.check_writable(target)
    layers = [
        _tune_workload(workload, dtype, args)
        for workload in terminal.track_progress(workloads, lambda workload: workload.name)
    ]
    report = {
        "device": target.device_kind,
        "jax": jax.__version__,
        "dtype": dtype.name,
        "record": str(cache.get_cache_directory(target)),
        "layers": layers,
    }
    terminal.print_report(report, _format_report, args.json)
    return 1 if any("skipped" in layer for layer in layers) else 0


def _tune_workload(workload: Workload, dtype: np.dtype, args: argparse.Namespace) -> JsonObject:
    """Autotune the passes of ``workload`` that ``args`` selects, and return the report's entry."""
    layer = programs.make_jconv_layer(workload, None, args.fast_math)
    types = programs.get_operand_types(workload, dtype)
    entry: JsonObject = {"name": workload.name, "passes": []}
    selections: list[Selection] = []
    try:
        for pass_name in args.passes or programs.PASSES:
            function, arguments = programs.make_program(pass_name, layer, *types)
            selections += autotune.autotune_function(function, arguments, {}, not args.quick)
    except OSError as error:
        entry["skipped"] = str(error)  # the other layers are still reported
    entry["passes"] = [_describe_selection(selected) for selected in dict.fromkeys(selections)]
    return entry


def _describe_selection(selected: Selection) -> JsonObject:
    return {
        "pass": " + ".join([selected.problem.conv_kind, *selected.problem.fused_op_names]),
        "algorithm": selected.algorithm,
        "setting": selected.setting,
        "speedup": selected.benchmark_result.speedup if selected.benchmark_result else None,
        "rejected": dict(selected.rejected),
    }


def _format_report(report: JsonObject) -> list[Table | str]:
    table = terminal.make_table(
        "layer", "pass", "algorithm", "speed-up", "config", numeric=["speed-up"]
    )
    for layer in report["layers"]:
        for index, entry in enumerate(layer["passes"]):
            table.add_row(
                layer["name"] if index == 0 else "",
                entry["pass"],
                entry["algorithm"],
                f"{entry['speedup']:.2f}×" if entry["speedup"] else "",
                entry["setting"],
            )
    return [
        f"{report['device']}, jax {report['jax']}, {report['dtype']}\n",
        table,
        *terminal.format_skipped_layers(report["layers"]),
        f"\nCached in {report['record']}",
    ]
