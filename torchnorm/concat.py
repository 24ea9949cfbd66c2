"""Joins a structured observation into one vector."""

from typing import Any

import torch
from torch import Tensor, nn

from torchnorm.inputs import as_tensor
from torchnorm.nested import Path, path_text, pick
from torchnorm.spaces import Spec, to_spec

_CPU = torch.device("cpu")
_ONE_HOT = ("Discrete", "MultiDiscrete")


class ConcatObs(nn.Module):
    """Flattens and concatenates an observation's entries, in float32, for an MLP.

    Entries are ordered by key, never by insertion or hash. Discrete ones become one-hot. Entries
    that the space doesn't have are ignored. `out_features` is the width of the result.
    """

    def __init__(self, shape_or_space: Any) -> None:
        super().__init__()
        self.out_features = 0
        self._parts: list[tuple[Path, tuple[int, ...], int, list[tuple[int, int]]]] = []
        for path, leaf in to_spec(shape_or_space).leaves():
            if leaf.kind not in ("Box", "MultiBinary", *_ONE_HOT):
                raise TypeError(f"observation{path_text(path)} is a {leaf.kind}: it has no vector.")
            ranges = _value_ranges(leaf) if leaf.kind in _ONE_HOT else []
            self._parts.append((path, leaf.shape, leaf.size, ranges))
            self.out_features += sum(stop - start for start, stop in ranges) or leaf.size
        self._is_one_vector = self._parts == [((), (self.out_features,), self.out_features, [])]

    def forward(self, observation: Any) -> Tensor:
        is_tensor = self._is_one_vector and type(observation) is Tensor
        if is_tensor and observation.shape[-1:] == (self.out_features,):
            return observation.float()
        values = [pick(observation, part[0]) for part in self._parts]
        devices = [v.device for v in values if isinstance(v, Tensor) and not v.is_cpu]
        columns = []
        for value, (path, shape, size, ranges) in zip(values, self._parts, strict=True):
            x = as_tensor(value, devices[0] if devices else _CPU)
            leading = x.ndim - len(shape)
            if tuple(x.shape)[leading:] != shape:
                raise ValueError(
                    f"observation{path_text(path)} needs trailing shape {shape}, "
                    f"got {tuple(x.shape)}."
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

    def extra_repr(self) -> str:
        return f"out_features={self.out_features}"


def _value_ranges(leaf: Spec) -> list[tuple[int, int]]:
    low, high = leaf.bounds()
    return [(int(first), int(last) + 1) for first, last in zip(low.flat, high.flat, strict=True)]
