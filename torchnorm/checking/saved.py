"""The one door: the module in any file or live model, with what is recorded beside it."""

import copy
import dataclasses
import os
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from torchnorm import files
from torchnorm._compat.torch_internals import uncompiled, uncompiled_key
from torchnorm.agents.base import Agent, agent_in, restore_agent, unpack
from torchnorm.checking.probe import Probe, probe_if_usable, read_probe
from torchnorm.checking.step_model import StepModel, step_model_in
from torchnorm.envs.names import Names, checked_names
from torchnorm.envs.record import Record
from torchnorm.envs.stack import is_a
from torchnorm.files import archive
from torchnorm.files.kinds import Kind, kind_of
from torchnorm.spaces import Spec, to_spec


def is_sb3_model(thing: object) -> bool:
    return is_a(thing, "BaseAlgorithm")


def is_sb3_zip(path: files.FilePath) -> bool:
    with files.blaming(path), files.open_for_reading(path) as file:
        return kind_of(file) is Kind.SB3_MODEL


def live_policy(model: Any) -> nn.Module:
    from torchnorm.importers.sb3.live import LivePolicy

    return LivePolicy(model)


def read_content(path: files.FilePath) -> Any:
    """What `archive.read` gives, or the agent in a checkpoint of rsl_rl, skrl or rl_games."""
    refusal = None
    try:
        content = archive.read(path)
        if archive.is_ours(content) or not isinstance(content, dict):
            return content
    except files.CheckpointError as error:
        refusal = error
    from torchnorm.importers.survey import robot_importer_for

    if importer := robot_importer_for(path):
        return importer(path)
    if refusal is not None:
        raise refusal
    return content


def environment_section(record: Record | None, obs_spec: Spec, action_spec: Spec) -> dict[str, Any]:
    spaces = {"observation_space": obs_spec.to_plain(), "action_space": action_spec.to_plain()}
    return {"environment": {"record": record, **spaces}}


def module_in(content: Any, path: files.FilePath, into: nn.Module | None) -> nn.Module:
    if into is not None and not isinstance(into, nn.Module):
        raise TypeError(f"into= takes an nn.Module, got {type(into).__name__}.")
    with files.blaming(path):
        if into is None:
            return agent_in(content)
        if isinstance(inner := uncompiled(into), Agent):
            restore_agent(inner, content)
        else:
            _fill(inner, unpack(content)[1])
    return into


def _fill(module: nn.Module, state: Mapping[str, Any]) -> None:
    before = copy.deepcopy(module.state_dict())
    # A wrapper such as DDP puts "module." before every key.
    names = {uncompiled_key(key).removeprefix("module."): key for key in before}
    names |= {uncompiled_key(key): key for key in before}
    try:
        module.load_state_dict({names.get(key, key): value for key, value in state.items()})
    except BaseException:  # torch copies all that fits before it complains
        module.load_state_dict(before)
        raise


@dataclasses.dataclass(frozen=True)
class Saved:
    """A file's module, and what the file knows of its environment."""

    module: nn.Module
    record: Record | None
    specs: tuple[Spec, Spec] | None  # of the observations and the actions
    probe: Probe | None
    names: Names | None = None
    step_model: StepModel | None = None
    why_no_policy: str | None = None  # that could be compared with the probe


def read_saved(
    path: Any, into: nn.Module | None, needs_module: bool = True, to_verify: bool = False
) -> Saved:
    """From a file, or a live SB3 model.

    Without `needs_module`, a module that the file cannot build is left empty. Unless it is read
    `to_verify`, a probe that cannot be used is left out, with a warning.
    """
    if is_sb3_model(path) or is_sb3_zip(path):
        if into is not None:
            raise TypeError("An SB3 model brings its own policy. Leave out into= or --policy.")
        return _saved_by_sb3(path, to_verify)
    content = read_content(path)
    sections = content if archive.is_ours(content) else {}
    if into is None and not needs_module and sections.keys() & {"environment", "step_model"}:
        is_buildable = sections["agent"]["description"] is not None
        module = module_in(content, path, None) if is_buildable else nn.Module()
    else:
        module = uncompiled(module_in(content, path, into))
    if isinstance(module, Agent) and "environment" not in sections:
        own = environment_section(module.env_record, module.actor_spec, module.action_spec)
        sections = sections | own
    with files.blaming(path):
        names = module.names if isinstance(module, Agent) else sections.get("names")
        record, specs, probe = recorded_in(sections, to_verify)
        names = checked_names(names, *(specs or (None, None)))
        return Saved(module, record, specs, probe, names, step_model_in(sections))


