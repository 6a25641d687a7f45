"""Which equations a generated kernel can compute."""

from __future__ import annotations

import math

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jconv.cpu_kernels.codegen import elementwise
from jconv.cpu_kernels.programs.program import DTYPE
from jconv.fusion.jaxprs import Atom

MIN_ELEMENT_COUNT = 1 << 14  # XLA is as fast on a smaller array, which stays in the cache

_BOOL, _INT32 = np.dtype(np.bool_), np.dtype(np.int32)


def is_large(atom: Atom) -> bool:
    """Whether ``atom`` is an array whose static size makes fusing it worthwhile."""
    shape = getattr(atom.aval, "shape", ())
    return not any(map(jax.export.is_symbolic_dim, shape)) and math.prod(shape) >= MIN_ELEMENT_COUNT


def is_identity(eqn: JaxprEqn) -> bool:
    """Whether ``eqn`` only reshapes or broadcasts its operand, in row-major order."""
    if eqn.primitive.name not in elementwise.IDENTITY_PRIMITIVES or len(eqn.invars) != 1:
        return False
    operand: Atom = eqn.invars[0]
    result: Atom = eqn.outvars[0]
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        return False
    axes = list(eqn.params.get("broadcast_dimensions", ()))
    return operand.aval.dtype == result.aval.dtype and axes == sorted(axes)


def is_elementwise(eqn: JaxprEqn) -> bool:
    """Whether ``eqn`` is an elementwise operation that a program has an instruction for."""
    atoms: list[Atom] = [*eqn.invars, *eqn.outvars]
    dtypes = [getattr(atom.aval, "dtype", None) for atom in atoms]
    if len(eqn.outvars) != 1 or not all(dtype in (DTYPE, _BOOL, _INT32) for dtype in dtypes):
        return False
    name, operand_dtypes = eqn.primitive.name, set(dtypes[:-1])
    if name in elementwise.FLOAT_PRIMITIVES:
        has_tolerance = isinstance(eqn.params.get("accuracy"), jax.lax.Tolerance)
        is_plain = eqn.params.get("y", 1) > 0 and not has_tolerance and dtypes[-1] != _INT32
        return operand_dtypes == {DTYPE} and is_plain
    if name == "select_n":
        return dtypes[0] == _BOOL and len(eqn.invars) == 3
    if name == "bitcast_convert_type":
        return set(dtypes) == {DTYPE, _INT32}
    return name in elementwise.BITWISE_PRIMITIVES or is_identity(eqn)


def is_sum(eqn: JaxprEqn) -> bool:
    result: Atom = eqn.outvars[0] if eqn.primitive.name == "reduce_sum" else None
    return result is not None and result.aval.dtype == DTYPE


def is_large_arithmetic(eqn: JaxprEqn) -> bool:
    is_pooling = eqn.primitive is jax.lax.reduce_window_max_p
    is_arithmetic = is_pooling or is_sum(eqn) or (is_elementwise(eqn) and not is_identity(eqn))
    return is_arithmetic and any(map(is_large, eqn.invars))
