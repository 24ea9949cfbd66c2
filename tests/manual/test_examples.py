"""The example scripts: train, save, and evaluate in a fresh process."""

import random
import re

import pytest
import torch

from examples import ppo_compiled, ppo_continuous_action
from tests.support.kernel_runs import record_kernel_runs
from tests.support.processes import ROOT, python
from tests.support.truth import assert_same
from torchnorm.kernels import dispatch
from torchnorm.kernels.interface import LEARN


def run(script, *arguments):
    return python(ROOT / "examples" / f"{script}.py", *arguments).stdout.splitlines()


def mean_return(line):
    return float(re.search(r"return[^:,]*?:? (-?[\d.]+)(,|$)", line)[1])


SMALL_SAC = "--hidden 32 --batch-size 64 --learning-starts 200 --learning-rate 3e-3"


@pytest.mark.parametrize(
    "script,options,steps,least",
    [
        ("ppo_continuous_action", "", 12_288, 70),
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


ACT_IN_A_FRESH_PROCESS = """
import sys, torch
from examples.ppo_compiled import Agent, Args
agent = Agent(4, 1, Args())
agent.load_state_dict(torch.load(sys.argv[1]))
print(agent.actor_mean(torch.linspace(-0.2, 0.2, 32).view(8, 4)).tolist())
"""


@pytest.mark.parametrize(
    "steps,least", [(12_288, 50), pytest.param(61_440, 300, marks=pytest.mark.slow)]
)
def test_compiled_ppo_learns_on_the_kernels_and_acts_alike_in_a_fresh_process(
    steps, least, tmp_path, monkeypatch, capsys
):
    """An untrained agent's training episodes score about 8."""
    runs, path = record_kernel_runs(monkeypatch, "cpu"), tmp_path / "agent.pt"
    monkeypatch.setattr(dispatch.Binding, "keep", without_learning(dispatch.Binding.keep))
    args = ppo_compiled.Args(model=path, total_timesteps=steps, device="cpu")
    agent = ppo_compiled.main(args)
    assert mean_return(capsys.readouterr().out.strip()) >= least
    assert agent.obs_norm.running_count[0] == agent.reward_norm.running_count == steps
    assert runs.count("reward") == steps // args.num_envs
    actions = agent.actor_mean(torch.linspace(-0.2, 0.2, 32).view(8, 4)).tolist()
    assert python("-c", ACT_IN_A_FRESH_PROCESS, path).stdout.strip() == str(actions)


def without_learning(keep):
    """Only eager calls keep their plans this way. So whatever learns does so inside a graph."""

    def checked(binding, key, *rest):
        assert not key[0] & LEARN
        return keep(binding, key, *rest)

    return checked


SAC_ON_A_CURRICULUM = """
import os, signal, sys
import gymnasium as gym, torch, tyro
from gymnasium.envs.classic_control import PendulumEnv
from examples import sac_continuous_action as sac

class Heavier(PendulumEnv):
    steps = 0
    def step(self, action):
        self.g, self.steps = self.g * 1.001, self.steps + 1
        if self.steps == int(sys.argv[1]):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)
    def state_dict(self):
        return {"g": self.g}
    def load_state_dict(self, state):
        self.g = state["g"]

gym.register("Heavier-v0", Heavier, max_episode_steps=25)
sac.main(tyro.cli(sac.Args, args=sys.argv[2:]))
"""


def test_the_sac_example_killed_and_started_again_ends_with_the_same_bits(tmp_path):
    options = "--env-id Heavier-v0 --total-timesteps 200 --learning-starts 60 --hidden 8 "
    options += "--batch-size 8 --eval-episodes 1 --checkpoint-every 40 --device cpu"

    def start(last_step, model, *more):
        arguments = last_step, *options.split(), "--model", tmp_path / model, *more
        return python("-c", SAC_ON_A_CURRICULUM, *arguments, check=not last_step).returncode

    last_step, checkpoint = (
        random.Random(0).randrange(55, 200),
        ("--checkpoint", tmp_path / "run.pt"),
    )
    assert start(0, "unbroken.pt") == 0 and start(last_step, "resumed.pt", *checkpoint) == -9
    assert (tmp_path / "run.pt").exists() and start(0, "resumed.pt", *checkpoint) == 0
    assert_same(torch.load(tmp_path / "resumed.pt"), torch.load(tmp_path / "unbroken.pt"))


def test_the_ppo_example_goes_on_from_its_checkpoint(tmp_path):
    args = ppo_continuous_action.Args(num_envs=2, num_steps=32, num_minibatches=2, device="cpu")
    args.checkpoint, args.update_epochs = tmp_path / "run.pt", 1
    for args.total_timesteps in 128, 192:
        agent = ppo_continuous_action.Agent(ppo_continuous_action.make_env(args.env_id), args)
        ppo_continuous_action.train(agent, args)
    assert agent.obs_norm.running_count[0] == 192
    _, entries = torch.load(args.checkpoint)["loop"]["state"]
    assert dict(entries)["value", "iteration"] == ("value", 3)
