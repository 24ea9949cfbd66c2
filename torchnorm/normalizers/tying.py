"""Lets a target network use the online network's normalizers, in place of copies that go stale."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from torchnorm.normalizers.base import Normalizer, normalizers_in
from torchnorm.normalizers.value import PopArt


def tie(online: nn.Module, target: nn.Module) -> None:
    """Make a target network use the online network's normalizers, so that its own cannot go stale.

    From then on only `online.train()` and `online.eval()` set their mode. When you update the
    target, blend only its parameters: the normalizers' buffers are now the same tensors in both.

    Args:
        online: The network that learns.
        target: A copy of it, or a TorchRL loss that was made from it.
    """
    for network in (online, target):
        if not isinstance(network, nn.Module) or isinstance(network, Normalizer):
            raise TypeError(
                f"tie() takes two networks that hold normalizers, got {type(network).__name__}."
            )
    norms = outermost_normalizers(online)
    if not norms:
        raise ValueError(f"The online {type(online).__name__} holds no normalizer to tie.")
    for path, norm in norms.items():
        if isinstance(norm, PopArt):
            raise ValueError(
                f"The PopArt at {path!r} belongs with its own layer's weights and cannot be tied. "
                "Blend its buffers into the target along with them, and tie the other parts."
            )
    if copies := list(_functional_copies(target, list(norms.values()))):
        _tie_loss(target, copies)
    else:
        _tie_copy(norms, target)


def outermost_normalizers(network: nn.Module) -> dict[str, Normalizer]:
    """By path; a shared one appears under each. Those of a dict's entries are not listed."""
    found: dict[str, Normalizer] = {}
    for path, module in network.named_modules(remove_duplicate=False):
        if isinstance(module, Normalizer) and not path.startswith(tuple(f"{p}." for p in found)):
            found[path] = module
    return found


def _describe(norm: Normalizer) -> str:
    shapes = {name: tuple(b.shape) for name, b in norm.named_buffers() if name.endswith("count")}
    return f"{type(norm).__name__} with {shapes}"


def _tie_copy(norms: dict[str, Normalizer], target: nn.Module) -> None:
    copies = outermost_normalizers(target)
    if copies.keys() != norms.keys():
        raise ValueError(
            f"The online network has normalizers at {list(norms)}, and the target at "
            f"{list(copies)}. Tie the parts that correspond, such as an actor and its target."
        )
    for path, norm in norms.items():
        if _describe(norm) != _describe(copies[path]):
            raise ValueError(
                f"At {path!r} the online network has {_describe(norm)}, "
                f"and the target {_describe(copies[path])}."
            )
    for path, norm in norms.items():
        holder_path, _, name = path.rpartition(".")
        holder = target.get_submodule(holder_path)
        if copies[path] is not norm:  # else the holder may be the online network's own
            holder.add_module(name, norm)
            vars(holder)["train"] = partial(_train_all_but_normalizers, holder)
            for leaf in normalizers_in(norm):
                leaf._links.tie(holder, leaf.settings)


def _train_all_but_normalizers(holder: nn.Module, mode: bool = True) -> nn.Module:
    """Otherwise `target.eval()` would stop the online network's `observe` from learning."""
    modes = {norm: norm.training for norm in holder.children() if isinstance(norm, Normalizer)}
    type(holder).train(holder, mode)
    for norm, training in modes.items():
        norm.train(training)
    return holder


class _FunctionalCopy(NamedTuple):
    """A TorchRL loss swaps the tensors of `params` into its network for each call."""

    params: Any
    path: str
    norm: Normalizer


def _functional_copies(loss: nn.Module, norms: list[Normalizer]) -> Iterator[_FunctionalCopy]:
    for name, params in loss.named_children():
        network = vars(loss).get(name.removeprefix("target_").removesuffix("_params"))
        if isinstance(network, nn.Module) and hasattr(params, "to_module"):
            for path, norm in outermost_normalizers(network).items():
                if norm in norms:
                    yield _FunctionalCopy(params, path, norm)


def _tie_loss(loss: nn.Module, copies: list[_FunctionalCopy]) -> None:
    """With nothing to swap in, the network keeps its own statistics."""
    tied = getattr(loss, "tied_normalizers", nn.ModuleList())
    for copy in copies:
        key = tuple(copy.path.split("."))
        if key in copy.params.keys(include_nested=True):
            with copy.params.unlock_():
                del copy.params[key]
        if copy.norm not in tied:
            tied.append(copy.norm)
    loss.add_module("tied_normalizers", tied)  # so that the loss still saves and moves them
