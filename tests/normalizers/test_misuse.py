"""Ways of using a normalizer that would give wrong numbers without a word."""

import copy

import pytest
import torch
from tensordict import from_modules
from torch import nn

import torchnorm
from tests.support.truth import assert_close
from torchnorm import ObsNorm, RewardNorm
from torchnorm.normalizers import calls

X = torch.arange(12.0).view(4, 3) + 100


def test_training_on_statistics_without_data_warns(device):
    policy = nn.Sequential(ObsNorm(3), nn.Linear(3, 1)).to(device)
    with pytest.warns(RuntimeWarning, match="before the first gradient step"):
        for _ in range(2):
            policy(X).sum().backward()


@pytest.mark.filterwarnings("error")
def test_collecting_a_first_rollout_or_finding_shapes_does_not(device):
    norm, frozen = ObsNorm(3).to(device), ObsNorm(3).to(device).freeze()
    norm(torch.zeros(2, 3))
    for _ in range(3):
        norm(X[:1]), frozen(X)
        with torch.no_grad():
            norm(X)
    norm.update(X)
    assert norm(X).abs().max() < 2


def stacked(make):
    template, weights = make().to("meta"), from_modules(make(), make(), as_module=True)

    def run(own_weights, x):
        with own_weights.to_module(template):
            return template(x)

    return lambda x: torch.vmap(run, (0, None))(weights, x)


def test_stacked_copies_of_a_normalizer_warn_and_one_outside_the_stack_works(recwarn):
    (norm := ObsNorm(3)).update(X)
    assert stacked(lambda: nn.Linear(3, 1))(norm(X)).shape == (2, 4, 1) and not recwarn
    with pytest.warns(RuntimeWarning, match="outside the stacked networks"):
        stacked(lambda: nn.Sequential(copy.deepcopy(norm), nn.Linear(3, 1)))(X)


@pytest.mark.parametrize("word,result", [("false", torch.nan), ("True", 0.0)])
def test_a_flag_given_as_a_word_means_that_word(word, result):
    assert_close(ObsNorm((), zero_nan=word)(torch.nan), result)
    with pytest.raises(ValueError, match="zero_nan must be True or False"):
        RewardNorm(zero_nan="off")


def test_a_copy_from_before_the_first_step_can_take_the_originals_buffers():
    model = nn.ModuleList([nn.Linear(1, 1), RewardNorm()])
    average = torch.optim.swa_utils.AveragedModel(model)
    model[1].update(torch.arange(4.0), False)
    average.update_parameters(model)
    assert average.module[1].running_mean == 1.5
    assert average.module[1].observe(torch.ones(7), False).shape == (7,)


def test_entries_of_out_that_lie_apart_are_not_compared_in_pairs(monkeypatch):
    x = {str(i): torch.ones(2, 1) for i in range(50)}
    compared, overlap = [], calls._overlap
    monkeypatch.setattr(calls, "_overlap", lambda *pair: compared.append(1) or overlap(*pair))
    torchnorm.ObsNorm(dict.fromkeys(x, 1)).eval()(x, out=copy.deepcopy(x))
    assert len(compared) <= len(x)
