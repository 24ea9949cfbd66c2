"""A batched environment: gymnasium's vector ones, envpool, and simulators that give tensors.

Masks stand in for every branch on a value, so a step never waits for a simulator's device.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnorm._compat.torch_internals import mark_static
from torchnorm.envs import source
from torchnorm.envs.episode_log import EpisodeLog, Outcome, SimulatorLog
from torchnorm.envs.own_state import OwnState
from torchnorm.envs.simulators import Autoreset, RawStep, Simulator
from torchnorm.envs.source import MAX_ABS, Episode, Listener, Transition
from torchnorm.files.plain_data import heap_tensor
from torchnorm.held import Held, cloned
from torchnorm.normalizers.alerts import WarnedOnce
from torchnorm.normalizers.inputs import Observation, as_tensor
from torchnorm.spaces import Spec, assemble, entry_text, pick

SUSPICIOUS_EPISODES = 5


class _Rows(NamedTuple):
    """An observation of every environment. Rows that are not `good` are 0."""

    entries: list[Tensor]  # in the order of the space's leaves
    good: Tensor

    def where(self, mask: Tensor, other: "_Rows") -> "_Rows":
        """These rows where `mask` is true, and the other's elsewhere."""
        entries = [
            torch.where(_per_row(mask, ours), ours, other.entries[i])
            for i, ours in enumerate(self.entries)
        ]
        return _Rows(entries, torch.where(mask, self.good, other.good))

    def equals(self, other: "_Rows", row: int) -> bool:
        pairs = zip(self.entries, other.entries, strict=True)
        return all(torch.equal(ours[row], theirs[row]) for ours, theirs in pairs)


def _per_row(mask: Tensor, like: Tensor) -> Tensor:
    return mask.view(-1, *[1] * (like.ndim - 1))


class _State(NamedTuple):
    """What one step leaves for the next."""

    rows: _Rows
    is_filler: Tensor  # the next step only resets


class _Played(NamedTuple):
    """A step as the simulator gave it, in tensors. Observations are lists of their entries."""

    obs: list[Tensor]
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    final_obs: list[Tensor] | None  # where `obs` is of the next episode already
    first_obs: list[Tensor] | None  # of the next episode, after a reset by hand


@dataclasses.dataclass(frozen=True)
class Training:
    """What a trainer asks of its batch."""

    whole_history: bool = False
    needs_final_obs: bool = False  # a time-out is valid only if its last observation is known
    staggers: bool = False
    compiled: Callable[[Any], Any] | None = None  # makes a graph of a function


