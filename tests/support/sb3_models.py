"""SB3 models on any space."""

import copy
import functools
from unittest import mock

import gymnasium as gym
import numpy as np
import torch


class Playback(gym.Env):
    """Seeded samples of a space as observations, in episodes of five steps."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = action_space or gym.spaces.Box(np.float32([0, -3]), np.float32([1, 5]))
        self.source = copy.deepcopy(observation_space)  # VecNormalize edits the public one
        self.source.seed(0)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.source.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.source.sample(), float(np.sum(action)), False, self.steps == 5, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1)


def save_in_old_format(model, path):
    """As torch wrote before 1.6."""
    old_save = functools.partial(torch.save, _use_new_zipfile_serialization=False)
    with mock.patch("torch.save", old_save):
        model.save(path)
