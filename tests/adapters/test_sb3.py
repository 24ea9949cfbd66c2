"""`normalized(Algorithm)` with the real Stable-Baselines3."""

import copy
import json
import pickle
import warnings
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import TQC, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize
from torch import nn

from tests.support.processes import ROOT, python
from tests.support.sb3_envs import (
    SETTINGS,
    Depth,
    Far,
    Goals,
    Mixed,
    Pixels,
    make_env,
    make_model,
    raw_batch,
)
from tests.support.truth import assert_same, assert_statistics
from torchnorm import ObsNorm
from torchnorm.adapters._sb3_envs import ScaledRewards, ScaledSamples
from torchnorm.adapters.sb3 import normalized

ZOO = ROOT.parent / "shared" / "zoo"
RAW = np.random.default_rng(0).normal([500, -40, 0], [3, 0.5, 80], (64, 3)).astype(np.float32)
LOAD_WITH_STOCK_CLASSES = """
import pathlib, sys
import numpy as np, sb3_contrib, stable_baselines3
folder = pathlib.Path(sys.argv[1])
for path in folder.glob("*.zip"):
    algorithm = getattr(stable_baselines3, path.stem, None) or getattr(sb3_contrib, path.stem)
    actions, _ = algorithm.load(path).predict(np.load(folder / "raw.npy"), deterministic=True)
    np.save(path.with_suffix(".npy"), actions)
"""


class OwnExtractor(BaseFeaturesExtractor):
    def __init__(self, space, width):
        super().__init__(space, width)
        self.layers = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width))

    def forward(self, x):
        return self.layers(x)


OWN = {"features_extractor_class": OwnExtractor, "features_extractor_kwargs": {"width": 6}}


def act(model, obs=RAW):
    return model.predict(obs, deterministic=True)[0]


def logs(model):
    return [env.unwrapped for env in model.get_env().unwrapped.envs]


def discounted_returns(model, gamma):
    returns = []
    for log in logs(model):
        running = 0.0
        for reward, ended in zip(log.rewards, log.ends, strict=True):
            returns.append(running := gamma * running + reward)
            running *= not ended
    return returns


def assert_stock_class_acts_alike(algorithm, model, folder):
    obs = raw_batch(model)
    model.save(folder / "model.zip")
    loaded = algorithm.load(folder / "model.zip", model.get_env())
    np.testing.assert_array_equal(act(loaded, obs), act(model, obs))
    return loaded


def test_every_algorithm_loads_with_its_stock_class_in_a_fresh_process(tmp_path):
    expected = {}
    for algorithm in SETTINGS:
        model = make_model(algorithm).learn(64)
        model.save(tmp_path / algorithm.__name__)
        expected[algorithm.__name__] = act(model)
        model.obs_norm.reset()
        assert not np.array_equal(act(model), expected[algorithm.__name__])
    np.save(tmp_path / "raw.npy", RAW)
    python("-c", LOAD_WITH_STOCK_CLASSES, tmp_path)
    for name, actions in expected.items():
        np.testing.assert_array_equal(np.load(tmp_path / f"{name}.npy"), actions)


@pytest.mark.parametrize("algorithm", SETTINGS, ids=lambda algorithm: algorithm.__name__)
def test_all_networks_have_the_statistics_of_what_the_environments_gave(algorithm):
    model = make_model(algorithm, gamma=0.9).learn(64)
    is_on_policy = algorithm in (PPO, A2C, RecurrentPPO)  # the newest is in no rollout yet
    seen = np.concatenate([log.seen[:-1] if is_on_policy else log.seen for log in logs(model)])
    for norm in model.policy.modules():
        if isinstance(norm, ObsNorm):
            assert_statistics(norm, seen)
    assert_statistics(model.reward_norm, discounted_returns(model, 0.9))


@pytest.mark.parametrize(
    ("algorithm", "options"), [(SAC, {}), (TD3, {"n_steps": 3}), (DQN, {}), (TQC, {})]
)
def test_off_policy_training_gives_the_weights_that_vecnormalize_gives(algorithm, options):
    settings = {"clip_obs": 1.5, "clip_reward": 0.7, "epsilon": 0.1}
    env = VecNormalize(make_env(algorithm), **settings)
    env.obs_rms.count = env.ret_rms.count = 0
    theirs = make_model(algorithm, env, stock=True, **options).learn(120)
    ours = make_model(algorithm, **settings, **options).learn(120)
    for mine, other in zip(ours.policy.parameters(), theirs.policy.parameters(), strict=True):
        torch.testing.assert_close(mine, other, rtol=0, atol=1e-4)
    assert ours.replay_buffer.observations[:60, :, 0].min() > 400
    assert ours.replay_buffer.rewards[:60].min() >= 100
    assert ours.get_vec_normalize_env() is None


