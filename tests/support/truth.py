"""Independent references, in NumPy float64 and plain loops."""

import numpy as np
import torch


def as_numpy(x):
    return x.detach().cpu().double().numpy() if torch.is_tensor(x) else np.asarray(x, np.float64)


def two_pass(rows):
    """(mean, var, count) along the first axis, without NaN, infinities and values past 1e20."""
    rows = as_numpy(rows)
    good = np.abs(rows) <= 1e20
    count = good.sum(0)
    mean = np.where(good, rows, 0).sum(0) / np.maximum(count, 1)
    var = np.square(np.where(good, rows - mean, 0)).sum(0) / np.maximum(count, 1)
    return mean, np.where(count > 0, var, 1.0), count


def assert_statistics(norm, rows, rtol=1e-9):
    mean, var, count = two_pass(rows)
    np.testing.assert_allclose(as_numpy(norm.running_mean), mean, rtol=rtol, atol=1e-12)
    np.testing.assert_allclose(as_numpy(norm.running_var), var, rtol=rtol, atol=1e-20)
    np.testing.assert_array_equal(as_numpy(norm.running_count), count)


def normalized(x, rows, eps=1e-8, clip=10.0):
    mean, var, _ = two_pass(rows)
    return np.clip((as_numpy(x) - mean) / np.sqrt(var + eps), -clip, clip)


def assert_close(actual, expected, atol=1e-5):
    assert tuple(np.shape(actual)) == tuple(np.shape(expected))
    np.testing.assert_allclose(as_numpy(actual), as_numpy(expected), atol=atol, rtol=0)


def snapshot(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def assert_same(actual, expected):
    """Bit for bit, through dicts and sequences."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for left, right in zip(actual, expected, strict=True):
            assert_same(left, right)
    elif torch.is_tensor(expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    else:
        np.testing.assert_array_equal(actual, expected)


def check_observe(norm, batches, masks=None):
    """Feed the batches; the state and every output must match the two-pass computation."""
    seen = []
    for x, mask in zip(batches, masks or [None] * len(batches), strict=True):
        seen.append(as_numpy(x if mask is None else x[mask]))
        assert_close(norm.observe(x, mask), normalized(x, np.concatenate(seen)))
        assert_statistics(norm, np.concatenate(seen))


def check_reward_steps(norm, envs, steps, gamma=0.9, masked=True, clear="after"):
    """Random steps with flags, masks and bad values must match a plain loop."""
    rng, returns, seen = np.random.default_rng(envs), np.zeros(envs), [np.nan]
    for _ in range(steps):
        reward = np.where(rng.random(envs) < 0.05, np.nan, rng.normal(1, 3, envs))
        terminated, truncated, skip = rng.random((3, envs)) < 0.2
        mask = ~skip if masked else None
        for i in np.flatnonzero(~skip | (not masked)):
            is_done = terminated[i] or truncated[i]
            returns[i] *= not (is_done and clear == "before")
            returns[i] = gamma * returns[i] + np.nan_to_num(reward[i])
            seen.append(returns[i] + 0 * reward[i])
            returns[i] *= not (is_done and clear == "after")
        scaled = norm.observe(reward, terminated, truncated, mask)
        assert_close(scaled, np.clip(reward / np.sqrt(two_pass(seen)[1] + 1e-8), -10, 10))
        assert_close(norm.returns, returns, 1e-12)
        assert_statistics(norm, seen)
    assert norm.skipped == np.isnan(seen[1:]).sum()
    assert_close(norm.running_peak, np.nanmax(np.abs([0, *seen])), 1e-12)
