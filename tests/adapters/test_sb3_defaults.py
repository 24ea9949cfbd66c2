"""SB3 models keep their statistics, their precision and their files with default settings."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecNormalize

import torchnorm
from tests.support.sb3_models import Drift, small
from tests.support.truth import assert_close
from torchnorm import CheckpointError, importers
from torchnorm.adapters.sb3 import normalized, to_stock
from torchnorm.wrappers import NormalizeObservation


class Team:
    """As SuperSuit's inner batch, it has none of a `VecEnv`'s ways to its attributes."""

    num_envs, render_mode = 4, None
    observation_space, action_space = gym.spaces.Box(-9, 9, (3,)), gym.spaces.Box(-1, 1, (2,))

    def look(self):
        return np.random.default_rng().normal(3, 1, (4, 3)).astype(np.float32)


class Bridge(VecEnvWrapper):
    def __init__(self):  # without SB3's own
        self.venv, self.reset_infos = Team(), []
        vars(self).update({k: v for k, v in vars(Team).items() if k[0] != "_" and k != "look"})

    def reset(self):
        return self.venv.look()

    def step_async(self, actions):
        pass

    def step_wait(self):
        return self.reset(), np.ones(4, "f"), np.uint8([1, 0, 0, 0]), [{} for _ in range(4)]


@pytest.mark.filterwarnings("ignore:.*render_mode")
@pytest.mark.parametrize("algorithm", [sb3.PPO, sb3.SAC])
def test_a_vec_env_without_attributes_trains_and_is_saved(algorithm, tmp_path):
    small(algorithm, Bridge()).learn(128).save(tmp_path / "a.zip")
    assert torchnorm.load(tmp_path / "a.zip").reward_norm.running_count == 128


@pytest.mark.parametrize("wrapper", [NormalizeObservation, gym.wrappers.NormalizeObservation])
def test_a_model_behind_a_gymnasium_wrapper_never_leaves_without_it(wrapper, tmp_path):
    model = sb3.PPO("MlpPolicy", env := wrapper(Drift()), n_steps=64, n_epochs=1).learn(64)
    for use in (
        lambda: torchnorm.evaluate(model, Drift, 1),
        lambda: torchnorm.load(model),
        lambda: torchnorm.export(model, tmp_path / "a.pt"),
    ):
        with pytest.raises(ValueError, match="would be lost") as refusal:
            use()
    model.save(tmp_path / "a.zip")
    stats = eval(str(refusal.value).partition("stats=")[2][:-2])  # as the message says
    agent = importers.agent_from_sb3(tmp_path / "a.zip", stats=stats)
    expected = torchnorm.evaluate(model, env, 1).returns
    assert_close(torchnorm.evaluate(agent, Drift, 1).returns, expected, 1e-2)


def test_a_zip_that_records_vecnormalize_is_imported_without_it_only_on_request(cli):
    env = VecNormalize(DummyVecEnv([Drift]), norm_obs=False)
    sb3.PPO("MlpPolicy", env, n_steps=64, n_epochs=1).learn(64).save("a.zip")
    with pytest.raises(CheckpointError, match="stats=False"):
        importers.agent_from_sb3("a.zip")
    assert "--without-stats" in cli("import a.zip --out a.pt", 1).err
    cli("import a.zip --out a.pt --without-stats")
    assert torchnorm.load("a.pt").obs_norm is None


def test_a_stock_zip_of_ours_says_that_it_needs_its_statistics(tmp_path):
    files = tmp_path / "a.zip", tmp_path / "a.pkl"
    to_stock(small(sb3.SAC, Drift()).learn(20), *files)
    with pytest.raises(CheckpointError, match="trained with VecNormalize"):
        importers.agent_from_sb3(files[0])
    normalized(sb3.SAC).load(files[0], vecnormalize=files[1]).save(tmp_path / "one.zip")
    assert torchnorm.load(tmp_path / "one.zip").obs_norm.running_count[0] > 20


class Far(gym.ObservationWrapper):
    def __init__(self, as_dict):
        super().__init__(Drift())
        box, self.as_dict = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64), as_dict
        self.observation_space = gym.spaces.Dict(at=box) if as_dict else box

    def observation(self, obs):
        far = 5.4e6 + obs.astype(float) / 100
        return {"at": far} if self.as_dict else far


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("algorithm", [sb3.PPO, sb3.SAC])
def test_float64_observations_are_normalized_before_they_are_rounded(algorithm, as_dict, tmp_path):
    small(algorithm, env := Far(as_dict)).learn(64).save(path := tmp_path / "a.zip")
    model, agent = normalized(algorithm).load(path), torchnorm.load(path)
    copied = (
        pickle.loads(pickle.dumps(model.policy.requires_grad_(False), 5)) if not as_dict else model
    )
    for seed in range(5):
        obs = env.reset(seed=seed)[0]
        assert_close(model.predict(obs, deterministic=True)[0], agent.act(obs))
        assert_close(copied.predict(obs, deterministic=True)[0], agent.act(obs))
    assert torchnorm.verify(path, lambda: Far(as_dict)).ok
    with pytest.raises(ValueError, match="too coarse"):
        algorithm.load(path).predict(obs)


def test_a_failed_save_leaves_the_earlier_zip_and_buffer(tmp_path, monkeypatch):
    model = small(sb3.SAC, Drift()).learn(20)
    model.save(tmp_path / "model"), model.save_replay_buffer(tmp_path / "buffer")
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def fail(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("torch.save", fail), monkeypatch.setattr("pickle.dump", fail)
    for save, name in (model.save, "model"), (model.save_replay_buffer, "buffer"):
        with pytest.raises(OSError, match="No space"):
            save(tmp_path / name)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert before.keys() == {"model.zip", "buffer.pkl"}
