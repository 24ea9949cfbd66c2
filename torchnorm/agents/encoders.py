"""Turns a normalized observation into one vector: in our way, or as another library did."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchnorm import options
from torchnorm.agents.networks import call
from torchnorm.fusing.chain import CannotFuse, Chain
from torchnorm.fusing.layers import through, through_child
from torchnorm.normalizers.concat import ConcatObs
from torchnorm.normalizers.inputs import CPU, Observation, as_tensor
from torchnorm.spaces import Path, Spec, pick, with_entries

IMAGE_FEATURES = 256
DQN_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, kernel, stride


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

    def forward(self, image: object) -> Tensor:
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
        self.take_vectors(spec)

    def take_vectors(self, spec: Spec) -> None:
        """Makes the part that has no weights."""
        rest = _without_images(spec)
        self.concat = ConcatObs(rest) if rest.leaves() else None
        self.out_features = sum(self._widths().values())

    def _widths(self) -> dict[Path, int]:
        vectors = self.concat._widths() if self.concat else {}
        return vectors | dict.fromkeys(self.image_paths, IMAGE_FEATURES)

    def forward(self, observation: Observation) -> Tensor:
        concat = self._modules.get("concat")
        parts = [] if concat is None else [call(concat, observation)]
        if not self.image_paths:
            return parts[0]
        for path, encoder in zip(self.image_paths, self.images, strict=True):
            parts.append(encoder(pick(observation, path)))
        return torch.cat([part.to(parts[-1]) for part in parts], -1)

    def _extend_chain(self, chain: Chain) -> Chain:
        if self.image_paths:
            raise CannotFuse("it takes images")
        return through_child(self, "concat", chain)

    def _scripted_forward(self, observation: Tensor) -> Tensor:
        """An agent lets itself be scripted only if its observation is one vector."""
        return observation

    forward.__wrapped__ = _scripted_forward  # type: ignore[attr-defined]


def _without_images(spec: Spec) -> Spec:
    if spec.is_nested:
        return Spec(spec.kind, entries=tuple((k, _without_images(e)) for k, e in spec.entries))
    return spec if image_channel_dim(spec) is None else Spec("Dict")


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


def layout_as_dicts(name: str, given: Any) -> tuple[dict[str, object], ...]:
    """The rule for `layout=`. Every field is filled in, as a file stores it."""
    return tuple(vars(Reading(**item)).copy() for item in given)


def checked_layout(given: Mapping[str, Any], spec: Spec) -> Layout | None:
    if given.get("layout") is None:
        return None
    if given.get("actor_keys") or given.get("critic_keys"):
        raise ValueError("layout= lists the entries already. Leave out actor_keys and critic_keys.")
    layout = tuple(Reading(**item) for item in given["layout"])
    paths = [path for path, _ in spec.leaves()]
    if len(layout) != len(paths) or {reading.path for reading in layout} != set(paths):
        raise ValueError(f"layout= needs one item for each entry of {spec}.")
    for reading in layout:
        leaf, frames = reading.leaf(spec), options.count("frames", reading.frames)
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
            x = self._channels_first(x if isinstance(x, Tensor) else as_tensor(x, CPU))
        x = self.concat(x)
        x = x / 255 if self.reading.pixels else x
        if self.layers is None:
            return x
        images = x.to(self.layers[0].weight).reshape(-1, *self.shape)
        return self.layers(images).reshape(*x.shape[:-1], self.out_features)

    def _extend_chain(self, chain: Chain) -> Chain:
        if self.is_image or self.reading.pixels:
            raise CannotFuse("it takes images")
        return through_child(self, "concat", chain)

    def extra_repr(self) -> str:
        return str(self.reading)


class LayoutEncoder(nn.Module):
    """One vector per observation, of its entries in the layout's order."""

    def __init__(self, spec: Spec, layout: Layout) -> None:
        super().__init__()
        self.entries, self.paths = nn.ModuleList(), list[Path]()
        self.take_layout(spec, layout)

    def take_layout(self, spec: Spec, layout: Layout) -> None:
        """The entries that have weights stay."""
        pairs = zip(self.paths, self.entries, strict=True)
        kept = {path: entry for path, entry in pairs if entry.layers is not None}
        self.entries = nn.ModuleList(
            kept.get(reading.path) or EntryEncoder(reading, reading.leaf(spec))
            for reading in layout
        )
        self.paths = [reading.path for reading in layout]
        self.out_features = sum(self._widths().values())

    def _widths(self) -> dict[Path, int]:
        entries: Any = self.entries
        return {path: entry.out_features for path, entry in zip(self.paths, entries, strict=True)}

    def forward(self, observation: Observation) -> Tensor:
        pairs = zip(self.paths, self.entries, strict=True)
        parts = [entry(pick(observation, path)) for path, entry in pairs]
        placed = [part for part in parts if not part.is_cpu] or parts
        return torch.cat([part.to(placed[0].device) for part in parts], -1)

    def _extend_chain(self, chain: Chain) -> Chain:
        entries = chain.reader.children(chain.reader.attribute(self, "entries"))
        pairs = zip(self.paths, entries, strict=True)
        return Chain.joined([through(entry, chain.pick(path)) for path, entry in pairs])


class Padding:
    """Keeps the zeros with which a stack of frames begins an episode from being normalized.

    The other library normalized first and stacked afterwards, so its networks saw them as zeros.
    """

    def __init__(self, spec: Spec, layout: Layout) -> None:
        self._stacks = [(reading, reading.leaf(spec).shape) for reading in layout]
        self._order = tuple(key for key, _ in spec.entries)

    def restore(self, raw: object, normalized: object) -> Any:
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
