"""The agents of SAC, TQC and TD3, which have bounded actions, and critics of an action."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm.agents.actions import LOG_ROOT_TWO_PI, BoxActions
from torchnorm.agents.base import Agent
from torchnorm.agents.networks import OwnNetworks, call, mlp, require_output
from torchnorm.agents.policy import ActorCritic
from torchnorm.fusing.chain import Chain
from torchnorm.fusing.layers import through_child
from torchnorm.kernels.program import Op
from torchnorm.normalizers.inputs import Observation
from torchnorm.options import GAMMA
from torchnorm.spaces import Spec

SAMPLING_NOISE = 0.1  # of `act(deterministic=False)`; the trainer has its own


class TwinCritic(nn.Module):
    """Several Q functions of a normalized observation and an action between -1 and 1."""

    def __init__(self, encoder: nn.Module, heads: list[nn.Sequential]) -> None:
        super().__init__()
        self.encoder, self.heads = encoder, nn.ModuleList(heads)

    def forward(self, observation: Observation, action: Tensor) -> Tensor:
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
            encoder, width = self._new_encoder(own, self._critic_spec)
            shape = width + size, options["critic_sizes"], outputs, options["activation"]
            self.critic: nn.Module = TwinCritic(encoder, [mlp(*shape) for _ in range(critics)])
        else:
            self.critic = own.critic
            require_output("critic", own.critic, self._critic_spec, critics * outputs, size)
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


class SquashedGaussianAgent(OffPolicyAgent):
    """The actor gives a Gaussian's means, then its log standard deviations."""

    def _gaussian(self, output: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = output.chunk(2, -1)
        limit = self._options["clip_mean"]
        return mean if limit is None else mean.clamp(-limit, limit), log_std

    def forward(self, obs: Observation) -> Tensor:
        """The deterministic action for raw `obs`, one or a batch, as a tensor. Nothing learns."""
        return call(self._modules["actions"], self._gaussian(self._actor_output(obs))[0])

    def _extend_chain(self, chain: Chain) -> Chain:
        size, limit = self.actions.size, self._options["clip_mean"]
        mean = self._chain_to("actor", chain).expecting((2 * size,)).reshaped((size,))
        if limit is not None:
            mean = mean.combined(Op.AT_LEAST, -limit).combined(Op.AT_MOST, limit)
        return through_child(self, "actions", mean)

    def _scripted_forward(self, obs: Tensor) -> Tensor:
        mean = self._scripted_output(obs).chunk(2, -1)[0]
        return self.actions(mean.clamp(-self._script_limit, self._script_limit))

    forward.__wrapped__ = _scripted_forward  # type: ignore[attr-defined]

    def __prepare_scriptable__(self) -> ActorCritic:
        limit = self._options["clip_mean"]
        self._script_limit = math.inf if limit is None else limit
        return super().__prepare_scriptable__()

    def _squashed_sample(self, output: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """An action between -1 and 1, differentiable, and its log-probability."""
        mean, log_std = self._gaussian(output)
        log_std = log_std.clamp(-20, 2)
        action = torch.addcmul(mean, noise, log_std.exp()).tanh()
        squash = (1 - action.square() + 1e-6).log()
        return action, (-0.5 * noise.square() - LOG_ROOT_TWO_PI - log_std - squash).sum(-1)

    def _sample_action(self, obs: Observation) -> Tensor:
        output = self._quick_actor_output(obs)
        noise = output.new_empty((*output.shape[:-1], self.actions.size)).normal_()
        return self.actions.to_bounds(self._squashed_sample(output, noise)[0])


class SACAgent(SquashedGaussianAgent):
    """SAC's actor and two critics, with their normalizers, as one module that takes raw
    observations.

    An action is drawn from a Gaussian, squashed by tanh, and scaled to the bounds.

    It also takes the arguments of every `Agent`.

    Args:
        action_space: A Box.
        clip_mean: A limit on the Gaussian's mean, which SB3's models with `use_sde` have.
        action_bounds: (low, high), for an action space without bounds or to narrow its own.
        actor: Your own module from normalized observations to the actions' means, followed by their
            log standard deviations: shape (batch, 2 * actions).
        critic: Your own module from normalized observations, and actions between -1 and 1, to the
            values of both critics: shape (batch, 2).
    """

    _KIND = "sac"

    def __init__(
        self,
        observation_space: object,
        action_space: object,
        *,
        hidden_sizes: Sequence[int] = (256, 256),
        critic_sizes: Sequence[int] | None = None,
        activation: str | type[nn.Module] = "relu",
        clip_mean: float | None = None,
        normalize_obs: bool = True,
        normalize_reward: bool = True,
        gamma: float = GAMMA,
        action_bounds: tuple[Any, Any] | None = None,
        actor_keys: Sequence[Hashable] | None = None,
        critic_keys: Sequence[Hashable] | None = None,
        layout: Sequence[Mapping[str, Any]] | None = None,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        encoder: nn.Module | None = None,
    ) -> None:
        super().__init__(locals())
        self._build(OwnNetworks(actor, critic, encoder), actor_outputs=2, critics=2)


class TQCAgent(SquashedGaussianAgent):
    """TQC's agent: SAC's actor, with critics that each give quantiles of the return.

    It also takes the arguments of every `Agent`.

    Args:
        action_space: A Box.
        num_critics: How many critics there are.
        num_quantiles: How many quantiles each critic gives.
        clip_mean: A limit on the Gaussian's mean, which SB3's models with `use_sde` have.
        action_bounds: (low, high), for an action space without bounds or to narrow its own.
        actor: Your own module from normalized observations to the actions' means, followed by their
            log standard deviations: shape (batch, 2 * actions).
        critic: Your own module from normalized observations, and actions between -1 and 1, to all
            quantiles, critic by critic: shape (batch, num_critics * num_quantiles).
    """

    _KIND = "tqc"

    def __init__(
        self,
        observation_space: object,
        action_space: object,
        *,
        hidden_sizes: Sequence[int] = (256, 256),
        critic_sizes: Sequence[int] | None = None,
        num_critics: int = 2,
        num_quantiles: int = 25,
        activation: str | type[nn.Module] = "relu",
        clip_mean: float | None = None,
        normalize_obs: bool = True,
        normalize_reward: bool = True,
        gamma: float = GAMMA,
        action_bounds: tuple[Any, Any] | None = None,
        actor_keys: Sequence[Hashable] | None = None,
        critic_keys: Sequence[Hashable] | None = None,
        layout: Sequence[Mapping[str, Any]] | None = None,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        encoder: nn.Module | None = None,
    ) -> None:
        super().__init__(locals())
        critics, outputs = self._options["num_critics"], self._options["num_quantiles"]
        self._build(OwnNetworks(actor, critic, encoder), 2, critics, outputs)


class TD3Agent(OffPolicyAgent):
    """TD3's deterministic actor and two critics, with their normalizers, as one module.

    It also takes the arguments of every `Agent`.

    Args:
        action_space: A Box.
        action_bounds: (low, high), for an action space without bounds or to narrow its own.
        actor: Your own module from normalized observations to shape (batch, actions). The agent
            applies tanh to its output.
        critic: Your own module from normalized observations, and actions between -1 and 1, to the
            values of both critics: shape (batch, 2).
    """

    _KIND = "td3"

    def __init__(
        self,
        observation_space: object,
        action_space: object,
        *,
        hidden_sizes: Sequence[int] = (400, 300),
        critic_sizes: Sequence[int] | None = None,
        activation: str | type[nn.Module] = "relu",
        normalize_obs: bool = True,
        normalize_reward: bool = True,
        gamma: float = GAMMA,
        action_bounds: tuple[Any, Any] | None = None,
        actor_keys: Sequence[Hashable] | None = None,
        critic_keys: Sequence[Hashable] | None = None,
        layout: Sequence[Mapping[str, Any]] | None = None,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        encoder: nn.Module | None = None,
    ) -> None:
        super().__init__(locals())
        self._build(OwnNetworks(actor, critic, encoder), actor_outputs=1, critics=2)

    def forward(self, obs: Observation) -> Tensor:
        """The deterministic action for raw `obs`, one or a batch, as a tensor. Nothing learns."""
        return call(self._modules["actions"], self._actor_output(obs))

    def _scripted_forward(self, obs: Tensor) -> Tensor:
        return self.actions(self._scripted_output(obs))

    forward.__wrapped__ = _scripted_forward  # type: ignore[attr-defined]

    def _sample_action(self, obs: Observation) -> Tensor:
        unit = self._quick_actor_output(obs).tanh()
        return self.actions.to_bounds(unit + SAMPLING_NOISE * torch.randn_like(unit))
