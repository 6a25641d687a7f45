"""Masks that exclude the products across segment boundaries."""

from __future__ import annotations

from jax import Array

from jconv.algorithms.common.tap_shifts import get_tap_offsets, shift_to_input
from jconv.core.problem import Problem


def make_segment_masks(problem: Problem, first_valid_tap: Array) -> list[Array]:
    """Return, for each tap of the segmented ``problem``, where its product is valid.

    ``first_valid_tap`` and each mask are ``[batch, length, 1]``. The masks have the positions of
    ``x`` for an input gradient, and those of ``y`` otherwise.
    """
    geometry = problem.geometry
    output_masks = [first_valid_tap <= tap for tap in range(geometry.tap_count)]
    if problem.conv_kind != "input_grad":
        return output_masks
    return [
        shift_to_input(geometry, mask, offsets)
        for mask, offsets in zip(output_masks, get_tap_offsets(geometry))
    ]
