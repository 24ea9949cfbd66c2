"""Applies the manual's diffs to other people's scripts, as a reader would."""

import re

from tests.support.processes import ROOT

IMPORTS = "import torchnorm\nfrom torchnorm import ObsNorm, RewardNorm\n"


def section(page, heading):
    """The text under a heading, up to the next one."""
    return re.split(r"\n##+ ", re.split(rf"\n##+ {heading}\n", (ROOT / page).read_text())[1])[0]


def hunks(text):
    """The old and the new lines of each part of the diffs in `text`."""
    for diff in re.findall(r"```diff\n(.*?)```", text, re.DOTALL):
        for hunk in diff.split("\n...\n"):
            lines = hunk.splitlines()
            yield ["".join(f"\n{x[1:]}" for x in lines if x[0] != other) for other in "+-"]


def patched(source, *texts):
    """`source` with these sections' diffs and tables of replacements, and without the wrappers."""
    for text in texts:
        for old, new in hunks(text):
            assert source.count(old + "\n") == 1, old
            source = source.replace(old + "\n", new + "\n")
        for old, new in re.findall(r"^\| `(.*)` \| `(.*)` \|", text, re.MULTILINE):
            assert old in source
            source = source.replace(old, new)
    return IMPORTS + re.sub(r".*wrappers\.(Normalize|Transform).*\n", "", source)
