"""A file acts as its module does on the real input, and takes what a robot's policy needs."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import torchnorm
from tests.support.truth import assert_close
from torchnorm import ObsNorm
from torchnorm.agents import SACAgent


def agent_and_observations(mean, std, dtype):
    agent = SACAgent(Box(-1e12, 1e12, (2,), dtype), Box(-1, 1, (1,)), hidden_sizes=(8,))
    obs = np.random.default_rng(0).normal([0, mean], [5, std], (256, 2)).astype(dtype)
    agent.obs_norm.update(obs)
    return agent, obs


@pytest.mark.parametrize("feature", [(5.4e6, 0.1, np.float64), (1.7e9, 30, np.int64)])
def test_a_feature_that_float32_cannot_resolve_is_named(feature, tmp_path):
    agent, obs = agent_and_observations(*feature)
    with pytest.raises(RuntimeError, match="too coarse for feature 1 of 'obs'"):
        torchnorm.export(agent, tmp_path / "a.pt", observations=obs)
    assert not (tmp_path / "a.pt").exists()
    with pytest.raises(RuntimeError, match="too coarse for feature 1"):
        torchnorm.export(agent, tmp_path / "a.pt")


@pytest.mark.filterwarnings("error:.*coarse")
def test_ordinary_float64_observations_pass(tmp_path):
    agent, obs = agent_and_observations(100, 1, np.float64)
    torchnorm.export(agent, tmp_path / "a.pt", observations=obs)
    assert_close(torch.jit.load(tmp_path / "a.pt")(torch.tensor(obs).float()), agent.act(obs))


class Cloned(nn.Module):
    def __init__(self):
        super().__init__()
        self.obs, self.layer, self.actions = (
            ObsNorm(3),
            nn.Linear(3, 2),
            ObsNorm({"arm": 2}, clip=None),
        )

    def forward(self, x):
        return self.actions.inverse({"arm": self.layer(self.obs(x))})["arm"]


def test_normalized_actions_and_unbounded_ranges_go_into_onnx(tmp_path):
    policy, x = Cloned(), torch.randn(99, 3)
    policy.obs.update(x)
    policy.actions.update({"arm": torch.randn(99, 2) * 3 + 1})
    torchnorm.export(policy, tmp_path / "a.onnx", 3, metadata={"clip": [-np.inf, np.inf]})
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    assert_close(session.run(None, {"obs": x.numpy()})[0], policy(x))
    stored = json.loads(session.get_modelmeta().custom_metadata_map["clip"])
    assert np.float32(stored).tolist() == [-np.inf, np.inf]


@pytest.mark.parametrize("suffix", [".pt", ".onnx"])
def test_the_rounding_of_a_constant_feature_is_not_magnified(suffix, tmp_path):
    obs = np.stack([np.random.default_rng(0).normal(size=99), np.full(99, 8.90746237)], 1)
    (norm := ObsNorm(2)).update(obs)
    torchnorm.export(norm, path := tmp_path / f"a{suffix}", observations=obs)
    in_16_bits, moved = obs.astype("f"), obs.astype("f") + np.float32([0, 0.1])
    in_16_bits[:, 1] = obs[:, 1].astype(np.float16)

    def run(x):
        if suffix == ".pt":
            return torch.jit.load(path)(torch.tensor(x))
        return pytest.importorskip("onnxruntime").InferenceSession(path).run(None, {"obs": x})[0]

    assert_close(run(obs.astype("f")), norm(obs))
    assert_close(run(in_16_bits), norm(obs))
    assert_close(run(moved), norm(moved))
