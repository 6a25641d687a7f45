"""Merging of small groups into block-diagonal groups that are wide enough for a matrix unit."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np


def _make_diagonal_mask(out_channels: int, groups: int, groups_per_tile: int) -> np.ndarray:
    """Return ``[groups_per_tile, 1, out_channels]``: true in each output channel's own block."""
    group_index = np.arange(out_channels) // (out_channels // groups)
    return np.arange(groups_per_tile)[:, None, None] == group_index % groups_per_tile


def merge_groups(w: jax.Array, groups: int, groups_per_tile: int) -> jax.Array:
    """Expand ``w [..., in, out]`` to the block-diagonal ``[..., groups_per_tile * in, out]``.

    ``groups_per_tile`` need not divide ``groups``. The off-diagonal zeros propagate a NaN to all
    groups that are merged.
    """
    if groups_per_tile == 1:
        return w
    mask = _make_diagonal_mask(w.shape[-1], groups, groups_per_tile)
    blocks = jnp.where(mask, w[..., None, :, :], 0)
    return blocks.reshape(*w.shape[:-2], -1, w.shape[-1])


def separate_groups(dw: jax.Array, groups: int, groups_per_tile: int) -> jax.Array:
    """Extract the diagonal blocks ``[..., in, out]`` of ``dw [..., groups_per_tile * in, out]``."""
    if groups_per_tile == 1:
        return dw
    blocks = dw.reshape(*dw.shape[:-2], groups_per_tile, -1, dw.shape[-1])
    mask = _make_diagonal_mask(dw.shape[-1], groups, groups_per_tile)
    return jnp.where(mask, blocks, 0).sum(-3)
