"""Drop-in replacements for gymnasium's normalization wrappers, with statistics that can be saved.

The vector versions are in `torchnorm.wrappers.vector`.
"""

import importlib
from types import ModuleType

from torchnorm.wrappers.finding import find_normalizers
from torchnorm.wrappers.single import NormalizeObservation, NormalizeReward

__all__ = ["NormalizeObservation", "NormalizeReward", "find_normalizers"]


def __getattr__(name: str) -> ModuleType:
    if name == "vector":  # on demand, because it needs a newer gymnasium than the rest
        return importlib.import_module(f"{__name__}.vector")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
