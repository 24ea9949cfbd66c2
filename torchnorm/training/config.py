"""The hyperparameters of all algorithms. They are also the command line, and saved with a run."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from torchnorm import options
from torchnorm.agents.policy import OPTIONS

Self = TypeVar("Self", bound="Config")
T = TypeVar("T")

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
    "entropy_coef": "ent_coef",
    "value_loss_coef": "vf_coef",
    "num_mini_batches": "num_minibatches",
    "use_clipped_value_loss": "clip_vloss",
    "init_noise_std": "init_std",
    "actor_hidden_dims": "hidden_sizes",
    "critic_hidden_dims": "critic_sizes",
    "init_at_random_ep_len": "stagger_episodes",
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
_ARGUMENTS = ["env_fn", "env_kwargs", "eval_env_fn", "callbacks", "log_dir", "progress", "device"]
_ARGUMENTS += ["names"]


_RULE_BY_TYPE: dict[type, options.Rule] = {
    bool: options.flag,
    int: options.integer,
    float: options.number,
}


def hyperparameter(default: T, rule: options.Rule) -> T:
    """A field with its rule. One that has none may be any value of its default's type."""
    return dataclasses.field(default=default, metadata={"rule": rule})


@dataclasses.dataclass(frozen=True)
class Config:
    total_timesteps: int = hyperparameter(1_000_000, options.count)
    """The length of the whole run in steps, summed over all environments. Schedules end here."""
    seed: int = hyperparameter(0, options.count_or_zero)
    """Decides the first weights, the exploration noise and every episode's seed."""
    num_envs: int = hyperparameter(1, options.count)
    """Environments per process. If you give a batched environment, its own number is used."""
    vectorize: Literal["serial", "async", "native"] = hyperparameter(
        "serial", options.one_of("serial", "async", "native")
    )
    """How to step the environments: one after another (serial), each in its own process (async), or
    as gymnasium's batched version of the environment (native).
    """
    compile: bool = False
    """Act, record and learn through torch.compile, as CUDA graphs on a GPU."""
    tf32: bool = False
    """Let a GPU multiply matrices in TF32 while it learns, which is faster and less exact."""
    learning_rate: float = hyperparameter(3e-4, options.positive)
    """Adam's step size."""
    anneal_lr: bool = False
    """Let the learning rate fall linearly to 0."""
    gamma: float = hyperparameter(0.99, options.fraction)
    """The discount of future rewards."""
    bootstrap_terminated: bool | None = hyperparameter(None, options.flag)
    """Value the future after every end of an episode, as after a time-out. Use it where success
    ends an episode whose rewards are positive. By default it is on for ManiSkill alone.
    """
    stagger_episodes: bool = True
    """Start at random episode lengths, in a simulator that has episode_length_buf."""
    critic_sizes: tuple[int, ...] | None = hyperparameter(None, OPTIONS["critic_sizes"])
    """The widths of the critic's hidden layers. By default hidden_sizes."""
    normalize_obs: bool = True
    """Normalize observations by their running mean and standard deviation."""
    normalize_reward: bool = True
    """Divide rewards by the standard deviation of the discounted return."""
    obs_count_limit: float | None = hyperparameter(None, options.positive)
    """For a trained agent: let its observation statistics weigh as this many samples at most, so
    that they follow the new task.
    """
    actor_keys: tuple[str, ...] | None = hyperparameter(None, OPTIONS["actor_keys"])
    """The entries of a Dict observation that the actor sees; by default all."""
    critic_keys: tuple[str, ...] | None = hyperparameter(None, OPTIONS["critic_keys"])
    """The entries of a Dict observation that the critic sees; by default all."""
    checkpoint_every: int = hyperparameter(50_000, options.count_or_zero)
    """Steps between saves; 0 saves only at the start and the end. With over 100 environments, the
    default grows to 500 steps of each.
    """
    eval_every: int = hyperparameter(0, options.count_or_zero)
    """Steps between evaluations on a separate environment; 0 for none."""
    eval_episodes: int = hyperparameter(5, options.count)
    """Episodes per evaluation."""
    whole_history: bool = False
    """Save the actions of all episodes, not only the running one. Box2D and gymnasium's vector
    environments need this to resume exactly.
    """

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            rule = field.metadata.get("rule") or _RULE_BY_TYPE[type(field.default)]
            rule = options.or_none(rule) if field.default is None else rule
            object.__setattr__(self, field.name, rule(field.name, getattr(self, field.name)))

    @classmethod
    def from_options(cls: type[Self], given: Mapping[str, Any]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        for name in given:
            if name not in names:
                owner = cls.__name__.removesuffix("Config")
                raise options.unknown(owner, name, [*names, *_ARGUMENTS], ALIASES)
        return cls(**given)

    def check_sizes(self) -> None:
        """The checks that need `num_envs`, which is known only once a batch has been made."""
