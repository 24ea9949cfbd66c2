"""Checks a call's arguments, and gets a back end's plan for them.

A plan is a function that runs one kind of call. All errors are raised while it is made, before
anything is learned. It is then reused for all arguments of the same shapes, dtypes and devices, and
converts them only if the first ones needed that.
"""

from __future__ import annotations  # Dynamo in torch 2.4 fails on those of inner functions

import math
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnorm.kernels.dispatch import PLAIN_TORCH, Binding, needs_gradient
from torchnorm.kernels.gradients import Normalized
from torchnorm.kernels.interface import (
    EMIT,
    LEARN,
    WIDE,
    Backend,
    CannotCompile,
    ObservePlan,
    Plan,
    RewardPlan,
    State,
    Task,
    Values,
)
from torchnorm.kernels.memory import check_memory
from torchnorm.kernels.torch_internals import is_readable
from torchnorm.normalizers.inputs import Numbers, output_dtype, read_flags, read_values, wrong_shape
from torchnorm.spaces import Path, path_text

_MOST_OVERLAP_WORK: Any = 100_000  # the exact test is exponential at worst


class Sample(NamedTuple):
    """One sample, read as (rows, features, inner). Without `channel_dim`, rows and inner are 1."""

    shape: tuple[int, ...]
    rows: int = 1
    inner: int = 1


class RewardStep(NamedTuple):
    """One step of a batch of environments."""

    reward: Any
    terminated: Any
    truncated: Any = None
    mask: Any = None


def leading_shape(x: Values, sample: Sample, owner: str) -> tuple[int, ...]:
    shape = tuple(x.shape)
    leading = len(shape) - len(sample.shape)
    if shape[leading:] != sample.shape:
        raise wrong_shape(
            owner + " expects trailing shape {}, got {}. "
            "Was it made or saved for another environment?",
            sample.shape,
            shape,
        )
    return shape[:leading]


def planned(make_plan: Callable[..., Plan], binding: Binding, *arguments: object) -> Plan:
    """Makes a plan, in plain torch if the kernel for it cannot be compiled."""
    try:
        return make_plan(binding, *arguments)
    except CannotCompile as error:
        binding.give_up_on_kernels(error)
        return make_plan(binding, *arguments)


def plan_observation(
    binding: Binding,
    sample: Sample,
    owner: str,
    work: int,
    x: Numbers,
    mask: Numbers | None,
    out: Tensor | None,
) -> ObservePlan:
    """`plan(x, mask, out)`."""
    state, backend = binding.state, binding.backend_for(work, x, mask, out)
    is_fused = binding.is_pinned and backend is not PLAIN_TORCH

    def read(x: Numbers, mask: Numbers | None) -> tuple[Values, Values | None]:
        values = read_values(x, state.device, backend.TAKES_ARRAYS)
        rows = leading_shape(values, sample, owner)
        if mask is not None:
            mask = read_flags(mask, rows, state.device, "mask", backend.TAKES_ARRAYS)
        return backend.adopt(values), mask

    values, flags = read(x, mask)
    out_dtype = torch.float64 if work & WIDE else output_dtype(x)
    if out is not None:
        _check_out(out, x, tuple(values.shape), out_dtype, state.device)
    task = Task(work, _kernel_dtype(x, values, out_dtype), sample.rows)
    if is_fused and work & EMIT and needs_gradient(values):
        plan = _with_gradient(backend, state, task, values, flags)
    else:
        plan = backend.plan_observe(state, task, values, flags)
    fills_out = out is None or (out.is_contiguous() and task.out_dtype == out_dtype)
    if is_fused and values is x and flags is mask and fills_out:
        return plan

    def converting(x: Numbers, mask: Numbers | None, out: Tensor | None) -> Any:
        if fills_out:
            return _cast(plan(*read(x, mask), out), task, out_dtype)
        assert out is not None
        return out.copy_(plan(*read(x, mask), None))

    return converting


