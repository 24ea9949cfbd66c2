"""The back end inside `torch.compile`: two ops that a graph cannot see into, which run the kernels.

They take a normalizer's buffers as arguments, so a graph serves every normalizer of its shape.
"""

from __future__ import annotations  # Dynamo in torch 2.4 cannot evaluate an inner function's

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from . import dispatch, probes, torch_backend
from .interface import EMIT, UNWATCHED, Backend, Buffers, Plan, State, Task
from .memory import check_memory

TAKES_ARRAYS = False

_STATE = (
    "Tensor(a!) mean, Tensor(b!) var, Tensor(c!) count, Tensor(d!) skipped, "
    "Tensor settings, Tensor paused"
)
_NAMES = "running_mean", "running_var", "running_count", "skipped_count", "settings", "pause_depth"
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


# What Dynamo traces.


def adopt(x: Tensor) -> Tensor:
    is_readable = x.device.type != "cpu" or x.dtype in _READ_ON_THE_CPU
    return x if is_readable else x.to(torch_backend.work_dtype(x))


def plan_observe(state: State, task: Task, x: Tensor, mask: Tensor | None) -> Plan:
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


def plan_reward_step(state: State, task: Task, reward: Tensor) -> Plan:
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
    *tensors, inner, mask_span, work, dtype = rest
    buffers = dict(zip(_NAMES, tensors, strict=True))
    backend, (x, mask) = _prepared(x, mask)
    task = Task(work, dtype, mask_span)
    key = backend, task, inner, *_described(buffers, x, mask)
    if (plan := _plans.get(key)) is None:
        state = _borrowed_state(buffers, inner, x, mask)
        plan = _keep(key, backend.plan_observe(state, task, x, mask))
    y: Tensor | None = plan(x, mask, None)
    probes.bump_versions(tuple(tensors[:4]))
    return x.new_empty(0, dtype=dtype) if y is None else y


def _reward_step(returns: Tensor, reward: Tensor, *rest: Any) -> Tensor:
    terminated, truncated, mask, *tensors, work, dtype = rest
    buffers = dict(zip((*_NAMES, "running_peak"), tensors, strict=True))
    backend, step = _prepared(reward, terminated, truncated, mask)
    task = Task(work, dtype)
    key = backend, task, *_described(buffers, returns, *step)
    if (plan := _plans.get(key)) is None:
        state = _borrowed_state(buffers, 1, returns, *step)
        plan = _keep(key, backend.plan_reward_step(state, task, step[0]))
    scaled: Tensor | None = plan(returns, *step)
    probes.bump_versions((*tensors[:4], tensors[-1]))
    return reward.new_empty(0, dtype=dtype) if scaled is None else scaled


def _prepared(values: Tensor, *flags: Tensor | None) -> tuple[Backend, list[Any]]:
    """The device's back end, and the input as it takes it. A compiler may choose any strides."""
    backend = dispatch.backend_for(values.device) or dispatch.PLAIN_TORCH
    dense = [t if t is None or t.is_contiguous() else _copied(t) for t in (values, *flags)]
    return backend, [backend.adopt(dense[0]), *dense[1:]]


def _copied(tensor: Tensor) -> Tensor:
    check_memory(tensor, "The input")
    return tensor.contiguous()


def _described(buffers: Buffers, *arguments: Tensor | None) -> tuple[Hashable, ...]:
    addresses = [tensor.data_ptr() for tensor in buffers.values()]
    return buffers["running_mean"].numel(), *addresses, *map(dispatch.describe, arguments)


def _borrowed_state(buffers: Buffers, inner: int, *arguments: Tensor | None) -> State:
    """A kept plan must not keep memory alive: that would leak it, and break CUDA graphs' pools.

    It is used again only when the op is handed the same addresses, which are then alive.
    """
    for argument in arguments:
        if argument is not None:
            check_memory(argument, "The input")
    features = buffers["running_mean"].numel()
    dispatch.check_fit(State(buffers, features, inner, UNWATCHED))
    borrowed = {name: probes.without_ownership(tensor) for name, tensor in buffers.items()}
    return State(borrowed, features, inner, UNWATCHED)


def _keep(key: Hashable, plan: Plan) -> Plan:
    if len(_plans) >= dispatch.MOST_PLANS:
        _plans.clear()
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
