"""TorchScript and the legacy ONNX exporter, which record the plain-torch path."""

import io

import pytest
import torch
from torch import nn

from tests.support.truth import assert_close
from torchnorm import ObsNorm, RewardNorm

pytestmark = pytest.mark.filterwarnings("ignore")


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.obs_norm, self.reward_norm = ObsNorm(3, zero_nan=True), RewardNorm(return_bound=0.5)
        self.obs_norm.update(torch.randn(40, 3) + 1e4)
        self.reward_norm.update(torch.randn(8) + 5, False)

    def forward(self, x):
        return self.obs_norm(x) + self.reward_norm(x - 1e4)


def probe():
    x = torch.randn(6, 3) + 1e4
    x[0, 0] = 2e4
    return x


def reloaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def test_a_module_with_both_normalizers_scripts():
    module, x = Both(), probe()
    assert_close(reloaded(torch.jit.script(module))(x), module(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_script_cast_to_16_bits_gives_no_nan_and_says_what_it_lost(dtype):
    norm, x = ObsNorm(2), torch.tensor([[2.5, -1], [2.5, 1]])
    norm.update(x)
    script, trace = reloaded(torch.jit.script(norm)), reloaded(torch.jit.trace(norm, x))
    with pytest.warns(UserWarning, match="cast to 16 bits"):
        assert script.to(dtype)(x.to(dtype)).tolist() == [[0, -1], [0, 1]]
    assert trace.to(dtype)(x.to(dtype)).tolist() == [[0, -1], [0, 1]]


def image_norm():
    norm = ObsNorm((6, 3), channel_dim=0, clip=None)
    norm.update(torch.randn(9, 6, 3) + 1e4)
    return norm


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("build", [Both, lambda: Both().obs_norm, image_norm])
def test_the_legacy_onnx_exporter_gets_no_float64(build, opset):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    module, file, x = build(), io.BytesIO(), probe()[None]
    legacy = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(module, (x,), file, opset_version=opset, **axes, **legacy)
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(file.getvalue())).graph
    types = [value.type.tensor_type.elem_type for value in graph.value_info]
    assert onnx.TensorProto.DOUBLE not in [*types, *(t.data_type for t in graph.initializer)]
    x = torch.stack([probe(), probe()])
    x[1, 1, 1] = torch.nan
    session = runtime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])
    assert_close(session.run(None, {"x": x.numpy()})[0], module(x))
