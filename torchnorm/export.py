"""Writes ONNX and `torch.export` files that take raw observations and need no torchnorm."""

import copy
import importlib
import io
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm import files
from torchnorm.agents._base import Agent
from torchnorm.agents._compiled import uncompiled
from torchnorm.kernels import torch_backend
from torchnorm.nested import with_entries
from torchnorm.normalizer import normalizers_in
from torchnorm.obs import ObsNorm
from torchnorm.spaces import Spec, assemble, to_spec

TOLERANCE = 1e-4  # absolute and relative; float32 networks round differently in each runtime

Runner = Callable[[list[Tensor]], Any]


def export(module: nn.Module, path: files.FilePath, observation_space: Any = None) -> None:
    """Write `.onnx` or `.pt2`, with a dynamic batch and no float64, after checking its output.

    Box inputs are float32 and discrete ones int64. In ONNX the input is `obs`, or each dict key
    (nested ones joined by `/`), and the output is `action`. A `.pt2` takes the dict itself.

    Args:
        module: An agent, an `ObsNorm`, or a module of yours that holds one and returns a tensor.
        observation_space: The space or shape of the input, if `module` is your own.
    """
    writers = {".onnx": _to_onnx, ".pt2": _to_pt2}
    if (suffix := Path(path).suffix.lower()) not in writers:
        raise ValueError(f"Cannot export to {Path(path).name!r}. Use the suffix .onnx or .pt2.")
    module = uncompiled(module)
    spec = _input_spec(module, observation_space)
    reference = copy.deepcopy(module).cpu().float().eval().requires_grad_(False)
    observers = [norm for norm in normalizers_in(reference) if isinstance(norm, ObsNorm)]
    if any(norm.running_count.max() < 1 and not norm.running_mean.any() for norm in observers):
        warnings.warn(
            "The ObsNorm has seen no data, so the export will not normalize.", stacklevel=2
        )
    probes = _probes(spec, observers)
    content, run = writers[suffix](_baked(copy.deepcopy(reference)), spec, probes)
    for rows in (slice(1), slice(None)):
        inputs = [probe[rows] for probe in probes]
        _compare(np.asarray(run(inputs)), reference(assemble(spec, iter(inputs))).numpy())
    with files.replacing(path) as file:
        file.write(content)


def _input_spec(module: nn.Module, observation_space: Any) -> Spec:
    if observation_space is not None:
        return to_spec(observation_space)
    if isinstance(module, Agent):
        return module._obs_spec
    if isinstance(module, ObsNorm) and not module.entry_keys():
        return to_spec(module.sample_layout().shape)
    raise TypeError(f"To export a {type(module).__name__}, give its observation_space.")


class _Baked(nn.Module):
    """An `ObsNorm`'s present formula in float32. The mean is split in two, to keep its digits."""

    table: Tensor

    def __init__(self, norm: ObsNorm) -> None:
        super().__init__()
        self.keys = norm.entry_keys()
        self.entries = nn.ModuleList(_Baked(norm[key]) for key in self.keys)
        if self.keys:
            self.order = norm.key_order()
            return
        statistics = norm.running_mean, norm.running_var, norm.settings
        self.register_buffer("table", torch_backend.coefficients(*statistics, torch.float32))
        self.inner = norm.sample_layout().inner
        self.clip, self.zero_nan = norm.clip, norm.read_setting("zero_nan")

    def __getitem__(self, key: Any) -> nn.Module:
        return self.entries[self.keys.index(key)]

    def forward(self, x: Any) -> Any:
        if self.keys:
            return with_entries(x, {key: self[key](x[key]) for key in self.keys}, self.order)
        y = torch_backend.apply_coefficients(x.float(), self.table, self.inner)
        if self.clip is not None:
            y = y.clamp(-self.clip, self.clip)
        return torch.where(y.isnan(), 0.0, y) if self.zero_nan else y

    def observe(self, x: Any, mask: Any = None) -> Any:
        return self(x)


def _baked(module: nn.Module) -> nn.Module:
    if isinstance(module, ObsNorm):
        return _Baked(module)
    for name, child in module._modules.items():
        module._modules[name] = None if child is None else _baked(uncompiled(child))
    if isinstance(module, Agent):  # training's state has no place in a deployed file
        for name in ("reward_norm", "value_norm", "critic"):
            module._modules.pop(name, None)
    return module.eval()


