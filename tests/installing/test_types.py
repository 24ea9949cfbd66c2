"""mypy sees what the public calls take and give."""

import re

import pytest

from tests.support.processes import python

PROGRAM = """
import numpy as np
import torch
import torchnorm
from torchnorm import ObsNorm, RewardNorm, ValueNorm

norm, x = ObsNorm(3), torch.zeros(3)
norm(x).sum(), norm.observe(np.zeros(3)).sum(), norm.inverse([1.0]).sum()
norm({"a": x})["a"].sum(), RewardNorm().observe(1.0, False).sum(), ValueNorm()(x).sum()
norm(x).keys()  # wrong
norm.observe({"a": x}).sum()  # wrong
norm.observe(x, mask="all")  # wrong
norm.update("x")  # wrong
RewardNorm().observe(None, False)  # wrong
ValueNorm()(x).keys()  # wrong
torchnorm.ObsNrom(3)  # wrong
torchnorm.evaluate("agent.pt", "CartPole-v1").mean  # wrong
"""


@pytest.mark.slow
def test_mypy_finds_a_users_mistakes_and_nothing_else():
    printed = python(
        "-m", "mypy", "--config-file=", "--follow-imports=silent", "-c", PROGRAM, check=False
    ).stdout
    wrong = {n for n, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"<string>:(\d+): error", printed))) == wrong, printed
