import pytest

from torchnorm.adapters import _fused


@pytest.fixture(params=["arrays", "tensors"])
def small_arithmetic(request, monkeypatch):
    """The drop-ins merge statistics as arrays on the CPU, and as tensors on a GPU. Runs both."""
    if request.param == "tensors":
        monkeypatch.setattr(_fused, "_LARGE_BATCH", float("inf"))
        for module in ("_fused", "rsl_rl", "skrl"):
            monkeypatch.setattr(f"torchnorm.adapters.{module}.as_vector", lambda buffer: buffer)
