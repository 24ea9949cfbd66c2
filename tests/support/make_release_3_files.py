"""Made tests/data/release_3. Its files are never made again: later releases must open them."""

import json
import pickle
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch
from rsl_rl import modules
from torch import nn

import torchnorm
from tests.support.managed import Managed
from tests.support.processes import ROOT
from tests.support.robot_runs import checkpoint_in
from tests.support.runs import short_run
from tests.support.tuned import cloned
from torchnorm.adapters.rsl_rl import replace_normalizers
from torchnorm.adapters.sb3 import normalized
from torchnorm.training import SaveBest, resume

X = torch.arange(12.0).view(4, 3) / 6 - 1
NAMES = {"observations": ["angle/cos", "angle/sin", "speed/0"], "actions": ["torque"]}
SMALL = {"hidden_sizes": (4,), "names": NAMES}


def own_module():
    layers = nn.Sequential(torchnorm.ObsNorm(3), nn.Linear(3, 1))
    return nn.ModuleDict({"policy": layers, "steps": torchnorm.StepModel(3, 1)})


def loop_state(module):
    optimizer = torch.optim.Adam(module.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])
    arrays = {"replay": np.zeros((300, 300), np.uint8), "random": np.random.default_rng(1)}
    return {"optimizer": optimizer, "schedule": schedule, "step": 0, **arrays}


def swapped_log():
    env, random = gym.make("Pendulum-v1"), np.random.default_rng(0)
    env.reset(seed=0)
    actions = random.uniform(-2, 2, (200, 1)).astype(np.float32)
    return np.stack([env.step(action)[0] for action in actions])[:-1, [1, 0, 2]], actions[1:]


def runs(folder):
    options = {"init_std": 0.5, "clip_actions": 1.5, "critic_sizes": (5,), "obs_count_limit": 1e4}
    ppo = short_run("ppo", "Pendulum-v1", total_timesteps=4000, **SMALL, **options).learn(3000)
    clone = short_run("sac", "Pendulum-v1", agent=cloned("sac"), refill_steps=70).learn(400)
    for name, trainer in {"ppo_run.pt": ppo, "cloned_run.pt": clone}.items():
        torchnorm.save(trainer, folder / name)
        later = resume(folder / name, progress=False).learn(96).agent
        yield name, {"now": trainer.agent.act(X).tolist(), "later": later.act(X).tolist()}
    for suffix in ".onnx", ".pt2", ".jit":
        torchnorm.export(ppo.agent, folder / f"exported{suffix}", observations=X)
    torchnorm.save(short_run("ppo", env_fn=Managed).learn(200), folder / "simulator_run.pt")
    log, actions = swapped_log()
    results = torchnorm.diagnose(ppo.agent, log, actions=actions), ppo.config, clone.config
    (folder / "results.pkl").write_bytes(pickle.dumps((*results, SaveBest("best.pt"))))


def agents(folder):
    for library in "rsl_rl-6.1.0", "skrl-2.1.1", "rl_games-1.6.5":
        agent = torchnorm.load(checkpoint_in(ROOT / f"tests/data/robots/{library}-normalized"))
        torchnorm.remap(agent, [0, None, 2], key="policy")
        agent.obs_norm["policy"].update(X)
        name, actions = library.partition("-")[0], agent.act(X).tolist()
        torchnorm.save(agent, folder / f"{name}_agent.pt")
        torch.save(agent, folder / f"{name}_pickled.pt")
        agent.extra = nn.Identity()  # so that every class is named in the pickle
        torch.save(agent, folder / f"{name}_modified.pt")
        yield name, actions


def others(folder):
    module = own_module()
    module["policy"][0].update(X)
    module["steps"].update(X[:-1], X[:-1, :1], X[1:])
    state = loop_state(module) | {"step": 7}
    module["policy"](X).sum().backward()
    state["optimizer"].step()
    state["replay"][5, 6] = 7
    torchnorm.save(module, folder / "loop.pt", state=state, names=NAMES)
    module["drop_in"] = replace_normalizers(nn.Sequential(modules.EmpiricalNormalization(3)))
    torch.save(module, folder / "module.pt")
    yield "module", {"outputs": module["policy"](X).tolist(), "random": state["random"].random()}
    options = {"n_steps": 128, "policy_kwargs": {"net_arch": [4]}}
    model = normalized(sb3.PPO)("MlpPolicy", "Pendulum-v1", **options).learn(256)
    model.save(folder / "sb3_model.zip")
    yield "sb3", model.predict(X.numpy(), deterministic=True)[0].tolist()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    (target := Path(sys.argv[1])).mkdir()
    expected = dict([*runs(target), *agents(target), *others(target)])
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
