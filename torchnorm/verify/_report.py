"""What `verify` returns."""

import dataclasses
from collections.abc import Sequence

from torchnorm.diagnose import Finding as Diagnosis

MOST_LISTED = 8


@dataclasses.dataclass(frozen=True)
class Finding(Diagnosis):
    """`cause` is different_actions, different_spaces, permuted, changed_units, already_normalized,
    different_dynamics or different_rewards; or, from statistics, any of `diagnose`'s.

    `features` are flat indices within the entry `key`. If they lie in several entries of a dict,
    `key` is empty, and they count through all entries in the order of their keys.
    """

    sources: tuple[int, ...] = ()
    """For permuted: the recorded feature that each of `features` now holds."""
    factors: tuple[float, ...] = ()
    """For changed_units: each of `features` is now its recorded value * factor + offset."""
    offsets: tuple[float, ...] = ()
    step: int | None = None
    """For different_dynamics and different_rewards: the first that differs. The reset is 0."""


@dataclasses.dataclass(frozen=True)
class Report:
    findings: tuple[Diagnosis, ...] = ()
    passed: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    """The questions that could not be asked, and why."""

    @property
    def ok(self) -> bool:
        """Nothing was found. That proves most if `unchecked` is empty."""
        return not self.findings

    def __add__(self, other: "Report") -> "Report":
        return Report(
            self.findings + other.findings,
            self.passed + other.passed,
            self.unchecked + other.unchecked,
        )

    def lines(self) -> list[str]:
        findings = [f"{finding.cause}: {finding.message}" for finding in self.findings]
        passed = [f"ok: {text}" for text in self.passed]
        return [*findings, *passed, *(f"not checked: {text}" for text in self.unchecked)]

    def __str__(self) -> str:
        return "\n".join(self.lines())


def listing(items: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(items) - MOST_LISTED} more" if len(items) > MOST_LISTED else ""
    return separator.join(items[:MOST_LISTED]) + more
