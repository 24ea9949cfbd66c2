"""Plants slips in walking robots, and counts what `diagnose` says about their logs.

A reference is what `torchnorm record` makes in the clean simulator. Each log has 400 steps in
closed loop on a robot with other masses, gains and friction, with sensor noise and a delay, and
goes on after a fall. References and logs are kept in `runs/diagnosis`.
"""

import collections
import functools
import pickle
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import tyro

import torchnorm
from benchmarks.diagnosis.slips import SHARED_MAPS, WHILE_HANGING, slips_of, verdict
from benchmarks.diagnosis.walkers import FOLDER, HELD_OUT, TUNED_ON, Slip, Walker
from torchnorm.saving.readers import open_file

ROBOTS, KEPT = TUNED_ON | HELD_OUT, Path("runs/diagnosis")
STEPS, REFERENCE_STEPS = 400, 10_000
STEERINGS = [None] * 7 + [(0.5, 0, 0), (0, 0, 0.7), (0, 0, 0)]  # None is a joystick
COLUMNS = "Exact", "Noticed or exact", "Wrong", "False alarms", "Shared maps, hanging"


class Case(NamedTuple):
    name: str
    slip: Slip
    hangs: bool
    observations: np.ndarray
    actions: np.ndarray


@functools.cache
def reference(name: str, hangs: bool) -> object:
    if not (path := KEPT / f"{name}{', hanging' * hangs}.pt").exists():
        robot = ROBOTS[name]
        policy, env = torch.jit.load(FOLDER / robot.policy), Walker(robot, hangs)
        torchnorm.save(policy, path, env=env, names=robot.names(), step_model=REFERENCE_STEPS)
    return open_file(path, runs_code=True)


@torch.no_grad()
def play(env: Walker, seed: int) -> tuple[np.ndarray, np.ndarray]:
    policy, rows = torch.jit.load(FOLDER / env.robot.policy), []
    obs, _ = env.reset(seed=seed)
    for _ in range(STEPS):
        rows.append((obs, policy(torch.from_numpy(obs)[None])[0].numpy()))
        obs = env.step(rows[-1][1])[0]
    observations, actions = map(np.array, zip(*rows, strict=True))
    return observations, actions


def new_cases(name: str, seed: int) -> Iterator[Case]:
    robot = ROBOTS[name]
    slips = slips_of(robot, np.random.default_rng(seed)) | {"healthy": Slip.none(robot)}
    plan = [(slip, False, None) for slip in slips if slip != "healthy"]
    plan += [(slip, True, None) for slip in WHILE_HANGING]
    plan += [("healthy", False, steering) for steering in STEERINGS]
    plan += [("healthy", True, steering) for steering in STEERINGS[5:]]
    for real, (slip, hangs, steering) in enumerate(plan, 1000 * seed):
        yield Case(
            slip, slips[slip], hangs, *play(Walker(robot, hangs, real, slips[slip], steering), real)
        )


def cases(name: str, seed: int) -> list[Case]:
    if not (path := KEPT / f"{name}, {seed}.pkl").exists():
        path.write_bytes(pickle.dumps([tuple(case) for case in new_cases(name, seed)]))
    return [Case(*case) for case in pickle.loads(path.read_bytes())]


def tally(
    name: str, seeds: tuple[int, ...], verbose: bool = False
) -> dict[str, collections.Counter]:
    """Counts verdicts. A hanging robot is judged by both references, and named by its own."""
    KEPT.mkdir(parents=True, exist_ok=True)
    counts = collections.defaultdict(collections.Counter)
    for case in (case for seed in seeds for case in cases(name, seed)):
        for hangs in {False, case.hangs}:
            file, start = reference(name, hangs), time.perf_counter()
            report = torchnorm.diagnose(file, case.observations, actions=case.actions)
            found = verdict(report, case.slip, ROBOTS[name])
            if case.name == "healthy":
                counts["healthy"]["silent" if report.ok else "alarm"] += 1
            elif hangs == case.hangs or found == "wrong":
                counts["slips"][found] += 1
            if hangs and case.name in SHARED_MAPS:
                counts["maps"][found] += 1
            if verbose:
                how = f"hangs={case.hangs:d}{hangs:d} {time.perf_counter() - start:.1f}s"
                print(name, case.name, how, found, [f.cause for f in report.findings], sep=" | ")
    return counts


def main(
    robots: tuple[str, ...] = tuple(ROBOTS),
    seeds: tuple[int, ...] = (13, 14),
    verbose: bool = False,
) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    print(f"| Policy | Slips | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 2)}|")
    for name in robots:
        counts = tally(name, seeds, verbose)
        slips, healthy, maps = (counts[kind] for kind in ("slips", "healthy", "maps"))
        shares = slips["exact"], slips["exact"] + slips["noticed"], slips["wrong"]
        cells = [f"{count / slips.total():.0%}" for count in shares]
        cells += [f"{healthy['alarm']} of {healthy.total()}", f"{maps['exact']} of {maps.total()}"]
        print(f"| {name} | {slips.total()} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
