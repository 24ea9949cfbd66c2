"""PPO's hyperparameters."""

import dataclasses
from typing import Literal

from torchnorm.training._hyperparameters import Config


@dataclasses.dataclass(frozen=True)
class PPOConfig(Config):
    hidden_sizes: tuple[int, ...] = (64, 64)
    """The widths of the hidden layers of the actor and the critic."""
    activation: str = "tanh"
    """The hidden layers' activation: tanh, relu, elu, leaky_relu, gelu or silu."""
    action_mapping: Literal["scale", "clip", "tanh"] | None = None
    """How the actor's output becomes a Box action: scale (the default) maps -1..1 onto the bounds,
    tanh squashes it first, and clip only clips it.
    """
    anneal_lr: bool = True
    """Let the learning rate fall linearly to 0."""
    adaptive_kl: float | None = None
    """In place of annealing, steer the learning rate towards this KL divergence, as in rsl_rl."""
    target_kl: float | None = None
    """End an update early once the KL divergence passes 1.5 times this, as in SB3."""
    normalize_value: bool = False
    """Train the critic on normalized returns."""
    num_steps: int = 2048
    """Steps per environment in a rollout, after which the agent is updated."""
    num_minibatches: int = 32
    """Gradient steps per pass over a rollout."""
    update_epochs: int = 10
    """Passes over each rollout."""
    gae_lambda: float = 0.95
    """The lambda of generalized advantage estimation: 0 trusts the critic, 1 the rewards."""
    clip_coef: float = 0.2
    """The objective clips the ratio of new to old action probability to 1 ± this."""
    clip_vloss: bool = False
    """Also clip the value's change to clip_coef, as CleanRL does. It makes CartPole unreliable."""
    ent_coef: float = 0.0
    """The weight of the entropy bonus."""
    vf_coef: float = 0.5
    """The weight of the value loss, which is half the squared error."""
    max_grad_norm: float = 0.5
    """A gradient with a larger norm is scaled down to this one."""

    def check_sizes(self) -> None:
        if self.num_steps * self.num_envs < 2 * self.num_minibatches:
            raise ValueError(
                f"{self.num_steps * self.num_envs} steps per rollout leave fewer than 2 for each "
                f"of {self.num_minibatches} minibatches. Lower num_minibatches."
            )
