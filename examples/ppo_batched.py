"""PPO on a batch of environments whose data never leaves the device, in CleanRL's manner.

    python examples/ppo_batched.py --model runs/batched.pt
    python examples/ppo_batched.py --model runs/batched.pt --eval-only

`Pendulums` has the interface of Isaac Lab and mjlab, so one of their tasks can take its place.
"""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import torch
import tyro
from torch import nn
from torch.distributions import Normal

from torchnorm import ObsNorm, RewardNorm


@dataclass
class Args:
    model: Path = Path("runs/ppo_batched.pt")
    """Where the agent is saved."""
    eval_only: bool = False
    """Load the agent and play it."""
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    seed: int = 1
    total_timesteps: int = 1_000_000
    num_envs: int = 256
    num_steps: int = 32
    num_minibatches: int = 8
    update_epochs: int = 5
    learning_rate: float = 2e-3
    gamma: float = 0.98
    gae_lambda: float = 0.95
    clip_coef: float = 0.2
    max_grad_norm: float = 0.5


class Pendulums:
    """gymnasium's Pendulum as tensors. An episode restarts in the step that ends it."""

    LENGTH = 200
    single_observation_space = gym.spaces.Box(-math.inf, math.inf, (3,))
    single_action_space = gym.spaces.Box(-2, 2, (1,))

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device = num_envs, device

    def random_start(self):
        angle, speed = torch.rand(2, self.num_envs, device=self.device) * 2 - 1
        return math.pi * angle, speed

    def observation(self):
        return torch.stack([self.angle.cos(), self.angle.sin(), self.speed], -1)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            torch.manual_seed(seed)
        self.angle, self.speed = self.random_start()
        self.elapsed = torch.zeros(self.num_envs, dtype=torch.long, device=self.device)
        return self.observation(), {}

    def step(self, action):
        torque, tilt = action[:, 0].clamp(-2, 2), (self.angle + math.pi) % (2 * math.pi) - math.pi
        reward = -(tilt**2 + 0.1 * self.speed**2 + 0.001 * torque**2)
        self.speed = (self.speed + 0.75 * self.angle.sin() + 0.15 * torque).clamp(-8, 8)
        self.angle = self.angle + 0.05 * self.speed
        self.elapsed = self.elapsed + 1
        truncated, final_obs = self.elapsed >= self.LENGTH, self.observation()
        angle, speed = self.random_start()
        self.angle, self.speed = (
            angle.where(truncated, self.angle),
            speed.where(truncated, self.speed),
        )
        self.elapsed = self.elapsed * ~truncated
        terminated = torch.zeros_like(truncated)
        return self.observation(), reward, terminated, truncated, {"final_obs": final_obs}


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent(nn.Module):
    def __init__(self, envs, gamma):
        super().__init__()
        (inputs,), (actions,) = envs.single_observation_space.shape, envs.single_action_space.shape
        self.obs_norm = ObsNorm(envs.single_observation_space)
        self.reward_norm = RewardNorm(gamma, num_envs=envs.num_envs)
        self.actor, self.critic = mlp(inputs, actions), mlp(inputs, 1)
        self.log_std = nn.Parameter(torch.zeros(actions))

    def policy(self, obs):
        # Checking the arguments would make the host wait for a GPU.
        return Normal(self.actor(self.obs_norm(obs)), self.log_std.exp(), validate_args=False)

    def value(self, obs):
        return self.critic(self.obs_norm(obs))[..., 0]


def train(args, envs, agent):
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5)
    iterations = args.total_timesteps // (args.num_envs * args.num_steps)
    obs, start = envs.reset(seed=args.seed)[0], time.time()
    for iteration in range(iterations):
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - iteration / iterations)
        steps = []
        with torch.no_grad():
            for _ in range(args.num_steps):
                policy = agent.policy(obs)
                action = policy.mean + policy.stddev * torch.randn_like(policy.mean)
                next_obs, reward, terminated, truncated, info = envs.step(action)
                reward = agent.reward_norm.observe(reward, terminated, truncated)
                future = args.gamma * agent.value(info["final_obs"]) * ~terminated
                log_prob, ended = policy.log_prob(action).sum(-1), terminated | truncated
                steps.append((obs, action, log_prob, reward + future, ended))
                obs = next_obs.clone()  # simulators reuse their tensors
            b_obs, actions, log_probs, targets, ends = map(torch.stack, zip(*steps, strict=True))
            values = agent.value(b_obs)
            advantages = targets - values
            for t in reversed(range(args.num_steps - 1)):
                advantages[t] += args.gamma * args.gae_lambda * ~ends[t] * advantages[t + 1]
        batch = [
            x.flatten(0, 1) for x in (b_obs, actions, log_probs, advantages, advantages + values)
        ]

        if iteration == 0:  # without data the normalizer only clips
            agent.obs_norm.update(b_obs)
        for _ in range(args.update_epochs):
            for rows in torch.randperm(len(batch[0]), device=args.device).chunk(
                args.num_minibatches
            ):
                mb_obs, action, old_log_prob, advantage, target = (x[rows] for x in batch)
                advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
                ratio = (agent.policy(mb_obs).log_prob(action).sum(-1) - old_log_prob).exp()
                clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
                policy_loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()
                value_loss = 0.25 * (agent.value(mb_obs) - target).square().mean()
                optimizer.zero_grad()
                (policy_loss + value_loss).backward()
                nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
                optimizer.step()
        if iteration > 0:  # after the epochs, so that the ratio starts at 1
            agent.obs_norm.update(b_obs)

        if (iteration + 1) % 10 == 0:
            done = (iteration + 1) * args.num_envs * args.num_steps
            print(f"step {done}: {done / (time.time() - start):.0f} steps per second")


@torch.no_grad()
def evaluate(envs, agent):
    obs, total = envs.reset(seed=0)[0], 0
    for _ in range(envs.LENGTH):
        obs, reward, *_ = envs.step(agent.policy(obs).mean)
        total += reward
    return total.mean().item()


if __name__ == "__main__":
    args = tyro.cli(Args)
    torch.manual_seed(args.seed)
    envs = Pendulums(args.num_envs, args.device)
    agent = Agent(envs, args.gamma).to(args.device)
    if args.eval_only:
        agent.load_state_dict(torch.load(args.model, map_location=args.device, weights_only=True))
    else:
        train(args, envs, agent)
        args.model.parent.mkdir(parents=True, exist_ok=True)
        torch.save(agent.state_dict(), args.model)  # the statistics are in it
    print(f"mean return: {evaluate(envs, agent):.1f}")
