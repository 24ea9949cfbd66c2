"""The checkpoints of rsl_rl 1 to 6."""

import math
import re
from typing import NamedTuple

import torch
from torch import Tensor

from torchnorm import files, options
from torchnorm.agents import PPOAgent, RecurrentAgent
from torchnorm.features import Names, feature_names
from torchnorm.importers.robots import building
from torchnorm.importers.robots.building import Mlp, Sizes
from torchnorm.importers.robots.runs import Config, GivenConfig, Run, one_activation, opened_run
from torchnorm.importers.weights import Cell, Layer, Recurrent, Weights, hidden_sizes

_SAME_NAMES = "elu", "selu", "relu", "tanh", "sigmoid", "softplus", "gelu", "mish"
_ACTIVATIONS = {name: name for name in _SAME_NAMES}
_ACTIVATIONS |= {"crelu": "celu", "lrelu": "leaky_relu", "swish": "silu"}
_MODELS = [
    f"{place}{name}"
    for name in ("MLPModel", "RNNModel")
    for place in ("", "rsl_rl.models:", "torchnorm.adapters.rsl_rl:")
]
_POLICIES = [f"{a}{b}" for a in ("ActorCritic", "StudentTeacher") for b in ("", "Recurrent")]
_STUDENT_STD = 0.1  # for one that has none: what rsl_rl's students start with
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


class _Keys(NamedTuple):
    """Where one network is in the checkpoint."""

    owner: str
    layers: str
    memory: str
    normalizers: tuple[str, ...]


class _Settings(NamedTuple):
    """Where it is in the config, which may be from another version than the checkpoint."""

    hidden_dims: str
    normalization: str
    activation: str
    groups: str


def _keys(run: Run, role: str) -> _Keys:
    if not run.tensors(owner := "model_state_dict"):  # since version 4
        owner = f"{role}_state_dict"
        return _Keys(owner, f"{owner}.mlp", f"{owner}.rnn.rnn", (f"{owner}.obs_normalizer",))
    in_runner = ["privileged_obs", "critic_obs"] if role == "critic" else ["obs"]
    normalizers = f"{owner}.{role}_obs_normalizer", *(f"{n}_norm_state_dict" for n in in_runner)
    return _Keys(owner, f"{owner}.{role}", f"{owner}.memory_{role[0]}.rnn", normalizers)


def _settings(run: Run, role: str) -> _Settings:
    """Isaac Lab's configs have a section for each version, and leave the other one empty."""
    has_new, has_old = (run.config.get(f"{name}.activation") for name in (role, "policy"))
    is_new = (
        bool(has_new) if bool(has_new) != bool(has_old) else not run.tensors("model_state_dict")
    )
    start = f"{role}." if is_new else f"policy.{role}_"
    return _Settings(
        f"{start}hidden_dims",
        f"{start}obs_normalization",
        f"{role if is_new else 'policy'}.activation",
        f"obs_groups.{role if is_new or role == 'critic' else 'policy'}",
    )


def agent_from_rsl_rl(
    path: files.FilePath,
    config: GivenConfig = None,
    *,
    activation: str | None = None,
    group_sizes: Sizes | None = None,
    names: Names | None = None,
) -> PPOAgent | RecurrentAgent:
    """Import a policy or a distilled student of rsl_rl as an agent that gives the same actions.

    Its observation is a dict of the groups in `obs_groups`. A trainer that is given a feed-forward
    PPO policy, but not a student, goes on with the run's hyperparameters, learning rate and Adam
    state. No code in the files is run.

    Args:
        path: A `model_N.pt`.
        config: The run's config, as a file or a dict. By default `params/agent.yaml` or
            `agent.yaml` beside `path`.
        activation: In place of a config, rsl_rl's name of the hidden layers' activation. The groups
            are then `policy` and `critic`, and actions are not clipped.
        group_sizes: The number of features of each group, where a network takes several.
        names: The names of features and actions, as `torchnorm.names_of` gives them.
    """
    with opened_run("rsl_rl", path, config) as run:
        is_student = bool(
            run.tensors("student_state_dict") or run.tensors("model_state_dict.student")
        )
        role = "student" if is_student else "actor"
        keys, critic_keys = _keys(run, role), _keys(run, "critic")
        owners = [*dict.fromkeys([keys.owner, critic_keys.owner])]
        weights = run.weights(*owners)
        _require_stock_models(run.config, role)
        cells, layers = weights.take_cells(keys.memory), weights.take_layers(keys.layers)
        spread, log_std = _standard_deviation(run, weights, keys.owner, layers, is_student)
        log_std = _within_its_range(log_std, run.config, role)
        has_critic = not (cells or is_student or run.tensors(critic_keys.memory))
        critic_layers = weights.take_layers(critic_keys.layers)
        if not has_critic:
            teacher = _keys(run, "teacher")
            weights.discard(critic_keys.memory, teacher.layers, teacher.memory)
        weights.require_all_used()

        actor = _network(run, role, layers, cells, names)
        critic = (
            _with_critic_groups(run, _network(run, "critic", critic_layers, [], names), actor)
            if has_critic
            else None
        )
        sizes = building.group_sizes(actor, critic or actor, group_sizes, names)
        roles = [role, "critic"] if has_critic else [role]
        stated = [
            run.config.activation(_settings(run, one).activation, _ACTIVATIONS) for one in roles
        ]
        chosen = {
            "activation": _ACTIVATIONS[one_activation(stated, activation, _ACTIVATIONS)],
            "clip_actions": run.config.limit("clip_actions"),
        }
        if cells:
            network = Recurrent([], cells, None, layers)
            return building.build_recurrent_agent(network, actor, log_std, sizes, names, **chosen)
        agent = building.build_agent(actor, critic, log_std, sizes, names, **chosen)
        agent.actions.requires_grad_(
            run.config.get(f"{role}.distribution_cfg.learn_std") is not False
        )
        if critic is not None:
            averages = _adam_averages(run, owners, spread)
            for name, mlp, where in ("actor", actor, keys), ("critic", critic, critic_keys):
                averages = _under_our_names(averages, where.layers, name, mlp.columns(sizes))
            is_whole = actor.norm is None or critic.norm is not None  # else a layer was rescaled
            agent._inheritance = {
                "hyperparameters": _hyperparameters(run),
                "adam": averages if is_whole else {},
                "simulator": _simulator_state(run),
            }
        return agent


