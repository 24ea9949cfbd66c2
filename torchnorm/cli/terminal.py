"""What reaches a terminal. Text from files must stay text, not become control codes."""

import re
import sys
from pathlib import Path
from typing import Annotated

import tyro

File = Annotated[Path, tyro.conf.arg(metavar="FILE")]


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(message: str) -> None:
    """One line on stderr."""
    uncoloured = re.sub(r"\x1b\[[0-9;]*m", "", message)  # gymnasium colours its warnings
    print(printable(" ".join(uncoloured.split())), file=sys.stderr)
