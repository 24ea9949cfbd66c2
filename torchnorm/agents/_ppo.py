"""PPO's agent."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from torchnorm.agents._actions import CategoricalActions, GaussianActions
from torchnorm.agents._base import STOCK, Agent
from torchnorm.agents._mlp import activation_name, call, layer_sizes
from torchnorm.agents._networks import Network
from torchnorm.value import ValueNorm


class PPOAgent(Agent):
    """An actor and a critic, with their normalizers.

    Args:
        observation_space: Box, images, discrete spaces, or a Dict or Tuple that mixes them.
        action_space: Box, Discrete or MultiDiscrete.
        hidden_sizes: The actor's hidden layers.
        critic_sizes: The critic's; by default the same.
        activation: tanh, relu, elu, leaky_relu, gelu or silu.
        action_mapping: How Box actions get into their bounds: `scale` maps -1..1 onto them,
            `tanh` squashes first, and `clip` only cuts.
        normalize_obs: Whether there is an `obs_norm`; otherwise it is None.
        normalize_reward: The same for `reward_norm`.
        normalize_value: The same for `value_norm`.
        gamma: `reward_norm`'s discount.
    """

    _KIND = "ppo"

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        hidden_sizes: Sequence[int] = (64, 64),
        critic_sizes: Sequence[int] | None = None,
        activation: str | type[nn.Module] = "tanh",
        action_mapping: str = "scale",
        normalize_obs: bool = True,
        normalize_reward: bool = True,
        normalize_value: bool = False,
        gamma: float = 0.99,
    ) -> None:
        options: dict[str, Any] = {
            "hidden_sizes": layer_sizes(hidden_sizes),
            "critic_sizes": layer_sizes(hidden_sizes if critic_sizes is None else critic_sizes),
            "activation": activation_name(activation),
            "action_mapping": action_mapping,
            "normalize_obs": bool(normalize_obs),
            "normalize_reward": bool(normalize_reward),
            "normalize_value": bool(normalize_value),
        }
        super().__init__(observation_space, action_space, gamma, options)
        self.value_norm = ValueNorm() if normalize_value else None
        self.actions: GaussianActions | CategoricalActions
        if self._action_spec.kind == "Box":
            self.actions = GaussianActions(self._action_spec, action_mapping)
        elif self._action_spec.kind in ("Discrete", "MultiDiscrete"):
            self.actions = CategoricalActions(self._action_spec)
        else:
            raise TypeError(
                f"PPO takes Box, Discrete or MultiDiscrete actions, got {action_space}."
            )
        self.actor = self._network(options["hidden_sizes"], self.actions.size, last_gain=0.01)
        self.critic = self._network(options["critic_sizes"], 1, last_gain=1.0)
        self._seal()

    def _network(self, hidden: Sequence[int], outputs: int, last_gain: float) -> Network:
        normalized, activation = self.obs_norm is not None, self._options["activation"]
        network = Network(self._obs_spec, normalized, hidden, outputs, activation)
        for layer in network.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and not layer.weight.is_meta:
                gain = last_gain if layer is network.layers[-1] else 2**0.5
                nn.init.orthogonal_(layer.weight, gain)
                nn.init.zeros_(layer.get_parameter("bias"))
        return network

    def forward(self, obs: Any) -> Tensor:
        parts: dict[str, Any] = self._modules
        actions = parts["actions"]
        return call(actions, actions.mode(call(parts["actor"], self._normalized(obs))))

    def value(self, obs: Any) -> Tensor:
        """The critic's estimate for raw observations, in the units of the scaled rewards."""
        output: Tensor = self.critic(self._normalized(obs))[..., 0]
        return output if self.value_norm is None else self.value_norm.inverse(output)

    def _sample_action(self, obs: Any) -> Tensor:
        return self.actions(self.actions.sample(self.actor(self._normalized(obs))))


STOCK[PPOAgent._KIND] = PPOAgent
