"""Planted faults and healthy files, by the hundred. `-m slow -s` prints the counts in the docs."""

import collections
import functools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import torchnorm
from tests.support import verify_cases as cases

KINDS = ["swap", "scale", "sign", "offset", "double normalization", "gravity", "frame skip"]
OTHER_VERSIONS = sorted(Path(__file__).parents[1].glob("data/other_versions/*.pt"))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def planted_faults(name, seeds, path):
    """Yields each fault's kind, and the report if that was not the right one."""
    make = cases.MAKERS[name]
    for seed in seeds:
        rng = np.random.default_rng(seed)
        first, second = (cases.ACTIVATIONS[i] for i in rng.choice(8, 2, replace=False))
        net = cases.module_file(make, path, seed, first)
        report = torchnorm.verify(path, make, into=cases.Net(make(), second))
        yield "activation", None if cases.is_named(report, "different_actions", {}) else report
        into, norm = net, net.norm
        if seed % 2:  # a trainer's probe has sampled actions, and often several episodes
            into, norm = None, cases.trainer_file(make, path, seed).obs_norm
        recorded = cases.recorded_observations(path, make())
        for kind in KINDS:
            if (name, kind) != ("Six alike", "gravity"):
                fault = cases.planted(kind, make, norm, recorded, rng)
                env = fault.make if rng.random() < 0.5 else fault.make()
                report = torchnorm.verify(path, env, into=into)
                yield kind, None if cases.is_named(report, *fault[1:]) else report


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(100, 110), marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", cases.MAKERS)
def test_every_planted_fault_is_named_with_its_columns(name, seeds, tmp_path):
    if not cases.is_installed(name):
        pytest.skip("its simulator is not installed")
    results = list(planted_faults(name, seeds, tmp_path / "a.pt"))
    named = collections.Counter(kind for kind, wrong in results if wrong is None)
    print(f"\n{name}: {named.total()} of {len(results)}; of {len(seeds)} each: {dict(named)}")
    assert [f"{kind}: {wrong}" for kind, wrong in results if wrong is not None] == []


def healthy_reports(seeds, path):
    """Yields the kind of each healthy case, and its report."""
    names = [name for name in cases.MAKERS if cases.is_installed(name)]
    for seed in seeds:
        rng = np.random.default_rng(seed)
        make = cases.MAKERS[names[seed % len(names)]]
        cases.trainer_file(make, path, seed, num_envs=1 + seed % 3)
        yield "a trainer's", torchnorm.verify(path, make)

        used = make()
        cases.random_steps(used, int(rng.integers(1, 300)), seed)
        net = cases.module_file(lambda used=used: used, path, seed)
        yield "a module's, in a used environment", torchnorm.verify(path, make, into=net)
        yield "a module's, in a used environment", torchnorm.verify(path, used, into=net)

        with_contacts = [name for name in ("BipedalWalker", "Hopper") if name in names]
        make = cases.MAKERS[[*with_contacts, "Pendulum"][seed % (len(with_contacts) + 1)]]
        cases.trainer_file(make, path, seed)
        yield "other rounding", torchnorm.verify(path, lambda m=make: cases.OtherRounding(m()))

        env_id, how = (
            ["CartPole-v1", "Pendulum-v1"][seed % 2],
            ["start", "noise", "sticky"][seed % 3],
        )
        make = functools.partial(unseeded, env_id, how, rng)
        cases.trainer_file(make, path, seed, 2048, total_timesteps=2048, num_steps=512)
        yield "does not repeat", torchnorm.verify(path, make)


def unseeded(env_id, how, rng):
    return cases.Unseeded(gym.make(env_id), how, rng)


@pytest.mark.parametrize(
    "seeds", [range(102, 103), pytest.param(range(100, 123), marks=pytest.mark.slow)]
)
def test_healthy_files_raise_no_alarm(seeds, tmp_path):
    results = list(healthy_reports(seeds, tmp_path / "a.pt"))
    for kind in dict(results):
        reports = [report for its_kind, report in results if its_kind == kind]
        alarms, partly = sum(not r.ok for r in reports), sum(bool(r.unchecked) for r in reports)
        print(f"\n{kind}: {alarms} alarms in {len(reports)}; {partly} with something unchecked")
    assert [f"{kind}: {report}" for kind, report in results if not report.ok] == []


@pytest.mark.parametrize("path", OTHER_VERSIONS, ids=lambda path: path.stem)
def test_files_from_other_versions_of_torch_and_gymnasium_pass_both_questions(path):
    report = torchnorm.verify(path)
    assert (report.findings, len(report.passed)) == ((), 2)
    assert all("terminate or time out" in text for text in report.unchecked)
