"""Passes whose padding holds values of the input, in terms of passes with zero padding.

The general form pads a copy of ``x``. For a large forward pass on a CPU that copy costs about as
much as the pass, so the pass reads ``x`` in place with zero padding, and the thin strips of outputs
that read the padding are then computed again and overwritten. Each output is one direct sum.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import mlir

from jconv.core import epilogue, jax_internals, padding
from jconv.core.geometry import Geometry, replace_entry
from jconv.core.operands import Operands
from jconv.core.padding import PadModes, Pads
from jconv.core.problem import Problem
from jconv.primitive import composite
from jconv.primitive.definition import bind_pass

# Limits within which recomputing the strips costs less than the padded copy.
_MIN_INPUT_ELEMENTS = 1 << 17
_MAX_STRIP_FRACTION = 1 / 4  # of the outputs
_MAX_STRIP_FLOPS_PER_INPUT = 32


def run_padded_pass(
    problem: Problem, operands: Operands[Array], modes: PadModes, implementation: str | None
) -> Array:
    """The result of ``problem`` when the spatial axes of ``x`` are padded by ``modes``."""
    modes = drop_unused_modes(problem.geometry.pads, modes)
    if padding.is_zero_padding(modes):
        return bind_pass(problem, operands, implementation).result
    if problem.conv_kind == "input_grad":
        return _run_input_grad(problem, operands, modes, implementation)
    is_candidate = problem.conv_kind == "forward" and _has_thin_strips(problem.geometry, modes)
    run_pass = padded_conv_p.bind if is_candidate else _run_on_padded_copy
    leaves = jax.tree.leaves(operands)
    return run_pass(*leaves, problem=problem, modes=modes, implementation=implementation)[0]


def drop_unused_modes(pads: Pads, modes: PadModes) -> PadModes:
    """``modes`` with ``"constant"`` for each axis to which ``pads`` adds nothing."""
    added_pads = padding.clamp_negative_pads(pads)
    return tuple("constant" if pair == (0, 0) else mode for pair, mode in zip(added_pads, modes))


def apply_in_memory_order(
    function: Callable[..., Array], problem: Problem, *images: Array
) -> Array:
    """``function(first_spatial_axis, *images)``, with ``images`` in the caller's layout.

    The transposes cancel those around the pass, so a channels-first array is never reordered.
    """
    if not (problem.memory_layout and problem.memory_layout.channels_first):
        return function(1, *images)
    return jnp.moveaxis(function(2, *(jnp.moveaxis(image, -1, 1) for image in images)), 1, -1)


def pad_input(problem: Problem, x: Array, pads: Pads, modes: PadModes) -> Array:
    """The input ``x`` of ``problem``, with its spatial axes padded by ``pads`` and ``modes``."""

    def pad_axes(first_axis: int, array: Array) -> Array:
        for axis, (pair, mode) in enumerate(zip(pads, modes), first_axis):
            if pair != (0, 0):
                array = jnp.pad(array, replace_entry(((0, 0),) * array.ndim, axis, pair), mode)
        return array

    return apply_in_memory_order(pad_axes, problem, x)


def _split_pads(problem: Problem, modes: PadModes) -> tuple[Pads, Problem]:
    """The pads that ``modes`` fill with values of ``x``, and the pass on the ``x`` padded so."""
    geometry = problem.geometry
    copied_pads = tuple(
        (0, 0) if mode == "constant" else pair
        for pair, mode in zip(padding.clamp_negative_pads(geometry.pads), modes)
    )
    remaining_pads = tuple(
        (before - copied_before, after - copied_after)
        for (before, after), (copied_before, copied_after) in zip(geometry.pads, copied_pads)
    )
    input_size = tuple(size + sum(pair) for size, pair in zip(geometry.input_size, copied_pads))
    return copied_pads, problem.replace_geometry(input_size=input_size, pads=remaining_pads)


def _run_on_padded_copy(
    *arrays: Array, problem: Problem, modes: PadModes, implementation: str | None
) -> list[Array]:
    """A forward pass or a filter gradient, whose flat operands are ``arrays``."""
    operands = problem.unflatten_operands(arrays)
    pads, padded_problem = _split_pads(problem, modes)
    operands = operands._replace(lhs=pad_input(problem, operands.lhs, pads, modes))
    return [bind_pass(padded_problem, operands, implementation).result]


def _run_input_grad(
    problem: Problem, operands: Operands[Array], modes: PadModes, implementation: str | None
) -> Array:
    """The gradient of the padded input, with its padding added to the positions that it copies."""
    pads, padded_problem = _split_pads(problem.strip_epilogue(), modes)
    padded_problem = dataclasses.replace(padded_problem, out_dtype=problem.accumulator_dtype)
    padded_grad = bind_pass(padded_problem, operands.strip_epilogue(), implementation).result
    input_type = jax.typeof(padded_grad).update(shape=problem.get_shape("x"))
    pad_by_modes = functools.partial(pad_input, problem, pads=pads, modes=modes)
    (input_grad,) = jax.linear_transpose(pad_by_modes, input_type)(padded_grad)
    return epilogue.apply_epilogue(problem, input_grad, operands).result


def _generate_strips(geometry: Geometry, modes: PadModes) -> Iterator[tuple[int, range]]:
    """Yields a spatial axis and a range of outputs along it, for each padding that is not zeros."""
    for axis, mode in enumerate(modes):
        (before, _), stride = geometry.pads[axis], geometry.stride[axis]
        outputs = range(geometry.output_size[axis])
        last_inner_start = before + geometry.input_size[axis] - geometry.dilated_kernel_size[axis]
        leading_count = max(-(-before // stride), 0)
        first_trailing = max(last_inner_start // stride + 1, leading_count)
        for strip in (outputs[:leading_count], outputs[first_trailing:]):
            if strip and mode != "constant":
                yield axis, strip


def _has_thin_strips(geometry: Geometry, modes: PadModes) -> bool:
    """Whether recomputing the outputs that read the padding costs less than a padded copy."""
    if geometry.is_symbolic or geometry.is_empty:
        return False
    input_count = math.prod(geometry.get_shape("x"))
    fraction = sum(
        len(strip) / geometry.output_size[axis] for axis, strip in _generate_strips(geometry, modes)
    )
    return (
        input_count >= _MIN_INPUT_ELEMENTS
        and fraction <= _MAX_STRIP_FRACTION
        and fraction * geometry.flops <= _MAX_STRIP_FLOPS_PER_INPUT * input_count
    )


def _run_with_strips(
    *arrays: Array, problem: Problem, modes: PadModes, implementation: str | None
) -> list[Array]:
    """A forward pass, whose flat operands are ``arrays``, without a padded copy of ``x``."""

    def overwrite_strip(axis: int, start: int, first_axis: int, y: Array, values: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(y, values, start, first_axis + axis)

    operands = problem.unflatten_operands(arrays)
    y = bind_pass(problem, operands, implementation).result
    for axis, strip in _generate_strips(problem.geometry, modes):
        values = _compute_strip(problem, operands, modes, implementation, axis, strip)
        overwrite = functools.partial(overwrite_strip, axis, strip.start)
        y = apply_in_memory_order(overwrite, problem, y, values)
    return [y]


def _compute_strip(
    problem: Problem,
    operands: Operands[Array],
    modes: PadModes,
    implementation: str | None,
    axis: int,
    strip: range,
) -> Array:
    """The outputs ``strip`` along the spatial ``axis`` of the forward pass ``problem``."""
    geometry = problem.geometry
    added_pads = padding.clamp_negative_pads(geometry.pads)[axis]
    source_indices = padding.get_source_indices(geometry.input_size[axis], added_pads, modes[axis])
    start = strip.start * geometry.stride[axis] + added_pads[0] - geometry.pads[axis][0]
    size = (len(strip) - 1) * geometry.stride[axis] + geometry.dilated_kernel_size[axis]

    def gather_inputs(first_axis: int, x: Array) -> Array:
        indices = source_indices[start : start + size]
        return jnp.take(x, indices, first_axis + axis, mode="clip")

    # The thin axis goes first, since a kernel may vectorize the last one.
    def move_first[T](values: tuple[T, ...]) -> tuple[T, ...]:
        return (values[axis], *values[:axis], *values[axis + 1 :])

    strip_problem = problem.replace_geometry(
        input_size=move_first(replace_entry(geometry.input_size, axis, size)),
        pads=move_first(replace_entry(geometry.pads, axis, (0, 0))),
        kernel_size=move_first(geometry.kernel_size),
        stride=move_first(geometry.stride),
        dilation=move_first(geometry.dilation),
    )
    operands = operands._replace(
        lhs=jnp.moveaxis(apply_in_memory_order(gather_inputs, problem, operands.lhs), axis + 1, 1),
        rhs=jnp.moveaxis(operands.rhs, axis, 0),
    )
    if operands.residual is not None:
        residual = lax.slice_in_dim(operands.residual, strip.start, strip.stop, axis=axis + 1)
        operands = operands._replace(residual=jnp.moveaxis(residual, axis + 1, 1))
    (values,) = _run_on_padded_copy(
        *jax.tree.leaves(operands),
        problem=strip_problem, modes=move_first(modes), implementation=implementation,
    )  # fmt: skip
    return jnp.moveaxis(values, 1, axis + 1)


def _lower_for_cpu(ctx: Any, *values: Any, **params: Any) -> Any:
    """Strips on one device. On a mesh, their slices and updates would add communication."""
    is_unsharded = jax_internals.get_jit_device_count(ctx) == 1
    decompose = _run_with_strips if is_unsharded else _run_on_padded_copy
    return composite.lower_decomposition(decompose, ctx, *values, **params)


# Transformations see the padded copy, whose gradient has no products with overwritten outputs.
padded_conv_p = composite.define_composite("jconv_padded", _run_on_padded_copy)
mlir.register_lowering(padded_conv_p, _lower_for_cpu, platform="cpu")
