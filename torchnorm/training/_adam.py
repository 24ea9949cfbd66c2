"""torch's fused Adam, stepped without the bookkeeping that outweighs it on small networks."""

from typing import Any

import torch
from torch import Tensor


def make_adam(parameters: list[Tensor], learning_rate: float, eps: float) -> torch.optim.Adam:
    fused = parameters[0].device.type in ("cpu", "cuda")
    return torch.optim.Adam(parameters, learning_rate, eps=eps, fused=fused)


def take_step(optimizer: Any) -> None:
    """`optimizer.step()`, to the bit."""
    (group,) = optimizer.param_groups
    weights = [weight for weight in group["params"] if weight.grad is not None]
    states = [optimizer.state.get(weight) for weight in weights]
    if not (group["fused"] and all(states) and len({weight.dtype for weight in weights}) == 1):
        optimizer.step()  # which also creates the state
        return
    steps, means, squares = (
        [state[name] for state in states] for name in ("step", "exp_avg", "exp_avg_sq")
    )
    with torch.no_grad():
        torch._foreach_add_(steps, 1)
        torch._fused_adam_(
            weights,
            [weight.grad for weight in weights],
            means,
            squares,
            [],
            steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=group["eps"],
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )


def restore_state(optimizer: Any, saved: dict[int, dict[str, Tensor]]) -> None:
    weights = optimizer.param_groups[0]["params"]
    for i, entry in saved.items():  # the fused kernel would write past the end of a misfit
        if not entry["exp_avg"].shape == entry["exp_avg_sq"].shape == weights[i].shape:
            raise ValueError("its optimizer state does not fit the agent's weights.")
    optimizer.load_state_dict({**optimizer.state_dict(), "state": saved})
