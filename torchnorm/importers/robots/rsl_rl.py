"""The checkpoints of rsl_rl 2 to 6."""

import math
import reprlib
from typing import NamedTuple

from torch import Tensor

from torchnorm import files, options
from torchnorm.agents import PPOAgent
from torchnorm.features import Names, feature_names
from torchnorm.importers.robots import building
from torchnorm.importers.robots.building import Mlp, Sizes
from torchnorm.importers.robots.runs import Config, GivenConfig, Run, opened_run
from torchnorm.importers.weights import Weights, hidden_sizes

_SAME_NAMES = "elu", "selu", "relu", "tanh", "sigmoid", "softplus", "gelu", "mish"
_ACTIVATIONS = {name: name for name in _SAME_NAMES}
_ACTIVATIONS |= {"crelu": "celu", "lrelu": "leaky_relu", "swish": "silu"}
_MODELS = ["MLPModel", "rsl_rl.models:MLPModel", "torchnorm.adapters.rsl_rl:MLPModel"]
_COUNTS = {
    "num_steps": "num_steps_per_env",
    "num_minibatches": "algorithm.num_mini_batches",
    "update_epochs": "algorithm.num_learning_epochs",
}
_NUMBERS = {
    "gamma": "gamma",
    "gae_lambda": "lam",
    "clip_coef": "clip_param",
    "ent_coef": "entropy_coef",
    "max_grad_norm": "max_grad_norm",
    "learning_rate": "learning_rate",
}


class _Places(NamedTuple):
    """Where one network is: in the checkpoint, and then in the config."""

    layers: str
    normalizers: tuple[str, ...]
    hidden_dims: str
    normalization: str
    activation: str
    groups: str


def _since_4(role: str) -> _Places:
    return _Places(
        layers=f"{role}_state_dict.mlp",
        normalizers=(f"{role}_state_dict.obs_normalizer",),
        hidden_dims=f"{role}.hidden_dims",
        normalization=f"{role}.obs_normalization",
        activation=f"{role}.activation",
        groups=f"obs_groups.{role}",
    )


def _before_4(role: str) -> _Places:
    in_runner = ["obs"] if role == "actor" else ["privileged_obs", "critic_obs"]
    in_model = f"model_state_dict.{role}_obs_normalizer"
    return _Places(
        layers=f"model_state_dict.{role}",
        normalizers=(in_model, *(f"{name}_norm_state_dict" for name in in_runner)),
        hidden_dims=f"policy.{role}_hidden_dims",
        normalization=f"policy.{role}_obs_normalization",
        activation="policy.activation",
        groups="obs_groups.policy" if role == "actor" else "obs_groups.critic",
    )


def agent_from_rsl_rl(
    path: files.FilePath,
    config: GivenConfig = None,
    *,
    activation: str | None = None,
    group_sizes: Sizes | None = None,
    names: Names | None = None,
) -> PPOAgent:
    """Import a feed-forward policy of rsl_rl 2 to 6 as an agent that gives the same actions.

    Its observation is a dict of the groups in `obs_groups`. A trainer that is given the agent goes
    on with the run's hyperparameters, learning rate and Adam state. No code in the files is run.

    Args:
        path: A `model_N.pt`.
        config: The run's config, as a file or a dict. By default `params/agent.yaml` beside `path`.
        activation: In place of a config, rsl_rl's name of the hidden layers' activation. The groups
            are then `policy` and `critic`, and actions are not clipped.
        group_sizes: The number of features of each group, where a network takes several.
        names: The names of features and actions, as `torchnorm.names_of` gives them.
    """
    with opened_run("rsl_rl", path, config, needs_config=activation is None) as run:
        _require_gaussian_mlp(run)
        is_old = bool(run.tensors("model_state_dict"))
        owners = ["model_state_dict"] if is_old else ["actor_state_dict", "critic_state_dict"]
        places = list(map(_before_4 if is_old else _since_4, ("actor", "critic")))
        weights = run.weights(*owners)
        spread, log_std = _standard_deviation(weights, owners[0])
        log_std = _within_its_range(log_std, run.config)
        actor = _network(run, weights, places[0], None, names)
        critic = _network(run, weights, places[1], actor, names)
        weights.require_all_used()
        sizes = building.group_sizes(actor, critic, group_sizes, names)
        agent = building.build_agent(
            actor,
            critic,
            log_std,
            sizes,
            names,
            activation=_activation(run, places, activation),
            clip_actions=run.config.limit("clip_actions"),
        )
        is_learned = run.config.get("actor.distribution_cfg.learn_std") is not False
        agent.actions.requires_grad_(is_learned)
        averages = _adam_averages(run, owners, spread)
        for role, mlp, where in zip(("actor", "critic"), (actor, critic), places, strict=True):
            averages = _under_our_names(averages, where.layers, role, mlp.columns(sizes))
        is_whole = actor.norm is None or critic.norm is not None  # else a layer was rescaled
        agent._inheritance = {
            "hyperparameters": _hyperparameters(run),
            "adam": averages if is_whole else {},
            "simulator": _simulator_state(run),
        }
        return agent


def _require_gaussian_mlp(run: Run) -> None:
    if run.tensors("student_state_dict") or run.tensors("model_state_dict.student"):
        raise ValueError("it is a student from distillation, and only PPO's policies are imported.")
    run.weights("model_state_dict", "actor_state_dict")  # which names a recurrent policy as that
    config, gaussian = run.config, "GaussianDistribution"
    config.choice(
        "actor.distribution_cfg.class_name", [gaussian, f"rsl_rl.modules:{gaussian}"], gaussian
    )
    # Isaac Lab's configs have a section for each version, and leave the other one empty.
    config.choice("policy.class_name", ["ActorCritic"], "ActorCritic")
    for role in ("actor", "critic"):
        config.choice(f"{role}.class_name", _MODELS, _MODELS[0])
        if config.get(f"{role}.network_cfg") is not None:
            raise config.refusal(f"{role}.network_cfg", "only the stock MLP")