def test_on_policy_rewards_are_those_of_vecnormalize():
    env = VecNormalize(make_env(), norm_obs=False, gamma=0.9)
    env.ret_rms.count = 0
    theirs = make_model(PPO, env, stock=True, gamma=0.9).learn(32)
    ours = make_model(PPO, norm_obs=False, gamma=0.9).learn(32)
    np.testing.assert_allclose(ours.rollout_buffer.rewards, theirs.rollout_buffer.rewards, 1e-5)
    assert ours.ep_info_buffer[0]["r"] == theirs.ep_info_buffer[0]["r"] > 100


def test_the_loss_of_ppo_sees_the_policy_that_acted():
    model = make_model(PPO, learning_rate=0.0).learn(64)
    assert model.logger.name_to_value["train/approx_kl"] < 1e-12


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (PPO, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        (SAC, {"use_sde": True}),
        (PPO, {"policy_kwargs": {**OWN, "share_features_extractor": False}}),
        (RecurrentPPO, {"policy_kwargs": {"share_features_extractor": False}}),
        (SAC, {"policy_kwargs": {**OWN, "share_features_extractor": True}}),
        (TD3, {"policy_kwargs": {**OWN, "share_features_extractor": True}}),
        (SAC, {"norm_reward": False}),
    ],
)
def test_policy_options_compose(algorithm, options, tmp_path):
    model = make_model(algorithm, **options).learn(64)
    assert model.obs_norm.running_count.min() >= 64
    assert_stock_class_acts_alike(algorithm, model, tmp_path)
    stock = make_model(
        algorithm, stock=True, **{k: v for k, v in options.items() if k != "norm_reward"}
    )
    assert len(list(model.policy.parameters())) == len(list(stock.policy.parameters()))


def test_an_own_extractor_learns_and_its_batch_norm_still_reaches_the_target():
    model = make_model(SAC, policy_kwargs=OWN)
    online, target = (n.features_extractor.extractor for n in (model.critic, model.critic_target))
    before = online.layers[0].weight.clone()
    model.learn(64)
    assert not torch.equal(online.layers[0].weight, before)
    assert torch.equal(target.layers[1].running_mean, online.layers[1].running_mean)
    assert target.layers[1].running_mean.any()


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_of_a_dict_only_boxes_that_are_no_images_are_normalized(algorithm, tmp_path):
    model = make_model(algorithm, make_env(kind=Mixed), "MultiInputPolicy").learn(32)
    assert model.obs_norm._entry_keys() == ["state"]
    assert abs(model.obs_norm["state"].running_mean[0] - 500) < 3
    assert_stock_class_acts_alike(algorithm, model, tmp_path)


@pytest.mark.parametrize(
    ("kind", "options", "norm_obs"),
    [(Pixels, {}, False), (Depth, {"normalize_images": False}, True)],
)
def test_a_cnn_policy_keeps_its_default_layers(kind, options, norm_obs, tmp_path):
    options = {"policy_kwargs": options, "seed": 0, **SETTINGS[PPO]}
    stock = PPO("CnnPolicy", make_env(kind=kind), **copy.deepcopy(options))
    model = normalized(PPO)("CnnPolicy", make_env(kind=kind), norm_obs=norm_obs, **options)
    obs = raw_batch(model)
    assert np.array_equal(act(model, obs), act(stock, obs)) != norm_obs
    loaded = assert_stock_class_acts_alike(PPO, model.learn(32), tmp_path)
    assert loaded.policy.net_arch == stock.policy.net_arch == []


def test_her_relabels_raw_goals_and_its_rewards_are_scaled(monkeypatch, tmp_path):
    options = {"replay_buffer_class": HerReplayBuffer, "learning_starts": 24}
    model = make_model(SAC, make_env(kind=Goals), "MultiInputPolicy", **options)
    sample, batches = model.replay_buffer.sample, []

    def record(*args, **kwargs):
        batches.append(sample(*args, **kwargs))
        return batches[-1]

    monkeypatch.setattr(model.replay_buffer, "sample", record)
    model.learn(64)
    scale = np.std(discounted_returns(model, 0.99))
    assert batches[-1].rewards[-1].item() == pytest.approx(-30 / scale, rel=1e-5)
    assert_stock_class_acts_alike(SAC, model, tmp_path)


