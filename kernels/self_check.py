"""Tries a GPU's kernels once, on scratch state, before any normalizer's statistics trust them."""

import contextlib
import math
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from . import foreign, slots, torch_backend
from .foreign import BatchMoments, Foreign, MergeRule
from .interface import CLEAR_AFTER_DONE, EMIT, LEARN, UNWATCHED, Backend, State, Task

# Rows and features that between them reach every kernel, alone and in parts.
BATCHES = (5, 3), (150, 80)
ENVIRONMENTS = 5, 4100

_SETTINGS = {slots.EPS: 1e-8, slots.CLIP_ON: 1, slots.CLIP: 1.2, slots.MAX_ABS: 1e20}
_SETTINGS |= {slots.GAMMA: 0.9}


def compare_with_plain_torch(backend: Backend, device: torch.device) -> None:
    """Raises if any output or statistic differs."""
    with _host_syncs_allowed(device):
        found, expected = (_results(b, device) for b in (backend, cast(Backend, torch_backend)))
        found |= _drop_in_results(device, is_fused=True)
        expected |= _drop_in_results(device, is_fused=False)
        for name, value in expected.items():
            tolerance = 1e-9 if value.dtype == torch.float64 else 1e-5
            if not torch.allclose(found[name], value, tolerance, tolerance, equal_nan=True):
                raise ArithmeticError(f"its self-check differs from plain torch in {name}")


def _results(backend: Backend, device: torch.device) -> dict[str, Tensor]:
    results = {}
    for rows, features in BATCHES:
        state, x = _scratch_state(features, device, {}), _values((rows, features), device)
        mask = torch.arange(rows, device=device) % 4 != 3
        for work in (LEARN | EMIT, EMIT):
            plan = backend.plan_observe(state, Task(work, torch.float32), x, mask)
            results[f"output {work} of {rows} rows"] = plan(x, mask, None)
        results |= {f"{name} of {rows} rows": value for name, value in state.buffers.items()}
    for envs in ENVIRONMENTS:
        state = _scratch_state(1, device, {"running_peak": 0.5})
        reward = _values((envs,), device)
        returns, done = reward.double().nan_to_num() / 3, reward > 4
        task = Task(LEARN | EMIT | CLEAR_AFTER_DONE, torch.float32)
        scaled = backend.plan_reward_step(state, task, reward)(returns, reward, done, None, None)
        outcome = {"output": scaled, "returns": returns, **state.buffers}
        results |= {f"{name} of {envs} rewards": value for name, value in outcome.items()}
    return results


def _drop_in_results(device: torch.device, is_fused: bool) -> dict[str, Tensor]:
    from . import triton_foreign

    rows, features = BATCHES[-1]
    x, rule = _values((rows, features), device), MergeRule(is_unbiased=True)
    batch = BatchMoments(*x[1:4].double())
    state = Foreign(torch.full((), 7, device=device), *x[4:7].clone())
    assert state.std is not None
    if is_fused:
        triton_foreign.plan_merge(rows, state, rule)(batch, state, state)
        y = triton_foreign.plan_normalize(x, features, False, 0.1, 0.9)(x, state.mean, state.std)
    else:
        foreign.merge(batch, rows, state, state, rule)
        y = ((x - state.mean) / (state.std + 0.1)).clamp(-0.9, 0.9)
    outcome = {"output": y, "scratch": torch.stack(batch), **state._asdict()}
    return {f"a drop-in's {name}": value for name, value in outcome.items()}


def _scratch_state(features: int, device: torch.device, others: dict[str, float]) -> State:
    """It has seen data, so that a wrong merge shows."""
    start = {"running_mean": 1.0, "running_var": 2.0, "running_count": 7.0, "skipped_count": 0.0}
    values: dict[str, object] = {name: [v] * features for name, v in {**start, **others}.items()}
    values["settings"] = [_SETTINGS.get(slot, 0) for slot in range(slots.COUNT)]
    values["pause_depth"] = 0
    buffers = {k: torch.tensor(v, dtype=torch.float64, device=device) for k, v in values.items()}
    return State(buffers, features, 1, UNWATCHED)


def _values(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Scattered, with one NaN, and without a draw from the user's random numbers."""
    values = torch.arange(math.prod(shape), dtype=torch.float32, device=device).sin() * 2 + 3
    values[1] = math.nan
    return values.view(shape)


@contextlib.contextmanager
def _host_syncs_allowed(device: torch.device) -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
