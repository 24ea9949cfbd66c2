"""Speed where users meet it: in wrappers, in inference, at import and at scale."""

import statistics
import subprocess
import sys
import warnings
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
import tyro

import torchnorm
from benchmarks.machine import describe_machine
from benchmarks.peers import stand_in_vector_env
from benchmarks.timing import race
from torchnorm import wrappers


def medians(contenders: dict, rounds: int = 41) -> dict[str, float]:
    return {name: result["median_us"] for name, result in race(contenders, rounds).items()}


def wrapper_overhead() -> None:
    """Microseconds added to a step that itself does nothing."""
    for envs in (1, 64):
        x, done = np.random.default_rng(0).normal(size=(envs, 17)), np.zeros(envs, bool)
        if envs == 1:
            env, step = gym.Env(), (x[0], 1.0, False, False, {})
            libraries = wrappers, gym.wrappers
            env.observation_space = gym.spaces.Box(-np.inf, np.inf, (17,), np.float64)
        else:
            env, step = stand_in_vector_env((17,), envs), (x, x[:, 0].copy(), done, done, {})
            libraries = wrappers.vector, gym.wrappers.vector
        env.step = lambda action, step=step: step
        for kinds in (["Observation"], ["Reward"], ["Observation", "Reward"]):
            stacks = {"bare": env}
            for name, library in zip(("ours", "gymnasium"), libraries, strict=True):
                stacks[name] = env
                for kind in kinds:
                    stacks[name] = getattr(library, f"Normalize{kind}")(stacks[name])
            us = medians(
                {name: lambda stack=stack: stack.step(0) for name, stack in stacks.items()}
            )
            ours, theirs = us["ours"] - us["bare"], us["gymnasium"] - us["bare"]
            print(
                f"{envs} env, {' + '.join(kinds)}: {ours:.1f} µs, "
                f"gymnasium {theirs:.1f}, share {ours / theirs:.2f}"
            )


def sb3_env(env_id: str):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    return VecNormalize(DummyVecEnv([lambda: gym.make(env_id)]))


def inference() -> None:
    """One 256 x 256 policy on Hopper's spaces, from raw NumPy observations to NumPy actions."""
    import tempfile

    import onnxruntime
    import stable_baselines3 as sb3

    from torchnorm.importers import agent_from_sb3

    env = sb3_env("Hopper-v5")
    env.obs_rms.update(np.random.default_rng(0).normal(2, 3, (99, 11)))
    model = sb3.PPO("MlpPolicy", env, policy_kwargs={"net_arch": [256, 256]}, device="cpu")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.zip")
        agent = agent_from_sb3(f"{folder}/model.zip", env)
        bare = agent_from_sb3(f"{folder}/model.zip")
        torchnorm.export(agent, f"{folder}/agent.onnx")
        session = onnxruntime.InferenceSession(f"{folder}/agent.onnx", options)
    compiled, compiled_bare = (
        torch.compile(a.requires_grad_(False), dynamic=False) for a in (agent, bare)
    )
    for batch in (1, 4096):
        x = np.random.default_rng(1).normal(2, 3, (batch, 11)).astype(np.float32)
        contenders = {
            "SB3": lambda x=x: model.predict(env.normalize_obs(x), deterministic=True)[0],
            "act": lambda x=x: agent.act(x),
            "compiled": lambda x=x: compiled(torch.from_numpy(x)).numpy(),
            "onnxruntime": lambda x=x: session.run(None, {"obs": x})[0],
        }
        for function in contenders.values():
            np.testing.assert_allclose(function(), contenders["SB3"](), atol=1e-5)
        contenders["compiled, no normalizer"] = lambda x=x: compiled_bare(
            torch.from_numpy(x)
        ).numpy()
        print(
            f"batch {batch}:", ", ".join(f"{k} {v:.0f} µs" for k, v in medians(contenders).items())
        )


def import_time() -> None:
    code = "import time; a = time.time(); import torch; b = time.time(); import torchnorm; "
    code += "print((time.time() - b) / (b - a))"
    shares = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)]
    print(f"import torchnorm takes {statistics.median(shares):.3f} of torch's import time")


def scaling() -> None:
    norm = torchnorm.ObsNorm(128)
    batches = [torch.randn(rows, 128) for rows in (131_072, 1_310_720)]
    small, large = medians({len(x): lambda x=x: norm.observe(x) for x in batches}, 9).values()
    print(f"ten times the rows (64 to 640 MiB) take {large / small:.1f} times as long")


PARTS = {f.__name__: f for f in (wrapper_overhead, inference, import_time, scaling)}


@dataclass
class Args:
    parts: tuple[str, ...] = tuple(PARTS)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in tyro.cli(Args).parts:
        PARTS[part]()
    print(describe_machine())
