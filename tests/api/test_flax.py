"""The layers against Flax's own: the same parameters, results and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jconv
from tests.support import reference
from tests.support.helpers import (
    assert_trees_close,
    list_passes,
    make_covering_cases,
    make_normal_arrays,
)

MASK = np.arange(3 * 4 * 6).reshape(3, 4, 6) % 2
CASES = [
    ("Conv", {"kernel_size": (3, 3)}),
    ("Conv", {"kernel_size": 4, "padding": "CAUSAL", "kernel_dilation": 2, "use_bias": False}),
    ("Conv", {"kernel_size": (2, 3), "strides": (2, 1), "padding": "SAME_LOWER"}),
    ("Conv", {"kernel_size": (4, 3), "strides": 2, "padding": "CIRCULAR"}),
    ("Conv", {"kernel_size": (2, 3), "kernel_dilation": (3, 1), "padding": "REFLECT"}),
    ("Conv", {"kernel_size": (3, 3), "padding": [(2, 0), 1], "feature_group_count": 2}),
    ("Conv", {"kernel_size": (3, 2), "padding": 1, "input_dilation": 2, "feature_group_count": 2}),
    ("Conv", {"kernel_size": 3, "padding": [(4, -1)], "input_dilation": 3, "strides": 2}),
    ("Conv", {"kernel_size": (2, 2, 2), "strides": None, "padding": "VALID"}),
    ("Conv", {"kernel_size": 3, "mask": MASK}),
    ("Conv", {"kernel_size": (3, 3), "dtype": jnp.bfloat16}),
    ("ConvTranspose", {"kernel_size": (3, 4), "strides": (2, 2)}),
    ("ConvTranspose", {"kernel_size": (1, 2), "strides": (2, 3), "transpose_kernel": True}),
    ("ConvTranspose", {"kernel_size": (2, 5), "strides": (3, 2), "padding": "VALID"}),
    ("ConvTranspose", {"kernel_size": (3, 3), "strides": 2, "padding": 0}),
    ("ConvTranspose", {"kernel_size": 2, "strides": 2, "padding": [(4, -1)], "use_bias": False}),
    ("ConvTranspose", {"kernel_size": (3, 2), "strides": (2, 1), "kernel_dilation": (2, 3)}),
    ("ConvTranspose", {"kernel_size": (4, 3), "strides": (1, 2), "padding": "CIRCULAR"}),
    ("ConvTranspose", {"kernel_size": 4, "padding": "CIRCULAR", "transpose_kernel": True}),
    ("ConvTranspose", {"kernel_size": 3, "mask": MASK}),
]


def initialize_normal(key, shape, dtype):
    """An initializer that, unlike Flax's, compiles nothing for each new shape."""
    return jnp.asarray(make_normal_arrays(shape, dtype=dtype)[0] / 3)


def build_layer(api, layers, name, x, features=6, **options):
    """The parameters of the layer ``name`` in the module ``layers``, and its apply function."""
    options = {"kernel_init": initialize_normal, **options}
    if api == "linen":
        layer = getattr(layers, name)(features, **options)
        return layer.init(jax.random.key(1), x), layer.apply
    layer = getattr(layers, name)(x.shape[-1], features, rngs=nnx.Rngs(1), **options)
    graph, parameters, other_state = nnx.split(layer, nnx.Param, ...)
    return parameters, lambda parameters, x: nnx.merge(graph, parameters, other_state)(x)


@pytest.fixture(params=["linen", "nnx"])
def api(request):
    return request.param


def get_flax_module(api):
    return {"linen": linen, "nnx": nnx}[api]


@pytest.mark.parametrize(("case", "api"), make_covering_cases(CASES, ["linen", "nnx"]))
def test_parameters_outputs_and_gradients_match_flax(case, api):
    name, options = case
    (x,) = make_normal_arrays((2, *(5, 6, 3)[: np.size(options["kernel_size"])], 4))
    options = {**options, "bias_init": initialize_normal}
    expected, flax_apply = build_layer(api, get_flax_module(api), name, x, **options)
    actual, apply = build_layer(api, getattr(jconv, api), name, x, activation="elu", **options)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)

    def compute_output_and_grads(apply_layer):
        y, vjp = jax.vjp(apply_layer, expected, x)
        return y, vjp(y)

    results = jax.jit(
        lambda: (
            compute_output_and_grads(apply),
            compute_output_and_grads(lambda *args: jax.nn.elu(flax_apply(*args))),
        )
    )()
    assert_trees_close(*results, 3e-2 if "dtype" in options else 1e-5)


