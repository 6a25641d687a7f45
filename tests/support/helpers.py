"""Random arrays, assertions and inspection functions that tests of several packages share."""

import dataclasses

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jconv
from jconv.api import explain
from jconv.core import shape_inference
from jconv.core.operands import Operands
from jconv.core.problem import CONV_KINDS, INPUT_TENSORS, Problem
from jconv.core.target import Target
from jconv.dispatch import selection
from tests.support import reference

TF32_TOLERANCE = 2e-3


def make_normal_arrays(*shapes, dtype=np.float32, seed=0):
    """A list with a standard normal NumPy array for each of ``shapes``."""
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def make_geometry(x_shape, w_shape, stride=1, padding="SAME", dilation=1, groups=1):
    """The ``Geometry`` of a channels-last convolution."""
    options = shape_inference.check_options(w_shape, stride, padding, dilation, groups)
    return shape_inference.infer_shapes(options, x_shape, w_shape).geometry


def make_case(*values, is_default, marks=()):
    """The test parameters ``values``, marked ``exhaustive`` unless ``is_default``."""
    return pytest.param(*values, marks=marks if is_default else [*marks, pytest.mark.exhaustive])


def make_seeds(default_count, total_count):
    """The seeds below ``total_count``, of which the first ``default_count`` run by default."""
    return [make_case(seed, is_default=seed < default_count) for seed in range(total_count)]


def make_covering_cases(first_values, second_values):
    """All pairs of values. By default, the fewest pairs run that contain every value."""
    cycle_length = min(len(first_values), len(second_values))
    return [
        make_case(first, second, is_default=(first_index - second_index) % cycle_length == 0)
        for first_index, first in enumerate(first_values)
        for second_index, second in enumerate(second_values)
    ]


def run_lax_conv(x, w, stride=1, padding="SAME", groups=1, dilation=1):
    """``lax.conv_general_dilated`` on channels-last arrays."""
    spatial_axes = "DHW"[2 - w.ndim :]
    dimension_numbers = (f"N{spatial_axes}C", f"{spatial_axes}IO", f"N{spatial_axes}C")
    strides, dilations = (stride,) * len(spatial_axes), (dilation,) * len(spatial_axes)
    return lax.conv_general_dilated(
        x, w, strides, padding, None, dilations, dimension_numbers, groups
    )


def assert_trees_close(actual, expected, tolerance=1e-4):
    """Each leaf has the expected shape and dtype, and a relative error within ``tolerance``."""

    def assert_leaf_close(actual, expected):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        actual, expected = (np.asarray(leaf).astype(np.complex128) for leaf in (actual, expected))
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)

    jax.tree.map(assert_leaf_close, actual, expected)


def list_passes(fn, *args):
    """The ``conv_kind`` and the algorithm of each distinct pass in ``fn(*args)``."""
    report = jconv.explain(fn, *args)
    return [(selected.problem.conv_kind, selected.algorithm) for selected in report]


def list_primitives(fn, *args):
    """The names of the primitives that ``fn(*args)`` binds, including those in inner jaxprs."""

    def collect_names(jaxpr):
        inner_names = map(collect_names, jax.extend.core.subjaxprs(jaxpr))
        return {equation.primitive.name for equation in jaxpr.eqns}.union(*inner_names)

    return collect_names(jax.make_jaxpr(lambda: fn(*args))().jaxpr)


def get_tolerance(algorithm, problem):
    """The relative error that ``algorithm`` may have on ``problem``.

    A kernel that rejects ``Precision.HIGHEST`` multiplies float32 as TF32, which JAX's default
    precision allows.
    """
    if algorithm.kernel_platform:
        exact_problem = dataclasses.replace(problem, precision=lax.Precision.HIGHEST)
        if algorithm.get_unsupported_reason(exact_problem, Target(algorithm.kernel_platform)):
            return TF32_TOLERANCE
    return reference.TOLERANCE[problem.dtype.name]


def check_passes(geometry, implementation, modify_arrays=None, conv_kinds=CONV_KINDS):
    """Each float32 pass of ``geometry`` matches the reference, and is finite where that is.

    Args:
        modify_arrays: Maps the random ``x``, ``w`` and ``dy`` to the arrays that are used.
    """
    float32 = np.dtype(np.float32)
    arrays = make_normal_arrays(*map(geometry.get_shape, "xwy"))
    arrays_by_tensor = dict(zip("xwy", modify_arrays(*arrays) if modify_arrays else arrays))
    for conv_kind in conv_kinds:
        problem = Problem(conv_kind, geometry, float32, float32)
        operands = Operands(*(arrays_by_tensor[tensor] for tensor in INPUT_TENSORS[conv_kind]))
        target = explain.get_attached_target()
        selected = selection.select_algorithm(problem, target, implementation)
        actual = jax.jit(selected.run)(operands).result
        with np.errstate(invalid="ignore"):
            expected = reference.compute_outputs(problem, operands).result
        is_finite = np.isfinite(expected)
        np.testing.assert_array_equal(np.isfinite(actual), is_finite, str(problem))
        reference.assert_close(
            jnp.where(is_finite, actual, 0), np.where(is_finite, expected, 0), problem
        )


def check_replaced(accelerated_fn, lax_fn, *args, tolerance=1e-4):
    """``accelerated_fn`` gives the results of ``lax_fn``, and contains no lax convolution."""
    assert_trees_close(accelerated_fn(*args), jax.jit(lax_fn)(*args), tolerance)
    names = list_primitives(accelerated_fn, *args)
    assert "conv_general_dilated" not in names
    assert any(name.startswith("jconv") for name in names)
