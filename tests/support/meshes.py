"""Placing arrays on the eight virtual devices, and reading what a program sends between them."""

import math
import re

import jax
from jax.sharding import AxisType

EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute)(?:-start)?\("
)


def shard_arrays(kind, args, specs):
    mesh = jax.make_mesh((4, 2), ("d", "m"), (kind, kind))
    return mesh, [jax.device_put(a, jax.NamedSharding(mesh, s)) for a, s in zip(args, specs)]


def get_collective_sizes(compiled):
    """For each kind of collective in a program, the size of its largest array."""
    largest = {}
    for types, name in _COLLECTIVE.findall(compiled.as_text()):
        shapes = re.findall(r"\[([\d,]*)\]", types)
        sizes = [math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes]
        largest[name] = max(largest.get(name, 0), *sizes)
    return largest
