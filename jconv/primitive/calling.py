"""The one path from a checked call to the primitive and back: dtypes, layouts and boundaries."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jconv.algorithms.candidate import canonicalize_implementation
from jconv.core import activations, arguments, dtypes, mesh_axes, padding
from jconv.core.activations import Activation, ActivationLike
from jconv.core.arguments import Shape
from jconv.core.layouts import Layout
from jconv.core.operands import Operands
from jconv.core.padding import PadModes
from jconv.core.prepared import Prepared
from jconv.core.problem import OUTPUT_TENSORS, ConvKind, Problem, Tensor
from jconv.core.shape_inference import ConvShapes
from jconv.primitive import boundaries, explicit_axes, upsampling
from jconv.primitive.definition import bind_pass


@dataclasses.dataclass(frozen=True)
class ComputeOptions:
    """The arguments of :func:`jconv.conv` that say how a pass is computed, unchecked."""

    precision: dtypes.PrecisionLike = None
    out_dtype: DTypeLike | None = None
    fast_math: bool = False
    implementation: str | None = None


@dataclasses.dataclass(frozen=True)
class Call:
    """Everything static about one call. It is hashable, so ``jax.jit`` traces each call once."""

    problem: Problem
    shapes: ConvShapes
    implementation: str | None
    returned_dtype: np.dtype
    pad_modes: PadModes
    upsample: Shape

    @property
    def reads_input_as_stored(self) -> bool:
        """Whether ``x`` is neither enlarged nor padded with anything but zeros."""
        return padding.is_zero_padding(self.pad_modes) and max(self.upsample) == 1


def run_convolution(
    conv_kind: ConvKind,
    shapes: ConvShapes,
    lhs: Array,
    rhs: Array | Prepared,
    options: ComputeOptions,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    pad_mode: str | PadModes = "constant",
    upsample: Shape | None = None,
    first_valid_tap: Array | None = None,
    memory_layout: Layout | None = None,
) -> Array:
    """One pass on arrays in the caller's layout, which ``shapes`` describes.

    Args:
        pad_mode: A mode of ``jnp.pad``, or one for each spatial axis.
        upsample: The factors by which ``x`` is enlarged. ``shapes`` describes the enlarged ``x``.
        first_valid_tap: Makes the :class:`Problem` a segmented one.
        memory_layout: The layout that the arrays were transposed from, if not ``shapes.layout``.
    """
    prepared = rhs if isinstance(rhs, Prepared) else None
    shapes, weights = unwrap_weights(shapes, rhs)
    operands = Operands(lhs, weights, first_valid_tap=first_valid_tap)
    result_tensor = OUTPUT_TENSORS[conv_kind]
    if bias is not None:
        channel_count = shapes.geometry.get_shape(result_tensor)[-1]
        operands = operands._replace(bias=check_bias(bias, channel_count))
    if residual is not None:
        result_shape = shapes.get_shape(result_tensor)
        operands = operands._replace(residual=_check_residual(residual, result_shape))
    epilogue_operands = jax.tree.leaves((operands.bias, operands.residual))
    call_dtypes = dtypes.infer_call_dtypes((lhs, weights), epilogue_operands, options.out_dtype)

    function = activations.canonicalize_activation(activation)
    can_fuse = dtypes.is_floating(call_dtypes.operands)
    fused_activation = function if isinstance(function, Activation) and can_fuse else None
    unfused_activation = None if fused_activation else function
    fast_math = arguments.check_bool("fast_math", options.fast_math)
    problem = Problem(
        conv_kind,
        shapes.geometry,
        call_dtypes.operands,
        call_dtypes.computed,
        dtypes.canonicalize_precision(options.precision),
        has_bias=bias is not None,
        has_residual=residual is not None,
        activation=fused_activation,
        is_segmented=first_valid_tap is not None,
        memory_layout=(memory_layout or shapes.layout).get_memory_layout(),
        fast_math=fast_math or bool(prepared and prepared.fast_math),
    )
    converts_last = unfused_activation is not None and options.out_dtype is not None
    returned_dtype = call_dtypes.computed if converts_last else call_dtypes.returned
    call = make_call(problem, shapes, options.implementation, returned_dtype, pad_mode, upsample)
    if prepared and call.reads_input_as_stored and prepared.has_transform_for(problem):
        problem = dataclasses.replace(call.problem, weight_transform=prepared.weight_transform)
        call = dataclasses.replace(call, problem=problem)
        operands = operands._replace(transformed_weights=prepared.transformed_weights)
    result = run_in_caller_layout(call, _run_canonical, operands)
    if unfused_activation:  # outside the jit, so that a new lambda on each call compiles nothing
        result = unfused_activation(result)
    return result.astype(call_dtypes.returned) if converts_last else result


def unwrap_weights(shapes: ConvShapes, weights: Array | Prepared) -> tuple[ConvShapes, Array]:
    """The array in ``weights``, and ``shapes`` with its layout: prepared weights are canonical."""
    if not isinstance(weights, Prepared):
        return shapes, weights
    layout = dataclasses.replace(shapes.layout, kernel_axes=tuple(range(weights.w.ndim)))
    return dataclasses.replace(shapes, layout=layout), weights.w


def make_call(
    problem: Problem,
    shapes: ConvShapes,
    implementation: str | None,
    returned_dtype: np.dtype,
    pad_mode: str | PadModes = "constant",
    upsample: Shape | None = None,
) -> Call:
    """The call of ``problem`` under the current ``jconv.sharded``. Checks ``implementation``."""
    problem = dataclasses.replace(problem, mesh_axes=mesh_axes.annotated_axes.value)
    rank = problem.geometry.rank
    pad_modes = (pad_mode,) * rank if isinstance(pad_mode, str) else pad_mode
    implementation = canonicalize_implementation(implementation)
    return Call(problem, shapes, implementation, returned_dtype, pad_modes, upsample or (1,) * rank)


def check_bias(value: ArrayLike, channel_count: int) -> Array:
    bias = arguments.check_array("bias", value)
    if bias.shape != (channel_count,):
        raise ValueError(
            f"bias has shape {bias.shape}, but the output has {channel_count} channels; "
            f"pass shape ({channel_count},), or pass other addends as residual"
        )
    return bias


def _check_residual(value: ArrayLike, result_shape: Shape) -> Array:
    residual = arguments.check_array("residual", value)
    size_pairs = zip(reversed(residual.shape), reversed(result_shape))
    has_mismatch = any(size not in (1, result_size) for size, result_size in size_pairs)
    if residual.ndim > len(result_shape) or has_mismatch:
        raise ValueError(
            f"residual has shape {residual.shape}; it must broadcast to the output's {result_shape}"
        )
    return residual


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def run_in_caller_layout(
    call: Call, run_canonical: Callable[..., Array], operands: Operands[Array], *args: Any
) -> Array:
    """``run_canonical(call, operands, *args)``, with arrays in the caller's layout."""
    problem, layout, batch_shape = call.problem, call.shapes.layout, call.shapes.batch_shape

    def convert_operand(tensor: Tensor, operand: Array) -> Array:
        if tensor == "w":
            return layout.to_canonical_weights(operand)
        if tensor in ("channel_vector", "transformed_weights"):
            return operand
        _, *size, channels = problem.get_shape(tensor)
        if tensor == "x":
            size = [enlarged // factor for enlarged, factor in zip(size, call.upsample)]
        caller_shape = layout.join_shape(batch_shape, size, channels)
        return layout.to_canonical_input(jnp.broadcast_to(operand, caller_shape))

    operands = jax.tree.map(convert_operand, problem.operand_tensors, operands)
    result = run_canonical(call, operands, *args).astype(call.returned_dtype)
    if problem.conv_kind == "filter_grad":
        return layout.from_canonical_weights(result)
    return layout.from_canonical_output(result, batch_shape)


def _run_canonical(call: Call, operands: Operands[Array]) -> Array:
    problem = call.problem
    operands = jax.tree.map(
        lambda operand, expected: operand.astype(expected.dtype),
        operands,
        problem.get_operand_types(),
    )
    if call.reads_input_as_stored:
        return bind_pass(problem, operands, call.implementation).result

    def run_pass(problem: Problem, operands: Operands[Array]) -> Array:
        if max(call.upsample) == 1:
            return boundaries.run_padded_pass(
                problem, operands, call.pad_modes, call.implementation
            )
        return upsampling.run_upsampled_pass(
            problem, operands, call.upsample, call.pad_modes, call.implementation
        )

    return explicit_axes.run_pass_on_auto_axes(run_pass, problem, operands)
