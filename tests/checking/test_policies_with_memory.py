"""A user's policy with memory, written in each of the ways, in every tool."""

import collections
import copy

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import torchnorm
from tests.support.truth import assert_close, assert_same, snapshot
from torchnorm.agents import RecurrentAgent
from torchnorm.saving.readers import open_file

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
STEPS = torch.randn(12, 1, 3, generator=torch.Generator().manual_seed(1))


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.cell, self.head = torchnorm.ObsNorm(3), nn.LSTMCell(3, 3), nn.Linear(3, 1)
        self.norm.update(torch.randn(99, 3) * 2)
        self.head.weight.data *= 5


class InAttributes(Layers):
    def __init__(self):
        super().__init__()
        self.state = None

    def reset(self):
        self.state = None

    def forward(self, obs):
        self.state = self.cell(self.norm(obs), self.state)
        return self.head(self.state[0])


class ForOneRobot(Layers):
    def __init__(self):
        super().__init__()
        self.register_buffer("h", torch.zeros(1, 3))
        self.register_buffer("c", torch.zeros(1, 3))

    @torch.jit.export
    def reset_memory(self):
        self.h.zero_()
        self.c.zero_()

    def forward(self, obs):
        h, c = self.cell(self.norm(obs), (self.h, self.c))
        self.h.copy_(h.detach())
        self.c.copy_(c.detach())
        return self.head(h)


class InADict(Layers):
    def forward(self, inputs):
        h, c = self.cell(self.norm(inputs["obs"]), (inputs["first"], inputs["second"]))
        return self.head(h), c, h  # in another order than they are taken


class AsAnArgument(Layers):
    def forward(self, obs, state=None):
        given = state and [x[0] for x in state]  # with the batch in the middle, as nn.LSTM has it
        h, c = self.cell(self.norm(obs), given)
        return self.head(h), (h[None], c[None])


class UnderAnotherName(AsAnArgument):
    def reset(self, dones=None):
        pass

    def forward(self, obs, mask=None, hc=None):
        action, state = super().forward(obs, hc)
        return action, state, action * 2


class InAList(InAttributes):
    def forward(self, obs):
        self.state = list(self.cell(self.norm(obs), self.state))
        return self.head(self.state[0])


def scripted():
    return torch.jit.script(ForOneRobot())


WAYS = [InAttributes, ForOneRobot, InADict, AsAnArgument, UnderAnotherName, InAList]


def pendulum(steps=7):
    return gym.make("Pendulum-v1", max_episode_steps=steps)


@torch.no_grad()
def true_return(env, seed):
    policy, obs, total, done = InAttributes(), env.reset(seed=seed)[0], 0, False
    while not done:
        obs, reward, _, done, _ = env.step(policy(torch.tensor(obs)[None])[0].numpy())
        total += reward
    return total


@pytest.mark.parametrize("make", [*WAYS, scripted])
def test_evaluate_resets_the_memory_alone_and_in_a_batch_and_gives_it_back(make):
    policy = make()
    if make in (ForOneRobot, scripted):
        policy(STEPS[0])
    before = snapshot(policy)
    assert_close(
        torchnorm.evaluate(policy, pendulum, 3).returns,
        [true_return(pendulum(), s) for s in range(3)],
        1e-4,
    )
    batch = gym.vector.SyncVectorEnv([pendulum, lambda: pendulum(4)])
    expected = []
    for i, steps in enumerate((7, 4)):
        expected.append([true_return(env := pendulum(steps), i), true_return(env, None)])
    assert_close(torchnorm.evaluate(policy, batch, 4).returns, np.ravel(expected, "F"), 1e-4)
    assert_same(snapshot(policy), before)
    assert getattr(policy, "state", None) is None


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("steps", [7, 200])
@pytest.mark.parametrize("make", [*WAYS, scripted])
def test_it_is_saved_and_verified_with_nothing_unchecked(make, steps, tmp_path):
    torchnorm.save(make(), tmp_path / "a.pt", env=lambda: pendulum(steps), step_model=300)
    report = torchnorm.verify(tmp_path / "a.pt", lambda: pendulum(steps), into=make())
    assert report.ok and not report.unchecked


class Drops(InAttributes):
    def forward(self, obs):
        self.reset()
        return super().forward(obs)


class HasNoMemory(Layers):
    def forward(self, obs):
        return self.head(self.cell(self.norm(obs))[0])


class NeverForgets(InAttributes):
    def reset(self):
        pass


class HasNoReset(InAttributes):
    reset = None


class OtherCode(InAttributes):
    def forward(self, obs):
        return super().forward(obs).tanh()


