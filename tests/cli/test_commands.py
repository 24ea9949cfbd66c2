import json
import sys

import pytest
import torch
from PIL import Image

import torchnorm
from tests.support import cleanrl_agent
from tests.support.envs import Camera
from tests.support.runs import as_tensors, observations, short_run
from tests.support.truth import assert_close, assert_same
from torchnorm.cli.commands import COMMANDS

SMALL = "--total-timesteps 300 --num-steps 64 --num-minibatches 2 --hidden-sizes 8 --no-progress"


def test_stopping_and_resuming_gives_the_unbroken_agent(cli):
    cli(f"train ppo --env-id CartPole-v1 --seed 3 --out a.pt {SMALL}")
    cli(f"train ppo --env-id CartPole-v1 --seed 3 --out b.pt {SMALL} --stop-at 100")
    assert json.loads(cli("inspect b.pt --json").out)["steps"] == 100
    cli("resume b.pt --no-progress")
    assert_same(torchnorm.load("b.pt").state_dict(), torchnorm.load("a.pt").state_dict())
    result = torchnorm.evaluate(torchnorm.load("a.pt"), "CartPole-v1", 3, 5)
    printed = json.loads(cli("eval b.pt --episodes 3 --seed 5 --json").out)
    assert printed == {"returns": result.returns, "mean_return": result.mean_return}


def test_eval_samples_actions_only_when_asked(cli):
    cli(f"train ppo --env-id Pendulum-v1 --out a.pt {SMALL}")
    agent = torchnorm.load("a.pt")
    plain = json.loads(cli("eval a.pt --episodes 1 --json").out)["returns"]
    assert plain == torchnorm.evaluate(agent, "Pendulum-v1", 1).returns
    assert json.loads(cli("eval a.pt --episodes 1 --json --sample").out)["returns"] != plain


def test_exports_flags_reach_the_file(cli):
    onnx = pytest.importorskip("onnx")
    own = "--env-fn tests.support.envs:Camera"
    cli(f"train sac {own} --out a.pt --total-timesteps 30 --hidden-sizes 8 --no-progress")
    cli("export a.pt a.onnx --opset 19 --batch-size 5")
    model = onnx.load("a.onnx")
    assert [entry.version for entry in model.opset_import if not entry.domain] == [19]
    assert {entry.type.tensor_type.shape.dim[0].dim_value for entry in model.graph.input} == {5}
    cli("export a.pt flat.pt --flat-inputs")
    obs = as_tensors(observations(Camera(), 4))
    assert_close(torch.jit.load("flat.pt")(*obs.values()), torchnorm.load("a.pt")(obs))


def test_own_environment_must_be_named_again(cli):
    own = "--env-fn tests.support.envs:wrapped_camera"
    cli(f"train sac {own} --out a.pt --total-timesteps 30 --hidden-sizes 8 --no-progress")
    assert "--env-fn" in cli("eval a.pt", 1).err
    assert "mean return" in cli(f"eval a.pt {own} --episodes 1").out
    assert "step 40 of 40" in cli(f"resume a.pt {own} --total-timesteps 40").err


