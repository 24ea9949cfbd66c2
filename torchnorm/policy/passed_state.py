"""Finds how a module takes its state and gives the next, and calls all such modules in one way."""

import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm._compat.held import mapped, tensors_in
from torchnorm.generators import own_randomness
from torchnorm.normalizers.inputs import Observation

Function = Callable[..., Any]
Shapes = dict[str, tuple[int, ...]]  # of each part of a state, by its name, without the batch
Entries = Mapping[Hashable, Any]
_STATE_ARGUMENT = r"(\w+_)?(states?|hidden|memory|carry|h|hx|hxs)"
_MOST_ASKED_KEYS = 5


class PassedState(nn.Module):
    """Takes the pair of an observation and a state's parts. Gives the output and the next parts.

    Each part has the batch first, and is 0 at an episode's start.
    """

    def __init__(self, function: Function, shapes: Shapes) -> None:
        super().__init__()
        self.function, self.shapes, self.training = function, shapes, False

    def zeros(self, rows: int, **like: Any) -> list[Tensor]:
        return [torch.zeros(rows, *shape, **like) for shape in self.shapes.values()]


def part_names(count: int) -> list[str]:
    return ["h", "c"][:count] if count <= 2 else [f"state_{i}" for i in range(count)]


class StateArgument(PassedState):
    """For `forward(obs, state)`, which takes None at first, and gives the next state last."""

    def __init__(self, function: Function, of_one_row: object, of_two_rows: object) -> None:
        ones, twos = tensors_in(of_one_row), tensors_in(of_two_rows)
        self._batch_dims = [*map(_batch_dim, ones, twos)]
        shapes = (
            tuple(x.select(dim, 0).shape) for x, dim in zip(ones, self._batch_dims, strict=True)
        )
        super().__init__(function, dict(zip(part_names(len(ones)), shapes, strict=True)))
        self._structure = mapped(lambda _: torch.empty(0), of_one_row)

    def forward(self, inputs: tuple[Observation, Sequence[Tensor]]) -> tuple[Any, ...]:
        obs, parts = inputs
        turned = (
            x.movedim(0, dim).contiguous() for x, dim in zip(parts, self._batch_dims, strict=True)
        )
        output, *_, state = self.function(obs, mapped(lambda _: next(turned), self._structure))
        pairs = zip(tensors_in(state), self._batch_dims, strict=True)
        return output, *(x.movedim(dim, 0) for x, dim in pairs)


def _batch_dim(of_one_row: Tensor, of_two_rows: Tensor) -> int:
    for dim, sizes in enumerate(zip(of_one_row.shape, of_two_rows.shape, strict=True)):
        if sizes == (1, 2):
            return dim
    raise TypeError(
        f"The policy's state, of shape {tuple(of_two_rows.shape)}, has no batch dimension."
    )


class StateEntries(PassedState):
    """For a module that takes a dict with its state, and gives the next state in a tuple."""

    def __init__(
        self, function: Function, inputs: Entries, positions: dict[Any, int], obs_key: Hashable
    ) -> None:
        """`obs_key` holds the observation, unless it is None and that is a dict itself."""
        super().__init__(function, {key: tuple(inputs[key].shape[1:]) for key in positions})
        self._positions, self._obs_key = positions, obs_key

    def forward(self, inputs: tuple[Any, Sequence[Tensor]]) -> tuple[Any, ...]:
        obs, parts = inputs
        entries = obs if self._obs_key is None else {self._obs_key: obs}
        outputs = self.function({**entries, **dict(zip(self._positions, parts, strict=True))})
        return outputs[0], *(outputs[i] for i in self._positions.values())


def find_passed_state(
    function: Function, module: nn.Module | None, obs: Observation
) -> PassedState | None:
    """Tries the function on one row of `obs`, if its arguments or its layers suggest a state."""
    with own_randomness(), torch.no_grad():
        if _has_state_argument(function):
            return _state_argument(function, obs)
        if module is not None and _recurrent_layers(module):
            return _state_entries(function, module, mapped(lambda x: x[:1], obs))
    return None


def _has_state_argument(function: Function) -> bool:
    try:
        names = [*inspect.signature(getattr(function, "forward", function)).parameters]
    except ValueError:  # TorchScript's methods have no signature
        return False
    return len(names) > 1 and bool(re.fullmatch(_STATE_ARGUMENT, names[1]))


