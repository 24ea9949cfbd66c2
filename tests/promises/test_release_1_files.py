"""What a release stored keeps opening. Its files are never made again.

`format_1` and `release_1` were written by release 1, which also computed `expected.json`.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torchnorm
from tests.support.envs import Camera
from tests.support.runs import short_run
from tests.support.truth import assert_close, assert_same
from torchnorm.agents import PPOAgent
from torchnorm.training import resume

FILES = Path(__file__).parents[1] / "data" / "format_1"
PICKLES = Path(__file__).parents[1] / "data" / "release_1"
X = torch.arange(12.0).view(4, 3)


def expected(name, folder=FILES):
    return json.loads((folder / "expected.json").read_text())[name]


@pytest.mark.parametrize(
    "name", ["state_dict.pt", "whole_agent.pt", "ppo_trainer.pt", "sac_trainer.pt"]
)
def test_format_1_agents_act_as_they_did(name):
    case = expected(name)
    assert_close(torchnorm.load(FILES / name).act(case["obs"]), case["actions"])


def test_format_1_files_open_with_plain_torch():
    assert isinstance(torch.load(FILES / "whole_agent.pt"), PPOAgent)
    spaces = {"velocity": 2, "mode": Camera().observation_space["mode"]}, Camera().action_space
    agent, case = PPOAgent(*spaces, hidden_sizes=(4,)), expected("state_dict.pt")
    agent.load_state_dict(torch.load(FILES / "state_dict.pt"))
    assert_close(agent.act(case["obs"]), case["actions"])


@pytest.mark.filterwarnings("ignore:.*did not return")  # another processor may round differently
@pytest.mark.parametrize("name", ["ppo_trainer.pt", "sac_trainer.pt"])
def test_format_1_trainers_go_on(name):
    trainer = resume(FILES / name, progress=False, device="cpu")
    old = torch.load(FILES / name, weights_only=True)["trainer"]
    algorithm, (old_rank,) = trainer._algorithm, old["ranks"]
    columns, position = algorithm.storage.saved()
    assert (trainer.steps, position) == (100, expected(name)["stored"])
    assert_same(columns, {key: old_rank["storage"]["columns"][key] for key in columns})
    state = algorithm.state_dict()
    assert_same(state.get("optimizers") or {"agent": state["optimizer"]}, old["optimizers"])
    if "target" in old:
        assert_same(dict(algorithm.targets["critic"].state_dict()), old["target"])
        assert_same(
            [state["log_alpha"], state["unlearned_steps"]],
            [old["log_alpha"], old["untrained_steps"]],
        )
    assert trainer.learn(50).agent.reward_norm.running_count == 150


def normalizer_family():
    family = [torchnorm.ObsNorm(()), torchnorm.RewardNorm(), torchnorm.ValueNorm()]
    return nn.ModuleList([*family, torchnorm.PopArt(nn.Linear(1, 1)), torchnorm.PercentileScale()])


def test_format_1_normalizers_bring_their_formulas():
    family, case = normalizer_family(), expected("normalizers.pt")
    family.load_state_dict(torch.load(FILES / "normalizers.pt"))
    assert_close(torch.stack([norm(case["input"]) for norm in family]), case["outputs"])
    assert family[0].is_frozen and family[1].gamma == 0.9


def test_a_pickled_module_goes_on_learning_as_it_would_have():
    module = torch.load(PICKLES / "user_module.pt", weights_only=False)
    again = pickle.loads(pickle.dumps(module))
    assert_close(module(X), expected("user_module.pt", PICKLES))
    assert_close(again(X), expected("user_module.pt", PICKLES))
    assert "shape=(3,)" in repr(module)
    module.load_state_dict(type(module)().state_dict())


@pytest.mark.parametrize("name", ["modified_ppo.pt", "modified_sac.pt", "modified_compiled.pt"])
def test_a_pickled_modified_agent_acts_trains_and_stays_modified(name, tmp_path):
    agent = torch.load(PICKLES / name, weights_only=False)
    discrete = name == "modified_compiled.pt"
    obs = X.view(3, 4).numpy() / 50 - 0.1 if discrete else X.numpy() / 10
    assert_close(agent.act(obs), expected(name, PICKLES))
    before = agent.actor.layers[0].weight.clone()
    kind, env_id = "sac" if "sac" in name else "ppo", "CartPole-v1" if discrete else "Pendulum-v1"
    options = {"hidden_sizes": (4,)} | ({"normalize_value": discrete} if kind == "ppo" else {})
    short_run(kind, env_id, agent=agent, **options).learn(150)
    assert not torch.equal(agent.actor.layers[0].weight, before)
    torchnorm.save(agent, tmp_path / "agent.pt")
    with pytest.raises(torchnorm.CheckpointError, match="modified agent"):
        torchnorm.load(tmp_path / "agent.pt")


@pytest.mark.parametrize(
    "name,action", [("wrapped_env.pkl", [1]), ("wrapped_vector_env.pkl", [[1], [-1]])]
)
def test_a_pickled_environment_goes_on_as_it_would_have(name, action):
    env = pickle.loads((PICKLES / name).read_bytes())
    steps = [env.step(np.float32(action))[:2] for _ in range(3)]
    rows = [np.concatenate([np.ravel(obs), np.ravel(reward)]) for obs, reward in steps]
    assert_close(rows, expected(name, PICKLES))
    env.reset(seed=0)


def test_a_pickled_obs_rms_keeps_its_numbers():
    rms = pickle.loads((PICKLES / "obs_rms.pkl").read_bytes())
    assert_same([rms.mean, rms.var, rms.count], expected("obs_rms.pkl", PICKLES))
    rms.update(X.numpy())
    assert rms.count == 14


def test_pickled_results_and_configs_open():
    evaluation, report, ppo, sac = pickle.loads((PICKLES / "results.pkl").read_bytes())
    assert evaluation.returns == evaluation.lengths and not report.ok
    assert "num_steps=48" in repr(ppo) and "buffer_size=150" in repr(sac)


@pytest.mark.filterwarnings("error:.*did not return")
@pytest.mark.parametrize("kind,tolerance", [("ppo", 1e-4), ("sac", 0.02)])  # SAC samples anew
def test_a_run_with_several_environments_goes_on_as_it_would_have(kind, tolerance):
    case = expected(f"{kind}_three_envs.pt", PICKLES)
    agent = resume(PICKLES / f"{kind}_three_envs.pt", progress=False, device="cpu").learn(96).agent
    assert_close(agent.obs_norm.running_mean, case["mean"], tolerance)
    assert_close(agent.act(X.numpy() / 10), case["actions"], tolerance)
