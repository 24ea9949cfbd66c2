"""Records the first steps of an SB3 model's training, for `verify` to replay."""

import contextlib
import math
import secrets
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecTransposeImage,
)

from torchnorm.envs.sb3 import record_of_vec_env
from torchnorm.envs.source import Transition
from torchnorm.envs.stack import core_of
from torchnorm.files import archive
from torchnorm.importers.sb3.saved_model import PROBE
from torchnorm.info.policy_info import PolicyInfo
from torchnorm.info.step_model import (
    ROWS_PER_UPDATE,
    new_step_model,
    step_model_in,
    step_model_section,
    vector_entries,
)
from torchnorm.normalizers.inputs import CPU, Observation, as_tensor
from torchnorm.policy.conversion import as_policy
from torchnorm.policy.recording import Recorder, probe_sections
from torchnorm.spaces import assemble, map_entries, pick, to_spec

ToEnv = Callable[[np.ndarray], np.ndarray]  # from a buffer's actions to the environment's
_EVERY, _STEPS_PER_UPDATE = 3, 32  # for the step model of an off-policy algorithm
_DRAWN_SEEDS_START = 1 << 64  # gymnasium seeds an environment that has no seed with 128 random bits


def seed_of_next_reset(env: VecEnv) -> int | None:
    """The first environment's. It gets one here, unless that would change a run that repeats."""
    if not isinstance(core := core_of(env), DummyVecEnv | SubprocVecEnv):
        return None
    if (pending := getattr(core, "_seeds", [None])[0]) is not None:
        return int(pending)
    if (
        core.has_attr("np_random_seed")
        and min(core.get_attr("np_random_seed")) >= _DRAWN_SEEDS_START
    ):
        core.seed(seed := secrets.randbits(30))
        return seed
    return None


class Recording(VecEnvWrapper):
    """The environment as the algorithm sees it until the first episode has been recorded.

    Later episodes have no seed, and could not be replayed. Without `seed`, not even this one can.
    """

    def __init__(self, venv: VecEnv, first_obs: object, seed: int | None) -> None:
        super().__init__(venv)
        self.has_turned_images = isinstance(venv, VecTransposeImage)
        raw = venv.venv if isinstance(venv, VecTransposeImage) else venv
        spaces = to_spec(raw.observation_space), to_spec(raw.action_space)
        self.info = PolicyInfo(*spaces, record=record_of_vec_env(venv))
        self.recorder, self._seed, self.has_seeds = Recorder(*spaces), seed, seed is not None
        self._obs = None if first_obs is None else self._first_raw(first_obs)

    def seed_of(self, step: Transition) -> int:
        assert self._seed is not None
        return self._seed

    def reset(self) -> Any:
        self.recorder.interrupt()
        return self.venv.reset()

    def step_async(self, actions: Any) -> None:
        self._actions = actions.copy()  # an environment may clip them in place
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self.venv.step_wait()
        if self.recorder.phase != "done":
            before, self._obs = self._obs, self._first_raw(obs)
            action, ended = as_tensor(self._actions[:1], CPU), as_tensor(dones[:1], CPU).bool()
            reward, never = as_tensor(rewards[:1], CPU).double(), torch.zeros_like(ended)
            before = self._obs if before is None else before
            step = Transition(before, action, reward, self._obs, never, ended, ~never)
            if dones[0] and self.has_seeds:  # a reset may have overwritten its last observation
                self.recorder.record_reset(step, self)
                self.recorder.interrupt()
            else:
                self.recorder.record_if_finite(step, self)
        return obs, rewards, dones, infos

    def _first_raw(self, obs: object) -> object:
        """Copies the first environment's observation, with images as the environment gave them."""
        entries = []
        for path, leaf in self.info.obs_spec.leaves():
            entry = as_tensor(pick(obs, path), CPU)[:1].clone()
            entries.append(entry if entry.shape[1:] == leaf.shape else entry.movedim(1, -1))
        return assemble(self.info.obs_spec, iter(entries))


class StepCollector:
    """Feeds a step model from a share of the steps, in batches."""

    def __init__(self, model: BaseAlgorithm) -> None:
        self._spec, stored = to_spec(model.observation_space), None
        with contextlib.suppress(ValueError):
            stored = step_model_in(archive.from_text(getattr(model, PROBE, None)))
        self.model = stored or new_step_model(self._spec, to_spec(model.action_space))
        self._paths = [path for path, _ in vector_entries(self._spec).leaves()]
        self._pending: list[tuple[np.ndarray, ...]] = []
        self._steps = 0

    def _joined(self, obs: Observation) -> np.ndarray:
        return np.concatenate([pick(obs, path) for path in self._paths], -1)

    def add_rollout(self, buffer: Any, to_env: ToEnv) -> None:
        if self.model is not None:
            envs = slice(max(ROWS_PER_UPDATE // buffer.buffer_size, 1))
            obs = self._joined(map_entries(lambda x: x[:, envs], buffer.observations, self._spec))
            actions, is_whole = (
                to_env(buffer.actions[:-1, envs]),
                buffer.episode_starts[1:, envs] == 0,
            )
            self.model.update(obs[:-1], actions.reshape(*is_whole.shape, -1), obs[1:], is_whole)

    def add_step(
        self, obs: Any, action: np.ndarray, to_env: ToEnv, next_obs: Observation, dones: Any
    ) -> None:
        self._steps += 1
        if self.model is None or self._steps % _EVERY:
            return
        step = (
            self._joined(obs),
            np.array(to_env(action)).reshape(len(dones), -1),
            self._joined(next_obs),
            np.logical_not(dones),
        )
        self._pending.append(step)
        if len(self._pending) == _STEPS_PER_UPDATE:
            self.model.update(*map(np.concatenate, zip(*self._pending, strict=True)))
            self._pending.clear()


def refresh_probe(
    model: BaseAlgorithm, recording: Recording | None, steps: StepCollector | None
) -> None:
    """Stores the recorded steps, with the policy's present actions for them, in an attribute.

    It is text, which SB3 saves and loads without torchnorm's help.
    """
    try:
        if recording is not None and (trace := recording.recorder.trace()) is not None:
            info = recording.info
        elif text := getattr(model, PROBE, None):
            info = PolicyInfo().completed_by(archive.from_text(text), needs_probe=True)
            assert info.probe is not None
            trace = info.probe.trace
        else:
            return
        policy = as_policy(model, info=info)
        recent = statistics.fmean(
            [episode["r"] for episode in model.ep_info_buffer or ()] or [math.nan]
        )
        sections = info.environment_section() | probe_sections(trace, policy, recent, True)
        sections |= step_model_section((steps or StepCollector(model)).model)
        setattr(model, PROBE, archive.to_text({**sections, "steps": int(model.num_timesteps)}))
    except Exception as error:  # nothing here may keep a model from being saved
        vars(model).pop(PROBE, None)
        warnings.warn(f"The model gets no probe for torchnorm.verify: {error}", stacklevel=3)
