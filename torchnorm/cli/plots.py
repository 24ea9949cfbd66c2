"""The pictures of `inspect` and `diagnose`."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchnorm import files
from torchnorm.cli.terminal import printable
from torchnorm.report import FeatureFit

MOST_PANELS, MOST_LABELS = 12, 72


@contextlib.contextmanager
def _figure(path: Path, height: float) -> Iterator[Any]:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("--plot needs matplotlib: pip install matplotlib") from error
    if path.suffix.lower() != ".png":
        raise ValueError(f"--plot writes a PNG. End its name in .png, not {path.name!r}.")
    yield (figure := Figure(figsize=(10, height), layout="constrained"))
    with files.replacing(path) as file:
        figure.savefig(file, format="png", dpi=100)


def draw_statistics(
    normalizers: dict[str, dict[str, Any]], curve: Sequence[Sequence[float]], path: Path
) -> None:
    """`curve` has steps and returns."""
    shown = list(normalizers.items())[:MOST_PANELS]
    with _figure(path, 2.6 * (rows := len(shown) + bool(curve))) as figure:
        grid = figure.add_gridspec(rows, 2)
        if curve:
            axes = figure.add_subplot(grid[0, :], xlabel="steps")
            axes.set_title("mean return of the last 100 episodes", loc="left")
            axes.plot(*zip(*curve, strict=True))
            axes.grid(alpha=0.3)
        for row, (name, norm) in enumerate(shown, bool(curve)):
            left, right = (figure.add_subplot(grid[row, side]) for side in (0, 1))
            _draw_normalizer(left, right, name, norm)


def _draw_normalizer(left: Any, right: Any, name: str, norm: dict[str, Any]) -> None:
    features, std = np.arange(len(norm["mean"])), np.array(norm["std"])
    left.errorbar(features, norm["mean"], std, fmt="o", markersize=3, linewidth=1)
    left.set_title(f"{printable(name)[:50]}: mean ± std", loc="left", parse_math=False)
    right.set_title(f"std, from {norm['count']:,.0f} {norm['of']}", loc="left")
    if std.any():
        right.semilogy(features[std > 0], std[std > 0], "o", markersize=4)
    if not std.all():
        constant = features[std == 0]
        bottom = right.get_xaxis_transform()
        right.plot(constant, constant * 0 + 0.03, "rx", transform=bottom, label="constant")
        right.legend()
    for axes in (left, right):
        axes.set(xlabel="feature", xlim=(-0.5, len(features) - 0.5))
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)


def draw_fits(fits: Sequence[FeatureFit], path: Path) -> None:
    with _figure(path, 4.5) as figure:
        axes, places = figure.subplots(), np.arange(len(fits))
        names, before, after = zip(*fits, strict=True)
        axes.vlines(places, before, after, color="0.7", linewidth=1)
        axes.semilogy(places, before, "x", color="tab:red", label="as logged")
        axes.semilogy(places, after, "o", color="tab:blue", markersize=4, label="after the repair")
        axes.axhline(1, color="0.3", linewidth=1, linestyle="--", label="as in training")
        parts = [printable(name).rpartition("/") for name in names]
        top, start = axes.get_xaxis_transform(), 0
        for i, (term, members) in enumerate(itertools.groupby(term for term, _, _ in parts)):
            end = start + len(list(members))
            axes.axvspan(start - 0.5, end - 0.5, color="0.5", alpha=0.1 * (i % 2), linewidth=0)
            style = {"rotation": 25, "fontsize": 9, "parse_math": False, "transform": top}
            axes.text((start + end) / 2 - 1, 1.01, term[:20], **style)
            start = end
        if len(fits) <= MOST_LABELS:
            labels = [part[:20] for _, _, part in parts]
            axes.set_xticks(places, labels, rotation=90, fontsize=8, parse_math=False)
        axes.set(ylabel="error of the predicted step", xlim=(-0.5, len(fits) - 0.5))
        axes.legend()