@pytest.mark.parametrize(
    "command,cause",
    [
        ("eval none.pt", "no such file"),
        ("eval a.pt --env-id Nowhere-v0", "Nowhere"),
        ("eval a.pt --env-id Pendulum-v1", "does not fit"),
        ("eval a.pt --episodes 0", "1 or more"),
        ("eval a.pt --env-fn nowhere:make", "Cannot find --env-fn"),
        ("verify a.pt --env-kwargs g=3", "JSON object"),
        ("verify a.pt --policy nowhere:make", "Cannot find --policy"),
        ("verify a.pt --policy builtins:dict", "must return a module"),
        ('resume a.pt --env-kwargs {"g":3}', "needs --env-id"),
        ("resume agent.pt", "no trainer"),
        ("resume a.pt --out agent.pt", "exists"),
        ("resume a.pt --total-timesteps 0", "length of the whole run"),
        ("train ppo --out b.pt", "--env-id"),
        ("export a.pt a.txt", ".onnx or .pt2"),
        ("train ppo --env-id CartPole-v1 --out a.pt", "exists"),
        ("train ppo --env-id CartPole-v1 --out a.pt/b.pt --no-progress", "Cannot write"),
        ("train sac --env-id CartPole-v1 --out b.pt", "SAC takes Box actions"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(cli, command, cause, tmp_path):
    torchnorm.save(short_run("ppo", "CartPole-v1", out="a.pt").learn(1).agent, "agent.pt")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    (line,) = cli(command, 1).err.splitlines()
    assert cause in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_file_can_neither_import_a_module_nor_write_control_codes(cli, tmp_path):
    (tmp_path / "planted.py").write_text("open('ran', 'w')")
    sys.path.insert(0, str(tmp_path))
    trainer = short_run("ppo", "CartPole-v1")
    trainer.agent._env_record |= {"id": "planted:CartPole-v1", "wrappers": ["\x1b]0;title\x07"]}
    torchnorm.save(trainer, "a.pt")
    for command in ("eval", "resume"):
        assert "not registered" in cli(f"{command} a.pt", 1).err
    assert "\\x1b]0;title\\x07" in cli("inspect a.pt").out
    assert not (tmp_path / "ran").exists()


def test_eval_prints_its_diagnosis_on_stderr(cli):
    torchnorm.save(short_run("ppo", "CartPole-v1").agent, "a.pt")
    printed = cli("eval a.pt --json --episodes 3")
    assert "never updated" in printed.err
    assert len(json.loads(printed.out)["returns"]) == 3


def test_verifys_exit_status_tells_a_fault_from_an_open_question(cli):
    cli(f'train ppo --env-id Pendulum-v1 --env-kwargs {{"g":5.0}} --out a.pt {SMALL}')
    assert cli("verify a.pt --strict").out.count("ok: ") == 2
    assert "different_dynamics: At step 1" in cli("verify a.pt --env-id Pendulum-v1", 3).out
    report = json.loads(cli('verify a.pt --env-kwargs {"g":5.5} --json', 3).out)
    assert (report["ok"], report["findings"][0]["step"]) == (False, 1)
    printed = cli("eval a.pt --env-id Pendulum-v1 --episodes 1 --json")
    assert "different_dynamics" in printed.err and "recorded return: -" in printed.err
    assert list(json.loads(printed.out)) == ["returns", "mean_return"]
    torchnorm.save(torchnorm.load("a.pt"), "b.pt")
    assert "no probe" in cli("verify b.pt --strict", 4).out


def test_the_cleanrl_agent_is_verified_evaluated_and_exported(cli):
    agent, source = cleanrl_agent.used_agent(), "tests.support.cleanrl_agent"
    torchnorm.save(agent, "a.pt", env=cleanrl_agent.make_env, policy=agent.actor_mean)
    env, policy = f"--env-fn {source}:make_env", f"--policy {source}:policy"
    assert "--policy" in cli("verify a.pt", 1).err
    cli(f"verify a.pt {env} {policy} --strict")
    assert "different_dynamics" in cli(f'verify a.pt {env} --env-kwargs {{"g":9}} {policy}', 3).out
    assert "different_actions" in cli(f"verify a.pt {env} {policy}_with_relu", 3).out
    expected = torchnorm.evaluate(agent.actor_mean, cleanrl_agent.make_env, 1).returns
    assert (
        json.loads(cli(f"eval a.pt {env} {policy} --episodes 1 --json").out)["returns"] == expected
    )

    assert "Nothing was exported" in cli(f"export a.pt a.jit {policy}_with_relu", 1).err
    cli(f"export a.pt a.jit {policy}")
    extra = {"torchnorm.json": ""}
    exported = torch.jit.load("a.jit", _extra_files=extra)
    probe = torch.load("a.pt", weights_only=True)["probe"]
    (observations,) = probe["trace"]["observations"]
    torch.testing.assert_close(exported(observations), probe["policy_actions"])
    carried = json.loads(extra["torchnorm.json"])["check"]
    assert carried["inputs"] == [observations.tolist()]


def test_inspect_opens_a_scripts_state_dict_and_plots_it(cli):
    norm = torchnorm.ObsNorm(2)
    norm.update(torch.tensor([[1.0, 5.0], [3.0, 5.0]]))
    torch.save(
        {"step": 3, "model": torch.nn.ModuleDict({"$a^": norm, "b": norm}).state_dict()}, "a.pt"
    )
    found = json.loads(cli("inspect a.pt --json --plot a.png").out)["normalizers"]
    assert [(name, n["mean"], n["std"]) for name, n in found.items()] == [
        ("model.$a^", [2, 5], [1, 0])
    ]
    assert Image.open("a.png").size == (1000, 260)
    torch.save(torch.nn.Linear(1, 1).state_dict(), "b.pt")
    assert "No running means" in cli("inspect b.pt").out


def test_inspect_shows_how_the_system_differs(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("platform.python_version", lambda: "2.7")
        torchnorm.save(short_run("ppo", "CartPole-v1"), "a.pt")
    assert "differs from this machine in: python 2.7 (here 3." in cli("inspect a.pt").out


def test_every_command_has_help(cli):
    commands = [line[2:13].strip() for line in cli("--help").out.splitlines()[2:]]
    assert len(commands) == len(COMMANDS)
    for command in commands:
        assert f"usage: torchnorm {command}" in cli(f"{command} --help").out


@pytest.mark.parametrize("command", ["train sac", "resume", "import", "remap"])
def test_the_help_shows_plain_types(command, cli):
    printed = cli(f"{command} --help").out
    assert "--out PATH" in printed and "{None" not in printed and "[STR [" not in printed


def test_a_file_in_the_home_folder_is_not_overwritten(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "agent.pt").write_text("mine")
    assert "exists" in cli("remap old.pt --out=~/agent.pt", 1).err
