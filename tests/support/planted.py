"""Plants a fault in a copy of the Triton kernels, to show that a check can fail."""

import importlib.util
import sys
from pathlib import Path

from torchnorm.kernels import triton_backend

FOLDER = Path(triton_backend.__file__).parent


def plant_fault(monkeypatch, folder, original, faulty):
    sources = {name: (FOLDER / f"triton_{name}.py").read_text() for name in ("blocks", "kernels")}
    assert any(original in source for source in sources.values())
    for name, source in sources.items():
        path = folder / f"faulty_{name}.py"
        path.write_text(source.replace(original, faulty).replace(".triton_", ".faulty_"))
        spec = importlib.util.spec_from_file_location(f"torchnorm.kernels.faulty_{name}", path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
    monkeypatch.setattr(triton_backend, "kernels", module)
