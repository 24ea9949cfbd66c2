"""Compares observations with a normalizer's statistics, which needs no order and no actions."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from torchnorm.diagnosis.explanations import (
    MAX_PERMUTED_FEATURES,
    YOUNG_SAMPLES,
    Explanation,
    Learned,
    Seen,
    explain,
)
from torchnorm.features import feature_text
from torchnorm.kernels.torch_backend import divisor
from torchnorm.normalizers.base import is_blank
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.stats import constant_features, resolution
from torchnorm.report import Check, Diagnosis, Finding, Subject, listing, passed, unchecked
from torchnorm.spaces import Path, entry_text

MIN_SAMPLES = 20
MAX_VALUES = 1 << 22  # more are thinned out evenly
HEAVY_CLIPPING, HEAVY_WHILE_YOUNG = 0.2, 0.35  # a learning policy outgrows its first statistics
_NOTHING_MOVES = unchecked(
    Subject.DISTRIBUTIONS, "the distributions, since no feature moves both here and in training."
)
_ALTERNATIVES = {
    "already_normalized": "Or the input is already normalized, which fits nearly as well. "
    "Look for NormalizeObservation or VecNormalize.",
    "permuted": "Or the columns are permuted, which fits nearly as well. Check their order.",
    "changed_units": "Or all features were multiplied by one factor, which fits nearly as well.",
}


Label = Callable[[int], str]


def check_distributions(
    norm: ObsNorm, values: torch.Tensor, path: Path, names: list[str] | None
) -> Diagnosis:
    """Compares the entry at `path` with the statistics of its normalizer."""
    sample, features = norm._sample(), norm.running_mean.numel()
    if not (samples := values.numel() // math.prod(sample.shape)):
        raise ValueError("diagnose needs at least one observation.")
    x = values.reshape(-1, features, sample.inner).transpose(1, 2).reshape(-1, features).numpy()
    label = functools.partial(feature_text, names=names if len(names or ()) == features else None)
    found = Diagnosis._of(*_examine(norm, x, samples, label))
    if found.ok and not found._has_skipped(Subject.DISTRIBUTIONS):
        reason = f"Statistics show no fault in {samples} observations, but miss many."
        found += Diagnosis._of(passed(Subject.DISTRIBUTIONS, reason))
    place = f"{entry_text(path)}: " if path else ""
    findings = (dataclasses.replace(f, message=place + f.message, key=path) for f in found.findings)
    checks = (dataclasses.replace(check, key=path) for check in found.checks)
    return Diagnosis((*findings,), (*checks,), samples)


def _examine(norm: ObsNorm, x: np.ndarray, samples: int, label: Label) -> Iterator[Finding | Check]:
    """Yields the faults of one entry's values, and the checks that were not possible."""
    bad = ~(np.abs(x) <= norm._read_setting("max_abs"))
    skipped = norm.skipped_count.flatten().cpu().numpy()
    if (spoiled := np.flatnonzero(bad.any(0) | (skipped > 0))).size:
        yield _finding(
            label,
            "skipped_values",
            spoiled,
            f"NaN, infinite or huge values in {{}}: {skipped.sum():.0f} were skipped in training, "
            f"and there are {bad.sum()} here. Find their source in the environment.",
        )
    if is_blank(norm):
        yield Finding(
            "never_updated",
            "The statistics were never updated, so nothing is normalized. Load the state that "
            "training saved. If training used a wrapper, see torchnorm.importers.",
        )
        return
    if samples < MIN_SAMPLES:
        reason = f"the distributions, since comparing them takes {MIN_SAMPLES} observations."
        yield unchecked(Subject.DISTRIBUTIONS, reason)
        return
    step = -(-len(x) // max(MAX_VALUES // x.shape[1], 256))
    yield from _compare(norm, np.where(bad, np.nan, x)[::step], label)


def _flat(buffer: torch.Tensor) -> np.ndarray:
    return buffer.flatten().cpu().numpy()


def statistics_of(norm: ObsNorm, features: np.ndarray) -> Learned:
    mean, std = _flat(norm.running_mean), np.sqrt(_flat(norm.running_var))
    low, high = _trusted_bounds(norm, mean, std)
    count = float(norm.running_count.max())
    return Learned(mean[features], std[features], low[features], high[features], count)


def _compare(norm: ObsNorm, x: np.ndarray, label: Label) -> Iterator[Finding | Check]:
    constant = _flat(constant_features(norm))
    usable = np.flatnonzero(~constant & ~np.isnan(x).all(0))
    if not usable.size:
        yield _NOTHING_MOVES
        yield from _outliers(norm, x, constant, usable, label)
        return
    seen, known = Seen(x[:, usable]), statistics_of(norm, usable)
    found = explain(seen, known)
    if not found.compared:
        yield _NOTHING_MOVES
    elif len(usable) > MAX_PERMUTED_FEATURES:
        reason = f"the order of the columns, since there are more than {MAX_PERMUTED_FEATURES}."
        yield unchecked(Subject.ORDER, reason)
    yield from _explained(found, seen, known, usable, label)
    yield from (Finding(cause, _ALTERNATIVES[cause]) for cause in found.alternatives)
    if not found.already_normalized and found.factor is None:
        yield from _outliers(norm, x, constant, usable[[*found.sources, *found.rescaled]], label)


def _explained(
    found: Explanation, seen: Seen, known: Learned, features: np.ndarray, label: Label
) -> Iterator[Finding]:
    """`features` has the index of each column of `seen`."""

    def change(column: int) -> str:
        return (
            f"Feature {label(features[column])} was {known.mean[column]:.3g} ± "
            f"{known.std[column]:.3g} and is {seen.mean[column]:.3g} ± {seen.std[column]:.3g}."
        )

    if not found.compared:
        return
    plainest = int(np.abs(seen.log_ratio(known.std)).argmax())
    if found.already_normalized:
        yield Finding(
            "already_normalized",
            "The input may be already normalized: it is nearer to 0 ± 1 than to the statistics. "
            f"{change(plainest)} Give raw observations, and look for NormalizeObservation, "
            "VecNormalize or other scaling.",
        )
    if found.factor is not None:
        yield _finding(
            label,
            "changed_units",
            features,
            f"All values seem multiplied by about {found.factor:.2g}, in {{}}. {change(plainest)} "
            "Give them in training's units; look for a division such as that of pixels by 255.",
        )
    if sources := {features[column]: features[source] for column, source in found.sources.items()}:
        pairs = [
            f"{label(column)} looks like {label(source)}" for column, source in sources.items()
        ]
        yield _finding(
            label,
            "permuted",
            sources,
            f"The columns seem permuted in {{}}: {listing(pairs)}. Restore training's "
            "order; a dict flattened in another key order does this.",
        )
    if found.rescaled:
        yield _finding(
            label,
            "changed_units",
            features[found.rescaled],
            f"The units or the offset seem changed in {{}}. {change(found.rescaled[0])} "
            "Convert it back, and check the environment's version.",
        )


def _outliers(
    norm: ObsNorm, x: np.ndarray, constant: np.ndarray, explained: np.ndarray, label: Label
) -> Iterator[Finding]:
    mean, std = _flat(norm.running_mean), np.sqrt(_flat(norm.running_var))
    distance = np.abs(x - mean)
    normalized = distance / _flat(divisor(norm.running_var, norm.settings))
    has_moved = distance > 100 * np.maximum(resolution(torch.from_numpy(mean)).numpy(), std)
    if (woken := np.flatnonzero(constant & (has_moved.mean(0) > 0.05))).size:
        largest = min(np.nanmax(normalized[:, woken]), norm.clip or np.inf)
        yield _finding(
            label,
            "constant_now_moves",
            woken,
            f"Training saw a constant in {{}}, where the policy now gets up to ±{largest:.3g}. "
            "Hold them at training's value, or train with them varying.",
        )
    if (clip := norm.clip) is not None:
        shares = (normalized >= clip).mean(0)
        shares[[*explained, *woken]] = 0
        is_young = norm.running_count.max() < YOUNG_SAMPLES
        heavy = HEAVY_WHILE_YOUNG if is_young else HEAVY_CLIPPING
        if (clipped := np.flatnonzero(shares > heavy)).size:
            yield _finding(
                label,
                "heavy_clipping",
                clipped,
                f"Up to {shares.max():.0%} of the values are clipped at ±{clip:g} in {{}}, so the "
                "policy cannot tell them apart. Raise clip, or train on such states.",
            )


def _trusted_bounds(
    norm: ObsNorm, mean: np.ndarray, std: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The space's bounds, except where training's own data shows that they are not kept."""
    low, high = (bound.ravel() for bound in norm._spec.bounds())
    if len(low) != len(mean):  # statistics per channel
        low, high = np.full_like(mean, low.min()), np.full_like(mean, high.max())
    with np.errstate(invalid="ignore", over="ignore"):
        kept = (mean - low) * (high - mean) >= std**2
    return np.where(kept, low, -np.inf), np.where(kept, high, np.inf)


def _finding(label: Label, cause: str, features: Iterable[int], template: str) -> Finding:
    indices = tuple(map(int, features))
    which = f"feature{'s' if len(indices) > 1 else ''} {listing([*map(label, indices)])}"
    return Finding(cause, template.replace("{}", which, 1), indices)
