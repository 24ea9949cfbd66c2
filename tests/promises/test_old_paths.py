"""The import paths in older pickles, and room for a further setting."""

import importlib
import pickle

import pytest
import torch

import torchnorm
from tests.support.processes import ROOT, python
from torchnorm._compat import MOVED

DATA = ROOT / "tests" / "data"
OLD_NAMES = [
    (f"torchnorm.{module}", entry.partition("=")[0])
    for module, places in MOVED.items()
    for names in places.values()
    for entry in names.split()
]


@pytest.mark.parametrize("module,name", OLD_NAMES)
def test_every_old_path_leads_somewhere(module, name):
    assert callable(pickle.loads(f"c{module}\n{name}\n.".encode()))
    assert not hasattr(importlib.import_module(module), "anything_else")


FIRST_IMPORT_BY_PICKLE = """
import pickle, sys
pickle.loads(f"ctorchnorm.{sys.argv[1]}\\nReport\\n.".encode())
import torchnorm.evaluate, torchnorm.diagnose
print([callable(getattr(torchnorm, n)) for n in ("verify", "evaluate", "export", "diagnose")])
print([name for name in ("gymnasium", "tensordict", "tyro", "numba") if name in sys.modules])
"""


@pytest.mark.parametrize("module", ["verify._report", "checking.findings"])
def test_an_old_path_hides_no_function_and_imports_no_other_package(module):
    printed = python("-c", FIRST_IMPORT_BY_PICKLE, module).stdout
    assert printed.splitlines() == [str([True] * 4), "[]"]


@pytest.mark.parametrize("length,complaint", [(13, "expected shape"), (99, "upgrade")])
def test_settings_that_no_release_so_far_wrote_are_refused(length, complaint):
    norm = torchnorm.ObsNorm(3)
    settings = torch.cat([norm.settings, norm.settings.new_zeros(99)])[:length]
    with pytest.raises(RuntimeError, match=complaint):
        norm.load_state_dict({**norm.state_dict(), "settings": settings})
