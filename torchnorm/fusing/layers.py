"""What the kernel takes of torch's functions and layers, and what each adds to a chain."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from torchnorm.fusing.chain import CannotFuse, Chain
from torchnorm.kernels.program import Op
from torchnorm.normalizers.concat import ConcatObs
from torchnorm.normalizers.obs import ObsNorm

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _layer_norm(
    x: Chain, normalized_shape: Sequence[int], weight: object = None, bias: object = None,
    eps: float = 1e-5,
) -> Chain:  # fmt: skip
    x = x.expecting(tuple(normalized_shape)).then(Op.STANDARDIZE, eps)
    x = x if weight is None else x.combined(Op.MULTIPLY, weight)
    return x if bias is None else x.combined(Op.ADD, bias)


def _broadcast(op: Op, x: Chain, operand: object) -> Chain:
    """An operand of shape (1, n), as CleanRL's scales have, makes a batch of one observation."""
    result, reader = x.combined(op, operand), x.reader
    added = getattr(operand, "ndim", 0) - len(result.shape or ())
    reader.least_batch_dimensions = max(reader.least_batch_dimensions, added)
    return result


def _clamp(x: Chain, min: object = None, max: object = None) -> Chain:
    x = x if min is None else _broadcast(Op.AT_LEAST, x, min)
    return x if max is None else _broadcast(Op.AT_MOST, x, max)


def _celu(x: Chain, alpha: float = 1.0) -> Chain:
    if alpha <= 0:
        raise CannotFuse("its alpha is not positive")
    return x.then(Op.ELU, alpha, 1 / alpha)


def _require_last(x: Chain, dim: int | None) -> None:
    if dim not in (-1, 1) or len(x.shape or ()) != 1:
        raise CannotFuse("it must work on the last dimension of a vector. Give it dim=-1")
    x.reader.takes_one_batch_dimension |= dim == 1


def _argmax(x: Chain, dim: int | None = None, keepdim: bool = False) -> Chain:
    _require_last(x := x.with_known_shape(), dim)
    return x.argmax([x.width], [0]).reshaped((1,) if keepdim else ())


def _cat(tensors: Sequence[Chain], dim: int = 0) -> Chain:
    _require_last(joined := Chain.joined(tensors), dim)
    return joined


def _getitem(x: Chain, key: object) -> Chain:
    is_structured = x.groups[0].norm is not None or (x.space is not None and x.space.is_nested)
    if not (isinstance(key, str) or (is_structured and isinstance(key, int))):
        raise CannotFuse("it takes a part of a tensor")
    return x.entry(key)


def _flatten(x: Chain, start_dim: int = 0, end_dim: int = -1) -> Chain:
    if (start_dim, end_dim) != (1, -1):
        raise CannotFuse("it must flatten all but the batch dimension")
    x.reader.takes_one_batch_dimension = True
    return x.flattened()


