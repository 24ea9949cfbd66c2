"""Turns a normalized SB3 model back into the two files that SB3 itself would have written."""

import io
import pickle
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file, save_to_zip_file
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from torchnorm import files
from torchnorm.adapters._sb3_policy import without_normalizers
from torchnorm.adapters.sb3_extractor import NormalizingExtractor
from torchnorm.importers import to_sb3
from torchnorm.importers.sb3.inputs import entries_of_space, is_image
from torchnorm.importers.sb3.saved_model import CHANNELS, NEEDS_STATISTICS, PROBE
from torchnorm.importers.sb3.vec_normalize import own_statistics
from torchnorm.importers.sb3.weights import split_off_normalizers
from torchnorm.spaces import to_spec


def to_stock(
    model_or_path: BaseAlgorithm | files.FilePath,
    zip_path: files.FilePath,
    vecnormalize_path: files.FilePath,
) -> None:
    """Write a normalized model as a stock zip and a `VecNormalize` file, which need no torchnorm.

    Args:
        model_or_path: A model from `normalized`, or its zip, whose code SB3 runs to open it.
        zip_path: The zip to write.
        vecnormalize_path: The file to write for `VecNormalize.load`.
    """
    source: Any = model_or_path
    if isinstance(model_or_path, BaseAlgorithm):
        model_or_path.save(source := io.BytesIO())
    data, weights, variables = load_from_zip_file(source, device="cpu")
    if (
        data is None
        or data["policy_kwargs"].get("features_extractor_class") is not NormalizingExtractor
    ):
        raise ValueError("This model holds no statistics, so it is a stock one already.")
    arguments = data["policy_kwargs"]["features_extractor_kwargs"]
    if arguments.get("stacks"):
        raise ValueError(
            "This model was imported from VecNormalize and VecFrameStack. Pass on those two files."
        )
    all_weights: Any = weights
    all_weights["policy"], states = split_off_normalizers(all_weights["policy"])
    norms = own_statistics(states, entries_of_space(data["observation_space"]), arguments)
    space = data["observation_space"]
    env = _SpacesOnly(
        _channels_last(space) if data.get(CHANNELS) != "first" else space, data["action_space"]
    )
    given = [norm for norm in (norms.obs_norm, norms.reward_norm) if norm is not None]
    wrapper = VecNormalize(
        DummyVecEnv([lambda: env]),
        training=not all(norm.is_frozen for norm in given),
        norm_obs=arguments["norm_obs"],
        norm_reward=arguments["norm_reward"],
        norm_obs_keys=arguments["norm_obs_keys"],
    )
    if given:
        to_sb3(wrapper, norms.obs_norm, norms.reward_norm)
    data = {name: value for name, value in data.items() if name not in (PROBE, CHANNELS)}
    data[NEEDS_STATISTICS] = arguments["norm_obs"]
    data["policy_kwargs"] = without_normalizers(data["policy_kwargs"])
    data["_last_original_obs"], data["_last_obs"] = data["_last_obs"], None  # which was raw
    with files.replacing(zip_path) as model_file, files.replacing(vecnormalize_path) as stats_file:
        pickle.dump(wrapper, stats_file)
        stock: Any = model_file
        save_to_zip_file(stock, data, all_weights, variables)


class _SpacesOnly(gym.Env):
    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space


def _channels_last(space: Any) -> gym.Space:
    """`VecNormalize` goes around the environment before SB3 turns its images."""
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict([(key, _channels_last(entry)) for key, entry in space.items()])
    if not is_image(to_spec(space)):
        return space
    return gym.spaces.Box(0, 255, (*space.shape[1:], space.shape[0]), space.dtype)
