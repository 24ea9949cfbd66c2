"""Feeds damaged files to every reader, under a cap on memory and on time per file."""

import collections
import contextlib
import functools
import io
import json
import pickle
import random
import resource
import signal
import sys
import warnings
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import torchnorm
from tests.support import recurrent_runs
from tests.support.processes import ROOT
from tests.support.robot_runs import checkpoint_in
from tests.support.runs import short_run
from tests.support.sb3_models import Playback, save_in_old_format
from tests.support.truth import assert_same
from torchnorm import importers
from torchnorm.adapters.sb3 import normalized
from torchnorm.cli import diagnosing
from torchnorm.saving.readers import open_file

SECONDS_PER_FILE = 20
EXTRA_BYTES = 1 << 30


class TooSlow(BaseException):
    """Not an Exception, so that no reader can report it as a damaged file."""


def damage_bytes(content, rng):
    content, place = bytearray(content), rng.randrange(len(content))
    way = rng.randrange(6)
    if way == 0:
        del content[place:]
    elif way == 1:
        del content[place : place + rng.randint(1, 40)]
    elif way == 2:
        content[place:place] = rng.randbytes(rng.randint(1, 40))
    elif way == 3:
        content[place : place + 4] = rng.choice([b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4)])
    else:
        for _ in range(rng.choice([1, 1, 5])):
            content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    return bytes(content)


def damage_member(content, rng):
    """Damage behind a correct CRC, which reaches the parsers inside."""
    source, result = zipfile.ZipFile(io.BytesIO(content)), io.BytesIO()
    names = [name for name in source.namelist() if source.read(name)]
    parsed = "data.pkl", "policy.pth", "torchnorm.json"
    central = [name for name in names if name.endswith(parsed) or name == "data"]
    victim = rng.choice(central if central and rng.random() < 0.7 else names)
    with zipfile.ZipFile(result, "w") as archive:
        for name in source.namelist():
            member = source.read(name)
            archive.writestr(name, damage_bytes(member, rng) if name == victim else member)
    return result.getvalue()


def goal_env():
    return Playback(Dict(goal=Box(-1, 1, (2,)), grid=Box(0, 255, (3, 3), np.uint8)))


def subjects(path):
    """For each kind of file: its bytes, its reader, and whether it promises unchanged numbers."""
    trainer = short_run("ppo", "Pendulum-v1", hidden_sizes=(4,)).learn(60)
    env = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    env.reset()
    model = sb3.A2C("MlpPolicy", env, device="cpu", policy_kwargs={"net_arch": [4]})
    peer = {"n._mean": torch.ones(1, 3), "n._std": torch.ones(1, 3), "n.count": torch.tensor(9)}
    goals = sb3.TD3("MultiInputPolicy", goal_env(), buffer_size=9, policy_kwargs={"net_arch": [4]})
    portable, old = path.with_suffix(".safetensors"), {"_use_new_zipfile_serialization": False}
    torchnorm.save(trainer.agent, portable)
    kinds = {
        "trainer": (lambda: torchnorm.save(trainer, path), torchnorm.load, True),
        "agent": (lambda: torchnorm.save(trainer.agent, path), torchnorm.load, True),
        "torch.save": (lambda: torch.save(trainer.agent, path), torchnorm.load, False),
        "sb3 pickle": (lambda: env.save(path), importers.from_sb3, False),
        "sb3 zip": (lambda: model.save(path), importers.agent_from_sb3, False),
        "obs_rms": (
            lambda: path.write_bytes(pickle.dumps(env.obs_rms)),
            importers.from_gymnasium,
            False,
        ),
        "peer": (lambda: torch.save(peer, path), importers.from_state_dict, False),
        "old peer": (lambda: torch.save(peer, path, **old), importers.from_state_dict, False),
        "td3 zip": (lambda: goals.save(path), importers.agent_from_sb3, False),
        "old td3 zip": (lambda: save_in_old_format(goals, path), importers.agent_from_sb3, False),
        "safetensors": (lambda: path.write_bytes(portable.read_bytes()), torchnorm.load, True),
    }
    for name, (write, read, promised) in kinds.items():
        Path(path).unlink(missing_ok=True)
        write()
        yield name, path.read_bytes(), read, read(path).state_dict() if promised else None
    yield from robots()
    yield from logs_and_exports(trainer, path)
    yield from loop_state(path)
    yield from memories_and_ranges(path)
    normalized(sb3.A2C)("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [4]}).learn(70).save(
        path
    )
    yield "normalized zip", path.read_bytes(), lambda file: open_file(file).module, None


def robots():
    for library, run in {"rsl_rl": "5.5.1", "skrl": "2.1.1", "rl_games": "1.6.5"}.items():
        folder = ROOT / "tests" / "data" / "robots" / f"{library}-{run}-normalized"
        model, config = checkpoint_in(folder), folder / "params" / "agent.yaml"
        read = getattr(importers, f"agent_from_{library}")
        yield library, model.read_bytes(), functools.partial(read, config=config), None
        yield f"{library} config", config.read_bytes(), functools.partial(read, model), None


