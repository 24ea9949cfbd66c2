"""Every library's normalizer behind one interface, called as that library's users call it."""

import contextlib
import dataclasses
import io
import runpy
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import torchnorm

Shape = tuple[int, ...]
FAST_TD3 = Path(__file__).resolve().parents[2] / "shared/scripts/fasttd3/fast_td3_utils.py"


@dataclasses.dataclass
class Normalizer:
    observe: Callable[[Any], Any]
    apply: Callable[[Any], Any]
    holder: Any  # what a user would save, cast or compile
    takes_arrays: bool = False
    update: Callable[[Any], Any] | None = None  # if it can learn without normalizing


def ours(shape: Shape, device: torch.device) -> Normalizer:
    norm = torchnorm.ObsNorm(shape).to(device)
    return Normalizer(norm.observe, norm, norm, update=norm.update)


def ours_from_arrays(shape: Shape, device: torch.device) -> Normalizer:
    return dataclasses.replace(ours(shape, device), takes_arrays=True)


def ours_compiled(shape: Shape, device: torch.device) -> Normalizer:
    return compiled(torchnorm.ObsNorm(shape).to(device))


def compiled(module: torch.nn.Module) -> Normalizer:
    calls = module.observe, module.forward, module.update
    observe, apply, update = (torch.compile(f, dynamic=False, fullgraph=True) for f in calls)
    return Normalizer(observe, apply, module, update=update)


