"""Finds the linear layers that read a module's normalized observations, and their columns."""

import collections
import contextlib
import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from torchnorm import options
from torchnorm._compat.torch_internals import uncompiled, uncompiled_key
from torchnorm.agents.base import Agent
from torchnorm.agents.encoders import Encoder, LayoutEncoder
from torchnorm.agents.networks import Network
from torchnorm.agents.off_policy import TwinCritic
from torchnorm.agents.recurrent_network import RecurrentNetwork
from torchnorm.features import feature_names
from torchnorm.normalizers.concat import ConcatObs
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.roles import observation_norms
from torchnorm.spaces import Path, Spec, entry_text, paths_under

Layer = nn.Module | str
Layers = Layer | Iterable[Layer] | Mapping[Any, int] | None
Joiner = ConcatObs | Encoder | LayoutEncoder
Leaves = dict[Path, Spec]
_KEEP_COLUMNS = nn.Identity, nn.Flatten, nn.Dropout


@dataclasses.dataclass(frozen=True)
class Reader:
    name: str
    layer: nn.Linear
    joiner: Joiner | Path  # what lays the entries side by side, or the one entry that it reads
    start: int = 0

    def columns(self, leaves: Leaves) -> dict[Path, range]:
        """Where each entry is in the layer's input."""
        if isinstance(self.joiner, tuple):
            widths = {self.joiner: leaves[self.joiner].size}
        else:
            widths = self.joiner._widths()
        columns, start = {}, self.start
        for path, width in widths.items():
            columns[path], start = range(start, start + width), start + width
        return columns


