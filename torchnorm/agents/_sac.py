"""SAC's agent."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm.agents._actions import LOG_ROOT_TWO_PI, BoxActions
from torchnorm.agents._base import STOCK, Agent
from torchnorm.agents._mlp import activation_name, call, layer_sizes, mlp
from torchnorm.agents._networks import Encoder, Network
from torchnorm.spaces import Spec


class TwinCritic(nn.Module):
    """Two Q functions of a normalized observation and an action between -1 and 1."""

    def __init__(
        self, spec: Spec, normalized: bool, hidden: Sequence[int], actions: int, activation: str
    ) -> None:
        super().__init__()
        self.encoder = Encoder(spec, normalized)
        inputs = self.encoder.out_features + actions
        self.heads = nn.ModuleList(mlp(inputs, hidden, 1, activation) for _ in range(2))

    def forward(self, observation: Any, action: Tensor) -> Tensor:
        both = torch.cat([call(self.encoder, observation).to(action), action], -1)
        return torch.cat([call(head, both) for head in self.heads], -1)


class SACAgent(Agent):
    """A squashed Gaussian actor and two critics. One `obs_norm` stands outside all of them.

    Args:
        observation_space: Box, images, discrete spaces, or a Dict or Tuple that mixes them.
        action_space: A Box with finite bounds.
        hidden_sizes: The actor's hidden layers.
        critic_sizes: Each critic's; by default the same.
        activation: tanh, relu, elu, leaky_relu, gelu or silu.
        clip_mean: A limit on the Gaussian's mean, as SB3's models with `use_sde` have.
        normalize_obs: Whether there is an `obs_norm`; otherwise it is None.
        normalize_reward: The same for `reward_norm`.
        gamma: `reward_norm`'s discount.
    """

    _KIND = "sac"

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        hidden_sizes: Sequence[int] = (256, 256),
        critic_sizes: Sequence[int] | None = None,
        activation: str | type[nn.Module] = "relu",
        clip_mean: float | None = None,
        normalize_obs: bool = True,
        normalize_reward: bool = True,
        gamma: float = 0.99,
    ) -> None:
        options: dict[str, Any] = {
            "hidden_sizes": layer_sizes(hidden_sizes),
            "critic_sizes": layer_sizes(hidden_sizes if critic_sizes is None else critic_sizes),
            "activation": activation_name(activation),
            "clip_mean": None if clip_mean is None else float(clip_mean),
            "normalize_obs": bool(normalize_obs),
            "normalize_reward": bool(normalize_reward),
        }
        super().__init__(observation_space, action_space, gamma, options)
        if self._action_spec.kind != "Box":
            raise TypeError(f"SAC takes Box actions, got {action_space}. PPO takes discrete ones.")
        self.actions = BoxActions(self._action_spec, "tanh")
        inputs, size = (self._obs_spec, self.obs_norm is not None), self.actions.size
        self.actor = Network(*inputs, options["hidden_sizes"], 2 * size, options["activation"])
        self.critic = TwinCritic(*inputs, options["critic_sizes"], size, options["activation"])
        self._seal()

    def _gaussian(self, normalized: Any) -> tuple[Tensor, Tensor]:
        mean, log_std = call(self._modules["actor"], normalized).chunk(2, -1)
        limit = self._options["clip_mean"]
        return mean if limit is None else mean.clamp(-limit, limit), log_std

    def forward(self, obs: Any) -> Tensor:
        return call(self._modules["actions"], self._gaussian(self._normalized(obs))[0])

    def _sample(
        self, normalized: Any, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """An action between -1 and 1, differentiable in the actor, and its log-probability."""
        mean, log_std = self._gaussian(normalized)
        log_std = log_std.clamp(-20, 2)
        noise = mean.new_empty(mean.shape).normal_(generator=generator)
        action = torch.addcmul(mean, noise, log_std.exp()).tanh()
        squash = (1 - action.square() + 1e-6).log()
        return action, (-0.5 * noise.square() - LOG_ROOT_TWO_PI - log_std - squash).sum(-1)

    def _sample_action(self, obs: Any) -> Tensor:
        return self.actions.to_bounds(self._sample(self._normalized(obs))[0])


STOCK[SACAgent._KIND] = SACAgent
