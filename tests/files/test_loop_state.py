"""`state=`: the rest of a user's own loop, in the agent's file."""

import copy
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import torchnorm
from tests.support.processes import python
from tests.support.runs import lively_agent
from tests.support.truth import assert_same, snapshot
from torchnorm import CheckpointError, ObsNorm


def loop(seed, width=2):
    """A module and a state, after one step of training."""
    torch.manual_seed(seed)
    module, rng = nn.Sequential(ObsNorm(3), nn.Linear(3, width)), np.random.default_rng(seed)
    optimizer = torch.optim.Adam(module.parameters(), 0.1 + seed)
    module[0].update(x := torch.randn(8, 3))
    module(x).sum().backward()
    optimizer.step()
    arrays = [
        rng.random((4, 3)),
        rng.random((4, 3)).T,
        rng.random(6)[::2],
        np.array(seed),
        np.zeros(0),
    ]
    tensors = [torch.randn(3, 2).T, torch.randn((), requires_grad=True), torch.randn(5).bfloat16()]
    return module, {
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3 + seed]),
        "replay": {"arrays": arrays, "tensors": tensors, "position": seed},
        "generators": [
            rng,
            torch.Generator().manual_seed(seed),
            random.Random(seed),
            np.random.RandomState(seed),
        ],
        "returns": [1.5] * seed,
        "step": np.int64(seed),
        7: (seed, "text", None),
    }


def values(state):
    """All that the state holds, with a draw from a copy of each generator."""
    rng, generator, *others = state["generators"]
    draws = [copy.deepcopy(one).random() for one in (rng, *others)]
    objects = [state[name].state_dict() for name in ("optimizer", "schedule")]
    plain = [state[key] for key in ("returns", "step", 7)]
    return copy.deepcopy([objects, state["replay"], draws, generator.get_state(), plain])


def global_draws():
    return [random.random(), np.random.random(), torch.rand(())]


def test_every_kind_of_entry_comes_back_in_place(tmp_path):
    module, state = loop(3)
    torchnorm.save(module, tmp_path / "run.pt", state=state)
    draws, (other, filled) = global_draws(), loop(1)
    arrays = [*filled["replay"]["arrays"], *filled["replay"]["tensors"]]
    torchnorm.load(tmp_path / "run.pt", into=other, state=filled)
    assert_same(
        [snapshot(other), values(filled), global_draws()], [snapshot(module), values(state), draws]
    )
    assert_same(arrays, [*state["replay"]["arrays"], *state["replay"]["tensors"]])


def test_the_file_of_an_agent_with_a_state_and_a_probe_opens_as_any_other(tmp_path):
    agent, state = lively_agent(env=gym.make("Pendulum-v1")), {"replay": torch.zeros(3)}
    torchnorm.save(agent, tmp_path / "a.pt", env="Pendulum-v1", state={"replay": torch.ones(3)})
    assert len(torchnorm.verify(tmp_path / "a.pt").passed) == 2
    assert_same(snapshot(torchnorm.load(tmp_path / "a.pt", state=state)), snapshot(agent))
    assert state["replay"].tolist() == [1, 1, 1]


class Unsaveable:
    def state_dict(self):
        return {"function": print}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    "entry",
    [
        print,
        range(3),
        np.array([None]),
        torch.eye(2).to_sparse(),
        Unsaveable(),
        gym.make("CartPole-v1"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_its_key_and_the_old_file_stays(entry, tmp_path):
    (path := tmp_path / "run.pt").write_bytes(b"old")
    with pytest.raises(TypeError, match=r"state\['more'\]\[1\]"):
        torchnorm.save(ObsNorm(3), path, state={"more": [torch.ones(1), entry]})
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


class Refusing(nn.Module):
    def load_state_dict(self, state):
        if state:
            raise RuntimeError("not mine")


@pytest.mark.parametrize(
    "change,complaint",
    [
        (lambda state: state.pop("schedule"), r"also has state\['schedule'\]"),
        (lambda state: state.update(extra=1), r"has no state\['extra'\]"),
        (
            lambda state: state["replay"]["tensors"].__setitem__(2, torch.ones(6)),
            r"\['tensors'\]\[2\] is a tensor of shape \(6,\)",
        ),
        (
            lambda state: state.update(optimizer=loop(1, width=5)[1]["optimizer"]),
            r"\['optimizer'\] is Adam",
        ),
        (lambda state: state.update(last=Refusing()), r"state\['last'\]: not mine"),
        (lambda state: None, "size mismatch"),
    ],
)
def test_a_load_that_does_not_fit_names_the_entry_and_changes_nothing(change, complaint, tmp_path):
    module, state = loop(3)
    torchnorm.save(module, tmp_path / "run.pt", state={**state, "last": nn.Linear(1, 1)})
    other, filled = loop(1)
    other = loop(1, width=5)[0] if complaint == "size mismatch" else other
    given = {**filled, "last": nn.Linear(1, 1)}
    change(given)
    before = snapshot(other), values(filled), torch.get_rng_state()
    with pytest.raises(CheckpointError, match=complaint):
        torchnorm.load(tmp_path / "run.pt", into=other, state=given)
    assert_same((snapshot(other), values(filled), torch.get_rng_state()), before)


def test_a_damaged_array_stops_a_load_with_state_and_no_other(tmp_path):
    path, marker = tmp_path / "run.pt", np.frombuffer(b"a marker" * 4, np.uint8)
    torchnorm.save(ObsNorm(3), path, state={"first": torch.ones(2), "second": marker})
    path.write_bytes(path.read_bytes().replace(b"a marker", b"a damage", 1))
    state = {"first": torch.zeros(2), "second": np.zeros(32, np.uint8)}
    with pytest.raises(CheckpointError, match="damaged"):
        torchnorm.load(path, into=ObsNorm(3), state=state)
    assert not state["first"].any() and not state["second"].any()
    assert torchnorm.load(path, into=ObsNorm(3)).running_var.tolist() == [1, 1, 1]


PEAK = """
import resource, sys, numpy as np, torchnorm
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
norm, before = torchnorm.ObsNorm(3), peak()
state = {"replay": np.full(int(sys.argv[2]), 1, np.uint8)}
torchnorm.save(norm, sys.argv[1], state=state)
state["replay"][:] = 0
torchnorm.load(sys.argv[1], into=norm, state=state)
print((peak() - before) / state["replay"].nbytes, state["replay"].min())
"""


@pytest.mark.parametrize("size", [1 << 28, pytest.param(1 << 30, marks=pytest.mark.slow)])
def test_memory_holds_a_buffer_only_once(size, tmp_path):
    share, least = python("-c", PEAK, tmp_path / "run.pt", size).stdout.split()
    print(share)
    assert float(share) < 1.2 and least == "1"


def test_a_scheduler_keeps_its_counter(tmp_path):
    def loop():
        optimizer, kinds = torch.optim.SGD(module.parameters(), 1.0), torch.optim.lr_scheduler
        parts = [kinds.ConstantLR(optimizer), kinds.MultiStepLR(optimizer, [0, 1])]
        return {"optimizer": optimizer, "schedule": kinds.SequentialLR(optimizer, parts, [1])}

    module = torch.nn.BatchNorm1d(2)
    torchnorm.save(module, tmp_path / "run.pt", state={**loop(), "best": module.state_dict()})
    torchnorm.load(
        tmp_path / "run.pt", into=module, state=(state := {**loop(), "best": module.state_dict()})
    )
    whole = loop()
    for one in (state, whole) * 2:
        one["optimizer"].step()
        one["schedule"].step()
    assert state["schedule"].get_last_lr() == whole["schedule"].get_last_lr()