def _with_gradient(
    backend: Backend, state: State, task: Task, x: Values, mask: Numbers | None
) -> ObservePlan:
    normalize = backend.plan_observe(state, task._replace(work=EMIT), x, None)
    if not task.work & LEARN:
        return lambda x, mask, out: Normalized.apply(x, normalize)
    learn = backend.plan_observe(state, task._replace(work=LEARN), x, mask)

    def observe(x: Tensor, mask: Numbers | None, out: Tensor | None) -> Any:
        learn(x, mask, None)
        return Normalized.apply(x, normalize)

    return observe


def read_step(
    step: RewardStep, agents: int | None, device: torch.device, keep_arrays: bool
) -> RewardStep:
    """With `agents`, rewards are (environments, agents), and a flag may be per environment."""
    reward = read_values(step.reward, device, keep_arrays)
    shape = tuple(reward.shape)
    if agents is None and len(shape) > 1 and shape[1:] != (1,):
        raise wrong_shape(
            "RewardNorm takes one step at a time, with one reward per environment; got shape "
            "{}. Loop over time, or call norm(reward) to scale without learning. For "
            "several agents, give num_envs=(envs, agents).",
            shape,
        )
    if agents is not None and shape[1:] != (agents,):
        raise wrong_shape("RewardNorm expects rewards of shape (envs, {}), got {}.", agents, shape)

    def flags(given: object, name: str) -> Values:
        return read_flags(given, shape, device, name, keep_arrays, per_env=agents is not None)

    return RewardStep(
        reward,
        flags(step.terminated, "terminated"),
        None if step.truncated is None else flags(step.truncated, "truncated"),
        None if step.mask is None else flags(step.mask, "mask"),
    )


def plan_reward_step(
    binding: Binding, agents: int | None, work: int, returns: Values | None, step: RewardStep
) -> RewardPlan:
    """`plan(returns, reward, terminated, truncated, mask)`. Without returns it only scales."""
    state, backend = binding.state, binding.backend_for(work, returns, *step)
    if work & EMIT and needs_gradient(step.reward):
        backend = PLAIN_TORCH

    def read(returns: object, step: RewardStep) -> tuple[Any, ...]:
        step = read_step(step, agents, state.device, backend.TAKES_ARRAYS)
        if isinstance(returns, np.ndarray) and not backend.TAKES_ARRAYS:
            returns = torch.from_numpy(returns)
        return returns, backend.adopt(step.reward), step.terminated, step.truncated, step.mask

    arguments = read(returns, step)
    own_returns, reward, *_ = arguments
    if returns is None or not math.prod(reward.shape):
        scale = plan_observation(
            binding, Sample(()), "RewardNorm", work & ~LEARN, step.reward, None, None
        )
        return lambda returns, reward, *flags: scale(reward, None, None) if work & EMIT else None
    _check_returns(own_returns, math.prod(reward.shape), state.device)
    out_dtype = torch.float64 if work & WIDE else output_dtype(step.reward)
    task = Task(work, out_dtype if work & WIDE else _kernel_dtype(step.reward, reward, out_dtype))
    plan = backend.plan_reward_step(state, task, reward)
    is_fused = binding.is_pinned and backend is not PLAIN_TORCH
    if is_fused and all(
        given is read for given, read in zip((returns, *step), arguments, strict=True)
    ):
        return plan
    return lambda returns, *step: _cast(plan(*read(returns, RewardStep(*step))), task, out_dtype)


def _check_returns(returns: Values, count: int, device: torch.device) -> None:
    if returns.shape != (count,):
        raise wrong_shape(
            "Expected {} reward(s), one per environment, got {}.", len(returns), count
        )
    if isinstance(returns, Tensor):
        check_memory(returns, "RewardNorm.returns")
        fits = returns.dtype == torch.float64 and returns.device == device
        fits = fits and returns.is_contiguous()
    else:
        fits = returns.dtype == np.float64 and returns.flags.c_contiguous
    if not fits:
        raise TypeError("RewardNorm.returns was replaced. Write into it with copy_().")


def _kernel_dtype(x: Any, adopted: Any, out_dtype: torch.dtype) -> torch.dtype:
    """A kernel that cannot read a floating-point type cannot write it either."""
    is_float = isinstance(x, Tensor) and x.is_floating_point()
    return adopted.dtype if is_float and adopted.dtype != x.dtype else out_dtype


