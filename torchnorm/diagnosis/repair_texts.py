"""Turns a repair into findings, which speak of terms and joints by their names."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from torchnorm.diagnosis.misfit import Repair
from torchnorm.features import Features
from torchnorm.report import Finding, listing


def findings_of(repair: Repair, rival: Repair | None, features: Features) -> list[Finding]:
    findings = [*_observation_findings(repair, features), *_action_findings(repair, features)]
    if findings and rival is not None and (others := findings_of(rival, None, features)):
        doubt = f" Another repair fits nearly as well: {' '.join(f.message for f in others)}"
        findings[-1] = dataclasses.replace(findings[-1], message=findings[-1].message + doubt)
    return findings


def _observation_findings(repair: Repair, features: Features) -> Iterator[Finding]:
    columns = np.arange(len(features.columns))
    held = np.argsort(repair.sources)[columns]  # training's feature in each of the log's columns
    if places := columns[held != columns].tolist():
        sources = held[places].tolist()
        message = f"{_moves_text(dict(zip(places, sources, strict=True)), features)}."
        yield features.finding("permuted", message, places, sources)
    factors, offsets = 1 / repair.gains[held], 0.0 - repair.shifts[held] / repair.gains[held]
    if places := columns[(factors != 1) | (offsets != 0)].tolist():
        alike = defaultdict(list)
        for i in places:
            alike[_change_text(factors[i], offsets[i])].append(i)
        message = "; ".join(
            f"{_term_text(group, features)}: {text}" for text, group in alike.items()
        )
        yield dataclasses.replace(
            features.finding("changed_units", f"{message}.", places),
            factors=tuple(factors[places].tolist()),
            offsets=tuple(offsets[places].tolist()),
        )


def _action_findings(repair: Repair, features: Features) -> Iterator[Finding]:
    first = len(features.columns)  # of the actions, among the inputs
    driven = (np.argsort(repair.sources)[first:] - first).tolist()
    if moved := {given: joint for given, joint in enumerate(driven) if given != joint}:
        texts = [
            f"{features.action_text(a)} drives the joint of {features.action_text(b)}"
            for a, b in moved.items()
        ]
        message = f"The actions' order has changed: {listing(texts)}."
        yield Finding("permuted_actions", message, tuple(moved), sources=tuple(moved.values()))
    for strength in set(np.abs(repair.gains[first:]).tolist()) - {1}:  # one for all, if any
        message = (
            f"The actions act {_about(strength)} times as strongly as in training. "
            "Check their scale, and the motors' gains."
        )
        every = tuple(range(len(driven)))
        yield Finding("scaled_actions", message, every, factors=(strength,) * len(every))
    if flipped := [i for i, joint in enumerate(driven) if repair.gains[first + joint] < 0]:
        message = f"The sign is flipped in {listing([*map(features.action_text, flipped)])}."
        yield Finding("flipped_actions", message, tuple(flipped), factors=(-1.0,) * len(flipped))


def _term_text(columns: list[int], features: Features) -> str:
    """Names the columns by their term, if they are all of it."""
    frame = features.columns[columns[0]].frame
    whole = [i for i, feature in enumerate(features.columns) if feature.frame == frame]
    is_whole = frame and len(columns) > 1 and columns == whole
    return f"all of {frame}" if is_whole else features.listed(columns)


def _about(factor: float) -> str:
    """Two digits, but 120 rather than 1.2e+02."""
    return f"about {float(f'{factor:.2g}'):g}"


def _change_text(factor: float, offset: float) -> str:
    times = "the sign is flipped" if factor == -1 else f"{_about(factor)} times training's value"
    changes = [times] * bool(factor != 1) + [f"off by about {offset:+.2g}"] * bool(offset)
    return " and ".join(changes)


def _moves_text(sources: dict[int, int], features: Features) -> str:
    """Says which columns have moved, by terms and joints where the names show those."""
    moves: dict[str, list[str]] = defaultdict(list)
    for place, source in sources.items():
        now, then = features.columns[place], features.columns[source]
        term, here, held = now.frame, now.part, then.part
        if not (term and term == then.frame):
            term, here, held = "The order has changed", features.text(place), features.text(source)
        if sources.get(source) != place:
            moves[term].append(f"{here} holds {held}")
        elif place < source:
            moves[term].append(f"{here} and {held} have changed places")
    alike = defaultdict(list)
    for term, texts in moves.items():
        alike[listing(texts)].append(term)
    return "; ".join(f"{' and '.join(terms)}: {text}" for text, terms in alike.items())
