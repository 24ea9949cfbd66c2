"""The contract between the modules and a back end.

A back end *plans* a kind of call once, from an example. The plan is a function, which is then given
any arguments of the same shapes, strides, dtypes and devices. Nothing is validated here.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

Values = Tensor | np.ndarray
Buffers = dict[str, Any]  # a module's own `_buffers`
# Arguments are as users give them. A result is a tensor, an array for KEEP_ARRAYS, or else None.
ObservePlan = Callable[[Any, Any, Tensor | None], Any]  # x, mask, out
RewardPlan = Callable[
    [Any, Any, Any, Any, Any], Any
]  # returns, reward, terminated, truncated, mask
Plan = Callable[..., Any]  # either, where they are kept together
# From the joined observation and a state to the output, or for a policy with memory to the output
# and the next state. None once a guard has failed.
PolicyPlan = Callable[[Any, Any], Any]

# The bits of a call's `work`. With clear="before", the two that clear a return have no effect.
LEARN = 1
CLEAR_AFTER_DONE = 2
CLEAR_BEFORE_TERMINAL = 4
ADVANCE_WHEN_IDLE = 8  # keep the returns running while the statistics don't learn
EMIT = 16  # give the normalized values
KEEP_ARRAYS = 32  # for an array, the back end may give an array
WIDE = 64  # give float64

LEARNS_TWICE = (
    "This {} learns inside a function that activation checkpointing runs again, which would count "
    "the batch twice. Call it before the checkpointed part."
)

MOMENTS = "running_mean", "running_var", "running_count", "skipped_count"


class CannotCompile(RuntimeError):
    """A back end could not build the kernel for a plan. Nothing has run."""


class Watcher(Protocol):
    """Is told of trouble that a call meets, on the CPU, where looking costs no host sync."""

    def count_use(self, buffers: Buffers) -> None: ...

    def warn_about_skips(self, skipped: Tensor) -> None: ...

    def warn_about_impossible_state(self) -> None: ...

    def warn_if_impossible(self, buffers: Buffers) -> None: ...


class _Unwatched:
    def count_use(self, buffers: Buffers) -> None: ...

    def warn_about_skips(self, skipped: Tensor) -> None: ...

    def warn_about_impossible_state(self) -> None: ...

    def warn_if_impossible(self, buffers: Buffers) -> None: ...


UNWATCHED: Watcher = _Unwatched()


class State:
    """A normalizer's float64 tensors. Input is read as (outer, features, inner)."""

    def __init__(self, buffers: Buffers, features: int, inner: int, watcher: Watcher) -> None:
        self.buffers = buffers
        self.mean: Tensor = buffers["running_mean"]
        self.var: Tensor = buffers["running_var"]
        self.count: Tensor = buffers["running_count"]
        self.skipped: Tensor = buffers["skipped_count"]
        self.settings: Tensor = buffers["settings"]
        self.paused: Tensor = buffers["pause_depth"]
        # The largest absolute return. Only rewards have one, and they are scaled but not centred.
        self.peak: Tensor | None = buffers.get("running_peak")
        self.features = features
        self.inner = inner
        self.watcher = watcher
        self.device = self.mean.device

    def picker(self) -> Callable[[Buffers], tuple[Tensor, ...]]:
        """A quick way from the buffers to those that learning writes."""
        peak = () if self.peak is None else ("running_peak",)
        return operator.itemgetter(*MOMENTS, *peak)


class Task(NamedTuple):
    """What is asked of a plan."""

    work: int
    out_dtype: torch.dtype
    mask_span: int = 1  # how many outer rows one element of the mask stands for


class Backend(Protocol):
    """Masks, flags, returns and `out` are contiguous. Masks and flags are boolean."""

    TAKES_ARRAYS: bool  # if not, it is given only tensors

    def __hash__(self) -> int: ...

    def adopt(self, x: Any) -> Any:
        """`x` itself if the kernels can read it as it is, else a copy that they can."""

    def plan_observe(self, state: State, task: Task, x: Any, mask: Any) -> ObservePlan:
        """`plan(x, mask, out)` learns and normalizes. For an `out` of None it makes one.

        A fused plan that does not learn also takes `slopes`, and fills it with d out / d x.
        """

    def plan_reward_step(self, state: State, task: Task, reward: Any) -> RewardPlan:
        """`plan(returns, reward, terminated, truncated, mask)` advances `returns` in place,
        learns from them and scales `reward`. `truncated` and `mask` may be None."""


class PolicyLauncher(Protocol):
    """Runs one `Program`, for as long as its guards hold."""

    def plan(self, x: Values, batch_shape: tuple[int, ...]) -> PolicyPlan:
        """`x` is contiguous float32 or float64. An array gives an array, and a tensor a tensor."""


def unfit_state(found: tuple[int, ...], wanted: tuple[int, ...]) -> ValueError:
    """Gives the refusal of a policy's state that does not suit the observations."""
    return ValueError(
        f"The state has shape {tuple(found)}, but these observations need {tuple(wanted)}. For "
        "another batch size, begin anew: call reset(), or give step() the state None."
    )
