import io

import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import nn

from tests.support.runs import lively_agent
from tests.support.truth import assert_close
from torchnorm.agents import PPOAgent, SACAgent, TD3Agent, TQCAgent

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

BOX = Box(-1, 3, (2,))


@pytest.mark.parametrize(
    "agent_type,actions,options",
    [
        (PPOAgent, BOX, {"normalize_value": True}),
        (PPOAgent, Box(0, 1, (2, 2)), {"action_mapping": "tanh", "normalize_obs": False}),
        (PPOAgent, Discrete(3, start=5), {}),
        (PPOAgent, MultiDiscrete([2, 3]), {"encoder": nn.Linear(3, 4)}),
        (SACAgent, BOX, {"clip_mean": 0.1}),
        (TQCAgent, BOX, {}),
        (TD3Agent, BOX, {"actor": nn.Linear(3, 2)}),
    ],
)
def test_a_scripted_agent_gives_the_same_actions(agent_type, actions, options):
    agent = agent_type(Box(-9, 9, (3,)), actions, hidden_sizes=(8,), **options)
    obs, was_stock = torch.randn(4, 5, 3) * 3 + 2, agent._is_stock()
    if agent.obs_norm is not None:
        agent.obs_norm.update(obs)
    for weight in agent.actor.parameters():
        nn.init.normal_(weight, std=0.5)
    holder = nn.Sequential(agent)
    for module in (agent, holder):
        torch.jit.save(torch.jit.script(module), file := io.BytesIO())
        scripted = torch.jit.load(io.BytesIO(file.getvalue()))
        for x in (obs, obs[0, 0]):
            assert_close(scripted(x), agent(x))
    assert holder[0] is agent
    assert agent._is_stock() == was_stock


def test_an_agent_with_structured_observations_is_pointed_to_export():
    with pytest.raises(TypeError, match=r"one vector.*torchnorm\.export"):
        torch.jit.script(lively_agent())
