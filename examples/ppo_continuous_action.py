"""PPO in one file, with the normalizers inside the agent: one `torch.save` keeps everything.

python examples/ppo_continuous_action.py --env-id InvertedPendulum-v5 --model runs/agent.pt
python examples/ppo_continuous_action.py --env-id InvertedPendulum-v5 --model runs/agent.pt \
    --eval-only
"""

from collections import deque
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Normal
from tqdm import tqdm

import torchnorm
from torchnorm import ObsNorm, RewardNorm


@dataclass
class Args:
    env_id: str = "InvertedPendulum-v5"
    """A gymnasium environment with Box observations and actions."""
    model: Path = Path("runs/ppo_continuous_action.pt")
    """Where the agent is saved, or loaded from."""
    checkpoint: Path | None = None
    """Keep the run in this file, and go on from it, with new episodes, if it exists."""
    eval_only: bool = False
    """Load the agent and evaluate it, without training."""
    eval_episodes: int = 5
    seed: int = 1
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    total_timesteps: int = 100_000
    num_envs: int = 8
    num_steps: int = 256
    """Steps per environment between updates."""
    learning_rate: float = 3e-4
    """Falls linearly to 0."""
    gamma: float = 0.99
    gae_lambda: float = 0.95
    num_minibatches: int = 32
    update_epochs: int = 10
    clip_coef: float = 0.2
    vf_coef: float = 0.5
    max_grad_norm: float = 0.5


def mlp(inputs: int, outputs: int, last_gain: float) -> list[nn.Module]:
    linears = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for linear, gain in zip(linears, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(linear.weight, gain)
        nn.init.zeros_(linear.bias)
    return [linears[0], nn.Tanh(), linears[1], nn.Tanh(), linears[2]]


class Agent(nn.Module):
    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        features, actions = env.observation_space.shape[0], env.action_space.shape[0]
        self.obs_norm = ObsNorm(env.observation_space)
        self.reward_norm = RewardNorm(args.gamma, num_envs=args.num_envs)
        # Both networks begin with the normalizer, so they take raw observations.
        self.critic = nn.Sequential(self.obs_norm, *mlp(features, 1, 1.0))
        self.actor_mean = nn.Sequential(self.obs_norm, *mlp(features, actions, 0.01))
        self.actor_logstd = nn.Parameter(torch.zeros(actions))

    def policy(self, obs: Tensor) -> Normal:
        return Normal(self.actor_mean(obs), self.actor_logstd.exp(), validate_args=False)


def make_env(env_id: str) -> gym.Env:
    return gym.wrappers.ClipAction(gym.make(env_id))


def evaluate(agent: Agent, args: Args, label: str) -> None:
    env, returns = make_env(args.env_id), []
    act = torchnorm.fuse(agent.actor_mean)  # the normalizer and all layers, as one kernel
    for episode in range(args.eval_episodes):
        obs, _ = env.reset(seed=10_000 + episode)
        total, done = 0.0, False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(act(obs))
            total, done = total + float(reward), terminated or truncated
        returns.append(total)
    print(f"{label}: mean return {np.mean(returns):.1f}, episodes {returns}")


def train(agent: Agent, args: Args) -> None:
    envs = gym.vector.SyncVectorEnv(
        [lambda: make_env(args.env_id)] * args.num_envs,
        autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
    )
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    grid = (args.num_steps, args.num_envs)
    obs = torch.zeros(grid + envs.single_observation_space.shape, device=args.device)
    actions = torch.zeros(grid + envs.single_action_space.shape, device=args.device)
    rewards, dones, advantages = torch.zeros((3, *grid), device=args.device)
    episode_return, recent_returns = np.zeros(args.num_envs), deque(maxlen=100)
    iterations = max(args.total_timesteps // rewards.numel(), 1)
    state = {"optimizer": optimizer, "iteration": 0}
    if args.checkpoint and args.checkpoint.exists():
        torchnorm.load(args.checkpoint, into=agent, state=state)
        agent.reward_norm.reset_returns()
    first = state["iteration"]
    progress = tqdm(
        initial=first * rewards.numel(), total=iterations * rewards.numel(), unit="step"
    )
    next_obs, _ = envs.reset(seed=args.seed + first * args.num_envs)

    for iteration in range(first, iterations):
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - iteration / iterations)
        with torch.no_grad():
            for step in range(args.num_steps):
                obs[step] = torch.as_tensor(next_obs)
                actions[step] = agent.policy(obs[step]).sample()
                next_obs, reward, terminated, truncated, info = envs.step(
                    actions[step].cpu().numpy()
                )
                rewards[step] = agent.reward_norm.observe(reward, terminated, truncated)
                dones[step] = torch.as_tensor(terminated | truncated)
                # An episode that only ran out of time still has a future.
                for i in np.flatnonzero(truncated & ~terminated):
                    rewards[step, i] += args.gamma * agent.critic(info["final_obs"][i])[0]
                episode_return += reward
                recent_returns.extend(episode_return[terminated | truncated])
                episode_return[terminated | truncated] = 0

            if iteration == 0:  # without data the normalizer only clips
                agent.obs_norm.update(obs)
            logprobs = agent.policy(obs).log_prob(actions).sum(-1)
            values = agent.critic(obs)[..., 0]
            next_value, advantage = agent.critic(next_obs)[..., 0], 0.0
            for step in reversed(range(args.num_steps)):
                discount = args.gamma * (1 - dones[step])
                error = rewards[step] + discount * next_value - values[step]
                advantages[step] = advantage = error + discount * args.gae_lambda * advantage
                next_value = values[step]

        batch = [t.flatten(0, 1) for t in (obs, actions, logprobs, advantages, advantages + values)]
        for _ in range(args.update_epochs):
            for rows in torch.randperm(rewards.numel()).chunk(args.num_minibatches):
                b_obs, b_actions, b_logprobs, b_advantages, b_returns = (t[rows] for t in batch)
                ratio = (agent.policy(b_obs).log_prob(b_actions).sum(-1) - b_logprobs).exp()
                b_advantages = (b_advantages - b_advantages.mean()) / (b_advantages.std() + 1e-8)
                clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
                policy_loss = -torch.minimum(ratio * b_advantages, clipped * b_advantages).mean()
                value_loss = 0.5 * (agent.critic(b_obs)[:, 0] - b_returns).square().mean()
                optimizer.zero_grad()
                (policy_loss + args.vf_coef * value_loss).backward()
                nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
                optimizer.step()

        # Only now: statistics that moved earlier would move PPO's probability ratio away from 1.
        if iteration > 0:
            agent.obs_norm.update(obs)
        if args.checkpoint:
            torchnorm.save(agent, args.checkpoint, state=state | {"iteration": iteration + 1})
        if recent_returns:
            progress.set_postfix(mean_return=f"{np.mean(recent_returns):.0f}", refresh=False)
        progress.update(rewards.numel())
    progress.close()
    envs.close()


def main(args: Args) -> None:
    torch.manual_seed(args.seed)
    agent = Agent(make_env(args.env_id), args).to(args.device)
    if args.eval_only:
        agent.load_state_dict(torch.load(args.model, map_location=args.device, weights_only=True))
        evaluate(agent, args, "after loading")
        agent.obs_norm.reset()  # what is left of an agent whose statistics lived in a wrapper
        evaluate(agent, args, "without statistics")
    else:
        args.model.parent.mkdir(parents=True, exist_ok=True)
        train(agent, args)
        evaluate(agent, args, "before saving")
        torch.save(agent.state_dict(), args.model)


if __name__ == "__main__":
    main(tyro.cli(Args))
