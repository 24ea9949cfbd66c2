"""`torch.export` and TorchScript files."""

import io
import os
import warnings
import zipfile
from typing import Any

import torch
from torch import nn

from torchnorm.export import _description
from torchnorm.export._signature import FlatPolicy, Job, Policy, Runner, Written, flat_outputs
from torchnorm.files import FilePath
from torchnorm.spaces import Spec


def to_pt2(job: Job) -> Written:
    batch, buffer = torch.export.Dim("batch"), io.BytesIO()
    shapes = _arguments(job, [{0: batch} for _ in job.example])
    if job.flat_inputs:
        shapes = (shapes,)  # `*inputs` counts as one argument
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*_flat_weights")  # nn.GRU's and nn.LSTM's own cache
        program = torch.export.export(
            _policy(job),
            _arguments(job, job.example),
            dynamic_shapes=None if job.signature.batch_size else shapes,
            strict=False,  # Dynamo in torch 2.4 loses track of a weight that it meets twice
        )
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    torch.export.save(program, buffer, extra_files={_description.NAME: job.description})
    content = buffer.getvalue()
    return Written(content, _runner(torch.export.load(io.BytesIO(content)).module(), job))


def to_torchscript(job: Job) -> Written:
    """By tracing, which takes any Python that has no branch on a value."""
    if not (job.flat_inputs or _is_typed(job.signature.spec)):
        raise ValueError(
            "TorchScript takes a dict only of tensors, with keys that are strings. "
            "Give flat_inputs=True."
        )
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # The file is checked afterwards, with other values and sizes.
        for category in (torch.jit.TracerWarning, DeprecationWarning, FutureWarning):
            warnings.simplefilter("ignore", category)
        traced = torch.jit.trace(_policy(job), _arguments(job, job.example), check_trace=False)
        torch.jit.save(traced, buffer, _extra_files={_description.NAME: job.description})
        content = _without_stack_traces(buffer)
        return Written(content, _runner(torch.jit.load(io.BytesIO(content)), job))


def require_no_checkpoint(path: FilePath) -> None:
    """TorchScript and checkpoints both end in `.pt`, so a typo could overwrite a trained run."""
    path = os.path.expanduser(path)
    if not os.path.isfile(path) or not os.path.getsize(path):
        return
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                return
    raise FileExistsError(f"{path} exists and is not TorchScript. Export to another file.")


def _is_typed(spec: Spec) -> bool:
    if spec.kind == "Dict":
        return all(isinstance(key, str) and not entry.is_nested for key, entry in spec.entries)
    return all(_is_typed(entry) for _, entry in spec.entries)


def _policy(job: Job) -> nn.Module:
    return FlatPolicy(job.module, job.signature) if job.flat_inputs else Policy(job.module)


def _arguments(job: Job, inputs: list[Any]) -> tuple[Any, ...]:
    return tuple(inputs) if job.flat_inputs else (job.signature.observation(inputs),)


def _runner(loaded: nn.Module, job: Job) -> Runner:
    return lambda inputs: flat_outputs(loaded(*_arguments(job, inputs)))


def _without_stack_traces(saved: io.BytesIO) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(buffer, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(name), source.read(name))
    return buffer.getvalue()
