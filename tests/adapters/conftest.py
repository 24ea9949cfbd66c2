import pytest

from torchnorm.adapters import _fused
from torchnorm.kernels import foreign


@pytest.fixture(params=["arrays", "tensors"])
def small_arithmetic(request, monkeypatch):
    """The drop-ins merge statistics as arrays on the CPU, and as tensors without Triton."""
    if request.param == "tensors":
        monkeypatch.setattr(_fused, "_LARGE_BATCH", float("inf"))
        monkeypatch.setattr(foreign, "as_vector", lambda buffer: buffer)
