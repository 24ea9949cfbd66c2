"""`fuse`, which gives the kernel to a user's own module."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm import options
from torchnorm._compat.torch_internals import uncompiled
from torchnorm.fusing.chain import CannotFuse, Chain
from torchnorm.fusing.runners import LiveKernel
from torchnorm.fusing.tracing import Trace
from torchnorm.normalizers.inputs import is_compiling
from torchnorm.normalizers.roles import actor_norms
from torchnorm.spaces import Spec, to_spec


class FusedPolicy:
    """What `fuse` returns. Call it with one raw observation, or a batch."""

    def __init__(
        self, module: nn.Module, space: Spec | None, policy: Callable[..., object]
    ) -> None:
        self._module, self._space, self._policy = module, space, policy
        self._trace: Trace | None = None
        self._kernel = LiveKernel(module, self._extend_chain, only_kernel=False)

    @overload
    def __call__(self, obs: Tensor) -> Tensor: ...
    @overload
    def __call__(self, obs: np.ndarray) -> np.ndarray: ...
    @overload
    def __call__(self, obs: Mapping[Any, Any] | Sequence[Any]) -> Any: ...
    def __call__(self, obs: object) -> Any:
        if is_compiling():  # which could not follow the guards
            return torch.compiler.disable(self._kernel.run)(obs)
        return self._kernel.run(obs)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return FusedPolicy, (self._module, self._space, self._policy)  # without any address

    def _extend_chain(self, chain: Chain) -> Chain:
        if self._trace is None or not self._trace.guards.hold():
            self._trace = Trace(self._module, self._policy)
        chain = self._trace.extend(dataclasses.replace(chain, space=self._space))
        if not any(group.norm for group in chain.groups):
            shapes = {entry.shape for group in chain.groups for entry in group.entries}
            for norm, name in actor_norms(self._module).items():
                if norm._sample().shape in shapes and norm not in chain.reader.inverted:
                    raise CannotFuse(
                        f"the part that acts never calls the ObsNorm {name!r}. Let policy= call "
                        "both. For observations that are normalized already, fuse that part alone"
                    )
        return chain


def _by_name(module: nn.Module, policy: Callable[..., object]) -> Callable[..., object]:
    """Gives a submodule, or its method, as a function that finds whatever has its name now."""
    policy = uncompiled(policy) if isinstance(policy, nn.Module) else policy
    is_method = inspect.ismethod(policy)
    owner = getattr(policy, "__self__", policy)
    path = next((name for name, part in module.named_modules() if part is owner), "")
    if not path:
        return policy
    return functools.partial(_call_part, module, f"{path}.{policy.__name__}" if is_method else path)


def _call_part(module: nn.Module, path: str, obs: object) -> object:
    return operator.attrgetter(path)(module)(obs)


def fuse(
    module: nn.Module, observation_space: object = None, *, policy: Callable[..., Any] | None = None
) -> FusedPolicy:
    """Return a function that gives the module's actions through one kernel.

    It takes one raw observation or a batch, and gives NumPy for NumPy and a tensor for a tensor. It
    reads the module's weights and statistics at each call, so it follows training and loading. It
    acts as the module does in eval mode, learns nothing and gives no gradients. On CUDA it replays
    one CUDA graph for each batch size.

    Args:
        module: An `ObsNorm` or a `ConcatObs` of vectors, if any, and then `Linear`, `LayerNorm`,
            activations, clipping, scaling and argmax, in float32. Any other layer is refused.
        observation_space: Describes one observation. It is needed only if the first layer does not
            tell the shape.
        policy: The method, submodule or function that acts, if that is not the module's `forward`.
    """
    if not isinstance(module, nn.Module):
        raise options.not_a_module(module)
    options.require_callable_part(policy)
    module = uncompiled(module)
    acting = options.with_forward(module) if policy is None else _by_name(module, policy)
    space = None if observation_space is None else to_spec(observation_space)
    fused = FusedPolicy(module, space, acting)
    fused._kernel.read_module()
    return fused
