"""A normalizer that runs only in compiled code, and never gets data."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from torchnorm import ObsNorm, RewardNorm

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="eager")


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


@pytest.mark.parametrize(
    "make,x",
    [
        (lambda: ObsNorm(3), torch.ones(2, 3)),
        (lambda: ObsNorm({"a": 3}), {"a": torch.ones(2, 3)}),
        (RewardNorm, torch.ones(2)),
    ],
)
def test_each_that_shares_a_graph_is_noticed_at_its_next_save(make, x):
    first, second, unused = make(), make(), make()
    call = compiled(lambda norm: norm(x))
    call(first)
    with torch._dynamo.config.patch(error_on_recompile=True):
        call(first), call(second)
    unused.state_dict()
    for norm in first, second:
        with pytest.warns(RuntimeWarning, match="in compiled code and has never had data"):
            norm.state_dict()


@pytest.mark.parametrize("mend", [lambda n: n.update(torch.randn(5, 3)), ObsNorm.freeze])
def test_one_that_learns_later_or_is_frozen_saves_quietly(mend):
    norm = ObsNorm(3)
    compiled(norm.forward)(torch.ones(2, 3))
    mend(norm)
    assert norm.state_dict()


def test_checkpointing_still_compiles_as_one_graph():
    norm, x = ObsNorm(3), torch.ones(2, 3, requires_grad=True)
    compiled(lambda x: checkpoint(norm, x, use_reentrant=False))(x).sum().backward()
    assert x.grad.allclose(torch.ones(2, 3))
