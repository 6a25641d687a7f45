"""The names of the TPU configs are keys in the autotuning cache, so they must not change."""

import numpy as np
import pytest

from jconv import algorithms
from jconv.core.problem import Problem
from jconv.core.target import Target
from tests.support.helpers import make_geometry

FLOAT32 = np.dtype(np.float32)
GEOMETRIES = {
    "tpu_sequence": make_geometry((2, 700, 300), (4, 1, 300), groups=300),
    "tpu_depthwise": make_geometry((16, 20, 20, 256), (3, 3, 1, 256), groups=256),
    "tpu_grouped": make_geometry((16, 9, 9, 168), (3, 3, 24, 140), stride=2, groups=7),
    "tpu_dense": make_geometry((16, 64, 64, 3), (7, 7, 3, 64), stride=2),
}
EXPECTED_NAMES = {
    ("tpu_sequence", "forward"): [
        "length=1024 width=384",
        "length=256 width=384",
        "length=512 width=384",
    ],
    ("tpu_sequence", "filter_grad"): [
        "length=1024 width=384",
        "length=256 width=384",
        "length=512 width=384",
    ],
    ("tpu_depthwise", "forward"): [
        "tile=10x20 run=10 images=8 depth=128 width=128",
        "tile=10x10 run=5 images=8 depth=256 width=256",
        "tile=10x10 run=5 images=16 depth=128 width=128",
    ],
    ("tpu_depthwise", "filter_grad"): [
        "tile=10x20 run=10 images=8 depth=128 width=128",
        "tile=10x10 run=5 images=8 depth=256 width=256",
        "tile=10x10 run=5 images=16 depth=128 width=128",
    ],
    ("tpu_grouped", "forward"): [
        "tile=5x5 run=5 images=16 depth=128 width=128",
        "tile=5x5 run=5 images=8 depth=128 width=128",
    ],
    ("tpu_grouped", "filter_grad"): [
        "tile=5x5 run=5 images=16 depth=128 width=128",
        "tile=5x5 run=5 images=8 depth=128 width=128",
    ],
    ("tpu_dense", "forward"): [
        "block=1x4 shifted tile=4x8 run=8 images=16 depth=128 width=256",
        "block=1x4 shifted tile=8x8 run=8 images=16 depth=128 width=128",
        "block=1x2 tile=8x16 run=16 images=8 depth=128 width=128",
    ],
    ("tpu_dense", "filter_grad"): [
        "block=1x4 shifted tile=4x8 run=8 images=16 depth=128 width=256",
        "block=1x4 shifted tile=8x8 run=8 images=16 depth=128 width=128",
        "block=1x2 tile=8x16 run=16 images=8 depth=128 width=128",
    ],
}


@pytest.mark.parametrize(("name", "conv_kind"), EXPECTED_NAMES)
def test_config_names_are_stable(name, conv_kind):
    problem = Problem(conv_kind, GEOMETRIES[name], FLOAT32, FLOAT32)
    config_names = algorithms.ALGORITHMS[name].get_configs_by_name(
        problem, Target("tpu", "TPU v5p")
    )
    assert list(config_names) == EXPECTED_NAMES[name, conv_kind]
