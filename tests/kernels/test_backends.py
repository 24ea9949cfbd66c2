"""What every back end must compute. `test_interpreter` runs this file again on Triton."""

import contextlib
import os

import numpy as np
import pytest
import torch

from tests.support.truth import (
    as_numpy,
    assert_close,
    assert_same,
    assert_statistics,
    check_observe,
    check_reward_steps,
    normalized,
    snapshot,
    two_pass,
)
from torchnorm import ObsNorm, RewardNorm, RunningMeanStd, frozen

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("cuts", [[1500], [1, 1, 2, 31, 512, 513, 440], [750, 750]])
def test_any_cut_of_data_with_mean_1e6_matches_two_passes(device, dtype, cuts):
    data = (torch.randn(1500, 17, dtype=torch.float64) + 1e6).to(dtype)
    check_observe(ObsNorm(17).to(device), data.split(cuts))


@pytest.mark.parametrize("shape", [(5, 1), (17001, 1), (700, 3), (40, 33), (2, 600), (3300, 2)])
def test_awkward_shapes(device, shape):
    check_observe(ObsNorm(shape[1]).to(device), [torch.randn(shape) * 5 + i for i in range(2)])


@pytest.mark.skipif(INTERPRETED, reason="too slow in the interpreter")
def test_batch_of_many_blocks_with_bad_values_and_a_mask(device):
    x, mask = torch.randn(30_000, 48) + 1e6, torch.rand(30_000) < 0.9
    x[torch.rand(x.shape) < 1e-5] = torch.nan
    mask[:6000] = False
    check_observe(ObsNorm(48).to(device), [x, x], [mask, None])


def test_single_rows_with_mean_1e6_do_not_drift(device):
    data, stats = torch.randn(300, 3, dtype=torch.float64) + 1e6, RunningMeanStd(3).to(device)
    for row in data:
        stats.update(row)
    assert_statistics(stats, data)


@pytest.mark.parametrize("count", [2**24 + 1, 2**31 + 1, 2**40 + 1])
def test_huge_count_still_counts_every_row(device, count):
    norm = ObsNorm(2).to(device)
    norm.running_count.fill_(count)
    norm.update(torch.full((1, 2), 1e6))
    assert norm.running_count.tolist() == [count + 1] * 2
    mean = 1e6 / (count + 1)
    var = (count * (1 + mean**2) + (1e6 - mean) ** 2) / (count + 1)
    np.testing.assert_allclose(as_numpy(norm.running_mean), mean, rtol=1e-12)
    np.testing.assert_allclose(as_numpy(norm.running_var), var, rtol=1e-12)


@pytest.mark.parametrize("rows", [40, 700])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_bad_values_stay_out_element_by_element(device, bad, rows):
    x, norm = torch.randn(rows, 20, dtype=torch.float64) + 1e6, ObsNorm(20).to(device)
    x[0], x[:35, 1], x[:, 2], x[-1, 3] = bad, bad, bad, bad
    check_observe(norm, [x])
    assert norm.skipped == 20 + 34 + rows - 1 + 1


def test_max_abs_is_inclusive_and_exact(device):
    stats = RunningMeanStd(max_abs=100).to(device)
    stats.update(torch.tensor([99.0, 100.0, 100.001, -100.0, -101.0]))
    assert_statistics(stats, [99, 100, -100])


@pytest.mark.parametrize("rows", [50, 700])
def test_masked_rows_change_nothing_even_when_nan(device, rows):
    x, mask = torch.randn(rows, 20, dtype=torch.float64) + 1e6, torch.rand(rows) < 0.7
    mask[:33], x[:2] = False, torch.nan
    norm = ObsNorm(20).to(device)
    check_observe(norm, [x, x], [torch.zeros_like(mask), mask])
    assert norm.skipped == 0


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16],
)
def test_dtypes(device, dtype):
    offset = 2**30 if dtype in (torch.int32, torch.int64) else 0
    x, norm = (torch.randint(0, 9, (40, 3)) + offset).to(dtype), ObsNorm(3).to(device)
    y = norm.observe(x)
    assert y.dtype == (dtype if dtype.is_floating_point else torch.float32)
    assert_statistics(norm, x)
    assert_close(y, normalized(x, x), 2e-3 if dtype == torch.float16 else 1e-5)


