"""Hyperparameters. These classes are also the command line, and are saved with a run."""

import dataclasses
import math
import numbers
from typing import Any, Literal


@dataclasses.dataclass(frozen=True)
class Config:
    total_timesteps: int = 1_000_000
    """Environment steps of the whole run, over all environments. Schedules end here."""
    seed: int = 0
    """Decides the weights, the noise and every episode."""
    num_envs: int = 1
    """Environments per process."""
    learning_rate: float = 3e-4
    """Adam's step size."""
    gamma: float = 0.99
    """The discount."""
    normalize_obs: bool = True
    """Normalize observations by their running mean and spread."""
    normalize_reward: bool = True
    """Scale rewards by the spread of the discounted return."""
    checkpoint_every: int = 50_000
    """Steps between saves; 0 saves only at the start and the end."""
    eval_every: int = 0
    """Steps between evaluations on a separate environment; 0 for none."""
    eval_episodes: int = 5
    """Episodes per evaluation."""
    whole_history: bool = False
    """Keep every action, for exact resume where episodes affect later ones, as in Box2D."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field, getattr(self, field.name)))


@dataclasses.dataclass(frozen=True)
class PPOConfig(Config):
    hidden_sizes: tuple[int, ...] = (64, 64)
    """Hidden layers of the actor and the critic."""
    activation: str = "tanh"
    """tanh, relu, elu, leaky_relu, gelu or silu."""
    anneal_lr: bool = True
    """Let the learning rate fall linearly to 0."""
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
    """The weight of the value loss."""
    max_grad_norm: float = 0.5
    """The limit on the gradient's norm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_steps * self.num_envs < 2 * self.num_minibatches:
            raise ValueError(
                f"{self.num_steps * self.num_envs} steps per rollout leave fewer than 2 for each "
                f"of {self.num_minibatches} minibatches. Lower num_minibatches."
            )


@dataclasses.dataclass(frozen=True)
class SACConfig(Config):
    hidden_sizes: tuple[int, ...] = (256, 256)
    """Hidden layers of the actor and each critic."""
    activation: str = "relu"
    """tanh, relu, elu, leaky_relu, gelu or silu."""
    anneal_lr: bool = False
    """Let the learning rate fall linearly to 0."""
    buffer_size: int = 1_000_000
    """Transitions that replay holds."""
    learning_starts: int = 100
    """Random steps before the first gradient step."""
    batch_size: int = 256
    """Transitions per gradient step."""
    tau: float = 0.005
    """How far the target critics move towards the critics at each gradient step."""
    train_every: int | Literal["episode"] = 1
    """Train after this many steps of every environment, or after each episode."""
    gradient_steps: int | None = None
    """Gradient steps each time; None takes one per new transition."""
    save_replay: bool = True
    """Keep the replay buffer in the file. Without it a resumed run is not exact."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.buffer_size < self.num_envs:
            raise ValueError(f"buffer_size must be at least num_envs, got {self.buffer_size}")


_MAY_BE_ZERO = {"seed", "checkpoint_every", "eval_every", "learning_starts", "ent_coef", "vf_coef"}
_FRACTIONS = {"gamma", "gae_lambda", "tau"}
_WORDS = {"train_every": "episode", "gradient_steps": None}


def _checked(field: Any, value: Any) -> Any:
    """The value as a plain Python type, which a default `torch.load` accepts."""
    name, default = field.name, field.default
    if isinstance(default, tuple):
        return tuple(map(int, value))
    if isinstance(default, bool | str):
        return type(default)(value)
    if name in _WORDS and value == _WORDS[name]:
        return value
    whole = not isinstance(default, float)
    fits = isinstance(value, numbers.Real) and math.isfinite(value) and not (whole and value % 1)
    if name in _FRACTIONS:
        wanted, fits = "between 0 and 1", fits and 0 <= value <= 1
    else:
        wanted = "an integer" if whole else "a number"
        wanted += ", 0 or more" if name in _MAY_BE_ZERO else " above 0"
        fits = fits and (value >= 0 if name in _MAY_BE_ZERO else value > 0)
    if not fits:
        raise ValueError(f"{name} must be {wanted}, got {value!r}")
    return int(value) if whole else float(value)
