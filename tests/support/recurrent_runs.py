"""Policies with memory and distilled students, each with 200 steps of its library's own actions.

`python -m tests.support.recurrent_runs FOLDER` writes those of the installed rsl_rl.
"""

import contextlib
import copy
import io
import sys
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict

from tests.support import robot_runs as runs
from tests.support.robot_runs import MAJOR, RSL_RL

STEPS, ROWS = 200, 2


def episodes():
    """Gives each group's observations, and flags for the steps at which an episode starts."""
    steps = [runs.observations(ROWS) for _ in range(STEPS)]
    starts = torch.rand(STEPS, ROWS) < 0.05
    starts[0] = True
    return {group: torch.stack([obs[group] for obs in steps]) for group in runs.SIZES}, starts


def write_episodes(folder, obs, starts, actions):
    seen = {group: obs[group].numpy() for group in ("policy", "scan")}
    np.savez(folder / "expected.npz", starts=starts.numpy(), actions=np.array(actions), **seen)


@torch.no_grad()
def scramble(module):
    for name, weight in module.named_parameters():
        if "std" not in name:
            weight.normal_(std=0.4)


def rsl_rl_config(rnn_type, is_student):
    config = runs.rsl_rl_config(actor=("policy",) if MAJOR == 2 else ("scan", "policy"))
    config["clip_actions"] = 3.0
    memory = {"rnn_type": rnn_type, "rnn_hidden_dim": 4, "rnn_num_layers": 2} if rnn_type else {}
    if is_student:
        config["algorithm"] = {"class_name": "Distillation"}
    if MAJOR >= 4:
        for role in ("actor", "critic") if rnn_type else ():
            config[role] |= {"class_name": "RNNModel", **memory}
        if is_student:
            config["student"], config["teacher"] = config.pop("actor"), config.pop("critic")
            config["obs_groups"] = {"student": ("scan", "policy"), "teacher": ("critic",)}
        return config
    policy = config["policy"]
    if is_student:
        renamed = (k.replace("actor", "student").replace("critic", "teacher") for k in policy)
        policy = dict(zip(renamed, policy.values(), strict=True))
        if MAJOR == 3:
            config["obs_groups"]["teacher"] = config["obs_groups"].pop("critic")
    name = ("StudentTeacher" if is_student else "ActorCritic") + "Recurrent" * bool(rnn_type)
    return config | {"policy": policy | memory | {"class_name": name}}


@torch.no_grad()
def rsl_rl_run(folder, rnn_type, is_student=False):
    from rsl_rl import runners

    runs.write_config(folder, config := rsl_rl_config(rnn_type, is_student))
    kind = runners.DistillationRunner if is_student and MAJOR > 2 else runners.OnPolicyRunner
    with contextlib.redirect_stdout(io.StringIO()):
        runner = kind(runs.Robots(), copy.deepcopy(config), None)
    runner.logger_type, seen = "none", TensorDict(runs.observations(50), [50])
    if MAJOR == 4:
        runner.logger.writer = None
    model = runner.alg.policy if MAJOR < 4 else runner.alg.get_policy()
    scramble(model)
    runner.obs_normalizer(seen["policy"]) if MAJOR == 2 else model.update_normalization(seen)
    runner.save(str(path := folder / "model_0.pt"))
    (obs, starts), act, actions = episodes(), runner.get_inference_policy(), []
    for t in range(STEPS):
        model.reset(starts[t])
        step = TensorDict({group: values[t] for group, values in obs.items()}, [ROWS])
        actions.append(act(step["policy"] if MAJOR == 2 else step).clamp(-3, 3).numpy())
    write_episodes(folder, obs, starts, actions)
    return path


@torch.no_grad()
def rsl_rl_1_run(folder, rnn_type):
    """Version 1 has no statistics and no students, and legged_gym saves no config."""
    from rsl_rl.modules import ActorCriticRecurrent

    with contextlib.redirect_stdout(io.StringIO()):
        model = ActorCriticRecurrent(5, 7, runs.ACTIONS, [6, 4], [4], "elu", rnn_type, 4, 2)
    scramble(model)
    runs.write_config(folder, {"policy": {"activation": "elu"}})
    torch.save({"model_state_dict": model.state_dict(), "iter": 0}, folder / "model_0.pt")
    (obs, starts), actions = episodes(), []
    for t in range(STEPS):
        if t:
            model.memory_a.reset(starts[t])
        actions.append(model.act_inference(obs["policy"][t]).numpy())
    write_episodes(folder, obs, starts, actions)


@torch.no_grad()
def rl_games_run(folder, separate=False, fixed_sigma=True, **rnn):
    from rl_games.algos_torch.players import PpoPlayerContinuous

    config = runs.rl_games_config(separate=separate)
    config["params"]["network"]["rnn"] = {"name": "lstm", "units": 4, "layers": 2} | rnn
    config["params"]["network"]["space"]["continuous"]["fixed_sigma"] = fixed_sigma
    runs.write_config(folder, config)
    spaces = {"observation_space": runs.box(5, 9), "action_space": runs.box(runs.ACTIONS, 2)}
    config["params"]["config"]["env_info"] = {**spaces, "agents": 1}
    with contextlib.redirect_stdout(io.StringIO()):
        player = PpoPlayerContinuous(config["params"])
    scramble(player.model)
    player.model.train().norm_obs(runs.observations(50)["policy"])
    (folder / "nn").mkdir()
    torch.save({"model": player.model.eval().state_dict()}, path := folder / "nn/run.pth")
    player.has_batch_dimension, player.batch_size = True, ROWS
    player.init_rnn()
    (obs, starts), actions = episodes(), []
    for t in range(STEPS):
        for state in player.states:
            state[:, starts[t]] = 0
        actions.append(player.get_action(obs["policy"][t].clamp(-9, 9), True).numpy())
    write_episodes(folder, obs, starts, actions)
    return path, player


def recurrent_ppo_run(folder, **policy_kwargs):
    from sb3_contrib import RecurrentPPO

    from torchnorm.adapters.sb3 import normalized

    class Robot(runs.gym.Env):
        observation_space, action_space = runs.box(5), runs.box(runs.ACTIONS, 2)

        def reset(self, *, seed=None, options=None):
            return runs.observations(1)["policy"][0].numpy(), {}

        def step(self, action):
            return self.reset()[0], 1.0, False, bool(torch.rand(()) < 0.1), {}

    kwargs = {"lstm_hidden_size": 4, "n_lstm_layers": 2, "net_arch": [6]} | policy_kwargs
    model = normalized(RecurrentPPO)(
        "MlpLstmPolicy", Robot(), n_steps=32, batch_size=32, n_epochs=1, policy_kwargs=kwargs
    )
    scramble(model.learn(32).policy)
    model.save(path := folder / "model.zip")
    (obs, starts), actions, state = episodes(), [], None
    for t in range(STEPS):
        action, state = model.predict(obs["policy"][t].numpy(), state, starts[t].numpy(), True)
        actions.append(action)
    write_episodes(folder, obs, starts, actions)
    return path, model


if __name__ == "__main__":
    kinds = ("lstm", "lstm"), ("student", None, True), ("student-gru", "gru", True)
    for name, *kind in kinds[:1] if MAJOR == 1 else kinds:
        torch.manual_seed(0)
        (rsl_rl_1_run if MAJOR == 1 else rsl_rl_run)(
            Path(sys.argv[1]) / f"rsl_rl-{RSL_RL}-{name}", *kind
        )