def test_bfloat16_keeps_its_dtype(device):
    x, norm = torch.randn(40, 3).bfloat16(), ObsNorm(3).to(device)
    y = norm.observe(x)
    assert y.dtype == torch.bfloat16
    assert_statistics(norm, x)
    assert_close(y, normalized(x, x), 3e-2)


def test_strided_input_works_and_is_not_written(device):
    x = torch.randn(6, 40, device=device).T[::2, 1:5]
    before = x.clone()
    check_observe(ObsNorm(4).to(device), [x, x[:1].expand(9, 4)])
    assert_same(x, before)


@pytest.mark.parametrize(
    "shape,dim", [((3, 7, 9), 0), ((7, 9, 3), -1), ((2, 3, 5), 1), ((3, 70, 70), 0)]
)
def test_images_get_one_statistic_per_channel(device, shape, dim):
    x = torch.randint(0, 256, (5, *shape), dtype=torch.uint8)
    mask, norm = torch.tensor([False, True, True, False, True]), ObsNorm(shape, channel_dim=dim)
    y = norm.to(device).observe(x, mask)
    axis = dim % 3 + 1
    pixels = x[mask].movedim(axis, -1).reshape(-1, 3)
    assert_statistics(norm, pixels)
    assert_close(y.movedim(axis, -1), normalized(x.movedim(axis, -1), pixels))
    assert_same(norm(x), y)
    assert_close(norm.inverse(y), x, 1e-4)


@pytest.mark.parametrize("channels", [1, 3])
def test_narrow_pixels_with_a_mask_and_nan(device, channels):
    x, mask = torch.rand(3, 160, 144 // channels, channels) + 1e3, torch.tensor([True, False, True])
    x[:, 5:9, 7, -1] = torch.nan
    norm = ObsNorm(x.shape[1:], channel_dim=-1).to(device)
    assert_close(norm.observe(x, mask), normalized(x, x[mask].view(-1, channels)))
    assert_statistics(norm, x[mask].view(-1, channels))
    assert norm.skipped == 8


def test_empty_batch_changes_nothing(device):
    norm = ObsNorm(4).to(device)
    before = snapshot(norm)
    assert norm.observe(torch.empty(0, 4)).shape == (0, 4)
    assert norm(torch.empty(2, 0, 4)).shape == (2, 0, 4)
    assert_same(snapshot(norm), before)


def test_clip_and_nan_settings(device):
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 50.0])
    assert_close(ObsNorm(()).to(device)(x), [np.nan, 10, -10, 10])
    assert_close(ObsNorm((), clip=2, zero_nan=True).to(device)(x), [0, 2, -2, 2])
    assert_close(ObsNorm((), clip=None, eps=3).to(device)(x), [np.nan, np.inf, -np.inf, 25])
    assert_close(RewardNorm(clip=2, zero_nan=True).to(device)(x), [0, 2, -2, 2])


def test_constant_feature_with_eps_0_gives_0(device):
    assert_close(ObsNorm(1, eps=0).to(device).observe(torch.full((4, 1), 2.5)), np.zeros((4, 1)))


@pytest.mark.parametrize("rows", [3, 600])
def test_freezing_stops_learning_inside_the_kernel(device, rows):
    norm, x = ObsNorm(17).to(device), torch.randn(rows, 17)
    norm.update(x)
    spoiled = torch.cat([x + 5, torch.full((1, 17), torch.nan)])
    with frozen(norm):
        assert_close(norm.observe(spoiled), normalized(spoiled, x))
    norm.freeze().update(spoiled)
    assert_statistics(norm, x)
    assert norm.skipped == 0
    norm.unfreeze().update(x + 1)
    assert_statistics(norm, torch.cat([x, x + 1]))


def test_until_stops_after_the_batch_that_reaches_it(device):
    norm, x = ObsNorm(2, until=10).to(device), torch.randn(24, 2)
    for batch in x.split(6):
        norm.update(batch)
    assert_statistics(norm, x[:12])


def test_momentum_weighs_each_older_batch_less(device):
    norm, batches = ObsNorm(2, momentum=0.3).to(device), [torch.randn(n, 2) + n for n in (3, 9, 5)]
    for batch in batches:
        norm.update(batch)
    weights, x = np.repeat([0.49, 0.7, 1], [3, 9, 5]), as_numpy(torch.cat(batches))
    mean = np.average(x, 0, weights)
    assert_close(norm.running_mean, mean, 1e-12)
    assert_close(norm.running_var, np.average((x - mean) ** 2, 0, weights), 1e-12)


