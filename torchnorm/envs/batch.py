"""A batched environment: gymnasium's vector ones, envpool, and simulators that give tensors.

Masks stand in for every branch on a value, so a step never waits for a simulator's device.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnorm.envs import source
from torchnorm.envs.episode_log import EpisodeLog, Outcome
from torchnorm.envs.own_state import OwnState
from torchnorm.envs.simulators import Autoreset, RawStep, Simulator
from torchnorm.envs.source import MAX_ABS, Episode, Transition
from torchnorm.files.plain_data import heap_tensor
from torchnorm.normalizers.alerts import WarnedOnce
from torchnorm.normalizers.inputs import as_tensor
from torchnorm.spaces import Spec, assemble, pick

SUSPICIOUS_EPISODES = 5


class _Rows(NamedTuple):
    """An observation of every environment. Rows that are not `good` are 0."""

    entries: list[Tensor]  # in the order of the space's leaves
    good: Tensor

    def where(self, mask: Tensor, other: "_Rows") -> "_Rows":
        """These rows where `mask` is true, and the other's elsewhere."""
        pairs = zip(self.entries, other.entries, strict=True)
        entries = [torch.where(_per_row(mask, ours), ours, theirs) for ours, theirs in pairs]
        return _Rows(entries, torch.where(mask, self.good, other.good))

    def equals(self, other: "_Rows", row: int) -> bool:
        pairs = zip(self.entries, other.entries, strict=True)
        return all(torch.equal(ours[row], theirs[row]) for ours, theirs in pairs)


def _per_row(mask: Tensor, like: Tensor) -> Tensor:
    return mask.view(-1, *[1] * (like.ndim - 1))