def _unflatten(x: Chain, dim: int, sizes: Sequence[int]) -> Chain:
    _require_last(x := x.with_known_shape(), dim)
    known = abs(math.prod(sizes))
    shape = tuple(x.width // known if size == -1 and known else size for size in sizes)
    if math.prod(shape) != x.width or sum(size < 0 for size in sizes) > 1:
        raise CannotFuse(f"{x.width} values do not have the shape {tuple(sizes)}")
    return x.reshaped(shape)


def _reshape(x: Chain, *sizes: Any) -> Chain:
    batch, *sample = sizes[0] if isinstance(sizes[0], Sequence) else sizes
    if batch != -1 or -1 in sample:
        raise CannotFuse("it must get -1 for the batch, and then the whole shape of one sample")
    x.reader.takes_one_batch_dimension, x.reader.least_batch_dimensions = True, 1
    return _unflatten(x.flattened(), -1, sample)


def _to(x: Chain, dtype: object) -> Chain:
    if dtype is not torch.float32:
        raise CannotFuse("it may only cast to float32")
    return x.rounded()


def _dropout(x: Chain, p: float = 0.5, training: bool = True) -> Chain:
    if training and p:
        raise CannotFuse("it drops values in eval mode too")
    return x


def _commuting(op: Op, x: object, other: Any) -> Chain:
    return _broadcast(op, x, other) if isinstance(x, Chain) else _broadcast(op, other, x)


def _negated(x: Chain) -> Chain:
    return x.combined(Op.MULTIPLY, -1.0)


def _subtract(x: object, other: Any) -> Chain:
    if isinstance(x, Chain):
        return _broadcast(Op.SUBTRACT, x, other)
    return _broadcast(Op.ADD, _negated(other), x)


def _divide(x: object, other: object) -> Chain:
    if not isinstance(x, Chain):
        raise CannotFuse("it divides by what comes from the observation")
    return _broadcast(Op.DIVIDE, x, other)


# By torch's names, and with its arguments. They serve functions, tensors' methods and layers.
FUNCTIONS: dict[str, Callable[..., Chain]] = {
    "linear": Chain.linear,
    "layer_norm": _layer_norm,
    "tanh": lambda x: x.then(Op.TANH),
    "relu": lambda x: x.then(Op.RELU),
    "relu6": lambda x: _clamp(x, 0.0, 6.0),
    "leaky_relu": lambda x, negative_slope=0.01: x.then(Op.LEAKY_RELU, negative_slope),
    "elu": lambda x, alpha=1.0: x.then(Op.ELU, alpha, 1.0),
    "selu": lambda x: x.then(Op.ELU, SELU_ALPHA, 1.0).combined(Op.MULTIPLY, SELU_SCALE),
    "celu": _celu,
    "gelu": lambda x, approximate="none": x.then(
        Op.GELU if approximate == "none" else Op.GELU_TANH
    ),
    "silu": lambda x: x.then(Op.SILU),
    "mish": lambda x: x.then(Op.MISH),
    "sigmoid": lambda x: x.then(Op.SIGMOID),
    "softplus": lambda x, beta=1.0, threshold=20.0: x.then(Op.SOFTPLUS, beta, threshold),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: _clamp(x, min_val, max_val),
    "clamp": _clamp,
    "clip": _clamp,
    "add": functools.partial(_commuting, Op.ADD),
    "mul": functools.partial(_commuting, Op.MULTIPLY),
    "sub": _subtract,
    "div": _divide,
    "truediv": _divide,
    "neg": _negated,
    "argmax": _argmax,
    "getitem": _getitem,
    "cat": _cat,
    "flatten": _flatten,
    "unflatten": _unflatten,
    "view": _reshape,
    "reshape": _reshape,
    "inverse": Chain.denormalized,  # ObsNorm's
    "float": Chain.rounded,
    "to": _to,
    "dropout": _dropout,
    "detach": lambda x: x,
    "identity": lambda x: x,
}
ARITHMETIC = "add", "mul", "sub", "div", "truediv"  # which take the chain on either side

# Each of torch's layers as one of those, with the attributes that are its arguments.
LAYERS: dict[type[nn.Module], tuple[str, ...]] = {
    nn.Linear: ("linear", "weight", "bias"),
    nn.LayerNorm: ("layer_norm", "normalized_shape", "weight", "bias", "eps"),
    nn.Tanh: ("tanh",),
    nn.ReLU: ("relu",),
    nn.LeakyReLU: ("leaky_relu", "negative_slope"),
    nn.ELU: ("elu", "alpha"),
    nn.SELU: ("selu",),
    nn.CELU: ("celu", "alpha"),
    nn.GELU: ("gelu", "approximate"),
    nn.SiLU: ("silu",),
    nn.Mish: ("mish",),
    nn.Sigmoid: ("sigmoid",),
    nn.Softplus: ("softplus", "beta", "threshold"),
    nn.Hardtanh: ("hardtanh", "min_val", "max_val"),
    nn.ReLU6: ("hardtanh", "min_val", "max_val"),
    nn.Flatten: ("flatten", "start_dim", "end_dim"),
    nn.Unflatten: ("unflatten", "dim", "unflattened_size"),
    nn.Identity: ("identity",),
    nn.Dropout: ("identity",),  # as in eval mode
}


def through(module: nn.Module, chain: Chain) -> Chain:
    """Adds `module(chain)`. An agent and its parts say what they do in `_extend_chain`."""
    with chain.reader.calling(module):
        return _add_layer(module, chain)


def through_child(module: nn.Module, name: str, chain: Chain) -> Chain:
    """Adds the module's child of this name, unless that is None."""
    child = chain.reader.attribute(module, name)
    return chain if child is None else through(child, chain)


def _add_layer(module: Any, chain: Chain) -> Chain:
    kind, reader = type(module), chain.reader
    if kind in LAYERS:
        function, *attributes = LAYERS[kind]
        return FUNCTIONS[function](chain, *(reader.attribute(module, name) for name in attributes))
    if kind is nn.Sequential:
        for layer in reader.children(module):
            chain = through(layer, chain)
        return chain
    if kind is ObsNorm:
        return chain.normalized(module)
    if kind is ConcatObs:
        return _concatenated(module, chain)
    if kind.__module__.startswith("torchnorm.") and hasattr(kind, "_extend_chain"):
        extended: Chain = module._extend_chain(chain)
        return extended
    raise CannotFuse("the kernel has no such layer")


def _concatenated(concat: ConcatObs, chain: Chain) -> Chain:
    parts = []
    for path, shape, _, ranges in chain.reader.attribute(concat, "_parts"):
        if ranges:
            raise CannotFuse("it has a discrete entry")
        parts.append(chain.pick(path).expecting(shape).flattened().rounded())
    return Chain.joined(parts)
