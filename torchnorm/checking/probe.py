"""The probe in a file: a few recorded steps and the policy's actions, for `verify` to replay."""

import dataclasses
import math
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnorm.checking.actors import Actor, own_randomness
from torchnorm.checking.playing import Moment
from torchnorm.envs.serial import SerialSource
from torchnorm.envs.source import Source, Transition, action_array, tensor_dtype
from torchnorm.normalizers.inputs import CPU, as_tensor
from torchnorm.spaces import Spec, assemble, pick

VERSION = 1
MAX_ROWS = 65  # a reset and 64 steps
MAX_BYTES = 1_000_000
NO_RESET = -1
_BYTES_PER_TENSOR = 512  # what the container adds


@dataclasses.dataclass(frozen=True)
class Trace:
    """The first steps of one environment. Each row is the result of a reset or of an action."""

    seeds: Tensor  # of a reset, and otherwise NO_RESET. A batch has none
    actions: Tensor
    observations: list[Tensor]  # in the order of the space's leaves
    rewards: Tensor
    ended: Tensor
    terminated: Tensor | None = None  # None where that is not known, as in older files

    def __len__(self) -> int:
        return len(self.seeds)

    @property
    def can_be_replayed(self) -> bool:
        return bool(self.seeds[0] != NO_RESET)

    def batch(self, obs_spec: Spec) -> Any:
        return assemble(obs_spec, (entry.clone() for entry in self.observations))


@dataclasses.dataclass(frozen=True)
class Probe:
    trace: Trace
    policy_actions: Tensor | None  # None for a policy that does not repeat itself
    policy_scores: Tensor | None
    is_coarse: bool  # computed with less than float32's precision; files store this name
    recent_return: float | None
    return_is_from_training: bool  # and so from sampled actions

    def to_plain(self) -> dict[str, Any]:
        return {"version": VERSION, **vars(self), "trace": vars(self.trace)}


def has_low_precision(actor: Actor) -> bool:
    """Whether it computes with less than float32. A GPU's convolutions use TF32 by default."""
    return actor.dtype.itemsize < 4 or actor.device.type != "cpu"


def _make_probe(trace: Trace, actor: Actor, recent_return: float, from_training: bool) -> Probe:
    with actor.without_learning(), own_randomness(actor.device):
        first, second = (actor.decide(trace.batch(actor.obs_spec)) for _ in range(2))
    actions: Tensor | None = _as_the_env_takes(first.actions, actor.action_spec)
    scores = None if first.scores is None else first.scores.to("cpu", torch.float32, copy=True)
    if not torch.allclose(first.actions.double(), second.actions.double(), 1e-5, 1e-7):
        actions = scores = None
        warnings.warn(
            "The policy gives NaN, or other actions each time for the same observations, so "
            "`verify` will not be able to check it. Let it give its mean or a Distribution.",
            stacklevel=4,
        )
    known_return = recent_return if math.isfinite(recent_return) else None
    return Probe(trace, actions, scores, has_low_precision(actor), known_return, from_training)


def _as_the_env_takes(actions: Tensor, spec: Spec) -> Tensor:
    return torch.from_numpy(np.array(action_array(actions.detach(), spec)))


