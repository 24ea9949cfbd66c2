"""Made tests/data/release_4. Its files are never made again: later releases must open them."""

import collections
import json
import pickle
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch
from torch import nn

import torchnorm
from tests.support.make_release_3_files import NAMES, X, swapped_log
from tests.support.processes import ROOT
from tests.support.robot_runs import checkpoint_in
from tests.support.runs import short_run
from torchnorm import ObsNorm, RewardNorm
from torchnorm.adapters.sb3 import normalized
from torchnorm.agents import RecurrentAgent
from torchnorm.training import resume
from torchnorm.wrappers import NormalizeObservation, NormalizeReward, find_normalizers

Step = collections.namedtuple("Step", "obs action reward done")
REWARDS, DONES = torch.arange(8.0).view(4, 2), torch.tensor([[0, 1], [1, 0]] * 2).bool()


def pendulum():
    return gym.make("Pendulum-v1")


def wrapped():
    return NormalizeReward(NormalizeObservation(pendulum()))


def in_time_order(policy):
    return [np.asarray(policy.act(row)).tolist() for row in X.numpy()]


def loop_entries():
    steps = [Step(np.full(2, i, "f"), torch.tensor([i]), i / 2, i % 2 == 0) for i in range(40)]
    return {
        "replay": collections.deque(steps, 50),
        "returns": [i / 4 for i in range(40)],
        "log": [{"step": i, "note": None, "loss": np.float32(i)} for i in range(40)],
        "curves": [[0.5] * 50] * 40,
        "visits": {(i, -i): i for i in range(40)},
        "seen": set(range(40)),
        "best": collections.OrderedDict(weight=torch.ones(2)),
    }


def runs(folder):
    small = {"hidden_sizes": (4,), "names": NAMES}
    for kind in "ppo", "sac":
        trainer = short_run(kind, "Pendulum-v1", **small).learn(700)
        torchnorm.save(trainer, path := folder / f"{kind}_run.pt")
        later = resume(path, progress=False).learn(96).agent
        yield path.name, {"now": trainer.agent.act(X).tolist(), "later": later.act(X).tolist()}
    log, actions = swapped_log()
    results = torchnorm.diagnose(path, log, actions=actions), torchnorm.verify(path)
    (folder / "results.pkl").write_bytes(pickle.dumps(results))
    yield "results", [str(result) for result in results]
    options = {"n_steps": 128, "policy_kwargs": {"net_arch": [4]}}
    model = normalized(sb3.PPO)("MlpPolicy", "Pendulum-v1", **options).learn(256)
    model.save(folder / "sb3_model.zip")
    yield "sb3", model.predict(X.numpy(), deterministic=True)[0].tolist()


def memories(folder):
    env = pendulum()
    agent = RecurrentAgent(env.observation_space, env.action_space, rnn_size=4, hidden_sizes=(4,))
    agent.obs_norm.update(X)
    for weight in agent.parameters():
        nn.init.normal_(weight, 0, 0.5)
    torchnorm.save(agent, folder / "lstm_agent.pt", env=pendulum, names=NAMES)
    torchnorm.save(agent, folder / "lstm_agent.safetensors")
    torch.save(agent, folder / "lstm_pickled.pt")
    torch.save(agent.state_dict(), folder / "lstm_state_dict.pt")
    for suffix in "onnx", "jit":
        torchnorm.export(agent, folder / f"lstm.{suffix}", like="isaaclab", observations=X)
    exported = torchnorm.load(folder / "lstm.onnx")
    torchnorm.save(exported, folder / "recorded_onnx.pt", env=pendulum, names=NAMES)
    torch.save(exported, folder / "onnx_pickled.pt")
    torchnorm.save(torch.jit.load(folder / "lstm.jit"), folder / "recorded_jit.pt", env=pendulum)
    agent.extra = nn.Identity()  # so that every class is named in the pickle
    torch.save(agent, folder / "lstm_modified.pt")
    yield "lstm", in_time_order(agent)
    checkpoint = checkpoint_in(ROOT / "tests/data/recurrent/rsl_rl-6.1.0-student-gru")
    student = torchnorm.importers.agent_from_rsl_rl(checkpoint, group_sizes={"scan": 2})
    torchnorm.save(student, folder / "gru_student.pt")
    yield "student", [student.act(student.obs_norm.std).tolist() for _ in range(3)]


def normalizers(folder):
    policy = nn.Sequential(ObsNorm.from_quantiles(X), nn.Linear(3, 1))
    module = nn.ModuleDict({"policy": policy, "rewards": RewardNorm(0.5, clear="before")})
    for reward, done in zip(REWARDS, DONES, strict=True):
        module["rewards"].update(reward, done)
    torchnorm.save(module, folder / "loop.pt", state=loop_entries())
    torch.save((module, torchnorm.fuse(policy)), folder / "modules.pt")
    scaled = [
        module["rewards"].observe(*step).tolist() for step in zip(REWARDS, DONES, strict=True)
    ]
    yield "module", {"outputs": policy(X).tolist(), "rewards": scaled}
    envs = gym.vector.SyncVectorEnv([wrapped] * 2)
    envs.reset(seed=0)
    envs.step(np.ones((2, 1), "f"))
    torch.save(find_normalizers(envs).state_dict(), folder / "wrappers.pt")
    torch.save(merged := find_normalizers(envs, merged=True), folder / "wrappers_merged.pt")
    step = envs.step(np.ones((2, 1), "f"))
    yield "wrappers", {"mean": merged["obs_norm"].mean.tolist(), "rewards": step[1].tolist()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    (target := Path(sys.argv[1])).mkdir()
    expected = dict([*runs(target), *memories(target), *normalizers(target)])
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
