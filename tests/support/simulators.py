"""Batched environments in each simulator's manner, whose every transition is known in advance.

An observation is (environment, episode, step). Environment i's episodes last 3 + i steps, and end
by termination if i is even and by a time-out if it is odd. The reward is the step's number.
"""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from tensordict import TensorDict

from examples.ppo_batched import Pendulums

OBSERVATIONS, ACTIONS = Box(-np.inf, np.inf, (3,)), Box(-1, 1, (1,))


class Counter(gym.Env):
    observation_space, action_space = Dict({"policy": OBSERVATIONS}), ACTIONS

    def __init__(self, index):
        self.state = np.float32([index, -1, 0])

    def reset(self, *, seed=None, options=None):
        self.state[1:] = self.state[1] + 1, 0
        return {"policy": self.state.copy()}, {}

    def step(self, action):
        self.state[2] += 1
        index, _, step = self.state.tolist()
        ended, is_odd = step == 3 + index, bool(index % 2)
        return {"policy": self.state.copy()}, step, ended and not is_odd, ended and is_odd, {}


def vector_counters(mode, num_envs=4):
    makers = [lambda i=i: Counter(i) for i in range(num_envs)]
    return gym.vector.SyncVectorEnv(makers, autoreset_mode=mode, copy=False)


class IsaacCounters(gym.Env):
    """Same-step resets, with no last observation. It reuses its tensors."""

    single_observation_space = Dict({"policy": OBSERVATIONS, "critic": Box(-np.inf, np.inf, (1,))})
    single_action_space = Box(-np.inf, np.inf, (1,))
    resets_itself, final_key = True, None

    def __init__(self, num_envs=4, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self.observation_space = gym.vector.utils.batch_space(
            self.single_observation_space, num_envs
        )
        self.state = torch.zeros(num_envs, 3, device=device)
        self.state[:, 0], self.state[:, 1] = torch.arange(num_envs, device=device), -1
        self.reward = torch.zeros(num_envs, device=device)

    def observe(self):
        return {"policy": self.state, "critic": self.state.sum(1, keepdim=True)}

    def restart(self, mask):
        self.state[:, 1] += mask
        self.state[:, 2] *= ~mask

    def reset(self, *, seed=None, options=None, env_ids=None):
        options, mask = options or {}, torch.ones_like(self.reward, dtype=torch.bool)
        if (env_ids := options.get("env_idx", env_ids)) is not None:
            mask = torch.isin(torch.arange(self.num_envs), env_ids)
        self.restart(options.get("reset_mask", mask))
        return self.observe(), {}

    def step(self, action):
        assert type(action) is type(self.state) and action.shape == (self.num_envs, 1)
        action.zero_()
        self.state[:, 2] += 1
        ended, is_odd = self.state[:, 2] >= 3 + self.state[:, 0], self.state[:, 0] % 2 == 1
        final = {key: value.clone() for key, value in self.observe().items()}
        self.reward.copy_(self.state[:, 2])
        if self.resets_itself:
            self.restart(ended)
        info = {self.final_key: final} if self.final_key else {}
        return self.observe(), self.reward, ended & ~is_odd, ended & is_odd, info


class IsaacCountersWithFinalObs(IsaacCounters):
    final_key = "final_obs"


class MjlabCounters:
    """No `gym.Env`. With `cfg.auto_reset` off it waits for `reset(env_ids=)`."""

    def __init__(self, auto_reset=True):
        self.inner = IsaacCounters()
        self.inner.resets_itself = auto_reset
        self.cfg = type("Cfg", (), {"auto_reset": auto_reset})
        for name in ("num_envs", "device", "observation_space", "step", "reset", "close"):
            setattr(self, name, getattr(self.inner, name))
        self.single_observation_space = IsaacCounters.single_observation_space
        self.single_action_space = IsaacCounters.single_action_space
        self.unwrapped, self.metadata = self, {}


class RawManiSkill(IsaacCounters):
    resets_itself, reconfiguration_freq = False, 0


class ManiSkillVector(gym.vector.VectorEnv):
    """It gives a last observation only in steps that end an episode."""

    def __init__(self, auto_reset=True):
        self._env, self.auto_reset = RawManiSkill(), auto_reset
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        for name in ("num_envs", "single_observation_space", "single_action_space", "reset"):
            setattr(self, name, getattr(self._env, name))

    unwrapped = property(lambda self: self._env)

    def step(self, action):
        obs, reward, terminated, truncated, info = self._env.step(action)
        if (ended := terminated | truncated).any() and self.auto_reset:
            info["final_observation"] = {key: value.clone() for key, value in obs.items()}
            obs, _ = self.reset(options={"env_idx": ended.nonzero().flatten()})
        return obs, reward, terminated, truncated, info


class RslRlCounters:
    num_actions, num_envs, device = 1, 4, "cpu"

    def __init__(self, inner=IsaacCountersWithFinalObs):
        self.inner = inner()
        self.inner.reset()

    episode_length_buf = property(lambda self: self.inner.state[:, 2].long())

    def get_observations(self):
        return TensorDict(self.inner.observe(), [4])

    def step(self, action):
        _, reward, terminated, truncated, info = self.inner.step(action)
        dones = (terminated | truncated).long()
        return self.get_observations(), reward, dones, {**info, "time_outs": truncated}


class SavedPendulums(Pendulums):
    """Short episodes, and a state. Its randomness is torch's global generator's."""

    LENGTH = 13

    def state_dict(self):
        return {"angle": self.angle, "speed": self.speed, "elapsed": self.elapsed}

    def load_state_dict(self, state):
        vars(self).update(state)