@pytest.mark.parametrize(
    ("name", "batch"), make_covering_cases(["Conv", "ConvTranspose"], [(), (2, 3)])
)
def test_any_number_of_batch_axes_matches_flax(api, name, batch):
    (x,) = make_normal_arrays((*batch, 5, 4))
    (parameters, jconv_apply), (_, flax_apply) = (
        build_layer(api, layers, name, x, kernel_size=3, strides=2, padding="CIRCULAR")
        for layers in (getattr(jconv, api), get_flax_module(api))
    )
    assert_trees_close(jconv_apply(parameters, x), flax_apply(parameters, x))


def test_linen_parameter_paths_match_flax():
    def init_model(layers):
        class Model(linen.Module):
            @linen.compact
            def __call__(self, x):
                return layers.ConvTranspose(2, 3)(layers.Conv(2, 3)(layers.Conv(2, 3)(x)))

        return Model().init(jax.random.key(0), jnp.ones((1, 4, 2)))

    jax.tree.map(np.testing.assert_array_equal, init_model(jconv.linen), init_model(linen))


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_default_nnx_parameters_match_flax(name):
    jconv_layer, flax_layer = (
        getattr(layers, name)(2, 2, 3, rngs=nnx.Rngs(0)) for layers in (jconv.nnx, nnx)
    )
    jax.tree.map(np.testing.assert_array_equal, nnx.state(jconv_layer), nnx.state(flax_layer))


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_conv_transpose_with_groups_and_output_padding(api, transpose_kernel):
    (x,) = make_normal_arrays((2, 5, 4))
    parameters, apply = build_layer(
        api, getattr(jconv, api), "ConvTranspose", x, kernel_size=3, strides=2, padding=1,
        feature_group_count=2, output_padding=1, use_bias=False, transpose_kernel=transpose_kernel,
    )  # fmt: skip
    (w,) = jax.tree.leaves(parameters)
    if transpose_kernel:
        expected = reference.compute_input_grad(x, w, (2, 10, 6), groups=2, stride=2, pads=1)
    else:
        dilated_input = np.zeros((2, 9, 4))
        dilated_input[:, ::2] = x
        expected = reference.compute_forward(dilated_input, w, groups=2, pads=(1, 2))
    reference.assert_close(apply(parameters, x), expected)


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_implementation_and_activation_function_reach_the_problem(api, name):
    (x,) = make_normal_arrays((1, 4, 4, 4))
    options = {"kernel_size": (3, 3), "implementation": "winograd", "activation": nnx.relu}
    parameters, apply = build_layer(api, getattr(jconv, api), name, x, **options)
    (selected,) = jconv.explain(apply, parameters, x)
    assert (selected.algorithm, selected.problem.activation.name) == ("winograd", "relu")


def test_custom_conv_general_dilated_replaces_jconv(api):
    (x,) = make_normal_arrays((1, 4, 4))

    def return_constant(*args, **kwargs):
        return jnp.full_like(jax.lax.conv_general_dilated(*args, **kwargs), 5)

    options = {"kernel_size": 3, "conv_general_dilated": return_constant, "activation": "relu1"}
    parameters, apply = build_layer(api, getattr(jconv, api), "Conv", x, **options)
    np.testing.assert_array_equal(apply(parameters, x), np.ones((1, 4, 6)))
    assert list_passes(apply, parameters, x) == []


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_preferred_element_type_matches_flax(name):
    (x,) = make_normal_arrays((1, 4, 4))
    options = {"kernel_size": 3, "dtype": jnp.bfloat16, "preferred_element_type": jnp.float32}
    (parameters, jconv_apply), (_, flax_apply) = (
        build_layer("nnx", layers, name, x, **options) for layers in (jconv.nnx, nnx)
    )
    assert_trees_close(jconv_apply(parameters, x), flax_apply(parameters, x))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Conv", {"feature_group_count": 3}, "feature_group_count=3 must divide .* 4 channels"),
        ("Conv", {"input_dilation": 2}, "padding='SAME' has no meaning with input_dilation"),
        ("Conv", {"mask": np.ones(3)}, r"mask has shape \(3,\); pass the kernel's, \(3, 4, 6\)"),
        ("Conv", {"strides": (1, 2)}, r"strides=\(1, 2\) has 2 entries for a 1-D"),
        ("ConvTranspose", {"padding": "REFLECT"}, "padding='REFLECT' is unknown"),
        ("ConvTranspose", {"padding": "CIRCULAR", "output_padding": 1}, "output_padding=1 has no"),
    ],
)
def test_invalid_argument_raises(api, name, options, message):
    (x,) = make_normal_arrays((1, 5, 4))
    with pytest.raises(ValueError, match=message):
        parameters, apply = build_layer(api, getattr(jconv, api), name, x, kernel_size=3, **options)
        apply(parameters, x)
