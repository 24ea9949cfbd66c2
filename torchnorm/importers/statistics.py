"""Moves statistics between modules and the `mean`, `var`, `count` objects of NumPy libraries."""

from typing import Any

import numpy as np
from torch import nn

from torchnorm.files.inert import field
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.reward import RewardNorm
from torchnorm.normalizers.stats import Moments, assign_statistics

MAX_KEYS = 1000


class Imported(nn.Module):
    """What `from_sb3` and `from_gymnasium` return: a module that holds the imported normalizers.

    Attributes:
        obs_norm (ObsNorm | None): None if the source had no observation statistics.
        reward_norm (RewardNorm | None): None if the source had no return statistics.
        norm_reward (bool): Whether the source scaled its rewards. SB3 gathers return statistics
            even when it does not.
    """

    def __init__(
        self, obs_norm: ObsNorm | None, reward_norm: RewardNorm | None, norm_reward: bool = True
    ) -> None:
        super().__init__()
        self.obs_norm, self.reward_norm = obs_norm, reward_norm
        self.norm_reward = norm_reward and reward_norm is not None


def fill(norm: Moments, rms: object) -> None:
    assign_statistics(norm, **{name: field(rms, name) for name in ("mean", "var", "count")})


def obs_norm_from(rms: Any, eps: Any, clip: object) -> ObsNorm:
    """`rms` is one statistics object, or a mapping of them."""
    by_key = rms if hasattr(rms, "keys") else {None: rms}
    if len(by_key) > MAX_KEYS:
        raise ValueError(f"it is past the limit of {MAX_KEYS} keys.")
    shapes = {key: numbers(field(entry, "mean")).shape for key, entry in by_key.items()}
    if sum(int(np.prod(shape)) for shape in shapes.values()) > 1 << 24:
        raise ValueError(f"it is past the limit of {1 << 24} features.")
    norm = ObsNorm(shapes.get(None, shapes), eps=eps, clip=finite_or_none(clip))
    for key, entry in by_key.items():
        fill(norm if key is None else norm[key], entry)
    return norm


def numbers(value: object) -> np.ndarray:
    if not isinstance(value, np.ndarray | np.generic | float | int):
        raise ValueError(f"expected numbers, found {type(value).__name__}.")
    return np.asarray(value)


def finite_or_none(clip: Any) -> float | None:
    return None if clip is None or numbers(clip) == np.inf else float(clip)


def numpy_statistics(norm: Any, shape: tuple[int, ...], target: str) -> dict[str, Any]:
    """For a library that divides by `sqrt(var + eps)` and keeps statistics per element."""
    if any(norm._read_setting(name) for name in ("std_offset", "std_floor", "return_bound")):
        raise ValueError(
            f"{target} has no divisor like this normalizer's; its outputs would differ."
        )
    is_nested = isinstance(norm, ObsNorm) and norm._entry_keys()
    if is_nested or norm._sample().shape != tuple(shape):
        raise ValueError(f"{target} has statistics of shape {shape}, which {norm} does not fit.")
    own_shape, rows, inner = norm._sample()
    mean, var = (
        buffer.cpu().view(1, -1, 1).repeat(rows, 1, inner).view(own_shape).numpy()
        for buffer in (norm.running_mean, norm.running_var)
    )
    return {"mean": mean, "var": var, "count": float(norm.running_count.max()) / (rows * inner)}
