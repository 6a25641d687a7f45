"""Values and errors that JAX's users have reported, named by project and issue number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import P
from numpy.lib.stride_tricks import sliding_window_view

import jconv
from tests.support.helpers import assert_trees_close, make_normal_arrays
from tests.support.meshes import AUTO, EXPLICIT, get_collective_sizes, shard_arrays


def compute_transposed_reference(x, w, stride, size):
    """PyTorch's definition of a transposed layer in one group, before its padding is cropped."""
    y = np.zeros((len(x), w.shape[1], size, size))
    for row, column in np.ndindex(x.shape[2:]):
        patch = y[:, :, row * stride :, column * stride :][:, :, : w.shape[2], : w.shape[3]]
        patch += np.einsum("nc,cfij->nfij", x[:, :, row, column], w)
    return y.astype(np.float32)


@pytest.mark.parametrize("axis_type", [EXPLICIT, AUTO])
def test_xla_47945_a_grouped_layer_keeps_its_batch_sharded(axis_type):
    mesh, args = shard_arrays(
        axis_type, make_normal_arrays((8, 16, 16, 32), (3, 3, 8, 32)), (P("d"), P())
    )
    step = jax.grad(lambda x, w: jnp.sum(jconv.conv(x, w, groups=4) ** 2), (0, 1))
    with jax.set_mesh(mesh):
        assert get_collective_sizes(jax.jit(step).lower(*args).compile()).keys() == {"all-reduce"}


def test_jax_32267_transposed_sizes():
    x, w = make_normal_arrays((1, 2, 8, 8), (2, 3, 3, 3))
    y = jconv.conv_transpose(x, w, stride=2, padding=0, layout="NCHW")
    assert_trees_close(y, compute_transposed_reference(x, w, 2, 17))
    for layers in (jconv.linen, linen):
        layer = layers.ConvTranspose(3, (3, 3), (2, 2), 0)
        y, _ = layer.init_with_output(jax.random.key(0), x.transpose(0, 2, 3, 1))
        assert y.shape == (1, 13, 13, 3)


def test_keras_19871_transposed_groups_with_output_padding():
    x, w = make_normal_arrays((2, 4, 5, 5), (4, 3, 3, 3))
    y = jconv.conv_transpose(x, w, stride=2, padding=1, output_padding=1, groups=2, layout="NCHW")
    groups = [compute_transposed_reference(x[:, i : i + 2], w[i : i + 2], 2, 11) for i in (0, 2)]
    assert_trees_close(y, np.concatenate(groups, 1)[:, :, 1:, 1:])


def test_flax_2993_pytorchs_stem_is_not_same_padding():
    x, w = make_normal_arrays((1, 3, 16, 16), (4, 3, 7, 7))
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (3, 3), (3, 3)]), (7, 7), (2, 3))
    expected = np.einsum("nchwij,fcij->nfhw", windows[:, :, ::2, ::2], w)
    explicit, half, same = (
        jconv.conv(x, w, stride=2, padding=padding, layout="NCHW")
        for padding in (3, "HALF", "SAME")
    )
    assert_trees_close([explicit, half], [expected, expected])
    assert same.shape == expected.shape and np.abs(same - expected).max() > 1


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_jax_14585_narrow_integers_do_not_wrap(dtype, platform, select_for_platform):
    select_for_platform(platform)
    x, w = np.full((1, 3, 3, 2), 40, dtype), np.full((3, 3, 2, 1), 30, np.int8)
    y = jconv.conv(x, w, padding="VALID")
    assert (y.dtype, y.item()) == (np.int32, 21600)


def test_jax_4216_int_stride_is_accepted_and_layout_is_named_in_errors():
    x, w = make_normal_arrays((1, 8, 8, 3), (3, 3, 3, 4))
    assert_trees_close(jconv.conv(x, w, stride=1), jconv.conv(x, w, stride=(1, 1)))
    with pytest.raises(ValueError, match=r'in layout "NCHW".*is x "NHWC"'):
        jconv.conv(x, w.T, layout="NCHW")


@pytest.mark.parametrize("implementation", [None, "lax", "matmul"])
def test_xla_48713_cropping_a_pointwise_layer(implementation):
    def run_jconv(x, w):
        return jconv.conv(x, w, padding=((0, 0), (-5, 1)), implementation=implementation)

    def run_reference(x, w):
        return jnp.pad(x[:, :, 5:], [(0, 0), (0, 0), (0, 1), (0, 0)]) @ w[0, 0]

    *args, dy = make_normal_arrays((1, 15, 6, 8), (1, 1, 8, 8), (1, 15, 2, 8))
    (actual, jconv_vjp), (expected, reference_vjp) = (
        jax.vjp(f, *args) for f in (run_jconv, run_reference)
    )
    assert_trees_close((actual, jconv_vjp(dy)), (expected, reference_vjp(dy)))


def test_marin_8331_causal_conv_with_silu_state_and_segments():
    x, w = make_normal_arrays((1, 12, 5), (4, 5))
    ids, state, chunks = np.repeat([[0, 1]], [5, 7], 1), None, []
    for chunk in (slice(0, 7), slice(7, 12)):
        options = {"state": state, "segment_ids": ids[:, chunk], "activation": "silu"}
        y, state = jconv.causal_conv1d(x[:, chunk], w, **options)
        chunks.append(y[0])
    segments = [np.pad(segment, [(3, 0), (0, 0)]) for segment in (x[0, :5], x[0, 5:])]
    sums = [np.einsum("tck,kc->tc", sliding_window_view(segment, 4, 0), w) for segment in segments]
    assert_trees_close(np.concatenate(chunks), jax.nn.silu(np.concatenate(sums)))
