"""Streams in chunks against one pass of the float64 reference."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jconv
from tests.support import reference
from tests.support.boundary_reference import compute_passes
from tests.support.helpers import list_passes, make_case, make_normal_arrays
from tests.support.meshes import AUTO, EXPLICIT, shard_arrays
from tests.support.reference import assert_close

LAYERS = [jconv.streaming_conv, jconv.streaming_conv_transpose]


def run_stream(layer, x, boundaries, axis=1):
    """The concatenated outputs of ``layer`` for the chunks of ``x`` between ``boundaries``."""
    state, outputs = None, []
    for start, stop in itertools.pairwise(boundaries):
        y, state = layer(lax.slice_in_dim(x, start, stop, axis=axis), state=state)
        outputs.append(y)
    return jnp.concatenate(outputs, axis)


def compute_strided_layer(layer, x, w):
    """For four taps of stride 2: the reference's ``y``, and a function from ``dy`` to gradients."""
    if layer is jconv.streaming_conv:
        return compute_passes(x, w, [(3, 0)], stride=2)
    options = {"stride": 2, "pads": [(0, 2)]}
    y = reference.compute_input_grad(x, w, (len(x), 2 * x.shape[1], w.shape[1]), **options)
    return y, lambda dy: (
        reference.compute_forward(dy, w, **options),
        reference.compute_filter_grad(dy, x, w.shape, **options),
    )


# The kernel size, stride, dilation and leading padding. The default cases have a constant state,
# a state that grows, one that shrinks, and a stride that skips the first input of a chunk.
DEFAULT_WINDOWS = [(4, 2, 1, 2), (3, 1, 2, 0), (2, 2, 1, 5), (1, 2, 1, 1)]


@pytest.mark.parametrize(
    ("kernel_size", "stride", "dilation", "before"),
    [
        make_case(*window, is_default=window in DEFAULT_WINDOWS)
        for window in itertools.product([1, 2, 3, 4], [1, 2, 3], [1, 2], [0, 1, 2, 5])
    ],
)
def test_any_chunking_equals_one_pass(kernel_size, stride, dilation, before):
    x, w, bias = make_normal_arrays((2, 9 * stride, 4), (kernel_size, 2, 6), 6)
    options = {"stride": stride, "dilation": dilation, "groups": 2}
    layer = functools.partial(
        jconv.streaming_conv, w=w, bias=bias, padding=[(before, 0)], activation="relu", **options
    )
    actual = jax.jit(lambda x: run_stream(layer, x, [stride * i for i in (0, 0, 1, 2, 2, 9)]))(x)
    y, _ = compute_passes(x, w, [(before, 0)], **options)
    assert_close(actual, np.maximum(y + bias, 0))


@pytest.mark.parametrize(
    ("kernel_size", "stride", "dilation"),
    [
        make_case(*window, is_default=window in [(4, 2, 1), (2, 3, 1), (3, 2, 2)])
        for window in itertools.product([1, 2, 3, 4], [1, 2, 3], [1, 2])
    ],
)
def test_any_chunking_equals_one_transposed_pass(kernel_size, stride, dilation):
    x, w, bias = make_normal_arrays((2, 6, 6), (kernel_size, 2, 6), 4)
    options = {"stride": stride, "dilation": dilation, "groups": 2}
    layer = functools.partial(
        jconv.streaming_conv_transpose, w=w, bias=bias, activation="relu", **options
    )
    actual = jax.jit(lambda x: run_stream(layer, x, (0, 0, 1, 2, 2, 6)))(x)
    y = reference.compute_input_grad(x, w, (2, 6 * stride, 4), **options)
    assert_close(actual, np.maximum(y + bias, 0))


