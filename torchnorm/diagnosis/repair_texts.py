"""Turns a repair into findings, which speak of terms and joints by their names."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from torchnorm.diagnosis.misfit import Repair
from torchnorm.diagnosis.reference import Reference, about, change_text
from torchnorm.features import Features
from torchnorm.report import Finding, listing


def findings_of(repair: Repair, inputs: np.ndarray, reference: Reference) -> list[Finding]:
    """`inputs` has the reference's column for each of the repair's."""
    held = np.argsort(repair.sources)  # training's column, in each of the log's
    size = reference.moments.features
    factors, offsets = 1 / repair.gains[held], 0.0 - repair.shifts[held] / repair.gains[held]
    parts = inputs, inputs[held], factors, offsets
    of_features, of_actions = (
        [part[chosen] for part in parts] for chosen in (inputs < size, inputs >= size)
    )
    actions, driven, weaknesses, _ = of_actions
    return [
        *_observation_findings(reference, *of_features),
        *_action_findings(reference.features, actions - size, driven - size, 1 / weaknesses),
    ]


def _observation_findings(
    reference: Reference,
    columns: np.ndarray,
    held: np.ndarray,
    factors: np.ndarray,
    offsets: np.ndarray,
) -> Iterator[Finding]:
    if (moved := held != columns).any():
        text = _moves_text(dict(zip(columns[moved], held[moved], strict=True)), reference.features)
        yield reference.finding("permuted", f"{text}.", columns[moved], held[moved])
    if (changed := np.flatnonzero((factors != 1) | (offsets != 0))).size:
        alike = defaultdict(list)
        for i in changed:
            alike[change_text(factors[i], offsets[i])].append(columns[i])
        message = "; ".join(f"{reference.text(group)}: {text}" for text, group in alike.items())
        yield reference.changed_units(
            f"{message}.", columns[changed], factors[changed], offsets[changed]
        )


def _action_findings(
    features: Features, actions: np.ndarray, driven: np.ndarray, strengths: np.ndarray
) -> Iterator[Finding]:
    if moved := {int(a): int(b) for a, b in zip(actions, driven, strict=True) if a != b}:
        texts = [
            f"{features.action_text(a)} drives the joint of {features.action_text(b)}"
            for a, b in moved.items()
        ]
        message = f"The actions' order has changed: {listing(texts)}."
        yield Finding("permuted_actions", message, tuple(moved), sources=tuple(moved.values()))
    for strength in set(np.abs(strengths).round(9).tolist()) - {1}:  # one for all, if any
        message = (
            f"The actions act {about(strength)} times as strongly as in training. "
            "Check their scale, and the motors' gains."
        )
        yield Finding(
            "scaled_actions", message, (*actions.tolist(),), factors=(strength,) * len(actions)
        )
    if flipped := actions[strengths < 0].tolist():
        message = f"The sign is flipped in {listing([*map(features.action_text, flipped)])}."
        yield Finding("flipped_actions", message, tuple(flipped), factors=(-1.0,) * len(flipped))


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
