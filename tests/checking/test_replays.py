"""Where two plays count as the same, and how a changed column is put into words."""

import numpy as np
import pytest

from torchnorm.features import Features
from torchnorm.spaces import Spec
from torchnorm.verification.column_changes import explain_columns
from torchnorm.verification.replay import Trajectory, agreements


def replayed(errors, lengths):
    steps = np.concatenate([np.arange(length) for length in lengths])
    return Trajectory(1 + np.array(errors)[:, None], 0.0 * steps, steps < 0, steps, None)


@pytest.mark.parametrize(
    "episodes,differences",
    [
        ([[0, 9e-5, 9e-5]], [None]),
        ([[0, 0, 2e-4]], [2]),
        ([[1e-5, 1e-5, 1e-5, 2e-4]], [None]),  # rounding that has lingered
        ([[0, 1e-5, 1e-5, 2e-4]], [3]),  # a constant that is climbing through
        ([[0, 1e-7, 2e-4]], [None]),  # a contact
        ([[1e-7, 2e-4]], [1]),  # too early for one
        ([[0, 1e-11, 2e-4]], [2]),
        ([[0, 5e-5, 1]], [2]),
        ([[1e-7] * 3, [0, 1]], [None, None]),  # inherited from the episode before
        ([[1e-7] * 3, [0, 1e-3]], [None, 4]),
        ([[1e-7] * 3, [1, 1]], [None, 3]),
        ([[0, 1e-7, 1e-7], [0, 1]], [None, 4]),
    ],
)
def test_rounding_is_told_from_a_difference(episodes, differences):
    errors, lengths = np.concatenate(episodes), [len(episode) for episode in episodes]
    found = agreements(replayed(0 * errors, lengths), replayed(errors, lengths))
    assert [episode.difference for episode in found] == differences


@pytest.mark.parametrize("spread", [1e-2, 1, 1e3])
@pytest.mark.parametrize("factor,offset", [(1.001, 0), (1, 0.5), (-2, 0.5)])
def test_a_changed_unit_is_given_exactly_at_any_scale(factor, offset, spread):
    recorded = np.random.default_rng(0).normal(0, spread, (40, 2))
    found = recorded * [1, factor] + [0, offset * spread]
    (finding,) = explain_columns(recorded, found, Features(Spec("Box", (2,)), None))
    assert (finding.cause, finding.features) == ("changed_units", (1,))
    assert [*finding.factors, *finding.offsets] == pytest.approx([factor, offset * spread])


@pytest.mark.parametrize("largest,is_explained", [(20, False), (21, True)])
def test_only_integers_of_a_wide_range_may_have_been_rounded(largest, is_explained):
    recorded, columns = (
        np.arange(largest + 1.0)[:, None],
        Features(Spec("Box", (1,), "uint8"), None),
    )
    assert bool(explain_columns(recorded, (0.7 * recorded).round(), columns)) == is_explained
