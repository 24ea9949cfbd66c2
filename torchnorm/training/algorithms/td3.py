"""Twin delayed deep deterministic policy gradient."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torchnorm import options
from torchnorm.agents import TD3Agent
from torchnorm.agents.networks import call
from torchnorm.agents.policy import OPTIONS
from torchnorm.normalizers.inputs import Observation
from torchnorm.training.algorithms.off_policy import Batch, Inputs, OffPolicy, OffPolicyConfig
from torchnorm.training.config import hyperparameter
from torchnorm.training.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class TD3Config(OffPolicyConfig):
    hidden_sizes: tuple[int, ...] = hyperparameter((400, 300), OPTIONS["hidden_sizes"])
    """The widths of the hidden layers of the actor and each critic."""
    learning_rate: float = hyperparameter(1e-3, options.positive)
    """Adam's step size."""
    exploration_noise: float = hyperparameter(0.1, options.at_least_zero)
    """The standard deviation of the noise on actions, as a share of half their range."""
    policy_delay: int = hyperparameter(2, options.count)
    """The actor and the target networks are updated once in this many steps of the critics."""
    target_noise: float = hyperparameter(0.2, options.at_least_zero)
    """The standard deviation of the noise on the target actor's actions."""
    target_noise_clip: float = hyperparameter(0.5, options.at_least_zero)
    """The noise on the target actor's actions is clipped to ± this."""


class TD3Algorithm(OffPolicy[TD3Agent, TD3Config]):
    NAME, CONFIG, AGENT = "td3", TD3Config, TD3Agent
    TARGETS = ("actor", "critic")
    NOISES = 1

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # A cycle may end on a step that leaves the actor alone.
        self._last_actor_loss = torch.full((), torch.nan, device=self.device)
        self._keep_in_place(self._last_actor_loss)

    def _explore(self, obs: Observation, noise: Tensor) -> Tensor:
        action = self.agent._quick_actor_output(obs).tanh()
        return (action + self.config.exploration_noise * noise).clamp(-1, 1)

    def _critic_loss(self, batch: Batch, noise: Tensor) -> Tensor:
        limit = self.config.target_noise_clip
        with torch.no_grad():
            action = call(self.targets["actor"], batch.next_obs.actor).tanh()
            action = (action + (self.config.target_noise * noise).clamp(-limit, limit)).clamp(-1, 1)
            future = self.targets["critic"](batch.next_obs.critic, action).amin(-1)
            wanted = torch.addcmul(batch.reward, batch.discount, future)
        values = self.agent.critic(batch.obs.critic, batch.action)
        return (values - wanted[:, None]).square().mean(0).sum()

    def _value_for_actor(self, values: Tensor) -> Tensor:
        return values[:, 0]

    def _actor_loss(self, obs: Inputs, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        action = call(self.agent.actor, obs.actor).tanh()
        loss = -self._action_value(obs, action).mean()
        return loss, loss

    def _moves_actor(self) -> bool:
        return self.counts["updates"] % self.config.policy_delay == 0

    def learn_from(self, batch: Batch, noise: Tensor, moves_actor: bool) -> dict[str, Tensor]:
        critic_loss = self._train_critic(batch, noise[0])
        if moves_actor:
            self._last_actor_loss.copy_(self._train_policy(batch.obs))
            self._move_targets()
        return {"losses/critic_loss": critic_loss, "losses/actor_loss": self._last_actor_loss}


class TD3(Trainer[TD3Agent, TD3Config]):
    """Trains a `TD3Agent` by TD3, with SB3's defaults and update rule, plus exploration noise."""

    ALGORITHM = TD3Algorithm
