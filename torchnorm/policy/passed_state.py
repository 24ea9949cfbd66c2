"""Finds how a module takes its state and gives the next, and calls all such modules in one way."""

import inspect
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchnorm.generators import own_randomness
from torchnorm.held import mapped, tensors_in
from torchnorm.normalizers.inputs import Observation
from torchnorm.policy.kept_memory import KeptMemory

Function = Callable[..., Any]
Shapes = dict[str, tuple[int, ...]]  # of each part of a state, by its name, without the batch
Entries = Mapping[Hashable, Any]
_WAYS = (
    "Let it keep its state and have a reset(). Or let it take one argument for the state, which is "
    "None for zeros, and return the next state in a tuple."
)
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
    """For a function with an argument for its state, which returns the next one in a tuple."""

    def __init__(
        self,
        function: Function,
        argument: str,
        position: int,
        of_one_row: object,
        of_two_rows: object,
    ) -> None:
        ones, twos = tensors_in(of_one_row), tensors_in(of_two_rows)
        self._batch_dims = [*map(_batch_dim, ones, twos)]
        shapes = (
            tuple(x.select(dim, 0).shape) for x, dim in zip(ones, self._batch_dims, strict=True)
        )
        super().__init__(function, dict(zip(part_names(len(ones)), shapes, strict=True)))
        self._argument, self._position = argument, position
        self._structure = mapped(lambda _: torch.empty(0), of_one_row)

    def forward(self, inputs: tuple[Observation, Sequence[Tensor]]) -> tuple[Any, ...]:
        obs, parts = inputs
        turned = (
            x.movedim(0, dim).contiguous() for x, dim in zip(parts, self._batch_dims, strict=True)
        )
        outputs = self.function(
            obs, **{self._argument: mapped(lambda _: next(turned), self._structure)}
        )
        pairs = zip(tensors_in(outputs[self._position]), self._batch_dims, strict=True)
        return outputs[0], *(x.movedim(dim, 0) for x, dim in pairs)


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
    function: Function, module: nn.Module | None, memory: KeptMemory, obs: Observation
) -> PassedState | None:
    """Tries the function on a row of `obs`, if its arguments or layers leave room for a state."""
    arguments, layers = (
        _further_arguments(function),
        [] if module is None else _recurrent_layers(module),
    )
    method = getattr(function, "forward", function)
    if isinstance(method, torch.ScriptMethod) and not all(
        argument.has_default_value() for argument in method.schema.arguments[2:]
    ):
        raise TypeError(
            "This TorchScript policy takes several arguments, whose roles are not known. Export it "
            'with like="isaaclab", or as ONNX.'
        )
    if not (arguments or layers):
        return None
    row = mapped(lambda x: x[:1], obs)

    def tried(obs: Observation, **arguments: object) -> Any:
        with own_randomness(0), memory.restoring():
            memory.reset(torch.ones(1, dtype=torch.bool), tensors_in(row)[0].device)
            return function(obs, **arguments)

    with torch.no_grad():
        found: PassedState | None = _state_argument(tried, arguments, row) if arguments else None
        if found is None and module is not None and layers:
            found = _state_entries(tried, module, row)
        if found is None and arguments and not memory.has_reset:
            _require_no_state_among_outputs(lambda: tried(row), layers)
    if found is not None:
        found.function = function
    return found


def _require_no_state_among_outputs(
    call: Callable[[], object], layers: list[nn.RNNBase | nn.RNNCellBase]
) -> None:
    """Refuses a state in a form that cannot be passed on, which would be dropped at every step."""
    sizes = {(layer.hidden_size,) for layer in layers}
    outputs = call() if layers else None
    if isinstance(outputs, tuple) and any(x.shape[-1:] in sizes for x in _tensors_of(outputs[1:])):
        raise TypeError(f"The policy returns a state that torchnorm cannot pass on. {_WAYS}")


def remembers(
    function: Function, module: nn.Module | None, memory: KeptMemory, obs: Observation
) -> bool:
    """Tells whether a module that may have a memory changes what it keeps, and then its outputs."""
    has_part_to_reset = any(hasattr(holder, "reset") for holder in memory.holders)
    if module is None or not (has_part_to_reset or _recurrent_layers(module)):
        return False
    with torch.no_grad(), memory.restoring():
        with own_randomness(0):
            first = [x.clone() for x in _tensors_of(function(obs))]
        with own_randomness(0):
            return not _are_alike(first, function(obs))


def _further_arguments(function: Function) -> dict[str, bool]:
    """Gives those after the observation that may be None, and whether each is required."""
    try:
        _, *others = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:  # TorchScript's methods have no signature
        return {}
    named = (p for p in others if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return {
        p.name: p.default is p.empty for p in named if p.default is None or p.default is p.empty
    }


def _state_argument(
    function: Function, arguments: dict[str, bool], row: Any
) -> StateArgument | None:
    """An argument is the state if it takes an output, which matters, and zeros in place of None."""
    required = dict.fromkeys(name for name, is_required in arguments.items() if is_required)
    try:
        first = function(row, **required)
    except Exception as error:
        if not required:
            return None
        raise TypeError(f"The policy needs the further arguments {[*required]}. {_WAYS}") from error
    positions = range(1, len(first)) if isinstance(first, tuple) and len(required) < 2 else ()
    for name, i in itertools.product(required or arguments, positions):
        try:
            states = first[i], mapped(torch.zeros_like, first[i])
            from_last, from_zeros = (function(row, **{name: state}) for state in states)
        except Exception:  # it is no state, or belongs to another argument
            continue
        if _are_alike(from_last[i], from_zeros[i]):
            continue
        if _are_alike(first, from_zeros):
            of_two_rows = function(mapped(lambda x: x[[0, 0]], row), **required)[i]
            return StateArgument(function, name, i, first[i], of_two_rows)
        if re.search("state|hidden|memory|carry", name):
            raise TypeError(
                f"The policy takes a state, but for None it starts from no zeros. {_WAYS}"
            )
    if required:
        raise TypeError(f"The policy needs the further arguments {[*required]}. {_WAYS}")
    return None


def _tensors_of(output: object) -> list[Tensor]:
    if isinstance(output, tuple | list):
        return [x for part in output for x in _tensors_of(part)]
    output = getattr(output, "logits", getattr(output, "loc", output))  # of a Distribution
    return [output] if isinstance(output, Tensor) else []


def _are_alike(one: object, other: object) -> bool:
    pairs = zip(_tensors_of(one), _tensors_of(other), strict=False)
    return all(
        a.shape == b.shape and torch.allclose(a, b.to(a), 1e-5, 1e-7, True) for a, b in pairs
    )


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


class _Asking(dict[Hashable, Any]):
    """Shows an optional key too, by a KeyError. An entry of None stands for an absent one."""

    def get(self, key: Hashable, default: Any = None) -> Any:
        return default if self[key] is None else self[key]


def _inputs_that_work(
    function: Function, inputs: Entries, offers: list[Tensor], keys_left: int
) -> Iterator[Entries]:
    try:
        function(_Asking(inputs))
    except KeyError as error:
        is_new_key = isinstance(error.args[0], str) and error.args[0] not in inputs
        for offer in [*offers, None] if keys_left and is_new_key else ():
            extended = {**inputs, error.args[0]: offer}
            yield from _inputs_that_work(function, extended, offers, keys_left - 1)
    except Exception:  # a wrong offer, or a module that takes no dict
        return
    else:
        if keys_left < _MOST_ASKED_KEYS:
            yield {key: value for key, value in inputs.items() if value is not None}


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
