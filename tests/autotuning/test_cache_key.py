"""The cache key is a file format, pinned by data/cache_keys.json."""

import dataclasses
import importlib.metadata
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jconv.autotuning import cache_key
from jconv.core.activations import Activation
from jconv.core.geometry import Geometry
from jconv.core.problem import Problem

STORED_KEYS = Path(__file__).with_name("data") / "cache_keys.json"
FLOAT32, BFLOAT16, INT8 = map(np.dtype, (np.float32, jnp.bfloat16, np.int8))
SPATIAL = Geometry(24, (9, 10), 8, 12, (3, 5), (2, 1), (1, 3), ((1, 0), (-1, 4)), 2)
SEQUENCE = Geometry(1, (16,), 4, 4, (4,), (1,), (1,), ((3, 0),), 4)
PROBLEMS = {
    "epilogue": Problem(
        "forward",
        SPATIAL,
        BFLOAT16,
        FLOAT32,
        has_bias=True,
        has_residual=True,
        activation=Activation("leaky_relu", alpha=0.2),
        returns_preactivation=True,
        fast_math=True,
    ),
    "segmented": Problem(
        "input_grad", SEQUENCE, FLOAT32, FLOAT32, lax.Precision.HIGHEST, is_segmented=True
    ),
    "activation_grad": Problem(
        "filter_grad",
        SPATIAL,
        FLOAT32,
        FLOAT32,
        returns_bias_grad=True,
        returns_preactivation_grad=True,
        activation_grad=Activation("relu"),
    ),
    "quantized": Problem(
        "forward", SEQUENCE, INT8, INT8, has_bias=True, requantization_mode="fixed"
    ),
}


def serialize_keys():
    return {
        name: {"file": cache_key.make_file_name(problem), "key": cache_key.make_cache_key(problem)}
        for name, problem in PROBLEMS.items()
    }


def test_keys_equal_the_stored_keys():
    assert serialize_keys() == json.loads(STORED_KEYS.read_text())


def test_every_field_that_affects_a_benchmark_is_in_the_key():
    """A new field fails this until the key and ``PROBLEMS`` cover it."""
    ignored_fields = {"weight_transform", "memory_layout", "mesh_axes"}
    problems = PROBLEMS.values()
    for name in {field.name for field in dataclasses.fields(Problem)} - ignored_fields:
        assert any(
            cache_key.make_cache_key(dataclasses.replace(problem, **{name: getattr(other, name)}))
            != cache_key.make_cache_key(problem)
            for problem in problems
            for other in problems
        ), name
    problem = PROBLEMS["epilogue"]
    for field in dataclasses.fields(Geometry):
        changed = problem.replace_geometry(**{field.name: getattr(SEQUENCE, field.name)})
        assert cache_key.make_cache_key(changed) != cache_key.make_cache_key(problem), field.name


@pytest.mark.parametrize(("platform", "library"), [("cuda", "cudnn"), ("tpu", "libtpu")])
def test_version_key_includes_the_vendor_library(monkeypatch, platform, library):
    uncached = cache_key._get_vendor_library_version.__wrapped__
    monkeypatch.setattr(cache_key, "_get_vendor_library_version", uncached)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "9.9" * (library in name))
    expected = f"{cache_key.make_version_key('cpu')}_{library}-9.9"
    assert cache_key.make_version_key(platform) == expected