def _require_stock_models(config: Config, actor: str) -> None:
    gaussian = "GaussianDistribution"
    config.choice(
        f"{actor}.distribution_cfg.class_name", [gaussian, f"rsl_rl.modules:{gaussian}"], gaussian
    )
    config.choice("policy.class_name", _POLICIES, _POLICIES[0])
    config.choice(f"{actor}.state_dependent_std", [False], False)
    for role in (actor, "critic"):
        config.choice(f"{role}.class_name", _MODELS, _MODELS[0])
        if config.get(f"{role}.network_cfg") is not None:
            raise config.refusal(f"{role}.network_cfg", "only the stock MLP")


def _standard_deviation(
    run: Run, weights: Weights, owner: str, layers: list[Layer], is_student: bool
) -> tuple[str, Tensor]:
    """Its key, and its logarithm."""
    for name in ("std", "log_std", "distribution.std_param", "distribution.log_std_param"):
        if (key := f"{owner}.{name}") in weights:
            values = weights.take(key)
            return key, values if "log" in name else values.clamp(min=1e-6).log()
    if is_student and layers:
        teacher = run.tensors("teacher_state_dict")
        spreads = [x for key, x in teacher.items() if re.search(r"\.(log_)?std(_param)?$", key)]
        if not run.has_config and [x.shape for x in spreads] != [layers[-1].bias.shape]:
            raise ValueError(
                "its student may give a distribution's parameters, and not actions. Give the run's "
                "config, which tells."
            )
        return "", torch.full_like(layers[-1].bias, math.log(_STUDENT_STD))
    raise ValueError("its policy is no Gaussian with one standard deviation for each action.")


def _within_its_range(log_std: Tensor, config: Config, role: str) -> Tensor:
    """rsl_rl clamps the standard deviation as it samples, and saves it unclamped."""
    low, high = (config.number(f"{role}.distribution_cfg.std_range.{end}") for end in (0, 1))
    return log_std.clamp(math.log(max(low or 0, 1e-6)), math.log(high or 1e6))


def _network(
    run: Run, role: str, layers: list[Layer], cells: list[Cell], names: Names | None
) -> Mlp:
    """Gives the network with its inputs. Of a recurrent one, that is only the first layer."""
    settings, norm = _settings(run, role), run.normalizer(*_keys(run, role).normalizers)
    has_own_group = settings.groups == f"obs_groups.{role}" and feature_names(names, (role,))
    default = role if has_own_group and role != "critic" else "policy"  # as rsl_rl chooses
    groups = run.config.texts(settings.groups) or (default,)
    mlp = Mlp(groups, [cells[0].from_input] if cells else layers, norm)
    run.config.require_sizes(settings.hidden_dims, hidden_sizes(layers), layers[0].weight.shape[-1])
    if run.config.get("empirical_normalization") is not True:
        run.require_normalizer(settings.normalization, norm)
    elif norm is None and run.config.get(settings.normalization) is None:
        run.require_normalizer("empirical_normalization", norm)
    return mlp


def _with_critic_groups(run: Run, mlp: Mlp, actor: Mlp) -> Mlp:
    """Unless it is told, rsl_rl gives the critic the group "critic" if the simulator has one."""
    if run.config.texts("obs_groups.critic"):
        return mlp
    sees_the_same = mlp.inputs == actor.inputs and (
        mlp.norm is None
        or actor.norm is None
        or mlp.norm.running_mean.equal(actor.norm.running_mean)
    )
    return Mlp(actor.groups if sees_the_same else ("critic",), mlp.layers, mlp.norm)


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
