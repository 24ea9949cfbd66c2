import io
import json
import os
import re
import sys
import zipfile

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import torchnorm
from tests.support.envs import Camera
from tests.support.processes import ROOT, python
from tests.support.runs import lively_agent, observations
from tests.support.truth import assert_close
from torchnorm import ObsNorm
from torchnorm.agents import PPOAgent, TD3Agent, TQCAgent

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

RUN_ONNX = """
import pathlib, sys, numpy as np, onnxruntime
for path in pathlib.Path(sys.argv[1]).glob("*.onnx"):
    inputs = dict(np.load(path.with_suffix(".npz")))
    np.save(path.with_suffix(".npy"), onnxruntime.InferenceSession(path).run(["action"], inputs)[0])
assert "torch" not in sys.modules
"""
RUN_PT2 = """
import pathlib, sys, numpy as np, torch
for path in pathlib.Path(sys.argv[1]).glob("*.pt2"):
    arrays = dict(np.load(path.with_suffix(".npz")))
    is_by_order = path.suffix == '.pt2' and torch.__version__ < '2.11'
    keys = sorted(arrays, reverse=not is_by_order)
    inputs = {key: torch.from_numpy(arrays[key]) for key in keys}
    np.save(path.with_suffix(".npy"), torch.export.load(path).module()(inputs.get("obs", inputs)))
assert "torchnorm" not in sys.modules
"""
RUN_TORCHSCRIPT = RUN_PT2.replace("*.pt2", "*.pt").replace(
    "export.load(path).module()",
    "jit._serialization.load(path)",  # also on torch 2.16
)
FORMATS = ".onnx", ".pt2", ".pt"


class Exported:
    """A file of any format, opened as docs/deployment.md says. It takes flat inputs."""

    def __init__(self, path):
        extra = {"torchnorm.json": ""}
        if path.suffix == ".onnx":
            self.session = onnxruntime.InferenceSession(path)
            extra = self.session.get_modelmeta().custom_metadata_map
        elif path.suffix == ".pt2":
            self.module = torch.export.load(path, extra_files=extra).module()
        else:
            self.module = torch.jit.load(path, _extra_files=extra)
        self.description = json.loads(extra["torchnorm.json"])

    def __call__(self, *inputs):
        if hasattr(self, "module"):
            outputs = self.module(*inputs)
            return list(outputs) if isinstance(outputs, tuple) else [outputs]
        names = [entry.name for entry in self.session.get_inputs()]
        feed = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
        return [torch.from_numpy(y) for y in self.session.run(None, feed)]


def exported(module, path, *space, **options):
    torchnorm.export(module, path, *space, **options)
    return Exported(path)


def contents(path):
    """All bytes, unpacked."""

    def unpacked(content):
        if not content.startswith(b"PK"):
            return content
        archive = zipfile.ZipFile(io.BytesIO(content))
        return b"".join(name.encode() + unpacked(archive.read(name)) for name in archive.namelist())

    return unpacked(path.read_bytes())


class FarFromZero(gym.ObservationWrapper):
    def __init__(self, env_id):
        super().__init__(gym.make(env_id))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.observation_space.shape)

    def observation(self, obs):
        return obs + np.float32(1e4)


