"""The networks of networks.py in PyTorch. Layers of each type are created in the same order."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.support import networks

ModuleFactory = Callable[[], nn.Module]

_make_relu = functools.partial(nn.ReLU, inplace=True)
_make_relu6 = functools.partial(nn.ReLU6, inplace=True)
_make_silu = functools.partial(nn.SiLU, inplace=True)


class Residual(nn.Module):
    """The sum of ``branch`` and ``shortcut``, which is the identity by default."""

    def __init__(self, branch: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch = branch
        self.shortcut = shortcut or nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x) + self.shortcut(x)


class SqueezeExcitation(nn.Module):
    def __init__(self, channels: int, squeeze_channels: int, activation: nn.Module) -> None:
        super().__init__()
        self.scale = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, squeeze_channels, 1),
            activation,
            nn.Conv2d(squeeze_channels, channels, 1),
            nn.Sigmoid(),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.scale(x)


class ChannelLayerNorm(nn.LayerNorm):
    """Layer normalization over the channels of an NCHW tensor."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


def _make_conv_batch_norm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1
) -> nn.Module:
    conv = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False
    )
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


def _make_residual_block(
    branch: nn.Module, in_channels: int, out_channels: int, stride: int
) -> nn.Module:
    shortcut = _make_conv_batch_norm(in_channels, out_channels, 1, stride) if stride > 1 else None
    return nn.Sequential(Residual(branch, shortcut), _make_relu())


def _make_classifier(channels: int, norm: nn.Module | None = None) -> nn.Module:
    return nn.Sequential(
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        norm or nn.Identity(),
        nn.Linear(channels, networks.CLASS_COUNT),
    )


def make_resnet18() -> nn.Module:
    modules = [_make_conv_batch_norm(3, 64, 7, 2), _make_relu(), nn.MaxPool2d(3, 2, 1)]
    in_channels = 64
    for channels in networks.RESNET_18_CHANNELS:
        for stride in (1 if channels == 64 else 2, 1):
            branch = nn.Sequential(
                _make_conv_batch_norm(in_channels, channels, 3, stride),
                _make_relu(),
                _make_conv_batch_norm(channels, channels, 3),
            )
            modules.append(_make_residual_block(branch, in_channels, channels, stride))
            in_channels = channels
    return nn.Sequential(*modules, _make_classifier(in_channels))


def _make_inverted_residual_network(
    stages: tuple[tuple[int, ...], ...],
    make_activation: ModuleFactory,
    has_squeeze_excitation: bool,
) -> nn.Module:
    modules = [_make_conv_batch_norm(3, 32, 3, 2), make_activation()]
    in_channels = 32
    for expansion, out_channels, block_count, first_stride, kernel_size in stages:
        for stride in [first_stride] + [1] * (block_count - 1):
            hidden = expansion * in_channels
            branch = nn.Sequential()
            if expansion > 1:
                branch.extend([_make_conv_batch_norm(in_channels, hidden, 1), make_activation()])
            depthwise = _make_conv_batch_norm(hidden, hidden, kernel_size, stride, hidden)
            branch.extend([depthwise, make_activation()])
            if has_squeeze_excitation:
                branch.append(SqueezeExcitation(hidden, in_channels // 4, make_activation()))
            branch.append(_make_conv_batch_norm(hidden, out_channels, 1))
            modules.append(Residual(branch) if in_channels == out_channels else branch)
            in_channels = out_channels
    modules += [_make_conv_batch_norm(in_channels, 1280, 1), make_activation()]
    return nn.Sequential(*modules, _make_classifier(1280))


def make_mobilenet_v2() -> nn.Module:
    return _make_inverted_residual_network(
        networks.MOBILENET_V2_STAGES, _make_relu6, has_squeeze_excitation=False
    )


def make_efficientnet_b0() -> nn.Module:
    return _make_inverted_residual_network(
        networks.EFFICIENTNET_B0_STAGES, _make_silu, has_squeeze_excitation=True
    )


def make_regnet_y_400mf() -> nn.Module:
    modules = [_make_conv_batch_norm(3, 32, 3, 2), _make_relu()]
    in_channels = 32
    for channels, block_count in networks.REGNET_Y_400MF_STAGES:
        groups = channels // networks.REGNET_GROUP_WIDTH
        for stride in [2] + [1] * (block_count - 1):
            branch = nn.Sequential(
                _make_conv_batch_norm(in_channels, channels, 1),
                _make_relu(),
                _make_conv_batch_norm(channels, channels, 3, stride, groups),
                _make_relu(),
                SqueezeExcitation(channels, in_channels // 4, _make_relu()),
                _make_conv_batch_norm(channels, channels, 1),
            )
            modules.append(_make_residual_block(branch, in_channels, channels, stride))
            in_channels = channels
    return nn.Sequential(*modules, _make_classifier(in_channels))


def make_convnext_atto() -> nn.Module:
    modules = [nn.Conv2d(3, 40, 4, 4), ChannelLayerNorm(40)]
    in_channels = 40
    for channels, block_count in networks.CONVNEXT_ATTO_STAGES:
        if channels != in_channels:
            modules += [ChannelLayerNorm(in_channels), nn.Conv2d(in_channels, channels, 2, 2)]
        for _ in range(block_count):
            branch = nn.Sequential(
                nn.Conv2d(channels, channels, 7, padding=3, groups=channels),
                ChannelLayerNorm(channels),
                nn.Conv2d(channels, 4 * channels, 1),
                nn.GELU(),
                nn.Conv2d(4 * channels, channels, 1),
            )
            modules.append(Residual(branch))
        in_channels = channels
    return nn.Sequential(*modules, _make_classifier(in_channels, nn.LayerNorm(in_channels)))


def _make_unet_block(in_channels: int, out_channels: int, first_stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, first_stride, padding=1),
        nn.GroupNorm(networks.UNET_NORM_GROUPS, out_channels),
        _make_silu(),
        nn.Conv2d(out_channels, out_channels, 3, padding=1),
        nn.GroupNorm(networks.UNET_NORM_GROUPS, out_channels),
        _make_silu(),
    )


class TorchUNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        channels = networks.UNET_CHANNELS
        levels = list(itertools.pairwise(channels))  # the channels above and below each resampling
        self.stem = _make_unet_block(3, channels[0])
        self.encoders = nn.ModuleList(_make_unet_block(upper, lower, 2) for upper, lower in levels)
        self.upsamplers = nn.ModuleList(
            nn.ConvTranspose2d(lower, upper, 2, 2) for upper, lower in reversed(levels)
        )
        self.decoders = nn.ModuleList(
            _make_unet_block(2 * upper, upper) for upper, _ in reversed(levels)
        )
        self.head = nn.Conv2d(channels[0], networks.SEGMENTATION_CLASS_COUNT, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x)
        skip_connections = []
        for encoder in self.encoders:
            skip_connections.append(x)
            x = encoder(x)
        for upsampler, decoder in zip(self.upsamplers, self.decoders):
            x = decoder(torch.cat([upsampler(x), skip_connections.pop()], dim=1))
        return self.head(x)


NETWORKS: dict[str, ModuleFactory] = {
    "ResNet-18": make_resnet18,
    "MobileNetV2": make_mobilenet_v2,
    "EfficientNet-B0": make_efficientnet_b0,
    "RegNetY-400MF": make_regnet_y_400mf,
    "ConvNeXt-Atto": make_convnext_atto,
    "U-Net": TorchUNet,
}
