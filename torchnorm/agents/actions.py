"""From a policy network's output to a distribution, and to the environment's action."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm import options
from torchnorm.fusing.chain import Chain
from torchnorm.kernels.program import Op
from torchnorm.normalizers.base import discards_values
from torchnorm.spaces import Spec

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class BoxActions(nn.Module):
    """Brings a flat policy output into the bounds.

    `scale` maps -1..1 onto them, `tanh` does so after squashing, and `clip` only cuts.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor
    _script_shape: list[int]

    def __init__(self, spec: Spec, mapping: str, limit: float | None = None) -> None:
        super().__init__()
        if not spec.dtype.startswith("float"):
            raise TypeError(f"Box actions must be floating-point, got {spec}. Use MultiDiscrete.")
        self.shape, self.mapping, self.size = spec.shape, mapping, spec.size
        largest = float(np.finfo(np.float32).max)  # stands for infinity, which lerp_ makes NaN
        low, high = (bound.ravel().clip(-largest, largest) for bound in spec.bounds())
        bounded = (low > -largest) & (high < largest)
        if mapping == "tanh" and not bounded.all():
            raise ValueError(f"Squashed actions need finite bounds, got {spec}.")
        scaled = bounded & (mapping != "clip")
        centre = np.where(
            scaled, (high + low) / 2, 0.0 if mapping == "clip" else np.clip(0, low, high)
        )
        radius = np.where(scaled, (high - low) / 2, 1)
        if limit is not None:
            low, high = low.clip(-limit, limit), high.clip(-limit, limit)
        self._as_built = {"low": low, "high": high, "centre": centre, "radius": radius}
        for name, values in self._as_built.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def __setstate__(self, state: Mapping[str, object]) -> None:
        super().__setstate__(state)
        if "_as_built" not in state:  # release 1
            self._as_built = {n: b.cpu().double().numpy() for n, b in self.named_buffers()}

    def reset_parameters(self) -> None:
        for name, values in self._as_built.items():
            self.get_buffer(name).copy_(torch.tensor(values))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "BoxActions":
        super()._apply(fn, recurse)
        if discards_values(fn):  # `to_empty` would leave garbage
            self.reset_parameters()
        return self

    def forward(self, output: Tensor) -> Tensor:
        return self.to_bounds(output.tanh() if self.mapping == "tanh" else output)

    def _extend_chain(self, chain: Chain) -> Chain:
        read = functools.partial(chain.reader.attribute, self)
        chain = chain.expecting((self.size,))
        chain = chain.then(Op.TANH) if read("mapping") == "tanh" else chain
        chain = chain.combined(Op.MULTIPLY, read("radius")).combined(Op.ADD, read("centre"))
        chain = chain.combined(Op.AT_LEAST, read("low")).combined(Op.AT_MOST, read("high"))
        return chain.reshaped(self.shape)

    def _scripted_forward(self, output: Tensor) -> Tensor:
        unit = output.tanh() if self.mapping == "tanh" else output
        action = torch.addcmul(self.centre, unit, self.radius).clamp(self.low, self.high)
        return action.reshape(list(output.shape[:-1]) + self._script_shape)

    forward.__wrapped__ = _scripted_forward  # type: ignore[attr-defined]

    def __prepare_scriptable__(self) -> "BoxActions":
        self._script_shape = list(self.shape)
        return self

    def to_bounds(self, unit: Tensor) -> Tensor:
        b: dict[str, Tensor] = self._buffers  # type: ignore[assignment]
        action = torch.addcmul(b["centre"], unit, b["radius"]).clamp(b["low"], b["high"])
        return action if len(self.shape) == 1 else action.reshape((*unit.shape[:-1], *self.shape))

    def extra_repr(self) -> str:
        return f"shape={self.shape}, mapping={self.mapping}"


