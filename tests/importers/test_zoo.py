"""Real files from the RL Zoo, written by SB3 0.8 to 2.x."""

import io
import json
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib.tqc.policies import TQCPolicy
from stable_baselines3.sac.policies import MultiInputPolicy, SACPolicy

import torchnorm
from tests.support.processes import ROOT
from tests.support.truth import assert_close
from torchnorm.importers import agent_from_sb3, from_sb3
from torchnorm.training import SAC, TQC

ZOO = ROOT.parent / "shared" / "zoo"
pytestmark = [
    pytest.mark.skipif(not ZOO.is_dir(), reason="the RL Zoo's files are not at hand"),
    pytest.mark.filterwarnings("ignore:.*(gSDE|No statistics|out of date)"),
]


def test_every_model_imports():
    for path in ZOO.rglob("*.zip"):
        stats = path.with_suffix(".pkl")
        assert agent_from_sb3(path, stats if stats.exists() else None)._is_stock()


def boxes(**sizes):
    return {key: gym.spaces.Box(-9, 9, (size,)) for key, size in sizes.items()}


@pytest.mark.parametrize(
    "name,policy_type,entries,bound,options",
    [
        ("sac-Hopper-v3", SACPolicy, boxes(obs=11, action=3), 1, {}),
        ("tqc-Hopper-v3", TQCPolicy, boxes(obs=11, action=3), 1, {}),
        ("sac-Pendulum-v1", SACPolicy, boxes(obs=3, action=1), 2, {"use_sde": True}),
        ("tqc-MountainCarContinuous-v0", TQCPolicy, boxes(obs=2, action=1), 1, {"use_sde": True}),
        (
            "her-PandaReach-v1",
            MultiInputPolicy,
            boxes(achieved_goal=3, desired_goal=3, observation=6, action=3),
            1,
            {},
        ),
    ],
)
def test_models_act_as_sb3_does_with_their_weights(name, policy_type, entries, bound, options):
    """SB3 itself no longer opens these files."""
    path, entries = ZOO / "more" / f"{name}.zip", dict(entries)
    actions = gym.spaces.Box(-bound, bound, entries.pop("action").shape)
    space = entries.get("obs") or gym.spaces.Dict(entries)
    with zipfile.ZipFile(path) as archive:
        sizes = json.loads(archive.read("data"))["policy_kwargs"].get("net_arch")
        weights = torch.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=True)
    policy = policy_type(space, actions, lambda _: 0.0, net_arch=sizes, **options)
    policy.actor.load_state_dict({k[6:]: v for k, v in weights.items() if k.startswith("actor.")})
    stats = path.with_suffix(".pkl") if "her" in name else None
    space = gym.vector.utils.batch_space(space, 30)
    space.seed(0)
    seen = raw = space.sample()
    if stats:
        norm = from_sb3(stats).obs_norm
        raw = norm.inverse({key: value / 5 for key, value in raw.items()})
        seen = {key: value.numpy() for key, value in norm(raw).items()}
    agent, expected = agent_from_sb3(path, stats), policy.predict(seen, deterministic=True)[0]
    assert_close(agent(raw), expected)
    # The kernel adds in another order, and so differs by up to 3.4e-5, depending on the processor.
    assert_close(agent.act(raw), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name,trainer_type", [("sac", SAC), ("tqc", TQC)])
def test_hopper_keeps_its_return_while_it_trains_on(name, trainer_type):
    agent = agent_from_sb3(ZOO / "more" / f"{name}-Hopper-v3.zip")
    before = torchnorm.evaluate(agent, "Hopper-v4", 5).mean_return
    trainer = trainer_type("Hopper-v4", agent=agent, progress=False, device="cpu")
    trainer.learn(trainer.config.refill_steps)
    returns = []
    for _ in range(5):
        trainer.learn(1000)
        returns.append(torchnorm.evaluate(agent, "Hopper-v4", 5).mean_return)
    print(f"{name}: {before:.0f} as imported, then {np.round(returns)} at {trainer.steps} steps")
    assert np.mean(returns) >= 0.9 * before
