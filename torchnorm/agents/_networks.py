"""The layers between a normalized observation and a network's output."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm.agents._mlp import call, like_weights, mlp
from torchnorm.concat import ConcatObs
from torchnorm.inputs import as_tensor
from torchnorm.nested import Path, pick
from torchnorm.spaces import Spec

IMAGE_FEATURES = 256


def image_channel_dim(leaf: Spec) -> int | None:
    """0 or 2 for a Box of three dimensions with sides of 8 or more; None for anything else."""
    if leaf.kind != "Box" or len(leaf.shape) != 3:
        return None
    dim = 0 if leaf.shape[0] <= leaf.shape[2] else 2
    return dim if min(leaf.shape[1], leaf.shape[2 - dim]) >= 8 else None


def channel_dims(spec: Spec) -> Any:
    """`ObsNorm`'s `channel_dim` for all images in `spec`."""
    if not spec.is_nested:
        return image_channel_dim(spec)
    dims = {key: channel_dims(entry) for key, entry in spec.entries}
    return {key: dim for key, dim in dims.items() if dim not in (None, {})}


class ImageEncoder(nn.Module):
    """The DQN network's convolutions, or two small ones for images with a side under 36."""

    def __init__(self, leaf: Spec, normalized: bool) -> None:
        super().__init__()
        self.shape, self.channels_last = leaf.shape, image_channel_dim(leaf) == 2
        self.scale = 1 / 255 if leaf.dtype == "uint8" and not normalized else 1.0
        channels, *sides = leaf.shape[::-1] if self.channels_last else leaf.shape
        plan = (
            [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if min(sides) >= 36 else [(16, 3, 2), (32, 3, 1)]
        )
        layers: list[nn.Module] = []
        for width, kernel, stride in plan:
            layers += [nn.Conv2d(channels, width, kernel, stride), nn.ReLU()]
            channels, sides = width, [(side - kernel) // stride + 1 for side in sides]
        head = nn.Linear(channels * math.prod(sides), IMAGE_FEATURES)
        self.layers = nn.Sequential(*layers, nn.Flatten(), head, nn.ReLU())

    def forward(self, image: Any) -> Tensor:
        weight: Any = self.layers[0].weight
        x = as_tensor(image, weight.device).to(weight.dtype) * self.scale
        if tuple(x.shape[-3:]) != self.shape:
            raise ValueError(f"Expected images of shape {self.shape}, got {tuple(x.shape)}.")
        batch = x.reshape(-1, *self.shape)
        # Contiguous, so that the input's memory layout cannot choose another convolution.
        batch = (batch.permute(0, 3, 1, 2) if self.channels_last else batch).contiguous()
        return self.layers(batch).reshape(*x.shape[:-3], IMAGE_FEATURES)


class Encoder(nn.Module):
    """One vector per observation: the concatenated entries, then each image's features."""

    def __init__(self, spec: Spec, normalized: bool) -> None:
        super().__init__()
        images = [(p, leaf) for p, leaf in spec.leaves() if image_channel_dim(leaf) is not None]
        self.image_paths: list[Path] = [path for path, _ in images]
        self.images = nn.ModuleList(ImageEncoder(leaf, normalized) for _, leaf in images)
        rest = _without_images(spec)
        self.concat = ConcatObs(rest) if rest.leaves() else None
        self.out_features = IMAGE_FEATURES * len(images)
        self.out_features += self.concat.out_features if self.concat else 0

    def forward(self, observation: Any) -> Tensor:
        concat = self._modules.get("concat")
        parts = [] if concat is None else [call(concat, observation)]
        if not self.image_paths:
            return parts[0]
        for path, encoder in zip(self.image_paths, self.images, strict=True):
            parts.append(encoder(pick(observation, path)))
        return torch.cat([part.to(parts[-1]) for part in parts], -1)


def _without_images(spec: Spec) -> Spec:
    if spec.is_nested:
        return Spec(spec.kind, entries=tuple((k, _without_images(e)) for k, e in spec.entries))
    return spec if image_channel_dim(spec) is None else Spec("Dict")


class Network(nn.Module):
    """An encoder and an MLP. It takes normalized observations."""

    def __init__(
        self, spec: Spec, normalized: bool, hidden: Sequence[int], outputs: int, activation: str
    ) -> None:
        super().__init__()
        self.encoder = Encoder(spec, normalized)
        self.layers = mlp(self.encoder.out_features, hidden, outputs, activation)

    def forward(self, observation: Any) -> Tensor:
        parts = self._modules
        layers = parts["layers"]
        return call(layers, like_weights(call(parts["encoder"], observation), layers))
