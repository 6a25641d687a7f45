"""Seeded random calls of ``conv_general_dilated`` that cover its whole signature."""

import random

import numpy as np
from jax import lax


def generate_call(seed):
    """The shapes of lhs and rhs, and the keyword arguments of one call."""
    rng = random.Random(seed)
    rank = rng.choice([0, 1, 1, 1, 2, 2, 2, 2, 3])

    def generate_factors():
        """Strides or dilations, which are all 1 in half of the calls."""
        is_random = rng.random() < 0.5
        return tuple(rng.choice((1, 2, 3)) if is_random else 1 for _ in range(rank))

    def generate_count():
        return rng.choice([1, 2, 3, 8])

    group_count = rng.choice([1, 2, 4])
    groups_batch = rng.random() < 0.35
    feature_group_count, batch_group_count = (1, group_count) if groups_batch else (group_count, 1)
    lhs_dilation = generate_factors()
    input_size = tuple(rng.randint(1, 9) for _ in range(rank))
    padding = [(rng.randint(-1, 4), rng.randint(0, 4)) for _ in range(rank)]
    padding = [pair[:: rng.choice([1, -1])] for pair in padding]
    if max(lhs_dilation, default=1) == 1 and rank and rng.random() < 0.4:
        padding = rng.choice(["SAME", "VALID", "SAME_LOWER"])
    group_in_channels = generate_count()
    batch = generate_count() * batch_group_count
    out_channels = generate_count() * group_count
    kernel_size = tuple(rng.randint(1, 4) for _ in range(rank))
    lhs_shape = (batch, group_in_channels * feature_group_count, *input_size)
    rhs_shape = (out_channels, group_in_channels, *kernel_size)
    axis_specs = [tuple(rng.sample(range(rank + 2), rank + 2)) for _ in range(3)]
    if rng.random() < 0.3:  # the axis order of a filter gradient
        axis_specs[:2] = [(rank + 1, 0, *range(1, rank + 1))] * 2
    shapes = [
        tuple(shape[axis] for axis in np.argsort(axis_spec))
        for shape, axis_spec in zip((lhs_shape, rhs_shape), axis_specs)
    ]
    return shapes, {
        "window_strides": generate_factors(),
        "padding": padding,
        "lhs_dilation": lhs_dilation,
        "rhs_dilation": generate_factors(),
        "dimension_numbers": lax.ConvDimensionNumbers(*axis_specs),
        "feature_group_count": feature_group_count,
        "batch_group_count": batch_group_count,
    }


def run_prepadded_lax_conv(lhs, rhs, *, padding, lhs_dilation, dimension_numbers, **options):
    """lax's convolution after ``lax.pad``, as some versions of XLA mishandle negative padding."""
    if not isinstance(padding, str):
        padding_config = [(0, 0, 0)] * lhs.ndim
        for axis, pair, dilation in zip(dimension_numbers.lhs_spec[2:], padding, lhs_dilation):
            padding_config[axis] = (*pair, dilation - 1)
        lhs = lax.pad(lhs, np.zeros((), lhs.dtype), padding_config)
        padding = [(0, 0)] * len(padding)
    return lax.conv_general_dilated(
        lhs, rhs, padding=padding, dimension_numbers=dimension_numbers, **options
    )
