"""Turns an SB3 model into an agent."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from torchnorm import files, options
from torchnorm.agents.base import STOCK, Agent
from torchnorm.agents.networks import ACTIVATIONS
from torchnorm.features import Names
from torchnorm.importers.sb3.hyperparameters import hyperparameters_of, log_temperature
from torchnorm.importers.sb3.inputs import (
    PolicyInputs,
    Preprocessing,
    copy_statistics,
    entries_of_space,
    spec_of,
)
from torchnorm.importers.sb3.saved_model import CHANNELS, SavedModel, class_path
from torchnorm.importers.sb3.vec_normalize import (
    own_statistics,
    read_vec_normalize,
    warn_if_mismatched,
)
from torchnorm.importers.sb3.weights import (
    Converted,
    PolicyWeights,
    convert_actor_critic,
    convert_off_policy,
    convert_recurrent,
    split_off_normalizers,
)
from torchnorm.importers.statistics import Imported
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.spaces import Spec
from torchnorm.warning_classes import MissingStatisticsWarning

_KINDS = {  # by the module of the policy's class
    "stable_baselines3.common.policies": "ppo",
    "stable_baselines3.sac.policies": "sac",
    "stable_baselines3.td3.policies": "td3",
    "sb3_contrib.common.recurrent.policies": "recurrent",
    "sb3_contrib.tqc.policies": "tqc",
}
_OTHER_WAYS = (
    "{} take the live model, and importers.from_sb3 reads the statistics "
    "in a normalized zip or a VecNormalize file."
)
_ALL_OTHER_WAYS = _OTHER_WAYS.format("evaluate, verify and export")
LACKS_STATISTICS = (
    "it was trained with VecNormalize, whose statistics it lacks. Join them with `torchnorm import "
    "ZIP --stats PKL --out FILE`, or importers.agent_from_sb3. If that had norm_obs=False, pass "
    "--without-stats or stats=False."
)
_EXTRACTORS = [
    f"stable_baselines3.common.torch_layers.{name}"
    for name in ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
]


def agent_from_sb3(
    model: files.FilePath,
    stats: object = None,
    *,
    channels: str | None = None,
    names: Names | None = None,
) -> Agent:
    """Import an SB3 model as a torchnorm agent that gives the same deterministic actions.

    SB3 need not be installed, and no code in the files is run. A trainer that is given the agent
    goes on with the model's hyperparameters, temperature and target networks.

    Args:
        model: The `.zip` of a PPO, A2C, RecurrentPPO, SAC, TQC, TD3 or DDPG model.
        stats: The `VecNormalize` that it was trained with, or its file. Or a wrapper's `ObsNorm`,
            or what `from_gymnasium` gives. False says that its observations were not normalized.
        channels: Whether the environment's images have their channels "first" or "last", which a
            model does not record. By default as `stats` saw them, or else last.
        names: The names of features and actions, as `torchnorm.names_of` gives them.
    """
    if channels is not None:
        options.one_of("first", "last")("channels", channels)
    stats = Imported(stats, None) if isinstance(stats, ObsNorm) else stats
    imported, vec_normalize = (stats, None) if isinstance(stats, Imported) else (None, None)
    if imported is None and stats is not None and stats is not False:
        imported, vec_normalize = read_vec_normalize(stats)
    with files.blaming(model), files.open_for_reading(model) as file:
        saved = SavedModel(file)
        was_wrapped = saved.adapter_arguments() is None and saved.used_vec_normalize()
        if was_wrapped and stats is None:
            raise ValueError(LACKS_STATISTICS)
        agent = _build(saved, imported, vec_normalize, channels)
    agent.names = names
    if imported is not None and imported is not stats:
        warn_if_mismatched(saved.used_vec_normalize(), saved.json_value("num_timesteps"), imported)
    elif was_wrapped is None and stats is None:
        warnings.warn(
            "No statistics were given (stats= or --stats), and this zip does not show whether it "
            "was trained with VecNormalize. If it was, it will act badly without them.",
            MissingStatisticsWarning,
            stacklevel=2,
        )
    if saved.json_value("use_sde"):
        warnings.warn(
            "The model explores with gSDE. Deterministic actions are the same here, "
            "but sampled ones use plain Gaussian noise.",
            stacklevel=2,
        )
    return agent


def _build(
    model: SavedModel, imported: Imported | None, vec_normalize: object, channels: str | None
) -> Agent:
    kind, kwargs = _kind(model), model.attribute("policy_kwargs")
    adapter = model.adapter_arguments()
    _require_stock_extractor(
        kind,
        kwargs.get("features_extractor_class") if adapter is None else adapter["extractor_class"],
    )
    entries = entries_of_space(model.attribute("observation_space"))
    actions = spec_of(model.attribute("action_space"))
    if actions.kind == "MultiBinary":
        raise ValueError("its MultiBinary actions are not supported.")
    state = model.policy_state()
    if adapter is not None:
        if imported is not None:
            raise ValueError("it has statistics of its own. Leave out stats= or --stats.")
        state, normalizers = split_off_normalizers(state)
        imported = own_statistics(normalizers, entries, adapter)
    weights = PolicyWeights(state)
    if channels is None and model.json_value(CHANNELS) in ("first", "last"):
        channels = model.json_value(CHANNELS)
    imported = imported or Imported(None, None)
    inputs = Preprocessing(
        imported.obs_norm,
        vec_normalize,
        bool(kwargs.get("normalize_images", True)),
        channels,
        weights.cnn_features,
    ).inputs(entries, actions)
    if adapter is not None and adapter.get("stacks"):
        inputs = inputs.with_stacks(adapter["stacks"])

    uses_sde = bool(model.json_value("use_sde"))
    if kind == "ppo":
        converted = convert_actor_critic(weights, inputs.layout, actions.kind == "Box")
    elif kind == "recurrent":
        if (kwargs.get("lstm_kwargs") or {}).get("batch_first"):
            raise ValueError("its LSTM has batch_first, with which it mixes up its environments.")
        converted = convert_recurrent(weights, inputs.layout, actions.kind == "Box")
    else:
        converted = convert_off_policy(weights, inputs.layout, kind, uses_sde)
    weights.require_all_used()
    converted.options |= _policy_options(kind, kwargs, uses_sde)
    agent = _materialize(kind, inputs, actions, converted, imported)
    agent._inheritance = None if kind == "recurrent" else _inheritance(model, kind, converted)
    return agent


def _kind(model: SavedModel) -> str:
    if "policy_class" not in model:
        raise ValueError("it names no policy_class. Models of Stable Baselines 2 are unsupported.")
    policy = class_path(model.attribute("policy_class"))
    if (kind := _KINDS.get(policy.rpartition(".")[0])) is not None:
        return kind
    raise ValueError(
        f"its policy, {policy}{' of SBX' * policy.startswith('sbx.')}, is not supported: only the "
        f"stock policies of PPO, A2C, RecurrentPPO, SAC, TQC, TD3 and DDPG are. {_ALL_OTHER_WAYS}"
    )


def _require_stock_extractor(kind: str, extractor: object) -> None:
    if extractor is not None and class_path(extractor) not in _EXTRACTORS:
        ways = _OTHER_WAYS.format("evaluate and verify") if kind == "recurrent" else _ALL_OTHER_WAYS
        raise ValueError(
            f"its features extractor, {class_path(extractor)}, is not supported. {ways}"
        )


def _policy_options(kind: str, kwargs: Mapping[str, object], uses_sde: bool) -> dict[str, object]:
    found: dict[str, object] = {}
    if "activation_fn" in kwargs:
        module, _, name = class_path(kwargs["activation_fn"]).rpartition(".")
        known = {layer.__name__: key for key, layer in ACTIVATIONS.items()}
        if name not in known or not module.startswith("torch.nn"):
            raise ValueError(f"its activation, {name}, is not torch's {', '.join(known)}.")
        found["activation"] = known[name]
    if kind in ("ppo", "recurrent"):
        squashing = "tanh" if uses_sde else "scale"  # only gSDE's distribution has the tanh
        found["action_mapping"] = squashing if kwargs.get("squash_output") else "clip"
    elif kind != "td3" and uses_sde:
        found["clip_mean"] = kwargs.get("clip_mean", 2.0) or None
    return found


def _materialize(
    kind: str, inputs: PolicyInputs, actions: Spec, converted: Converted, imported: Imported
) -> Agent:
    """Shapes are compared on the meta device first, so that a damaged space allocates nothing."""
    agent_type: Any = STOCK[kind]
    for_training = {} if kind == "recurrent" else {"normalize_reward": imported.norm_reward}
    build = functools.partial(
        agent_type,
        inputs.spec,
        actions,
        normalize_obs=imported.obs_norm is not None,
        layout=None if inputs.is_stock else [vars(reading) for reading in inputs.layout],
        **converted.options,
        **for_training,
    )
    with torch.device("meta"):
        wanted = {name: weight.shape for name, weight in build().named_parameters()}
    targets = converted.targets
    roles = tuple({name.partition(".")[0] for name in targets})
    wanted_targets = {name: shape for name, shape in wanted.items() if name.startswith(roles)}
    for state, shapes in (converted.state, wanted), (targets, wanted_targets):
        if {name: weight.shape for name, weight in state.items()} != shapes:
            raise ValueError(f"its weights do not form networks for {inputs.spec} and {actions}.")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        agent: Agent = build()
        for name, weight in agent.named_parameters():
            weight.copy_(converted.state[name])
    if agent.obs_norm is not None and imported.obs_norm is not None:
        copy_statistics(imported.obs_norm, agent.obs_norm, inputs.layout)
    if agent.reward_norm is not None and imported.reward_norm is not None:
        agent.reward_norm.load_state_dict(imported.reward_norm.state_dict())
    return agent


def _inheritance(model: SavedModel, kind: str, converted: Converted) -> dict[str, object]:
    found: dict[str, object] = {"hyperparameters": hyperparameters_of(model, kind)}
    if targets := converted.targets:
        found["targets"] = {name: weight.float().clone() for name, weight in targets.items()}
    if kind in ("sac", "tqc") and (log_alpha := log_temperature(model)) is not None:
        found["log_alpha"] = log_alpha
    return found