def _cast(result: Any, task: Task, out_dtype: torch.dtype) -> Any:
    return result if result is None or task.out_dtype == out_dtype else result.to(out_dtype)


def _check_out(
    out: Any, x: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    """The checks of shape, dtype and device, which are needed only once per plan."""
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, got {type(out).__name__}.")
    check_memory(out, "out")
    if (tuple(out.shape), out.dtype, out.device) != (shape, dtype, device):
        raise wrong_shape(
            f"out must have the result's shape {{}}, dtype {dtype} and device {device}; "
            f"it has {{}}, {out.dtype} and {out.device}.",
            shape,
            out.shape,
        )
    if needs_gradient(out) or needs_gradient(x):
        raise ValueError("out= takes no part in gradients. Leave it out, or use torch.no_grad().")
    if not out.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)
    ):
        raise ValueError("out is expanded, so its elements share memory. Pass out.contiguous().")


def check_out_memory(out: Tensor, x: Any) -> None:
    """The check of addresses, for every call. `out` may be `x` itself, but not a part of it."""
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out was made in inference mode, and cannot be written outside it.")
    if out.is_neg() or not (out.data_ptr() or out.numel() == 0):
        raise ValueError("out has no plain memory of its own. Pass a tensor from torch.empty().")
    if _overlap(out, x) and _memory(out).__array_interface__ != _memory(x).__array_interface__:
        raise ValueError("out partly overlaps the input. Pass the input itself, or other memory.")


def check_entries_apart(outs: dict[Path, Tensor], inputs: dict[Path, Any]) -> None:
    """One entry's result must not land on another's input or result."""
    if not all(map(is_readable, outs.values())):
        return
    places: list[tuple[tuple[int, int], Path, Values, bool]]
    places = [(_span(out), path, out, True) for path, out in outs.items()]
    arrays = {path: x for path, x in inputs.items() if isinstance(x, Tensor | np.ndarray)}
    places += [(_span(x), path, x, False) for path, x in arrays.items()]
    reaching: list[tuple[int, Path, Any, bool]] = []  # those whose memory goes on past `start`
    for (start, stop), path, values, is_out in sorted(places, key=lambda place: place[0]):
        reaching = [earlier for earlier in reaching if earlier[0] > start]
        for _, other, other_values, is_other_out in reaching:
            if other != path and (is_out or is_other_out) and _overlap(values, other_values):
                out, entry = (path, other) if is_out else (other, path)
                raise ValueError(f"out{path_text(out)} overlaps the entry {path_text(entry)}.")
        reaching.append((stop, path, values, is_out))


def _overlap(out: Values, other: Any) -> bool:
    if not isinstance(other, Tensor | np.ndarray):
        return False
    (start, stop), (other_start, other_stop) = _span(out), _span(other)
    if stop <= other_start or other_stop <= start:
        return False
    try:  # columns of one table interleave, but share nothing
        return np.shares_memory(_memory(out), _memory(other), _MOST_OVERLAP_WORK)
    except RuntimeError:
        return True


def _span(values: Tensor | np.ndarray) -> tuple[int, int]:
    """Addresses between which all elements lie. A GPU's never coincide with the host's."""
    if isinstance(values, Tensor):
        if values.is_contiguous():
            return values.data_ptr(), values.data_ptr() + values.nbytes
    elif values.flags.c_contiguous:
        start = values.ctypes.data
        return start, start + values.nbytes
    return 1, 2**64


def _memory(values: Tensor | np.ndarray) -> np.ndarray:
    """An array with the same addresses, on whatever device. It must never be read."""
    if isinstance(values, Tensor):
        start, size = values.data_ptr(), values.element_size()
        strides = tuple(stride * size for stride in values.stride())
    else:
        start, size, strides = values.ctypes.data, values.itemsize, values.strides
    view = {"shape": tuple(values.shape), "strides": strides, "typestr": f"|V{size}"}
    interface = {**view, "data": (start, True), "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
