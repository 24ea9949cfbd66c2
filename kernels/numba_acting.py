"""Launches the CPU kernel for a whole policy."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import numba_guards, numba_policy, torch_policy
from .guards import Guards
from .interface import PolicyPlan, State, Values, unfit_state
from .memory import ORDINARY_TENSORS
from .numba_arguments import Memory, machine_code, pack
from .numba_backend import share_out
from .numba_linear import LANES, MOST_ROWS, SPARE_FEATURES
from .numba_policy import PackedSegment, PackedStep, PolicyJob
from .program import RECURRENT, Op, Operand, Program, Segment, Step
from .torch_internals import cpu_allocator, is_recording

# With fewer multiplications, waking a thread costs more than it saves.
PRODUCTS_PER_THREAD = 1 << 24
PRODUCTS_OF_LONG_ROWS = 1 << 15  # in a smaller network, dot products are mostly their last sums

Kernel = Callable[..., int]  # with the arguments of `numba_policy.run`


class Launcher:
    """Holds a program in the form that the kernel reads."""

    def __init__(self, program: Program, guards: Guards) -> None:
        self._program, self._guards = program, guards
        self._tables: list[np.ndarray] = []  # all whose addresses the kernel is given
        memories = "uint8", "uint8", "float32", "float32"
        self._kernel: Kernel = machine_code(numba_policy.run, PolicyJob, *memories, int, int)
        inputs = sum(segment.width for segment in program.segments)
        widths = (max(step.outputs, step.inputs + step.state_size) for step in program.steps)
        widest = max([inputs, *widths]) + SPARE_FEATURES
        layers = [step for step in program.steps if step.op in (Op.LINEAR, *RECURRENT)]
        self._products = sum(step.inputs * step.outputs for step in layers)
        self._job = PolicyJob(
            guards_at=self._address(numba_guards.table_of(guards)),
            segments_at=self._address(np.array([*map(self._segment, program.segments)], np.intp)),
            segments=len(program.segments),
            steps_at=self._address(np.array([*map(self._step, program.steps)], np.intp)),
            steps=len(program.steps),
            inputs=inputs,
            widest=widest + -widest % LANES,
            outputs=math.prod(program.output_shape),
            state_size=sum(step.state_size for step in program.steps),
            few_rows=LANES // 4 * (3 if self._products >= PRODUCTS_OF_LONG_ROWS else 1),
            gives_integers=program.gives_integers,
            takes_doubles=False,
            releases_gil=False,
        )

    def plan(self, x: Values, batch_shape: tuple[int, ...]) -> PolicyPlan:
        rows, kernel = math.prod(batch_shape), self._kernel
        is_long = rows * self._products >= PRODUCTS_PER_THREAD
        packed = pack(self._job._replace(takes_doubles=x.itemsize == 8, releases_gil=is_long))
        allocate, report = self._allocator(x, batch_shape), self._report
        if is_long:
            kernel = self._run_in_threads
        if not numba_guards.TENSOR_READER:
            kernel = functools.partial(self._run_if_tensors_stayed, kernel)
        state_shape = (*batch_shape, self._job.state_size)

        def step(x: Values, state: np.ndarray | None) -> tuple[Values, np.ndarray] | None:
            if state is None:
                state = np.zeros(state_shape, np.float32)
            elif state.shape != state_shape:
                raise unfit_state(state.shape, state_shape)
            out, new_state = allocate(), np.empty_like(state)
            if trouble := kernel(packed, x, out, state, new_state, 0, rows):
                if trouble & numba_policy.STALE:
                    return None
                report(trouble)
            return out, new_state

        def run(x: Values, state: None) -> Values | None:
            out = allocate()
            if trouble := kernel(packed, x, out, None, None, 0, rows):
                if trouble & numba_policy.STALE:
                    return None
                report(trouble)
            return out

        def run_on_tensor(x: Any, state: None) -> Values | None:
            if is_recording() or type(x) not in ORDINARY_TENSORS:
                return in_torch(x, None)
            return run(x if x.is_cpu else x.cpu(), None)

        if isinstance(x, np.ndarray):
            return step if self._job.state_size else run
        if self._job.state_size:
            return lambda x, state: step(x.numpy(force=True), state)
        in_torch = torch_policy.Launcher(self._program, self._guards, torch.device("cpu")).plan(
            x, batch_shape
        )
        return run_on_tensor

    def _allocator(self, x: Values, batch_shape: tuple[int, ...]) -> Callable[[], Values]:
        shape = (*batch_shape, *self._program.output_shape)
        dtype = "int64" if self._program.gives_integers else "float32"
        if isinstance(x, Tensor) and not self._job.state_size:
            return cpu_allocator(shape, getattr(torch, dtype))
        return functools.partial(np.empty, shape, np.dtype(dtype))

    def _run_in_threads(self, *arguments: Memory) -> int:
        """Threads get whole tiles, so that their number changes no bit."""
        *memories, first, last = arguments
        troubles = {0}

        def run_tiles(start: int, stop: int) -> None:
            rows = first + start * MOST_ROWS, min(first + stop * MOST_ROWS, last)
            troubles.add(self._kernel(*memories, *rows))

        worthwhile = (last - first) * self._products // PRODUCTS_PER_THREAD
        tiles = math.ceil((last - first) / MOST_ROWS)
        share_out(run_tiles, tiles, min(torch.get_num_threads(), worthwhile))
        return functools.reduce(int.__or__, troubles)

    def _run_if_tensors_stayed(self, kernel: Kernel, *arguments: Memory) -> int:
        return kernel(*arguments) if self._guards.tensors_stayed() else numba_policy.STALE

    def _report(self, trouble: int) -> None:
        """Gives the warnings that the normalizers' own calls would."""
        for state in dict.fromkeys(s.statistics for s in self._program.segments if s.statistics):
            if trouble & numba_policy.IMPOSSIBLE:
                state.watcher.warn_if_impossible(state.buffers)
            if trouble & numba_policy.BLANK:
                state.watcher.count_use(state.buffers)

    def _address(self, table: np.ndarray) -> int:
        self._tables.append(table)
        return table.ctypes.data

    def _segment(self, segment: Segment) -> PackedSegment:
        limit_at, state = self._address(np.array(segment.limit, np.float64)), segment.statistics
        if state is None:
            return PackedSegment(segment.width, limit_at, 0, 0, 0, 0)
        tensors = state.mean, state.var, state.count, state.settings
        return PackedSegment(segment.width, limit_at, *(tensor.data_ptr() for tensor in tensors))

    def _step(self, step: Step) -> PackedStep:
        def address(operand: Operand) -> int:
            if isinstance(operand, Tensor):
                return operand.data_ptr()
            if isinstance(operand, State):
                segment = self._segment(Segment(operand.features, math.inf, operand))
                return self._address(np.array(segment, np.intp))
            if operand is None:  # which reads as a bias of zeros
                return self._address(np.zeros(step.outputs, np.float32))
            dtype = np.intp if isinstance(operand, tuple) else np.float32
            with np.errstate(over="ignore"):  # a huge bound becomes infinity
                return self._address(np.array(operand, dtype))

        a_stride = isinstance(step.a, Tensor) and step.a.numel() > 1
        return PackedStep(*step[:3], address(step.a), address(step.b), a_stride, step.state_size)
