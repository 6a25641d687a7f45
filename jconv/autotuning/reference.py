"""The inputs, the reference results and the comparison for a pass or a fused backward pass."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.stages import Lowered

from jconv import algorithms
from jconv.algorithms.candidate import Candidate
from jconv.autotuning import random_problems
from jconv.core.backward import BackwardProblem
from jconv.core.operands import Operands, Outputs
from jconv.core.problem import Problem, Tensor
from jconv.core.target import Target

# The largest error for each dtype, relative to the largest result. Operands are rounded to
# bfloat16, so that TF32 products are exact; only the rounding of sums and of the result remains.
TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 5e-4, "int8": 0, "int16": 0}

# The inputs of a Problem are its Operands; of a BackwardProblem, (saved values, output gradient).
type Computation = Problem | BackwardProblem
type PyTree = Any


def get_layer(computation: Computation) -> Problem:
    """The pass that has the geometry and the dtype of ``computation``."""
    return computation if isinstance(computation, Problem) else computation.layer


def get_input_types(computation: Computation) -> PyTree:
    """The shape and dtype of each input of ``computation``."""
    if isinstance(computation, Problem):
        return computation.get_operand_types()
    tensors = computation.saved_tensors, computation.layer.result_tensor
    return jax.tree.map(functools.partial(_make_backward_type, computation.layer), tensors)


def _get_output_types(computation: Computation) -> PyTree:
    if isinstance(computation, Problem):
        return computation.get_output_types()
    make_type = functools.partial(_make_backward_type, computation.layer)
    return jax.tree.map(make_type, computation.gradient_tensors)


def _make_backward_type(layer: Problem, tensor: Tensor) -> jax.ShapeDtypeStruct:
    fixed_dtypes = {"channel_vector": layer.accumulator_dtype, "first_valid_tap": np.int32}
    return jax.ShapeDtypeStruct(layer.get_shape(tensor), fixed_dtypes.get(tensor, layer.dtype))


def generate_inputs(computation: Computation) -> PyTree:
    """Random inputs on the default device. Floats are rounded to bfloat16."""
    layer = get_layer(computation)
    inputs: PyTree
    if isinstance(computation, Problem):
        inputs = random_problems.generate_operands(computation)
    else:
        types, structure = jax.tree.flatten(get_input_types(computation))
        saved, output_grad = jax.tree.unflatten(structure, random_problems.generate_arrays(types))
        if saved.first_valid_tap is not None:
            saved = saved._replace(first_valid_tap=saved.first_valid_tap % layer.geometry.tap_count)
        inputs = saved, output_grad
    if layer.dtype.kind != "i":
        inputs = jax.tree.map(lambda array: array.astype(jnp.bfloat16).astype(array.dtype), inputs)
    return jax.tree.map(jnp.asarray, inputs)


def lower_candidate(computation: Computation, target: Target, candidate: Candidate) -> Lowered:
    """Lower ``candidate``, which must have ``run_backward`` for a ``BackwardProblem``."""
    function: Callable[[PyTree], PyTree]
    if isinstance(computation, Problem):
        function = candidate.make_function(computation, target)
    else:
        run_backward = algorithms.ALGORITHMS[candidate.algorithm].run_backward
        assert run_backward is not None
        function = lambda inputs: run_backward(computation, target, *inputs)  # noqa: E731
    return jax.jit(function).lower(get_input_types(computation))


def lower_reference(computation: Computation, target: Target) -> Lowered:
    """Lower ``computation``, on floats, through lax at a higher precision, to float32 outputs."""
    # On a CPU, the error of lax's long float32 sums can exceed the tolerance.
    is_cpu = target.platform == "cpu" or target.interpret
    dtype = np.dtype(np.float64 if is_cpu else np.float32)
    layer = dataclasses.replace(
        get_layer(computation), dtype=dtype, out_dtype=dtype, precision=lax.Precision.HIGHEST
    )

    def run_lax(problem: Problem, operands: Operands[jax.Array]) -> Outputs[jax.Array]:
        return Candidate("lax").make_function(problem, Target("cpu") if is_cpu else target)(
            operands
        )

    def run_reference(inputs: PyTree) -> PyTree:
        inputs = jax.tree.map(
            lambda array: array if array.dtype.kind == "i" else array.astype(dtype), inputs
        )
        outputs: PyTree
        if isinstance(computation, Problem):
            outputs = run_lax(layer, inputs)
        else:
            outputs = dataclasses.replace(computation, layer=layer).run_separately(run_lax, *inputs)
        return jax.tree.map(lambda array: array.astype(np.float32), outputs)

    with jax.enable_x64(is_cpu):
        return jax.jit(run_reference).lower(get_input_types(computation))


def compare_outputs(
    computation: Computation, actual: PyTree, repeated: PyTree, expected: PyTree
) -> str | None:
    """How ``actual`` differs, in even one element, from ``expected`` or from ``repeated``."""

    def describe_types(tree: PyTree) -> object:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]

    if describe_types(actual) != describe_types(_get_output_types(computation)):
        return "gives results of the wrong shapes or dtypes"
    for arrays in zip(*map(jax.tree.leaves, (actual, repeated, expected)), strict=True):
        error, is_deterministic = _compare_arrays(*arrays)
        if not error <= TOLERANCES[get_layer(computation).dtype.name]:
            return f"differs from lax by {error:.1e}"
        if not is_deterministic:
            return "differs from one call to the next"
    return None


@jax.jit
def _compare_arrays(
    actual: jax.Array, repeated: jax.Array, expected: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The relative maximum error of ``actual``, and whether it equals ``repeated``."""
    if expected.dtype.kind == "f":
        errors = jnp.abs(actual.astype(expected.dtype) - expected)
    else:
        errors = actual != expected
    max_error = jnp.where(jnp.isnan(errors), jnp.inf, errors.astype(np.float32)).max()
    max_magnitude = jnp.maximum(jnp.abs(expected.astype(np.float32)).max(), 1e-30)
    return max_error / max_magnitude, (actual == repeated).all()
