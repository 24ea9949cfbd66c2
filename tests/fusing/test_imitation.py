"""A policy with one range for its inputs and one for its actions."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import torchnorm
from tests.support.truth import assert_close
from torchnorm import ObsNorm, fuse

STATES = np.random.default_rng(0).normal(5, 2, (70, 4)).astype(np.float32)
ACTIONS = np.random.default_rng(1).lognormal(size=(70, 3, 2))


class Imitator(nn.Module):
    def __init__(self, actions, to_chunks):
        super().__init__()
        self.state_norm, self.action_norm = map(ObsNorm.from_quantiles, (STATES, actions))
        self.net, self.to_chunks = nn.Linear(4, 6), to_chunks

    def forward(self, state):
        return self.action_norm.inverse(self.to_chunks(self.net(self.state_norm(state))))


def in_float64(policy, actions, states):
    (low, high), (least, most) = (np.quantile(x, [0.01, 0.99], 0) for x in (STATES, actions))
    weight, bias = (p.detach().double().numpy() for p in policy.net.parameters())
    y = (2 * (states - low) / (high - low) - 1) @ weight.T + bias
    y = y if actions.shape[1:] == (6,) else y.reshape(-1, 3, 2)
    return (y + 1) / 2 * (most - least) + least


LAYOUTS = {
    "flat": (ACTIONS.reshape(70, 6), nn.Identity()),
    "a range for each step": (ACTIONS, nn.Unflatten(-1, (3, 2))),
    "one range for all steps": (ACTIONS[:, 0], lambda y: y.view(-1, 3, 2)),
    "a size left open": (ACTIONS, lambda y: y.unflatten(1, (-1, 2))),
    "reshape": (ACTIONS, lambda y: y.reshape((-1, 3, 2))),
}


@pytest.mark.parametrize("actions,to_chunks", LAYOUTS.values(), ids=LAYOUTS)
def test_fuse_gives_raw_actions_and_follows_a_load(device, actions, to_chunks):
    policy = Imitator(actions, to_chunks).to(device)
    act = fuse(policy)
    for rows in 1, 3, 70:
        assert_close(act(STATES[:rows]), in_float64(policy, actions, STATES[:rows]))
    policy.load_state_dict(Imitator(actions + 3, to_chunks).state_dict())
    assert_close(act(STATES), in_float64(policy, actions + 3, STATES))
    policy.action_norm = ObsNorm.from_quantiles(actions / 2).to(device)
    assert_close(act(STATES), in_float64(policy, actions / 2, STATES))


def test_one_observation_gets_the_shape_that_the_module_gives():
    for actions, to_chunks in [LAYOUTS["a range for each step"], LAYOUTS["reshape"]]:
        policy = Imitator(actions, to_chunks)
        assert_close(fuse(policy)(STATES[0]), policy(STATES[0]))


def test_chunks_are_saved_and_exported_as_one_module(tmp_path):
    actions, to_chunks = LAYOUTS["a range for each step"]
    torchnorm.save(policy := Imitator(actions, to_chunks), tmp_path / "policy.pt")
    loaded = torchnorm.load(tmp_path / "policy.pt", into=Imitator(actions * 9, to_chunks))
    torchnorm.export(loaded, tmp_path / "policy.onnx", 4, observations=STATES)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"obs": STATES})
    assert_close(exported, in_float64(policy, actions, STATES))


@pytest.mark.parametrize(
    "to_chunks,cause",
    [
        (lambda y: y.view(-1, 2, 3), r"inverse: it takes shape \(3, 2\), and gets \(2, 3\)"),
        (lambda y: y.view(-1, 2), r"6 values do not have the shape \(2,\)"),
        (lambda y: y.view(70, 3, 2), "-1 for the batch"),
        (lambda y: y.unflatten(0, (3, 2)), "last dimension"),
    ],
)
def test_other_shapes_are_refused(to_chunks, cause):
    with pytest.raises(TypeError, match=cause):
        fuse(Imitator(ACTIONS, to_chunks))


def test_an_action_normalizer_that_a_load_passed_over_refuses_to_invert():
    policy = Imitator(*LAYOUTS["flat"]).eval()
    policy.action_norm = ObsNorm(6).eval()
    policy.load_state_dict(policy.net.state_dict(prefix="net."), strict=False)
    with pytest.raises(RuntimeError, match="passed over"):
        policy(torch.from_numpy(STATES))
    with pytest.raises(TypeError, match="passed over"):
        fuse(policy)


def test_a_range_of_actions_with_any_name_is_not_taken_for_one_that_was_forgotten():
    policy = nn.ModuleDict({"net": nn.Linear(4, 4), "scale": ObsNorm.from_quantiles(STATES)})

    def act(state):
        return policy.scale.inverse(policy.net(state))

    assert_close(fuse(policy, policy=act)(STATES), act(torch.tensor(STATES)).detach())


def test_the_inputs_of_a_policy_with_two_ranges_are_remapped():
    policy = Imitator(ACTIONS.reshape(70, 6), nn.Identity())
    before = policy(torch.tensor(STATES))
    torchnorm.remap(policy, [3, 2, 1, 0], layers=["net"])
    assert_close(policy(torch.tensor(STATES).flip(1)).detach(), before.detach())
