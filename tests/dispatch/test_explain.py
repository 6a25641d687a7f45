"""`jconv.explain`."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jconv
from tests.support.helpers import list_passes

X = jax.ShapeDtypeStruct((4, 8, 8, 16), jnp.float32)
W = jax.ShapeDtypeStruct((3, 3, 8, 16), jnp.float32)
OPTIONS = {"stride": 2, "groups": 2, "activation": "relu"}


def test_report_prints_one_row_for_each_pass():
    step = jax.value_and_grad(lambda w, x: jconv.conv(x, w, **OPTIONS).sum())
    header, forward, filter_grad = str(jconv.explain(step, W, X)).splitlines()
    assert header.split() == ["pass", "shapes", "dtype", "fused", "algorithm", "config"]
    assert " ".join(forward.split()) == (
        "forward x 4x8x8x16, w 3x3x8x16, stride 2x2, groups 2 float32 relu direct -"
    )
    assert filter_grad.startswith("filter_grad")
    assert header.index("algorithm") == forward.index("direct") == filter_grad.index("direct")
    assert "no jconv convolution" in str(jconv.explain(jnp.sin, np.ones(3)))


def test_reasons_omit_the_kernels_of_other_platforms():
    report = jconv.explain(jconv.conv, X, W, **OPTIONS)
    reasons = report.format_reasons()
    assert "runs direct on cpu" in reasons
    assert "not winograd: needs fast_math=True" in reasons
    assert "not depthwise: needs one input channel in each group, not 8" in reasons
    assert "hopper" not in reasons and "tpu" not in reasons
    (entry,) = report
    assert (entry.problem.conv_kind, entry.algorithm, entry.setting) == ("forward", "direct", "")
    assert dict(entry.rejected)["hopper_depthwise"] == "is a kernel for cuda, not cpu"


def test_function_that_has_already_run_is_explained():
    function, x = jax.jit(jconv.conv), np.ones((1, 1, 1), np.float32)
    function(x, x)
    assert list_passes(function, x, x) == list_passes(function, x, x) == [("forward", "direct")]


def test_nnx_step_that_updates_in_place_is_explained():
    @nnx.jit
    def train_step(model, x):
        gradients = nnx.grad(lambda model: jnp.sum(model(x) ** 2))(model)
        nnx.update(model, gradients)

    model = jconv.nnx.Conv(2, 2, 1, rngs=nnx.Rngs(0))
    assert list(dict(list_passes(train_step, model, np.ones((1, 3, 2))))) == [
        "forward",
        "filter_grad",
    ]
