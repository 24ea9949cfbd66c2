"""A whole `Program` in torch's ops, where there is no kernel for it. On CUDA, as a CUDA graph."""

import math
import threading
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, cuda
from torch.nn import functional

from . import torch_backend
from .guards import Guards
from .interface import PolicyPlan, Values
from .program import Op, Program, Segment, Step
from .torch_internals import is_recording

MOST_GRAPHS = 32  # each keeps its memory, so further batch sizes run without one


def _argmax(x: Tensor, choices: tuple[int, ...], starts: tuple[int, ...]) -> Tensor:
    groups = zip(x.split(list(choices), -1), starts, strict=True)
    return torch.stack([group.argmax(-1) + start for group, start in groups], -1)


_OPS: dict[Op, Callable[..., Tensor]] = {
    Op.LINEAR: functional.linear,
    Op.STANDARDIZE: lambda x, eps: functional.layer_norm(x, x.shape[-1:], eps=eps),
    Op.ARGMAX: _argmax,
    Op.DENORMALIZE: lambda x, state: torch_backend.denormalize(state, x).float(),
    Op.ADD: torch.add,
    Op.SUBTRACT: torch.sub,
    Op.MULTIPLY: torch.mul,
    Op.DIVIDE: torch.div,
    Op.AT_LEAST: torch.clamp_min,
    Op.AT_MOST: torch.clamp_max,
    Op.TANH: torch.tanh,
    Op.RELU: torch.relu,
    Op.LEAKY_RELU: functional.leaky_relu,
    Op.ELU: lambda x, a, b: torch.ops.aten.elu(x, a, 1.0, b),
    Op.SIGMOID: torch.sigmoid,
    Op.SILU: functional.silu,
    Op.GELU: functional.gelu,
    Op.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Op.MISH: functional.mish,
    Op.SOFTPLUS: functional.softplus,
}


def _normalized(x: Tensor, segment: Segment) -> Tensor:
    x = x if segment.limit == math.inf else x.clamp(-segment.limit, segment.limit)
    if segment.statistics is None:
        return x.float()
    return torch_backend.normalize(segment.statistics, x, torch.float32)


def _stepped(x: Tensor, step: Step) -> Tensor:
    operands: list[object] = [operand for operand in (step.a, step.b) if operand is not None]
    if step.op is not Op.LINEAR:
        operands = [o.flatten() if isinstance(o, Tensor) else o for o in operands]
    return _OPS[step.op](x[:, : step.inputs], *operands)


@torch.no_grad()
def run(program: Program, x: Tensor) -> Tensor:
    """Gives a row of outputs for each row of `x`."""
    parts = zip(x.split([s.width for s in program.segments], 1), program.segments, strict=True)
    with torch.autocast(x.device.type, enabled=False):
        x = torch.cat([_normalized(part, segment) for part, segment in parts], 1)
        for step in program.steps:
            x = _stepped(x, step)
    return x[:, : math.prod(program.output_shape)]


class _Graph:
    """`run` for one batch size, captured. Its tensors are fixed, so one call runs at a time."""

    def __init__(self, program: Program, example: Tensor, device: torch.device) -> None:
        self._lock, self._device = threading.Lock(), device
        self._graph, self._last_use = cuda.CUDAGraph(), cuda.Event()
        with torch.inference_mode(False), cuda.device(device):
            self._input = torch.zeros(example.shape, dtype=example.dtype, device=device)
            stream = cuda.Stream()
            stream.wait_stream(cuda.current_stream())
            with cuda.stream(stream):
                run(program, self._input)  # cuBLAS cannot set itself up inside a capture
            with cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._output = run(program, self._input)

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        with self._lock, cuda.device(self._device):
            self._last_use.wait()  # which another stream may have made
            self._input.copy_(x)
            self._graph.replay()
            result = self._output.clone()
            self._last_use.record()
        return result


class Launcher:
    """Plans calls as the CPU kernel's launcher does."""

    def __init__(self, program: Program, guards: Guards, device: torch.device) -> None:
        self._program, self._guards, self._device = program, guards, device
        self._graphs: dict[tuple[int, torch.dtype], _Graph] = {}

    def plan(self, x: Values, batch_shape: tuple[int, ...]) -> PolicyPlan:
        table_shape = math.prod(batch_shape), sum(s.width for s in self._program.segments)

        def act(x: Values, state: None) -> Values | None:
            if not self._guards.hold():
                return None
            rows = torch.from_numpy(x.copy()) if isinstance(x, np.ndarray) else x.detach()
            result = self._run(rows.reshape(table_shape))
            result = result.reshape((*batch_shape, *self._program.output_shape))
            return result.cpu().numpy() if isinstance(x, np.ndarray) else result

        return act

    def _run(self, rows: Tensor) -> Tensor:
        key = len(rows), rows.dtype
        if self._may_replay() and len(rows):
            if key not in self._graphs and len(self._graphs) < MOST_GRAPHS:
                self._graphs[key] = _Graph(self._program, rows, self._device)
            if key in self._graphs:
                return self._graphs[key](rows)
        return run(self._program, rows.to(self._device))

    def _may_replay(self) -> bool:
        is_cuda = self._device.type == "cuda"
        return is_cuda and not (is_recording() or cuda.is_current_stream_capturing())
