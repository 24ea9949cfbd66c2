"""Compares observations with a normalizer's statistics, which needs no order and no actions."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from torchnorm.diagnosis.sensors import FAR_OUTSIDE
from torchnorm.features import feature_text
from torchnorm.kernels.torch_backend import divisor
from torchnorm.normalizers.base import is_blank
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.stats import constant_features, resolution
from torchnorm.report import Check, Diagnosis, Finding, Subject, listing, passed, unchecked
from torchnorm.spaces import Path, entry_text

MIN_SAMPLES = 20
MAX_VALUES = 1 << 20  # more are thinned out evenly
HEAVY_CLIPPING, HEAVY_WHILE_YOUNG = 0.2, 0.35  # a learning policy outgrows its first statistics
YOUNG_SAMPLES = 10_000  # statistics of a few rollouts describe a policy that is long gone
_NORMALIZED = Finding(
    "already_normalized",
    "The input may be normalized already: it is far nearer to 0 ± 1 than to the statistics. Give "
    "raw observations, and look for NormalizeObservation, VecNormalize or other scaling.",
)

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
    leads = [_NORMALIZED] if samples >= MIN_SAMPLES and _looks_normalized(norm, _thinned(x)) else []
    if found.ok and not found._has_skipped(Subject.DISTRIBUTIONS):
        reason = (
            f"No feature lies {FAR_OUTSIDE:g} spreads from its mean. That test misses many faults."
        )
        found += Diagnosis._of(passed(Subject.DISTRIBUTIONS, reason))
    place = f"{entry_text(path)}: " if path else ""
    findings, leads = (
        [dataclasses.replace(one, message=place + one.message, key=path) for one in part]
        for part in (found.findings, leads)
    )
    checks = (dataclasses.replace(check, key=path) for check in found.checks)
    return Diagnosis((*findings,), (*checks,), samples, leads=(*leads,))


def _examine(norm: ObsNorm, x: np.ndarray, samples: int, label: Label) -> Iterator[Finding | Check]:
    """Yields the faults of one entry's values, and the checks that were not possible."""
    limit = norm._read_setting("max_abs")
    bad = ~((x <= limit) & (x >= -limit))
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
    if bad.all():
        yield unchecked(Subject.DISTRIBUTIONS, "the distributions, since no value is usable.")
        return
    yield from _outliers(
        norm, np.where(_thinned(bad), _flat(norm.running_mean), _thinned(x)), label
    )


def _thinned(x: np.ndarray) -> np.ndarray:
    return x[:: -(-len(x) // max(MAX_VALUES // x.shape[1], 256))]


def _flat(buffer: torch.Tensor) -> np.ndarray:
    return buffer.flatten().cpu().numpy()


def _looks_normalized(norm: ObsNorm, x: np.ndarray) -> bool:
    moves = ~_flat(constant_features(norm)) & np.isfinite(x).all(0)
    if is_blank(norm) or not moves.any():
        return False
    mean, var, x = _flat(norm.running_mean)[moves], _flat(norm.running_var)[moves], x[:, moves]
    as_raw, as_normalized = np.log1p(((x - mean) ** 2 / var).mean(0)), np.log1p((x**2).mean(0))
    return bool(
        (x.min(0) < 0).any() and as_normalized.max() < 2 < as_raw.max() - as_normalized.max()
    )


def _outliers(norm: ObsNorm, x: np.ndarray, label: Label) -> Iterator[Finding]:
    constant = _flat(constant_features(norm))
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
    if (far := np.flatnonzero(~constant & (np.median(distance, 0) > FAR_OUTSIDE * std))).size:
        first = far[0]
        yield _finding(
            label,
            "out_of_range",
            far,
            f"Far outside training's range: {{}}. The first was {mean[first]:.3g} ± "
            f"{std[first]:.3g}, and is {x[:, first].mean():.3g} ± {x[:, first].std():.3g}. "
            "Check units, zeros and order.",
        )
    if (clip := norm.clip) is not None:
        shares = (normalized >= clip).mean(0)
        shares[[*far, *woken]] = 0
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


def _finding(label: Label, cause: str, features: Iterable[int], template: str) -> Finding:
    indices = tuple(map(int, features))
    which = f"feature{'s' if len(indices) > 1 else ''} {listing([*map(label, indices)])}"
    return Finding(cause, template.replace("{}", which, 1), indices)
