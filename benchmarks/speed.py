"""torchnorm beside every installed peer, on the GPU if there is one. Outputs are checked first.

All calls of one shape take turns in one race, so that ratios between its rows hold too. The report
is written again after every race.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro

from benchmarks import speed_cases, speed_report
from benchmarks.machine import describe_machine
from benchmarks.speed_cases import Row
from benchmarks.speed_report import FEW_FAULTS, MANY_FAULTS, Results
from benchmarks.timing import peak_bytes, race
from torchnorm.kernels import dispatch

# glibc either keeps all freed memory, or gives every large block back, to fault when next used.
ALLOCATORS = {
    FEW_FAULTS: {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)},
    MANY_FAULTS: {"MALLOC_MMAP_THRESHOLD_": str(1 << 17)},
}
LARGE_SHAPES = ("4096 x 235", "65536 x 128")


@dataclass
class Args:
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    only: tuple[str, ...] = ()
    """Run just the races whose name contains one of these, such as '16 x 17' or reward."""
    compiled: bool = True
    """Include torch.compile, which takes a while to build."""
    rounds: int = 21
    memory: bool = False
    """Also record each call's peak memory, in the JSON."""
    allocators: bool = True
    """On a CPU, time the large shapes again with page faults and without, in fresh processes."""
    out: Path = Path("runs/speed")
    """Gets the suffixes .json, .md and .png."""


def measure(rows: dict[str, Row], args: Args) -> Results:
    errors = {}
    for name, row in rows.items():
        for contender, call in row.calls.items():
            errors[name, contender] = error = row.error(contender, call)
            if contender.startswith("torchnorm") and not error < 1e-5:
                raise SystemExit(f"{contender} is wrong in {name}: off by {error}")
    calls = {(name, contender): rows[name].calls[contender] for name, contender in errors}
    results: Results = {name: {} for name in rows}
    # On one thread, CPU time is the same as the clock's, less what other processes took.
    is_one_thread = args.device == "cpu" and torch.get_num_threads() == 1
    clock = time.process_time if is_one_thread else time.perf_counter
    for (name, contender), timing in race(calls, args.rounds, clock).items():
        # A peer's own eps and starting count explain a few hundredths.
        timing["error"] = errors[name, contender] if errors[name, contender] < 0.05 else None
        if args.memory:
            timing["peak_bytes"] = peak_bytes(calls[name, contender], torch.device(args.device))
        results[name][contender] = timing
    return results


def with_allocator(label: str, shapes: list[str], args: Args) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "speed"
        command = [sys.executable, "-m", "benchmarks.speed", "--device", "cpu", "--no-allocators"]
        command += ["--out", str(out), "--rounds", str(args.rounds), "--only", *shapes]
        command += [] if args.compiled else ["--no-compiled"]
        environment = {**os.environ, **ALLOCATORS[label]}
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
        results = json.loads(out.with_suffix(".json").read_text())["results"]
    wanted = [f"{verb} {shape}" for verb in ("observe", "normalize") for shape in shapes]
    return {f"{name}, {label}": results[name] for name in wanted}


def backend_name(device: str) -> str:
    """A fall-back must not be timed under the kernels' name."""
    backend = dispatch.backend_for(torch.empty(0, device=device).device)
    if backend is dispatch.PLAIN_TORCH and dispatch.requested_backend() != "torch":
        raise SystemExit(
            "The kernels cannot run. To time plain torch, set TORCHNORM_BACKEND=torch."
        )
    return backend.__name__.rpartition(".")[2].removesuffix("_backend")


def main(args: Args) -> None:
    torch.manual_seed(0)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    results: Results = {}
    machine = {**describe_machine(), "back end": backend_name(args.device)}
    warnings.simplefilter("ignore")

    def add(more: Results) -> None:
        results.update(more)
        report = {"machine": machine, "device": args.device, "results": results}
        args.out.with_suffix(".json").write_text(json.dumps(report, indent=1))
        args.out.with_suffix(".md").write_text(
            f"Back end: {machine['back end']}\n\n{speed_report.text(results, args.device)}"
        )

    races = speed_cases.races(torch.device(args.device), args.compiled)
    chosen = [name for name in races if any(part in name for part in args.only or ("",))]
    for name in chosen:
        add(measure(races[name](), args))
    if args.device == "cpu" and args.allocators and (large := set(chosen) & set(LARGE_SHAPES)):
        for label in ALLOCATORS:
            add(with_allocator(label, sorted(large), args))
    print(speed_report.text(results, args.device), machine, sep="\n")
    try:
        speed_report.draw(results, args.out.with_suffix(".png"))
    except ImportError:
        print("No plot: matplotlib is missing.")


if __name__ == "__main__":
    main(tyro.cli(Args))
