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
    FlatDeployed,
    Order,
    Runner,
    Written,
    flat_outputs,
)
from torchnorm.files import FilePath
from torchnorm.files.kinds import Kind, kind_of
from torchnorm.importers.exported import DESCRIPTION_NAME
from torchnorm.spaces import Spec


def to_pt2(order: Order) -> Written:
    batch, buffer = torch.export.Dim("batch"), io.BytesIO()
    shapes = _arguments(order, [{0: batch} for _ in order.example])
    if order.flat_inputs:
        shapes = (shapes,)  # `*inputs` counts as one argument
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*_flat_weights")  # nn.GRU's and nn.LSTM's own cache
        program = torch.export.export(
            _deployed(order),
            _arguments(order, order.example),
            dynamic_shapes=None if order.signature.batch_size else shapes,
            strict=False,  # Dynamo in torch 2.4 loses track of a weight that it meets twice
        )
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    torch.export.save(program, buffer, extra_files={DESCRIPTION_NAME: order.description})
    content = buffer.getvalue()
    return Written(content, _runner(torch.export.load(io.BytesIO(content)).module(), order))


def to_torchscript(order: Order) -> Written:
    """By tracing, which takes any Python that has no branch on a value."""
    if not (order.flat_inputs or _is_typed(order.signature.spec)):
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
            _deployed(order), _arguments(order, order.example), check_trace=False
        )
        torch.jit.save(traced, buffer, _extra_files={DESCRIPTION_NAME: order.description})
        content = _without_stack_traces(buffer)
        return Written(content, _runner(torch.jit.load(io.BytesIO(content)), order))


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


def _deployed(order: Order) -> nn.Module:
    return (
        FlatDeployed(order.module, order.signature) if order.flat_inputs else Deployed(order.module)
    )


def _arguments(order: Order, inputs: list[Any]) -> tuple[object, ...]:
    return tuple(inputs) if order.flat_inputs else (order.signature.observation(inputs),)


def _runner(loaded: nn.Module, order: Order) -> Runner:
    return lambda inputs: flat_outputs(loaded(*_arguments(order, inputs)))


def _without_stack_traces(saved: io.BytesIO) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(buffer, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(name), source.read(name))
    return buffer.getvalue()
