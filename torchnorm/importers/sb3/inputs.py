"""The way from an environment's observation to an SB3 policy's first layer, as an agent's layout.

SB3 normalizes in `VecNormalize`, may stack frames, turns images to channels first, divides them by
255, and joins a Dict's entries in the order of its space.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from torchnorm.agents.encoders import Layout, Reading, image_channel_dim
from torchnorm.files.inert import checked_shape, class_name, field
from torchnorm.importers.statistics import MAX_KEYS, numbers
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.spaces import Spec, to_spec

Entries = dict[Hashable, Spec]  # in SB3's order; a space that is no Dict has the one key None


def entries_of_space(space: object) -> Entries:
    if class_name(space) != "Dict":
        return {None: spec_of(space)}
    spaces = field(space, "spaces")
    if not 0 < len(spaces) <= MAX_KEYS or not all(type(key) is str for key in spaces):
        raise ValueError(f"its Dict space must have 1 to {MAX_KEYS} strings as keys.")
    entries: Entries = {}
    budget = 1 << 24  # entries may share one array, and so cost the file nothing
    for key, entry in spaces.items():
        entries[key] = spec_of(entry)
        if (budget := budget - entries[key].size) < 0:
            raise ValueError(f"its Dict space is past the limit of {1 << 24} elements.")
    return entries


def spec_of(space: object) -> Spec:
    """From a described or a live space of gym or gymnasium."""
    kind = class_name(space)
    if kind == "Box":
        low, high = field(space, "low"), field(space, "high")
    elif kind == "MultiBinary":
        shape = checked_shape(field(space, "_shape", None) or field(space, "shape"))
        return Spec(kind, shape, "int8", (0,), (1,))
    elif kind in ("Discrete", "MultiDiscrete"):
        high = numbers(field(space, "n" if kind == "Discrete" else "nvec")) - 1
        low = np.zeros_like(high)  # SB3 ignores `start`
    else:
        raise ValueError(f"its {kind} space is not supported.")
    low, high = numbers(low), numbers(high)
    if low.shape != high.shape or not low.size or not (low <= high).all():
        raise ValueError(f"its {kind} space of shape {low.shape} is damaged.")
    dtype = low.dtype.name if kind == "Box" else "int64"
    return Spec(kind, low.shape, dtype, _flat_bound(low), _flat_bound(high))


def _flat_bound(bound: np.ndarray) -> tuple[float, ...]:
    values = bound.astype(float).ravel()
    return tuple((values[:1] if (values == values[0]).all() else values).tolist())


def is_image(leaf: Spec) -> bool:
    is_bytes = (leaf.kind, leaf.dtype, leaf.low, leaf.high) == ("Box", "uint8", (0,), (255,))
    return is_bytes and len(leaf.shape) == 3


@dataclasses.dataclass(frozen=True)
class PolicyInputs:
    """`spec` is the space of raw observations, as the environment gives them."""

    spec: Spec
    layout: Layout

    def with_stacks(self, stacks: list[dict[str, Any]]) -> "PolicyInputs":
        """As a `normalized` model records them, for which every image has its channels first."""
        by_key = {stack["key"]: Reading(**stack) for stack in stacks}
        layout = []
        for reading in self.layout:
            stack = by_key[reading.key]
            dim = -1 if reading.channels_last else stack.frame_dim
            layout.append(dataclasses.replace(reading, frames=stack.frames, frame_dim=dim))
        return PolicyInputs(self.spec, tuple(layout))

    @property
    def is_stock(self) -> bool:
        """Whether an agent without a layout reads observations in just this way."""
        first = self.layout[0]
        is_unchanged = first == Reading(normalized=first.normalized)
        return is_unchanged and image_channel_dim(self.spec) is None


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """What is known of the steps before the policy. `vec_normalize` is live, described or None."""

    obs_norm: ObsNorm | None
    vec_normalize: Any
    divides_images: bool
    channels: str | None
    cnn_features: Callable[[Hashable], int]

    def inputs(self, policy_entries: Entries, actions: Spec) -> PolicyInputs:
        """`policy_entries` is the space that the model records, which comes after all wrappers."""
        learned, before = self._learned_shapes(), self._entries_before()
        shapes = {key: leaf.shape for key, leaf in before.items()} | learned
        raw, layout = {}, []
        for key, leaf in policy_entries.items():
            is_transposed = is_image(leaf) and self._was_transposed(
                leaf, shapes.get(key), key in learned
            )
            shape = (*leaf.shape[1:], leaf.shape[0]) if is_transposed else leaf.shape
            raw[key] = dataclasses.replace(leaf, shape=shape)
            is_pixels = is_image(leaf) and self.divides_images
            features = self.cnn_features(key)
            layout.append(Reading(key, key in learned, is_pixels, is_transposed, features))
        spec = raw[None] if None in raw else to_spec(raw)
        if all(key in raw and raw[key].shape == shape for key, shape in learned.items()):
            return PolicyInputs(spec, tuple(layout))
        stacked = _stacked(layout, raw, before) if self._has_actions(actions) else None
        if stacked is None or any(before[key].shape != learned[key] for key in learned):
            raise ValueError(
                f"its observations are {spec}, which the statistics, {self.obs_norm}, do not fit."
            )
        warnings.warn(
            f"The model takes {stacked[0].frames} times the features that the statistics have, so "
            "it is imported as VecNormalize followed by VecFrameStack. Give the agent that many "
            "raw observations side by side, the oldest first, and zeros before an episode's start.",
            stacklevel=4,
        )
        return PolicyInputs(spec, stacked)

    def _learned_shapes(self) -> dict[Hashable, tuple[int, ...]]:
        leaves = [] if self.obs_norm is None else self.obs_norm._leaves()
        return {path[0] if path else None: norm._sample().shape for path, norm in leaves}

    def _entries_before(self) -> Entries:
        """The space that `VecNormalize` saw, where that can be read."""
        with contextlib.suppress(ValueError):
            return entries_of_space(field(self.vec_normalize, "observation_space"))
        return {}

    def _has_actions(self, actions: Spec) -> bool:
        with contextlib.suppress(ValueError):
            return spec_of(field(self.vec_normalize, "action_space")).fits(actions, bounds=True)
        return False

    def _was_transposed(
        self, image: Spec, before: tuple[int, ...] | None, is_normalized: bool
    ) -> bool:
        """A model records every image as channels first, whatever the environment gave."""
        channels, height, width = image.shape
        if self.channels is not None and not is_normalized:
            return self.channels == "last"
        if before is not None and (height, width) in (before[:2], before[1:]):
            return before[1:] != (height, width)
        return height > min(channels, width)  # otherwise SB3 would have left it as it was


def _stacked(layout: list[Reading], raw: Entries, before: Entries) -> Layout | None:
    """None unless `VecFrameStack` makes `raw` of `before`."""
    if raw.keys() != before.keys():
        return None
    frames, stacked = next(iter(raw.values())).size // next(iter(before.values())).size, []
    for reading in layout:
        stack, frame = raw[reading.key], before[reading.key]
        if not frame.shape or (is_image(stack) and reading.normalized):
            return None
        dims = {
            (frame.shape[0] * frames, *frame.shape[1:]): -len(frame.shape),
            (*frame.shape[:-1], frame.shape[-1] * frames): -1,
        }
        is_alike = (set(stack.low), set(stack.high)) == (set(frame.low), set(frame.high))
        if frames < 2 or stack.shape not in dims or not is_alike:
            return None
        stacked.append(dataclasses.replace(reading, frames=frames, frame_dim=dims[stack.shape]))
    return tuple(stacked)


def copy_statistics(source: ObsNorm, target: ObsNorm, layout: Layout) -> None:
    """Each frame of a stack gets the same ones."""
    sources, targets = dict(source._leaves()), dict(target._leaves())
    for reading in layout:
        if reading.normalized:
            state = sources[reading.path].state_dict()
            for name in ("running_mean", "running_var", "running_count", "skipped_count"):
                if state[name].shape != targets[reading.path].running_mean.shape:
                    state[name] = torch.cat([state[name]] * reading.frames, reading.frame_dim)
            targets[reading.path].load_state_dict(state)
