"""Soft actor-critic."""

import dataclasses
import math
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from torchnorm import options
from torchnorm.agents import SACAgent
from torchnorm.agents.networks import call
from torchnorm.agents.off_policy import SquashedGaussianAgent
from torchnorm.normalizers.inputs import Observation
from torchnorm.training.algorithms.off_policy import Batch, Inputs, OffPolicy, OffPolicyConfig
from torchnorm.training.config import hyperparameter
from torchnorm.training.trainer import Trainer

GENTLE_TEMPERATURE = 0.01  # at 1, the entropy bonus would undo a trained policy


@dataclasses.dataclass(frozen=True)
class SACConfig(OffPolicyConfig):
    ent_coef: float | Literal["auto"] = hyperparameter(
        "auto", options.or_word("auto", options.at_least_zero)
    )
    """The temperature: the weight of the entropy bonus. auto learns it, starting from 1, or
    from 0.01 in a gentle start.
    """
    target_entropy: float | Literal["auto"] = hyperparameter(
        "auto", options.or_word("auto", options.number)
    )
    """The entropy that a learned temperature aims for. auto is minus the size of an action."""


AgentT = TypeVar("AgentT", bound=SquashedGaussianAgent)
ConfigT = TypeVar("ConfigT", bound=SACConfig)


class SoftActorCritic(OffPolicy[AgentT, ConfigT]):
    """What TQC shares with SAC."""

    NOISES = 2

    def _policy_parameters(self) -> list[Tensor]:
        is_learned = self.config.ent_coef == "auto"
        alpha = 1.0 if is_learned else float(self.config.ent_coef)
        start = math.log(alpha) if alpha else -math.inf
        self.log_alpha = torch.full((), start, device=self.device, requires_grad=is_learned)
        self._keep_in_place(self.log_alpha)
        return [*super()._policy_parameters(), self.log_alpha]

    def _start_gently(self, found: dict[str, Any]) -> None:
        super()._start_gently(found)
        if self.log_alpha.requires_grad:
            self.log_alpha.detach().fill_(found.get("log_alpha", math.log(GENTLE_TEMPERATURE)))

    def _explore(self, obs: Observation, noise: Tensor) -> Tensor:
        return self.agent._squashed_sample(self.agent._quick_actor_output(obs), noise)[0]

    def _draw(self, obs: Inputs, noise: Tensor) -> tuple[Tensor, Tensor]:
        return self.agent._squashed_sample(call(self.agent.actor, obs.actor), noise)

    def _critic_loss(self, batch: Batch, noise: Tensor) -> Tensor:
        with torch.no_grad():
            action, log_prob = self._draw(batch.next_obs, noise)
            future = self._pessimistic(self.targets["critic"](batch.next_obs.critic, action))
            future = future - self.log_alpha.exp() * log_prob[:, None]
            wanted = torch.addcmul(batch.reward[:, None], batch.discount[:, None], future)
        return self._regression_loss(self.agent.critic(batch.obs.critic, batch.action), wanted)

    def _pessimistic(self, values: Tensor) -> Tensor:
        """The target critics' estimates without the highest, which tend to be too high."""
        return values.amin(-1, keepdim=True)

    def _regression_loss(self, values: Tensor, wanted: Tensor) -> Tensor:
        return (values - wanted).square().mean()

    def _value_for_actor(self, values: Tensor) -> Tensor:
        return values.min(-1).values

    def _actor_loss(self, obs: Inputs, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        assert noise is not None
        action, log_prob = self._draw(obs, noise)
        value = self._action_value(obs, action)
        loss = (self.log_alpha.detach().exp() * log_prob - value).mean()
        if not self.log_alpha.requires_grad:
            return loss, loss
        wanted = self.config.target_entropy
        wanted = -self.agent.actions.size if wanted == "auto" else wanted
        # The log temperature, not the temperature itself, whose loss has made runs diverge.
        return loss - self.log_alpha * (log_prob.detach().mean() + wanted), loss

    def learn_from(self, batch: Batch, noise: Tensor, moves_actor: bool) -> dict[str, Tensor]:
        critic_loss = self._train_critic(batch, noise[1])
        actor_loss = self._train_policy(batch.obs, noise[0])
        self._move_targets()
        return {
            "losses/critic_loss": critic_loss,
            "losses/actor_loss": actor_loss,
            "charts/alpha": self.log_alpha.detach().exp(),
        }

    def state_dict(self) -> dict[str, object]:
        return {**super().state_dict(), "log_alpha": self.log_alpha.detach()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.log_alpha.detach().copy_(state["log_alpha"])


class SACAlgorithm(SoftActorCritic[SACAgent, SACConfig]):
    NAME, CONFIG, AGENT = "sac", SACConfig, SACAgent


class SAC(Trainer[SACAgent, SACConfig]):
    """Trains a `SACAgent` by soft actor-critic, with SB3's defaults and update rule."""

    ALGORITHM = SACAlgorithm
