import os
import sys

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import torchnorm
from tests.support.envs import Camera
from tests.support.processes import python
from tests.support.runs import lively_agent, observations
from tests.support.truth import assert_close
from torchnorm import ObsNorm

RUN_ONNX = """
import pathlib, sys, numpy as np, onnxruntime
for path in pathlib.Path(sys.argv[1]).glob("*.onnx"):
    inputs = dict(np.load(path.with_suffix(".npz")))
    np.save(path.with_suffix(".npy"), onnxruntime.InferenceSession(path).run(["action"], inputs)[0])
assert "torch" not in sys.modules
"""
RUN_PT2 = """
import pathlib, sys, numpy as np, torch
for path in pathlib.Path(sys.argv[1]).glob("*.pt2"):
    arrays = dict(np.load(path.with_suffix(".npz")))
    inputs = {key: torch.from_numpy(arrays[key]) for key in reversed(arrays)}
    np.save(path.with_suffix(".npy"), torch.export.load(path).module()(inputs.get("obs", inputs)))
assert "torchnorm" not in sys.modules
"""


def far_from_zero(env_id):
    env = gym.make(env_id)
    space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    return gym.wrappers.TransformObservation(env, lambda obs: obs + np.float32(1e4), space)


@pytest.mark.parametrize(
    "suffix,code", [(".onnx", RUN_ONNX), (".pt2", RUN_PT2)], ids=["onnx", "pt2"]
)
def test_a_process_without_torchnorm_reproduces_the_actions(suffix, code, tmp_path):
    cases = {
        "ppo": ("ppo", far_from_zero("Pendulum-v1")),
        "discrete": ("ppo", far_from_zero("CartPole-v1")),
        "sac": ("sac", far_from_zero("Pendulum-v1")),
        "dict": ("ppo", Camera()),
    }
    expected = {}
    for name, (kind, env) in cases.items():
        agent, obs = lively_agent(kind, env), observations(env, 9)
        torchnorm.export(agent, tmp_path / f"{name}{suffix}")
        inputs = (
            {**obs, "image": obs["image"].astype(np.float32)} if name == "dict" else {"obs": obs}
        )
        np.savez(tmp_path / name, **inputs)
        expected[name] = agent.act(obs)
        assert expected[name].std() > 0.05
    python("-c", code, tmp_path)
    for name, actions in expected.items():
        assert_close(np.load(tmp_path / f"{name}.npy"), actions)
    for path in tmp_path.glob("*.onnx"):
        assert f"_type: {onnx.TensorProto.DOUBLE}\n" not in str(onnx.load(path).graph)


def test_a_users_own_module_exports(tmp_path):
    net, x = torch.nn.Sequential(ObsNorm(3), torch.nn.Linear(3, 2)), torch.randn(9, 3) + 1e4
    net[0].update(x)
    torchnorm.export(net, tmp_path / "net.onnx", observation_space=3)
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    assert_close(session.run(None, {"obs": x.numpy()})[0], net(x))


def test_keys_may_be_named_like_operations_and_forward_may_observe(tmp_path):
    class Policy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = ObsNorm({"sub": 1, "mul": 1})

        def forward(self, obs):
            obs = self.norm.observe(obs)
            return obs["sub"] - obs["mul"]

    policy, x = Policy(), {"sub": torch.randn(9, 1), "mul": torch.randn(9, 1)}
    expected = policy(x)
    torchnorm.export(policy, tmp_path / "net.onnx", observation_space={"sub": 1, "mul": 1})
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    assert_close(session.run(None, {key: value.numpy() for key, value in x.items()})[0], expected)


def test_a_normalizer_without_data_warns(tmp_path):
    with pytest.warns(UserWarning, match="seen no data"):
        torchnorm.export(ObsNorm(3), tmp_path / "norm.pt2")


def test_failures_leave_no_file(tmp_path, monkeypatch):
    agent = lively_agent()
    with pytest.raises(ValueError, match=r"\.onnx or \.pt2"):
        torchnorm.export(agent, tmp_path / "agent.tflite")
    monkeypatch.setattr(sys.modules["torchnorm.export"]._Baked, "forward", lambda self, x: x)
    with pytest.raises(RuntimeError, match="does not match the module"):
        torchnorm.export(agent, tmp_path / "agent.pt2")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match="pip install onnx"):
        torchnorm.export(agent, tmp_path / "agent.onnx")
    assert os.listdir(tmp_path) == []
