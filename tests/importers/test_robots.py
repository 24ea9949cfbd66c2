"""Checkpoints of rsl_rl, skrl and rl_games, against what the libraries compute."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
import yaml

import torchnorm
from tests.support import robot_runs as runs
from tests.support.processes import ROOT, python
from tests.support.robot_runs import assert_gives_the_librarys_results, checkpoint_in
from tests.support.truth import assert_close, assert_same
from torchnorm import CheckpointError
from torchnorm.cli import main
from torchnorm.importers import agent_from_rl_games, agent_from_rsl_rl, agent_from_skrl
from torchnorm.training import PPO, resume

STORED = sorted((ROOT / "tests/data/robots").iterdir())
RSL_RL, SKRL, RL_GAMES = (
    ROOT / f"tests/data/robots/{name}-normalized"
    for name in ("rsl_rl-6.1.0", "skrl-2.1.1", "rl_games-1.6.5")
)


def config_of(folder, changes=()):
    config = yaml.full_load((folder / "params/agent.yaml").read_text())
    for key, value in dict(changes).items():
        *parents, last = (int(part) if part.isdigit() else part for part in key.split("."))
        place = config
        for parent in parents:
            place = place[parent]
        place[last] = value
    return config


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_every_stored_run_loads_saves_and_gives_its_librarys_results(folder, tmp_path):
    torchnorm.save(torchnorm.load(checkpoint_in(folder)), tmp_path / "agent.pt")
    agent = torchnorm.load(tmp_path / "agent.pt")
    assert_gives_the_librarys_results(agent, folder)
    assert (agent.obs_norm is None) == folder.name.endswith("raw")
    if folder.name.startswith("rsl_rl"):
        assert agent._inheritance["adam"].keys() == dict(agent.named_parameters()).keys()


@pytest.mark.parametrize("normalize", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(
    "actor,critic,sizes",
    [
        (("policy",), ("policy",), None),
        (("policy",), ("critic",), None),
        (("scan", "policy"), ("policy",), None),
        (("scan", "policy"), ("policy", "critic", "scan"), {"scan": 2}),
    ],
)
def test_any_groups_with_any_normalizers(normalize, actor, critic, sizes, tmp_path):
    path, _ = runs.rsl_rl_run(tmp_path, runs.rsl_rl_config(normalize, actor, critic))
    assert_gives_the_librarys_results(agent_from_rsl_rl(path, group_sizes=sizes), tmp_path)
    if sizes:
        with pytest.raises(CheckpointError, match=r"sizes of the groups.*group_sizes="):
            torchnorm.load(path)
        names = {"observations": {"scan": ["left", "right"]}}
        assert agent_from_rsl_rl(path, names=names).names == names
        main(["import", str(path), "--group-sizes", "scan", "2", "--out", str(tmp_path / "a.pt")])
        assert_gives_the_librarys_results(torchnorm.load(tmp_path / "a.pt"), tmp_path)


@pytest.mark.parametrize("name", ["selu", "crelu", "lrelu", "sigmoid", "softplus", "swish", "mish"])
def test_each_of_rsl_rls_activations(name, tmp_path):
    path, _ = runs.rsl_rl_run(tmp_path, runs.rsl_rl_config(activation=name))
    assert_gives_the_librarys_results(torchnorm.load(path), tmp_path)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("separate", [True, False])
def test_live_skrl_and_rl_games(normalize, separate, tmp_path):
    reads = "STATES" if separate else "OBSERVATIONS"
    path = runs.skrl_run(tmp_path / "a", runs.skrl_config(normalize, separate, reads))
    assert_gives_the_librarys_results(agent_from_skrl(path), tmp_path / "a")
    path = runs.rl_games_run(tmp_path / "b", runs.rl_games_config(normalize, separate))
    assert_gives_the_librarys_results(agent_from_rl_games(path), tmp_path / "b")


def test_skrl_1_calls_the_observations_states(tmp_path):
    content, config = torch.load(checkpoint_in(SKRL)), config_of(SKRL)
    content["state_preprocessor"] = content.pop("observation_preprocessor")
    for ending in ("", "_kwargs"):
        old = config["agent"].pop(f"observation_preprocessor{ending}")
        config["agent"][f"state_preprocessor{ending}"] = old
    for role in ("policy", "value"):
        config["models"][role]["network"][0]["input"] = "STATES"
    torch.save(content, tmp_path / "agent.pt")
    assert_gives_the_librarys_results(agent_from_skrl(tmp_path / "agent.pt", config), SKRL)


def test_training_goes_on_with_the_runs_settings_rate_and_averages(tmp_path):
    config = runs.rsl_rl_config(actor=("scan", "policy"), critic=("policy",))
    path, runner = runs.rsl_rl_run(tmp_path, config)
    trainer = PPO(env_fn=runs.Robots, agent=torchnorm.load(path), progress=False)
    own, algorithm = trainer.config, runner.alg
    assert (own.gamma, own.num_steps, own.vf_coef, own.adaptive_kl) == (0.9, 6, 1.4, 0.02)
    assert own.learning_rate == algorithm.learning_rate != 1e-3
    names = [name for name, _ in trainer.agent.named_parameters()]
    ours = dict(zip(names, trainer._algorithm.optimizer.state.values(), strict=True))
    first, std = algorithm.actor.mlp[0].weight, algorithm.actor.distribution.std_param
    theirs = algorithm.optimizer.state
    assert_same(ours["actor.layers.0.weight"]["exp_avg"], theirs[first]["exp_avg"].roll(-2, 1))
    assert_close(ours["actions.log_std"]["exp_avg"], (theirs[std]["exp_avg"] * std).detach())
    assert_close(trainer.agent.actions.log_std.detach().exp(), std.detach())
    torchnorm.save(trainer.learn(48), tmp_path / "run.pt")
    with pytest.warns(UserWarning, match="not exact"):
        again = resume(tmp_path / "run.pt", env_fn=runs.Robots, progress=False)
    assert again._algorithm.optimizer.state[0]["step"] == 8 + 4


@pytest.mark.parametrize("folder", [RSL_RL, SKRL, RL_GAMES], ids=lambda folder: folder.name)
def test_the_commands_take_a_checkpoint_without_its_library(folder, tmp_path):
    code = """
