"""Warnings about statistics that would otherwise be silently useless."""

import copy
import warnings

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

from torchnorm import ObsNorm, RewardNorm, ValueNorm
from torchnorm.kernels import torch_backend
from torchnorm.normalizers import alerts

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*has no data yet")
KINDS = [lambda: ObsNorm(()), RewardNorm, ValueNorm]


@pytest.fixture
def few_uses(monkeypatch):
    monkeypatch.setattr(alerts, "MANY_USES", 5)


def call(norm, times):
    for _ in range(times):
        norm(torch.ones(3))


def test_a_target_that_never_had_data_warns_once_after_very_many_calls():
    actor = ObsNorm(3)
    target = copy.deepcopy(actor)
    actor.update(torch.randn(8, 3))
    call(actor, alerts.MANY_USES)
    call(target, alerts.MANY_USES - 1)
    with pytest.warns(RuntimeWarning, match=r"never had data.*tie"):
        call(target, 1)
    call(target, 3)
    target.state_dict()


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_notices_on_every_back_end(device, few_uses, kind):
    with pytest.warns(RuntimeWarning, match="never had data"):
        call(kind().to(device), 5)


def test_statistics_that_were_set_by_hand_or_frozen_count_as_meant(few_uses, recwarn):
    fixed = ObsNorm(3)
    fixed.running_var.fill_(4)
    call(fixed, 9)
    call(ObsNorm(3).freeze(), 9)
    assert not recwarn


def wiped(norm):
    """What Stable-Baselines3's Polyak update does to buffers that both networks share."""
    for name, buffer in norm.named_buffers():
        if name.startswith("running_"):
            buffer.mul_(0).add_(buffer)
    return norm


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("verb", ["forward", "observe", "update"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_wiped_state_warns_once_at_the_next_call(monkeypatch, backend, verb, kind):
    monkeypatch.setenv("TORCHNORM_BACKEND", backend)
    norm = kind()
    flags = (False,) if isinstance(norm, RewardNorm) and verb != "forward" else ()
    getattr(norm, verb)(torch.randn(3), *flags)
    with pytest.warns(RuntimeWarning, match="statistics that no data gives"):
        getattr(wiped(norm), verb)(torch.randn(3), *flags)
    getattr(wiped(norm), verb)(torch.randn(3), *flags)


@pytest.mark.parametrize("look", [lambda norm: norm(torch.ones(40)), ObsNorm.state_dict])
@pytest.mark.parametrize("name", ["running_mean", "running_var", "running_count"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1.0])
def test_a_call_and_a_save_agree_on_what_is_impossible(look, name, value):
    norm = ObsNorm(40)
    norm.update(torch.ones(5, 40))  # a variance of 0 is possible once there are samples
    norm.get_buffer(name)[37] = value
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        look(norm)
    assert len(caught) == ((name, value) != ("running_mean", -1))


def test_where_a_call_cannot_look_the_next_save_does(monkeypatch):
    monkeypatch.setenv("TORCHNORM_BACKEND", "torch")
    monkeypatch.setattr(torch_backend, "is_readable", lambda tensor: False)
    call(norm := wiped(ObsNorm(3)), 2)
    with pytest.warns(RuntimeWarning, match="no data gives"):
        norm.state_dict()


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint8, bool])
def test_an_action_mask_in_a_dict_warns_once_and_names_keys(dtype):
    space = Dict(inner=Dict(legal=Box(0, 1, (4,), dtype)), position=Box(0, 1, (2,)))
    with pytest.warns(UserWarning, match=r"\['inner'\]\['legal'\].*keys=") as caught:
        norm = ObsNorm(space)
    assert len(caught) == 1 and len(norm._leaves()) == 2
    ObsNorm(space, keys=["inner"])
    ObsNorm(Dict(pixels=Box(0, 255, (2,), np.uint8)))
