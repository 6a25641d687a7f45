"""Print a CSV table of random realistic layers, to test the heuristics on unseen shapes."""

from __future__ import annotations

import argparse
import csv
import math
import random
import sys
from collections.abc import Sequence

TableRow = dict[str, str | int]

_CHANNEL_COUNTS = (3, 8, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256, 384, 512, 768)
_SPATIAL_SIZES = (4, 7, 8, 10, 14, 16, 19, 28, 32, 40, 56, 64, 112, 128, 224)
_LARGE_KERNEL_SIZES_BY_RANK = {1: (15, 31, 65, 128, 255), 2: (9, 11, 13, 21), 3: (5, 7)}
_FAMILY_CYCLE = (
    "dense", "dense", "pointwise", "strided", "transposed", "stem", "depthwise", "grouped",
    "dense", "large_kernel",
)  # fmt: skip
# lax runs a layer within these limits in seconds.
_MAX_FLOPS = 2e9
_MAX_TENSOR_ELEMENTS = 8e6


def generate_layer(rng: random.Random, family: str, min_flops: float) -> TableRow | None:
    """Return a random layer of ``family``, or None if it is invalid or outside the size limits."""
    rank = rng.choice([1, 2, 2, 2, 2, 3])
    size = rng.choice(_SPATIAL_SIZES)
    cin = rng.choice(_CHANNEL_COUNTS)
    cout = rng.choice([cin, rng.choice(_CHANNEL_COUNTS)])
    kernel_size, dilation = rng.choice([(3, 1)] * 5 + [(5, 1), (7, 1), (3, 2)])
    stride = groups = 1
    if family == "pointwise":
        kernel_size = dilation = 1
        stride = rng.choice([1, 1, 1, 2])
    elif family in ("strided", "transposed", "stem"):
        kernel_size, stride = rng.choice([(3, 2), (2, 2), (4, 2), (4, 4), (7, 2)])
        dilation = 1
        cin = rng.choice([1, 3, 3]) if family == "stem" else cin
    elif family in ("depthwise", "grouped"):
        cout, stride = cin, rng.choice([1, 1, 2])
        groups = cin if family == "depthwise" else rng.choice([2, 4, cin // 4, cin // 8]) or 1
    elif family == "large_kernel":
        kernel_size, dilation = rng.choice(_LARGE_KERNEL_SIZES_BY_RANK[rank]), 1
        cin = rng.choice([1, cin, cin])
        cout, groups = rng.choice([(cin, cin), (cin, cin), (cout, 1)])
    if family in ("dense", "transposed") and rng.random() < 0.12:  # a network's last layer
        cout = rng.choice([1, 3])
    spatial_size = {1: [16 * size], 2: [size, size], 3: [min(size, 16), size, size]}[rank]
    batch = rng.choice([1, 1, 2, 4, 8, 16, 32, 64])

    window_count = batch * math.prod(spatial_size) / (1 if family == "transposed" else stride**rank)
    # The square root of groups accounts for lax's low efficiency on grouped layers.
    effective_flops = 2 * window_count * kernel_size**rank * cin * cout / math.sqrt(groups)
    element_count = window_count * stride**rank * max(cin, cout)
    is_valid = size >= kernel_size and cin % groups == 0
    is_in_range = element_count <= _MAX_TENSOR_ELEMENTS and min_flops < effective_flops < _MAX_FLOPS
    if not (is_valid and is_in_range):
        return None
    return {
        "family": family,
        "batch": batch,
        "spatial": "x".join(map(str, spatial_size)),
        "cin": cin,
        "cout": cout,
        "kernel": kernel_size,
        "stride": stride,
        "dilation": dilation,
        "groups": groups,
        "transposed": int(family == "transposed"),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=80)
    args = parser.parse_args(argv)
    rng = random.Random(args.seed)
    rows: list[TableRow] = []
    while (index := len(rows)) < args.count:
        family = _FAMILY_CYCLE[index % len(_FAMILY_CYCLE)]
        min_flops = 1e6 if index % 3 else 3e8  # every third layer is large
        if row := generate_layer(rng, family, min_flops):
            rows.append({"name": f"{family}_{index}", **row})
    writer = csv.DictWriter(sys.stdout, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)


if __name__ == "__main__":
    main()
