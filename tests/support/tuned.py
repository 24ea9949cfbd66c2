"""Modules and data for the tests of `remap` and `keeping_outputs`."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import nn

from tests.support.processes import ROOT
from tests.support.runs import TRAINERS
from torchnorm import ObsNorm, StepModel
from torchnorm.agents import PPOAgent

DATA, ZOO = ROOT / "tests" / "data", ROOT.parent / "shared" / "zoo"


ACTIONS = Box(-1, 1, (2,))


def box(*shape):
    return Box(-np.inf, np.inf, shape)


def rows(size, count=64):
    return torch.randn(count, size) * torch.arange(1, size + 1) + 5


def all_outputs(agent, obs):
    if isinstance(agent, PPOAgent):
        return torch.cat([agent(obs), agent.value(obs)[:, None]], 1)
    values = agent.critic(agent._network_inputs(obs)[1], torch.full_like(agent(obs), 0.3))
    return torch.cat([agent(obs), values], 1)


def with_data(agent, obs):
    agent.obs_norm.update(obs)
    nn.init.normal_(agent.actor.layers[-1].weight, std=0.15)
    return agent


class Script(nn.Module):
    """As in CleanRL: one normalizer in two sequences, and no forward."""

    def __init__(self, size):
        super().__init__()
        self.norm, self.steps = ObsNorm(size), StepModel(size, 2)
        self.actor = nn.Sequential(self.norm, nn.Linear(size, 3), nn.Tanh(), nn.Linear(3, 2))
        self.critic = nn.Sequential(self.norm, nn.Flatten(), nn.Sequential(nn.Linear(size, 1)))


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.second = ObsNorm(3), nn.Linear(3, 3), nn.Linear(3, 1)
        self.q = nn.Linear(6, 1)
        self.norm.update(rows(3))

    def forward(self, x):
        y = self.norm(x)
        action = self.second(self.first(y).tanh())
        return self.q(torch.cat([action, action, y, action], 1))


def cloned(kind):
    agent = TRAINERS[kind].ALGORITHM.AGENT(
        box(3), gym.make("Pendulum-v1").action_space, hidden_sizes=(16, 16)
    )
    agent.obs_norm.update(x := torch.randn(64, 3))
    optimizer = torch.optim.Adam(agent.actor.parameters(), 1e-2)
    for _ in range(5):
        optimizer.zero_grad()
        (agent(x) - 1).square().mean().backward()
        optimizer.step()
    return agent
