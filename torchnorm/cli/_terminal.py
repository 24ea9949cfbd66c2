"""Text from files must reach a terminal as text, not as control codes."""

import re
import sys


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(message: str) -> None:
    """One line on stderr."""
    uncoloured = re.sub(r"\x1b\[[0-9;]*m", "", message)  # gymnasium colours its warnings
    print(printable(" ".join(uncoloured.split())), file=sys.stderr)
