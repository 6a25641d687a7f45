"""``jax.jit`` of a function with its convolutions replaced, cached as ``jax.jit`` itself is."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jconv.lax_rewrite import jit_internals, model_state
from jconv.lax_rewrite.jaxpr_rewriter import Rewriter
from jconv.lax_rewrite.jit_internals import Function

FunctionReference = Callable[[], Any]

_TRACING_ERROR_ATTRIBUTE = "_jconv_raised_while_tracing"
_wrappers: dict[Hashable, Function] = {}


class StatefulArgumentError(Exception):
    """An argument is a model, whose updates ``jax.jit`` would discard."""


def is_tracing_error(error: Exception) -> bool:
    """Whether ``error`` was raised while tracing, so that nothing has run or been donated."""
    return _TRACING_ERROR_ATTRIBUTE in vars(error)


def get_wrapper(
    fn: Function, key: Hashable, make_wrapper: Callable[[FunctionReference], Function]
) -> Function:
    """The one ``make_wrapper(reference to fn)`` for ``fn`` and ``key``.

    JAX keys its caches by function, so reusing the wrapper lets a second ``accelerate(fn)`` reuse
    the executables of the first. The reference is weak: the caller must keep ``fn`` alive.
    """
    try:
        cache_key, reference = (id(fn), hash(fn), key), weakref.ref(fn)
    except TypeError:  # fn is unhashable, or has no weak references
        return _copy_metadata(fn, make_wrapper(lambda: fn))
    if cache_key not in _wrappers:
        _wrappers[cache_key] = _copy_metadata(fn, make_wrapper(reference))
        weakref.finalize(fn, _wrappers.pop, cache_key, None)
    return _wrappers[cache_key]


def _copy_metadata(fn: Function, wrapper: Function) -> Function:
    """Give ``wrapper`` the name of ``fn``. ``functools.wraps`` would add a strong reference."""
    wrapper.__name__ = getattr(fn, "__name__", type(fn).__name__)
    wrapper.__qualname__ = getattr(fn, "__qualname__", wrapper.__name__)
    wrapper.__doc__ = fn.__doc__
    return wrapper


def make_rewritten_jit(
    fn: Function, rewriter: Rewriter | None, options: dict[str, Any], rejects_models: bool = False
) -> Any:
    """``jax.jit(fn, **options)``, with the convolutions replaced by ``rewriter`` if there is one.

    ``options`` gives the static arguments both by index and by name. With ``rejects_models``, a
    model among the other arguments raises :class:`StatefulArgumentError`.
    """
    static_argnums = tuple(options.get("static_argnums", ()))
    static_argnames = tuple(options.get("static_argnames", ()))

    def make_wrapper(get_function: FunctionReference) -> Function:
        def call_rewritten(*args: Any, **kwargs: Any) -> Any:
            function = get_function()
            if jax.config.jax_disable_jit or jit_internals.is_locating_nan():
                return function(*args, **kwargs)
            if rejects_models:
                _check_no_models(args, kwargs, static_argnums, static_argnames)
            if not inspect.isfunction(function):
                function = functools.partial(function)  # jax.jit needs a hashable function
            # This inner jit gives the function jax.jit's own checks and error messages.
            jitted = jax.jit(
                function,
                static_argnums=static_argnums,
                static_argnames=static_argnames,
                inline=True,
            )
            call = functools.partial(jitted, *args, **kwargs)
            try:
                return call() if rewriter is None else rewriter.call_function(call)
            except Exception as error:
                vars(error)[_TRACING_ERROR_ATTRIBUTE] = True
                raise

        with contextlib.suppress(TypeError, ValueError):  # some built-in functions have none
            vars(call_rewritten)["__signature__"] = inspect.signature(get_function())
        return call_rewritten

    key = (rewriter, static_argnums, static_argnames, rejects_models)
    jitted = jax.jit(get_wrapper(fn, key, make_wrapper), **options)
    jit_internals.set_original_function(jitted, fn)
    return jitted


def _check_no_models(
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    static_argnums: tuple[int, ...],
    static_argnames: tuple[str, ...],
) -> None:
    dynamic_args = [
        value
        for index, value in enumerate(args)
        if index not in static_argnums and index - len(args) not in static_argnums
    ]
    dynamic_args += [value for name, value in kwargs.items() if name not in static_argnames]
    if model_state.find_models(dynamic_args):
        raise StatefulArgumentError
