"""Adapters whose library is missing or of another version."""

import importlib
import sys
from importlib import metadata

import pytest

from tests.support.processes import python

ADAPTERS = [
    ("sb3", "stable_baselines3", "stable-baselines3>=2.6,<3"),
    ("sb3_extractor", "stable_baselines3", "stable-baselines3>=2.6,<3"),
    ("rsl_rl", "rsl_rl", "rsl-rl-lib>=3.0,<7"),
    ("skrl", "skrl", "skrl>=2.0,<3"),
]


def import_anew(adapter, monkeypatch):
    monkeypatch.delitem(sys.modules, f"torchnorm.adapters.{adapter}", raising=False)
    importlib.import_module(f"torchnorm.adapters.{adapter}")


@pytest.mark.parametrize(("adapter", "module", "wanted"), ADAPTERS)
def test_a_missing_library_is_named_with_its_versions(adapter, module, wanted, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=f"{wanted}, which is not installed"):
        import_anew(adapter, monkeypatch)


@pytest.mark.parametrize("version", ["1.4.3", "10.0.0a1"])
@pytest.mark.parametrize(("adapter", "module", "wanted"), ADAPTERS)
def test_an_unsupported_version_is_named(adapter, module, wanted, version, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda package: version)
    with pytest.raises(ImportError, match=f"{wanted}, but {version} is installed"):
        import_anew(adapter, monkeypatch)


def test_importing_torchnorm_and_the_adapters_package_loads_no_peer():
    loaded = python("-c", "import sys, torchnorm.adapters; print(*sys.modules)").stdout.split()
    assert not {"stable_baselines3", "sb3_contrib", "rsl_rl", "skrl", "torchrl"} & set(loaded)
