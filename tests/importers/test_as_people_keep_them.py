"""Robots' checkpoints in the folders, and with the configs, that people really have."""

import contextlib
import io
import shutil

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from gymnasium.spaces import Dict
from gymnasium.wrappers import TransformAction, TransformObservation

import torchnorm
from tests.support import robot_runs as runs
from tests.support.processes import ROOT
from tests.support.robot_runs import assert_gives_the_librarys_results, checkpoint_in
from tests.support.truth import assert_close
from torchnorm import CheckpointError
from torchnorm.training import PPO

DATA, ROBOTS = ROOT / "tests/data/robots", ROOT.parent / "shared/robots"
with_real_robots = pytest.mark.skipif(not ROBOTS.exists(), reason="needs the public policies")


def config_of(folder):
    return yaml.full_load((folder / "params/agent.yaml").read_text())


@pytest.mark.parametrize("library", ["rsl_rl-6.1.0", "skrl-2.1.1", "rl_games-1.6.5"])
def test_a_config_right_beside_the_checkpoint_with_its_activation_in_capitals(library, tmp_path):
    folder = DATA / f"{library}-normalized"
    path, text = (
        shutil.copy(checkpoint_in(folder), tmp_path),
        (folder / "params/agent.yaml").read_text(),
    )
    with pytest.raises(CheckpointError, match=r"activation.*--config"):
        torchnorm.load(path)
    (tmp_path / "agent.yaml").write_text(text.replace("elu", "ELU").replace("swish", "Swish"))
    assert_gives_the_librarys_results(torchnorm.load(path), folder)
    with pytest.raises(CheckpointError, match="one activation"):
        torchnorm.load(path, activation="Tanh")


@pytest.mark.parametrize("versions", [("3.1.2", "6.1.0"), ("6.1.0", "3.1.2")])
def test_a_config_of_another_version_of_rsl_rl_is_read_and_still_checked(versions):
    folder, other = (DATA / f"rsl_rl-{version}-normalized" for version in versions)
    assert_gives_the_librarys_results(
        torchnorm.load(checkpoint_in(folder), config=config_of(other)), folder
    )
    with pytest.raises(CheckpointError, match="another run"):
        torchnorm.load(checkpoint_in(folder), config=config_of(DATA / f"rsl_rl-{versions[1]}-raw"))


@pytest.mark.parametrize(
    "command", ["inspect {}", "export {} a.onnx --like isaaclab", "import {} --out a.pt"]
)
def test_commands_take_the_config_or_the_activation(command, cli, tmp_path):
    folder = DATA / "rsl_rl-6.1.0-normalized"
    command = command.format(shutil.copy(checkpoint_in(folder), tmp_path))
    for flags in "--activation ELU", f"--config {folder}/params/agent.yaml":
        assert "not importable" not in cli(f"{command} {flags}").out
        (tmp_path / "a.pt").unlink(missing_ok=True)


def players_actions(path, params, obs, largest_obs, largest_action):
    """Plays as (Omni)IsaacGymEnvs does, whose task clips around rl_games' player."""
    from rl_games.algos_torch.players import PpoPlayerContinuous

    checkpoint = torch.load(path, "cpu", weights_only=False)
    actions = len(checkpoint["model"]["a2c_network.mu.bias"])
    spaces = {"observation_space": runs.box(obs.shape[1]), "action_space": runs.box(actions, 1)}
    params["config"] |= {
        "env_info": {**spaces, "agents": 1},
        "device_name": "cpu",
        "multi_gpu": False,
    }
    params.pop("load_checkpoint", None)
    with contextlib.redirect_stdout(io.StringIO()):
        player = PpoPlayerContinuous(params)
    player.model.load_state_dict(checkpoint["model"])
    player.has_batch_dimension = True
    found = player.get_action(obs.clamp(-largest_obs, largest_obs), is_deterministic=True)
    return found.clamp(-largest_action, largest_action)


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("player_clips,largest", [(True, 0.3), (True, 4.0), (False, 1.2)])
def test_hydras_config_gives_both_clips_also_where_statistics_lie_beside_the_model(
    player_clips, largest, is_old, tmp_path
):
    params = runs.rl_games_config()["params"]
    path, obs = runs.rl_games_run(tmp_path, {"params": params}), torch.randn(300, 5) * 6
    shutil.rmtree(tmp_path / "params")
    del params["env"]
    params["config"]["clip_actions"] = player_clips
    task = {"env": {"clipObservations": 5.0, "clipActions": largest}}
    (tmp_path / "config.yaml").write_text(yaml.dump({"task": task, "train": {"params": params}}))
    checkpoint = torch.load(path, weights_only=False)
    checkpoint["model"]["a2c_network.mu.weight"] *= 30
    torch.save(checkpoint, path)
    expected = players_actions(path, params, obs, 5, largest)
    for old, new in ("running_mean_std", "running_mean_std"), ("reward_mean_std", "value_mean_std"):
        keys = [key for key in checkpoint["model"] if key.startswith(new) and is_old]
        checkpoint[old] = {key.partition(".")[2]: checkpoint["model"].pop(key) for key in keys}
    torch.save(checkpoint, path)
    assert_close(torchnorm.load(path).act(obs), expected, 2e-5)
    assert expected.abs().max() == pytest.approx(min(largest, 1) if player_clips else largest)