def read_for_diagnosis(source: Any) -> Saved:
    """Also from an exported file, or one whose module cannot be built. That is then left empty."""
    if is_sb3_model(source):
        return read_saved(source, None)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            f"diagnose takes an ObsNorm, a module or a file, got {type(source).__name__}."
        )
    from torchnorm.importers.exported import FORMATS, read_exported

    with files.blaming(source), files.open_for_reading(source) as file:
        if (kind := kind_of(file)) in FORMATS:
            return _saved_in_export(read_exported(file, kind).description)
    # An SB3 zip that cannot become an agent still has its step model.
    return read_saved(source, None, needs_module=False, to_verify=kind is Kind.SB3_MODEL)


def _saved_in_export(description: dict[str, Any]) -> Saved:
    if (model := step_model_in(description)) is None:
        raise ValueError(
            "it holds no step model. Export a trainer's file, or one from torchnorm.save(env=). "
            "With the checkpoint itself, diagnose can compare means and variances."
        )
    shapes = description["step_model"]["entries"]
    spec = to_spec(shapes.get("", shapes))
    names = checked_names(description.get("names"), spec, to_spec(model.action_size))
    return Saved(nn.Module(), None, (spec, to_spec(model.action_size)), None, names, model)


def recorded_in(
    sections: Mapping[str, Any], needs_probe: bool
) -> tuple[Record | None, tuple[Spec, Spec] | None, Probe | None]:
    if not (environment := sections.get("environment")):
        return None, None, None
    obs_spec, action_spec = (
        Spec.from_plain(environment[f"{n}_space"]) for n in ("observation", "action")
    )
    read = read_probe if needs_probe else probe_if_usable
    probe = read(sections["probe"], obs_spec, action_spec) if "probe" in sections else None
    return environment["record"], (obs_spec, action_spec), probe


def _saved_by_sb3(source: Any, to_verify: bool) -> Saved:
    from torchnorm.importers import agent_from_sb3
    from torchnorm.importers.sb3.saved_model import PROBE, SavedModel

    why_no_policy = None
    if is_sb3_model(source):
        name, module = "the model", live_policy(source)
        text, steps = getattr(source, PROBE, None), source.num_timesteps
    else:
        with files.blaming(name := source), files.open_for_reading(source) as file:
            model = SavedModel(file)
            text, steps = model.json_value(PROBE), model.json_value("num_timesteps")
            if model.used_vec_normalize() and model.adapter_arguments() is None:
                raise ValueError(
                    "it was trained with VecNormalize, whose statistics it lacks. Join them with "
                    "`torchnorm import ZIP --stats PKL --out FILE`, or importers.agent_from_sb3."
                )
        try:
            module = agent_from_sb3(source)
        except files.CheckpointError as refusal:
            if not (to_verify and text):
                raise
            module, why_no_policy = nn.Module(), str(refusal.__cause__)
    sections: dict[str, Any] = {}
    with files.blaming(name):
        try:
            sections = {} if text is None else archive.from_text(text)
        except ValueError as error:
            if to_verify:
                raise
            warnings.warn(f"The model's recorded steps are left out, since {error}.", stacklevel=4)
        record, specs, probe = recorded_in(sections, to_verify)
        step_model = step_model_in(sections)
    if isinstance(module, Agent):
        module.set_step_model(step_model)
        module.env_record, specs = record, specs or (module.actor_spec, module.action_spec)
    if probe is not None and sections["steps"] != steps:
        why_no_policy = why_no_policy or "it has trained on since its actions were recorded."
    return Saved(module, record, specs, probe, None, step_model, why_no_policy)