def _state_argument(function: Function, obs: Observation) -> StateArgument | None:
    one, two = (mapped(lambda x, rows=rows: x[rows], obs) for rows in ([0], [0, 0]))  # type: ignore[misc]
    first = function(one, None)
    if not isinstance(first, tuple) or len(first) < 2 or not tensors_in(first[-1]):
        return None
    passed, parts = (
        StateArgument(function, first[-1], function(two, None)[-1]),
        tensors_in(first[-1]),
    )
    _, *from_zeros = passed((one, passed.zeros(1, dtype=parts[0].dtype, device=parts[0].device)))
    pairs = zip(parts, from_zeros, strict=True)
    if not all(torch.allclose(a.flatten(), b.flatten(), 1e-4, 1e-6, True) for a, b in pairs):
        raise TypeError(
            "The policy takes a state, but does not start from zeros when that is None. Let it "
            "keep the state itself, and give it a reset()."
        )
    return passed


def _recurrent_layers(module: nn.Module) -> list[nn.RNNBase | nn.RNNCellBase]:
    return [part for part in module.modules() if isinstance(part, nn.RNNBase | nn.RNNCellBase)]


def _state_entries(function: Function, module: nn.Module, obs: Any) -> StateEntries | None:
    """Offers the observation, or a state of a shape that its layers have, for each missing key."""
    layers, is_dict = _recurrent_layers(module), isinstance(obs, dict)
    sizes = {(getattr(layer, "num_layers", 1), layer.hidden_size) for layer in layers}
    shapes = sorted({shape for n, size in sizes for shape in ((size,), (2 * size,), (n, size))})
    weight = next(layers[0].parameters())
    offers = [obs] * (not is_dict) + [weight.new_zeros(1, *shape) for shape in shapes]
    known = obs if is_dict else {}
    for inputs in _inputs_that_work(function, known, offers, _MOST_ASKED_KEYS):
        positions = state_positions(function, module, inputs)
        others = [key for key in inputs if key not in positions and key not in known]
        if positions and [inputs[key] is obs for key in others] == [True] * (not is_dict):
            return StateEntries(function, inputs, positions, None if is_dict else others[0])
    return None


def _inputs_that_work(
    function: Function, inputs: Entries, offers: list[Tensor], keys_left: int
) -> Iterator[Entries]:
    try:
        function(dict(inputs))
    except KeyError as error:
        for offer in offers if keys_left and error.args[0] not in inputs else ():
            extended = {**inputs, error.args[0]: offer}
            yield from _inputs_that_work(function, extended, offers, keys_left - 1)
    except Exception:  # a wrong offer, or a module that takes no dict
        return
    else:
        if keys_left < _MOST_ASKED_KEYS:
            yield inputs


def state_positions(function: Function, module: nn.Module, inputs: Entries) -> dict[Any, int]:
    """For each entry that a recurrent layer takes as its state, gives the output that follows it.

    Each entry is filled with a number of its own, by which it is known at the layer.
    """
    floats = [key for key, x in inputs.items() if isinstance(x, Tensor) and x.is_floating_point()]
    marks, followers = {key: (i + 1) / 64 for i, key in enumerate(floats)}, dict[Any, Tensor]()

    def note(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        old = args[1] if len(args) > 1 else kwargs.get("hx")
        new = output if isinstance(layer, nn.RNNCellBase) else output[1]
        for before, after in zip(tensors_in(old), tensors_in(new), strict=False):
            followers.update({key: after for key, mark in marks.items() if (before == mark).all()})

    hooks = [one.register_forward_hook(note, with_kwargs=True) for one in _recurrent_layers(module)]
    try:
        marked = {key: torch.full_like(inputs[key], mark) for key, mark in marks.items()}
        outputs = function({**inputs, **marked}) if hooks else None
    finally:
        for hook in hooks:
            hook.remove()
    return {
        key: i
        for i, y in enumerate(outputs if isinstance(outputs, tuple) else ())
        for key, follower in followers.items()
        if i and getattr(y, "shape", None) == inputs[key].shape and torch.isin(follower, y).all()
    }
