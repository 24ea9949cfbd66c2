"""An export that differs from its module is never written, however little it differs."""

import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import torchnorm


class Odd(nn.Module):
    """Tracing records `usual`. Otherwise it adds `error` to the first `rows` rows."""

    def __init__(self, usual, error, rows, batch=None):
        super().__init__()
        self.usual, self.error, self.rows, self.batch = usual, error, rows, batch

    def forward(self, x):
        y = self.usual(x)
        if not torch.jit.is_tracing() and (len(x) == self.batch if self.batch else len(x) > 1):
            y[: self.rows] += self.error
        return y


def small(x):
    return x[:, 0].tanh()


def choice(x):
    return x.argmax(1)


@pytest.mark.parametrize(
    "module,is_written",
    [
        (Odd(small, 5e-5, 64), True),
        (Odd(small, 3e-4, 1), False),
        (Odd(small, 1.0, 1, batch=1), False),
        (Odd(choice, 1, 1), True),  # as a tie between two logits may
        (Odd(choice, 1, 2), False),
    ],
)
def test_only_rounding_and_one_tie_pass(module, is_written, tmp_path):
    try:
        torchnorm.export(module, tmp_path / "policy.jit", 3)
    except RuntimeError as error:
        assert "does not match the module" in str(error)
    assert (tmp_path / "policy.jit").exists() == is_written


class Threshold(nn.Module):
    def forward(self, x):
        return (x[:, 0] - 1e8 > 1).long()


@pytest.mark.parametrize("changed,is_written", [(1, True), (2, False)])
def test_choices_that_float32_input_changes_count_beyond_one_tie(changed, is_written, tmp_path):
    obs = torch.zeros(20, 1, dtype=torch.float64)
    obs[:changed] = 1e8 + 2
    try:
        torchnorm.export(Threshold(), tmp_path / "policy.jit", Box(0, 1e9, (1,)), observations=obs)
    except RuntimeError as error:
        assert "too coarse for feature 0" in str(error)
    assert (tmp_path / "policy.jit").exists() == is_written
