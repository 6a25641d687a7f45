"""The time and numerical error of one layer in jconv, against lax."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jconv.autotuning import autotuner
from jconv.autotuning.roofline import Roofline
from jconv.autotuning.timing import Timer
from jconv.benchmarking import programs
from jconv.benchmarking.workloads import Workload
from jconv.core import dtypes
from jconv.dispatch.report import record_selections

Array = jax.Array

# Outputs below this are close enough to ReLU's threshold for rounding to flip the derivative.
_RELU_MARGIN = 0.05

# The limits of a batch sample on a CPU: its largest activation tensor, and its forward pass.
_MAX_SAMPLE_BYTES = 40e6
_MAX_SAMPLE_FLOPS = 20e9
_ACCELERATOR_SAMPLE_MULTIPLIER = 16
# On a CPU, a step whose activation tensors are no larger than this incurs no page faults.
_PAGE_FAULT_THRESHOLD_BYTES = 10e6


@dataclasses.dataclass(frozen=True)
class PassComparison:
    """One pass or training step in jconv and in lax. The field names are JSON keys."""

    algorithms: tuple[str, ...]
    jconv_seconds: float
    lax_seconds: float
    error: float  # the largest ‖jconv − lax‖ / ‖lax‖ among the outputs
    roofline_share: float  # the roofline bound divided by jconv_seconds

    @property
    def speedup(self) -> float:
        return self.lax_seconds / self.jconv_seconds

    def scale_times(self, factor: float) -> PassComparison:
        """Return a copy with both times multiplied by ``factor``."""
        return dataclasses.replace(
            self, jconv_seconds=factor * self.jconv_seconds, lax_seconds=factor * self.lax_seconds
        )


def get_sample_batch(workload: Workload, dtype: np.dtype, on_cpu: bool) -> int:
    """Return the batch size from which ``jconv bench --sample`` estimates ``workload``'s time.

    It is at most half the batch, unless half would avoid page faults that the whole batch incurs.
    """
    geometry = workload.geometry
    tensor_bytes = dtype.itemsize * max(math.prod(geometry.get_shape(tensor)) for tensor in "xy")
    fraction = min(_MAX_SAMPLE_BYTES / tensor_bytes, _MAX_SAMPLE_FLOPS / geometry.flops)
    if not on_cpu:
        fraction *= _ACCELERATOR_SAMPLE_MULTIPLIER
    has_page_faults = on_cpu and tensor_bytes > _PAGE_FAULT_THRESHOLD_BYTES
    return math.ceil(geometry.batch * min(fraction, 1 if has_page_faults else 0.5))


def make_operands(workload: Workload, dtype: np.dtype) -> list[Array]:
    """Return a random input, weights, bias and output gradient for comparing ``workload``.

    The output gradient is zero near ReLU's threshold. A rounding difference there would flip the
    derivative, and that error would hide real ones.
    """
    geometry, layer = workload.geometry, programs.make_jconv_layer(workload, None)
    x, w, bias, dy = programs.make_random_operands(workload, dtype)
    w = w / math.sqrt(geometry.tap_count * geometry.group_in_channels)

    @jax.jit
    def mask_output_grad(x: Array, w: Array, bias: Array, dy: Array) -> Array:
        return jnp.where(abs(layer(x, w, bias)) < _RELU_MARGIN, 0, dy)

    with autotuner.pause_autotuning():
        return [x, w, bias, mask_output_grad(x, w, bias, dy)]


def compare_pass(
    pass_name: str,
    workload: Workload,
    operands: list[Array],
    *,
    implementation: str | None,
    fast_math: bool,
    timer: Timer,
    roofline: Roofline,
) -> PassComparison:
    """Run ``pass_name`` of ``workload`` in jconv and in lax on the result of `make_operands`.

    ``implementation`` and ``fast_math`` are passed to :func:`jconv.conv`.
    """
    layer = programs.make_jconv_layer(workload, implementation, fast_math)
    jconv_function, arguments = programs.make_program(pass_name, layer, *operands)
    lax_function, _ = programs.make_program(pass_name, programs.make_lax_layer(workload), *operands)
    with record_selections() as selections:
        jconv_lowered = jax.jit(jconv_function).lower(*arguments)
    jconv_compiled = jconv_lowered.compile()
    lax_compiled = jax.jit(lax_function).lower(*arguments).compile()

    errors = jax.tree.map(
        compute_relative_error, jconv_compiled(*arguments), lax_compiled(*arguments)
    )
    jconv_seconds, lax_seconds = timer.benchmark_interleaved(
        [jconv_compiled, lax_compiled], *arguments
    )
    cost = programs.get_minimum_cost(pass_name, workload, operands[0].dtype)
    return PassComparison(
        algorithms=tuple(dict.fromkeys(selected.algorithm for selected in selections)),
        jconv_seconds=jconv_seconds,
        lax_seconds=lax_seconds,
        error=float(np.max(jax.tree.leaves(errors))),
        roofline_share=roofline.get_minimum_seconds(cost) / jconv_seconds,
    )


@jax.jit
def compute_relative_error(actual: Array, expected: Array) -> Array:
    """Return ‖actual − expected‖ / ‖expected‖."""
    actual = actual.astype(dtypes.get_accumulator_dtype(actual.dtype))
    expected = expected.astype(dtypes.get_accumulator_dtype(expected.dtype))
    expected_norm = jnp.maximum(jnp.linalg.vector_norm(expected), 1e-30)
    return jnp.linalg.vector_norm(actual - expected) / expected_norm