@pytest.mark.parametrize(
    "suffix,code", [(".onnx", RUN_ONNX), (".pt2", RUN_PT2), (".pt", RUN_TORCHSCRIPT)], ids=FORMATS
)
def test_a_process_without_torchnorm_reproduces_the_actions(suffix, code, tmp_path):
    cases = {
        "ppo": ("ppo", FarFromZero("Pendulum-v1")),
        "discrete": ("ppo", FarFromZero("CartPole-v1")),
        "sac": ("sac", FarFromZero("Pendulum-v1")),
        "dict": ("ppo", Camera()),
    }
    expected = {}
    for name, (kind, env) in cases.items():
        agent, obs = lively_agent(kind, env), observations(env, 9)
        torchnorm.export(agent, tmp_path / f"{name}{suffix}")
        inputs = (
            {**obs, "image": obs["image"].astype(np.float32)} if name == "dict" else {"obs": obs}
        )
        np.savez(tmp_path / name, **inputs)
        expected[name] = agent.act(obs)
        assert expected[name].std() > 0.05
    python("-c", code, tmp_path)
    for name, actions in expected.items():
        assert_close(np.load(tmp_path / f"{name}.npy"), actions)
        content = contents(tmp_path / f"{name}{suffix}")
        assert not re.search(rb'File "|site-packages|\.py\(|\.py:|critic[\w.]*weight', content)
        assert os.fsencode(ROOT) not in content
    for path in tmp_path.glob("*.onnx"):
        assert f"_type: {onnx.TensorProto.DOUBLE}\n" not in str(onnx.load(path).graph)


def test_a_users_own_module_exports(tmp_path):
    net, x = torch.nn.Sequential(ObsNorm(3), torch.nn.Linear(3, 2)), torch.randn(9, 3) + 1e4
    net[0].update(x)
    torchnorm.export(net, tmp_path / "net.onnx", observation_space=3)
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    assert_close(session.run(None, {"obs": x.numpy()})[0], net(x))


def test_keys_may_be_named_like_operations_and_forward_may_observe(tmp_path):
    class Policy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = ObsNorm({"sub": 1, "mul": 1})

        def forward(self, obs):
            obs = self.norm.observe(obs)
            return obs["sub"] - obs["mul"]

    policy, x = Policy(), {"sub": torch.randn(9, 1), "mul": torch.randn(9, 1)}
    expected = policy(x)
    torchnorm.export(policy, tmp_path / "net.onnx", observation_space={"sub": 1, "mul": 1})
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    assert_close(session.run(None, {key: value.numpy() for key, value in x.items()})[0], expected)


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.norm, self.cell, self.head = ObsNorm(5), cell(5, 16), nn.Linear(16, 2)
        self.norm.update(torch.randn(99, 5) * 3 + 100)

    def forward(self, inputs):
        x, state = self.norm(inputs["obs"]), inputs["hidden"]
        if isinstance(self.cell, nn.GRU):
            state = self.cell(x[None], state[None])[1][0]
        else:
            state = self.cell(x, state)
        return self.head(state), state


@pytest.mark.parametrize("cell,batch_size", [(nn.GRUCell, 1), (nn.GRU, None)])
@pytest.mark.parametrize("suffix,opset", [*((suffix, None) for suffix in FORMATS), (".onnx", 11)])
def test_a_gru_policy_matches_for_100_steps(suffix, opset, cell, batch_size, tmp_path):
    policy, rows = Recurrent(cell), batch_size or 3
    file = exported(
        policy,
        tmp_path / f"gru{suffix}",
        {"obs": 5, "hidden": 16},
        input_names={"obs": "obs", "hidden": "h_in"},
        output_names=["actions", "h_out"],
        flat_inputs=True,
        batch_size=batch_size,
        opset=opset,
    )
    own_state = files_state = torch.zeros(rows, 16)
    for obs in torch.randn(100, rows, 5) * 3 + 100:
        action, own_state = policy({"obs": obs, "hidden": own_state})
        files_action, files_state = file(obs, files_state)
        assert_close(files_action, action, 1e-5)
        assert_close(files_state, own_state, 1e-5)
    assert file.description["inputs"][1] == {"name": "h_in", "shape": [16], "dtype": "float32"}
    if suffix == ".onnx":
        ends = [(e.name, e.shape) for e in file.session.get_inputs() + file.session.get_outputs()]
        assert [name for name, _ in ends] == ["obs", "h_in", "actions", "h_out"]
        assert all(shape[0] == 1 if batch_size else isinstance(shape[0], str) for _, shape in ends)
        assert opset in (None, onnx.load(tmp_path / "gru.onnx").opset_import[0].version)


