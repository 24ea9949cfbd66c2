"""Reads exported policies: as files of their own, and inside ours."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from torchnorm import files
from torchnorm._compat.torchscript import LOAD_NAME
from torchnorm.features import checked_names
from torchnorm.files.exports import scripted_bytes, scripted_module, whole_onnx
from torchnorm.files.foreign import ForeignFile
from torchnorm.files.kinds import Kind
from torchnorm.importers.exported import FORMATS, Exported, read_exported
from torchnorm.importers.survey import any_statistics, statistics_in
from torchnorm.info.policy_info import PolicyInfo, carry
from torchnorm.info.step_model import step_model_in
from torchnorm.policy.conversion import info_of
from torchnorm.policy.onnx_policy import OnnxPolicy
from torchnorm.saving.saved_file import OpenOptions, SavedFile, Summary
from torchnorm.saving.summaries import with_imports
from torchnorm.spaces import to_spec

_IS_CODE = (
    "its policy is TorchScript, which is code, and loading a file runs none. If you trust it, give "
    f"a command --run-code. In Python, use what {LOAD_NAME} gives for the original: as the "
    "policy, or as into=."
)


def export_section(module: nn.Module) -> dict[str, object]:
    """Gives the section by which one of our files holds an exported policy whole."""
    if isinstance(module, OnnxPolicy):
        kind, content = Kind.ONNX, module._content
    elif isinstance(module, torch.jit.ScriptModule):
        try:
            kind, content = Kind.TORCHSCRIPT, scripted_bytes(module)
        except RuntimeError:  # it calls back into Python, so only its state can be saved
            return {}
    else:
        return {}
    values = torch.from_numpy(np.frombuffer(content, np.uint8).copy())
    return {"export": {"format": FORMATS[kind], "content": values}}


def export_in(section: Mapping[str, Any], runs_code: bool) -> nn.Module:
    content = section["content"].numpy().tobytes()
    return OnnxPolicy(content) if section["format"] == "ONNX" else _scripted(content, runs_code)


def _scripted(content: bytes, runs_code: bool) -> nn.Module:
    if not runs_code:
        raise ValueError(_IS_CODE)
    module: nn.Module = scripted_module(content)
    return module


class ExportedFile(SavedFile):
    """An ONNX, torch.export or TorchScript file."""

    def __init__(self, path: files.FilePath, kind: Kind, options: OpenOptions) -> None:
        self._path, self._kind, self._options = path, kind, options

    @functools.cached_property
    def _exported(self) -> Exported:
        with files.blaming(self._path), files.open_for_reading(self._path) as file:
            self._options.require_none_for_an_importer()
            return read_exported(file, self._kind)

    @functools.cached_property
    def module(self) -> nn.Module:
        with files.blaming(self._path), files.open_for_reading(self._path) as file:
            if self._kind is Kind.PT2:
                raise ValueError(
                    "it is from torch.export, which only `inspect` and `diagnose` open. In Python, "
                    "use torch.export.load(path).module() as the policy."
                )
            if self._kind is Kind.TORCHSCRIPT:
                module = _scripted(file.read(), self._options.runs_code)
            else:
                module = OnnxPolicy(whole_onnx(file, os.path.dirname(files.resolved(self._path))))
            if self._options.into is not None:
                raise ValueError("it brings its own policy. Leave out into=, or --policy.")
            description = self._exported.description
            carry(
                module,
                checked_names(description.get("names"), None, None),
                step_model_in(description),
            )
            return module

    @property
    def module_if_any(self) -> nn.Module:
        return self.module

    @property
    def info(self) -> PolicyInfo:
        return info_of(self.module)

    def importer(self, only_statistics: bool) -> Callable[..., nn.Module]:
        return any_statistics

    def for_diagnosis(self) -> tuple[nn.Module | None, PolicyInfo]:
        description = self._exported.description
        can_run = self._kind is Kind.ONNX or (
            self._kind is Kind.TORCHSCRIPT and self._options.runs_code
        )
        module = self.module if can_run else None
        with files.blaming(self._path):
            if (model := step_model_in(description)) is None:
                if self._kind is Kind.ONNX:
                    return module, self.info
                raise ValueError("it holds no step model. `torchnorm record` fits one.")
            shapes = description["step_model"]["entries"]
            spaces = to_spec(shapes.get("", shapes)), to_spec(model.action_size)
            names = checked_names(description.get("names"), *spaces)
        return module, PolicyInfo(*spaces, names, step_model=model)

    def summary(self) -> Summary:
        (has_normalizer, description), found = self._exported, []
        if self._kind is Kind.TORCHSCRIPT:
            with files.open_for_reading(self._path) as file:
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
