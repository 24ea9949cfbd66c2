"""The agents of SAC and TQC, which act alike."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm import options as read
from torchnorm.agents._actions import LOG_ROOT_TWO_PI
from torchnorm.agents._base import STOCK
from torchnorm.agents._mlp import call
from torchnorm.agents._networks import OwnNetworks
from torchnorm.agents._off_policy import OffPolicyAgent, TwinCritic
from torchnorm.agents._policy import Policy, shared_options

# Release 1's pickles look for `TwinCritic` in this module.
__all__ = ["SACAgent", "SquashedGaussianAgent", "TQCAgent", "TwinCritic"]


class SquashedGaussianAgent(OffPolicyAgent):
    """The actor gives a Gaussian's means, then its log standard deviations."""

    def _gaussian(self, output: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = output.chunk(2, -1)
        limit = self._options["clip_mean"]
        return mean if limit is None else mean.clamp(-limit, limit), log_std

    def forward(self, obs: Any) -> Tensor:
        """The deterministic action for raw `obs`, one or a batch, as a tensor. Nothing learns."""
        return call(self._modules["actions"], self._gaussian(self.actor_output(obs))[0])

    def _scripted_forward(self, obs: Tensor) -> Tensor:
        mean = self._scripted_output(obs).chunk(2, -1)[0]
        return self.actions(mean.clamp(-self._script_limit, self._script_limit))

    forward.__wrapped__ = _scripted_forward  # type: ignore[attr-defined]

    def __prepare_scriptable__(self) -> Policy:
        limit = self._options["clip_mean"]
        self._script_limit = math.inf if limit is None else limit
        return super().__prepare_scriptable__()

    def squashed_sample(self, output: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Internal. An action between -1 and 1, differentiable, and its log-probability."""
        mean, log_std = self._gaussian(output)
        log_std = log_std.clamp(-20, 2)
        action = torch.addcmul(mean, noise, log_std.exp()).tanh()
        squash = (1 - action.square() + 1e-6).log()
        return action, (-0.5 * noise.square() - LOG_ROOT_TWO_PI - log_std - squash).sum(-1)

    def _sample_action(self, obs: Any) -> Tensor:
        output = self.actor_output(obs)
        noise = output.new_empty((*output.shape[:-1], self.actions.size)).normal_()
        return self.actions.to_bounds(self.squashed_sample(output, noise)[0])


def _gaussian_options(clip_mean: float | None, action_bounds: Any) -> dict[str, Any]:
    return {
        "clip_mean": None if clip_mean is None else float(clip_mean),
        "action_bounds": read.bounds("action_bounds", action_bounds),
    }


class SACAgent(SquashedGaussianAgent):
    """SAC's actor and two critics, with their normalizers, as one module that takes raw
    observations.

    An action is drawn from a Gaussian, squashed by tanh, and scaled to the bounds.

    Args:
        observation_space: The space of one observation: a Box, Discrete, MultiDiscrete or
            MultiBinary, or a Dict or Tuple of these. Images get a CNN.
        action_space: A Box.
        hidden_sizes: The widths of the actor's hidden layers.
        critic_sizes: The widths of a critic's hidden layers. By default as for the actor.
        activation: tanh, relu, elu, leaky_relu, gelu or silu, by name or as torch's class.
        clip_mean: A limit on the Gaussian's mean, which SB3's models with `use_sde` have.
        normalize_obs: Whether to normalize observations.
        normalize_reward: Whether to scale rewards in training.
        gamma: The discount of the return by which rewards are scaled.
        action_bounds: (low, high), for an action space without bounds or to narrow its own.
        actor_keys: The entries of a Dict observation that the actor sees. By default all.
        critic_keys: The entries that a critic sees. By default all.
        layout: Set by the importers, so that the agent orders and prepares the entries of an
            observation as the other library did. Leave it out.
        actor: Your own module from normalized observations to the actions' means, followed by their
            log standard deviations: shape (batch, 2 * actions).
        critic: Your own module from normalized observations, and actions between -1 and 1, to the
            values of both critics: shape (batch, 2).
        encoder: Your own module from normalized observations to shape (batch, features). The
            built-in actor and critic each get a copy as their first part.

    Attributes:
        obs_norm (ObsNorm | None): The observation normalizer. None if it is switched off, or if the
            observation has no Box.
        reward_norm (RewardNorm | None): The reward normalizer, or None if it is switched off.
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
        options |= _gaussian_options(clip_mean, action_bounds)
        super().__init__(observation_space, action_space, gamma, options)
        self._build(OwnNetworks(actor, critic, encoder), actor_outputs=2, critics=2)


class TQCAgent(SquashedGaussianAgent):
    """TQC's agent: SAC's actor, with critics that each give quantiles of the return.

    Args:
        observation_space: The space of one observation: a Box, Discrete, MultiDiscrete or
            MultiBinary, or a Dict or Tuple of these. Images get a CNN.
        action_space: A Box.
        hidden_sizes: The widths of the actor's hidden layers.
        critic_sizes: The widths of a critic's hidden layers. By default as for the actor.
        activation: tanh, relu, elu, leaky_relu, gelu or silu, by name or as torch's class.
        num_critics: How many critics there are.
        num_quantiles: How many quantiles each critic gives.
        clip_mean: A limit on the Gaussian's mean, which SB3's models with `use_sde` have.
        normalize_obs: Whether to normalize observations.
        normalize_reward: Whether to scale rewards in training.
        gamma: The discount of the return by which rewards are scaled.
        action_bounds: (low, high), for an action space without bounds or to narrow its own.
        actor_keys: The entries of a Dict observation that the actor sees. By default all.
        critic_keys: The entries that a critic sees. By default all.
        layout: Set by the importers, so that the agent orders and prepares the entries of an
            observation as the other library did. Leave it out.
        actor: Your own module from normalized observations to the actions' means, followed by their
            log standard deviations: shape (batch, 2 * actions).
        critic: Your own module from normalized observations, and actions between -1 and 1, to all
            quantiles, critic by critic: shape (batch, num_critics * num_quantiles).
        encoder: Your own module from normalized observations to shape (batch, features). The
            built-in actor and critic each get a copy as their first part.

    Attributes:
        obs_norm (ObsNorm | None): The observation normalizer. None if it is switched off, or if the
            observation has no Box.
        reward_norm (RewardNorm | None): The reward normalizer, or None if it is switched off.
    """

    _KIND = "tqc"

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        hidden_sizes: Sequence[int] = (256, 256),
        critic_sizes: Sequence[int] | None = None,
        num_critics: int = 2,
        num_quantiles: int = 25,
        activation: str | type[nn.Module] = "relu",
        clip_mean: float | None = None,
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
        options |= _gaussian_options(clip_mean, action_bounds)
        critics = options["num_critics"] = read.number("num_critics", num_critics, True, 1, 100)
        outputs = options["num_quantiles"] = read.number("num_quantiles", num_quantiles, True)
        super().__init__(observation_space, action_space, gamma, options)
        self._build(OwnNetworks(actor, critic, encoder), 2, critics, outputs)


STOCK["sac"] = SACAgent
STOCK["tqc"] = TQCAgent
