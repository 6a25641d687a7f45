"""The command-line arguments that select the workloads of `bench`, `tune` and `inspect`."""

from __future__ import annotations

import argparse
import fnmatch
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jconv.benchmarking import programs, workloads
from jconv.benchmarking.workloads import Workload

_HELP_BY_LAYER_FLAG = {
    "spatial": "the input's size, such as 56x56",
    "cin": "input channels",
    "cout": "output channels",
    "kernel": "such as 3 or 1x7",
    "stride": "default: 1",
    "dilation": "default: 1",
    "groups": "default: 1",
    "padding": "a name or an amount; default: SAME",
}


def add_arguments(parser: argparse.ArgumentParser, default_pass: str = "all") -> None:
    """Add the arguments to ``parser``. ``default_pass`` appears in the help of ``--pass``."""
    parser.add_argument("table", nargs="?", type=Path, help="a CSV file with a layer in each row")
    layer_group = parser.add_argument_group("one layer")
    for name, help_text in _HELP_BY_LAYER_FLAG.items():
        layer_group.add_argument(f"--{name}", help=help_text)
    layer_group.add_argument("--transposed", action="store_const", const="1", help="conv_transpose")
    parser.add_argument("--batch", help="default: the table's, or 1")
    parser.add_argument(
        "--only", action="append", metavar="PATTERN", help="a name or family, such as 'resnet*'"
    )
    parser.add_argument(
        "--pass",
        action="append",
        dest="passes",
        choices=programs.PASSES,
        help=f"default: {default_pass}",
    )
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16", "float64"),
        help="default: float32 on a CPU, bfloat16 elsewhere",
    )


def get_dtype(args: argparse.Namespace, on_cpu: bool) -> np.dtype:
    """Return ``args.dtype``, or the default for a CPU if ``on_cpu`` and else for an accelerator."""
    return jnp.dtype(args.dtype or ("float32" if on_cpu else "bfloat16"))


def select_workloads(args: argparse.Namespace, on_cpu: bool) -> list[Workload]:
    """Return the layer that the flags in ``args`` describe, or the matching rows of its table."""
    flags = {name: getattr(args, name) for name in (*_HELP_BY_LAYER_FLAG, "transposed")}
    layer_cells = {name: text for name, text in flags.items() if text is not None}
    batch_cells = dict.fromkeys(workloads.BATCH_COLUMNS, args.batch) if args.batch else {}
    if layer_cells and args.table:
        raise ValueError(f"--{next(iter(layer_cells))} describes one layer; pass flags or a table")
    if layer_cells:
        return [workloads.parse_workload(layer_cells | batch_cells, on_cpu)]

    table = workloads.read_workloads(args.table or workloads.SUITE_PATH, on_cpu, batch_cells)
    selected: set[Workload] = set()
    for pattern in args.only or ["*"]:
        matches = {row for row in table if fnmatch.filter([row.name, row.family], pattern)}
        if not matches:
            names = ", ".join(row.name for row in table)
            raise ValueError(f"--only {pattern!r} matches no name or family; the names are {names}")
        selected |= matches
    return [row for row in table if row in selected]
