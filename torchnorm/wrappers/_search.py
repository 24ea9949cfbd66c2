"""Finds the modules inside wrappers."""

from typing import Any

from torch import nn

from torchnorm.stack import layers, workers_have


def find_normalizers(env: Any) -> nn.ModuleDict:
    """The modules of the torchnorm wrappers in `env`, as one module to save, load or freeze.

    The keys are `obs_norm` and `reward_norm`. Further distinct modules, as when each
    sub-environment has its own, are `obs_norm_1` and so on.
    """
    found = nn.ModuleDict()
    for name in ("obs_norm", "reward_norm"):
        modules: list[nn.Module] = []
        for layer in layers(env):
            if workers_have(layer, name):
                raise ValueError(
                    f"The {name} modules live in AsyncVectorEnv's workers, out of reach. "
                    "Wrap the vector environment with torchnorm.wrappers.vector instead."
                )
            module = vars(layer).get(f"_{name}")
            if isinstance(module, nn.Module) and module not in modules:
                modules.append(module)
        found.update({f"{name}_{i}" if i else name: module for i, module in enumerate(modules)})
    return found
