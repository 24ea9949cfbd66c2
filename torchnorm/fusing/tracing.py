"""Finds the layers of a user's module with `torch.fx`."""

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from torchnorm._compat.torch_internals import uncompiled
from torchnorm.fusing.chain import CannotFuse, Chain, Reader
from torchnorm.fusing.layers import ARITHMETIC, FUNCTIONS, through
from torchnorm.fusing.proxies import TensorProxy, proxies_taken_for_tensors
from torchnorm.normalizers.base import in_eval_mode
from torchnorm.normalizers.inputs import Observation
from torchnorm.normalizers.obs import ObsNorm

_LAYER_PACKAGES = "torch.nn.", "torch.ao.", "torchnorm."  # whose modules are not traced into
_ONE_TRACE_AT_A_TIME = threading.RLock()  # a trace patches nn.Module for the whole process


class Trace(fx.Tracer):
    """A policy's graph. It is good while `guards` hold, which cover all that it has read."""

    def __init__(self, module: nn.Module, policy: Callable[[Any], Any]) -> None:
        super().__init__(autowrap_modules=())  # type: ignore[arg-type]
        self.reader = Reader(module)
        self._parts: dict[str, Any] = {}  # the layers and tensors, by the targets of their nodes
        self._reads: list[tuple[nn.Module, str]] = []
        self._thread = threading.get_ident()
        self._modules = {id(part) for part in module.modules()}

        def act(obs: Observation) -> Any:
            with proxies_taken_for_tensors(_namespaces(module, policy)), self._noting_reads():
                return policy(obs)

        try:
            with _ONE_TRACE_AT_A_TIME, in_eval_mode(module):
                self.trace(act)
        except CannotFuse:
            raise
        except Exception as error:  # the user's code has met a proxy in place of a tensor
            raise CannotFuse(f"torch.fx cannot trace it ({error})") from error
        self._guard_reads()
        self.guards = self.reader.all_guards()

    @contextlib.contextmanager
    def _noting_reads(self) -> Iterator[None]:
        """fx takes a module's plain attributes for constants, and does not say which it has met."""

        def read(module: nn.Module, name: str) -> Any:
            if threading.get_ident() == self._thread:
                self._reads.append((module, name))
            return self.getattr(name, object.__getattribute__(module, name), {})

        def write(module: nn.Module, name: str, value: Any) -> None:
            if threading.get_ident() == self._thread and id(module) in self._modules:
                raise CannotFuse(f"it sets the attribute {name!r}, and a kernel keeps no state")
            usual_write(module, name, value)

        usual_write = nn.Module.__setattr__
        nn.Module.__getattribute__, nn.Module.__setattr__ = read, write  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            del nn.Module.__getattribute__
            nn.Module.__setattr__ = usual_write  # type: ignore[method-assign]

    def _guard_reads(self) -> None:
        for module, name in dict.fromkeys(self._reads):
            if name == "_modules":
                self.reader.children(module)
            elif name != "training" and not name.startswith("__"):
                value = self.reader.attribute(module, name)
                if isinstance(value, np.ndarray):  # no guard would see it change
                    raise CannotFuse(f"{name!r} is a NumPy array. Register it as a buffer")
                self.reader.guards.contents(value)

    def proxy(self, node: fx.Node) -> TensorProxy:
        proxy = TensorProxy(node, self)
        if node.op == "get_attr":
            proxy.tensor_type = type(self._parts[str(node.target)])
        return proxy

    def _node(self, op: str, part: object, args: Any = (), kwargs: Any = None) -> fx.Proxy:
        target = f"part_{len(self._parts)}"
        self._parts[target] = part
        return self.create_proxy(op, target, args, kwargs or {})

    def getattr(
        self, attr: str, attr_val: object, parameter_proxy_cache: Mapping[str, object]
    ) -> Any:
        if threading.get_ident() != self._thread:
            return attr_val
        if isinstance(attr_val, types.MethodType) and attr_val.__func__ is ObsNorm.inverse:
            norm = self._node("get_attr", attr_val.__self__)
            return lambda y: self.create_proxy("call_method", "inverse", (y, norm), {})
        return self._node("get_attr", attr_val) if isinstance(attr_val, Tensor) else attr_val

    def call_module(
        self, m: nn.Module, forward: Callable[..., object], args: Any, kwargs: Any
    ) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        if (inner := uncompiled(m)) is not m:
            return inner(*args, **kwargs)
        is_layer = type(m).__module__.startswith(_LAYER_PACKAGES)
        if is_layer and type(m) is not nn.Sequential:
            return self._node("call_module", m, args, kwargs)
        with self.reader.calling(m):
            return m.forward(*args, **kwargs)

    def create_arg(self, a: object) -> Any:
        if isinstance(a, Tensor):
            raise CannotFuse("it uses a tensor that no module holds. Register that as a buffer")
        return a.item() if isinstance(a, np.generic) else super().create_arg(a)

    def extend(self, chain: Chain) -> Chain:
        """Adds the nodes on which the output depends."""
        chain.reader.guards.include(self.guards)
        *nodes, output = self.graph.nodes
        needed = {output}
        for node in reversed(self.graph.nodes):
            needed.update(node.all_input_nodes if node in needed else ())
        for node in filter(self._is_in_place, nodes):
            if self._changes_what_others_need(node, needed):
                raise CannotFuse(f"{self._name(node)} changes a value that is used elsewhere too")
        if not isinstance(output.args[0], fx.Node):
            raise CannotFuse("it must return one tensor. Name the part that does with policy=")
        result = self._value(output.args[0], chain)
        if not isinstance(result, Chain):
            raise CannotFuse("its output does not depend on the observation")
        return result

    def _is_in_place(self, node: fx.Node) -> bool:
        if node.op == "call_module":
            return bool(getattr(self._parts[str(node.target)], "inplace", False))
        name, keywords = self._name(node), node.kwargs
        return name.endswith("_") or bool(keywords.get("inplace")) or "out" in keywords

    def _changes_what_others_need(self, node: fx.Node, needed: set[fx.Node]) -> bool:
        """For an in-place node. Any value but a Linear's output may be a view of its own input."""
        sources = node.all_input_nodes[:1]
        if "out" in node.kwargs:
            return True
        if node in needed:
            return len(sources[0].users) > 1
        while sources and sources[0] not in needed and sources[0].op != "get_attr":
            if isinstance(self._parts.get(str(sources[0].target)), nn.Linear):
                return False
            sources = sources[0].all_input_nodes[:1]
        return bool(sources)

    def _name(self, node: fx.Node) -> str:
        if node.op == "call_module":
            return self.reader.name_of(self._parts[str(node.target)])
        return str(getattr(node.target, "__name__", node.target))

    def _value(self, node: fx.Node, observation: Chain) -> Any:
        if node.op == "placeholder":
            return observation
        if node.op == "get_attr":
            return self._parts[str(node.target)]
        args: Any = fx.map_arg(node.args, lambda source: self._value(source, observation))
        kwargs: Any = fx.map_arg(node.kwargs, lambda source: self._value(source, observation))
        try:
            if node.op != "call_module":
                return _call(self._name(node), args, kwargs)
            if kwargs or [type(argument) for argument in args] != [Chain]:
                raise CannotFuse("it must get one argument, which comes from the observation")
            return through(self._parts[str(node.target)], args[0])
        except CannotFuse as refusal:
            refusal.place = refusal.place or self._name(node)
            raise


