"""Types that the GPU kernels share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

Shape = tuple[int, ...]

# A Pallas reference, a view of one, or its allocation request in a kernel's scratch types.
# JAX exports no type that covers these.
Ref = Any

# Computes the preactivation gradient from (activation_residual, output_grad).
ActivationGradFunction = Callable[[jax.Array, jax.Array], jax.Array]


class GpuFilterGradOutputs(NamedTuple):
    """The outputs of a filter gradient kernel. Those that it does not compute are None."""

    weight_grad: jax.Array  # float32
    bias_grad: jax.Array | None  # float32
    preactivation_grad: jax.Array | None
