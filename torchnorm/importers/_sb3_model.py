"""Turns an SB3 model with an MLP policy into an agent."""

import base64
import io
import itertools
import json
import re
import warnings
import zipfile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm import files
from torchnorm.agents import PPOAgent, SACAgent
from torchnorm.agents._base import Agent
from torchnorm.agents._mlp import ACTIVATIONS
from torchnorm.agents._networks import image_channel_dim
from torchnorm.files.inert import MAX_BYTES, checked_shape, class_name, field, parse
from torchnorm.importers._sb3 import from_sb3
from torchnorm.importers._statistics import Imported, numbers
from torchnorm.spaces import Spec

MAX_WEIGHT_BYTES = 1 << 28
_POLICIES = {
    "stable_baselines3.common.policies.ActorCriticPolicy": "ppo",
    "stable_baselines3.sac.policies.SACPolicy": "sac",
}

Layer = tuple[Tensor, Tensor]


def agent_from_sb3(model: files.FilePath, stats: Any = None) -> Agent:
    """A PPO, A2C or SAC model's `.zip` as an agent with the same deterministic actions.

    `stats` is the `VecNormalize` that it was trained with, or that one's file. Nothing in either
    file runs, and SB3 need not be installed.
    """
    imported = Imported(None, None) if stats is None else from_sb3(stats)
    with files.blaming(model):
        data, weights = _read_zip(model)
        agent = _build(data, weights, imported)
    if stats is None:
        warnings.warn(
            "No statistics were given (stats= or --stats). If this model was trained with "
            "VecNormalize, it will act badly without them.",
            stacklevel=2,
        )
    if data.get("use_sde"):
        warnings.warn(
            "The model explores with gSDE. Deterministic actions are the same here, "
            "but sampled ones use plain Gaussian noise.",
            stacklevel=2,
        )
    return agent


def _read_zip(path: files.FilePath) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with files.open_for_reading(path) as file, zipfile.ZipFile(file) as archive:
        if not {"data", "policy.pth"} <= set(archive.namelist()):
            raise ValueError("it is no SB3 model: it lacks 'data' or 'policy.pth'.")
        data = json.loads(files.read_member(archive, "data", MAX_BYTES))
        weights = files.read_member(archive, "policy.pth", MAX_WEIGHT_BYTES)
    return data, dict(files.read_torch_zip(io.BytesIO(weights)))


def _entry(data: dict[str, Any], name: str) -> Any:
    """The pickled form where there is one: the printed one abbreviates long arrays."""
    value = data[name]
    return parse(base64.b64decode(value[":serialized:"])) if ":serialized:" in value else value


def _spec(space: Any) -> Spec:
    kind = class_name(space)
    if kind == "Box":
        low, high = field(space, "low"), field(space, "high")
    elif kind == "MultiBinary":
        shape = checked_shape(field(space, "_shape", None) or field(space, "shape"))
        return Spec(kind, shape, "int8", (0,), (1,))
    elif kind in ("Discrete", "MultiDiscrete"):
        high = numbers(field(space, "n" if kind == "Discrete" else "nvec")) - 1
        low = np.zeros_like(high)  # SB3 ignores `start`
    else:
        raise ValueError(f"its {kind} space is not supported, only those of an MlpPolicy.")
    low, high = numbers(low), numbers(high)
    is_image = image_channel_dim(Spec(kind, low.shape)) is not None
    if low.shape != high.shape or is_image or not (low <= high).all():
        raise ValueError(f"its {kind} space of shape {low.shape} is an image, or damaged.")
    dtype = low.dtype.name if kind == "Box" else "int64"
    return Spec(
        kind, low.shape, dtype, *(tuple(b.astype(float).ravel().tolist()) for b in (low, high))
    )


def _build(data: dict[str, Any], weights: dict[str, Tensor], imported: Imported) -> Agent:
    policy, options = _entry(data, "policy_class").name, _entry(data, "policy_kwargs")
    if policy not in _POLICIES:
        raise ValueError(f"its policy is {policy}; supported is MlpPolicy of PPO, A2C and SAC.")
    extractor = options.get("features_extractor_class")
    if extractor is not None and class_name(extractor) != "FlattenExtractor":
        raise ValueError(f"its features extractor, {class_name(extractor)}, is not supported.")
    spaces = _spec(_entry(data, "observation_space")), _spec(_entry(data, "action_space"))
    if spaces[1].kind == "MultiBinary":
        raise ValueError("its MultiBinary actions are not supported.")
    obs_norm = imported.obs_norm
    if obs_norm is not None and (
        obs_norm.entry_keys() or obs_norm.sample_layout().shape != spaces[0].shape
    ):
        raise ValueError(
            f"its observations are {spaces[0]}, which the statistics, {obs_norm}, do not fit."
        )
    shared: dict[str, Any] = {
        "normalize_obs": obs_norm is not None,
        "normalize_reward": imported.norm_reward,
    }
    if "activation_fn" in options:
        name = class_name(options["activation_fn"])
        known = {kind.__name__: key for key, kind in ACTIVATIONS.items()}
        if name not in known or not options["activation_fn"].name.startswith("torch.nn."):
            raise ValueError(f"its activation, {name}, is not one of {', '.join(known)}.")
        shared["activation"] = known[name]
    convert = _ppo if _POLICIES[policy] == "ppo" else _sac
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        agent = convert(weights, spaces, {**options, "use_sde": data.get("use_sde")}, shared)
    if unknown := [key for key in weights if not key.startswith("critic_target.")]:
        raise ValueError(f"it has weights that are no part of an MlpPolicy, such as {unknown[0]}.")
    for name in ("obs_norm", "reward_norm"):
        if (norm := getattr(agent, name)) is not None:
            norm.load_state_dict(getattr(imported, name).state_dict())
    return agent


