"""Exports in the hands of programs that are not Python."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import torchnorm
from tests.support.processes import ROOT, python
from tests.support.truth import assert_close
from torchnorm.agents import PPOAgent, RecurrentAgent

OBSERVATIONS = np.random.default_rng(0).normal(50, 3, (20, 5)).astype(np.float32)


def exported(agent, path):
    """Gives the agent's actions for the observations, which the file stores too."""
    agent.obs_norm.update(OBSERVATIONS)
    torchnorm.export(agent, path, like="isaaclab", observations=OBSERVATIONS)
    return np.array([agent.act(obs) for obs in OBSERVATIONS])


def printed_actions(*command):
    text = "\n".join(" ".join(map(repr, row)) for row in OBSERVATIONS.tolist())
    done = subprocess.run(command, input=text, text=True, capture_output=True, check=True)
    return np.loadtxt(done.stdout.splitlines())


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_recipe_for_c_gives_the_files_own_examples(tmp_path):
    pytest.importorskip("emx_onnx_cgen")
    exported(RecurrentAgent(5, 2, rnn_size=64, activation="elu"), path := tmp_path / "policy.onnx")
    page = (ROOT / "docs/robots.md").read_text()
    shutil.copy(ROOT / "examples/controller.c", tmp_path)
    tools = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for line in re.search(r"```bash\n(emx-onnx-cgen.*?)```", page, re.S)[1].splitlines():
        subprocess.run(line.split(), cwd=tmp_path, env=os.environ | tools, check=True)
    metadata = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    check = json.loads(metadata["torchnorm.json"])["check"]
    assert_close(check["inputs"][0], OBSERVATIONS, 0)
    assert_close(printed_actions(tmp_path / "controller"), check["outputs"][0])


def test_the_script_for_a_robots_runtime_takes_isaac_labs_layout(tmp_path):
    exported(RecurrentAgent(5, 2, rnn_size=3, rnn_layers=2), path := tmp_path / "policy.onnx")
    assert "the 20 recorded outputs" in python(ROOT / "examples/check_runtime.py", path).stdout


def test_groups_are_joined_in_their_librarys_order_with_their_names_and_step_model(tmp_path):
    agent = PPOAgent({"a": 2, "b": 3}, 2, actor_keys=("b", "a"))
    agent.obs_norm.update(obs := {"a": OBSERVATIONS[:, 3:], "b": OBSERVATIONS[:, :3]})
    agent.names = {"observations": {"a": ["a0", "a1"], "b": ["b0", "b1", "b2"]}}
    model, rows = torchnorm.StepModel(5, 2), torch.arange(5.0).expand(9, 5)
    model.update(rows, torch.zeros(9, 2), rows)
    torchnorm.export(
        agent, path := tmp_path / "a.onnx", like="isaaclab", observations=obs, step_model=model
    )
    assert_close(torchnorm.load(path).act(OBSERVATIONS), agent.act(obs))
    info = torchnorm.saving.readers.open_file(path).info
    assert info.names["observations"] == ["b0", "b1", "b2", "a0", "a1"]
    assert info.step_model.mean[:5].tolist() == [2, 3, 4, 0, 1]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_a_cpp_controller_with_fixed_shapes_and_names_runs_our_files(tmp_path):
    if not (prefix := os.environ.get("ONNXRUNTIME_PREFIX")):
        pytest.skip("set ONNXRUNTIME_PREFIX to an environment with conda-forge's onnxruntime-cpp")
    flags = (
        f"-I{prefix}/include/onnxruntime/core/session",
        f"-L{prefix}/lib",
        f"-Wl,-rpath,{prefix}/lib",
    )
    source, program = ROOT / "examples/controller.cpp", tmp_path / "controller"
    subprocess.run(["g++", source, *flags, "-lonnxruntime", "-o", program], check=True)
    for agent in (
        PPOAgent(5, 2),
        *(RecurrentAgent(5, 2, rnn_type=t, rnn_layers=2) for t in ("lstm", "gru")),
    ):
        expected = exported(agent, tmp_path / "policy.onnx")
        assert_close(printed_actions(program, tmp_path / "policy.onnx"), expected)