@dataclasses.dataclass(frozen=True)
class Inputs:
    """How observations enter a module."""

    module: nn.Module
    agent: Agent | None  # the module again, if it is one
    norm: ObsNorm | None
    readers: list[Reader]

    @property
    def leaves(self) -> Leaves:
        return _leaves(self.agent, self.norm)

    @property
    def leaf_norms(self) -> dict[Path, ObsNorm]:
        return {} if self.norm is None else dict(self.norm._leaves())

    def names_at(self, path: Path) -> list[str] | None:
        return None if self.agent is None else feature_names(self.agent.names, path)

    def require_vector(self, path: Path) -> None:
        leaf, norm = self.leaves[path], self.leaf_norms.get(path)
        if len(leaf.shape) > 2 or (norm is not None and norm.running_mean.shape != leaf.shape):
            raise ValueError(
                f"{entry_text(path)} is an image, of shape {leaf.shape}. Only features "
                "that a linear layer reads can be changed."
            )

    def require_reader(self, path: Path) -> None:
        if not any(path in reader.columns(self.leaves) for reader in self.readers):
            raise ValueError(f"No known layer reads {entry_text(path)}. Give layers=.")

    @contextlib.contextmanager
    def changing_weights(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            if self.agent is not None:
                stack.enter_context(self.agent._rearranging())
                self._forget_what_is_stale(self.agent)
            yield

    def _forget_what_is_stale(self, agent: Agent) -> None:
        """What an importer found for the layers' old weights. A trainer starts these anew."""
        if found := agent._inheritance:
            changed = {uncompiled_key(f"{reader.name}.weight") for reader in self.readers}
            averages = {k: v for k, v in found.get("adam", {}).items() if k not in changed}
            kept = {name: value for name, value in found.items() if name != "targets"}
            agent._inheritance = {**kept, "adam": averages}


def inputs_of(module: nn.Module, layers: Layers, key: Hashable = None) -> Inputs:
    """`key` is the entry that named layers read, if no `ConcatObs` joins the entries."""
    if not isinstance(module := uncompiled(module), nn.Module):
        raise options.not_a_module(module)
    agent = module if isinstance(module, Agent) else None
    norm = _only_normalizer(module) if agent is None else agent.obs_norm
    leaves, names = _leaves(agent, norm), {layer: n for n, layer in module.named_modules()}
    if agent is not None:
        found = _agents_readers(agent, names)
    else:
        found = _readers_in_sequences(norm, leaves, names)
    readers, unknown = {}, []
    for one in found:
        if isinstance(one, Reader):
            readers[one.layer] = one
        else:
            unknown.append(one)
    for layer, start in _named(module, layers, names).items():
        if layer not in readers:
            joiner = _joiner_near(module, names[layer], leaves, key)
            readers[layer] = _checked_reader(names, layer, joiner, leaves, start)
    need_a_reader = [*unknown, module]
    for holder in need_a_reader:
        if not any(layer in readers for layer in holder.modules()):
            raise ValueError(
                f"Cannot tell which layers of {names[holder] or type(holder).__name__} read the "
                "normalized observation. Name those nn.Linear layers with layers=."
            )
    inputs = Inputs(module, agent, norm, list(readers.values()))
    _require_rescalable_layers(inputs)
    return inputs


def _leaves(agent: Agent | None, norm: ObsNorm | None) -> Leaves:
    if agent is not None:
        return dict(agent._obs_spec.leaves())
    assert norm is not None
    return {path: leaf._spec for path, leaf in norm._leaves()}


def _only_normalizer(module: nn.Module) -> ObsNorm:
    for name, part in module.named_modules():
        if isinstance(part, Agent):
            raise ValueError(f"The module holds an agent, as {name!r}. Pass the agent itself.")
    norms = observation_norms(module)
    if len(norms) != 1 or module in norms:
        raise ValueError(
            f"Expected a module with one ObsNorm and the layers that read it, but this "
            f"{type(module).__name__} holds {[n for n in norms.values() if n] or 'none'}. "
            "Pass each normalizer's part by itself, with all networks that share it."
        )
    return next(iter(norms))


def _agents_readers(agent: Agent, names: dict[nn.Module, str]) -> Iterator[Reader | nn.Module]:
    """Yields readers, and networks whose readers must be named. So does the next function."""
    for network in (uncompiled(getattr(agent, role)) for role in agent._ROLES):
        if isinstance(network, RecurrentNetwork):
            firsts = network.input_layers()
        elif isinstance(network, Network | TwinCritic):
            heads: Any = network.heads if isinstance(network, TwinCritic) else [network.layers]
            firsts = [(head[0], 0) for head in heads]
        else:
            yield network
            continue
        for first, start in firsts:
            if isinstance(first, nn.Linear) and isinstance(network.encoder, Joiner):
                yield Reader(names[first], first, network.encoder, start)
            else:
                yield network


def _readers_in_sequences(
    norm: ObsNorm | None, leaves: Leaves, names: dict[nn.Module, str]
) -> Iterator[Reader | nn.Module]:
    for sequence in (part for part in names if isinstance(part, nn.Sequential)):
        steps = _steps_of(sequence)
        if norm not in steps or not (after := steps[steps.index(norm) + 1 :]):
            continue
        joiner: Joiner | Path = after.pop(0) if isinstance(after[0], ConcatObs) else ()
        if after and isinstance(after[0], nn.Linear) and (joiner != () or () in leaves):
            yield _checked_reader(names, after[0], joiner, leaves, None)
        elif after:
            yield sequence


def _steps_of(module: nn.Module) -> list[Any]:
    """What a sequence calls in turn, without the layers that leave each column where it is."""
    if isinstance(module, nn.Sequential):
        return [step for part in module for step in _steps_of(part)]
    return [] if isinstance(module, _KEEP_COLUMNS) else [module]


def _named(
    module: nn.Module, layers: Layers, names: dict[nn.Module, str]
) -> dict[nn.Linear, int | None]:
    """Each layer, with its first column of observations if that was given."""
    if isinstance(layers, str | nn.Module) and not isinstance(layers, nn.ModuleList):
        layers = [layers]
    starts: Mapping[Any, Any] = (
        layers if isinstance(layers, Mapping) else dict.fromkeys(layers or ())
    )
    by_name, named = dict(module.named_modules(remove_duplicate=False)), {}
    for given, start in starts.items():
        layer = by_name.get(given) if isinstance(given, str) else given
        if layer not in names or not isinstance(layer, nn.Linear):
            linears = [name for part, name in names.items() if isinstance(part, nn.Linear)]
            raise ValueError(f"layers= has {given!r}, which is none of its nn.Linears: {linears}.")
        named[layer] = start
    return named


def _joiner_near(module: nn.Module, name: str, leaves: Leaves, key: Hashable) -> Joiner | Path:
    if () in leaves:
        return ()
    built_in = {
        part
        for encoder in module.modules()
        if isinstance(encoder, Encoder | LayoutEncoder)
        for part in encoder.modules()
    }
    joiners: list[ConcatObs] = []
    while name and not joiners:
        name = name.rpartition(".")[0]
        parts = module.get_submodule(name).modules()
        joiners = [part for part in parts if isinstance(part, ConcatObs) and part not in built_in]
    if len(joiners) == 1:
        return joiners[0]
    paths = list(leaves) if key is None else paths_under(key, list(leaves))
    if not joiners and len(paths) == 1:
        return paths[0]
    raise ValueError(
        "Cannot tell where the observation's entries are in the named layers' input. Join them "
        "with one ConcatObs, or pass key= for layers that read a single entry."
    )


def _checked_reader(
    names: dict[nn.Module, str],
    layer: nn.Linear,
    joiner: Joiner | Path,
    leaves: Leaves,
    start: int | None,
) -> Reader:
    reader = Reader(names[layer], layer, joiner, start or 0)
    width = sum(map(len, reader.columns(leaves).values()))
    spare = layer.in_features - width
    if not (spare == 0 if start is None else 0 <= start <= spare):
        raise ValueError(
            f"The layer {reader.name!r} has {layer.in_features} inputs, and the normalizer gives "
            f"{width}. If it also reads something else, such as actions, say at which column the "
            f"observation starts: layers={{{reader.name!r}: 0}}."
        )
    for steps in (_steps_of(part) for part in names if isinstance(part, nn.Sequential)):
        before = steps[: steps.index(layer)] if layer in steps else []
        if before and not isinstance(before[-1], ObsNorm | ConcatObs):
            raise ValueError(
                f"The layer {reader.name!r} does not read the normalizer, but a "
                f"{type(before[-1]).__name__}."
            )
    return reader


def _require_rescalable_layers(inputs: Inputs) -> None:
    layers = (part for part in inputs.module.modules() if isinstance(part, nn.Linear))
    uses = collections.Counter(id(p) for layer in layers for p in layer.parameters(recurse=False))
    for reader in inputs.readers:
        weight, bias = reader.layer.weight, reader.layer.bias
        if bias is None:
            flaw = "has no bias, which must take up a change of the mean"
        elif not (type(weight) is type(bias) is nn.Parameter):
            flaw = "has a parametrization, such as weight or spectral norm. Remove that first"
        elif uses[id(weight)] > 1:
            flaw = "shares its weight with another layer"
        else:
            continue
        raise ValueError(f"The layer {reader.name!r} {flaw}.")
