"""The callable that ``accelerate`` returns: ``jax.jit`` first, then a fallback if that refuses."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Hashable
from typing import Any

import jax

from jconv.lax_rewrite import flat_call, jit_cache, jit_internals, model_state, scalar_arguments
from jconv.lax_rewrite.flat_call import Arguments, DeclaredStatic, FlatCall
from jconv.lax_rewrite.jaxpr_rewriter import Rewriter
from jconv.lax_rewrite.jit_internals import Function
from jconv.lax_rewrite.scalar_arguments import Indices, StaticIndexCache


def wrap_function(fn: Function, rewriter: Rewriter | None, options: dict[str, Any]) -> Any:
    """``fn``, compiled, with its convolutions replaced by ``rewriter`` if there is one.

    ``options`` has the static and donated arguments for ``jax.jit``. If ``fn`` is already jitted,
    the result is the same kind of function with the same options, plus these. If it is already
    accelerated, ``rewriter`` replaces the earlier one.
    """
    model_state.check_not_keras_loop(fn)
    if isinstance(fn, AcceleratedFunction):
        function = fn.original_function
        return AcceleratedFunction(function, rewriter, _add_options(function, fn.options, options))
    if jit_internals.is_jitted(fn):
        function = jit_internals.get_original_function(fn)
        options = _add_options(function, jit_internals.get_jit_options(fn), options)
        return jit_cache.make_rewritten_jit(function, rewriter, options)
    if not options and (wrapped := _wrap_indirect_jit(fn, rewriter)) is not None:
        return wrapped
    return AcceleratedFunction(fn, rewriter, _resolve_options(fn, options))


def _wrap_indirect_jit(fn: Function, rewriter: Rewriter | None) -> Function | None:
    """``wrap_function`` of a jitted method or of NNX's or Equinox's jit, or else None."""
    if inspect.ismethod(fn) and jit_internals.is_jitted(fn.__func__):
        return types.MethodType(wrap_function(fn.__func__, rewriter, {}), fn.__self__)
    if (partial := jit_internals.unpack_cached_partial(fn)) is not None:
        return sys.modules["flax.nnx"].cached_partial(
            wrap_function(partial.func, rewriter, {}), *partial.args, graph=True, graph_updates=True
        )
    return jit_internals.replace_library_jit(
        fn, lambda function, options: jit_cache.make_rewritten_jit(function, rewriter, options)
    )


def _add_options(fn: Function, existing: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """The jit options ``existing`` for ``fn``, plus the static and donated arguments ``added``."""
    return existing | {
        name: tuple(dict.fromkeys((*existing[name], *values)))
        for name, values in _resolve_options(fn, added).items()
    }


def _resolve_options(fn: Function, options: dict[str, Any]) -> dict[str, Any]:
    """The static and donated arguments in ``options``, checked, both by index and by name."""
    resolved = jit_internals.get_jit_options(jax.jit(functools.partial(fn), **options))
    names = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
    return {name: resolved[name] for name in names}


class AcceleratedFunction:
    """``jax.jit(fn, **options)`` with replaced convolutions, which accepts more arguments.

    A call goes straight to JAX's C++ dispatch. One that JAX refuses, or that has a model to
    update, is flattened in Python instead. After such a call every call is inspected first, which
    avoids repeating a failed trace. The path that a call takes depends only on its arguments.
    """

    def __init__(self, fn: Function, rewriter: Rewriter | None, options: dict[str, Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.original_function = fn
        self._rewriter = rewriter
        self.options = options
        self._bound_models = model_state.find_bound_models(fn)
        self._inspects_calls = bool(self._bound_models)
        self._jitted = jit_cache.make_rewritten_jit(fn, rewriter, options, rejects_models=True)
        self._static_index_caches: dict[Hashable, StaticIndexCache] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        jit_error = None
        if not self._inspects_calls:
            try:
                return self._jitted(*args, **kwargs)
            except Exception as error:
                if jax.config.jax_disable_jit:
                    raise
                jit_error = error
        elif jax.config.jax_disable_jit:
            return self.original_function(*args, **kwargs)
        result = self._inspect_and_call(args, kwargs, jit_error)
        self._inspects_calls = True
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"jconv.accelerate({self.original_function!r})"

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """Trace for these arguments, as ``jax.jit(fn).trace`` does. No model is updated."""
        if not self._bound_models and not model_state.find_models((args, kwargs)):
            return self._jitted.trace(*args, **kwargs)
        # A new function is traced anew, so the bound models are read at their current values.
        function = functools.partial(self.original_function)
        jitted = jit_cache.make_rewritten_jit(function, self._rewriter, self.options)
        return jitted.trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Lower for these arguments, as ``jax.jit(fn).lower`` does. No model is updated."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the result, as ``jax.jit(fn).eval_shape`` gives them."""
        return self.trace(*args, **kwargs).out_info

    def clear_cache(self) -> None:
        """Discard the traces and executables, so that the next call reads closures again."""
        for jitted in (self._jitted, self._flat_jitted):
            jitted.clear_cache()
            function = jit_internals.get_original_function(jitted)
            if inspect.isfunction(function):
                inner_jitted: Any = jax.jit(function)
                inner_jitted.clear_cache()
        self._static_index_caches.clear()

    @functools.cached_property
    def _flat_jitted(self) -> Any:
        def make_flat_function(get_function: jit_cache.FunctionReference) -> Function:
            def call_flat(static: Any, donated: list[Any], arguments: list[Any]) -> Any:
                return flat_call.call_flat(get_function(), static, donated, arguments)

            return call_flat

        function = jit_cache.get_wrapper(self.original_function, "flat", make_flat_function)
        options = {"static_argnums": (0,), "donate_argnums": (1,)}
        return jit_cache.make_rewritten_jit(function, self._rewriter, options)

    def _inspect_and_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], jit_error: Exception | None
    ) -> Any:
        """Call the function. ``jit_error`` is the error of ``self._jitted``, if it was tried."""
        arguments = self._mark_static_arguments(args, kwargs)
        models = model_state.find_models(arguments)
        with model_state.open_update_context(models):
            call = FlatCall(
                self.original_function,
                model_state.split_models(arguments) if models else arguments,
                self.options["donate_argnums"],
                self.options["donate_argnames"],
            )
            if models or call.has_static_leaves:
                jit_error = None
            is_refused = (
                call.has_static_leaves
                or any(isinstance(model, model_state.get_keras_types()) for model in models)
                or (bool(self._static_index_caches) and call.signature in self._static_index_caches)
            )
            if not is_refused and jit_error is None:
                try:
                    if not models:
                        return self._jitted(*args, **kwargs)
                    outputs = call.run(self._flat_jitted, None)
                except Exception as error:
                    jit_error = error
                else:
                    return model_state.apply_updates(models, *outputs)
            outputs = call.run(self._flat_jitted, self._get_static_indices(call, jit_error))
            return model_state.apply_updates(models, *outputs)

    def _mark_static_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        marked_args, marked_kwargs = list(args), dict(kwargs)
        for index in self.options["static_argnums"]:
            if -len(args) <= index < len(args):
                marked_args[index] = DeclaredStatic(type(args[index]), args[index])
        for name in kwargs.keys() & self.options["static_argnames"]:
            marked_kwargs[name] = DeclaredStatic(type(kwargs[name]), kwargs[name])
        return Arguments(self._bound_models, tuple(marked_args), marked_kwargs)

    def _get_static_indices(self, call: FlatCall, jit_error: Exception | None) -> Indices:
        """The scalars that must be static in ``call``, which failed with ``jit_error`` if tried."""
        if jit_error is not None:
            # Without scalars, only a result that is not an array, a TypeError, can be helped.
            is_recoverable = bool(call.scalar_indices) or isinstance(jit_error, TypeError)
            if not (is_recoverable and jit_cache.is_tracing_error(jit_error)):
                raise jit_error
        cache = self._static_index_caches.get(call.signature, StaticIndexCache())
        if (indices := cache.get_indices(call.leaves)) is not None:
            return indices

        def trace_call(static_indices: Indices) -> None:
            self._flat_jitted.trace(*call.get_flat_arguments(static_indices))

        try:
            indices = scalar_arguments.find_static_indices(
                trace_call, call.scalar_indices, call.get_traceable_indices()
            )
        except Exception:
            if jit_error is None or call.scalar_indices:
                raise
            raise jit_error from None  # the same error, with the names of the arguments
        cache.add_indices(call.leaves, indices)
        self._static_index_caches[call.signature] = cache
        return indices
