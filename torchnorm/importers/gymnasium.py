"""gymnasium's normalization wrappers, and bare statistics objects from it or from Tianshou."""

import os
import warnings
from typing import Any

import numpy as np

from torchnorm import files
from torchnorm.envs.stack import is_a, layers, workers_have
from torchnorm.files.foreign import read_pickle
from torchnorm.files.inert import attributes, class_name, field
from torchnorm.importers.statistics import (
    Imported,
    fill,
    finite_or_none,
    numpy_statistics,
    obs_norm_from,
)
from torchnorm.normalizers.base import normalizers_in
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.reward import RewardNorm

MAX_OBJECTS = 20_000
_MAY_CLIP = ("TransformObservation", "TransformReward", "ClipReward")
_UNSAID: Any = object()

Found = list[tuple[Any, dict[str, Any]]]  # statistics objects, with their wrappers' settings


def from_gymnasium(
    env_or_path: object, *, eps: float | None = None, clip: float | None = _UNSAID
) -> Imported:
    """Import the statistics of gymnasium's `NormalizeObservation` and `NormalizeReward`.

    The result has `obs_norm` and `reward_norm`. If each sub-environment has its own wrappers, their
    statistics are combined. They go on learning, whatever `update_running_mean` was.

    Args:
        env_or_path: A wrapped environment, an `obs_rms` of gymnasium or Tianshou, a list of them,
            or a pickle or `torch.save` file of any of these. No code in a file is run.
        eps: The wrapper's epsilon. Give it for a bare `obs_rms` of gymnasium, which does not hold
            it, if it was not 1e-8.
        clip: The limit to which another wrapper clipped the normalized values, or None if none did.
            CleanRL's is 10.
    """
    if not isinstance(env_or_path, str | os.PathLike):
        return _convert(env_or_path, eps, clip)
    with files.blaming(env_or_path):
        return _convert(read_pickle(env_or_path), eps, clip)


def _convert(source: object, eps: float | None, clip: object) -> Imported:
    found, may_clip = _search(source)
    if not any(found.values()):
        raise ValueError(f"This {class_name(source)} holds no obs_rms and no return_rms.")
    if may_clip and clip is _UNSAID:
        warnings.warn(
            f"A {may_clip} wrapper may clip the normalized values, and cannot be read. "
            "Say so with clip=10, as in CleanRL, or clip=None.",
            stacklevel=3,
        )
    pooled: dict[str, Any] = dict.fromkeys(found)
    for name, entries in found.items():
        formulas = set()
        for rms, settings in entries:
            own_eps = field(rms, "eps", settings.get("epsilon", 1e-8)) if eps is None else eps
            own_clip = field(rms, "clip_max", settings.get("clip")) if clip is _UNSAID else clip
            norm: Any
            if name == "obs_rms":
                norm = obs_norm_from(rms, float(own_eps), own_clip)
            else:
                gamma = settings.get("gamma", 0.99)
                norm = RewardNorm(gamma, eps=float(own_eps), clip=finite_or_none(own_clip))
                fill(norm, rms)
            formulas.add((norm.eps, norm.clip, settings.get("gamma")))
            if pooled[name] is None:
                pooled[name] = norm
            else:
                pooled[name].merge(norm)
                for leaf in normalizers_in(pooled[name]):
                    leaf._sync_history.mark()  # or `sync` would count them once per rank
        if len(formulas) > 1:
            raise ValueError(f"The wrappers' {name} differ in (epsilon, clip, gamma): {formulas}.")
    return Imported(pooled["obs_rms"], pooled["return_rms"])


def holds_statistics(source: object) -> bool:
    try:
        return any(_search(source)[0].values())
    except ValueError:
        return False


