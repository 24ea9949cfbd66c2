"""Each tool reads a checkpoint once, after one look at its kind."""

import builtins
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest

import torchnorm
from torchnorm.agents import PPOAgent
from torchnorm.cli import main

TOOLS = {
    "load": torchnorm.load,
    "verify": torchnorm.verify,
    "diagnose": lambda path: torchnorm.diagnose(path, np.zeros((9, 4))),
    "inspect": lambda path: main(["inspect", path]),
    "eval": lambda path: main(["eval", path, "--episodes", "1"]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", TOOLS)
def test_a_checkpoint_is_opened_twice(tool, tmp_path):
    env, path = gym.make("CartPole-v1"), str(tmp_path / "agent.pt")
    agent = PPOAgent(env.observation_space, env.action_space)
    torchnorm.save(agent, path, env=env, step_model=False)
    with mock.patch.object(builtins, "open", wraps=open) as opening:
        TOOLS[tool](path)
    assert [str(call.args[0]) for call in opening.call_args_list].count(path) == 2
