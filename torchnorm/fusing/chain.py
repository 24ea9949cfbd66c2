"""A stand-in for a tensor, which records what a policy does to an observation."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchnorm._compat.torch_internals import guard_plain_call
from torchnorm.kernels.guards import Guards
from torchnorm.kernels.memory import ORDINARY_TENSORS, check_memory, has_memory
from torchnorm.kernels.program import Op, Operand, Step
from torchnorm.normalizers.base import is_blank
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.spaces import Path, Spec, entry_name, entry_text


class CannotFuse(TypeError):
    """Says why the kernel cannot take a policy. `place` is the layer or function, once known."""

    place: str | None = None


class Reader:
    """Reads one module's layers, and guards all that it has read."""

    def __init__(self, root: nn.Module, device: torch.device | None = None) -> None:
        # A refusal is checked at every call too, so it keeps only the guards on the way to it.
        self.guards, self._of_finished_layers = Guards(), Guards()
        self.device = device  # of all tensors. By default that of the first
        self.takes_bare_entry = False  # whether a dict's only entry may come without the dict
        self.takes_one_batch_dimension = False  # at most, as with `dim=1`
        self.least_batch_dimensions = 0  # of the output, which an operand's shape can add
        self.inverted: set[ObsNorm] = set()
        self._root = root

    def attribute(self, module: nn.Module, name: str) -> Any:
        """Gives a child, a parameter, a buffer or a plain attribute. None if there is none."""
        own, tables = vars(module), ("_parameters", "_buffers", "_modules")
        for table in tables:
            if name in own[table]:
                return self.guards.item(self.guards.item(own, table), name)
        self.guards.item(own, name)
        if not hasattr(module, name):  # it may yet come to be in any of the tables
            for table in tables:
                self.guards.item(self.guards.item(own, table), name)
        return getattr(module, name, None)

    def children(self, module: nn.Module) -> list[Any]:
        """Gives a container's layers, in order."""
        self.guards.contents(layers := self.guards.item(vars(module), "_modules"))
        return list(layers.values())

    @contextlib.contextmanager
    def calling(self, module: nn.Module) -> Iterator[None]:
        """Refuses a module with hooks, and names it in a refusal that names no part of it."""
        outer, self.guards = self.guards, Guards()
        try:
            self.guards.type_of(module)
            if not guard_plain_call(module, self.guards):
                raise CannotFuse("it has a hook, or its forward was replaced")
            yield
            self._of_finished_layers.include(self.guards)
        except CannotFuse as refusal:
            outer.include(self.guards)
            refusal.place = refusal.place or self.name_of(module)
            raise
        finally:
            self.guards = outer

    def all_guards(self) -> Guards:
        self.guards.include(self._of_finished_layers)
        return self.guards

    def use(self, tensor: object, dtype: torch.dtype = torch.float32) -> Tensor:
        """Checks that a kernel may read the tensor by its address."""
        if not isinstance(tensor, Tensor) or type(tensor) not in ORDINARY_TENSORS:
            raise CannotFuse(f"it has a {type(tensor).__name__} in place of a weight or a buffer")
        if tensor.layout != torch.strided:
            raise CannotFuse(f"{self.name_of(tensor)} is not dense")
        self.guards.memory_of(tensor)
        if tensor.is_meta or not tensor.numel():
            raise CannotFuse(f"{self.name_of(tensor)} has no values")
        if not has_memory(tensor):
            check_memory(tensor, self.name_of(tensor).replace("the", "The", 1))
        self.device = self.device or tensor.device
        if tensor.dtype != dtype or tensor.device != self.device:
            found = f"{self.name_of(tensor)} is {tensor.dtype} on {tensor.device}"
            raise CannotFuse(f"{found}, not {dtype} on {self.device}")
        if not tensor.is_contiguous() or tensor.is_neg():
            raise CannotFuse(f"{self.name_of(tensor)} is not contiguous")
        return tensor

    def use_statistics(self, norm: ObsNorm) -> None:
        """Checks that a kernel may do what the normalizer does. A dict's entries come later."""
        if type(norm) is not ObsNorm:
            raise CannotFuse("it is not a plain ObsNorm")
        if self.guards.item(vars(norm._alerts), "was_passed_over") and is_blank(norm):
            raise CannotFuse("a load with strict=False has passed over it, so it has no statistics")
        if not norm._entry_keys():
            if norm._sample().rows * norm._sample().inner > 1:
                raise CannotFuse("it has statistics per channel")
            for name in "running_mean", "running_var", "running_count", "settings":
                self.use(self.attribute(norm, name), torch.float64)

    def name_of(self, part: nn.Module | Tensor) -> str:
        """How a message names a layer or a tensor of the module."""
        root, kind = self._root, type(part).__name__
        named = *root.named_modules(), *root.named_parameters(), *root.named_buffers()
        name = next((name for name, other in named if other is part), "")
        return f"the {kind} {name!r}" if name else f"the {kind}"