def _probes(spec: Spec, norms: list[ObsNorm]) -> list[Tensor]:
    """Inputs around the statistics, since far from them everything clips and any export passes."""
    generator, probes = torch.Generator().manual_seed(0), []
    unused = list(norms)
    for _, leaf in spec.leaves():
        if leaf.kind != "Box":
            low, high = (torch.tensor(bound) for bound in leaf.bounds())
            draws = torch.rand(64, *leaf.shape, generator=generator)
            probes.append((low + draws * (high - low + 1)).floor().long())
            continue
        probe = torch.randn(64, *leaf.shape, generator=generator)
        probe[-4:] *= 8
        if norm := next(
            (norm for norm in unused if norm.sample_layout().shape == leaf.shape), None
        ):
            unused.remove(norm)
            probe = norm.inverse(probe)
        probes.append(probe)
    return probes


def _compare(actual: np.ndarray, expected: np.ndarray) -> None:
    if actual.shape == expected.shape:
        close = np.isclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE)
        ties = len(expected) // 64 if expected.dtype.kind == "i" else 0  # argmax of equal logits
        if (~close).sum() <= ties:
            return
        found = f"it is off by up to {np.abs(actual - expected).max():.3g}"
    else:
        found = f"its output has shape {actual.shape}, not {expected.shape}"
    raise RuntimeError(f"The export does not match the module: {found}. No file was written.")


class _FlatInputs(nn.Module):
    def __init__(self, module: nn.Module, spec: Spec) -> None:
        super().__init__()
        self.module, self.spec = module, spec

    def forward(self, inputs: list[Tensor]) -> Any:
        return self.module(assemble(self.spec, iter(inputs)))


def _to_pt2(module: nn.Module, spec: Spec, probes: list[Tensor]) -> tuple[bytes, Runner]:
    batch, buffer = torch.export.Dim("batch"), io.BytesIO()
    example = assemble(spec, (probe[:2].clone() for probe in probes))
    shapes = assemble(spec, ({0: batch} for _ in probes))
    torch.export.save(torch.export.export(module, (example,), dynamic_shapes=(shapes,)), buffer)
    loaded = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return buffer.getvalue(), lambda inputs: loaded(assemble(spec, iter(inputs))).detach()


def _to_onnx(module: nn.Module, spec: Spec, probes: list[Tensor]) -> tuple[bytes, Runner]:
    if torch.__version__ < "2.6":
        raise ImportError(f"ONNX export needs torch 2.6 or newer, found {torch.__version__}.")
    try:
        onnx, _, runtime = map(importlib.import_module, ("onnx", "onnxscript", "onnxruntime"))
    except ImportError as error:
        raise ImportError("ONNX export needs: pip install onnx onnxscript onnxruntime") from error
    names = ["/".join(map(str, path)) or "obs" for path, _ in spec.leaves()]
    if len(set(names)) < len(names):
        raise ValueError(f"Two keys would get the same ONNX input name: {names}.")
    output = "action"
    while output in names:
        output += "_out"
    batch, logger = torch.export.Dim("batch"), logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it lists the torchvision ops that it lacks
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's internal deprecations
            program: Any = torch.onnx.export(
                _FlatInputs(module, spec).eval(),
                ([probe[:2].clone() for probe in probes],),
                dynamo=True,
                dynamic_shapes=([{0: batch} for _ in probes],),
                input_names=names,
                output_names=[output],
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    for value in (value for node in program.model.graph for value in node.outputs):
        if value.name in names:  # a key such as "sub" is also the name of an operation's result
            value.name += "_result"
    model = program.model_proto
    types = [value.type.tensor_type.elem_type for value in model.graph.value_info]
    if onnx.TensorProto.DOUBLE in [
        *types,
        *(tensor.data_type for tensor in model.graph.initializer),
    ]:
        raise RuntimeError("The module computes in float64, which many ONNX runtimes lack.")
    content = model.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda inputs: session.run(
        None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
    )[0]
