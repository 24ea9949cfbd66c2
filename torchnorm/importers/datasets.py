"""Reads the statistics files of LeRobot, GR00T and openpi, each with its own formula."""

import json
import os

import numpy as np

from torchnorm import files, options
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.ranges import checked_range
from torchnorm.report import listing

MAX_BYTES = 1 << 26
_FIELDS = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "quantiles": ("q01", "q99")}
_OFFSETS = {"lerobot": 1e-8, "openpi": 1e-6, "gr00t": 0.0}  # by which each avoids dividing by 0


def from_dataset_statistics(
    path: str | os.PathLike[str], key: str, mode: str, *, library: str | None = None
) -> ObsNorm:
    """Make a frozen `ObsNorm`, which does not clip, from a dataset's statistics.

    Args:
        path: LeRobot's or GR00T's `stats.json`, or openpi's `norm_stats.json`.
        key: The entry, such as "action" or "observation.state". That of a camera has one
            statistic per channel, so give it images with the channels last.
        mode: "mean_std", "min_max", or "quantiles" for the 1st and 99th percentiles.
        library: "lerobot", "gr00t" or "openpi". The first two write the same file, but differ on a
            constant feature, so it is needed if there is one.
    """
    options.one_of(*_FIELDS)("mode", mode)
    options.or_none(options.one_of(*_OFFSETS))("library", library)
    with files.blaming(path), files.open_for_reading(path) as file:
        if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError(f"it is past the limit of {MAX_BYTES >> 20} MiB.")
        entries = json.loads(content)
        if "norm_stats" in entries:
            entries, library = entries["norm_stats"], library or "openpi"
        first, second = _statistics_in(entries, key, mode)
        if mode == "mean_std":
            return ObsNorm.from_range(*_around_mean(first, second, library))
        return ObsNorm.from_range(*_between(*checked_range(first, second), library))


def _statistics_in(
    entries: dict[str, dict[str, object]], key: str, mode: str
) -> tuple[np.ndarray, np.ndarray]:
    if key not in entries:
        raise ValueError(f"it has no key {key!r}, but {listing([*map(repr, entries)])}.")
    known = {name: values for name, values in entries[key].items() if values is not None}
    modes = [name for name, fields in _FIELDS.items() if known.keys() >= set(fields)]
    if mode not in modes:
        raise ValueError(f"its {key!r} has no statistics for {mode!r}. It has the modes {modes}.")
    first, second = (np.array(known[name], float) for name in _FIELDS[mode])
    if first.shape != second.shape:
        raise ValueError(f"its {key!r} has statistics of shapes {first.shape} and {second.shape}.")
    is_of_an_image = first.shape[1:] == (1, 1)
    return (first.ravel(), second.ravel()) if is_of_an_image else (first, second)


def _around_mean(
    mean: np.ndarray, std: np.ndarray, library: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the values that the library maps to -1 and 1."""
    library = _library_or_default(library, std == 0)
    if library == "gr00t":  # which passes a constant feature through
        mean, std = np.where(std == 0, 0, mean), np.where(std == 0, 1, std)
    elif library == "lerobot":
        mean = _as_float32(mean)
    return mean - std - _OFFSETS[library], mean + std + _OFFSETS[library]


def _between(
    low: np.ndarray, high: np.ndarray, library: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the values that the library maps to -1 and 1."""
    library = _library_or_default(library, is_constant := np.isclose(high, low))
    if library == "gr00t":
        return low, np.where(is_constant, low, high)
    if library == "openpi":
        return low, high + _OFFSETS[library]
    low, high = _as_float32(low), _as_float32(high)
    return low, high + _OFFSETS[library] * (low == high)


def _library_or_default(library: str | None, is_constant: np.ndarray) -> str:
    if library is None and is_constant.any():
        raise ValueError(
            f"its feature {is_constant.argmax()} is constant, and libraries differ on that. "
            "Pass library='lerobot' or library='gr00t', whichever trained the policy."
        )
    return library or "lerobot"


def _as_float32(values: np.ndarray) -> np.ndarray:
    """LeRobot rounds its statistics, which matters where it divides by almost 0."""
    return values.astype(np.float32).astype(float)
