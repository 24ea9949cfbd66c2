"""How often `diagnose` names a slip from a robot's log, in closed loop.

python -m benchmarks.diagnosis.slips [ROBOT ...]

The first run trains seven agents, which takes about 25 minutes. Each log has 400 steps on a robot
whose masses are off by up to 15% and whose friction by up to 30%, with sensor noise of 5% of each
feature's spread. The search was tuned on the first four agents, with other logs than these.
"""

import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np

import torchnorm
from torchnorm.agents import PPOAgent
from torchnorm.training import PPO

FOLDER = Path("runs/diagnosis")
ROBOTS = "Hopper", "HalfCheetah", "Walker2d", "Ant", "Humanoid", "Walker2d-7", "Ant-7"
KINDS = "swap", "order", "swap actions", "order actions", "sign", "scale", "offset", "dead"
UNREPAIRABLE = "delay", "half rate", "double rate"
STEPS, NOISE, FACTOR_WITHIN = 400, 0.05, 1.5


def make(robot: str) -> gym.Env:
    robot = robot.partition("-")[0]  # a number after that is the agent's seed
    extras = {"Ant": ["cfrc_ext"], "Humanoid": ["cfrc_ext", "cinert", "cvel", "qfrc_actuator"]}
    options = {f"include_{term}_in_observation": False for term in extras.get(robot, ())}
    return gym.make(f"{robot}-v5", **options)


def trained(robot: str) -> PPOAgent:
    if not (path := FOLDER / f"{robot}.pt").exists():
        sizes = {"num_envs": 16, "num_steps": 256, "num_minibatches": 16, "learning_rate": 5e-4}
        seed = int(robot.partition("-")[2] or 0)
        trainer = PPO(env_fn=lambda: make(robot), seed=seed, progress=False, **sizes)
        torchnorm.save(trainer.learn(), path)
    agent = torchnorm.load(path)
    agent.names = names_of(make(robot).unwrapped.model)
    return agent


def names_of(model) -> dict[str, list[str]]:
    driven = model.actuator_trnid[:, 0]
    joints = [model.joint(i).name for i in sorted(driven)]
    is_free = model.nq != model.nv
    base = {"height": 1, "orientation": 4} if is_free else {"height": 1, "pitch": 1}
    speeds = (
        {"base_lin_vel": 3, "base_ang_vel": 3}
        if is_free
        else {"base_lin_vel": 2, "base_ang_vel": 1}
    )
    terms = {**base, "joint_pos": joints, **speeds, "joint_vel": joints}
    parts = {term: range(n) if isinstance(n, int) else n for term, n in terms.items()}
    return {
        "observations": [f"{term}/{part}" for term in terms for part in parts[term]],
        "actions": [model.joint(i).name for i in driven],
    }


def make_faulty(robot: str, kind: str) -> gym.Env:
    env = make(robot)
    if kind == "delay":  # of two steps
        queue = [np.zeros(env.action_space.shape)] * 2
        return gym.wrappers.TransformAction(env, lambda a: queue.append(a) or queue.pop(0), None)
    if kind == "half rate":
        env.unwrapped.frame_skip *= 2
    elif kind == "double rate":
        env.unwrapped.model.opt.timestep /= 2
    return env


class Slip(NamedTuple):
    """The policy sees `obs[sources] * factors + offsets`. The robot gets `action[driven]`."""

    sources: np.ndarray
    factors: np.ndarray
    offsets: np.ndarray
    driven: np.ndarray


def draw(kind: str, agent, rng: np.random.Generator) -> Slip:
    names = agent.names["observations"]
    terms = np.array([name.partition("/")[0] for name in names])
    joints = np.stack([np.flatnonzero(terms == term) for term in ("joint_pos", "joint_vel")])
    size, order = len(names), np.arange(joints.shape[1])
    slip = Slip(np.arange(size), np.ones(size), np.zeros(size), order.copy())
    if kind.startswith("swap"):
        pair = rng.choice(order, 2, replace=False)
        order[pair] = pair[::-1]
    while kind.startswith("order") and (order != slip.driven).sum() < 3:
        order = rng.permutation(order)
    if kind.endswith("actions"):
        slip.driven[:] = order
    else:
        slip.sources[joints] = joints[:, order]
    joint = joints[:, rng.choice(order)]
    if kind == "sign":  # of a joint, or of one feature
        slip.factors[joint if rng.random() < 0.5 else rng.choice(size)] = -1
    elif kind == "scale":
        factor = np.exp(rng.uniform(np.log(2), np.log(60))) ** rng.choice([-1, 1])
        slip.factors[terms == rng.choice(np.unique(terms))] = factor
    elif kind == "offset":  # a joint's zero, in radians
        slip.offsets[joint[0]] = rng.uniform(0.3, 1) * rng.choice([-1, 1])
    elif kind == "dead":
        slip.factors[rng.choice(size)] = 0
    return slip


