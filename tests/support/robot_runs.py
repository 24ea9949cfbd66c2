"""Short real runs of rsl_rl, skrl and rl_games, in folders as Isaac Lab leaves them.

`python -m tests.support.robot_runs FOLDER` writes one with and one without normalization for the
installed rsl_rl, whatever its version. Each folder's `expected.npz` has the library's own results.
"""

import contextlib
import copy
import io
import sys
from importlib import metadata
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import yaml
from tensordict import TensorDict

SIZES, ACTIONS = {"policy": 5, "critic": 7, "scan": 2}, 3
RSL_RL = metadata.version("rsl-rl-lib")
MAJOR = int(RSL_RL.split(".")[0])


def observations(rows):
    return {
        group: torch.randn(rows, size) * torch.arange(1, size + 1) + size
        for group, size in SIZES.items()
    }


class Robots:
    """rsl_rl's `VecEnv`, of any version."""

    num_envs, num_actions, device, max_episode_length, cfg = 8, ACTIONS, "cpu", 10, None

    def __init__(self):
        self.episode_length_buf, self.unwrapped = torch.zeros(8, dtype=torch.long), self

    def get_observations(self):
        obs = observations(8)
        return (obs["policy"], {"observations": obs}) if MAJOR == 2 else TensorDict(obs, [8])

    def step(self, actions):
        obs, extras = self.get_observations() if MAJOR == 2 else (self.get_observations(), {})
        return obs, -actions.square().sum(1), torch.zeros(8, dtype=torch.long), extras


def rsl_rl_config(normalize=(True, True), actor=("policy",), critic=("critic",), **model):
    algorithm = {"class_name": "PPO", "schedule": "adaptive", "desired_kl": 0.02, "gamma": 0.9}
    algorithm |= {"num_learning_epochs": 2, "num_mini_batches": 2, "value_loss_coef": 0.7}
    config = {"num_steps_per_env": 6, "save_interval": 99, "algorithm": algorithm}
    config["clip_actions"] = 0.5
    if MAJOR >= 4:
        shared = {"class_name": "MLPModel", "activation": "elu", **model}
        gaussian = {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 0.4}}
        return config | {
            "obs_groups": {"actor": actor, "critic": critic},
            "actor": {"hidden_dims": (6, 4), "obs_normalization": normalize[0], **shared}
            | (gaussian if MAJOR > 4 else {"stochastic": True}),
            "critic": {"hidden_dims": (4,), "obs_normalization": normalize[1], **shared},
        }
    policy = {"class_name": "ActorCritic", "actor_hidden_dims": [6, 4], "critic_hidden_dims": [4]}
    policy |= {"activation": "elu", "init_noise_std": 0.4}
    if MAJOR == 2:
        return config | {"policy": policy, "empirical_normalization": normalize[0]}
    policy |= {"actor_obs_normalization": normalize[0], "critic_obs_normalization": normalize[1]}
    return config | {"policy": policy, "obs_groups": {"policy": actor, "critic": critic}}


def write_config(folder, config):
    (folder / "params").mkdir(parents=True, exist_ok=True)
    (folder / "params/agent.yaml").write_text(yaml.dump(config))


def write_results(folder, obs, actions, values):
    results = {"actions": actions, "values": values.flatten(), **obs}
    np.savez(folder / "expected.npz", **{k: v.detach().numpy() for k, v in results.items()})


def rsl_rl_run(folder, config):
    """Returns the checkpoint and the runner."""
    from rsl_rl.runners import OnPolicyRunner

    write_config(folder, config)
    with contextlib.redirect_stdout(io.StringIO()):
        logs = str(folder / "logs")
        runner = OnPolicyRunner(Robots(), copy.deepcopy(config), logs if MAJOR < 4 else None)
        runner.learn(2)
        runner.save(str(path := folder / "model_1.pt"))
    obs, act = observations(20), runner.get_inference_policy()
    if getattr(act, "is_recurrent", False):
        return path, runner
    if MAJOR == 2:
        actions = act(obs["policy"])
        values = runner.alg.policy.evaluate(runner.privileged_obs_normalizer(obs["critic"]))
    else:
        critic = runner.alg.critic if MAJOR >= 4 else runner.alg.policy.evaluate
        actions, values = act(TensorDict(obs, [20])), critic(TensorDict(obs, [20]))
    write_results(folder, obs, actions.clamp(-0.5, 0.5), values)
    return path, runner


def box(size, limit=np.inf):
    return gym.spaces.Box(-limit, limit, (size,))


class SkrlRobots:
    """As skrl's wrapper of Isaac Lab shows a simulator."""

    num_envs, num_agents, device = 8, 1, torch.device("cpu")
    observation_space, state_space, action_space = box(5), box(7), box(ACTIONS)

    def reset(self):
        return observations(8)["policy"], {}

    def state(self):
        return observations(8)["critic"]

    def step(self, actions):
        never = torch.zeros(8, 1, dtype=torch.bool)
        return self.reset()[0], -actions.square().sum(1, keepdim=True), never, never, {}


