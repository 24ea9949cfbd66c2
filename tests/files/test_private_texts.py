"""Texts among an environment's arguments, such as keys and paths, stay out of shared files."""

import dataclasses
import pickle
import zipfile
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import torchnorm
from tests.support.runs import short_run
from tests.support.sb3_models import Drift
from torchnorm.agents import PPOAgent
from torchnorm.envs.record import record_of
from torchnorm.training import resume

SECRET = "made-up-123"


@dataclasses.dataclass
class Account:
    login: str


class Market(Drift):
    def __init__(self, feed=SECRET, more=None, api_key=None):
        super().__init__()
        self.feed, self.more = feed, more


class Logged(gym.Wrapper):
    def __init__(self, env, folder):
        super().__init__(env)
        self.folder = folder


gym.register("Market-v0", Market)


def market():
    return Logged(Market(more=[{"a": f"it's {SECRET}"}, Account(SECRET)]), Path("/home") / SECRET)


def holds(path, text):
    """torch's zips are not compressed."""
    assert not zipfile.is_zipfile(path) or not zipfile.ZipFile(path).infolist()[0].compress_type
    return text.encode() in Path(path).read_bytes()


WRITERS = {
    "run.pt": torchnorm.save,
    "agent.safetensors": lambda run, path: torchnorm.save(run.agent, path),
    "probed.pt": lambda run, path: torchnorm.save(run.agent, path, env=market, step_model=False),
    "state_dict.pt": lambda run, path: torch.save(run.agent.state_dict(), path),
    "pickled.pt": lambda run, path: torch.save(run.agent, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_no_file_holds_what_was_read_off_the_environment(name, tmp_path):
    run = short_run("ppo", env_fn=market, log_dir=tmp_path.parent / SECRET).learn(4)
    WRITERS[name](run, tmp_path / name)
    assert not holds(tmp_path / name, SECRET) and holds(tmp_path / name, "Logged")


def test_another_text_is_still_noticed_and_neither_is_printed(tmp_path):
    short_run("ppo", env_fn=Market, out=tmp_path / "run.pt").learn(4)
    with pytest.raises(ValueError, match="was trained on Market") as refusal:
        resume(tmp_path / "run.pt", env_fn=lambda: Market("made-up-456"))
    assert "made-up" not in str(refusal.value)


def test_a_runs_own_file_keeps_the_texts_that_it_was_given_and_its_agents_does_not(tmp_path):
    path = tmp_path / "run.pt"
    short_run("ppo", "Market-v0", env_kwargs={"feed": "weekly"}, out=path).learn(4)
    resume(path, out=path, progress=False).learn(4)
    assert resume(path).steps == 8 and len(torchnorm.verify(path).passed) == 2
    torchnorm.save(torchnorm.load(path), tmp_path / "agent.pt")
    assert not holds(tmp_path / "agent.pt", "weekly")
    assert "--env-kwargs" in torchnorm.verify(tmp_path / "agent.pt").unchecked[-1]


@pytest.mark.parametrize("given", [{"api_key": SECRET}, {"more": {"Token": SECRET, "n": "kept"}}])
def test_not_even_that_file_keeps_a_secret(given, tmp_path):
    short_run("ppo", "Market-v0", env_kwargs=given, out=(path := tmp_path / "run.pt")).learn(4)
    assert not holds(path, SECRET)
    with pytest.raises(ValueError, match="env_fn="):
        resume(path)
    assert resume(path, env_fn=lambda: gym.make("Market-v0", **given)).steps == 4


class Subclass(PPOAgent):
    pass


@pytest.mark.filterwarnings("error:.*trained on")
@pytest.mark.parametrize("kind", [PPOAgent, Subclass])
def test_an_older_agents_record_still_matches_and_loses_its_texts_at_the_next_save(kind):
    agent = kind(Drift().observation_space, Drift().action_space)
    agent.obs_norm.update(torch.randn(9, 3))
    more = [{"a": f"it's {SECRET}"}, f"<opaque Account {{'login': '{SECRET}'}}>"]
    agent._env_record = record_of(market()) | {
        "kwargs": {"feed": SECRET, "more": more},
        "wrappers": [f"Logged(folder='<opaque path /home/{SECRET}>')"],
    }
    torchnorm.evaluate(agent, market, 1)
    assert SECRET.encode() not in pickle.dumps(agent)
