"""Raw transitions in TensorDicts on the training device: PPO's rollout, and the replay buffer.

Entry i of an observation is in the columns `obs_i` and `next_i`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from torchnorm.envs.source import Transition, tensor_dtype
from torchnorm.files.bulk import Stored, copy_into
from torchnorm.spaces import Spec, assemble, pick

Columns = dict[str, Tensor]


class Storage:
    def __init__(self, spec: Spec, action: Tensor, flags: tuple[str, ...]) -> None:
        """`action` is an example, for its shape, dtype and device."""
        self._spec, self._device, self._flags = spec, action.device, flags
        self._entries = [
            (f"obs_{i}", f"next_{i}", path) for i, (path, _) in enumerate(spec.leaves())
        ]
        self._types = {"action": (action.shape, action.dtype), "reward": ((), torch.float32)}
        self._types |= dict.fromkeys(flags, ((), torch.bool))
        for (before, after, _), (_, leaf) in zip(self._entries, spec.leaves(), strict=True):
            self._types[before] = self._types[after] = leaf.shape, tensor_dtype(leaf)

    def _allocate(self, rows: int) -> TensorDict:
        columns = {
            name: torch.empty(rows, *shape, dtype=dtype, device=self._device)
            for name, (shape, dtype) in self._types.items()
        }
        return TensorDict(columns, [rows])

    def _columns_of(self, step: Transition) -> Columns:
        columns = {name: getattr(step, name) for name in ("action", "reward", *self._flags)}
        for before, after, path in self._entries:
            columns[before], columns[after] = pick(step.obs, path), pick(step.next_obs, path)
        return columns

    def observations(self, rows: TensorDict | Columns, which: str) -> Any:
        """`which` is "obs" or "next"."""
        return assemble(self._spec, (rows[f"{which}_{i}"] for i in range(len(self._entries))))

    def saved(self) -> tuple[Columns, int]:
        """The filled rows, and the position of the next one."""
        raise NotImplementedError

    def restore(self, columns: Mapping[str, Tensor | Stored], position: int) -> None:
        raise NotImplementedError


class Rollout(Storage):
    """Keeps each step as it came, and joins them once, so that a step costs no copy."""

    def __init__(self, spec: Spec, action: Tensor, num_envs: int) -> None:
        super().__init__(spec, action, ("terminated", "ended", "valid"))
        self._num_envs = num_envs
        self._steps: list[Columns] = []

    def __len__(self) -> int:
        """Steps per environment."""
        return len(self._steps)

    def add(self, step: Transition) -> None:
        self._steps.append(self._columns_of(step))

    def data(self) -> TensorDict:
        """Step by step, with the environments of one step side by side."""
        data = self._allocate(len(self) * self._num_envs)
        for name in self._types if self._steps else ():
            data[name].copy_(torch.cat([step[name] for step in self._steps]))
        return data

    def clear(self) -> None:
        self._steps = []

    def end_episodes(self, envs: list[int]) -> None:
        """So that their advantages do not reach into the episodes that follow."""
        if self._steps and envs:
            last = self._steps[-1]
            last["ended"] = last["ended"].clone()
            last["ended"][envs] = True

    def saved(self) -> tuple[Columns, int]:
        return dict(self.data().items()), len(self) * self._num_envs

    def restore(self, columns: Mapping[str, Tensor | Stored], position: int) -> None:
        data = self._allocate(columns["reward"].shape[0])
        copy_into(dict(data.items()), columns)
        steps = data.split(self._num_envs) if len(data) else []
        self._steps = [dict(step.items()) for step in steps]


class Replay(Storage):
    """A ring whose cursor is on the device, since only the device knows which rows are valid."""

    def __init__(self, spec: Spec, action: Tensor, capacity: int) -> None:
        super().__init__(spec, action, ("terminated",))
        self.capacity = capacity
        self.data = self._allocate(capacity + 1)  # the last row takes whatever is not valid
        self.data[:1].zero_()  # which is sampled while no row is valid yet
        self._columns = dict(self.data.items())  # many times faster to reach in a step
        self.size = torch.zeros((), dtype=torch.int64, device=self._device)
        self._position = torch.zeros_like(self.size)

    def add(self, step: Transition) -> None:
        counts = step.valid.cumsum(0)
        places = (self._position + counts - 1) % self.capacity
        places = torch.where(step.valid, places, self.capacity)
        for name, values in self._columns_of(step).items():
            column = self._columns[name]
            column[places] = values.to(column.dtype)
        self._position.add_(counts[-1]).remainder_(self.capacity)
        self.size.add_(counts[-1]).clamp_(max=self.capacity)

    def sample(self, count: int, generator: torch.Generator) -> Columns:
        draws = torch.randint(1 << 62, (count,), generator=generator, device=self._device)
        rows = draws % self.size.clamp(min=1)
        return {name: column.index_select(0, rows) for name, column in self._columns.items()}

    def newest(self, count: int) -> tuple[Columns, Tensor]:
        """With a flag for each row that has been filled."""
        ages = torch.arange(count, device=self._device)
        rows = (self._position - 1 - ages) % self.capacity
        return {name: column[rows] for name, column in self._columns.items()}, ages < self.size

    def saved(self) -> tuple[Columns, int]:
        return dict(self.data[: int(self.size)].items()), int(self._position)

    def restore(self, columns: Mapping[str, Tensor | Stored], position: int) -> None:
        size = columns["reward"].shape[0]
        if not 0 <= position <= size <= self.capacity:
            raise ValueError("its replay buffer does not fit its buffer_size.")
        copy_into(dict(self.data[:size].items()), columns)
        self.size.fill_(size)
        self._position.fill_(position)
