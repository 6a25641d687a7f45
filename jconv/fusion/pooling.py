"""Replaces max pooling and its gradient, which XLA runs slowly on a CPU, by generated kernels."""

from __future__ import annotations

import dataclasses
import math

from jax import Array, lax
from jax.extend.core import JaxprEqn

from jconv.core.arguments import Shape
from jconv.cpu_kernels import pooling
from jconv.cpu_kernels.pooling import PoolAxis, PoolProblem
from jconv.cpu_kernels.programs.program import DTYPE
from jconv.cpu_kernels.runtime import calling, registry
from jconv.fusion import kernel_calls, operations
from jconv.fusion.jaxprs import Atom

_MIN_CHANNEL_COUNT = 4


@dataclasses.dataclass(frozen=True)
class _PoolCall:
    problem: PoolProblem
    result_shape: Shape

    def run(self, *arrays: Array) -> list[Array]:
        kernel = pooling.generate_kernel(self.problem, registry.get_host_machine())
        shapes = [*(array.shape for array in arrays), self.result_shape]
        types = {
            name: calling.BufferType(shape, DTYPE, tuple(range(len(shape))))
            for name, shape in zip(kernel.buffer_dtypes, shapes)
        }
        return list(calling.call_kernel(kernel, types, dict(zip(types, arrays))).values())


def replace_max_pool(eqn: JaxprEqn) -> JaxprEqn:
    """``eqn``, as a kernel call if it pools the spatial axes of a channels-last array."""
    is_gradient = (
        eqn.primitive is lax.select_and_scatter_add_p and eqn.params["select_prim"] is lax.ge_p
    )
    if not (is_gradient or eqn.primitive is lax.reduce_window_max_p):
        return eqn
    x: Atom = eqn.invars[-1]
    y: Atom = eqn.invars[0] if is_gradient else eqn.outvars[0]
    params = eqn.params
    dilations = (*params.get("base_dilation", ()), *params.get("window_dilation", ()))
    if (
        x.aval.dtype != DTYPE
        or x.aval.ndim < 3
        or not operations.is_large(x)
        or set(dilations) - {1}
    ):
        return eqn
    windows, leading_pads = params["window_dimensions"], [before for before, _ in params["padding"]]
    sizes = zip(x.aval.shape, y.aval.shape, windows, params["window_strides"], leading_pads)
    batch_axis, *axes, channel_axis = (PoolAxis(*map(int, each)) for each in sizes)
    is_supported = (
        all(
            axis == PoolAxis(axis.input_size, axis.input_size, 1, 1, 0)
            for axis in (batch_axis, channel_axis)
        )
        and all(map(_has_input_in_every_window, axes))
        and channel_axis.input_size >= _MIN_CHANNEL_COUNT
        and math.prod(windows) <= pooling.MAX_WINDOW_SIZE
    )
    if not is_supported:
        return eqn
    problem = PoolProblem(batch_axis.input_size, tuple(axes), channel_axis.input_size, is_gradient)
    call = _PoolCall(problem, (x if is_gradient else y).aval.shape)
    return kernel_calls.replace_with_call(eqn, call, eqn.invars, eqn.outvars)


def _has_input_in_every_window(axis: PoolAxis) -> bool:
    last_start = (axis.output_size - 1) * axis.stride - axis.padding
    return axis.output_size > 0 and axis.padding < axis.window and last_start < axis.input_size
