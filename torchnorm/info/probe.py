"""The probe in a file: a few recorded steps and the policy's actions, for `verify` to replay."""

import dataclasses
import warnings
from typing import Any

import torch
from torch import Tensor

from torchnorm.spaces import Spec, assemble

VERSION = 1
MAX_ROWS = 65  # a reset and 64 steps
MAX_BYTES = 1_000_000
NO_RESET = -1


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

    @property
    def starts(self) -> Tensor:
        """Flags the rows at which a policy's memory is reset."""
        after_an_end = torch.cat([self.ended.new_ones(1), self.ended[:-1]])
        return (self.seeds != NO_RESET) | after_an_end.bool()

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
    is_in_time_order: bool = False  # the policy has kept its memory from row to row

    def to_plain(self) -> dict[str, object]:
        return {"version": VERSION, **vars(self), "trace": vars(self.trace)}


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


def probe_if_usable(stored: object, obs_spec: Spec, action_spec: Spec) -> Probe | None:
    """Reads a probe, or warns and gives None, for callers that can do without one."""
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
