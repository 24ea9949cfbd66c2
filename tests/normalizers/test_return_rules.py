"""`clear="before"` with the older features, and what a load says about a rule that it replaces."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.support.truth import assert_close, assert_same, check_reward_steps, snapshot
from torchnorm import RewardNorm
from torchnorm.agents import PPOAgent
from torchnorm.wrappers import NormalizeReward

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*kept .* NaN")


def loaded(norm):
    fresh = RewardNorm()
    fresh.load_state_dict(norm.state_dict())
    return fresh


@pytest.mark.parametrize("carry", [loaded, copy.deepcopy, lambda n: pickle.loads(pickle.dumps(n))])
def test_the_rule_is_saved_and_survives_other_settings(carry):
    norm = carry(RewardNorm(0.0, clear="before"))
    norm.gamma, norm.clip = 0.9, 10
    norm.freeze().unfreeze().reset()
    assert (norm.gamma, norm.clear, norm.settings.shape) == (0.9, "before", (14,))
    check_reward_steps(norm, 5, 6, clear="before")


def test_a_trajectory_gives_what_its_steps_give():
    rewards, ends = torch.randn(40, 3), torch.rand(2, 40, 3) < 0.15
    stepped, recorded = RewardNorm(0.9, clear="before"), RewardNorm(0.9, clear="before")
    for step in zip(rewards, *ends, strict=True):
        stepped.update(*step)
    recorded.update_from_trajectory(rewards, *ends)
    assert_close(recorded.running_var, stepped.running_var, 1e-12)
    assert_close(recorded.running_peak, stepped.running_peak, 1e-12)


def test_one_compiled_step_follows_the_rule_of_a_load():
    torch.compiler.reset()
    norm, eager = RewardNorm(num_envs=4), RewardNorm(0.5, clear="before", num_envs=4)
    step = torch.compile(norm.observe, fullgraph=True, backend="aot_eager")
    step(torch.ones(4), torch.zeros(4, dtype=torch.bool))
    norm.load_state_dict(eager.state_dict())
    for reward, done in zip(torch.randn(9, 4), torch.rand(9, 4) < 0.4, strict=True):
        assert_same(step(reward, done), eager.observe(reward, done))


def test_a_wrapper_takes_the_rule_of_its_normalizer():
    env = gym.wrappers.TransformReward(gym.make("Pendulum-v1", max_episode_steps=2), lambda _: 1.0)
    env, returns = NormalizeReward(env, norm=RewardNorm(0.5, clear="before")), []
    for _ in range(2):
        env.reset()
        for _ in range(2):
            env.step(np.zeros(1, np.float32))
            returns.append(env.discounted_reward.item())
    assert returns == [1, 1, 1.5, 1]


def test_an_unknown_rule_is_refused():
    with pytest.raises(ValueError, match="clear must be one of after, before"):
        RewardNorm(clear="never")


def with_gamma_set():
    norm = RewardNorm()
    norm.gamma = 0.99
    return norm


@pytest.mark.parametrize(
    "make,message",
    [
        (lambda: RewardNorm(0.99), "gamma=0.99, but now has 0.9,"),
        (with_gamma_set, "gamma=0.99, but now has 0.9,"),
        (lambda: RewardNorm(clear="before"), "clear='before', but now has 'after'"),
    ],
)
def test_a_load_says_once_that_it_replaces_what_the_user_chose(make, message):
    norm, state = make(), RewardNorm(0.9).state_dict()
    with pytest.warns(UserWarning, match=message):
        norm.load_state_dict(state)
    norm.load_state_dict(state)
    assert_same(snapshot(norm), dict(state))


def test_a_load_is_quiet_about_a_default_and_about_the_same_gamma():
    RewardNorm(0.9).load_state_dict({k: v.float() for k, v in RewardNorm(0.9).state_dict().items()})
    agent = PPOAgent(3, gym.spaces.Discrete(2))
    agent.load_state_dict(PPOAgent(3, gym.spaces.Discrete(2), gamma=0.9).state_dict())
    assert agent.reward_norm.gamma == 0.9


class TwoSteps(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, "f"), 1.0, self.steps == 2, False, {}


@pytest.mark.skipif(gym.__version__ < "1", reason="gymnasium 0.29 has no such step")
def test_a_trainer_carries_the_return_past_a_step_that_only_resets():
    from torchnorm.training import PPO

    agent = PPOAgent(TwoSteps.observation_space, TwoSteps.action_space)
    agent.reward_norm, envs = RewardNorm(0.5, clear="before"), gym.vector.SyncVectorEnv([TwoSteps])
    PPO(env_fn=lambda: envs, agent=agent, gamma=0.5, progress=False, device="cpu").learn(6)
    assert_close(agent.reward_norm.running_mean, np.mean([1, 1, 1.5, 1]))
