"""torch's fused Adam, without the bookkeeping that outweighs it on small networks."""

from collections.abc import Iterable

import torch
from torch import Tensor


def learning_rate_on(device: torch.device, rate: float) -> Tensor:
    """A tensor, so that a GPU can change it without the host. Its kernel wants float32."""
    dtype = torch.float64 if device.type == "cpu" else torch.float32
    return torch.full((), rate, dtype=dtype, device=device)


class Adam:
    """`state` is laid out as in `torch.optim.Adam`'s `state_dict`."""

    def __init__(self, parameters: Iterable[Tensor], learning_rate: Tensor, eps: float) -> None:
        self.parameters = list(parameters)
        self._learning_rate, self._eps = learning_rate, eps
        self.state = {
            i: {
                "step": weight.new_zeros((), dtype=torch.float32),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
            for i, weight in enumerate(self.parameters)
        }
        self._dtypes = {weight.dtype for weight in self.parameters}

    def descend(self, loss: Tensor) -> None:
        """One step on `loss`, which no parameter outside this optimizer gets a gradient from."""
        for weight in self.parameters:
            weight.grad = None
        if learning := [weight for weight in self.parameters if weight.requires_grad]:
            loss.backward(inputs=learning)
            self.step()

    @torch.no_grad()
    def step(self, skip: Tensor | None = None) -> None:
        """Nothing changes where `skip`, a float32 on the device, is 1."""
        for dtype in self._dtypes:
            chosen = [
                (weight, weight.grad, self.state[i])
                for i, weight in enumerate(self.parameters)
                if weight.grad is not None and weight.dtype is dtype
            ]
            if not chosen:
                continue
            weights, gradients, states = map(list, zip(*chosen, strict=True))
            steps = [state["step"] for state in states]
            # As a list, because a lone tensor would be read as a number, on the host.
            torch._foreach_add_(steps, 1 if skip is None else [1 - skip] * len(steps))
            torch._fused_adam_(
                weights,
                gradients,
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                steps,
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
