"""What `verify` returns."""

import dataclasses
from collections.abc import Sequence

from torchnorm.diagnose import Finding as Diagnosis

MOST_LISTED = 8


@dataclasses.dataclass(frozen=True)
class Finding(Diagnosis):
    """One difference from what the file recorded.

    If `features` lie in several entries of a dict, `key` is empty, and the indices count through
    all entries in the order of their keys.
    """

    sources: tuple[int, ...] = ()
    """For `permuted`: the recorded feature that each of `features` now holds."""
    factors: tuple[float, ...] = ()
    """For `changed_units`: each of `features` is now its recorded value * factor + offset."""
    offsets: tuple[float, ...] = ()
    """The offsets that go with `factors`."""
    step: int | None = None
    """For `different_dynamics` and `different_rewards`: the first step that differs. Reset is 0."""


@dataclasses.dataclass(frozen=True)
class Report:
    """What `verify` found. Print it to read it."""

    findings: tuple[Diagnosis, ...] = ()
    """The differences, each with a `cause` and a `message`."""
    passed: tuple[str, ...] = ()
    """A sentence for each check that passed."""
    unchecked: tuple[str, ...] = ()
    """What could not be checked, and why."""

    @property
    def ok(self) -> bool:
        """Whether nothing was found. Look at `unchecked` to see how much that proves."""
        return not self.findings

    def __add__(self, other: "Report") -> "Report":
        return Report(
            self.findings + other.findings,
            self.passed + other.passed,
            self.unchecked + other.unchecked,
        )

    def lines(self) -> list[str]:
        """The report as lines of text."""
        findings = [f"{finding.cause}: {finding.message}" for finding in self.findings]
        passed = [f"ok: {text}" for text in self.passed]
        return [*findings, *passed, *(f"not checked: {text}" for text in self.unchecked)]

    def __str__(self) -> str:
        return "\n".join(self.lines())


def listing(items: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(items) - MOST_LISTED} more" if len(items) > MOST_LISTED else ""
    return separator.join(items[:MOST_LISTED]) + more
