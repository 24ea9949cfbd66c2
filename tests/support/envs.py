"""Small environments of the kinds that users bring."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete


class Camera(gym.Env):
    """An image, a velocity and a mode. With `backwards`, the keys come in the opposite order."""

    def __init__(self, backwards=False):
        self.order = -1 if backwards else 1
        spaces = [
            ("image", Box(0, 255, (3, 12, 12), np.uint8)),
            ("mode", Discrete(3, start=1)),
            ("velocity", Box(-np.inf, np.inf, (2,), np.float32)),
        ]
        self.observation_space = Dict(spaces[:: self.order])
        self.action_space = Box(np.float32([0, -3]), np.float32([1, 5]))

    def look(self):
        entries = [
            ("image", self.np_random.integers(0, 256, (3, 12, 12), np.uint8)),
            ("mode", self.np_random.integers(1, 4)),
            ("velocity", self.np_random.normal([1e4, 0], [30, 0.1]).astype(np.float32)),
        ]
        return dict(entries[:: self.order])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        ended = bool(self.np_random.random() < 0.05)
        return self.look(), -float(np.abs(action - 0.5).sum()), ended, self.steps >= 15, {}


def wrapped_camera(backwards=False):
    return gym.wrappers.TransformReward(Camera(backwards), lambda reward: 2 * reward)


class Glitch(gym.Wrapper):
    """Gives `value` in the observation and as the reward at one step."""

    def __init__(self, env, step, value=np.nan):
        super().__init__(env)
        self.countdown, self.value = step, value

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.countdown -= 1
        if self.countdown == 0:
            obs, reward = obs.copy(), self.value
            obs[0] = self.value
        return obs, reward, *rest


class TensorSimulator(gym.Env):
    """Batched device tensors and same-step resets, in the manner of Isaac Lab and ManiSkill."""

    def __init__(self, num_envs=5, device="cpu"):
        self.num_envs, self.device = num_envs, device
        groups = {"policy": Box(-np.inf, np.inf, (3,)), "critic": Box(-np.inf, np.inf, (4,))}
        self.single_observation_space = Dict(groups)
        self.observation_space = gym.vector.utils.batch_space(Dict(groups), num_envs)
        self.action_space = Box(-1, 1, (num_envs, 1))
        self.log = []

    def look(self):
        sizes = {"policy": 3, "critic": 4}
        return {k: torch.randn(self.num_envs, n, device=self.device) + 7 for k, n in sizes.items()}

    def reset(self, *, seed=None, options=None):
        self.log.append({"obs": self.look()})
        return self.log[-1]["obs"], {}

    def step(self, action):
        obs, reward = self.look(), torch.randn(self.num_envs, device=self.device)
        terminated, truncated = reward > 1, reward < -1
        info = {"final_observation": self.look(), "_final_observation": terminated | truncated}
        self.log.append({"obs": obs, "reward": reward, **info})
        return obs, reward, terminated, truncated, info
