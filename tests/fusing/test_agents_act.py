"""`act` takes the kernel wherever it can, and gives what the agent's `forward` gives."""

import copy
import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import nn

import torchnorm
from tests.support.processes import ROOT, python
from tests.support.runs import short_run
from tests.support.truth import assert_close, assert_same
from torchnorm.agents import PPOAgent, SACAgent, TD3Agent, TQCAgent

VECTOR, ACTIONS = Box(-9, 9, (5,)), Box(np.float32([-1, 0]), np.float32([0.5, 4]))
GROUPS = Dict(policy=VECTOR, critic=Box(-9, 9, (2, 3), np.float64), flags=MultiBinary(2))
AGENTS = {
    "ppo": lambda: PPOAgent(VECTOR, ACTIONS),
    "tanh": lambda: PPOAgent(VECTOR, ACTIONS, action_mapping="tanh", normalize_obs=False),
    "clips": lambda: PPOAgent(GROUPS, ACTIONS, clip_actions=0.3, clip_observations=2),
    "matrix of doubles": lambda: PPOAgent(VECTOR, Box(-0.1, 0.1, (2, 3), np.float64)),
    "discrete": lambda: PPOAgent(Tuple([VECTOR, VECTOR]), Discrete(4, start=-2)),
    "multidiscrete": lambda: PPOAgent(GROUPS, MultiDiscrete([2, 5, 3]), normalized_keys=["critic"]),
    "actor_keys": lambda: PPOAgent(GROUPS, ACTIONS, actor_keys=["policy"]),
    "layout": lambda: PPOAgent(
        GROUPS,
        ACTIONS,
        layout=[{"key": k, "normalized": k != "flags"} for k in reversed(GROUPS.spaces)],
    ),
    "own actor": lambda: PPOAgent(
        VECTOR, ACTIONS, actor=nn.Sequential(nn.LayerNorm(5), nn.Dropout(), nn.Linear(5, 2))
    ),
    "sac": lambda: SACAgent(GROUPS, ACTIONS, clip_mean=0.2),
    "tqc": lambda: TQCAgent(VECTOR, ACTIONS, hidden_sizes=()),
    "td3": lambda: TD3Agent(VECTOR, ACTIONS),
}


def sample(agent, rows):
    generator = np.random.default_rng(rows)
    entries = (generator.normal(1, 3, (rows, *leaf.shape)) for _, leaf in agent._obs_spec.leaves())
    return torchnorm.spaces.assemble(agent._obs_spec, entries)


def lively(kind):
    agent = AGENTS[kind]()
    if agent.obs_norm is not None:
        agent.obs_norm.update(sample(agent, 50))
    for layer in agent.actor.modules():
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
    return agent


@pytest.fixture
def torch_layers(monkeypatch):
    """Counts the linear layers that run in torch."""
    calls, real = [], nn.functional.linear
    for place in "torch.nn.functional.linear", "torchnorm.agents.networks.linear":
        monkeypatch.setattr(place, lambda *arguments: calls.append(1) or real(*arguments))
    return calls


def check(agent, obs, torch_layers, by_kernel=True):
    torch_layers.clear()
    action = agent.act(obs)
    assert bool(torch_layers) != by_kernel
    assert action.dtype == agent._action_spec.dtype
    assert_close(action, copy.deepcopy(agent).eval()(obs))


@pytest.mark.parametrize("kind", AGENTS)
def test_every_agent_of_vectors_acts_by_the_kernel(kind, torch_layers):
    agent = lively(kind)
    obs = sample(agent, 21)
    for convert in lambda x: x, lambda x: x[0], lambda x: torch.from_numpy(x).float():
        check(agent, torchnorm.spaces.map_entries(convert, obs, agent._obs_spec), torch_layers)
    assert_close(torchnorm.fuse(agent)(obs), agent.act(obs))
    assert_close(agent._quick_actor_output(obs), agent.eval()._actor_output(obs))


def test_a_robots_only_entry_may_come_without_its_dict(torch_layers):
    agent = lively("actor_keys")
    check(agent, sample(agent, 3)["policy"], torch_layers)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "run", sorted((ROOT / "tests" / "data" / "robots").iterdir()), ids=lambda p: p.name
)
def test_imported_agents_act_by_the_kernel(run, torch_layers):
    agent = torchnorm.load(next(p for p in sorted(run.rglob("*")) if p.suffix in (".pt", ".pth")))
    check(agent, sample(agent, 5), torch_layers)


