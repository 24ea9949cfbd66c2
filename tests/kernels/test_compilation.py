"""Every launch compiles for real GPUs, without spills. The interpreter lets far more through."""

import re

import pytest
import torch
from triton.compiler.errors import CompilationError

from tests.support.absent_gpu import TARGETS, compile_launch, resources
from tests.support.planted import plant_fault
from torchnorm import ObsNorm, RewardNorm
from torchnorm.kernels import dispatch, triton_backend, triton_foreign, triton_launch
from torchnorm.kernels.foreign import BatchMoments, Foreign, MergeRule

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="swaps out Triton's driver")


@pytest.fixture
def compile_for(monkeypatch):
    def start(target):
        compiled = []

        def launch(kernel, grid, args):
            compiled.append(compile_launch(target, kernel, grid, args))

        monkeypatch.setattr(dispatch, "backend_for", lambda device: triton_backend)
        monkeypatch.setattr(triton_launch, "ordinary_launch", launch)
        return compiled

    return start


def assert_no_spills(compiled):
    assert compiled
    assert [(k.name, k.src.constants, resources(k)) for k in compiled if resources(k)[1]] == []


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles(compile_for, target):
    compiled, flags = compile_for(target), torch.ones(64, dtype=torch.bool)
    ObsNorm(17).observe(torch.zeros(1, 17))
    ObsNorm(48).observe(torch.zeros(4096, 48))
    ObsNorm(48)(torch.zeros(1, 48))
    RewardNorm().observe(torch.zeros(64), flags, flags, flags)
    RewardNorm().observe(torch.zeros(8192), False)
    x, batch = torch.zeros(64, 48), BatchMoments(*torch.zeros(3, 48).double())
    for state in Foreign(torch.tensor(0), *x[:3]), Foreign(torch.zeros(()).double(), *batch[:2]):
        like_skrl = state.std is None
        triton_foreign.plan_merge(64, state, MergeRule(like_skrl))(batch, state, state)
        triton_foreign.plan_normalize(x, 48, like_skrl, 0.1, None)(x, state.mean, state.var)
    assert len({kernel.name for kernel in compiled}) == 8
    assert_no_spills(compiled)


def test_unusual_arguments_compile(compile_for):
    compiled = compile_for("sm_90")
    for dtype in (torch.float64, torch.bfloat16, torch.int64, torch.bool):
        ObsNorm(17).observe(torch.zeros(1, 17, dtype=dtype))
    ObsNorm(1).update(torch.zeros(1, 1), mask=True)
    ObsNorm(17).update(torch.zeros(600, 17, dtype=torch.float64), mask=True)
    ObsNorm((3, 84, 84), channel_dim=0).observe(torch.zeros(4, 3, 84, 84, dtype=torch.uint8))
    RewardNorm().update(1.0, False)
    RewardNorm().observe(torch.zeros(64), False)
    RewardNorm()(1.0)
    ObsNorm(376).observe(torch.zeros(4, 376))
    ObsNorm(48)(torch.zeros(64, 48, requires_grad=True))
    ObsNorm(128).observe(torch.empty(65536, 128))
    pixels = torch.zeros(8, 84, 84, 3, dtype=torch.uint8)
    ObsNorm((84, 84, 3), channel_dim=-1).observe(pixels, mask=True)
    assert_no_spills(compiled)


def test_wide_rows_load_in_vectors(compile_for):
    compiled = compile_for("sm_90")
    ObsNorm(48).observe(torch.zeros(4096, 48))
    assert all("ld.global.v4.b32" in kernel.asm["ptx"] for kernel in compiled)


@pytest.mark.parametrize("shape,channel_dim", [((84, 84, 3), -1), ((3, 84, 84), 0)])
def test_pixels_load_in_vectors(compile_for, shape, channel_dim):
    compiled, norm = compile_for("sm_90"), ObsNorm(shape, channel_dim=channel_dim)
    norm.observe(torch.zeros(8, *shape, dtype=torch.uint8))
    assert not any(re.search(r"ld\.global\.[bu]8", kernel.asm["ptx"]) for kernel in compiled)


def test_float32_output_takes_no_float64_root_or_division(compile_for):
    compiled = compile_for("sm_90")
    ObsNorm(48)(torch.zeros(1, 48))
    assert not re.search(r"(sqrt|div|rcp)\.rn\.f64", compiled[0].asm["ptx"])


def test_a_break_is_caught(compile_for, monkeypatch, tmp_path):
    compile_for("sm_90")
    line = "        offered += active.to(tl.int32)\n"
    plant_fault(monkeypatch, tmp_path, line, f"{line}        if start < 0:\n            break\n")
    with pytest.raises(CompilationError) as caught:
        ObsNorm(17).observe(torch.zeros(1, 17))
    assert "break" in f"{caught.value} {caught.value.__cause__}".lower()
