"""An SB3 model proves itself, and goes through `load`, `evaluate`, `verify` and `export`."""

import contextlib
import functools
import io
import json
import zipfile

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict, Discrete
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

import torchnorm
from tests.support.envs import Camera
from tests.support.processes import ROOT
from tests.support.sb3_models import Drift, small
from tests.support.truth import assert_close, assert_same
from torchnorm import CheckpointError
from torchnorm.adapters import sb3 as adapter
from torchnorm.adapters.sb3 import normalized
from torchnorm.cli import main
from torchnorm.importers import from_sb3

FAULTS = {
    "swap": (lambda x: x[[0, 2, 1]], "permuted", (1, 2)),
    "scale": (lambda x: x * np.float32([1, 57.3, 1]), "changed_units", (1,)),
    "sign": (lambda x: x * np.float32([1, 1, -1]), "changed_units", (2,)),
}
forked = functools.partial(SubprocVecEnv, start_method="fork")


@pytest.mark.parametrize("algorithm,seed", [(sb3.PPO, None), (sb3.SAC, 3)])
@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("vec_env", [DummyVecEnv, forked])
def test_verify_on_a_zip_names_a_planted_fault(vec_env, as_dict, algorithm, seed, tmp_path):
    with contextlib.closing(vec_env([lambda: Drift(as_dict)] * 2)) as env:
        small(algorithm, env, seed=seed).learn(64).save(path := tmp_path / "model.zip")
        healthy = torchnorm.verify(path, env)
    assert healthy.ok and len(healthy.passed) == 2
    for fault, cause, features in FAULTS.values():
        (finding,) = torchnorm.verify(path, Drift(as_dict, fault)).findings
        assert (finding.cause, finding.features) == (cause, features)
        assert finding.key == (("state",) if as_dict else ())


@pytest.mark.parametrize("vec_env", [DummyVecEnv, forked])
def test_a_zip_knows_its_registered_environment(vec_env, tmp_path, capsys):
    with contextlib.closing(vec_env([lambda: gym.make("Pendulum-v1", g=5.0)])) as env:
        small(sb3.PPO, env).learn(64).save(tmp_path / "model.zip")
    main(["verify", str(tmp_path / "model.zip"), "--strict"])
    main(["eval", str(tmp_path / "model.zip"), "--episodes", "1"])
    main(["export", str(tmp_path / "model.zip"), str(tmp_path / "policy.pt")])
    assert capsys.readouterr().out.count("ok: ") == 2 and (tmp_path / "policy.pt").exists()
    assert not torchnorm.verify(tmp_path / "model.zip", "Pendulum-v1").ok


@pytest.mark.parametrize("by_sb3", [True, False])
@pytest.mark.parametrize("algorithm", [sb3.PPO, sb3.SAC])
def test_recording_and_saving_change_no_bit_of_a_seeded_run(algorithm, by_sb3, monkeypatch):
    def run():
        sb3.common.utils.set_random_seed(5)
        (env := Drift()).reset(seed=5), env.action_space.seed(5)
        model = small(algorithm, env, seed=5 if by_sb3 else None).learn(32)
        model.save(io.BytesIO())
        return model.learn(32, reset_num_timesteps=False).policy.state_dict()

    recorded = run()
    monkeypatch.setattr(adapter, "refresh_probe", lambda *_: None)
    monkeypatch.setattr(adapter, "seed_of_next_reset", lambda env: None)
    monkeypatch.setattr(adapter._Normalized, "_recorded", lambda self, env: env)
    assert_same(run(), recorded)


def test_steps_without_a_seed_are_not_claimed_to_be_checked():
    (env := Drift()).reset(seed=5)
    report = torchnorm.verify(small(sb3.PPO, env).learn(64), Drift())
    assert report.ok and "without a seed" in str(report.unchecked)


def test_an_image_and_a_vector_verify_and_export_as_the_environment_gives_them(tmp_path):
    space = Dict(camera=Box(0, 255, (36, 36, 3), np.uint8), state=Box(5, 9, (2,)))
    env = gym.wrappers.TransformObservation(
        Camera(),
        lambda obs: {"camera": obs["image"].repeat(3, 1).repeat(3, 2).T, "state": obs["velocity"]},
        space,
    )
    (model := small(sb3.PPO, env).learn(32)).save(tmp_path / "model.zip")
    obs = {key: value[None] for key, value in env.reset(seed=0)[0].items()}
    for source in model, tmp_path / "model.zip":
        report = torchnorm.verify(source, env)
        assert report.ok and len(report.passed) == 2
        torchnorm.export(source, tmp_path / "policy.pt")
        inputs = {key: torch.tensor(value).float() for key, value in obs.items()}
        expected = model.predict(obs, deterministic=True)[0]
        assert_close(torch.jit.load(tmp_path / "policy.pt")(inputs), expected, 1e-4)


class Masked(Drift):
    def __init__(self):
        super().__init__()
        self.action_space = Discrete(3)

    def action_masks(self):
        return np.arange(3) == self.time % 3

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(np.float32([action]))


