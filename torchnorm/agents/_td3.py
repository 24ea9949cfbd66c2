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
    """A deterministic actor and two critics. The arguments are `SACAgent`'s.

    An `actor=` of your own gives one value per element of the action, which tanh then squashes.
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
        options = shared_options(locals())
        options["action_bounds"] = read.bounds("action_bounds", action_bounds)
        super().__init__(observation_space, action_space, gamma, options)
        self._build(OwnNetworks(actor, critic, encoder), actor_outputs=1, critics=2)

    def forward(self, obs: Any) -> Tensor:
        return call(self._modules["actions"], self.actor_output(obs))

    def _scripted_forward(self, obs: Tensor) -> Tensor:
        return self.actions(self._scripted_output(obs))

    forward.__wrapped__ = _scripted_forward  # type: ignore[attr-defined]

    def _sample_action(self, obs: Any) -> Tensor:
        unit = self.actor_output(obs).tanh()
        return self.actions.to_bounds(unit + SAMPLING_NOISE * torch.randn_like(unit))


STOCK[TD3Agent._KIND] = TD3Agent
