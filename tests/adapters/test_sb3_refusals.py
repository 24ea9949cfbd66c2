"""What `normalized(Algorithm)` refuses, and what it says."""

import gymnasium as gym
import pytest
from sb3_contrib import ARS
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import CallbackList, EvalCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecCheckNan, VecNormalize

from tests.support.sb3_envs import Far, Mixed, Pixels, make_env, make_model
from torchnorm.adapters.sb3 import normalized


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_vecnormalize_is_refused_wherever_an_environment_comes_in(algorithm, tmp_path):
    env, model = VecCheckNan(VecNormalize(make_env())), make_model(algorithm)
    model.save(tmp_path / "model.zip")
    for attempt in (
        lambda: make_model(algorithm, env),
        lambda: make_model(algorithm, env, norm_obs=False, norm_reward=False),
        lambda: model.set_env(env),
        lambda: normalized(algorithm).load(tmp_path / "model.zip", env),
        lambda: model.learn(32, [CallbackList([EvalCallback(env)])]),
    ):
        with pytest.raises(ValueError, match=r"has VecNormalize.*normalized twice"):
            attempt()
    assert model.get_env() is not env and model.num_timesteps == 0


@pytest.mark.parametrize("in_workers", [False, True])
def test_gymnasiums_wrappers_are_refused_for_what_the_model_normalizes_too(in_workers):
    workers = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    env = make_env(wrapper_class=gym.wrappers.NormalizeReward, **(workers if in_workers else {}))
    try:
        with pytest.raises(ValueError, match="rewards would be normalized twice"):
            make_model(PPO, env)
        assert make_model(PPO, env, norm_reward=False).reward_norm is None
    finally:
        env.close()


def test_a_space_with_nothing_to_normalize_needs_norm_obs_false():
    for env, policy in ("FrozenLake-v1", "MlpPolicy"), (make_env(kind=Pixels), "CnnPolicy"):
        with pytest.raises(ValueError, match=r"nothing to normalize.*norm_obs=False"):
            make_model(PPO, env, policy)
        assert make_model(PPO, env, policy, norm_obs=False).obs_norm is None


@pytest.mark.parametrize("keys", [["image"], ["mode"], ["other"], "state"])
def test_keys_must_name_boxes_that_are_no_images(keys):
    with pytest.raises(ValueError, match=r"These are: \['state'\]"):
        make_model(PPO, make_env(kind=Mixed), "MultiInputPolicy", norm_obs_keys=keys)


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="needs a Dict"):
        make_model(PPO, norm_obs_keys=["state"])
    with pytest.raises(ValueError, match="clip must be"):
        make_model(PPO, clip_obs=-1)


def test_only_on_and_off_policy_classes_are_taken():
    for wrong in (ARS, "PPO", make_model(PPO, stock=True)):
        with pytest.raises(TypeError, match="takes the class"):
            normalized(wrong)
    assert normalized(normalized(PPO)) is normalized(PPO)


def test_a_policy_that_could_not_be_loaded_is_refused_before_it_trains():
    class FixedExtractor(ActorCriticPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, features_extractor_class=FlattenExtractor, **kwargs)

    with pytest.raises(TypeError, match="FixedExtractor cannot be normalized"):
        make_model(PPO, policy=FixedExtractor)


def test_loading_needs_exactly_one_fitting_set_of_statistics(tmp_path):
    make_model(PPO, stock=True).save(stock := tmp_path / "stock.zip")
    make_model(PPO).save(ours := tmp_path / "ours.zip")
    load = normalized(PPO).load
    with pytest.raises(ValueError, match=r"holds no statistics.*vecnormalize="):
        load(stock)
    with pytest.raises(ValueError, match="statistics of its own"):
        load(ours, vecnormalize=VecNormalize(make_env(kind=Far)))
    with pytest.raises(TypeError, match="takes no clip_obs="):
        load(ours, clip_obs=5)
    for other in (
        VecNormalize(make_model(PPO, "CartPole-v1", stock=True).get_env()),
        VecNormalize(make_env(kind=Mixed), norm_obs_keys=["state"]),
    ):
        with pytest.raises(ValueError, match="another environment"):
            load(stock, vecnormalize=other)