def test_video_with_channels_first_and_padding_modes():
    x, w = make_normal_arrays((1, 4, 5, 4, 2), (3, 3, 3, 2, 2))
    options = {"layout": "NCDHW", "kernel_layout": "DHWIO", "stride": (1, 2, 2)}
    modes, channels_first = ("replicate", "circular", "zeros"), np.moveaxis(x, -1, 1)
    layer = functools.partial(jconv.streaming_conv, w=w, padding_mode=modes, **options)
    y, _ = compute_passes(x, w, [(2, 0), (1, 1), (0, 1)], modes, stride=(1, 2, 2))
    assert_close(run_stream(layer, channels_first, (0, 1, 4), 2), np.moveaxis(y, -1, 1))
    layer = functools.partial(jconv.streaming_conv_transpose, w=w, **options)
    pads = [(0, 2), (0, 1), (0, 1)]
    y = reference.compute_input_grad(x, w, (1, 4, 10, 8, 2), stride=(1, 2, 2), pads=pads)
    assert_close(run_stream(layer, channels_first, (0, 1, 4), 2), np.moveaxis(y, -1, 1))


@pytest.mark.parametrize("layer", LAYERS)
def test_gradient_and_jvp_through_scan_and_vmap(layer):
    x, w = make_normal_arrays((2, 12, 3), (4, 3, 3))

    def run_example(x, w):
        def run_chunk(state, chunk):
            return layer(chunk, w, state=state, stride=2)[::-1]

        _, initial_state = layer(x[:0], w, stride=2)
        return lax.scan(run_chunk, initial_state, x.reshape(3, 4, 3))[1].reshape(-1, 3)

    @jax.jit
    def run_step(x, w):
        y, vjp = jax.vjp(jax.vmap(run_example, (0, None)), x, w)
        return y, *vjp(y), jax.jvp(run_example, (x[0], w), (x[1], 0 * w))[1]

    y, compute_gradients = compute_strided_layer(layer, x, w)
    for actual, expected in zip(run_step(x, w), (y, *compute_gradients(y), y[1])):
        assert_close(actual, expected)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("axis_type", "spec"),
    [
        (EXPLICIT, P("d", "m")),
        make_case(EXPLICIT, P("d", None, "m"), is_default=False),
        make_case(AUTO, P("d", "m"), is_default=False),
    ],
    ids=str,
)
def test_sharded_stream_matches_reference(layer, axis_type, spec):
    x, w = make_normal_arrays((4, 8, 2), (4, 2, 2))

    def compute_loss(w, first_chunk, second_chunk):
        first, state = layer(first_chunk, w, stride=2)
        second, _ = layer(second_chunk, w, state=state, stride=2)
        return (jnp.sum(first**2) + jnp.sum(second**2)) / 2

    mesh, arrays = shard_arrays(axis_type, (w, x[:, :4], x[:, 4:]), (P(), spec, spec))
    with jax.set_mesh(mesh):
        actual = jax.jit(jax.grad(compute_loss))(*arrays)
    y, compute_gradients = compute_strided_layer(layer, x, w)
    assert_close(actual, compute_gradients(y)[1])


@pytest.mark.parametrize("layer", LAYERS)
def test_state_can_be_donated_and_lax_can_run_the_pass(layer):
    x, w = make_normal_arrays((2, 8, 3), (4, 3, 3))
    layer_on_lax = functools.partial(layer, w=w, stride=2, implementation="lax")
    first, state = layer_on_lax(x[:, :4])
    step = jax.jit(lambda state, x: layer_on_lax(x, state=state), donate_argnums=0)
    second, _ = step(state, x[:, 4:])
    assert state.is_deleted() and list_passes(layer_on_lax, x)[0][1] == "lax"
    assert_close(np.concatenate([first, second], 1), compute_strided_layer(layer, x, w)[0])


@pytest.mark.parametrize("layer", LAYERS)
def test_export_with_a_symbolic_batch_and_length(layer):
    x, w = make_normal_arrays((2, 8, 3), (4, 3, 3))
    (x_type,) = jax.export.symbolic_args_specs((x,), "n, 2 * l, _")
    exported = jax.export.export(jax.jit(lambda x: layer(x, w, stride=2)))(x_type)
    assert_close(exported.call(x)[0], compute_strided_layer(layer, x, w)[0])


