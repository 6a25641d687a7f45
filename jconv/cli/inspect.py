"""Compile layers for an H100 without one, and report their resource usage and memory traffic."""

from __future__ import annotations

import argparse

import jax
import numpy as np
from rich.table import Table

from jconv.algorithms.candidate import canonicalize_implementation
from jconv.autotuning.roofline import Roofline
from jconv.benchmarking import cross_compile, programs
from jconv.benchmarking.cross_compile import H100
from jconv.benchmarking.memory_traffic import count_memory_traffic
from jconv.benchmarking.workloads import Workload
from jconv.cli import terminal, workload_arguments
from jconv.cli.terminal import JsonObject
from jconv.dispatch.report import Selection, record_selections


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload_arguments.add_arguments(parser, default_pass="step")
    parser.add_argument("--implementation", default="pallas", help="default: pallas")


def run_command(args: argparse.Namespace) -> int:
    """Print the report. The exit code is 1 if every layer was skipped."""
    if not cross_compile.is_available():
        raise ValueError('the CUDA compiler is not installed; run pip install ".[test-cuda]"')
    implementation = canonicalize_implementation(args.implementation)
    dtype = workload_arguments.get_dtype(args, on_cpu=False)
    workloads = workload_arguments.select_workloads(args, on_cpu=False)
    layers = []
    for workload in terminal.track_progress(workloads, lambda workload: workload.name):
        for pass_name in args.passes or ["step"]:
            entry = {"name": workload.name, "pass": pass_name}
            try:
                entry |= inspect_pass(pass_name, workload, dtype, implementation)
            except (ValueError, jax.errors.JaxRuntimeError) as error:
                entry["skipped"] = str(error)
            layers.append(entry)
    report = {"device": H100.kind, "jax": jax.__version__, "dtype": dtype.name, "layers": layers}
    terminal.print_report(report, _format_report, args.json)
    return 1 if all("skipped" in layer for layer in layers) else 0


def inspect_pass(
    pass_name: str, workload: Workload, dtype: np.dtype, implementation: str | None
) -> JsonObject:
    """Compile ``pass_name`` of ``workload`` with ``implementation`` and with lax, for an H100."""
    types = programs.get_operand_types(workload, dtype)
    layer = programs.make_jconv_layer(workload, implementation)
    jconv_function, arguments = programs.make_program(pass_name, layer, *types)
    lax_function, _ = programs.make_program(pass_name, programs.make_lax_layer(workload), *types)
    with record_selections() as selections:
        jconv_lowered = cross_compile.lower_for_gpu(jconv_function, *arguments)
    # Before the whole program is compiled, since Mosaic GPU dumps a kernel only the first time.
    kernel_entries = [entry for selected in selections for entry in _describe_kernels(selected)]
    lax_lowered = cross_compile.lower_for_gpu(lax_function, *arguments)
    roofline = Roofline(H100.flops_per_second * 2 / dtype.itemsize, H100.bytes_per_second)
    cost = programs.get_minimum_cost(pass_name, workload, dtype)
    return {
        "kernels": kernel_entries,
        "jconv": count_memory_traffic(jconv_lowered.compile())._asdict(),
        "lax": count_memory_traffic(lax_lowered.compile())._asdict(),
        "least_bytes": cost.byte_count,
        "floor_seconds": roofline.get_minimum_seconds(cost),
    }


def _describe_kernels(selected: Selection) -> list[JsonObject]:
    operand_types = selected.problem.get_operand_types()
    return [
        {
            "pass": selected.problem.conv_kind,
            "algorithm": selected.algorithm,
            "setting": selected.setting,
            "name": kernel.name,
            "blocks": kernel.blocks,
            "threads": kernel.threads,
            "registers": kernel.registers,
            "spill_bytes": kernel.spill_bytes,
            "shared_bytes": kernel.shared_bytes,
            "occupancy": kernel.occupancy,
            "waves": kernel.count_waves(H100.sm_count),
        }
        for kernel in cross_compile.compile_kernels(selected.run, operand_types)
    ]


def _format_report(report: JsonObject) -> list[Table | str]:
    layers = [layer for layer in report["layers"] if "skipped" not in layer]
    return [
        f"Compiled for {report['device']} and not run; jax {report['jax']}, {report['dtype']}\n",
        _format_resources(layers),
        "",
        _format_memory_traffic(layers),
        *terminal.format_skipped_layers(report["layers"]),
    ]


def _format_resources(layers: list[JsonObject]) -> Table:
    numeric = ("registers", "spills", "shared KiB", "occupancy", "waves")
    table = terminal.make_table("layer", "pass", "algorithm", *numeric, "config", numeric=numeric)
    for layer in layers:
        for index, kernel in enumerate(layer["kernels"]):
            table.add_row(
                layer["name"] if index == 0 else "",
                kernel["pass"],
                kernel["algorithm"],
                str(kernel["registers"]),
                str(kernel["spill_bytes"]),
                f"{kernel['shared_bytes'] / 1024:.0f}",
                f"{kernel['occupancy']:.0%}",
                f"{kernel['waves']:.2f}",
                kernel["setting"],
            )
    return table


def _format_memory_traffic(layers: list[JsonObject]) -> Table:
    numeric = ("jconv MB", "lax MB", "minimum MB", "jconv launches", "lax launches", "roofline µs")
    table = terminal.make_table("layer", "pass", *numeric, numeric=numeric)
    for layer in layers:
        byte_counts = layer["jconv"]["bytes"], layer["lax"]["bytes"], layer["least_bytes"]
        table.add_row(
            layer["name"],
            layer["pass"],
            *(f"{byte_count / 1e6:,.1f}" for byte_count in byte_counts),
            str(layer["jconv"]["launches"]),
            str(layer["lax"]["launches"]),
            f"{layer['floor_seconds'] * 1e6:,.1f}",
        )
    return table
