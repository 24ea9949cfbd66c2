"""Dicts, TensorDicts and tuples in `ObsNorm` and `ConcatObs`."""

import collections
import functools
from collections import OrderedDict

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text, Tuple
from tensordict import TensorDict

from tests.support.processes import python
from tests.support.truth import assert_close, assert_same, assert_statistics, normalized, snapshot
from torchnorm import ConcatObs, ObsNorm

SHAPES = {"arm": {"angle": 2, "speed": 2}, "height": ()}


def batch():
    arm = {"speed": torch.randn(6, 2) * 9, "angle": torch.randn(6, 2) + 4}
    return {"height": torch.randn(6), "arm": arm, "time": torch.arange(6)}


@pytest.mark.parametrize("kind", [dict, OrderedDict, lambda d: TensorDict(d, [6]).lock_()])
def test_entries_are_matched_by_key_and_come_back_as_the_same_kind(device, kind):
    norm, x = ObsNorm(SHAPES).to(device), kind(batch())
    angle = x["arm"]["angle"].clone()
    y = norm.observe(x)
    assert type(y) is type(x)
    assert_statistics(norm["arm", "angle"], angle)
    assert_close(y["arm"]["angle"], normalized(angle, angle))
    assert_close(norm.inverse(y)["arm"]["speed"], x["arm"]["speed"])
    assert_same(x["arm"]["angle"], angle)
    assert y["time"] is x["time"]


def test_keys_picks_entries_and_the_rest_pass_through():
    x = batch()
    y = ObsNorm(SHAPES, keys=[("arm", "speed")]).observe(x)
    assert y["height"] is x["height"]
    assert y["arm"]["angle"] is x["arm"]["angle"]
    assert_close(y["arm"]["speed"].mean(0), [0, 0])
    with pytest.raises(KeyError, match="'leg'"):
        ObsNorm(SHAPES, keys=["leg"])


def test_tuple_space_with_entries_that_are_no_box():
    norm = ObsNorm(Tuple([Discrete(3), Box(0, 9, (1,)), Text(4)]))
    y = norm.observe((2, np.array([[1.0], [3.0]]), "text"))
    assert (y[0], y[1].tolist(), y[2]) == (2, [[-1], [1]], "text")


def test_any_key_works_and_is_saved_under_its_own_name():
    keys = ["a.b", "a%2Eb", "a", "training", "forward", "settings", "", "é/ü", 1, "1", ("x", 2)]
    space = Dict([(key, Box(0, 99, ())) for key in keys])
    norm, loaded = ObsNorm(space), ObsNorm(Dict(list(space.items())[::-1]))
    norm.update({key: float(i) for i, key in enumerate(keys)})
    loaded.load_state_dict(norm.state_dict())
    assert [loaded[key].running_mean.item() for key in keys] == list(range(len(keys)))


@pytest.mark.parametrize(
    "damage,error,cause",
    [
        (lambda x: x.pop("height"), KeyError, r"no \['height'\]"),
        (lambda x: x["arm"].update(speed=torch.ones(6, 3)), ValueError, r"\['arm'\]\['speed'\]"),
        (lambda x: x.update(height="tall"), TypeError, r"\['height'\]"),
        (lambda x: x.update(arm=torch.ones(6, 4)), TypeError, "Expected a dict"),
    ],
)
def test_an_update_that_fails_on_one_key_changes_no_key(damage, error, cause):
    norm, x = ObsNorm(SHAPES), batch()
    before = snapshot(norm)
    damage(x)
    for verb in (norm.update, norm.observe):
        with pytest.raises(error, match=cause):
            verb(x)
    assert_same(snapshot(norm), before)


def test_a_load_that_fails_on_one_key_changes_no_key():
    norm, other = ObsNorm(SHAPES), ObsNorm({**SHAPES, "height": 3})
    other["arm"].update(batch()["arm"])
    before = snapshot(norm)
    with pytest.raises(RuntimeError, match="height"):
        norm.load_state_dict(other.state_dict())
    assert_same(snapshot(norm), before)


def test_channel_dim_applies_to_the_images_of_a_dict():
    shapes = {"image": (8, 8, 3), "velocity": (2, 2)}
    for channel_dim in (-1, {"image": 2}):
        norm = ObsNorm(shapes, channel_dim=channel_dim)
        assert [norm[key].running_mean.shape for key in shapes] == [(3,), (2, 2)]


def test_concat_orders_by_key_and_makes_discrete_entries_one_hot():
    concat = ConcatObs(Dict(z=Box(0, 9, (1, 2)), b=Discrete(3, start=1), a=MultiDiscrete([2, 2])))
    y = concat({"z": np.array([[7, 8]]), "b": 3, "a": np.array([1, 0]), "extra": "ignored"})
    assert (y.tolist(), concat.out_features) == ([0, 1, 1, 0, 0, 0, 1, 7, 8], 9)


def test_network_input_is_the_same_for_any_key_order_and_hash_seed():
    code = """
import sys, torchnorm
from tests.support.envs import Camera
env = Camera(backwards=sys.argv[1] == "2")
space = {key: env.observation_space[key] for key in set(env.observation_space.keys())}
norm = torchnorm.ObsNorm(space, channel_dim=0)
for seed in range(3):
    y = norm.observe(env.reset(seed=seed)[0])
print(list(y), torchnorm.ConcatObs(space)(y).tolist())
"""
    outputs = {python("-c", code, seed, env={"PYTHONHASHSEED": seed}).stdout for seed in "12"}
    assert len(outputs) == 1


@pytest.mark.parametrize(
    "kind", [collections.UserDict, functools.partial(collections.defaultdict, int)]
)
def test_other_kinds_of_dict_come_back_as_they_came(kind):
    x = kind({"a": torch.tensor([1.0, 3.0])})
    y = ObsNorm({"a": ()}).observe(x)
    assert (type(y), y["a"].tolist(), x["a"].tolist()) == (type(x), [-1, 1], [1, 3])


def test_concat_takes_a_given_order_and_saves_it():
    x = {"arm": {"angle": [1, 2], "speed": [3, 4]}, "height": 5}
    ordered = ConcatObs(SHAPES, order=[("arm", "speed"), "height", ("arm", "angle")])
    assert ordered(x).tolist() == [3, 4, 5, 1, 2]
    assert ConcatObs(SHAPES).state_dict() == {}
    for other in (ConcatObs(SHAPES), ConcatObs(SHAPES, order=["height", "arm"])):
        other.load_state_dict(ordered.half().state_dict())
        assert other(x).tolist() == [3, 4, 5, 1, 2]
    with pytest.raises(RuntimeError, match=r"Missing key.*order"):
        ordered.load_state_dict({})
    with pytest.raises(RuntimeError, match="another environment"):
        ConcatObs({"a": 1}).load_state_dict(ordered.state_dict())


@pytest.mark.parametrize("order", [["arm"], ["arm", "height", "arm"], ["arm", "height", "leg"]])
def test_an_order_must_name_every_entry_once(order):
    with pytest.raises((KeyError, ValueError), match=r"order=.*\['height'\]"):
        ConcatObs(SHAPES, order=order)
