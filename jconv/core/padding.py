"""What each form of the ``padding`` and ``padding_mode`` arguments means along one axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.core
import numpy as np

from jconv.core import arguments

PadPair = tuple[int, int]  # before and after one axis
Pads = tuple[PadPair, ...]
PaddingRule = str | PadPair
Padding = str | int | np.integer | Sequence[str | int | Sequence[int]] | np.ndarray
PaddingMode = str | Sequence[str]
PadModes = tuple[str, ...]  # a mode of jnp.pad for each spatial axis

NAMES = ("SAME", "SAME_UPPER", "SAME_LOWER", "VALID", "CAUSAL", "FULL", "HALF")
# Each padding_mode, and jnp.pad's name for it.
MODES = {
    "zeros": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
    "symmetric": "symmetric",
}


def canonicalize_padding_mode(padding_mode: Any, rank: int) -> PadModes:
    """``padding_mode`` as a mode of ``jnp.pad`` for each of ``rank`` axes."""
    if not arguments.is_sequence(padding_mode):
        return (MODES[arguments.check_choice("padding_mode", padding_mode, MODES)],) * rank
    if len(padding_mode) != rank:
        raise ValueError(
            f"padding_mode={padding_mode!r} has {len(padding_mode)} entries for a {rank}-D "
            "convolution; pass one name, or one for each spatial axis"
        )
    return tuple(
        MODES[arguments.check_choice(f"padding_mode[{axis}]", mode, MODES)]
        for axis, mode in enumerate(padding_mode)
    )


def is_zero_padding(modes: PadModes) -> bool:
    """Whether all ``modes`` pad with zeros."""
    return all(mode == "constant" for mode in modes)


def get_source_indices(size: int, pads: PadPair, mode: Any) -> np.ndarray:
    """For an axis of ``size`` padded by ``mode``, the index at each position; -1 for a zero."""
    return np.pad(np.arange(1, size + 1), pads, mode) - 1


def canonicalize_padding(padding: Any, rank: int) -> tuple[PaddingRule, ...]:
    """``padding`` as a name or a ``(before, after)`` pair for each of ``rank`` axes."""
    if not arguments.is_sequence(padding):
        return (_check_rule("padding", padding),) * rank
    if len(padding) != rank:
        hint = f", as in padding=[{tuple(padding)}]" if (rank, len(padding)) == (1, 2) else ""
        raise ValueError(
            f"padding={padding!r} has {len(padding)} entries for a {rank}-D convolution; "
            f"pass one name, int or (before, after) pair for each spatial axis{hint}"
        )
    return tuple(_check_rule(f"padding[{axis}]", entry) for axis, entry in enumerate(padding))


def _check_rule(name: str, entry: Any) -> PaddingRule:
    if isinstance(entry, str):
        rule = arguments.check_choice(name, entry, NAMES)
        return "SAME" if rule == "SAME_UPPER" else rule
    if not arguments.is_sequence(entry):
        amount = arguments.check_int(name, entry)
        return amount, amount
    if len(entry) != 2:
        raise ValueError(f"{name}={entry!r} must be a name, an int or a (before, after) pair")
    return arguments.check_int(f"{name}[0]", entry[0]), arguments.check_int(f"{name}[1]", entry[1])


def is_same_padding(rule: PaddingRule) -> bool:
    """Whether ``rule`` depends on the input's size, so as to give ``ceil(size / stride)``."""
    return rule in ("SAME", "SAME_LOWER")


def compute_pad_pair(
    rule: PaddingRule, size: int, dilated_kernel_size: int, stride: int
) -> PadPair:
    """The padding that ``rule`` adds before and after an input axis of ``size``."""
    if not isinstance(rule, str):
        return rule
    total = dilated_kernel_size - 1
    if is_same_padding(rule):
        total = jax.core.max_dim(total - (size - 1) % stride, 0)
    smaller_half, larger_half = total // 2, total - total // 2
    return {
        "SAME": (smaller_half, larger_half),
        "SAME_LOWER": (larger_half, smaller_half),
        "HALF": (larger_half, smaller_half),
        "VALID": (0, 0),
        "CAUSAL": (total, 0),
        "FULL": (total, total),
    }[rule]


def clamp_negative_pads(pads: Pads) -> Pads:
    """``pads`` with each negative amount, which crops, replaced by zero."""
    return tuple(
        (jax.core.max_dim(before, 0), jax.core.max_dim(after, 0)) for before, after in pads
    )
