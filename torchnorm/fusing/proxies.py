"""What stands for a tensor while `torch.fx` traces a policy."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, fx


class TensorProxy(fx.Proxy):
    """A proxy that user code can less easily tell from a tensor."""

    tensor_type: type = Tensor
    __array_ufunc__ = None  # so that NumPy's scalars leave `scalar * proxy` to the proxy

    def __getattr__(self, name: str) -> "TensorProxy":  # type: ignore[override]
        if name.startswith("__"):  # a library is looking for one of the array protocols
            raise AttributeError(name)
        return _Attribute(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(Tensor, name):
            raise TypeError(f"it sets a tensor's {name}")
        super().__setattr__(name, value)

    def _in_place(self, method: str, other: object) -> fx.Proxy:
        return self.tracer.create_proxy("call_method", method, (self, other), {})

    # fx would record `y *= 2` as `y = y * 2`, which other names for `y` do not see.
    __iadd__ = functools.partialmethod(_in_place, "add_")
    __isub__ = functools.partialmethod(_in_place, "sub_")
    __imul__ = functools.partialmethod(_in_place, "mul_")
    __itruediv__ = functools.partialmethod(_in_place, "div_")
    __ipow__ = functools.partialmethod(_in_place, "pow_")
    __imod__ = functools.partialmethod(_in_place, "remainder_")
    __ifloordiv__ = functools.partialmethod(_in_place, "floor_divide_")


class _Attribute(TensorProxy, fx.proxy.Attribute):
    """A method of a tensor, or an attribute such as `data`."""


def _isinstance(value: object, types: Any) -> bool:
    if isinstance(value, TensorProxy) and issubclass(value.tensor_type, types):
        return True
    return isinstance(value, types)


@contextlib.contextmanager
def proxies_taken_for_tensors(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Code with these globals takes the branch of `isinstance` that it takes for a real tensor."""
    with contextlib.ExitStack() as stack:
        for namespace in namespaces:
            if "isinstance" not in namespace:
                namespace["isinstance"] = _isinstance
                stack.callback(namespace.pop, "isinstance")
        yield
