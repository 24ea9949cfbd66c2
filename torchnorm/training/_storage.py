"""Transitions in a TensorDict on the training device: PPO's rollout and SAC's replay buffer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from torchnorm.spaces import Spec, assemble


class Storage:
    """A ring of raw transitions. Entry i of an observation is in the columns `obs_i`, `next_i`."""

    def __init__(self, capacity: int, spec: Spec, action: Tensor, device: torch.device) -> None:
        """`action` is an example, for its shape and dtype."""
        layout: dict[str, tuple[Sequence[int], torch.dtype]] = {
            "action": (action.shape, action.dtype),
            "reward": ((), torch.float32),
            "terminated": ((), torch.bool),
            "ended": ((), torch.bool),
            "valid": ((), torch.bool),
        }
        self._entries = range(len(spec.leaves()))
        for i, (_, leaf) in enumerate(spec.leaves()):
            layout[f"obs_{i}"] = layout[f"next_{i}"] = leaf.shape, getattr(torch, leaf.dtype)
        # The TensorDict shares these tensors; reaching them directly is many times faster.
        self.columns = {
            name: torch.empty(capacity, *shape, dtype=dtype, device=device)
            for name, (shape, dtype) in layout.items()
        }
        self.data = TensorDict(self.columns, [capacity], device=device)
        self._arrays = (
            {n: c.numpy() for n, c in self.columns.items()} if device.type == "cpu" else {}
        )
        self._spec = spec
        self.capacity, self.size, self.position = capacity, 0, 0

    def add(self, rows: dict[str, np.ndarray]) -> None:
        count = len(rows["reward"])
        if self.position + count > self.capacity:
            fitting = self.capacity - self.position
            self.add({name: values[:fitting] for name, values in rows.items()})
            self.add({name: values[fitting:] for name, values in rows.items()})
            return
        place = slice(self.position, self.position + count)
        for name, values in rows.items():
            if self._arrays:
                self._arrays[name][place] = values
            else:
                self.columns[name][place].copy_(torch.from_numpy(values), non_blocking=True)
        self.size = min(self.size + count, self.capacity)
        self.position = place.stop % self.capacity

    def clear(self) -> None:
        self.size = self.position = 0

    def observations(self, which: str, rows: Tensor | None = None) -> Any:
        """`which` is "obs" or "next". Without `rows`, the storage must be full."""
        columns = (self.columns[f"{which}_{i}"] for i in self._entries)
        return assemble(
            self._spec, (c if rows is None else c.index_select(0, rows) for c in columns)
        )

    def state(self) -> dict[str, Any]:
        # A slice would drag the whole storage into the file, and a clone would double the memory.
        filled = {
            n: torch.from_numpy(c[: self.size].cpu().numpy()) for n, c in self.columns.items()
        }
        return {"columns": filled, "position": self.position}

    def restore(self, state: dict[str, Any]) -> None:
        self.size, self.position = len(state["columns"]["reward"]), state["position"]
        for name, column in self.columns.items():
            column[: self.size].copy_(state["columns"][name])
