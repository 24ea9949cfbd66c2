"""Writes what tests/data/imported/ lacks, and the numbers that each file's own library gives.

Add a kind here when the importers learn it. Files that exist are never made again.
"""

import io
import json
import pickle
import zipfile

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import TQC
from stable_baselines3 import A2C, DDPG, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from tests.importers import test_state_dicts as peers
from tests.support.processes import ROOT
from tests.support.sb3_models import Playback, save_in_old_format

FOLDER = ROOT / "tests/data/imported"
VECTOR, SDE = Box(5, 9, (3,)), {"use_sde": True}
# The algorithm, its arguments, its policy's, and the spaces.
MODELS = {
    "ppo": (PPO, {}, {}, VECTOR, None),
    "ppo_old_format": (PPO, {}, {"activation_fn": torch.nn.ELU}, VECTOR, Discrete(3)),
    "ppo_no_hidden_layer": (PPO, {}, {"net_arch": []}, VECTOR, MultiDiscrete([2, 3])),
    "ppo_squashed_sde": (PPO, SDE, {"squash_output": True}, VECTOR, None),
    "ppo_discrete_input": (PPO, {}, {"net_arch": {"pi": [3], "vf": [2]}}, Discrete(4), None),
    "ppo_binary_input": (PPO, {}, {}, MultiBinary(3), None),
    "ppo_dict": (PPO, {}, {}, Dict([("z", VECTOR), ("a", Box(0, 1, (2,)))]), None),
    "ppo_stacked": (PPO, {}, {}, VECTOR, None),
    "ppo_image": (
        PPO,
        {},
        {"features_extractor_kwargs": {"features_dim": 4}},
        Box(0, 255, (36, 36, 1), np.uint8),
        None,
    ),
    "a2c_shared_sde": (A2C, SDE, {"full_std": False, "use_expln": True}, VECTOR, None),
    "sac": (SAC, {}, {}, Box(5, 9, (2, 2)), None),
    "sac_sde_one_critic": (SAC, SDE, {"n_critics": 1}, VECTOR, None),
    "sac_three_critics": (SAC, {}, {"n_critics": 3}, VECTOR, None),
    "tqc": (TQC, {}, {"n_quantiles": 3}, VECTOR, None),
    "td3": (TD3, {}, {}, VECTOR, None),
    "ddpg": (DDPG, {}, {}, VECTOR, None),
}
STATES = {"rsl_rl": peers.rsl_rl, "rl_games": peers.rl_games, "skrl": peers.skrl}
STATES["torchrl"] = lambda: peers.torchrl(0.999)


def plain(value):
    return {k: plain(v) for k, v in value.items()} if isinstance(value, dict) else value.tolist()


def write_model(name):
    algorithm, options, policy_options, observations, actions = MODELS[name]
    raw = env = DummyVecEnv([lambda: Playback(observations, actions)])
    is_image = "image" in name
    if not (is_image or "input" in name):
        env = VecNormalize(raw, clip_obs=1.2, epsilon=1e-2)
        for _ in range(20):
            env.reset()
        env.training = False
        env.save(FOLDER / f"{name}.pkl")
    policy = "CnnPolicy" if is_image else "MultiInputPolicy" if "dict" in name else "MlpPolicy"
    env = VecFrameStack(env, 2) if "stacked" in name else env
    options = {**options, **({} if algorithm in (PPO, A2C) else {"buffer_size": 9})}
    model = algorithm(policy, env, policy_kwargs={"net_arch": [4], **policy_options}, **options)
    for weight in model.policy.parameters():  # few values, so that the zip is small
        is_used = torch.rand_like(weight) < 20 / weight[0].numel() if weight.ndim > 1 else True
        weight.data = torch.randint_like(weight, -3, 4) * is_used / 8
    (save_in_old_format if "old" in name else algorithm.save)(model, saved := io.BytesIO())
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(FOLDER / f"{name}.zip", "w") as new:
        for member in old.namelist():
            new.writestr(member, old.read(member), zipfile.ZIP_DEFLATED)
    seen = env.reset()
    obs = env.get_original_obs() if env is not raw else seen
    if "stacked" in name:
        obs = np.concatenate([0 * obs, obs], 1)
    return {"obs": plain(obs), "actions": plain(model.predict(seen, deterministic=True)[0])}


def write_state(name):
    module, learn, apply, options = STATES[name]()
    for _ in range(200):
        learn(peers.batch())
    torch.save({"model": module.state_dict()}, FOLDER / f"{name}.pt")
    x = peers.batch() * torch.tensor([1e-4 if options else 1, 3, 1])
    return {"options": options, "obs": plain(x[:3]), "normalized": plain(apply(x)[:3])}


def write_gymnasium(name):
    env = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))
    for seed in range(20):
        env.reset(seed=seed)
    (FOLDER / f"{name}.pkl").write_bytes(pickle.dumps(env.obs_rms))
    env.update_running_mean, x = False, np.float32([0.5, -1, 2])
    return {"obs": plain(x), "normalized": plain(env.observation(x))}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    index = FOLDER / "expected.json"
    expected = json.loads(index.read_text()) if index.exists() else {}
    writers = dict.fromkeys(MODELS, write_model) | dict.fromkeys(STATES, write_state)
    for name, write in (writers | {"gymnasium": write_gymnasium}).items():
        torch.manual_seed(0)
        expected[name] = expected.get(name) or write(name)
    lines = (f"{json.dumps(name)}: {json.dumps(case)}" for name, case in expected.items())
    index.write_text("{\n" + ",\n".join(lines) + "\n}\n")
