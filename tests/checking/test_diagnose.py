import itertools

import numpy as np
import pytest
import torch

from tests.support.envs import Camera
from tests.support.runs import lively_agent, observations
from tests.support.truth import assert_same, snapshot
from torchnorm import ObsNorm, diagnose
from torchnorm.diagnosis.assignment import cheapest_assignment

MEAN, STD = np.array([1.2, 0, -3, 40, 7]), np.array([0.05, 0.3, 2, 9, 0])


def draw(rows=500):
    return np.random.default_rng(rows).normal(MEAN, STD, (rows, 5))


def trained(**options):
    norm = ObsNorm(5, **options)
    norm.update(draw(5000))
    return norm


@pytest.mark.parametrize(
    "norm,change,cause,features",
    [
        (lambda: ObsNorm(5), lambda x: x, "never_updated", ()),
        (trained, lambda x: x[:, [3, 1, 2, 0, 4]], "out_of_range", (0,)),
        (trained, lambda x: x * [1, 57.3, 1, 1, 1], "out_of_range", (1,)),
        (trained, lambda x: x + np.eye(5)[4] * x[:, [1]], "constant_now_moves", (4,)),
        (lambda: trained(clip=3), lambda x: x * [1, 5, 1, 1, 1], "heavy_clipping", (1,)),
        (trained, lambda x: np.where(x > 60, np.nan, x), "skipped_values", (3,)),
    ],
)
def test_each_cause_is_named_with_its_features(norm, change, cause, features):
    report = diagnose(norm(), change(draw()))
    assert [(finding.cause, finding.features) for finding in report.findings] == [(cause, features)]
    assert not report.ok


def test_a_guess_from_means_and_variances_is_a_lead_and_no_finding():
    report = diagnose(trained(), trained()(draw()))
    assert [lead.cause for lead in report.leads] == ["already_normalized"]
    assert {finding.cause for finding in report.findings} == {"constant_now_moves", "out_of_range"}
    assert "only guesses:\n  The input may be normalized" in str(report)
    assert not diagnose(trained(), draw()).leads


def test_a_narrower_policy_or_a_few_observations_raise_no_alarm():
    assert diagnose(trained(), MEAN + (draw() - MEAN) / 30).ok
    assert "takes 20 observations" in str(diagnose(trained(), draw(3)))


def test_a_message_gives_the_measured_mean_and_spread():
    norm, pixels = ObsNorm(1), np.arange(256.0)[:, None]
    norm.update(np.tile(pixels, (99, 1)) / 128 - 0.9)
    (finding,) = diagnose(norm, pixels).findings
    assert "was 0.0961 ± 0.577, and is 128 ± 73.9" in finding.message


def test_statistics_that_pass_say_how_little_that_shows():
    report = diagnose(trained(), draw())
    assert "misses many faults" in str(report) and not report.unchecked


def test_clipping_is_judged_by_the_normalizers_whole_formula():
    assert diagnose(trained(clip=1, std_floor=50), draw()).ok


def test_statistics_that_were_set_without_a_count_are_not_called_blank():
    norm = trained()
    norm.running_count.zero_()
    assert "never_updated" not in [finding.cause for finding in diagnose(norm, draw()).findings]


def test_dict_entries_are_named_and_nothing_changes():
    agent, obs = lively_agent(), observations(Camera(), 40)
    before = snapshot(agent)
    assert diagnose(agent, obs).ok
    report = diagnose(agent, {**obs, "velocity": torch.from_numpy(obs["velocity"]).flip(1)})
    assert str(report).startswith("observation['velocity']: Far outside")
    assert_same(snapshot(agent), before)


@pytest.mark.parametrize("seed", range(10))
def test_assignment_is_the_cheapest_of_all(seed):
    costs = np.random.default_rng(seed).random((6, 6))
    best = min(itertools.permutations(range(6)), key=lambda order: costs[range(6), order].sum())
    assert tuple(cheapest_assignment(costs)) == best
