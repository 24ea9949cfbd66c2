"""Single wrappers and vector environments: merging them, and wrapping the wrong kind."""

import gymnasium as gym
import numpy as np
import pytest

import torchnorm
from tests.support.truth import assert_same, snapshot
from torchnorm.wrappers import NormalizeObservation, NormalizeReward, find_normalizers


def wrapped(seen):
    def note(obs):
        seen.append(obs)
        return obs

    class Noting(gym.ObservationWrapper):
        observation = staticmethod(note)

    return NormalizeReward(NormalizeObservation(Noting(gym.make("Pendulum-v1")), clip=10))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_four_environments_statistics_load_into_one(is_frozen, tmp_path):
    seen = []
    envs = gym.vector.SyncVectorEnv([lambda: wrapped(seen)] * 4)
    envs.reset(seed=0)
    for _ in range(50):
        envs.step(np.ones((4, 1), np.float32))
    for norm in find_normalizers(envs).values() if is_frozen else ():
        norm.freeze()
    before = snapshot(find_normalizers(envs))
    torchnorm.save(find_normalizers(envs, merged=True), tmp_path / "norms.pt")
    assert_same(snapshot(find_normalizers(envs)), before)

    torchnorm.load(tmp_path / "norms.pt", into=find_normalizers(env := wrapped([])))
    norm, seen = env.env.obs_norm, np.array(seen, float)
    np.testing.assert_allclose(norm.running_mean, seen.mean(0), rtol=1e-4)
    np.testing.assert_allclose(norm.running_var, seen.var(0), rtol=1e-4)
    assert round(float(env.reward_norm.running_count)) == 200
    assert (norm.is_frozen, norm.clip) == (is_frozen, 10)


def test_wrappers_with_other_settings_are_not_merged():
    envs = gym.vector.SyncVectorEnv([lambda: wrapped([]), lambda: wrapped([])])
    envs.envs[1].reward_norm.gamma = 0.9
    with pytest.raises(ValueError, match="differ in a setting"):
        find_normalizers(envs, merged=True)


@pytest.mark.parametrize("wrapper", [NormalizeObservation, NormalizeReward])
def test_a_single_wrapper_on_a_vector_environment_names_the_right_one(wrapper):
    if issubclass(gym.vector.VectorEnv, gym.Env):
        pytest.skip("before gymnasium 1.0, it takes a vector environment")
    with pytest.raises(TypeError, match=f"{wrapper.__name__} from torchnorm.wrappers.vector"):
        wrapper(gym.vector.SyncVectorEnv([lambda: gym.make("Pendulum-v1")]))


def test_the_merged_copy_refuses_a_load_and_counts_shared_statistics_once():
    envs = gym.vector.SyncVectorEnv([lambda: NormalizeObservation(gym.make("Pendulum-v1"))] * 2)
    envs.envs[1].obs_rms = envs.envs[0].obs_rms
    envs.reset(seed=0)
    merged = find_normalizers(envs, merged=True)
    assert merged["obs_norm"].running_count.round().tolist() == [2] * 3
    with pytest.raises(RuntimeError, match="Load into find_normalizers"):
        merged.load_state_dict(merged.state_dict())
