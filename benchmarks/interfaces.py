"""Speed-ups over stock JAX and Flax for each feature and interface, from eager calls to scan."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.support import results
from benchmarks.support.compilation import compile_call, time_calls
from benchmarks.support.interface_pairs import ApplyFunction, InterfacePair, generate_pairs
from jconv.cli import terminal
from jconv.cli.terminal import JsonObject

# Each layer's input shape, kernel size and groups.
LAYERS = {
    "tiny 3×3": ((2, 8, 8, 4), 3, 1),
    "dense 3×3": ((4, 36, 36, 96), 3, 1),
    "1×1": ((4, 36, 36, 96), 1, 1),
    "depthwise 5×5": ((4, 36, 36, 80), 5, 80),
}


def _make_step(layer: ApplyFunction) -> ApplyFunction:
    return jax.grad(lambda params, x: jnp.sum(jax.nn.relu(layer(params, x)) ** 2), (0, 1))


def _make_per_example_step(layer: ApplyFunction) -> ApplyFunction:
    return jax.jit(jax.vmap(lambda params, x: _make_step(layer)(params, x[None]), (None, 0)))


def _make_scanned_step(layer: ApplyFunction) -> ApplyFunction:
    def apply_twice(params: object, x: jax.Array) -> jax.Array:
        return lax.scan(lambda x, _: (layer(params, x), None), x, length=2)[0]

    return jax.jit(_make_step(apply_twice))


def _make_sharded_step(layer: ApplyFunction) -> ApplyFunction:
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.jit(_make_step(layer), in_shardings=(None, jax.NamedSharding(mesh, jax.P("batch"))))


TRANSFORMS: dict[str, Callable[[ApplyFunction], ApplyFunction]] = {
    "eager": lambda layer: layer,
    "jit": jax.jit,
    "eager step": _make_step,
    "jit step": lambda layer: jax.jit(_make_step(layer)),
    "per-example step": _make_per_example_step,
    "scan step": _make_scanned_step,
    "sharded step": _make_sharded_step,
}


def measure_pair(pair: InterfacePair) -> JsonObject:
    """Return ``pair``'s speed-up under each transform, and the cost of compiling both layers."""
    layers = {"jconv": pair.jconv_layer, "stock": pair.stock_layer}
    row: JsonObject = {"speedup": {}, "compile_seconds": {}, "peak_bytes": {}}
    for name, (params, layer) in layers.items():
        jax.clear_caches()
        compiled = compile_call(_make_step(layer) if pair.is_trainable else layer, params, pair.x)
        row["compile_seconds"][name] = compiled.compile_seconds
        row["peak_bytes"][name] = compiled.peak_bytes
    for name, transform in TRANSFORMS.items():
        if pair.is_trainable or not name.endswith("step"):
            calls = [
                functools.partial(transform(layer), params, pair.x)
                for params, layer in layers.values()
            ]
            jconv_seconds, stock_seconds = time_calls(calls, max_seconds_per_call=0.5)
            row["speedup"][name] = stock_seconds / jconv_seconds
    return row


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    results.add_store_argument(parser)
    args = parser.parse_args(argv)
    jax.config.update("jax_num_cpu_devices", 2)
    numeric = [*TRANSFORMS, "compile s", "peak kB"]
    table, rows = terminal.make_table("layer", "interface", *numeric, numeric=numeric), []
    for layer_name in terminal.track_progress(list(LAYERS)):
        shape, kernel_size, groups = LAYERS[layer_name]
        x = jax.random.normal(jax.random.key(1), shape)
        for pair in generate_pairs(x, kernel_size, groups):
            row = measure_pair(pair)
            rows.append({"layer": layer_name, "interface": pair.name, **row})
            speedups = {name: f"{speedup:.2f}×" for name, speedup in row["speedup"].items()}
            table.add_row(
                layer_name,
                pair.name,
                *(speedups.get(name, "") for name in TRANSFORMS),
                " / ".join(f"{seconds:.2f}" for seconds in row["compile_seconds"].values()),
                " / ".join(f"{size / 1e3:.0f}" for size in row["peak_bytes"].values()),
            )
    heading = f"jax {jax.__version__}, {results.describe_machine()}; costs are jconv / stock\n"
    terminal.print_sections(heading, table)
    if args.store:
        results.store_results("interfaces", {"pairs": rows}, ["flax"])


if __name__ == "__main__":
    main()
