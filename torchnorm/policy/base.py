"""`Policy`: what every tool needs of a thing that acts."""

import abc
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchnorm.generators import own_randomness
from torchnorm.info.policy_info import PolicyInfo
from torchnorm.normalizers.base import frozen, in_eval_mode, normalizers_in
from torchnorm.normalizers.inputs import CPU, Observation
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.roles import observation_norms
from torchnorm.spaces import Path, Spec, map_entries

Norms = dict[Path, ObsNorm]  # by the entry of the observation


class Decision(NamedTuple):
    """A policy's answer to a batch of observations."""

    actions: Any  # a tensor. For a list of observations it may be a list too
    scores: Tensor | None = None  # what the actions were made from. Logits show what argmax hides
    state: object = None  # to pass to the next call


class Policy(abc.ABC):
    """`as_policy` makes one. `module` holds its weights, if it is known to have any."""

    can_act = True
    has_memory = False  # as far as is known. Some policies show it only at their first call
    has_memory_without_reset = False
    missing_statistics: str | None = None  # why it needs an environment that normalizes, if so

    def __init__(self, module: nn.Module | None, info: PolicyInfo) -> None:
        self.module, self.info = module, info
        parameters, buffers = (
            ((), ()) if module is None else (module.parameters(), module.buffers())
        )
        weights = [parameter for parameter in parameters if parameter.is_floating_point()]
        tensors: list[Tensor] = [*(weights or buffers)]
        self.dtype = weights[0].dtype if weights else torch.float32
        self.device = tensors[0].device if tensors else CPU

    @abc.abstractmethod
    def act(self, obs: Observation, state: object = None, starts: Tensor | None = None) -> Decision:
        """Chooses actions.

        Args:
            obs: A batch of tensors, or a list with one observation as its environment gave it.
            state: What the last call gave. It is None at first, and for a policy without memory.
            starts: Flags the rows in which an episode starts. None means none.
        """

    def outputs_for(self, obs: Observation) -> Decision:
        """Gives the actions with all their scores, for rows that do not follow from each other."""
        return self.act(obs)

    def outputs_in_time_order(self, obs: Observation, starts: Tensor) -> Decision:
        """Does the same for one environment's rows, and resets the memory where `starts` says."""
        decisions, state = [], None
        for i, is_start in enumerate(starts.tolist()):
            row = rows_of(obs, slice(i, i + 1), self.info.obs_spec)
            actions, scores, state = self.act(row, state, starts[i : i + 1] if is_start else None)
            decisions.append(Decision(actions.clone(), scores))  # it may reuse its output
        return joined_decisions(decisions)

    @property
    def has_low_precision(self) -> bool:
        """Whether it computes with less than float32. A GPU's convolutions use TF32 by default."""
        return self.dtype.itemsize < 4 or self.device.type != "cpu"

    @property
    def takes_raw_values(self) -> bool:
        """Whether it is known to normalize by itself."""
        return bool(self.obs_norms()) and not self.info.is_behind_wrapper

    def obs_norms(self) -> list[ObsNorm]:
        norms = [] if self.module is None else normalizers_in(self.module)
        return [norm for norm in norms if isinstance(norm, ObsNorm)]

    def entry_norms(self) -> Norms:
        """Gives each entry's normalizer, or none if it is not certain which is the policy's."""
        return {}

    def require_fit(self, obs_spec: Spec, action_spec: Spec) -> None:
        self.info.require_fit(obs_spec, action_spec)

    @contextlib.contextmanager
    def without_learning(self) -> Iterator[None]:
        """Enters eval mode, in which nothing learns, and restores the global generators."""
        with own_randomness(), contextlib.ExitStack() as stack:
            if self.module is not None:
                stack.enter_context(frozen(self.module))
                with contextlib.suppress(NotImplementedError):  # torch.export's have no modes
                    stack.enter_context(in_eval_mode(self.module))
            yield


def rows_of(obs: Observation, rows: slice, spec: Spec) -> Any:
    return map_entries(lambda entry: entry[rows], obs, spec)


def joined_decisions(decisions: list[Decision]) -> Decision:
    """Puts their rows together. The state is the list of theirs."""
    actions, scores, states = zip(*decisions, strict=True)
    all_scores = None if any(one is None for one in scores) else torch.cat(scores)
    return Decision(torch.cat(actions), all_scores, [*states])


def lone_normalizer(module: object) -> Norms:
    """Gives the normalizer of each entry, if the module has one `ObsNorm` of observations."""
    norms = [*observation_norms(module)] if isinstance(module, nn.Module) else []
    return dict(norms[0]._leaves()) if len(norms) == 1 else {}


def norms_that_fit(norms: Norms, spec: Spec) -> Norms:
    shapes = {path: leaf.shape for path, leaf in spec.leaves()}
    return {path: norm for path, norm in norms.items() if norm._sample().shape == shapes.get(path)}
