"""Every setting at its limits, against the definitions written out in long double NumPy."""

import math

import numpy as np
import pytest
import torch

from tests.support.truth import as_numpy, assert_statistics
from torchnorm import ObsNorm, RewardNorm

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TINY = math.ulp(0.0)
SHARED = {
    "eps": [0, TINY, 1e300],
    "clip": [None, TINY, 1e300],
    "max_abs": [TINY, 1.0, 1e100],
    "until": [TINY, 1, 6, 7, 1e300],
    "momentum": [TINY, 1],
    "zero_nan": [True],
}
OBS = {**SHARED, "std_offset": [TINY, 1e300], "std_floor": [TINY, 1e300]}
REWARD = {**SHARED, "gamma": [0, 1], "return_bound": [TINY, 1e300]}
DEFAULTS = {"eps": 1e-8, "clip": 10, "max_abs": 1e20, "gamma": 0.99}


def each_and_mixed(limits):
    """Each limit alone, and then random mixtures of them."""
    cases = [{name: value} for name, values in limits.items() for value in values]
    rng = np.random.default_rng(0)
    for _ in range(6):
        mixed = {name: values[rng.integers(len(values))] for name, values in limits.items()}
        mixed.pop(rng.choice(["until", "momentum"]))
        cases.append({name: value for name, value in mixed.items() if rng.random() < 0.6})
    return pytest.mark.parametrize("settings", cases, ids=str)


class Oracle:
    """Keeps every sample with its weight."""

    def __init__(self, features, settings):
        self.get = lambda name: {**DEFAULTS, **settings}.get(name) or 0
        self.values, self.weights = np.zeros((2, 0, features), np.longdouble)
        self.skipped = 0

    def is_learning(self):
        return not self.get("until") or self.weights.sum(0).max() < self.get("until")

    def learn(self, values, good):
        self.weights = np.vstack([self.weights * (1 - self.get("momentum") * good.any(0)), good])
        self.values = np.vstack([self.values, np.where(good, values, 0)])
        self.skipped += (~good).sum()

    def moments(self):
        count = self.weights.sum(0)
        mean = (self.weights * self.values).sum(0) / np.maximum(count, 1)
        var = (self.weights * (self.values - mean) ** 2).sum(0) / np.maximum(count, 1)
        return mean, np.where(count > 0, var, 1), count

    def scale(self, x, floor):
        spread = np.sqrt(self.moments()[1] + self.get("eps")) + self.get("std_offset")
        clip = self.get("clip") or np.inf
        y = np.clip(x / np.maximum(spread, max(floor, 1e-30)), -clip, clip)
        return np.where(np.isnan(y), 0, y) if self.get("zero_nan") else y

    def check(self, norm, y, expected):
        found = norm.running_mean, norm.running_var, norm.running_count
        for mine, true in zip(found, self.moments(), strict=True):
            np.testing.assert_allclose(as_numpy(mine), true.astype(float).squeeze(), 1e-12, 1e-14)
        assert norm.skipped == self.skipped
        expected = torch.tensor(expected.astype(float)).to(y.dtype)
        np.testing.assert_allclose(as_numpy(y), as_numpy(expected), 1e-5, 1e-5)


def batches(shape, dtype):
    x = torch.randn(3, *shape).to(dtype)
    x.view(3, -1)[0, 0], x.view(3, -1)[1, 1] = torch.nan, 1.0
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@each_and_mixed(OBS)
def test_observations(device, settings, dtype):
    norm, oracle = ObsNorm(3, **settings).to(device), Oracle(3, settings)
    for x in batches((6, 3), dtype):
        if oracle.is_learning():
            oracle.learn(as_numpy(x), abs(as_numpy(x)) <= oracle.get("max_abs"))
        expected = oracle.scale(as_numpy(x) - oracle.moments()[0], oracle.get("std_floor"))
        oracle.check(norm, norm.observe(x), expected)


@each_and_mixed(REWARD)
def test_rewards(device, settings):
    norm, oracle = RewardNorm(**settings).to(device), Oracle(1, settings)
    returns, peak, bound = np.zeros(6), np.longdouble(0), oracle.get("return_bound")
    for x in batches((6,), torch.float32):
        if oracle.is_learning():
            good = abs(as_numpy(x)) <= oracle.get("max_abs")
            returns = oracle.get("gamma") * returns + np.where(good, x, 0)
            oracle.learn(returns[:, None], good[:, None])
            peak = abs(returns[good].astype(np.longdouble)).max(initial=peak)
        expected = oracle.scale(as_numpy(x), peak / bound if bound else 0)
        oracle.check(norm, norm.observe(x, False), expected)


@pytest.mark.parametrize("rows,features", [(10, 2), (10, 600), (900, 20)])
def test_all_features_stop_together_at_until(device, rows, features):
    norm, x = ObsNorm(features, until=rows).to(device), torch.randn(rows, features)
    x[0, :-1] = torch.nan
    for _ in range(3):
        norm.update(x)
    norm.merge(norm)
    assert_statistics(norm, x)
    assert norm.skipped == features - 1


@pytest.mark.parametrize("size", [1e-25, 1e-12, 1e12, 1e30])
def test_float32_whose_variance_float32_cannot_hold(device, size):
    norm, x = ObsNorm((), eps=0, max_abs=1e100).to(device), torch.tensor([-size, size])
    np.testing.assert_allclose(as_numpy(norm.observe(x)), [-1, 1], 1e-6)


def test_max_abs_between_two_float32_values(device):
    norm = ObsNorm((), max_abs=0.1).to(device)
    norm.update(torch.tensor([0.1, 0.09]))  # float32's 0.1 is a little more
    assert norm.skipped == 1


def test_until_for_images_may_be_as_large_as_any():
    norm = ObsNorm((3, 4, 4), channel_dim=0, until=1e300)
    norm.load_state_dict(norm.state_dict())
    norm.update(torch.rand(3, 4, 4))
    assert norm.running_count.tolist() == [16] * 3
