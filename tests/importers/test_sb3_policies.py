"""Every kind of space, policy and wrapper, against the live library's `predict`."""

import base64
import json
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import TQC
from stable_baselines3 import A2C, DDPG, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import torchnorm
from tests.support.sb3_models import Playback, save_in_old_format
from tests.support.truth import assert_close
from torchnorm import CheckpointError, training
from torchnorm.adapters.sb3 import normalized
from torchnorm.importers import agent_from_sb3

pytestmark = pytest.mark.filterwarnings("ignore:.*(No statistics|Treating image|side by side)")

VECTOR = Box(5, 9, (3,))
GOALS = Dict(observation=VECTOR, achieved_goal=Box(0, 1, (2,)), desired_goal=Box(0, 2, (2,)))


def image(*shape):
    return Box(0, 255, shape, np.uint8)


def mixed(*image_shape):
    """Its keys are in neither sorted nor reverse order."""
    entries = [("v", VECTOR), ("camera", image(*image_shape)), ("z", Discrete(3)), ("b", VECTOR)]
    return Dict(entries)


def vec_env(space):
    return DummyVecEnv([lambda: Playback(space)])


def trained(algorithm, policy, env, policy_kwargs=(), **options):
    """Its networks all differ, and its actions depend visibly on the observation."""
    options |= {"n_steps": 64} if issubclass(algorithm, PPO | A2C) else {"buffer_size": 9}
    kwargs = {"net_arch": [8], **dict(policy_kwargs)}
    model = algorithm(policy, env, device="cpu", policy_kwargs=kwargs, **options)
    for weight in model.policy.parameters():
        spread = 0.7 * weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
        torch.nn.init.normal_(weight, std=spread)
    return model


def play(env, steps=12):
    """Its observations as one batch."""
    seen = [env.reset()] + [env.step(np.ones((1, 2), np.float32))[0] for _ in range(steps)]
    if isinstance(seen[0], dict):
        return {key: np.concatenate([obs[key] for obs in seen]) for key in seen[0]}
    return np.concatenate(seen)


@pytest.fixture
def imported(tmp_path):
    """The model as an agent, after a way through both kinds of file."""

    def convert(model, stats=None, **options):
        model.save(tmp_path / "model.zip")
        if stats is not None:
            stats.save(tmp_path / "stats.pkl")
            stats = tmp_path / "stats.pkl"
        agent = agent_from_sb3(tmp_path / "model.zip", stats, **options)
        torchnorm.save(agent, tmp_path / "agent.pt")
        return torchnorm.load(tmp_path / "agent.pt")

    return convert


def assert_same_actions(agent, raw, model, seen=None):
    expected, _ = model.predict(raw if seen is None else seen, deterministic=True)
    assert expected.std(0).max() > 1e-3
    assert_close(agent.act(raw), expected)
    first = {key: value[0] for key, value in raw.items()} if isinstance(raw, dict) else raw[0]
    assert_close(agent.act(first), expected[0])


@pytest.mark.parametrize(
    "algorithm,policy,space,kwargs",
    [
        (PPO, "MlpPolicy", image(7, 7, 3), {}),
        (PPO, "MlpPolicy", image(3, 7, 9), {}),
        (PPO, "MlpPolicy", image(7, 3, 9), {}),
        (PPO, "MlpPolicy", image(4, 4, 4), {}),
        (PPO, "MlpPolicy", image(9, 8, 1), {"normalize_images": False}),
        (PPO, "MlpPolicy", image(4, 3), {}),
        (PPO, "MlpPolicy", Box(0, 10, (7, 7, 3), np.uint8), {}),
        (PPO, "MlpPolicy", Box(0, 1, (9, 9, 3)), {}),
        (PPO, "MlpPolicy", Box(-3, 3, (2, 2), np.int64), {}),
        (PPO, "MlpPolicy", Discrete(4), {}),
        (PPO, "MlpPolicy", MultiDiscrete([2, 3, 4]), {}),
        (PPO, "MlpPolicy", MultiBinary([2, 3]), {}),
        (A2C, "CnnPolicy", image(36, 44, 3), {"net_arch": []}),
        (PPO, "CnnPolicy", image(2, 44, 36), {"share_features_extractor": False}),
        (PPO, "CnnPolicy", Box(0, 1, (1, 36, 36)), {"normalize_images": False}),
        (SAC, "CnnPolicy", image(36, 36, 1), {"features_extractor_kwargs": {"features_dim": 9}}),
        (PPO, "MultiInputPolicy", mixed(36, 44, 3), {}),
        (SAC, "MultiInputPolicy", mixed(1, 36, 36), {"share_features_extractor": True}),
        (TQC, "MlpPolicy", VECTOR, {"n_critics": 3, "n_quantiles": 5}),
        (TD3, "MultiInputPolicy", mixed(36, 36, 1), {}),
        (TD3, "MlpPolicy", VECTOR, {"net_arch": {"pi": [32] * 6, "qf": [5]}}),
        (DDPG, "MlpPolicy", VECTOR, {"activation_fn": torch.nn.Tanh}),
    ],
)
def test_raw_observations_give_sb3s_actions(algorithm, policy, space, kwargs, imported):
    model = trained(algorithm, policy, Playback(space), kwargs)
    assert_same_actions(imported(model), play(vec_env(space)), model)