def test_a_config_without_the_simulators_clips_asks_for_both():
    folder = DATA / "rl_games-1.6.5-normalized"
    del (config := config_of(folder))["params"]["env"]
    with pytest.raises(CheckpointError, match=r"clip_actions and any clip_observations"):
        torchnorm.load(checkpoint_in(folder), config=config)


def test_a_student_gets_a_new_critic_and_trains_on():
    agent = torchnorm.load(checkpoint_in(ROOT / "tests/data/recurrent/rsl_rl-2.3.3-student"))
    assert agent._has_learned("actor") and not agent._has_learned("critic")
    env = gym.make("Pendulum-v1")
    env = TransformObservation(env, lambda x: {"policy": np.resize(x, 5)}, Dict(policy=runs.box(5)))
    env = TransformAction(env, lambda action: action[:1], runs.box(3))
    assert (
        PPO(env_fn=lambda: env, agent=agent, num_steps=64, progress=False)
        .learn(64)
        .agent._has_learned("critic")
    )


@with_real_robots
@pytest.mark.parametrize("run", ["anymal", "cartpole"])
def test_public_runs_of_rl_games_give_their_players_actions(run):
    path = checkpoint_in(folder := ROBOTS / "rl_games" / run)
    agent, config = torchnorm.load(path), yaml.safe_load((folder / "config.yaml").read_text())
    obs = agent.obs_norm["policy"].inverse(torch.randn(500, agent._actor_spec.total_size) * 2)
    assert_close(agent.act(obs), players_actions(path, config["train"]["params"], obs, 5, 1))


@with_real_robots
def test_the_public_humanoid_walks_on_onnxruntime_alone(cli, monkeypatch):
    pytest.importorskip("mujoco")
    monkeypatch.syspath_prepend(ROBOTS)
    cli(f"export {ROBOTS}/g1/model_10000.pt g1.onnx --activation elu --like isaaclab")
    session, env = (
        onnxruntime.InferenceSession("g1.onnx"),
        __import__("walking").Walk("g1", profile="forward"),
    )
    (obs, _), h = env.reset(seed=0), np.zeros((1, 1, 64), np.float32)
    c = h
    for _ in range(500):  # 10 s
        action, h, c = session.run(
            ["actions", "h_out", "c_out"], {"obs": obs[None], "h_in": h, "c_in": c}
        )
        obs, _, has_fallen, *_ = env.step(action[0])
        assert not has_fallen
    assert np.hypot(*env.d.qpos[:2]) > 3


@with_real_robots
@pytest.mark.parametrize("robot,file", [("g1", "motion.pt"), ("go2", "himloco.pt")])
def test_public_torchscript_is_recorded_and_verified_with_nothing_unchecked(
    robot, file, cli, monkeypatch
):
    pytest.importorskip("mujoco")
    monkeypatch.syspath_prepend(ROBOTS)
    flags = f'--env-fn walking:Walk --env-kwargs {{"r":"{robot}"}} --run-code'
    cli(f"record {ROBOTS / robot / file} --out a.pt --steps 200 {flags}")
    cli(f"verify a.pt --strict {flags}")


@with_real_robots
def test_a_public_onnx_policy_gives_onnxruntimes_actions():
    path, obs = ROBOTS / "g1_onnx/policy.onnx", torch.randn(3, 480).numpy()
    session = onnxruntime.InferenceSession(path)
    assert_close(
        torchnorm.load(path).act(obs), [session.run(None, {"obs": [x]})[0][0] for x in obs]
    )
