"""The interpreter's race detection, on which the other tests of the Hopper kernels rely."""

import subprocess
import sys
from pathlib import Path

import pytest

# It runs in a subprocess, because a race leaves the interpreter's global state unusable.
SCRIPT = """
import dataclasses
import jax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jconv.autotuning import random_problems
from tests.support import gpu

geometry = gpu.make_layer_geometry((1, 3, 256), 2, groups=256)
problem = gpu.make_training_pass("input_grad", geometry, gpu.F32)
plan = gpu.get_ranked_configs("hopper_depthwise", problem, gpu.INTERPRETER)[0]
# The third step writes the store slot of the first.
config = plan.config._replace(y_tile_shape=(1,), vector_channels=256, steps_per_block=3)
plan = dataclasses.replace(plan, config=config)

def run_kernel():
    function = gpu.bind_config("hopper_depthwise", plan, problem, gpu.INTERPRETER)
    jax.block_until_ready(jax.jit(function)(random_problems.generate_operands(problem)))

run_kernel()
print("removing the wait", flush=True)
wait_for_stores = plgpu.wait_smem_to_gmem
plgpu.wait_smem_to_gmem = lambda count, **options: None if count else wait_for_stores(0, **options)
run_kernel()
"""


@pytest.mark.kernel
def test_overwriting_a_slot_during_its_store_is_reported():
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,  # jax 0.11.2 prints the report; later versions raise it
        text=True,
        timeout=300,
    )
    output_with_wait, _, output_without_wait = process.stdout.partition("removing the wait")
    assert "RACE DETECTED" not in output_with_wait
    assert "RACE DETECTED" in output_without_wait, process.stdout
