"""Lets Python find what is not where an import path says, such as the paths in older pickles."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

# Each old module, with the present place of what a pickle may name in it. `Old=New` was renamed.
MOVED: dict[str, dict[str, str]] = {
    "agents._actions": {"agents.actions": "BoxActions CategoricalActions GaussianActions"},
    "agents._base": {"agents.base": "Agent _attach_description", "_compat": "rebuild_agent"},
    "agents._compiled": {"_compat.torch_internals": "uncompiled"},
    "agents._layout": {"agents.encoders": "EntryEncoder LayoutEncoder Padding Reading"},
    "agents._networks": {"agents.encoders": "Encoder ImageEncoder", "agents.networks": "Network"},
    "agents._off_policy": {"agents.off_policy": "TwinCritic"},
    "agents._ppo": {"agents.ppo": "PPOAgent"},
    "agents._sac": {"agents.off_policy": "SACAgent TQCAgent TwinCritic"},
    "agents._td3": {"agents.off_policy": "TD3Agent"},
    "checking": {},  # Python imports a package before its modules
    "checking.evaluation": {"evaluation": "Evaluation"},
    "checking.findings": {"report": "Diagnosis FeatureFit Finding Report"},
    "checking.step_model": {"info.step_model": "StepModel"},
    "checkpoint": {"files.opening": "CheckpointError"},
    "concat": {"normalizers.concat": "ConcatObs"},
    "diagnose": {"report": "Finding Report=Diagnosis"},
    "evaluate": {"evaluation": "Evaluation"},
    "files.errors": {"files.opening": "CheckpointError"},
    "importers._statistics": {"importers.statistics": "Imported"},
    "obs": {"normalizers.obs": "ObsNorm"},
    "returns": {"normalizers.returns": "Returns"},
    "reward": {"normalizers.reward": "RewardNorm"},
    "stats": {"normalizers.stats": "RunningMeanStd"},
    "training._callbacks": {"training.callbacks": "Callback SaveBest SaveCheckpoints"},
    "training._config": {
        "training.algorithms.ppo": "PPOConfig",
        "training.algorithms.sac": "SACConfig",
    },
    "training._trainers": {"training": "PPO SAC TD3 TQC"},
    "training.algorithms.ppo_config": {"training.algorithms.ppo": "PPOConfig"},
    "tying": {"normalizers.tying": "_train_all_but_normalizers"},
    "value": {"normalizers.value": "PercentileScale PopArt ValueNorm"},
    "verify": {},
    "verify._report": {"report": "Finding Report"},
    "wrappers._rms": {
        "wrappers.rms": "Statistics=RmsView StatisticsByKey=RmsByKey StatisticsSlot=RmsSlot"
    },
    "wrappers._shared": {"wrappers.base": "Borrowed Default"},
    "wrappers._single": {"wrappers.single": "NormalizeObservation NormalizeReward"},
}


class _OldModule(ModuleType):
    """Imports nothing until one of its names is asked for."""

    def __getattr__(self, name: str) -> Any:
        for module, names in MOVED[self.__name__.removeprefix("torchnorm.")].items():
            for entry in names.split():
                old, _, new = entry.partition("=")
                if old == name:
                    return getattr(importlib.import_module(f"torchnorm.{module}"), new or old)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


# Not as files: importing a `torchnorm/diagnose.py` would replace the function `torchnorm.diagnose`.
sys.modules.update({f"torchnorm.{old}": _OldModule(f"torchnorm.{old}") for old in MOVED})


def rebuild_agent(description: object, state: object) -> object:
    """What `torch.save(agent)` has `torch.load` call. It is known before any agent is imported."""
    return importlib.import_module("torchnorm.agents.base").build_agent(description, state)


# `torch.load` knows a safe function by its name, so this one keeps the name that files have.
rebuild_agent.__module__ = "torchnorm.agents._base"
torch.serialization.add_safe_globals([rebuild_agent])

_package = Path(__file__).parents[1]
if (_package / "kernels").is_file():  # git wrote the link as a text file, as it does on Windows
    sys.modules["torchnorm"].__path__.append(str(_package.parent))
