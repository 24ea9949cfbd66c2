"""Names, from managers as Isaac Lab has them. `test_real_simulators.py` has mjlab's own."""

import json
from types import SimpleNamespace

import onnx
import pytest
import torch

import torchnorm
from tests.support.managed import (
    NAMES,
    Managed,
    term,
)
from tests.support.runs import short_run
from torchnorm.agents import PPOAgent
from torchnorm.cli import main
from torchnorm.training import resume


def new_agent():
    agent = PPOAgent(Managed.single_observation_space, Managed.single_action_space)
    agent.obs_norm.update({"policy": torch.randn(50, 8)})
    return agent


def test_joints_histories_and_last_actions_are_named():
    assert torchnorm.names_of(Managed()) == NAMES
    assert torchnorm.names_of(SimpleNamespace(observation_manager=1, action_manager=1)) is None


def test_names_go_through_training_resuming_inspecting_and_exporting(tmp_path, capsys):
    short_run("ppo", env_fn=Managed, out=tmp_path / "run.pt").learn(8)
    with pytest.warns(UserWarning, match="not exact"):
        assert resume(tmp_path / "run.pt", env_fn=Managed).agent.names == NAMES
    main(["export", str(tmp_path / "run.pt"), str(tmp_path / "a.onnx")])
    assert json.loads(onnx.load(tmp_path / "a.onnx").metadata_props[0].value)["names"] == NAMES
    for name in ("run.pt", "a.onnx"):
        main(["inspect", str(tmp_path / name)])
        assert "3 joint_pos/hip, 4 joint_pos/knee" in capsys.readouterr().out


@pytest.mark.parametrize("is_agent", [True, False])
def test_another_order_is_found_without_a_step(is_agent, tmp_path):
    module = (
        new_agent()
        if is_agent
        else torch.nn.Sequential(torchnorm.ConcatObs({"policy": 8}), torch.nn.Linear(8, 2))
    )
    torchnorm.save(module, tmp_path / "a.pt", env=Managed)
    other = Managed(("knee", "hip"))
    other.step = None
    found = torchnorm.verify(tmp_path / "a.pt", other, into=module).findings
    assert [(f.cause, f.features, f.sources) for f in found] == [
        ("permuted", (1, 2, 3, 4, 6, 7), (2, 1, 4, 3, 7, 6)),
        ("different_spaces", (5,), ()),
        ("permuted_actions", (0, 1), (1, 0)),
    ]
    assert "joint_pos/knee is at 3 and was at 4" in found[0].message


def test_another_order_is_not_trained_on_saved_or_evaluated_in_silence(tmp_path):
    agent, other = new_agent(), Managed(("knee", "hip"))
    agent.names = NAMES
    with pytest.raises(ValueError, match=r"place 1 of its observation.*remap"):
        torchnorm.training.PPO(env_fn=lambda: other, agent=agent)
    with pytest.raises(ValueError, match="place 1"):
        torchnorm.save(agent, tmp_path / "a.pt", env=other)
    with pytest.warns(UserWarning, match="place 1"):
        torchnorm.evaluate(agent, other, 1)


@pytest.mark.parametrize(
    "names,message",
    [
        (["a"], "must be a dict"),
        ({"actions": ["a"]}, "1 names for 2 values"),
        ({"actions": ["a", "a"]}, "'a' more than once"),
        ({"actions": "ab"}, "list of texts"),
        ({"actions": [1, 2]}, "list of texts"),
        ({"observations": {"actor": ["a"]}}, "keys"),
    ],
)
def test_names_that_do_not_fit_are_refused(names, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        torchnorm.save(new_agent(), tmp_path / "a.pt", names=names)
    assert not list(tmp_path.iterdir())


def test_a_name_stays_text_in_a_terminal(tmp_path, capsys):
    torchnorm.save(new_agent(), tmp_path / "a.pt", names={"actions": ["\x1b[2J", "b"]})
    main(["inspect", str(tmp_path / "a.pt")])
    assert r"0 \x1b[2J, 1 b" in capsys.readouterr().out


@pytest.mark.parametrize("length,ages", [(2, "-1 -1 0 0"), (None, "-1 0 -1 0")])
def test_a_groups_history_may_lie_frame_by_frame(length, ages):
    manager = (env := Managed()).observation_manager
    terms = {"a": term(len, 2), "b": term(len, 2)}
    manager.cfg.policy = SimpleNamespace(**terms, history_order="time", history_length=length)
    manager.active_terms["policy"], manager.group_obs_term_dim["policy"] = ["a", "b"], [(2,)] * 2
    names = torchnorm.names_of(env)["observations"]["policy"]
    assert ["-1" if "[" in name else "0" for name in names] == ages.split()
    assert names[0] == "a[-1]/0" and names[-1] == "b/0"


def test_a_pose_is_not_named_after_the_joints_that_reach_it():
    (env := Managed()).action_manager.get_term("motors").cfg.body_name = "hand"
    assert torchnorm.names_of(env)["actions"] == ["motors/0", "motors/1"]
