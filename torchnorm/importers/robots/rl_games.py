"""The checkpoints of rl_games."""

import math

from torchnorm import files
from torchnorm.agents import PPOAgent
from torchnorm.features import Names
from torchnorm.importers.robots import building
from torchnorm.importers.robots.building import Mlp, Sizes
from torchnorm.importers.robots.runs import Config, GivenConfig, opened_run
from torchnorm.importers.weights import hidden_sizes

_ACTIVATIONS = {
    **{name: name for name in ("relu", "tanh", "sigmoid", "elu", "selu", "gelu", "softplus")},
    "swish": "silu",
}
_NETWORK = "model.a2c_network"


def agent_from_rl_games(
    path: files.FilePath,
    config: GivenConfig = None,
    *,
    group_sizes: Sizes | None = None,
    names: Names | None = None,
) -> PPOAgent:
    """Import a feed-forward policy of rl_games as an agent that gives its player's mean actions.

    Its observation is a dict of the groups in `env.obs_groups`, by default `policy`. It clips
    observations and actions as Isaac Lab's wrapper does. No code in the files is run.

    Args:
        path: A checkpoint, such as `nn/ant.pth`.
        config: The run's config, as a file or a dict. By default its `params/agent.yaml`.
        group_sizes: The number of features of each group, if the policy takes several.
        names: The names of features and actions, as `torchnorm.names_of` gives them.
    """
    with opened_run("rl_games", path, config) as run:
        settings, weights = run.config, run.weights("model")
        _require_gaussian_mlp(settings)
        norm = run.normalizer("model.running_mean_std")
        run.require_normalizer("params.config.normalize_input", norm)
        groups = settings.texts("params.env.obs_groups.obs") or ("policy",)
        trunk = weights.take_layers(f"{_NETWORK}.actor_mlp")
        own_trunk = weights.take_layers(f"{_NETWORK}.critic_mlp") or trunk
        actor = Mlp(groups, trunk + weights.take_layers(f"{_NETWORK}.mu"), norm)
        critic = Mlp(groups, own_trunk + weights.take_layers(f"{_NETWORK}.value"), norm)
        log_std = weights.take(f"{_NETWORK}.sigma")
        weights.require_all_used()
        settings.require_sizes("params.network.mlp.units", hidden_sizes(actor.layers), actor.inputs)

        limit = settings.limit("params.env.clip_actions")
        if settings.get("params.config.clip_actions", True):  # to -1..1, and then onto the bounds
            if not limit:
                raise settings.refusal("params.env.clip_actions", "the largest action from there")
            actor, log_std = building.scaled_output(actor, limit), log_std + math.log(limit)
        scale = settings.limit("params.config.reward_shaper.scale_value")
        critic = building.in_raw_values(critic, run.normalizer("model.value_mean_std"), scale)
        return building.build_agent(
            actor,
            critic,
            log_std,
            building.group_sizes(actor, critic, group_sizes, names),
            names,
            activation=_ACTIVATIONS[settings.choice("params.network.mlp.activation", _ACTIVATIONS)],
            clip_actions=limit,
            clip_observations=settings.limit("params.env.clip_observations"),
        )


def _require_gaussian_mlp(settings: Config) -> None:
    settings.choice("params.model.name", ["continuous_a2c_logstd"])
    settings.choice("params.network.name", ["actor_critic"])
    settings.choice("params.network.mlp.d2rl", [False], False)
    settings.choice("params.network.space.continuous.fixed_sigma", [True], True)
    spread = "params.network.space.continuous"
    settings.choice(f"{spread}.sigma_parametrization", ["exp"], "exp")
    for key in ("min_sigma", "max_sigma", "logstd_bounds"):
        if settings.get(f"{spread}.{key}"):
            raise settings.refusal(f"{spread}.{key}", "only a standard deviation without limits")
    for key in ("space.continuous.mu", "space.continuous.sigma", "value"):
        settings.choice(f"params.network.{key}_activation", ["None"], "None")