@pytest.mark.parametrize("suffix,batch_size", [(".onnx", None), (".pt2", None), (".pt", 4)])
def test_real_observations_their_actions_and_metadata_go_along(suffix, batch_size, tmp_path):
    env = FarFromZero("Pendulum-v1")
    agent, obs = lively_agent("ppo", env), observations(env, 9)
    metadata = {"joints": ["hip", "knee"], "gains": np.array([1.5, 2]), "robot": "gö"}
    options = {"observations": obs, "metadata": metadata, "batch_size": batch_size}
    file = exported(agent, tmp_path / f"agent{suffix}", **options)
    check = file.description["check"]
    assert_close(check["inputs"][0], obs, 0)
    assert_close(check["outputs"][0], agent.act(obs))
    assert_close(file(torch.tensor(check["inputs"][0][:4]))[0], check["outputs"][0][:4])
    assert file.description["metadata"] == {**metadata, "gains": [1.5, 2]}
    if suffix == ".onnx":
        stored = file.session.get_modelmeta().custom_metadata_map
        assert (stored["robot"], stored["joints"]) == ("gö", '["hip", "knee"]')


@pytest.mark.parametrize(
    "suffix,kind,own",
    [(".onnx", PPOAgent, True), (".pt2", TD3Agent, False), (".pt", TQCAgent, False)],
)
def test_an_agent_exports_from_its_actors_keys_alone(suffix, kind, own, tmp_path):
    class Actor(nn.Linear):
        def forward(self, obs):
            return super().forward(obs["policy"])

    obs = {"policy": torch.randn(9, 3) + 1e4, "hidden_forces": torch.randn(9, 3) - 50}
    keys = {"actor_keys": ["policy"], "critic_keys": ["hidden_forces"]}
    spaces = {"policy": 3, "hidden_forces": 3}, gym.spaces.Box(-9, 9, (2,))
    agent = kind(*spaces, hidden_sizes=(8,), actor=Actor(3, 2) if own else None, **keys)
    agent.obs_norm.update(obs)
    file = exported(agent, tmp_path / f"agent{suffix}", observations=obs, flat_inputs=True)
    assert [entry["name"] for entry in file.description["inputs"]] == ["policy"]
    assert_close(file(obs["policy"])[0], agent.act(obs))


class Squashing(ObsNorm):
    def forward(self, x):
        return (super().forward(x) / self.clip).tanh()


