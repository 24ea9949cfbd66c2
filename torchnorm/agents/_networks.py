"""The layers between a normalized observation and a network's output."""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from torchnorm.agents._layout import DQN_CONVOLUTIONS, convolutions
from torchnorm.agents._mlp import call, like_weights
from torchnorm.concat import ConcatObs
from torchnorm.inputs import as_tensor
from torchnorm.nested import Path, pick
from torchnorm.spaces import Spec, assemble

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
        shape = leaf.shape[::-1] if self.channels_last else leaf.shape
        plan = DQN_CONVOLUTIONS if min(shape[1:]) >= 36 else ((16, 3, 2), (32, 3, 1))
        self.layers = convolutions(shape, plan, IMAGE_FEATURES)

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

    __jit_ignored_attributes__: ClassVar[list[str]] = ["concat", "images"]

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

    def _scripted_forward(self, observation: Tensor) -> Tensor:
        """An agent lets itself be scripted only if its observation is one vector."""
        return observation

    forward.__wrapped__ = _scripted_forward  # type: ignore[attr-defined]


def _without_images(spec: Spec) -> Spec:
    if spec.is_nested:
        return Spec(spec.kind, entries=tuple((k, _without_images(e)) for k, e in spec.entries))
    return spec if image_channel_dim(spec) is None else Spec("Dict")


class Network(nn.Module):
    """An encoder and an MLP. It takes normalized observations."""

    def __init__(self, encoder: nn.Module, layers: nn.Sequential) -> None:
        super().__init__()
        self.encoder, self.layers = encoder, layers

    def forward(self, observation: Any) -> Tensor:
        parts = self._modules
        layers = parts["layers"]
        return call(layers, like_weights(call(parts["encoder"], observation), layers))

    def _scripted_forward(self, observation: Tensor) -> Tensor:
        return self.layers(self.encoder(observation))

    forward.__wrapped__ = _scripted_forward  # type: ignore[attr-defined]


class OwnNetworks(NamedTuple):
    """The user's modules, each None where the stock one is wanted."""

    actor: nn.Module | None
    critic: nn.Module | None
    encoder: nn.Module | None


def require_output(name: str, module: Any, spec: Spec, width: int | None, actions: int = 0) -> int:
    """Try a user's module on two observations, and return the width of its output."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"{name}= must be an nn.Module, got {type(module).__name__}.")
    device = next((p.device for p in module.parameters()), torch.device("cpu"))
    entries = (
        torch.zeros(2, *leaf.shape, dtype=torch.int64) + int(leaf.kind != "Box" and leaf.low[0])
        for _, leaf in spec.leaves()
    )
    inputs = [as_batch(assemble(spec, entries), spec, device)[0]]
    if actions:
        inputs.append(torch.zeros(2, actions, device=device))
    with torch.no_grad(), in_eval_mode(module):
        output = module(*inputs)
    found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
    if not (isinstance(output, Tensor) and output.ndim == 2 and len(output) == 2) or (
        width not in (None, output.shape[1])
    ):
        wanted = f"(2, {width or 'features'})"
        raise ValueError(f"For 2 observations, {name}= must give shape {wanted}, but gave {found}.")
    return output.shape[1]


@contextlib.contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Afterwards each layer is in the mode that it had."""
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode


def as_batch(observation: Any, spec: Spec, device: torch.device) -> tuple[Any, torch.Size]:
    """What a user's network gets: one batch dimension, and Boxes as float32.

    The second result is the batch dimensions that the observation had.
    """
    entries = []
    for path, leaf in spec.leaves():
        entry = as_tensor(pick(observation, path), device)
        leading = entry.shape[: entry.ndim - len(leaf.shape)]
        entries.append((entry.float() if leaf.kind == "Box" else entry).reshape(-1, *leaf.shape))
    return assemble(spec, iter(entries)), leading
