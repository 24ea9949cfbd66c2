"""What `verify` and `diagnose` return."""

import dataclasses
from collections.abc import Sequence

from torchnorm.spaces import Path

MOST_LISTED = 8


@dataclasses.dataclass(frozen=True)
class Finding:
    """One likely fault, or one difference from what a file recorded.

    If `features` lie in several entries of a dict, `key` is empty, and the indices count through
    all entries in the order of their keys. Only `verify` fills in the fields after `key`.
    """

    cause: str
    """Its kind. `diagnose` gives `never_updated`, `already_normalized`, `permuted`,
    `changed_units`, `constant_now_moves`, `heavy_clipping` or `skipped_values`. `verify` may also
    give `different_actions`, `different_spaces`, `different_dynamics` or `different_rewards`.
    """
    message: str
    """What was seen and what to do about it, in words."""
    features: tuple[int, ...] = ()
    """The features concerned, as indices into the flattened observation or entry."""
    key: Path = ()
    """For a dict or tuple observation, the keys that lead to the entry concerned."""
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

    findings: tuple[Finding, ...] = ()
    """The faults, each with a `cause` and a `message`."""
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


@dataclasses.dataclass(frozen=True)
class Diagnosis(Report):
    """What `diagnose` found. No finding does not prove that nothing is wrong."""

    samples: int = 0
    """How many observations were given."""

    def lines(self) -> list[str]:
        """The report as lines of text."""
        nothing = (
            f"No fault found in {self.samples} observations. Statistics often miss a swap of two "
            "similar features, and smaller units."
        )
        return [*([finding.message for finding in self.findings] or [nothing]), *self.unchecked]


def listing(items: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(items) - MOST_LISTED} more" if len(items) > MOST_LISTED else ""
    return separator.join(items[:MOST_LISTED]) + more
