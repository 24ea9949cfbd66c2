"""Turns a module with any kind of memory into one that takes its state and gives the next."""

import collections
import contextlib
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm.agents.recurrent import RecurrentAgent
from torchnorm.exporting.examples import TOLERANCE
from torchnorm.exporting.signature import ActingPart, flat_outputs
from torchnorm.generators import own_randomness
from torchnorm.held import mapped, tensors_in
from torchnorm.normalizers.inputs import CPU, Observation
from torchnorm.policy.kept_memory import KeptMemory, copied
from torchnorm.policy.passed_state import PassedState, find_passed_state, part_names

_TRIAL_STEPS, _MUCH_LATER = 12, 100_000


class AgentState(PassedState):
    """Splits an agent's state into h and c, of shape (batch, layers, size)."""

    def __init__(self, agent: RecurrentAgent) -> None:
        self._state_shape = layers, parts, size = agent.actor.state_shape
        super().__init__(agent, dict.fromkeys(part_names(parts), (layers, size)))

    def forward(self, inputs: tuple[Observation, Sequence[Tensor]]) -> tuple[Tensor, ...]:
        obs, parts = inputs
        action, state = self.function(obs, torch.cat(list(parts), 2).flatten(1))
        state = state.reshape(-1, *self._state_shape)
        return action, *(state[:, :, i] for i in range(len(parts)))


class KeptState(PassedState):
    """For a module that keeps its state in attributes. It takes one row, and changes the module."""

    def __init__(self, module: nn.Module, kept: list[tuple[Any, str, Any]]) -> None:
        """`kept` has each attribute's holder and name, and its value at an episode's start."""
        parts = [x for _, _, value in kept for x in tensors_in(value)]
        shapes = [tuple(x.shape[1:] if x.shape[:1] == (1,) else x.shape) for x in parts]
        super().__init__(module, dict(zip(part_names(len(parts)), shapes, strict=True)))
        self._places = [(holder, name) for holder, name, _ in kept]
        self._structure = mapped(torch.zeros_like, [value for _, _, value in kept])
        self._first = [x.flatten().tolist() if x.any() else None for x in parts]
        for holder, name in self._places:  # torch.export lets no buffer be replaced
            delattr(holder, name)
        self._assign(self._structure)

    def forward(self, inputs: tuple[Observation, Sequence[Tensor]]) -> tuple[Tensor, ...]:
        obs, parts = inputs
        # The file's state is the difference from the first, so that it starts at 0 like any other.
        firsts = [0 if first is None else torch.tensor(first) for first in self._first]
        flat = (x.flatten() + first for x, first in zip(parts, firsts, strict=True))
        self._assign(mapped(lambda like: next(flat).reshape(like.shape), self._structure))
        try:
            action = flat_outputs(self.function(obs))[0]
            new = tensors_in([vars(holder)[name] for holder, name in self._places])
        finally:
            self._assign(self._structure)
        shapes = self.shapes.values()
        return action, *(
            (x.flatten() - first).reshape(1, *shape)
            for x, first, shape in zip(new, firsts, shapes, strict=True)
        )

    def _assign(self, values: list[Any]) -> None:
        for (holder, name), value in zip(self._places, values, strict=True):
            vars(holder)[name] = value


@torch.no_grad()
def with_passed_state(module: nn.Module, obs: Any) -> PassedState | None:
    """Gives None for a module without memory. `obs` is a batch, and `module` a copy to change."""
    if isinstance(module, RecurrentAgent):
        return AgentState(module)
    function = module.part if isinstance(module, ActingPart) else module
    memory = KeptMemory(function, module.module if isinstance(module, ActingPart) else module)
    if (passed := find_passed_state(function, module, memory, obs)) is not None:
        passed.function = module  # which finds its part again in a copy
        return passed
    rows = [mapped(lambda x, i=i: x[i : i + 1], obs) for i in (*range(_TRIAL_STEPS), 0)]  # type: ignore[misc]
    return _kept_state(module, memory, rows)


def _kept_state(module: nn.Module, memory: KeptMemory, rows: list[Any]) -> KeptState | None:
    """The last of `rows` is the first again, which shows whether the module remembers."""
    memory.reset(torch.ones(1, dtype=torch.bool), CPU)
    first = copied(memory.values())
    with memory.restoring():
        try:
            with own_randomness(0):
                expected = [flat_outputs(module(row))[0].clone() for row in rows[:-1]]
        except Exception:  # as for one batch size. A real fault shows at the next call
            return None
        changed = {at: v for at, v in copied(memory.values()).items() if _differ(first.get(at), v)}
        # A counter may show its effect only much later.
        memory.assign(
            {
                at: v * _MUCH_LATER
                for at, v in changed.items()
                if type(v) is int and not memory.has_reset
            }
        )
        with own_randomness(0):
            again = flat_outputs(module(rows[-1]))[0].clone()
    # An argmax may hide the memory of a policy, whose `reset` then tells of it.
    if _agree(again, expected[0]) and not (changed and memory.has_reset):
        return None
    if not changed:
        raise _would_be_lost("is in none of its attributes")
    kept = []
    for (i, name), value in changed.items():
        if not _are_floats(value):
            raise _would_be_lost(f"{name!r} is of the type {type(value).__name__}")
        start = first.get((i, name))  # None stands for zeros, as it does for torch's layers
        if not memory.has_reset and any(x.any() for x in tensors_in(start)):
            raise TypeError(
                f"The module's memory {name!r} is not zero, and may be from the middle of an "
                "episode. Give the outermost module a reset() that clears it."
            )
        kept.append(
            (memory.holders[i], name, mapped(torch.zeros_like, value) if start is None else start)
        )
    passed = KeptState(module, kept)
    with own_randomness(0), contextlib.suppress(RuntimeError, ValueError):
        if all(map(_agree, played_in_order(passed, rows[:-1])[0], expected)):
            return passed
    raise _would_be_lost(
        f"in {[name for _, name, _ in kept]} does not start as tensors, or changes its shape"
    )


def _would_be_lost(reason: str) -> TypeError:
    return TypeError(
        f"The module's memory {reason}, and a file would lose it. Keep all of it, counters and "
        "flags too, in floating-point tensors that reset() fills, and never branch on them."
    )


def _are_floats(value: object) -> bool:
    if type(value) in (tuple, list):
        return all(map(_are_floats, cast(Sequence[object], value)))
    return isinstance(value, Tensor) and value.is_floating_point()


def _differ(before: Any, after: Any) -> bool:
    if isinstance(after, Tensor | np.ndarray):
        is_alike = type(before) is type(after) and before.shape == after.shape
        return not (is_alike and bool(((before == after) | (after != after)).all()))
    if isinstance(after, tuple | list | collections.deque):
        return (
            type(before) is not type(after)
            or len(before) != len(after)
            or any(map(_differ, before, after))
        )
    if isinstance(after, dict):
        return not isinstance(before, dict) or _differ([*before.items()], [*after.items()])
    return isinstance(after, int | float) and before != after


def _agree(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one.double(), other.double(), TOLERANCE / 100, TOLERANCE / 100, True)


def played_in_order(passed: PassedState, rows: list[Any]) -> tuple[list[Tensor], list[Tensor]]:
    """Gives the output for each row of an episode, and each part of the states that they got."""
    outputs, states = [], [passed.zeros(1)]
    for row in rows:
        output, *state = passed((row, states[-1]))
        outputs.append(output)
        states.append(state)
    return outputs, [torch.cat(part) for part in zip(*states[:-1], strict=True)]
