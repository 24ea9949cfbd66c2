"""Reads an SB3 model, live or as its zip, with the probe that torchnorm's adapter has put in it."""

import functools
import os
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from torchnorm import files
from torchnorm.agents.base import Agent
from torchnorm.files import archive
from torchnorm.files.kinds import Kind
from torchnorm.importers.sb3.agent import LACKS_STATISTICS, agent_from_sb3
from torchnorm.importers.sb3.live import LivePolicy
from torchnorm.importers.sb3.saved_model import PROBE, SavedModel
from torchnorm.importers.survey import model_in, unconverted_model
from torchnorm.info.policy_info import PolicyInfo
from torchnorm.policy.conversion import info_of
from torchnorm.saving.saved_file import OpenOptions, SavedFile, Summary
from torchnorm.saving.summaries import summarize, with_imports
from torchnorm.warning_classes import MissingStatisticsWarning


class _SB3Model(SavedFile):
    _probe_text: object  # None if it has no probe
    _steps: object

    def __init__(self, name: files.FilePath, options: OpenOptions) -> None:
        if options.into is not None:
            raise TypeError(
                "An SB3 model brings its own policy. Leave out into=, or a command's --policy."
            )
        with files.blaming(name):
            options.require_none_for_an_importer()
        self._name, self._needs_probe = name, options.needs_probe

    @functools.cached_property
    def _sections(self) -> dict[str, object]:
        try:
            return {} if self._probe_text is None else archive.from_text(self._probe_text)
        except ValueError as error:
            if self._needs_probe:
                raise
            warnings.warn(f"The model's recorded steps are left out, since {error}.", stacklevel=2)
            return {}

    @functools.cached_property
    def _recorded(self) -> PolicyInfo:
        with files.blaming(self._name):
            return PolicyInfo().completed_by(self._sections, self._needs_probe)

    @property
    def info(self) -> PolicyInfo:
        return self._recorded if self._recorded.has_spaces else info_of(self.module_if_any)

    @property
    def why_not_comparable(self) -> str | None:
        if self._recorded.probe is not None and self._sections["steps"] != self._steps:
            return "it has trained on since its actions were recorded."
        return None

    def importer(self, only_statistics: bool) -> Callable[..., nn.Module]:
        return agent_from_sb3


class SB3Zip(_SB3Model):
    def __init__(self, path: files.FilePath, kind: Kind, options: OpenOptions) -> None:
        super().__init__(path, options)
        with files.blaming(path), files.open_for_reading(path) as file:
            model = SavedModel(file)
            self._probe_text = model.json_value(PROBE)
            self._steps = model.json_value("num_timesteps")
            self._has_policy = "policy_class" in model
            is_wrapped = model.used_vec_normalize()
            self._lacks_statistics = is_wrapped and model.adapter_arguments() is None

    @functools.cached_property
    def _agent_or_refusal(self) -> Agent | files.CheckpointError:
        """Gives the importer's refusal as a value, but raises if statistics are missing."""
        if self._lacks_statistics:
            with files.blaming(self._name):
                raise ValueError(LACKS_STATISTICS)
        try:
            agent = agent_from_sb3(self._name)
        except files.CheckpointError as refusal:
            return refusal
        agent._set_step_model(self._recorded.step_model)
        agent._env_record = self._recorded.record
        return agent

    @property
    def module(self) -> Agent:
        if isinstance(self._agent_or_refusal, files.CheckpointError):
            raise self._agent_or_refusal
        return self._agent_or_refusal

    @property
    def module_if_any(self) -> Agent | None:
        is_refused = isinstance(self._agent_or_refusal, files.CheckpointError)
        return None if is_refused and self._probe_text else self.module

    @property
    def why_not_comparable(self) -> str | None:
        if isinstance(self._agent_or_refusal, files.CheckpointError):
            return self._agent_or_refusal.reason
        return super().why_not_comparable

    def summary(self) -> Summary:
        try:
            model = model_in(self._name)
        except files.CheckpointError as refusal:
            if not self._has_policy:
                raise
            facts, found = unconverted_model(self._name)
            summary = {"contents": "SB3 model", **facts, "not_importable": refusal.reason}
            return with_imports({**summary, "normalizers": {}}, found)
        inherited: Any = model.result._inheritance
        return {
            **summarize(model.result),
            "contents": model.what,
            "hyperparameters": inherited["hyperparameters"],
            "imports": [{"what": model.what, "call": model.call}],
        }


class LiveSB3Model(_SB3Model):
    """Its module shares the model's own policy."""

    def __init__(self, model: Any, options: OpenOptions) -> None:
        super().__init__("the model", options)
        self._model = model
        self._probe_text, self._steps = getattr(model, PROBE, None), model.num_timesteps

    @functools.cached_property
    def module(self) -> LivePolicy:
        return LivePolicy(self._model)

    @property
    def module_if_any(self) -> nn.Module:
        return self.module

    def load(self) -> nn.Module:
        """Gives an agent with a copy of its weights, or `module` if it cannot become one."""
        try:
            return agent_of_live_model(self._model)
        except files.CheckpointError:
            return self.module

    def summary(self) -> Summary:
        raise TypeError("Only a file can be inspected. Save the model first.")


def agent_of_live_model(model: Any) -> Agent:
    """Gives an agent with a copy of the model's weights and statistics."""
    if missing := LivePolicy(model).missing_statistics:
        raise ValueError(missing)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", MissingStatisticsWarning)  # it has none
        model.save(path := os.path.join(folder, "model.zip"))
        try:
            if (wrapper := model.get_vec_normalize_env()) is not None:
                return agent_from_sb3(path, wrapper)
            return SB3Zip(path, Kind.SB3_MODEL, OpenOptions()).module
        except files.CheckpointError as refusal:
            with files.blaming("the model"):
                raise ValueError(refusal.reason) from None
