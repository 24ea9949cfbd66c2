"""Notices what was done to an agent after it was built, since a file holds only its tensors."""

import warnings

from torch import nn

from torchnorm.agents._compiled import INNER, uncompiled_key


def structure(agent: nn.Module) -> list[str]:
    """Its layers. An agent whose structure has changed cannot be rebuilt from its options."""
    return [
        f"{uncompiled_key(name + '.')} {type(module)} {module.extra_repr()} "
        f"{[*module._parameters, *module._buffers]} {'forward' in vars(module)}"
        for name, module in agent.named_modules()
        if INNER not in module._modules
    ]


def attachments(agent: nn.Module) -> list[str]:
    """Attributes and hooks. Most only label or watch an agent, so a file opens without them."""
    hooks = [
        f"a hook on {uncompiled_key(name + '.')[:-1] or 'the agent'}"
        for name, module in agent.named_modules()
        if module._forward_hooks or module._forward_pre_hooks
    ]
    return [f"the attribute {name}" for name in vars(agent) if not name.startswith("_")] + hooks


def warn_about_missing(saved: list[str], agent: nn.Module) -> None:
    present = attachments(agent)
    if missing := [item for item in saved if item not in present]:
        warnings.warn(
            f"The saved agent had {', '.join(map(repr, missing[:5]))}, which no file holds. "
            "If that changed its actions, add it again.",
            RuntimeWarning,
            stacklevel=3,
        )
