"""The back end inside `torch.compile`: two ops that a graph cannot see into, which run the kernels.

They take a normalizer's buffers as arguments, so a graph serves every normalizer of its shape.
"""

from __future__ import annotations  # Dynamo in torch 2.4 cannot evaluate an inner function's

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from . import dispatch, torch_backend, torch_internals
from .dispatch import describe
from .interface import EMIT, UNWATCHED, Backend, ObservePlan, Plan, RewardPlan, State, Task
from .memory import check_memory

TAKES_ARRAYS = False

_STATE = (
    "Tensor(a!) mean, Tensor(b!) var, Tensor(c!) count, Tensor(d!) skipped, "
    "Tensor settings, Tensor paused"
)
_NAMES = (
    *("running_mean", "running_var", "running_count", "skipped_count"),
    *("settings", "pause_depth", "running_peak"),  # only rewards have a peak
)
_READ_ON_THE_CPU = (torch.float32, torch.float64, torch.uint8)

# An op cannot return None, so each gives an empty tensor where it has no result.
_library = torch.library.Library("torchnorm", "DEF")
_library.define(
    f"observe(Tensor x, Tensor? mask, {_STATE}, "
    "int inner, int mask_span, int work, ScalarType dtype) -> Tensor"
)
_library.define(
    "reward_step(Tensor(e!) returns, Tensor reward, Tensor terminated, Tensor? truncated, "
    f"Tensor? mask, {_STATE}, Tensor(f!) peak, int work, ScalarType dtype) -> Tensor"
)
_plans: dict[Hashable, Plan] = {}
_address = Tensor.data_ptr


# What Dynamo traces.


def adopt(x: Tensor) -> Tensor:
    is_readable = x.device.type != "cpu" or x.dtype in _READ_ON_THE_CPU
    return x if is_readable else x.to(torch_backend.work_dtype(x))


def plan_observe(state: State, task: Task, x: Tensor, mask: Tensor | None) -> ObservePlan:
    def run(x: Tensor, mask: Tensor | None, work: int) -> Tensor:
        sizes = state.inner, task.mask_span
        result: Tensor = torch.ops.torchnorm.observe(
            x.detach(), mask, *_tensors_of(state), *sizes, work, task.out_dtype
        )
        return result

    def observe(x: Tensor, mask: Tensor | None, out: Tensor | None) -> Tensor | None:
        if task.work & EMIT and not dispatch.needs_gradient(x):
            y = run(x, mask, task.work)  # not into `out`, which is often a view: see `_tensors_of`
            return y if out is None else out.copy_(y)
        run(x, mask, task.work & ~EMIT)
        return torch_backend.normalize(state, x, task.out_dtype) if task.work & EMIT else None

    return observe


def plan_reward_step(state: State, task: Task, reward: Tensor) -> RewardPlan:
    def step(returns: Tensor, reward: Tensor, *flags: Tensor | None) -> Tensor | None:
        tensors = *_tensors_of(state), state.peak
        scaled = torch.ops.torchnorm.reward_step(
            returns, reward.detach(), *flags, *tensors, task.work, task.out_dtype
        )
        return scaled if task.work & EMIT else None

    return step


def _tensors_of(state: State) -> tuple[Tensor, ...]:
    """The buffers themselves, never views: Inductor lets an op write to a view at a wrong place."""
    return state.mean, state.var, state.count, state.skipped, state.settings, state.paused


# What the graph runs.


def _observe(x: Tensor, mask: Tensor | None, *rest: Any) -> Tensor:
    buffers, options = rest[:6], rest[6:]
    key = options, describe(x), describe(mask), buffers[0].numel(), *map(_address, buffers)
    plan = _plans.get(key) or _new_observe(key, x, mask, buffers, *options)
    y: Tensor | None = plan(x, mask, None)
    torch_internals.bump_versions(buffers[:4])
    return x.new_empty(0, dtype=options[-1]) if y is None else y


def _new_observe(
    key: Hashable, x: Tensor, mask: Tensor | None, buffers: tuple[Tensor, ...],
    inner: int, mask_span: int, work: int, dtype: torch.dtype,
) -> ObservePlan:  # fmt: skip
    state, backend = _borrowed_state(buffers, inner, x, mask), _backend_for(x)
    values, flags = _readable(backend, x, mask)
    plan: Plan = backend.plan_observe(state, Task(work, dtype, mask_span), values, flags)
    if values is x and flags is mask:
        return _keep(key, x, plan)
    return _keep(key, x, lambda x, mask, out: plan(*_readable(backend, x, mask), out))


def _reward_step(*arguments: Any) -> Tensor:
    step, buffers, options = arguments[:5], arguments[5:12], arguments[12:]
    key = options, *map(describe, step), *map(_address, buffers)
    plan = _plans.get(key) or _new_reward_step(key, step, buffers, *options)
    scaled: Tensor | None = plan(*step)
    torch_internals.bump_versions((*buffers[:4], buffers[-1]))
    return step[0].new_empty(0, dtype=options[-1]) if scaled is None else scaled


def _new_reward_step(
    key: Hashable, step: tuple[Any, ...], buffers: tuple[Tensor, ...], work: int, dtype: torch.dtype
) -> RewardPlan:
    reward = step[1]
    state, backend = _borrowed_state(buffers, 1, *step), _backend_for(reward)
    plan = backend.plan_reward_step(state, Task(work, dtype), _readable(backend, reward)[0])
    return _keep(key, reward, lambda returns, *rest: plan(returns, *_readable(backend, *rest)))


def _backend_for(values: Tensor) -> Backend:
    return dispatch.backend_for(values.device) or dispatch.PLAIN_TORCH


def _readable(backend: Backend, values: Tensor, *flags: Tensor | None) -> list[Any]:
    """The input as the back end takes it. A compiler may choose any strides."""
    return [
        backend.adopt(values.contiguous()),
        *(f if f is None else f.contiguous() for f in flags),
    ]


def _borrowed_state(tensors: tuple[Tensor, ...], inner: int, *arguments: Tensor | None) -> State:
    """A kept plan must not keep memory alive: that would leak it, and break CUDA graphs' pools.

    It is used again only when the op is handed the same addresses, which are then alive.
    """
    for argument in arguments:
        if argument is not None:
            check_memory(argument, "The input")
    buffers, features = dict(zip(_NAMES, tensors, strict=False)), tensors[0].numel()
    dispatch.check_fit(State(buffers, features, inner, UNWATCHED))
    borrowed = {name: torch_internals.without_ownership(tensor) for name, tensor in buffers.items()}
    return State(borrowed, features, inner, UNWATCHED)


def _keep(key: Hashable, values: Tensor, plan: Plan) -> Plan:
    if len(_plans) >= dispatch.MOST_PLANS:
        _plans.clear()
    if dispatch.backend_for(values.device):  # else the next call chooses again
        _plans[key] = plan
    return plan


def _observe_without_data(x: Tensor, mask: Tensor | None, *rest: Any) -> Tensor:
    *_, work, dtype = rest
    return x.new_empty(x.shape if work & EMIT else (0,), dtype=dtype)


def _reward_step_without_data(returns: Tensor, reward: Tensor, *rest: Any) -> Tensor:
    *_, work, dtype = rest
    return reward.new_empty(reward.shape if work & EMIT else (0,), dtype=dtype)


_library.impl("observe", _observe, "CompositeExplicitAutograd")
_library.impl("observe", _observe_without_data, "Meta")
_library.impl("reward_step", _reward_step, "CompositeExplicitAutograd")
_library.impl("reward_step", _reward_step_without_data, "Meta")
