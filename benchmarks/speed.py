"""torchnorm beside every installed peer, on the GPU if there is one. Outputs are checked first."""

import copy
import functools
import json
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

import torchnorm
from benchmarks import peers
from benchmarks.machine import describe_machine
from benchmarks.timing import peak_bytes, race

SHAPES = [(1, 17), (16, 17), (64, 376), (4096, 48), (4096, 235), (65536, 128)]
FROM_ARRAY = "torchnorm, NumPy in"
NOT_LIBRARIES = ("torchnorm", FROM_ARRAY, "copy", "compiled torch", "plain torch")
Case = tuple[str, dict[str, Callable[[], Any]], Callable[[str, Callable[[], Any]], float]]


@dataclass
class Args:
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    only: str = ""
    """Run just the cases whose name contains this."""
    compiled: bool = True
    """Include torch.compile of plain torch, which takes a while to build."""
    out: Path = Path("runs/speed")
    """Gets the suffixes .json, .md and .png."""


def as_array(x: Any) -> np.ndarray:
    return x.cpu().double().numpy() if torch.is_tensor(x) else np.asarray(x, np.float64)


def contenders(shape: tuple[int, ...], args: Args) -> dict[str, peers.Normalizer]:
    builders = {"torchnorm": peers.ours, **peers.LIBRARIES, "plain torch": peers.plain_torch}
    if args.compiled:
        builders["compiled torch"] = peers.compiled_torch
    torch.compiler.reset()
    found = {}
    for name, build in builders.items():
        try:
            normalizer = build(shape, torch.device(args.device))
        except ImportError:
            continue
        if args.device == "cpu" or not normalizer.takes_arrays:
            found[name] = normalizer
    return found


def observation_case(name: str, verb: str, batches: list[torch.Tensor], args: Args) -> Case:
    """Several entries stand for a dict, which the peers handle with one normalizer each."""
    calls, expected = {}, []
    built = [contenders(tuple(x.shape[1:]), args) for x in batches]
    for x, normalizers in zip(batches, built, strict=True):
        history = (torch.randn(500, *x.shape[1:]) * 70 + 128).to(x.device)
        rows = as_array(torch.cat([history, x]) if verb == "observe" else history)
        expected.append((as_array(x) - rows.mean(0)) / rows.std(0))
        for library, normalizer in normalizers.items():
            prepare = (lambda t: t.numpy()) if normalizer.takes_arrays else (lambda t: t)
            function = getattr(normalizer, verb)
            # Uncompiled, so that the history's shape costs no second build.
            learn = normalizer.holder.observe if "compiled" in library else normalizer.observe
            learn(prepare(history))
            if x.dtype == torch.uint8 and library != "torchnorm" and not normalizer.takes_arrays:
                function = functools.partial(lambda f, image: f(image.float()), function)
            calls.setdefault(library, []).append(functools.partial(function, prepare(x)))
    functions = {k: v[0] if len(v) == 1 else lambda v=v: [f() for f in v] for k, v in calls.items()}
    if args.device == "cpu" and len(batches) == 1:
        twin = copy.deepcopy(built[0]["torchnorm"].holder)
        functions[FROM_ARRAY] = functools.partial(
            twin.observe if verb == "observe" else twin, batches[0].numpy()
        )
    functions["copy"] = batches[0].clone if args.device != "cpu" else batches[0].numpy().copy
    if len(batches) > 1:
        entries = dict(enumerate(batches))
        norm = torchnorm.ObsNorm({i: x.shape[1:] for i, x in entries.items()})
        for i, normalizers in enumerate(built):
            norm[i].merge(normalizers["torchnorm"].holder)
        norm.to(args.device)
        functions["torchnorm"] = lambda: list(norm.observe(entries).values())
        del functions["copy"]

    def error(library: str, function: Callable[[], Any]) -> float:
        outputs = function() if len(batches) > 1 else [function()]
        return max(np.abs(as_array(y) - e).max() for y, e in zip(outputs, expected, strict=True))

    return name, functions, error


def reward_case(name: str, envs: int, args: Args) -> Case:
    reward, done = np.random.default_rng(0).normal(1, 1, envs), np.zeros(envs, bool)
    returns = np.outer(np.cumsum(0.99 ** np.arange(200)), reward)

    def error(library: str, step: Callable[[], Any]) -> float:
        return np.abs(as_array([step() for _ in range(200)][-1]) - reward / returns.std()).max()

    return name, peers.reward_steps(reward, done, torch.device(args.device)), error


