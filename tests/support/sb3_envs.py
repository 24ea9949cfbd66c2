"""Environments whose raw values are far from what a network wants, and small SB3 models."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from sb3_contrib import TQC, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env

from torchnorm.adapters.sb3 import normalized

OFF_POLICY = {"learning_starts": 16, "batch_size": 16, "buffer_size": 500, "train_freq": 4}
SETTINGS = {
    PPO: {"n_steps": 16, "batch_size": 16, "n_epochs": 1},
    A2C: {"n_steps": 8},
    RecurrentPPO: {"n_steps": 16, "batch_size": 16, "n_epochs": 1},
    SAC: OFF_POLICY,
    TQC: OFF_POLICY,
    TD3: OFF_POLICY,
    DDPG: OFF_POLICY,
    DQN: {**OFF_POLICY, "target_update_interval": 8},
}


class Far(gym.Env):
    """Keeps all that it hands out in `seen` and `rewards`. Episodes end either way."""

    observation_space = Box(-np.inf, np.inf, (3,))

    def __init__(self, discrete=False):
        self.action_space = Discrete(5) if discrete else Box(-1, 1, (2,))
        self.seen, self.rewards, self.ends = [], [], []

    def draw(self):
        return self.np_random.normal([500, -40, 0], [3, 0.5, 80]).astype(np.float32)

    def look(self):
        self.seen.append(self.draw())
        return self.seen[-1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.ends and self.ends[-1] and self.steps:
            self.seen.pop()  # an episode's last observation is never acted on
        self.steps = 0
        return self.look(), {}

    def step(self, action):
        self.steps += 1
        terminated, truncated = bool(self.np_random.random() < 0.05), self.steps == 10
        self.rewards.append(float(np.float32(200 + 50 * np.sum(action))))
        self.ends.append(terminated or truncated)
        return self.look(), self.rewards[-1], terminated, truncated, {}


class Pixels(Far):
    observation_space = Box(0, 255, (36, 36, 3), np.uint8)

    def draw(self):
        return self.np_random.integers(0, 256, (36, 36, 3), np.uint8)


class Depth(Far):
    observation_space = Box(0, np.inf, (1, 36, 36))

    def draw(self):
        return self.np_random.uniform(100, 200, (1, 36, 36)).astype(np.float32)


class Mixed(Far):
    observation_space = Dict(
        image=Pixels.observation_space, mode=Discrete(3), state=Far.observation_space
    )

    def draw(self):
        return {"image": Pixels.draw(self), "mode": self.steps % 3, "state": Far.draw(self)}


class Goals(Far):
    observation_space = Dict(
        dict.fromkeys(("achieved_goal", "desired_goal", "observation"), Far.observation_space)
    )

    def draw(self):
        return {key: Far.draw(self) for key in self.observation_space}

    def compute_reward(self, achieved, desired, info):
        assert (achieved[..., 0] > 400).all() and (desired[..., 0] > 400).all(), "not raw"
        return np.full(len(achieved), -30.0)


def make_env(algorithm=None, kind=Far, envs=2, **options):
    return make_vec_env(lambda: kind(discrete=algorithm is DQN), envs, seed=0, **options)


def make_model(algorithm, env=None, policy=None, stock=False, policy_kwargs=None, **options):
    is_recurrent = algorithm is RecurrentPPO
    policy = policy or ("MlpLstmPolicy" if is_recurrent else "MlpPolicy")
    small = {"net_arch": [16], **({"lstm_hidden_size": 8} if is_recurrent else {})}
    return (algorithm if stock else normalized(algorithm))(
        policy,
        make_env(algorithm) if env is None else env,
        policy_kwargs={**small, **(policy_kwargs or {})},
        seed=0,
        device="cpu",
        **{**SETTINGS[algorithm], **options},
    )


def raw_batch(model):
    """Fresh observations, one for each of the model's environments."""
    return model.get_env().reset()
