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


class Drift(gym.Env):
    """Three features in their own ranges, pushed by the action. `fault` changes what is shown."""

    def __init__(self, as_dict=False, fault=lambda x: x):
        box = gym.spaces.Box(-np.inf, np.inf, (3,))
        self.observation_space = (
            gym.spaces.Dict(state=box, clock=gym.spaces.Box(0, 20, (1,))) if as_dict else box
        )
        self.action_space, self.fault = gym.spaces.Box(-1, 1, (1,)), fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self.np_random.normal([100, 0, -5], 1), 0
        return self.look(), {}

    def look(self):
        shown = self.fault(self.state.astype(np.float32))
        is_dict = isinstance(self.observation_space, gym.spaces.Dict)
        return {"state": shown, "clock": np.float32([self.time])} if is_dict else shown

    def step(self, action):
        self.state, self.time = self.state + self.np_random.normal(action[0], 1, 3), self.time + 1
        return self.look(), float(self.state[1]), False, self.time == 20, {}


def small(algorithm, env, **options):
    """A normalized model that trains in no time."""
    from torchnorm.adapters.sb3 import normalized  # one test imports this file without torchnorm

    name, has_keys = algorithm.__name__, isinstance(env.observation_space, gym.spaces.Dict)
    policy = (
        "MlpLstmPolicy" if "Recurrent" in name else "MultiInputPolicy" if has_keys else "MlpPolicy"
    )
    quick = (
        {"n_steps": 32, "n_epochs": 1}
        if "PPO" in name
        else {"learning_starts": 10, "buffer_size": 99, "train_freq": 4}
    )
    kwargs = {"batch_size": 16, "policy_kwargs": {"net_arch": [8]}, "device": "cpu"}
    return normalized(algorithm)(policy, env, **{**kwargs, **quick, **options})
