"""`torch.export` and TorchScript files."""

import contextlib
import io
import os
import warnings
import zipfile
from typing import Any

import torch
from torch import nn

from torchnorm.exporting.signature import (
    Deployed,
    ExportRequest,
    FlatDeployed,
    Runner,
    Written,
    flat_outputs,
)
from torchnorm.files import FilePath
from torchnorm.files.kinds import Kind, kind_of
from torchnorm.importers.exported import DESCRIPTION_NAME
from torchnorm.spaces import Spec


def to_pt2(request: ExportRequest) -> Written:
    batch, buffer = torch.export.Dim("batch"), io.BytesIO()
    shapes = _arguments(request, [{0: batch} for _ in request.example])
    if request.flat_inputs:
        shapes = (shapes,)  # `*inputs` counts as one argument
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
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # The file is checked afterwards, with other values and sizes.
        for category in (torch.jit.TracerWarning, DeprecationWarning, FutureWarning):
            warnings.simplefilter("ignore", category)
        traced = torch.jit.trace(
            _deployed(request), _arguments(request, request.example), check_trace=False
        )
        torch.jit.save(traced, buffer, _extra_files={DESCRIPTION_NAME: request.description})
        content = _without_stack_traces(buffer)
        return Written(content, _runner(torch.jit.load(io.BytesIO(content)), request))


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
    return tuple(inputs) if request.flat_inputs else (request.signature.observation(inputs),)


def _runner(loaded: nn.Module, request: ExportRequest) -> Runner:
    return lambda inputs: flat_outputs(loaded(*_arguments(request, inputs)))


def _without_stack_traces(saved: io.BytesIO) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(buffer, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(name), source.read(name))
    return buffer.getvalue()
