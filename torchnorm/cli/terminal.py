"""What reaches a terminal. Text from files must stay text, not become control codes."""

import dataclasses
import json
import re
import sys
from pathlib import Path
from typing import Annotated

import tyro

from torchnorm import files
from torchnorm.report import Report, printable

FOUND_A_FAULT, LEFT_UNCHECKED = 3, 4  # exit statuses; 1 is an error, and 2 a wrong command line
File = Annotated[Path, tyro.conf.arg(metavar="FILE")]


def say(message: str) -> None:
    """One line on stderr."""
    uncoloured = re.sub(r"\x1b\[[0-9;]*m", "", message)  # gymnasium colours its warnings
    print(printable(" ".join(uncoloured.split())), file=sys.stderr)


def print_report(report: Report, as_json: bool) -> None:
    if as_json:
        fields = {name: v for name, v in dataclasses.asdict(report).items() if name != "checks"}
        sentences = {"passed": report.passed, "unchecked": report.unchecked}
        print(json.dumps({"ok": report.ok, **fields, **sentences}, default=repr))
    else:
        print(report)


def exit_for(report: Report, strict: bool) -> None:
    if not report.ok:
        sys.exit(FOUND_A_FAULT)
    if strict and report.unchecked:
        sys.exit(LEFT_UNCHECKED)


def require_free(out: Path, overwrite: bool) -> None:
    if files.resolved(out).exists() and not overwrite:
        raise FileExistsError(f"{out} exists. Choose another file, or pass --overwrite.")
