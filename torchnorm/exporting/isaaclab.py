"""Gives a policy the inputs and outputs of Isaac Lab's exports, which robots' controllers take."""

import copy
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm.agents.base import Agent
from torchnorm.exporting.signature import flat_outputs
from torchnorm.features import Names, feature_names
from torchnorm.info.step_model import StepModel
from torchnorm.normalizers.inputs import CPU, as_tensor
from torchnorm.policy.passed_state import PassedState, Shapes, part_names
from torchnorm.spaces import Path, Spec, assemble, pick, to_spec


class JoinedEntries:
    """An observation's vectors side by side, in the order in which their library joined them."""

    def __init__(self, module: nn.Module, spec: Spec) -> None:
        leaves = dict(spec.leaves())
        if not all(leaf.kind == "Box" and len(leaf.shape) == 1 for leaf in leaves.values()):
            raise ValueError(f'like="isaaclab" is for observations that are vectors, not {spec}.')
        order: list[Path] = list(leaves)
        if isinstance(module, Agent) and spec.is_nested:
            keys = module._options.get("actor_keys") or [r.key for r in module._layout or ()]
            order = [path for key in keys for path in leaves if path[0] == key] or order
        ends = itertools.accumulate(leaves[path].size for path in order)
        self._places = {
            p: slice(end - leaves[p].size, end) for p, end in zip(order, ends, strict=True)
        }
        self._whole, self.spec = spec, to_spec(spec.total_size)

    def split(self, x: Tensor) -> Any:
        if len(self._places) == 1:
            return assemble(self._whole, iter([x]))
        return assemble(self._whole, (x[:, self._places[path]] for path, _ in self._whole.leaves()))

    def joined(self, observations: object) -> Tensor:
        if not hasattr(observations, "keys") and not isinstance(observations, tuple):
            return as_tensor(observations, CPU)
        return torch.cat([as_tensor(pick(observations, path), CPU) for path in self._places], -1)

    def names(self, names: Names | None) -> Names | None:
        parts = [feature_names(names, path) for path in self._places]
        texts = [text for part in parts for text in part or ()]
        is_whole = len(set(texts)) == self.spec.size
        found = {
            "observations": texts if is_whole else None,
            "actions": (names or {}).get("actions"),
        }
        return {role: given for role, given in found.items() if given} or None

    def step_model(self, model: StepModel | None) -> StepModel | None:
        if model is None:
            return None
        by_entry = self.split(torch.arange(self.spec.size)[None])
        columns = torch.cat([pick(by_entry, path)[0] for path, _ in self._whole.leaves()])
        (model := copy.deepcopy(model))._remap(columns.argsort().tolist())
        return model


class LikeIsaacLab(PassedState):
    """Takes one vector. Its state, if it has any, is h and c of shape (batch, layers, size)."""

    def __init__(self, module: nn.Module, entries: JoinedEntries) -> None:
        self._own_shapes: Shapes = module.shapes if isinstance(module, PassedState) else {}
        shapes = [(math.prod(s[:-1]), math.prod(s[-1:])) for s in self._own_shapes.values()]
        super().__init__(module, dict(zip(part_names(len(shapes)), shapes, strict=True)))
        self._entries = entries

    def forward(self, inputs: Any) -> tuple[Tensor, ...]:
        if not self.shapes:
            return (flat_outputs(self.function(self._entries.split(inputs)))[0],)
        obs, parts = inputs
        action, *parts = self.function(
            (self._entries.split(obs), _reshaped(parts, self._own_shapes))
        )
        return action, *_reshaped(parts, self.shapes)


def _reshaped(parts: Sequence[Tensor], shapes: Shapes) -> list[Tensor]:
    return [x.reshape(-1, *shape) for x, shape in zip(parts, shapes.values(), strict=True)]
