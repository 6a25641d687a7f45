"""A tensor's scale and zero point, and conversion to and from its integers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jconv.core import arguments, serialization

ROUNDINGS = ("litert", "onert", "onnx")
_INTEGER_DTYPES = ("int8", "uint8", "int16", "uint16", "int32")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Quant:
    """``real = scale * (q - zero_point)``. A vector has an entry for each output channel.

    It is a pytree. Scales are float32. Values that are traced cannot be checked.
    """

    scale: Any
    zero_point: Any = 0

    def __post_init__(self) -> None:
        scale = _check_vector("scale", self.scale)
        zero_point = _check_vector("zero_point", self.zero_point)
        if scale.dtype.kind in "bc":
            raise TypeError(f"scale has dtype {scale.dtype}; pass a real number")
        if zero_point.dtype.kind not in "iu":
            raise TypeError(
                f"zero_point={self.zero_point} must be an integer, not {zero_point.dtype}"
            )
        if isinstance(scale, np.ndarray):
            limits = np.finfo(np.float32)
            if not np.all((scale >= limits.tiny) & (scale <= limits.max)):
                raise ValueError(
                    f"scale={self.scale} must be positive, finite and a normal float32"
                )
        _check_zero_point("zero_point", zero_point, np.dtype(np.int32))
        object.__setattr__(self, "scale", scale.astype(np.float32))
        object.__setattr__(self, "zero_point", zero_point.astype(np.int32))
        serialization.register_with_flax(Quant)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        names = "scale", "zero_point"
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Iterable[Any]) -> Quant:
        quant = object.__new__(cls)  # without the checks, since JAX's leaves may be anything
        vars(quant).update(zip(("scale", "zero_point"), leaves))
        return quant

    @property
    def is_symmetric(self) -> bool:
        """Whether the zero point is known to be 0."""
        return not isinstance(self.zero_point, jax.core.Tracer) and not np.any(self.zero_point)


jax.export.register_pytree_node_serialization(
    Quant,
    serialized_name="jconv.Quant",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: None,
)


def _check_vector(name: str, value: Any) -> Any:
    """``value`` as an array with one entry and no axis, or with one axis."""
    values = value if isinstance(value, jax.core.Tracer) else np.asarray(value)
    if values.dtype.kind in "OSU":
        raise TypeError(f"{name}={value!r} must be a number or a vector of numbers")
    if values.ndim > 1 or values.size == 0:
        raise ValueError(f"{name} has shape {values.shape}; pass a number, or one for each channel")
    return values.reshape(()) if values.size == 1 else values


def _check_zero_point(name: str, zero_point: Any, dtype: np.dtype) -> None:
    if isinstance(zero_point, jax.core.Tracer):
        return
    limits = np.iinfo(dtype)
    if np.min(zero_point) < limits.min or np.max(zero_point) > limits.max:
        raise ValueError(
            f"{name}={zero_point} must lie in {dtype}'s range, {limits.min} to {limits.max}"
        )


def check_quant(name: str, quant: Any, dtype: np.dtype, channel_count: int | None = None) -> Quant:
    """``quant``, if it suits a tensor of ``dtype``. Without ``channel_count`` it must be scalar."""
    if not isinstance(quant, Quant):
        raise TypeError(f"{name}={quant!r} must be a jconv.Quant, for a tensor of {dtype}")
    for field, value in vars(quant).items():
        if np.shape(value) not in ((), (channel_count,)):
            hint = (
                ""
                if channel_count is None
                else f", or one for each of the {channel_count} channels"
            )
            raise ValueError(f"{name}.{field} has shape {np.shape(value)}; pass one value{hint}")
    _check_zero_point(f"{name}.zero_point", quant.zero_point, dtype)
    return quant


def _broadcast_params(quant: Quant, x: Array, dtype: np.dtype, axis: int) -> tuple[Array, Array]:
    """The scale and the zero point in float32, with the rank of ``x`` and a vector on ``axis``."""
    axis = np.lib.array_utils.normalize_axis_index(axis, max(x.ndim, 1))
    check_quant("q", quant, dtype, x.shape[axis] if x.ndim else None)
    shape = [-1 if index == axis else 1 for index in range(x.ndim)]
    scale = jnp.asarray(quant.scale, jnp.float32).reshape(shape)
    return scale, jnp.asarray(quant.zero_point, jnp.float32).reshape(shape)


def quantize_unclamped(x: Array, quant: Quant, dtype: np.dtype, axis: int, rounding: str) -> Array:
    """The integers of ``x`` as floats, before they are clamped to the range of ``dtype``."""
    scale, zero_point = _broadcast_params(quant, x, dtype, axis)
    # The barrier keeps XLA from multiplying by a reciprocal, which rounds differently.
    divisor = lax.optimization_barrier(jnp.broadcast_to(scale, x.shape))
    methods = lax.RoundingMethod
    method = methods.TO_NEAREST_EVEN if rounding == "onnx" else methods.AWAY_FROM_ZERO
    return lax.round(x.astype(jnp.float32) / divisor, method) + zero_point


def convert_saturating(values: Array, dtype: np.dtype) -> Array:
    """The integral floats ``values`` as ``dtype``, clamped to its range."""
    limits = np.iinfo(dtype)
    return jnp.clip(values, float(limits.min), float(limits.max)).astype(dtype)


def quantize(
    x: ArrayLike, q: Quant, dtype: DTypeLike, *, axis: int = -1, rounding: str = "litert"
) -> Array:
    """``round(x / q.scale) + q.zero_point`` in float32, clamped to the range of ``dtype``.

    Args:
        axis: The axis of ``x`` along which a vector in ``q`` lies.
        rounding: Ties go away from zero, or to the even integer for ``"onnx"``.
    """
    values = arguments.check_array("x", x)
    dtype = np.dtype(arguments.check_choice("dtype", np.dtype(dtype).name, _INTEGER_DTYPES))
    if values.dtype.kind == "c":
        raise TypeError(f"x has dtype {values.dtype}; only real values can be quantized")
    rounding = arguments.check_choice("rounding", rounding, ROUNDINGS)
    unclamped = quantize_unclamped(jnp.asarray(values), q, dtype, axis, rounding)
    return convert_saturating(unclamped, dtype)


def dequantize(x: ArrayLike, q: Quant, *, axis: int = -1) -> Array:
    """``q.scale * (x - q.zero_point)`` in float32. A vector in ``q`` lies along ``axis``."""
    values = arguments.check_array("x", x)
    if values.dtype.kind not in "iu":
        raise TypeError(f"x has dtype {values.dtype}; dequantize takes integers")
    scale, zero_point = _broadcast_params(q, values, values.dtype, axis)
    return scale * (jnp.asarray(values.astype(np.float32)) - zero_point)