def play(env: gym.Env, agent, slip: Slip, rng: np.random.Generator) -> dict[str, np.ndarray]:
    rows = []
    model, spread = env.unwrapped.model, agent.obs_norm.running_var.sqrt().numpy()
    heavier = rng.uniform(0.85, 1.15, model.nbody)
    model.body_mass[:] *= heavier
    model.body_inertia[:] *= heavier[:, None]
    model.geom_friction[:, 0] *= rng.uniform(0.7, 1.3)
    ended = True
    for _ in range(STEPS):
        if ended:
            obs = env.reset(seed=int(rng.integers(1 << 30)))[0]
        seen = rng.normal(obs, NOISE * spread)[slip.sources] * slip.factors + slip.offsets
        action = agent.act(seen)
        obs, _, terminated, truncated, _ = env.step(action[slip.driven])
        rows.append((seen, action, ended := terminated or truncated))
    observations, actions, ended = map(np.array, zip(*rows, strict=True))
    return {"observations": observations, "actions": actions, "ended": ended}


def is_named(slip: Slip, findings) -> bool:
    """The findings must be the slip and nothing else, with factors and offsets within 1.5 times."""
    size = len(slip.sources)
    said = Slip(np.arange(size), np.ones(size), np.zeros(size), np.arange(len(slip.driven)))
    for finding in findings:
        features = list(finding.features)
        if finding.cause == "permuted":
            said.sources[features] = finding.sources
        elif finding.cause == "permuted_actions":
            said.driven[list(finding.sources)] = features
        elif finding.cause == "dead_sensor":
            said.factors[features] = 0
        elif finding.cause == "changed_units" and finding.factors:
            said.factors[features], said.offsets[features] = finding.factors, finding.offsets
        else:
            return False
    near = [
        np.array_equal(np.sign(a), np.sign(b))
        and (abs(a) <= FACTOR_WITHIN * abs(b)).all()
        and (abs(b) <= FACTOR_WITHIN * abs(a)).all()
        for a, b in ((said.factors, slip.factors), (said.offsets, slip.offsets))
    ]
    return all(near) and (said.sources == slip.sources).all() and (said.driven == slip.driven).all()


def outcome(agent, slip: Slip, log: dict[str, np.ndarray]) -> str:
    report = torchnorm.diagnose(agent, **log)
    if report.ok:
        return "silent"
    if is_named(slip, report.findings):
        return "named"
    causes = {finding.cause for finding in report.findings}
    return "noticed" if causes <= {"different_dynamics", "heavy_clipping"} else "wrong"


def tally(robot: str, logs: dict[str, int], seed: int = 1000) -> dict[str, Counter]:
    """The outcomes of so many logs of each kind."""
    agent, rng, table = trained(robot), np.random.default_rng(seed), {}
    for kind, count in logs.items():
        drawn = [draw(kind, agent, rng) for _ in range(count)]
        table[kind] = Counter(
            outcome(agent, slip, play(make_faulty(robot, kind), agent, slip, rng)) for slip in drawn
        )
    return table


def print_row(robot: str) -> None:
    logs = {"healthy": 100} | dict.fromkeys(KINDS, 20) | dict.fromkeys(UNREPAIRABLE, 10)
    counts = tally(robot, logs)
    total = sum((counts[kind] for kind in KINDS), Counter())
    shares = [f"{total[o] / total.total():.0%}" for o in ("named", "noticed", "wrong", "silent")]
    alarms = 100 - counts["healthy"]["silent"]
    guesses = [counts[kind]["wrong"] for kind in UNREPAIRABLE]
    cells = [robot, *(counts[kind]["named"] for kind in KINDS), *shares, alarms, *guesses]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    guessed = (f"Repairs guessed in 10 with {kind}" for kind in UNREPAIRABLE)
    totals = "All", "Noticed", "Wrong", "Silent", "False alarms in 100"
    print(f"| Named of 20 | {' | '.join([*KINDS, *totals, *guessed])} |")
    for name in sys.argv[1:] or ROBOTS:
        print_row(name)