@pytest.mark.parametrize(
    "algorithm,policy,space,keys,frames",
    [
        (TQC, "MultiInputPolicy", mixed(36, 44, 3), ["v"], 1),
        (SAC, "MultiInputPolicy", mixed(1, 36, 36), ["b", "v"], 1),
        (PPO, "MlpPolicy", image(9, 8, 3), None, 1),
        (PPO, "MlpPolicy", VECTOR, None, 4),
        (TD3, "MlpPolicy", Box(1, 2, (2, 3)), None, 2),
        (SAC, "MultiInputPolicy", Dict(a=VECTOR, b=image(36, 36, 1)), ["a"], 3),
        (PPO, "MultiInputPolicy", Dict(a=VECTOR, b=image(1, 36, 36)), ["a"], 2),
    ],
)
def test_wrapped_models_act_as_in_their_wrappers(algorithm, policy, space, keys, frames, imported):
    stats = VecNormalize(vec_env(space), norm_obs_keys=keys, clip_obs=1.5)
    wrapped, bare = stats, vec_env(space)
    if frames > 1:
        wrapped, bare = VecFrameStack(stats, frames), VecFrameStack(bare, frames)
    play(wrapped), play(bare)
    stats.training = False
    model = trained(algorithm, policy, wrapped)
    agent = imported(model, stats)
    assert_same_actions(agent, play(bare), model, play(wrapped))
    agent._require_fit(*map(torchnorm.spaces.to_spec, (bare.observation_space, bare.action_space)))


def test_a_stacked_agent_trains_and_exports_with_gymnasiums_stack(imported, tmp_path):
    space = Box(0, 14, (3,))

    def stacked():
        env = gym.wrappers.FrameStackObservation(Playback(space), 3, padding_type="zero")
        return gym.wrappers.FlattenObservation(env)

    stats = VecNormalize(vec_env(space), training=False)
    stats.obs_rms.mean += 7
    model = trained(PPO, "MlpPolicy", wrapped := VecFrameStack(stats, 3))
    with pytest.warns(UserWarning, match="3 times the features"):
        agent = imported(model, stats)
    assert_same_actions(agent, play(DummyVecEnv([stacked])), model, play(wrapped))
    with pytest.raises(ValueError, match="last 3 observations"):
        training.PPO(env_fn=lambda: Playback(space), agent=agent)
    assert training.PPO(env_fn=stacked, agent=agent, progress=False).learn(64).steps == 64
    torchnorm.export(agent, tmp_path / "agent.pt2")  # which compares the two


def test_statistics_of_another_environment_are_no_stack(imported):
    model = trained(PPO, "MlpPolicy", Playback(Box(0, 1, (6,))))
    with pytest.raises(CheckpointError, match="do not fit"):
        imported(model, VecNormalize(vec_env(VECTOR)))