@pytest.mark.parametrize("rows", [4, 600])
def test_momentum_forgets_only_where_a_batch_brings_values(device, rows):
    norm, (first, last) = ObsNorm(17, momentum=0.5).to(device), torch.randn(2, rows, 17)
    norm.update(first)
    norm.update(last, torch.zeros(rows, dtype=torch.bool))
    with frozen(norm):
        norm.update(last)
    assert_statistics(norm, first)
    last[:, 0] = torch.nan
    norm.update(last)
    assert norm.running_count.tolist() == [rows] + [1.5 * rows] * 16


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("envs,steps", [(1, 30), (7, 12), (2100, 2), (4200, 2)])
def test_reward_steps_match_a_plain_loop(device, envs, steps, masked):
    check_reward_steps(RewardNorm(0.9).to(device), envs, steps, masked=masked)


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_return_includes_the_last_reward_and_then_clears(device, flag):
    norm = RewardNorm(0.5).to(device)
    for done in (False, True, False, True):
        norm.update(1.0, **{"terminated": False, flag: done})
    assert_statistics(norm, [1, 1.5, 1, 1.5])


def test_frozen_reward_norm_changes_nothing(device):
    norm, reward = RewardNorm(num_envs=3).to(device), torch.tensor([1.0, 2.0, 4.0])
    norm.update(reward, False)
    before = snapshot(norm)
    with frozen(norm):
        assert_close(
            norm.observe(9 * reward, True), (9 * reward / reward.std(correction=0)).clamp(max=10)
        )
    assert_same(snapshot(norm), before)


@pytest.mark.parametrize("envs", [3, 4200])
@pytest.mark.parametrize("reason", ["freeze", "frozen", "until", "mask"])
def test_rewards_that_are_not_learned_from_move_neither_state_nor_bound(device, envs, reason):
    until = {"until": envs} if reason == "until" else {"momentum": 0.5}
    norm = RewardNorm(return_bound=0.5, clip=None, **until).to(device)
    reward = torch.linspace(1, 2, envs)
    norm.update(reward, False)
    before = snapshot(norm.freeze() if reason == "freeze" else norm)
    with frozen(norm) if reason == "frozen" else contextlib.nullcontext():
        scaled = norm.observe(100 * reward, False, mask=torch.full((envs,), reason != "mask"))
    assert_close(scaled, 100 * reward / (2 / 0.5))
    assert_same(snapshot(norm), before)


def test_return_bound_is_simbas_divisor(device):
    norm, returns = RewardNorm(1.0, return_bound=5, clip=None).to(device), [100.0, 101.0, 102.0]
    for reward in (100.0, 1.0, 1.0):
        scaled = norm.observe(reward, False)
    assert two_pass(returns)[1] < 1
    assert_close(scaled, 1 / (102 / 5))
    assert_close(norm(torch.ones(2, 3)), np.full((2, 3), 5 / 102))
    assert_close(norm.inverse(scaled), 1.0)


@pytest.mark.parametrize("kind", ["obs", "reward"])
def test_autograd_notices_an_update_of_a_buffer_it_saved(device, kind):
    weight = torch.ones((), dtype=torch.float64, device=device, requires_grad=True)
    norm, flags = (ObsNorm(()), ()) if kind == "obs" else (RewardNorm(), (np.zeros(4, bool),))
    norm.to(device)
    for _ in range(2):  # the second call finds the first one's plan
        loss = weight * norm.running_var
        norm.observe(np.arange(4.0), *flags)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("rows", [2, 5000])
def test_a_momentum_of_1_forgets_a_huge_value(rows, device):
    norm, x = ObsNorm(1, momentum=1).to(device), torch.randn(rows, 1, dtype=torch.float64) + 100.3
    norm.update([[1e19]])
    norm.update(x)
    assert_statistics(norm, x)


@pytest.mark.parametrize("envs", [4, 70_000])
def test_a_frozen_reward_normalizer_keeps_even_a_small_peak(envs, device):
    norm, reward = RewardNorm(return_bound=5).to(device), torch.rand(envs, device=device) / 100
    norm.update(reward, False)
    before = snapshot(norm.freeze())
    norm.observe(100 * reward, False)
    assert_same(snapshot(norm), before)


@pytest.mark.parametrize("envs", [7, 3000])
def test_returns_that_are_cleared_before_the_last_reward(device, envs):
    check_reward_steps(RewardNorm(0.9, clear="before", device=device), envs, 4, clear="before")
