"""A training step's speed in other layouts, dtypes, loops and maps, against the baseline step."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.support import results
from benchmarks.support.compilation import compile_call, time_calls
from jconv.benchmarking import programs, workloads
from jconv.benchmarking.workloads import Workload
from jconv.cli import terminal

Array = jax.Array


class StepVariant(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Array]
    step_count: int = 1  # the number of baseline steps that do the same arithmetic


def _make_step(
    workload: Workload, dtype: str = "float32", batch_multiplier: int = 1, layout: str | None = None
) -> StepVariant:
    """Return the training step of ``workload``. With the defaults it is the baseline."""
    workload = workload.replace_batch(workload.geometry.batch * batch_multiplier)
    layer = functools.partial(programs.make_jconv_layer(workload, None), layout=layout)
    operands = programs.make_random_operands(workload, jnp.dtype(dtype))
    return StepVariant(programs.make_training_step(layer), operands, batch_multiplier)


def _make_channels_first_step(workload: Workload) -> StepVariant:
    step, (x, w, bias, dy), _ = _make_step(workload, layout="channels_first")
    x, dy = jnp.moveaxis(x, -1, 1), jnp.moveaxis(dy, -1, 1)
    return StepVariant(step, [x, jnp.moveaxis(w, (-1, -2), (0, 1)), bias, dy])


def _make_scanned_step(workload: Workload) -> StepVariant:
    """Return two steps in ``scan``, which is also what ``fori_loop`` becomes."""
    step, operands, _ = _make_step(workload)

    def run_loop(x: Array, w: Array, bias: Array, dy: Array) -> tuple[Array, ...]:
        def run_iteration(carry: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], None]:
            _y, _dx, dw, _dbias = carry
            return step(x, w + 1e-9 * dw, bias, dy), None  # dw prevents hoisting from the loop

        initial_carry = tuple(map(jnp.zeros_like, (dy, x, w, bias)))
        return lax.scan(run_iteration, initial_carry, length=2)[0]

    return StepVariant(run_loop, operands, step_count=2)


def _make_vmap_inputs_step(workload: Workload) -> StepVariant:
    layer = programs.make_jconv_layer(workload, None)

    def apply_mapped_layer(x: Array, w: Array, bias: Array, **options: Any) -> Array:
        return jax.vmap(lambda example: layer(example, w, bias, **options))(x)

    step = programs.make_training_step(apply_mapped_layer)
    return StepVariant(step, _make_step(workload).arguments)


def _make_vmap_weights_step(workload: Workload) -> StepVariant:
    step, (x, *mapped_operands), _ = _make_step(workload)
    stacked = [jnp.stack([operand, -operand]) for operand in mapped_operands]
    return StepVariant(jax.vmap(step, (None, 0, 0, 0)), [x, *stacked], step_count=2)


def _make_per_example_step(workload: Workload) -> StepVariant:
    step, operands, _ = _make_step(workload)
    return StepVariant(jax.vmap(step, (0, None, None, 0)), operands)


VARIANTS: dict[str, Callable[[Workload], StepVariant]] = {
    "NCHW": _make_channels_first_step,
    "bfloat16": functools.partial(_make_step, dtype="bfloat16"),
    "float64": functools.partial(_make_step, dtype="float64"),
    "scan": _make_scanned_step,
    "vmap inputs": _make_vmap_inputs_step,
    "vmap weights": _make_vmap_weights_step,
    "per example": _make_per_example_step,
    "10× batch": functools.partial(_make_step, batch_multiplier=10),
}


def measure_time_ratios(workload: Workload) -> dict[str, float]:
    """Return each variant's time per step of ``workload``, divided by the baseline's."""
    baseline = _make_step(workload)
    baseline_call = compile_call(baseline.function, *baseline.arguments).call
    time_ratios = {}
    for name, make_variant in VARIANTS.items():
        with jax.enable_x64(name == "float64"):
            variant = make_variant(workload)
            call = compile_call(variant.function, *variant.arguments).call
            baseline_seconds, seconds = time_calls([baseline_call, call])
        time_ratios[name] = seconds / variant.step_count / baseline_seconds
    return time_ratios


def main(argv: Sequence[str] | None = None) -> None:
    suite = {
        workload.name: workload
        for workload in workloads.read_workloads(workloads.SUITE_PATH, on_cpu=True)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="a layer; default: the first of each family"
    )
    results.add_store_argument(parser)
    args = parser.parse_args(argv)
    if unknown_names := set(args.names) - set(suite):
        parser.error(f"the suite has no layer {', '.join(sorted(unknown_names))}")
    first_name_by_family: dict[str, str] = {}
    for workload in suite.values():
        first_name_by_family.setdefault(workload.family, workload.name)

    table, rows = terminal.make_table("layer", *VARIANTS, numeric=list(VARIANTS)), {}
    for name in terminal.track_progress(args.names or list(first_name_by_family.values())):
        rows[name] = measure_time_ratios(suite[name])
        table.add_row(name, *(f"{1 / time_ratio:.2f}" for time_ratio in rows[name].values()))
    terminal.print_sections(f"Speed relative to the baseline step; jax {jax.__version__}\n", table)
    if args.store:
        results.store_results("layouts_and_dtypes", {"time_ratios": rows})


if __name__ == "__main__":
    main()