@pytest.mark.parametrize("steps", [7, 200])
@pytest.mark.parametrize(
    "make,cause",
    [
        (Drops, "drops that at every step"),
        (HasNoMemory, "drops that at every step"),
        (NeverForgets, "survives a reset"),
        (HasNoReset, "survives a reset"),
        (OtherCode, "changed code"),
    ],
)
def test_verify_names_what_has_become_of_the_memory(make, cause, steps, tmp_path):
    torchnorm.save(InAttributes(), tmp_path / "a.pt", env=pendulum(steps), step_model=False)
    (finding,) = torchnorm.verify(tmp_path / "a.pt", pendulum(steps), into=make()).findings
    assert finding.cause == "different_actions" and cause in finding.message


def expected_actions():
    policy = InAttributes()
    return torch.stack([policy(obs) for obs in STEPS]).detach()


@pytest.mark.parametrize("like", [None, "isaaclab"])
@pytest.mark.parametrize("make", WAYS)
def test_an_onnx_export_takes_the_state_and_starts_from_zeros(make, like, tmp_path):
    policy = make()
    if make in (InAttributes, ForOneRobot):
        policy(STEPS[0])  # a used state
    torchnorm.export(policy, path := tmp_path / "a.onnx", 3, like=like, observations=STEPS[:, 0])
    loaded = torchnorm.load(path)
    assert_close([loaded.act(obs) for obs in STEPS], expected_actions())
    if like:
        session = onnxruntime.InferenceSession(path)
        ports = {port.name: port.shape for port in (*session.get_inputs(), *session.get_outputs())}
        states = dict.fromkeys(("h_in", "c_in", "h_out", "c_out"), [1, 1, 3])  # noqa: RUF024
        assert ports == {"obs": [1, 3], "actions": [1, 1], **states}


@pytest.mark.parametrize(
    "make,like",
    [
        (InAttributes, None),
        (ForOneRobot, None),
        (scripted, None),
        *((way, "isaaclab") for way in WAYS),
    ],
)
def test_a_torchscript_export_keeps_a_fresh_state_inside(make, like, tmp_path):
    policy = make()
    if make in (InAttributes, ForOneRobot, scripted):
        policy(STEPS[0])
    torchnorm.export(policy, tmp_path / "a.jit", 3, like=like)
    loaded = torch.jit.load(tmp_path / "a.jit")
    for _ in range(2):
        assert_close(torch.stack([loaded(obs) for obs in STEPS]), expected_actions())
        loaded.reset_memory() if make is scripted else loaded.reset()


def test_a_state_that_does_not_start_at_zero_is_exported_as_its_difference(tmp_path):
    class StartsAtOne(ForOneRobot):
        def reset_memory(self):
            self.h.fill_(1)
            self.c.zero_()

    torchnorm.export(policy := StartsAtOne(), tmp_path / "a.onnx", 3)
    policy.reset_memory()
    loaded = torchnorm.load(tmp_path / "a.onnx")
    assert_close([loaded.act(obs) for obs in STEPS], torch.stack([policy(obs) for obs in STEPS]))


def test_the_manuals_dict_keeps_its_inputs_and_takes_the_step_model_along(tmp_path):
    names = {"observations": ["cos", "sin", "speed"]}
    torchnorm.save(InADict(), tmp_path / "a.pt", env=pendulum(200), names=names)
    policy = torchnorm.load(tmp_path / "a.pt", into=InADict())
    torchnorm.export(
        copy.deepcopy(policy), path := tmp_path / "a.onnx", {"obs": 3, "first": 3, "second": 3}
    )
    assert [port.name for port in onnxruntime.InferenceSession(path).get_inputs()] == [
        "first",
        "obs",
        "second",
    ]
    loaded = torchnorm.load(path)
    assert_close([loaded.act(obs) for obs in STEPS], expected_actions())
    _, info = open_file(path).for_diagnosis()
    assert info.names["observations"] == {"obs": names["observations"]}
    assert_close(info.step_model.mean, open_file(tmp_path / "a.pt").info.step_model.mean)


class Hidden(Layers):
    """Its memory is in a closure, where nothing can find it."""

    def __init__(self):
        super().__init__()
        seen = []
        self.reset, self.count = seen.clear, lambda: seen.append(1) or len(seen)

    def forward(self, obs):
        return self.head(self.norm(obs)) + self.count()


def test_a_memory_that_cannot_be_found_is_refused_in_a_batch_and_in_an_export(tmp_path):
    with pytest.raises(TypeError, match="one memory for all environments"):
        torchnorm.evaluate(Hidden(), gym.vector.SyncVectorEnv([pendulum] * 2), 2)
    with pytest.raises(TypeError, match="a file would lose it"):
        torchnorm.export(Hidden(), tmp_path / "a.onnx", 3)
    assert not (tmp_path / "a.onnx").exists()


