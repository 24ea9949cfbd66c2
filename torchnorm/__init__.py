"""Observation and reward normalizers whose statistics are saved with the agent."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING

from torchnorm import _compat  # noqa: F401

if TYPE_CHECKING:
    from torchnorm.diagnosis.checks import diagnose
    from torchnorm.envs.names import names_of
    from torchnorm.evaluation import evaluate
    from torchnorm.exporting import export
    from torchnorm.files import CheckpointError
    from torchnorm.fusing.function import fuse
    from torchnorm.info.step_model import StepModel
    from torchnorm.normalizers.base import frozen
    from torchnorm.normalizers.concat import ConcatObs
    from torchnorm.normalizers.distributed.sync import prepare_ddp, sync
    from torchnorm.normalizers.obs import ObsNorm
    from torchnorm.normalizers.reward import RewardNorm
    from torchnorm.normalizers.stats import RunningMeanStd
    from torchnorm.normalizers.tying import tie
    from torchnorm.normalizers.value import PercentileScale, PopArt, ValueNorm
    from torchnorm.saving.loading import load
    from torchnorm.saving.writing import save
    from torchnorm.tuning.keeping import keeping_outputs
    from torchnorm.tuning.remapping import remap
    from torchnorm.verification.checks import verify

__version__ = "0.4.0"
__all__ = [
    "CheckpointError",
    "ConcatObs",
    "ObsNorm",
    "PercentileScale",
    "PopArt",
    "RewardNorm",
    "RunningMeanStd",
    "StepModel",
    "ValueNorm",
    "diagnose",
    "evaluate",
    "export",
    "frozen",
    "fuse",
    "keeping_outputs",
    "load",
    "names_of",
    "prepare_ddp",
    "remap",
    "save",
    "sync",
    "tie",
    "verify",
]

# A name's module is imported at its first use, so that a normalizer does not load the trainers.
_MODULES = {
    "CheckpointError": "files",
    "ConcatObs": "normalizers.concat",
    "ObsNorm": "normalizers.obs",
    "PercentileScale": "normalizers.value",
    "PopArt": "normalizers.value",
    "RewardNorm": "normalizers.reward",
    "RunningMeanStd": "normalizers.stats",
    "StepModel": "info.step_model",
    "ValueNorm": "normalizers.value",
    "diagnose": "diagnosis.checks",
    "evaluate": "evaluation",
    "export": "exporting",
    "frozen": "normalizers.base",
    "fuse": "fusing.function",
    "keeping_outputs": "tuning.keeping",
    "load": "saving.loading",
    "names_of": "envs.names",
    "prepare_ddp": "normalizers.distributed.sync",
    "remap": "tuning.remapping",
    "save": "saving.writing",
    "sync": "normalizers.distributed.sync",
    "tie": "normalizers.tying",
    "verify": "verification.checks",
}

if not TYPE_CHECKING:  # a type checker would take any misspelled name for good

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            module = importlib.import_module(f"torchnorm.{_MODULES[name]}")
            return globals().setdefault(name, getattr(module, name))
        if f"torchnorm.{name}" not in sys.modules and importlib.util.find_spec(f"torchnorm.{name}"):
            return importlib.import_module(f"torchnorm.{name}")
        raise AttributeError(f"module 'torchnorm' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
