"""TD3's agent."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm import options as read
from torchnorm.agents._base import STOCK
from torchnorm.agents._mlp import call
from torchnorm.agents._networks import OwnNetworks
from torchnorm.agents._off_policy import OffPolicyAgent
from torchnorm.agents._policy import shared_options

SAMPLING_NOISE = 0.1  # of `act(deterministic=False)`; the trainer has its own


class TD3Agent(OffPolicyAgent):
    """TD3's deterministic actor and two critics, with their normalizers, as one module.

    Args:
        observation_space: The space of one observation: a Box, Discrete, MultiDiscrete or
            MultiBinary, or a Dict or Tuple of these. Images get a CNN.
        action_space: A Box.
        hidden_sizes: The widths of the actor's hidden layers.
        critic_sizes: The widths of a critic's hidden layers. By default as for the actor.
        activation: tanh, relu, elu, leaky_relu, gelu or silu, by name or as torch's class.
        normalize_obs: Whether to normalize observations.
        normalize_reward: Whether to scale rewards in training.
        gamma: The discount of the return by which rewards are scaled.
        action_bounds: (low, high), for an action space without bounds or to narrow its own.
        actor_keys: The entries of a Dict observation that the actor sees. By default all.
        critic_keys: The entries that a critic sees. By default all.
        layout: Set by the importers, so that the agent orders and prepares the entries of an
            observation as the other library did. Leave it out.
        actor: Your own module from normalized observations to shape (batch, actions). The agent
            applies tanh to its output.
        critic: Your own module from normalized observations, and actions between -1 and 1, to the
            values of both critics: shape (batch, 2).
        encoder: Your own module from normalized observations to shape (batch, features). The
            built-in actor and critic each get a copy as their first part.

    Attributes:
        obs_norm (ObsNorm | None): The observation normalizer. None if it is switched off, or if the
            observation has no Box.
        reward_norm (RewardNorm | None): The reward normalizer, or None if it is switched off.
    """

    _KIND = "td3"

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        hidden_sizes: Sequence[int] = (400, 300),
        critic_sizes: Sequence[int] | None = None,
        activation: str | type[nn.Module] = "relu",
        normalize_obs: bool = True,
        normalize_reward: bool = True,
        gamma: float = 0.99,
        action_bounds: tuple[Any, Any] | None = None,
        actor_keys: Sequence[Hashable] | None = None,
        critic_keys: Sequence[Hashable] | None = None,
        layout: Sequence[Mapping[str, Any]] | None = None,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        encoder: nn.Module | None = None,
    ) -> None:
        options = shared_options(
            hidden_sizes=hidden_sizes,
            critic_sizes=critic_sizes,
            activation=activation,
            normalize_obs=normalize_obs,
            normalize_reward=normalize_reward,
            actor_keys=actor_keys,
            critic_keys=critic_keys,
            layout=layout,
        )
        options["action_bounds"] = read.bounds("action_bounds", action_bounds)
        super().__init__(observation_space, action_space, gamma, options)
        self._build(OwnNetworks(actor, critic, encoder), actor_outputs=1, critics=2)

    def forward(self, obs: Any) -> Tensor:
        """The deterministic action for raw `obs`, one or a batch, as a tensor. Nothing learns."""
        return call(self._modules["actions"], self.actor_output(obs))

    def _scripted_forward(self, obs: Tensor) -> Tensor:
        return self.actions(self._scripted_output(obs))

    forward.__wrapped__ = _scripted_forward  # type: ignore[attr-defined]

    def _sample_action(self, obs: Any) -> Tensor:
        unit = self.actor_output(obs).tanh()
        return self.actions.to_bounds(unit + SAMPLING_NOISE * torch.randn_like(unit))


STOCK["td3"] = TD3Agent
