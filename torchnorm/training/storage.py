"""Raw transitions in TensorDicts on the training device: PPO's rollout, and the replay buffer.

Entry i of an observation is in the columns `obs_i` and `next_i`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from torchnorm._compat.torch_internals import copy_each, mark_static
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

    def _columns_of(self, step: Transition, action: Tensor, reward: Tensor) -> Columns:
        """`action` and `reward` are in the learner's units."""
        columns = {name: getattr(step, name) for name in self._flags}
        columns["action"], columns["reward"] = action, reward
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
    """Step by step, with the environments of one step side by side.

    If it `is_static`, `add` finds its rows by a cursor on the device, and so can be in a graph.
    """

    def __init__(self, spec: Spec, action: Tensor, num_envs: int, is_static: bool) -> None:
        super().__init__(spec, action, ("terminated", "ended", "valid"))
        self._num_envs, self._is_static, self._length = num_envs, is_static, 0
        self._data = self._allocate(0)
        self._columns: Columns = {}
        self._steps: list[list[Tensor]] = []  # views of each step's rows
        self._next_rows = torch.arange(num_envs, device=self._device)

    def __len__(self) -> int:
        """Steps per environment."""
        return self._length

    def reserve(self, steps: int) -> None:
        """Make room for a rollout of this many steps, and for the next step in any case."""
        if (steps := max(steps, self._length + 1)) <= len(self._steps):
            return
        filled, self._data = self.data(), self._allocate(steps * self._num_envs)
        self.data().update_(filled)
        self._columns = {name: self._data[name] for name in self._types}
        pieces = (column.split(self._num_envs) for column in self._columns.values())
        self._steps = list(map(list, zip(*pieces, strict=True)))
        if self._is_static:
            mark_static([*self._columns.values(), self._next_rows])

    def add(self, step: Transition, action: Tensor, reward: Tensor) -> None:
        """Call `advance` afterwards."""
        values = self._columns_of(step, action, reward)
        if not self._is_static:
            copy_each(self._steps[self._length], [values[name] for name in self._types])
            return
        for name, column in self._columns.items():
            column[self._next_rows] = values[name].to(column.dtype)
        self._next_rows.add_(self._num_envs)

    def advance(self) -> None:
        self._length += 1

    def data(self) -> TensorDict:
        return self._data[: self._length * self._num_envs]

    def clear(self) -> None:
        self._go_to(0)

    def _go_to(self, step: int) -> None:
        self._length, start = step, step * self._num_envs
        torch.arange(start, start + self._num_envs, out=self._next_rows)

    def end_episodes(self, envs: list[int]) -> None:
        """So that their advantages do not reach into the episodes that follow."""
        self._go_to(self._length)  # a step that failed may have moved the cursor
        if self._length and envs:
            self.data()["ended"][-self._num_envs :][envs] = True

    def saved(self) -> tuple[Columns, int]:
        return dict(self.data().items()), self._length * self._num_envs

    def restore(self, columns: Mapping[str, Tensor | Stored], position: int) -> None:
        self.reserve(steps := columns["reward"].shape[0] // self._num_envs)
        self._go_to(steps)
        copy_into(dict(self.data().items()), columns)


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

    def add(self, step: Transition, action: Tensor, reward: Tensor) -> None:
        counts = step.valid.cumsum(0)
        places = (self._position + counts - 1) % self.capacity
        places = torch.where(step.valid, places, self.capacity)
        for name, values in self._columns_of(step, action, reward).items():
            column = self._columns[name]
            column[places] = values.to(column.dtype)
        self._position.add_(counts[-1]).remainder_(self.capacity)
        self.size.add_(counts[-1]).clamp_(max=self.capacity)

    def tensors(self) -> list[Tensor]:
        return [*self._columns.values(), self.size, self._position]

    def sample(self, draws: Tensor) -> Columns:
        """`draws` are random integers, far larger than the buffer."""
        rows = draws % self.size.clamp(min=1)
        return {name: column.index_select(0, rows) for name, column in self._columns.items()}

    def newest(self, count: int) -> tuple[Columns, Tensor]:
        """If there are fewer, they repeat, with a flag that is then false."""
        ages = torch.arange(count, device=self._device)
        rows = (self._position - 1 - ages % self.size.clamp(min=1)) % self.capacity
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
