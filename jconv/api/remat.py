"""Policies for ``jax.checkpoint``. JAX's own ``dots_saveable`` does not know jconv's primitive."""

from __future__ import annotations

from typing import Any

import jax
from jax.extend.core import Primitive

from jconv.fusion import region_p
from jconv.primitive import conv_p


def convs_saveable(primitive: Primitive, *_: Any, **__: Any) -> bool:
    """Save the results of jconv's convolutions, and recompute everything else.

    A fused region counts as a convolution: it saves their results, and recomputes elementwise ones.
    """
    return primitive is conv_p or primitive is region_p


def dots_saveable(primitive: Primitive, *args: Any, **params: Any) -> bool:
    """``jax.checkpoint_policies.dots_saveable``, with jconv's convolutions saved as well."""
    saved_by_jax = jax.checkpoint_policies.dots_saveable(primitive, *args, **params)
    return convs_saveable(primitive) or saved_by_jax
