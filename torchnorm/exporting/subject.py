"""Works out what is exported: the module in the form that the file has, and what goes with it."""

import dataclasses
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm.exporting import examples
from torchnorm.exporting.isaaclab import JoinedEntries, LikeIsaacLab
from torchnorm.exporting.memory import KeptState, played_in_order, with_passed_state
from torchnorm.exporting.signature import InputNames, Signature
from torchnorm.features import Names, checked_names
from torchnorm.held import copy_without_graphs, mapped
from torchnorm.info.policy_info import PolicyInfo
from torchnorm.info.step_model import StepModel, vector_entries
from torchnorm.normalizers.base import frozen
from torchnorm.policy.passed_state import PassedState, Shapes, StateEntries, state_positions
from torchnorm.spaces import Spec


@dataclasses.dataclass
class Subject:
    module: nn.Module  # a copy in float32
    spec: Spec  # of what it takes, apart from the parts of a `PassedState`
    observations: object
    state_entries: dict[Any, int]  # those of `spec` that are a state, with their outputs' places
    takes_one_row: bool = False
    names: Names | None = None
    step_model: StepModel | None = None

    @property
    def obs_spec(self) -> Spec:
        entries = tuple(entry for entry in self.spec.entries if entry[0] not in self.state_entries)
        return dataclasses.replace(self.spec, entries=entries)

    @property
    def state_shapes(self) -> Shapes:
        return self.module.shapes if isinstance(self.module, PassedState) else {}

    def signature(self, names: InputNames, batch_size: int | None, like: str | None) -> Signature:
        signature = Signature(self.spec, names, batch_size, self.state_shapes, like)
        signature.next_outputs |= {(key,): place for key, place in self.state_entries.items()}
        return signature

    def real_inputs(self, signature: Signature) -> list[Tensor]:
        """Gives the user's observations as inputs. A state follows from playing them in order."""
        if self.observations is None:
            return []
        plain = Signature(self.spec, None, None)
        entries = examples.read_observations(self.observations, plain)
        by_path = {entry.path: x for entry, x in zip(plain.inputs, entries, strict=True)}
        if isinstance(self.module, PassedState) and self.state_shapes:
            obs = plain.observation(examples.as_the_file_takes(entries))
            rows = [mapped(lambda x, i=i: x[i : i + 1], obs) for i in range(len(entries[0]))]  # type: ignore[misc]
            with frozen(self.module), torch.no_grad():
                _, states = played_in_order(self.module, rows)
            by_path |= dict(zip(signature.state_paths, states, strict=True))
        return [by_path[entry.path] for entry in signature.inputs]


def subject_of(
    module: nn.Module,
    spec: Spec,
    observations: object,
    given: PolicyInfo,
    own: PolicyInfo,
    like: str | None,
) -> Subject:
    """The names and the step model are the `given` ones, or else the module's `own`."""
    subject = Subject(_in_float32(module), spec, observations, {})
    with frozen(subject.module), torch.no_grad():
        _find_state(subject, like)
    spec = subject.obs_spec
    if given.step_model and given.step_model.observation_size != vector_entries(spec).total_size:
        raise ValueError(f"{given.step_model} does not fit the observation, {spec}.")
    subject.names = checked_names(given.names or own.names, spec, None)
    model = given.step_model or own.step_model
    if model and model.observation_size == vector_entries(spec).total_size:
        subject.step_model = model
    if like is not None:
        entries = JoinedEntries(module, spec)
        subject.module, subject.spec = LikeIsaacLab(subject.module, entries), entries.spec
        subject.observations = None if observations is None else entries.joined(observations)
        subject.names = entries.names(subject.names)
        subject.step_model = entries.step_model(subject.step_model)
    return subject


def _find_state(subject: Subject, like: str | None) -> None:
    module, plain = subject.module, Signature(subject.spec, None, None)
    made_up = examples.as_the_file_takes(examples.around_the_statistics(module, plain))
    obs = plain.observation(made_up)
    if isinstance(obs, dict) and len(obs) > 1:
        subject.state_entries = state_positions(module, module, mapped(lambda x: x[:1], obs))
    if subject.state_entries and like is not None:
        subject.module = StateEntries(module, obs, subject.state_entries, None)
        subject.spec, subject.state_entries = subject.obs_spec, {}
    elif not subject.state_entries and (passed := with_passed_state(module, obs)) is not None:
        subject.module, subject.takes_one_row = passed, isinstance(passed, KeptState)


def _in_float32(module: nn.Module) -> nn.Module:
    if halves := {p.dtype for p in module.parameters()} & {torch.float16, torch.bfloat16}:
        warnings.warn(
            f"The module is in {halves.pop()}, but is exported as float32. The file takes "
            "float32 inputs, and its outputs differ from the module's by the rounding it avoids.",
            stacklevel=3,
        )
    return copy_without_graphs(module).cpu().float().eval().requires_grad_(False)
