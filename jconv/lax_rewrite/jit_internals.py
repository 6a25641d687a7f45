"""Every undocumented attribute of JAX's, NNX's and Equinox's ``jit`` that ``accelerate`` reads."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.layout import Format

Function = Callable[..., Any]

_JITTED_TYPE = type(jax.jit(abs))


def is_jitted(fn: object) -> bool:
    """Whether ``jax.jit`` returned ``fn``. Attributes cannot tell, as decorators copy them."""
    return type(fn) is _JITTED_TYPE


def set_original_function(jitted: Any, fn: Function) -> None:
    """Record that the function of ``jitted`` is a wrapper of ``fn``. This keeps ``fn`` alive."""
    jitted._jconv_wrapper_and_original = (jitted._fun, fn)


def get_original_function(jitted: Any) -> Function:
    """The function from which ``jax.jit``, or ``accelerate``, made ``jitted``."""
    wrapper, original = getattr(jitted, "_jconv_wrapper_and_original", (None, jitted._fun))
    # Decorators copy attributes, so this one may describe a jit that is nested in jitted.
    return original if wrapper is jitted._fun else jitted._fun


def get_jit_options(jitted: Any) -> dict[str, Any]:
    """The keyword arguments of ``jax.jit`` that reproduce ``jitted``.

    The static and the donated arguments are each given both by index and by name.
    """
    info = jitted._jit_info
    names = ["static_argnums", "static_argnames", "donate_argnums", "donate_argnames"]
    names += ["keep_unused", "device", "backend", "inline"]
    options = {name: getattr(info, name) for name in names}
    options["compiler_options"] = dict(info.compiler_options_kvs) or None
    for side in ("in", "out"):
        shardings = getattr(info, f"{side}_shardings_leaves")
        layouts = getattr(info, f"{side}_layouts_leaves")
        formats = [
            sharding if layout is None else Format(layout, sharding)
            for layout, sharding in zip(layouts, shardings)
        ]
        options[f"{side}_shardings"] = getattr(info, f"{side}_shardings_treedef").unflatten(formats)
    return options


def is_locating_nan() -> bool:
    """Whether ``jax.jit`` is running its function op by op, for ``debug_nans`` or ``debug_infs``.

    It does so while it handles the error from the compiled function.
    """
    return type(sys.exception()).__name__ == "InternalFloatingPointError"


def replace_library_jit(
    fn: Any, transform: Callable[[Function, dict[str, Any]], Function]
) -> Function | None:
    """A copy of an ``nnx.jit`` or ``equinox.filter_jit`` function, or None for any other ``fn``.

    Each of them calls one ``jax.jit(function, **options)``. The copy calls
    ``transform(function, options)`` instead.
    """
    library = type(fn).__module__.partition(".")[0]
    attribute = {"flax": "jitted_fn", "equinox": "_cached"}.get(library)
    if attribute is None or not is_jitted(jitted := getattr(fn, attribute, None)):
        return None
    replacement = copy.copy(fn)
    function: Any = get_original_function(jitted)
    if getattr(function, "ctxtag", None) is fn:  # NNX finds its update context by this tag
        function = dataclasses.replace(function, ctxtag=replacement)
    object.__setattr__(replacement, attribute, transform(function, get_jit_options(jitted)))
    return replacement


def unpack_cached_partial(fn: Function) -> functools.partial[Any] | None:
    """The function and the arguments of ``fn`` if ``nnx.cached_partial`` made it, or else None."""
    if not inspect.isfunction(fn) or fn.__code__.co_name != "cache_args_wrapper":
        return None
    closure = inspect.getclosurevars(fn).nonlocals
    return functools.partial(closure["f"], *closure["cached_args"])
