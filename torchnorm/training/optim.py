"""What makes a gradient step fast: a lean Adam, `torch.compile`, and layers for large batches."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from torchnorm._compat.torch_internals import add_to_each, fused_adam, known_to_inductor

P = ParamSpec("P")
T = TypeVar("T")
_ON_THE_CPU = {
    "cpp_wrapper": True,  # Python between the kernels would cost as much as they do
    "cpp.use_decompose_tanh": True,  # through exp, which is several times faster
}
BETA_1, BETA_2 = 0.9, 0.999
LEAST_ROWS = 1024  # with fewer, the further calls cost more than they save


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
    """Gives the gradient the weight's strides, since the kernel ignores them."""
    if gradient.stride() == weight.stride():
        return gradient
    return torch.empty_like(weight).copy_(gradient)


class Adam:
    """Calls torch's fused kernel directly, which takes a third of the time for a small network.

    `state` is laid out as in `torch.optim.Adam`'s `state_dict`.
    """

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
            if torch.compiler.is_compiling():
                self._traced_step(group, [gradients[i] for i in group.places], skip)
                continue
            add_to_each(group.steps, self._one if skip is None else 1 - skip)
            fused_adam(
                group.weights,
                [_laid_out_like(self.learning[i], gradients[i]) for i in group.places],
                group.means,
                group.squares,
                [],
                group.steps,
                lr=self._learning_rate,
                beta1=BETA_1,
                beta2=BETA_2,
                eps=self._eps,
                weight_decay=0.0,
                amsgrad=False,
                maximize=False,
                found_inf=skip,
            )

    def _traced_step(self, group: _Group, gradients: list[Tensor], skip: Tensor | None) -> None:
        """The same in plain ops, which the compiler fuses with those that made the gradients."""
        steps = torch.stack(group.steps) + 1
        sizes = (self._learning_rate / -(steps.double() * math.log(BETA_1)).expm1()).float()
        roots = (-(steps.double() * math.log(BETA_2)).expm1()).rsqrt().float()
        for i, gradient in enumerate(gradients):
            mean = BETA_1 * group.means[i] + (1 - BETA_1) * gradient
            square = BETA_2 * group.squares[i] + (1 - BETA_2) * gradient.square()
            weight = group.weights[i] - sizes[i] * mean / (square.sqrt() * roots[i] + self._eps)
            for old, new in (
                (group.weights[i], weight),
                (group.steps[i], steps[i]),
                (group.means[i], mean),
                (group.squares[i], square),
            ):
                old.copy_(new if skip is None else torch.where(skip > 0, old, new))

    def load_state(self, saved: dict[int, dict[str, Tensor]]) -> None:
        for i, entry in saved.items():
            for name, tensor in self.state[i].items():
                if entry[name].shape != tensor.shape:
                    raise ValueError("its optimizer state does not fit the agent's weights.")
                tensor.copy_(entry[name])


def compiled(function: Callable[P, T], device: torch.device) -> Callable[P, T]:
    """Under CUDA graphs, a result lasts only until the next call of any such function."""
    if device.type != "cuda":
        options: Any = {name: _ON_THE_CPU[name] for name in known_to_inductor(_ON_THE_CPU)}
        return torch.compile(function, dynamic=False, options=options)
    graphed = torch.compile(function, dynamic=False, mode="reduce-overhead")

    def replay(*arguments: P.args, **keywords: P.kwargs) -> T:
        torch.compiler.cudagraph_mark_step_begin()
        return graphed(*arguments, **keywords)

    return replay


@contextlib.contextmanager
def allowing_tf32() -> Iterator[None]:
    """Once a program has set `fp32_precision`, torch's older switch may be set, but not read."""
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    if precision == "tf32" or (precision is None and matmul.allow_tf32):
        yield
        return
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        if precision is not None:
            matmul.fp32_precision = precision


class _Tanh(torch.autograd.Function):
    """2 * sigmoid(2x) - 1, since torch's sigmoid is over three times as fast as its tanh."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        y = (2 * x).sigmoid_().mul_(2).sub_(1)
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return torch.ops.aten.tanh_backward(gradient, *context.saved_tensors)


class LargeBatches(TorchFunctionMode):
    """Swaps in a faster tanh and layout of weights for large batches on a CPU."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not kwargs and func is torch.tanh and args[0].dtype is torch.float32:
            return _Tanh.apply(args[0])
        if not kwargs and func is linear and args[0].ndim == args[1].ndim == 2:
            # In this layout the gradient of a layer with few inputs is several times as fast.
            return linear(args[0], args[1].T.contiguous().T, *args[2:])
        return func(*args, **(kwargs or {}))
