"""The docstrings that the API reference is built from. `make docs` checks the built pages."""

import dataclasses
import inspect
import re

import pytest

from scripts import reference
from torchnorm import training
from torchnorm.agents.base import Agent

ENTRIES = reference.all_entries()


def unexplained(function, docstring):
    """The arguments that have no line under `Args:`, and that the text does not name either."""
    names = set(inspect.signature(function).parameters) - {"self"}
    return sorted(n for n in names if not re.search(rf"`\**{n}=?`|^ +\**{n}: ", docstring, re.M))


def class_docstring(cls):
    shared = Agent.__doc__ if issubclass(cls, Agent) else ""
    return f"{cls.__doc__}\n{cls.__init__.__doc__}\n{shared}"


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.path)
def test_every_public_name_member_and_argument_is_explained(entry):
    value, members = entry.value, reference.members_of(entry.value)
    assert value.__doc__ and not value.__doc__.startswith(f"{value.__name__}(")  # a dataclass's
    assert [name for name, docstring in members.items() if not docstring] == []
    for name, docstring in members.items():
        if inspect.isfunction(method := getattr(value, name, None)):
            assert unexplained(method, docstring) == [], name
    if inspect.isfunction(value):
        assert unexplained(value, value.__doc__) == []
    elif entry.path not in reference.RESULTS and inspect.isfunction(value.__init__):
        assert unexplained(value.__init__, class_docstring(value)) == []


@pytest.mark.parametrize("algorithm", reference.CONFIGS)
def test_every_hyperparameter_is_explained(algorithm):
    config = reference.CONFIGS[algorithm]
    names = {field.name for field in dataclasses.fields(config)}
    assert names <= reference.field_docstrings(config).keys()


def test_an_argument_without_a_word_is_noticed():
    assert unexplained(lambda a, b, c: None, "Takes `a`, but c.\n\nArgs:\n    b: One.") == ["c"]


def test_inherited_members_are_listed_and_internal_ones_are_not():
    members = reference.members_of(training.PPO)
    assert {"learn", "close", "mean_return"} <= members.keys()
    assert "_save" not in members


def test_what_the_built_pages_lack_is_named():
    pages = (
        '<h2 id="torchnorm.ObsNorm"></h2> <code id="PPO.seed"></code>'
        '<h2 id="torchnorm-eval"></h2><pre>--seed</pre>'
        '<h2 id="torchnorm-verify"></h2><pre>--json</pre>'
    )
    missing = set(reference.missing_from(pages))
    assert not missing & {"torchnorm.ObsNorm", "PPO.seed", "torchnorm eval --seed"}
    assert {"torchnorm.ObsNorm.freeze", "SAC.seed", "torchnorm eval --json"} <= missing
