"""``causal_conv1d`` against a loop over positions, and against itself when decoding."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from jconv import causal_conv1d
from jconv.core.problem import CONV_KINDS
from tests.support import reference
from tests.support.gpu import BF16
from tests.support.helpers import (
    assert_trees_close,
    list_passes,
    make_case,
    make_covering_cases,
    make_normal_arrays,
)
from tests.support.meshes import AUTO, EXPLICIT, get_collective_sizes, shard_arrays

IMPLEMENTATIONS = [None, "lax", pytest.param("gpu_interpret", marks=pytest.mark.kernel)]


def compute_reference(x, w, bias, state, ids, dilation=1, xp=np):
    """The output and the new state. ``xp=np`` computes in float64; ``xp=jnp`` is differentiable."""
    length, state_length = x.shape[1], state.shape[1]
    if xp is np:
        x, w, bias, state = map(reference.widen_dtype, (x, w, bias, state))
    segment_index = np.cumsum(np.diff(ids, prepend=ids[:, :1]) != 0, axis=1)
    segment_index = np.pad(segment_index, ((0, 0), (state_length, 0)))[..., None]
    extended_input, preactivation = xp.concatenate([state, x], 1), bias[None, None]
    for tap in range(len(w)):
        window = slice(tap * dilation, tap * dilation + length)
        is_same_segment = segment_index[:, window] == segment_index[:, state_length:]
        inputs = xp.where(is_same_segment, extended_input[:, window], 0)
        preactivation = preactivation + inputs * w[tap][None, None]
    is_last_segment = segment_index[:, length:] == segment_index[:, -1:]
    new_state = xp.where(is_last_segment, extended_input[:, length:], 0)
    return preactivation / (1 + xp.exp(-preactivation)), new_state


def make_operands(length, kernel_size, dilation=1, batch=2, channels=8):
    """Random ``x``, ``w``, ``bias``, ``state`` and ``segment_ids``."""
    state_shape = (batch, (kernel_size - 1) * dilation, channels)
    arrays = make_normal_arrays(
        (batch, length, channels), (kernel_size, channels), channels, state_shape
    )
    is_boundary = np.random.default_rng(length).random((batch, length)) < 0.25
    ids = np.cumsum(is_boundary, 1) % 2  # so that an id recurs within the receptive field
    return *arrays, ids.astype(np.int32)


def run_layer(x, w, bias, state, ids, **options):
    return causal_conv1d(x, w, bias, state=state, segment_ids=ids, activation="silu", **options)


def make_grad_function(fn):
    def compute_loss(*arrays):
        return sum(jnp.sum(jnp.sin(result)) for result in fn(*arrays))

    return jax.jit(jax.grad(compute_loss, (0, 1, 2, 3)))


LAYER_GRAD = make_grad_function(run_layer)


@pytest.mark.parametrize(
    ("sizes", "flags"),
    make_covering_cases(
        [(9, 4, 1), (1, 4, 2), (5, 1, 1), (70, 2, 2), (80, 70, 1)],
        [(True, True), (True, False), (False, True), (False, False)],
    ),
)
def test_output_and_state_match_reference(sizes, flags):
    (length, kernel_size, dilation), (has_state, is_segmented) = sizes, flags
    x, w, bias, state, ids = make_operands(length, kernel_size, dilation)
    actual = run_layer(
        x, w, bias, state if has_state else None, ids if is_segmented else None, dilation=dilation
    )
    expected = compute_reference(x, w, bias, state * has_state, ids * is_segmented, dilation)
    reference.assert_close(actual[0], expected[0])
    np.testing.assert_array_equal(actual[1], expected[1])


@pytest.mark.usefixtures("assert_no_races")
@pytest.mark.parametrize(
    ("length", "kernel_size", "dilation"), [(19, 4, 1), make_case(70, 2, 2, is_default=False)]
)
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_gradients_match_reference(implementation, length, kernel_size, dilation):
    *arrays, ids = make_operands(length, kernel_size, dilation)
    jconv_layer = functools.partial(
        run_layer, ids=ids, dilation=dilation, implementation=implementation
    )
    reference_layer = functools.partial(compute_reference, ids=ids, dilation=dilation, xp=jnp)
    step = make_grad_function(jconv_layer)
    assert_trees_close(step(*arrays), make_grad_function(reference_layer)(*arrays))
    algorithms = {None: "depthwise", "lax": "lax", "gpu_interpret": "hopper_depthwise"}
    algorithm = algorithms[implementation]
    assert set(list_passes(step, *arrays)) == {(conv_kind, algorithm) for conv_kind in CONV_KINDS}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_nan_does_not_cross_a_segment_boundary(implementation):
    x, w, bias, state, _ = make_operands(12, 4, batch=1)
    ids = np.repeat([[0, 1, 2]], 4, axis=1)
    x[:, 4:8] = np.nan
    jconv_layer = functools.partial(run_layer, ids=ids, implementation=implementation)
    y, new_state = jconv_layer(x, w, bias, state)
    dx, _, _, dstate = make_grad_function(jconv_layer)(x, w, bias, state)
    np.testing.assert_array_equal(np.isnan(y), np.isnan(x))
    np.testing.assert_array_equal(np.isnan(dx), np.isnan(x))
    assert np.isfinite(new_state).all() and np.isfinite(dstate).all()


@pytest.mark.parametrize(
    ("boundaries", "dilation"), make_covering_cases([range(13), (0, 2, 2, 3, 12)], [3, 1])
)
def test_incremental_decoding_equals_a_single_pass(boundaries, dilation):
    x, w, bias, _, ids = make_operands(12, 4, dilation)
    state, outputs = None, []
    for start, stop in itertools.pairwise(boundaries):
        if 0 < start < stop:  # the state belongs to a call's first segment
            state = jnp.where((ids[:, start] == ids[:, start - 1])[:, None, None], state, 0)
        y, state = run_layer(
            x[:, start:stop], w, bias, state, ids[:, start:stop], dilation=dilation
        )
        outputs.append(y)
    single_pass_results = run_layer(x, w, bias, None, ids, dilation=dilation)
    assert_trees_close((jnp.concatenate(outputs, 1), state), single_pass_results, 1e-6)


@pytest.mark.parametrize(
    "mapped_names",
    [
        *["w", "ids", "x state ids", "x w bias state ids"],
        *(make_case(names, is_default=False) for names in ["x", "bias", "w ids", "bias ids"]),
    ],
)
def test_vmap_of_gradients_equals_a_loop(mapped_names):
    is_mapped = [name in mapped_names.split() for name in ("x", "w", "bias", "state", "ids")]
    first_args = make_operands(7, 3)
    second_args = [arg[::-1] if mapped else arg for arg, mapped in zip(first_args, is_mapped)]
    stacked_args = [
        np.stack([first, second]) if mapped else first
        for first, second, mapped in zip(first_args, second_args, is_mapped)
    ]
    in_axes = [0 if mapped else None for mapped in is_mapped]
    actual = jax.vmap(LAYER_GRAD, in_axes)(*stacked_args)
    expected = tuple(map(np.stack, zip(LAYER_GRAD(*first_args), LAYER_GRAD(*second_args))))
    assert_trees_close(actual, expected)


def test_hessian_and_bias_gradient_match_reference():
    x, w, bias, state, ids = make_operands(6, 3, channels=2)

    def compute_derivatives(fn):
        def compute_loss(w, bias):
            return jnp.sum(fn(x, w, bias, state, ids)[0] ** 2)

        compute_bias_grad = jax.jit(lambda *args: jax.grad(compute_loss, (0, 1))(*args)[1])
        return jax.jit(jax.hessian(compute_loss, (0, 1)))(w, bias), compute_bias_grad(w, bias)

    assert_trees_close(
        compute_derivatives(run_layer),
        compute_derivatives(functools.partial(compute_reference, xp=jnp)),
    )


def test_batch_axes_bfloat16_and_callable_activation():
    x, w, bias, state, ids = make_operands(9, 3)
    y, new_state = run_layer(x, w, bias, state, ids)
    assert_trees_close(run_layer(x[1], w, bias, state[1], ids[1]), (y[1], new_state[1]))
    assert_trees_close(
        run_layer(x[None], w, bias, state[None], ids[None]), (y[None], new_state[None])
    )
    bfloat16_results = run_layer(*(array.astype(BF16) for array in (x, w, bias, state)), ids)
    assert_trees_close(bfloat16_results, (y.astype(BF16), new_state.astype(BF16)), 2e-2)
    options = {"state": state, "segment_ids": ids, "activation": lambda z: z / (1 + jnp.exp(-z))}
    assert_trees_close(causal_conv1d(x, w, bias, **options), (y, new_state))
    assert [array.shape for array in run_layer(x[:0], w, bias, None, ids[:0])] == [
        (0, 9, 8),
        (0, 2, 8),
    ]


def test_export_with_a_symbolic_batch_and_length():
    arrays = make_operands(9, 3)
    types = jax.export.symbolic_args_specs(arrays, ("n, l, _", None, None, "n, ...", "n, l"))
    exported = jax.export.export(jax.jit(run_layer))(*types)
    assert_trees_close(exported.call(*arrays), run_layer(*arrays))


@pytest.mark.parametrize(
    ("spec", "has_state"),
    make_covering_cases([P("d", None, "m"), P("m", "d", None)], [False, True]),
    ids=str,
)
@pytest.mark.parametrize("axis_type", [EXPLICIT, AUTO])
def test_sharded_gradients_gather_no_activations(axis_type, spec, has_state):
    arrays, (batch, length, channels) = make_operands(72, 3, batch=4), spec
    specs = spec, P(None, channels), P(channels), P(batch, None, channels), P(batch, length)
    step = make_grad_function(
        lambda x, w, bias, state, ids: run_layer(x, w, bias, state if has_state else None, ids)
    )
    mesh, sharded = shard_arrays(axis_type, arrays, specs)
    with jax.set_mesh(mesh):
        compiled = step.lower(*sharded).compile()
    assert_trees_close(compiled(*sharded), step(*arrays))
    assert get_collective_sizes(compiled).get("all-gather", 0) <= (arrays[-1].size if length else 0)


@pytest.mark.kernel
def test_segmented_gradient_lowers_to_a_forward_and_a_backward_gpu_kernel():
    *arrays, ids = make_operands(512, 4, channels=768)
    arrays = [array.astype(BF16) for array in arrays]
    step = make_grad_function(functools.partial(run_layer, ids=ids, implementation="pallas"))
    text = step.trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 2
    assert "stablehlo.convolution" not in text


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"w": np.ones((8, 1, 3))}, ValueError, r"w\[:, 0\]\.T"),
        ({"x": np.ones((2, 8, 9))}, ValueError, "are the channels last"),
        ({"state": np.ones((2, 3, 8))}, ValueError, r"state has shape .* = \(2, 2, 8\)"),
        ({"ids": np.ones((2, 8), int)}, ValueError, r"segment_ids has shape .* = \(2, 9\)"),
        ({"ids": np.ones((2, 9))}, TypeError, "pass integers"),
        ({"bias": np.ones(3)}, ValueError, "bias has shape"),
        ({"dilation": 0}, ValueError, "dilation=0"),
        ({"implementation": "fft"}, ValueError, "cannot mask the taps that cross a segment"),
    ],
)
def test_invalid_argument_raises(changes, error, message):
    arguments = dict(zip(("x", "w", "bias", "state", "ids"), make_operands(9, 3)))
    with pytest.raises(error, match=message):
        run_layer(**arguments | changes)
