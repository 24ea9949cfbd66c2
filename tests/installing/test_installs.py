"""Installs outside the checkout. Dependencies are borrowed from this environment, being large."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import gymnasium as gym
import numpy as np
import pytest
import torch

import torchnorm
from tests.support.processes import ROOT


def run(*command, cwd, **environment):
    variables = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | environment
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


def package(kind, folder):
    if kind == "git":
        return f"git+file://{ROOT}"
    unwanted = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=unwanted)
    run(sys.executable, "-m", "build", "--no-isolation", f"--{kind}", cwd=folder / "source")
    return next((folder / "source" / "dist").iterdir())


@pytest.mark.parametrize(
    "kind", ["wheel", *(pytest.param(k, marks=pytest.mark.slow) for k in ("sdist", "git"))]
)
def test_the_readme_and_the_command_work_after_an_install(kind, tmp_path):
    venv.create(tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    (site,) = (tmp_path / "venv").glob("lib/python*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-deps"]
    run(*pip, package(kind, tmp_path), cwd=tmp_path)
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    example += "import torchnorm.kernels.slots as slots; print(slots.__file__)"
    *_, same_actions, place = run(programs / "python", "-c", example, cwd=tmp_path).splitlines()
    assert same_actions.endswith("True") and place.startswith(str(site))
    assert (site / "torchnorm" / "py.typed").exists() and not (site / "kernels").exists()

    def command(words):
        return run(programs / "torchnorm", *words.split(), cwd=tmp_path)

    command(
        "train ppo --env-id CartPole-v1 --total-timesteps 12288 --num-envs 8 --num-steps 128 "
        "--num-minibatches 4 --learning-rate 2e-3 --out run.pt"
    )
    command("verify run.pt --strict")
    assert json.loads(command("eval run.pt --json"))["mean_return"] > 150  # at random, about 22
    command("export run.pt run.onnx")
    env, agent, rows = gym.make("CartPole-v1"), torchnorm.load(tmp_path / "run.pt"), []
    obs, _ = env.reset(seed=0)
    for _ in range(400):
        after, _, *ends, _ = env.step(action := agent.act(obs, deterministic=False))
        rows.append([*obs, action, any(ends)])
        obs = env.reset()[0] if any(ends) else after
    np.savetxt(tmp_path / "log.csv", rows, delimiter=",")
    assert "answer each other" in command("diagnose run.onnx log.csv")
    command("export run.pt exported.pt")
    obs = torch.randn(100, 4) / 10
    exported = torch.jit.load(tmp_path / "exported.pt")
    assert torch.equal(exported(obs), torchnorm.load(tmp_path / "run.pt")(obs))


def test_kernels_work_where_no_folder_is_writable(tmp_path):
    """Files stand where the folders would go, since permissions would not stop root."""
    shutil.copytree(
        ROOT / "torchnorm", tmp_path / "torchnorm", ignore=shutil.ignore_patterns("__pycache__")
    )
    blocked = tmp_path / "torchnorm" / "kernels" / "__pycache__"
    blocked.touch()
    code = "import torchnorm as t; print(t.ObsNorm(()).observe([1.0, 3.0]).tolist(), t.__file__)"
    homeless = {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked), "TORCHNORM_BACKEND": "numba"}
    assert run(sys.executable, "-c", code, cwd=tmp_path, **homeless).startswith(
        f"[-1.0, 1.0] {tmp_path}"
    )
