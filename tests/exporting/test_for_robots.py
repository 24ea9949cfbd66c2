"""What a robot's runtime and its owner need of an exported file."""

import json
import math

import onnx
import pytest
import torch
from torch import nn

import torchnorm
from tests.support.runs import lively_agent
from torchnorm.agents import PPOAgent
from torchnorm.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def small_agent(**options):
    agent = PPOAgent(3, 2, activation="elu", **options)
    if agent.obs_norm is not None:
        agent.obs_norm.update(torch.randn(50, 3) + 50)
    return agent


@pytest.mark.parametrize("make", [small_agent, lively_agent])
def test_the_default_file_has_versions_that_onnxruntime_1_16_takes(make, tmp_path):
    torchnorm.export(make(), tmp_path / "a.onnx")
    onnx.checker.check_model(model := onnx.load(tmp_path / "a.onnx"), full_check=True)
    assert model.ir_version <= 8
    smallest = (
        14 if torch.__version__ >= "2.6" else 16
    )  # the older exporter needs one newer operator
    assert model.opset_import[0].version <= (smallest if make is small_agent else 18)


def test_mjlabs_metadata_is_taken_as_it_comes_and_can_be_separated_by_commas(tmp_path):
    metadata = {"joints": ["a", "b"], "clip": [[-math.inf, math.inf], [0, 0.12345]], "flat": [True]}
    torchnorm.export(small_agent(), tmp_path / "a.onnx", metadata=metadata, comma_separated=True)
    found = {entry.key: entry.value for entry in onnx.load(tmp_path / "a.onnx").metadata_props}
    assert [found[key] for key in metadata] == ["a,b", "-inf;inf,0;0.12345", "1"]
    with pytest.raises(ValueError, match=r"metadata\['joints'\].*'a,b'"):
        torchnorm.export(
            small_agent(), "a.onnx", metadata={"joints": ["a,b"]}, comma_separated=True
        )


@pytest.mark.parametrize("suffix", ["onnx", "pt2", "pt"])
def test_torchs_default_device_need_not_be_the_cpu(suffix, tmp_path):
    agent = small_agent()
    with torch.device("meta"):
        torchnorm.export(agent, tmp_path / f"a.{suffix}")
    assert (tmp_path / f"a.{suffix}").stat().st_size > 10_000


def answer_for(path, capsys):
    capsys.readouterr()
    main(["inspect", str(path), "--json"])
    return json.loads(capsys.readouterr().out)["normalizer_inside"].partition(":")[0]


@pytest.mark.parametrize("suffix", ["onnx", "pt2", "pt"])
def test_inspect_says_whether_our_export_normalizes(suffix, tmp_path, capsys):
    torchnorm.export(small_agent(), path := tmp_path / f"a.{suffix}")
    assert answer_for(path, capsys) == "yes"
    torchnorm.export(small_agent(normalize_obs=False), path)
    assert answer_for(path, capsys) == "no"
    with pytest.warns(UserWarning, match="no data"):
        torchnorm.export(PPOAgent(3, 2), path)
    assert answer_for(path, capsys) == "no"


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.rand(3))

    def forward(self, x):
        return (x * self.gain).sin()


def write_onnx(module, x, path):
    legacy = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    torch.onnx.export(module, (x,), str(path), **legacy)


WRITERS = {
    "onnx": write_onnx,
    "pt2": lambda module, x, path: torch.export.save(torch.export.export(module, (x,)), path),
    "pt": lambda module, x, path: torch.jit.script(module).save(str(path)),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_inspect_says_whether_anothers_export_normalizes(suffix, tmp_path, capsys):
    norm = pytest.importorskip("rsl_rl.modules").EmpiricalNormalization(3)
    path, x = tmp_path / f"a.{suffix}", torch.randn(9, 3) + 50

    def answer(first):
        WRITERS[suffix](nn.Sequential(first, nn.Linear(3, 2)).eval(), x, path)
        return answer_for(path, capsys)

    assert answer(norm) == "no"
    norm.train().update(x)
    assert [answer(first) for first in (nn.Identity(), Unusual())] == ["no", "cannot tell"]
    assert answer(norm) == "yes"
    if suffix == "pt":
        from torchnorm.importers import from_state_dict

        assert torch.allclose(from_state_dict(path)(x), norm(x), atol=1e-5)
