"""Turns a module with any kind of memory into one that takes its state and gives the next."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm._compat.held import copy_without_graphs, mapped, tensors_in
from torchnorm.agents.recurrent import RecurrentAgent
from torchnorm.exporting.examples import TOLERANCE
from torchnorm.exporting.signature import ActingPart, flat_outputs
from torchnorm.generators import own_randomness
from torchnorm.normalizers.inputs import CPU, Observation
from torchnorm.policy.kept_memory import KeptMemory, arrays_in
from torchnorm.policy.passed_state import PassedState, find_passed_state, part_names

_TRIAL_STEPS = 4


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
    if not memory.has_reset and (passed := find_passed_state(function, module, obs)):
        passed.function = module  # which finds its part again in a copy
        return passed
    rows = [mapped(lambda x, i=i: x[i : i + 1], obs) for i in (*range(_TRIAL_STEPS), 0)]  # type: ignore[misc]
    return _kept_state(module, memory, rows)


def _kept_state(module: nn.Module, memory: KeptMemory, rows: list[Any]) -> KeptState | None:
    """The last of `rows` is the first again, which shows whether the module remembers."""
    memory.reset(torch.ones(1, dtype=torch.bool), CPU)
    first = memory.values()
    memory.assign({at: copy_without_graphs(value) for at, value in first.items()})
    try:
        with own_randomness(0):
            expected = [flat_outputs(module(row))[0].clone() for row in rows[:-1]]
        with own_randomness(0):
            again = flat_outputs(module(rows[-1]))[0].clone()
        last = memory.values()
    except Exception:  # such as a module for one batch size. A real fault shows at the next call
        return None
    finally:
        memory.assign(first)
    changed = {at: value for at, value in last.items() if _has_changed(first.get(at), value)}
    # An argmax may hide the memory of a policy, whose `reset` then tells of it.
    if _agree(again, expected[0]) and not (changed and memory.has_reset):
        return None
    kept = []
    for (i, name), value in changed.items():
        start = first.get((i, name))  # None stands for zeros, as it does for torch's layers
        kept.append(
            (
                memory.holders[i],
                name,
                start if arrays_in(start) else mapped(torch.zeros_like, value),
            )
        )
    if kept and all(x.is_floating_point() for x in tensors_in([*changed.values()])):
        passed = KeptState(module, kept)
        with own_randomness(0):
            outputs, _ = played_in_order(passed, rows[:-1])
        if all(map(_agree, outputs, expected)):
            return passed
    raise TypeError(
        "The module has a memory that is not all in floating-point tensors, so a file would lose "
        "it. Keep it in such buffers or attributes, or take it as an input and return it."
    )


def _has_changed(before: object, after: object) -> bool:
    old, new = arrays_in(before), arrays_in(after)
    if not new or not all(isinstance(x, Tensor) for x in (*old, *new)):
        return False
    return len(old) != len(new) or not all(map(torch.equal, old, new))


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
