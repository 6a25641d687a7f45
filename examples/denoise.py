"""Train a denoising U-Net on photographs through jconv, and time its step against stock Flax."""

from __future__ import annotations

import argparse
import collections
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import photos
from flax import nnx
from unet import UNet

import jconv
from jconv.autotuning import timing

BATCH_SIZE, PATCH_SIZE = 8, 48
NOISE_STDDEV = 25 / 255

Batch = tuple[np.ndarray, np.ndarray]


def add_noise(clean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (clean + NOISE_STDDEV * rng.standard_normal(clean.shape, np.float32)).clip(0, 1)


def sample_batch(images: Sequence[np.ndarray], rng: np.random.Generator) -> Batch:
    """Return noisy and clean patches of ``images``, rotated and with permuted channels."""
    patches = []
    for index in rng.integers(len(images), size=BATCH_SIZE).tolist():
        image = images[index]
        top, left = (rng.integers(size - PATCH_SIZE + 1) for size in image.shape[:2])
        patch = image[top : top + PATCH_SIZE, left : left + PATCH_SIZE, rng.permutation(3)]
        patches.append(np.rot90(patch, int(rng.integers(4))))
    clean = np.stack(patches)
    return add_noise(clean, rng), clean


def compute_psnr(squared_error: np.ndarray | list[jax.Array]) -> float:
    return float(-10 * np.log10(np.mean(squared_error)))


def make_step(model: UNet, optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    """Return a jitted ``(weights, optimizer state, batch) -> (weights, optimizer state, loss)``."""
    graph = nnx.graphdef(model)

    def compute_loss(weights: nnx.State, noisy: jax.Array, clean: jax.Array) -> jax.Array:
        return jnp.mean((nnx.merge(graph, weights)(noisy) - clean) ** 2)

    @jax.jit
    def run_step(weights: nnx.State, state: Any, batch: Batch) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(compute_loss)(weights, *batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state, loss

    return run_step


def compare_steps(
    jconv_step: Callable[..., Any], stock_step: Callable[..., Any], *args: Any
) -> None:
    """Print the time and loss of ``jconv_step(*args)`` and ``stock_step(*args)``, interleaved."""
    losses = [float(step(*args)[2]) for step in (jconv_step, stock_step)]
    seconds = timing.WALL_TIMER.benchmark_interleaved(
        [jconv_step, stock_step], *args, max_seconds_per_function=10
    )
    for name, median, loss in zip(("jconv", "stock Flax"), seconds, losses):
        print(f"  {name:10} {median * 1e3:7.1f} ms a step, loss {loss:.6f}")
    print(f"  jconv is {seconds[1] / seconds[0]:.1f}× as fast")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directory", nargs="?", type=Path, help="default: scikit-image's photographs"
    )
    parser.add_argument("--steps", type=int, default=600, help="default: 600")
    parser.add_argument("--output", type=Path, default="denoised.png", help="default: denoised.png")
    args = parser.parse_args(argv)
    if args.directory and not args.directory.is_dir():
        parser.error(f"{args.directory} is not a directory")
    if args.steps < 1:
        parser.error(f"--steps {args.steps} must be at least 1")
    if not args.output.parent.is_dir() or args.output.suffix.lower() not in (".png", ".jpg"):
        parser.error(f"--output {args.output} must be a .png or .jpg file in an existing directory")
    images = (
        photos.read_directory(args.directory, PATCH_SIZE)
        if args.directory
        else photos.load_bundled_photos()
    )
    if len(images) < 2:
        parser.error(f"{args.directory} has {len(images)} usable photographs; 2 are needed")
    held_out, clean = images.popitem()
    print(f"Training on {len(images)} photographs, holding out {held_out}", flush=True)

    rng = np.random.default_rng(0)
    get_next_batch = functools.partial(sample_batch, list(images.values()), rng)
    model = UNet(jconv.nnx, nnx.Rngs(0))
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, args.steps // 20, args.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(0.05), optax.adam(schedule))
    # accelerate also fuses the normalization and the activations into the convolutions.
    step, weights = jconv.accelerate(make_step(model, optimizer)), nnx.state(model)
    state = optimizer.init(weights)
    passes = jconv.explain(step, weights, state, get_next_batch())
    counts = collections.Counter(selected.algorithm for selected in passes)
    print(
        "Distinct passes:", ", ".join(f"{count} by {name}" for name, count in counts.most_common())
    )

    start, losses = time.perf_counter(), []
    for step_number in range(1, args.steps + 1):
        weights, state, loss = step(weights, state, get_next_batch())
        losses.append(loss)
        if step_number % 50 == 0 or step_number in (1, args.steps):
            psnr, elapsed = compute_psnr(losses[-50:]), time.perf_counter() - start
            print(
                f"  step {step_number:4}/{args.steps}  {psnr:.1f} dB  {elapsed:3.0f} s", flush=True
            )

    nnx.update(model, weights)
    noisy = add_noise(clean, rng)
    denoised = np.asarray(nnx.jit(UNet.__call__)(model, jnp.asarray(noisy[None])))[0].clip(0, 1)
    before, after = (compute_psnr((image - clean) ** 2) for image in (noisy, denoised))
    gain = after - before
    print(f"PSNR on {held_out}: {before:.1f} dB noisy, {after:.1f} dB denoised ({gain:+.1f} dB)")
    photos.save_side_by_side(args.output, noisy, denoised)
    print(f"Saved before and after in {args.output}\nTiming the training step:", flush=True)
    stock_step = make_step(UNet(nnx, nnx.Rngs(0)), optimizer)
    compare_steps(step, stock_step, weights, state, get_next_batch())


if __name__ == "__main__":
    main()
