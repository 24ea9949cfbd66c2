"""Other libraries' descriptions of an observation, against gymnasium's for the same thing."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl import data as specs

from torchnorm import ConcatObs, ObsNorm
from torchnorm.spaces import to_spec

SAME = {
    "unbounded": (specs.Unbounded((2, 3)), spaces.Box(-np.inf, np.inf, (2, 3))),
    "bounded": (
        specs.Bounded(torch.tensor([-1.0, 0]), 2.0, (2,)),
        spaces.Box(np.float32([-1, 0]), np.float32([2, 2])),
    ),
    "pixels": (
        specs.Bounded(0, 255, (3, 8, 8), dtype=torch.uint8),
        spaces.Box(0, 255, (3, 8, 8), np.uint8),
    ),
    "categorical": (specs.Categorical(4), spaces.Discrete(4)),
    "several": (specs.MultiCategorical([2, 5]), spaces.MultiDiscrete([2, 5])),
    "binary": (specs.Binary(3), spaces.MultiBinary(3)),
}


@pytest.mark.parametrize("name", SAME)
def test_a_torchrl_spec_reads_as_the_gymnasium_space(name):
    spec, space = SAME[name]
    assert to_spec(spec) == to_spec(space)
    assert to_spec((spec, spec)) == to_spec(spaces.Tuple((space, space)))


@pytest.mark.parametrize("batch", [(), (5,), (2, 5)])
def test_a_composite_loses_its_batch_dimensions(batch):
    composite = specs.Composite(inner={name: spec for name, (spec, _) in SAME.items()}, empty=None)
    composite = composite.expand(batch) if batch else composite
    inner = spaces.Dict({name: space for name, (_, space) in SAME.items()})
    assert to_spec(composite) == to_spec(spaces.Dict(inner=inner))
    assert ConcatObs(composite)(composite.rand()).shape == (*batch, 6 + 2 + 192 + 4 + 7 + 3)


def test_entries_that_are_no_boxes_pass_through_a_normalizer():
    composite = specs.Composite(x=specs.Unbounded(2), mode=specs.OneHot(3), text=specs.NonTensor())
    data = composite.rand((50,))
    normalized = ObsNorm(composite).observe(data)
    assert normalized["x"].mean(0).abs().max() < 1e-5
    assert torch.equal(normalized["mode"], data["mode"])
    with pytest.raises(TypeError, match="needs a Box"):
        ObsNorm(composite["mode"])


@dataclasses.dataclass
class Box:
    """Like mjlab's: no `sample`, a dtype's name, and bounds that only broadcast to the shape."""

    shape: tuple
    low: object = -math.inf
    high: object = math.inf
    dtype: str = "float32"


@dataclasses.dataclass
class Dict:
    spaces: dict


def test_plain_classes_named_box_and_dict_are_spaces():
    plain = Dict({"actor": Box((3,)), "critic": Box((4, 2), low=(-1.0, 0.0), high=2.0)})
    low = np.tile(np.float32([-1, 0]), (4, 1))
    space = spaces.Dict(actor=spaces.Box(-np.inf, np.inf, (3,)), critic=spaces.Box(low, 2.0))
    assert to_spec(plain) == to_spec(space)
    assert to_spec((plain, plain)) == to_spec(spaces.Tuple((space, space)))
