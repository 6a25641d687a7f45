"""An elementwise JAX function as vector instructions, by interpreting its jaxpr.

Activations are thereby defined once, in JAX, for every backend.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jconv.cpu_kernels.codegen import special_functions
from jconv.cpu_kernels.codegen.builder import Builder
from jconv.cpu_kernels.codegen.function import Value

_BINARY_OPCODES = {
    "add": "fadd",
    "add_any": "fadd",
    "sub": "fsub",
    "mul": "fmul",
    "div": "fdiv",
    "and": "and",
    "or": "or",
    "xor": "xor",
}
_PREDICATES = {"lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge", "eq": "oeq", "ne": "une"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt"}
_CALL_PARAMETERS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
# Between operands and a result of one dtype, these only change a weak type or a shape.
IDENTITY_PRIMITIVES = frozenset(
    {
        "convert_element_type",
        "broadcast_in_dim",
        "copy",
        "pvary",
        "reshape",
        "squeeze",
        "stop_gradient",
    }
)
# The primitives whose operands are integers or booleans, and those whose operands are floats.
BITWISE_PRIMITIVES = frozenset({"and", "or", "xor"})
FLOAT_PRIMITIVES = (
    frozenset(
        {*_BINARY_OPCODES, *_PREDICATES, *_INTRINSICS, *special_functions.EXPANSIONS}
        | {"neg", "max", "min", "integer_pow", "polynomial", "exp", "logistic", "tanh"}
    )
    - BITWISE_PRIMITIVES
)

# ln 2 in two parts. Multiples of the first are exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.42860682030941723212e-6
_TAYLOR_DEGREES = {"float32": 7, "float64": 13}


def trace_function(function: Callable[..., Any], dtype: np.dtype, arity: int) -> core.Jaxpr:
    """The jaxpr of ``function`` on ``arity`` scalars of ``dtype``."""
    no_mesh = jax.sharding.AbstractMesh((), ())
    with jax.enable_x64(dtype.itemsize == 8), jax.sharding.use_abstract_mesh(no_mesh):
        return jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct((), dtype)] * arity).jaxpr


def has_exponential(jaxpr: core.Jaxpr) -> bool:
    """Whether ``jaxpr`` takes many instructions."""
    names = {equation.primitive.name for equation in jaxpr.eqns}
    inner = map(has_exponential, core.subjaxprs(jaxpr))
    return bool(names & {"exp", "logistic", "tanh"}) or any(inner)


def emit_jaxpr(builder: Builder, jaxpr: core.Jaxpr, operands: Sequence[Value]) -> list[Value]:
    """The results of a scalar ``jaxpr`` in each lane of ``operands``."""
    values = dict(zip(jaxpr.invars, operands, strict=True))

    def read_value(variable: Any) -> Value:
        if isinstance(variable, core.Literal):
            return builder.make_constant(float(variable.val))
        return values[variable]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, list(map(read_value, equation.invars))
        if name in _CALL_PARAMETERS:
            results = emit_jaxpr(builder, equation.params[_CALL_PARAMETERS[name]].jaxpr, inputs)
        else:
            results = [emit_primitive(builder, name, inputs, equation.params.get("y", 0))]
        values.update(zip(equation.outvars, results))
    return list(map(read_value, jaxpr.outvars))


def make_typed_constant(builder: Builder, number: np.generic) -> Value:
    """The float, int32 or boolean ``number`` in every lane."""
    if number.dtype.kind == "f":
        return builder.make_constant(float(number))
    element_type = "i1" if number.dtype == np.bool_ else "i32"
    return Value(builder.get_vector_type(element_type), f"splat ({element_type} {int(number)})")


@functools.cache
def _trace_expansion(name: str, dtype: np.dtype) -> core.Jaxpr:
    return trace_function(special_functions.EXPANSIONS[name], dtype, 1)


def emit_primitive(builder: Builder, name: str, inputs: Sequence[Value], exponent: int) -> Value:
    """The JAX primitive ``name`` in each lane of ``inputs``. ``exponent`` is ``integer_pow``'s."""
    if name in IDENTITY_PRIMITIVES:
        return inputs[0]
    if name in _BINARY_OPCODES:
        return builder.emit_binary(_BINARY_OPCODES[name], *inputs)
    if name in _PREDICATES:
        return builder.emit_comparison(f"fcmp {_PREDICATES[name]}", *inputs)
    if name in _INTRINSICS:
        return builder.emit_intrinsic(_INTRINSICS[name], *inputs)
    if name in special_functions.EXPANSIONS:
        return emit_jaxpr(builder, _trace_expansion(name, builder.dtype), inputs)[0]
    match name:
        case "select_n":
            return builder.emit_select(inputs[0], inputs[2], inputs[1])
        case "neg":
            return _emit_negation(builder, *inputs)
        case "max" | "min":
            return _emit_extremum(builder, "ogt" if name == "max" else "olt", *inputs)
        case "integer_pow" if exponent > 0:
            multiply = functools.partial(builder.emit_binary, "fmul")
            return functools.reduce(multiply, [inputs[0]] * exponent)
        case "polynomial":
            x, *coefficients, result = inputs
            for coefficient in reversed(coefficients):
                result = builder.emit_multiply_add(result, x, coefficient)
            return result
        case "bitcast_convert_type":  # between float32 and int32
            is_float = inputs[0].type == builder.vector_type
            return builder.emit_cast("bitcast", inputs[0], "i32" if is_float else "float")
        case "exp":
            return _emit_exp(builder, *inputs)
        case "logistic":
            one = builder.make_constant(1)
            exponential = _emit_exp(builder, _emit_negation(builder, *inputs))
            return builder.emit_binary("fdiv", one, builder.emit_add(one, exponential))
        case "tanh":
            return _emit_tanh(builder, *inputs)
    raise NotImplementedError(f"the primitive {name} has no vector implementation")


