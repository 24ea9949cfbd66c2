"""How long float64 alone would keep a consumer card busy, from the instructions that the PTX runs.

The model is an RTX 4090: 128 processors that each do two float64 operations a cycle, at 2.5 GHz.
"""

import math

import pytest
import torch

from tests.support.absent_gpu import compile_launch
from tests.support.ptx_machine import execute
from torchnorm import ObsNorm, RewardNorm
from torchnorm.kernels import dispatch, triton_backend, triton_launch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="swaps out Triton's driver")
PROCESSORS, OPERATIONS_PER_MICROSECOND = 128, 2 * 2500
COSTS = dict.fromkeys(("add", "sub", "mul", "fma", "min", "max", "setp", "cvt"), 1)
COSTS |= dict.fromkeys(("div", "rcp", "sqrt"), 10)


def microseconds(call, monkeypatch):
    times = []

    def launch(kernel, grid, args):
        first_program = execute(compile_launch("sm_90", kernel, grid, args), (1, 1), args, False)
        operations = 32 * sum(COSTS.get(op[0], 0) for op in first_program if "f64" in op)
        waves = math.ceil(math.prod(grid) / PROCESSORS)
        times.append(waves * operations / OPERATIONS_PER_MICROSECOND)

    monkeypatch.setattr(dispatch, "backend_for", lambda device: triton_backend)
    monkeypatch.setattr(triton_launch, "ordinary_launch", launch)
    call()
    return sum(times)


def observe(*shape):
    return lambda: ObsNorm(shape[1]).observe(torch.zeros(shape))


def reward_step(envs):
    return lambda: RewardNorm().observe(torch.zeros(envs), False)


@pytest.mark.parametrize(
    "call,most",
    [(observe(4096, 48), 16), (observe(4096, 235), 16), (reward_step(4096), 9)],
    ids=["4096 x 48", "4096 x 235", "4096 rewards"],
)
def test_a_usual_batch_takes_few_float64_operations(call, most, monkeypatch):
    assert 1 < microseconds(call, monkeypatch) < most
