"""Says how the statistics of two files differ, for `inspect`."""

from typing import Any, NamedTuple

import numpy as np

from torchnorm.features import feature_text
from torchnorm.files.foreign import entries_of

Summary = dict[str, Any]  # of a file, or of one of its normalizers
MOST_FEATURES_SHOWN = 5


class Difference(NamedTuple):
    """How a normalizer of the second file differs from its counterpart in the first."""

    names: tuple[str, str]
    counts: tuple[float, float]
    settings: dict[str, tuple[object, object]]  # those that differ
    mean_shifts: list[float]  # of each feature, in the first's divisors
    std_ratios: list[float]


def differences(first: Summary, second: Summary) -> dict[str, Any]:
    """Compares the normalizers of two files, as plain data."""
    ours, theirs = first["normalizers"], second["normalizers"]
    pairs = _counterparts(ours, theirs)
    return {
        "compared": [_difference((a, b), ours[a], theirs[b])._asdict() for a, b in pairs.items()],
        "only_in_first": {n: ours[n]["shape"] for n in ours if n not in pairs},
        "only_in_second": {n: theirs[n]["shape"] for n in theirs if n not in pairs.values()},
    }


def _counterparts(first: dict[str, Summary], second: dict[str, Summary]) -> dict[str, str]:
    """Pairs normalizers of one kind and shape: by name, or where there is no choice."""
    pairs = {}
    for name, norm in first.items():
        rivals, candidates = (
            [n for n, other in norms.items() if _kind(other) == _kind(norm)]
            for norms in (first, second)
        )
        if name in candidates:
            pairs[name] = name
        elif len(rivals) == len(candidates) == 1:
            pairs[name] = candidates[0]
    return pairs


def _kind(norm: Summary) -> tuple[str, list[int]]:
    return norm["of"], norm["shape"]


def _difference(names: tuple[str, str], first: Summary, second: Summary) -> Difference:
    divisor, ours, theirs = np.array(first["divisor"]), first["settings"], second["settings"]
    return Difference(
        names,
        (first["count"], second["count"]),
        {name: (ours[name], theirs[name]) for name in ours if ours[name] != theirs[name]},
        (np.subtract(second["mean"], first["mean"]) / divisor).tolist(),
        (second["divisor"] / divisor).tolist(),
    )


def difference_lines(first: Summary, second: Summary) -> list[str]:
    """Puts `differences` into words."""
    found, lines = differences(first, second), []
    for entry in found["compared"]:
        difference = Difference(**entry)
        lines += _lines(difference, _feature_names(first, difference))
    for which in "first", "second":
        for name, shape in found[f"only_in_{which}"].items():
            lines.append(f"{name}, of shape {tuple(shape)}: no counterpart, only in the {which}")
    return lines


def _feature_names(summary: Summary, difference: Difference) -> list[str] | None:
    """Gives the names of the only entry that has as many features, if there is one."""
    entries, size = entries_of(summary.get("names") or {}), len(difference.mean_shifts)
    fitting = [names for key, names in entries.items() if key != "actions" and len(names) == size]
    return fitting[0] if len(fitting) == 1 else None


def _lines(difference: Difference, names: list[str] | None) -> list[str]:
    shifts, ratios = np.array(difference.mean_shifts), np.array(difference.std_ratios)
    sizes = np.abs(shifts) + np.abs(np.log(ratios))
    changed = np.count_nonzero(sizes)
    verdict = f"{changed} of {len(sizes)} features differ" if changed else "the same mean and std"
    counts = " and ".join(f"{count:,.0f}" for count in difference.counts)
    lines = [f"{' and '.join(dict.fromkeys(difference.names))}: {verdict}; counts {counts}"]
    lines += [f"  {name}: {old} and {new}" for name, (old, new) in difference.settings.items()]
    lines += [
        f"  feature {feature_text(i, names)}: mean {shifts[i]:+.3g} std, std times {ratios[i]:.6g}"
        for i in np.argsort(-sizes, kind="stable")[: min(changed, MOST_FEATURES_SHOWN)]
    ]
    return lines
