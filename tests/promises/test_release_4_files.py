"""What release 4 stored keeps opening. It also computed the numbers in `expected.json`."""

import json
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from torch import nn

import torchnorm
from tests.support import make_release_4_files as made
from tests.support.make_release_3_files import X
from tests.support.truth import assert_close, assert_same
from torchnorm import ObsNorm, RewardNorm
from torchnorm.adapters.sb3 import normalized
from torchnorm.training import resume
from torchnorm.wrappers import find_normalizers

FILES = Path(__file__).parents[1] / "data" / "release_4"
EXPECTED = json.loads((FILES / "expected.json").read_text())


@pytest.mark.parametrize("name", ["ppo_run.pt", "sac_run.pt"])
def test_runs_go_on_as_they_would_have(name):
    trainer = resume(FILES / name, progress=False, device="cpu")
    assert_close(trainer.agent.act(X), EXPECTED[name]["now"])
    assert_close(trainer.learn(96).agent.act(X), EXPECTED[name]["later"], 1e-4)


@pytest.mark.parametrize(
    "name", ["ppo_run.pt", "sb3_model.zip", "lstm_agent.pt", "recorded_onnx.pt", "recorded_jit.pt"]
)
def test_probes_verify(name, cli):
    assert cli(f"verify {FILES / name} --strict --run-code").out.count("ok: ") == 2


@pytest.mark.parametrize(
    "name",
    [
        *("lstm_agent.pt", "lstm_agent.safetensors", "lstm_pickled.pt", "lstm_state_dict.pt"),
        *("lstm.onnx", "recorded_onnx.pt"),
    ],
)
def test_a_policy_with_memory_acts_as_it_did(name):
    assert_close(made.in_time_order(torchnorm.load(FILES / name)), EXPECTED["lstm"])


@pytest.mark.parametrize("name", ["lstm_modified.pt", "onnx_pickled.pt"])
def test_also_from_a_pickle_that_names_its_classes(name):
    assert_close(made.in_time_order(torch.load(FILES / name, weights_only=False)), EXPECTED["lstm"])


def test_an_imported_student_acts_as_it_did():
    student = torchnorm.load(FILES / "gru_student.pt")
    obs = student.obs_norm.std
    assert_close([student.act(obs).tolist() for _ in range(3)], EXPECTED["student"])


def test_ranges_the_rule_for_returns_and_a_loops_containers_come_back():
    policy = nn.Sequential(ObsNorm(3), nn.Linear(3, 1))
    filled, state = nn.ModuleDict({"policy": policy, "rewards": RewardNorm()}), {}
    torchnorm.load(FILES / "loop.pt", into=filled, state=state)
    expected = made.loop_entries()
    assert state["replay"].maxlen == 50 and state["replay"][3]._fields == made.Step._fields
    assert_same(*([[*step] for step in one.pop("replay")] for one in (state, expected)))
    assert_same(state, expected)
    pickled, fused = torch.load(FILES / "modules.pt", weights_only=False)
    pickled["policy"][0].reset_parameters()
    for act in policy, pickled["policy"], fused:
        assert_close(act(X), EXPECTED["module"]["outputs"])
    for module in filled, pickled:
        scaled = [*map(module["rewards"].observe, made.REWARDS, made.DONES)]
        assert_close(torch.stack(scaled), EXPECTED["module"]["rewards"])


def test_wrappers_go_on_as_they_would_have():
    envs = gym.vector.SyncVectorEnv([made.wrapped] * 2)
    envs.reset(seed=0)
    envs.step(np.ones((2, 1), "f"))
    find_normalizers(envs)["reward_norm"].reset()
    find_normalizers(envs).load_state_dict(torch.load(FILES / "wrappers.pt"))
    assert_close(envs.step(np.ones((2, 1), "f"))[1], EXPECTED["wrappers"]["rewards"])
    merged = torch.load(FILES / "wrappers_merged.pt", weights_only=False)
    assert_close(merged["obs_norm"].mean, EXPECTED["wrappers"]["mean"])


def test_reports_and_an_sb3_zip_open():
    reports = pickle.loads((FILES / "results.pkl").read_bytes())
    assert [str(report) for report in reports] == EXPECTED["results"]
    model = normalized(sb3.PPO).load(FILES / "sb3_model.zip")
    assert_close(model.predict(X.numpy(), deterministic=True)[0], EXPECTED["sb3"])
