"""Finds the modules inside wrappers."""

import warnings
from typing import Any

from torch import nn

from torchnorm.envs.stack import layers, workers_have


def find_normalizers(env: Any) -> nn.ModuleDict:
    """The normalizers of all torchnorm wrappers in `env`, as one module to save, load or freeze.

    Its keys are `obs_norm` and `reward_norm`. If there are several of a kind, as when each
    sub-environment has its own, the others are `obs_norm_1` and so on.
    """
    for layer in layers(env):
        if {"obs_rms", "return_rms", "ret_rms"} & vars(layer).keys():
            warnings.warn(
                f"This {type(layer).__name__} is not torchnorm's, so its statistics are left out. "
                "Change its import, or see torchnorm.importers.",
                stacklevel=2,
            )
    found = nn.ModuleDict()
    for name in ("obs_norm", "reward_norm"):
        modules: list[nn.Module] = []
        for layer in layers(env):
            if workers_have(layer, name):
                raise ValueError(
                    f"The {name} modules live in AsyncVectorEnv's workers, out of reach. "
                    "Wrap the vector environment with torchnorm.wrappers.vector instead."
                )
            if f"_{name}" in vars(layer) and (module := getattr(layer, name)) not in modules:
                modules.append(module)
        found.update({f"{name}_{i}" if i else name: module for i, module in enumerate(modules)})
    return found
