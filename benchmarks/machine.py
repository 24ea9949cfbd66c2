"""The hardware and versions that a result belongs to."""

import contextlib
import platform
from importlib import metadata
from pathlib import Path

from torchnorm.files.archive import system_info

PEERS = ("stable-baselines3", "torchrl", "rl-games", "rsl-rl-lib", "skrl", "onnxruntime")


def describe_machine() -> dict[str, str]:
    info = {"cpu": platform.processor(), **system_info()}
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        info["cpu"] = next(line for line in lines if "model name" in line).split(": ")[1]
    for package in PEERS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            info[package] = metadata.version(package)
    return info
