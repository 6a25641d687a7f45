"""Blocks that do not divide their axis, and the workspace limit that blocking exists for."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jconv
from jconv.algorithms.xla import blocking
from jconv.benchmarking import programs, workloads
from tests.support.helpers import check_passes, list_passes, make_geometry, make_normal_arrays

WORKLOADS = workloads.read_workloads(workloads.SUITE_PATH, on_cpu=True)
DEFAULT_WORKLOAD_STEP = 5  # the others are exhaustive


@pytest.mark.parametrize(
    ("geometry", "block_size"),
    [
        (make_geometry((7, 5, 2), (3, 2, 3)), 15),
        (make_geometry((1, 83, 2), (3, 2, 3), stride=2), 4),
        (make_geometry((1, 83, 2), (2, 2, 3), stride=5, padding=((-3, 4),)), 3),
        (make_geometry((2, 43, 47, 2), (3, 2, 2, 3), stride=(1, 3), dilation=(2, 1)), 20),
    ],
)
def test_overlapping_last_blocks_match_the_reference(monkeypatch, geometry, block_size):
    block_counts = {}

    def choose_small_block_size(problem, **_):
        if problem.geometry == geometry:
            _, block_counts[problem.conv_kind] = blocking.get_block_geometry(problem, block_size)
        return block_size

    monkeypatch.setattr(blocking, "choose_block_size", choose_small_block_size)
    check_passes(geometry, "lax")
    assert len(block_counts) == 3 and min(block_counts.values()) > 2


def test_a_depthwise_layer_in_a_loop_allocates_no_patches():
    def map_over_filters(x, filters):
        return jax.lax.map(lambda w: jconv.conv(x, w, groups=32).max(), filters)

    x, filters = make_normal_arrays((4, 32, 32, 32), (3, 3, 3, 1, 32))
    assert list_passes(map_over_filters, x, filters) == [("forward", "depthwise")]
    memory = jax.jit(map_over_filters).lower(x, filters).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 3 * x.nbytes


@pytest.mark.parametrize(
    ("workload", "dtype"),
    [
        pytest.param(
            workload,
            np.dtype(jnp.bfloat16 if index % 2 else jnp.float32),
            id=workload.name,
            marks=[pytest.mark.exhaustive] if index % DEFAULT_WORKLOAD_STEP else [],
        )
        for index, workload in enumerate(WORKLOADS)
    ],
)
def test_training_step_workspace_is_bounded_at_ten_times_the_batch(workload, dtype):
    geometry = dataclasses.replace(workload.geometry, batch=10 * workload.geometry.batch)
    workload = dataclasses.replace(workload, geometry=geometry)
    operand_types = programs.get_operand_types(workload, dtype)
    step, _ = programs.make_program(
        "step", programs.make_jconv_layer(workload, None), *operand_types
    )
    memory = jax.jit(step).lower(*operand_types).compile().memory_analysis()
    operand_bytes = dtype.itemsize * sum(math.prod(operand.shape) for operand in operand_types)
    assert memory.temp_size_in_bytes <= 2 * operand_bytes + (64 << 20)