def _namespaces(module: nn.Module, policy: object) -> list[dict[str, Any]]:
    """The globals of the user's classes and function, and those of `torch.is_tensor`."""
    names = {kind.__module__ for part in module.modules() for kind in type(part).__mro__}
    own = [name for name in names if not name.startswith((*_LAYER_PACKAGES, "builtins"))]
    found = [vars(sys.modules[name]) for name in own if name in sys.modules]
    return [*found, getattr(policy, "__globals__", {}), vars(torch)]


def _works_on_the_observation(name: str, args: tuple[Any, ...]) -> bool:
    if name == "cat":
        return all(isinstance(part, Chain) for part in args[0])
    return any(isinstance(x, Chain) for x in args[: 2 if name in ARITHMETIC else 1])


def _call(name: str, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Chain:
    """Adds one of torch's functions, or a tensor's method."""
    if (function := FUNCTIONS.get(name.removesuffix("_"))) is None:
        raise CannotFuse("the kernel has no such function")
    if "input" in kwargs or "tensors" in kwargs:
        raise CannotFuse("it must get its input by position")
    if not _works_on_the_observation(name.removesuffix("_"), args):
        raise CannotFuse(
            "it must work on what comes from the observation. Keep the rest in buffers"
        )
    try:
        return function(*args, **{key: kwargs[key] for key in kwargs.keys() - {"inplace"}})
    except CannotFuse:
        raise
    except TypeError as error:
        raise CannotFuse("the kernel does not take these arguments") from error