def stand_in_vector_env(shape: Shape, envs: int = 1) -> Any:
    import gymnasium as gym

    env = gym.vector.VectorEnv()
    env.num_envs, env.metadata = envs, {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
    env.single_observation_space = gym.spaces.Box(-np.inf, np.inf, shape)
    env.observation_space = gym.vector.utils.batch_space(env.single_observation_space, envs)
    return env


def gymnasium(shape: Shape, device: torch.device) -> Normalizer:
    import gymnasium as gym

    learning, fixed = (
        gym.wrappers.vector.NormalizeObservation(stand_in_vector_env(shape)) for _ in "ab"
    )
    fixed.obs_rms, fixed.update_running_mean = learning.obs_rms, False
    update = learning.obs_rms.update
    return Normalizer(learning.observations, fixed.observations, learning, True, update)


def gymnasium_single(shape: Shape, device: torch.device) -> Normalizer:
    """The wrapper for one environment, whose observations have no batch dimension."""
    import gymnasium as gym

    env = gym.Env()
    env.observation_space = gym.spaces.Box(-np.inf, np.inf, shape)
    learning, fixed = (gym.wrappers.NormalizeObservation(env) for _ in "ab")
    fixed.obs_rms, fixed.update_running_mean = learning.obs_rms, False
    return Normalizer(learning.observation, fixed.observation, learning, takes_arrays=True)


def vec_normalize(shape: Shape, envs: int = 1) -> Any:
    import gymnasium as gym
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env = gym.Env()
    env.observation_space, env.action_space = (
        gym.spaces.Box(-np.inf, np.inf, shape),
        gym.spaces.Discrete(2),
    )
    wrapper = VecNormalize(DummyVecEnv([lambda: env]))
    wrapper.returns = np.zeros(envs)
    return wrapper


def sb3(shape: Shape, device: torch.device) -> Normalizer:
    wrapper = vec_normalize(shape)

    def observe(x: np.ndarray) -> np.ndarray:
        wrapper.obs_rms.update(x)
        return wrapper.normalize_obs(x)

    return Normalizer(observe, wrapper.normalize_obs, wrapper, True, wrapper.obs_rms.update)


def torchrl(shape: Shape, device: torch.device) -> Normalizer:
    from tensordict import TensorDict
    from torchrl.envs.transforms import VecNormV2

    module = VecNormV2(["obs"], decay=1.0, reduce_batch_dims=True)

    def step(x: torch.Tensor, frozen: bool = False) -> torch.Tensor:
        if module.frozen != frozen:
            module.frozen = frozen
        data = TensorDict(obs=x, batch_size=x.shape[: x.ndim - len(shape)])
        return module._step(data, data)["obs"]

    return Normalizer(step, lambda x: step(x, frozen=True), module)


def rl_games(shape: Shape, device: torch.device) -> Normalizer:
    from rl_games.algos_torch.running_mean_std import RunningMeanStd

    with contextlib.redirect_stdout(io.StringIO()):
        module = RunningMeanStd(shape).to(device)

    def call(x: torch.Tensor, training: bool = True) -> torch.Tensor:
        if module.training != training:
            module.train(training)
        return module(x)

    return Normalizer(call, lambda x: call(x, training=False), module)


def rsl_rl(shape: Shape, device: torch.device) -> Normalizer:
    from rsl_rl.modules import EmpiricalNormalization

    module = EmpiricalNormalization(shape).to(device)
    return Normalizer(
        lambda x: (module.update(x), module(x))[1], module, module, update=module.update
    )


def skrl(shape: Shape, device: torch.device) -> Normalizer:
    from skrl.resources.preprocessors.torch import RunningStandardScaler

    module = RunningStandardScaler(int(np.prod(shape)), device=device)

    def call(x: torch.Tensor, train: bool = True) -> torch.Tensor:
        if len(shape) == 1:
            return module(x, train=train)
        return module(x.reshape(len(x), -1), train=train).view(x.shape)

    return Normalizer(call, lambda x: call(x, train=False), module)


def fast_td3(shape: Shape, device: torch.device) -> Normalizer:
    """Its `forward`, compiled as its script does. It is on no package index."""
    module = runpy.run_path(str(FAST_TD3))["EmpiricalNormalization"](shape, device)
    forward = torch.compile(module.forward, dynamic=False)
    return Normalizer(
        forward, lambda x: forward(x, update=False), types.SimpleNamespace(observe=module)
    )


class PlainTorch(torch.nn.Module):
    """The usual few lines: no masks, no test for bad values, float32 sums."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        for name, value in (("mean", 0.0), ("var", 1.0), ("count", 0.0)):
            self.register_buffer(name, torch.full(shape, value, dtype=torch.float64))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ((x - self.mean.float()) * (self.var + 1e-8).rsqrt().float()).clamp(-10, 10)

    def update(self, x: torch.Tensor) -> None:
        var, mean = torch.var_mean(x, 0, correction=0)
        share, delta = len(x) / self.count.add_(len(x)), mean - self.mean
        self.var.add_(share * (var - self.var + (1 - share) * delta**2))
        self.mean.add_(share * delta)

    def observe(self, x: torch.Tensor) -> torch.Tensor:
        self.update(x)
        return self.forward(x)


class PlainFloat32(PlainTorch):
    """The form of those lines that Inductor makes fastest. Its count stops growing near 2^24."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.float()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ((x - self.mean) / (self.var + 1e-8).sqrt()).clamp(-10, 10)


def plain_torch(shape: Shape, device: torch.device) -> Normalizer:
    module = PlainTorch(shape).to(device)
    return Normalizer(module.observe, module, module, update=module.update)


def compiled_torch(shape: Shape, device: torch.device) -> Normalizer:
    return compiled(PlainTorch(shape).to(device))


def compiled_float32(shape: Shape, device: torch.device) -> Normalizer:
    return compiled(PlainFloat32(shape).to(device))


def three_ops(x: torch.Tensor, mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
    """All that is left to do for one who has stored the standard deviation in float32."""
    return ((x - mean) / std).clamp(-10, 10)


LIBRARIES = {
    "gymnasium": gymnasium,
    "SB3": sb3,
    "TorchRL": torchrl,
    "rl_games": rl_games,
    "rsl_rl": rsl_rl,
    "skrl": skrl,
}


# Those that take no decision on the host, and so can be captured in a CUDA graph.
CAPTURABLE = ("torchnorm", "rsl_rl", "plain torch")


def reward_steps(reward: np.ndarray, done: np.ndarray, device: torch.device) -> dict[str, Callable]:
    """One step of each installed library that scales rewards by the discounted return."""
    envs, steps = len(reward), {}
    on_device = torch.from_numpy(reward).float().to(device), torch.from_numpy(done).to(device)
    norm = torchnorm.RewardNorm(num_envs=envs).to(device)
    steps["torchnorm"] = lambda: norm.observe(on_device[0], on_device[1], on_device[1])
    with contextlib.suppress(ImportError):
        from rsl_rl.modules import EmpiricalDiscountedVariationNormalization

        module = EmpiricalDiscountedVariationNormalization([]).to(device)
        steps["rsl_rl"] = lambda: module(on_device[0])
    if device.type != "cpu":
        return steps
    for_arrays = torchnorm.RewardNorm(num_envs=envs)
    steps["torchnorm, NumPy in"] = lambda: for_arrays.observe(reward, done, done)
    with contextlib.suppress(ImportError):
        import gymnasium as gym

        env = stand_in_vector_env((1,), envs)
        env.step = lambda action: (None, reward, done, done, {})
        wrapper = gym.wrappers.vector.NormalizeReward(env)
        steps["gymnasium"] = lambda: wrapper.step(None)[1]
    with contextlib.suppress(ImportError):
        theirs = vec_normalize((1,), envs)

        def sb3_step() -> np.ndarray:
            theirs._update_reward(reward)
            scaled = theirs.normalize_reward(reward)
            theirs.returns[done] = 0
            return scaled

        steps["SB3"] = sb3_step
    return steps
