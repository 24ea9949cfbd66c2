"""Runs a recipe as the manual prints it, so that tests can look at what it leaves."""

import re

import pytest

from tests.support.processes import ROOT


def run_recipe(page, heading, folder):
    """The variables of the first Python block under `heading`, run in `folder`."""
    section = (ROOT / "docs" / f"{page}.md").read_text().split(f"\n## {heading}\n")[1]
    variables = {"__name__": "__main__"}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], variables)
    return variables
