"""What release 3 stored keeps opening. It also computed the numbers in `expected.json`."""

import json
import pickle
from pathlib import Path

import gymnasium as gym
import pytest
import stable_baselines3 as sb3
import torch

import torchnorm
from tests.support.make_release_3_files import NAMES, X, loop_state, own_module, swapped_log
from tests.support.managed import NAMES as SIMULATORS_NAMES
from tests.support.managed import Managed
from tests.support.truth import assert_close
from torchnorm.adapters.sb3 import normalized
from torchnorm.training import resume

FILES = Path(__file__).parents[1] / "data" / "release_3"
EXPECTED = json.loads((FILES / "expected.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:.*rounding")


@pytest.mark.parametrize("name", ["ppo_run.pt", "cloned_run.pt"])
def test_runs_verify_and_go_on_as_they_would_have(name):
    report = torchnorm.verify(FILES / name)
    assert report.ok and not report.unchecked
    trainer = resume(FILES / name, progress=False, device="cpu")
    assert_close(trainer.agent.act(X), EXPECTED[name]["now"])
    assert_close(trainer.learn(96).agent.act(X), EXPECTED[name]["later"], 1e-4)


def test_a_simulators_run_goes_on_with_its_names():
    with pytest.warns(UserWarning, match="not exact"):
        trainer = resume(FILES / "simulator_run.pt", env_fn=Managed, progress=False, device="cpu")
    assert trainer.learn(200).steps == 400 and trainer.agent.names == SIMULATORS_NAMES


@pytest.mark.parametrize("name", ["ppo_run.pt", "exported.onnx", "exported.pt2", "exported.jit"])
def test_a_stored_step_model_still_names_a_swap(name):
    log, actions = swapped_log()
    finding = torchnorm.diagnose(FILES / name, log, actions=actions).findings[0]
    assert finding.cause == "permuted" and "cos and sin" in finding.message


@pytest.mark.parametrize("library", ["rsl_rl", "skrl", "rl_games"])
def test_remapped_robots_act_as_they_did(library):
    for agent in (
        torchnorm.load(FILES / f"{library}_agent.pt"),
        torch.load(FILES / f"{library}_pickled.pt"),
        torch.load(FILES / f"{library}_modified.pt", weights_only=False),
    ):
        assert_close(agent.act(X), EXPECTED[library])


def test_a_loops_state_comes_back():
    state = loop_state(module := own_module())
    torchnorm.load(FILES / "loop.pt", into=module, state=state)
    assert_close(module["policy"](X), EXPECTED["module"]["outputs"])
    assert state["step"] == state["replay"][5, 6] == state["replay"].sum() == 7
    assert state["random"].random() == EXPECTED["module"]["random"]
    assert state["optimizer"].state[module["policy"][1].bias]["step"] == 1
    assert list(state["schedule"].milestones.elements()) == [2]


def test_pickled_modules_and_results_open():
    module = torch.load(FILES / "module.pt", weights_only=False)
    assert_close(module["policy"](X), EXPECTED["module"]["outputs"])
    module["steps"].update(X[:-1], X[:-1, :1], X[1:])
    module["drop_in"][0].update(X)
    assert module["steps"].count == 6 and module["drop_in"][0].count == 4
    diagnosis, ppo, sac, _ = pickle.loads((FILES / "results.pkl").read_bytes())
    assert {fit.name for fit in diagnosis.fits} == set(NAMES["observations"]) and not diagnosis.ok
    assert (ppo.obs_count_limit, sac.refill_steps) == (1e4, 70)


def test_an_sb3_zip_verifies_predicts_and_trains_on():
    path = FILES / "sb3_model.zip"
    report = torchnorm.verify(path)
    assert report.ok and len(report.passed) == 2
    assert_close(sb3.PPO.load(path).predict(X.numpy(), deterministic=True)[0], EXPECTED["sb3"])
    model = normalized(sb3.PPO).load(path, gym.make("Pendulum-v1")).learn(128)
    assert model.obs_norm.running_count[0] == 384
