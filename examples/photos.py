"""Photographs, from scikit-image or from files, and as float32 RGB arrays from 0 to 1."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image, ImageOps

_BUNDLED_PHOTO_NAMES = (
    "astronaut",
    "coffee",
    "rocket",
    "immunohistochemistry",
    "hubble_deep_field",
    "chelsea",
)
_MAX_SIZE = 768
READ_ERRORS = (OSError, ValueError, Image.DecompressionBombError)


def load_sample_photo(name: str) -> Image.Image:
    return Image.fromarray(getattr(skimage.data, name)())


def read_photo(path: Path) -> Image.Image:
    """Read the image at ``path`` as RGB, with its EXIF orientation applied."""
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def load_bundled_photos() -> dict[str, np.ndarray]:
    return {name: _convert_to_array(load_sample_photo(name)) for name in _BUNDLED_PHOTO_NAMES}


def read_directory(directory: Path, min_size: int) -> dict[str, np.ndarray]:
    """Read the images under ``directory``, sorted by path, and report the files that are skipped.

    An image is skipped if its height or width is less than ``min_size``.
    """
    photos = {}
    for path in sorted(filter(Path.is_file, directory.rglob("*"))):
        try:
            photo = _convert_to_array(read_photo(path))
            if min(photo.shape[:2]) < min_size:
                raise ValueError(f"its height or width is less than {min_size} pixels")
            photos[str(path.relative_to(directory))] = photo
        except READ_ERRORS as error:
            print(f"Skipped {path}: {error}", file=sys.stderr)
    return photos


def _convert_to_array(image: Image.Image) -> np.ndarray:
    image.thumbnail((_MAX_SIZE, _MAX_SIZE))
    return np.asarray(image, np.float32) / 255


def save_side_by_side(path: Path, *photos: np.ndarray) -> None:
    pixels = np.round(np.hstack(photos).clip(0, 1) * 255)
    Image.fromarray(pixels.astype(np.uint8)).save(path)
