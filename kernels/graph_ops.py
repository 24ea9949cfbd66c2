"""Defines ops for `torch.compile`, whose results a backward pass never computes again.

It would do so from the statistics as they are by then, and give wrong gradients without an error.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from . import torch_internals

_library = torch.library.Library("torchnorm", "DEF")
# torch's cache on disk knows an op only by its name, and would miss a change to what it stands for.
_FILES = "graph_ops.py", "torch_backend.py", "custom_ops.py"
_VERSION = f"v{zlib.crc32(b''.join((Path(__file__).parent / f).read_bytes() for f in _FILES)):08x}"


def transparent(schema: str, function: Callable[..., object]) -> Callable[..., Any]:
    """Makes an op that Dynamo takes whole, with no guards on its code. Inductor fuses its parts."""
    name, signature = schema.split("(", 1)
    _library.define(f"{name}.{_VERSION}({signature}")
    _library.impl(f"{name}.{_VERSION}", function, "CompositeImplicitAutograd")
    op: Callable[..., object] = getattr(getattr(torch.ops.torchnorm, name), _VERSION)
    return op


def opaque(
    schema: str, function: Callable[..., object], without_data: Callable[..., object]
) -> Callable[..., Any]:
    """Makes an op that the compiled graph calls as it is."""
    name = _library.define(schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    _library.impl(name, without_data, "Meta")
    op = getattr(torch.ops.torchnorm, name).default

    def call_once(*arguments: object) -> Any:
        with torch_internals.never_recomputed():
            return op(*arguments)

    return transparent(f"once_{schema}", call_once)
