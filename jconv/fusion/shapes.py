"""How the arrays around a convolution map to the three axes of a program."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jconv.core.arguments import Shape
from jconv.core.problem import Problem
from jconv.cpu_kernels.programs.program import Extent, ProgramShape
from jconv.fusion import jaxprs, operations
from jconv.fusion.jaxprs import Atom
from jconv.primitive import conv_p
from jconv.primitive.backward import backward_p

# A shorter last axis leaves most lanes idle, and a longer one makes the sum of a row inexact.
_CHANNEL_COUNTS = range(8, 1 << 17)


class Broadcast(NamedTuple):
    """A small array's relation to a program: reshaped to ``shape``, it has the axes ``extent``."""

    extent: Extent
    shape: Shape


def find_broadcast(
    shape: Shape, axes: Collection[int], program_shape: ProgramShape
) -> Broadcast | None:
    """The smallest extent that includes the ``axes`` of a full array of ``shape``, if any."""
    bounds = list(
        itertools.pairwise(itertools.accumulate(program_shape, lambda a, b: a * b, initial=1))
    )
    program_axes = [  # that each axis of `shape` overlaps
        {
            index
            for index, (low, high) in enumerate(bounds)
            if max(low, start) < min(high, start * size)
        }
        for start, size in zip(itertools.accumulate(shape, lambda a, b: a * b, initial=1), shape)
    ]
    for extent in (Extent.SCALAR, Extent.CHANNEL, Extent.EXAMPLE_CHANNEL, Extent.ROW):
        extent_axes = set(itertools.compress(range(3), extent.value))
        is_included = [each <= extent_axes for each in program_axes]
        extent_shape = tuple(size if flag else 1 for size, flag in zip(shape, is_included))
        has_extent_size = math.prod(extent_shape) == program_shape.get_size(extent)
        if has_extent_size and all(is_included[axis] for axis in axes):
            return Broadcast(extent, extent_shape)
    return None


def get_channels_last_shape(shape: Shape) -> ProgramShape:
    return ProgramShape(shape[0], math.prod(shape[1:-1]), shape[-1])


def _generate_conv_images(eqn: JaxprEqn) -> Iterator[Atom]:
    """The operands and results of the convolution ``eqn`` that are shaped like ``x`` or ``y``."""
    problem = eqn.params["problem"]
    geometry = (problem if isinstance(problem, Problem) else problem.layer).geometry
    image_shapes = geometry.get_shape("x"), geometry.get_shape("y")
    atoms = jaxprs.get_variables([*eqn.invars, *eqn.outvars])
    return (var for var in atoms if var.aval.shape in image_shapes)


def infer_program_shapes(eqns: Sequence[JaxprEqn]) -> dict[Atom, ProgramShape]:
    """The program shape of each large array that is an activation tensor, or a reshape of one.

    Arrays that elementwise equations connect share it. Weights and optimizer states get none.
    """
    images = {
        var: None
        for eqn in eqns
        if eqn.primitive in (conv_p, backward_p)
        for var in _generate_conv_images(eqn)
    }
    image_positions = {var.aval.shape[:-1] for var in images}
    neighbors: dict[Atom, list[Atom]] = {}
    channels_first: list[tuple[Atom, ProgramShape]] = []
    for eqn in eqns:
        variables = jaxprs.get_variables([*eqn.outvars, *eqn.invars])
        if not any(map(operations.is_large, variables)):
            continue
        if operations.is_elementwise(eqn):
            result, *operands = variables
            for operand in (var for var in operands if var.aval.size == result.aval.size):
                neighbors.setdefault(result, []).append(operand)
                neighbors.setdefault(operand, []).append(result)
        elif eqn.primitive.name == "transpose":
            for image, other in itertools.permutations(variables, 2):
                shape = other.aval.shape
                if image in images and image.aval.shape == (shape[0], *shape[2:], *shape[1:2]):
                    channels_first.append(
                        (other, ProgramShape(shape[0], shape[1], math.prod(shape[2:])))
                    )

    # Last come arrays with a convolution's positions, as after a dense layer or a concatenation.
    similar = [var for var in neighbors if var.aval.shape[:-1] in image_positions]
    seeds = [(var, get_channels_last_shape(var.aval.shape)) for var in images]
    seeds += channels_first + [(var, get_channels_last_shape(var.aval.shape)) for var in similar]
    shapes: dict[Atom, ProgramShape] = {}
    for seed, program_shape in seeds:
        pending = (
            [seed]
            if operations.is_large(seed) and program_shape.channel_count in _CHANNEL_COUNTS
            else []
        )
        while pending:
            if (var := pending.pop()) not in shapes:
                shapes[var] = program_shape
                pending += neighbors.get(var, [])
    return shapes
