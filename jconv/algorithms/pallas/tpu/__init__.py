"""The algorithms that run TPU kernels, in order of preference."""

from jconv.algorithms.pallas.tpu import registry

ALGORITHMS = registry.SEQUENCE, registry.DEPTHWISE, registry.GROUPED, registry.DENSE
