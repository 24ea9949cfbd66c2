import concurrent.futures
import multiprocessing
import tracemalloc

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.processes import python
from tests.support.truth import assert_close, assert_same, assert_statistics, normalized, snapshot
from torchnorm import ObsNorm
from torchnorm.kernels import numba_backend


def test_numba_is_chosen_on_the_cpu():
    norm = ObsNorm(3)
    assert norm._binder.bind(norm._buffers, norm._alerts).backend is numba_backend


def test_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHNORM_BACKEND", "cuda")
    with pytest.raises(ValueError, match=r"TORCHNORM_BACKEND is 'cuda'.*numba"):
        ObsNorm(3)


def test_back_end_for_another_device_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHNORM_BACKEND", "triton")
    with pytest.raises(RuntimeError, match="cannot run on cpu"):
        ObsNorm(3).update(torch.zeros(3))


def test_import_is_light_and_modules_work_without_the_other_dependencies():
    code = """
import sys, torch
before = set(sys.modules)
import torchnorm
heavy = {"numba", "triton", "gymnasium", "tensordict", "tyro", "tqdm"}
print(sorted(heavy & (set(sys.modules) - before)))
sys.modules.update(dict.fromkeys(heavy))
for _ in range(2):
    print(torchnorm.ObsNorm({"a": ()}).observe({"a": [1.0, 3.0]})["a"].tolist())
"""
    result = python("-W", "always", "-c", code)
    assert result.stdout.splitlines() == ["[]", "[-1.0, 1.0]", "[-1.0, 1.0]"]
    assert result.stderr.count("slower plain-torch path") == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("record", [torch.jit.trace, lambda f, x: make_fx(f)(x)])
def test_tracers_see_the_arithmetic(record):
    norm, data, x = ObsNorm(3), torch.randn(9, 3) + 2, torch.randn(4, 3)
    norm.observe(data)
    assert_close(record(norm, torch.zeros(4, 3))(x), normalized(x, data))


def test_forward_mode_gradients_are_not_dropped():
    norm = ObsNorm(())
    norm.observe(torch.tensor([0.0, 4.0]))
    with torch.autograd.forward_ad.dual_level():
        y = norm(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)))
        assert_close(torch.autograd.forward_ad.unpack_dual(y).tangent, [0.5, 0.5])


@pytest.mark.parametrize(
    "misfit", [torch.zeros(3), torch.zeros(2).double(), torch.zeros(6).double()[::2]]
)
def test_a_swapped_buffer_that_does_not_fit_never_reaches_a_kernel(misfit):
    norm = ObsNorm(3)
    norm.observe(torch.randn(4, 3))
    norm.running_var.data = misfit
    with pytest.raises((TypeError, ValueError), match="buffer"):
        norm.observe(torch.randn(4, 3))


@pytest.mark.parametrize("shape", [(4096, 48), (65536, 128)])
def test_observe_allocates_nothing_large_but_its_output(shape):
    norm, x = ObsNorm(shape[1]), torch.randn(shape)
    norm.observe(x), norm.observe(x)
    with torch.profiler.profile(profile_memory=True) as profile:
        norm.observe(x)
    by_torch = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    tracemalloc.start()  # sees NumPy's and numba's allocations
    norm.observe(x)
    peak = by_torch + tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.nbytes <= peak < 1.05 * x.nbytes


def observe_with_threads(threads):
    torch.set_num_threads(threads)
    norm, x = ObsNorm(100), np.random.default_rng(0).standard_normal((21_001, 100), np.float32)
    y = norm.observe(x, x[:, 0] < 2)
    return y.numpy(), norm.running_mean.numpy(), norm.running_var.numpy()


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_any_thread_count_gives_the_same_bits_also_after_fork():
    expected = observe_with_threads(1)
    for threads in (2, 3, 4):
        assert_same(observe_with_threads(threads), expected)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same(pool.apply_async(observe_with_threads, (2,)).get(60), expected)


@pytest.mark.parametrize("rows,calls", [(4, 400), (70_000, 8)])
def test_threads_that_share_a_normalizer_lose_no_sample(rows, calls):
    torch.set_num_threads(2)
    norm, batches = ObsNorm(16), [torch.randn(rows, 16) + i % 5 for i in range(calls)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(norm.observe, batches))
    assert_statistics(norm, torch.cat(batches))


def test_a_mask_that_keeps_every_row_changes_no_bit():
    x, quick, general = torch.randn(2, 50, 7), ObsNorm(7), ObsNorm(7)
    for batch in x:
        assert_same(quick.observe(batch), general.observe(batch, mask=True))
    assert_same(snapshot(quick), snapshot(general))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.t().contiguous().t(),
        lambda x: x[:1].expand(6, 4),
        lambda x: x[2:],
        lambda x: x[:0],
        torch._neg_view,
    ],
)
def test_a_plan_reads_memory_only_where_it_holds_the_values(view):
    norm, data = ObsNorm(4), torch.randn(6, 4)
    norm.observe(data)
    assert_close(norm(view(data)), normalized(view(data).clone().resolve_neg(), data))
