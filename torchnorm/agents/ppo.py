"""PPO's agent."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm.agents.actions import new_actions
from torchnorm.agents.base import Agent
from torchnorm.agents.networks import Network, OwnNetworks, call
from torchnorm.normalizers.inputs import Observation, as_tensor
from torchnorm.normalizers.value import ValueNorm
from torchnorm.options import GAMMA


class PPOAgent(Agent):
    """PPO's actor and critic, with their normalizers, as one module that takes raw observations.

    It also takes the arguments of every `Agent`.

    Args:
        action_space: A Box, Discrete or MultiDiscrete.
        action_mapping: How the actor's output becomes a Box action. `scale` maps -1..1 onto the
            bounds, `tanh` squashes the output first, and `clip` only clips it to the bounds.
        normalize_value: Whether the critic learns normalized returns.
        actor: Your own module from normalized observations to the actions' means, or to the logits
            of all choices: shape (batch, outputs).
        critic: Your own module from normalized observations to values: shape (batch, 1).
        init_std: The standard deviation with which a Box's actions are sampled at first.
        clip_actions: A limit on a Box's actions, on both sides, which does not scale them.
        clip_observations: A limit on raw observations, on both sides, as rl_games has.
        normalized_keys: The entries of a Dict observation that are normalized. By default all.

    Attributes:
        value_norm (ValueNorm | None): The normalizer of the critic's targets, or None.
    """

    _KIND = "ppo"

    def __init__(
        self,
        observation_space: object,
        action_space: object,
        *,
        hidden_sizes: Sequence[int] = (64, 64),
        critic_sizes: Sequence[int] | None = None,
        activation: str | type[nn.Module] = "tanh",
        action_mapping: str = "scale",
        normalize_obs: bool = True,
        normalize_reward: bool = True,
        normalize_value: bool = False,
        gamma: float = GAMMA,
        actor_keys: Sequence[Hashable] | None = None,
        critic_keys: Sequence[Hashable] | None = None,
        layout: Sequence[Mapping[str, Any]] | None = None,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        encoder: nn.Module | None = None,
        init_std: float = 1.0,
        clip_actions: float | None = None,
        clip_observations: float | None = None,
        normalized_keys: Sequence[Hashable] | None = None,
    ) -> None:
        super().__init__(locals())
        self.value_norm = ValueNorm() if self._options["normalize_value"] else None
        self.actions = new_actions(self._action_spec, self._options, init_std)
        own = OwnNetworks(actor, critic, encoder)
        self.actor = self._network(own, "actor", self._options["hidden_sizes"], self.actions.size)
        self._initialize(self.actor, own, last_gain=0.01)
        self.critic = self._network(own, "critic", self._options["critic_sizes"], 1)
        self._initialize(self.critic, own, last_gain=1.0)
        self._finish(own)

    @staticmethod
    def _initialize(network: nn.Module, own: OwnNetworks, last_gain: float) -> None:
        """Orthogonal weights for the built-in layers. The user's own keep theirs."""
        if not isinstance(network, Network):
            return
        for layer in (network if own.encoder is None else network.layers).modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and not layer.weight.is_meta:
                gain = last_gain if layer is network.layers[-1] else 2**0.5
                nn.init.orthogonal_(layer.weight, gain)
                nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, obs: Observation) -> Tensor:
        """The deterministic action for raw `obs`, one or a batch, as a tensor. Nothing learns."""
        actions: Any = self._modules["actions"]
        return call(actions, actions.mode(self._actor_output(obs)))

    def _scripted_forward(self, obs: Tensor) -> Tensor:
        return self.actions(self.actions.mode(self._scripted_output(obs)))

    forward.__wrapped__ = _scripted_forward  # type: ignore[attr-defined]

    def value(self, obs: Observation) -> Tensor:
        """The critic's estimate for raw `obs`, in the units of the scaled rewards."""
        output = self._run("critic", self._normalized(obs, self._critic_entries))[..., 0]
        return output if self.value_norm is None else self.value_norm.inverse(output)

    def log_prob(self, obs: Observation, action: object) -> Tensor:
        """The log-probability of `action`, as the environment takes it, for raw `obs`.

        For a Box it is a density in the environment's units, and ignores clipping at the bounds.
        """
        output = self._actor_output(obs)
        sample, stretch = self.actions.from_env(as_tensor(action, output.device))
        return self.actions.log_prob(output, sample) - stretch

    def entropy(self, obs: Observation) -> Tensor:
        """The policy's entropy for raw `obs`, in `log_prob`'s units, without clipping or tanh."""
        return self.actions.entropy(self._actor_output(obs)) + self.actions.log_scale()

    def _sample_action(self, obs: Observation) -> Tensor:
        output, actions = self._quick_actor_output(obs), self.actions
        return actions(actions.sample(output, actions.fill_noise(torch.empty_like(output))))