def logs_and_exports(trainer, path):
    trainer.learn(400).agent.names = {"observations": ["cos", "sin", "speed"], "actions": ["u"]}
    torchnorm.save(trainer.agent, agent := path.with_name("agent.pt"))
    rows, log = np.random.default_rng(0).normal(size=(120, 4)), path.with_name("log.npz")
    np.savez_compressed(log, observations=rows[:, :3], actions=rows[:, 3:])

    def diagnose(policy, log):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
            diagnosing.diagnose(policy, log)
        return torch.nn.Identity()

    for name, write in {
        "npz": lambda file: np.savez_compressed(file, obs=rows[:, :3], actions=rows[:, 3:]),
        "npy": lambda file: np.save(file, rows),
        "csv": lambda file: np.savetxt(file, rows, "%.3f", ",", header="cos,sin,speed,u"),
    }.items():
        write(file := io.BytesIO())
        yield name, file.getvalue(), functools.partial(diagnose, agent), None
    for suffix in ".onnx", ".pt2", ".jit":
        torchnorm.export(trainer.agent, exported := path.with_suffix(suffix))
        yield suffix, exported.read_bytes(), functools.partial(diagnose, log=log), None


def loop_state(path):
    def load(file):
        module = torch.nn.Linear(2, 2)
        state = {"optimizer": torch.optim.Adam(module.parameters()), "rows": torch.zeros(300, 300)}
        torchnorm.load(file, into=module, state=state)
        module.register_buffer("rows", state["rows"])
        return module

    module = torch.nn.Linear(2, 2)
    state = {"optimizer": torch.optim.Adam(module.parameters()), "rows": torch.eye(300)}
    torchnorm.save(module, path, state=state)
    yield "loop state", path.read_bytes(), load, load(path).state_dict()


def memories_and_ranges(path):
    stored = ROOT / "tests/data/release_4"

    def acting(file):
        policy = torchnorm.load(file)
        with contextlib.suppress(ValueError):  # a damaged file may be a policy for other inputs
            policy.act(np.ones(3, "f"))
        return policy

    def load_containers(file):
        policy = torch.nn.Sequential(torchnorm.ObsNorm(3), torch.nn.Linear(3, 1))
        module = torch.nn.ModuleDict({"policy": policy, "rewards": torchnorm.RewardNorm()})
        return torchnorm.load(file, into=module, state={})

    readers = dict.fromkeys(["lstm_agent.pt", "recorded_onnx.pt"], acting)
    for name, read in {**readers, "loop.pt": load_containers}.items():
        yield name, (stored / name).read_bytes(), read, read(stored / name).state_dict()
    for name in "lstm_state_dict.pt", "lstm.onnx":
        yield name, (stored / name).read_bytes(), torchnorm.load, None
    for run in "rsl_rl-1.0.2-lstm", "rsl_rl-6.1.0-student-gru":
        model = checkpoint_in(ROOT / "tests/data/recurrent" / run)
        options = {"group_sizes": {"scan": 2}} if "student" in run else {}
        config = model.parent / "params/agent.yaml"
        read = functools.partial(importers.agent_from_rsl_rl, config=config, **options)
        yield run, model.read_bytes(), read, None
    (folder := path.with_name("rl_games")).mkdir()
    model = recurrent_runs.rl_games_run(folder, concat_input=True, layer_norm=True)[0]
    read = functools.partial(torchnorm.load, config=next(folder.rglob("*.yaml")))
    yield "rl_games lstm", model.read_bytes(), read, None
    (folder := path.with_name("sb3")).mkdir()
    model = recurrent_runs.recurrent_ppo_run(folder)[0]
    yield "RecurrentPPO", model.read_bytes(), torchnorm.load, None
    limits = {"min": [0, -1.5], "max": [2, 3e4], "mean": [1, 2], "std": [0.5, 9], "q01": None}
    for mode in "min_max", "mean_std":
        read = functools.partial(importers.from_dataset_statistics, key="action", mode=mode)
        yield f"stats.json {mode}", json.dumps({"action": limits}).encode(), read, None


def give_up(number, frame):
    raise TooSlow


def main(files, folder):
    warnings.simplefilter("ignore")
    path, rng, outcomes = Path(folder) / "file.zip", random.Random(0), collections.Counter()
    cases = list(subjects(path))
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + EXTRA_BYTES,) * 2)
    signal.signal(signal.SIGALRM, give_up)
    for i in range(files):
        name, content, read, expected = cases[i % len(cases)]
        inside = content.startswith(b"PK") and rng.random() < 0.5
        path.write_bytes((damage_member if inside else damage_bytes)(content, rng))
        signal.alarm(SECONDS_PER_FILE)
        try:
            state = read(path).state_dict()
        except torchnorm.CheckpointError as error:
            assert not isinstance(error.__cause__, MemoryError), (i, name)
            outcomes[name, "refused"] += 1
        else:
            assert_same(state, expected or state)
            outcomes[name, "loaded"] += 1
    print(f"{outcomes.total()} files", sorted(outcomes.items()))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
