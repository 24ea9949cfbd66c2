"""What `verify` and `diagnose` return."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from torchnorm.spaces import Path

MOST_LISTED = 8


@dataclasses.dataclass(frozen=True)
class Finding:
    """One likely fault, or one difference from what a file recorded.

    If `features` lie in several entries of a dict, `key` is empty, and the indices count through
    all entries in the order of their keys. The fields after `key` need a replay or a step model.
    """

    cause: str
    """Its kind, such as `permuted` or `changed_units`. The manual's page Verify lists them all."""
    message: str
    """What was seen and what to do about it, in words."""
    features: tuple[int, ...] = ()
    """The features concerned, as indices into the flattened observation or entry."""
    key: Path = ()
    """For a dict or tuple observation, the keys that lead to the entry concerned."""
    sources: tuple[int, ...] = ()
    """For `permuted`: training's feature that each of `features` now holds. For `permuted_actions`:
    training's action whose joint each of them now drives.
    """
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


class FeatureFit(NamedTuple):
    """How far a feature's steps are from what the step model predicts. In training that is 1."""

    name: str
    before: float
    after: float  # the repair


@dataclasses.dataclass(frozen=True)
class Diagnosis(Report):
    """What `diagnose` found. No finding does not prove that nothing is wrong."""

    samples: int = 0
    """How many observations were given."""
    fits: tuple[FeatureFit, ...] = ()
    """By a step model: each feature's `name`, and its residual `before` and `after` a repair."""

    def __add__(self, other: Report) -> "Diagnosis":
        both = vars(Report.__add__(self, other))
        samples = max(self.samples, getattr(other, "samples", 0))
        return Diagnosis(**both, samples=samples, fits=self.fits + getattr(other, "fits", ()))

    def lines(self) -> list[str]:
        """The report as lines of text."""
        lines = [finding.message for finding in self.findings]
        if self.passed and not lines:
            limits = "Statistics often miss a swap of two similar features, and smaller units."
            how = self.passed[0] if self.fits else limits
            lines = [f"No fault found in {self.samples} observations. {how}"]
        return [*lines, *self.unchecked]


def listing(items: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(items) - MOST_LISTED} more" if len(items) > MOST_LISTED else ""
    return separator.join(items[:MOST_LISTED]) + more
