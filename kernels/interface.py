"""The contract between the modules and a back end."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

Values = Tensor | np.ndarray
"""Arrays reach only a back end whose `TAKES_ARRAYS` is true, and come back as arrays."""

# Bits of a reward step's `rule`.
LEARN = 1
CLEAR_AFTER_DONE = 2
CLEAR_BEFORE_TERMINAL = 4
ADVANCE_WHEN_IDLE = 8  # keep the returns running while the statistics don't learn


class State:
    """A normalizer's float64 tensors, and the back end that may work on them.

    `tensors` holds mean, var, count, skipped (each of `features` elements), settings and paused;
    for rewards also the largest absolute return. Input is read as (outer, features, inner).
    """

    def __init__(
        self, tensors: tuple[Tensor, ...], features: int, inner: int, backend: "Backend"
    ) -> None:
        self.tensors = tensors
        self.features = features
        self.inner = inner
        self.backend = backend
        self.device = tensors[0].device
        self.addresses: tuple[int, ...] = ()
        self.owners: tuple[Tensor, ...] = ()
        self.maybe_skipped = False  # set only on the CPU, where checking costs no host sync


class Backend(Protocol):
    """Masks and flags are boolean, with one element per outer row. Nothing is validated here."""

    TAKES_ARRAYS: bool
    Shortcut: Any  # a class like `numba_shortcut.Shortcut`, or None

    def observe(
        self, state: State, x: Any, mask: Any, learn: bool, out_dtype: torch.dtype | None
    ) -> Any:
        """Update if `learn`, then normalize unless `out_dtype` is None."""

    def reward_step(
        self,
        state: State,
        returns: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        mask: Any,
        rule: int,
        out_dtype: torch.dtype | None,
    ) -> Any:
        """Advance `returns` in place, learn from them, then scale unless `out_dtype` is None."""

    def scale_rewards(self, state: State, reward: Any, out_dtype: torch.dtype) -> Any:
        """Scale without learning."""
