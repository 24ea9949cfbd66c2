"""PPO's hyperparameters."""

import dataclasses
from typing import Literal

from torchnorm.training._hyperparameters import Config


@dataclasses.dataclass(frozen=True)
class PPOConfig(Config):
    hidden_sizes: tuple[int, ...] = (64, 64)
    """Hidden layers of the actor and the critic."""
    activation: str = "tanh"
    """tanh, relu, elu, leaky_relu, gelu or silu."""
    action_mapping: Literal["scale", "clip", "tanh"] | None = None
    """How Box actions get into their bounds. By default scale, which maps -1..1 onto them."""
    anneal_lr: bool = True
    """Let the learning rate fall linearly to 0."""
    adaptive_kl: float | None = None
    """In place of annealing, steer the learning rate towards this KL divergence, as in rsl_rl."""
    target_kl: float | None = None
    """End an update early once the KL divergence passes 1.5 times this, as in SB3."""
    normalize_value: bool = False
    """Train the critic on normalized returns."""
    num_steps: int = 2048
    """Steps per environment between updates. A last, unfinished rollout is saved, not learned."""
    num_minibatches: int = 32
    """Gradient steps per pass over a rollout."""
    update_epochs: int = 10
    """Passes over each rollout."""
    gae_lambda: float = 0.95
    """The advantage estimate's decay."""
    clip_coef: float = 0.2
    """How far the probability ratio may move."""
    clip_vloss: bool = False
    """Clip the value's change as well, as CleanRL does. It makes CartPole unreliable."""
    ent_coef: float = 0.0
    """The weight of the entropy bonus."""
    vf_coef: float = 0.5
    """The weight of the value loss, which is half the squared error."""
    max_grad_norm: float = 0.5
    """The limit on the gradient's norm."""

    def check_sizes(self) -> None:
        if self.num_steps * self.num_envs < 2 * self.num_minibatches:
            raise ValueError(
                f"{self.num_steps * self.num_envs} steps per rollout leave fewer than 2 for each "
                f"of {self.num_minibatches} minibatches. Lower num_minibatches."
            )