class WithValue(PPOAgent):
    def forward(self, obs):
        return {"action": -super().forward(obs), "value": self.value(obs)}


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_subclasses_own_forward_and_hooks_are_kept(suffix, tmp_path):
    x = torch.randn(9, 3) * 4 + 50
    agent = WithValue(3, gym.spaces.Box(-9, 9, (2,)), hidden_sizes=(4,), normalize_value=True)
    agent.obs_norm = Squashing(3, clip=2)
    agent.obs_norm.register_forward_hook(lambda module, inputs, output: output + 1)
    agent.obs_norm.update(x)
    agent.value_norm.update(x)
    file = exported(agent, tmp_path / f"agent{suffix}")
    assert [entry["name"] for entry in file.description["outputs"]] == ["action", "value"]
    for actual, expected in zip(file(x), agent(x).values(), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_agent_says_that_it_is_exported_as_float32(dtype, tmp_path):
    agent = lively_agent("ppo", gym.make("Pendulum-v1")).to(dtype)
    with pytest.warns(UserWarning, match=f"{dtype}, but is exported as float32"):
        torchnorm.export(agent, tmp_path / "agent.pt2")
    assert agent.actor.layers[0].weight.dtype == dtype


@pytest.mark.parametrize(
    "name,options,complaint",
    [
        ("a.pt2", {"opset": 18}, "for .onnx files"),
        ("a.onnx", {"batch_size": 0}, "integer, 1 or more"),
        ("a.onnx", {"input_names": ["obs", "hidden"]}, r"dict from \['hidden', 'obs'\]"),
        ("a.onnx", {"input_names": {"h": "h_in"}}, r"renames \['h'\]"),
        ("a.onnx", {"output_names": "actions"}, "has 2 output"),
        ("a.onnx", {"output_names": ["actions", "hidden"]}, "the same name"),
        ("a.pt", {"metadata": {"robot": object()}}, "holds a object"),
        ("a.pt", {"observations": {"hidden": np.ones((2, 16)), "obs": np.ones((3, 5))}}, "of 2"),
        ("a.pt", {"observations": {"hidden": np.full((1, 16), np.nan)}}, "NaN"),
        ("a.pt", {"observations": {"hidden": np.ones((70_000, 16))}}, "Give fewer"),
    ],
)
def test_bad_options_are_refused_by_name(name, options, complaint, tmp_path):
    with pytest.raises(ValueError, match=complaint):
        torchnorm.export(
            Recurrent(nn.GRUCell), tmp_path / name, {"obs": 5, "hidden": 16}, **options
        )
    assert os.listdir(tmp_path) == []


def test_torchscript_replaces_its_own_kind_but_never_a_checkpoint(tmp_path):
    agent = lively_agent("ppo", gym.make("Pendulum-v1"))
    for _ in range(2):
        torchnorm.export(agent, tmp_path / "policy.pt")
    torchnorm.save(agent, tmp_path / "agent.pt")
    with pytest.raises(FileExistsError, match="not TorchScript"):
        torchnorm.export(agent, tmp_path / "agent.pt")
    assert isinstance(torchnorm.load(tmp_path / "agent.pt"), PPOAgent)


def test_masked_logits_leave_the_description_valid_json(tmp_path):
    class Masked(nn.Module):
        def forward(self, x):
            return x + torch.tensor([0, -torch.inf])

    torchnorm.export(Masked(), tmp_path / "policy.pt", 2, observations=torch.ones(1, 2))
    extra_files = {"torchnorm.json": ""}
    torch.jit.load(tmp_path / "policy.pt", _extra_files=extra_files)
    description = json.loads(extra_files["torchnorm.json"], parse_constant=pytest.fail)
    assert np.float32(description["check"]["outputs"][0]).tolist() == [[1, -np.inf]]


def test_a_branch_that_tracing_misses_is_caught(tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.abs().max() < 5 else -x

    with pytest.raises(RuntimeError, match="does not match the module: action is off"):
        torchnorm.export(Branching(), tmp_path / "policy.pt", 3)


def test_a_normalizer_without_data_warns(tmp_path):
    with pytest.warns(UserWarning, match="seen no data"):
        torchnorm.export(ObsNorm(3), tmp_path / "norm.pt2")


def test_failures_leave_no_file(tmp_path, monkeypatch):
    agent = lively_agent()
    with pytest.raises(ValueError, match=r"\.onnx or \.pt2"):
        torchnorm.export(agent, tmp_path / "agent.tflite")
    monkeypatch.setattr(
        sys.modules["torchnorm.exporting.baking"]._Baked,
        "normalize",
        lambda self, x: x + self.table.sum(),
    )
    with pytest.raises(RuntimeError, match="does not match the module"):
        torchnorm.export(agent, tmp_path / "agent.pt2")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match="pip install onnx"):
        torchnorm.export(agent, tmp_path / "agent.onnx")
    assert os.listdir(tmp_path) == []


def test_a_container_is_refused_with_advice_that_works(tmp_path):
    agent = nn.ModuleDict({"obs_norm": ObsNorm(3), "actor": nn.Linear(3, 1)})
    agent.obs_norm.update(torch.randn(9, 3) + 5)
    with pytest.raises(TypeError, match="has no forward"):
        torchnorm.export(agent, path := tmp_path / "a.jit", 3)
    with pytest.raises(ValueError, match=r"Give nn.Sequential\(normalizer, actor\)"):
        torchnorm.export(agent, path, 3, policy=agent.actor)
    torchnorm.export(policy := nn.Sequential(agent.obs_norm, agent.actor), path, 3)
    assert_close(torch.jit.load(path)(obs := torch.randn(2, 3) + 5), policy(obs))
