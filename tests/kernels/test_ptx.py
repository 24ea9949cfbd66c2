"""The sm_90 PTX, run on the CPU with warps and blocks in both orders."""

import pytest
import torch

from tests.support.absent_gpu import compile_launch
from tests.support.drop_ins import check_rsl_rl, check_skrl, treat_the_cpu_as_a_gpu
from tests.support.planted import plant_fault
from tests.support.ptx_machine import MemoryFault, execute
from tests.support.truth import (
    assert_close,
    assert_statistics,
    check_observe,
    check_reward_steps,
    normalized,
)
from torchnorm import ObsNorm, RewardNorm
from torchnorm.kernels import dispatch, triton_backend, triton_launch

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="swaps out Triton's driver"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


@pytest.fixture(autouse=True, params=[False, True], ids=["forwards", "backwards"])
def run_as_ptx(request, monkeypatch):
    def launch(kernel, grid, args):
        execute(compile_launch("sm_90", kernel, grid, args), grid, args, request.param)

    monkeypatch.setattr(dispatch, "backend_for", lambda device: triton_backend)
    monkeypatch.setattr(triton_launch, "ordinary_launch", launch)


def two_batches(rows, features):
    return [torch.randn(rows, features) + 3 * i for i in range(2)]


@pytest.mark.parametrize("shape", [(16, 17), (1, 17), (5, 1), (40, 48), (260, 17), (130, 48)])
def test_observe(shape):
    norm, batches = ObsNorm(shape[1]), two_batches(*shape)
    check_observe(norm, batches)
    assert_close(norm(batches[0]), normalized(batches[0], torch.cat(batches)))


def test_float64_with_a_mask_and_nan():
    x = torch.randn(40, 17, dtype=torch.float64) + 1e6
    x[::7, 2] = torch.nan
    check_observe(ObsNorm(17), [x], [torch.rand(40) < 0.6])


def test_unaligned_view():
    check_observe(ObsNorm(48), [torch.randn(1 + 8 * 48)[1:].view(8, 48)])


def test_image():
    x = torch.randint(0, 256, (2, 3, 6, 7), dtype=torch.uint8)
    y, pixels = ObsNorm((3, 6, 7), channel_dim=0).observe(x), x.movedim(1, -1)
    assert_close(y.movedim(1, -1), normalized(pixels, pixels.reshape(-1, 3)))


def test_channels_last_image_with_a_mask():
    x, norm = (
        torch.randint(0, 256, (6, 64, 60, 3), dtype=torch.uint8),
        ObsNorm((64, 60, 3), channel_dim=2),
    )
    mask = torch.arange(6) != 1
    assert_close(norm.observe(x, mask), normalized(x, x[mask].reshape(-1, 3)))


@pytest.mark.parametrize("shape", [(10, 70), (130, 70)])
def test_no_program_sees_another_reach_until(shape):
    x, norm = torch.randn(shape), ObsNorm(shape[1], until=shape[0])
    x[0, 1::2] = torch.nan
    for _ in range(2):
        norm.update(x)
        assert_statistics(norm, x)


@pytest.mark.parametrize("envs", [3, 600, 4200])
def test_reward_step(envs):
    check_reward_steps(RewardNorm(0.9), envs, steps=2)


def test_the_drop_ins(monkeypatch):
    treat_the_cpu_as_a_gpu(monkeypatch)
    check_rsl_rl(4, (300,))
    check_skrl(5, 17)


def test_a_missing_barrier_is_caught(monkeypatch, tmp_path, request):
    plant_fault(monkeypatch, tmp_path, "tl.debug_barrier()", "pass")
    if request.node.callspec.id == "backwards":
        pytest.skip("the warp that stores the state runs last in this order, and hides the race")
    with pytest.raises(AssertionError, match="Not equal"):
        check_observe(ObsNorm(17), two_batches(16, 17))


def test_a_read_past_the_batch_is_caught(monkeypatch, tmp_path):
    plant_fault(monkeypatch, tmp_path, "active = samples < stop", "active = samples <= stop")
    with pytest.raises(MemoryFault, match="out of bounds"):
        ObsNorm(17).update(torch.randn(16, 17))
