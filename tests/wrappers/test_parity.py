"""The wrappers against the installed gymnasium, and the modules against SB3."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from tests.support.truth import assert_close
from torchnorm import ObsNorm, RewardNorm, wrappers

ENVS = ["Pendulum-v1", "CartPole-v1", "Hopper-v5"]


def make(env_id):
    return gym.make(env_id, max_episode_steps=25)


def assert_same_statistics(ours, theirs, rtol):
    np.testing.assert_allclose(ours.mean, theirs.mean, rtol=rtol, atol=rtol * 1e-1)
    np.testing.assert_allclose(ours.var, theirs.var, rtol=rtol)
    assert ours.count == pytest.approx(theirs.count, rel=1e-12)


def run_both(ours, theirs, single):
    ours.action_space.seed(0)
    assert ours.observation_space == theirs.observation_space
    assert_close(ours.reset(seed=0)[0], theirs.reset(seed=0)[0], 1e-4)
    endings = np.zeros(2)
    for step in range(2000):
        for env in (ours, ours.env, theirs, theirs.env):
            env.update_running_mean = not 900 < step < 1000
        action = ours.action_space.sample()
        mine, reference = ours.step(action), theirs.step(action)
        for i in (0, 1):
            assert_close(mine[i], reference[i], 1e-4)
            assert (type(mine[i]), mine[i].dtype) == (type(reference[i]), reference[i].dtype)
        endings += np.sum(mine[2]), np.sum(mine[3])
        if single and (mine[2] or mine[3]):
            assert_close(ours.reset()[0], theirs.reset()[0], 1e-4)
    assert endings[1] and (endings[0] or "Pendulum" in ours.unwrapped.spec.id)


@pytest.mark.parametrize("env_id", ENVS)
def test_single_wrappers_match_gymnasium(env_id):
    ours, theirs = (
        w.NormalizeReward(w.NormalizeObservation(make(env_id))) for w in (wrappers, gym.wrappers)
    )
    run_both(ours, theirs, single=True)
    assert_same_statistics(ours.return_rms, theirs.return_rms, 1e-6)
    assert_close(ours.discounted_reward, theirs.discounted_reward, 1e-9)
    exact = theirs.env.obs_rms.mean.dtype == np.float64
    assert_same_statistics(ours.env.obs_rms, theirs.env.obs_rms, 1e-6 if exact else 1e-4)


def vector_env(env_id, mode):
    arguments = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 25}
    return gym.make_vec(env_id, 3, "sync", **arguments)


@pytest.mark.parametrize("env_id", ENVS)
def test_vector_wrappers_match_gymnasium(env_id):
    ours, theirs = (
        w.NormalizeReward(w.NormalizeObservation(vector_env(env_id, AutoresetMode.NEXT_STEP)))
        for w in (wrappers.vector, gym.wrappers.vector)
    )
    run_both(ours, theirs, single=False)
    assert_same_statistics(ours.return_rms, theirs.return_rms, 1e-5)  # its returns are float32
    exact = theirs.env.obs_rms.mean.dtype == np.float64
    assert_same_statistics(ours.env.obs_rms, theirs.env.obs_rms, 1e-6 if exact else 1e-4)


def test_same_step_rewards_match_gymnasium():
    ours, theirs = (
        w.NormalizeReward(gym.vector.VectorWrapper(vector_env("CartPole-v1", "SameStep")))
        for w in (wrappers.vector, gym.wrappers.vector)
    )
    run_both(ours, theirs, single=False)
    assert_same_statistics(ours.return_rms, theirs.return_rms, 1e-5)


@pytest.mark.parametrize("env_id", ENVS)
def test_modules_match_vec_normalize_apart_from_its_starting_count(env_id):
    theirs = VecNormalize(DummyVecEnv([lambda: make(env_id)] * 3))
    theirs.obs_rms.count = theirs.ret_rms.count = 0
    obs_norm, reward_norm = ObsNorm(theirs.observation_space), RewardNorm()
    theirs.seed(0), theirs.action_space.seed(0)
    assert_close(theirs.reset(), obs_norm.observe(theirs.get_original_obs()), 1e-4)
    for _ in range(2000):
        obs, reward, done, _ = theirs.step(np.stack([theirs.action_space.sample() for _ in "abc"]))
        assert_close(obs_norm.observe(theirs.get_original_obs()), obs, 1e-4)
        assert_close(reward_norm.observe(theirs.get_original_reward(), done), reward, 1e-4)
    np.testing.assert_allclose(obs_norm.running_var, theirs.obs_rms.var, rtol=1e-6)
    np.testing.assert_allclose(reward_norm.running_var, theirs.ret_rms.var, rtol=1e-6)
