"""What a device run times: a layer or a network, in each variant."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jconv
from benchmarks.support import networks
from jconv.autotuning import random_problems
from jconv.benchmarking import comparison, programs, workloads
from jconv.benchmarking.workloads import Workload

# The `implementation` of each variant but "lax", which is JAX without jconv.
_IMPLEMENTATIONS = {"jconv": None, "pallas": "pallas"}

type TypedFunction = tuple[Callable[..., Any], tuple[Any, ...]]  # with its arguments' types


@dataclasses.dataclass(frozen=True)
class LayerProgram:
    """``pass_name`` of ``workload``; by default its training step."""

    workload: Workload
    dtype: np.dtype
    pass_name: str = "step"

    @property
    def name(self) -> str:
        return self.workload.name

    @property
    def family(self) -> str:
        return self.workload.family

    def __str__(self) -> str:
        return f"{self.name} {self.pass_name}: {self.workload.geometry}, {self.dtype}"

    def make_function(self, variant: str) -> TypedFunction:
        if variant == "lax":
            layer = programs.make_lax_layer(self.workload)
        else:
            layer = programs.make_jconv_layer(self.workload, _IMPLEMENTATIONS[variant])
        types = programs.get_operand_types(self.workload, self.dtype)
        return programs.make_program(self.pass_name, layer, *types)

    def make_arguments(self) -> Sequence[Any]:
        if self.pass_name == "step":
            return comparison.make_operands(self.workload, self.dtype)
        _, types = self.make_function("lax")
        return jax.device_put(random_problems.generate_arrays(types))

    def select_compared_outputs(self, outputs: Any) -> Any:
        return outputs


@dataclasses.dataclass(frozen=True)
class NetworkProgram:
    """An SGD step of ``model``, whose parameters and images have ``dtype``."""

    name: str
    model: type[networks.FlaxNetwork]
    batch: int
    dtype: np.dtype
    family: str = "network"

    def __str__(self) -> str:
        return f"{self.name}: batch {self.batch}, {self.dtype}"

    def make_function(self, variant: str) -> TypedFunction:
        model = self.model()
        images = jax.ShapeDtypeStruct((self.batch, *[model.image_size] * 2, 3), self.dtype)
        variables = dict(jax.eval_shape(lambda x: model.init(jax.random.key(0), x), images))
        variables["params"] = jax.tree.map(
            lambda param: jax.ShapeDtypeStruct(param.shape, self.dtype), variables["params"]
        )
        step: Callable[..., Any] = networks.make_training_step(model)
        if variant != "lax":
            step = jconv.accelerate(step, implementation=_IMPLEMENTATIONS[variant])
        return step, (variables, images)

    def make_arguments(self) -> Sequence[Any]:
        """Initialized with NumPy, as compiling Flax's initializers takes as long as the step."""
        _, (variable_types, image_type) = self.make_function("lax")
        rng = np.random.default_rng(0)

        def initialize_variable(path: Sequence[Any], aval: jax.ShapeDtypeStruct) -> np.ndarray:
            if path[-1].key != "kernel":
                return np.full(aval.shape, path[-1].key in ("scale", "var"), aval.dtype)
            fan_in = math.prod(aval.shape[:-1])
            return rng.normal(0, fan_in**-0.5, aval.shape).astype(aval.dtype)

        variables = jax.tree.map_with_path(initialize_variable, variable_types)
        return jax.device_put((variables, *random_problems.generate_arrays([image_type])))

    def select_compared_outputs(self, outputs: Any) -> Any:
        """The loss. Some parameters' gradients are zero but for rounding, so they never agree."""
        return outputs[0]


type Program = LayerProgram | NetworkProgram


def interleave_families(layers: Sequence[LayerProgram]) -> list[LayerProgram]:
    """``layers`` in rounds of one from each family, so that a short run covers every family."""
    layers_by_family: dict[str, list[LayerProgram]] = {}
    for layer in layers:
        layers_by_family.setdefault(layer.family, []).append(layer)
    rounds = itertools.zip_longest(*layers_by_family.values())
    return [layer for layer in itertools.chain(*rounds) if layer]


def make_reported_cases() -> list[LayerProgram]:
    """Layers from public reports of slow or incorrect GPU convolutions, all channels-last."""
    columns = ("name", "batch", "spatial", "cin", "cout", "kernel", "groups", "padding")
    causal = "1 12288 16384 16384 4 16384 CAUSAL"
    rows = [
        (f"pytorch#192902-bfloat16 {causal}", "bfloat16", "step"),
        (f"pytorch#192902-float16 {causal}", "float16", "step"),
        (f"pytorch#192902-float32 {causal}", "float32", "step"),
        ("tensorflow#55633 44 49 768 768 128 16 64", "float16", "filter_grad"),
        ("pytorch#157334 128 124x124 256 256 3 256 SAME", "float32", "step"),
        ("pytorch#132300 1 24x1008x1792 3 128 3 1 1", "bfloat16", "forward"),
    ]
    cases = []
    for text, dtype, pass_name in rows:
        cells = dict(zip(columns, text.split(), strict=True)) | {"family": "reported"}
        workload = workloads.parse_workload(cells, on_cpu=False)
        cases.append(LayerProgram(workload, jnp.dtype(dtype), pass_name))
    return cases
