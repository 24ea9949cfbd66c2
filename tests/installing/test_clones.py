"""What a clone gives on machines unlike this one."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import ROOT


def test_a_clone_without_symlinks_imports_from_its_root(tmp_path):
    shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    without_link = shutil.ignore_patterns("kernels")
    shutil.copytree(ROOT / "torchnorm", tmp_path / "torchnorm", ignore=without_link)
    (tmp_path / "torchnorm" / "kernels").write_text("../kernels")  # git's core.symlinks=false
    code = (
        "import torchnorm, torchnorm.kernels.slots as slots;"
        "print(torchnorm.ObsNorm(()).observe([1.0, 3.0]).tolist(), slots.__file__)"
    )
    environment = {**os.environ, "TORCHNORM_BACKEND": "torch"}
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True
    )
    assert output.strip() == f"[-1.0, 1.0] {tmp_path / 'kernels' / 'slots.py'}"


def test_installing_leaves_torchs_own_triton_alone():
    """Another Triton breaks `torch.compile` beside a CPU build, and overwrites ROCm's."""
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert not [name for name in project["dependencies"] if name.startswith("triton")]
    assert project["optional-dependencies"]["triton"]