def _search(source: object) -> tuple[dict[str, Found], str | None]:
    found: dict[str, Found] = {"obs_rms": [], "return_rms": []}
    pending: list[tuple[Any, tuple[str, ...]]] = [(source, ())]
    may_clip, seen = None, set()
    while pending:
        layer, above = pending.pop()
        if id(layer) in seen:
            continue
        seen.add(id(layer))
        if len(seen) + len(pending) > MAX_OBJECTS:
            raise ValueError(f"it is past the limit of {MAX_OBJECTS} wrappers.")
        if isinstance(layer, list | tuple):
            pending += [(item, above) for item in reversed(layer)]
            continue
        own = layer if isinstance(layer, dict) else attributes(layer)
        if "ret_rms" in own:
            raise ValueError("This is SB3's VecNormalize. Use from_sb3.")
        if "_statistics" in own:
            raise ValueError("These are torchnorm's wrappers. Use wrappers.find_normalizers.")
        if {"mean", "var", "count"} <= attributes(layer).keys():
            found["obs_rms"].append((layer, {}))
        may_clip = class_name(layer) if class_name(layer) in _MAY_CLIP else may_clip
        if is_a(layer, "AsyncVectorEnv"):
            stacks = "".join(layer.call("__str__"))
            may_clip = next((name for name in _MAY_CLIP if name in stacks), may_clip)
        for name, entries in found.items():
            if name in own:
                if name in above:
                    raise ValueError(f"Two stacked wrappers have {name}: it is normalized twice.")
                above += (name,)
                if id(own[name]) not in seen:  # wrappers may share one object
                    seen.add(id(own[name]))
                    settings = {
                        k: own[k] if isinstance(layer, dict) else field(layer, k)
                        for k in ("epsilon", "gamma")
                        if k in own
                    }
                    entries.append((own[name], settings))
            elif workers_have(layer, name):
                keys = ("epsilon", "gamma") if name == "return_rms" else ("epsilon",)
                for rms, *values in zip(*map(layer.get_attr, (name, *keys)), strict=True):
                    entries.append((rms, dict(zip(keys, values, strict=True))))
        pending += [(own[name], above) for name in ("env", "venv", "envs") if name in own]
    return found, may_clip


def to_gymnasium(
    env: object, obs_norm: ObsNorm | None = None, reward_norm: RewardNorm | None = None
) -> None:
    """Write statistics, with their `eps` and `gamma`, into gymnasium's own wrappers.

    A frozen normalizer stops its wrappers from learning.

    Args:
        env: An environment with such wrappers. If there are several of a kind, the count is divided
            among them, so that `from_gymnasium` gives it back.
        obs_norm: Goes into every `NormalizeObservation`.
        reward_norm: Goes into every `NormalizeReward`.
    """
    if obs_norm is None and reward_norm is None:
        raise ValueError("Give obs_norm, reward_norm or both.")
    edits: list[tuple[Any, dict[str, Any]]] = []
    for norm, kind, name in (
        (obs_norm, "NormalizeObservation", "obs_rms"),
        (reward_norm, "NormalizeReward", "return_rms"),
    ):
        if norm is None:
            continue
        wrappers = [layer for layer in layers(env) if is_a(layer, kind)]
        if not wrappers:
            raise ValueError(f"There is no {kind} wrapper in this process's part of {env}.")
        settings = {"epsilon": norm.eps} | ({"gamma": norm.gamma} if name == "return_rms" else {})
        settings |= {"update_running_mean": False} if norm.is_frozen else {}
        distinct = {id(rms := getattr(wrapper, name)): rms for wrapper in wrappers}
        for rms in distinct.values():
            values = numpy_statistics(norm, np.shape(rms.mean), kind)
            edits.append((rms, {**values, "count": values["count"] / len(distinct)}))
        edits += [(wrapper, settings) for wrapper in wrappers]
        if norm.clip is not None:
            warnings.warn(f"{kind} does not clip. Add a wrapper for ±{norm.clip:g}.", stacklevel=2)
    for holder, values in edits:
        for attribute, value in values.items():
            setattr(holder, attribute, value)