@pytest.mark.parametrize(
    "algorithm,env",
    [(sb3.DQN, "CartPole-v1"), (MaskablePPO, Masked), (RecurrentPPO, Drift), (sb3.TD3, Drift)],
)
def test_a_live_model_of_any_algorithm_plays_as_in_sb3(algorithm, env, tmp_path):
    make = env if callable(env) else functools.partial(gym.make, env)
    (model := small(algorithm, make()).learn(32)).save(tmp_path / "model.zip")
    if algorithm is MaskablePPO:
        assert torchnorm.evaluate(model, make, 2).lengths == [20, 20]
    else:
        (venv := DummyVecEnv([make])).seed(4)
        expected, _ = evaluate_policy(model, venv, 1, warn=False)
        assert torchnorm.evaluate(model, make, 1, 4).mean_return == pytest.approx(expected, 1e-4)
    assert len(torchnorm.evaluate(model, make, 2, deterministic=False).returns) == 2
    assert len(torchnorm.verify(algorithm.load(tmp_path / "model.zip"), make).passed) == 2
    obs = make().reset(seed=1)[0][None]
    expected = model.predict(obs, deterministic=True)[0]
    loaded = torchnorm.load(model)
    assert_close((loaded.act if algorithm is RecurrentPPO else loaded)(torch.tensor(obs)), expected)
    if algorithm not in (sb3.TD3, RecurrentPPO):
        torchnorm.export(model, tmp_path / "policy.onnx")
        (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"obs": obs})
        assert_close(actions, expected)


def test_a_live_stock_model_brings_its_vecnormalize_and_its_zip_asks_for_it(tmp_path):
    env = VecNormalize(DummyVecEnv([Drift]))
    model = sb3.PPO("MlpPolicy", env, n_steps=64, n_epochs=1).learn(64)
    obs = Drift().reset(seed=0)[0][None]
    expected = model.predict(env.normalize_obs(obs), deterministic=True)[0]
    torchnorm.export(model, tmp_path / "policy.pt2")
    assert_close(torch.export.load(tmp_path / "policy.pt2").module()(torch.tensor(obs)), expected)
    assert_close(torchnorm.load(model).act(obs), expected)
    model.save(tmp_path / "model.zip")
    with pytest.raises(CheckpointError, match=r"trained with VecNormalize.*--stats"):
        torchnorm.load(tmp_path / "model.zip")
    with pytest.raises(ValueError, match="has none now"):
        torchnorm.evaluate(sb3.PPO.load(tmp_path / "model.zip"), Drift, 1)
    behind_it = torchnorm.evaluate(sb3.PPO.load(tmp_path / "model.zip"), env, 1)
    assert_close(behind_it.returns, torchnorm.evaluate(model, Drift, 1).returns, 1e-3)


def test_a_zip_that_cannot_be_imported_still_shows_its_statistics_and_environment(tmp_path, capsys):
    (model := small(sb3.DQN, gym.make("CartPole-v1")).learn(32)).save(path := tmp_path / "dqn.zip")
    assert_same(from_sb3(path).obs_norm.state_dict(), model.obs_norm.state_dict())
    report = torchnorm.verify(path)
    assert "environment gives" in report.passed[0] and "live model" in report.unchecked[0]
    main(["inspect", str(path), "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["steps"], summary["action_space"]) == (32, "Discrete(2)")
    assert summary["normalizers"]["obs_norm"]["mean"] == model.obs_norm.running_mean.tolist()


@pytest.mark.filterwarnings("ignore:.*without it")
def test_actions_that_were_recorded_before_more_training_are_not_compared(tmp_path):
    small(sb3.PPO, Drift()).learn(32).save(path := tmp_path / "model.zip")
    sb3.PPO.load(path, Drift()).learn(32, reset_num_timesteps=False).save(path)
    report = torchnorm.verify(path, Drift)
    assert report.ok and "trained on since" in report.unchecked[0]
    normalized(sb3.PPO).load(path).save(path)
    assert len(torchnorm.verify(path, Drift).passed) == 2


def test_a_damaged_probe_never_blocks_the_model(tmp_path):
    (model := small(sb3.PPO, Drift()).learn(32)).save(whole := io.BytesIO())
    text = model.torchnorm_probe.encode()
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(path := tmp_path / "m.zip", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(text, text[:400] + b"AAAA" + text[404:]))
    obs = Drift().reset(seed=0)[0]
    with pytest.warns(UserWarning, match="left out"):
        assert_close(torchnorm.load(path).act(obs), model.predict(obs, deterministic=True)[0])
    with pytest.raises(CheckpointError, match="probe or step model is damaged"):
        torchnorm.verify(path, Drift)
    with pytest.warns(UserWarning, match="gets no probe"):
        normalized(sb3.PPO).load(path).save(io.BytesIO())


def test_a_zip_of_release_2_opens_and_says_that_it_has_no_probe():
    assert (
        "no probe"
        in torchnorm.verify(ROOT / "tests/data/release_2/sb3_model.zip", "Pendulum-v1").unchecked[0]
    )


@pytest.mark.parametrize("name", ["ppo.zip", "ppo.pkl", "rsl_rl.pt", "gymnasium.pkl"])
def test_one_command_imports_every_kind_of_file(name, tmp_path):
    file = ROOT / "tests/data/imported" / name
    stats = ["--stats", str(file.with_suffix(".pkl"))] * name.endswith("zip")
    main(["import", str(file), "--out", str(tmp_path / "out.pt"), *stats])
    state = torch.load(tmp_path / "out.pt")["agent"]["state"]
    assert next(value for key, value in state.items() if key.endswith("running_mean")).any()
