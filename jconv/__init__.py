"""Fast convolutions for JAX."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jconv.api.accelerate import accelerate, conv_general_dilated
from jconv.api.autotune import autotune
from jconv.api.causal import causal_conv1d
from jconv.api.compare import Comparison, compare
from jconv.api.convolution import (
    conv,
    conv_bias_grad,
    conv_filter_grad,
    conv_input_grad,
    conv_transpose,
)
from jconv.api.explain import Explanation, explain
from jconv.api.fake_quantized import fake_quantized_conv
from jconv.api.moments import conv_with_moments
from jconv.api.prepare import prepare
from jconv.api.quantized import quantized_conv
from jconv.api.remat import convs_saveable, dots_saveable
from jconv.api.sgd import conv_sgd_step
from jconv.api.spec import ConvSpec
from jconv.api.streaming import streaming_conv, streaming_conv_transpose
from jconv.core.activations import Activation
from jconv.core.mesh_axes import sharded
from jconv.core.prepared import Prepared
from jconv.quantization.params import Quant, dequantize, quantize
from jconv.version import __version__

if TYPE_CHECKING:
    from jconv import linen as linen
    from jconv import nnx as nnx

__all__ = [
    "Activation",
    "Comparison",
    "ConvSpec",
    "Explanation",
    "Prepared",
    "Quant",
    "__version__",
    "accelerate",
    "autotune",
    "causal_conv1d",
    "compare",
    "conv",
    "conv_bias_grad",
    "conv_filter_grad",
    "conv_general_dilated",
    "conv_input_grad",
    "conv_sgd_step",
    "conv_transpose",
    "conv_with_moments",
    "convs_saveable",
    "dequantize",
    "dots_saveable",
    "explain",
    "fake_quantized_conv",
    "prepare",
    "quantize",
    "quantized_conv",
    "sharded",
    "streaming_conv",
    "streaming_conv_transpose",
]


def __getattr__(name: str) -> ModuleType:
    """Import Flax only when its layers are accessed."""
    if name in ("linen", "nnx"):
        return importlib.import_module(f"jconv.{name}")
    raise AttributeError(f"module 'jconv' has no attribute {name!r}")
