"""Stable-Baselines3's `VecNormalize`."""

import os
import warnings
from typing import Any

from torchnorm import files, options
from torchnorm.envs.stack import is_a, layers
from torchnorm.files.foreign import read_pickle
from torchnorm.files.inert import attributes, class_name, field
from torchnorm.files.kinds import Kind, kind_of
from torchnorm.importers.sb3.inputs import Entries, entries_of_space
from torchnorm.importers.sb3.saved_model import SavedModel
from torchnorm.importers.sb3.weights import split_off_normalizers
from torchnorm.importers.statistics import (
    Imported,
    fill,
    finite_or_none,
    numbers,
    numpy_statistics,
    obs_norm_from,
)
from torchnorm.importers.weights import ByName
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.reward import RewardNorm

FAR_APART, FEW_STEPS = 5, 200


def from_sb3(path_or_vecnormalize: object) -> Imported:
    """Import the statistics of SB3's `VecNormalize`.

    The result has `obs_norm` and `reward_norm`. They are frozen if `training` was False.

    Args:
        path_or_vecnormalize: A `VecNormalize`, or its file from any version of SB3, or the
            zip of a `normalized` model. Reading a file needs neither SB3 nor gym, and runs no code
            in it.
    """
    return read_vec_normalize(path_or_vecnormalize)[0]


def read_vec_normalize(given: object) -> tuple[Imported, Any]:
    """The statistics, and the live or described object that they come from."""
    if not isinstance(given, str | os.PathLike):
        source = _vec_normalize_in(given)
        return _convert(source), source
    with files.blaming(given):
        with files.open_for_reading(given) as file:
            if kind_of(file) is Kind.SB3_MODEL:
                return statistics_in_zip(SavedModel(file)), None
        source = read_pickle(given)
        if "ret_rms" not in attributes(source):
            raise ValueError(f"it holds a {class_name(source)}, not a VecNormalize.")
        return _convert(source), source


def statistics_in_zip(model: SavedModel) -> Imported:
    if (arguments := model.adapter_arguments()) is None:
        raise ValueError("it is a model, not statistics. Give the file from VecNormalize.save.")
    entries = entries_of_space(model.attribute("observation_space"))
    return own_statistics(split_off_normalizers(model.policy_state())[1], entries, arguments)


def own_statistics(
    states: dict[str, ByName], entries: Entries, arguments: dict[str, Any]
) -> Imported:
    """The normalizers of a `normalized` model, from their states and its extractor's arguments."""
    obs_norm, reward_norm = None, None
    if arguments["norm_obs"]:
        obs_norm = ObsNorm(entries.get(None, entries), keys=arguments["norm_obs_keys"])
        obs_norm.load_state_dict(states["obs_norm"])
    if arguments["norm_reward"]:
        reward_norm = RewardNorm()
        reward_norm.load_state_dict(states["reward_norm"])
    return Imported(obs_norm, reward_norm)


def warn_if_mismatched(
    used_vec_normalize: bool | None, steps: object, statistics: Imported
) -> None:
    """Warns if a model of so many `steps` seems not to have been trained with these statistics."""
    if used_vec_normalize is False:
        warnings.warn(
            "This model was last trained without VecNormalize, so with these statistics it is "
            "likely to act badly. Leave them out.",
            stacklevel=3,
        )
    elif statistics.reward_norm is not None and options.is_number(steps):
        seen = float(statistics.reward_norm.running_count)
        if max(steps, seen) > FAR_APART * max(min(steps, seen), FEW_STEPS):
            warnings.warn(
                f"The model has trained for {steps:,.0f} steps, and the statistics have seen "
                f"{seen:,.0f}. If they come from another run, or another time of this one, it may "
                "act badly.",
                stacklevel=3,
            )


def _convert(source: object) -> Imported:
    eps, gamma = (float(numbers(field(source, name))) for name in ("epsilon", "gamma"))
    reward_norm = RewardNorm(gamma, eps=eps, clip=finite_or_none(field(source, "clip_reward")))
    fill(reward_norm, field(source, "ret_rms"))
    obs_norm = None
    if field(source, "norm_obs"):
        obs_norm = obs_norm_from(field(source, "obs_rms"), eps, field(source, "clip_obs"))
    for norm in (obs_norm, reward_norm):
        if norm is not None and not field(source, "training"):
            norm.freeze()
    return Imported(obs_norm, reward_norm, bool(field(source, "norm_reward")))


def _vec_normalize_in(env: object) -> Any:
    found = [x for x in layers(env) if is_a(x, "VecNormalize")] if attributes(env) else []
    if len(found) != 1:
        raise ValueError(f"Expected one VecNormalize, found {len(found)} in {type(env).__name__}.")
    return found[0]


def to_sb3(
    vecnormalize: object, obs_norm: ObsNorm | None = None, reward_norm: RewardNorm | None = None
) -> None:
    """Write statistics, with their `eps`, `clip` and `gamma`, into SB3's `VecNormalize`.

    A frozen `obs_norm` sets `training=False`.

    Args:
        vecnormalize: A `VecNormalize`, or an environment that holds exactly one.
        obs_norm: Replaces its observation statistics.
        reward_norm: Replaces its return statistics. If both are given, their `eps` must be equal.
    """
    target = _vec_normalize_in(vecnormalize)
    given = {norm.eps for norm in (obs_norm, reward_norm) if norm is not None}
    if len(given) != 1:
        raise ValueError("Give obs_norm, reward_norm or both, with one eps: VecNormalize has one.")
    left_out = target.norm_obs if obs_norm is None else reward_norm is None and target.norm_reward
    if left_out and target.epsilon not in given:
        raise ValueError(
            f"eps={given.pop()} would replace VecNormalize's {target.epsilon} for observations and "
            "rewards alike. If that is right, set its `epsilon` to that first."
        )
    edits: list[tuple[Any, dict[str, Any]]] = [(target, {"epsilon": given.pop()})]
    if obs_norm is not None:
        if not target.norm_obs:
            raise ValueError("This VecNormalize has norm_obs=False, so it would ignore obs_norm.")
        pairs = [(target.obs_rms, obs_norm)]
        if isinstance(target.obs_rms, dict):
            if set(target.obs_rms) != set(obs_norm._entry_keys()):
                raise ValueError(
                    f"VecNormalize has the keys {[*target.obs_rms]}, "
                    f"but obs_norm has {obs_norm._entry_keys()}."
                )
            pairs = [(rms, obs_norm[key]) for key, rms in target.obs_rms.items()]
        edits += [
            (rms, numpy_statistics(norm, rms.mean.shape, "VecNormalize")) for rms, norm in pairs
        ]
        edits.append((target, {"clip_obs": obs_norm.clip or float("inf")}))
    if reward_norm is not None:
        settings = {"clip_reward": reward_norm.clip or float("inf"), "gamma": reward_norm.gamma}
        edits += [
            (target.ret_rms, numpy_statistics(reward_norm, (), "VecNormalize")),
            (target, settings),
        ]
    if obs_norm is not None and obs_norm.is_frozen:  # VecNormalize has one flag for both
        edits.append((target, {"training": False}))
    for holder, values in edits:
        vars(holder).update(values)
