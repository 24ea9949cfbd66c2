"""How many launches each call would take on a GPU. A count that changes must be changed here."""

import json

import pytest
import torch
from rsl_rl import modules
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.drop_ins import treat_the_cpu_as_a_gpu
from tests.support.processes import python
from torchnorm import ObsNorm, RewardNorm, ValueNorm
from torchnorm.adapters.rsl_rl import EmpiricalNormalization
from torchnorm.adapters.skrl import RunningStandardScaler
from torchnorm.kernels import dispatch, torch_internals, triton_backend, triton_launch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="swaps out Triton's driver")
ONLY_ALLOCATE = ("empty", "new_empty", "empty_like", "detach", "alias")


class TorchOps(TorchDispatchMode):
    def __init__(self, launched):
        super().__init__()
        self.launched = launched

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and func.overloadpacket.__name__ not in ONLY_ALLOCATE:
            self.launched.append(str(func))
        return func(*args, **(kwargs or {}))


@pytest.fixture
def launches_of(monkeypatch):
    """The Triton back end on CPU tensors. Its launches and all torch ops are noted."""
    launched = []
    monkeypatch.setattr(dispatch, "backend_for", lambda device: triton_backend)
    monkeypatch.setattr(triton_launch, "ordinary_launch", lambda k, *_: launched.append(k.__name__))
    monkeypatch.setattr(
        torch_internals, "_dispatch_modes", lambda: 0
    )  # or counting would mean plain torch
    treat_the_cpu_as_a_gpu(monkeypatch)

    def launches_of(call):
        call()
        launched.clear()
        with TorchOps(launched):
            call()
        return launched

    return launches_of


def calls(rows):
    x, reward, done = torch.zeros(rows, 48), torch.zeros(rows), torch.zeros(rows, dtype=torch.bool)
    norm, entries, out = ObsNorm(48), ObsNorm({"a": 48, "b": 48}), torch.empty_like(x)
    rewards, values = RewardNorm(num_envs=rows), ValueNorm()
    rsl_rl, skrl = EmpiricalNormalization(48), RunningStandardScaler(48, device="cpu")
    norm.running_count.fill_(1)  # without data, it would look whether it is being trained
    return {
        "norm(x)": lambda: norm(x),
        "update": lambda: norm.update(x),
        "observe": lambda: norm.observe(x),
        "observe with a mask and out": lambda: norm.observe(x, done, out=out),
        "observe two entries": lambda: entries.observe({"a": x, "b": x}),
        "reward step": lambda: rewards.observe(reward, done, done),
        "ValueNorm.observe": lambda: values.observe(reward),
        "rsl_rl drop-in, normalize": lambda: rsl_rl(x),
        "rsl_rl drop-in, both": lambda: (rsl_rl.update(x), rsl_rl(x)),
        "skrl drop-in, normalize": lambda: skrl(x),
        "skrl drop-in, both": lambda: skrl(x, train=True),
    }


# At 16, 4096 and 98,304 rows.
LAUNCHES = {
    "norm(x)": (1, 1, 1),
    "update": (1, 2, 2),
    "observe": (1, 2, 3),
    "observe with a mask and out": (1, 2, 3),
    "observe two entries": (2, 4, 6),
    "reward step": (1, 2, 2),
    "ValueNorm.observe": (1, 1, 3),
    "rsl_rl drop-in, normalize": (1, 1, 1),
    "rsl_rl drop-in, both": (3, 4, 4),
    "skrl drop-in, normalize": (1, 1, 1),
    "skrl drop-in, both": (3, 4, 4),
}


def test_eager_calls(launches_of):
    by_size = [calls(rows) for rows in (16, 4096, 98_304)]
    found = {name: tuple(len(launches_of(c[name])) for c in by_size) for name in by_size[0]}
    assert found == LAUNCHES


def test_torchs_own_ops_are_counted(launches_of):
    stock, x = modules.EmpiricalNormalization(48), torch.zeros(16, 48)
    assert len(launches_of(lambda: stock(x))) == 3


# For each graph: (Inductor's kernels, calls of libraries such as cuBLAS, our own ops).
COMPILED = {
    "norm(x)": [2, 0, 0],
    "update": [1, 0, 1],
    "observe": [1, 0, 1],
    "reward step": [2, 0, 1],
    "ppo _explore": [5, 3, 0],
    "ppo _record_step": [5, 0, 1],
    "ppo split_epoch": [1, 0, 0],
    "ppo _gradient_step": [42, 16, 0],
    "sac _act_by_policy": [5, 3, 0],
    "sac _record_step": [7, 0, 2],
    "sac _gradient_step": [73, 41, 0],
}


def test_inductors_cuda_code_compiles_for_sm_90_and_takes_few_launches():
    printed = python("-m", "tests.support.inductor_for_cuda").stdout
    assert json.loads(printed.splitlines()[-1]) == COMPILED
