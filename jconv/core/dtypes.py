"""The dtypes that a call computes in and returns, and its precision."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jconv.core import arguments

_SinglePrecision = str | lax.Precision | lax.DotAlgorithm | lax.DotAlgorithmPreset
PrecisionLike = _SinglePrecision | tuple[str | lax.Precision, str | lax.Precision] | None

BFLOAT16 = np.dtype(jnp.bfloat16)
_PRECISION_ORDER = (lax.Precision.DEFAULT, lax.Precision.HIGH, lax.Precision.HIGHEST)
_PRECISIONS = {
    **dict.fromkeys(("default", "fastest", "bfloat16"), lax.Precision.DEFAULT),
    **dict.fromkeys(("high", "tensorfloat32", "bfloat16_3x"), lax.Precision.HIGH),
    **dict.fromkeys(("highest", "float32"), lax.Precision.HIGHEST),
}
# The dot algorithms that are more exact than a convolution's default precision. lax lowers every
# algorithm as the default, which for these would be less exact than the caller has asked for.
_EXACT_DOT_ALGORITHMS = {
    "BF16_BF16_F32_X3": lax.Precision.HIGH,
    **dict.fromkeys(
        ("BF16_BF16_F32_X6", "BF16_BF16_F32_X9", "TF32_TF32_F32_X3", "F32_F32_F32", "F64_F64_F64"),
        lax.Precision.HIGHEST,
    ),
}


class CallDtypes(NamedTuple):
    """The dtypes of one call."""

    operands: np.dtype  # of lhs and rhs
    computed: np.dtype  # of the pass's result: the operands' dtype or its accumulator's
    returned: np.dtype


def is_inexact(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_floating(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_float8(dtype: DTypeLike) -> bool:
    """Whether ``dtype`` is a floating-point type of at most 8 bits."""
    return is_floating(dtype) and np.dtype(dtype).itemsize == 1


def get_accumulator_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which products of ``dtype`` are summed."""
    dtype = np.dtype(dtype)
    if is_inexact(dtype):
        return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    return dtype if dtype.itemsize > 4 else np.dtype(np.int32)


def get_cpu_gemm_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which a CPU multiplies matrices. Narrow floats are slower than converting."""
    return dtype if dtype == np.int8 else get_accumulator_dtype(dtype)


def infer_call_dtypes(
    product_operands: Sequence[Any], epilogue_operands: Sequence[Any], out_dtype: DTypeLike | None
) -> CallDtypes:
    """The dtypes for the convolution of ``product_operands`` plus ``epilogue_operands``."""
    operands = _promote(product_operands)
    promoted = _promote([*product_operands, *epilogue_operands])
    returned = promoted if out_dtype is None else _check_out_dtype(out_dtype)
    if jnp.issubdtype(promoted, jnp.complexfloating) and returned.kind != "c":
        raise TypeError(f"out_dtype={returned} would drop the imaginary part; use a complex dtype")
    with jax.numpy_dtype_promotion("standard"):
        widest = _promote((promoted, returned))
    if not is_inexact(promoted) and not is_inexact(returned):  # uint64 would promote to a float
        widest = max(promoted, returned, key=lambda dtype: dtype.itemsize)
    accumulator = get_accumulator_dtype(widest)
    if not is_inexact(operands) or accumulator != get_accumulator_dtype(operands):
        operands = accumulator
    is_narrow_result = widest == operands and not is_float8(operands)
    return CallDtypes(operands, operands if is_narrow_result else accumulator, returned)


def _promote(values: Sequence[Any]) -> np.dtype:
    """``jnp.result_type``, but that small integers give int32 and float8 mixes with any float."""
    value_dtypes = [np.dtype(getattr(value, "dtype", value)) for value in values]
    if not any(map(is_inexact, value_dtypes)) and all(d.itemsize <= 4 for d in value_dtypes):
        return np.dtype(np.int32)
    if any(map(is_float8, value_dtypes)):
        with contextlib.suppress(jax.dtypes.TypePromotionError):
            return jnp.result_type(*values)
        # bfloat16 holds every float8 value exactly.
        values = [BFLOAT16 if is_float8(d) else value for value, d in zip(values, value_dtypes)]
    return jnp.result_type(*values)


def _check_out_dtype(out_dtype: Any) -> np.dtype:
    with contextlib.suppress(TypeError):
        if jnp.issubdtype(dtype := jnp.dtype(out_dtype), jnp.number):
            return jax.dtypes.canonicalize_dtype(dtype)
    raise TypeError(f"out_dtype={out_dtype!r} is not a numeric dtype; pass one such as jnp.float32")


def canonicalize_precision(precision: Any) -> lax.Precision:
    """``precision``, or JAX's current default for None. Of a pair the higher counts, as in XLA."""
    if precision is None:
        precision = jax.config.jax_default_matmul_precision or "default"
    if isinstance(precision, lax.Precision):
        return precision
    if isinstance(precision, lax.DotAlgorithm):  # a named tuple
        bit_count = jnp.finfo(precision.lhs_precision_type).bits
        is_exact = bit_count >= 32 or precision.num_primitive_operations > 1
        return lax.Precision.HIGHEST if is_exact else lax.Precision.DEFAULT
    if arguments.is_sequence(precision) and len(precision) == 2:
        return max(map(canonicalize_precision, precision), key=_PRECISION_ORDER.index)
    name = precision.name if isinstance(precision, lax.DotAlgorithmPreset) else precision
    if isinstance(name, str) and name in lax.DotAlgorithmPreset.__members__:
        return _EXACT_DOT_ALGORITHMS.get(name, lax.Precision.DEFAULT)
    return _PRECISIONS[arguments.check_choice("precision", precision, _PRECISIONS)]
