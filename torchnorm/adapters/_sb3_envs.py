"""What a normalized SB3 model needs of environments and their spaces, and how it scales rewards."""

import dataclasses
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from torchnorm.agents.encoders import Layout
from torchnorm.envs.stack import normalized_by
from torchnorm.importers.sb3.inputs import Preprocessing, entries_of_space, spec_of
from torchnorm.normalizers.inputs import Observation
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.reward import RewardNorm
from torchnorm.spaces import entry_text, to_spec


def require_raw(env: object, what: str, role: str = "environment") -> None:
    """Refuses an environment whose `what`, "observations" or "rewards", are normalized."""
    if wrapper := normalized_by(env, what):
        raise ValueError(
            f"The {role} has {wrapper}, so its {what} would be normalized twice. Remove that: "
            "a normalized model takes raw values."
        )


def stacked_layout(obs_norm: ObsNorm, vec_normalize: object, model: Any) -> Layout | None:
    """How the model's frames lie, if it stacked them after `VecNormalize` had normalized them."""
    entries, actions = entries_of_space(model.observation_space), spec_of(model.action_space)
    try:
        layout = (
            Preprocessing(obs_norm, vec_normalize, True, None, lambda key: 0)
            .inputs(entries, actions)
            .layout
        )
    except ValueError:
        return None
    if layout[0].frames == 1:
        return None
    # The policy gets every image with its channels first.
    return tuple(dataclasses.replace(r, frame_dim=-3) if r.channels_last else r for r in layout)


def require_fit(obs_norm: ObsNorm, space: spaces.Space) -> None:
    shapes = {path: leaf.shape for path, leaf in to_spec(space).leaves()}
    for path, norm in obs_norm._leaves():
        if shapes.get(path) != (shape := norm._sample().shape):
            raise ValueError(
                f"The statistics are for an {entry_text(path)} of shape {shape}, but the "
                f"model takes {space}. Were they saved for another environment?"
            )


def keys_to_normalize(space: spaces.Space, chosen: list[str] | None) -> list[str] | None:
    """None for a space without keys."""
    is_dict = isinstance(space, spaces.Dict)
    entries = space.spaces if isinstance(space, spaces.Dict) else {"": space}
    usable = [k for k, v in entries.items() if isinstance(v, spaces.Box) and not is_image_space(v)]
    if not usable or chosen == []:
        raise ValueError(
            f"There is nothing to normalize in {space}: it takes a Box that is no image, since "
            "SB3 scales images itself. Pass norm_obs=False to scale only the rewards."
        )
    if chosen is None:
        return usable if is_dict else None
    if not is_dict:
        raise ValueError(f"norm_obs_keys needs a Dict observation space, but this is {space}.")
    if isinstance(chosen, str) or not set(chosen) <= set(usable):
        raise ValueError(
            f"norm_obs_keys must be a list of Box entries that are no images, got {chosen!r}. "
            f"These are: {usable}."
        )
    return list(chosen)


def evaluation_envs(callback: object) -> list[object]:
    """Those of every `EvalCallback` in `callback`, however it is nested."""
    if callback is None:
        return []
    listed = callback if isinstance(callback, list) else getattr(callback, "callbacks", ())
    children = [*listed, getattr(callback, "callback", None)]
    own = [callback.eval_env] if hasattr(callback, "eval_env") else []
    return own + [env for child in children for env in evaluation_envs(child)]


class ScaledRewards(VecEnvWrapper):
    """The environment as an on-policy algorithm sees it while it collects a rollout."""

    def __init__(self, venv: VecEnv, reward_norm: RewardNorm) -> None:
        super().__init__(venv)
        self.reward_norm = reward_norm

    def reset(self) -> Any:
        self.reward_norm.reset_returns()
        return self.venv.reset()

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self.venv.step_wait()
        self.reward_norm.update(rewards, dones)  # not `observe`: SB3 collects in eval mode
        return obs, _scaled(rewards, self.reward_norm), dones, infos


class ScaledSamples:
    """Takes the place of the `VecNormalize` that a replay buffer passes its samples through."""

    def __init__(self, reward_norm: RewardNorm) -> None:
        self.reward_norm = reward_norm

    def normalize_obs(self, obs: Observation) -> Any:
        return obs  # the policy does it

    def normalize_reward(self, rewards: np.ndarray) -> np.ndarray:
        return _scaled(rewards, self.reward_norm)


def _scaled(rewards: np.ndarray, reward_norm: RewardNorm) -> np.ndarray:
    return reward_norm(rewards).cpu().numpy()
