"""Records a probe: the first steps of an environment, and a policy's actions for them."""

import math
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnorm.envs.source import Seeded, Transition, action_array, tensor_dtype
from torchnorm.info.probe import MAX_BYTES, MAX_ROWS, NO_RESET, Probe, Trace, read_probe
from torchnorm.policy.base import Decision, Policy
from torchnorm.spaces import Spec, is_finite, map_entries, pick

_BYTES_PER_TENSOR = 512  # what the container adds


def _make_probe(trace: Trace, policy: Policy, recent_return: float, from_training: bool) -> Probe:
    with policy.without_learning():
        first, second = (outputs_along(trace, policy, policy.has_memory) for _ in range(2))
    actions: Tensor | None = _as_the_env_takes(first.actions, policy.info.action_spec)
    scores = None if first.scores is None else first.scores.to("cpu", torch.float32, copy=True)
    if not torch.allclose(first.actions.double(), second.actions.double(), 1e-5, 1e-7):
        actions = scores = None
        warnings.warn(
            "The policy gives NaN, or other actions each time for the same observations, so "
            "`verify` will not be able to check it. Let it give its mean or a Distribution, and "
            "let a reset() clear any memory.",
            stacklevel=4,
        )
    known_return = recent_return if math.isfinite(recent_return) else None
    facts = policy.has_low_precision, known_return, from_training, policy.has_memory
    return Probe(trace, actions, scores, *facts)


def outputs_along(trace: Trace, policy: Policy, in_time_order: bool) -> Decision:
    """Gives the policy's outputs for a trace. Unless `in_time_order`, each row starts anew."""
    obs, starts = trace.batch(policy.info.obs_spec), trace.starts
    if in_time_order or policy.has_memory:
        return policy.outputs_in_time_order(obs, starts | (not in_time_order))
    return policy.outputs_for(obs)


def _as_the_env_takes(actions: Tensor, spec: Spec) -> Tensor:
    return torch.from_numpy(np.array(action_array(actions.detach(), spec)))


def probe_sections(
    trace: Trace, policy: Policy, recent_return: float, from_training: bool
) -> dict[str, object]:
    """Gives the probe as a file stores it, or warns and gives nothing if it would not open."""
    stored = _make_probe(trace, policy, recent_return, from_training).to_plain()
    try:
        read_probe(stored, policy.info.obs_spec, policy.info.action_spec)
    except ValueError as error:
        warnings.warn(f"The file gets no probe, since {error}", stacklevel=4)
        return {}
    return {"probe": stored}


class _Row(NamedTuple):
    seed: int
    action: Tensor
    observation: list[Tensor]
    reward: Tensor
    ended: Tensor
    terminated: Tensor | None


class Recorder:
    """Takes a `Trace` from the first environment, in training or while a policy plays."""

    def __init__(self, obs_spec: Spec, action_spec: Spec) -> None:
        self._obs_spec, self._action_spec = obs_spec, action_spec
        self._capacity = _rows_that_fit(obs_spec, action_spec)
        self._rows: list[_Row] = []
        # "start" (the next step is an episode's first), "follow", "wait" (for its end) or "done"
        self.phase = "start" if self._capacity else "done"

    def record(self, step: Transition, source: Seeded) -> None:
        """Adds a step. It reads no value of a batch, so a GPU's simulator makes no host wait."""
        if self.phase == "done":
            return
        if not source.has_seeds:
            self._add_row(NO_RESET, step.next_obs, step)
        elif not step.valid[0]:
            self.interrupt()
        else:
            self.record_reset(step, source)
            if self.phase == "follow":
                self._add_row(NO_RESET, step.next_obs, step)
            if step.ended[0] and self.phase != "done":
                self.phase = "start"

    def record_reset(self, step: Transition, source: Seeded) -> None:
        """Adds the reset before this step, if it is an episode's first."""
        if self.phase == "start":
            self.phase = "follow"
            self._add_row(source.seed_of(step), step.obs, step)

    def record_if_finite(self, step: Transition, source: Seeded) -> None:
        """Adds a step from a source that does not check its values, or stops at a bad one."""
        if self.phase == "done":
            return
        first = (map_entries(lambda x: x[0], o, self._obs_spec) for o in (step.obs, step.next_obs))
        if step.reward[0].isfinite() and all(is_finite(obs, self._obs_spec) for obs in first):
            return self.record(step, source)
        self.interrupt()
        if self.phase == "wait" and step.ended[0]:
            self.phase = "start"

    def interrupt(self) -> None:
        """Notes that the next step will not follow from the last."""
        self.phase = "done" if self._rows or not self._capacity else "wait"

    def _add_row(self, seed: int, obs: object, step: Transition) -> None:
        outcome = [step.action[0], step.reward[0], step.ended[0], step.terminated[0]]
        action, *rest = map(torch.clone if seed == NO_RESET else torch.zeros_like, outcome)
        leaves = self._obs_spec.leaves()
        entries = [pick(obs, path)[0].to(tensor_dtype(leaf), copy=True) for path, leaf in leaves]
        self._rows.append(_Row(seed, action, entries, *rest))
        if len(self._rows) >= self._capacity:
            self.phase = "done"

    def trace(self) -> Trace | None:
        if not (rows := self._rows):
            return None
        entries = zip(*(row.observation for row in rows), strict=True)
        terminated = [row.terminated for row in rows if row.terminated is not None]
        return Trace(
            seeds=torch.tensor([row.seed for row in rows], device="cpu"),
            actions=_stacked(_as_the_env_takes(row.action, self._action_spec) for row in rows),
            observations=list(map(_stacked, entries)),
            rewards=_stacked(row.reward for row in rows),
            ended=_stacked(row.ended for row in rows),
            terminated=_stacked(terminated) if len(terminated) == len(rows) else None,
        )

    def restore(self, trace: Trace | None, phase: str | None) -> None:
        """Goes on with a saved trace. Without one, a new one begins with the next episode."""
        self._rows = []
        if trace is None:
            self.interrupt()
        else:
            dtypes = (tensor_dtype(leaf) for _, leaf in self._obs_spec.leaves())
            entries = [
                entry.to(dtype) for entry, dtype in zip(trace.observations, dtypes, strict=True)
            ]
            observations = map(list, zip(*entries, strict=True))
            columns = trace.seeds.tolist(), trace.actions, observations, trace.rewards, trace.ended
            terminated = [None] * len(trace) if trace.terminated is None else trace.terminated
            self._rows = list(map(_Row, *columns, terminated))
            self.phase = "done"
        if phase == "start" or (phase == "follow" and trace is not None):
            self.phase = phase


def _stacked(rows: Iterable[Tensor]) -> Tensor:
    return torch.stack([row.cpu() for row in rows])


def _rows_that_fit(obs_spec: Spec, action_spec: Spec) -> int:
    leaves = [leaf for _, leaf in obs_spec.leaves()]
    scores = 2 * action_spec.size if action_spec.kind == "Box" else sum(action_spec.choices())
    row = sum(leaf.size * np.dtype(leaf.dtype).itemsize for leaf in leaves)
    row += 2 * 8 * action_spec.size + 4 * scores + 18  # the last for the seed, reward and flags
    room = MAX_BYTES - _BYTES_PER_TENSOR * (len(leaves) + 9)
    return max(0, min(MAX_ROWS, room // row))
