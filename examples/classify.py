"""Classify a photograph with pretrained networks through jconv, and time them against Flax."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
import photos
import pretrained
from flax import linen
from PIL import Image, ImageOps

import jconv
from jconv.autotuning import timing

LABELS_REPOSITORY = "microsoft/resnet-50"  # whose configuration names the ImageNet classes


def preprocess_photo(photo: Image.Image, config: dict[str, Any]) -> np.ndarray:
    """Return the center crop of ``photo``, normalized as ``config`` specifies, as a batch of 1."""
    size, margin = config["input_size"][1:], (1 - config["crop_pct"]) / 2
    center_crop = ImageOps.fit(photo, size, Image.Resampling.BICUBIC, bleed=margin)
    return np.array([(np.asarray(center_crop) / 255 - config["mean"]) / config["std"]], np.float32)


def classify_photo(name: str, photo: Image.Image, labels: dict[str, str]) -> None:
    x = jax.device_put(preprocess_photo(photo, pretrained.read_config(name)["pretrained_cfg"]))
    weights = pretrained.read_weights(name)

    def compute_logits(layers: ModuleType, weights: pretrained.Weights, x: jax.Array) -> jax.Array:
        return pretrained.NETWORKS[name](pretrained.Checkpoint(layers, weights), x)[0]

    models = [jax.jit(functools.partial(compute_logits, layers)) for layers in (jconv.linen, linen)]
    jconv_logits, stock_logits = (np.asarray(model(weights, x)) for model in models)
    seconds = timing.WALL_TIMER.benchmark_interleaved(
        models, weights, x, max_seconds_per_function=3
    )
    print(
        f"{name}: {labels[str(jconv_logits.argmax())]} ({jax.nn.softmax(jconv_logits).max():.0%})"
    )
    print(f"  jconv {seconds[0] * 1e3:.1f} ms, stock Flax {seconds[1] * 1e3:.1f} ms")
    print(f"  logits differ by at most {np.abs(jconv_logits - stock_logits).max():.1e}", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, help="default: scikit-image's coffee cup")
    path = parser.parse_args(argv).photo
    try:
        photo = photos.read_photo(path) if path else photos.load_sample_photo("coffee")
        labels = pretrained.read_config(LABELS_REPOSITORY)["id2label"]
    except photos.READ_ERRORS as error:  # which includes a failed download
        parser.error(str(error))
    for name in pretrained.NETWORKS:
        classify_photo(name, photo, labels)


if __name__ == "__main__":
    main()
