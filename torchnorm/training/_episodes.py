"""One environment that restarts itself, and whose state can be saved as seeds and actions.

Pickling would silently lose a MuJoCo environment's state, so restoring plays the actions again.
"""

import math
import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from torchnorm.nested import path_text, pick
from torchnorm.spaces import Spec

MAX_ABS = 1e20
RESET_ATTEMPTS = 10


class Step(NamedTuple):
    next_obs: list[np.ndarray]  # one array per entry; the episode's last one where it ended
    reward: float
    terminated: bool
    ended: bool
    valid: bool  # False where the simulator gave NaN or infinity; that ends the episode


class Episodes:
    def __init__(
        self, env: Any, specs: tuple[Spec, Spec], key: tuple[int, ...], whole_history: bool
    ) -> None:
        self.env = env
        self._leaves: list[tuple[tuple[Hashable, ...], Spec]] = specs[0].leaves()
        self._action_spec = specs[1]
        self._key = key
        self._whole_history = whole_history
        self._next_episode = 0
        self._lengths: list[int] = []  # of the logged episodes, the running one last
        self._actions = bytearray()
        self.finished_returns: list[float] = []
        self.total = 0.0
        self.obs: list[np.ndarray] = []

    def _read(self, obs: Any) -> list[np.ndarray] | None:
        """Copies, since environments reuse their arrays. None if a value is bad."""
        arrays = []
        for path, leaf in self._leaves:
            array = np.array(pick(obs, path), leaf.dtype)
            if array.shape != leaf.shape:
                raise ValueError(
                    f"observation{path_text(path)} has shape {array.shape}, "
                    f"but the environment's space says {leaf.shape}."
                )
            surely_fine = array.dtype.kind != "f" or float(np.vdot(array, array)) <= MAX_ABS
            if not (surely_fine or float(np.abs(array).max()) <= MAX_ABS):
                return None
            arrays.append(array)
        return arrays

    def _reset(self, episode: int) -> Any:
        seed = np.random.SeedSequence([*self._key, episode]).generate_state(1)[0] >> 1
        return self.env.reset(seed=int(seed))[0]

    def start_episode(self) -> None:
        for _ in range(RESET_ATTEMPTS):
            if not self._whole_history:
                self._lengths, self._actions = [], bytearray()
            obs = self._read(self._reset(self._next_episode))
            self._next_episode += 1
            self._lengths.append(0)
            if obs is not None:
                self.obs, self.total = obs, 0.0
                return
            warnings.warn(
                "A reset gave NaN or infinity; trying again.", RuntimeWarning, stacklevel=1
            )
        raise RuntimeError(f"{RESET_ATTEMPTS} resets in a row gave NaN or infinite observations.")

    def step(self, action: Any) -> Step:
        self._actions += action.tobytes()
        self._lengths[-1] += 1
        if len(result := self.env.step(action)) != 5:
            raise TypeError("env.step must return (obs, reward, terminated, truncated, info).")
        raw_obs, raw_reward, terminated, truncated, _ = result
        obs, reward = self._read(raw_obs), float(raw_reward)
        if obs is None or not abs(reward) <= MAX_ABS:
            step = Step(self.obs, 0.0, False, True, False)
        else:
            step = Step(obs, reward, bool(terminated), bool(terminated or truncated), True)
        self.obs, self.total = step.next_obs, self.total + step.reward
        if step.ended:
            self.finished_returns.append(self.total)
            self.start_episode()
        return step

    def state(self) -> dict[str, Any]:
        return {
            "next_episode": self._next_episode,
            "lengths": torch.tensor(self._lengths, device="cpu"),
            "actions": torch.from_numpy(np.array(self._actions, np.uint8)),
            "obs": [torch.from_numpy(array) for array in self.obs],
            "total": self.total,
        }

    def restore(self, state: dict[str, Any]) -> bool:
        """Whether playing the log again led to the saved state. If not, a new episode starts."""
        self._next_episode, self._lengths = state["next_episode"], state["lengths"].tolist()
        self._actions = bytearray(state["actions"].numpy())
        spec = self._action_spec
        actions = iter(np.frombuffer(self._actions[:], spec.dtype).reshape(-1, *spec.shape))
        for episode, length in enumerate(self._lengths, self._next_episode - len(self._lengths)):
            obs, total, ended = self._reset(episode), 0.0, False
            for _ in range(length):
                action = next(actions)
                if not ended:
                    obs, reward, terminated, truncated, _ = self.env.step(action)
                    total, ended = total + float(reward), terminated or truncated
        arrays = self._read(obs)
        if (
            arrays is not None
            and not ended
            and math.isclose(total, state["total"], rel_tol=0)
            and all(map(np.array_equal, arrays, [saved.numpy() for saved in state["obs"]]))
        ):
            self.obs, self.total = arrays, total
            return True
        self.start_episode()
        return False
