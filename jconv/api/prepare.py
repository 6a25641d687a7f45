"""``prepare``: precomputes whatever a convolution needs from constant weights alone."""

from __future__ import annotations

import dataclasses
import functools

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jconv import algorithms
from jconv.algorithms.candidate import canonicalize_implementation
from jconv.api import explain
from jconv.core import arguments, dtypes, shape_inference
from jconv.core.arguments import Ints
from jconv.core.dtypes import PrecisionLike
from jconv.core.layouts import Layout
from jconv.core.padding import Padding
from jconv.core.prepared import Prepared
from jconv.core.problem import Problem, WeightTransformInfo
from jconv.dispatch.heuristics import select_weight_transform
from jconv.quantization import zero_point


def prepare(
    w: ArrayLike,
    input_shape: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = "SAME",
    dilation: Ints = 1,
    groups: int = 1,
    layout: str | None = None,
    kernel_layout: str | None = None,
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    fast_math: bool = False,
    implementation: str | None = None,
) -> Prepared:
    """Constant weights for :func:`conv` or :func:`quantized_conv`, which need the same options.

    What depends on ``w`` alone is done here: its layout, its sums for a zero point, the packing of
    int8 weights for a CPU, and with ``fast_math`` the Fourier transform of a large kernel.
    ``fast_math`` then holds for every call with these weights. Other sizes, dtypes and devices get
    the same result, without the gain.
    """
    weights = arguments.check_array("w", w)
    x_shape = arguments.check_int_sequence("input_shape", input_shape)
    options = shape_inference.check_options(
        weights.shape, stride, padding, dilation, groups, layout, kernel_layout
    )
    shapes = shape_inference.infer_shapes(options, x_shape, weights.shape, input_name="input_shape")
    call_dtypes = dtypes.infer_call_dtypes([weights], [], out_dtype)
    problem = Problem(
        "forward",
        shapes.geometry,
        call_dtypes.operands,
        call_dtypes.computed,
        dtypes.canonicalize_precision(precision),
        fast_math=arguments.check_bool("fast_math", fast_math),
    )
    implementation = canonicalize_implementation(implementation)
    if weights.dtype == np.int8:  # the pass of quantized_conv
        problem = dataclasses.replace(
            problem,
            dtype=weights.dtype,
            out_dtype=np.dtype(np.int32),
            precision=lax.Precision.DEFAULT,
        )
    transform = select_weight_transform(problem, explain.get_attached_target(), implementation)
    weights, weight_sums, transformed = _precompute(options.layout, problem, transform, weights)
    if transform:
        types = tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in transformed)
        transform = dataclasses.replace(transform, types=types)
    requested = algorithms.ALGORITHMS.get(implementation or "")
    fast_math = problem.fast_math or bool(requested and requested.requires_fast_math)
    return Prepared(weights, weight_sums, transformed, options, fast_math, transform)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _precompute(
    layout: Layout, problem: Problem, transform: WeightTransformInfo | None, w: Array
) -> tuple[Array, Array | None, tuple[Array, ...]]:
    """``w`` in the canonical layout, its sums if it is quantized, and its ``transform``."""
    w, weight_sums = layout.to_canonical_weights(w), None
    if w.dtype.name in ("int8", "uint8"):
        weight_sums = zero_point.compute_weight_sums(w)
    if transform is None:
        return w, weight_sums, ()
    transform_weights = algorithms.ALGORITHMS[transform.algorithm].transform_weights
    assert transform_weights is not None
    constant = lax.stop_gradient(w).astype(problem.accumulator_dtype)
    return w, weight_sums, tuple(transform_weights(problem, constant))
