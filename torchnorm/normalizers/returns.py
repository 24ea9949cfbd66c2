"""The discounted return `G` of each environment, whose spread scales the rewards."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchnorm.kernels import interface
from torchnorm.kernels.memory import check_memory
from torchnorm.kernels.torch_internals import is_readable
from torchnorm.normalizers.inputs import Numbers, as_tensor, read_flags, read_values

OWN_RULE = interface.CLEAR_AFTER_DONE
GYMNASIUM_RULE = interface.CLEAR_BEFORE_TERMINAL | interface.ADVANCE_WHEN_IDLE


class Returns:
    """The running returns. Each wrapper and trainer has its own, so they can share a `RewardNorm`.

    `values` is a float64 array or tensor. `RewardNorm` updates it, and `rule` says when it
    is cleared.
    """

    def __init__(self, values: Any, rule: int = OWN_RULE) -> None:
        self.values = values
        self.rule = rule

    def clear(self, mask: Numbers | None = None) -> None:
        """For all environments, or where `mask` is true."""
        if mask is None:
            self.values[:] = 0
        elif isinstance(self.values, Tensor):
            self.values.masked_fill_(as_tensor(mask, self.values.device).reshape(-1).bool(), 0.0)
        else:
            self.values[np.asarray(mask.cpu() if isinstance(mask, Tensor) else mask, bool)] = 0

    def assign(self, values: object) -> None:
        is_tensor = isinstance(self.values, Tensor)
        self.values[:] = as_tensor(values, self.values.device) if is_tensor else values

    def move_to(self, device: torch.device) -> None:
        if isinstance(self.values, Tensor) and self.values.device == device:
            return
        with torch.inference_mode(False):  # or a reset outside it could not clear them
            if isinstance(self.values, np.ndarray) and not self.values.any():  # no copy from host
                self.values = torch.zeros(len(self.values), dtype=torch.float64, device=device)
            self.values = as_tensor(self.values, device)


class Subset:
    """A copy of some environments' returns, to be advanced and then written back.

    Ids on a GPU or in compiled code cannot be checked without a wait. There, one that is out of
    range goes to a spare row, and its reward becomes NaN, which is skipped and reported.
    """

    def __init__(self, whole: Returns, env_ids: Numbers | None, agents: int) -> None:
        check_memory(whole.values, "RewardNorm.returns")
        self._table = whole.values.view(-1, agents)
        envs = len(self._table)
        device = env_ids.device if isinstance(env_ids, Tensor) else torch.device("cpu")
        ids = as_tensor(env_ids, device)
        is_unsigned = isinstance(env_ids, np.ndarray) and env_ids.dtype.kind == "u"  # now float64
        is_integer = is_unsigned or not (ids.is_floating_point() or ids.dtype == torch.bool)
        if ids.dim() > 1 or not (is_integer or ids.numel() == 0):
            raise TypeError(
                f"env_ids must be a list of integers, got {ids.dtype} of shape {tuple(ids.shape)}. "
                "Flags go in mask=."
            )
        ids, self._in_range = ids.long().reshape(-1), None
        if ids.is_cpu and is_readable(ids):
            _check_ids(ids.tolist(), envs)
            self._rows = ids.to(self._table.device, non_blocking=True)
        else:
            ids = ids.to(self._table.device)
            self._in_range = (ids >= 0) & (ids < envs)
            self._rows = ids.where(self._in_range, envs)
        self._padded = torch.nn.functional.pad(self._table, (0, 0, 0, 1))
        self.returns = Returns(self._padded.index_select(0, self._rows).view(-1), whole.rule)

    def nan_for_bad_ids(self, reward: Numbers) -> Any:
        if self._in_range is None:
            return reward
        values = read_values(reward, self._table.device)
        if values.numel() != self.returns.values.numel():
            return values  # the step refuses it
        in_range = self._in_range[:, None].expand(-1, self._table.size(1)).reshape(values.shape)
        spoiled = values.where(in_range, torch.nan)
        return spoiled if isinstance(reward, Tensor) else spoiled.float()

    def write_back(self) -> None:
        self._padded.index_copy_(0, self._rows, self.returns.values.view(-1, self._table.size(1)))
        self._table.copy_(self._padded[:-1])


def _check_ids(ids: list[int], envs: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < envs:
        raise ValueError(f"env_ids must be from 0 to {envs - 1}, got {min(ids)} to {max(ids)}.")
    if len(set(ids)) < len(ids):
        raise ValueError("env_ids names an environment twice. Each takes one step in a call.")


def read_ends(flags: Numbers, rewards: Tensor, name: str) -> Tensor:
    """A trajectory's flags. All agents of an environment may share one."""
    ends = read_values(flags, rewards.device).bool()
    if ends.ndim and ends.shape == rewards.shape[:-1] and rewards.ndim > 2:
        ends = ends[..., None].expand_as(rewards)
    return read_flags(ends, rewards.shape, rewards.device, name).reshape(rewards.shape)


def discounted_returns(rewards: Tensor, cleared: Tensor, gamma: float) -> Tensor:
    """Gives `G` after each step, time first. It is `cleared` before that step's reward is added.

    Each pass doubles how many steps back the sums reach.
    """
    returns, carried = rewards.clone(), gamma * (~cleared).double()
    reach = 1
    while reach < len(returns):
        returns[reach:] += carried[reach:] * returns[:-reach]
        carried[reach:] = carried[reach:] * carried[:-reach]
        reach *= 2
    return returns
