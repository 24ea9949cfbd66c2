"""Writes files that take raw observations and need no torchnorm to run."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from torchnorm import files, options
from torchnorm._compat.held import copy_without_graphs
from torchnorm._compat.torch_internals import uncompiled, validates_distributions
from torchnorm.envs.stack import is_a
from torchnorm.exporting import examples
from torchnorm.exporting.baking import bake, drop_unused, normalizes, round_constant_features
from torchnorm.exporting.description import (
    describe,
    json_metadata,
    metadata_texts,
    step_model_facts,
)
from torchnorm.exporting.onnx_format import to_onnx
from torchnorm.exporting.signature import ActingPart, ExportRequest, InputNames, Signature
from torchnorm.exporting.torch_formats import require_no_checkpoint, to_pt2, to_torchscript
from torchnorm.features import Names, checked_names
from torchnorm.generators import own_randomness
from torchnorm.info.step_model import StepModel, vector_entries
from torchnorm.normalizers.base import frozen
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.roles import actor_norms, affect, calls_so_far, never_called, trained_for
from torchnorm.policy.conversion import info_of
from torchnorm.policy.kinds import Act
from torchnorm.saving.loading import module_of
from torchnorm.spaces import Spec, to_spec

_WRITERS = {".onnx": to_onnx, ".pt2": to_pt2, ".pt": to_torchscript, ".jit": to_torchscript}


@contextlib.contextmanager
def _on_the_cpu() -> Iterator[None]:
    """Some simulators make a GPU torch's default device."""
    is_already = torch.empty(0).is_cpu
    with contextlib.nullcontext() if is_already else torch.device("cpu"):
        yield


@_on_the_cpu()
@own_randomness()
def export(
    module: object,
    path: files.FilePath,
    observation_space: object = None,
    *,
    policy: Act | None = None,
    observations: object = None,
    metadata: Mapping[str, object] | None = None,
    input_names: InputNames = None,
    output_names: str | Sequence[str] | None = None,
    batch_size: int | None = None,
    flat_inputs: bool = False,
    opset: int | None = None,
    comma_separated: bool = False,
    names: Names | None = None,
    step_model: StepModel | None = None,
) -> None:
    """Write a policy as an ONNX, `torch.export` or TorchScript file that takes raw observations.

    The file computes in float32 and runs without torchnorm. Before it is written, it is run and its
    outputs are compared with the module's.

    Args:
        module: An agent, an SB3 model, or the file of either. Or an `ObsNorm`, or a module of yours
            that returns one or more tensors.
        path: The suffix chooses the format: `.onnx`, `.pt2` for `torch.export`, or `.pt` or `.jit`
            for TorchScript.
        observation_space: The space or shape of the input. It is needed for a module of your own,
            and for an `ObsNorm` of a dict. The file takes Box inputs as float32, and discrete ones
            as int64.
        policy: The method or submodule that acts, if that is not the module's `forward`.
        observations: A batch of real, raw observations. The file is checked on them too, and stores
            them with the module's outputs, so that you can check a runtime later.
        metadata: Data that JSON can hold, to store in the file, such as joint names and gains.
        input_names: The name of the only input, or a dict from the default names to yours; the
            inputs then come in that dict's order. The default is `obs`, or the observation's keys,
            with nested keys joined by `/`.
        output_names: A name for each output. By default `action`, `output_1` and so on.
        batch_size: A fixed size for the batch. By default the file takes any size.
        flat_inputs: Take one tensor per entry in place of a dict, as ONNX always does.
        opset: The version of ONNX's operators. By default the lowest that has them all.
        comma_separated: Write lists in ONNX's metadata as mjlab does, as `a,b,c`, not as JSON.
        names: The names of features and actions to store. By default an agent's own.
        step_model: A `StepModel` to store, for `diagnose`. By default the module's own.
    """
    if (suffix := Path(path).suffix.lower()) not in _WRITERS:
        raise ValueError(
            f"Cannot export to {Path(path).name!r}. Use the suffix .onnx or .pt2, "
            "or .pt for TorchScript."
        )
    if opset is not None and suffix != ".onnx":
        raise ValueError(f"opset= is for .onnx files, not for {suffix}.")
    batch_size = None if batch_size is None else options.count("batch_size", batch_size)
    opset = None if opset is None else options.count("opset", opset)
    if _WRITERS[suffix] is to_torchscript:
        require_no_checkpoint(path)
    metadata = json_metadata(metadata)
    module = uncompiled(module_of(module))
    signature = Signature(_input_spec(module, observation_space), input_names, batch_size)
    info = info_of(module)
    names = checked_names(names or info.names, signature.spec, None)
    if step_model and step_model.observation_size != vector_entries(signature.spec).total_size:
        raise ValueError(f"{step_model} does not fit the observation, {signature.spec}.")
    exact_real = [] if observations is None else examples.read_observations(observations, signature)

    module = module if policy is None else ActingPart(module, policy)
    reference = _in_float32(module)
    exact_made_up = examples.around_the_statistics(reference, signature)
    round_constant_features(reference)
    made_up, real = map(examples.as_the_file_takes, (exact_made_up, exact_real))
    example = signature.example(made_up)
    baked = bake(copy_without_graphs(reference))
    with frozen(reference), torch.no_grad():
        signature.name_outputs(reference(signature.observation(example)), output_names)
        run_module = examples.module_runner(reference, signature)
        _require_statistics_in_use(reference, signature, lambda: run_module(example))
        drop_unused(baked, signature.observation(example))
        facts = {"metadata": metadata, "names": names, "normalizes": normalizes(baked)}
        facts |= step_model_facts(step_model or info.step_model, signature.spec)
        description = describe(signature, run_module, example, real or None, facts)
    request = ExportRequest(
        baked,
        signature,
        example,
        description,
        metadata_texts(metadata, options.flag("comma_separated", comma_separated)),
        options.flag("flat_inputs", flat_inputs),
        opset,
    )
    with _unchecked_distributions():
        written = _WRITERS[suffix](request)
    with frozen(reference), torch.no_grad():
        for inputs in filter(None, (made_up, real)):
            examples.check(written.run, run_module, inputs, signature)
    original = copy_without_graphs(module).cpu().eval()
    with frozen(original), torch.no_grad():
        run_original, exact = (
            examples.module_runner(original, signature),
            exact_real or exact_made_up,
        )
        examples.check_rounding(written.run, run_original, exact, signature)
    with files.replacing(path) as file:
        file.write(written.content)


