"""Runs the GPU tests and benchmarks on an offline host that has only torch, Triton and NumPy.

python scripts/gpu_report.py --bundle   # once, with a network: fills build/gpu-packages
python scripts/gpu_report.py            # on the host: writes runs/gpu/report.md

Correctness comes first, and then speed, the most important first. The report grows after each step,
so a step that runs out of time loses only its own last rows. Without a GPU the same steps run in
small on the CPU, and the report says so.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PACKAGES = ROOT / "build" / "gpu-packages"
OUR_NEEDS = """gymnasium cloudpickle farama-notifications tensordict pyvers packaging tqdm tyro
docstring-parser typeguard typing-extensions pytest pluggy iniconfig pygments"""
RIVALS = "rsl-rl-lib gitpython gitdb smmap tensorboard protobuf absl-py rl-games skrl torchrl"
UNUSED = "tensorboard/webfiles.zip", "tensorboard/plugins/*/**/*.js"
MOST_MEGABYTES = 40
SECONDS = 570  # for all steps together
PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]


class Step(NamedTuple):
    title: str
    arguments: list[str]
    seconds: int
    table: Path | None = None  # which the step keeps up to date, and which says all
    backend: str = "auto"  # what is timed is forced, so that no fall-back is timed in its place


def bundle(python_version: str) -> None:
    shutil.rmtree(PACKAGES, ignore_errors=True)
    options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
    options += ["--python-version", python_version]
    options += ["--constraint", str(ROOT / "requirements-dev.txt")]
    pip = [sys.executable, "-m", "pip", "install", "--target", str(PACKAGES)]
    subprocess.run([*pip, *options, *OUR_NEEDS.split(), *RIVALS.split()], check=True)
    for path in [path for pattern in UNUSED for path in PACKAGES.glob(pattern)]:
        path.unlink()
    megabytes = sum(path.stat().st_size for path in PACKAGES.rglob("*") if path.is_file()) / 1e6
    print(f"{PACKAGES} holds {megabytes:.0f} MB.")
    if megabytes > MOST_MEGABYTES:
        sys.exit(f"That is more than {MOST_MEGABYTES} MB.")


def steps(folder: Path, on_gpu: bool) -> list[Step]:
    device, backend = ("cuda", "triton") if on_gpu else ("cpu", "torch")  # the bundle has no numba

    def speed(title: str, seconds: int, *races: str, compiled: bool = False) -> Step:
        out = folder / title.split()[0].lower()
        arguments = ["-m", "benchmarks.speed", "--out", str(out), "--no-allocators"]
        arguments += ["--rounds", "9", "--compiled" if compiled else "--no-compiled"]
        return Step(title, [*arguments, "--only", *races], seconds, out.with_suffix(".md"), backend)

    def tests(title: str, seconds: int, *names: str, only: str = "") -> Step:
        return Step(title, [*PYTEST, *(f"tests/{name}.py" for name in names), "-k", only], seconds)

    def acting(seconds: int, *options: str) -> Step:
        out = folder / "acting.md"
        arguments = ["-m", "benchmarks.acting", "--out", str(out), "--rounds", "9", *options]
        return Step(f"Acting, on {backend}", arguments, seconds, out, backend)

    def ppo(seconds: int, *options: str) -> Step:
        arguments = ["-m", "benchmarks.training", "batched_ppo", "--device", device, *options]
        return Step(f"Batched PPO beside rsl_rl, on {backend}", arguments, seconds, None, backend)

    if not on_gpu:
        return [
            tests("Kernels", 150, "kernels/test_launch", "kernels/test_fake_cuda"),
            tests("Drop-ins", 50, "kernels/test_foreign"),
            tests("Agents", 130, "training/test_devices"),
            speed("Headline speed", 100, "1 x 17", "reward"),
            acting(40, "--rows", "1", "--no-compiled"),
            ppo(100, "--rounds", "1", "--no-compile"),
        ]
    numbers = "kernels/test_backends", "kernels/test_gradients", "kernels/test_foreign"
    return [
        tests("The self-check, CUDA graphs, streams and syncs", 80, "kernels/test_cuda"),
        tests("Numbers", 150, *numbers, only="triton"),
        tests("Under torch.compile", 60, "kernels/test_custom_ops", only="in_order or opcheck"),
        tests("Agents", 30, "training/test_devices"),
        tests("fuse", 30, "fusing/test_kernel", "fusing/test_fuse", only="triton-cuda"),
        speed("Headline speed", 100, "4096 x 48", "65536 x 128", "1 x 17", "98304 x 48"),
        speed("Inductor", 40, "Inductor 4096", compiled=True),
        acting(30, "--no-compiled"),
        ppo(60),
        speed("Other speed", 50, "4096 x 235", "16 x 17", "64 x 376", "reward", "images", "dict"),
        acting(90, "--rows", "1", "4096"),
    ]


def run(step: Step, seconds: float) -> tuple[bool, str]:
    start = time.monotonic()
    if step.table:
        step.table.unlink(missing_ok=True)
    environment = {**os.environ, "PYTHONPATH": f"{ROOT}{os.pathsep}{PACKAGES}"}
    environment |= {"PYTHONUNBUFFERED": "1", "GIT_PYTHON_REFRESH": "quiet"}
    environment["TORCHNORM_BACKEND"] = step.backend
    process = subprocess.Popen(
        [sys.executable, *step.arguments],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=seconds)
        verdict = "passed" if process.returncode == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        verdict = "OUT OF TIME"
    finally:
        with contextlib.suppress(ProcessLookupError):  # its compilers too, which hold the pipe open
            os.killpg(process.pid, signal.SIGKILL)
    if verdict == "OUT OF TIME":
        output, _ = process.communicate()
    lines = [line for line in output.decode(errors="replace").splitlines() if "USDT:" not in line]
    parts = [f"## {step.title}: {verdict} in {time.monotonic() - start:.0f} s\n"]
    if step.table and step.table.exists():
        parts.append(step.table.read_text())
        parts += sorted({f"- {line}\n" for line in lines if "is left out" in line})
    if verdict != "passed" or not step.table:
        parts += ["```", *lines[-40:], "```\n"]
    return verdict == "passed", "\n".join(parts)


def report(folder: Path) -> bool:
    deadline = time.monotonic() + SECONDS
    import torch

    on_gpu = torch.cuda.is_available()
    device = torch.cuda.get_device_name() if on_gpu else "NO GPU: nothing below ran on one"
    folder.mkdir(parents=True, exist_ok=True)
    all_passed = True
    with (folder / "report.md").open("w") as file:

        def write(text: str) -> None:
            print(text, file=file, flush=True)
            print(text, flush=True)

        write(f"# {device}; torch {torch.__version__}\n")
        for step in steps(folder, on_gpu):
            passed, text = run(step, max(min(step.seconds, deadline - time.monotonic()), 0))
            all_passed &= passed
            write(text)
    return all_passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--bundle", action="store_true", help="download the packages to bring along"
    )
    parser.add_argument("--python", default="3.12", help="the host's Python, for --bundle")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "runs" / "gpu", help="the report's folder"
    )
    args = parser.parse_args()
    if args.bundle:
        bundle(args.python)
    else:
        sys.exit(not report(args.out.resolve()))
