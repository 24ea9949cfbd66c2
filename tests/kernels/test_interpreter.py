"""Triton's interpreter checks the kernels' numbers. It needs a process of its own."""

import os
from pathlib import Path

import pytest
import torch

from tests.support.planted import plant_fault
from tests.support.processes import python
from tests.support.truth import check_observe
from torchnorm import ObsNorm
from torchnorm.kernels import dispatch, triton_backend, triton_launch

# This test itself, and slow ones that would reach no further line of a kernel.
REDUNDANT = "triton_passes or misfit or second_derivatives or torch_func or (limits and dtype1)"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def test_triton_passes_the_back_end_tests_in_the_interpreter():
    names = "backends", "properties", "gradients", "out", "limits", "foreign", "interpreter"
    suites = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    result = python(
        "-m",
        "pytest",
        "-v",
        "--tb=short",
        *suites,
        "-k",
        f"not ({REDUNDANT})",
        env={"TRITON_INTERPRET": "1"},
    )
    assert "test_a_wrong_merge_is_caught[interpreter] PASSED" in result.stdout


if INTERPRETED:

    def test_a_wrong_merge_is_caught(device, monkeypatch, tmp_path):
        plant_fault(monkeypatch, tmp_path, " + delta * delta * old_share * new_share", "")
        with pytest.raises(AssertionError, match="Not equal"):
            check_observe(ObsNorm(3), [torch.randn(8, 3), torch.randn(8, 3) + 1])

    @pytest.fixture
    def first_use(device, monkeypatch):
        """The CPU stands in for a GPU that no normalizer has used yet."""
        monkeypatch.setenv("TORCHNORM_BACKEND", "auto")
        monkeypatch.setattr(dispatch, "NATIVE", {"cpu": "triton"})
        monkeypatch.setattr(dispatch, "_chosen", {})
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)

    def backend_of(norm):
        return norm._binder.bind(norm._buffers, norm._alerts).backend

    @pytest.mark.filterwarnings("error::UserWarning")
    def test_the_self_check_waits_for_the_end_of_a_capture_and_leaves_no_trace(
        first_use, monkeypatch
    ):
        norm, random_state, launched = ObsNorm(3), torch.get_rng_state(), []
        launch = triton_launch.ordinary_launch
        monkeypatch.setattr(
            triton_launch, "ordinary_launch", lambda k, *a: launched.append(k) or launch(k, *a)
        )
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            assert (backend_of(norm), launched) == (dispatch.PLAIN_TORCH, [])
        assert backend_of(norm) is triton_backend
        assert len(set(launched)) == 8
        launched.clear()
        assert (backend_of(ObsNorm(5)), launched) == (triton_backend, [])
        assert not norm.running_count.any()
        assert torch.equal(torch.get_rng_state(), random_state)

    @pytest.mark.parametrize(
        "original,faulty,cause",
        [
            (" + delta * delta * old_share * new_share", "", "differs from plain torch"),
            ("tl.store(peaks + at, largest)", "tl.store(peaks + at, 0.0)", "running_peak"),
            ("tl.sqrt_rn(", "tl.no_such_root(", "no_such_root"),
        ],
    )
    def test_kernels_that_fail_the_self_check_are_not_used(
        first_use, monkeypatch, tmp_path, original, faulty, cause
    ):
        plant_fault(monkeypatch, tmp_path, original, faulty)
        with pytest.warns(UserWarning, match=f"(?s){cause}.*plain-torch path"):
            check_observe(ObsNorm(3), [torch.randn(8, 3), torch.randn(8, 3) + 1])
