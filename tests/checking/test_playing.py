"""One loop plays, so a single environment and a batch of one give the same result."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import torchnorm
from tests.support.simulators import vector_counters
from torchnorm.agents import PPOAgent

MODES = list(gym.vector.AutoresetMode)


class Steps(gym.Env):
    """Ten steps with a reward of 1. In the first episode, the third step goes wrong."""

    observation_space, action_space = gym.spaces.Box(0, 10, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, fault=None):
        self.fault, self.episodes = fault, 0

    def reset(self, *, seed=None, options=None):
        self.time, self.episodes = 0, self.episodes + 1
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert np.isfinite(action).all()
        self.time += 1
        fault = self.fault if (self.episodes, self.time) == (1, 3) else None
        obs = np.float32([math.nan if fault == "observation" else self.time])
        return obs, math.nan if fault == "reward" else 1.0, False, self.time == 10, {}


def batch_of_one(make, mode):
    return gym.vector.SyncVectorEnv([make], autoreset_mode=mode)


def agent_for(env, zero_nan=False):
    agent = PPOAgent(env.observation_space, env.action_space)
    agent.obs_norm.update(torch.arange(10.0)[:, None])
    agent.obs_norm._write_settings(zero_nan=zero_nan)
    return agent


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fault,length", [("reward", 2), ("observation", 3)])
def test_a_bad_value_cuts_an_episode_off_at_the_same_step(fault, length, mode):
    agent, results = agent_for(Steps()), []
    for env in Steps(fault), batch_of_one(lambda: Steps(fault), mode):
        with pytest.warns(RuntimeWarning, match="ended early.* 1 of 2"):
            results.append(torchnorm.evaluate(agent, env, 2))
    assert results[0].lengths == results[1].lengths == [length, 10]
    np.testing.assert_equal(results[0].returns, results[1].returns)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", MODES)
def test_a_policy_that_copes_with_a_bad_observation_plays_on(mode):
    for env in Steps("observation"), batch_of_one(lambda: Steps("observation"), mode):
        assert torchnorm.evaluate(agent_for(Steps(), zero_nan=True), env, 2).returns == [10, 10]


def test_a_real_environment_gives_the_same_return_alone_and_as_a_batch():
    agent = PPOAgent((env := gym.make("Pendulum-v1")).observation_space, env.action_space)
    agent.obs_norm.update(torch.randn(50, 3))
    batch = gym.make_vec("Pendulum-v1", 1, "sync")
    assert torchnorm.evaluate(agent, env, 1, 7) == torchnorm.evaluate(agent, batch, 1, 7)


class Remembering(nn.Module):
    """Acts with the difference between the step that it sees and its calls since a reset."""

    def __init__(self):
        super().__init__()
        self.register_buffer("time", torch.full((1,), 99.0))

    @torch.jit.export
    def reset(self):
        self.time.zero_()

    def forward(self, obs):
        action = obs - self.time
        self.time += 1
        return action


class WantsZeros(Steps):
    def step(self, action):
        assert action == 0
        return super().step(action)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("prepare", [lambda module: module, torch.jit.script])
def test_a_policys_reset_is_called_when_an_episode_starts(prepare, mode):
    policy = prepare(Remembering())
    torchnorm.evaluate(policy, WantsZeros() if mode is None else batch_of_one(WantsZeros, mode), 3)
    assert policy.time == 99  # as it was before


class WithDones:
    def __init__(self):
        self.was_reset = None

    def reset(self, dones=None):
        self.was_reset = np.ones(4, bool) if dones is None else dones.numpy()

    def __call__(self, obs):
        assert (self.was_reset == (obs["policy"][:, 2] == 0)).all()
        self.was_reset = np.zeros(4, bool)
        return np.zeros((4, 1), np.float32)


@pytest.mark.parametrize("mode", MODES)
def test_in_a_batch_reset_is_told_which_episodes_start(mode):
    assert torchnorm.evaluate(WithDones(), vector_counters(mode), 8).lengths == [3, 4, 5, 6] * 2


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("prepare", [lambda module: module, torch.jit.script])
def test_with_a_reset_that_cannot_be_told_each_environment_gets_its_own_memory(prepare):
    batch = gym.vector.SyncVectorEnv([WantsZeros, short_steps])
    assert torchnorm.evaluate(prepare(Remembering()), batch, 4).lengths == [10, 4, 10, 4]


def short_steps():
    return gym.wrappers.TimeLimit(WantsZeros(), 4)


def test_a_reset_that_would_erase_the_policy_is_undone():
    (norm := torchnorm.ObsNorm(1)).update(torch.arange(10.0)[:, None])
    with pytest.warns(UserWarning, match="That has been undone"):
        torchnorm.evaluate(norm, Steps(), 2)
    assert (norm.running_count, norm.running_mean) == (10, 4.5)
