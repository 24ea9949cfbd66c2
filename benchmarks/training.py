"""The trainers' steps per second beside their peers', with equal networks and hyperparameters.

Contenders take turns. Compiling happens before the clock starts.
"""

import contextlib
import io
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import torch
import tyro
from tensordict import TensorDict

from benchmarks.machine import describe_machine
from examples.ppo_batched import Pendulums
from torchnorm import training


def race(title: str, contenders: dict[str, Callable[[], object]], steps: int, rounds: int) -> None:
    """Each contender takes `steps` in a call. The last one is the peer."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            start = time.perf_counter()
            contender()
            wait()
            seconds[name].append(time.perf_counter() - start)
    speeds = {name: steps / statistics.median(times[1:]) for name, times in seconds.items()}
    peer = list(speeds.values())[-1]
    results = (f"{name} {speed:,.0f} ({speed / peer:.2f}x)" for name, speed in speeds.items())
    print(f"{title}: {', '.join(results)}", flush=True)


def ours(kind: type, steps: int, args: "Args", **options: object) -> dict[str, Callable]:
    contenders = {}
    for name in ("torchnorm", "compiled")[: 1 + args.compile]:
        settings = {"device": args.device, "progress": False, "anneal_lr": False, **options}
        trainer = kind(compile=name == "compiled", total_timesteps=10**9, **settings)
        trainer.learn(max(steps, 200))
        contenders[name] = lambda trainer=trainer: trainer.learn(steps)
    return contenders


def beside_sb3(name: str, env_id: str, steps: int, args: "Args") -> None:
    import stable_baselines3 as sb3
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env = VecNormalize(DummyVecEnv([lambda: gym.make(env_id)]))
    theirs = getattr(sb3, name)("MlpPolicy", env, device=args.device).learn(max(steps, 200))
    contenders = ours(getattr(training, name), steps, args, env_id=env_id)
    contenders["SB3"] = lambda: theirs.learn(steps, reset_num_timesteps=False)
    race(f"{name}, one {env_id}", contenders, steps, args.rounds)


class RslRlPendulums:
    num_actions, max_episode_length, cfg = 1, Pendulums.LENGTH, None

    def __init__(self, num_envs: int, device: str) -> None:
        self.num_envs, self.device, self.inner = num_envs, device, Pendulums(num_envs, device)
        self.inner.reset(seed=0)

    def get_observations(self) -> TensorDict:
        return TensorDict({"policy": self.inner.observation()}, [self.num_envs])

    def step(self, action: torch.Tensor) -> tuple:
        obs, reward, _, truncated, _ = self.inner.step(action)
        obs = TensorDict({"policy": obs}, [self.num_envs])
        return obs, reward, truncated, {"time_outs": truncated}


def batched_ppo(args: "Args") -> None:
    from rsl_rl.runners import OnPolicyRunner

    envs, steps, minibatches, epochs = 1024, 16, 4, 4
    model = {"class_name": "MLPModel", "hidden_dims": [64, 64], "activation": "tanh"}
    model["obs_normalization"] = True
    algorithm = {"class_name": "PPO", "num_learning_epochs": epochs, "schedule": "fixed"}
    algorithm |= {"num_mini_batches": minibatches, "learning_rate": 3e-4, "entropy_coef": 0.0}
    config = {
        "num_steps_per_env": steps,
        "save_interval": 10**9,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {**algorithm, "use_clipped_value_loss": False, "max_grad_norm": 0.5},
        "actor": {**model, "distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(model),
    }
    with contextlib.redirect_stdout(io.StringIO()):
        runner = OnPolicyRunner(RslRlPendulums(envs, args.device), config, None, args.device)
    options = {"num_steps": steps, "num_minibatches": minibatches, "update_epochs": epochs}
    options["env_fn"] = lambda: Pendulums(envs, args.device)
    contenders = ours(training.PPO, 2 * envs * steps, args, **options)
    contenders["rsl_rl"] = lambda: runner.learn(2)
    race(f"PPO, {envs} tensor pendulums", contenders, 2 * envs * steps, args.rounds)


PARTS = {
    "batched_ppo": batched_ppo,
    "ppo_cartpole": lambda args: beside_sb3("PPO", "CartPole-v1", 2048, args),
    "ppo_hopper": lambda args: beside_sb3("PPO", "Hopper-v5", 2048, args),
    "sac_hopper": lambda args: beside_sb3("SAC", "Hopper-v5", 50, args),
}


@dataclass
class Args:
    parts: tyro.conf.Positional[tuple[str, ...]] = tuple(PARTS)
    device: str = "cpu"
    compile: bool = True
    """Also time compile=True."""
    rounds: int = 9


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    args = tyro.cli(Args)
    for part in args.parts:
        PARTS[part](args)
    print(describe_machine())
