"""SAC in one file. Replay holds raw values, which are normalized when they are sampled.

python examples/sac_continuous_action.py --env-id Pendulum-v1 --model runs/agent.pt
python examples/sac_continuous_action.py --env-id Pendulum-v1 --model runs/agent.pt --eval-only
"""

import copy
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Normal
from tqdm import trange

import torchnorm
from torchnorm import ObsNorm, RewardNorm


@dataclass
class Args:
    env_id: str = "Pendulum-v1"
    """A gymnasium environment with Box observations and bounded Box actions."""
    model: Path = Path("runs/sac_continuous_action.pt")
    """Where the agent is saved, or loaded from."""
    checkpoint: Path | None = None
    """Keep the whole run in this file, and go on from it if it exists."""
    checkpoint_every: int = 5000
    """Steps between saves. Each waits for the end of an episode."""
    eval_only: bool = False
    """Load the agent and evaluate it, without training."""
    eval_episodes: int = 10
    seed: int = 1
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    total_timesteps: int = 20_000
    learning_starts: int = 1000
    """Random steps before the first update."""
    buffer_size: int = 1_000_000
    batch_size: int = 256
    hidden: int = 128
    learning_rate: float = 1e-3
    gamma: float = 0.99
    tau: float = 0.005
    """How far the target critics move towards the critics at each step."""


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


class Agent(nn.Module):
    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        features, actions = env.observation_space.shape[0], env.action_space.shape[0]
        # One normalizer, outside the critics: target networks then hold no stale copy of it.
        self.obs_norm = ObsNorm(env.observation_space)
        self.reward_norm = RewardNorm(args.gamma, num_envs=1)
        self.actor = mlp(features, args.hidden, 2 * actions)
        self.critics = nn.ModuleList(mlp(features + actions, args.hidden, 1) for _ in range(2))

    def forward(self, raw_obs: np.ndarray) -> Tensor:
        """The deterministic action, between -1 and 1."""
        return self.actor(self.obs_norm(raw_obs)).chunk(2, -1)[0].tanh()

    def sample(self, normalized_obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.actor(normalized_obs).chunk(2, -1)
        gaussian = Normal(mean, log_std.clamp(-20, 2).exp(), validate_args=False)
        action = (unbounded := gaussian.rsample()).tanh()
        return action, (gaussian.log_prob(unbounded) - (1 - action**2 + 1e-6).log()).sum(-1)


def q_values(critics: nn.ModuleList, normalized_obs: Tensor, action: Tensor) -> Tensor:
    both = torch.cat([normalized_obs, action], -1)
    return torch.stack([critic(both)[:, 0] for critic in critics])


def make_env(env_id: str) -> gym.Env:
    return gym.wrappers.RescaleAction(gym.make(env_id), np.float32(-1), np.float32(1))


@torch.no_grad()
def evaluate(agent: Agent, args: Args, label: str) -> None:
    env, returns = make_env(args.env_id), np.zeros(args.eval_episodes)
    for episode in range(args.eval_episodes):
        obs, terminated, truncated = env.reset(seed=10_000 + episode)[0], False, False
        while not (terminated or truncated):
            obs, reward, terminated, truncated, _ = env.step(agent(obs).cpu().numpy())
            returns[episode] += reward
    print(f"{label}: mean return {returns.mean():.1f}, episodes {returns.tolist()}")


def train(agent: Agent, args: Args) -> None:
    env = make_env(args.env_id)
    targets = copy.deepcopy(agent.critics).requires_grad_(False)
    log_alpha = torch.zeros((), device=args.device, requires_grad=True)
    actor_optimizer, critic_optimizer = (
        torch.optim.Adam(parameters, args.learning_rate, fused=True)
        for parameters in ([*agent.actor.parameters(), log_alpha], agent.critics.parameters())
    )
    size, obs_shape = min(args.buffer_size, args.total_timesteps), env.observation_space.shape
    shapes = obs_shape, env.action_space.shape, (), obs_shape, ()
    replay = [torch.zeros(size, *shape, device=args.device) for shape in shapes]
    env.action_space.seed(args.seed)
    env.reset(seed=args.seed)
    state = {
        "step": 0,
        "learner": [targets, log_alpha, actor_optimizer, critic_optimizer, replay],
        "generators": [env.np_random, env.action_space.np_random],
        "env": env.unwrapped if hasattr(env.unwrapped, "state_dict") else None,
    }
    if args.checkpoint and args.checkpoint.exists():
        torchnorm.load(args.checkpoint, into=agent, state=state)
    obs = None

    for step in (progress := trange(state["step"], args.total_timesteps, unit="step")):
        if obs is None:  # between two episodes, an environment has little state
            if args.checkpoint and step >= state["step"] + args.checkpoint_every:
                state["step"] = step
                torchnorm.save(agent, args.checkpoint, state=state)
            obs, episode_return = env.reset()[0], 0.0
        if step < args.learning_starts:
            action = env.action_space.sample()
        else:
            with torch.no_grad():
                action = agent.sample(agent.obs_norm(obs))[0].cpu().numpy()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        for column, value in zip(replay, (obs, action, reward, next_obs, terminated), strict=True):
            column[step % size] = torch.as_tensor(value)
        agent.obs_norm.update(obs)  # each value counts once, on insertion
        agent.reward_norm.update(reward, terminated, truncated)
        obs, episode_return = next_obs, episode_return + reward
        if terminated or truncated:
            progress.set_postfix(episode_return=f"{episode_return:.0f}", refresh=False)
            obs = None
        if step < args.learning_starts:
            continue

        rows = torch.randint(min(step + 1, size), (args.batch_size,), device=args.device)
        b_obs, b_action, b_reward, b_next_obs, b_terminated = (column[rows] for column in replay)
        b_obs, b_next_obs = agent.obs_norm(b_obs), agent.obs_norm(b_next_obs)
        with torch.no_grad():
            alpha = log_alpha.exp()
            next_action, next_logprob = agent.sample(b_next_obs)
            future = q_values(targets, b_next_obs, next_action).amin(0) - alpha * next_logprob
            wanted = agent.reward_norm(b_reward) + args.gamma * (1 - b_terminated) * future
        critic_optimizer.zero_grad()
        (q_values(agent.critics, b_obs, b_action) - wanted).square().mean().backward()
        critic_optimizer.step()

        new_action, logprob = agent.sample(b_obs)
        actor_loss = (alpha * logprob - q_values(agent.critics, b_obs, new_action).amin(0)).mean()
        alpha_loss = -log_alpha * (logprob.detach().mean() - env.action_space.shape[0])
        actor_optimizer.zero_grad()
        (actor_loss + alpha_loss).backward(inputs=actor_optimizer.param_groups[0]["params"])
        actor_optimizer.step()
        with torch.no_grad():
            for target, source in zip(
                targets.parameters(), agent.critics.parameters(), strict=True
            ):
                target.lerp_(source, args.tau)


def main(args: Args) -> None:
    torch.manual_seed(args.seed)
    agent = Agent(make_env(args.env_id), args).to(args.device)
    if args.eval_only:
        agent.load_state_dict(torch.load(args.model, map_location=args.device, weights_only=True))
    else:
        args.model.parent.mkdir(parents=True, exist_ok=True)
        train(agent, args)
        torch.save(agent.state_dict(), args.model)
    evaluate(agent, args, "after loading" if args.eval_only else "before saving")


if __name__ == "__main__":
    main(tyro.cli(Args))
