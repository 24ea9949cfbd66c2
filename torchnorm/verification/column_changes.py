"""Explains replayed observations as recorded ones that were moved, held, rescaled or normalized."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from torchnorm.features import Features
from torchnorm.report import Finding, listing
from torchnorm.verification.replay import TOLERANCE, errors, scale_of

MIN_ROWS = 4  # a line goes through any two points
MISFIT = 0.01  # the share of a column's change that a line may leave unexplained
MAX_INEXACT = 2000  # columns whose source is searched one by one
NORMALIZED_WITHIN = 0.05  # the median distance from a z-score


@dataclasses.dataclass(frozen=True)
class _Line:
    factor: float
    offset: float

    def __str__(self) -> str:
        times = "" if self.factor == 1 else f" * {self.factor:.4g}"
        plus = f" {'-' if self.offset < 0 else '+'} {abs(self.offset):.4g}" if self.offset else ""
        return f"the recorded value{times}{plus}"


def explain_columns(
    recorded: np.ndarray, found: np.ndarray, columns: Features
) -> tuple[Finding, ...]:
    """Nothing, unless the findings account for every column that differs."""
    changed = np.flatnonzero(errors(recorded, found).max(0) > TOLERANCE).tolist()
    if not changed or len(recorded) < 2 or not np.isfinite(found).all():
        return ()
    sources = dict(_sources(recorded, found, changed))
    lines, scale = {}, scale_of(recorded)
    held = [
        c for c in changed if c not in sources and _is_held(recorded[:, c], found[:, c], scale[c])
    ]
    for c in (column for column in changed if column not in sources and column not in held):
        if (line := _line(recorded[:, c], found[:, c], scale[c], columns.is_integer[c])) is None:
            return ()
        lines[c] = line
    if _are_z_scores(lines, moving=np.flatnonzero(np.ptp(recorded, axis=0) > 0)):
        return (already_normalized("every feature has a factor and an offset of its own"),)
    findings = []
    if sources:
        pairs = [f"{columns.text(c)} holds what was {columns.text(s)}" for c, s in sources.items()]
        message = f"The observation's order has changed: {listing(pairs)}. Restore the old order."
        findings.append(columns.finding("permuted", message, [*sources], [*sources.values()]))
    if held:
        message = f"Stuck, or renewed only now and then: {columns.listed(held)}. Check its source."
        findings.append(columns.finding("dead_sensor", message, held))
    if lines:
        changes = listing([f"{columns.text(c)} is {line}" for c, line in lines.items()], "; ")
        message = f"The observation's units have changed: {changes}. Convert back."
        finding = columns.finding("changed_units", message, [*lines])
        factors = tuple(line.factor for line in lines.values())
        offsets = tuple(line.offset for line in lines.values())
        findings.append(dataclasses.replace(finding, factors=factors, offsets=offsets))
    return tuple(findings)


def _sources(
    recorded: np.ndarray, found: np.ndarray, changed: list[int]
) -> Iterator[tuple[int, int]]:
    """Pairs of a column and the recorded one that it equals. Each is the source of one at most."""
    slack = TOLERANCE * scale_of(recorded)
    unused: dict[bytes, list[int]] = {}  # exact copies are found by hashing, as images need
    for column in reversed(changed):
        unused.setdefault((recorded[:, column] + 0.0).tobytes(), []).append(column)
    inexact = []
    for column in changed:
        if equals := unused.get((found[:, column] + 0.0).tobytes()):
            yield column, equals.pop()
        else:
            inexact.append(column)
    left = np.array(sorted(column for equals in unused.values() for column in equals), int)
    for column in inexact if len(inexact) <= MAX_INEXACT else ():
        is_close = (np.abs(recorded[:, left] - found[:, [column]]) <= slack[left]).all(0)
        if is_close.any():
            yield column, int(left[is_close.argmax()])
            left = np.delete(left, is_close.argmax())


def _is_held(x: np.ndarray, y: np.ndarray, scale: float) -> bool:
    """Whether y stays at one value while x moves, or else only ever takes up x's present value."""
    is_current, repeats = np.abs(y - x) <= TOLERANCE * scale, np.append(False, y[1:] == y[:-1])
    # A clipped value stays too, but only for as long as the true one is beyond it.
    is_clipped = (
        np.allclose(y, x.clip(y.min(), y.max()), 0, TOLERANCE * scale) and not repeats[1:].all()
    )
    moves = len(x) >= MIN_ROWS and np.ptp(x) > TOLERANCE * scale
    return bool(moves and not is_clipped and (repeats[1:].all() or (is_current | repeats).all()))


