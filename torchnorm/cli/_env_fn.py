"""`--env-fn module:function`. Only the command line may name code; a file never does."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any


def import_env_fn(name: str | None) -> Callable[[], Any] | None:
    if name is None:
        return None
    module, _, attribute = name.partition(":")
    if not (module and attribute):
        raise ValueError(f"--env-fn takes module:function, got {name!r}.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # as `python -m torchnorm` does
    try:
        function: Any = functools.reduce(
            getattr, attribute.split("."), importlib.import_module(module)
        )
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot find --env-fn {name}: {error}.") from error
    return function
