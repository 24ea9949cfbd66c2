"""Says in plain words why observations and statistics don't belong together."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from torchnorm.checking.explanations import (
    MAX_PERMUTED_FEATURES,
    YOUNG_SAMPLES,
    Explanation,
    Learned,
    Seen,
    explain,
)
from torchnorm.checking.findings import Diagnosis, Finding
from torchnorm.kernels.torch_backend import divisor
from torchnorm.normalizers.base import is_blank
from torchnorm.normalizers.calls import leading_shape
from torchnorm.normalizers.inputs import as_tensor
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.spaces import Path, path_text, pick

MIN_SAMPLES = 20
MAX_VALUES = 1 << 22  # more are thinned out evenly
HEAVY_CLIPPING, HEAVY_WHILE_YOUNG = 0.2, 0.35  # a learning policy outgrows its first statistics
_ALTERNATIVES = {
    "already_normalized": "Or the input is already normalized, which fits nearly as well. "
    "Look for NormalizeObservation or VecNormalize.",
    "permuted": "Or the columns are permuted, which fits nearly as well. Check their order.",
    "changed_units": "Or all features were multiplied by one factor, which fits nearly as well.",
}


def diagnose(agent_or_norm: nn.Module, observations: Any) -> Diagnosis:
    """Look for reasons why observations do not match a normalizer's statistics.

    It returns a report with `ok`, `findings` and `unchecked`, and changes nothing.

    Args:
        agent_or_norm: An `ObsNorm`, or a module that holds exactly one.
        observations: Raw observations as the agent gets them, in a batch or a list. Several whole
            episodes give the surest answer.
    """
    norm, findings, unchecked, samples = _obs_norm_in(agent_or_norm), [], [], 0
    for path, leaf in norm.leaves():
        values = _gather(observations, path)
        sample = leaf.sample()
        leading_shape(
            values, sample, f"observation{path_text(path)}: ObsNorm" if path else "ObsNorm"
        )
        samples = values.numel() // int(np.prod(sample.shape))
        if samples == 0:
            raise ValueError("diagnose needs at least one observation.")
        features = leaf.running_mean.numel()
        x = values.reshape(-1, features, sample.inner).transpose(1, 2).reshape(-1, features).numpy()
        place = f"observation{path_text(path)}: " if path else ""
        for found in _examine(leaf, x, samples):
            if isinstance(found, Finding):
                findings.append(dataclasses.replace(found, message=place + found.message, key=path))
            else:
                unchecked.append(f"{place}Not checked: {found}.")
    return Diagnosis(tuple(findings), unchecked=tuple(unchecked), samples=samples)


def _obs_norm_in(module: nn.Module) -> ObsNorm:
    modules = module.modules() if isinstance(module, nn.Module) else []
    norms = [m for m in modules if isinstance(m, ObsNorm)]
    if not norms or len(norms) > len(list(norms[0].modules())):
        raise ValueError("diagnose takes an ObsNorm, or a module that holds exactly one.")
    return norms[0]


def _gather(observations: Any, path: Path) -> torch.Tensor:
    cpu = torch.device("cpu")
    if isinstance(observations, list) and observations:
        return torch.stack(
            [as_tensor(pick(obs, path), cpu).detach().double() for obs in observations]
        )
    return as_tensor(pick(observations, path), cpu).detach().double()


def _examine(norm: ObsNorm, x: np.ndarray, samples: int) -> Iterator[Finding | str]:
    """Yields a `Finding` for each fault, and a string for each check that was not possible."""
    bad = ~(np.abs(x) <= norm.read_setting("max_abs"))
    skipped = norm.skipped_count.flatten().cpu().numpy()
    if (spoiled := np.flatnonzero(bad.any(0) | (skipped > 0))).size:
        yield _finding(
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
        yield f"the distributions, since comparing them takes {MIN_SAMPLES} observations"
        return
    step = -(-len(x) // max(MAX_VALUES // x.shape[1], 256))
    yield from _compare(norm, np.where(bad, np.nan, x)[::step])


def _flat(buffer: torch.Tensor) -> np.ndarray:
    return buffer.flatten().cpu().numpy()


def _resolution(mean: np.ndarray) -> np.ndarray:
    return np.asarray(1e-6 * np.maximum(np.abs(mean), 1e-2))


def constant_features(norm: ObsNorm) -> np.ndarray:
    """Whether each feature was constant in training."""
    mean, var, count = map(_flat, (norm.running_mean, norm.running_var, norm.running_count))
    # gymnasium's and SB3's prior gives a constant feature a variance of this size.
    from_prior = 1.01e-4 * (1 + mean**2) / np.maximum(count, 1)
    only_prior = (var <= from_prior) & (var >= 0.97 * from_prior)
    return np.asarray((np.sqrt(var) <= _resolution(mean)) | only_prior)


def statistics_of(norm: ObsNorm, features: np.ndarray) -> Learned:
    mean, std = _flat(norm.running_mean), np.sqrt(_flat(norm.running_var))
    low, high = _trusted_bounds(norm, mean, std)
    count = float(norm.running_count.max())
    return Learned(mean[features], std[features], low[features], high[features], count)


def _compare(norm: ObsNorm, x: np.ndarray) -> Iterator[Finding | str]:
    constant = constant_features(norm)
    usable = np.flatnonzero(~constant & ~np.isnan(x).all(0))
    seen, known = Seen(x[:, usable]), statistics_of(norm, usable)
    found = explain(seen, known)
    if not found.compared:
        yield "the distributions, since no feature moves both here and in training"
    elif len(usable) > MAX_PERMUTED_FEATURES:
        yield f"the order of the columns, since there are more than {MAX_PERMUTED_FEATURES}"
    yield from _explained(found, seen, known, usable)
    yield from (Finding(cause, _ALTERNATIVES[cause]) for cause in found.alternatives)
    if not found.already_normalized and found.factor is None:
        yield from _outliers(norm, x, constant, usable[[*found.sources, *found.rescaled]])


def _explained(
    found: Explanation, seen: Seen, known: Learned, features: np.ndarray
) -> Iterator[Finding]:
    """`features` has the index of each column of `seen`."""

    def change(column: int) -> str:
        return (
            f"Feature {features[column]} was {known.mean[column]:.3g} ± {known.std[column]:.3g} "
            f"and is {seen.mean[column]:.3g} ± {seen.std[column]:.3g}."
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
            "changed_units",
            features,
            f"All values seem multiplied by about {found.factor:.2g}, in {{}}. {change(plainest)} "
            "Give them in training's units; look for a division such as that of pixels by 255.",
        )
    if sources := {features[column]: features[source] for column, source in found.sources.items()}:
        pairs = [f"{column} looks like {source}" for column, source in sources.items()]
        yield _finding(
            "permuted",
            sources,
            f"The columns seem permuted in {{}}: {', '.join(pairs[:12])}. Restore training's "
            "order; a dict flattened in another key order does this.",
        )
    if found.rescaled:
        yield _finding(
            "changed_units",
            features[found.rescaled],
            f"The units or the offset seem changed in {{}}. {change(found.rescaled[0])} "
            "Convert it back, and check the environment's version.",
        )


def _outliers(
    norm: ObsNorm, x: np.ndarray, constant: np.ndarray, explained: np.ndarray
) -> Iterator[Finding]:
    mean, std = _flat(norm.running_mean), np.sqrt(_flat(norm.running_var))
    distance = np.abs(x - mean)
    normalized = distance / _flat(divisor(norm.running_var, norm.settings))
    has_moved = distance > 100 * np.maximum(_resolution(mean), std)
    if (woken := np.flatnonzero(constant & (has_moved.mean(0) > 0.05))).size:
        largest = min(np.nanmax(normalized[:, woken]), norm.clip or np.inf)
        yield _finding(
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
                "heavy_clipping",
                clipped,
                f"Up to {shares.max():.0%} of the values are clipped at ±{clip:g} in {{}}, so the "
                "policy cannot tell them apart. Raise clip, or train on such states.",
            )


def _trusted_bounds(
    norm: ObsNorm, mean: np.ndarray, std: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The space's bounds, except where training's own data shows that they are not kept."""
    low, high = (bound.ravel() for bound in norm.leaf_spec().bounds())
    if len(low) != len(mean):  # statistics per channel
        low, high = np.full_like(mean, low.min()), np.full_like(mean, high.max())
    with np.errstate(invalid="ignore", over="ignore"):
        kept = (mean - low) * (high - mean) >= std**2
    return np.where(kept, low, -np.inf), np.where(kept, high, np.inf)


def _finding(cause: str, features: Iterable[int], template: str) -> Finding:
    indices = tuple(map(int, features))
    more = f" and {len(indices) - 12} more" if len(indices) > 12 else ""
    listing = f"feature{'s' if len(indices) > 1 else ''} {', '.join(map(str, indices[:12]))}{more}"
    return Finding(cause, template.format(listing), indices)
