"""The tables and the plot of `benchmarks.speed`."""

import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed_cases import (
    COPY,
    EMPTY_GRAPH,
    FROM_ARRAY,
    OURS,
    OURS_COMPILED,
    THREE_OPS,
    YARDSTICKS,
)

Results = dict[str, dict[str, dict]]
FEW_FAULTS, MANY_FAULTS = "no page faults", "page faults"
HAND_WRITTEN = ("plain torch", "compiled torch", "compiled float32")


def microseconds(row: dict[str, dict], contender: str = OURS) -> float:
    return row[contender]["median_us"]


def fastest_other(row: dict[str, dict], without: tuple[str, ...] = ()) -> float | None:
    others = [name for name in row if OURS not in name and name not in (*YARDSTICKS, *without)]
    return min((microseconds(row, name) for name in others), default=None)


def cell(result: dict) -> str:
    time = result["median_us"]
    return f"{time:.{int(time < 100)}f}{'†' if result['error'] is None else ''}"


def in_reading_order(case: str) -> tuple:
    """Plain rows by verb and size, and then their variants."""
    verbs = ["observe", "normalize", "update", "uint8", "dict", "reward"]
    plain, _, variant = case.partition(", ") if "(" not in case else (case, "", "")
    return variant, verbs.index(plain.split()[0]), [int(n) for n in re.findall(r"\d+", plain)]


def table(results: Results) -> list[str]:
    names = list(dict.fromkeys(name for row in results.values() for name in row))
    names.sort(key=lambda name: (OURS not in name, name in YARDSTICKS))
    lines = [f"| µs | {' | '.join(names)} | lead |", "|---" * (len(names) + 2) + "|"]
    for case in sorted(results, key=in_reading_order):
        row, best = results[case], fastest_other(results[case])
        cells = [cell(row[name]) if name in row else "" for name in names]
        ours = [microseconds(row, name) for name in (OURS, FROM_ARRAY) if name in row]
        lead = ", ".join(f"{best / mine:.1f}" for mine in ours) if best else ""
        lines.append(f"| {case} | {' | '.join(cells)} | {lead} |")
    note = "lead: the fastest other's time, compiled torch included, over ours. †: a wrong output."
    return [*lines, "", note]


def cpu_targets(results: Results) -> Iterator[tuple[str, float, str, float]]:
    """(what, ratio, "at least" or "at most", target), for the rows that were measured."""
    leads = {"observe 1 x 17": 8, "observe 16 x 17": 8, "observe 64 x 376": 6}
    for shape in ("4096 x 235", "65536 x 128"):
        leads |= {f"observe {shape}, {faults}": 2.5 for faults in (MANY_FAULTS, FEW_FAULTS)}
    for case, target in leads.items():
        if case in results and (best := fastest_other(results[case], HAND_WRITTEN)):
            ratio = best / microseconds(results[case])
            yield f"{case}: the fastest library over ours", ratio, "at least", target
    small = "observe 16 x 17"
    comparisons = [
        ("update 16 x 17", small, OURS, 1.0),
        (f"{small}, float64", small, OURS, 1.3),
        (f"{small}, with a mask", small, OURS, 1.5),
        (f"{small}, strided", small, OURS, 1.8),
        ("reward step 64", None, FROM_ARRAY, 1.5),
        ("observe 4096 x 235, into out", None, COPY, 2.2),
        ("observe 65536 x 128, into out", None, COPY, 2.2),
    ]
    for case, other_case, other, target in comparisons:
        if case in results:
            ratio = microseconds(results[case]) / microseconds(results[other_case or case], other)
            yield f"{case}: over {other_case or other}", ratio, "at most", target
    if (case := "normalize 4096 x 48, with a gradient") in results:
        ratio = microseconds(results[case]) / fastest_other(results[case])
        yield f"{case}: over the fastest forward in plain torch", ratio, "at most", 1.2
    for case in ("normalize 1 x 17", "normalize 16 x 17"):
        if "gymnasium" in (row := results.get(case, {})):
            ratio = microseconds(row) / microseconds(row, "gymnasium")
            yield f"{case}: over gymnasium", ratio, "at most", 1
    yield from compiled_targets(results)


def compiled_targets(results: Results) -> Iterator[tuple[str, float, str, float]]:
    for shape in ("4096 x 48", "98304 x 48"):
        if EMPTY_GRAPH not in (updates := results.get(f"update {shape}", {})):
            continue
        for case in (f"observe {shape}", f"update {shape}"):
            allowed = 1.2 * microseconds(results[case]) + 3 * microseconds(updates, EMPTY_GRAPH)
            ratio = microseconds(results[case], OURS_COMPILED) / allowed
            yield f"{case}, compiled: over 1.2 eager calls and 3 empty graphs", ratio, "at most", 1
    if THREE_OPS in (row := results.get(case := "normalize 4096 x 48", {})):
        ratio = microseconds(row, OURS_COMPILED) / microseconds(row, THREE_OPS)
        yield f"{case}, compiled: over three ops, compiled", ratio, "at most", 1.3


def gpu_targets(results: Results) -> Iterator[tuple[str, float, str, float]]:
    for case, row in results.items():
        if "rsl_rl" in row and "CUDA graph" not in case:
            is_observe = case.startswith("observe") and "," not in case
            ratio = microseconds(row, "rsl_rl") / microseconds(row)
            yield f"{case}: rsl_rl over ours", ratio, "at least", 4 if is_observe else 1
    # `observe` must read the batch twice and write it once; a copy reads and writes it once.
    for verb, passes in (("observe", 3), ("normalize", 2)):
        if row := results.get(f"{verb} 65536 x 128, CUDA graph"):
            share = passes / 2 * microseconds(row, COPY) / microseconds(row)
            what = f"{verb} 65536 x 128: share of a copy's bandwidth, in {passes} passes"
            yield what, share, "at least", 0.6


def text(results: Results, device: str) -> str:
    lines = ["| Ratio | Measured | Target | |", "|---|---|---|---|"]
    for what, ratio, side, target in (cpu_targets if device == "cpu" else gpu_targets)(results):
        is_met = ratio >= target if side == "at least" else ratio <= target
        lines.append(
            f"| {what} | {ratio:.2f} | {side} {target} | {'met' if is_met else 'MISSED'} |"
        )
    return "\n".join([*table(results), "", *lines, ""])


def draw(results: Results, path: Path) -> None:
    """Where a shape was timed with several allocators, it shows the one with our smallest lead."""
    from matplotlib.figure import Figure

    def lead(case: str) -> float:
        return (fastest_other(results[case]) or 0) / microseconds(results[case])

    figure = Figure(figsize=(11, 6), layout="constrained")
    plain = [case for case in results if case.startswith("observe") and "," not in case]
    plain = [case for case in plain if "98304" not in case]
    panels = figure.subplots(2, 3).flat
    for axes, case in zip(panels, sorted(plain, key=in_reading_order), strict=False):
        variants = [case, f"{case}, {FEW_FAULTS}", f"{case}, {MANY_FAULTS}"]
        row = results[min((variant for variant in variants if variant in results), key=lead)]
        names = sorted(row, key=lambda name: -microseconds(row, name))
        colours = ["tab:red" if OURS in n else "0.85" if n == COPY else "0.55" for n in names]
        bars = axes.barh(names, [microseconds(row, name) for name in names], color=colours)
        axes.bar_label(
            bars, fmt=lambda value: f"{value:,.{int(value < 100)}f}", padding=2, fontsize=8
        )
        axes.set(title=f"{case}, µs", xticks=[])
        axes.margins(x=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=90)
