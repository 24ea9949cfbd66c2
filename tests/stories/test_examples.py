"""The example scripts: train, save, and evaluate in a fresh process."""

import re

import pytest
import torch

from tests.support.processes import ROOT, python


def run(script, *arguments):
    return python(ROOT / "examples" / f"{script}.py", *arguments).stdout.splitlines()


def mean_return(line):
    return float(re.search(r"return[^:,]*?:? (-?[\d.]+)(,|$)", line)[1])


SMALL_SAC = "--hidden 32 --batch-size 64 --learning-starts 200 --learning-rate 3e-3"


@pytest.mark.parametrize(
    "script,options,steps,least",
    [
        ("ppo_continuous_action", "", 12_288, 200),
        ("sac_continuous_action", SMALL_SAC, 4000, -700),
        pytest.param("ppo_continuous_action", "", 100_000, 900, marks=pytest.mark.slow),
        pytest.param("sac_continuous_action", "", 20_000, -250, marks=pytest.mark.slow),
    ],
    ids=["ppo", "sac", "ppo-solved", "sac-solved"],
)
def test_the_agent_learns_and_plays_alike_after_loading(script, options, steps, least, tmp_path):
    """Untrained, PPO's agent scores about 30 on InvertedPendulum, and SAC's -1600 on Pendulum."""
    arguments = ["--model", tmp_path / "agent.pt", *options.split()]
    (before,) = run(script, *arguments, "--total-timesteps", steps)
    after, *rest = run(script, *arguments, "--eval-only")
    assert after == before.replace("before saving", "after loading")
    assert mean_return(after) >= least
    assert all(mean_return(without_statistics) < mean_return(after) for without_statistics in rest)


@pytest.mark.parametrize(
    "steps,least", [(200_000, -1000), pytest.param(1_000_000, -200, marks=pytest.mark.slow)]
)
def test_batched_ppo_learns_and_plays_alike_after_loading(steps, least, tmp_path):
    """An untrained agent scores about -1200."""
    *_, before = run("ppo_batched", "--model", tmp_path / "agent.pt", "--total-timesteps", steps)
    assert run("ppo_batched", "--model", tmp_path / "agent.pt", "--eval-only") == [before]
    assert mean_return(before) >= least


@pytest.mark.slow
def test_compiled_ppo_learns_and_saves_plain_keys(tmp_path):
    (line,) = run("ppo_compiled", "--model", tmp_path / "agent.pt", "--total-timesteps", 61_440)
    state = torch.load(tmp_path / "agent.pt")
    assert mean_return(line) >= 300
    assert state["obs_norm.running_count"][0] == state["reward_norm.running_count"] == 61_440
