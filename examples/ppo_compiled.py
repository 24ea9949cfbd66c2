"""PPO with `torch.compile`, and with CUDA graphs where there is a GPU.

The normalizers learn inside the compiled functions, with their fused kernels. Their statistics are
buffers with fixed addresses, so updating them needs no recompile and reaches captured graphs.

python examples/ppo_compiled.py --env-id InvertedPendulum-v5
"""

import math
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import tyro
from tensordict import TensorDict, from_module
from tensordict.nn import CudaGraphModule
from torch import Tensor, nn
from tqdm import trange

from torchnorm import ObsNorm, RewardNorm


@dataclass
class Args:
    env_id: str = "InvertedPendulum-v5"
    model: Path = Path("runs/ppo_compiled.pt")
    """Where the agent is saved. An uncompiled `Agent` loads it."""
    seed: int = 1
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    total_timesteps: int = 100_000
    num_envs: int = 8
    num_steps: int = 256
    minibatch_size: int = 64
    update_epochs: int = 10
    learning_rate: float = 3e-4
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip_coef: float = 0.2


class Agent(nn.Module):
    def __init__(self, features: int, actions: int, args: Args) -> None:
        super().__init__()
        self.obs_norm = ObsNorm(features)
        # num_envs= gives the returns a fixed size and address, which graphs and copies need.
        self.reward_norm = RewardNorm(args.gamma, num_envs=args.num_envs)
        self.actor_mean, self.critic = (
            nn.Sequential(
                *(self.obs_norm, nn.Linear(features, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()),
                nn.Linear(64, outputs),
            )
            for outputs in (actions, 1)
        )
        self.actor_logstd = nn.Parameter(torch.zeros(actions))

    def log_prob(self, obs: Tensor, action: Tensor) -> Tensor:
        z = (action - self.actor_mean(obs)) / self.actor_logstd.exp()
        return (-0.5 * z**2 - self.actor_logstd - 0.5 * math.log(2 * math.pi)).sum(-1)


def main(args: Args) -> Agent:
    torch.manual_seed(args.seed)
    on_gpu = torch.device(args.device).type == "cuda"
    envs = gym.make_vec(
        args.env_id,
        args.num_envs,
        "sync",
        vector_kwargs={"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP},
        wrappers=[gym.wrappers.ClipAction],
    )
    sizes = envs.single_observation_space.shape[0], envs.single_action_space.shape[0]
    agent, acting = (Agent(*sizes, args).to(args.device) for _ in range(2))
    # The same memory, statistics too, without gradients.
    from_module(agent).data.to_module(acting.requires_grad_(False))
    optimizer = torch.optim.Adam(
        agent.parameters(), args.learning_rate, fused=True, capturable=on_gpu
    )

    def tensor(array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=args.device)

    def policy(obs: Tensor) -> Tensor:
        mean = acting.actor_mean(obs)
        return mean + torch.randn_like(mean) * acting.actor_logstd.exp()

    @torch.compile(fullgraph=True)
    def loss_of(
        obs: Tensor, action: Tensor, log_prob: Tensor, gain: Tensor, target: Tensor
    ) -> Tensor:
        ratio = (agent.log_prob(obs, action) - log_prob).exp()
        gain = (gain - gain.mean()) / (gain.std() + 1e-8)
        held = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
        return (
            0.25 * (agent.critic(obs)[:, 0] - target).square().mean()
            - torch.minimum(ratio * gain, held * gain).mean()
        )

    def descend(*batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss_of(*batch).backward()
        gradient_norm = nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()
        return gradient_norm

    act, scale = (torch.compile(f, fullgraph=True) for f in (policy, acting.reward_norm.observe))
    update_statistics = torch.compile(agent.obs_norm.update, fullgraph=True)
    if on_gpu:
        act, scale, descend = (CudaGraphModule(f) for f in (act, scale, descend))

    obs, totals, recent = envs.reset(seed=args.seed)[0], np.zeros(args.num_envs), deque(maxlen=20)
    for iteration in (progress := trange(args.total_timesteps // (args.num_envs * args.num_steps))):
        steps = []
        for _ in range(args.num_steps):
            step = {"obs": tensor(obs)}
            step["action"] = act(step["obs"]).clone()  # a graph reuses its output's memory
            obs, reward, terminated, truncated, info = envs.step(step["action"].cpu().numpy())
            ended, last = terminated | truncated, obs.copy()
            for i in np.flatnonzero(ended):
                last[i] = info["final_obs"][i]
            step |= {"last": tensor(last), "alive": tensor(~terminated), "ended": tensor(ended)}
            step["reward"] = scale(tensor(reward), step["ended"]).clone()
            steps.append(TensorDict(step, [args.num_envs]))
            recent.extend((totals + reward)[ended])
            totals = (totals + reward) * ~ended

        data = torch.stack(steps)
        if iteration == 0:  # without data the normalizer only clips
            update_statistics(data["obs"])
        value, last_value = (acting.critic(data[key])[..., 0] for key in ("obs", "last"))
        gain = data["reward"] + args.gamma * data["alive"] * last_value - value
        for t in reversed(range(args.num_steps - 1)):
            gain[t] += args.gamma * args.gae_lambda * (1 - data["ended"][t]) * gain[t + 1]
        log_prob = acting.log_prob(data["obs"], data["action"])
        columns = [
            c.flatten(0, 1) for c in (data["obs"], data["action"], log_prob, gain, gain + value)
        ]
        for _ in range(args.update_epochs):
            # Minibatches of one size, since a graph has fixed shapes.
            size = args.minibatch_size
            for rows in torch.randperm(gain.numel()).unfold(0, size, size):
                descend(*(column[rows] for column in columns))
        if iteration > 0:  # after the epochs, so that the ratio starts at 1
            update_statistics(data["obs"])
        progress.set_postfix(mean_return=f"{np.mean(recent or [np.nan]):.0f}")

    args.model.parent.mkdir(parents=True, exist_ok=True)
    torch.save(agent.state_dict(), args.model)
    print(f"mean return of the last {len(recent)} episodes: {np.mean(recent or [np.nan]):.1f}")
    return agent


if __name__ == "__main__":
    main(tyro.cli(Args))
