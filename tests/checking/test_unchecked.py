"""What cannot be checked is said, and never crashes, passes, or raises an alarm."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import torchnorm
from tests.support.runs import short_run
from torchnorm import ObsNorm


@pytest.mark.parametrize("env", ["CartPole-v1", lambda: gym.make_vec("CartPole-v1", 2)])
def test_logits_of_nan_give_no_return(env):
    policy = nn.Linear(4, 2)
    nn.init.constant_(policy.bias, torch.nan)
    with pytest.warns(match="NaN"):
        assert np.isnan(torchnorm.evaluate(policy, env, 2).returns).all()


def test_a_function_may_return_a_state_beside_its_action():
    bare = torchnorm.evaluate(lambda obs: obs[:1], "Pendulum-v1", 1)
    assert torchnorm.evaluate(lambda obs: (obs[:1], None), "Pendulum-v1", 1) == bare


def test_a_log_in_which_no_feature_is_usable_still_gets_its_cause():
    constant, usual = ObsNorm(2), ObsNorm(2)
    constant.update(torch.ones(99, 2))
    usual.update(torch.randn(99, 2))
    for norm, log, cause in [
        (constant, torch.randn(50, 2), "constant_now_moves"),
        (usual, torch.full((50, 2), torch.nan), "skipped_values"),
    ]:
        report = torchnorm.diagnose(norm, log)
        assert [found.cause for found in report.findings] == [cause] and not report.passed


def test_the_critics_normalizer_is_not_taken_for_the_actors(tmp_path):
    def build():
        return nn.ModuleDict({n: nn.Sequential(ObsNorm(3), nn.Linear(3, 1)) for n in ("q", "pi")})

    module, envs = build(), gym.make_vec("Pendulum-v1", 8)
    module["pi"][0].update(torch.randn(999, 3) * torch.tensor([0.7, 0.7, 3]))
    torchnorm.save(module, tmp_path / "m.pt", env=envs, policy=module["pi"], step_model=False)
    report = torchnorm.verify(tmp_path / "m.pt", envs, into=module, policy=module["pi"])
    assert report.ok and any("spreads from its mean" in text for text in report.passed)


def test_a_file_whose_module_cannot_be_built_says_that_its_statistics_went_unchecked(tmp_path):
    module = nn.Sequential(ObsNorm(3), nn.Linear(3, 1))
    module[0].update(torch.randn(99, 3))
    torchnorm.save(module, tmp_path / "m.pt", env="Pendulum-v1")
    assert "Not checked: the statistics" in str(
        torchnorm.diagnose(tmp_path / "m.pt", torch.ones(50, 3))
    )


def test_a_log_with_actions_first_and_a_cut_off_line_needs_no_step_model(cli, tmp_path):
    agent = short_run("ppo", "Pendulum-v1").agent
    agent.obs_norm.update(
        obs := np.random.default_rng(0).normal([0, 5, 9], [0.1, 1, 0.3], (300, 3))
    )
    torchnorm.save(agent, "agent.pt")
    table = np.hstack([agent.act(obs), obs])
    np.savetxt(
        "log.csv", table, delimiter=",", header="act_0,obs_0,obs_1,obs_2", footer="1,2", comments=""
    )
    printed = cli("diagnose agent.pt log.csv --plot fit.png")
    assert "No fault found in 300" in printed.out and "Nothing to plot" in printed.err


def test_a_step_model_of_another_size_is_not_exported(tmp_path):
    with pytest.raises(ValueError, match="does not fit"):
        torchnorm.export(ObsNorm(3), tmp_path / "n.pt2", step_model=torchnorm.StepModel(4, 1))


def test_other_logits_are_found_although_they_choose_the_same_actions(tmp_path):
    torchnorm.save(policy := nn.Linear(4, 2), tmp_path / "p.pt", env="CartPole-v1")
    report = torchnorm.verify(tmp_path / "p.pt", into=policy, policy=lambda obs: 2 * policy(obs))
    assert "though its best actions agree" in report.findings[0].message


def test_a_second_replay_is_in_a_new_environment(tmp_path):
    torchnorm.save(policy := nn.Linear(3, 1), tmp_path / "p.pt", env="Pendulum-v1")
    made = []
    report = torchnorm.verify(
        tmp_path / "p.pt", lambda: made.append(1) or gym.make("Pendulum-v1", g=5.0), into=policy
    )
    assert report.findings[0].cause == "different_dynamics" and len(made) == 2
