"""What the agents of SAC, TQC and TD3 share: bounded actions, and critics of an action."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm.agents._actions import BoxActions
from torchnorm.agents._base import Agent
from torchnorm.agents._mlp import call, mlp
from torchnorm.agents._networks import OwnNetworks, require_output
from torchnorm.spaces import Spec


class TwinCritic(nn.Module):
    """Several Q functions of a normalized observation and an action between -1 and 1.

    The name is from TD3's pair of critics. Pickles hold it, so it stays.
    """

    def __init__(self, encoder: nn.Module, heads: list[nn.Sequential]) -> None:
        super().__init__()
        self.encoder, self.heads = encoder, nn.ModuleList(heads)

    def forward(self, observation: Any, action: Tensor) -> Tensor:
        both = torch.cat([call(self.encoder, observation).to(action), action], -1)
        return torch.cat([call(head, both) for head in self.heads], -1)


class OffPolicyAgent(Agent):
    """`obs_norm` is outside the actor and the critics, so target networks never copy it."""

    def _build(self, own: OwnNetworks, actor_outputs: int, critics: int, outputs: int = 1) -> None:
        """`actor_outputs` is per element of the action, and `outputs` per critic."""
        options = self._options
        self.actions: BoxActions = BoxActions(self._bounded_actions(), "tanh")
        size = self.actions.size
        self.actor = self._network(own, "actor", options["hidden_sizes"], actor_outputs * size)
        if own.critic is None:
            encoder, width = self._new_encoder(own, self.critic_spec)
            shape = width + size, options["critic_sizes"], outputs, options["activation"]
            self.critic: nn.Module = TwinCritic(encoder, [mlp(*shape) for _ in range(critics)])
        else:
            self.critic = own.critic
            require_output("critic", own.critic, self.critic_spec, critics * outputs, size)
        self._finish(own)

    def _bounded_actions(self) -> Spec:
        spec, name = self._action_spec, self._KIND.upper()
        if spec.kind != "Box":
            raise TypeError(f"{name} takes Box actions, got {spec}. PPO takes discrete ones.")
        low, high = (bound.ravel() for bound in spec.bounds())
        if (given := self._options.get("action_bounds")) is not None:
            if not {np.size(bound) for bound in given} <= {1, spec.size}:
                raise ValueError(f"action_bounds need 1 or {spec.size} values each, got {given}.")
            low, high = np.maximum(low, given[0]), np.minimum(high, given[1])
            if (low > high).any():
                raise ValueError(f"action_bounds={given} lie outside the action space, {spec}.")
        if not (np.abs([low, high]) < np.finfo(np.float32).max).all():
            raise ValueError(
                f"{name}'s actions need finite bounds, got {spec}. Give action_bounds=(low, high)."
            )
        return dataclasses.replace(spec, low=tuple(low.tolist()), high=tuple(high.tolist()))
