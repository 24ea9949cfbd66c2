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

__all__ = ["SACAgent", "SquashedGaussianAgent", "TQCAgent", "TwinCritic"]  # pickles name the last


class SquashedGaussianAgent(OffPolicyAgent):
    """The actor gives a Gaussian's means, then its log standard deviations."""

    def _gaussian(self, output: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = output.chunk(2, -1)
        limit = self._options["clip_mean"]
        return mean if limit is None else mean.clamp(-limit, limit), log_std

    def forward(self, obs: Any) -> Tensor:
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


def _gaussian_options(given: dict[str, Any]) -> dict[str, Any]:
    limit = given["clip_mean"]
    return {
        **shared_options(given),
        "clip_mean": None if limit is None else float(limit),
        "action_bounds": read.bounds("action_bounds", given["action_bounds"]),
    }


class SACAgent(SquashedGaussianAgent):
    """A squashed Gaussian actor and two critics.

    Args:
        observation_space: Box, images, discrete spaces, or a Dict or Tuple that mixes them.
        action_space: A Box.
        hidden_sizes: The actor's hidden layers.
        critic_sizes: Each critic's; by default the same.
        activation: tanh, relu, elu, leaky_relu, gelu or silu.
        clip_mean: A limit on the Gaussian's mean, as SB3's models with `use_sde` have.
        normalize_obs: Whether there is an `obs_norm`; otherwise it is None.
        normalize_reward: The same for `reward_norm`.
        gamma: `reward_norm`'s discount.
        action_bounds: (low, high) for a space without bounds, or to narrow its own.
        actor_keys: The entries of a Dict that the actor sees; by default all.
        critic_keys: The same for the critics.
        layout: Set by importers: the order and manner in which the source read observations.
        actor: Your module from normalized observations to the means, followed by the log
            standard deviations: shape (batch, 2 * actions).
        critic: Your module from normalized observations and actions between -1 and 1 to both
            critics' values: shape (batch, 2).
        encoder: Your module from normalized observations to (batch, features). The stock actor
            and critic each get a copy.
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
        options = _gaussian_options(locals())
        super().__init__(observation_space, action_space, gamma, options)
        self._build(OwnNetworks(actor, critic, encoder), actor_outputs=2, critics=2)


class TQCAgent(SquashedGaussianAgent):
    """SAC's actor, with critics that each give quantiles of the return.

    Args:
        num_critics: How many critics there are.
        num_quantiles: How many quantiles each gives. A `critic=` of your own gives them critic
            by critic: shape (batch, num_critics * num_quantiles). The rest is as for `SACAgent`.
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
        options = _gaussian_options(locals())
        critics = options["num_critics"] = read.number("num_critics", num_critics, True, 1, 100)
        outputs = options["num_quantiles"] = read.number("num_quantiles", num_quantiles, True)
        super().__init__(observation_space, action_space, gamma, options)
        self._build(OwnNetworks(actor, critic, encoder), 2, critics, outputs)


STOCK[SACAgent._KIND] = SACAgent
STOCK[TQCAgent._KIND] = TQCAgent