def _require_statistics_in_use(
    module: nn.Module, signature: Signature, outputs: Callable[[], list[Tensor]]
) -> None:
    whole = module.module if isinstance(module, ActingPart) else module
    norms = trained_for(actor_norms(whole), signature.spec)
    calls = calls_so_far(norms)
    outputs()
    if norms and calls_so_far(norms) == calls and not affect(norms, outputs):
        raise never_called(norms)


def _input_spec(module: nn.Module, observation_space: object) -> Spec:
    if not isinstance(module, nn.Module):
        raise TypeError(f"export takes an nn.Module, got {type(module).__name__}.")
    is_live = is_a(module, "LivePolicy")
    if is_live and module.is_recurrent:
        raise TypeError("A recurrent SB3 model cannot be exported: its memory would be lost.")
    if is_live and module.missing_statistics:
        raise ValueError(module.missing_statistics)
    if observation_space is not None:
        return to_spec(observation_space)
    if is_live:
        return to_spec(module.obs_spec)
    if (info := info_of(module)).has_spaces:
        return info.obs_spec
    if isinstance(module, ObsNorm) and not module._entry_keys():
        return to_spec(module._sample().shape)
    raise TypeError(f"To export a {type(module).__name__}, give its observation_space.")


@contextlib.contextmanager
def _unchecked_distributions() -> Iterator[None]:
    """Their checks of arguments branch on values, which no graph can."""
    before = validates_distributions()
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


def _in_float32(module: nn.Module) -> nn.Module:
    if halves := {p.dtype for p in module.parameters()} & {torch.float16, torch.bfloat16}:
        warnings.warn(
            f"The module is in {halves.pop()}, but is exported as float32. The file takes "
            "float32 inputs, and its outputs differ from the module's by the rounding it avoids.",
            stacklevel=3,
        )
    return copy_without_graphs(module).cpu().float().eval().requires_grad_(False)
