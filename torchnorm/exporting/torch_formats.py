"""`torch.export` and TorchScript files."""

import contextlib
import io
import os
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm._compat import torchscript
from torchnorm.exporting.signature import (
    Deployed,
    ExportRequest,
    FlatDeployed,
    Runner,
    Written,
    flat_outputs,
)
from torchnorm.files import FilePath
from torchnorm.files.exports import DESCRIPTION_NAME, scripted_bytes, scripted_module
from torchnorm.files.kinds import Kind, kind_of
from torchnorm.spaces import Spec


def to_pt2(request: ExportRequest) -> Written:
    batch, buffer = torch.export.Dim("batch"), io.BytesIO()
    sizes = tuple({0: batch} for _ in request.example)
    # `*inputs` counts as one argument.
    shapes = (sizes if request.flat_inputs else request.signature.observation(sizes),)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*_flat_weights")  # nn.GRU's and nn.LSTM's own cache
        program = torch.export.export(
            _deployed(request),
            _arguments(request, request.example),
            dynamic_shapes=None if request.signature.batch_size else shapes,
            strict=False,  # Dynamo in torch 2.4 loses track of a weight that it meets twice
        )
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    torch.export.save(program, buffer, extra_files={DESCRIPTION_NAME: request.description})
    content = buffer.getvalue()
    return Written(content, _runner(torch.export.load(io.BytesIO(content)).module(), request))


def to_torchscript(request: ExportRequest) -> Written:
    """By tracing, which takes any Python that has no branch on a value."""
    if not (request.flat_inputs or _is_typed(request.signature.spec)):
        raise ValueError(
            "TorchScript takes a dict only of tensors, with keys that are strings. "
            "Give flat_inputs=True."
        )
    with warnings.catch_warnings():
        # The file is checked afterwards, with other values and sizes.
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        if request.keeps_state:
            return _with_state_inside(request)
        arguments = _arguments(request, request.example)
        traced = torchscript.call("trace", _deployed(request), arguments, check_trace=False)
    content = scripted_bytes(traced, request.description)
    return Written(content, _runner(scripted_module(content), request))


class _OneState(nn.Module):
    """Takes and gives all parts of the state as one row."""

    def __init__(self, request: ExportRequest) -> None:
        super().__init__()
        self.module, self._signature = request.module, request.signature
        self._shapes = [x.shape for x in request.example[1:]]

    def parts(self, state: Tensor) -> list[Tensor]:
        parts = state.split([shape.numel() for shape in self._shapes], 1) if self._shapes else []
        return [x.reshape(shape) for x, shape in zip(parts, self._shapes, strict=True)]

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        action, *parts = self.module(self._signature.observation([obs, *self.parts(state)]))
        return action, torch.cat([x.flatten(1) for x in parts], 1) if parts else state.clone()


class _Remembering(nn.Module):
    state: Tensor

    def __init__(self, step: nn.Module, state: Tensor) -> None:
        super().__init__()
        self.step = step
        self.register_buffer("state", state)

    def forward(self, obs: Tensor) -> Tensor:
        action, state = self.step(obs, self.state)
        self.state.copy_(state.detach())
        return action

    @torch.jit.export
    def reset(self) -> None:
        self.state.zero_()


def _with_state_inside(request: ExportRequest) -> Written:
    obs, *parts = request.example
    step = _OneState(request)
    zeros = torch.zeros(1, sum(x.numel() for x in parts))
    traced = torchscript.call("trace", step, (obs, zeros), check_trace=False)
    scripted = torchscript.call("script", _Remembering(traced, zeros))
    content = scripted_bytes(scripted, request.description)
    loaded = scripted_module(content)

    def run(inputs: list[Tensor]) -> list[Tensor]:
        loaded.state.copy_(torch.cat([zeros[:, :0], *(x.flatten(1) for x in inputs[1:])], 1))
        return [loaded(inputs[0]), *step.parts(loaded.state.clone())]

    return Written(content, run)


def require_no_checkpoint(path: FilePath) -> None:
    """TorchScript and checkpoints both end in `.pt`, so a typo could overwrite a trained run."""
    path = os.path.expanduser(path)
    if not os.path.isfile(path) or not os.path.getsize(path):
        return
    with open(path, "rb") as file, contextlib.suppress(ValueError):
        if kind_of(file) is Kind.TORCHSCRIPT:
            return
    raise FileExistsError(f"{path} exists and is not TorchScript. Export to another file.")


def _is_typed(spec: Spec) -> bool:
    if spec.kind == "Dict":
        return all(isinstance(key, str) and not entry.is_nested for key, entry in spec.entries)
    return all(_is_typed(entry) for _, entry in spec.entries)


def _deployed(request: ExportRequest) -> nn.Module:
    return (
        FlatDeployed(request.module, request.signature)
        if request.flat_inputs
        else Deployed(request.module)
    )


def _arguments(request: ExportRequest, inputs: list[Any]) -> tuple[object, ...]:
    signature = request.signature
    return (
        tuple(signature.turned(inputs)) if request.flat_inputs else (signature.observation(inputs),)
    )


def _runner(loaded: nn.Module, request: ExportRequest) -> Runner:
    return lambda x: request.signature.turned(flat_outputs(loaded(*_arguments(request, x))))
