"""Programs keep working, and files keep opening. Add to what is pinned here; never change it."""

import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import torchnorm
from tests.support.envs import Camera
from tests.support.truth import assert_close
from torchnorm.agents import PPOAgent
from torchnorm.cli import _COMMANDS, _runs
from torchnorm.training import PPO, SAC, resume

HERE = Path(__file__).parent
FILES = HERE / "format_1"
PACKAGES = ["", ".agents", ".importers", ".training", ".wrappers", ".wrappers.vector"]


def signature(function):
    full = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in full.parameters.values() if p.name != "self"]
    text = str(inspect.Signature(bare))
    return re.sub(r"<object object at \w+>", "...", text)


def own_members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("torchnorm")]
    return sorted({name for base in ours for name in vars(base) if not name.startswith("_")})


def surface():
    for package in PACKAGES:
        module = importlib.import_module(f"torchnorm{package}")
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value) and issubclass(value, Exception):
                yield f"{path}({value.__base__.__name__})"
                continue
            yield path + signature(value.__init__ if inspect.isclass(value) else value)
            for member in own_members(value) if inspect.isclass(value) else []:
                attribute = getattr(value, member)
                yield f"{path}.{member}{signature(attribute) if callable(attribute) else ''}"
    for options in (PPO._CONFIG, SAC._CONFIG, _runs.Run):
        yield from (
            f"{options.__name__}.{f.name}={f.default!r}" for f in dataclasses.fields(options)
        )
    yield from (f"torchnorm {name} {signature(function)}" for name, function in _COMMANDS.items())


def test_public_names_and_signatures_are_the_pinned_ones():
    assert list(surface()) == (HERE / "public_surface.txt").read_text().splitlines()


def expected(name):
    return json.loads((FILES / "expected.json").read_text())[name]


@pytest.mark.parametrize(
    "name", ["state_dict.pt", "whole_agent.pt", "ppo_trainer.pt", "sac_trainer.pt"]
)
def test_format_1_agents_act_as_they_did(name):
    case = expected(name)
    assert_close(torchnorm.load(FILES / name).act(case["obs"]), case["actions"])


def test_format_1_files_open_with_plain_torch():
    assert isinstance(torch.load(FILES / "whole_agent.pt"), PPOAgent)
    spaces = {"velocity": 2, "mode": Camera().observation_space["mode"]}, Camera().action_space
    agent, case = PPOAgent(*spaces, hidden_sizes=(4,)), expected("state_dict.pt")
    agent.load_state_dict(torch.load(FILES / "state_dict.pt"))
    assert_close(agent.act(case["obs"]), case["actions"])


@pytest.mark.filterwarnings("ignore:.*did not return")  # another processor may round differently
@pytest.mark.parametrize("name", ["ppo_trainer.pt", "sac_trainer.pt"])
def test_format_1_trainers_go_on(name):
    trainer = resume(FILES / name, progress=False, device="cpu")
    assert (trainer.steps, trainer._storage.size) == (100, expected(name)["stored"])
    assert all(optimizer.state for optimizer in trainer._optimizers.values())
    assert trainer.learn(50).agent.reward_norm.running_count == 150


def normalizer_family():
    family = [torchnorm.ObsNorm(()), torchnorm.RewardNorm(), torchnorm.ValueNorm()]
    return nn.ModuleList([*family, torchnorm.PopArt(nn.Linear(1, 1)), torchnorm.PercentileScale()])


def test_format_1_normalizers_bring_their_formulas():
    family, case = normalizer_family(), expected("normalizers.pt")
    family.load_state_dict(torch.load(FILES / "normalizers.pt"))
    assert_close(torch.stack([norm(case["input"]) for norm in family]), case["outputs"])
    assert family[0].is_frozen and family[1].gamma == 0.9