def _emit_extremum(builder: Builder, predicate: str, first: Value, second: Value) -> Value:
    """``first`` where it satisfies ``predicate``, or else ``second``. A NaN propagates."""
    result = builder.emit_select(
        builder.emit_comparison(f"fcmp {predicate}", first, second), first, second
    )
    return builder.emit_select(builder.emit_comparison("fcmp uno", first, first), first, result)


def _emit_negation(builder: Builder, x: Value) -> Value:
    return builder.emit_value(x.type, f"fneg {x}")


def _emit_clamp(builder: Builder, x: Value, lower: float, upper: float) -> Value:
    """``x`` limited to the range from ``lower`` to ``upper``. A NaN stays a NaN."""
    for predicate, limit in (("olt", lower), ("ogt", upper)):
        bound = builder.make_constant(limit)
        x = builder.emit_select(builder.emit_comparison(f"fcmp {predicate}", x, bound), bound, x)
    return x


def _split_exponential(builder: Builder, x: Value) -> tuple[Value, Value]:
    """``(scale, fraction)`` with ``exp(x) = 2 * scale * (1 + fraction)``.

    ``scale`` is a power of two. It is halved so that it is finite wherever ``exp(x)`` is, and it
    saturates to zero.
    """
    info, constant = np.finfo(builder.dtype), builder.make_constant
    x = _emit_clamp(builder, x, info.minexp * math.log(2), (info.maxexp + 0.25) * math.log(2))
    # Adding this rounds to an integer, and leaves the biased exponent in the low bits.
    rounding_offset = constant(1.5 * 2.0**info.nmant + info.maxexp - 2)
    shifted = builder.emit_multiply_add(x, constant(1 / math.log(2)), rounding_offset)
    exponent = builder.emit_binary("fsub", shifted, rounding_offset)
    bits = builder.emit_cast("bitcast", shifted, f"i{info.bits}")
    bits = builder.emit_binary("shl", bits, int(info.nmant))
    scale = builder.emit_cast("bitcast", bits, builder.element_type)

    for part in (_LN2_HIGH, _LN2_LOW):
        x = builder.emit_multiply_add(exponent, constant(-part), x)
    degree = _TAYLOR_DEGREES[builder.dtype.name]
    polynomial = constant(1 / math.factorial(degree))
    for power in range(degree - 1, 0, -1):
        polynomial = builder.emit_multiply_add(polynomial, x, constant(1 / math.factorial(power)))
    return scale, builder.emit_binary("fmul", polynomial, x)


def _emit_exp(builder: Builder, x: Value) -> Value:
    scale, fraction = _split_exponential(builder, x)
    two = builder.make_constant(2)
    return builder.emit_binary("fmul", scale, builder.emit_multiply_add(fraction, two, two))


def _emit_tanh(builder: Builder, x: Value) -> Value:
    """``expm1(2x) / (expm1(2x) + 2)``, which keeps its relative accuracy near zero."""
    x = _emit_clamp(builder, x, -20, 20)
    scale, fraction = _split_exponential(builder, builder.emit_add(x, x))
    scale = builder.emit_add(scale, scale)
    scale_minus_one = builder.emit_add(scale, builder.make_constant(-1))
    expm1 = builder.emit_multiply_add(scale, fraction, scale_minus_one)
    return builder.emit_binary("fdiv", expm1, builder.emit_add(expm1, builder.make_constant(2)))