def _standard_deviation(weights: Weights, owner: str) -> tuple[str, Tensor]:
    """Its key, and its logarithm."""
    for name in ("std", "log_std", "distribution.std_param", "distribution.log_std_param"):
        if (key := f"{owner}.{name}") in weights:
            values = weights.take(key)
            return key, values if "log" in name else values.clamp(min=1e-6).log()
    raise ValueError("its policy is no Gaussian with one standard deviation for each action.")


def _within_its_range(log_std: Tensor, config: Config) -> Tensor:
    """rsl_rl clamps the standard deviation as it samples, and saves it unclamped."""
    low, high = (config.number(f"actor.distribution_cfg.std_range.{end}") for end in (0, 1))
    return log_std.clamp(math.log(max(low or 0, 1e-6)), math.log(high or 1e6))


def _network(
    run: Run, weights: Weights, places: _Places, actor: Mlp | None, names: Names | None
) -> Mlp:
    """`actor` is given for the critic."""
    layers, norm = weights.take_layers(places.layers), run.normalizer(*places.normalizers)
    has_actor_group = places.groups == "obs_groups.actor" and feature_names(names, ("actor",))
    default = "actor" if has_actor_group else "policy"  # as rsl_rl chooses
    mlp = Mlp(run.config.texts(places.groups) or (default,), layers, norm)
    run.config.require_sizes(places.hidden_dims, hidden_sizes(layers), mlp.inputs)
    if run.config.get("empirical_normalization") is not True:
        run.require_normalizer(places.normalization, norm)
    elif norm is None and run.config.get(places.normalization) is None:
        run.require_normalizer("empirical_normalization", norm)
    if actor is None or run.config.texts(places.groups):
        return mlp
    # Unless it is told, rsl_rl gives the critic the group "critic" if the simulator has one.
    sees_the_same = mlp.inputs == actor.inputs and (
        norm is None or actor.norm is None or norm.running_mean.equal(actor.norm.running_mean)
    )
    return Mlp(actor.groups if sees_the_same else ("critic",), layers, norm)


def _activation(run: Run, places: list[_Places], given: str | None) -> str:
    if not run.has_config:
        return _ACTIVATIONS[str(options.one_of(*_ACTIVATIONS)("activation", given))]
    stated = {run.config.choice(where.activation, _ACTIVATIONS, given) for where in places}
    if len(stated := stated | {given} - {None}) > 1:
        found = reprlib.repr(sorted(stated))
        raise ValueError(
            f"an agent has one activation, but its config and activation= have {found}."
        )
    return _ACTIVATIONS[stated.pop()]


def _adam_averages(run: Run, owners: list[str], spread: str) -> dict[str, dict[str, Tensor]]:
    """By the checkpoint's keys. Nothing, if another optimizer has kept them."""
    tensors = {key: value for owner in owners for key, value in run.tensors(owner).items()}
    # The optimizer numbers the parameters in the order of the `state_dict`s.
    keys = [key for key in tensors if key == spread or key.endswith((".weight", ".bias"))]
    averages = {}
    for i, key in enumerate(keys):
        owner = f"optimizer_state_dict.state.{i}"
        saved = {k.removeprefix(f"{owner}."): v.float() for k, v in run.tensors(owner).items()}
        shapes = {"step": (), "exp_avg": tensors[key].shape, "exp_avg_sq": tensors[key].shape}
        if {name: value.shape for name, value in saved.items()} == shapes:
            averages[key] = {name: value.clone() for name, value in saved.items()}
    if (state := averages.pop(spread, None)) is not None:
        slope = 1 if "log" in spread else tensors[spread]  # our parameter is the logarithm
        state["exp_avg"] *= slope
        state["exp_avg_sq"] *= slope**2
        averages["actions.log_std"] = state
    return averages


def _under_our_names(
    averages: dict[str, dict[str, Tensor]], layers: str, role: str, columns: Tensor
) -> dict[str, dict[str, Tensor]]:
    renamed = {key.replace(f"{layers}.", f"{role}.layers."): v for key, v in averages.items()}
    if first := renamed.get(f"{role}.layers.0.weight"):
        first |= {name: first[name][:, columns] for name in ("exp_avg", "exp_avg_sq")}
    return renamed


def _hyperparameters(run: Run) -> dict[str, object]:
    config, algorithm = run.config, Config(run.config.get("algorithm", {}))
    found: dict[str, object] = {ours: config.limit(key) for ours, key in _COUNTS.items()}
    found |= {ours: algorithm.limit(key) for ours, key in _NUMBERS.items()}
    if algorithm.get("schedule") == "adaptive":
        found["adaptive_kl"] = algorithm.limit("desired_kl")
    if (weight := algorithm.limit("value_loss_coef")) is not None:
        found["vf_coef"] = 2 * weight  # our loss is half the squared error
    if isinstance(is_clipped := algorithm.get("use_clipped_value_loss"), bool):
        found["clip_vloss"] = is_clipped
    groups = Config({"groups": run.entries.get("optimizer_state_dict.param_groups")})
    if options.is_number(rate := groups.get("groups.0.lr")):
        found["learning_rate"] = rate
    return {name: value for name, value in found.items() if value is not None} | {
        "anneal_lr": False
    }


def _simulator_state(run: Run) -> dict[str, int]:
    """What mjlab's runner adds, for curricula."""
    steps = run.entries.get("infos.env_state.common_step_counter")
    return {"common_step_counter": steps} if type(steps) is int else {}
