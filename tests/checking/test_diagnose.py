import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch

from benchmarks.diagnosis import agents, rates
from tests.support.envs import Camera
from tests.support.runs import lively_agent, observations
from tests.support.truth import assert_same, snapshot
from torchnorm import ObsNorm, diagnose
from torchnorm.diagnosis.explanations import cheapest_assignment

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
        (trained, lambda x: trained()(x), "already_normalized", ()),
        (trained, lambda x: x[:, [3, 1, 2, 0, 4]], "permuted", (0, 3)),
        (trained, lambda x: x * [1, 57.3, 1, 1, 1], "changed_units", (1,)),
        (trained, lambda x: x * [1, 1, 0.001, 1, 1], "changed_units", (2,)),
        (trained, lambda x: x + np.eye(5)[4] * x[:, [1]], "constant_now_moves", (4,)),
        (lambda: trained(clip=3), lambda x: x * [1, 5, 1, 1, 1], "heavy_clipping", (1,)),
        (trained, lambda x: np.where(x > 60, np.nan, x), "skipped_values", (3,)),
    ],
)
def test_each_cause_is_named_with_its_features(norm, change, cause, features):
    report = diagnose(norm(), change(draw()))
    assert [(finding.cause, finding.features) for finding in report.findings] == [(cause, features)]
    assert not report.ok


def test_a_fault_with_two_likely_causes_names_both():
    space = gym.make("CartPole-v1").observation_space
    norm, rng = ObsNorm(space), np.random.default_rng(0)
    norm.update(rng.normal([-0.37, -0.21, 0, 0], [0.83, 0.55, 0.05, 0.35], (20_000, 4)))
    z_scores = rng.normal([0.98, 0.53, 0.31, 0], [0.56, 0.26, 0.12, 0.54], (500, 4))
    causes = [finding.cause for finding in diagnose(norm, z_scores).findings]
    assert causes[:2] == ["changed_units", "already_normalized"]


def test_a_narrower_policy_or_a_few_observations_raise_no_alarm():
    assert diagnose(trained(), MEAN + (draw() - MEAN) / 30).ok
    assert "takes 20 observations" in str(diagnose(trained(), draw(3)))


@pytest.mark.parametrize("shape,channel_dim", [((1,), None), ((40,), None), ((8, 8, 3), 2)])
def test_pixels_divided_by_255_are_in_other_units_and_not_normalized(shape, channel_dim):
    norm, rng = ObsNorm(shape, channel_dim=channel_dim), np.random.default_rng(0)
    norm.update(rng.integers(0, 256, (20_000, *shape)))
    (finding,) = diagnose(norm, rng.integers(0, 256, (2000, *shape)) / 255).findings
    assert finding.cause == "changed_units"
    assert "multiplied by about 0.0039" in finding.message


def test_a_message_gives_the_measured_mean_and_spread():
    norm, pixels = ObsNorm(1), np.arange(256.0)[:, None]
    norm.update(np.tile(pixels, (99, 1)))
    finding = diagnose(norm, pixels / 128 - 0.9).findings[0]
    assert finding.cause == "already_normalized"
    assert "was 128 ± 73.9 and is 0.0961 ± 0.577" in finding.message


def test_what_could_not_be_compared_is_said():
    wide = ObsNorm(401)
    wide.update(x := np.random.default_rng(0).normal(size=(500, 401)))
    assert "Not checked: the order of the columns" in str(diagnose(wide, x))
    assert "no feature moves" in str(diagnose(trained(), np.tile(MEAN, (50, 1))))
    assert not diagnose(trained(), draw()).unchecked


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
    assert str(report).startswith("observation['velocity']: The columns seem permuted")
    assert_same(snapshot(agent), before)


@pytest.mark.parametrize("seed", range(10))
def test_assignment_is_the_cheapest_of_all(seed):
    costs = np.random.default_rng(seed).random((6, 6))
    best = min(itertools.permutations(range(6)), key=lambda order: costs[range(6), order].sum())
    assert tuple(cheapest_assignment(costs)) == best


def test_planted_faults_are_counted_by_kind():
    norm, x = ObsNorm(4), draw()[:, :4]
    norm.update(draw(20_000)[:, :4])
    table = rates.tally([agents.Case("plain", norm, x)])
    assert table["healthy"] == {"silent": 1}
    assert table["two columns swapped"] == {"named": rates.DRAWS}
    assert table["one column times 0.9 or 1.1"] == {"silent": rates.DRAWS}


@pytest.mark.slow
def test_real_rollouts_seldom_raise_an_alarm_and_gross_faults_are_named():
    table = rates.tally(agents.held_out())
    # A policy that has hardly trained outgrows its statistics, which can look like a swap.
    assert table["healthy"]["silent"] > 0.9 * table["healthy"].total()
    for kind in ("never updated", "one column times 10 to 1000", "a constant that now moves"):
        assert table[kind]["named"] >= 0.75 * table[kind].total()
