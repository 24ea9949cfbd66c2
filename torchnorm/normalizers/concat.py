"""Joins a structured observation into one vector."""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchnorm.normalizers.inputs import CPU, Observation, as_tensor
from torchnorm.spaces import (
    Path,
    Spec,
    entry_name,
    entry_text,
    path_text,
    paths_under,
    pick,
    to_spec,
)

_ONE_HOT = ("Discrete", "MultiDiscrete")


class ConcatObs(nn.Module):
    """Flattens the entries of an observation and joins them into one float32 vector, for an MLP.

    Entries are sorted by key, so the order in which a dict was filled does not matter. Discrete
    entries become one-hot. Entries that the space does not have are ignored.

    Args:
        shape_or_space: Describes one observation: an int, a shape, a space, or a dict or tuple of
            these.
        order: All keys, in the order to use instead of the sorted one. A tuple is a nested key.
            `state_dict` keeps this order.

    Attributes:
        out_features (int): The length of the vector.
    """

    _ranks: list[int] | None = None  # with `order`, each part's place among the sorted ones

    def __init__(self, shape_or_space: object, *, order: Iterable[Hashable] | None = None) -> None:
        super().__init__()
        self._parts: list[tuple[Path, tuple[int, ...], int, list[tuple[int, int]]]] = []
        for path, leaf in to_spec(shape_or_space).leaves():
            if leaf.kind not in ("Box", "MultiBinary", *_ONE_HOT):
                raise TypeError(f"{entry_text(path)} is a {leaf.kind}, which cannot be flattened.")
            ranges = _value_ranges(leaf) if leaf.kind in _ONE_HOT else []
            self._parts.append((path, leaf.shape, leaf.size, ranges))
        self._measure()
        if order is not None:
            self._arrange(_ranks_of(order, [path for path, *_ in self._parts]))

    def forward(self, observation: Observation) -> Tensor:
        """Join `observation`, one or a batch, into a tensor of shape (..., out_features)."""
        one_vector = (self.out_features,) if self._is_one_vector else None
        if type(observation) is Tensor and observation.shape[-1:] == one_vector:
            return observation.float()
        values = [pick(observation, part[0]) for part in self._parts]
        devices = [v.device for v in values if isinstance(v, Tensor) and not v.is_cpu]
        columns = []
        for value, (path, shape, size, ranges) in zip(values, self._parts, strict=True):
            x = as_tensor(value, devices[0] if devices else CPU)
            leading = x.ndim - len(shape)
            if tuple(x.shape)[leading:] != shape:
                raise ValueError(
                    f"{entry_text(path)} needs trailing shape {shape}, got {tuple(x.shape)}."
                )
            x = x if shape == (size,) else x.reshape((*x.shape[:leading], size))
            if ranges:
                columns += [
                    (x[..., i : i + 1] == torch.arange(start, stop, device=x.device)).float()
                    for i, (start, stop) in enumerate(ranges)
                ]
            else:
                columns.append(x.float())
        return torch.cat(columns, -1) if len(columns) > 1 else columns[0]

    if TYPE_CHECKING:
        __call__ = forward

    def _widths(self) -> dict[Path, int]:
        """How many columns each entry takes, in the order of the output."""
        return {
            path: sum(stop - start for start, stop in ranges) or size
            for path, _, size, ranges in self._parts
        }

    def _set_entry(self, path: Path, box: Spec | None) -> None:
        """Resizes, adds or drops an entry. Under `order`, a new one comes last."""
        parts = {part[0]: part for part in self._parts}
        is_new = path not in parts
        by_rank = sorted(zip(self._ranks or range(len(parts)), parts, strict=True))
        usual = [known for _, known in by_rank]
        if box is None:
            parts.pop(path, None)
        else:
            parts[path] = path, box.shape, box.size, []
        if is_new:
            usual = sorted([*usual, path], key=lambda known: entry_name(known[0]))
        usual = [known for known in usual if known in parts]
        self._parts = [parts[known] for known in usual]
        if self._ranks is not None:
            self._ranks = None
            self._arrange([usual.index(known) for known in parts])
        self._measure()

    def _measure(self) -> None:
        self.out_features = sum(self._widths().values())
        self._is_one_vector = self._parts == [((), (self.out_features,), self.out_features, [])]

    def _arrange(self, ranks: list[int]) -> None:
        by_rank = dict(zip(self._ranks or range(len(ranks)), self._parts, strict=True))
        self._parts, self._ranks = [by_rank[rank] for rank in ranks], ranks

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The order is not a buffer, so that no cast or `to_empty` can spoil it."""
        if self._ranks is not None:
            with torch.inference_mode(False):
                order = torch.tensor(self._ranks, dtype=torch.float64, device="cpu")
            destination[prefix + "order"] = order

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        metadata: object,
        strict: bool,
        missing: list[str],
        *rest: object,
    ) -> None:
        saved = state_dict.pop(prefix + "order", None)  # torch hands in a copy of the user's dict
        if saved is not None:
            ranks = saved.tolist() if isinstance(saved, Tensor) and saved.dim() == 1 else []
            if sorted(ranks) != list(range(len(self._parts))):
                raise RuntimeError(
                    f"Cannot load {prefix + 'order'!r} into ConcatObs: it is not an order of "
                    f"{len(self._parts)} entries. Was it saved for another environment?"
                )
            self._arrange([int(rank) for rank in ranks])
        elif self._ranks is not None:
            missing.append(prefix + "order")
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)

    def extra_repr(self) -> str:
        return f"out_features={self.out_features}"


def _ranks_of(order: Iterable[Hashable], paths: list[Path]) -> list[int]:
    ranks: list[int] = []
    known = ", ".join(map(path_text, paths))
    for key in [order] if isinstance(order, str) else order:
        if not (matches := paths_under(key, paths)):
            raise KeyError(f"order= names {key!r}, which is not an entry. These are: {known}.")
        ranks += map(paths.index, matches)
    if sorted(ranks) != list(range(len(paths))):
        raise ValueError(f"order= must name each of these once: {known}.")
    return ranks


def _value_ranges(leaf: Spec) -> list[tuple[int, int]]:
    low, high = leaf.bounds()
    return [(int(first), int(last) + 1) for first, last in zip(low.flat, high.flat, strict=True)]
