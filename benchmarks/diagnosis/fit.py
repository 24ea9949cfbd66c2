"""Fits `diagnose`'s constants, one at a time from their present values, until none moves.

python -m benchmarks.diagnosis.fit
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from benchmarks.diagnosis import agents, faults
from torchnorm.diagnosis.distributions import statistics_of
from torchnorm.diagnosis.explanations import FITTED, Constants, Explanation, Learned, Seen, explain
from torchnorm.normalizers.stats import constant_features

PRICE_OF_ALARM, PRICE_OF_WRONG_CAUSE, PRICE_OF_SILENCE = 15.0, 1.5, 1.0
LEAST_GAIN = 5.0  # so that a constant does not move for one lucky case
FACTORS = 0.8, 1.25
# Healthy agents count again with these lowered, or the fit creeps up to its few examples.
MARGINS = {"cost_of_normalized": 1.0, "cost_of_permutation": 1.0}


class Trial(NamedTuple):
    cause: str | None
    seen: Seen
    known: Learned


def trials() -> list[Trial]:
    found, rng = [], np.random.default_rng(0)
    for _, norm, x in agents.for_fitting():
        usable = np.flatnonzero(~constant_features(norm))
        known = statistics_of(norm, usable)
        found.append(Trial(None, Seen(x[:, usable]), known))
        for fault in faults.in_the_observations(norm, x, rng, draws=1):
            found.append(Trial(fault.cause, Seen(fault.observations[:, usable]), known))
    return found


def first_cause(found: Explanation) -> str | None:
    if found.already_normalized:
        return "already_normalized"
    if found.sources:
        return "permuted"
    return "changed_units" if found.rescaled or found.factor else None


def price(constants: Constants, cases: list[Trial]) -> float:
    eager = {name: getattr(constants, name) - margin for name, margin in MARGINS.items()}
    total = 0.0
    for case in cases:
        if case.cause is None:
            for variant in (constants, dataclasses.replace(constants, **eager)):
                total += PRICE_OF_ALARM * bool(first_cause(explain(case.seen, case.known, variant)))
        elif (cause := first_cause(explain(case.seen, case.known, constants))) != case.cause:
            total += PRICE_OF_WRONG_CAUSE if cause else PRICE_OF_SILENCE
    return total


def fit(constants: Constants, cases: list[Trial]) -> Constants:
    lowest, start = price(constants, cases), None
    print(f"price at the start: {lowest}")
    while constants != start:
        start = constants
        for name, value in dataclasses.asdict(start).items():
            for factor in FACTORS:
                candidate = dataclasses.replace(constants, **{name: float(f"{value * factor:.2g}")})
                if (found := price(candidate, cases)) <= lowest - LEAST_GAIN:
                    constants, lowest = candidate, found
                    print(f"{name} = {getattr(constants, name)}: {lowest}", flush=True)
    return constants


if __name__ == "__main__":
    print(fit(FITTED, trials()))
