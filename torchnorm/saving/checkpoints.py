"""Reads torchnorm's own files, and other programs' checkpoints."""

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
from torchnorm.files import archive
from torchnorm.files.foreign import ForeignFile
from torchnorm.files.inert import class_name
from torchnorm.files.kinds import TORCH_ZIPS, Kind
from torchnorm.files.loop_state import restoring_state
from torchnorm.importers.survey import (
    any_statistics,
    robot_agent_in,
    robot_importer_for,
    statistics_in,
)
from torchnorm.info.policy_info import PolicyInfo, carry
from torchnorm.info.step_model import step_model_in
from torchnorm.policy.conversion import info_of
from torchnorm.policy.onnx_policy import OnnxPolicy
from torchnorm.saving.exported_files import export_in
from torchnorm.saving.saved_file import OpenOptions, SavedFile, Summary
from torchnorm.saving.summaries import summarize, with_imports


class Checkpoint(SavedFile):
    """A file from `torchnorm.save` or `torch.save`, or one of rsl_rl, skrl or rl_games."""

    def __init__(self, path: files.FilePath, kind: Kind, options: OpenOptions) -> None:
        self._path, self._kind, self._options, self._into = path, kind, options, options.into

    @functools.cached_property
    def _content(self) -> Any:
        """What `archive.read` gives, or the agent in a robot library's checkpoint."""
        try:
            content = archive.read(self._path)
        except files.CheckpointError:
            if (importer := robot_importer_for(self._path)) is None:
                raise
        else:
            is_foreign = isinstance(content, dict) and not archive.is_ours(content)
            if (importer := robot_importer_for(self._path) if is_foreign else None) is None:
                with files.blaming(self._path):
                    self._options.require_none_for_an_importer()
                return content
        return importer(self._path, **self._options.for_an_importer())

    @property
    def _sections(self) -> Mapping[str, Any]:
        return self._content if archive.is_ours(self._content) else {}

    @functools.cached_property
    def module(self) -> nn.Module:
        with files.blaming(self._path):
            if self._into is None and "export" not in self._sections:
                return agent_in(self._content)
            module: nn.Module = uncompiled(self._into)
            if isinstance(module, Agent):
                restore_agent(module, self._content)
                return module
            known = self._sections.get("names"), step_model_in(self._sections)
            if module is None:
                module = export_in(self._sections["export"], self._options.runs_code)
            else:
                _fill(module, unpack(self._content)[1])
            carry(module, *known)
            return module

    def load(self) -> nn.Module:
        if isinstance(self._into, OnnxPolicy):
            with files.blaming(self._path):
                raise ValueError("an ONNX policy has no weights to fill. Leave out into=.")
        return self.module

    @property
    def module_if_any(self) -> nn.Module | None:
        has_info = self._sections.keys() & {"environment", "step_model"}
        if has_info and self._into is None and self._sections["agent"]["description"] is None:
            held = self._sections.get("export")
            if held is None or (held["format"] != "ONNX" and not self._options.runs_code):
                return None
        return self.module

    @functools.cached_property
    def info(self) -> PolicyInfo:
        known = info_of(self.module_if_any)
        with files.blaming(self._path):
            return known.completed_by(self._sections, self._options.needs_probe)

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
            return self._summary_without_torch_load(refusal) | robot_agent_in(
                path, **self._options.for_an_importer()
            )
        if archive.is_ours(content) or isinstance(content, nn.Module):
            return summarize(content)
        found = statistics_in(path, content, torch.as_tensor)
        return with_imports(summarize(content), found) | robot_agent_in(
            path, **self._options.for_an_importer()
        )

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
