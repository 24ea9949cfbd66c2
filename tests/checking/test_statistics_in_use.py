"""A policy gets the statistics that it was trained with, once and unrounded, or is refused."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import torchnorm
from tests.support.sb3_models import Drift
from tests.support.truth import assert_close
from torchnorm import ObsNorm
from torchnorm.wrappers import NormalizeObservation, NormalizeReward


class Apart(nn.Module):
    """The normalizer is beside the networks, as a wrapper with `norm=` needs it."""

    def __init__(self, name="obs_norm"):
        super().__init__()
        self.add_module(name, norm := ObsNorm(3))
        self.actor = nn.Linear(3, 1)
        norm.update(torch.randn(99, 3) + torch.tensor([100, 0, -5]))

    def act(self, obs):
        return self.actor(self.obs_norm(obs))

    def by_hand(self, obs):
        mean, var = self.obs_norm.running_mean, self.obs_norm.running_var
        return self.actor(((obs - mean) / var.sqrt()).float())


TOOLS = {
    "evaluate": lambda m, part, path: torchnorm.evaluate(m, Drift, 1, policy=part),
    "save": lambda m, part, path: torchnorm.save(m, path, env=Drift, policy=part, step_model=False),
    "export": lambda m, part, path: torchnorm.export(m, path, 3, policy=part),
    "fuse": lambda m, part, path: torchnorm.fuse(m, policy=part),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_a_part_that_never_calls_the_normalizer_is_refused(tool, tmp_path):
    module = Apart()
    with pytest.raises((ValueError, TypeError), match=r"never calls.*'obs_norm'"):
        TOOLS[tool](module, module.actor, tmp_path / "a.pt")
    assert not list(tmp_path.iterdir())
    TOOLS[tool](module, module.act, tmp_path / "a.pt")


@pytest.mark.parametrize("tool", TOOLS)
def test_a_critics_own_normalizer_is_not_asked_of_the_actor(tool, tmp_path):
    module = Apart("critic_norm")
    TOOLS[tool](module, module.actor, tmp_path / "a.pt")
    assert module.critic_norm.running_count[0] == 99


def test_statistics_that_are_applied_by_hand_or_by_the_kernel_count():
    module = Apart()
    expected, before = torchnorm.evaluate(module.act, Drift, 1).returns, copy.deepcopy(module)
    for part in module.by_hand, torchnorm.fuse(module, policy=module.act):
        assert_close(torchnorm.evaluate(module, Drift, 1, policy=part).returns, expected, 1e-2)
    assert torch.equal(module.obs_norm.running_mean, before.obs_norm.running_mean)


def wrapped(module):
    return NormalizeReward(NormalizeObservation(Drift(), norm=module.obs_norm))


def test_a_wrapper_that_holds_the_modules_normalizer_is_played_saved_and_verified(tmp_path):
    module, path = Apart(), tmp_path / "a.pt"
    played = torchnorm.evaluate(module, wrapped(module), 2, policy=module.actor)
    assert_close(played.returns, torchnorm.evaluate(module.act, Drift, 2).returns, 1e-3)
    torchnorm.save(module, path, env=wrapped(module), policy=module.actor, step_model=False)
    assert module.obs_norm.running_count[0] == 99

    other = Apart()
    report = torchnorm.verify(path, wrapped(other), into=other, policy=other.actor)
    assert (report.ok, len(report.passed), report.unchecked) == (True, 2, ())
    with pytest.raises(ValueError, match="saved behind a wrapper"):
        torchnorm.verify(path, Drift, into=other, policy=other.actor)


@pytest.mark.filterwarnings("ignore:.*twice")
def test_a_normalizer_that_the_wrapper_and_the_policy_both_apply_is_refused():
    module = Apart()
    with pytest.raises(ValueError, match="calls it too"):
        torchnorm.evaluate(module, wrapped(module), 1, policy=module.act)
    with pytest.raises(ValueError, match=r"give the wrapper the policy's ObsNorm"):
        torchnorm.evaluate(module, wrapped(Apart()), 1, policy=module.actor)


@pytest.mark.parametrize("wrapper", [NormalizeObservation, gym.wrappers.NormalizeObservation])
def test_a_new_wrapper_is_no_stand_in_for_the_one_of_training(wrapper):
    with pytest.raises(ValueError, match="has seen no data"):
        torchnorm.evaluate(nn.Linear(3, 1), lambda: wrapper(Drift()), 1)


def without_statistics():
    policy = nn.Sequential(ObsNorm(3), nn.Linear(3, 1))
    policy.load_state_dict(policy[1].state_dict(prefix="1."), strict=False)
    return policy.eval()


USES = {
    "call": lambda policy, x: policy(x),
    "copy": lambda policy, x: copy.deepcopy(policy)(x),
    "observe": lambda policy, x: policy[0].observe(x),
    "frozen": lambda policy, x: policy[0].train().freeze().observe(x),
    "fuse": lambda policy, x: torchnorm.fuse(policy)(x),
    "compile": lambda policy, x: torch.compile(policy, fullgraph=True, backend="aot_eager")(x),
    "evaluate": lambda policy, x: torchnorm.evaluate(policy, Drift, 1),
}


@pytest.mark.filterwarnings("ignore:.*no data")
@pytest.mark.parametrize("use", USES)
def test_a_normalizer_that_a_load_passed_over_works_only_once_it_has_learned(use):
    with pytest.raises((RuntimeError, TypeError), match="strict=False"):
        USES[use](without_statistics(), torch.randn(2, 3))
    (policy := without_statistics())[0].update(torch.randn(9, 3))
    assert USES[use](policy, torch.randn(2, 3)) is not None


def test_an_agent_that_a_load_left_without_statistics_does_not_act():
    agent = torchnorm.agents.PPOAgent(3, 1).eval()
    agent.act(np.zeros(3))
    agent.load_state_dict(dict(agent.named_parameters()), strict=False)
    with pytest.raises(RuntimeError, match="strict=False"):
        agent.act(np.zeros(3))
    agent.obs_norm.reset()
    assert agent.act(np.zeros(3)).shape == (1,)


class Northing(gym.Env):
    observation_space = gym.spaces.Box(5.4e6 - 0.1, 5.4e6 + 0.1, (2,), np.float64)
    action_space = gym.spaces.Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen, self.taken = [], []
        return self.look(), {}

    def look(self):
        self.seen.append(self.np_random.uniform(5.4e6 - 0.1, 5.4e6 + 0.1, 2))
        return self.seen[-1]

    def step(self, action):
        self.taken.append(action)
        return self.look(), 0.0, False, len(self.taken) == 20, {}


class CastsAfterwards(nn.Sequential):
    def forward(self, obs):
        return self[1](self[0](obs.flatten(1)).float())


@pytest.mark.parametrize("kind", [nn.Sequential, CastsAfterwards])
def test_float64_observations_are_normalized_before_they_are_rounded(kind):
    policy, env = kind(ObsNorm(2), nn.Linear(2, 1)), Northing()
    policy[0].update(np.random.default_rng(0).uniform(5.4e6 - 0.1, 5.4e6 + 0.1, (99, 2)))
    torchnorm.evaluate(policy, env, 1)
    assert_close(np.stack(env.taken), policy[1](policy[0](np.stack(env.seen[:-1]))))
