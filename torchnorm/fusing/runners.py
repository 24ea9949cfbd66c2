"""Runs a chain on observations, and reads the module again whenever it has changed."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from torchnorm.fusing.chain import CannotFuse, Chain, Entry, Reader
from torchnorm.kernels import dispatch, torch_policy
from torchnorm.kernels.dispatch import MOST_PLANS, UNKNOWN, describe
from torchnorm.kernels.guards import Guards
from torchnorm.kernels.interface import PolicyLauncher, PolicyPlan, Values
from torchnorm.kernels.program import Program, Segment
from torchnorm.kernels.torch_internals import is_recording
from torchnorm.normalizers.inputs import CPU, Observation, as_tensor, read_values
from torchnorm.spaces import entry_text, pick

State = np.ndarray | None  # contiguous float32, for a policy with memory
Plan = Callable[[list[Any], State], object]  # as a `PolicyPlan`, from the entries as they are given
_MOST_READINGS = 100
_FLOATS = np.dtype("float32"), np.dtype("float64"), torch.float32, torch.float64


def program_of(chain: Chain) -> Program:
    assert chain.shape is not None
    segments = tuple(
        Segment(
            group.width, group.limit, None if group.norm is None else group.norm._kernel_state()
        )
        for group in chain.groups
    )
    return Program(segments, chain.steps, chain.shape, chain.gives_integers)


class Runner:
    """Gives what one reading of the module gives, or None once the module has changed."""

    def __init__(self, chain: Chain, launcher: PolicyLauncher) -> None:
        self._launcher, reader = launcher, chain.reader
        self._takes_one_batch_dimension = reader.takes_one_batch_dimension
        self._least_batch_dimensions = reader.least_batch_dimensions
        # The kernel itself rounds what no normalizer gets.
        self._entries = [
            entry if group.norm else entry._replace(is_rounded=False)
            for group in chain.groups
            for entry in group.entries
        ]
        self._takes_bare_entry = reader.takes_bare_entry and len(self._entries) == 1
        self._plans: dict[Hashable, Plan] = {}  # by the entries' descriptions
        self.direct_plans: dict[Hashable, PolicyPlan] = {}  # for an array that needs no conversion

    def __call__(self, obs: Observation, state: State) -> object:
        is_bare = self._takes_bare_entry and isinstance(obs, Tensor | np.ndarray)
        given = [obs] if is_bare else [pick(obs, entry.path) for entry in self._entries]
        if UNKNOWN in (key := tuple(map(describe, given))):  # such as a list
            given = [_read(x, entry)[0] for x, entry in zip(given, self._entries, strict=True)]
            key = tuple(map(describe, given))
        if (plan := self._plans.get(key)) is None:
            plan = self._new_plan(given, is_whole=given[0] is obs)
            if UNKNOWN not in key:
                if len(self._plans) >= MOST_PLANS:
                    self._plans.clear()
                    self.direct_plans.clear()
                self._plans[key] = plan
        return plan(given, state)

    def _new_plan(self, given: list[object], is_whole: bool) -> Plan:
        x, batch_shape = _joined(given, self._entries)
        if self._takes_one_batch_dimension and len(batch_shape) > 1:
            raise ValueError(
                f"The observation has the batch shape {batch_shape}, but the policy flattens or "
                "uses dim=1, so it takes one batch dimension. Reshape the batch."
            )
        added = (1,) * (self._least_batch_dimensions - len(batch_shape))
        run = self._launcher.plan(x, (*added, *batch_shape))
        if x is given[0] and describe(x) is not UNKNOWN:
            if is_whole:
                self.direct_plans[describe(x)] = run
            return lambda given, state: run(given[0], state)
        if all(map(_is_ready_to_join, given, self._entries)):
            return lambda given, state: run(np.concatenate(given, -1), state)
        entries = self._entries
        return lambda given, state: run(_joined(given, entries)[0], state)


def _is_ready_to_join(x: object, entry: Entry) -> bool:
    is_rows = type(x) is np.ndarray and x.flags.c_contiguous and len(entry.shape or ()) == 1
    return is_rows and _read(x, entry)[0] is x


def _joined(given: list[object], entries: list[Entry]) -> tuple[Values, tuple[int, ...]]:
    """Gives the entries as one contiguous table of floats, and the shape of the batch."""
    arrays, batch_shapes = zip(*map(_read, given, entries), strict=True)
    table, batch_shape = arrays[0], batch_shapes[0]
    for entry, other in zip(entries, batch_shapes, strict=True):
        if other != batch_shape:
            raise ValueError(
                f"{entry_text(entry.path)} has the batch shape {other}, but "
                f"{entry_text(entries[0].path)} has {batch_shape}."
            )
    if len(entries) > 1:
        rows = [x.reshape(*batch_shape, e.size) for x, e in zip(arrays, entries, strict=True)]
        if tensors := [x for x in rows if isinstance(x, Tensor)]:
            table = torch.cat([as_tensor(x, tensors[0].device) for x in rows], -1)
        else:
            table = np.concatenate(rows, -1)
    if isinstance(table, Tensor):
        return table.contiguous(), batch_shape
    return np.asarray(table, order="C"), batch_shape


def _read(given: object, entry: Entry) -> tuple[Values, tuple[int, ...]]:
    """Gives an entry in float32 or float64, and the shape of its batch."""
    try:
        x = read_values(given, given.device if isinstance(given, Tensor) else CPU, True)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{entry_text(entry.path)}: {error}") from None
    shape, sample = tuple(x.shape), entry.shape or ()
    leading = len(shape) - len(sample)
    if shape[leading:] != sample:
        raise ValueError(
            f"{entry_text(entry.path)} needs trailing shape {sample}, got {shape}. "
            "Was the policy made or saved for another environment?"
        )
    if x.dtype not in _FLOATS or (entry.is_rounded and x.itemsize != 4):
        dtype = "float32" if entry.is_rounded or x.itemsize < 4 else "float64"
        x = x.detach().to(getattr(torch, dtype)) if isinstance(x, Tensor) else x.astype(dtype)
    return (x.resolve_neg() if isinstance(x, Tensor) else x), shape[:leading]


class LiveKernel:
    """Runs `extend`'s chain on what the module holds at the time of each call."""

    def __init__(
        self, module: nn.Module, extend: Callable[[Chain], Chain], only_kernel: bool
    ) -> None:
        """With `only_kernel`, `run` gives None where the CPU's kernel cannot take the policy."""
        self._module, self._extend, self._only_kernel = module, extend, only_kernel
        self._reading: tuple[Guards | None, Runner | None] = None, None
        self._plans: dict[Hashable, PolicyPlan] = {}

    def run(self, obs: Any, state: State = None) -> Any:
        """Gives an array for arrays and a tensor for tensors. With memory, two arrays."""
        # `describe` is spelled out for arrays, because its call would add a twentieth.
        key = (obs.shape, obs.strides, obs.dtype) if type(obs) is ndarray else describe(obs)
        plan = self._plans.get(key)
        if plan is not None and (result := plan(obs, state)) is not None:
            return result
        guards, runner = self._reading
        if runner is None and guards is not None and guards.hold():
            return None
        if self._only_kernel and is_recording():
            return None
        try:
            if runner is not None and (result := runner(obs, state)) is not None:
                return result
        except (KeyError, TypeError, ValueError):
            if guards is None or guards.hold():  # else the module may take another observation now
                raise
        for _ in range(_MOST_READINGS):  # another thread may change the module while it is read
            if (runner := self.read_module()) is None:
                return None
            if (result := runner(obs, state)) is not None:
                return result
        raise RuntimeError("The module's layers or weights are replaced as fast as they are read.")

    def read_module(self) -> Runner | None:
        reader = Reader(self._module, CPU if self._only_kernel else None)
        runner: Runner | None = None
        try:
            chain = self._extend(Chain(reader)).with_known_shape()
            device, program = reader.device or CPU, program_of(chain)
            launcher = dispatch.policy_kernel(program, reader.all_guards(), device)
            if launcher is None and not self._only_kernel:
                launcher = torch_policy.Launcher(program, reader.guards, device)
            runner = None if launcher is None else Runner(chain, launcher)
        except CannotFuse as refusal:
            if not self._only_kernel:
                place = refusal.place or reader.name_of(self._module)
                raise TypeError(f"fuse cannot take {place}: {refusal}.") from refusal.__cause__
        self._reading, self._plans = (reader.guards, runner), runner.direct_plans if runner else {}
        return runner