def test_prepared_weights_and_residual():
    x, w = make_normal_arrays((2, 8, 3), (3, 3, 3))
    actual, _ = jconv.streaming_conv(x, jconv.prepare(w, x.shape, padding="CAUSAL"), residual=x)
    assert_close(actual, compute_passes(x, w, [(2, 0)])[0] + x)


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (LAYERS[0], {"stride": 3}, r"\(2, 8, 3\), with 8 time steps .* stride=3"),
        (LAYERS[0], {"state": np.ones((2, 2, 3))}, r"shape \(2, 2, 3\).* carries \(2, 3, 3\)"),
        (LAYERS[0], {"padding": "SAME"}, r"gives \(1, 2\) in time"),
        (LAYERS[0], {"padding": [(-1, 0)]}, "at least 0"),
        (LAYERS[0], {"padding_mode": "circular"}, "inputs that have not arrived"),
        (LAYERS[1], {"state": np.ones((1, 3, 3))}, r"shape \(1, 3, 3\).* carries \(2, 3, 3\)"),
        (LAYERS[1], {"padding": "SAME"}, "has 'SAME' in time"),
    ],
)
def test_invalid_argument_raises(layer, options, message):
    with pytest.raises(ValueError, match=message):
        layer(np.ones((2, 8, 3)), np.ones((4, 3, 3)), **options)


@pytest.mark.parametrize("has_segments", [False, True])
def test_causal_state_ends_at_each_length(has_segments):
    x, w, state = make_normal_arrays((5, 6, 2), (3, 2), (5, 4, 2))
    lengths, ids = np.array([0, 1, 3, 5, 6]), np.tile([0, 0, 1, 1, 1, 2], (5, 1))
    x[np.arange(6) >= lengths[:, None]] = np.nan
    options = {"state": state, "segment_ids": ids if has_segments else None, "dilation": 2}
    _, actual = jconv.causal_conv1d(x, w, lengths=lengths, **options)
    for row, length in enumerate(lengths):
        inputs = np.concatenate([state[row], x[row, :length]])
        input_ids = np.concatenate([[0] * 4, ids[row, :length] * has_segments])
        np.testing.assert_array_equal(
            actual[row], (inputs * (input_ids == input_ids[-1])[:, None])[-4:]
        )


def test_causal_lengths_under_grad_vmap_and_sharding():
    x, w = make_normal_arrays((4, 6, 2), (3, 2))
    lengths = np.array([1, 3, 4, 6])
    distance = lengths[:, None, None] - np.arange(6)[:, None]
    expected = np.broadcast_to((distance > 0) & (distance <= 2), x.shape)
    compute_grad = jax.grad(lambda x, lengths: jconv.causal_conv1d(x, w, lengths=lengths)[1].sum())
    np.testing.assert_array_equal(jax.jit(jax.vmap(compute_grad))(x, lengths), expected)
    mesh, arrays = shard_arrays(EXPLICIT, (x, lengths), (P("d", "m"), P("d")))
    with jax.set_mesh(mesh):
        np.testing.assert_array_equal(jax.jit(compute_grad)(*arrays), expected)


@pytest.mark.parametrize(
    ("x_shape", "options", "error", "message"),
    [
        ((4, 2), {}, ValueError, r"x\[:, None\] for one token"),
        ((4, 2), {"state": np.ones((4, 2, 2))}, ValueError, r"x\[:, None\] for one token"),
        ((4, 6, 2), {"lengths": [1, 2]}, ValueError, r"lengths has shape \(2,\).* = \(4,\)"),
        ((4, 6, 2), {"lengths": np.ones(4)}, TypeError, "pass integers"),
    ],
)
def test_invalid_causal_argument_raises(x_shape, options, error, message):
    with pytest.raises(error, match=message):
        jconv.causal_conv1d(np.ones(x_shape), np.ones((3, 2)), **options)
