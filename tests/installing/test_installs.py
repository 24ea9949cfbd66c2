"""Installs outside the checkout. Dependencies are borrowed from this environment, being large."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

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


def install(kind, folder):
    """Gives the new environment's folders of programs and of packages."""
    venv.create(folder / "venv")
    programs = folder / "venv" / "bin"
    (site,) = (folder / "venv").glob("lib/python*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-deps"]
    run(*pip, package(kind, folder), cwd=folder)
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return programs, site


def modules_in(folder):
    places = os.walk(folder, followlinks=True)  # to the kernels
    paths = (Path(place, name) for place, _, names in places for name in names)
    return {path.relative_to(folder) for path in paths if path.suffix == ".py"}


def test_a_wheel_has_every_module_and_runs_the_readme(tmp_path):
    programs, site = install("wheel", tmp_path)
    assert modules_in(site / "torchnorm") == modules_in(ROOT / "torchnorm")
    assert "diagnose" in run(programs / "torchnorm", "--help", cwd=tmp_path)

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    example += "import torchnorm.kernels.slots as slots; print(slots.__file__)"
    *_, same_actions, place = run(programs / "python", "-c", example, cwd=tmp_path).splitlines()
    assert same_actions.endswith("True") and place.startswith(str(site))
    assert (site / "torchnorm" / "py.typed").exists() and not (site / "kernels").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_commands_work_after_an_install(kind, tmp_path):
    programs, _ = install(kind, tmp_path)
    check_the_commands(
        lambda words: run(programs / "torchnorm", *words.split(), cwd=tmp_path), tmp_path
    )


def test_the_commands_work_in_the_checkout(cli, tmp_path):
    check_the_commands(lambda words: cli(words).out, tmp_path)


def check_the_commands(command, tmp_path):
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