import sys
sys.modules.update(rsl_rl=None, skrl=None, rl_games=None)
from torchnorm.cli import main
main(["export", sys.argv[1], sys.argv[2]]), main(["inspect", sys.argv[1], "--json"])
"""
    shown = json.loads(python("-c", code, checkpoint_in(folder), tmp_path / "a.onnx").stdout)
    assert "agent_from_" in shown["whole_agent"]
    expected, session = (
        np.load(folder / "expected.npz"),
        onnxruntime.InferenceSession(tmp_path / "a.onnx"),
    )
    assert_close(session.run(None, {"policy": expected["policy"]})[0], expected["actions"])
    assert_close(torchnorm.load(checkpoint_in(folder)).act(expected["policy"]), expected["actions"])


def test_a_missing_config_is_named_and_an_activation_is_never_guessed(tmp_path):
    path = shutil.copy(checkpoint_in(RSL_RL), tmp_path)
    with pytest.raises(CheckpointError, match="no config names it"):
        torchnorm.load(path)
    obs = np.load(RSL_RL / "expected.npz")
    actions = agent_from_rsl_rl(path, activation="elu").act(obs["policy"])
    assert_close(actions.clip(-0.5, 0.5), obs["actions"])
    with pytest.raises(CheckpointError, match="one activation"):
        agent_from_rsl_rl(checkpoint_in(RSL_RL), activation="relu")


@pytest.mark.parametrize(
    "folder,key,value,message",
    [
        (RSL_RL, "actor.activation", "snake", "'snake' as actor.activation"),
        (RSL_RL, "critic.activation", "relu", "one activation"),
        (RSL_RL, "actor.hidden_dims", [6, 5], "another run"),
        (RSL_RL, "actor.obs_normalization", False, "another run"),
        (RSL_RL, "actor.class_name", "mine:Model", "mine:Model"),
        (RSL_RL, "actor.distribution_cfg.class_name", "BetaDistribution", "BetaDistribution"),
        (RSL_RL, "obs_groups.critic", ["policy"], "7 inputs"),
        (RSL_RL, "obs_groups.actor", "policy", "a list of names"),
        (RSL_RL, "clip_actions", "wide", "a number"),
        (SKRL, "models.policy.output", "tanh(ACTIONS)", "tanh"),
        (SKRL, "models.policy.network.0.activations", ["elu", "relu"], "relu"),
        (SKRL, "models.policy.network.0.layers", [6], "another run"),
        (SKRL, "models.policy.network.0.input", "OBSERVATIONS[:, :3]", "input"),
        (SKRL, "models.policy.clip_mean_actions", True, "clip_mean_actions"),
        (SKRL, "agent.observation_preprocessor", None, "another run"),
        (RL_GAMES, "params.network.space.continuous.mu_activation", "tanh", "mu_activation"),
        (RL_GAMES, "params.env.clip_actions", None, "clip_actions"),
        (RL_GAMES, "params.config.normalize_input", False, "another run"),
        (RL_GAMES, "params.network.mlp.units", [4, 6], "another run"),
        (RL_GAMES, "params.model.name", "continuous_a2c_tanh", "continuous_a2c_tanh"),
    ],
)
def test_a_config_that_would_give_other_actions_is_refused(folder, key, value, message):
    importer = {RSL_RL: agent_from_rsl_rl, SKRL: agent_from_skrl, RL_GAMES: agent_from_rl_games}
    with pytest.raises(CheckpointError, match=message):
        importer[folder](checkpoint_in(folder), config_of(folder, {key: value}))


def test_another_librarys_file_is_refused_by_name():
    with pytest.raises(CheckpointError, match="no policy of skrl"):
        agent_from_skrl(checkpoint_in(RSL_RL))


def test_a_config_as_people_save_it_gives_the_same_agent_and_its_tags_run_nothing(tmp_path):
    lines = yaml.dump(dict(reversed(config_of(RSL_RL).items())), sort_keys=False).splitlines()
    lines += [
        f"run: !!python/object/apply:os.mkdir ['{tmp_path}/ran']",
        "f: !!python/name:os.getpid",
    ]
    text = "# edited\r\n\r\n" + "".join(f"{line}  # a comment\r\n" for line in lines)
    (tmp_path / "a.yaml").write_bytes(text.encode("utf-8-sig"))
    agent = agent_from_rsl_rl(checkpoint_in(RSL_RL), tmp_path / "a.yaml")
    assert_gives_the_librarys_results(agent, RSL_RL)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text,message",
    [
        ("#" * 200_000, "128 KiB"),
        ("a: " + "[" * 9999, "50 levels"),
        ("".join(f"{i}:\n" for i in range(10_001)), "10,000 keys"),
        ("a: b: c", "not valid YAML"),
        ("- a", "not a YAML mapping"),
    ],
    ids=["long", "deep", "wide", "invalid", "list"],
)
def test_a_config_past_a_limit_or_of_another_kind_is_refused(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(CheckpointError, match=f"a.yaml.*{message}"):
        agent_from_rsl_rl(checkpoint_in(RSL_RL), tmp_path / "a.yaml")


def test_the_real_folder_of_mjlabs_cartpole():
    if not (path := ROOT.parent / "shared/rsl_rl/cartpole/model_2.pt").exists():
        pytest.skip("the run's folder is not here")
    agent = torchnorm.load(path)
    assert agent._actor_spec.entries[0][0] == "actor"
    assert agent._inheritance["simulator"] == {"common_step_counter": 96}


def test_rsl_rls_range_for_the_standard_deviation_holds(tmp_path):
    config = runs.rsl_rl_config()
    config["actor"]["distribution_cfg"]["std_range"] = (0.05, 0.2)
    path, runner = runs.rsl_rl_run(tmp_path, config)
    runner.alg.actor(runs.Robots().get_observations(), stochastic_output=True)
    assert_close(torchnorm.load(path).actions.log_std.exp(), runner.alg.actor.output_std[0])


@pytest.mark.parametrize(
    "key,value",
    [("min_sigma", 0.2), ("sigma_parametrization", "softplus"), ("logstd_bounds", [-2, 0])],
)
def test_rl_games_other_standard_deviations_are_refused(key, value):
    config = config_of(RL_GAMES, {f"params.network.space.continuous.{key}": value})
    with pytest.raises(CheckpointError, match=key):
        agent_from_rl_games(checkpoint_in(RL_GAMES), config)


def test_a_skrl_policy_of_states_takes_the_critics_group_and_may_keep_its_spread(tmp_path):
    config = runs.skrl_config(separate=True, value_input="STATES")
    config["models"]["policy"]["network"][0]["input"] = "STATES"
    config["models"]["policy"]["fixed_log_std"] = True
    agent = torchnorm.load(runs.skrl_run(tmp_path, config))
    assert_gives_the_librarys_results(agent, tmp_path)
    assert not agent.actions.log_std.requires_grad
