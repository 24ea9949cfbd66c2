"""Runs the GPU tests and the benchmark on an offline host that has only torch, Triton and NumPy.

python scripts/gpu_report.py --bundle   # once, with a network: fills build/gpu-packages
python scripts/gpu_report.py            # on the host: writes runs/gpu/report.md

Without a GPU it runs the checks that need none, and the report says so.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ROOT / "build" / "gpu-packages"
BUNDLED = """gymnasium cloudpickle farama-notifications tensordict pyvers packaging tqdm tyro
docstring-parser typeguard typing-extensions pytest pluggy iniconfig pygments"""
KERNEL_TESTS = [f"tests/kernels/test_{name}.py" for name in ("cuda", "backends")]
NO_GPU_TESTS = [
    f"tests/kernels/test_{name}.py" for name in ("interpreter", "compilation", "fake_cuda")
]
PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]


def bundle(python_version: str) -> None:
    options = ["--quiet", "--upgrade", "--no-deps", "--no-compile", "--only-binary=:all:"]
    options += [
        "--python-version",
        python_version,
        "--constraint",
        str(ROOT / "requirements-dev.txt"),
    ]
    pip = [sys.executable, "-m", "pip", "install", "--target", str(PACKAGES)]
    subprocess.run([*pip, *options, *BUNDLED.split()], check=True)


def run(title: str, arguments: list[str], seconds: int) -> tuple[bool, str]:
    start = time.monotonic()
    environment = {**os.environ, "PYTHONPATH": f"{ROOT}{os.pathsep}{PACKAGES}"}
    try:
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
        )
        passed, output = result.returncode == 0, result.stdout
    except subprocess.TimeoutExpired as expired:
        passed, output = False, (expired.stdout or b"") + b"\nOut of time."
    lines = [line for line in output.decode(errors="replace").splitlines() if "USDT:" not in line]
    heading = f"## {title}: {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s"
    return passed, "\n".join([heading, "```", *lines[-60:], "```", ""])


def report(folder: Path) -> bool:
    import torch

    on_gpu = torch.cuda.is_available()
    speed = ["-m", "benchmarks.speed", "--out", str(folder / "speed")]
    steps = [  # their limits add up to under eight minutes
        (
            "Kernels",
            [*PYTEST, *KERNEL_TESTS, "-k", "cuda"] if on_gpu else [*PYTEST, *NO_GPU_TESTS],
            220,
        ),
        ("Agents", [*PYTEST, "tests/training/test_devices.py"], 60),
        ("Speed", speed if on_gpu else [*speed, "--only", "16 x 17", "--no-compiled"], 190),
    ]
    results = [run(*step) for step in steps]
    device = torch.cuda.get_device_name() if on_gpu else "NO GPU: nothing below ran on one"
    text = "\n".join([f"# {device}; torch {torch.__version__}\n", *(part for _, part in results)])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "report.md").write_text(text)
    print(text)
    return all(passed for passed, _ in results)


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
