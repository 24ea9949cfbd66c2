"""Reads observations in a given order and manner, as a policy from another library did."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm import options as read
from torchnorm.concat import ConcatObs
from torchnorm.inputs import as_tensor
from torchnorm.nested import Path, pick, with_entries
from torchnorm.spaces import Spec

DQN_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, kernel, stride
_CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class Reading:
    """How one entry of the observation reaches the networks. An item of an agent's `layout`."""

    key: Hashable = None  # None for an observation that is no Dict
    normalized: bool = False  # by `obs_norm`, with statistics per element
    pixels: bool = False  # then divided by 255
    channels_last: bool = False  # then turned from (H, W, C) into (C, H, W)
    cnn_features: int = 0  # then through the DQN network, which gives this many; 0 flattens
    frames: int = 1  # how many observations lie side by side in it, the oldest first
    frame_dim: int = -1  # the dimension along which they lie, counted from the end

    @property
    def path(self) -> Path:
        return () if self.key is None else (self.key,)

    def leaf(self, spec: Spec) -> Spec:
        return dict(spec.leaves())[self.path]


Layout = tuple[Reading, ...]


def layout_as_dicts(given: Sequence[Mapping[str, Any]] | None) -> tuple[dict[str, Any], ...] | None:
    """`layout=` with every field filled in, as a file stores it."""
    return None if given is None else tuple(vars(Reading(**item)).copy() for item in given)


def checked_layout(options: Mapping[str, Any], spec: Spec) -> Layout | None:
    if options.get("layout") is None:
        return None
    if options.get("actor_keys") or options.get("critic_keys"):
        raise ValueError("layout= lists the entries already. Leave out actor_keys and critic_keys.")
    layout = tuple(Reading(**item) for item in options["layout"])
    paths = [path for path, _ in spec.leaves()]
    if len(layout) != len(paths) or {reading.path for reading in layout} != set(paths):
        raise ValueError(f"layout= needs one item for each entry of {spec}.")
    for reading in layout:
        leaf, frames = reading.leaf(spec), read.number("frames", reading.frames, whole=True)
        if (reading.channels_last or reading.cnn_features) and len(leaf.shape) != 3:
            raise ValueError(
                f"layout= treats {leaf} as an image, but an image has three dimensions."
            )
        if frames != layout[0].frames or (frames > 1 and leaf.shape[reading.frame_dim] % frames):
            raise ValueError(f"layout= cannot split {leaf} into {layout[0].frames} frames.")
    return layout


def layout_advice(layout: Layout | None, spec: Spec) -> str:
    """A hint to add to the error when an environment's observations do not fit."""
    if layout is None:
        return ""
    if layout[0].frames > 1:
        return f" It takes the last {layout[0].frames} observations side by side, the oldest first."
    has_image = any(len(leaf.shape) == 3 and leaf.dtype == "uint8" for _, leaf in spec.leaves())
    return " For images the other way round, import it with channels=." if has_image else ""


