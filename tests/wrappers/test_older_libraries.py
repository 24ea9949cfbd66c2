"""The wrappers under gymnasium 0.29, and around environments of gym 0.26."""

import contextlib
import importlib
import re

import gymnasium
import numpy as np
import pytest

from tests.support.truth import assert_close, normalized
from torchnorm.wrappers import NormalizeObservation, NormalizeReward, find_normalizers


def test_the_wrappers_that_an_error_names_take_the_batch():
    def make():
        return gymnasium.make("CartPole-v1")

    wrapped = gymnasium.vector.AsyncVectorEnv(
        [lambda: NormalizeObservation(make())], context="fork"
    )
    with contextlib.closing(wrapped), pytest.raises(ValueError, match="workers") as refusal:
        find_normalizers(wrapped)
    advised = importlib.import_module(re.search(r"torchnorm[\w.]*", str(refusal.value))[0])
    envs = gymnasium.vector.SyncVectorEnv([make] * 3)
    envs = advised.NormalizeReward(advised.NormalizeObservation(envs))
    envs.reset(seed=0)
    obs, reward, *_ = envs.step(np.zeros(3, int))
    assert obs.shape == (3, 4) and reward.shape == (3,)
    assert find_normalizers(envs)["obs_norm"].running_count.round().tolist() == [6] * 4


@pytest.fixture
def gym():
    return pytest.importorskip("gym", minversion="0.26")


def old_env(gym, is_dict=False):
    class Walk(gym.Env):
        box = gym.spaces.Box(-99, 99, (2,))
        observation_space = gym.spaces.Dict(x=box) if is_dict else box
        action_space = gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return self.step(0)[0], {}

        def step(self, action):
            x = self.np_random.normal(5, 2, 2).astype(np.float32)
            return {"x": x} if is_dict else x, 1.0, False, False, {}

    return Walk()


@pytest.mark.parametrize("is_dict", [False, True])
def test_gyms_vector_environment_takes_wrapped_environments(gym, is_dict):
    def make():
        return NormalizeReward(NormalizeObservation(old_env(gym, is_dict)))

    envs = gym.vector.SyncVectorEnv([make] * 2)
    envs.reset(seed=0)
    assert envs.observation_space.contains(envs.step([0, 1])[0])
    assert find_normalizers(envs, merged=True)["reward_norm"].running_count.round() == 2


def test_the_plain_wrapper_takes_gyms_batch(gym):
    raw, envs = (gym.vector.SyncVectorEnv([lambda: old_env(gym)] * 50) for _ in range(2))
    envs, first = NormalizeObservation(envs), raw.reset(seed=0)[0]
    assert_close(envs.reset(seed=0)[0], normalized(first, first), 1e-4)
    assert envs.single_observation_space == gym.spaces.Box(-np.inf, np.inf, (2,))


def test_an_older_gym_is_refused(gym, monkeypatch):
    monkeypatch.setattr(gym, "__version__", "0.21.0")
    with pytest.raises(TypeError, match=r"gym 0\.26, but this is gym 0\.21"):
        NormalizeObservation(old_env(gym))
