"""Time training steps of whole networks and of the suite's layers in jconv, JAX and PyTorch."""

from __future__ import annotations

import argparse
import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import numpy as np

import jconv
from benchmarks.support import networks, results, torch_steps
from benchmarks.support.compilation import BoundCall, CompiledCall, compile_call, time_calls
from jconv.benchmarking import programs, workloads
from jconv.benchmarking.workloads import Workload
from jconv.cli import terminal
from jconv.cli.terminal import JsonObject

_NETWORK_BATCH = 8
_MAX_SECONDS_PER_STEP = 3


def _measure_steps(
    jax_steps: Mapping[str, CompiledCall],
    torch_steps_by_name: Mapping[str, Sequence[BoundCall]],
    untimed_names: Collection[str] = (),
) -> JsonObject:
    """Return the time, compile time and peak memory of each step, by name.

    Each entry of ``torch_steps_by_name`` counts with its fastest memory format. The JAX steps in
    ``untimed_names`` are not run.
    """
    named_calls = [
        (name, step.call) for name, step in jax_steps.items() if name not in untimed_names
    ]
    named_calls += [(name, call) for name, calls in torch_steps_by_name.items() for call in calls]
    names, calls = zip(*named_calls)
    seconds_by_name: dict[str, float] = {}
    for name, seconds in zip(names, time_calls(calls, _MAX_SECONDS_PER_STEP)):
        seconds_by_name[name] = min(seconds, seconds_by_name.get(name, seconds))
    return {
        "seconds": seconds_by_name,
        "compile_seconds": {name: step.compile_seconds for name, step in jax_steps.items()},
        "peak_bytes": {name: step.peak_bytes for name, step in jax_steps.items()},
    }


def measure_layer(workload: Workload) -> JsonObject:
    """Measure the float32 training step of ``workload``."""
    operands = programs.make_random_operands(workload, np.dtype("float32"))
    layers = {
        "jconv": programs.make_jconv_layer(workload, None),
        "fast_math": programs.make_jconv_layer(workload, None, fast_math=True),
        "stock": programs.make_lax_layer(workload),
    }
    jax_steps = {
        name: compile_call(programs.make_training_step(layer), *operands)
        for name, layer in layers.items()
    }
    measurements = _measure_steps(jax_steps, {"torch": torch_steps.make_layer_steps(workload)})
    return {"family": workload.family, **measurements}


def measure_network(name: str, run_stock_flax: bool, run_torch_compile: bool) -> JsonObject:
    """Measure a float32 SGD step of the network ``name``. Stock Flax is always compiled."""
    stock_model = networks.NETWORKS[name]()
    image_size = stock_model.image_size
    images = jax.random.normal(jax.random.key(0), (_NETWORK_BATCH, image_size, image_size, 3))
    variables = jax.jit(stock_model.init)(jax.random.key(1), images)
    # Each is a new function, since JAX would otherwise trace only the first.
    make_step = functools.partial(networks.make_training_step, stock_model)
    step_functions: dict[str, Callable[..., object]] = {
        # This is compiled first, so that its compile time includes generating the CPU kernels.
        "accelerate": jconv.accelerate(make_step()),
        "inside_grad": make_step(jconv.accelerate),
        "fast_math": jconv.accelerate(make_step(), fast_math=True),
        "stock": make_step(),
    }
    jax_steps = {key: compile_call(step, variables, images) for key, step in step_functions.items()}
    baselines = {"torch": torch_steps.make_network_steps(name, _NETWORK_BATCH, image_size)}
    if run_torch_compile:
        baselines["torch_compile"] = torch_steps.make_network_steps(
            name, _NETWORK_BATCH, image_size, compiled=True
        )
    measurements = _measure_steps(jax_steps, baselines, () if run_stock_flax else ["stock"])
    return {"batch": _NETWORK_BATCH, "image_size": image_size, **measurements}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("networks", "layers"), help="default: both")
    parser.add_argument(
        "--network", action="append", choices=networks.NETWORKS, help="default: all networks"
    )
    parser.add_argument(
        "--stock-flax", action="store_true", help="also run the networks in stock Flax (slow)"
    )
    parser.add_argument(
        "--torch-compile", action="store_true", help="also run the networks with torch.compile"
    )
    results.add_store_argument(parser)
    args = parser.parse_args(argv)
    if jax.default_backend() != "cpu":
        parser.error("this benchmark compares CPU implementations; set JAX_PLATFORMS=cpu")

    if args.only != "layers":
        rows = {}
        for name in terminal.track_progress(args.network or list(networks.NETWORKS)):
            rows[name] = measure_network(name, args.stock_flax, args.torch_compile)
            print(name, json.dumps(rows[name]), flush=True)
        if args.store:
            results.store_results("networks", {"networks": rows}, ["flax", "torch"])
    if args.only != "networks":
        rows = {}
        suite = workloads.read_workloads(workloads.SUITE_PATH, on_cpu=True)
        for workload in terminal.track_progress(suite, lambda workload: workload.name):
            rows[workload.name] = measure_layer(workload)
            print(workload.name, json.dumps(rows[workload.name]), flush=True)
        if args.store:
            results.store_results("layers", {"layers": rows}, ["torch"])


if __name__ == "__main__":
    main()