def _take(weights: dict[str, Tensor], prefix: str) -> list[Layer]:
    """Remove the linear layer, or the sequence of them, that is named `prefix`."""
    pattern = re.compile(re.escape(prefix) + r"(\.\d+)?\.weight")
    names = sorted(
        (k[: -len("weight")] for k in weights if pattern.fullmatch(k)), key=lambda k: (len(k), k)
    )
    return [(weights.pop(name + "weight"), weights.pop(name + "bias")) for name in names]


def _hidden(layers: list[Layer]) -> list[int]:
    return [len(bias) for _, bias in layers[:-1]]


def _materialize(
    agent_type: Any, spaces: Any, stacks: dict[str, list[Layer]], **options: Any
) -> Any:
    """Shapes are compared on the meta device first, so that a damaged space allocates nothing."""
    with torch.device("meta"):
        plan = agent_type(*spaces, **options)
    for name, layers in stacks.items():
        wanted = [(m.weight.shape, m.bias.shape) for m in plan.get_submodule(name)[::2]]
        if wanted != [(weight.shape, bias.shape) for weight, bias in layers]:
            raise ValueError(f"its weights do not form an MLP for {spaces[0]} and {spaces[1]}.")
    agent = agent_type(*spaces, **options)
    for name, layers in stacks.items():
        for linear, (weight, bias) in zip(agent.get_submodule(name)[::2], layers, strict=True):
            linear.weight, linear.bias = (nn.Parameter(t.float().clone()) for t in (weight, bias))
    return agent


def _ppo(weights: dict[str, Tensor], spaces: Any, options: Any, shared: Any) -> Agent:
    trunk = _take(weights, "mlp_extractor.shared_net")
    actor = trunk + _take(weights, "mlp_extractor.policy_net") + _take(weights, "action_net")
    critic = trunk + _take(weights, "mlp_extractor.value_net") + _take(weights, "value_net")
    agent: PPOAgent = _materialize(
        PPOAgent,
        spaces,
        {"actor.layers": actor, "critic.layers": critic},
        hidden_sizes=_hidden(actor),
        critic_sizes=_hidden(critic),
        action_mapping="tanh" if options.get("squash_output") and options["use_sde"] else "clip",
        **shared,
    )
    if spaces[1].kind == "Box":
        agent.actions.get_parameter("log_std").copy_(_per_action(weights.pop("log_std")))
    return agent


def _sac(weights: dict[str, Tensor], spaces: Any, options: Any, shared: Any) -> Agent:
    body, (mean,) = _take(weights, "actor.latent_pi"), _take(weights, "actor.mu")
    if options["use_sde"]:
        spread = (
            torch.zeros_like(mean[0]),
            _per_action(weights.pop("actor.log_std")).expand_as(mean[1]),
        )
    else:
        (spread,) = _take(weights, "actor.log_std")
    actor = [*body, (torch.cat([mean[0], spread[0]]), torch.cat([mean[1], spread[1]]))]
    # Ours are two, and actions depend on none: one is doubled, and further ones are dropped.
    found = list(itertools.takewhile(bool, (_take(weights, f"critic.qf{i}") for i in range(100))))
    critics = {f"critic.heads.{i}": found[i % len(found)] for i in range(2)}
    clip_mean = options.get("clip_mean", 2.0) if options["use_sde"] else None
    agent: SACAgent = _materialize(
        SACAgent,
        spaces,
        {"actor.layers": actor, **critics},
        hidden_sizes=_hidden(actor),
        critic_sizes=_hidden(critics["critic.heads.0"]),
        clip_mean=clip_mean or None,
        **shared,
    )
    return agent


def _per_action(log_std: Tensor) -> Tensor:
    """gSDE keeps a matrix, one row per feature."""
    return log_std.mean(0) if log_std.ndim == 2 else log_std
