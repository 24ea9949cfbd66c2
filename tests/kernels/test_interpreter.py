"""Triton's interpreter checks the kernels' numbers. It needs a process of its own."""

import os
from pathlib import Path

import pytest
import torch

from tests.support.planted import plant_fault
from tests.support.processes import python
from tests.support.truth import check_observe
from torchnorm import ObsNorm

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def test_triton_passes_the_back_end_tests_in_the_interpreter():
    planted = f"{__file__}::test_a_wrong_merge_is_caught"
    suites = [Path(__file__).with_name(f"test_{name}.py") for name in ("backends", "properties")]
    result = python(
        "-m", "pytest", "-v", "--tb=short", *suites, planted, env={"TRITON_INTERPRET": "1"}
    )
    assert "test_a_wrong_merge_is_caught[interpreter] PASSED" in result.stdout


if INTERPRETED:

    def test_a_wrong_merge_is_caught(device, monkeypatch, tmp_path):
        plant_fault(monkeypatch, tmp_path, " + delta * delta * old_share * new_share", "")
        with pytest.raises(AssertionError, match="Not equal"):
            check_observe(ObsNorm(3), [torch.randn(8, 3), torch.randn(8, 3) + 1])
