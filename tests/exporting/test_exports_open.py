"""Policies that are only ONNX or TorchScript: loaded, recorded, verified and exported again."""

import json
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import torchnorm
from tests.support.simulators import IsaacCounters
from tests.support.truth import assert_close, assert_same
from torchnorm import CheckpointError
from torchnorm.agents import PPOAgent

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
NAMES = {"observations": ["cos", "sin", "speed"], "actions": ["torque"]}
WEIGHT = np.float32([[0.5], [-1], [0.25]])


def write_onnx(path, inputs, outputs, nodes, **saving):
    """Writes a file as another exporter might. A port is a name with its shape."""
    ports = (
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
            for name, shape in side.items()
        ]
        for side in (inputs, outputs)
    )
    operations = [
        helper.make_node(op, reads, [result]) for op, *reads, result in map(str.split, nodes)
    ]
    graph = helper.make_graph(operations, "policy", *ports, [numpy_helper.from_array(WEIGHT, "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    onnx.save(model, path, **saving)
    return path


def summing(path, batch, state="h_in", next_state="h_out", **saving):
    """Its action is the sum of all outputs since the reset."""
    inputs, outputs = (
        {"obs": [batch, 3], state: [batch, 1]},
        {"y": [batch, 1], next_state: [batch, 1]},
    )
    nodes = ["MatMul obs w x", f"Add x {state} y", f"Identity y {next_state}"]
    return write_onnx(path, inputs, outputs, nodes, **saving)


@pytest.mark.parametrize("batch", [1, 4, "batch"])
@pytest.mark.parametrize("rows", [(), (1,), (6,), (2, 3)])
def test_a_file_for_any_batch_size_takes_every_batch_and_keeps_its_state(batch, rows, tmp_path):
    policy, steps = torchnorm.load(summing(tmp_path / "a.onnx", batch)), torch.randn(4, *rows, 3)
    assert_close([policy.act(obs) for obs in steps], (steps.numpy() @ WEIGHT).cumsum(0))
    with pytest.raises(ValueError, match="another batch size"):
        policy.act(torch.randn(7, 3))
    policy.reset()
    assert_close(
        pickle.loads(pickle.dumps(policy)).act(steps[0]), policy.act(steps[0].double().numpy())
    )


def test_a_file_without_a_batch_dimension_or_with_its_weights_beside_it(tmp_path):
    apart = {"save_as_external_data": True, "size_threshold": 0, "location": "a.onnx.data"}
    path = write_onnx(tmp_path / "a.onnx", {"x": [3]}, {"y": [1]}, ["MatMul x w y"], **apart)
    torchnorm.save(torchnorm.load(path), tmp_path / "a.pt")
    (tmp_path / "a.onnx.data").unlink()
    obs = np.ones((5, 3))
    assert_close(torchnorm.load(tmp_path / "a.pt").act(obs), obs @ WEIGHT)
    with pytest.raises(CheckpointError, match="second file, which must be beside it"):
        torchnorm.load(path)


def test_weights_in_a_second_file_count_towards_the_limit(tmp_path, monkeypatch):
    path = write_onnx(tmp_path / "a.onnx", {"x": [3]}, {"y": [1]}, ["MatMul x w y"])
    model = onnx.load(path)
    model.graph.initializer.append(numpy_helper.from_array(np.zeros(10_000, np.float32), "large"))
    onnx.save(model, path, save_as_external_data=True)
    monkeypatch.setattr("torchnorm.files.exports.MAX_TENSOR_BYTES", 41_000)
    assert_close(torchnorm.load(path).act(np.ones(3)), WEIGHT.sum(0))
    monkeypatch.setattr("torchnorm.files.exports.MAX_TENSOR_BYTES", 40_000)
    with pytest.raises(CheckpointError, match="past the limit"):
        torchnorm.load(path)


@pytest.mark.parametrize(
    "names,message",
    [
        (("hidden", "hidden_next"), "which of its outputs .* is the action"),
        (("h_in", "actions"), "whether 'h_in'"),
        (("hidden", "action"), "whether 'hidden', among its inputs"),
    ],
)
def test_inputs_that_cannot_be_told_apart_are_refused_by_name(names, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        torchnorm.load(summing(tmp_path / "a.onnx", 1, *names))


def test_a_wrong_observation_and_sampling_are_refused(tmp_path):
    policy = torchnorm.load(summing(tmp_path / "a.onnx", 1))
    with pytest.raises(ValueError, match=r"'obs' needs .* \(3,\), got \(1, 4\)"):
        torchnorm.evaluate(policy, gym.make_vec("CartPole-v1", 1, "sync"), 1)
    with pytest.raises(ValueError, match="cannot sample"):
        policy.act(np.ones(3), deterministic=False)


def test_our_export_of_a_dict_with_discrete_parts_opens_again(tmp_path):
    spaces = gym.spaces
    space = spaces.Dict(a=spaces.Box(-9, 9, (2,)), b=spaces.Dict(c=spaces.Discrete(3)))
    agent, obs = PPOAgent(space, spaces.Discrete(4), normalize_obs=False), space.sample()
    torchnorm.export(agent, tmp_path / "a.onnx")
    assert_same(torchnorm.load(tmp_path / "a.onnx").act(obs), agent.act(obs))


def test_an_onnx_file_is_recorded_verified_and_written_again_with_what_was_learned(cli):
    summing("a.onnx", 1)
    with open("names.json", "w", encoding="utf-8-sig") as file:
        json.dump(NAMES, file)
    cli("record a.onnx --env-id Pendulum-v1 --names names.json --steps 3e2 --out a.pt")
    cli("verify a.pt --strict")
    assert "ONNX policy" in cli("inspect a.pt").out
    assert "mean return" in cli("eval a.pt --episodes 1").out
    cli("export a.pt b.onnx")
    torchnorm.export(torchnorm.load("b.onnx"), "c.onnx", metadata={"gain": 2})
    metadata = onnxruntime.InferenceSession("c.onnx").get_modelmeta().custom_metadata_map
    description = json.loads(metadata["torchnorm.json"])
    assert (description["names"], metadata["gain"]) == (NAMES, "2")
    assert 290 < description["step_model"]["count"] <= 300
    assert "cannot become .pt2" in cli("export a.pt a.pt2", 1).err
    assert "keeps its inputs" in cli("export a.pt d.onnx --like isaaclab", 1).err


def test_torchscript_runs_only_when_the_user_says_so(cli):
    torch.jit.script(nn.Linear(3, 1)).save("a.jit")
    assert "--run-code" in cli("record a.jit --env-id Pendulum-v1 --out a.pt", 1).err
    cli("record a.jit --env-id Pendulum-v1 --out a.pt --run-code --steps 300")
    for path in "a.jit", "a.pt":
        with pytest.raises(CheckpointError, match="TorchScript, which is code"):
            torchnorm.load(path)
    assert "--run-code" in cli("verify a.pt", 1).err
    cli("verify a.pt --strict --run-code")
    assert torchnorm.verify("a.pt", into=torch.jit.load("a.jit")).ok
    assert b"debug_pkl" not in Path("a.pt").read_bytes()  # which holds the user's paths


def test_diagnose_says_what_an_export_without_a_step_model_can_show(cli):
    layer, obs = nn.Linear(3, 1).requires_grad_(False), torch.randn(50, 3)
    np.savez("log.npz", observations=obs, actions=layer(obs))
    for suffix in "onnx", "pt2", "jit":
        torchnorm.export(layer, f"a.{suffix}", 3)
    assert "gives the log's actions on 50 rows" in cli("diagnose a.onnx log.npz").out
    for suffix in "pt2", "jit":
        assert "`torchnorm record` fits one" in cli(f"diagnose a.{suffix} log.npz", 1).err


def test_diagnose_runs_torchscript_only_when_the_user_says_so(cli):
    layer, obs = nn.Linear(3, 1).requires_grad_(False), torch.randn(50, 3)
    np.savez("log.npz", observations=obs, actions=-layer(obs))
    torchnorm.save(torch.jit.script(layer), "b.pt", env="Pendulum-v1", step_model=300)
    cli("export b.pt b.jit --run-code")
    cli("export b.jit c.jit --run-code")
    assert "Not checked: the policy's actions" in cli("diagnose c.jit log.npz", 4).out
    assert "gives other actions" in cli("diagnose c.jit log.npz --run-code", 3).out


@pytest.mark.parametrize("suffix", [".onnx", ".jit"])
def test_an_export_with_one_input_gets_the_actors_group(suffix, tmp_path):
    size = IsaacCounters().single_observation_space["policy"].shape[0]
    torchnorm.export(nn.Linear(size, 1), path := tmp_path / f"a{suffix}", size, like="isaaclab")
    policy = torchnorm.load(path) if suffix == ".onnx" else torch.jit.load(path)
    torchnorm.save(policy, tmp_path / "a.pt", env=IsaacCounters, step_model=False)
    report = torchnorm.verify(
        tmp_path / "a.pt", IsaacCounters, into=None if suffix == ".onnx" else policy
    )
    assert report.ok and "recorded actions" in report.passed[0]


def test_flags_for_a_checkpoint_are_refused_for_other_files(cli):
    torchnorm.save(PPOAgent(3, 1), "a.pt")
    summing("b.onnx", 1)
    for file in "a.pt", "b.onnx":
        assert (
            "takes activation=" in cli(f"eval {file} --env-id Pendulum-v1 --activation elu", 1).err
        )


@pytest.mark.parametrize("shape", [[1, 2, 1], [2, 1, 1], [4, 2, 1], [2, 4, 1], [2, 2, 1]])
def test_the_batch_of_a_state_is_found_by_its_size(shape, tmp_path):
    batch = 2 if shape[:2] == [2, 2] else max(set(shape[:2]) - {2})
    ports = {"obs": [batch, 3], "h_in": shape}, {"actions": [batch, 1], "h_out": shape}
    path = write_onnx(tmp_path / "a.onnx", *ports, ["MatMul obs w actions", "Exp h_in h_out"])
    if batch == 2:
        with pytest.raises(CheckpointError, match="which dimension of its state 'h_in'"):
            torchnorm.load(path)
    else:
        state = np.arange(6, dtype=np.float32).reshape(3, 2)
        assert_close(torchnorm.load(path).step(np.ones((3, 3)), state)[1], np.exp(state), 1e-4)


def test_torchscript_is_written_again_in_eval_mode_and_with_its_metadata(cli):
    layers = nn.Sequential(nn.Linear(3, 32), nn.Dropout(0.5), nn.Linear(32, 1))
    torchnorm.export(torch.jit.script(layers), "a.pt", metadata={"gains": [20]})
    cli("export a.pt b.pt --run-code")
    loaded = torch.jit.load("b.pt", _extra_files=(extra := {"torchnorm.json": ""}))
    assert loaded(torch.ones(1, 3)).equal(layers.eval()(torch.ones(1, 3)))
    assert b'"gains": [20]' in extra["torchnorm.json"]
