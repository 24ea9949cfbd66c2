"""Reads torchnorm's own files, other programs' checkpoints, and exported policies."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm import files
from torchnorm._compat.torch_internals import uncompiled, uncompiled_key
from torchnorm.agents.base import Agent, agent_in, restore_agent, unpack
from torchnorm.features import checked_names
from torchnorm.files import archive
from torchnorm.files.foreign import ForeignFile
from torchnorm.files.inert import class_name
from torchnorm.files.kinds import TORCH_ZIPS, Kind
from torchnorm.files.loop_state import restoring_state
from torchnorm.importers.exported import FORMATS, read_exported
from torchnorm.importers.survey import (
    any_statistics,
    robot_agent_in,
    robot_importer_for,
    statistics_in,
)
from torchnorm.info.policy_info import PolicyInfo
from torchnorm.info.step_model import step_model_in
from torchnorm.policy.conversion import info_of
from torchnorm.saving.saved_file import SavedFile, Summary
from torchnorm.saving.summaries import summarize, with_imports
from torchnorm.spaces import to_spec


class Checkpoint(SavedFile):
    """A file from `torchnorm.save` or `torch.save`, or one of rsl_rl, skrl or rl_games."""

    def __init__(
        self, path: files.FilePath, kind: Kind, into: nn.Module | None, needs_probe: bool
    ) -> None:
        self._path, self._kind, self._into, self._needs_probe = path, kind, into, needs_probe

    @functools.cached_property
    def _content(self) -> Any:
        """What `archive.read` gives, or the agent in a robot library's checkpoint."""
        try:
            content = archive.read(self._path)
        except files.CheckpointError:
            if (importer := robot_importer_for(self._path)) is None:
                raise
            return importer(self._path)
        is_foreign = isinstance(content, dict) and not archive.is_ours(content)
        importer = robot_importer_for(self._path) if is_foreign else None
        return content if importer is None else importer(self._path)

    @property
    def _sections(self) -> Mapping[str, Any]:
        return self._content if archive.is_ours(self._content) else {}

    @functools.cached_property
    def module(self) -> nn.Module:
        with files.blaming(self._path):
            if self._into is None:
                return agent_in(self._content)
            module: nn.Module = uncompiled(self._into)
            if isinstance(module, Agent):
                restore_agent(module, self._content)
            else:
                _fill(module, unpack(self._content)[1])
            return module

    @property
    def module_if_any(self) -> nn.Module | None:
        has_info = self._sections.keys() & {"environment", "step_model"}
        if has_info and self._into is None and self._sections["agent"]["description"] is None:
            return None
        return self.module

    @functools.cached_property
    def info(self) -> PolicyInfo:
        known = info_of(self.module_if_any)
        with files.blaming(self._path):
            return known.completed_by(self._sections, self._needs_probe)

    @contextlib.contextmanager
    def restoring_loop(self, state: dict[Any, Any]) -> Iterator[None]:
        with files.blaming(self._path):
            if "loop" not in self._sections:
                raise ValueError("it was saved without state=.")
            with restoring_state(state, self._sections["loop"], self._sections["bulk"], self._into):
                yield

    def importer(self, only_statistics: bool) -> Callable[..., nn.Module]:
        of_agent = None if only_statistics else robot_importer_for(self._path)
        return of_agent or any_statistics

    def summary(self) -> Summary:
        path = self._path
        try:
            content = archive.read(path)
        except files.CheckpointError as refusal:
            if self._kind not in (Kind.PICKLE, *TORCH_ZIPS):
                raise
            return self._summary_without_torch_load(refusal) | robot_agent_in(path)
        if archive.is_ours(content) or isinstance(content, nn.Module):
            return summarize(content)
        found = statistics_in(path, content, torch.as_tensor)
        return with_imports(summarize(content), found) | robot_agent_in(path)

    def _summary_without_torch_load(self, refusal: Exception) -> Summary:
        """Describes a file that `torch.load` would not open safely, without running anything."""
        with files.open_for_reading(self._path) as file:
            foreign = ForeignFile(file)
            if archive.is_ours(foreign.content):
                raise refusal
            tensors = foreign.tensors()
            found = statistics_in(self._path, foreign.content, foreign.tensor)
        if tensors:
            return with_imports(summarize(tensors), found)
        if found:
            return with_imports({"contents": "statistics", "normalizers": {}}, found)
        if self._kind is Kind.PICKLE:
            held = class_name(foreign.content)
            raise ValueError(f"its {held} holds no tensors and no statistics.")
        raise refusal


class ExportedFile(Checkpoint):
    """An ONNX, torch.export or TorchScript file. All but `inspect` and `diagnose` refuse it."""

    def for_diagnosis(self) -> tuple[None, PolicyInfo]:
        with files.blaming(self._path), files.open_for_reading(self._path) as file:
            description = read_exported(file, self._kind).description
            if (model := step_model_in(description)) is None:
                raise ValueError(
                    "it holds no step model. Export a trainer's file, or one from "
                    "torchnorm.save(env=). With the checkpoint itself, diagnose can compare means "
                    "and variances."
                )
            shapes = description["step_model"]["entries"]
            spaces = to_spec(shapes.get("", shapes)), to_spec(model.action_size)
            names = checked_names(description.get("names"), *spaces)
        return None, PolicyInfo(*spaces, names, step_model=model)

    def summary(self) -> Summary:
        found = []
        with files.open_for_reading(self._path) as file:
            has_normalizer, description = read_exported(file, self._kind)
            if self._kind is Kind.TORCHSCRIPT:
                file.seek(0)
                scripted = ForeignFile(file)
                found = statistics_in(self._path, scripted.content, scripted.tensor)
        summary = {
            "contents": f"{FORMATS[self._kind]} export",
            "normalizer_inside": has_normalizer,
            **{name: description.get(name) for name in ("inputs", "outputs", "metadata")},
            "names": checked_names(description.get("names"), None, None),
            "normalizers": {},
        }
        return with_imports(summary, found)


def _fill(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Loads the state. A failure changes nothing."""
    before = copy.deepcopy(module.state_dict())
    # A wrapper such as DDP puts "module." before every key.
    names = {uncompiled_key(key).removeprefix("module."): key for key in before}
    names |= {uncompiled_key(key): key for key in before}
    try:
        module.load_state_dict({names.get(key, key): value for key, value in state.items()})
    except BaseException:  # torch copies all that fits before it complains
        module.load_state_dict(before)
        raise
