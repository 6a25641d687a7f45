"""Convolution in float64 NumPy, written from the definition.

It shares no arithmetic with jconv. Arrays are channels-last, and weights are
``[*kernel_size, group input channels, output channels]``.
"""

import itertools

import jax
import numpy as np

from jconv.core.operands import Outputs

# The accuracy contract: the largest relative error for each dtype of a result.
TOLERANCE = {"float32": 1e-5, "complex64": 1e-5, "float64": 1e-12, "complex128": 1e-12}
TOLERANCE |= {"bfloat16": 1e-2, "float16": 1e-2, "int32": 0, "int64": 0}


def widen_dtype(array):
    """Convert ``array`` to float64, complex128 or int64, according to its kind."""
    array = np.asarray(array)
    wide_dtypes = {"c": np.complex128, "i": np.int64, "u": np.int64}
    return array.astype(wide_dtypes.get(array.dtype.kind, np.float64))


def _generate_tap_indices(input_size, output_size, kernel_size, stride, dilation, pads):
    """Yield each tap, the index of the outputs at which it reads no padding, and their inputs'."""
    for tap in itertools.product(*map(range, kernel_size)):
        output_indices, input_indices = [], []
        for axis, offset in enumerate(tap):
            start = offset * dilation[axis] - pads[axis][0]
            positions = start + np.arange(output_size[axis]) * stride[axis]
            is_in_bounds = (positions >= 0) & (positions < input_size[axis])
            output_indices.append(np.flatnonzero(is_in_bounds))
            input_indices.append(positions[is_in_bounds])
        yield tap, (slice(None), *np.ix_(*output_indices)), (slice(None), *np.ix_(*input_indices))


def _split_groups(array, groups):
    return widen_dtype(array).reshape(*array.shape[:-1], groups, array.shape[-1] // groups)


def _broadcast_window(rank, stride=1, dilation=1, pads=0):
    stride, dilation = np.broadcast_to(stride, rank), np.broadcast_to(dilation, rank)
    return stride, dilation, np.broadcast_to(pads, (rank, 2))


def compute_forward(x, w, groups=1, **options):
    """Return ``y``. The ``options`` are ``stride``, ``dilation`` and ``pads``."""
    window = stride, dilation, pads = _broadcast_window(w.ndim - 2, **options)
    input_size, kernel_size = x.shape[1:-1], w.shape[:-2]
    dilated_kernel_size = dilation * (np.array(kernel_size) - 1) + 1
    output_size = (np.array(input_size) + pads.sum(1) - dilated_kernel_size) // stride + 1
    out_channels = w.shape[-1]
    x, w = _split_groups(x, groups), _split_groups(w, groups)
    y = np.zeros((len(x), *output_size, *w.shape[-2:]), np.result_type(x, w))
    indices = _generate_tap_indices(input_size, output_size, kernel_size, *window)
    for tap, y_index, x_index in indices:
        y[y_index] += np.einsum("...gc,cgk->...gk", x[x_index], w[tap])
    return y.reshape(len(x), *output_size, out_channels)


def compute_input_grad(dy, w, shape, groups=1, **options):
    """Return ``dx``, which has ``shape``. The ``options`` are those of the forward pass."""
    window = _broadcast_window(w.ndim - 2, **options)
    indices = _generate_tap_indices(shape[1:-1], dy.shape[1:-1], w.shape[:-2], *window)
    dy, w = _split_groups(dy, groups), _split_groups(w, groups)
    dx = np.zeros((*shape[:-1], groups, w.shape[-3]), np.result_type(dy, w))
    for tap, y_index, x_index in indices:
        dx[x_index] += np.einsum("...gk,cgk->...gc", dy[y_index], w[tap])
    return dx.reshape(shape)


def compute_filter_grad(x, dy, shape, groups=1, **options):
    """Return ``dw``, which has ``shape``. The ``options`` are those of the forward pass."""
    window = _broadcast_window(len(shape) - 2, **options)
    indices = _generate_tap_indices(x.shape[1:-1], dy.shape[1:-1], shape[:-2], *window)
    x, dy = _split_groups(x, groups), _split_groups(dy, groups)
    dw = np.zeros((*shape[:-1], *dy.shape[-2:]), np.result_type(x, dy))
    for tap, y_index, x_index in indices:
        x_rows = x[x_index].reshape(-1, *x.shape[-2:])
        dy_rows = dy[y_index].reshape(-1, *dy.shape[-2:])
        dw[tap] = np.einsum("pgc,pgk->cgk", x_rows, dy_rows)
    return dw.reshape(shape)


def _sigmoid(z):
    return 0.5 + 0.5 * np.tanh(z / 2)


def _elu(z, alpha=1.0):
    return np.where(z > 0, z, alpha * np.expm1(np.minimum(z, 0)))


ACTIVATIONS = {
    "relu": lambda z: np.maximum(z, 0),
    "relu6": lambda z: np.clip(z, 0, 6),
    "relu1": lambda z: np.clip(z, -1, 1),
    "leaky_relu": lambda z: np.where(z >= 0, z, 0.01 * z),
    "elu": _elu,
    "selu": lambda z: 1.0507009873554805 * _elu(z, 1.6732632423543772),
    "hard_tanh": lambda z: np.clip(z, -1, 1),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "silu": lambda z: z * _sigmoid(z),
    "gelu": lambda z: z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))),
    "hard_swish": lambda z: z * np.clip(z + 3, 0, 6) / 6,
}

