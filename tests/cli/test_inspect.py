"""`torchnorm inspect` on other libraries' files, and every reader on failed downloads."""

import json
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from rl_games.algos_torch.running_mean_std import RunningMeanStd
from rsl_rl.modules import EmpiricalNormalization
from skrl.resources.preprocessors.torch import RunningStandardScaler
from stable_baselines3 import TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import torchnorm
from tests.support.runs import lively_agent
from torchnorm import importers
from torchnorm.cli import main
from torchnorm.cli.inspecting import inspect

pytestmark = pytest.mark.filterwarnings("ignore:No statistics")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def summary_of(capsys):
    capsys.readouterr()  # rl_games prints
    main(["inspect", "file.zip", "--json"])
    return json.loads(capsys.readouterr().out)


def rl_games():
    modules = {"running_mean_std": RunningMeanStd((3,)), "value_mean_std": RunningMeanStd((1,))}
    state = torch.nn.ModuleDict(modules).state_dict()
    torch.save({"model": state, "last_mean_rewards": np.float32(3)}, "file.zip")


def rsl_rl():
    torch.save({"obs_norm_state_dict": EmpiricalNormalization(3).state_dict()}, "file.zip")


def skrl():
    state = {"state_preprocessor": RunningStandardScaler(3, device="cpu").state_dict()}
    torch.save(state, "file.zip", _use_new_zipfile_serialization=False)


def vec_normalize():
    VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")])).save("file.zip")


def obs_rms():
    env = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))
    Path("file.zip").write_bytes(pickle.dumps(env.obs_rms))


def sb3_model():
    kwargs = {"net_arch": [4]}
    TD3("MlpPolicy", "Pendulum-v1", buffer_size=9, gamma=0.9, policy_kwargs=kwargs).save("file.zip")


@pytest.mark.parametrize(
    "write,shapes",
    [
        (rl_games, {"model.running_mean_std": [3], "model.value_mean_std": [1]}),
        (rsl_rl, {"obs_norm_state_dict": [3]}),
        (skrl, {"state_preprocessor": [3]}),
        (vec_normalize, {"obs_norm": [3], "reward_norm": []}),
        (obs_rms, {"obs_norm": [3]}),
    ],
)
def test_foreign_statistics_are_shown_with_a_call_that_imports_them(write, shapes, capsys):
    write()
    summary = summary_of(capsys)
    assert {name: norm["shape"] for name, norm in summary["normalizers"].items()} == shapes
    call = summary["imports"][0]["call"]
    result = eval(call, {"torchnorm": torchnorm})
    assert getattr(result, "obs_norm", result).running_mean.shape == (3,)
    main(["inspect", "file.zip"])
    assert call in capsys.readouterr().out


def test_an_sb3_model_is_shown_as_the_agent_that_it_would_be(capsys):
    sb3_model()
    summary = summary_of(capsys)
    assert (summary["contents"], summary["algorithm"]) == ("SB3 model", "td3")
    assert summary["hyperparameters"]["gamma"] == 0.9
    assert "agent_from_sb3('file.zip', stats=" in summary["imports"][0]["call"]


@pytest.mark.parametrize("extra", [{}, {"best": np.float32(1)}])
def test_a_tuple_of_state_dicts_opens(extra, capsys):
    actor = torch.nn.Sequential(torchnorm.ObsNorm(2), torch.nn.Linear(2, 1))
    torch.save((actor.state_dict(), torch.nn.Linear(3, 1).state_dict(), extra), "file.zip")
    assert list(summary_of(capsys)["normalizers"]) == ["0.0"]


def test_a_users_module_is_shown_with_its_environment_and_probe(capsys):
    torchnorm.save(torch.nn.Linear(3, 1), "file.zip", env="Pendulum-v1")
    summary = summary_of(capsys)
    assert (summary["contents"], summary["env_id"]) == ("module", "Pendulum-v1")
    assert summary["probe"]["observations"] > 60
    assert summary["probe"]["recent_return"] < 0


def test_an_edited_file_of_ours_is_not_passed_off_as_a_foreign_one():
    torchnorm.save(lively_agent(), "file.zip")
    torch.save({**torch.load("file.zip"), "system": {}}, "file.zip")
    with pytest.raises(torchnorm.CheckpointError, match="checksum"):
        inspect(Path("file.zip"))


@pytest.mark.parametrize(
    "write,read",
    [
        (sb3_model, importers.agent_from_sb3),
        (vec_normalize, importers.from_sb3),
        (obs_rms, importers.from_gymnasium),
        (rl_games, importers.from_state_dict),
        (skrl, importers.from_state_dict),
        (lambda: torchnorm.save(lively_agent(), "file.zip"), torchnorm.load),
    ],
)
def test_failed_downloads_are_named(write, read):
    write()
    whole = (path := Path("file.zip")).read_bytes()
    for content, cause in [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 9\n", "LFS pointer"),
        (b"\n\n<!DOCTYPE html>\n<html><body>Sign in</body></html>", "HTML page"),
        (whole[: len(whole) // 2], "cut-off download"),
        (whole[:-3], "cut-off download"),
    ]:
        path.write_bytes(content)
        for reader in (read, inspect):
            with pytest.raises(torchnorm.CheckpointError, match=cause):
                reader(path)
