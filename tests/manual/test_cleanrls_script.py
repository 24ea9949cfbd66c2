"""The README's change, made to CleanRL's own script as its package on PyPI has it."""

import importlib.metadata
import runpy
import sys

import pytest
import torch

import torchnorm
from tests.support.manual_diffs import patched, section
from tests.support.processes import python
from tests.support.truth import assert_same


def cleanrls_script():
    path = importlib.metadata.distribution("cleanrl").locate_file("cleanrl")
    source = (path / "ppo_continuous_action.py").read_text()
    # The names that its repository, and so the README, has had since that release.
    return source.replace("terminated, truncated", "terminations, truncations")


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_cleanrls_own_script_trains_saves_and_reloads(tmp_path, monkeypatch):
    (tmp_path / "ppo.py").write_text(
        patched(cleanrls_script(), section("README.md", "In a single-file script"))
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)  # the script sets it
    arguments = (
        "ppo.py --env-id InvertedPendulum-v4 --total-timesteps 12288 --num-envs 4 --num-steps 512"
    )
    monkeypatch.setattr(sys, "argv", arguments.split())
    script = runpy.run_path("ppo.py", run_name="__main__")
    torch.save(script["agent"].state_dict(), "agent.pt")
    loaded, obs = script["Agent"](script["envs"]), script["b_obs"].cpu()
    loaded.load_state_dict(torch.load("agent.pt", map_location="cpu", weights_only=True))
    assert_same(loaded(obs), script["agent"].cpu()(obs))
    assert loaded.reward_norm.running_count == 12288
    assert loaded.obs_norm.running_count[0] == 12288 + 2048  # the first rollout counts twice
    assert script["dones"].mean() < 1 / 20  # a random policy falls within about 8 steps
    printed = python("-c", IN_A_FRESH_PROCESS).stdout.splitlines()[-1]
    assert printed == str(torchnorm.evaluate(loaded, "InvertedPendulum-v4", 2).returns)


IN_A_FRESH_PROCESS = """
import gymnasium as gym, torch, torchnorm, ppo
env = gym.make("InvertedPendulum-v4")
envs = gym.vector.SyncVectorEnv([lambda: env])
agent = ppo.Agent(envs)
agent.load_state_dict(torch.load("agent.pt", map_location="cpu", weights_only=True))
print(torchnorm.evaluate(agent, env, 2).returns)
"""