@pytest.mark.parametrize(
    "part", ["", "obs_norm", "actor.encoder.concat", "actor.layers.1", "actions"]
)
def test_a_hook_is_run_by_torch_until_it_is_removed(part, torch_layers):
    agent = lively("ppo")
    check(agent, obs := sample(agent, 3), torch_layers)
    with agent.get_submodule(part).register_forward_hook(lambda module, x, y: y / 2):
        check(agent, obs, torch_layers, by_kernel=False)
    check(agent, obs, torch_layers)


def test_a_global_hook_is_run_too(torch_layers):
    agent = lively("ppo")
    check(agent, obs := sample(agent, 3), torch_layers)
    with nn.modules.module.register_module_forward_hook(lambda module, x, y: y / 2):
        check(agent, obs, torch_layers, by_kernel=False)


def test_a_subclass_and_a_cast_agent_act_in_torch(torch_layers):
    class Timid(PPOAgent):
        def forward(self, obs):
            return super().forward(obs) / 2

    agent = lively("ppo")
    check(agent, obs := sample(agent, 3), torch_layers)
    check(agent.double(), obs, torch_layers, by_kernel=False)
    check(agent.float(), obs, torch_layers)
    check(Timid(VECTOR, ACTIONS), obs, torch_layers, by_kernel=False)


def test_a_remapped_agent_takes_its_new_observation(torch_layers):
    agent = lively("ppo")
    before = agent.act(obs := sample(agent, 3))
    torchnorm.remap(agent, [4, 3, None, 2, 1, 0])
    check(agent, wider := obs[:, [4, 3, 0, 2, 1, 0]], torch_layers)
    assert_close(agent.act(wider), before)
    with pytest.raises(ValueError, match=r"trailing shape \(6,\)"):
        agent.act(obs)


@pytest.mark.parametrize("kind", ["ppo", "own actor"])
def test_a_copy_or_a_file_holds_nothing_of_the_kernel(kind):
    agent = lively(kind)
    action = agent.act(obs := sample(agent, 3))
    torch.save(agent, file := io.BytesIO())
    assert b"fusing" not in file.getvalue()
    copies = copy.deepcopy(agent), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    agent.obs_norm.reset()
    assert_same([other.act(obs) for other in copies], [action] * 2)


def test_a_freed_weight_is_refused_by_name():
    agent = lively("ppo")
    agent.act(obs := sample(agent, 3))
    agent.actor.layers[2].weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"'actor\.layers\.2\.weight' has no memory"):
        agent.act(obs)


@pytest.mark.parametrize("kind", ["ppo", "sac", "td3"])
def test_rollouts_and_evaluation_run_no_layer_in_torch(kind, torch_layers):
    options = {} if kind == "ppo" else {"learning_starts": 0, "train_every": 50}
    trainer = short_run(kind, "Pendulum-v1", **options).learn(20)
    for env in "Pendulum-v1", gym.make_vec("Pendulum-v1", 2):
        torch_layers.clear()
        trainer.learn(5)
        trainer.agent.obs_norm.update(torch.randn(9, 3))
        torchnorm.evaluate(trainer.agent, env, 1)
        assert not torch_layers


FALLS_BACK = """
import numpy as np, torch, torchnorm
from gymnasium.spaces import Box
from torchnorm.agents import PPOAgent
agent, x = PPOAgent(Box(-9, 9, (3,)), Box(-1, 1, (2,))), np.float32([[1, 2, 3], [3, 4, 9]])
calls = [
    lambda: agent.obs_norm.observe(x).tolist() == [[-1] * 3, [1] * 3],
    lambda: agent.reward_norm.observe([1.0, 3.0], False).tolist() == [1, 3],
    lambda: np.allclose(agent.act(x), agent(x).detach()),
    lambda: np.allclose(torchnorm.fuse(agent)(x), agent(x).detach()),
]
print(calls.pop({first})(), *(call() for call in calls))
"""


@pytest.mark.parametrize("first", [0, 1, 2])
def test_a_kernel_that_cannot_be_compiled_gives_way_to_plain_torch(first):
    code = FALLS_BACK.format(first=first)
    result = python("-W", "always", "-c", code, env={"NUMBA_DISABLE_JIT": "1"})
    assert result.stdout.split() == ["True"] * 4
    assert result.stderr.count("slower plain-torch path") == 1


def test_a_normalizer_that_is_given_later_is_followed():
    agent = lively("tanh").eval()
    obs = sample(agent, 4)
    before = agent.act(obs)
    agent.obs_norm = lively("ppo").obs_norm
    assert_close(agent.act(obs), agent(obs))
    assert np.abs(agent.act(obs) - before).max() > 1e-3
