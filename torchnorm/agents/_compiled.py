"""Lets `torch.compile(agent)` save and load as the agent itself does."""

import functools
from typing import Any

from torch import nn

INNER = "_orig_mod"  # what torch's wrapper calls the module inside it


def uncompiled_key(key: str) -> str:
    """A `state_dict` key without the prefix that `torch.compile` adds."""
    return key.replace(f"{INNER}.", "")


def uncompiled(module: Any) -> Any:
    return getattr(module, INNER, module)


@functools.cache
def watch_for_wrappers(agent_type: type) -> None:
    """Installs a process-wide hook that notices when `torch.compile` wraps an agent.

    The wrapper handles `load_state_dict` and pickling itself, and there is no other way to reach
    it.
    """

    def adapt(wrapper: nn.Module, name: str, child: Any) -> None:
        if name == INNER and isinstance(child, agent_type):
            wrapper._register_load_state_dict_pre_hook(functools.partial(_add_prefix, child))
            vars(wrapper)["__reduce_ex__"] = functools.partial(_reduce, child)

    nn.modules.module.register_module_module_registration_hook(adapt)


def _add_prefix(agent: Any, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    inside = f"{prefix}{INNER}."
    for key in [key for key in state if key.startswith(prefix) and not key.startswith(inside)]:
        state[inside + key.removeprefix(prefix)] = state.pop(key)
    agent.prepare_load(state, inside, metadata)


def _reduce(agent: Any, protocol: int) -> Any:
    return agent.__reduce_ex__(protocol) if agent.is_stock() else (uncompiled, (agent,))