def test_the_command_exports_a_saved_module_with_memory(cli):
    torchnorm.save(InADict(), "a.pt", env=pendulum(200), step_model=False)
    cli(f"export a.pt a.onnx --policy {__name__}:InADict --like isaaclab --input-names x h c")
    ports = onnxruntime.InferenceSession("a.onnx").get_inputs()
    loaded = torchnorm.load("a.onnx")
    assert [port.name for port in ports] == ["x", "h", "c"]
    assert_close([loaded.act(obs) for obs in STEPS], expected_actions())


class Frames:
    def __init__(self):
        self.seen = collections.deque(maxlen=7)

    def reset(self):
        self.seen.clear()


class Counting(Layers):
    """Holds still at first, and then acts on the mean of some frames, through an agent."""

    def __init__(self):
        super().__init__()
        self.frames, self.agent = Frames(), RecurrentAgent(3, 1, rnn_size=4, normalize_obs=False)
        self.reset()

    def reset(self):
        self.time = 0
        self.frames.reset()
        self.agent.reset()

    def forward(self, obs):
        self.time += 1
        self.frames.seen.append(self.norm(obs))
        return torch.tensor(self.agent.act(sum(self.frames.seen))) * (self.time > 3)


def test_a_memory_in_numbers_containers_and_other_objects_is_given_back_and_kept_apart():
    policy = Counting()
    for obs in STEPS[:5]:
        policy(obs)
    untouched = copy.deepcopy(policy)
    alone = torchnorm.evaluate(policy, pendulum, 2).returns
    assert_close(
        torchnorm.evaluate(policy, gym.vector.SyncVectorEnv([pendulum] * 2), 2).returns, alone, 1e-4
    )
    assert_same(policy(STEPS[5]), untouched(STEPS[5]))


class HoldsStill(Layers):
    def __init__(self):
        super().__init__()
        self.time = 0

    def forward(self, obs):
        self.time += 1
        return self.head(self.norm(obs)) * (self.time > 50)


class FillsItsHistory(Layers):
    history = None

    def reset(self):
        self.history = None

    def forward(self, obs):
        self.history = obs if self.history is None else (self.history + obs) / 2
        return self.head(self.norm(self.history))


@pytest.mark.parametrize(
    "make,cause",
    [
        (Counting, "'time' is of the type int"),
        (HoldsStill, "'time' is of the type int"),
        (FillsItsHistory, "does not start as tensors"),
    ],
)
def test_a_memory_that_a_file_would_freeze_is_refused_by_name(make, cause, tmp_path):
    with pytest.raises(TypeError, match=cause):
        torchnorm.export(make(), tmp_path / "a.jit", 3)


def test_a_state_that_nothing_clears_or_that_cannot_be_passed_is_refused():
    class TakesTwo(Layers):
        def forward(self, obs, h, c):
            return self.cell(obs, (h, c))

    with pytest.raises(TypeError, match=r"Give the outermost module a reset\(\)"):
        torchnorm.evaluate(HasNoReset(), pendulum, 2)
    with pytest.raises(TypeError, match=r"further arguments \['h', 'c'\]"):
        torchnorm.evaluate(TakesTwo(), pendulum, 2)


def test_an_optional_state_entry_is_found_and_a_sampled_action_is_no_state():
    class Optional(Layers):
        def forward(self, inputs):
            state = inputs.get("state")
            h, c = self.cell(self.norm(inputs["obs"]), None if state is None else state.chunk(2, 1))
            return self.head(h) * inputs.get("gain", 1), torch.cat([h, c], 1)

    class CleanRL(Layers):
        def forward(self, obs, action=None):
            mean = self.head(self.norm(obs))
            return (action := mean if action is None else action), action - mean

    def in_a_dict():
        space = gym.spaces.Dict(obs=pendulum().observation_space)
        return gym.wrappers.TransformObservation(pendulum(), lambda obs: {"obs": obs}, space)

    assert_close(
        torchnorm.evaluate(Optional(), in_a_dict, 1).returns, [true_return(pendulum(), 0)], 1e-4
    )
    plain = nn.Sequential((layers := Layers()).norm, layers.head)
    assert torchnorm.evaluate(CleanRL(), pendulum, 1) == torchnorm.evaluate(plain, pendulum, 1)


def test_an_agents_own_methods_keep_its_memory(tmp_path):
    agent = RecurrentAgent(3, pendulum().action_space, rnn_size=4, normalize_obs=False)
    expected, actions = torchnorm.evaluate(agent, pendulum, 1), [agent.act(obs) for obs in STEPS]
    for part in agent, agent.forward, agent.act:
        assert torchnorm.evaluate(agent, pendulum, 1, policy=part) == expected
    torchnorm.export(agent, tmp_path / "a.onnx", policy=agent.act)
    torchnorm.save(agent, tmp_path / "a.pt")
    for loaded in (
        torchnorm.load(tmp_path / "a.onnx"),
        torchnorm.load(tmp_path / "a.pt", into=agent),
    ):
        assert_close([loaded.act(obs) for obs in STEPS], actions)
