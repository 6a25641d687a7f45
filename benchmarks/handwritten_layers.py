"""Streams, boundaries and upsampling, each against the hand-written code that it replaces."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import ndimage

import jconv
from benchmarks.support.case_comparison import compare_cases
from benchmarks.support.compilation import BoundCall, compile_call
from jconv.core.arguments import Shape

type Function = Callable[..., Any]

_NWC, _NHWC = ("NWC", "WIO", "NWC"), ("NHWC", "HWIO", "NHWC")
_CODEC_STRIDES = (2, 4, 5, 8)  # as in SoundStream and EnCodec; 320 samples are 20 ms at 16 kHz


class LayerCase(NamedTuple):
    name: str
    call: BoundCall
    baseline_name: str
    baseline_call: BoundCall


def _make_array(*shape: int, dtype: str = "float32") -> Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape), dtype)


def _make_case(
    name: str, function: Function, baseline_name: str, baseline: Function, *args: Any
) -> LayerCase:
    """Compile ``function`` and ``baseline`` for ``args``, and check that their results agree."""
    call, baseline_call = (compile_call(each, *args).call for each in (function, baseline))
    for actual, expected in zip(*map(jax.tree.leaves, (call(), baseline_call())), strict=True):
        if np.linalg.norm(actual - expected) > 1e-2 * np.linalg.norm(expected):
            raise AssertionError(f"{name} differs from {baseline_name}")
    return LayerCase(name, call, baseline_name, baseline_call)


def _make_step(layer: Function) -> Function:
    """The gradients of ``layer`` for both arguments, with the forward pass that they need."""
    return jax.grad(lambda x, w: jnp.sum(layer(x, w) ** 2), (0, 1))


def _list_codec_layers(is_decoder: bool) -> list[tuple[Shape, int]]:
    """The weight shape and the stride of each layer. A decoder's strided layers are transposed."""
    layers: list[tuple[Shape, int]] = [((7, 1, 32), 1)]
    for index, stride in enumerate(_CODEC_STRIDES):
        channels = 32 << index
        layers += [((3, channels, channels // 2), 1), ((1, channels // 2, channels), 1)]
        layers.append(((2 * stride, channels, 2 * channels), stride))
    layers.append(((7, 512, 128), 1))
    if not is_decoder:
        return layers
    return [((k, o, i) if stride == 1 else (k, i, o), stride) for (k, i, o), stride in layers[::-1]]


def _run_jconv_chunk(x: Array, w: Array, state: Any, stride: int, is_transposed: bool) -> Any:
    if is_transposed:
        return jconv.streaming_conv_transpose(x, w, state=state, stride=stride, activation="elu")
    padding = [(len(w) - stride, 0)]
    return jconv.streaming_conv(x, w, state=state, stride=stride, padding=padding, activation="elu")


def _run_lax_chunk(x: Array, w: Array, state: Array, stride: int, is_transposed: bool) -> Any:
    buffer = jnp.concatenate([state, x], 1)
    if is_transposed:
        pads = [(stride - 1, stride - 1)]
        y = lax.conv_transpose(buffer, w, (stride,), pads, None, _NWC, transpose_kernel=True)
    else:
        y = lax.conv_general_dilated(buffer, w, (stride,), "VALID", dimension_numbers=_NWC)
    return jax.nn.elu(y), buffer[:, x.shape[1] :]


def _run_codec(run_chunk: Function, is_decoder: bool, x: Array, weights: Any, states: Any) -> Any:
    next_states = []
    for (_, stride), w, state in zip(_list_codec_layers(is_decoder), weights, states):
        x, state = run_chunk(x, w, state, stride, is_decoder and stride > 1)
        next_states.append(state)
    return x, next_states


def _generate_streaming_cases() -> Iterator[LayerCase]:
    for name, x, is_decoder in (
        ("encoder", _make_array(1, 320, 1), False),
        ("decoder", _make_array(1, 1, 128), True),
    ):
        shapes = [shape for shape, _ in _list_codec_layers(is_decoder)]
        weights = [_make_array(*shape) / (shape[0] * shape[1]) ** 0.5 for shape in shapes]
        run_jconv = functools.partial(_run_codec, _run_jconv_chunk, is_decoder)
        run_lax = functools.partial(_run_codec, _run_lax_chunk, is_decoder)
        _, states = jax.jit(run_jconv)(x, weights, [None] * len(weights))
        label = f"20 ms through a codec's {name}"
        yield _make_case(label, run_jconv, "concatenate and lax", run_lax, x, weights, states)

    def run_prefill(x: Array, w: Array, lengths: Array) -> Any:
        padded = jnp.pad(x, [(0, 0), (3, 0), (0, 0)])
        y = sum(padded[:, tap : tap + x.shape[1]] * w[tap] for tap in range(4))
        return y, jax.vmap(lambda row, end: lax.dynamic_slice_in_dim(row, end, 3))(padded, lengths)

    yield _make_case(
        "causal_conv1d with lengths, 4×512×1024",
        lambda x, w, lengths: jconv.causal_conv1d(x, w, lengths=lengths),
        "shift-and-add in JAX", run_prefill,
        _make_array(4, 512, 1024), _make_array(4, 1024), jnp.array([1, 100, 300, 512]),
    )  # fmt: skip


def _generate_laplacian_cases() -> Iterator[LayerCase]:
    def run_rolls(field: Array) -> Array:
        neighbors = (jnp.roll(field, step, axis) for axis in range(field.ndim) for step in (1, -1))
        return sum(neighbors) - 2 * field.ndim * field

    def run_stencil(field: Array) -> Array:
        distance = np.abs(np.indices((3,) * field.ndim) - 1).sum(0)
        stencil = np.select([distance == 0, distance == 1], [-2.0 * field.ndim, 1.0])
        y = jconv.conv(field[..., None], stencil[..., None, None], padding_mode="circular")
        return y[..., 0]

    with jax.enable_x64(True):
        for shape, dtype in (
            ((1024, 1024), "float64"),
            ((128, 128, 128), "float64"),
            ((512, 512), "complex128"),
        ):
            name = f"periodic {dtype} Laplacian, {'×'.join(map(str, shape))}"
            field = _make_array(*shape, dtype=dtype)
            yield _make_case(name, run_stencil, "jnp.roll", run_rolls, field)


def _generate_boundary_cases() -> Iterator[LayerCase]:
    def blur_image(image: Array, taps: Array) -> Array:
        rows = jconv.conv(image[..., None], taps.reshape(1, -1, 1, 1), padding_mode="symmetric")
        return jconv.conv(rows, taps.reshape(-1, 1, 1, 1), padding_mode="symmetric")[..., 0]

    image, taps = _make_array(1024, 1024), jnp.exp(-(jnp.arange(-8.0, 9) ** 2) / 8)
    call = compile_call(blur_image, image, taps / taps.sum()).call
    baseline = functools.partial(ndimage.gaussian_filter, np.asarray(image), 2)
    np.testing.assert_allclose(call(), baseline(), atol=1e-5)
    yield LayerCase("Gaussian blur of 1024×1024, σ = 2", call, "scipy.ndimage", baseline)

    def run_padded(x: Array, w: Array) -> Array:
        padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect")
        return lax.conv_general_dilated(padded, w, (1, 1), "VALID", dimension_numbers=_NHWC)

    def run_adjoint(y: Array, w: Array) -> Array:
        return jax.linear_transpose(lambda x: run_padded(x, w), y)(y)[0]

    args, baseline_name = (_make_array(4, 64, 64, 32), _make_array(3, 3, 32, 32)), "jnp.pad and lax"
    for name, function, baseline_function in (
        ("conv", functools.partial(jconv.conv, padding_mode="reflect"), run_padded),
        ("adjoint", functools.partial(jconv.conv_transpose, padding_mode="reflect"), run_adjoint),
        ("accelerate", jconv.accelerate(run_padded), run_padded),
    ):
        label = f"reflected 3×3 on 4×64×64×32, {name}"
        yield _make_case(label, function, baseline_name, baseline_function, *args)


def _generate_upsampling_cases() -> Iterator[LayerCase]:
    def enlarge_image(x: Array) -> Array:
        return jax.image.resize(x, (len(x), 2 * x.shape[1], 2 * x.shape[2], x.shape[3]), "nearest")

    def run_unfused(x: Array, w: Array) -> Array:
        return jconv.conv(enlarge_image(x), w)

    def run_stock(x: Array, w: Array) -> Array:
        return lax.conv_general_dilated(enlarge_image(x), w, (1, 1), "SAME", None, None, _NHWC)

    run_fused = functools.partial(jconv.conv, upsample=2)
    for batch, size, channels in ((4, 32, 128), (1, 16, 512)):
        args = _make_array(batch, size, size, channels), _make_array(3, 3, channels, channels)
        label, unfused = f"2× and 3×3 on {batch}×{size}×{size}×{channels}", "resize and jconv.conv"
        fused_step, stock_step = _make_step(run_fused), _make_step(run_stock)
        yield _make_case(f"{label}, forward", run_fused, unfused, run_unfused, *args)
        yield _make_case(f"{label}, step", fused_step, unfused, _make_step(run_unfused), *args)
        fast_step = jconv.accelerate(stock_step)
        yield _make_case(f"{label}, accelerate", fast_step, "stock JAX", stock_step, *args)


def _generate_rewritten_cases() -> Iterator[LayerCase]:
    def run_interior_padding(x: Array, w: Array) -> Array:
        dilated = lax.pad(x, 0.0, [(0, 0, 0), (0, 0, 0), (15, 15, 7)])
        return lax.conv_general_dilated(dilated, w, (1,), "VALID")

    def run_lhs_dilation(x: Array, w: Array) -> Array:
        return lax.conv_general_dilated(x, w, (1,), [(15, 15)], (8,))

    yield _make_case(
        "interior padding, stride 8", jconv.accelerate(run_interior_padding),
        "accelerated lhs_dilation", jconv.accelerate(run_lhs_dilation),
        _make_array(1, 512, 100), _make_array(256, 512, 16),
    )  # fmt: skip

    def extract_patches(x: Array) -> Array:
        return lax.conv_general_dilated_patches(x, (16, 16), (16, 16), "VALID")

    def reshape_to_patches(x: Array) -> Array:
        return x.reshape(8, 3, 14, 16, 14, 16).transpose(0, 1, 3, 5, 2, 4).reshape(8, -1, 14, 14)

    fast_patches, images = jconv.accelerate(extract_patches), _make_array(8, 3, 224, 224)
    yield _make_case("16×16 patches", fast_patches, "a reshape", reshape_to_patches, images)


CASE_GENERATORS = (
    _generate_streaming_cases,
    _generate_laplacian_cases,
    _generate_boundary_cases,
    _generate_upsampling_cases,
    _generate_rewritten_cases,
)


def main(argv: Sequence[str] | None = None) -> None:
    compare_cases("handwritten_layers", __doc__, CASE_GENERATORS, ["scipy"], argv)


if __name__ == "__main__":
    main()
