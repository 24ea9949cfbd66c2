"""The back end inside `torch.compile`: two ops that a graph cannot see into, which run the kernels.

They change nothing. Each gives the new statistics, which the graph copies into the buffers, because
Inductor loses track of earlier values where an op itself writes into a graph's input.
"""

from __future__ import annotations  # Dynamo in torch 2.4 fails on those of inner functions

import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from . import dispatch, graph_ops, torch_backend, torch_internals
from .dispatch import describe
from .interface import (
    EMIT,
    LEARNS_TWICE,
    MOMENTS,
    UNWATCHED,
    Backend,
    CannotCompile,
    ObservePlan,
    Plan,
    RewardPlan,
    State,
    Task,
    Values,
)
from .memory import check_memory

TAKES_ARRAYS = False

_LEARNED = *MOMENTS, "running_peak"
_READ_ON_THE_CPU = (torch.float32, torch.float64, torch.uint8)

_plans: dict[Hashable, Plan] = {}
_scratch: dict[Hashable, Tensor] = {}


# What Dynamo traces.


def adopt(x: Tensor) -> Tensor:
    kernel_takes_it = x.device.type != "cpu" or x.dtype in _READ_ON_THE_CPU
    return x if kernel_takes_it else x.to(torch_backend.work_dtype(x))


def plan_observe(state: State, task: Task, x: Tensor, mask: Tensor | None) -> ObservePlan:
    def run(x: Tensor, mask: Tensor | None, work: int) -> Tensor:
        learned = [state.mean, state.var, state.count, state.skipped]
        options = state.inner, task.mask_span, work, task.out_dtype
        y, new = OBSERVE(x.detach(), mask, learned, state.settings, state.paused, *options)
        _store(learned, new)
        return y

    def observe(x: Tensor, mask: Tensor | None, out: Tensor | None) -> Tensor | None:
        if task.work & EMIT and not dispatch.needs_gradient(x):
            y = run(x, mask, task.work)
            return y if out is None else out.copy_(y)
        run(x, mask, task.work & ~EMIT)
        return torch_backend.normalize(state, x, task.out_dtype) if task.work & EMIT else None

    return observe


def plan_reward_step(state: State, task: Task, reward: Tensor) -> RewardPlan:
    def step(returns: Tensor, reward: Tensor, *flags: Tensor | None) -> Tensor | None:
        assert state.peak is not None
        learned = [state.mean, state.var, state.count, state.skipped, state.peak]
        scaled, new, new_returns = REWARD_STEP(
            returns, reward.detach(), *flags, learned, state.settings, state.paused,
            task.work, task.out_dtype,
        )  # fmt: skip
        _store(learned, new)
        returns.copy_(new_returns)
        return scaled if task.work & EMIT else None

    return step


def _store(buffers: list[Tensor], rows: Tensor) -> None:
    # On a GPU, Inductor does the copies in one launch only if they all read the same values.
    zeros = rows[2] + rows[3] < 0  # the two counts
    for i, buffer in enumerate(buffers):
        torch_backend.store(buffer, rows[i] + zeros)


# What the graph runs. An op cannot return None, so it gives an empty tensor for no result.


