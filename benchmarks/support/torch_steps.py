"""Training steps of a layer and of a network in PyTorch, in each memory format."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import nn

from benchmarks.support import networks, torch_networks
from jconv.benchmarking.workloads import Workload

TorchStep = Callable[[], Sequence[torch.Tensor]]

_CHANNELS_LAST_BY_RANK = {2: torch.channels_last, 3: torch.channels_last_3d}
# A 1-D layer with more taps than this exhausts the memory when it is run as a 2-D layer.
_MAX_CHANNELS_LAST_1D_TAPS = 256


def _make_layer(workload: Workload, added_axis_count: int) -> Callable[..., torch.Tensor]:
    """Return ``workload`` in PyTorch, with ``added_axis_count`` leading spatial axes of size 1.

    PyTorch pads both ends equally. Asymmetric padding is made symmetric, to avoid a padding copy.
    """
    geometry = workload.geometry
    total_pads = [max(0, sum(pad)) for pad in geometry.get_pads_for_size(geometry.used_input_size)]
    options = {
        "stride": (1,) * added_axis_count + geometry.stride,
        "dilation": (1,) * added_axis_count + geometry.dilation,
        "padding": [0] * added_axis_count + [math.ceil(total / 2) for total in total_pads],
    }
    prefix = "conv"
    if workload.transposed:
        prefix = "conv_transpose"
        options["output_padding"] = [0] * added_axis_count + [
            total % 2 if stride > 1 else 0 for total, stride in zip(total_pads, geometry.stride)
        ]
    function = getattr(nn.functional, f"{prefix}{geometry.rank + added_axis_count}d")
    return functools.partial(function, groups=geometry.groups, **options)


def make_layer_step(workload: Workload, channels_last: bool) -> TorchStep:
    """Return a step that computes ``relu(layer(x))`` and its gradients on random operands."""
    geometry = workload.geometry
    # 1-D tensors have no channels-last format, so they are given a second spatial axis.
    added_axis_count = int(channels_last and geometry.rank == 1)
    memory_format = torch.contiguous_format
    if channels_last:
        memory_format = _CHANNELS_LAST_BY_RANK[geometry.rank + added_axis_count]

    def make_tensor(outer: int, inner: int, spatial_size: Sequence[int]) -> torch.Tensor:
        tensor = torch.randn(outer, inner, *(1,) * added_axis_count, *spatial_size)
        return tensor.contiguous(memory_format=memory_format)

    batch, *input_size, in_channels = workload.input_shape
    *kernel_size, weight_in_channels, weight_out_channels = geometry.get_shape("w")
    x = make_tensor(batch, in_channels, input_size)
    w = make_tensor(weight_out_channels, weight_in_channels, kernel_size)
    bias = torch.randn(workload.output_shape[-1])
    layer = _make_layer(workload, added_axis_count)
    dy = torch.randn_like(layer(x, w, bias))
    inputs = [tensor.requires_grad_() for tensor in (x, w, bias)]

    def run_step() -> Sequence[torch.Tensor]:
        y = layer(*inputs).relu_()
        return y, *torch.autograd.grad(y, inputs, dy)

    return run_step


def make_layer_steps(workload: Workload) -> list[TorchStep]:
    """Return the training step of ``workload`` in each memory format that can run it."""
    steps = [make_layer_step(workload, channels_last=False)]
    if workload.geometry.rank > 1 or workload.geometry.tap_count <= _MAX_CHANNELS_LAST_1D_TAPS:
        steps.append(make_layer_step(workload, channels_last=True))
    return steps


def _make_network_step(
    name: str, batch: int, image_size: int, memory_format: torch.memory_format, compiled: bool
) -> TorchStep:
    model = torch_networks.NETWORKS[name]().to(memory_format=memory_format)
    images = torch.randn(batch, 3, image_size, image_size).contiguous(memory_format=memory_format)
    optimizer = torch.optim.SGD(model.parameters(), networks.LEARNING_RATE)

    def compute_loss() -> torch.Tensor:
        logits = model(images)
        labels = torch.zeros(batch, *logits.shape[2:], dtype=torch.long, device=logits.device)
        return nn.functional.cross_entropy(logits, labels)

    loss_function = torch.compile(compute_loss, dynamic=False) if compiled else compute_loss

    def run_step() -> Sequence[torch.Tensor]:
        optimizer.zero_grad()
        loss = loss_function()
        loss.backward()
        optimizer.step()
        return [loss]

    return run_step


def make_network_steps(
    name: str, batch: int, image_size: int, compiled: bool = False
) -> list[TorchStep]:
    """Return an SGD step of the network ``name`` in each memory format.

    If ``compiled``, the forward and backward passes go through ``torch.compile``.
    """
    if compiled:
        # All networks share compute_loss's code, which would run eagerly after 8 recompilations.
        torch.compiler.reset()
    return [
        _make_network_step(name, batch, image_size, memory_format, compiled)
        for memory_format in (torch.contiguous_format, torch.channels_last)
    ]
