"""Says in plain words why observations and statistics don't belong together."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from torchnorm.explanations import YOUNG_SAMPLES, explain
from torchnorm.inputs import as_tensor
from torchnorm.nested import Path, path_text, pick
from torchnorm.obs import ObsNorm

MIN_SAMPLES = 20
MAX_VALUES = 1 << 22  # more are thinned out evenly
HEAVY_CLIPPING, HEAVY_WHILE_YOUNG = 0.2, 0.35  # a learning policy outgrows its first statistics
_ALTERNATIVES = {
    "already_normalized": "Or the input is already normalized, which fits nearly as well. "
    "Look for NormalizeObservation or VecNormalize.",
    "permuted": "Or the columns are permuted, which fits nearly as well. Check their order.",
}


@dataclasses.dataclass(frozen=True)
class Finding:
    """`cause` is never_updated, already_normalized, permuted, changed_units, constant_now_moves,
    heavy_clipping or skipped_values. `key` is the entry of a dict, and `features` are flat indices.
    """

    cause: str
    message: str
    features: tuple[int, ...] = ()
    key: Path = ()


@dataclasses.dataclass(frozen=True)
class Report:
    findings: tuple[Finding, ...]
    samples: int

    @property
    def ok(self) -> bool:
        return not self.findings

    def __str__(self) -> str:
        if self.findings:
            return "\n".join(finding.message for finding in self.findings)
        if self.samples < MIN_SAMPLES:
            return f"No fault found, but comparing distributions takes {MIN_SAMPLES} observations."
        return f"No fault found: {self.samples} observations fit the statistics."


def diagnose(agent_or_norm: nn.Module, observations: Any) -> Report:
    """Compare raw observations, as the agent gets them, with its statistics. Nothing changes.

    `observations` is a batch or a list. Several whole episodes give the surest answer.
    """
    norm, findings, samples = _obs_norm_in(agent_or_norm), [], 0
    for path, leaf in norm.leaves():
        values = _gather(observations, path)
        leaf.check_batch(values)
        layout = leaf.sample_layout()
        samples = values.numel() // int(np.prod(layout.shape))
        if samples == 0:
            raise ValueError("diagnose needs at least one observation.")
        features = leaf.running_mean.numel()
        x = values.reshape(-1, features, layout.inner).transpose(1, 2).reshape(-1, features).numpy()
        place = f"observation{path_text(path)}: " if path else ""
        for found in _examine(leaf, x, samples):
            findings.append(dataclasses.replace(found, message=place + found.message, key=path))
    return Report(tuple(findings), samples)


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


def _examine(norm: ObsNorm, x: np.ndarray, samples: int) -> Iterator[Finding]:
    bad = ~(np.abs(x) <= norm.read_setting("max_abs"))
    skipped = norm.skipped_count.flatten().cpu().numpy()
    if (spoiled := np.flatnonzero(bad.any(0) | (skipped > 0))).size:
        yield _finding(
            "skipped_values",
            spoiled,
            f"NaN, infinite or huge values in {{}}: {skipped.sum():.0f} were skipped in training, "
            f"and there are {bad.sum()} here. Find their source in the environment.",
        )
    if norm.running_count.max() < 1:
        yield Finding(
            "never_updated",
            "The statistics were never updated, so nothing is normalized. Load the state that "
            "training saved. If training used a wrapper, see torchnorm.importers.",
        )
        return
    if samples >= MIN_SAMPLES:
        step = -(-len(x) // max(MAX_VALUES // x.shape[1], 256))
        yield from _compare(norm, np.where(bad, np.nan, x)[::step])


def _compare(norm: ObsNorm, x: np.ndarray) -> Iterator[Finding]:
    mean, var = (buffer.flatten().cpu().numpy() for buffer in (norm.running_mean, norm.running_var))
    std, resolution = np.sqrt(var), 1e-6 * np.maximum(np.abs(mean), 1e-2)
    # gymnasium's and SB3's prior gives a constant feature a variance of this size.
    from_prior = 1.01e-4 * (1 + mean**2) / np.maximum(norm.running_count.flatten().cpu().numpy(), 1)
    constant = (std <= resolution) | ((var <= from_prior) & (var >= 0.97 * from_prior))
    usable = np.flatnonzero(~constant & ~np.isnan(x).all(0))
    count = float(norm.running_count.max())
    low, high = _trusted_bounds(norm, mean, std)
    found = explain(x[:, usable], mean[usable], std[usable], low[usable], high[usable], count)
    if found.already_normalized:
        yield Finding(
            "already_normalized",
            "The input looks already normalized: it has mean 0 and spread 1, not the statistics'. "
            "Give raw observations, and remove NormalizeObservation or VecNormalize.",
        )
        return
    sources = {int(usable[column]): int(usable[source]) for column, source in found.sources.items()}
    if sources:
        pairs = ", ".join(
            f"{column} looks like {source}" for column, source in list(sources.items())[:12]
        )
        yield _finding(
            "permuted",
            sources,
            f"The columns seem permuted in {{}}: {pairs}. Restore training's order; "
            "a dict flattened in another key order does this.",
        )
    if rescaled := usable[found.rescaled].tolist():
        first = rescaled[0]
        yield _finding(
            "changed_units",
            rescaled,
            f"The units or the offset seem changed in {{}}. Feature {first} was "
            f"{mean[first]:.3g} ± {std[first]:.3g} and is "
            f"{np.nanmean(x[:, first]):.3g} ± {np.nanstd(x[:, first]):.3g}. "
            "Convert it back, and check the environment's version.",
        )
    yield from (Finding(cause, _ALTERNATIVES[cause]) for cause in found.alternatives)
    distance = np.abs(x - mean)
    woken = np.flatnonzero(
        constant & ((distance > 100 * np.maximum(resolution, std)).mean(0) > 0.05)
    )
    if woken.size:
        yield _finding(
            "constant_now_moves",
            woken,
            "Training saw a constant in {}, where values now move and are blown up to the clip. "
            "Hold them at training's value, or train with them varying.",
        )
    if (clip := norm.clip) is not None:
        shares = (distance >= clip * np.sqrt(var + norm.eps).clip(1e-30)).mean(0)
        shares[[*sources, *rescaled, *woken]] = 0
        heavy = HEAVY_WHILE_YOUNG if count < YOUNG_SAMPLES else HEAVY_CLIPPING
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
