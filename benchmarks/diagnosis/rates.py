"""How often `diagnose` names each kind of fault, on agents that it was not fitted to.

python -m benchmarks.diagnosis.rates
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from benchmarks.diagnosis import agents, faults
from torchnorm import diagnose

DRAWS = 4  # of each random fault, for each agent
OUTCOMES = "named", "named, not alone", "other cause", "silent"


def outcome(fault: faults.Fault) -> str:
    """A fault is `named` if its cause comes first, with exactly its columns."""
    findings = diagnose(fault.norm, fault.observations).findings
    if not findings:
        return "silent"
    if findings[0].cause == fault.cause and fault.columns in ((), findings[0].features):
        return "named"
    is_among = any(
        finding.cause == fault.cause
        and set(fault.columns) <= set(finding.features or fault.columns)
        for finding in findings
    )
    return "named, not alone" if is_among else "other cause"


def tally(cases: Iterable[agents.Case]) -> dict[str, Counter]:
    table, rng = defaultdict(Counter), np.random.default_rng(0)
    for _, norm, x in cases:
        for fault in (
            faults.Fault("healthy", "none", norm, x),
            *faults.plain_to_see(norm, x, rng),
            *faults.in_the_observations(norm, x, rng, DRAWS),
        ):
            table[fault.kind][outcome(fault)] += 1
    return table


if __name__ == "__main__":
    print(f"| Planted | cases | {' | '.join(OUTCOMES)} |\n{'|---' * (len(OUTCOMES) + 2)}|")
    for kind, counts in tally(agents.held_out()).items():
        print(f"| {kind} | {counts.total()} | {' | '.join(str(counts[o]) for o in OUTCOMES)} |")
