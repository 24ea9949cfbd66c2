"""Policies, files and episodes at the edge of what each tool takes."""

import dataclasses
import json

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium.wrappers import TransformReward

import torchnorm
from torchnorm.adapters.sb3 import normalized
from torchnorm.agents import PPOAgent

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def saved(tmp_path):
    env = gym.make("Pendulum-v1")
    agent = PPOAgent(env.observation_space, env.action_space)
    torchnorm.save(agent, path := tmp_path / "agent.pt", env=env)
    return path


def test_only_evaluate_needs_a_maskable_models_masks(tmp_path):
    model = sb3_contrib.MaskablePPO("MlpPolicy", "CartPole-v1", device="cpu")
    torchnorm.save(torchnorm.load(model), tmp_path / "model.pt", env="CartPole-v1")
    assert "probe" in torch.load(tmp_path / "model.pt")
    with pytest.raises(TypeError, match="action_masks"):
        torchnorm.evaluate(model, "CartPole-v1")


def test_an_sb3_model_whose_first_episode_is_one_step_has_a_probe(tmp_path):
    env = gym.make("Pendulum-v1", max_episode_steps=1)
    normalized(sb3.PPO)("MlpPolicy", env, n_steps=64, seed=0).learn(64).save(tmp_path / "m.zip")
    report = torchnorm.verify(tmp_path / "m.zip", env)
    assert report.ok and len(report.passed) == 2


def test_verify_says_that_an_exported_file_has_no_probe(saved):
    torchnorm.export(torchnorm.load(saved), path := saved.with_suffix(".onnx"))
    assert "no probe" in torchnorm.verify(path, "Pendulum-v1").unchecked[0]


def test_a_reward_of_nan_is_not_taken_for_the_end_of_an_episode(saved):
    report = torchnorm.verify(saved, TransformReward(gym.make("Pendulum-v1"), lambda _: np.nan))
    assert not report.ok and "nan" in str(report) and "episode ends" not in str(report)


def test_a_part_that_acts_needs_its_module(saved):
    with pytest.raises(TypeError, match="got NoneType"):
        torchnorm.evaluate(None, "Pendulum-v1", policy=torchnorm.load(saved))


def test_a_report_is_plain_data(saved):
    checks = json.loads(json.dumps(dataclasses.asdict(torchnorm.verify(saved))))["checks"]
    assert [check["status"] for check in checks] == ["passed", "passed"]
