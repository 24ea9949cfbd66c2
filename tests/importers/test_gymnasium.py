import contextlib
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from tianshou.env import DummyVectorEnv, VectorEnvNormObs

from tests.support.truth import assert_close, two_pass
from torchnorm import ObsNorm, RewardNorm
from torchnorm.importers import from_gymnasium, to_gymnasium


def wrapped(epsilon=1e-3):
    env = gym.make("Pendulum-v1")
    env = gym.wrappers.NormalizeObservation(env, epsilon=epsilon)
    return gym.wrappers.NormalizeReward(env, gamma=0.9)


def play(env):
    env.action_space.seed(0)
    return [env.reset(seed=0)[0], *(env.step(env.action_space.sample())[0] for _ in range(50))]


@pytest.mark.parametrize("from_file", [False, True])
def test_one_environment_gives_gymnasiums_outputs(from_file, tmp_path):
    env, x = wrapped(), np.random.default_rng(0).normal(size=(9, 3))
    play(env)
    env.env.obs_rms.var[0] = 1e-9  # nearly constant, so the formula matters
    (tmp_path / "file").write_bytes(pickle.dumps(env))
    imported = from_gymnasium(tmp_path / "file" if from_file else env)
    env.env.update_running_mean = False
    assert_close(imported.obs_norm(x), env.env.observation(x))
    assert_close(imported.reward_norm(1.0), 1 / np.sqrt(env.return_rms.var + 1e-8))
    assert imported.reward_norm.gamma == 0.9


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_wrappers_of_all_sub_environments_are_pooled(kind):
    envs = kind([wrapped] * 3)
    play(envs)
    norm = from_gymnasium(envs).obs_norm
    envs.close()
    mean, var, count = two_pass(np.concatenate(play(gym.make_vec("Pendulum-v1", 3))))
    assert_close(norm.running_mean, mean, 1e-4)
    assert_close(norm.running_var, var, 1e-4)
    assert_close(norm.running_count, count + 3e-4)
    assert_close(
        norm._sync_history.statistics()["running_count"], count + 3e-4
    )  # syncs count it once


def test_bare_statistics_of_gymnasium(tmp_path):
    rms = gym.wrappers.utils.RunningMeanStd(shape=(1,))
    rms.var[:] = 0
    (tmp_path / "file").write_bytes(pickle.dumps(rms))
    assert_close(from_gymnasium(tmp_path / "file").obs_norm([0.01]), [100], 1e-4)
    torch.save({"model": torch.nn.Linear(1, 1).state_dict(), "obs_rms": rms}, tmp_path / "file")
    assert_close(from_gymnasium(tmp_path / "file").obs_norm([0.01]), [100], 1e-4)


@pytest.mark.parametrize("stored", ["live", "pickle", "checkpoint"])
def test_tianshous_statistics_give_its_outputs(stored, tmp_path):
    envs = VectorEnvNormObs(DummyVectorEnv([lambda: gym.make("Pendulum-v1")] * 3))
    envs.seed(0)
    envs.reset()
    for _ in range(20):
        envs.step(np.ones((3, 1), np.float32))
    rms, path = envs.get_obs_rms(), tmp_path / "file"
    rms.var[0] = 1e-8  # nearly constant, so its epsilon matters
    if stored == "pickle":
        path.write_bytes(pickle.dumps(rms))
    elif stored == "checkpoint":  # as its MuJoCo examples save one
        torch.save({"model": torch.nn.Linear(1, 1).state_dict(), "obs_rms": rms}, path)
    x = rms.mean + np.random.default_rng(0).normal(0, [1e-3, 1, 50], (99, 3))
    assert abs(rms.norm(x)).max() == 10
    assert_close(from_gymnasium(rms if stored == "live" else path).obs_norm(x), rms.norm(x))


def test_an_infinite_clip_is_no_clip():
    imported = from_gymnasium(wrapped(), clip=np.inf)
    assert imported.obs_norm.clip is imported.reward_norm.clip is None


def test_nothing_is_guessed_silently():
    with pytest.warns(UserWarning, match="clip=10"):
        from_gymnasium(gym.wrappers.TransformReward(wrapped(), np.sign))
    envs = gym.vector.AsyncVectorEnv([lambda: gym.wrappers.TransformReward(wrapped(), np.sign)])
    with contextlib.closing(envs), pytest.warns(UserWarning, match="clip=10"):
        from_gymnasium(envs)
    with pytest.raises(ValueError, match="differ in"):
        from_gymnasium([wrapped(), wrapped(epsilon=1)])
    with pytest.raises(ValueError, match="holds no obs_rms"):
        from_gymnasium(gym.make("Pendulum-v1"))


def test_the_way_back():
    env, obs_norm, reward_norm = wrapped(), ObsNorm(3, clip=None), RewardNorm(0.5, clip=None)
    obs_norm.update(x := np.random.default_rng(0).normal(4, 2, (9, 3)))
    reward_norm.update([1.0, 5.0], False)
    to_gymnasium(env, obs_norm, reward_norm)
    assert_close(env.env.observation(x[0] + 1), obs_norm.observe(x[0] + 1))
    assert (env.return_rms.var, env.gamma) == (4, 0.5)
    to_gymnasium(envs := gym.vector.SyncVectorEnv([wrapped] * 4), obs_norm)
    assert from_gymnasium(envs).obs_norm.running_count[0] == 10


def test_a_dict_may_hold_the_settings_beside_the_statistics():
    rms = gym.wrappers.utils.RunningMeanStd()
    rms.update(np.arange(5.0))
    assert from_gymnasium({"return_rms": rms, "gamma": 0.9}).reward_norm.gamma == 0.9
