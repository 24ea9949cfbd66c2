"""Small agents and short runs."""

import gymnasium as gym
import numpy as np
import torch

import torchnorm
from tests.support.envs import Camera
from torchnorm.training import PPO, SAC, TD3, TQC, Callback

# A split at step 412 lies inside a rollout and an episode, after gradient steps and a wrapped
# replay buffer, with the learning rate falling.
SHORT = {
    "ppo": {"num_steps": 48, "num_minibatches": 3, "update_epochs": 2, "normalize_value": True}
    | {"clip_vloss": True},
    "sac": {"buffer_size": 150, "learning_starts": 60, "batch_size": 16, "train_every": 7}
    | {"gradient_steps": 2, "anneal_lr": True},
}
SHORT["tqc"] = SHORT["td3"] = SHORT["sac"]
TRAINERS = {"ppo": PPO, "sac": SAC, "tqc": TQC, "td3": TD3}


class Recorder(Callback):
    def __init__(self):
        self.steps, self.episodes, self.metrics = [], [], []

    def on_step(self, trainer, step):
        self.steps.append(step)

    def on_episodes(self, trainer, episodes):
        self.episodes += episodes

    def on_update(self, trainer, metrics):
        self.metrics.append(metrics)


def short_run(kind, env_id=None, **changes):
    shared = {"total_timesteps": 800, "hidden_sizes": (16, 16), "progress": False, "device": "cpu"}
    return TRAINERS[kind](env_id, **{**shared, **SHORT[kind], **changes})


def saved_state(trainer, path):
    torchnorm.save(trainer, path)
    return state_in(path)


def state_in(path):
    """The stored transitions are there by their checksums."""
    content = torch.load(path, weights_only=True)
    return {name: content[name] for name in ("agent", "trainer", "bulk")}


def observations(env, count, seed=0):
    space = gym.vector.utils.batch_space(env.observation_space, count)
    batch = gym.vector.utils.create_empty_array(env.observation_space, count)
    rows = [env.reset(seed=seed + i)[0] for i in range(count)]
    assert space.contains(gym.vector.utils.concatenate(env.observation_space, rows, batch))
    return batch


def as_tensors(obs):
    if isinstance(obs, dict):
        return {key: torch.from_numpy(value) for key, value in obs.items()}
    return torch.from_numpy(np.asarray(obs))


def lively_agent(kind="ppo", env=None, **options):
    """An agent with statistics, whose actions depend visibly on the observation."""
    env = env or Camera()
    agent_type = TRAINERS[kind].ALGORITHM.AGENT
    agent = agent_type(
        env.observation_space, env.action_space, **{"hidden_sizes": (16,), **options}
    )
    agent.obs_norm.update(observations(env, 50, seed=100))
    torch.nn.init.normal_(agent.actor.layers[-1].weight, std=0.15)
    return agent


class At(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, trainer, step):
        if trainer.steps == self.step:
            self.action()
