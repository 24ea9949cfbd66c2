"""Policies with memory, and students, against their own libraries' actions over 200 steps."""

import numpy as np
import onnxruntime
import pytest
import torch

import torchnorm
from tests.support import recurrent_runs as runs
from tests.support.processes import ROOT
from tests.support.robot_runs import checkpoint_in
from tests.support.truth import assert_close
from torchnorm.agents import PPOAgent, RecurrentAgent

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
STORED = sorted((ROOT / "tests/data/recurrent").iterdir())
LIVE = {
    "rsl_rl lstm": lambda folder: runs.rsl_rl_run(folder, "lstm"),
    "rsl_rl gru": lambda folder: runs.rsl_rl_run(folder, "gru"),
    "rl_games lstm": lambda folder: runs.rl_games_run(folder, concat_input=True, layer_norm=True)[
        0
    ],
    "rl_games gru": lambda folder: runs.rl_games_run(folder, name="gru", before_mlp=True)[0],
    "RecurrentPPO": lambda folder: runs.recurrent_ppo_run(folder)[0],
}


def imported(path):
    if path.name.startswith("model_"):
        has_groups = "scan" in (path.parent / "params/agent.yaml").read_text()
        return torchnorm.importers.agent_from_rsl_rl(
            path, group_sizes={"scan": 2} if has_groups else None
        )
    return torchnorm.load(path)


def steps_of(folder, agent):
    """Yields the observation as the agent takes it, the starts, and the library's action."""
    data = dict(np.load(folder / "expected.npz"))
    keys = [key for key, _ in agent._actor_spec.entries]
    for t, (starts, action) in enumerate(zip(data["starts"], data["actions"], strict=True)):
        yield {key: data[key][t] for key in keys} or data["policy"][t], starts, action
    assert data["starts"][1:].sum() > 5 and data["actions"].std(0).max() > 1e-3


def assert_plays_alike(agent, folder):
    for obs, starts, expected in steps_of(folder, agent):
        if isinstance(agent, RecurrentAgent):
            agent.reset(starts)
        assert_close(agent.act(obs), expected)


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_each_version_of_rsl_rl_is_imported_saved_and_loaded(folder, tmp_path):
    agent = imported(checkpoint_in(folder))
    assert type(agent) is (PPOAgent if folder.name.endswith("student") else RecurrentAgent)
    assert_plays_alike(agent, folder)
    for save in torchnorm.save, torch.save:
        save(agent, tmp_path / "agent.pt")
        assert_plays_alike(torchnorm.load(tmp_path / "agent.pt"), folder)


@pytest.mark.parametrize("before_mlp", [False, True])
@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize(
    "more", [{}, {"name": "gru", "layer_norm": True, "concat_input": True, "concat_output": True}]
)
def test_every_layout_of_rl_games(before_mlp, separate, more, tmp_path):
    path, _ = runs.rl_games_run(tmp_path, separate, not separate, before_mlp=before_mlp, **more)
    assert_plays_alike(torchnorm.load(path), tmp_path)


@pytest.mark.parametrize("fixed_sigma", [False, True])
def test_sampled_actions_have_the_spread_of_rl_games(fixed_sigma, tmp_path):
    path, player = runs.rl_games_run(tmp_path, fixed_sigma=fixed_sigma)
    obs, player.batch_size = torch.full((20_000, 5), 3.0), 20_000
    player.init_rnn()
    ours, theirs = torchnorm.load(path).act(obs, False), player.get_action(obs, False).numpy()
    assert_close(ours.std(0), theirs.std(0), 0.04)
    assert_close(ours.mean(0), theirs.mean(0), 0.06)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"shared_lstm": True, "enable_critic_lstm": False},
        {"enable_critic_lstm": False, "lstm_kwargs": {"bias": False}},
    ],
)
def test_recurrent_ppo_with_any_critic_as_its_zip_and_live(kwargs, tmp_path):
    path, model = runs.recurrent_ppo_run(tmp_path, **kwargs)
    torchnorm.save(model, tmp_path / "agent.pt")
    for source in path, model, tmp_path / "agent.pt":
        assert_plays_alike(torchnorm.load(source), tmp_path)
    torchnorm.export(model, tmp_path / "policy.onnx")
    policy = torchnorm.load(tmp_path / "policy.onnx")
    for obs, starts, expected in steps_of(tmp_path, torchnorm.load(path)):
        policy.reset(starts)
        assert_close(policy.act(obs), expected)


