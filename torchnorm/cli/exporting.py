"""The command that exports a saved policy."""

from pathlib import Path
from typing import Annotated, Literal

import tyro
from torch import nn

import torchnorm
from torchnorm.agents import RecurrentAgent
from torchnorm.cli.named_code import named_policy
from torchnorm.cli.opening import AS_IT_IS, Opening
from torchnorm.cli.terminal import File, say
from torchnorm.exporting.copies import Export
from torchnorm.exporting.signature import InputNames
from torchnorm.normalizers.roles import observation_norms
from torchnorm.spaces import Spec, to_spec
from torchnorm.verification.checks import policy_of, verify_policy


def export(
    file: File,
    out: Annotated[Path, tyro.conf.arg(metavar="OUT")],
    /,
    *,
    policy: str | None = None,
    like: Literal["isaaclab"] | None = None,
    input_names: tuple[str, ...] = (),
    output_names: tuple[str, ...] = (),
    batch_size: int | None = None,
    flat_inputs: bool = False,
    opset: int | None = None,
    opening: Opening = AS_IT_IS,
) -> None:
    """Write an ONNX, torch.export or TorchScript file that takes raw observations.

    The observations of the file's probe go along, with their actions.

    Args:
        file: An agent, an SB3 zip, a robot's checkpoint, an export, or a module with --policy.
        out: Ends in .onnx, .pt2, or .pt for TorchScript.
        policy: module:function that returns your module, or it and the part that acts.
        like: Write what Isaac Lab's exporter writes, and robots' C++ controllers take.
        input_names: A name for each input. Where the observation is a dict, pairs such as old=new.
        output_names: A name for each output.
        batch_size: A fixed size for the batch, which is otherwise dynamic.
        flat_inputs: Take one tensor per entry in place of a dict, as ONNX always does.
        opset: The version of ONNX's operators.
    """
    into, part = named_policy(policy)
    saved = opening.open(file, into)
    module, info = saved.module, saved.info
    is_copied, observations = isinstance(module, Export), None
    obs_spec = info.obs_spec if info.has_spaces or is_copied else _normalized_shape(module)
    if info.is_behind_wrapper:
        raise ValueError(
            "The policy was saved behind a wrapper that applied its ObsNorm. In Python, give "
            "torchnorm.export a policy= that calls both."
        )
    if info.probe is not None:
        if findings := verify_policy(saved, policy_of(saved, None, part)).findings:
            raise ValueError(f"{findings[0].message} Nothing was exported.")
        observations = None if is_copied else info.probe.trace.batch(obs_spec)
    torchnorm.export(
        module,
        out,
        obs_spec,
        policy=part,
        like=like,
        input_names=_renaming(input_names),
        output_names=output_names or None,
        observations=observations,
        batch_size=batch_size,
        flat_inputs=flat_inputs,
        opset=opset,
        names=info.names,
        step_model=info.step_model,
    )
    say(f"Wrote {out}." if is_copied else f"Wrote {out}, after checking it against the agent.")
    is_flat = (
        flat_inputs or like or isinstance(module, RecurrentAgent) or out.suffix.lower() == ".onnx"
    )
    if obs_spec.kind == "Dict" and not (is_flat or is_copied):
        say("It takes a dict. For plain tensors, give --like isaaclab or --flat-inputs.")


def _renaming(names: tuple[str, ...]) -> InputNames:
    pairs = [name.split("=", 1) for name in names]
    if {len(pair) for pair in pairs} == {1, 2}:
        raise ValueError("Give --input-names either a name for each input, or only pairs old=new.")
    return dict(pairs) if pairs and len(pairs[0]) == 2 else names or None


def _normalized_shape(module: nn.Module) -> Spec:
    norms = [*observation_norms(module)]
    if len(norms) != 1 or norms[0]._entry_keys():
        raise ValueError(
            "The file does not say what the module's observations are. Save it with "
            "torchnorm.save(module, path, env=env)."
        )
    return to_spec(norms[0]._sample().shape)
