import json
import pickle
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import torchnorm
from tests.support.envs import Camera
from tests.support.processes import ROOT, python
from tests.support.runs import observations
from tests.support.truth import assert_close, assert_same
from torchnorm import CheckpointError, ObsNorm, RewardNorm
from torchnorm.cli import main
from torchnorm.importers import agent_from_sb3, from_sb3, to_sb3

ZOO = ROOT.parent / "shared" / "zoo"
needs_zoo = pytest.mark.skipif(not ZOO.is_dir(), reason="the RL Zoo's files are not at hand")
pytestmark = pytest.mark.filterwarnings("ignore:.*gSDE")


def stepped(make, **options):
    env = VecNormalize(DummyVecEnv([make] * 2), **options)
    env.seed(0), env.action_space.seed(0), env.reset()
    for _ in range(60):
        env.step(np.stack([env.action_space.sample() for _ in range(2)]))
    return env


def nearly_constant(env_id="Pendulum-v1"):
    env = gym.make(env_id)
    scale = np.float32([1e-5, *[1] * (env.observation_space.shape[0] - 1)])
    return gym.wrappers.TransformObservation(env, lambda obs: obs * scale, env.observation_space)


@needs_zoo
def test_every_zoo_file_gives_its_expected_values():
    expectations = json.loads((ZOO / "expected.json").read_text())
    assert set(expectations) == {path.name for path in ZOO.glob("*.pkl")}
    for name, expected in expectations.items():
        imported = from_sb3(ZOO / name)
        obs, reward = imported.obs_norm, imported.reward_norm
        by_key = expected["obs"] if expected["obs_kind"] == "dict" else {None: expected["obs"]}
        pairs = [(obs if key is None else obs[key], values) for key, values in by_key.items()]
        for norm, values in [*pairs, (reward, expected["returns"])]:
            for field in ("mean", "var", "count"):
                assert_same(getattr(norm, f"running_{field}").numpy(), values[field])
        found = obs.clip, reward.clip, reward.gamma, obs.eps, imported.norm_reward
        names = "clip_obs", "clip_reward", "gamma", "epsilon", "norm_reward"
        assert found == tuple(expected[name] for name in names)


@needs_zoo
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_zoos_hopper_runs_again(tmp_path, capsys):
    model, out = ZOO / "ppo-Hopper-v3.zip", str(tmp_path / "hopper.pt")
    main(["import", str(model), "--stats", str(model.with_suffix(".pkl")), "--out", out])
    main(["eval", out, "--env-id", "Hopper-v4", "--episodes", "3", "--json"])
    printed = capsys.readouterr()
    assert json.loads(printed.out)["mean_return"] >= 2300
    assert "diagnosis" not in printed.err


@pytest.mark.parametrize("protocol", [None, 2, 3, 4, 5])
@pytest.mark.parametrize("make,keys", [(nearly_constant, None), (Camera, ["velocity"])])
def test_statistics_give_sb3s_outputs(make, keys, protocol, tmp_path):
    theirs = stepped(make, epsilon=1e-6, clip_obs=1.5, clip_reward=0.2, norm_obs_keys=keys)
    (tmp_path / "file").write_bytes(pickle.dumps(theirs, protocol))
    imported, obs = from_sb3(tmp_path / "file" if protocol else theirs), observations(make(), 30)
    ours, expected = imported.obs_norm(obs), theirs.normalize_obs(obs)
    assert_close(*((ours[keys[0]], expected[keys[0]]) if keys else (ours, expected)))
    rewards = np.linspace(-20, 20, 9)
    assert_close(imported.reward_norm(rewards), theirs.normalize_reward(rewards))


def test_without_observation_statistics_there_is_no_obs_norm():
    assert from_sb3(stepped(nearly_constant, norm_obs=False)).obs_norm is None


