"""Cases in which JAX's convolution is known to be slow, each against a baseline for its cost."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.scipy import signal

import jconv
from benchmarks.support.case_comparison import compare_cases
from benchmarks.support.compilation import BoundCall, compile_call
from jconv.core.arguments import Shape

Array = jax.Array


class BenchmarkCase(NamedTuple):
    name: str
    call: BoundCall
    baseline_name: str
    baseline_call: BoundCall


def _compile(function: Callable[..., Any], *shapes: Shape, dtype: str = "float32") -> BoundCall:
    """Compile ``function``, and bind it to random arrays with ``shapes``."""
    rng = np.random.default_rng(0)
    arrays = [jnp.asarray(rng.standard_normal(shape), dtype) for shape in shapes]
    return compile_call(function, *arrays).call


def _compile_passes(x_shape: Shape, w_shape: Shape, **options: Any) -> dict[str, BoundCall]:
    forward: Callable[..., Array] = functools.partial(jconv.conv, **options)
    y_shape = jax.eval_shape(lambda: forward(jnp.zeros(x_shape), jnp.zeros(w_shape))).shape
    return {
        "forward": _compile(forward, x_shape, w_shape),
        "input gradient": _compile(
            lambda dy, w: jconv.conv_input_grad(dy, w, x_shape, **options), y_shape, w_shape
        ),
        "filter gradient": _compile(
            lambda x, dy: jconv.conv_filter_grad(x, dy, w_shape, **options), x_shape, y_shape
        ),
    }


def _generate_ssim_cases() -> Iterator[BenchmarkCase]:
    """Yield cases with many single-channel passes between elementwise operations."""

    def compute_ssim(a: Array, b: Array, taps: Array) -> Array:
        def blur_images(images: Array) -> Array:
            convolve_rows = jax.vmap(jax.vmap(lambda row: jnp.convolve(row, taps, "valid")))
            return convolve_rows(convolve_rows(images).swapaxes(1, 2)).swapaxes(1, 2)

        mean_a, mean_b = blur_images(a), blur_images(b)
        variances = blur_images(a * a) + blur_images(b * b) - mean_a**2 - mean_b**2
        covariance = blur_images(a * b) - mean_a * mean_b
        similarity = (2 * mean_a * mean_b + 1e-4) * (2 * covariance + 9e-4)
        return jnp.mean(similarity / ((mean_a**2 + mean_b**2 + 1e-4) * (variances + 9e-4)))

    shapes = (6, 128, 128), (6, 128, 128), (11,)
    baseline = _compile(jax.grad(compute_ssim), *shapes)
    functions: dict[str, Callable[..., jax.Array]] = {
        "SSIM gradient, accelerate outside grad": jconv.accelerate(jax.grad(compute_ssim)),
        "SSIM gradient, accelerate inside grad": jax.grad(jconv.accelerate(compute_ssim)),
    }
    for name, function in functions.items():
        yield BenchmarkCase(name, _compile(function, *shapes), "stock JAX", baseline)


def _generate_irregular_size_cases() -> Iterator[BenchmarkCase]:
    """Yield prime sizes against regular sizes with the same arithmetic to within 3%."""

    def compile_step(sizes: Shape, stride: int, is_depthwise: bool) -> BoundCall:
        batch, size, channels = sizes
        groups = channels if is_depthwise else 1

        def run_step(x: Array, w: Array, bias: Array) -> tuple[Array, ...]:
            layer = functools.partial(jconv.conv, stride=stride, groups=groups, activation="relu")
            y, vjp = jax.vjp(layer, x, w, bias)
            return y, *vjp(y)

        w_shape = (3, 3, channels // groups, channels)
        return _compile(run_step, (batch, size, size, channels), w_shape, (channels,))

    for name, irregular_sizes, regular_sizes, stride, is_depthwise in (
        ("dense", (5, 37, 61), (6, 32, 64), 1, False),
        ("strided", (7, 53, 93), (6, 56, 96), 2, False),
        ("depthwise", (7, 31, 151), (8, 28, 160), 1, True),
    ):
        call = compile_step(irregular_sizes, stride, is_depthwise)
        baseline = compile_step(regular_sizes, stride, is_depthwise)
        yield BenchmarkCase(f"{name} step, irregular sizes", call, "regular sizes", baseline)


def _generate_scan_cases() -> Iterator[BenchmarkCase]:
    def apply_layers(x: Array, w: Array, unroll: bool, layout: str = "NHWC") -> Array:
        def apply_layer(x: Array, _: None) -> tuple[Array, None]:
            return jconv.conv(x, w / 17, layout=layout, kernel_layout="HWIO"), None

        return lax.scan(apply_layer, x, length=4, unroll=unroll)[0]

    def compute_loss(x: Array, w: Array, unroll: bool) -> Array:
        return jnp.sum(apply_layers(x, w, unroll) ** 2)

    functions: dict[str, Callable[..., Any]] = {
        "gradient": jax.grad(compute_loss, (0, 1)),
        "NCHW forward": functools.partial(apply_layers, layout="NCHW"),
    }
    shapes = (4, 32, 32, 32), (3, 3, 32, 32)
    for name, function in functions.items():
        call = _compile(functools.partial(function, unroll=False), *shapes)
        baseline = _compile(functools.partial(function, unroll=True), *shapes)
        yield BenchmarkCase(f"3×3 {name} in scan", call, "unrolled", baseline)


def _generate_grouped_cases() -> Iterator[BenchmarkCase]:
    for label, x_shape, kernel_size in (
        ("3×3 on 124×124×256", (1, 124, 124, 256), (3, 3)),
        ("with 5 taps on 4×1024×512", (4, 1024, 512), (5,)),
    ):
        channels, baseline = x_shape[-1], _compile(jnp.add, x_shape, x_shape)
        passes = _compile_passes(x_shape, (*kernel_size, 1, channels), groups=channels)
        for name, call in passes.items():
            yield BenchmarkCase(f"depthwise {label}, {name}", call, "x + y", baseline)
    grouped = _compile_passes((8, 28, 28, 128), (3, 3, 4, 128), groups=32)["filter gradient"]
    dense = _compile_passes((8, 28, 28, 128), (3, 3, 128, 128))["filter gradient"]
    yield BenchmarkCase("32 groups, filter gradient", grouped, "the dense layer", dense)


def _generate_strided_cases() -> Iterator[BenchmarkCase]:
    def multiply_matrices(x: Array, w: Array) -> Array:
        return x.reshape(-1, w.shape[-1]) @ lax.collapse(w, 0, -1).T

    for label, x_shape, w_shape, stride in (
        ("3×3×3, stride 2", (1, 32, 32, 16, 64), (3, 3, 3, 1, 64), 2),
        ("512 taps, stride 128", (1, 64, 256), (512, 1, 256), 128),
    ):
        call = _compile(functools.partial(jconv.conv_transpose, stride=stride), x_shape, w_shape)
        baseline = _compile(multiply_matrices, x_shape, w_shape)
        yield BenchmarkCase(f"transposed {label}", call, "its matrix product", baseline)
    baseline = _compile(jnp.dot, (588, 768), (768, 384))
    for name, call in _compile_passes((3, 224, 224, 3), (16, 16, 3, 384), stride=16).items():
        yield BenchmarkCase(f"16×16 patches, {name}", call, "its matrix product", baseline)


def _generate_causal_cases() -> Iterator[BenchmarkCase]:
    def run_shift_add(
        x: Array, w: Array, state: Array, segment_ids: Array | None = None
    ) -> tuple[Array, Array]:
        sequence, length = jnp.concatenate([state, x], 1), x.shape[1]
        products = [sequence[:, tap : tap + length] * w[tap] for tap in range(4)]
        if segment_ids is not None:
            padded_ids = jnp.pad(segment_ids, [(0, 0), (3, 0)], "edge")
            for tap in range(4):
                is_same_segment = padded_ids[:, tap : tap + length] == segment_ids
                products[tap] = jnp.where(is_same_segment[..., None], products[tap], 0)
        return jax.nn.silu(functools.reduce(jnp.add, products)), sequence[:, -3:]

    def run_jconv(
        x: Array, w: Array, state: Array, segment_ids: Array | None = None
    ) -> tuple[Array, Array]:
        return jconv.causal_conv1d(x, w, state=state, segment_ids=segment_ids, activation="silu")

    def make_step(layer: Callable[..., Any], segment_ids: Array | None = None) -> Callable:
        return jax.grad(lambda *args: jnp.sum(layer(*args, segment_ids)[0] ** 2), (0, 1))

    segment_ids = jnp.arange(2 * 2048).reshape(2, -1) // 300
    for name, length, transform in (
        ("1 token", 1, lambda layer: layer),
        ("100 tokens", 100, lambda layer: layer),
        ("step on 2×2048×1024", 2048, make_step),
        ("segmented step on 2×2048×1024", 2048, lambda layer: make_step(layer, segment_ids)),
    ):
        shapes = (2, length, 1024), (4, 1024), (2, 3, 1024)
        call = _compile(transform(run_jconv), *shapes)
        baseline = _compile(transform(run_shift_add), *shapes)
        yield BenchmarkCase(f"causal_conv1d, {name}", call, "shift-and-add in JAX", baseline)


def _generate_prepared_cases() -> Iterator[BenchmarkCase]:
    for size, channels in ((56, 64), (28, 128), (14, 256), (7, 512)):
        x, w = jnp.ones((1, size, size, channels)), jnp.ones((3, 3, channels, channels))
        call = functools.partial(jax.jit(jconv.conv), x, jconv.prepare(w, x.shape))
        baseline = _compile(functools.partial(jconv.conv, implementation="lax"), x.shape, w.shape)
        yield BenchmarkCase(f"prepared 3×3 on {size}×{size}, batch 1", call, "lax", baseline)


def _generate_sgd_cases() -> Iterator[BenchmarkCase]:
    optimizer = optax.chain(optax.add_decayed_weights(5e-4), optax.scale(-0.1), optax.trace(0.9))

    def run_fused(groups: int, x: Array, dy: Array, w: Array, bias: Array, *velocity: Array) -> Any:
        w_velocity, bias_velocity = velocity
        return jconv.conv_sgd_step(
            x, dy, (w, bias), (w_velocity, bias_velocity),
            learning_rate=0.1, momentum=0.9, weight_decay=5e-4, groups=groups,
        )  # fmt: skip

    def run_optax(groups: int, x: Array, dy: Array, w: Array, bias: Array, *velocity: Array) -> Any:
        _, vjp = jax.vjp(functools.partial(jconv.conv, x, groups=groups), w, bias)
        state = optax.EmptyState(), optax.EmptyState(), optax.TraceState(velocity)
        updates, state = optimizer.update(vjp(dy), state, (w, bias))
        return optax.apply_updates((w, bias), updates), state

    for label, size, channels, groups in (("dense", 14, 256, 1), ("depthwise", 28, 192, 192)):
        parameter_shapes = [(3, 3, channels // groups, channels), (channels,)]
        shapes = [(8, size, size, channels)] * 2 + parameter_shapes * 2
        call = _compile(functools.partial(run_fused, groups), *shapes)
        baseline = _compile(functools.partial(run_optax, groups), *shapes)
        yield BenchmarkCase(f"conv_sgd_step, {label}", call, "the gradient, then optax", baseline)


def _generate_per_example_cases() -> Iterator[BenchmarkCase]:
    compute_grads = jax.vmap(jax.grad(lambda w, x: jnp.sum(jconv.conv(x, w) ** 2)), (None, 0))
    with jax.enable_x64(True):
        call = _compile(compute_grads, (3, 3, 8, 8), (128, 8, 8, 8), dtype="float64")
        small_call = _compile(compute_grads, (3, 3, 8, 8), (16, 8, 8, 8), dtype="float64")
        yield BenchmarkCase(
            "float64 gradients of 128 examples",
            call,
            "8 calls on 16 examples",
            lambda: [small_call() for _ in range(8)],
        )


def _generate_long_filter_cases() -> Iterator[BenchmarkCase]:
    baseline = _compile(functools.partial(signal.fftconvolve, mode="same"), (65536,), (4096,))
    for fast_math in (False, True):
        layer = functools.partial(jconv.conv, fast_math=fast_math)
        call = _compile(layer, (1, 65536, 1), (4096, 1, 1))
        name = f"65,536 samples, 4,096 taps, {fast_math=}"
        yield BenchmarkCase(name, call, "fftconvolve", baseline)


CASE_GENERATORS = (
    _generate_ssim_cases,
    _generate_irregular_size_cases,
    _generate_scan_cases,
    _generate_grouped_cases,
    _generate_strided_cases,
    _generate_causal_cases,
    _generate_prepared_cases,
    _generate_sgd_cases,
    _generate_per_example_cases,
    _generate_long_filter_cases,
)


def main(argv: Sequence[str] | None = None) -> None:
    compare_cases("slow_lax_cases", __doc__, CASE_GENERATORS, ["optax"], argv)


if __name__ == "__main__":
    main()
