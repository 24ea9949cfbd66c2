"""Compiles the Triton back end's launches for a GPU that isn't there."""

import inspect
import re
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class AbsentDriver:
    """Triton does all that it does in Python, and then hands each launch to `on_launch`."""

    def __init__(self, name, on_launch=lambda *arguments: None):
        self.name = name
        self.utils = self
        self.launcher_cls = lambda source, metadata: on_launch

    def get_device_properties(self, device):
        return {"max_shared_mem": 1 << 16}

    def load_binary(self, name, binary, *_):
        """Module, function, registers, spills and, in later versions, the most threads."""
        loaded = "module", (name, hash(binary)), 0, 0, 1024
        return loaded if "n_max_threads" in inspect.getsource(CompiledKernel) else loaded[:4]

    def unload_module(self, module):
        pass

    def get_current_target(self):
        return TARGETS[self.name]

    def get_current_device(self):
        return self.name  # Triton keys its in-memory cache on this

    def get_current_stream(self, device=None):
        return 0


def compile_launch(target, kernel, grid, args):
    triton.runtime.driver.set_active(AbsentDriver(target))
    return kernel.warmup(*args, grid=grid)


def resources(compiled):
    """(registers per thread, spilled bytes or registers)."""
    if "amdgcn" in compiled.asm:
        text = compiled.asm["amdgcn"]
        patterns = r"vgpr_count:\s+(\d+)", r"vgpr_spill_count:\s+(\d+)"
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            tool = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
            text = subprocess.check_output([tool, "-res-usage", file.name], text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    return tuple(int(re.search(pattern, text)[1]) for pattern in patterns)