@pytest.mark.parametrize(
    "algorithm,env_id,options",
    [
        (sb3.PPO, "Pendulum-v1", {}),
        (sb3.PPO, "CartPole-v1", {"policy_kwargs": {"net_arch": {"pi": [8] * 6, "vf": []}}}),
        (sb3.PPO, "Pendulum-v1", {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        (sb3.A2C, "Hopper-v5", {"policy_kwargs": {"activation_fn": torch.nn.ELU}}),
        (sb3.SAC, "Pendulum-v1", {"buffer_size": 9}),
        (sb3.SAC, "Pendulum-v1", {"buffer_size": 9, "policy_kwargs": {"n_critics": 1}}),
        (sb3.SAC, "Pendulum-v1", {"buffer_size": 9, "policy_kwargs": {"n_critics": 3}}),
        (sb3.SAC, "Hopper-v5", {"buffer_size": 9, "use_sde": True}),
    ],
)
def test_models_give_sb3s_actions(algorithm, env_id, options, tmp_path):
    env = stepped(lambda: nearly_constant(env_id))
    model = algorithm("MlpPolicy", env, device="cpu", **options)
    head = model.policy.actor.mu if algorithm is sb3.SAC else model.policy.action_net
    torch.nn.init.normal_(next(head.parameters()), std=0.5)
    model.save(tmp_path / "model.zip")
    torchnorm.save(agent_from_sb3(tmp_path / "model.zip", env), tmp_path / "agent.pt")
    obs = observations(nearly_constant(env_id), 40)
    expected, _ = model.predict(env.normalize_obs(obs), deterministic=True)
    assert_close(torchnorm.load(tmp_path / "agent.pt").act(obs), expected)


def test_files_open_without_sb3_or_gym(tmp_path):
    env = stepped(nearly_constant)
    env.save(tmp_path / "stats.pkl")
    sb3.A2C("MlpPolicy", env, device="cpu").save(tmp_path / "model.zip")
    code = """
import sys
sys.modules.update(dict.fromkeys(["stable_baselines3", "gym", "gymnasium", "cloudpickle"]))
from torchnorm.importers import agent_from_sb3
print(agent_from_sb3(*sys.argv[1:]).obs_norm.running_mean.tolist())
"""
    printed = python("-c", code, tmp_path / "model.zip", tmp_path / "stats.pkl").stdout
    assert json.loads(printed) == env.obs_rms.mean.tolist()


def test_what_cannot_be_imported_is_named(tmp_path):
    path = tmp_path / "model.zip"
    sb3.PPO("MlpPolicy", "CartPole-v1", device="cpu").save(path)
    with pytest.warns(UserWarning, match="No statistics were given"):
        agent_from_sb3(path)
    with pytest.raises(CheckpointError, match="do not fit"):
        agent_from_sb3(path, stepped(nearly_constant))
    with pytest.raises(CheckpointError, match="a model, not statistics"):
        from_sb3(path)
    sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=9, device="cpu").save(path)
    with pytest.raises(CheckpointError, match=r"DQNPolicy, is not supported.*from_sb3"):
        agent_from_sb3(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data", bytes((1 << 26) + 1))
        archive.writestr("policy.pth", b"")
    with pytest.raises(CheckpointError, match="past the limit"):
        agent_from_sb3(path)


def test_the_way_back():
    theirs, obs = stepped(Camera, norm_obs_keys=["image", "velocity"]), observations(Camera(), 9)
    obs_norm = ObsNorm(Camera().observation_space, channel_dim=0, eps=0.1, clip=None)
    reward_norm = RewardNorm(0.5, eps=0.1)
    obs_norm.update(obs), reward_norm.update([1.0, 5.0], False)
    to_sb3(theirs, obs_norm, reward_norm)
    for key in ("image", "velocity"):
        assert_close(theirs.normalize_obs(obs)[key], obs_norm(obs)[key])
    assert_close(theirs.normalize_reward(np.ones(1)), reward_norm([1]))
    with pytest.raises(ValueError, match="no divisor like"):
        to_sb3(theirs, reward_norm=RewardNorm(eps=0.1, return_bound=5))
    with pytest.raises(ValueError, match="observations and rewards alike"):
        to_sb3(theirs, reward_norm=RewardNorm())
    assert theirs.epsilon == 0.1
