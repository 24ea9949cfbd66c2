"""What release 2 stored keeps opening. Its files are never made again.

`format_2` holds what `torchnorm.save` wrote, and `release_2` what pickle did. Release 2 also
computed the numbers in each folder's `expected.json`.
"""

import json
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from tensordict import TensorDict

import torchnorm
from examples.ppo_batched import Pendulums
from tests.support import cleanrl_agent
from tests.support.sb3_models import Playback
from tests.support.truth import assert_close
from torchnorm.adapters.sb3 import normalized
from torchnorm.training import TQC, resume

FILES = Path(__file__).parents[1] / "data" / "format_2"
PICKLES = Path(__file__).parents[1] / "data" / "release_2"
X = torch.arange(12.0).view(4, 3)


def expected(path):
    return json.loads(path.with_name("expected.json").read_text())[path.name]


def by_name(*paths):
    assert paths
    return pytest.mark.parametrize("path", sorted(paths), ids=lambda path: path.name)


def assert_acts_as_it_did(agent, path):
    assert_close(agent.act(expected(path)["obs"]), expected(path)["actions"])


@by_name(*FILES.glob("*agent*"), *FILES.glob("*_run.pt"), FILES / "state_dict.pt")
def test_saved_agents_act_as_they_did(path):
    assert_acts_as_it_did(torchnorm.load(path), path)


@pytest.mark.filterwarnings("ignore:.*rounding", "error:.*did not return")
@by_name(*(FILES / f"{kind}_run.pt" for kind in ("ppo", "sac", "tqc", "td3", "imported")))
def test_runs_go_on_as_they_would_have(path):
    case, trainer = expected(path), resume(path, progress=False, device="cpu")
    assert trainer.steps == case["steps"]
    agent = trainer.learn(96).agent
    assert not np.allclose(case["later"]["actions"], case["actions"], atol=5e-4)
    assert_close(agent.act(case["obs"]), case["later"]["actions"], 1e-4)
    assert_close(agent.obs_norm.running_mean, case["later"]["mean"], 1e-4)


@pytest.mark.filterwarnings("ignore:.*not exact")  # this simulator cannot save its own state
def test_a_run_on_a_batched_simulator_goes_on():
    path = FILES / "batched_run.pt"
    trainer = resume(path, env_fn=lambda: Pendulums(4), progress=False, device="cpu")
    assert_acts_as_it_did(trainer.agent, path)
    assert trainer.learn(96).agent.reward_norm.running_count == expected(path)["steps"] + 96


@by_name(FILES / "td3_agent.pt", FILES / "ppo_run.pt")
def test_recorded_steps_still_verify_and_still_notice_a_change(path):
    report = torchnorm.verify(path)
    assert report.ok and report.passed
    assert not torchnorm.verify(path, lambda: gym.make("Pendulum-v1", g=5.0)).ok


def test_a_users_own_policy_loads_and_verifies():
    path = FILES / "own_policy.pt"
    agent = torchnorm.load(path, into=cleanrl_agent.Agent(cleanrl_agent.make_envs()))
    assert_close(agent.actor_mean(torch.tensor(expected(path)["obs"])), expected(path)["actions"])
    assert torchnorm.verify(path, cleanrl_agent.make_env, into=agent, policy=agent.actor_mean).ok


@pytest.mark.parametrize("is_pickled", [False, True])
def test_an_imported_agent_still_has_its_sources_training_settings(is_pickled):
    path = FILES / "imported_agent.pt"
    agent = torch.load(PICKLES / path.name, weights_only=False) if is_pickled else None
    trainer = TQC(
        env_fn=lambda: Playback(gym.spaces.Box(0, 14, (3,))),
        agent=agent or torchnorm.load(path),
        progress=False,
    )
    assert (trainer.config.gamma, trainer.config.batch_size) == (0.9, 8)
    assert trainer._algorithm.log_alpha.item() == pytest.approx(expected(path)["log_alpha"])


@by_name(*PICKLES.glob("*_agent.pt"))
def test_pickled_agents_act_as_they_did_and_can_be_saved(path, tmp_path):
    agent = torch.load(path, weights_only=False)
    assert_acts_as_it_did(agent, path)
    torchnorm.save(agent, tmp_path / "agent.pt")
    assert_acts_as_it_did(torchnorm.load(tmp_path / "agent.pt"), path)


@by_name(*PICKLES.glob("modified_*.pt"))
def test_pickled_modified_agents_act_as_they_did(path):
    """A stock agent is pickled as its description. These name the class of every layer."""
    agent = torch.load(path, weights_only=False)
    assert_acts_as_it_did(agent, path)
    assert_acts_as_it_did(pickle.loads(pickle.dumps(agent)), path)
    assert not agent._is_stock()


def test_a_pickled_agents_spread_is_reset_to_what_it_started_with():
    actions = torch.load(PICKLES / "modified_ppo.pt", weights_only=False).actions
    actions.reset_parameters()
    assert not actions.log_std.any()


def test_pickled_normalizers_go_on_learning_as_they_would_have():
    path = PICKLES / "user_module.pt"
    assert_close(torch.load(path, weights_only=False)(X), expected(path))


def test_pickled_ties_team_rewards_and_adapters_go_on_as_they_would_have():
    path = PICKLES / "modules.pt"
    modules = torch.load(path, weights_only=False)
    modules["online"][0].update(X)
    modules["rsl_rl"].update(X)
    outputs = {
        "target": modules["target"](X),
        "team": modules["team"].observe(X, False),
        "rsl_rl": modules["rsl_rl"](X),
        "skrl": modules["skrl"](X, train=True),
        "model": modules["model"](TensorDict({"policy": X}, [4])),
    }
    for name, output in outputs.items():
        assert_close(output, expected(path)[name])


def test_an_sb3_zip_predicts_with_the_stock_class_and_trains_on():
    path = PICKLES / "sb3_model.zip"
    case = expected(path)
    actions, _ = sb3.PPO.load(path).predict(np.float32(case["obs"]), deterministic=True)
    assert_close(actions, case["actions"])
    model = normalized(sb3.PPO).load(path, gym.make("Pendulum-v1")).learn(64)
    assert model.obs_norm.running_count[0] == case["count"] + 64


@pytest.mark.parametrize(
    "name,action",
    [
        ("wrapped_env.pkl", np.float32([1])),
        ("wrapped_vector_env.pkl", np.array([1, 0])),
        ("wrapped_simulator.pkl", torch.ones(2, 1)),
    ],
)
def test_a_pickled_environment_goes_on_as_it_would_have(name, action):
    env = pickle.loads((PICKLES / name).read_bytes())
    steps = [env.step(action)[:2] for _ in range(3)]
    rows = [np.concatenate([np.ravel(obs), np.ravel(reward)]) for obs, reward in steps]
    assert_close(rows, expected(PICKLES / name))
    env.reset(seed=0)


def test_pickled_results_configs_and_callbacks_open():
    path = PICKLES / "results.pkl"
    results, case = pickle.loads(path.read_bytes()), expected(path)
    assert [finding.cause for finding in results["report"].findings] == case["causes"]
    assert results["evaluation"].mean_return == pytest.approx(np.mean(case["returns"]))
    assert results["diagnosis"].findings[0].message in str(results["diagnosis"])
    assert_close(results["imported"].obs_norm.running_mean, case["mean"])
    assert all("total_timesteps=800" in repr(config) for config in results["configs"])
    assert [type(callback).__name__ for callback in results["callbacks"]] == [
        "SaveBest",
        "SaveCheckpoints",
    ]
