"""Geometry, as ConvSpec reports it."""

import dataclasses
import itertools
import json
import math

import jax
import numpy as np
import pytest

import jconv
from jconv import ConvSpec


@pytest.mark.parametrize(
    ("size", "kernel_size", "stride", "dilation", "expected"),
    [
        (5, 3, 1, 1, {"SAME": (1, 1), "SAME_LOWER": (1, 1), "HALF": (1, 1)}),
        (5, 4, 1, 1, {"SAME": (1, 2), "SAME_LOWER": (2, 1), "HALF": (2, 1)}),
        (6, 3, 2, 1, {"SAME": (0, 1), "SAME_LOWER": (1, 0), "HALF": (1, 1)}),
        (6, 2, 2, 1, {"SAME": (0, 0), "SAME_LOWER": (0, 0), "HALF": (1, 0)}),
        (224, 7, 2, 1, {"SAME_UPPER": (2, 3), "SAME_LOWER": (3, 2), "HALF": (3, 3)}),
        (7, 3, 1, 2, {"SAME": (2, 2), "CAUSAL": (4, 0), "FULL": (4, 4), "VALID": (0, 0)}),
        (8, 1, 4, 1, {"SAME": (0, 0)}),
    ],
)
def test_named_padding_gives_expected_pads(size, kernel_size, stride, dilation, expected):
    actual = {
        name: ConvSpec((1, size, 1), 1, kernel_size, stride, name, dilation).pads[0]
        for name in expected
    }
    assert actual == expected


def test_same_padding_matches_lax():
    sizes = itertools.product(range(1, 12), range(1, 6), range(1, 5), ["SAME", "SAME_LOWER"])
    for size, kernel_size, stride, name in sizes:
        spec = ConvSpec((1, size, 9, 1), 1, kernel_size, (stride, 2), name)
        assert list(spec.pads) == jax.lax.padtype_to_pads(
            (size, 9), (kernel_size, kernel_size), (stride, 2), name
        )
        assert spec.output_shape == (1, math.ceil(size / stride), 5, 1)


def test_shapes_and_costs():
    spec = ConvSpec((8, 7, 5, 6), 4, 3, stride=2, groups=2)
    assert (spec.output_shape, spec.kernel_shape) == ((8, 4, 3, 4), (3, 3, 3, 4))
    assert (spec.num_params, spec.flops) == (108, 2 * 108 * 8 * 4 * 3)
    channels_first = ConvSpec((8, 6, 7, 5), 4, 3, stride=2, groups=2, layout="NCHW")
    assert (channels_first.output_shape, channels_first.kernel_shape) == (
        (8, 4, 4, 3),
        (4, 3, 3, 3),
    )
    assert dataclasses.replace(channels_first, kernel_layout="OHWI").kernel_shape == (4, 3, 3, 3)


def test_replace_recomputes_pads():
    spec = ConvSpec((1, 6, 1), 1, 3, stride=2)
    resized = dataclasses.replace(spec, input_shape=(1, 7, 1))
    assert (spec.output_shape[1], resized.output_shape[1], resized.pads) == (3, 4, ((1, 1),))


def test_output_shape_matches_conv():
    options = {"stride": (2, 3), "padding": ["FULL", (2, -1)], "dilation": 2, "layout": "NCHW"}
    spec = ConvSpec((2, 3, 4, 9, 8), 5, (2, 3), **options)
    x, w = np.zeros(spec.input_shape), np.zeros(spec.kernel_shape)
    assert jax.eval_shape(lambda: jconv.conv(x, w, **options)).shape == spec.output_shape


def test_json_round_trip():
    spec = ConvSpec(np.array([2, 9, 8, 4]), np.int64(6), 3, padding=["same", (1, -1)], groups=2)
    assert (
        ConvSpec.from_json(spec.to_json()) == ConvSpec.from_json("\ufeff" + spec.to_json()) == spec
    )
    assert len({spec, dataclasses.replace(spec)}) == 1


def test_version_1_json_loads():
    text = """{"version": 1, "input_shape": [2, 4, 9, 8], "features": 6, "kernel_size": [3, 2],
        "stride": [2, 1], "padding": ["SAME", [1, 0]], "dilation": [1, 2], "groups": 2,
        "layout": "NCHW", "kernel_layout": "OHWI"}"""
    spec = ConvSpec.from_json(text)
    assert (spec.output_shape, spec.kernel_shape) == ((2, 6, 5, 7), (6, 3, 2, 2))
    assert json.loads(spec.to_json()) == json.loads(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"version": 2}', "version=2.*upgrade"), ("[]", "JSON object"), ('{"size": 1}', "'size'")],
)
def test_invalid_json_raises(text, message):
    with pytest.raises(ValueError, match=message):
        ConvSpec.from_json(text)


def test_str_summarizes_shapes_and_costs():
    spec = jconv.ConvSpec((8, 16, 32, 32), 64, 3, stride=2, groups=2, layout="NCHW")
    assert str(spec).splitlines() == [
        "input      (8, 16, 32, 32) NCHW",
        "kernel     (64, 8, 3, 3) OIHW",
        "output     (8, 64, 16, 16)",
        "window     stride (2, 2), dilation (1, 1), groups 2",
        "padding    SAME = ((0, 1), (0, 1))",
        "parameters 4,608",
        "FLOPs      18,874,368",
        "bytes      1,067,008 in float32",
    ]
    assert spec.num_bytes("bfloat16") == 2 * (131072 + 4608 + 131072)