class GaussianActions(BoxActions):
    """A diagonal Gaussian whose spread does not depend on the observation."""

    _first_log_std = 0.0  # for agents that earlier releases pickled

    def __init__(self, spec: Spec, mapping: str, limit: float | None, std: float) -> None:
        super().__init__(spec, mapping, limit)
        self._first_log_std = math.log(std)
        self.log_std = nn.Parameter(torch.full((self.size,), self._first_log_std))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.constant_(self.log_std, self._first_log_std)

    def mode(self, mean: Tensor) -> Tensor:
        return mean

    def fill_noise(self, noise: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return noise.normal_(generator=generator)

    def sample(self, mean: Tensor, noise: Tensor) -> Tensor:
        return torch.addcmul(mean, noise, self.log_std.exp())

    def from_env(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """The sample behind an action, and the log of how much the mapping stretches it."""
        flat = action.reshape(*action.shape[: action.ndim - len(self.shape)], self.size)
        unit, stretch = (flat.to(self.centre) - self.centre) / self.radius, self.log_scale()
        if self.mapping != "tanh":
            return unit, stretch
        unit = unit.clamp(-1 + 1e-6, 1 - 1e-6)
        return unit.atanh(), stretch + (1 - unit.square()).log().sum(-1)

    def log_scale(self) -> Tensor:
        return self.radius.log().sum()

    def log_prob(self, mean: Tensor, action: Tensor) -> Tensor:
        log_std = self.log_std
        squares = ((action - mean) * (-log_std).exp()).square().sum(-1)
        return -0.5 * squares - (log_std.sum() + self.size * LOG_ROOT_TWO_PI)

    def entropy(self, mean: Tensor) -> Tensor:
        return (self.log_std + 0.5 + LOG_ROOT_TWO_PI).sum().expand(mean.shape[:-1])


class CategoricalActions(nn.Module):
    """Discrete and MultiDiscrete actions. Inside, an action is one index from 0 per element."""

    _script_shape: list[int]

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.shape, self.choices = spec.shape, spec.choices()
        self.starts = [int(start) for start in spec.bounds()[0].flat]
        self.size = sum(self.choices)

    def forward(self, indices: Tensor) -> Tensor:
        if any(self.starts):
            indices = torch.stack([indices[..., i] + s for i, s in enumerate(self.starts)], -1)
        return indices.reshape((*indices.shape[:-1], *self.shape))

    def _extend_chain(self, logits: Chain) -> Chain:
        """Adds `mode` too."""
        return logits.argmax(self.choices, self.starts).reshaped(self.shape)

    def _scripted_forward(self, indices: Tensor) -> Tensor:
        indices = torch.stack([indices[..., i] + s for i, s in enumerate(self.starts)], -1)
        return indices.reshape(list(indices.shape[:-1]) + self._script_shape)

    forward.__wrapped__ = _scripted_forward  # type: ignore[attr-defined]

    def __prepare_scriptable__(self) -> "CategoricalActions":
        self._script_shape = list(self.shape)
        return self

    def mode(self, logits: Tensor) -> Tensor:
        if len(self.choices) == 1:
            return logits.argmax(-1, keepdim=True)
        return torch.stack([part.argmax(-1) for part in logits.split(self.choices, -1)], -1)

    def fill_noise(self, noise: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return noise.exponential_(generator=generator)

    def sample(self, logits: Tensor, noise: Tensor) -> Tensor:
        # The Gumbel trick: torch.multinomial would check its input on the host.
        return self.mode(logits - noise.log())

    def from_env(self, action: Tensor) -> tuple[Tensor, float]:
        flat = action.reshape(*action.shape[: action.ndim - len(self.shape)], len(self.starts))
        return torch.stack([flat[..., i].long() - s for i, s in enumerate(self.starts)], -1), 0.0

    def log_scale(self) -> float:
        return 0.0

    def _log_probs(self, logits: Tensor) -> list[Tensor]:
        return [part.log_softmax(-1) for part in logits.split(self.choices, -1)]

    def log_prob(self, logits: Tensor, indices: Tensor) -> Tensor:
        picked = [
            p.gather(-1, indices[..., i : i + 1]) for i, p in enumerate(self._log_probs(logits))
        ]
        return torch.cat(picked, -1).sum(-1)

    def entropy(self, logits: Tensor) -> Tensor:
        log_probs = torch.cat(self._log_probs(logits), -1)
        return -(log_probs.exp() * log_probs).sum(-1)

    def extra_repr(self) -> str:
        return f"choices={self.choices}, starts={self.starts}"


def new_actions(
    spec: Spec, chosen: Mapping[str, Any], init_std: float
) -> GaussianActions | CategoricalActions:
    """Gives the actions of an on-policy agent with the options `chosen`."""
    if spec.kind == "Box":
        std = options.positive("init_std", init_std)
        return GaussianActions(spec, chosen["action_mapping"], chosen.get("clip_actions"), std)
    if spec.kind in ("Discrete", "MultiDiscrete"):
        return CategoricalActions(spec)
    raise TypeError(f"PPO takes Box, Discrete or MultiDiscrete actions, got {spec}.")
