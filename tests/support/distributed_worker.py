"""A training step over two processes of two devices each. ``test_sharding.py`` starts both."""

import os
import sys

os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"

import jax
import numpy as np
from jax import P

import jconv
from tests.primitive.test_sharding import differentiate, make_layers
from tests.support.meshes import AUTO, EXPLICIT, get_collective_sizes

address, rank = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)

jconv_layer, lax_layer, args = make_layers(groups=2, size=(8, 4))
expected_leaves = jax.tree.leaves(jax.jit(differentiate(lax_layer))(*args))
for spec, names in (P("d"), {"batch": "d"}), (P(None, "d"), {"spatial": "d"}):
    for axis_type, layer in (
        (EXPLICIT, jconv_layer),
        (AUTO, jconv_layer),
        (AUTO, jconv.sharded(**names)(jconv_layer)),
    ):
        mesh = jax.make_mesh((4,), ("d",), (axis_type,))
        arrays = [
            jax.make_array_from_callback(a.shape, jax.NamedSharding(mesh, s), a.__getitem__)
            for a, s in zip(args, (spec, P(), P()))
        ]
        with jax.set_mesh(mesh):
            step = jax.jit(differentiate(layer)).lower(*arrays).compile()
        assert "all-gather" not in get_collective_sizes(step)
        assert "jconv_direct" in step.as_text()
        for actual, expected in zip(jax.tree.leaves(step(*arrays)), expected_leaves, strict=True):
            for shard in actual.addressable_shards:
                np.testing.assert_allclose(
                    shard.data, np.asarray(expected)[shard.index], 1e-4, 1e-3
                )
        print(axis_type, spec, "agrees with lax")
jax.distributed.shutdown()
