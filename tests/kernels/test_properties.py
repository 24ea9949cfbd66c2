"""Random sequences of operations against a list of the rows that should have counted."""

import copy
import io

import numpy as np
import pytest
import torch

from tests.support.truth import as_numpy, assert_close, assert_statistics, normalized
from torchnorm import ObsNorm, frozen

DTYPES = [torch.float32, torch.float64, torch.uint8, torch.int16, torch.int64]
OPERATIONS = [
    "observe",
    "observe",
    "update",
    "merge",
    "freeze",
    "frozen",
    "reload",
    "copy",
    "reset",
]


def random_batch(rng, shape, offset):
    leading = tuple(rng.integers(0, 7, rng.integers(0, 3)).tolist())
    dtype, full = DTYPES[rng.integers(len(DTYPES))], leading + shape
    x = torch.tensor(rng.normal(60, 9, (*full, 2)) + offset * (dtype.itemsize > 2)).to(dtype)
    if dtype.is_floating_point:
        x[torch.tensor(rng.random(x.shape) < 0.05)] = float(rng.choice([np.nan, np.inf, -1e30]))
    x = x[..., 0] if rng.random() < 0.5 else x[..., 0].contiguous()
    mask = np.asarray(rng.random(leading) < 0.7) if rng.random() < 0.5 else None
    rows = as_numpy(x).reshape(-1, *shape)[slice(None) if mask is None else mask.ravel()]
    return x.numpy() if rng.random() < 0.3 else x, mask, rows


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(25))
def test_any_sequence_matches_two_passes(device, seed):
    rng = np.random.default_rng(seed)
    shape, offset = tuple(rng.integers(1, 8, rng.integers(0, 3)).tolist()), rng.choice([0, 1e6])
    norm, seen, is_frozen = ObsNorm(shape).to(device), np.empty((0, *shape)), False
    for operation in rng.choice(OPERATIONS, 20):
        x, mask, rows = random_batch(rng, shape, offset)
        if operation in ("observe", "update", "merge") and not is_frozen:
            seen = np.concatenate([seen, rows])
        if operation == "observe":
            assert_close(norm.observe(x, mask), normalized(x, seen))
        elif operation == "update":
            norm.update(x, mask)
        elif operation == "merge":
            (other := ObsNorm(shape)).update(x, mask)
            norm.merge(other)
        elif operation == "freeze":
            norm, is_frozen = norm.unfreeze() if is_frozen else norm.freeze(), not is_frozen
        elif operation == "frozen":
            with frozen(norm):
                assert_close(norm.observe(x, mask), normalized(x, seen))
        elif operation == "reload":
            torch.save(norm.state_dict(), file := io.BytesIO())
            norm = ObsNorm(shape, clip=None).to(device)
            norm.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        elif operation == "copy":
            norm = copy.deepcopy(norm)
        else:
            norm.reset()
            seen = seen[:0]
        assert_statistics(norm, seen)
        assert norm.skipped == (~(np.abs(seen) <= 1e20)).sum()
