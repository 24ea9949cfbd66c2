"""An agent as the README's diff leaves it: no `forward`, and a normalizer in both networks."""

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Normal

from torchnorm import ObsNorm, RewardNorm


def make_env(g=10.0):
    env = gym.wrappers.FlattenObservation(gym.make("Pendulum-v1", g=g))
    return gym.wrappers.ClipAction(gym.wrappers.RecordEpisodeStatistics(env))


def make_envs():
    return gym.vector.SyncVectorEnv([make_env] * 2)


class Agent(nn.Module):
    def __init__(self, envs, activation=nn.Tanh):
        super().__init__()
        self.obs_norm = ObsNorm(envs.single_observation_space)
        self.reward_norm = RewardNorm(gamma=0.99)
        self.critic = nn.Sequential(self.obs_norm, nn.Linear(3, 8), activation(), nn.Linear(8, 1))
        self.actor_mean = nn.Sequential(
            self.obs_norm, nn.Linear(3, 8), activation(), nn.Linear(8, 1)
        )
        self.actor_logstd = nn.Parameter(torch.zeros(1, 1))

    def distribution(self, x):
        return Normal(self.actor_mean(x), self.actor_logstd.exp())

    def get_action_and_value(self, x):
        return self.distribution(x).sample(), self.critic(x)


def used_agent():
    agent = Agent(make_envs())
    agent.obs_norm.update(torch.randn(200, 3) * torch.tensor([0.7, 0.7, 3.0]))
    agent.reward_norm.observe(torch.randn(2), False, False)
    return agent


def policy():
    agent = Agent(make_envs())
    return agent, agent.actor_mean


def policy_with_relu():
    agent = Agent(make_envs(), nn.ReLU)
    return agent, agent.actor_mean
