"""`torchnorm inspect` with two files."""

import json

import pytest
import torch
from rsl_rl.modules import EmpiricalNormalization
from torch import nn

import torchnorm
from torchnorm import ObsNorm, RewardNorm

DATA = torch.tensor([[0.0, 10, -1], [2, 30, 1]])


def saved(path, data, names=None, name="norm", **settings):
    policy = nn.ModuleDict({name: ObsNorm(data.shape[1], eps=0, **settings)})
    policy[name].update(data)
    torchnorm.save(policy, path, names=names)


def test_shifts_are_in_the_first_files_deviations_with_the_largest_first(cli):
    saved("a.pt", DATA, {"observations": ["x", "y", "z"]})
    saved("b.pt", DATA * torch.tensor([1, 1, 2]) + torch.tensor([0, 30, 0]), name="other", clip=5)
    assert cli("inspect a.pt b.pt").out.splitlines() == [
        "norm and other: 2 of 3 features differ; counts 2 and 2",
        "  clip: 10.0 and 5.0",
        "  feature 1 (y): mean +3 std, std times 1",
        "  feature 2 (z): mean +0 std, std times 2",
    ]
    (compared,) = json.loads(cli("inspect a.pt b.pt --json").out)["compared"]
    assert (compared["mean_shifts"], compared["std_ratios"]) == ([0, 3, 0], [1, 1, 2])
    assert cli("inspect a.pt a.pt").out == "norm: the same mean and std; counts 2 and 2\n"


def test_another_librarys_formula_shows_as_a_difference(cli):
    saved("a.pt", DATA, clip=None)
    (theirs := EmpiricalNormalization(3)).update(DATA)
    torch.save({"obs_norm_state_dict": theirs.state_dict()}, "b.pt")
    (compared,) = json.loads(cli("inspect a.pt b.pt --json").out)["compared"]
    assert compared["std_ratios"] == pytest.approx([1.01, 1.001, 1.01])
    assert compared["settings"]["std_offset"] == [0, 0.01]


def test_what_has_no_counterpart_is_listed(cli):
    saved("a.pt", DATA)
    torch.save(nn.ModuleDict({"norm": ObsNorm(4), "rewards": RewardNorm()}).state_dict(), "b.pt")
    assert cli("inspect a.pt b.pt").out.splitlines() == [
        "norm, of shape (3,): no counterpart, only in the first",
        "norm, of shape (4,): no counterpart, only in the second",
        "rewards, of shape (): no counterpart, only in the second",
    ]
    torch.save(nn.Linear(3, 1).state_dict(), "c.pt")
    assert "c.pt" in (error := cli("inspect a.pt c.pt", 1).err) and "no statistics" in error
