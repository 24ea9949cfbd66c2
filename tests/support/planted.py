"""Plants a fault in a copy of the Triton kernels, to show that a check can fail."""

import importlib.util
import sys
from pathlib import Path

from torchnorm.kernels import triton_backend


def plant_fault(monkeypatch, folder, original, faulty):
    source = Path(triton_backend.kernels.__file__).read_text()
    assert original in source
    path = folder / "faulty_kernels.py"
    path.write_text(source.replace(original, faulty))
    spec = importlib.util.spec_from_file_location("torchnorm.kernels.faulty_kernels", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    monkeypatch.setattr(triton_backend, "kernels", module)