class Entry(NamedTuple):
    """An array of the observation."""

    path: Path
    shape: tuple[int, ...] | None = None  # None until a layer or the space tells it
    is_rounded: bool = False  # to float32, before it is normalized

    @property
    def size(self) -> int:
        return math.prod(self.shape or ())


class Group(NamedTuple):
    """Entries that lie side by side, and share a normalizer or have none."""

    entries: tuple[Entry, ...]
    norm: ObsNorm | None = None
    limit: float = math.inf  # of the raw values, on both sides

    @property
    def width(self) -> int:
        return sum(entry.size for entry in self.entries)


@dataclasses.dataclass(frozen=True)
class Chain:
    """Entries of an observation, normalized, joined, and then taken through `steps`.

    Each method gives a new chain, or raises `CannotFuse`.
    """

    reader: Reader
    space: Spec | None = None  # of a part of the observation that is still whole, if it is known
    groups: tuple[Group, ...] = (Group((Entry(()),)),)
    steps: tuple[Step, ...] = ()
    shape: tuple[int, ...] | None = None  # of one sample now; None while that is not known
    gives_integers: bool = False

    @property
    def is_whole_observation(self) -> bool:
        return self.shape is None and not self.groups[0].entries[0].path

    def entry(self, key: Hashable) -> "Chain":
        """Takes one entry of a dict or tuple."""
        if self.shape is not None:
            raise CannotFuse("it takes a part of a tensor")
        (group,), space, norm = self.groups, self.space, self.groups[0].norm
        path = (*group.entries[0].path, key)
        if space is not None and (space := dict(space.entries).get(key)) is None:
            raise CannotFuse(f"the space has no {entry_text(path)}")
        own = Group((group.entries[0]._replace(path=path),), None, group.limit)
        chain = dataclasses.replace(self, space=space, groups=(own,))
        if norm is None or key not in norm._entry_keys():
            return chain
        entry_norm = self.reader.attribute(norm, entry_name(key))
        with self.reader.calling(entry_norm):
            return chain.normalized(entry_norm)

    def pick(self, path: Path) -> "Chain":
        return functools.reduce(Chain.entry, path, self)

    def limited(self, limit: float) -> "Chain":
        """Clips the raw observation."""
        if self.shape is not None or self.groups[0].norm or self.groups[0].limit < math.inf:
            raise CannotFuse("it must get the raw observation")
        return dataclasses.replace(self, groups=(self.groups[0]._replace(limit=limit),))

    def rounded(self) -> "Chain":
        """Casts to float32. That matters only to entries that a normalizer may still get."""
        if self.gives_integers:
            raise CannotFuse("it turns indices into floats")
        groups = (
            group
            if group.norm
            else group._replace(entries=tuple(e._replace(is_rounded=True) for e in group.entries))
            for group in self.groups
        )
        return self if self.steps else dataclasses.replace(self, groups=tuple(groups))

    def normalized(self, norm: ObsNorm) -> "Chain":
        """Adds a call of `norm`, inside `reader.calling(norm)`."""
        reader = self.reader
        reader.use_statistics(norm)
        if self.steps or any(group.norm for group in self.groups):
            raise CannotFuse("an ObsNorm must get the raw observation, before any other layer")
        if reader.guards.item(vars(norm._alerts), "wrappers"):
            norm._alerts.warn_if_applied_by_wrapper()
        if norm._entry_keys():
            reader.attribute(norm, "_names")
            if self.shape is not None:
                raise CannotFuse("it normalizes a dict, but gets a tensor")
            return dataclasses.replace(self, groups=(self.groups[0]._replace(norm=norm),))
        chain = self.expecting(norm._sample().shape)
        entries = tuple(entry for group in chain.groups for entry in group.entries)
        return dataclasses.replace(chain, groups=(Group(entries, norm, chain.groups[0].limit),))

    def denormalized(self, norm: ObsNorm) -> "Chain":
        """Adds `norm.inverse`. The steps of an action chunk may share the statistics."""
        self.reader.guards.type_of(norm)
        self.reader.use_statistics(norm)
        self.reader.inverted.add(norm)
        if norm._entry_keys():
            raise CannotFuse("it gives a dict. Use the inverse of norm[key]")
        sample, shape = norm._sample().shape, self.shape or ()
        chain = self if shape[len(shape) - len(sample) :] == sample else self.expecting(sample)
        return chain.then(Op.DENORMALIZE, norm._kernel_state())

    def expecting(self, shape: tuple[int, ...]) -> "Chain":
        """Notes the shape that a layer takes, which must be the one that it gets."""
        chain = self if self.shape is not None or self.space is None else self.with_known_shape()
        if chain.shape is None:
            return chain._with_raw_shape(shape)
        if chain.shape != shape:
            hint = "" if shape and chain.shape else ". An ObsNorm needs statistics for each feature"
            raise CannotFuse(f"it takes shape {shape}, and gets {chain.shape}{hint}")
        return chain

    def with_known_shape(self) -> "Chain":
        if self.shape is not None:
            return self
        name = entry_text(self.groups[0].entries[0].path)
        if self.space is None:
            raise CannotFuse(f"the shape of {name} is not known. Give observation_space=")
        if self.space.kind not in ("Box", "MultiBinary"):
            raise CannotFuse(f"{name} is a {self.space.kind}, not a vector")
        return self._with_raw_shape(self.space.shape)

    def _with_raw_shape(self, shape: tuple[int, ...]) -> "Chain":
        (group,) = self.groups
        if group.norm is not None:
            raise CannotFuse("it takes a tensor, but gets a dict")
        groups = (group._replace(entries=(group.entries[0]._replace(shape=shape),)),)
        return dataclasses.replace(self, space=None, groups=groups, shape=shape)

    def reshaped(self, shape: tuple[int, ...]) -> "Chain":
        """Gives the values another shape. With fewer elements, it keeps the first."""
        steps = self.steps
        if steps and steps[-1].op is Op.LINEAR:  # which then need not compute the others
            steps = (*steps[:-1], steps[-1]._replace(outputs=math.prod(shape)))
        return dataclasses.replace(self, steps=steps, shape=shape)

    def flattened(self) -> "Chain":
        chain = self.with_known_shape()
        return chain.reshaped((chain.width,))

    @staticmethod
    def joined(parts: Sequence["Chain"]) -> "Chain":
        """Puts vectors side by side."""
        parts = [part.with_known_shape() for part in parts]
        if len(parts) == 1:
            return parts[0]
        if any(part.steps or len(part.shape or ()) != 1 for part in parts):
            raise CannotFuse("only vectors of the observation can be joined, before any layer")
        groups = tuple(group for part in parts for group in part.groups)
        return Chain(parts[0].reader, None, groups, (), (sum(part.width for part in parts),))

    @property
    def width(self) -> int:
        assert self.shape is not None
        return math.prod(self.shape)

    def then(self, op: Op, a: Operand = None, b: Operand = None, outputs: int = 0) -> "Chain":
        """Adds a step that gives a vector of `outputs`, or by default keeps the shape."""
        if self.gives_integers:
            raise CannotFuse("it computes with the result of argmax")
        chain = self.with_known_shape()
        step = Step(op, chain.width, outputs or chain.width, a, b)
        shape = (outputs,) if outputs else chain.shape
        return dataclasses.replace(chain, steps=(*chain.steps, step), shape=shape)

    def combined(self, op: Op, operand: object) -> "Chain":
        """Adds a step with a number, or with a tensor that has one value for each feature."""
        if isinstance(operand, Chain):
            raise CannotFuse("it combines two branches, as a residual connection does")
        if isinstance(operand, int | float):
            return self.then(op, float(operand))
        tensor, chain = self.reader.use(operand), self
        if tensor.numel() > 1:
            # CleanRL's scales may have a batch dimension of 1.
            is_row = tensor.ndim == 2 and len(tensor) == 1
            chain = self.expecting(tuple(tensor.shape[is_row:]))
        return chain.then(op, tensor)

    def linear(self, weight: object, bias: object = None) -> "Chain":
        matrix = self.reader.use(weight)
        offsets = None if bias is None else self.reader.use(bias)
        if matrix.ndim != 2 or (offsets is not None and offsets.shape != matrix.shape[:1]):
            raise CannotFuse("its weight is no matrix, or its bias does not fit")
        outputs, inputs = matrix.shape
        return self.expecting((inputs,)).then(Op.LINEAR, matrix, offsets, outputs)

    def cell(self, op: Op, weight: object, bias: object) -> "Chain":
        """Finishes an LSTM or a GRU, whose input has been through its linear layer."""
        matrix, offsets, gates = self.reader.use(weight), self.reader.use(bias), self.width
        size = gates // (4 if op is Op.LSTM else 3)
        if (matrix.shape, offsets.shape, gates % size) != ((gates, size), (gates,), 0):
            raise CannotFuse("its weights do not fit each other")
        return self.then(op, matrix, offsets, size)

    def argmax(self, choices: Sequence[int], starts: Sequence[int]) -> "Chain":
        """Gives the best of each group of `choices`, counted from its start."""
        if any(abs(start) + n > 1 << 24 for start, n in zip(starts, choices, strict=True)):
            raise CannotFuse("its actions are too large for float32")
        logits = self.expecting((sum(choices),))
        best = logits.then(Op.ARGMAX, tuple(choices), tuple(starts), len(choices))
        return dataclasses.replace(best, gives_integers=True)
