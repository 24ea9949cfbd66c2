"""Runs code on tensors without data, where a host sync or a mix of devices raises."""

import contextlib

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class CrossesDevices(AssertionError):
    pass


class FakeMode(FakeTensorMode):
    """A deep copy of a fake tensor would copy torch's mode, and both would free its pointers."""

    def __deepcopy__(self, memo):
        return self


class OneDeviceOnly(TorchDispatchMode):
    """Fake tensors refuse `.item()` by themselves, but allow `.cpu()` and copies from the host."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is not torch.ops.prim.device.default:
            inputs = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)]
            # An elementwise op takes a CPU scalar as a plain number, without a transfer.
            moves = func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
            tensors = [t for t in inputs if moves or t.ndim or t.device.type != "cpu"]
            tensors += [t for t in tree_leaves(result) if torch.is_tensor(t)]
            if len({t.device.type for t in tensors}) > 1:
                raise CrossesDevices(str(func))
        return result


@contextlib.contextmanager
def fake_device(device="cuda"):
    with FakeMode(), torch.device(device):
        yield