# As functions of the activation's output y or of its argument z, whichever jconv saves.
_DERIVATIVES = {
    "relu": lambda y: y > 0,
    "relu6": lambda y: (y > 0) & (y < 6),
    "relu1": lambda y: abs(y) < 1,
    "leaky_relu": lambda y: np.where(y >= 0, 1, 0.01),
    "elu": lambda y: np.where(y > 0, 1, y + 1),
    "selu": lambda y: np.where(y > 0, 1.0507009873554805, y + 1.7580993408473766),
    "sigmoid": lambda y: y * (1 - y),
    "tanh": lambda y: 1 - y * y,
    "hard_tanh": lambda z: abs(z) <= 1,
    "hard_swish": lambda z: np.select([z <= -3, z >= 3], [0, 1], (2 * z + 3) / 6),
    # By a complex step, which has no cancellation.
    "silu": lambda z: ACTIVATIONS["silu"](z + 1e-20j).imag * 1e20,
    "gelu": lambda z: ACTIVATIONS["gelu"](z + 1e-20j).imag * 1e20,
}


def compute_derivative(name, activation_residual):
    """Return the derivative of the activation ``name``, given its ``activation_residual``."""
    return _DERIVATIVES[name](widen_dtype(activation_residual))


def compute_outputs(problem, operands):
    """Return the expected ``Outputs`` of ``problem`` for its ``Operands``, unrequantized."""
    lhs, rhs = widen_dtype(operands.lhs), widen_dtype(operands.rhs)
    if problem.activation_grad:
        rhs = rhs * compute_derivative(problem.activation_grad.name, operands.activation_residual)
    if problem.is_segmented:
        product = _compute_segmented_product(problem, lhs, rhs, operands.first_valid_tap)
    else:
        product = _compute_product(problem, lhs, rhs)
    if problem.conv_kind == "filter_grad":
        bias_grad = rhs.sum(tuple(range(rhs.ndim - 1)))
        return Outputs(
            product,
            bias_grad=bias_grad if problem.returns_bias_grad else None,
            preactivation_grad=rhs if problem.returns_preactivation_grad else None,
        )
    addends = [addend for addend in (operands.bias, operands.residual) if addend is not None]
    z = sum(map(widen_dtype, addends), product)
    result = ACTIVATIONS[problem.activation.name](z) if problem.activation else z
    return Outputs(result, z if problem.returns_preactivation else None)


def pair_with_expected(problem, operands, outputs):
    """Return each array of ``outputs`` with its expected value for ``problem`` and ``operands``."""
    with np.errstate(all="ignore"):
        expected = compute_outputs(problem, operands)
    assert jax.tree.structure(outputs) == jax.tree.structure(expected)
    return list(zip(jax.tree.leaves(outputs), jax.tree.leaves(expected)))


def _compute_product(problem, lhs, rhs):
    geometry = problem.geometry
    options = {name: getattr(geometry, name) for name in ("groups", "stride", "dilation", "pads")}
    if problem.conv_kind == "forward":
        return compute_forward(lhs, rhs, **options)
    if problem.conv_kind == "input_grad":
        return compute_input_grad(lhs, rhs, geometry.get_shape("x"), **options)
    return compute_filter_grad(lhs, rhs, geometry.get_shape("w"), **options)


def _compute_segmented_product(problem, lhs, rhs, first_valid_tap):
    """Sum one product at a time, omitting the taps before each output's ``first_valid_tap``."""
    geometry, tensors = problem.geometry, problem.operand_tensors
    first_valid_tap = np.asarray(first_valid_tap)
    result = np.zeros(problem.get_shape(problem.result_tensor), lhs.dtype)
    (dilation,), ((pad, _),), (length,) = geometry.dilation, geometry.pads, geometry.input_size
    loop_shape = geometry.batch, *geometry.output_size, *geometry.kernel_size
    for batch, y_position, tap in np.ndindex(loop_shape):
        x_position = y_position + tap * dilation - pad
        if tap >= first_valid_tap[batch, y_position, 0] and 0 <= x_position < length:
            index = {"x": (batch, x_position), "w": (tap, 0), "y": (batch, y_position)}
            product = lhs[index[tensors.lhs]] * rhs[index[tensors.rhs]]
            result[index[problem.result_tensor]] += product
    return result


def compute_relative_error(actual, expected):
    """Return the norm of ``actual - expected``, divided by that of a nonzero ``expected``."""
    assert np.shape(actual) == np.shape(expected)
    actual, expected = widen_dtype(actual), widen_dtype(expected)
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1)


def assert_close(actual, expected, note=None, tolerance=None):
    """Assert a relative error within ``tolerance``, by default that of the dtype of ``actual``."""
    error = compute_relative_error(actual, expected)
    assert error <= (tolerance or TOLERANCE[actual.dtype.name]), (error, note)
