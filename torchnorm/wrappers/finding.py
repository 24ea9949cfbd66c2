"""`find_normalizers`: all that an environment's wrappers need to go on, as one module."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm.envs.stack import layers, workers_have
from torchnorm.normalizers.base import normalizers_in
from torchnorm.normalizers.state import check_state
from torchnorm.normalizers.stats import Moments
from torchnorm.wrappers.base import WRAP_THE_BATCH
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


class MergedStatistics(WrapperStatistics):
    """A copy, so loading into it would leave the wrappers as they are."""

    def _load_from_state_dict(self, *arguments: Any) -> None:
        raise RuntimeError(
            "merged=True gives a copy, to save. Load into find_normalizers(env), without it."
        )


def find_normalizers(env: object, *, merged: bool = False) -> nn.ModuleDict:
    """Return the normalizers of all wrappers in `env`, as one module to save, load or freeze.

    Its keys are `obs_norm` and `reward_norm`. If there are several of a kind, as when each
    sub-environment has its own, the others are `obs_norm_1` and so on. Its `state_dict` also holds
    the running returns. Another library's normalizing wrapper is refused.

    Args:
        env: An environment, or a vector environment in this process.
        merged: Give one copy of each kind, with the samples of all, which a single environment's
            wrappers can load. It does not follow later learning, so call this again for each save.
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
                + WRAP_THE_BATCH
            )
    found = MergedStatistics() if merged else WrapperStatistics()
    for name in ("obs_norm", "reward_norm"):
        users: dict[Moments, list[Any]] = {}
        for layer in layers(env):
            if f"_{name}" in vars(layer):
                users.setdefault(getattr(layer, name), []).append(layer)
        if merged:
            found.update({name: _merged([*users])} if users else {})
            continue
        for i, (module, wrappers) in enumerate(users.items()):
            found[key := f"{name}_{i}" if i else name] = module
            if name == "reward_norm":
                found._wrappers[key] = wrappers
    return found


def _merged(norms: list[Moments]) -> Moments:
    def settings_of(norm: Moments) -> list[list[float]]:
        return [entry.settings.tolist() for entry in normalizers_in(norm)]

    if any(settings_of(norm) != settings_of(norms[0]) for norm in norms):
        raise ValueError(
            "The wrappers differ in a setting, such as clip, gamma or being frozen, so one "
            "normalizer cannot stand for all. Give them the same settings."
        )
    # Wrappers that were given the same `obs_rms` share its memory.
    norms = [*{next(norm.buffers()).data_ptr(): norm for norm in norms}.values()]
    total = copy.deepcopy(norms[0])
    total._write_settings(frozen=False, until=None)  # or it would take no samples
    for norm in norms[1:]:
        total.merge(norm)
    for entry, original in zip(normalizers_in(total), normalizers_in(norms[0]), strict=True):
        entry.settings.copy_(original.settings)
    return total
