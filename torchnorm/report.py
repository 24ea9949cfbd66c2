"""What `verify` and `diagnose` return."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from torchnorm.spaces import Path, entry_text

MOST_LISTED = 8
Self = TypeVar("Self", bound="Report")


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


class Subject(str, enum.Enum):
    """What a check is about."""

    POLICY = "the policy's actions"
    ENVIRONMENT = "the environment as a whole"
    NAMES = "the names of features and actions"
    REPLAY = "the environment, step by step"
    PART_OF_REPLAY = "some steps, rewards or endings of a replay"
    DISTRIBUTIONS = "the observations' means and variances"
    LAWS = "what holds of a log in any state"
    JOINTS = "the joints' velocities and angles"
    BODY = "the gyro and gravity"
    DYNAMICS = "how the features answer the actions"
    OTHER = "not recorded"


class Status(str, enum.Enum):
    PASSED = "passed"
    UNCHECKED = "unchecked"


@dataclasses.dataclass(frozen=True)
class Check:
    """A check that has found no fault. One that has gives a `Finding`."""

    subject: Subject
    status: Status
    reason: str  # a sentence for the user, which no code reads
    key: Path = ()  # of the observation's entry, if it is about one

    def text(self, label: str = "") -> str:
        return f"{entry_text(self.key)}: " * bool(self.key) + label + self.reason


def passed(subject: Subject, reason: str) -> Check:
    return Check(subject, Status.PASSED, reason)


def unchecked(subject: Subject, reason: str) -> Check:
    return Check(subject, Status.UNCHECKED, reason)


@dataclasses.dataclass(frozen=True)
class Report:
    """What `verify` found. Print it to read it."""

    findings: tuple[Finding, ...] = ()
    """The faults, each with a `cause` and a `message`."""
    checks: tuple[Check, ...] = ()
    """All other checks, each with a `subject`, a `status` and a `reason`."""

    @classmethod
    def _of(cls: type[Self], *results: Finding | Check) -> Self:
        findings = tuple(result for result in results if isinstance(result, Finding))
        return cls(findings, tuple(result for result in results if isinstance(result, Check)))

    @property
    def ok(self) -> bool:
        """Whether nothing was found. Look at `unchecked` to see how much that proves."""
        return not self.findings

    @property
    def passed(self) -> tuple[str, ...]:
        """A sentence for each check that passed."""
        return tuple(check.text() for check in self.checks if check.status is Status.PASSED)

    @property
    def unchecked(self) -> tuple[str, ...]:
        """What could not be checked, and why."""
        skipped = (check for check in self.checks if check.status is Status.UNCHECKED)
        return tuple(check.text(self._UNCHECKED_LABEL) for check in skipped)

    _UNCHECKED_LABEL = ""

    def _has_skipped(self, subject: Subject) -> bool:
        return any(c.subject is subject and c.status is Status.UNCHECKED for c in self.checks)

    def __add__(self, other: "Report") -> "Report":
        return Report(self.findings + other.findings, self.checks + other.checks)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Up to release 3, a pickle holds the checks as sentences."""
        own, label = dict(state), self._UNCHECKED_LABEL
        old = [passed(Subject.OTHER, text) for text in own.pop("passed", ())]
        old += [unchecked(Subject.OTHER, t.replace(label, "")) for t in own.pop("unchecked", ())]
        vars(self).update({"checks": tuple(old), **own})

    def lines(self) -> list[str]:
        """The report as lines of text."""
        findings = [f"{finding.cause}: {finding.message}" for finding in self.findings]
        passed = [f"ok: {text}" for text in self.passed]
        skipped = [f"not checked: {text}" for text in self.unchecked]
        return [*map(printable, findings + passed + skipped)]

    def __str__(self) -> str:
        return "\n".join(self.lines())


class FeatureFit(NamedTuple):
    """How far a feature's steps are from what the step model predicts. In training that is 1."""

    name: str
    before: float
    after: float  # the same, once it is repaired


@dataclasses.dataclass(frozen=True)
class Diagnosis(Report):
    """What `diagnose` found. No finding does not prove that nothing is wrong."""

    samples: int = 0
    """How many observations were given."""
    fits: tuple[FeatureFit, ...] = ()
    """By a step model: each feature's `name`, and its residual `before` and `after` a repair."""
    leads: tuple[Finding, ...] = ()
    """Guesses, which have no effect on `ok`. Test one before you change the robot for it."""

    _UNCHECKED_LABEL = "Not checked: "

    def __add__(self, other: Report) -> "Diagnosis":
        both = vars(Report.__add__(self, other))
        samples = max(self.samples, getattr(other, "samples", 0))
        fits, leads = (getattr(self, name) + getattr(other, name, ()) for name in ("fits", "leads"))
        return Diagnosis(**both, samples=samples, fits=fits, leads=leads)

    def lines(self) -> list[str]:
        """The report as lines of text."""
        lines = [finding.message for finding in self.findings]
        if self.passed and not lines:
            lines = [f"No fault found in {self.samples} observations.", *self.passed]
        leads = [f"  {lead.message}" for lead in self.leads]
        heading = ["Leads, which are only guesses:"] * bool(leads)
        return [*map(printable, (*lines, *self.unchecked, *heading, *leads))]


def printable(text: str) -> str:
    """Escapes control codes, which a name in a file could send to a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def listing(items: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(items) - MOST_LISTED} more" if len(items) > MOST_LISTED else ""
    return separator.join(items[:MOST_LISTED]) + more
