"""Single environments, stepped one after the other. Every episode has a seed of its own.

Pickling would silently lose a MuJoCo environment's state, so restoring plays the actions again.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnorm.envs import source
from torchnorm.envs.own_state import OwnState, has_box2d_world, visible_state
from torchnorm.envs.source import MAX_ABS, CutEpisode, Episode, Listener, Transition
from torchnorm.files.plain_data import heap_tensor
from torchnorm.normalizers.alerts import WarnedOnce
from torchnorm.normalizers.inputs import Observation
from torchnorm.spaces import Spec, assemble, entry_text, pick

RESET_ATTEMPTS = 10
Entries = list[np.ndarray]  # an observation, in the order of its space's leaves


class _Step(NamedTuple):
    next_obs: Entries
    reward: float
    terminated: bool
    ended: bool
    valid: bool


class _LoggedEnv:
    """One environment, with the seeds and actions that lead to its present state."""

    def __init__(self, env: Any, obs_spec: Spec, key: tuple[int, ...], whole_history: bool) -> None:
        self.env, self.own_state = env, OwnState(env)
        self._leaves, self._key, self._whole_history = obs_spec.leaves(), key, whole_history
        self.next_episode = 0
        self.lengths: list[int] = []  # of the logged episodes, the running one last
        self.actions = bytearray()
        self.total = 0.0
        self.obs: Entries = []
        self.has_lost_values = False
        self.info: Any = {}

    def _read(self, obs: Observation) -> Entries | None:
        """Copies, since environments reuse their arrays. None if a value is bad."""
        entries = []
        for path, leaf in self._leaves:
            raw = np.asarray(pick(obs, path))
            if raw.dtype.hasobject:
                raw = raw.astype(float)
            if raw.shape != leaf.shape:
                source.require_shape(entry_text(path), raw.shape, leaf.shape)
            limit = source.largest_value(leaf)
            surely_fine = raw.dtype.kind != "f" or float(np.vdot(raw, raw)) <= limit
            if not (surely_fine or float(np.abs(raw).max()) <= limit):
                return None
            entries.append(entry := raw.astype(leaf.dtype))
            if entry.dtype.kind != "f" and entry.dtype != raw.dtype and (entry != raw).any():
                self.has_lost_values = True
        return entries

    def seed_of(self, episode: int) -> int:
        return source.seed_for(*self._key, episode)

    def _reset(self, episode: int) -> Any:
        return self.env.reset(seed=self.seed_of(episode))[0]

    def start_episode(self) -> None:
        for _ in range(RESET_ATTEMPTS):
            if not self._whole_history:
                self.lengths, self.actions = [], bytearray()
            obs = self._read(self._reset(self.next_episode))
            self.next_episode += 1
            self.lengths.append(0)
            if obs is not None:
                self.obs, self.total = obs, 0.0
                return
            warnings.warn(
                "A reset gave NaN or infinity; trying again.", RuntimeWarning, stacklevel=1
            )
        raise RuntimeError(f"{RESET_ATTEMPTS} resets in a row gave NaN or infinite observations.")

    def step(self, action: Any) -> _Step:
        """A bad value ends the episode. The caller starts the next one."""
        self.actions += action.tobytes()
        self.lengths[-1] += 1
        raw_obs, reward, terminated, ended, self.info = step_single(self.env, action)
        obs = self._read(raw_obs)
        if obs is None or not abs(reward) <= MAX_ABS:
            return _Step(self.obs, 0.0, False, True, False)
        self.obs, self.total = obs, self.total + reward
        return _Step(obs, reward, terminated, ended, True)

    def replay(self, action_spec: Spec) -> bool:
        """Whether playing the log again leads to `obs` and `total`."""
        log = np.frombuffer(self.actions[:], action_spec.dtype)
        actions = iter(log.reshape(-1, *action_spec.shape))
        for episode, length in enumerate(self.lengths, self.next_episode - len(self.lengths)):
            obs, total, ended = self._reset(episode), 0.0, False
            for _ in range(length):
                action = next(actions)
                if not ended:
                    obs, reward, _, ended, _ = step_single(self.env, action)
                    total += reward
        entries = self._read(obs)
        return (
            entries is not None
            and not ended
            and math.isclose(total, self.total, rel_tol=0)
            and all(map(np.array_equal, entries, self.obs))
        )


def _doubt_about(logged: _LoggedEnv, saved: dict[str, str]) -> str | None:
    """For an environment that has replayed its log to the saved observation."""
    has_whole_history = len(logged.lengths) == logged.next_episode
    if has_box2d_world(logged.env) and not has_whole_history:
        return "In Box2D an episode depends on earlier ones, in ways that show only later."
    now = visible_state(logged.env)
    if changed := [name for name, checksum in saved.items() if now.get(name, checksum) != checksum]:
        return f"The environment shows its saved observation, but {changed[0]} is not as it was."
    return None


def step_single(env: Any, action: object) -> tuple[Any, float, bool, bool, Any]:
    """As `env.step` gives it, but with whether the episode has ended in place of `truncated`."""
    if len(result := env.step(action)) != 5:
        raise TypeError("env.step must return (obs, reward, terminated, truncated, info).")
    obs, reward, terminated, truncated, info = result
    terminated = bool(terminated is not None and one_number("terminated", terminated))
    ended = bool(truncated is not None and one_number("truncated", truncated)) or terminated
    return obs, one_number("reward", reward), terminated, ended, info


def one_number(name: str, value: Any) -> float:
    if isinstance(value, float | int | np.generic):
        return float(value)
    if math.prod(shape := np.shape(value)) != 1:
        source.require_shape(name, shape, ())
    return float(value.item() if hasattr(value, "item") else np.asarray(value).item())


class SerialSource:
    has_seeds = True

    def __init__(
        self,
        envs: list[object],
        obs_spec: Spec,
        action_spec: Spec,
        device: torch.device,
        key: tuple[int, ...],
        whole_history: bool,
    ) -> None:
        self.num_envs, self.skipped_steps = len(envs), 0
        self._envs = [
            _LoggedEnv(env, obs_spec, (*key, i), whole_history) for i, env in enumerate(envs)
        ]
        self._obs_spec, self._action_spec = obs_spec, action_spec
        self._dtypes = [source.indexable_dtype(leaf) for _, leaf in obs_spec.leaves()]
        self._device = None if device.type == "cpu" else device
        self._obs: Any = None
        self._finished: list[tuple[int, Episode]] = []  # with the step at which each ended
        self._steps = 0
        self._warned = WarnedOnce()
        self._doubt: str | None = None

    def _tensor(self, rows: object, dtype: Any = None) -> Tensor:
        tensor = torch.from_numpy(np.array(rows, dtype))
        return tensor if self._device is None else tensor.to(self._device, non_blocking=True)

    def _stacked(self, observations: Sequence[Entries]) -> Any:
        """Gives one observation of each environment as a batch of tensors."""
        entries = zip(*observations, strict=True)
        return assemble(self._obs_spec, map(self._tensor, entries, self._dtypes))

    def observation(self) -> Any:
        if self._obs is None:
            for logged in self._envs:
                if not logged.obs:
                    logged.start_episode()
            self._obs = self._stacked([logged.obs for logged in self._envs])
        return self._obs

    def step(self, action: Tensor, record: Listener | None = None) -> Transition:
        obs, actions = self.observation(), source.action_array(action, self._action_spec)
        if not math.isfinite(sum(actions.ravel().tolist())):
            raise RuntimeError(f"The policy gives NaN actions. {source.DIVERGED}")
        # A copy, since an environment may clip its action in place.
        steps = list(map(_LoggedEnv.step, self._envs, actions.copy()))
        self._steps += 1
        next_obs, reward, terminated, ended, valid = zip(*steps, strict=True)
        self._obs = next_obs = self._stacked(next_obs)
        if any(ended):
            self._end_episodes(steps)
        flags = map(self._tensor, (terminated, ended, valid))
        step = Transition(obs, action, self._tensor(reward, np.float64), next_obs, *flags)
        if record is not None:
            record(step)
        return step

    def info(self) -> list[object]:
        return [logged.info for logged in self._envs]

    def figures(self) -> dict[str, float]:
        return {}

    def _end_episodes(self, steps: list[_Step]) -> None:
        self._obs = None
        for i, (logged, step) in enumerate(zip(self._envs, steps, strict=True)):
            if step.ended:
                kind = Episode if step.valid else CutEpisode
                self._finished.append((self._steps, kind(logged.total, logged.lengths[-1], i, 0)))
                logged.start_episode()
            if not step.valid:
                self._warned.warn("bad", source.BAD_VALUES)
                self.skipped_steps += 1

    def seed_of(self, step: Transition) -> int:
        logged = self._envs[0]
        return logged.seed_of(logged.next_episode - 1 - int(step.ended[0]))

    def is_on_host(self) -> bool:
        return True

    def finished_episodes(self) -> list[Episode]:
        if any(logged.has_lost_values for logged in self._envs):
            self._warned.warn("cast", source.LOSSY_CAST)
        finished, self._finished = self._finished, []
        return [episode._replace(steps_ago=self._steps - step) for step, episode in finished]

    def restart(self, steps: int) -> None:
        self._obs = None
        for logged in self._envs:
            logged.obs, logged.lengths, logged.actions = [], [], bytearray()
            logged.next_episode = max(logged.next_episode, steps + 1)

    def state_dict(self) -> dict[str, object]:
        envs, heap = self._envs, bytearray()
        if not all(logged.obs for logged in envs):
            return {"kind": "serial", "next_episodes": [logged.next_episode for logged in envs]}
        entries = zip(*(logged.obs for logged in envs), strict=True)
        actions = bytearray().join(logged.actions for logged in envs)
        return {
            "kind": "serial",
            "next_episodes": [logged.next_episode for logged in envs],
            "totals": [logged.total for logged in envs],
            "lengths": [logged.lengths for logged in envs],
            "actions": heap_tensor(actions),
            "obs": [torch.from_numpy(np.array(entry)) for entry in entries],
            "own_states": [logged.own_state.save(heap) for logged in envs],
            "heap": heap_tensor(heap),
            "visible_state": visible_state(envs[0].env),
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[int]:
        if state["kind"] != "serial":
            return list(range(self.num_envs))
        if "obs" not in state:  # no episode had begun
            for logged, episode in zip(self._envs, state["next_episodes"], strict=True):
                logged.next_episode = episode
            return []
        action_bytes = self._action_spec.size * np.dtype(self._action_spec.dtype).itemsize
        logs = state["actions"].split([sum(row) * action_bytes for row in state["lengths"]])
        lost, self._obs = [], None
        for i, (logged, log) in enumerate(zip(self._envs, logs, strict=True)):
            logged.next_episode, logged.total = state["next_episodes"][i], state["totals"][i]
            logged.lengths, logged.actions = list(state["lengths"][i]), bytearray(log.numpy())
            logged.obs = [entry[i].numpy() for entry in state["obs"]]
            # Replaying comes first even so: it also restores wrappers, such as the time limit.
            replayed = logged.replay(self._action_spec)
            loaded = logged.own_state.load(state["own_states"][i], state["heap"])
            if not (replayed or (loaded and logged.own_state.is_complete)):
                lost.append(i)
                logged.start_episode()
            elif not (loaded and logged.own_state.is_complete) and self._doubt is None:
                self._doubt = _doubt_about(logged, state.get("visible_state", {}) if i == 0 else {})
        return lost

    def doubt_after_restoring(self) -> str | None:
        return self._doubt

    def why_not_restored(self) -> str:
        return "If episodes affect later ones, train with whole_history."

    def close(self) -> None:
        for logged in self._envs:
            logged.env.close()
