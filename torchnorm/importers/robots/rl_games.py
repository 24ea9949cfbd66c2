"""The checkpoints of rl_games."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchnorm import files
from torchnorm.agents import PPOAgent, RecurrentAgent
from torchnorm.features import Names
from torchnorm.importers.robots import building
from torchnorm.importers.robots.building import Mlp, Sizes
from torchnorm.importers.robots.runs import Config, GivenConfig, one_activation, opened_run
from torchnorm.importers.weights import Cell, Layer, Recurrent, Weights, hidden_sizes

_ACTIVATIONS = {
    **{name: name for name in ("relu", "tanh", "sigmoid", "elu", "selu", "gelu", "softplus")},
    "swish": "silu",
}
_NETWORK, _PLAYER_CLIPS = "model.a2c_network", "params.config.clip_actions"


class _Limits(NamedTuple):
    """What the player and the simulator's wrapper do around the network."""

    scale: float  # of the network's output
    actions: float | None
    observations: float | None


def agent_from_rl_games(
    path: files.FilePath,
    config: GivenConfig = None,
    *,
    activation: str | None = None,
    group_sizes: Sizes | None = None,
    names: Names | None = None,
) -> PPOAgent | RecurrentAgent:
    """Import a policy of rl_games as an agent that gives its player's mean actions.

    Its observation is a dict of the groups in `env.obs_groups`, by default `policy`. It clips
    observations and actions as Isaac Lab or (Omni)IsaacGymEnvs does. No code in the files is run.

    Args:
        path: A checkpoint, such as `nn/ant.pth`.
        config: The run's config, as a file or a dict. By default its `params/agent.yaml`, or
            Hydra's `config.yaml`.
        activation: Must be the config's, if it is given.
        group_sizes: The number of features of each group, if the policy takes several.
        names: The names of features and actions, as `torchnorm.names_of` gives them.
    """
    with opened_run("rl_games", path, config) as run:
        weights = run.weights("model")
        run.require_config()
        whole = run.config  # Hydra's has rl_games' own settings under `train`
        settings = run.config = Config(whole.get("train")) if whole.get("train.params") else whole
        cells = weights.take_cells(f"{_NETWORK}.rnn.rnn") or weights.take_cells(
            f"{_NETWORK}.a_rnn.rnn"
        )
        _require_gaussian_mlp(settings, is_recurrent=bool(cells))
        # Older versions keep the statistics beside the model.
        norm = run.normalizer("model.running_mean_std", "running_mean_std")
        run.require_normalizer("params.config.normalize_input", norm)
        groups = settings.texts("params.env.obs_groups.obs") or ("policy",)
        trunk, head = (weights.take_layers(f"{_NETWORK}.{name}") for name in ("actor_mlp", "mu"))
        stated = settings.activation("params.network.mlp.activation", _ACTIVATIONS)
        limits = _limits_of_lab(settings) if whole is settings else _limits_of_gym(whole, settings)
        chosen = {
            "activation": _ACTIVATIONS[one_activation([stated], activation, _ACTIVATIONS)],
            "clip_actions": limits.actions,
            "clip_observations": limits.observations,
        }
        head = [Layer(weight * limits.scale, bias * limits.scale) for weight, bias in head]
        if cells:
            network, log_std, options = _recurrent(settings, weights, trunk, cells, head)
            first = Mlp(groups, [network.first_layer], norm)
            sizes = building.group_sizes(first, first, group_sizes, names)
            log_std = log_std + math.log(limits.scale)
            return building.build_recurrent_agent(
                network, first, log_std, sizes, names, **chosen, **options
            )

        own_trunk = weights.take_layers(f"{_NETWORK}.critic_mlp") or trunk
        actor = Mlp(groups, trunk + head, norm)
        critic = Mlp(groups, own_trunk + weights.take_layers(f"{_NETWORK}.value"), norm)
        log_std = weights.take(f"{_NETWORK}.sigma") + math.log(limits.scale)
        weights.require_all_used()
        settings.require_sizes("params.network.mlp.units", hidden_sizes(actor.layers), actor.inputs)
        value_norm = run.normalizer("model.value_mean_std", "reward_mean_std")
        scale = settings.limit("params.config.reward_shaper.scale_value")
        critic = building.in_raw_values(critic, value_norm, scale)
        sizes = building.group_sizes(actor, critic, group_sizes, names)
        return building.build_agent(actor, critic, log_std, sizes, names, **chosen)


