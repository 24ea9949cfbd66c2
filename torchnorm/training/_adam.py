"""torch's fused Adam, without the bookkeeping that outweighs it on small networks."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def learning_rate_on(device: torch.device, rate: float) -> Tensor:
    """A tensor, so that a GPU can change it without the host. Its kernel wants float32."""
    dtype = torch.float64 if device.type == "cpu" else torch.float32
    return torch.full((), rate, dtype=dtype, device=device)


class _Group(NamedTuple):
    places: list[int]  # among the parameters that learn
    weights: list[Tensor]
    steps: list[Tensor]
    means: list[Tensor]
    squares: list[Tensor]


def _laid_out_like(weight: Tensor, gradient: Tensor) -> Tensor:
    """The kernel walks through memory, whatever the strides are."""
    if gradient.stride() == weight.stride():
        return gradient
    return torch.empty_like(weight).copy_(gradient)


class Adam:
    """`state` is laid out as in `torch.optim.Adam`'s `state_dict`."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        learning_rate: Tensor,
        eps: float,
        uses_backward: bool = False,
    ) -> None:
        self._uses_backward = uses_backward
        self.parameters = list(parameters)
        self._learning_rate, self._eps = learning_rate, eps
        self._one = learning_rate.new_ones((), dtype=torch.float32)
        self.state = {
            i: {
                "step": weight.new_zeros((), dtype=torch.float32),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
            for i, weight in enumerate(self.parameters)
        }
        self.find_learning()

    def find_learning(self) -> None:
        """Notice which parameters are fixed now. The kernel takes those of one dtype at a time."""
        self.learning = [weight for weight in self.parameters if weight.requires_grad]
        states = [self.state[i] for i, weight in enumerate(self.parameters) if weight.requires_grad]
        self._groups = []
        for dtype in {weight.dtype for weight in self.learning}:
            places = [i for i, weight in enumerate(self.learning) if weight.dtype is dtype]
            lists = (
                [states[i][name] for i in places] for name in ("step", "exp_avg", "exp_avg_sq")
            )
            self._groups.append(_Group(places, [self.learning[i] for i in places], *lists))

    def gradients(self, loss: Tensor) -> list[Tensor]:
        """Of the parameters that learn, and of no others. A parameter without effect gets zeros."""
        if not (self.learning and loss.requires_grad):
            return [torch.zeros_like(weight) for weight in self.learning]
        found: Sequence[Tensor | None]
        if self._uses_backward:  # the only way through reentrant checkpointing
            for weight in self.learning:
                weight.grad = None
            loss.backward()
            found = [weight.grad for weight in self.learning]
        else:
            found = torch.autograd.grad(loss, self.learning, allow_unused=True)
        return [
            torch.zeros_like(weight) if gradient is None else gradient
            for weight, gradient in zip(self.learning, found, strict=True)
        ]

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], skip: Tensor | None = None) -> None:
        """Nothing changes where `skip`, a float32 on the device, is 1."""
        for group in self._groups:
            # As a list, because a lone tensor would be read as a number, on the host.
            increase = [self._one if skip is None else 1 - skip] * len(group.steps)
            torch._foreach_add_(group.steps, increase)
            torch._fused_adam_(
                group.weights,
                [_laid_out_like(self.learning[i], gradients[i]) for i in group.places],
                group.means,
                group.squares,
                [],
                group.steps,
                lr=self._learning_rate,
                beta1=0.9,
                beta2=0.999,
                eps=self._eps,
                weight_decay=0.0,
                amsgrad=False,
                maximize=False,
                found_inf=skip,
            )

    def load_state(self, saved: dict[int, dict[str, Tensor]]) -> None:
        for i, entry in saved.items():
            for name, tensor in self.state[i].items():
                if entry[name].shape != tensor.shape:
                    raise ValueError("its optimizer state does not fit the agent's weights.")
                tensor.copy_(entry[name])
