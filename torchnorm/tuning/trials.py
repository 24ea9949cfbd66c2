"""Tries a change of the inputs on a copy of the module, and refuses one that moves its outputs."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from torchnorm.generators import own_randomness
from torchnorm.held import copy_without_graphs
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.stats import assign_statistics
from torchnorm.spaces import Path, pick
from torchnorm.tuning.input_layers import Inputs

Entries = dict[Path, Tensor]  # a batch of observations
Method = tuple[str, str]  # the path of a submodule, and the name of its method
_ROWS = 16
_ADVICE = "Only nn.Linear layers can follow a change. Name all that read it with layers=."


def require_known_readers(inputs: Inputs) -> None:
    """Refuses a module in which something else than the known layers reads the normalizer."""
    if inputs.norm is None or _is_stock(inputs):
        return
    modules = set(inputs.module.modules())
    if any(not modules.issuperset(n._links.tied_holders) for n in inputs.leaf_norms.values()):
        raise ValueError(
            "A target network is tied to this normalizer, and would not follow. Pass both "
            "networks, as in nn.ModuleList([online, target])."
        )
    known = {reader.layer for reader in inputs.readers}
    for (path, name), networks in _methods_with_the_normalizer(inputs):
        if not any(known & {*network.modules()} for network in networks):
            owner = type(inputs.module.get_submodule(path)).__name__
            raise ValueError(
                f"{owner}.{name} uses the normalizer and none of the known layers. {_ADVICE}"
            )
    _require_complete_layers(inputs)


def _is_stock(inputs: Inputs) -> bool:
    return inputs.agent is not None and inputs.agent._is_stock()


def _methods_with_the_normalizer(inputs: Inputs) -> Iterator[tuple[Method, list[nn.Module]]]:
    """Yields the user's methods that name both the normalizer and networks, with those networks."""
    for path, holder in inputs.module.named_modules():
        children = {name: child for name, child in holder._modules.items() if child is not None}
        for name, function in inspect.getmembers(type(holder), inspect.isfunction):
            if name.startswith("__") or function.__module__.startswith(("torch.", "torchnorm.")):
                continue
            named = [
                children[n] for n in inspect.unwrap(function).__code__.co_names if n in children
            ]
            networks = [child for child in named if next(child.parameters(), None) is not None]
            if networks and inputs.norm in named:
                yield (path, name), networks


def _calls(inputs: Inputs) -> list[Method]:
    """Gives all that may take an observation: those methods, and the module's own `forward`."""
    return [("", "forward"), *(method for method, _ in _methods_with_the_normalizer(inputs))]


def _require_complete_layers(inputs: Inputs) -> None:
    """Refuses, by a layer's name, if the calls show another list of layers or other columns."""
    trial, entries = _trial_copy(inputs)
    assert trial.norm is not None
    seen: list[tuple[str, Tensor]] = []
    for name, layer in trial.module.named_modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(lambda _, x, name=name: seen.append((name, x[0])))
    for method in _calls(inputs):
        _outputs(trial, method, entries)
    normalized = trial.norm(_nested(entries))
    readers = {reader.name: reader for reader in inputs.readers}
    for name, x in seen:
        columns = readers[name].columns(inputs.leaves) if name in readers else {}
        for path in (path for path in trial.leaf_norms if entries[path].ndim < 4):
            places = _places_of(pick(normalized, path).reshape(_ROWS, -1), x)
            if path in columns and columns[path].start not in places:
                raise ValueError(f"The layer {name!r} does not read the normalizer's output there.")
            if places and name not in readers:
                raise ValueError(f"The layer {name!r} reads the normalizer too. Add it to layers=.")


def _places_of(values: Tensor, x: Tensor) -> list[int]:
    """Gives the columns of `x` at which `values` begin."""
    if x.shape[:-1].numel() != len(values) or x.shape[-1] < values.shape[1]:
        return []
    windows = x.reshape(len(values), -1).float().unfold(1, values.shape[1], 1)
    matches = torch.isclose(windows, values[:, None].float(), rtol=1e-2, atol=1e-6).all(2).all(0)
    return matches.nonzero().flatten().tolist()


def require_same_outputs(
    inputs: Inputs, change: Callable[[Inputs, Entries], tuple[Entries, Entries]]
) -> None:
    """Refuses a change unless each call that takes an observation gives what it gave before.

    `change` changes a copy. It also turns observations into a pair, for before and after.
    """
    if _is_stock(inputs):
        return
    (before, entries), (after, _) = _trial_copy(inputs), _trial_copy(inputs)
    old_entries, new_entries = change(after, entries)
    for method in _calls(inputs):
        if not (old := _outputs(before, method, old_entries)):
            continue
        new = _outputs(after, method, new_entries)
        if len(new) != len(old) or not all(map(_are_close, old, new)):
            owner = type(inputs.module.get_submodule(method[0])).__name__
            raise ValueError(
                f"{owner}.{method[1]} would give other outputs, since more than the known layers "
                f"reads the observation. {_ADVICE}"
            )


def _are_close(old: Tensor, new: Tensor) -> bool:
    tolerance = max(1e-3, 10 * torch.finfo(old.dtype).eps) if old.is_floating_point() else 0
    if old.shape != new.shape:
        return False
    differs = ~torch.isclose(old.double(), new.double(), tolerance, tolerance, equal_nan=True)
    return int(differs.sum()) <= (not old.is_floating_point())  # an argmax may have a tie


def _trial_copy(inputs: Inputs) -> tuple[Inputs, Entries]:
    """Gives a copy with plain statistics, which magnify no rounding, and observations for it."""
    with torch.inference_mode(False):
        trial = copy_without_graphs(inputs)
    trial.module.eval()
    for norm in trial.leaf_norms.values():
        _give_plain_statistics(norm)
    weight, generator = inputs.readers[0].layer.weight, torch.Generator().manual_seed(0)
    entries = {}
    for path, leaf in trial.leaves.items():
        values = torch.rand(_ROWS, *leaf.shape, generator=generator, device="cpu") - 0.5
        lowest = torch.full(values.shape, int(leaf.kind != "Box" and leaf.low[0]), device="cpu")
        entries[path] = values.to(weight) if leaf.kind == "Box" else lowest.to(weight.device)
    return trial, entries


def _give_plain_statistics(norm: ObsNorm) -> None:
    mean = torch.linspace(-0.2, 0.3, norm.running_mean.numel(), device="cpu")
    assign_statistics(norm, mean=mean.reshape(norm.running_mean.shape), var=0.5, count=100)


def _nested(entries: Entries) -> Any:
    if () in entries:
        return entries[()]
    keys = dict.fromkeys(path[0] for path in entries)
    return {k: _nested({p[1:]: x for p, x in entries.items() if p[0] == k}) for k in keys}


def _outputs(inputs: Inputs, method: Method, entries: Entries) -> list[Tensor]:
    """Gives nothing for a method that fails, as one does that takes more than an observation."""
    call = getattr(inputs.module.get_submodule(method[0]), method[1])
    with own_randomness(0), torch.no_grad():
        try:
            return list(_tensors_in(call(_nested(entries))))
        except Exception:
            return []


def _tensors_in(output: object) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Distribution):
        yield from _tensors_in(vars(output))
    elif isinstance(output, dict | list | tuple):
        for item in output.values() if isinstance(output, dict) else output:
            yield from _tensors_in(item)