def skrl_config(normalize=True, separate=False, value_input="OBSERVATIONS"):
    def network(reads):
        return [{"name": "net", "input": reads, "layers": [6, 4], "activations": "elu"}]

    scaler = "RunningStandardScaler" if normalize else None
    agent = {"class": "PPO", "rollouts": 4, "mini_batches": 1, "rewards_shaper_scale": 0.5}
    agent |= {"observation_preprocessor": scaler, "value_preprocessor": scaler}
    agent |= {"observation_preprocessor_kwargs": {"clip_threshold": 1.5}}
    agent |= {"state_preprocessor": scaler if value_input == "STATES" else None}
    agent["experiment"] = {"write_interval": 0, "checkpoint_interval": 0}
    return {
        "seed": 0,
        "models": {
            "separate": separate,
            "policy": {"class": "GaussianMixin", "network": network("OBSERVATIONS")}
            | {"output": "ACTIONS"},
            "value": {"class": "DeterministicMixin", "network": network(value_input)}
            | {"output": "ONE"},
        },
        "memory": {"class": "RandomMemory", "memory_size": -1},
        "agent": agent,
        "trainer": {"class": "SequentialTrainer", "timesteps": 8, "headless": True}
        | {"disable_progressbar": True, "close_environment_at_exit": False},
    }


def skrl_run(folder, config):
    from skrl.utils.runner.torch import Runner

    write_config(folder, config)
    runner = Runner(SkrlRobots(), copy.deepcopy(config))
    runner.run()
    (folder / "checkpoints").mkdir()
    (agent := runner.agent).save(str(path := folder / "checkpoints/best_agent.pt"))
    obs = observations(20)
    agent.enable_training_mode(False)
    actions = agent.act(obs["policy"], obs["critic"], timestep=9, timesteps=9)[1]["mean_actions"]
    inputs = {"observations": agent._observation_preprocessor(obs["policy"])}
    inputs["states"] = agent._state_preprocessor(obs["critic"])
    values = agent._value_preprocessor(agent.value.act(inputs, role="value")[0], inverse=True)
    write_results(folder, obs, actions, values / 0.5)
    return path


def rl_games_config(normalize=True, separate=False):
    space = {"mu_activation": "None", "sigma_activation": "None", "fixed_sigma": True}
    space |= {"mu_init": {"name": "default"}, "sigma_init": {"name": "const_initializer", "val": 0}}
    mlp = {"units": [6, 4], "activation": "swish", "initializer": {"name": "default"}}
    return {
        "params": {
            "env": {"clip_actions": 2.0, "clip_observations": 9.0},
            "algo": {"name": "a2c_continuous"},
            "model": {"name": "continuous_a2c_logstd"},
            "network": {"name": "actor_critic", "separate": separate}
            | {"space": {"continuous": space}, "mlp": mlp},
            "config": {"name": "run", "env_name": "rlgpu", "device_name": "cpu"}
            | {"normalize_input": normalize, "normalize_value": normalize}
            | {"reward_shaper": {"scale_value": 0.5}},
        }
    }


def rl_games_run(folder, config):
    """Its player's model, with random weights. Isaac Lab's wrapper clips the observations."""
    from rl_games.algos_torch.players import PpoPlayerContinuous

    write_config(folder, config)
    params = copy.deepcopy(config["params"])
    spaces = {"observation_space": box(5, 9), "action_space": box(ACTIONS, 2)}
    params["config"]["env_info"] = {**spaces, "agents": 1}
    with contextlib.redirect_stdout(io.StringIO()):
        player = PpoPlayerContinuous(params)
    model, obs, player.has_batch_dimension = player.model, observations(20), True
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(std=0.4)
        model.train().norm_obs(observations(50)["policy"])
        if params["config"]["normalize_value"]:
            model.value_mean_std(torch.randn(50, 1) * 3 + 4)
    model.eval()
    (folder / "nn").mkdir()
    checkpoint = {"model": model.state_dict(), "epoch": 1, "last_mean_rewards": np.float32(1)}
    torch.save(checkpoint, path := folder / "nn/run.pth")
    seen = obs["policy"].clamp(-9, 9)
    values = model({"is_train": False, "obs": seen})["values"]
    write_results(folder, obs, player.get_action(seen, is_deterministic=True), values / 0.5)
    return path


def checkpoint_in(folder):
    return next(folder.rglob("*.pt*"))


def assert_gives_the_librarys_results(agent, folder):
    expected = np.load(folder / "expected.npz")
    obs = {group: expected[group] for group in SIZES}
    np.testing.assert_allclose(agent.act(obs), expected["actions"], rtol=0, atol=1e-5)
    values = agent.value(obs).detach().numpy()
    np.testing.assert_allclose(values, expected["values"], rtol=1e-5, atol=1e-5)
    assert expected["actions"].std(0).max() > 0


if __name__ == "__main__":
    for name, is_on in ("normalized", True), ("raw", False):
        torch.manual_seed(0)
        rsl_rl_run(Path(sys.argv[1]) / f"rsl_rl-{RSL_RL}-{name}", rsl_rl_config((is_on, is_on)))