def _limits_of_lab(settings: Config) -> _Limits:
    """Isaac Lab's action space ends at its clip, and the player maps -1..1 onto that space."""
    limit, is_mapped = settings.limit("params.env.clip_actions"), settings.get(_PLAYER_CLIPS, True)
    if is_mapped and not limit:
        raise ValueError(
            "its config does not say how the simulator has bounded actions and clipped "
            "observations. Give the run's whole config.yaml, or add clip_actions and any "
            "clip_observations under params.env."
        )
    scale = limit if is_mapped and limit else 1
    return _Limits(scale, limit, settings.limit("params.env.clip_observations"))


def _limits_of_gym(whole: Config, settings: Config) -> _Limits:
    """(Omni)IsaacGymEnvs' action space is always -1..1, and its task clips once more."""
    if whole.get("task.env") is None:
        raise whole.refusal("task.env", "the limits on actions and observations from there")
    limits = whole.limit("task.env.clipActions"), 1.0 if settings.get(_PLAYER_CLIPS, True) else None
    largest = min((limit for limit in limits if limit is not None), default=None)
    return _Limits(1, largest, whole.limit("task.env.clipObservations"))


def _recurrent(
    settings: Config, weights: Weights, trunk: list[Layer], cells: list[Cell], head: list[Layer]
) -> tuple[Recurrent, Tensor, dict[str, bool]]:
    """Gives the actor, the log of its standard deviation, and the agent's further arguments."""
    settings.choice("params.network.rnn.name", ["lstm", "gru"])
    is_first, joins_input, joins_output = (
        settings.choice(f"params.network.rnn.{key}", [False, True], False)
        for key in ("before_mlp", "concat_input", "concat_output")
    )
    layer_norms = [
        weights.take_layers(f"{_NETWORK}.{name}") for name in ("layer_norm", "a_layer_norm")
    ]
    spreads = weights.take_layers(f"{_NETWORK}.sigma")
    log_std = torch.zeros_like(spreads[0].bias) if spreads else weights.take(f"{_NETWORK}.sigma")
    head = [Layer(*map(torch.cat, zip(*head, *spreads, strict=True)))]
    weights.discard(
        *(f"{_NETWORK}.{name}" for name in ("value", "critic_mlp", "c_rnn", "c_layer_norm"))
    )
    weights.require_all_used()
    settings.require_sizes("params.network.mlp.units", [len(layer.bias) for layer in trunk], 0)
    before, after = ([], trunk + head) if is_first else (trunk, head)
    network = Recurrent(before, cells, next(itertools.chain(*layer_norms), None), after)
    return (
        network,
        log_std,
        {
            "concat_input": joins_input and not is_first,
            "concat_output": joins_output,
            "state_dependent_std": bool(spreads),
        },
    )


def _require_gaussian_mlp(settings: Config, is_recurrent: bool) -> None:
    settings.choice("params.model.name", ["continuous_a2c_logstd"])
    settings.choice("params.network.name", ["actor_critic"])
    settings.choice("params.network.mlp.d2rl", [False], False)
    settings.choice(
        "params.network.space.continuous.fixed_sigma",
        [True, False] if is_recurrent else [True],
        True,
    )
    spread = "params.network.space.continuous"
    settings.choice(f"{spread}.sigma_parametrization", ["exp"], "exp")
    for key in ("min_sigma", "max_sigma", "logstd_bounds"):
        if settings.get(f"{spread}.{key}"):
            raise settings.refusal(f"{spread}.{key}", "only a standard deviation without limits")
    for key in ("space.continuous.mu", "space.continuous.sigma", "value"):
        settings.choice(f"params.network.{key}_activation", ["None"], "None")
