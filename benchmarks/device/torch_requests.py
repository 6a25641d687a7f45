"""What a worker runs for the PyTorch programs of a device run. Only a worker imports PyTorch."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable

import jax

from benchmarks.device.jax_requests import MAX_SECONDS_PER_PROGRAM
from benchmarks.device.programs import LayerProgram, Program
from jconv.autotuning import timing
from jconv.cli.terminal import JsonObject

type Step = Callable[[], object]


def is_available(platform: str) -> bool:
    """Whether PyTorch is installed, and can run on ``platform``."""
    try:
        import torch
    except ImportError:
        return False
    return platform == "cpu" or (platform == "cuda" and torch.cuda.is_available())


@functools.lru_cache(maxsize=1)
def _make_steps(program: Program, platform: str) -> list[Step]:
    """The training step of ``program`` in each memory format."""
    import torch

    from benchmarks.support import torch_steps

    torch.backends.cudnn.benchmark = True  # as XLA also selects cuDNN's algorithm by timing
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(getattr(torch, program.dtype.name))
    try:
        with torch.device(platform):
            if isinstance(program, LayerProgram):
                steps = torch_steps.make_layer_steps(program.workload)
            else:
                image_size = program.model().image_size
                steps = torch_steps.make_network_steps(program.name, program.batch, image_size)
    finally:
        torch.set_default_dtype(default_dtype)
    # jconv's timers wait for a result through its block_until_ready().
    result = types.SimpleNamespace(block_until_ready=getattr(torch, platform).synchronize)

    def run_step(step: Step) -> object:
        step()
        return result

    return [functools.partial(run_step, step) for step in steps]


def warm_up_program(program: Program, platform: str) -> None:
    for step in _make_steps(program, platform):
        jax.block_until_ready(step())


def time_program(program: Program, platform: str) -> JsonObject:
    """The times of ``program`` in its fastest memory format."""
    steps = _make_steps(program, platform)
    all_seconds = timing.get_wall_timer(platform).benchmark_interleaved(
        steps, max_seconds_per_function=MAX_SECONDS_PER_PROGRAM
    )
    profiles = [_profile_launches(step) for step in steps] if platform == "cuda" else [[]]
    launches = min(profiles, key=lambda profile: sum(launch.seconds for launch in profile))
    return {"seconds": min(all_seconds), "launches": launches}


def _profile_launches(step: Step) -> list[timing.LaunchTime]:
    """The time of each GPU kernel of ``step``; empty unless CUPTI works."""
    import torch

    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step()
            torch.cuda.synchronize()
        return [
            timing.LaunchTime(
                event.name[: timing.MAX_KERNEL_NAME_LENGTH], event.time_range.elapsed_us() / 1e6
            )
            for event in profile.events() or []
            if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
        ]
    except Exception:  # the profiler's native code raises many exception types
        return []