def runner_of(path):
    """Gives a function from a list of arrays to one, by the format's own runtime."""
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        names = [port.name for port in session.get_inputs()]
        return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))
    module = torch.export.load(path).module() if path.suffix == ".pt2" else torch.jit.load(path)
    return lambda inputs: [y.detach().numpy() for y in module(*map(torch.tensor, inputs))]


@pytest.mark.parametrize("suffix", [".onnx", ".pt2", ".jit"])
@pytest.mark.parametrize("kind", LIVE)
def test_each_kind_plays_alike_in_each_format(kind, suffix, tmp_path):
    agent = imported(LIVE[kind](tmp_path))
    parts = 1 if "gru" in kind else 2
    torchnorm.export(agent, path := tmp_path / f"any{suffix}")
    run, state = runner_of(path), [np.zeros((2, 2, 4), np.float32)] * parts
    for obs, starts, expected in steps_of(tmp_path, agent):
        entries = [*obs.values()] if isinstance(obs, dict) else [obs]
        action, *state = run([*entries, *(x * ~starts[:, None, None] for x in state)])
        assert_close(action, expected)

    torchnorm.export(agent, path := tmp_path / f"lab{suffix}", like="isaaclab")
    scripted, run = suffix == ".jit" and torch.jit.load(path), runner_of(path)
    for t, (obs, starts, expected) in enumerate(steps_of(tmp_path, agent)):
        groups = (
            [obs[key] for key in ("scan", "policy") if key in obs]
            if isinstance(obs, dict)
            else [obs]
        )
        row = np.concatenate(groups, 1)[:1]
        if scripted:
            if t and starts[0]:
                scripted.reset()
            action = scripted(torch.tensor(row))
        else:
            state = [np.zeros((2, 1, 4), np.float32)] * parts if starts[0] else state
            action, *state = run([row, *state])
        assert_close(action, expected[:1])


def rsl_rl_model(role, kind="MLPModel", distribution=None, outputs=3):
    from rsl_rl import models
    from tensordict import TensorDict

    obs = TensorDict({"policy": torch.randn(4, 5)}, [4])
    options = {
        "hidden_dims": [8],
        "distribution_cfg": distribution and {"class_name": distribution},
    }
    return getattr(models, kind)(obs, {role: ["policy"]}, role, outputs, **options), obs


@pytest.mark.parametrize("distribution", [None, "BetaDistribution"])
def test_a_student_opens_without_a_config_only_if_its_outputs_are_the_actions(
    distribution, tmp_path
):
    student, obs = rsl_rl_model("student", distribution=distribution)
    teacher, _ = rsl_rl_model("teacher", distribution="GaussianDistribution")
    states = {
        "student_state_dict": student.state_dict(),
        "teacher_state_dict": teacher.state_dict(),
    }
    torch.save(states, path := tmp_path / "model_0.pt")
    if distribution is None:
        assert_close(
            torchnorm.load(path, activation="elu").act(obs["policy"]), student(obs).detach()
        )
    else:
        with pytest.raises(torchnorm.CheckpointError, match="Give the run's config"):
            torchnorm.load(path, activation="elu")


def test_an_actor_opens_although_its_critic_has_a_memory(tmp_path):
    actor, obs = rsl_rl_model("actor", distribution="GaussianDistribution")
    critic, _ = rsl_rl_model("critic", "RNNModel", outputs=1)
    states = {"actor_state_dict": actor.state_dict(), "critic_state_dict": critic.state_dict()}
    torch.save(states, path := tmp_path / "model_0.pt")
    assert_close(torchnorm.load(path, activation="elu").act(obs["policy"]), actor(obs).detach())
