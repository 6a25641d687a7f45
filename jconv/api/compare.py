"""``compare``: the time, compile time and results of a function with and without jconv."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jconv.algorithms.candidate import canonicalize_implementation
from jconv.autotuning import timing
from jconv.core import arguments, pytrees
from jconv.lax_rewrite import (
    accelerated_function,
    flat_call,
    jaxpr_rewriter,
    jit_cache,
    jit_internals,
    model_state,
)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The measurements of :func:`compare`. Print it for a report."""

    jax_seconds: float  # the median wall time of one call
    jconv_seconds: float
    jax_compile_seconds: float  # lowering and compilation, without tracing the function
    jconv_compile_seconds: float
    max_difference: float  # the largest absolute difference between corresponding elements
    max_relative_difference: float  # relative to the largest finite magnitude in the same array

    @property
    def speedup(self) -> float:
        """How many times as fast the function runs with jconv."""
        return self.jax_seconds / self.jconv_seconds

    def __str__(self) -> str:
        return (
            f"{'':<6}{'Time, ms':>12}{'Compile, s':>12}\n"
            f"{'JAX':<6}{self.jax_seconds * 1e3:>12.3f}{self.jax_compile_seconds:>12.2f}\n"
            f"{'jconv':<6}{self.jconv_seconds * 1e3:>12.3f}{self.jconv_compile_seconds:>12.2f}\n"
            f"Speedup: {self.speedup:.2f}x\n"
            f"Largest difference: {self.max_difference:.2g} absolute, "
            f"{self.max_relative_difference:.2g} relative"
        )


def compare(
    fn: Callable[..., Any],
    /,
    *args: Any,
    fast_math: bool = False,
    implementation: str | None = None,
    **kwargs: Any,
) -> Comparison:
    """Compile and time ``fn(*args, **kwargs)`` with stock JAX and with :func:`accelerate`.

    The arguments are left unchanged: nothing is donated, and no model or reference is updated. The
    updates that a call would make are computed and compared along with its results. Effects such
    as ``jax.debug.print`` happen on every timed run.

    Args:
        fn: A function or a model, as for :func:`accelerate`.
        args: Its positional arguments.
        fast_math: As in :func:`accelerate`.
        implementation: As in :func:`accelerate`.
        kwargs: Its keyword arguments.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; pass a function or a model, uncalled")
    model_state.check_not_keras_loop(fn)
    rewriter = jaxpr_rewriter.get_rewriter(
        arguments.check_bool("fast_math", fast_math), canonicalize_implementation(implementation)
    )
    fn, argument_options, compiler_options = _unwrap_function(fn)
    inputs = flat_call.Arguments(model_state.find_bound_models(fn), args, kwargs)

    def call_stock(traced_inputs: flat_call.Arguments) -> Any:
        function = model_state.replace_bound_models(fn, traced_inputs.bound_models)
        stock = accelerated_function.wrap_function(function, None, argument_options)
        return stock(*traced_inputs.args, **traced_inputs.kwargs)

    with model_state.open_update_context(model_state.find_models(inputs)):
        pure_function, arrays = _make_pure_function(call_stock, model_state.split_models(inputs))
        stock = jax.jit(pure_function, compiler_options=compiler_options)
        stock.trace(arrays)  # both versions share this trace, so neither is charged for it
        rewritten = jit_cache.make_rewritten_jit(
            pure_function, rewriter, {"compiler_options": compiler_options}
        )
        executables, compile_seconds = [], []
        for jitted in (stock, rewritten):
            start = time.perf_counter()
            executables.append(jitted.lower(arrays).compile())
            compile_seconds.append(time.perf_counter() - start)

    # Transfer the inputs once, outside the timed calls.
    (input_shardings,), _ = executables[0].input_shardings
    arrays = [
        array if getattr(array, "committed", False) else jax.device_put(array, sharding)
        for array, sharding in zip(arrays, input_shardings)
    ]
    expected, actual = (executable(arrays) for executable in executables)
    absolute, relative = _compute_differences(actual, expected)
    timer = timing.WALL_TIMER if jax.default_backend() == "cpu" else timing.QUEUED_TIMER
    jax_seconds, jconv_seconds = timer.benchmark_interleaved(executables, arrays)
    return Comparison(
        jax_seconds, jconv_seconds, compile_seconds[0], compile_seconds[1], absolute, relative
    )


def _unwrap_function(
    fn: Callable[..., Any],
) -> tuple[Callable[..., Any], dict[str, Any], dict[str, Any] | None]:
    """``fn`` without ``accelerate``, its static arguments, and its compiler options.

    The compiler options are removed from the function, as a nested ``jit`` cannot have them.
    """
    if isinstance(fn, accelerated_function.AcceleratedFunction):
        return fn.original_function, fn.options, None
    if jit_internals.is_jitted(fn):
        options = jit_internals.get_jit_options(fn)
        compiler_options = options.pop("compiler_options")
        return jax.jit(jit_internals.get_original_function(fn), **options), {}, compiler_options
    return jit_internals.unpack_cached_partial(fn) or fn, {}, None


def _make_pure_function(
    call: Callable[[flat_call.Arguments], Any], states: flat_call.Arguments
) -> tuple[Callable[[list[jax.Array]], list[jax.Array]], list[Any]]:
    """``call`` as a function from the arrays in ``states`` to all its outputs, and those arrays."""
    leaves, static_tree = pytrees.partition_arrays(states)
    is_reference = [isinstance(leaf, jax.Ref) for leaf in leaves]

    def compute_outputs(arrays: list[jax.Array]) -> list[jax.Array]:
        inputs = [jax.new_ref(x) if is_ref else x for x, is_ref in zip(arrays, is_reference)]
        outputs = model_state.call_with_state(
            call, static_tree.combine_arrays(inputs), is_donated=False
        )
        references = [x[...] for x, is_ref in zip(inputs, is_reference) if is_ref]
        return pytrees.partition_arrays((outputs, references))[0]

    arrays = [leaf[...] if is_ref else leaf for leaf, is_ref in zip(leaves, is_reference)]
    return compute_outputs, arrays


def _compute_differences(
    actual: Sequence[jax.Array], expected: Sequence[jax.Array]
) -> tuple[float, float]:
    """The largest absolute and relative difference. A NaN on only one side counts as infinite."""
    max_absolute = max_relative = 0.0
    for pair in zip(actual, expected):
        actual_values, expected_values = map(_convert_to_numpy, pair)
        is_equal = actual_values == expected_values
        is_equal |= np.isnan(actual_values) & np.isnan(expected_values)
        errors = np.abs(actual_values[~is_equal] - expected_values[~is_equal])
        if errors.size:
            absolute = float(np.where(np.isnan(errors), np.inf, errors).max())
            scale = float(np.abs(expected_values[np.isfinite(expected_values)]).max(initial=0))
            max_absolute = max(max_absolute, absolute)
            max_relative = max(max_relative, absolute / scale if scale else math.inf)
    return max_absolute, max_relative


def _convert_to_numpy(array: jax.Array) -> np.ndarray:
    """The elements of ``array`` in double precision. Those of a PRNG key are its bits."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if array.dtype == jax.dtypes.float0:
        return np.zeros(0)
    return (
        np.asarray(array).astype(np.complex128 if jnp.iscomplexobj(array) else np.float64).ravel()
    )
