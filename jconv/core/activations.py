"""The activations that are fused into a convolution."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jconv.core import arguments, dtypes

Array = jax.Array


class _Definition(NamedTuple):
    """How to compute and differentiate one activation.

    Attributes:
        apply: ``(preactivation, **constants) -> output``.
        tangent_from_output: ``(output, tangent, **constants) -> tangent * derivative``, if the
            output determines the derivative.
        default_constants: The constants that it takes, with their default values.
        derivative: The derivative at a preactivation, where JAX's own rule would add tangents,
            which Pallas cannot lower.
    """

    apply: Callable[..., Array]
    tangent_from_output: Callable[..., Array] | None = None
    default_constants: Mapping[str, float] = {}
    derivative: Callable[[Array], Array] | None = None


# In these functions z is the preactivation, y the output and t a tangent.
# They keep to primitives that Pallas can lower, which rules out the custom_jvp of jax.nn.relu and
# the expm1 of jax.nn.elu.
def _apply_relu(z: Array) -> Array:
    return jnp.where(z <= 0, 0, z)


def _apply_relu6(z: Array) -> Array:
    return jnp.where(z >= 6, 6, _apply_relu(z))


def _apply_relu1(z: Array) -> Array:
    return jnp.where(z >= 1, 1, jnp.where(z <= -1, -1, z))


def _apply_hard_tanh(z: Array, min: float, max: float) -> Array:
    return jnp.where(z > max, max, jnp.where(z < min, min, z))


def _apply_selu(z: Array, alpha: float, scale: float = 1.0) -> Array:
    negative = jnp.where(z > 0, 0, z)
    return scale * jnp.where(z > 0, z, alpha * jnp.tanh(negative / 2) * (jnp.exp(negative) + 1))


def _compute_selu_tangent(y: Array, t: Array, alpha: float, scale: float = 1.0) -> Array:
    return t * jnp.where(y > 0, scale, y + scale * alpha)


def _compute_silu_derivative(z: Array) -> Array:
    sigmoid = jax.nn.sigmoid(z)
    return sigmoid * (1 + z * (1 - sigmoid))


def _compute_gelu_derivative(z: Array) -> Array:
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    t = jnp.tanh(scale * (z + cubic * z**3))
    tanh_term = scale * (1 - t) * (1 + t) * z  # 0 for a large z, before its square can overflow
    return (1 + t + tanh_term + 3 * cubic * tanh_term * z * z) / 2


def _compute_hard_swish_derivative(z: Array) -> Array:
    return jnp.where(z >= 3, 1, jnp.where(z <= -3, 0, z / 3 + 0.5))


_DEFINITIONS = {
    "relu": _Definition(jax.nn.relu, lambda y, t: jnp.where(y > 0, t, 0)),
    "relu6": _Definition(_apply_relu6, lambda y, t: jnp.where((y > 0) & (y < 6), t, 0)),
    "relu1": _Definition(_apply_relu1, lambda y, t: jnp.where(jnp.abs(y) < 1, t, 0)),
    "leaky_relu": _Definition(
        lambda z, alpha: jax.nn.leaky_relu(z, alpha),
        lambda y, t, alpha: jnp.where(y >= 0, t, alpha * t),
        {"alpha": 0.01},
    ),
    "elu": _Definition(_apply_selu, _compute_selu_tangent, {"alpha": 1.0}),
    "selu": _Definition(
        _apply_selu,
        _compute_selu_tangent,
        {"alpha": 1.6732632423543772, "scale": 1.0507009873554805},
    ),
    # Its derivative is 1 at a bound and 0 past it, and both give the same output.
    "hard_tanh": _Definition(_apply_hard_tanh, None, {"min": -1.0, "max": 1.0}),
    "sigmoid": _Definition(jax.nn.sigmoid, lambda y, t: t * (y * (1 - y))),
    "tanh": _Definition(jnp.tanh, lambda y, t: t * ((1 - y) * (1 + y))),
    "silu": _Definition(jax.nn.silu, derivative=_compute_silu_derivative),
    "gelu": _Definition(jax.nn.gelu, derivative=_compute_gelu_derivative),
    "hard_swish": _Definition(
        lambda z: z * (_apply_relu6(z + 3) / 6), derivative=_compute_hard_swish_derivative
    ),
}
NAMES = tuple(_DEFINITIONS)
_ALIASES = {"swish": "silu"}
CLAMP_BOUNDS = {"relu": (0, None), "relu6": (0, 6), "relu1": (-1, 1)}
_NAMES_BY_JAX_FUNCTION_ID = {
    id(getattr(jax.nn, name)): name for name in NAMES if hasattr(jax.nn, name)
}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Activation:
    """A named activation with its constants, such as ``Activation("leaky_relu", alpha=0.2)``.

    ``leaky_relu`` and ``elu`` take ``alpha``, ``selu`` takes ``alpha`` and ``scale``, and
    ``hard_tanh`` takes ``min`` and ``max``. The defaults are those of ``jax.nn``.
    """

    name: str
    constants: tuple[tuple[str, float], ...]

    def __init__(self, name: str, **constants: float) -> None:
        name = arguments.check_choice("activation", name, (*NAMES, *_ALIASES))
        name = _ALIASES.get(name, name)
        values = dict(_DEFINITIONS[name].default_constants)
        for key, value in constants.items():
            if key not in values:
                constant_names = " and ".join(values) or "no constants"
                raise TypeError(
                    f"activation {name!r} got {key}={value!r}, but takes {constant_names}"
                )
            if not isinstance(value, numbers.Real) or math.isnan(value):
                raise TypeError(
                    f"activation {name!r} got {key}={value!r}; pass a Python number, or a "
                    "callable as the activation if the constant is traced"
                )
            values[key] = float(value)
        if values.get("min", 0) > values.get("max", 0):
            raise ValueError(f"activation {name!r} got {values}; min must not exceed max")
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "constants", tuple(values.items()))

    def __repr__(self) -> str:
        constants = "".join(f", {key}={value}" for key, value in self.constants)
        return f"Activation({self.name!r}{constants})"

    def __call__(self, preactivation: Array) -> Array:
        apply, constants = _DEFINITIONS[self.name].apply, dict(self.constants)
        dtype, is_clamp = preactivation.dtype, self.name in CLAMP_BOUNDS
        if dtype.kind == "c" and self.name not in ("sigmoid", "tanh", "silu", "gelu"):
            raise TypeError(
                f"activation={self.name!r} needs real values, but the result is {dtype}; "
                "pass a callable that says what it should mean"
            )
        if dtypes.is_inexact(dtype):
            compute_dtype = dtype if is_clamp else dtypes.get_accumulator_dtype(dtype)
            return apply(preactivation.astype(compute_dtype), **constants).astype(dtype)
        if is_clamp:  # integers stay integers, and exact
            return preactivation.clip(*CLAMP_BOUNDS[self.name])
        return apply(preactivation.astype(float), **constants)

    def apply_in_kernel(self, preactivation: Array) -> Array:
        """The activation inside a Pallas kernel. Outside, ReLU is the maximum that XLA fuses."""
        return _apply_relu(preactivation) if self.name == "relu" else self(preactivation)

    @property
    def output_determines_derivative(self) -> bool:
        # With a constant that is not positive, both sides of zero can give the same output.
        has_positive_constants = all(value > 0 for _, value in self.constants)
        return _DEFINITIONS[self.name].tangent_from_output is not None and has_positive_constants

    def multiply_by_derivative(self, activation_residual: Array, tangent: Array) -> Array:
        """``tangent`` times the activation's derivative.

        ``activation_residual`` is the activation's output if ``output_determines_derivative``, and
        otherwise its argument.
        """
        definition = _DEFINITIONS[self.name]
        if definition.tangent_from_output and self.output_determines_derivative:
            constants = dict(self.constants)
            return definition.tangent_from_output(activation_residual, tangent, **constants)
        if definition.derivative:
            accumulator_dtype = dtypes.get_accumulator_dtype(tangent.dtype)
            derivative = definition.derivative(activation_residual.astype(accumulator_dtype))
            return (tangent.astype(accumulator_dtype) * derivative).astype(tangent.dtype)
        return jax.jvp(self, (activation_residual,), (tangent,))[1]


ActivationLike = str | Activation | Callable[[Array], Array] | None


def canonicalize_activation(activation: Any) -> Callable[[Array], Array] | None:
    """An :class:`Activation` for a name or a function of ``jax.nn``; other callables unchanged."""
    activation = _NAMES_BY_JAX_FUNCTION_ID.get(id(activation), activation)
    if activation is None or callable(activation):
        return activation
    return Activation(activation)
