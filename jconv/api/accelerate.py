"""``accelerate`` and ``conv_general_dilated``, for code that was written for lax."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypedDict, Unpack, overload

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jconv.algorithms.candidate import canonicalize_implementation
from jconv.core import arguments
from jconv.lax_rewrite import accelerated_function, jaxpr_rewriter

_NO_FUNCTION: Any = object()  # unlike None, it cannot be passed by mistake


class _AccelerateOptions(TypedDict, total=False):
    static_argnums: int | Sequence[int] | None
    static_argnames: str | Iterable[str] | None
    donate_argnums: int | Sequence[int] | None
    donate_argnames: str | Iterable[str] | None
    fast_math: bool
    implementation: str | None


@overload
def accelerate(
    fn: Callable[..., Any], **options: Unpack[_AccelerateOptions]
) -> jax.stages.Wrapped: ...


@overload
def accelerate(
    **options: Unpack[_AccelerateOptions],
) -> Callable[[Callable[..., Any]], jax.stages.Wrapped]: ...


def accelerate(
    fn: Callable[..., Any] = _NO_FUNCTION,
    *,
    static_argnums: int | Sequence[int] | None = (),
    static_argnames: str | Iterable[str] | None = (),
    donate_argnums: int | Sequence[int] | None = (),
    donate_argnames: str | Iterable[str] | None = (),
    fast_math: bool = False,
    implementation: str | None = None,
) -> Any:
    """``jax.jit(fn)``, with every lax convolution in ``fn`` replaced by jconv's.

    It reaches into ``jit``, loops, branches, ``checkpoint``, ``shard_map`` and custom derivative
    rules, and works inside or outside ``jit`` and ``grad``. Without ``fn`` it returns a decorator.

    Wherever ``jax.jit(fn)`` accepts a call, the result is the same. In a call that it refuses,
    strings, flags, functions and the numbers whose values ``fn`` needs are static. NNX and Keras
    objects, as ``fn`` or among its arguments, are read on every call and updated in place. Any
    other mutable argument raises ``TypeError``.

    Args:
        fn: A function or a model. If it is already jitted, it keeps its options.
        static_argnums: As in ``jax.jit``.
        static_argnames: As in ``jax.jit``.
        donate_argnums: As in ``jax.jit``.
        donate_argnames: As in ``jax.jit``.
        fast_math: Permits Winograd and the FFT in the replaced convolutions, as in :func:`conv`.
        implementation: The algorithm of the replaced convolutions, as in :func:`conv`.
    """
    rewriter = jaxpr_rewriter.get_rewriter(
        arguments.check_bool("fast_math", fast_math), canonicalize_implementation(implementation)
    )
    options = {
        "static_argnums": static_argnums,
        "static_argnames": static_argnames,
        "donate_argnums": donate_argnums,
        "donate_argnames": donate_argnames,
    }
    # jax.jit infers indices from names, and names from indices, only for an option that is absent.
    options = {name: value for name, value in options.items() if value not in (None, (), [])}

    def decorate(fn: Callable[..., Any]) -> Any:
        if not callable(fn):
            raise TypeError(f"fn is a {type(fn).__name__}; pass a function or a model, uncalled")
        return accelerated_function.wrap_function(fn, rewriter, options)

    return decorate if fn is _NO_FUNCTION else decorate(fn)


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: tuple[str, str, str] | lax.ConvDimensionNumbers | None = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
) -> jax.Array:
    """``jax.lax.conv_general_dilated``, computed by jconv: the same arguments and errors."""
    options = (
        window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers,
        feature_group_count, batch_group_count, precision,
    )  # fmt: skip
    return _run_rewritten_conv(
        lhs, rhs, *map(_make_hashable, options), preferred_element_type, out_sharding
    )


def _make_hashable(option: Any) -> Any:
    """``option`` with its lists and arrays as tuples, so that it can be a static argument."""
    if hasattr(option, "tolist"):
        option = option.tolist()
    if not arguments.is_sequence(option):
        return option
    entries = tuple(map(_make_hashable, option))
    return type(option)(*entries) if isinstance(option, lax.ConvDimensionNumbers) else entries


@functools.partial(jax.jit, static_argnums=range(2, 12), inline=True)
def _run_rewritten_conv(lhs: jax.Array, rhs: jax.Array, *options: Any) -> jax.Array:
    rewriter = jaxpr_rewriter.get_rewriter(False, None)
    return rewriter.call_function(lax.conv_general_dilated, lhs, rhs, *options)
