import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.support.envs import Camera
from tests.support.planted_faults import rollouts, score
from tests.support.runs import lively_agent, observations
from tests.support.truth import assert_same, snapshot
from torchnorm import ObsNorm, diagnose
from torchnorm.explanations import cheapest_assignment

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


@pytest.mark.slow
def test_real_rollouts_raise_no_alarm_and_19_of_20_faults_are_named():
    """The seeds are ones that the constants were not fitted to."""
    envs = "CartPole-v1", "Pendulum-v1", "Acrobot-v1", "Hopper-v5", "Walker2d-v5"
    stops = 2048, 12_288, 51_200
    cases = [
        ((env_id, seed, stop), *case)
        for env_id, seed in itertools.product(envs, (21, 22))
        for stop, case in zip(stops, rollouts(env_id, seed, stops), strict=True)
    ]
    alarms, missed, planted = score(cases)
    print(f"{len(alarms)} alarms in {len(cases)} agents; missed {len(missed)} of {planted}", missed)
    assert not alarms
    assert len(missed) <= planted / 20