def _line(x: np.ndarray, y: np.ndarray, scale: float, is_integer: bool) -> _Line | None:
    """The factor and offset that turn x into y, where y may be clipped at its extremes."""
    if len(x) < MIN_ROWS:
        return None
    was_rounded = is_integer and (y == y.round()).all() and np.ptp(x) > 20
    inside = (y > y.min()) & (y < y.max())
    may_be_clipped = len(set(x[inside])) >= max(MIN_ROWS, len(x) / 2)
    used = inside if may_be_clipped else slice(None)
    dx, dy = x[used] - x[used].mean(), y[used] - y[used].mean()
    if np.ptp(x) > TOLERANCE * scale:
        factor = float(dx @ dy / (dx @ dx)) if dx.any() else 0.0
    else:  # for a constant, a factor and an offset are the same thing
        factor = 1.0
    offset = float(y[used].mean() - factor * x[used].mean())
    size = max(scale * abs(factor), np.abs(y).max())
    noise = 1.0 if was_rounded else 1e-6 * size
    allowed = noise + min(TOLERANCE * size, MISFIT * np.abs(y - x).max())
    if np.abs(np.clip(factor * x + offset, y.min(), y.max()) - y).max() > allowed:
        return None
    if abs(factor - 1) * np.ptp(x) <= noise:
        return _Line(1.0, float(np.median(y - x)))
    return _Line(factor, offset if abs(offset) > allowed else 0.0)


def _are_z_scores(lines: dict[int, _Line], moving: np.ndarray) -> bool:
    """Whether all features seem normalized. New units would spare some, or share a factor."""
    if len(moving) < 2 or not all(c in lines and lines[c].factor > 0 for c in moving):
        return False
    factors = {f"{lines[c].factor:.3g}" for c in moving}
    return len(factors) > 1 and sum(lines[c].offset != 0 for c in moving) > len(moving) / 2


def is_normalized_as_it_runs(recorded: np.ndarray, found: np.ndarray) -> bool:
    """Whether `found` is what a new running normalizer makes of `recorded`."""
    count = np.arange(1, len(recorded) + 1)[:, None]
    shifted = recorded - recorded[0]
    mean = shifted.cumsum(0) / count
    variance = (shifted**2).cumsum(0) / count - mean**2
    scores = (shifted - mean) / np.sqrt(variance.clip(0) + 1e-8)
    is_telling = np.abs(scores) > 0.5
    is_telling[:MIN_ROWS] = False
    return bool(is_telling.any()) and are_about(
        scores[is_telling], found[is_telling], recorded[is_telling]
    )


def are_about(scores: np.ndarray, found: np.ndarray, recorded: np.ndarray) -> bool:
    """Whether `found` is near these z-scores, and far nearer than to what was recorded."""
    distance = np.median(np.abs(found - scores))
    return bool(distance < min(NORMALIZED_WITHIN, 0.1 * np.median(np.abs(found - recorded))))


def already_normalized(evidence: str) -> Finding:
    return Finding(
        "already_normalized",
        f"The environment normalizes, which it did not when the file was made: {evidence}. "
        "The policy takes raw observations, so remove the wrapper.",
    )
