"""Writes files that take raw observations and need no torchnorm to run."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from torchnorm import files, options
from torchnorm._compat.torch_internals import uncompiled, validates_distributions
from torchnorm.agents.base import Agent
from torchnorm.exporting import examples
from torchnorm.exporting.baking import bake, drop_unused, normalizes, round_constant_features
from torchnorm.exporting.copies import Export, copy_of_export
from torchnorm.exporting.description import (
    describe,
    json_metadata,
    metadata_texts,
    step_model_facts,
)
from torchnorm.exporting.onnx_format import to_onnx
from torchnorm.exporting.signature import ActingPart, ExportRequest, InputNames
from torchnorm.exporting.subject import subject_of
from torchnorm.exporting.torch_formats import require_no_checkpoint, to_pt2, to_torchscript
from torchnorm.features import Names, checked_names
from torchnorm.generators import own_randomness
from torchnorm.held import copy_without_graphs
from torchnorm.importers.sb3.live import LivePolicy
from torchnorm.info.policy_info import PolicyInfo
from torchnorm.info.step_model import StepModel
from torchnorm.normalizers.base import frozen
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.roles import (
    actor_norms,
    calls_so_far,
    change_the_outputs,
    never_called,
    trained_for,
)
from torchnorm.policy.conversion import info_of, is_its_usual_action, is_sb3_model
from torchnorm.policy.passed_state import PassedState
from torchnorm.policy.users_code import Act
from torchnorm.saving.loading import module_of
from torchnorm.saving.sb3_reader import agent_of_live_model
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
    like: str | None = None,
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
    outputs are compared with the module's, unless that is an export already.

    Args:
        module: An agent, an SB3 model, or the file of either. Or an `ObsNorm`, or a module of yours
            that returns one or more tensors. A loaded ONNX or TorchScript policy keeps its format,
            and gains only names, a step model and metadata.
        path: The suffix chooses the format: `.onnx`, `.pt2` for `torch.export`, or `.pt` or `.jit`
            for TorchScript.
        observation_space: The space or shape of the input. It is needed for a module of your own,
            and for an `ObsNorm` of a dict. The file takes Box inputs as float32, and discrete ones
            as int64.
        policy: The method or submodule that acts, if that is not the module's `forward`.
        like: `"isaaclab"` gives what Isaac Lab's exporter gives: a batch of 1, one vector `obs` to
            `actions`, and a state `h_in`, `c_in` to `h_out`, `c_out` of shape (layers, 1, size).
            TorchScript keeps the state inside, and has `reset()`.
        observations: A batch of real, raw observations. The file is checked on them too, and stores
            them with the module's outputs, so that you can check a runtime later. With a memory,
            they are the steps of one episode.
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
    like = None if like is None else str(options.one_of("isaaclab")("like", like))
    facts: dict[str, Any] = {"metadata": json_metadata(metadata)}
    texts = metadata_texts(facts["metadata"], options.flag("comma_separated", comma_separated))
    module, known = _module_and_info(module)
    given = PolicyInfo(names=names, step_model=step_model)
    if isinstance(module, Export):
        layout = policy, like, input_names, output_names, batch_size, opset, flat_inputs or None
        if any(option is not None for option in (*layout, observations)):
            raise ValueError(
                "An ONNX or TorchScript policy keeps its inputs and outputs. Leave out the options "
                "that change or check them, or export the checkpoint that it came from."
            )
        facts |= _facts_of_export(given, known)
        return _write(path, copy_of_export(module, suffix, facts, texts))

    spec = _input_spec(module, observation_space, known)
    is_whole = policy is None or (isinstance(module, Agent) and is_its_usual_action(module, policy))
    acting = options.with_forward(module) if is_whole else ActingPart(module, policy)
    subject = subject_of(acting, spec, observations, given, known, like)
    is_script = _WRITERS[suffix] is to_torchscript
    if subject.takes_one_row or (like and (subject.state_shapes or not is_script)):
        if batch_size not in (None, 1):
            raise ValueError("This export has a batch of 1. Leave out batch_size=.")
        batch_size = 1
    has_one_entry = len(subject.spec.leaves()) == 1
    keeps_state = is_script and has_one_entry and bool(like or subject.takes_one_row)
    if keeps_state and subject.state_shapes and input_names is not None:
        raise ValueError("This TorchScript file keeps its state inside. Leave out input_names=.")
    signature, reference = subject.signature(input_names, batch_size, like), subject.module
    original = (
        copy_without_graphs(reference if isinstance(reference, PassedState) else acting)
        .cpu()
        .eval()
    )

    exact_real = subject.real_inputs(signature)
    exact_made_up = examples.around_the_statistics(reference, signature)
    round_constant_features(reference)
    made_up, real = map(examples.as_the_file_takes, (exact_made_up, exact_real))
    example = signature.example(made_up)
    baked = bake(copy_without_graphs(reference))
    with frozen(reference), torch.no_grad():
        signature.name_outputs(reference(signature.observation(example)), output_names)
        run_module = examples.module_runner(reference, signature)
        _require_statistics_in_use(reference, spec, lambda: run_module(example))
        drop_unused(baked, signature.observation(example))
        facts |= {
            "names": subject.names,
            "normalizes": normalizes(baked),
            "keeps_state": keeps_state,
        }
        facts |= step_model_facts(subject.step_model, subject.obs_spec)
        description = describe(signature, run_module, example, real or None, facts)
    is_flat = options.flag("flat_inputs", flat_inputs) or bool(signature.state_paths)
    request = ExportRequest(
        baked, signature, example, description, texts, is_flat, opset, keeps_state
    )
    with _unchecked_distributions():
        written = _WRITERS[suffix](request)
    with frozen(reference), torch.no_grad():
        for inputs in filter(None, (made_up, real)):
            examples.check(written.run, run_module, inputs, signature)
    with frozen(original), torch.no_grad():
        run_original, exact = (
            examples.module_runner(original, signature),
            exact_real or exact_made_up,
        )
        examples.check_rounding(written.run, run_original, exact, signature)
    _write(path, written.content)


def _write(path: files.FilePath, content: bytes) -> None:
    with files.replacing(path) as file:
        file.write(content)


def _module_and_info(thing: object) -> tuple[nn.Module, PolicyInfo]:
    module = uncompiled(module_of(thing))
    if not isinstance(module, nn.Module):
        raise TypeError(f"export takes an nn.Module, got {type(module).__name__}.")
    if isinstance(module, LivePolicy):
        if module.missing_statistics:
            raise ValueError(module.missing_statistics)
        if module.is_recurrent:  # whose own code takes its memory only as NumPy
            if not is_sb3_model(thing):
                raise TypeError("This recurrent SB3 model cannot become an agent, or be exported.")
            module = agent_of_live_model(thing)
    return module, info_of(module)


def _facts_of_export(given: PolicyInfo, known: PolicyInfo) -> dict[str, object]:
    model = given.step_model or known.step_model
    spec = None if model is None else to_spec(model.observation_size)
    facts = {} if spec is None else step_model_facts(model, spec)
    return {"names": checked_names(given.names or known.names, None, None), **facts}


def _require_statistics_in_use(
    module: nn.Module, spec: Spec, outputs: Callable[[], list[Tensor]]
) -> None:
    while isinstance(module, PassedState):
        module = cast(nn.Module, module.function)
    norms = trained_for(
        actor_norms(module.module if isinstance(module, ActingPart) else module), spec
    )
    calls = calls_so_far(norms)
    outputs()
    if norms and calls_so_far(norms) == calls and not change_the_outputs(norms, outputs):
        raise never_called(norms)


def _input_spec(module: nn.Module, observation_space: object, known: PolicyInfo) -> Spec:
    if observation_space is not None:
        return to_spec(observation_space)
    if isinstance(module, LivePolicy):
        return module.obs_spec
    if known.has_spaces:
        return known.obs_spec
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
