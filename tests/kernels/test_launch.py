"""What Triton's launcher is handed, and how a batch is shared out."""

import pytest
import torch
import triton

from tests.support.absent_gpu import AbsentDriver
from torchnorm import ObsNorm, RewardNorm
from torchnorm.kernels import dispatch, triton_backend, triton_foreign, triton_launch, triton_tiling
from torchnorm.kernels.foreign import BatchMoments, Foreign, MergeRule

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="swaps out Triton's driver")
LAUNCHED = []  # Triton keeps a kernel's first launcher for good


@pytest.fixture
def ordinary(monkeypatch):
    """The kernels that took the ordinary launch."""
    triton.runtime.driver.set_active(AbsentDriver("sm_90", lambda *args: LAUNCHED.append(args)))
    monkeypatch.setattr(dispatch, "backend_for", lambda device: triton_backend)
    kernels, launch = [], triton_launch.ordinary_launch
    monkeypatch.setattr(
        triton_launch, "ordinary_launch", lambda k, *rest: kernels.append(k) or launch(k, *rest)
    )
    return kernels


def handed_over(call, known):
    """Outputs and scratch are new each time, so their layout stands for them."""

    def comparable(argument):
        if torch.is_tensor(argument):
            is_known = any(argument is tensor for tensor in known)
            return id(argument) if is_known else (argument.shape, argument.dtype)
        return argument.get() if type(argument).__name__ == "LazyDict" else argument

    LAUNCHED.clear()
    call()
    return [[comparable(argument) for argument in launch] for launch in LAUNCHED]


def test_a_cached_launch_passes_what_the_ordinary_one_does(ordinary):
    assert triton_launch.VERSION in triton_launch.CHECKED_VERSIONS
    small, large, rewards, many = ObsNorm(17), ObsNorm(48), RewardNorm(), RewardNorm()
    row, x, done = torch.zeros(1, 17), torch.zeros(4096, 48), torch.ones(64, dtype=torch.bool)
    reward, more = torch.zeros(64), torch.zeros(8192)
    batch, state = (
        BatchMoments(*torch.zeros(3, 48).double()),
        Foreign(torch.tensor(0), *x[:2].clone()),
    )
    merge = triton_foreign.plan_merge(4096, state, MergeRule())
    normalize = triton_foreign.plan_normalize(x, 48, True, 0.1, None)

    def calls():
        merge(batch, state, state), normalize(x, state.mean, state.var)
        small.observe(row), large.observe(x), large(x)
        rewards.observe(reward, done, done, done), many.observe(more, False)

    first = handed_over(calls, [])
    known = [row, x, done, reward, more, *batch, *state]
    known += [buffer for norm in (small, large, rewards, many) for buffer in norm.buffers()]
    assert len(first) == len(ordinary) == 9 and len(set(ordinary)) == 8
    cached = handed_over(calls, known)
    assert len(ordinary) == 9
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton_launch, "_alignment", lambda tensors: object())
        assert cached == handed_over(calls, known)
    assert len(ordinary) == 18


def test_an_unaligned_row_never_gets_code_for_aligned_ones(ordinary):
    norm, memory = ObsNorm(48), torch.zeros(50)
    function = 4  # its place among a launcher's arguments
    used = [handed_over(lambda i=i: norm(memory[i:][:48]), [])[0][function] for i in (0, 1, 2, 0)]
    assert used[0] == used[3] != used[1] == used[2]
    assert len(ordinary) == 2


def test_an_unchecked_version_takes_the_ordinary_launch(ordinary, monkeypatch):
    monkeypatch.setattr(triton_launch, "VERSION", (9, 9))
    norm = ObsNorm(17)
    for _ in range(3):
        norm.observe(torch.zeros(1, 17))
    assert len(ordinary) == 3


@pytest.mark.parametrize(
    "samples,features,inner",
    [(4096, 48, 1), (4096, 235, 1), (65536, 128, 1), (1024 * 7056, 3, 1), (64 * 7056, 3, 7056)],
)
def test_large_batches_fill_a_gpu_with_full_tiles(samples, features, inner):
    tiling = triton_tiling.in_parts(samples, features, inner, None)
    assert tiling.blocks * tiling.parts >= 96  # most processors of a large GPU
    offered = tiling.blocks * tiling.parts * tiling.tiles * tiling.rows * tiling.cols
    assert 0.85 < samples * features / offered <= 1


def test_only_middling_batches_repeat_the_merge():
    for samples, features, repeats in ((4096, 48, True), (4096, 235, True), (65536, 128, False)):
        tiling = triton_tiling.in_parts(samples, features, 1, None)
        assert triton_tiling.may_repeat_merge(tiling, features) == repeats