def _observe(
    x: Tensor, mask: Tensor | None, learned: list[Tensor], settings: Tensor, paused: Tensor,
    inner: int, mask_span: int, work: int, dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    new = _working_copy(learned, settings)
    addresses = new.data_ptr(), settings.data_ptr(), paused.data_ptr()
    key = inner, mask_span, work, dtype, describe(x), describe(mask), new.shape, addresses
    if (plan := _plans.get(key)) is None:
        state = _borrowed_state(new, settings, paused, inner, x, mask)
        plan = _keep(key, x, _new_observe(state, Task(work, dtype, mask_span), x, mask))
    y: Tensor | None = plan(x, mask, None)
    return x.new_empty(0, dtype=dtype) if y is None else y, _as_result(new)


def _new_observe(state: State, task: Task, x: Tensor, mask: Tensor | None) -> ObservePlan:
    backend = _backend_for(x)
    values, flags = _readable(backend, x, mask)
    try:
        plan: Plan = backend.plan_observe(state, task, values, flags)
    except CannotCompile as error:
        dispatch.give_up_on_kernels(x.device, error)
        return _new_observe(state, task, x, mask)
    if values is x and flags is mask:
        return plan
    return lambda x, mask, out: plan(*_readable(backend, x, mask), out)


def _reward_step(returns: Tensor, reward: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    *flags, learned, settings, paused, work, dtype = rest
    new = _working_copy(learned, settings, returns)
    returns = returns.clone(memory_format=torch.contiguous_format)
    addresses = new.data_ptr(), settings.data_ptr(), paused.data_ptr()
    key = work, dtype, describe(reward), *map(describe, flags), addresses
    if (plan := _plans.get(key)) is None:
        state = _borrowed_state(new, settings, paused, 1, reward, *flags)
        plan = _keep(key, reward, _new_reward_step(state, Task(work, dtype), reward))
    scaled: Tensor | None = plan(returns, reward, *flags)
    return returns.new_empty(0, dtype=dtype) if scaled is None else scaled, _as_result(new), returns


def _new_reward_step(state: State, task: Task, reward: Tensor) -> RewardPlan:
    backend = _backend_for(reward)
    try:
        plan = backend.plan_reward_step(state, task, _readable(backend, reward)[0])
    except CannotCompile as error:
        dispatch.give_up_on_kernels(reward.device, error)
        return _new_reward_step(state, task, reward)
    return lambda returns, *rest: plan(returns, *_readable(backend, *rest))


def _working_copy(learned: list[Tensor], settings: Tensor, *others: Tensor) -> Tensor:
    """Stacks the statistics for a kernel to change. Freed memory is refused, also in `others`.

    Plans go by address. CUDA's allocator gives the same few again, but the CPU's does not.
    """
    if torch_internals.backward_pass_id() >= 0:  # an eager `checkpoint` around the graph
        raise RuntimeError(LEARNS_TWICE.format("normalizer"))
    for tensor in (*learned, *others):
        if tensor.untyped_storage().nbytes() < tensor.nbytes:
            check_memory(tensor, "A buffer of the normalizer")
    if not settings.is_cpu:
        return torch.stack(learned).contiguous()
    key = threading.get_ident(), len(learned), learned[0].shape
    if (scratch := _scratch.get(key)) is None:
        if len(_scratch) >= dispatch.MOST_PLANS:
            _scratch.clear()
        with torch.inference_mode(False):
            scratch = _scratch[key] = settings.new_empty((len(learned), *learned[0].shape))
    return torch.stack(learned, out=scratch)


def _as_result(working_copy: Tensor) -> Tensor:
    return working_copy.clone() if working_copy.is_cpu else working_copy


def _backend_for(values: Tensor) -> Backend:
    return dispatch.backend_for(values.device) or dispatch.PLAIN_TORCH


def _readable(backend: Backend, values: Tensor, *flags: Tensor | None) -> list[object]:
    """The input as the back end takes it. A compiler may choose any strides."""
    return [
        backend.adopt(values.contiguous()),
        *(f if f is None else f.contiguous() for f in flags),
    ]


def _borrowed_state(
    learned: Tensor, settings: Tensor, paused: Tensor, inner: int, *arguments: Tensor | None
) -> State:
    """A kept plan must not keep memory alive: that would leak it, and break CUDA graphs' pools.

    It is used again only when the op has the same addresses, which are then alive.
    """
    for argument in (settings, paused, *arguments):
        if argument is not None:
            check_memory(argument, "The input")
    learned, settings, paused = map(torch_internals.without_ownership, (learned, settings, paused))
    buffers = dict(zip(_LEARNED, learned.unbind(), strict=False))  # only rewards have a peak
    buffers |= {"settings": settings, "pause_depth": paused}
    return State(buffers, learned.numel() // len(learned), inner, UNWATCHED)


def _keep(key: Hashable, values: Tensor, plan: Plan) -> Plan:
    if len(_plans) >= dispatch.MOST_PLANS:
        _plans.clear()
    if dispatch.backend_for(values.device):  # else the next call chooses again
        _plans[key] = plan
    return plan


def _results_without_data(
    x: Tensor, learned: list[Tensor], work: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    y = x.new_empty(x.shape if work & EMIT else (0,), dtype=dtype)
    return y, learned[0].new_empty((len(learned), *learned[0].shape))


def _observe_without_data(x: Tensor, mask: Values | None, learned: list[Tensor], *rest: Any) -> Any:
    return _results_without_data(x, learned, *rest[-2:])


def _reward_step_without_data(returns: Tensor, reward: Tensor, *rest: Any) -> Any:
    *_, learned, _, _, work, dtype = rest
    return *_results_without_data(reward, learned, work, dtype), returns.new_empty(returns.shape)


_STATE = "Tensor[] learned, Tensor settings, Tensor paused"
OBSERVE = graph_ops.opaque(
    f"observe(Tensor x, Tensor? mask, {_STATE}, int inner, int mask_span, int work, "
    "ScalarType dtype) -> (Tensor, Tensor)",
    _observe,
    _observe_without_data,
)
REWARD_STEP = graph_ops.opaque(
    "reward_step(Tensor returns, Tensor reward, Tensor terminated, Tensor? truncated, "
    f"Tensor? mask, {_STATE}, int work, ScalarType dtype) -> (Tensor, Tensor, Tensor)",
    _reward_step,
    _reward_step_without_data,
)
