"""`find_normalizers`: all that an environment's wrappers need to go on, as one module."""

from typing import Any

import torch
from torch import Tensor, nn

from torchnorm.envs.stack import layers, workers_have
from torchnorm.normalizers.state import check_state
from torchnorm.wrappers.rewards import RewardNormalizing


class WrapperStatistics(nn.ModuleDict):
    """Saves what reward wrappers keep of the running episodes, as their module's `returns`."""

    def __init__(self) -> None:
        super().__init__()
        self._wrappers: dict[str, list[RewardNormalizing]] = {}  # by the key of their module

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> Any:
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        for key, wrappers in self._wrappers.items():
            state[f"{prefix}{key}.returns"] = torch.cat([w._episode_state() for w in wrappers])
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for key, wrappers in self._wrappers.items():
            if not check_state(self[key], state_dict, f"{prefix}{key}."):
                continue
            saved = state_dict[f"{prefix}{key}.returns"]
            sizes = [len(wrapper._episode_state()) for wrapper in wrappers]
            if len(saved) == sum(sizes):  # else it is from other environments, as in an evaluation
                for wrapper, own in zip(wrappers, saved.split(sizes), strict=True):
                    wrapper._load_episode_state(own)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_wrappers": {}}


def find_normalizers(env: object) -> nn.ModuleDict:
    """Return the normalizers of all wrappers in `env`, as one module to save, load or freeze.

    Its keys are `obs_norm` and `reward_norm`. If there are several of a kind, as when each
    sub-environment has its own, the others are `obs_norm_1` and so on. Its `state_dict` also holds
    the running returns. Another library's normalizing wrapper is refused.
    """
    for layer in layers(env):
        if {"obs_rms", "return_rms", "ret_rms"} & vars(layer).keys():
            raise ValueError(
                f"This {type(layer).__name__} is not torchnorm's, so its statistics would be left "
                "out. Import it from torchnorm.wrappers, or see torchnorm.importers."
            )
        if workers_have(layer, "obs_rms") or workers_have(layer, "return_rms"):
            raise ValueError(
                f"The normalizers live in {type(layer).__name__}'s workers, out of reach. "
                "Wrap the vector environment with torchnorm.wrappers.vector instead."
            )
    found = WrapperStatistics()
    for name in ("obs_norm", "reward_norm"):
        users: dict[nn.Module, list[Any]] = {}
        for layer in layers(env):
            if f"_{name}" in vars(layer):
                users.setdefault(getattr(layer, name), []).append(layer)
        for i, (module, wrappers) in enumerate(users.items()):
            found[key := f"{name}_{i}" if i else name] = module
            if name == "reward_norm":
                found._wrappers[key] = wrappers
    return found
