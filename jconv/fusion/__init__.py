"""Fuses the elementwise operations and sums around convolutions into the generated CPU kernels.

Normalization, activations, residual additions and their gradients are all such operations. The
program keeps its operations and their order; only sums are reordered.
"""

from jconv.fusion import lowering, transformations  # noqa: F401 (each registers its rules)
from jconv.fusion.region import call_fused, enclose_in_regions, region_p

__all__ = ["call_fused", "enclose_in_regions", "region_p"]
