"""SB3's `VecEnv`, of which torchnorm checks and records the first environment."""

import re
from typing import Any

import gymnasium as gym
import numpy as np

from torchnorm.envs.record import WITHOUT_EFFECT, Record, record_of, record_of_spec
from torchnorm.envs.stack import core_of, is_a, layers
from torchnorm.normalizers.inputs import Observation
from torchnorm.spaces import map_entries, to_spec

_ADDED_BY_SB3 = "VecMonitor", "VecTransposeImage", "VecCheckNan", "VecVideoRecorder"


class FirstOfVecEnv(gym.Env):
    """A single environment. The others take the same actions, and are not looked at."""

    def __init__(self, venv: Any) -> None:
        self.venv, self._obs_spec = venv, to_spec(venv.observation_space)
        self.record = record_of_vec_env(venv)
        self.observation_space, self.action_space = venv.observation_space, venv.action_space

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[Any, dict[str, Any]]:
        if hasattr(type(core_of(self.venv)), "seed"):
            self.venv.seed(seed)
        return self._first(self.venv.reset()), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, rewards, dones, infos = self.venv.step(np.stack([action] * self.venv.num_envs))
        is_truncated = bool(infos[0].get("TimeLimit.truncated"))
        last = infos[0].get("terminal_observation") if dones[0] else None
        last = self._first(obs) if last is None else last
        return last, float(rewards[0]), bool(dones[0]) and not is_truncated, is_truncated, infos[0]

    def action_masks(self) -> Any:
        return self.venv.env_method("action_masks", indices=0)[0]

    def close(self) -> None:
        self.venv.close()

    def _first(self, obs: Observation) -> Any:
        return map_entries(lambda entry: entry[0], obs, self._obs_spec)


def record_of_vec_env(venv: Any) -> Record | None:
    """Gives None where workers hide arguments that matter, and for a batch of another kind."""
    core = core_of(venv)
    if is_a(core, "DummyVecEnv"):
        record = record_of(core.envs[0])
    elif not is_a(core, "SubprocVecEnv"):
        return None
    else:
        spec = core.get_attr("spec", 0)[0] if core.has_attr("spec") else None
        if spec is None:
            return None
        wrappers = re.findall(
            r"<(\w+)", core.env_method("__str__", indices=0)[0].split(spec.id)[0]
        )[:-1]
        if set(wrappers) - {"TimeLimit", *WITHOUT_EFFECT}:
            return None
        record = record_of_spec(spec)
    outside = [layer for layer in layers(venv) if is_a(layer, "VecEnvWrapper")]
    names = [f"{type(w).__name__}()" for w in reversed(outside) if not is_a(w, *_ADDED_BY_SB3)]
    return {**record, "wrappers": record["wrappers"] + names}