def test_images_may_come_either_way_round_and_training_takes_the_declared_one(imported):
    space = image(2, 36, 44)
    model, obs = trained(SAC, "CnnPolicy", Playback(space)), play(vec_env(space))
    with pytest.raises(ValueError, match="channels="):
        training.SAC(env_fn=lambda: Playback(space), agent=imported(model))
    agent = imported(model, channels="first")
    assert_same_actions(agent, obs.transpose(0, 2, 3, 1), model)
    options = {"refill_steps": 4, "learning_starts": 0, "batch_size": 2, "progress": False}
    training.SAC(env_fn=lambda: Playback(space), agent=agent, **options).learn(6)
    assert not np.allclose(agent.act(obs), model.predict(obs, deterministic=True)[0])


def test_an_imported_camera_agent_is_verified_diagnosed_and_exported(imported, tmp_path):
    space, path = mixed(36, 44, 3), tmp_path / "played.pt"
    stats = VecNormalize(vec_env(space), norm_obs_keys=["v"])
    play(stats, 200)
    agent = imported(trained(TQC, "MultiInputPolicy", stats), stats)
    torchnorm.save(agent, path, env=Playback(space))
    assert torchnorm.verify(path, lambda: Playback(space)).ok
    assert not torchnorm.diagnose(agent, play(vec_env(space), 100)).findings
    torchnorm.export(agent, tmp_path / "policy.pt")
    obs = play(vec_env(space))
    inputs = {key: torch.from_numpy(value) for key, value in obs.items()}
    inputs["camera"] = inputs["camera"].float()
    assert_close(torch.jit.load(tmp_path / "policy.pt")(inputs), agent.act(obs))


def test_a_goal_conditioned_model_imports(imported):
    stats = VecNormalize(vec_env(GOALS))
    play(stats)
    model = trained(TQC, "MultiInputPolicy", stats, replay_buffer_class=HerReplayBuffer)
    raw = play(vec_env(GOALS))
    assert_same_actions(imported(model, stats), raw, model, stats.normalize_obs(raw))


@pytest.mark.parametrize(
    "algorithm,policy,space,options",
    [
        (PPO, "MlpPolicy", VECTOR, {"clip_obs": 1.0}),
        (SAC, "MultiInputPolicy", mixed(36, 36, 1), {"norm_obs_keys": ["v"], "norm_reward": False}),
        (TD3, "CnnPolicy", image(36, 36, 1), {"norm_obs": False}),
    ],
)
def test_the_adapters_zip_brings_its_statistics(algorithm, policy, space, options, imported):
    model = trained(normalized(algorithm), policy, Playback(space), **options)
    raw = play(vec_env(space))
    if model.obs_norm is not None:
        model.obs_norm.update(raw)
    if model.reward_norm is not None:
        model.reward_norm.update([3.0], False)
    agent = imported(model)
    assert_same_actions(agent, raw, model)
    if model.reward_norm is not None:
        assert agent.reward_norm.running_mean == 3
    with pytest.raises(CheckpointError, match="statistics of its own"):
        imported(model, VecNormalize(vec_env(VECTOR)))


def test_weights_in_torchs_older_format_import(tmp_path):
    model = trained(SAC, "MlpPolicy", Playback(VECTOR))
    save_in_old_format(model, tmp_path / "model.zip")
    assert zipfile.ZipFile(tmp_path / "model.zip").read("policy.pth")[:1] == b"\x80"
    assert_same_actions(agent_from_sb3(tmp_path / "model.zip"), play(vec_env(VECTOR)), model)


def test_a_users_extractor_is_refused_whatever_its_name(imported):
    doubling = type("FlattenExtractor", (FlattenExtractor,), {"forward": lambda _, x: 2 * x})
    model = trained(PPO, "MlpPolicy", Playback(VECTOR), {"features_extractor_class": doubling})
    with pytest.raises(CheckpointError, match=r"extractor, __main__\.FlattenExtractor, is not"):
        imported(model)


def test_an_sbx_model_is_pointed_to_its_statistics(tmp_path):
    policy = base64.b64encode(b"\x80\x02csbx.tqc.policies\nTQCPolicy\n.").decode()
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("data", json.dumps({"policy_class": {":serialized:": policy}}))
    with pytest.raises(CheckpointError, match=r"of SBX.*from_sb3 reads the statistics"):
        agent_from_sb3(tmp_path / "model.zip")