class BatchSource:
    """A `Source` for one batched environment.

    Without `training`, observations pass as they are, and only a reward that is not finite is bad.
    """

    has_seeds = False
    _outcome: Outcome[Tensor] | None = None  # of the last step

    def __init__(
        self,
        simulator: Simulator,
        obs_spec: Spec,
        action_spec: Spec,
        device: torch.device,
        seed: int,
        training: Training | None = None,
    ) -> None:
        self.simulator, self.num_envs = simulator, simulator.num_envs
        self._obs_spec, self._leaves, self._action_spec = obs_spec, obs_spec.leaves(), action_spec
        self._dtypes = [source.tensor_dtype(leaf) for _, leaf in self._leaves]
        self._limits = [source.largest_value(leaf) for _, leaf in self._leaves]
        self._device, self._seed = device, seed
        self._is_training, self._training = training is not None, training or Training()
        self.autoreset, self._is_finite = simulator.autoreset(), simulator.has_finite_horizon()
        self._own_state, self._log = OwnState(simulator.env), EpisodeLog(self.num_envs)
        self._log.lacks_final_obs = (
            self._is_training and self.autoreset is Autoreset.SAME_STEP and not self._is_finite
        )
        self._is_assumed = simulator.known_autoreset() is None
        self._log.assumed = self.autoreset if self._is_assumed else None
        self._warned, self._overwritten_finals = WarnedOnce(), 0
        self._state: Held[_State] = Held(is_static=False)
        self._graph: Callable[..., tuple[Transition, Tensor]] | None = None
        self._actions: list[Tensor] = []
        self._info: Any = {}
        self._figures = SimulatorLog()
        self._is_inside_simulator = self._has_begun = False

    @property
    def skipped_steps(self) -> int:
        return self._log.skipped_steps

    @skipped_steps.setter
    def skipped_steps(self, count: int) -> None:
        self._log.skipped_steps = count

    @torch.no_grad()
    def _reset(self) -> None:
        self._is_inside_simulator = True
        obs = self.simulator.reset(self._seed)
        self._is_inside_simulator = False
        if self._training.staggers:
            self.simulator.stagger(self._seed)
        first = pick(obs, self._leaves[0][0])
        self._gives_tensors = isinstance(first, Tensor)
        self._env_device = first.device if self._gives_tensors else torch.device("cpu")
        self._actions, self._steps, entries = [], 0, self._entries(obs)
        self._log.start_over(self.simulator.in_mid_episode())
        nowhere = torch.zeros(self.num_envs, dtype=torch.bool, device=self._env_device)
        if not all(dtype.is_floating_point for dtype in self._dtypes):
            self._log.has_lost_values = nowhere.any()
        is_beside = self._gives_tensors and self._env_device.type == self._device.type
        if self._training.compiled is not None and is_beside:
            self._graph = self._graph or self._training.compiled(self._record_step)
            self._state.is_static = True
            mark_static([] if (flag := self._log.has_lost_values) is None else [flag])
        self._state.set(_State(self._read(entries), nowhere))
        self._has_begun = True

    def _entries(self, obs: Observation) -> list[Tensor]:
        entries = []
        for path, leaf in self._leaves:
            entries.append(entry := as_tensor(pick(obs, path), self._env_device).detach())
            if entry.shape != (expected := (self.num_envs, *leaf.shape)):
                source.require_shape(entry_text(path), entry.shape, expected)
        return entries

    def _read(self, raw: list[Tensor]) -> _Rows:
        """Copies, since simulators reuse their tensors."""
        good = None
        for i, values in enumerate(raw):
            if values.is_floating_point() and self._is_training:
                largest = values.reshape(self.num_envs, -1).abs().amax(1)
                fine = _is_in_range(largest, self._limits[i])
                good = fine if good is None else good & fine
        good = raw[0].new_ones(self.num_envs, dtype=torch.bool) if good is None else good
        entries = []
        for i, values in enumerate(raw):
            values = torch.where(_per_row(good, values), values, 0)
            entries.append(entry := values.to(self._dtypes[i]))
            is_cast = entry.dtype != values.dtype and not entry.is_floating_point()
            if is_cast and self._log.has_lost_values is not None:
                self._log.has_lost_values.logical_or_((entry != values).any())
        return _Rows(entries, good)

    def _column(self, name: str, values: object) -> Tensor:
        column = as_tensor(values, self._env_device).detach()
        if column.shape not in ((self.num_envs,), (self.num_envs, 1)):
            source.require_shape(name, column.shape, (self.num_envs,))
        return column.reshape(-1)

    def _as_observation(self, rows: _Rows) -> Any:
        entries = [self._to_training_device(entry) for entry in rows.entries]
        return assemble(self._obs_spec, iter(entries))

    def _to_training_device(self, tensor: Tensor) -> Tensor:
        # Only a copy towards an accelerator may run ahead of the host.
        return tensor.to(self._device, non_blocking=self._device.type != "cpu")

    def observation(self) -> Any:
        if not self._has_begun:
            self._reset()
        return self._as_observation(self._state.value.rows)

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

    def step(
        self, action: Tensor, record: Listener | None = None, is_sound: Tensor | None = None
    ) -> Transition:
        """Steps all environments. Where `is_sound` is false, the step counts as bad."""
        if not self._has_begun:
            self._reset()
        self._steps += 1
        if self._training.whole_history:
            self._actions.append(action.clone())
        with torch.no_grad():  # some simulators have a network inside
            # One environment cannot be stopped, so it plays its episode out, uncounted.
            played = self._play(action if is_sound is None else action.nan_to_num(0, 0, 0))
            if self._graph is not None and record is not None:
                step, stacked = self._graph(played, action, record)
                outcome = Outcome(*stacked.clone())  # the next replay overwrites it
            else:
                step, columns = self._digest(played, action, is_sound)
                outcome = Outcome(*columns)
                if record is not None:
                    record(step)
        self._log.add(outcome)
        self._outcome = outcome
        return step

    def starts(self) -> Tensor | None:
        if (outcome := self._outcome) is None:
            return torch.ones(self.num_envs, dtype=torch.bool)
        starting = ~outcome.played if self.autoreset is Autoreset.NEXT_STEP else outcome.ended
        return starting if starting.any() else None

    def seed_of(self, step: Transition) -> int:
        raise TypeError("A batch's episodes have no seeds of their own.")

    def _play(self, action: Tensor) -> _Played:
        """All that a step needs of the simulator and of the host."""
        raw = self._step_env(action)
        self._info = raw.info
        if self._is_training:
            self._figures.add(self.simulator.log(raw))
        obs, reward = self._entries(raw.obs), self._column("reward", raw.reward)
        flags = self._column("terminated", raw.terminated), self._column("truncated", raw.truncated)
        if self._is_assumed and self.simulator.final_obs(raw.info) is not None:
            # Only a simulator that has reset already needs to give those.
            self.autoreset, self._is_assumed, self._log.assumed = Autoreset.SAME_STEP, False, None
        if self.autoreset is Autoreset.SAME_STEP:
            return _Played(obs, reward, *flags, self._final_entries(raw.info, obs), None)
        played = _Played(obs, reward, *flags, None, None)
        if self.autoreset is Autoreset.DISABLED and (ended := torch.logical_or(*flags)).any():
            played = cloned(played)  # a reset may overwrite all of it
            first = self.simulator.reset_some(ended if self._gives_tensors else ended.numpy())
            return played._replace(first_obs=self._entries(first))
        return played

    def _record_step(
        self, played: _Played, action: Tensor, record: Listener
    ) -> tuple[Transition, Tensor]:
        step, outcome = self._digest(played, action, None)
        record(step)
        return step, torch.stack([column.double() for column in outcome])

    def _digest(
        self, played: _Played, action: Tensor, is_sound: Tensor | None
    ) -> tuple[Transition, list[Tensor]]:
        """The transition, and the columns of its `Outcome`. It reads no value."""
        before, is_filler = (
            cloned(self._state.value) if self._graph is not None else self._state.value
        )
        terminated = played.terminated != 0
        ended = terminated | played.truncated.bool()
        timed_out, is_real = ended & ~terminated, ~is_filler
        terminated = ended if self._is_finite else terminated
        rows = last = self._read(played.obs)
        usable = is_real
        if self.autoreset is Autoreset.NEXT_STEP:
            is_filler = ended
        elif played.first_obs is not None:
            rows = self._read(played.first_obs).where(ended, last)
        elif played.final_obs is not None:
            final = self._read(played.final_obs)
            if not self._gives_tensors and self._is_training:
                self._check_final_rows(before, final, rows, ended)
            last = final.where(ended, rows)
        elif self.autoreset is Autoreset.SAME_STEP:
            last = before.where(ended, rows)
            usable = terminated | ~ended if self._training.needs_final_obs else is_real
        self._state.set(_State(rows, is_filler))
        reward = played.reward.double()
        has_reward = _is_in_range(reward.abs()) if self._is_training else reward.isfinite()
        sound = has_reward & is_real & before.good & last.good
        if is_sound is not None:
            sound &= is_sound.to(self._env_device)
        reward, valid = torch.where(has_reward, reward, 0), sound & usable
        step = Transition(
            self._as_observation(before),
            action,
            self._to_training_device(
                reward * is_real if self.autoreset is Autoreset.NEXT_STEP else reward
            ),
            self._as_observation(last),
            self._to_training_device(terminated & valid),
            self._to_training_device(ended | ~valid),
            self._to_training_device(valid),
        )
        return step, [reward, is_real, ended, timed_out, is_real & ~sound]

    def _final_entries(self, info: object, others: list[Tensor]) -> list[Tensor] | None:
        """The last observations of the episodes that have just ended, if they are given."""
        final = self.simulator.final_obs(info)
        # Some simulators give them only in steps that end an episode.
        self._log.lacks_final_obs &= final is None
        if not (isinstance(final, np.ndarray) and final.dtype == object):
            return None if final is None else self._entries(final)
        entries = []  # gymnasium gives one observation or None per environment
        for (path, _), other in zip(self._leaves, others, strict=True):
            unused = other[0].numpy()
            entries.append(np.stack([unused if one is None else pick(one, path) for one in final]))
        return self._entries(assemble(self._obs_spec, iter(entries)))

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
        return self._has_begun and not self._gives_tensors

    def info(self) -> Any:
        return self._info

    def figures(self) -> dict[str, float]:
        return self._figures.means()

    def finished_episodes(self) -> list[Episode]:
        skipped, episodes = self.skipped_steps, self._log.read()
        if self._is_training and self.skipped_steps > skipped:
            self._warned.warn("bad", source.BAD_VALUES)
        return episodes

    def restart(self, steps: int) -> None:
        if self._is_inside_simulator:
            self.simulator.recover()
            self._is_inside_simulator = False
        self._has_begun, self._seed = False, source.seed_for(self._seed, steps)

    def state_dict(self) -> dict[str, object]:
        always = {"kind": "batch", "seed": self._seed, "lasting": self.simulator.lasting_state()}
        if not self._has_begun:
            return always
        heap, (rows, is_filler) = bytearray(), self._state.value
        return {
            **always,
            "steps": self._steps,
            "obs": [entry.cpu() for entry in rows.entries],
            "good": rows.good.cpu(),
            "is_filler": is_filler.cpu(),
            "episodes": self._log.state_dict(),
            "own_state": self._own_state.save(heap),
            "heap": heap_tensor(heap),
            "actions": torch.stack(self._actions).cpu() if self._actions else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[int]:
        if state["kind"] == "batch" and self._restore(state):
            return []
        # A seed of its own, or the run would play its first episodes again.
        self._has_begun = False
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
            if not all(map(torch.equal, self._state.value.rows.entries, saved)):
                return False
            self._figures.means()  # which were reported already
        good, is_filler = (state[name].to(self._env_device) for name in ("good", "is_filler"))
        self._state.set(_State(_Rows(saved, good), is_filler))
        self._actions, self._steps = actions, state["steps"]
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
