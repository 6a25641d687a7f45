"""The primitive that takes the place of a lax convolution, and what is fused with it, in a jaxpr.

Binding it calls jconv. So a transformation, which evaluates the jaxpr, meets jconv's own rules,
and the jaxpr can be edited without the context that it was traced in, such as a ``shard_map``.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import ad, mlir

from jconv.core import jax_internals
from jconv.fusion import jaxprs
from jconv.lax_rewrite.lax_to_problem import LaxConv
from jconv.lax_rewrite.patch_matcher import PatchExtraction
from jconv.primitive import composite

type Replacement = LaxConv | PatchExtraction


def _run_convolution(
    lhs: Array,
    rhs: Array,
    bias: Array | None = None,
    *,
    conv: Replacement,
    result_aval: ShapedArray,
) -> list[Array]:
    result = conv(lhs, rhs, None if bias is None else bias.reshape(-1))
    if result.shape == result_aval.shape:
        return [result]
    out_sharding = result_aval.sharding if any(result_aval.sharding.spec) else None
    return [lax.reshape(result, result_aval.shape, out_sharding=out_sharding)]


def make_equation(
    eqn: JaxprEqn, conv: Replacement, operands: Sequence[Any], outvar: Var
) -> JaxprEqn:
    """The replacement of ``eqn``. ``operands`` are lhs, rhs and any bias.

    ``outvar`` may be a reshape of the result of ``conv``.
    """
    params = {"conv": conv, "result_aval": outvar.aval}
    return eqn.replace(
        primitive=placeholder_p, invars=list(operands), outvars=[outvar], params=params
    )


placeholder_p = jax_internals.make_inline_primitive(jaxprs.PLACEHOLDER_NAME, _run_convolution)
placeholder_p.multiple_results = True
placeholder_p.def_abstract_eval(lambda *_, conv, result_aval: [result_aval])
ad.primitive_transposes[placeholder_p] = functools.partial(
    composite.transpose_decomposition, _run_convolution
)
mlir.register_lowering(placeholder_p, mlir.lower_fun(_run_convolution, multiple_results=True))
