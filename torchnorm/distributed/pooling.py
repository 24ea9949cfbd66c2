"""The statistics of all ranks together, from each rank's totals and the history that they share.

Totals have the ranks along their first dimension.
"""

import torch
from torch import Tensor

Buffers = dict[str, Tensor]


def pool_ranks(totals: Buffers, history: Buffers, forgets: bool) -> Buffers:
    differences = [totals[name] != history[name] for name in totals if name != "skipped_count"]
    changed = torch.stack(differences).any(0)
    pooled = _percentiles(totals, history) if "running_low" in totals else {}
    pooled = pooled or _moments(totals, history, changed, forgets)
    if "running_peak" in totals:
        pooled["running_peak"] = totals["running_peak"].amax(0)
    pooled = {name: torch.where(changed.any(0), v, history[name]) for name, v in pooled.items()}
    skipped = history["skipped_count"]
    return {**pooled, "skipped_count": skipped + (totals["skipped_count"] - skipped).sum(0)}


def _moments(totals: Buffers, history: Buffers, changed: Tensor, forgets: bool) -> Buffers:
    """Every rank's totals include the shared history, so all but one copy of it is subtracted.

    With momentum, each rank holds a decayed share of the history, and the ranks are averaged
    instead.
    """
    ranks = changed.sum(0, dtype=torch.float64)
    surplus = 0.0 if forgets else ranks - 1
    counts = totals["running_count"] * changed
    weights = torch.cat([counts, (-surplus * history["running_count"])[None]])
    means, variances = (
        torch.cat([totals[name], history[name][None]]) for name in ("running_mean", "running_var")
    )
    count = weights.sum(0)
    shares = weights / torch.where(count > 0, count, 1.0)
    # Distances from one rank's mean stay small where the means themselves are large.
    anchor = means.gather(0, counts.argmax(0, keepdim=True))[0]
    mean = anchor + (shares * (means - anchor)).sum(0)
    var = (shares * (variances + (means - mean).square())).sum(0).clamp(min=0)
    count = count / ranks if forgets else count
    return {"running_mean": mean, "running_var": var, "running_count": count}


def _percentiles(totals: Buffers, history: Buffers) -> Buffers:
    """Percentiles cannot be pooled exactly; each rank weighs as much as its new samples."""
    new = totals["running_count"] - history["running_count"]
    pooled = {n: (totals[n] * new).sum(0) / new.sum(0) for n in ("running_low", "running_high")}
    return {**pooled, "running_count": history["running_count"] + new.sum(0)}
