"""Time 8-bit layers in jconv and in each of LiteRT's kernel sets, on the suite's 2-D layers."""

from __future__ import annotations

import argparse
import functools
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jconv
from benchmarks.support import litert, results
from benchmarks.support.compilation import time_calls
from jconv.benchmarking import workloads
from jconv.cli import terminal
from jconv.core.geometry import Geometry


def time_layer(geometry: Geometry, dtype: str) -> dict[str, float]:
    """Return the seconds of jconv and of each LiteRT kernel set, all with prepared weights."""
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    x = rng.integers(limits.min + 1, limits.max, geometry.get_shape("x")).astype(dtype)
    w = rng.integers(limits.min + 1, limits.max, geometry.get_shape("w")).astype(dtype)
    out_channels = w.shape[-1]
    bias = rng.integers(-999, 999, out_channels, np.int32)
    midpoint = (limits.max + limits.min + 1) // 2
    weight_scale = 0.01 / np.sqrt(w.size / out_channels)
    if dtype == "int8":
        w_quant = jconv.Quant(weight_scale * rng.uniform(0.5, 1, out_channels))
    else:
        w_quant = jconv.Quant(weight_scale, midpoint + 7)
    conv_options: dict[str, Any] = {
        "stride": geometry.stride,
        "dilation": geometry.dilation,
        "groups": geometry.groups,
        "padding": "SAME" if np.any(geometry.pads) else "VALID",
    }
    options: dict[str, Any] = {
        **conv_options,
        "x_quant": jconv.Quant(0.05, midpoint - 3),
        "w_quant": w_quant,
        "y_quant": jconv.Quant(0.04, midpoint - 20),
        "activation": "relu",
    }

    layer = jax.jit(functools.partial(jconv.quantized_conv, **options))
    operands = jax.device_put((x, jconv.prepare(w, x.shape, **conv_options), bias))
    model = litert.build_layer_model(x, w, bias, **options)
    interpreters = {
        name: litert.run_model(model, x, name, os.cpu_count() or 1) for name in litert.KERNEL_SETS
    }
    np.testing.assert_array_equal(layer(*operands), litert.get_output(interpreters["reference"]))
    calls = {"jconv": functools.partial(layer, *operands)}
    calls |= {name: interpreter.invoke for name, interpreter in interpreters.items()}
    return dict(zip(calls, time_calls(list(calls.values()), max_seconds_per_call=0.2)))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--table", type=Path, default=workloads.SUITE_PATH, help="default: the suite"
    )
    parser.add_argument("--batch", type=int, default=1, help="default: 1")
    parser.add_argument("--dtype", choices=("int8", "uint8"), default="int8", help="default: int8")
    results.add_store_argument(parser)
    args = parser.parse_args(argv)
    layers = [
        workload
        for workload in workloads.read_workloads(args.table, True, {"cpu_batch": str(args.batch)})
        if workload.geometry.rank == 2 and not workload.transposed
    ]

    columns = ["jconv ms", *(f"× {name}" for name in litert.KERNEL_SETS)]
    table, rows = terminal.make_table("layer", *columns, numeric=columns), {}
    for workload in terminal.track_progress(layers, lambda workload: workload.name):
        seconds = rows[workload.name] = time_layer(workload.geometry, args.dtype)
        speedups = [f"{seconds[name] / seconds['jconv']:.2f}" for name in litert.KERNEL_SETS]
        table.add_row(workload.name, f"{seconds['jconv'] * 1e3:.3f}", *speedups)
    means = {
        name: statistics.geometric_mean(row[name] / row["jconv"] for row in rows.values())
        for name in litert.KERNEL_SETS
    }
    table.add_row("geometric mean", "", *(f"{mean:.2f}" for mean in means.values()))
    terminal.print_sections(f"jax {jax.__version__}, {args.dtype}, batch {args.batch}\n", table)
    if args.store:
        summary = {"dtype": args.dtype, "batch": args.batch, "geometric_mean_speedup": means}
        results.store_results("litert", summary | {"seconds": rows}, ["ai-edge-litert"])


if __name__ == "__main__":
    main()