def read_probe(stored: Any, obs_spec: Spec, action_spec: Spec) -> Probe:
    try:
        fields = dict(stored)
        if (version := fields.pop("version")) != VERSION:
            raise ValueError(f"it has version {version!r}. If a newer torchnorm saved it, upgrade")
        probe = Probe(**{**fields, "trace": Trace(**fields["trace"])})
        _check(probe, obs_spec, action_spec)
    except (TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise ValueError(f"its probe is damaged ({type(error).__name__}: {error}).") from error
    except ValueError as error:
        raise ValueError(f"its probe cannot be used: {error}.") from error
    return probe


def probe_sections(
    trace: Trace, actor: Actor, recent_return: float, from_training: bool
) -> dict[str, Any]:
    """What a file gets: nothing, with a warning, if the probe could not be read again."""
    stored = _make_probe(trace, actor, recent_return, from_training).to_plain()
    try:
        read_probe(stored, actor.obs_spec, actor.action_spec)
    except ValueError as error:
        warnings.warn(f"The file gets no probe, since {error}", stacklevel=4)
        return {}
    return {"probe": stored}


def probe_if_usable(stored: Any, obs_spec: Spec, action_spec: Spec) -> Probe | None:
    """For those to whom a probe is a side matter, which must not keep them from the agent."""
    try:
        return read_probe(stored, obs_spec, action_spec)
    except ValueError as error:
        warnings.warn(f"The file's recorded steps are left out, since {error}", stacklevel=3)
        return None


def _check(probe: Probe, obs_spec: Spec, action_spec: Spec) -> None:
    trace, rows = probe.trace, len(probe.trace)
    if len(trace.observations) != len(leaves := obs_spec.leaves()):
        raise ValueError(f"its observations are not those of {obs_spec}")
    pairs = zip(trace.observations, leaves, strict=True)
    parts: list[tuple[str, Any, tuple[int, ...]]] = [
        *((name, getattr(trace, name), ()) for name in ("seeds", "rewards", "ended")),
        *(("observations", entry, leaf.shape) for entry, (_, leaf) in pairs),
        ("actions", trace.actions, action_spec.shape),
    ]
    if trace.terminated is not None:
        parts.append(("terminated", trace.terminated, ()))
    if probe.policy_actions is not None:
        parts.append(("policy_actions", probe.policy_actions, action_spec.shape))
    if probe.policy_scores is not None:
        parts.append(("policy_scores", probe.policy_scores, probe.policy_scores.shape[1:]))
    if not 0 < rows <= MAX_ROWS or sum(tensor.nbytes for _, tensor, _ in parts) > MAX_BYTES:
        raise ValueError(f"it must have 1 to {MAX_ROWS} rows, and {MAX_BYTES:,} bytes at most")
    for name, tensor, shape in parts:
        if tensor.shape != (rows, *shape):
            raise ValueError(f"its {name} have shape {tuple(tensor.shape)}, not {(rows, *shape)}")
        if tensor.is_complex() or (
            name != "policy_scores" and not tensor.double().isfinite().all()
        ):
            raise ValueError(f"its {name} are not all finite real numbers")
    if trace.seeds.dtype != torch.int64 or (trace.seeds < NO_RESET).any():
        raise ValueError("its seeds are not integers of 0 or more")
    if not isinstance(probe.recent_return, float | None):
        raise ValueError("its return is not a number")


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

    def record(self, step: Transition, source: Source) -> None:
        """It reads no value of a batch, so a tensor simulator never makes the host wait for it."""
        if self.phase == "done":
            return
        if not isinstance(source, SerialSource):
            self._add_step(NO_RESET, step.next_obs, step)
        elif not step.valid[0]:
            self.interrupt()
        else:
            if self.phase == "start":
                self.phase = "follow"
                self._add_step(source.first_seed(episodes_ago=int(step.ended[0])), step.obs, step)
            if self.phase == "follow":
                self._add_step(NO_RESET, step.next_obs, step)
            if step.ended[0] and self.phase != "done":
                self.phase = "start"

    def record_moment(self, moment: Moment) -> None:
        if self.phase == "done" or (moment.is_batch and moment.action is None):
            return
        pairs = zip(moment.entries(self._obs_spec), self._obs_spec.leaves(), strict=True)
        entries = [entry[0].to(tensor_dtype(leaf)) for entry, (_, leaf) in pairs]
        if not (math.isfinite(moment.reward) and all(entry.isfinite().all() for entry in entries)):
            self._rows = self._rows if len(self._rows) > 1 else []  # a reset alone says little
            self.interrupt()
        elif moment.seed is not None or moment.is_batch or self.phase == "follow":
            self.phase = "follow"
            action = torch.zeros(self._action_spec.shape, dtype=tensor_dtype(self._action_spec))
            if moment.action is not None:
                action = as_tensor(moment.action[0] if moment.is_batch else moment.action, CPU)
            seed = NO_RESET if moment.seed is None else moment.seed
            reward = torch.tensor(moment.reward, dtype=torch.float64)
            ended, terminated = torch.tensor([moment.ended, moment.terminated])
            self._add(_Row(seed, action.clone(), entries, reward, ended, terminated))

    def interrupt(self) -> None:
        """The next step will not follow from the last."""
        self.phase = "done" if self._rows or not self._capacity else "wait"

    def _add_step(self, seed: int, obs: Any, step: Transition) -> None:
        outcome = [step.action[0], step.reward[0], step.ended[0], step.terminated[0]]
        action, *rest = map(torch.clone if seed == NO_RESET else torch.zeros_like, outcome)
        entries = [pick(obs, path)[0].clone() for path, _ in self._obs_spec.leaves()]
        self._add(_Row(seed, action, entries, *rest))

    def _add(self, row: _Row) -> None:
        self._rows.append(row)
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
        """Without a trace, a new one begins with the next episode."""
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
