"""Shared-memory buffers, and the TMA copies to and from them.

The part of a box outside its array is loaded as zeros and is not stored, so padding and partial
tiles need no code. A load may start at negative coordinates; a store may not.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.index_math import Index
from pallas_kernels.gpu.kernel_types import Ref
from pallas_kernels.gpu.launch import get_block_index
from pallas_kernels.gpu.tma import TmaBox


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class TmaBuffers:
    """Slots of shared memory that each hold one ``box``.

    Passed among a kernel's scratch types, it reaches the kernel with references in ``refs``.
    """

    refs: Ref  # the kernel's view, followed by any references that a subclass needs
    box: TmaBox = dataclasses.field(metadata={"static": True})

    def __getitem__(self, slot: Index) -> Ref:
        """Return the reference to ``slot``, which has the shape ``box.view_shape``."""
        return self.refs[0].at[slot]

    def issue_load(
        self, array_ref: Ref, starts: Sequence[Index], slot: Index, barrier: Ref
    ) -> None:
        """Start copying the box at ``starts`` to ``slot``. The copy arrives on ``barrier`` once."""
        starts = list(starts)
        if bounds_checks := self._check_unit_axes(array_ref.shape, starts):
            # To load zeros, move the box out of bounds along an axis that TMA does check.
            is_in_bounds = functools.reduce(operator.and_, bounds_checks.values())
            for axis in bounds_checks:
                starts[axis] = jnp.where(is_in_bounds, starts[axis], 0)
            axis = self.box.non_unit_axes[0]
            starts[axis] = jnp.where(is_in_bounds, starts[axis], array_ref.shape[axis])
        self._copy_to_shared(array_ref, starts, slot, barrier)

    def issue_store(self, slot: Index, array_ref: Ref, starts: Sequence[Index]) -> None:
        """Start copying ``slot`` to the box at ``starts``.

        ``plgpu.commit_smem`` must have followed the writes to ``slot``.
        """
        assert not self.box.has_store_overrun(array_ref.shape)
        copy_slot = functools.partial(
            self._copy_to_global, slot, self._slice_array(array_ref, starts)
        )
        if bounds_checks := self._check_unit_axes(array_ref.shape, starts):
            # Callers wait for all but their latest stores. A skipped store is not counted, so it
            # must wait for the earlier ones.
            wait_for_stores = functools.partial(plgpu.wait_smem_to_gmem, 0, wait_read_only=True)
            is_in_bounds = functools.reduce(operator.and_, bounds_checks.values())
            lax.cond(is_in_bounds, copy_slot, wait_for_stores)
        else:
            copy_slot()

    def _check_unit_axes(
        self, array_shape: Sequence[int], starts: Sequence[Index]
    ) -> dict[int, jax.Array]:
        """Return, for each axis of extent 1, whether its start is within ``array_shape``.

        Mosaic GPU drops the bounds of such axes. Starts that are statically in bounds are omitted.
        """
        return {
            axis: (jnp.int32(start) >= 0) & (jnp.int32(start) < size)
            for axis, (start, size) in enumerate(zip(starts, array_shape, strict=True))
            if self.box.extents[axis] == 1 and not (isinstance(start, int) and 0 <= start < size)
        }

    def _slice_array(self, array_ref: Ref, starts: Sequence[Index]) -> Ref:
        dynamic_zero = 0 * get_block_index()  # Pallas rejects a static slice that is out of bounds
        indices = (
            pl.ds(dynamic_zero + start, extent) if extent > 1 else dynamic_zero + start
            for start, extent in zip(starts, self.box.extents)
        )
        return array_ref.at[tuple(indices)]

    def _get_tma_view(self, slot: Index) -> Ref:
        if self.box.matrix_width:
            return self[slot]
        squeezing_indices = (slice(None) if extent > 1 else 0 for extent in self.box.extents)
        return self.refs[0].at[slot, *squeezing_indices]

    def _copy_to_shared(
        self, array_ref: Ref, starts: Sequence[Index], slot: Index, barrier: Ref
    ) -> None:
        source_ref = self._slice_array(array_ref, starts)
        plgpu.copy_gmem_to_smem(source_ref, self._get_tma_view(slot), barrier)

    def _copy_to_global(self, slot: Index, destination_ref: Ref) -> None:
        plgpu.copy_smem_to_gmem(self._get_tma_view(slot), destination_ref)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class AliasedTmaBuffers(TmaBuffers):
    """Matrices with one row for each spatial position of a box, under two aliased views.

    ``refs[0]`` is for wgmma, which reads tiles of eight rows. ``refs[1]`` is for TMA, which copies
    a swizzled box that may start at any position.
    """

    def _get_tma_view(self, slot: Index) -> Ref:
        view, permutation = self.refs[1].at[slot], self.box.inverse_permutation
        return view if list(permutation) == sorted(permutation) else view.transpose(permutation)