class BatchSource:
    """A `Source` for one batched environment.

    With `needs_final_obs`, a time-out is valid only if its last observation is known. Unless it
    `is_training`, observations pass as they are, and only a reward that is not finite is bad.
    """

    outcome: Outcome[Tensor]  # of the last step

    def __init__(
        self,
        simulator: Simulator,
        obs_spec: Spec,
        action_spec: Spec,
        device: torch.device,
        seed: int,
        whole_history: bool = False,
        needs_final_obs: bool = False,
        is_training: bool = True,
    ) -> None:
        self.simulator, self.num_envs = simulator, simulator.num_envs
        self._obs_spec, self._leaves, self._action_spec = obs_spec, obs_spec.leaves(), action_spec
        self._device, self._seed = device, seed
        self._whole_history, self._needs_final_obs = whole_history, needs_final_obs
        self._is_training, self.autoreset = is_training, simulator.autoreset()
        self._own_state, self._log = OwnState(simulator.env), EpisodeLog(self.num_envs)
        self._log.lacks_final_obs = is_training and self.autoreset is Autoreset.SAME_STEP
        self._is_assumed = simulator.known_autoreset() is None
        self._log.assumed = self.autoreset if self._is_assumed else None
        self._warned, self._overwritten_finals = WarnedOnce(), 0
        self._rows: _Rows | None = None
        self._actions: list[Tensor] = []
        self.is_disturbed = self._is_inside_simulator = False

    @property
    def skipped_steps(self) -> int:
        return self._log.skipped_steps

    @skipped_steps.setter
    def skipped_steps(self, count: int) -> None:
        self._log.skipped_steps = count

    def _reset(self) -> _Rows:
        self._is_inside_simulator = True
        obs = self.simulator.reset(self._seed)
        self._is_inside_simulator = False
        first = pick(obs, self._leaves[0][0])
        self._gives_tensors = isinstance(first, Tensor)
        self._env_device = first.device if self._gives_tensors else torch.device("cpu")
        self._is_filler = torch.zeros(self.num_envs, dtype=torch.bool, device=self._env_device)
        self._actions, self._steps = [], 0
        self._log.start_over(self.simulator.in_mid_episode())
        self._rows = self._read(obs)
        return self._rows

    def _read(self, obs: Any) -> _Rows:
        """Copies, since simulators reuse their tensors."""
        raw, good = [], None
        for path, leaf in self._leaves:
            values = as_tensor(pick(obs, path), self._env_device).detach()
            source.require_shape(
                source.entry_text(path), values.shape, (self.num_envs, *leaf.shape)
            )
            raw.append(values)
            if values.is_floating_point() and self._is_training:
                fine = _is_in_range(
                    values.reshape(self.num_envs, -1).abs().amax(1), source.largest_value(leaf)
                )
                good = fine if good is None else good & fine
        good = torch.ones_like(self._is_filler) if good is None else good
        entries = []
        for values, (_, leaf) in zip(raw, self._leaves, strict=True):
            values = torch.where(_per_row(good, values), values, 0)
            entries.append(entry := values.to(source.tensor_dtype(leaf)))
            if entry.dtype != values.dtype and not entry.is_floating_point():
                self._log.note_cast((entry != values).any())
        return _Rows(entries, good)

    def _column(self, name: str, values: Any) -> Tensor:
        column = as_tensor(values, self._env_device).detach()
        if column.shape not in ((self.num_envs,), (self.num_envs, 1)):
            source.require_shape(name, column.shape, (self.num_envs,))
        return column.reshape(-1)

    def _as_observation(self, rows: _Rows) -> Any:
        return assemble(self._obs_spec, map(self._to_training_device, rows.entries))

    def _to_training_device(self, tensor: Tensor) -> Tensor:
        # Only a copy towards an accelerator may run ahead of the host.
        return tensor.to(self._device, non_blocking=self._device.type != "cpu")

    def observation(self) -> Any:
        return self._as_observation(self._rows or self._reset())

    def _step_env(self, action: Tensor) -> RawStep:
        given: Tensor | np.ndarray
        if self._gives_tensors:
            given = action.to(self._env_device, copy=True)  # it may keep or change its action
        else:
            given = source.action_array(action, self._action_spec).copy()
            if not np.isfinite(given).all():
                raise RuntimeError(f"The policy gives NaN actions. {source.DIVERGED}")
        self._is_inside_simulator = True
        result = self.simulator.step(given)
        self._is_inside_simulator = False
        return result

    def step(self, action: Tensor, is_sound: Tensor | None = None) -> Transition:
        """Where `is_sound` is false, the step counts as bad."""
        before = self._rows or self._reset()
        self._steps += 1
        if self._whole_history:
            self._actions.append(action.clone())
        obs, reward, terminated, truncated, info = self._step_env(action)
        terminated = self._column("terminated", terminated) != 0
        ended = terminated | self._column("truncated", truncated).bool()
        reward, played = self._column("reward", reward), ~self._is_filler
        timed_out = ended & ~terminated
        self._rows = last = self._read(obs)
        usable = played
        if self._is_assumed and self.simulator.final_obs(info) is not None:
            # Only a simulator that has reset already needs to give those.
            self.autoreset, self._is_assumed, self._log.assumed = Autoreset.SAME_STEP, False, None
        if self.autoreset is Autoreset.NEXT_STEP:
            self._is_filler = ended
        elif self.autoreset is Autoreset.DISABLED:
            if ended.any():
                reward = reward.clone()  # a reset may clear it
                mask = ended.clone() if self._gives_tensors else ended.numpy().copy()
                self._rows = self._read(self.simulator.reset_some(mask)).where(ended, last)
        elif (final := self._final_rows(info, last)) is not None:
            if not self._gives_tensors and self._is_training:
                self._check_final_rows(before, final, last, ended)
            last = final.where(ended, last)
        else:
            last = before.where(ended, last)
            usable = ~timed_out if self._needs_final_obs else played
        has_reward = _is_in_range(reward.abs()) if self._is_training else reward.isfinite()
        sound = has_reward & played & before.good & last.good
        if is_sound is not None:
            sound &= is_sound.to(self._env_device)
        reward, valid = torch.where(has_reward, reward, 0).double(), sound & usable
        self.outcome = Outcome(reward, played, ended, timed_out, played & ~sound)
        self._log.add(self.outcome)
        flags = map(self._to_training_device, (terminated & valid, ended | ~valid, valid))
        return Transition(
            self._as_observation(before),
            action,
            self._to_training_device(
                reward * played if self.autoreset is Autoreset.NEXT_STEP else reward
            ),
            self._as_observation(last),
            *flags,
        )

    def _final_rows(self, info: Any, others: _Rows) -> _Rows | None:
        """The last observations of the episodes that have just ended, if they are given."""
        final = self.simulator.final_obs(info)
        # Some simulators give them only in steps that end an episode.
        self._log.lacks_final_obs &= final is None
        if not (isinstance(final, np.ndarray) and final.dtype == object):
            return None if final is None else self._read(final)
        entries = []  # gymnasium gives one observation or None per environment
        for (path, _), other in zip(self._leaves, others.entries, strict=True):
            unused = other[0].numpy()
            entries.append(np.stack([unused if one is None else pick(one, path) for one in final]))
        return self._read(assemble(self._obs_spec, iter(entries)))

    def _check_final_rows(self, before: _Rows, final: _Rows, first: _Rows, ended: Tensor) -> None:
        """gymnasium's batches keep a last observation without copying it, and then reset."""
        for env in ended.nonzero().flatten().tolist()[:1]:
            is_overwritten = final.equals(first, env) and not final.equals(before, env)
            self._overwritten_finals = (self._overwritten_finals + 1) * is_overwritten
        if self._overwritten_finals >= SUSPICIOUS_EPISODES:
            self._warned.warn(
                "overwritten",
                "The last observation of every episode equals the first of the next. If the "
                "environment reuses its array, a reset overwrites it: let step() return a copy.",
            )

    def is_on_host(self) -> bool:
        return self._rows is not None and not self._gives_tensors

    def finished_episodes(self) -> list[Episode]:
        skipped, episodes = self.skipped_steps, self._log.read()
        if self._is_training and self.skipped_steps > skipped:
            self._warned.warn("bad", source.BAD_VALUES)
        return episodes

    def restart(self, steps: int) -> None:
        if self._is_inside_simulator:
            self.simulator.recover()
            self._is_inside_simulator = False
        self._rows, self._seed = None, source.seed_for(self._seed, steps)

    def state_dict(self) -> dict[str, Any]:
        if self._rows is None:
            return {"kind": "batch", "seed": self._seed}
        heap = bytearray()
        return {
            "kind": "batch",
            "seed": self._seed,
            "steps": self._steps,
            "obs": [entry.cpu() for entry in self._rows.entries],
            "good": self._rows.good.cpu(),
            "is_filler": self._is_filler.cpu(),
            "episodes": self._log.state_dict(),
            "own_state": self._own_state.save(heap),
            "heap": heap_tensor(heap),
            "actions": torch.stack(self._actions).cpu() if self._actions else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[int]:
        if state["kind"] == "batch" and self._restore(state):
            return []
        # A seed of its own, or the run would play its first episodes again.
        self._rows = None
        self._seed = source.seed_for(state.get("seed", self._seed), state.get("steps", 0))
        return list(range(self.num_envs))

    def _restore(self, state: dict[str, Any]) -> bool:
        if "obs" not in state:  # no episode had begun
            self._seed = state["seed"]
            return True
        has_own_state = state["own_state"] is not None and self._own_state.is_complete
        if not has_own_state and state["actions"] is None:
            return False
        self._seed = state["seed"]
        self._reset()
        saved = [entry.to(self._env_device) for entry in state["obs"]]
        actions = [] if state["actions"] is None else list(state["actions"].to(self._device))
        own_state = state["own_state"], state["heap"], self._env_device
        if not (has_own_state and self._own_state.load(*own_state)):
            for action in actions:
                self.step(action)
            assert self._rows is not None
            if not all(map(torch.equal, self._rows.entries, saved)):
                return False
        self._rows, self._actions = _Rows(saved, state["good"].to(self._env_device)), actions
        self._steps = state["steps"]
        self._is_filler = state["is_filler"].to(self._env_device)
        self._log.load_state_dict(state["episodes"])
        return True

    def doubt_after_restoring(self) -> str | None:
        return None  # it is restored only by its own state, or by all of its actions

    def why_not_restored(self) -> str:
        return (
            "A batch can be restored if it has state_dict() and load_state_dict(), or if a seed "
            "makes it repeatable and it is trained with whole_history."
        )

    def close(self) -> None:
        if hasattr(self.simulator.env, "close"):
            self.simulator.env.close()


def _is_in_range(magnitude: Tensor, limit: float = MAX_ABS) -> Tensor:
    """Whether it is within `limit`, which NaN is not. float16 would round that to infinity."""
    return (magnitude.float() if magnitude.element_size() < 4 else magnitude) <= limit
