"""`remap` and `keeping_outputs` keep every output, or refuse before they change anything."""

import copy

import pytest
import torch
from torch import nn

import torchnorm
from tests.support.truth import assert_close, assert_same, snapshot
from torchnorm import ObsNorm


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc, self.gru = ObsNorm(3), nn.Linear(3, 3), nn.GRUCell(3, 3)
        self.norm.update(torch.randn(99, 3) + 4)


class Recurrent(Net):
    def forward(self, obs):
        return self.fc(z := self.norm(obs)) + self.gru(z)


class Residual(Net):
    def act(self, obs):
        return torch.distributions.Normal(self.fc(z := self.norm(obs)) + z, 1)


class TwoArguments(Net):
    def forward(self, obs):
        return self.fc(self.norm(obs))

    def value(self, obs, memory):
        return self.gru(self.norm(obs), memory)


class Sampling(Net):
    def forward(self, obs):
        return self.fc(self.norm(obs)) + torch.randn(len(obs), 3)

    def learn(self, obs):
        self.norm.update(obs)


def remap(module, layers):
    torchnorm.remap(module, [2, 0, None], layers=layers)


def keep(module, layers):
    with torchnorm.keeping_outputs(module, layers):
        next(m for m in module.modules() if isinstance(m, ObsNorm)).update(torch.randn(99, 3))


@pytest.mark.parametrize("change", [remap, keep])
@pytest.mark.parametrize(
    "kind,method", [(Recurrent, "forward"), (Residual, "act"), (TwoArguments, "value")]
)
def test_another_reader_of_the_normalizer_is_named(kind, method, change):
    before = snapshot(module := kind())
    with pytest.raises(ValueError, match=f"{kind.__name__}.{method}"):
        change(module, "fc")
    assert_same(snapshot(module), before)


@pytest.mark.parametrize("change", [remap, keep])
def test_noise_and_methods_that_only_learn_are_no_obstacle(change):
    weight = (module := Sampling()).fc.weight.clone()
    change(module, "fc")
    assert not torch.equal(module.fc.weight, weight)


def test_a_reader_of_the_raw_observation_stops_only_a_remap():
    class Skip(Net):
        def forward(self, obs):
            return self.fc(self.norm(obs)) + obs[:, :1]

    keep(module := Skip(), "fc")
    with pytest.raises(ValueError, match="other outputs"):
        remap(module, "fc")


def test_a_tied_target_must_come_along():
    online = nn.Sequential(Net().norm, nn.Linear(3, 2))
    torchnorm.tie(online, target := copy.deepcopy(online))
    before = target(x := torch.randn(9, 3) + 4)
    with pytest.raises(ValueError, match=r"ModuleList\(\[online, target\]\)"):
        keep(online, None)
    keep(nn.ModuleList([online, target]), None)
    assert_close(target(x), before)