def test_environments_may_run_in_other_processes():
    in_workers = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    env = make_env(**in_workers)
    try:
        model = make_model(PPO, env).learn(64)
    finally:
        env.close()
    in_one_process = make_model(PPO).learn(64)
    torch.testing.assert_close(
        model.policy.state_dict(), in_one_process.policy.state_dict(), rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_files_of_callbacks_hold_the_statistics_and_evaluating_adds_none(algorithm, tmp_path):
    recorded = []

    class Checkpoints(CheckpointCallback):
        def _on_step(self):
            if self.n_calls == 24:
                recorded.append(act(self.model))
            return super()._on_step()

    evaluation = EvalCallback(make_env(), None, None, 2, 24, best_model_save_path=tmp_path)
    checkpoints = Checkpoints(24, tmp_path, save_vecnormalize=True)
    model = make_model(algorithm).learn(64, [checkpoints, evaluation])
    assert model.reward_norm.running_count == 64
    assert sorted(p.name for p in tmp_path.iterdir()) == ["best_model.zip", "rl_model_48_steps.zip"]
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(act(algorithm.load(path)), recorded[0])


@pytest.mark.parametrize("algorithm", [PPO, TD3])
def test_training_goes_on_with_counts_and_settings_and_more_environments(algorithm, tmp_path):
    model = make_model(algorithm, clip_obs=3, clip_reward=np.inf, epsilon=1e-3, gamma=0.8).learn(64)
    model.save(tmp_path / "model.zip")
    algorithm.load(tmp_path / "model.zip").save(tmp_path / "saved_by_stock.zip")
    loaded = normalized(algorithm).load(tmp_path / "saved_by_stock.zip", make_env(envs=4))
    assert_same(loaded.policy.state_dict(), model.policy.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*replay buffer is empty")
        loaded.learn(64, reset_num_timesteps=False)
    assert loaded.reward_norm.running_count == 128
    assert loaded.obs_norm.running_count.min() == 128 + (2 + 4 if algorithm is TD3 else 0)
    assert (loaded.obs_norm.clip, loaded.obs_norm.eps) == (3, 1e-3)
    assert (loaded.reward_norm.clip, loaded.reward_norm.gamma) == (None, 0.8)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_after_set_env_all_steps_and_statistics_come_from_the_new_environment(algorithm):
    model = make_model(algorithm, gamma=0.9).learn(32)
    old, returns = logs(model), discounted_returns(model, 0.9)
    model.set_env(make_env())
    model.learn(64, reset_num_timesteps=False)
    assert [len(log.rewards) for log in old + logs(model)] == [16, 16, 32, 32]
    assert_statistics(model.reward_norm, returns + discounted_returns(model, 0.9))


def test_tqc_takes_the_same_gradient_steps_after_a_load_with_its_replay_buffer(tmp_path):
    model = make_model(TQC).learn(64)
    model.save(tmp_path / "model.zip")
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    loaded = normalized(TQC).load(tmp_path / "model.zip", make_env())
    loaded.load_replay_buffer(tmp_path / "buffer.pkl")
    loaded.set_logger(model.logger)
    for each in (model, loaded):
        each.set_random_seed(1)
        each.train(gradient_steps=5, batch_size=16)
    assert_same(loaded.policy.state_dict(), model.policy.state_dict())


def test_training_false_freezes_the_statistics():
    model = make_model(SAC, training=False).learn(32)
    assert not model.obs_norm.running_count.any() and not model.reward_norm.running_count


def test_a_new_model_may_take_the_policy_kwargs_of_a_normalized_one():
    first = make_model(PPO, policy_kwargs=OWN)
    second = make_model(PPO, policy_kwargs=first.policy_kwargs, norm_reward=False)
    assert second.reward_norm is None
    assert type(second.policy.features_extractor.extractor) is OwnExtractor


def test_a_policy_saved_on_its_own_acts_alike(tmp_path):
    model = make_model(SAC).learn(32)
    for part in (model.policy, model.actor):
        part.save(tmp_path / "part.pt")
        np.testing.assert_array_equal(act(type(part).load(tmp_path / "part.pt")), act(model))


def test_training_with_the_stock_class_warns_and_keeps_the_statistics(tmp_path):
    model = make_model(SAC).learn(32)
    loaded = assert_stock_class_acts_alike(SAC, model, tmp_path)
    with pytest.warns(UserWarning, match=r"normalized\(Algorithm\).load"):
        loaded.learn(32)
    assert_same(
        loaded.critic_target.features_extractor.obs_norm.state_dict(), model.obs_norm.state_dict()
    )


@pytest.mark.parametrize(
    ("algorithm", "kind", "options"),
    [
        (PPO, Far, {"clip_obs": 1.0, "epsilon": 0.01, "gamma": 0.5}),
        (SAC, Far, {"norm_reward": False}),
        (DQN, Far, {}),
        (RecurrentPPO, Far, {}),
        (PPO, Mixed, {"norm_obs_keys": ["state"]}),
        (A2C, Far, {"norm_obs": False}),
    ],
)
def test_a_model_and_its_vecnormalize_become_one_zip(algorithm, kind, options, tmp_path):
    env = VecNormalize(make_env(algorithm, kind), **options)
    policy = "MultiInputPolicy" if kind is Mixed else None
    old = make_model(algorithm, env, policy, stock=True).learn(64)
    old.save(tmp_path / "old.zip")
    env.save(tmp_path / "old.pkl")
    new = normalized(algorithm).load(tmp_path / "old.zip", vecnormalize=tmp_path / "old.pkl")
    new.save(tmp_path / "new.zip")
    obs = env.venv.reset() if kind is Mixed else RAW
    actions = act(algorithm.load(tmp_path / "new.zip"), obs)
    np.testing.assert_allclose(actions, act(old, env.normalize_obs(obs)), atol=1e-6)

    new = normalized(algorithm).load(tmp_path / "new.zip", make_env(algorithm, kind))
    new.learn(32, reset_num_timesteps=False)
    if env.norm_reward:
        assert new.reward_norm.running_count.item() == pytest.approx(env.ret_rms.count + 32)
        assert new.reward_norm.gamma == env.gamma
    else:
        assert new.reward_norm is None


@pytest.mark.parametrize("algorithm", [PPO, SAC])
@pytest.mark.parametrize("force_reset", [False, True])
def test_a_model_that_had_a_vecnormalize_goes_on_from_raw_observations_only(
    algorithm, force_reset, tmp_path
):
    env = VecNormalize(make_env())
    make_model(algorithm, env, stock=True).learn(32).save(tmp_path / "old.zip")
    (raw := make_env()).reset()
    model = normalized(algorithm).load(
        tmp_path / "old.zip", raw, vecnormalize=env, force_reset=force_reset
    )
    model.learn(32, reset_num_timesteps=False)
    buffer = model.rollout_buffer if algorithm is PPO else model.replay_buffer
    assert buffer.observations[: buffer.size() * (2 if algorithm is PPO else 1), ..., 0].min() > 400
    assert model.obs_norm.running_var[0] < 20  # the first feature's is 9


@pytest.mark.skipif(not ZOO.is_dir(), reason="the RL Zoo's files are not at hand")
@pytest.mark.filterwarnings("ignore")
def test_the_zoos_hopper_keeps_its_return_in_one_zip(tmp_path):
    env = gym.make("Hopper-v4")
    from_old_gym = {"observation_space": env.observation_space, "action_space": env.action_space}
    from_old_python = {"learning_rate": 0.0, "lr_schedule": None, "clip_range": 0.2}
    normalized(PPO).load(
        ZOO / "ppo-Hopper-v3.zip",
        vecnormalize=ZOO / "ppo-Hopper-v3.pkl",
        custom_objects=from_old_gym | from_old_python,
    ).save(tmp_path / "one.zip")
    env.reset(seed=0)
    assert (
        evaluate_policy(PPO.load(tmp_path / "one.zip"), env, 1)[0] > 2000
    )  # 64 without statistics


def test_what_a_zip_records_of_torchnorm_never_changes(tmp_path):
    model = make_model(PPO)
    model.save(tmp_path / "model.zip")
    data = json.loads(zipfile.ZipFile(tmp_path / "model.zip").read("data"))
    assert [name for name, entry in data.items() if "torchnorm" in str(entry)] == ["policy_kwargs"]
    extractor = pickle.dumps(model.policy_kwargs["features_extractor_class"], protocol=0)
    assert extractor.startswith(b"ctorchnorm.adapters.sb3_extractor\nNormalizingExtractor\n")
    arguments = "extractor_class extractor_kwargs norm_obs norm_obs_keys norm_reward"
    assert list(model.policy_kwargs["features_extractor_kwargs"]) == arguments.split()
    children = [name for name, _ in model.policy.features_extractor.named_children()]
    assert children == ["extractor", "obs_norm", "reward_norm"]


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_rewards_never_go_to_the_policys_device(algorithm):
    """`meta` stands for a GPU: nothing can be read back from it."""
    model, rewards = make_model(algorithm), np.float32([[1], [2]])
    model.policy.to("meta")
    assert model.obs_norm.running_mean.is_meta
    assert {buffer.device.type for buffer in model.reward_norm.buffers()} == {"cpu"}
    assert model.policy.state_dict().keys() == make_model(algorithm).policy.state_dict().keys()
    env = ScaledRewards(model.get_env(), model.reward_norm)
    env.reset()
    env.step(np.stack([model.action_space.sample()] * env.num_envs))
    assert model.reward_norm.running_count == env.num_envs
    assert ScaledSamples(model.reward_norm).normalize_reward(rewards).shape == (2, 1)
