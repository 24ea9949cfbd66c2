"""Checks a call's arguments, and gets a back end's plan for them.

A plan is a function that runs one kind of call. All errors are raised while it is made, before
anything is learned. It is then reused for all arguments of the same shapes, dtypes and devices, and
converts them only if the first ones needed that.
"""

from __future__ import annotations  # Dynamo in torch 2.4 cannot evaluate an inner function's

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnorm.inputs import output_dtype, read_flags, read_values, wrong_shape
from torchnorm.kernels.dispatch import PLAIN_TORCH, Binding, needs_gradient
from torchnorm.kernels.gradients import Normalized
from torchnorm.kernels.interface import EMIT, LEARN, WIDE, Backend, Plan, State, Task, Values
from torchnorm.kernels.memory import check_memory
from torchnorm.outputs import check_out


class SampleLayout(NamedTuple):
    """One sample, read as (rows, features, inner). Without `channel_dim`, rows and inner are 1."""

    shape: tuple[int, ...]
    rows: int = 1
    inner: int = 1


class Step(NamedTuple):
    """One step of a batch of environments."""

    reward: Any
    terminated: Any
    truncated: Any = None
    mask: Any = None


def leading_shape(x: Values, layout: SampleLayout, owner: str) -> tuple[int, ...]:
    shape = tuple(x.shape)
    leading = len(shape) - len(layout.shape)
    if shape[leading:] != layout.shape:
        raise wrong_shape(
            owner + " expects trailing shape {}, got {}. "
            "Was it made or saved for another environment?",
            layout.shape,
            shape,
        )
    return shape[:leading]


def plan_observation(
    binding: Binding, layout: SampleLayout, owner: str, work: int, x: Any, mask: Any, out: Any
) -> Plan:
    """`plan(x, mask, out)`."""
    state, backend = binding.state, binding.backend_for(work, x, mask, out)
    is_fused = binding.is_pinned and backend is not PLAIN_TORCH

    def read(x: Any, mask: Any) -> tuple[Values, Values | None]:
        values = read_values(x, state.device, backend.TAKES_ARRAYS)
        rows = leading_shape(values, layout, owner)
        if mask is not None:
            mask = read_flags(mask, rows, state.device, "mask", backend.TAKES_ARRAYS)
        return backend.adopt(values), mask

    values, flags = read(x, mask)
    out_dtype = torch.float64 if work & WIDE else output_dtype(x)
    if out is not None:
        check_out(out, x, tuple(values.shape), out_dtype, state.device)
    task = Task(work, _kernel_dtype(x, values, out_dtype), layout.rows)
    if is_fused and work & EMIT and needs_gradient(values):
        plan = _with_gradient(backend, state, task, values, flags)
    else:
        plan = backend.plan_observe(state, task, values, flags)
    fills_out = out is None or (out.is_contiguous() and task.out_dtype == out_dtype)
    if is_fused and values is x and flags is mask and fills_out:
        return plan

    def converting(x: Any, mask: Any, out: Tensor | None) -> Any:
        if fills_out:
            return _cast(plan(*read(x, mask), out), task, out_dtype)
        assert out is not None
        return out.copy_(plan(*read(x, mask), None))

    return converting


def _with_gradient(backend: Backend, state: State, task: Task, x: Values, mask: Any) -> Plan:
    normalize = backend.plan_observe(state, task._replace(work=EMIT), x, None)
    if not task.work & LEARN:
        return lambda x, mask, out: Normalized.apply(x, normalize)
    learn = backend.plan_observe(state, task._replace(work=LEARN), x, mask)

    def observe(x: Tensor, mask: Any, out: None) -> Any:
        learn(x, mask, None)
        return Normalized.apply(x, normalize)

    return observe


def read_step(step: Step, agents: int | None, device: torch.device, keep_arrays: bool) -> Step:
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

    def flags(given: Any, name: str) -> Values:
        return read_flags(given, shape, device, name, keep_arrays, per_env=agents is not None)

    return Step(
        reward,
        flags(step.terminated, "terminated"),
        None if step.truncated is None else flags(step.truncated, "truncated"),
        None if step.mask is None else flags(step.mask, "mask"),
    )


def plan_reward_step(
    binding: Binding, agents: int | None, work: int, returns: Values | None, step: Step
) -> Plan:
    """`plan(returns, reward, terminated, truncated, mask)`. Without returns it only scales."""
    state, backend = binding.state, binding.backend_for(work, returns, *step)
    if work & EMIT and needs_gradient(step.reward):
        backend = PLAIN_TORCH

    def read(returns: Any, step: Step) -> tuple[Any, ...]:
        step = read_step(step, agents, state.device, backend.TAKES_ARRAYS)
        if isinstance(returns, np.ndarray) and not backend.TAKES_ARRAYS:
            returns = torch.from_numpy(returns)
        return returns, backend.adopt(step.reward), step.terminated, step.truncated, step.mask

    arguments = read(returns, step)
    own_returns, reward, *_ = arguments
    if returns is None or not math.prod(reward.shape):
        scale = plan_observation(
            binding, SampleLayout(()), "RewardNorm", work & ~LEARN, step.reward, None, None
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
    return lambda returns, *step: _cast(plan(*read(returns, Step(*step))), task, out_dtype)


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