def convolutions(
    shape: Sequence[int], plan: Sequence[tuple[int, int, int]], features: int
) -> nn.Sequential:
    """For images of `shape`, channels first."""
    channels, *sides = shape
    layers: list[nn.Module] = []
    for width, kernel, stride in plan:
        layers += [nn.Conv2d(channels, width, kernel, stride), nn.ReLU()]
        channels, sides = width, [(side - kernel) // stride + 1 for side in sides]
    if min(sides) < 1:
        raise ValueError(f"Images of shape {tuple(shape)} are too small for the convolutions.")
    head = nn.Linear(channels * math.prod(sides), features)
    return nn.Sequential(*layers, nn.Flatten(), head, nn.ReLU())


class EntryEncoder(nn.Module):
    """One entry as a vector. Like SB3's `predict`, it takes raw images with either layout."""

    def __init__(self, reading: Reading, leaf: Spec) -> None:
        super().__init__()
        self.reading = reading
        self.shape = (leaf.shape[2], *leaf.shape[:2]) if reading.channels_last else leaf.shape
        self.is_image = len(leaf.shape) == 3 and leaf.kind == "Box"
        self.takes_both = self.is_image and leaf.dtype == "uint8" and not reading.normalized
        self.concat = ConcatObs(dataclasses.replace(leaf, shape=self.shape))
        self.out_features = reading.cnn_features or self.concat.out_features
        self.layers = None
        if reading.cnn_features:
            self.layers = convolutions(self.shape, DQN_CONVOLUTIONS, reading.cnn_features)

    def _channels_first(self, image: Tensor) -> Tensor:
        found, turned = tuple(image.shape[-3:]), (*self.shape[1:], self.shape[0])
        own, other = (turned, self.shape) if self.reading.channels_last else (self.shape, turned)
        if found != own and not (self.takes_both and found == other):
            raise ValueError(f"Expected images of shape {own}, got {tuple(image.shape)}.")
        is_last = self.reading.channels_last == (found == own)
        return image.transpose(-1, -2).transpose(-2, -3) if is_last else image

    def forward(self, x: Any) -> Tensor:
        if self.is_image:
            x = self._channels_first(x if isinstance(x, Tensor) else as_tensor(x, _CPU))
        x = self.concat(x)
        x = x / 255 if self.reading.pixels else x
        if self.layers is None:
            return x
        images = x.to(self.layers[0].weight).reshape(-1, *self.shape)
        return self.layers(images).reshape(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return str(self.reading)


class LayoutEncoder(nn.Module):
    """One vector per observation, of its entries in the layout's order."""

    def __init__(self, spec: Spec, layout: Layout) -> None:
        super().__init__()
        entries = [EntryEncoder(reading, reading.leaf(spec)) for reading in layout]
        self.entries = nn.ModuleList(entries)
        self.paths = [reading.path for reading in layout]
        self.out_features = sum(entry.out_features for entry in entries)

    def forward(self, observation: Any) -> Tensor:
        pairs = zip(self.paths, self.entries, strict=True)
        parts = [entry(pick(observation, path)) for path, entry in pairs]
        placed = [part for part in parts if not part.is_cpu] or parts
        return torch.cat([part.to(placed[0].device) for part in parts], -1)


class Padding:
    """Keeps the zeros with which a stack of frames begins an episode from being normalized.

    The other library normalized first and stacked afterwards, so its networks saw them as zeros.
    """

    def __init__(self, spec: Spec, layout: Layout) -> None:
        self._stacks = [(reading, reading.leaf(spec).shape) for reading in layout]
        self._order = tuple(key for key, _ in spec.entries)

    def restore(self, raw: Any, normalized: Any) -> Any:
        results = {r.key: pick(normalized, r.path) for r, _ in self._stacks if r.normalized}
        device = next(iter(results.values())).device
        nonzero: Any = sum(
            _by_frame(as_tensor(pick(raw, reading.path), device) != 0, reading, shape).sum((-3, -1))
            for reading, shape in self._stacks
        )
        is_newest = torch.arange(nonzero.shape[-1], device=device) == nonzero.shape[-1] - 1
        is_real = ((nonzero.cumsum(-1) > 0) | is_newest)[..., None, :, None]
        for reading, shape in self._stacks:
            if reading.normalized:
                x = results[reading.key]
                results[reading.key] = (_by_frame(x, reading, shape) * is_real).reshape(x.shape)
        return with_entries(normalized, results, self._order) if self._order else results[None]


def _by_frame(x: Tensor, reading: Reading, shape: tuple[int, ...]) -> Tensor:
    """(..., elements before the frames' dimension, frames, the rest)."""
    before = math.prod(shape[: reading.frame_dim])
    rest = math.prod(shape) // before // reading.frames
    return x.reshape(*x.shape[: x.ndim - len(shape)], before, reading.frames, rest)
