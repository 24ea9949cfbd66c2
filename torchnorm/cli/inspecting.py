"""The command that shows and plots what a file holds."""

import json as json_format
from pathlib import Path
from typing import Annotated, Any

import tyro

from torchnorm import files
from torchnorm.cli import plots
from torchnorm.cli.comparing import difference_lines, differences
from torchnorm.cli.opening import AS_IT_IS, Opening
from torchnorm.cli.terminal import File, printable
from torchnorm.files.foreign import entries_of

_SHOWN_APART = ("env_id", "system_differences", "names", "normalizers", "imports", "curve")
_NO_STATISTICS = (
    "No running means and variances were recognized. They may have been kept in a wrapper, or be "
    "here under other names, or never have existed: see docs/troubleshooting.md."
)


def inspect(
    file: File,
    other: Annotated[Path | None, tyro.conf.arg(metavar="[OTHER]")] = None,
    /,
    json: bool = False,
    plot: Path | None = None,
    *,
    opening: Opening = AS_IT_IS,
) -> None:
    """Show what a file holds: agent, run, statistics and system.

    Args:
        file: A torchnorm file, a state_dict, an exported policy, or anything that can be imported.
        other: A second file. Show only how its statistics differ from the first's.
        json: Print everything as JSON, with each feature's mean and spread.
        plot: Draw a run's learning curve, and each feature's mean and spread, into this PNG.
    """
    if other is not None:
        if plot is not None:
            raise ValueError("--plot draws one file. Leave out the second.")
        first, second = (_summary_with_statistics(path, opening) for path in (file, other))
        lines = map(printable, difference_lines(first, second))
        print(json_format.dumps(differences(first, second)) if json else "\n".join(lines))
        return
    with files.blaming(file):
        summary: dict[str, Any] = opening.open(file).summary()
        text = json_format.dumps(summary) if json else "\n".join(map(printable, _lines(summary)))
    if plot is not None:
        if not (summary["normalizers"] or summary.get("curve")):
            raise ValueError(f"Nothing to plot. {_NO_STATISTICS}")
        plots.draw_statistics(summary["normalizers"], summary.get("curve") or [], plot)
    print(text)


def _summary_with_statistics(file: Path, opening: Opening) -> dict[str, Any]:
    with files.blaming(file):
        summary = opening.open(file).summary()
        if not summary["normalizers"]:
            raise ValueError("it shows no statistics to compare. Inspect it alone to see why.")
    return summary


def _lines(summary: dict[str, Any]) -> list[str]:
    lines = []
    for name, value in summary.items():
        if name not in _SHOWN_APART and value is not None:
            if isinstance(value, dict):
                value = ", ".join(f"{key}={item}" for key, item in value.items())
            lines.append(f"{name.replace('_', ' ')}: {value}")
    if "system" in summary:
        differences = summary["system_differences"].items()
        changes = [f"{name} {pair['file']} (here {pair['here']})" for name, pair in differences]
        lines.append(f"differs from this machine in: {', '.join(changes) or 'nothing'}")
    for place, names in entries_of(summary.get("names") or {}).items():
        lines.append(f"names of {place}: {', '.join(f'{i} {n}' for i, n in enumerate(names))}")
    for name, norm in summary["normalizers"].items():
        flags = (", frozen" if norm["frozen"] else "") + (
            "" if norm["count"] else ", NEVER UPDATED"
        )
        lines.append(
            f"{name}: shape {tuple(norm['shape'])}, {norm['count']:,.0f} {norm['of']}, "
            f"{norm['skipped']:.0f} skipped, eps {norm['eps']:g}, clip {norm['clip']}{flags}"
        )
        for column in ("mean", "std"):
            shown = " ".join(f"{value:9.3g}" for value in norm[column][:8])
            lines.append(f"  {column:<4} {shown}{' ...' if len(norm[column]) > 8 else ''}")
    lines += [f"import ({item['what']}): {item['call']}" for item in summary.get("imports", ())]
    is_answered = any(map(summary.get, ("normalizers", "imports", "normalizer_inside")))
    return lines if is_answered else [*lines, _NO_STATISTICS]