def cases(args: Args) -> Iterator[Case]:
    def batch(*shape: int) -> torch.Tensor:
        return (torch.randn(shape) * 70 + 128).clamp(0, 255).to(args.device)

    plans: dict[str, Callable[[str], Case]] = {}
    for label, verb in (("observe", "observe"), ("normalize", "apply")):
        for shape in SHAPES:
            plans[f"{label} {shape[0]} x {shape[1]}"] = lambda name, verb=verb, shape=shape: (
                observation_case(name, verb, [batch(*shape)], args)
            )
    plans["uint8 images 64 x 3 x 84 x 84"] = lambda name: observation_case(
        name, "observe", [batch(64, 3, 84, 84).byte()], args
    )
    plans["dict 64 x (48, 12, 3)"] = lambda name: observation_case(
        name, "observe", [batch(64, width) for width in (48, 12, 3)], args
    )
    for envs in (1, 64, 4096):
        plans[f"reward step {envs}"] = lambda name, envs=envs: reward_case(name, envs, args)
    return (plan(name) for name, plan in plans.items() if args.only in name)


def measure(case: Case, device: torch.device) -> dict[str, dict]:
    name, functions, error = case
    errors = {k: float(error(k, f)) for k, f in functions.items() if k != "copy"}
    if not max(errors["torchnorm"], errors.get(FROM_ARRAY, 0)) < 1e-5:
        raise SystemExit(f"torchnorm is wrong in {name}: off by {errors['torchnorm']}")
    results = race(functions)
    for library, result in results.items():
        # A peer's own eps and starting count explain a few hundredths.
        result["error"] = errors.get(library, 0.0) if errors.get(library, 0.0) < 0.05 else None
        result["peak_bytes"] = peak_bytes(functions[library], device)
    return results


def cell(result: dict) -> str:
    time = result["median_us"]
    return f"{time:.{int(time < 100)}f}{'†' if result['error'] is None else ''}"


def table(results: dict[str, dict]) -> str:
    names = list(dict.fromkeys(name for result in results.values() for name in result))
    names.sort(key=lambda name: not name.startswith("torchnorm"))
    lines = [f"| µs | {' | '.join(names)} | lead |", "|---" * (len(names) + 2) + "|"]
    for case, result in results.items():
        cells = [cell(result[name]) if name in result else "" for name in names]
        rivals = [r["median_us"] for n, r in result.items() if n not in NOT_LIBRARIES]
        ours = [r["median_us"] for n, r in result.items() if n.startswith("torchnorm")]
        lead = ", ".join(f"{min(rivals) / mine:.1f}" for mine in ours) if rivals else ""
        lines.append(f"| {case} | {' | '.join(cells)} | {lead} |")
    return "\n".join(
        [*lines, "", "lead: the fastest library's time over ours. †: its output was wrong."]
    )


def draw(results: dict[str, dict], path: Path) -> None:
    from matplotlib.figure import Figure

    shown = {case: result for case, result in results.items() if case.startswith("observe")}
    figure = Figure(figsize=(11, 5), layout="constrained")
    for axes, (case, result) in zip(figure.subplots(2, 3).flat, shown.items(), strict=False):
        names = sorted(result, key=lambda name: -result[name]["median_us"])
        colours = [
            {"torchnorm": "tab:red", FROM_ARRAY: "tab:red", "copy": "0.85"}.get(name, "0.55")
            for name in names
        ]
        bars = axes.barh(names, [result[name]["median_us"] for name in names], color=colours)
        axes.bar_label(
            bars, fmt=lambda value: f"{value:,.{int(value < 100)}f}", padding=2, fontsize=8
        )
        axes.set(title=f"{case}, µs", xticks=[])
        axes.margins(x=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=90)


def main(args: Args) -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    results = {case[0]: measure(case, torch.device(args.device)) for case in cases(args)}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    report = {"machine": describe_machine(), "device": args.device, "results": results}
    args.out.with_suffix(".json").write_text(json.dumps(report, indent=1))
    args.out.with_suffix(".md").write_text(table(results) + "\n")
    print(table(results), report["machine"], sep="\n")
    try:
        draw(results, args.out.with_suffix(".png"))
    except ImportError:
        print("No plot: matplotlib is missing.")


if __name__ == "__main__":
    main(tyro.cli(Args))
