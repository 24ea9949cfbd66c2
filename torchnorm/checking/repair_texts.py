"""Turns a repair into findings, which speak of terms and joints by their names."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchnorm.checking.columns import Columns
from torchnorm.checking.findings import Finding, listing
from torchnorm.checking.misfit import Repair
from torchnorm.envs.names import feature_text


class Labels(NamedTuple):
    columns: Columns
    actions: list[str]  # empty if they have no names

    def action(self, index: int) -> str:
        return f"action {feature_text(index, self.actions)}"


def findings_of(repair: Repair, rival: Repair | None, labels: Labels) -> list[Finding]:
    findings = [*_observation_findings(repair, labels.columns), *_action_findings(repair, labels)]
    if findings and rival is not None and (others := findings_of(rival, None, labels)):
        doubt = f" Another repair fits nearly as well: {' '.join(f.message for f in others)}"
        findings[-1] = dataclasses.replace(findings[-1], message=findings[-1].message + doubt)
    return findings


def _observation_findings(repair: Repair, columns: Columns) -> Iterator[Finding]:
    features = np.arange(len(columns.given_names))
    held = np.argsort(repair.sources)[features]  # training's feature in each of the log's columns
    if places := features[held != features].tolist():
        sources = held[places].tolist()
        message = f"{_moves_text(dict(zip(places, sources, strict=True)), columns)}."
        yield columns.finding("permuted", message, places, sources)
    factors, offsets = 1 / repair.gains[held], 0.0 - repair.shifts[held] / repair.gains[held]
    if places := features[(factors != 1) | (offsets != 0)].tolist():
        alike = defaultdict(list)
        for i in places:
            alike[_change_text(factors[i], offsets[i])].append(i)
        message = "; ".join(
            f"{_term_text(group, columns)}: {text}" for text, group in alike.items()
        )
        yield dataclasses.replace(
            columns.finding("changed_units", f"{message}.", places),
            factors=tuple(factors[places].tolist()),
            offsets=tuple(offsets[places].tolist()),
        )


def _action_findings(repair: Repair, labels: Labels) -> Iterator[Finding]:
    features = len(labels.columns.given_names)
    driven = (np.argsort(repair.sources)[features:] - features).tolist()
    if moved := {given: joint for given, joint in enumerate(driven) if given != joint}:
        texts = [
            f"{labels.action(a)} drives the joint of {labels.action(b)}" for a, b in moved.items()
        ]
        message = f"The actions' order has changed: {listing(texts)}."
        yield Finding("permuted_actions", message, tuple(moved), sources=tuple(moved.values()))
    for strength in set(np.abs(repair.gains[features:]).tolist()) - {1}:  # one for all, if any
        message = (
            f"The actions act {_about(strength)} times as strongly as in training. "
            "Check their scale, and the motors' gains."
        )
        every = tuple(range(len(driven)))
        yield Finding("scaled_actions", message, every, factors=(strength,) * len(every))
    if flipped := [i for i, joint in enumerate(driven) if repair.gains[features + joint] < 0]:
        message = f"The sign is flipped in {listing([*map(labels.action, flipped)])}."
        yield Finding("flipped_actions", message, tuple(flipped), factors=(-1.0,) * len(flipped))


def _term_text(features: list[int], columns: Columns) -> str:
    terms = [name.partition("/")[0] for name in columns.given_names]
    term = terms[features[0]]
    is_whole = (
        term and len(features) > 1 and features == [i for i, t in enumerate(terms) if t == term]
    )
    return f"all of {term}" if is_whole else columns.names(features)


def _about(factor: float) -> str:
    """Two digits, but 120 rather than 1.2e+02."""
    return f"about {float(f'{factor:.2g}'):g}"


def _change_text(factor: float, offset: float) -> str:
    times = "the sign is flipped" if factor == -1 else f"{_about(factor)} times training's value"
    changes = [times] * bool(factor != 1) + [f"off by about {offset:+.2g}"] * bool(offset)
    return " and ".join(changes)


def _moves_text(sources: dict[int, int], columns: Columns) -> str:
    """By terms and joints where names show those."""
    moves: dict[str, list[str]] = defaultdict(list)
    for place, source in sources.items():
        (term, _, here), (own_term, _, held) = (
            columns.given_names[i].partition("/") for i in (place, source)
        )
        if not (here and held and term == own_term):
            term, here, held = "The order has changed", columns.name(place), columns.name(source)
        if sources.get(source) != place:
            moves[term].append(f"{here} holds {held}")
        elif place < source:
            moves[term].append(f"{here} and {held} have changed places")
    alike = defaultdict(list)
    for term, texts in moves.items():
        alike[listing(texts)].append(term)
    return "; ".join(f"{' and '.join(terms)}: {text}" for text, terms in alike.items())
