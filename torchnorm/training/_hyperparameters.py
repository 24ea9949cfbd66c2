"""The hyperparameters of all algorithms. They are also the command line, and saved with a run."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from torchnorm import options
from torchnorm.agents._actions import BOX_MAPPINGS
from torchnorm.agents._mlp import activation_name

Self = TypeVar("Self", bound="Config")

# What SB3, CleanRL and rsl_rl call them.
ALIASES = {
    "n_envs": "num_envs",
    "n_steps": "num_steps",
    "num_steps_per_env": "num_steps",
    "n_epochs": "update_epochs",
    "num_learning_epochs": "update_epochs",
    "batch_size": "num_minibatches",
    "minibatch_size": "num_minibatches",
    "clip_range": "clip_coef",
    "clip_param": "clip_coef",
    "clip_range_vf": "clip_vloss",
    "desired_kl": "adaptive_kl",
    "lam": "gae_lambda",
    "lr": "learning_rate",
    "policy_lr": "learning_rate",
    "q_lr": "learning_rate",
    "net_arch": "hidden_sizes",
    "policy_kwargs": "hidden_sizes",
    "activation_fn": "activation",
    "norm_obs": "normalize_obs",
    "norm_reward": "normalize_reward",
    "train_freq": "train_every",
    "eval_freq": "eval_every",
    "n_eval_episodes": "eval_episodes",
    "save_freq": "checkpoint_every",
    "alpha": "ent_coef",
    "autotune": "ent_coef",
    "n_critics": "num_critics",
    "n_quantiles": "num_quantiles",
    "top_quantiles_to_drop_per_net": "dropped_quantiles",
    "action_noise": "exploration_noise",
    "policy_frequency": "policy_delay",
    "target_policy_noise": "target_noise",
    "policy_noise": "target_noise",
    "noise_clip": "target_noise_clip",
    "tensorboard_log": "log_dir",
    "verbose": "progress",
    "progress_bar": "progress",
    "callback": "callbacks",
    "env": "env_fn",
}
_ARGUMENTS = ("env_fn", "env_kwargs", "eval_env_fn", "callbacks", "log_dir", "progress", "device")


@dataclasses.dataclass(frozen=True)
class Config:
    total_timesteps: int = 1_000_000
    """The length of the whole run in steps, summed over all environments. Schedules end here."""
    seed: int = 0
    """Decides the first weights, the exploration noise and every episode's seed."""
    num_envs: int = 1
    """Environments per process. If you give a batched environment, its own number is used."""
    vectorize: Literal["serial", "async", "native"] = "serial"
    """How to step the environments: one after another (serial), each in its own process (async), or
    as gymnasium's batched version of the environment (native).
    """
    compile: bool = False
    """Act and compute gradients through torch.compile, with CUDA graphs on a GPU."""
    learning_rate: float = 3e-4
    """Adam's step size."""
    gamma: float = 0.99
    """The discount of future rewards."""
    normalize_obs: bool = True
    """Normalize observations by their running mean and standard deviation."""
    normalize_reward: bool = True
    """Divide rewards by the standard deviation of the discounted return."""
    actor_keys: tuple[str, ...] | None = None
    """The entries of a Dict observation that the actor sees; by default all."""
    critic_keys: tuple[str, ...] | None = None
    """The entries of a Dict observation that the critic sees; by default all."""
    checkpoint_every: int = 50_000
    """Steps between saves; 0 saves only at the start and the end."""
    eval_every: int = 0
    """Steps between evaluations on a separate environment; 0 for none."""
    eval_episodes: int = 5
    """Episodes per evaluation."""
    whole_history: bool = False
    """Save the actions of all episodes, not only the running one. Box2D and gymnasium's vector
    environments need this to resume exactly.
    """

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field, getattr(self, field.name)))

    @classmethod
    def from_options(cls: type[Self], given: dict[str, Any]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        for name in given:
            if name not in names:
                owner = cls.__name__.removesuffix("Config")
                raise options.unknown(owner, name, [*names, *_ARGUMENTS], ALIASES)
        return cls(**given)

    def check_sizes(self) -> None:
        """The checks that need `num_envs`, which is known only once a batch has been made."""


_fraction = functools.partial(options.number, low=0, high=1)
_at_least_zero = functools.partial(options.number, low=0)
_count = functools.partial(options.number, whole=True)
_count_or_zero = functools.partial(options.number, whole=True, low=0)
_RULES: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("gamma", "gae_lambda", "tau"), _fraction),
    **dict.fromkeys(("seed", "checkpoint_every", "eval_every", "learning_starts"), _count_or_zero),
    **dict.fromkeys(("dropped_quantiles", "refill_steps"), _count_or_zero),
    **dict.fromkeys(("ent_coef", "vf_coef", "exploration_noise"), _at_least_zero),
    **dict.fromkeys(("target_noise", "target_noise_clip"), _at_least_zero),
    **dict.fromkeys(("target_kl", "adaptive_kl"), options.number),
    **dict.fromkeys(("actor_keys", "critic_keys"), options.keys),
    "gradient_steps": _count,
    "target_entropy": functools.partial(options.number, low=-math.inf),
    "hidden_sizes": options.layer_sizes,
    "action_bounds": options.bounds,
    "activation": lambda _, value: activation_name(value),
    "action_mapping": functools.partial(options.choice, choices=BOX_MAPPINGS),
    "vectorize": functools.partial(options.choice, choices=("serial", "async", "native")),
}
_RULES_BY_TYPE: dict[type, Any] = {bool: options.flag, int: _count, float: options.number}


def _checked(field: Any, value: Any) -> Any:
    """The value as a plain Python type, which a default `torch.load` accepts."""
    name, default = field.name, field.default
    if value is None and default is None:
        return None
    is_word = isinstance(value, str) and value == ("episode" if name == "train_every" else default)
    return (
        str(value) if is_word else (_RULES.get(name) or _RULES_BY_TYPE[type(default)])(name, value)
    )
