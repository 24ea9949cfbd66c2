"""`StepModel`, and how it gets from training into files."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C
from stable_baselines3 import PPO as StablePPO
from stable_baselines3 import SAC as StableSAC

import torchnorm
from tests.support.linkage import NAMES, Linkage, in_order, random_log
from tests.support.runs import TRAINERS, Recorder, lively_agent, short_run
from tests.support.sb3_models import small
from tests.support.truth import assert_close, assert_same
from torchnorm import StepModel
from torchnorm.adapters.sb3 import normalized
from torchnorm.agents import PPOAgent
from torchnorm.training import resume

SWAPPED = random_log(seen=in_order([1, 0, 2, 3]))


def assert_names_the_swap(source):
    assert torchnorm.diagnose(source, **random_log()).passed
    findings = torchnorm.diagnose(source, **SWAPPED).findings
    (finding,) = (one for one in findings if one.cause != "different_actions")  # they are random
    assert (finding.cause, finding.features) == ("permuted", (1, 2, 5, 6))
    return finding.message


def test_its_moments_are_those_of_two_passes_without_masked_or_bad_steps():
    obs, action, next_obs = torch.randn(3, 6, 50, 2, dtype=torch.float64) + 1e6
    mask, model = torch.rand(6, 50) < 0.8, StepModel(2, 2).half()
    next_obs[0, :3, 1], mask[1] = torch.nan, False
    for step in zip(obs, action, next_obs, mask, strict=True):
        model.update(*step)
    rows = torch.cat([obs, action, next_obs - obs], -1)[mask & next_obs.isfinite().all(-1)].numpy()
    assert model.count == len(rows)
    np.testing.assert_allclose(model.mean, rows.mean(0), rtol=0, atol=1e-8)
    np.testing.assert_allclose(model.covariance, np.cov(rows.T, bias=True), atol=1e-8)


def test_old_steps_are_forgotten_and_wrong_sizes_refused():
    model = StepModel(1, 1, max_count=10)
    for value in (0.0, 0.0, 0.0, 1.0):
        model.update(torch.full((10, 1), value), torch.zeros(10), torch.zeros(10, 1))
    assert (model.count, model.mean[0]) == (10, 0.5)
    with pytest.raises(ValueError, match=r"1 features and 1 actions.*\(10, 2\)"):
        model.update(torch.zeros(10, 1), torch.zeros(10, 2), torch.zeros(10, 1))
    with pytest.raises(ValueError, match="700"):
        StepModel(345, 11)


@pytest.mark.parametrize("kind", TRAINERS)
def test_a_trainers_model_resumes_exactly_and_names_a_swap(kind, tmp_path):
    options = {"env_fn": Linkage, "names": NAMES, "total_timesteps": 900, "num_envs": 1}
    options |= {} if kind == "ppo" else {"train_every": 1, "gradient_steps": 1, "buffer_size": 999}
    trainer = short_run(kind, out=tmp_path / "run.pt", **options).learn()
    assert not any("covariance" in key for key in trainer.agent.state_dict())
    with pytest.warns(UserWarning, match="not exact"):
        resumed = resume(tmp_path / "run.pt", env_fn=Linkage)
    assert_same(resumed.agent.step_model.state_dict(), trainer.agent.step_model.state_dict())
    message = assert_names_the_swap(tmp_path / "run.pt")
    assert message.startswith("joint_pos and joint_vel: hip and knee have changed places.")


def test_a_trainers_model_has_the_actions_that_the_environment_got():
    trainer = short_run("ppo", "Pendulum-v1", callbacks=[seen := Recorder()]).learn(480)
    steps = [step for step in seen.steps if not step.ended]
    rows = torch.cat([torch.cat([s.obs, s.action, s.next_obs - s.obs], 1) for s in steps]).double()
    assert_close(trainer.agent.step_model.covariance, rows.T.cov(correction=0))


@pytest.mark.parametrize("algorithm", [StablePPO, StableSAC])
def test_an_sb3_zip_has_one_that_survives_loading_and_saving(algorithm, tmp_path):
    model = small(algorithm, Linkage(), **({} if algorithm is StablePPO else {"train_freq": 99}))
    model.learn(2500).save(tmp_path / "a.zip")
    type(model).load(tmp_path / "a.zip").save(tmp_path / "b.zip")
    for source in (model, tmp_path / "b.zip", torchnorm.load(tmp_path / "b.zip")):
        assert_names_the_swap(source)


@pytest.mark.parametrize("suffix", ["safetensors", "onnx", "pt2", "pt"])
def test_saving_with_an_environment_fits_one_that_exports_carry(suffix, tmp_path):
    agent = PPOAgent(Linkage.observation_space, Linkage.action_space)
    agent.obs_norm.update(random_log()["observations"])
    torchnorm.save(agent, path := tmp_path / "a.safetensors", env=Linkage, names=NAMES)
    assert agent.step_model is None
    if suffix != "safetensors":
        torchnorm.export(path, path := tmp_path / f"a.{suffix}")
    assert "hip and knee" in assert_names_the_swap(path)
    torchnorm.save(agent, tmp_path / "b.pt", env=Linkage, step_model=False)
    assert torchnorm.load(tmp_path / "b.pt").step_model is None


def test_one_in_a_module_of_your_own_is_found_also_in_its_file(tmp_path):
    module, log = torch.nn.ModuleDict({"steps": StepModel(14, 4)}), random_log(3000, seed=5)
    obs = log["observations"]
    module["steps"].update(obs[:-1], log["actions"][:-1], obs[1:], ~log["ended"][:-1])
    torchnorm.save(module, tmp_path / "a.pt")
    assert_names_the_swap(module), assert_names_the_swap(tmp_path / "a.pt")


@pytest.mark.parametrize("features", [235, 344])
def test_it_adds_at_most_a_megabyte(features, tmp_path):
    agent, model = PPOAgent(features, 12), StepModel(features, 12)
    model.update(torch.randn(9, features), torch.randn(9, 12), torch.randn(9, features))
    torchnorm.save(agent, tmp_path / "without.pt")
    agent._set_step_model(model)
    torchnorm.save(agent, tmp_path / "with.pt")
    assert (tmp_path / "with.pt").stat().st_size - (tmp_path / "without.pt").stat().st_size < 1e6
    assert_close(torchnorm.load(tmp_path / "with.pt").step_model.covariance, model.covariance)


@pytest.mark.parametrize("envs,steps", [(1, 80 * 7), (8, 200)])
def test_save_plays_longer_for_a_model_where_there_are_fewer_environments(envs, steps, tmp_path):
    agent = lively_agent(env=gym.make("Pendulum-v1"))
    torchnorm.save(agent, tmp_path / "a.pt", env=gym.make_vec("Pendulum-v1", envs))
    assert 0.95 * envs * steps < torchnorm.load(tmp_path / "a.pt").step_model.count <= envs * steps


def test_an_sb3_models_step_model_goes_on_after_a_load(tmp_path):
    model, counts = normalized(A2C)("MlpPolicy", "Pendulum-v1", n_steps=512), []
    for _ in range(2):
        model.learn(1024).save(tmp_path / "model.zip")
        counts.append(torchnorm.load(tmp_path / "model.zip").step_model.count)
        model = normalized(A2C).load(tmp_path / "model.zip", gym.make("Pendulum-v1"))
    assert counts[1] > 1.9 * counts[0] > 0
