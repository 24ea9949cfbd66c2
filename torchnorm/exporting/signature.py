"""What an exported file takes and gives, and what the writers of all formats share."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchnorm._compat.torch_internals import uncompiled
from torchnorm.spaces import Path, Spec, assemble, flat_name

_STATE = "the state"  # begins the path of a part that is no entry of the observation
InputNames = str | Sequence[str] | Mapping[str, str] | None


class Input(NamedTuple):
    name: str
    path: Path
    spec: Spec


class Signature:
    """Lists of input tensors are in the order of `inputs`, and have the batch first."""

    def __init__(
        self,
        spec: Spec,
        names: InputNames,
        batch_size: int | None,
        state: Mapping[str, tuple[int, ...]] | None = None,
        like: str | None = None,
    ) -> None:
        """`state` has the shapes of a `PassedState`, whose parts follow the observation."""
        self.spec, self.batch_size, self.like = spec, batch_size, like
        entries = [Input(flat_name(p) or "obs", p, leaf) for p, leaf in spec.leaves()]
        parts = [
            Input(f"{name}_in", (_STATE, name), Spec("Box", shape))
            for name, shape in (state or {}).items()
        ]
        self.state_paths = [part.path for part in parts]
        self.inputs = _renamed(entries + parts, names, _has_no_dict(spec) or len(entries) == 1)
        self.output_names: list[str] = []
        # By an input's path, the place of the output that it takes at the next step.
        self.next_outputs = {path: i + 1 for i, path in enumerate(self.state_paths)}

    @property
    def input_names(self) -> list[str]:
        return [entry.name for entry in self.inputs]

    def observation(self, inputs: Sequence[object]) -> Any:
        """The tensor, dict or tuple that the module takes, with the state if it has one."""
        by_path = {entry.path: x for entry, x in zip(self.inputs, inputs, strict=True)}
        obs = assemble(self.spec, (by_path[path] for path, _ in self.spec.leaves()))
        return (obs, [by_path[path] for path in self.state_paths]) if self.state_paths else obs

    def turned(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Takes inputs or outputs to Isaac Lab's layout, (layers, batch, size), or back from it."""
        return [
            x.transpose(0, 1) if self.like and self.state_paths and x.ndim == 3 else x
            for x in tensors
        ]

    @property
    def state_names(self) -> dict[str, str]:
        """For each input of the state, the output that it takes at the next step."""
        found = (entry for entry in self.inputs if entry.path in self.next_outputs)
        return {entry.name: self.output_names[self.next_outputs[entry.path]] for entry in found}

    def example(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """A batch to trace with. A size of 1 would be taken for a constant."""
        return [x[torch.arange(self.batch_size or 2) % len(x)] for x in inputs]

    def name_outputs(self, output: object, names: str | Sequence[str] | None) -> None:
        keys = [key for key, _ in _tensors_in(output)]
        if names is None:
            names = [key or (f"output_{i}" if i else "action") for i, key in enumerate(keys)]
            names[0] = "actions" if self.like else names[0]
            names[1 : 1 + len(self.state_paths)] = [f"{name}_out" for _, name in self.state_paths]
            while set(names) & set(self.input_names):
                names = [f"{name}_out" if name in self.input_names else name for name in names]
        self.output_names = [names] if isinstance(names, str) else list(names)
        if len(self.output_names) != len(keys):
            raise ValueError(f"The module has {len(keys)} output(s), but output_names is {names}.")
        names = self.input_names + self.output_names
        if not all(isinstance(name, str) and name for name in names):
            raise ValueError(f"The inputs' and outputs' names must be text, got {names}.")

    def require_distinct_names(self) -> None:
        names = self.input_names + self.output_names
        if len(set(names)) < len(names):
            raise ValueError(f"Two inputs or outputs would get the same name: {names}.")


def _has_no_dict(spec: Spec) -> bool:
    return spec.kind != "Dict" and all(_has_no_dict(entry) for _, entry in spec.entries)


def _renamed(entries: list[Input], names: InputNames, is_ordered: bool) -> list[Input]:
    defaults = [entry.name for entry in entries]
    if names is None:
        return entries
    if not isinstance(names, Mapping):
        given = [names] if isinstance(names, str) else list(names)
        # A dict's keys are sorted, so a list in the user's own order would swap inputs.
        if len(given) != len(entries) or not is_ordered:
            raise ValueError(f"Give input_names as a dict from {defaults} to yours, got {names}.")
        names = dict(zip(defaults, given, strict=True))
    if unknown := [name for name in names if name not in defaults]:
        raise ValueError(f"input_names renames {unknown}, but the inputs are {defaults}.")
    first = [entries[defaults.index(old)]._replace(name=new) for old, new in names.items()]
    return first + [entry for entry in entries if entry.name not in names]


def _tensors_in(output: object, key: str = "") -> Iterator[tuple[str, Tensor]]:
    """With the keys that lead to them, where dicts do."""
    if isinstance(output, Tensor):
        yield key, output
    elif isinstance(output, Mapping):
        for name, entry in output.items():
            yield from _tensors_in(entry, f"{key}/{name}" if key else str(name))
    elif isinstance(output, tuple | list) and output:
        for index, entry in enumerate(output):
            yield from _tensors_in(entry, f"{key}/{index}" if key else "")
    else:
        raise TypeError(
            f"An exported module must return tensors, alone or in tuples or dicts, but it gave a "
            f"{type(output).__name__}. Wrap it in a module that returns the action."
        )


def flat_outputs(output: object) -> list[Tensor]:
    return [tensor for _, tensor in _tensors_in(output)]


class ActingPart(nn.Module):
    """Calls a submodule or a method by its name, so that it follows the module into a copy."""

    def __init__(self, module: nn.Module, part: object) -> None:
        super().__init__()
        part = uncompiled(part)
        owner = getattr(part, "__self__", part)
        paths = [name for name, other in module.named_modules() if other is owner]
        if not paths:
            raise TypeError(
                "To export, policy= must be a submodule or a method of the module. A function "
                "would miss the copy that is exported."
            )
        method = getattr(part, "__name__", "") if owner is not part else ""
        self.module, self._path = module, ".".join(filter(None, ("module", paths[0], method)))

    @property
    def part(self) -> Any:
        return operator.attrgetter(self._path)(self)

    def forward(self, obs: object, **state: object) -> object:
        return self.part(obs, **state)


class Deployed(nn.Module):
    """The module as it is exported: it gives one tensor, or a flat tuple of them."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.training = module, False

    def forward(self, obs: Any) -> Any:
        outputs = flat_outputs(self.module(obs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


class FlatDeployed(Deployed):
    """The same, with one argument per entry of the observation."""

    def __init__(self, module: nn.Module, signature: Signature) -> None:
        super().__init__(module)
        self.signature = signature

    def forward(self, *inputs: Tensor) -> Any:
        signature = self.signature
        outputs = super().forward(signature.observation(signature.turned(inputs)))
        return tuple(signature.turned(outputs)) if isinstance(outputs, tuple) else outputs


class ExportRequest(NamedTuple):
    module: nn.Module
    signature: Signature
    example: list[Tensor]
    description: str
    metadata: dict[str, str]
    flat_inputs: bool
    opset: int | None
    keeps_state: bool  # inside a TorchScript file, which then has a `reset()`


Runner = Callable[[list[Tensor]], list[Tensor]]


class Written(NamedTuple):
    content: bytes
    run: Runner  # from the bytes, as a runtime would
