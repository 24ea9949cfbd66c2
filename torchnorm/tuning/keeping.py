"""`keeping_outputs`: the statistics move, and the first layers make up for it."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from torchnorm.agents.base import Agent
from torchnorm.checking.findings import listing
from torchnorm.envs.names import feature_text
from torchnorm.normalizers.base import blank_buffers, learned_buffers
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.stats import centre_and_divisor, constant_features, resolution
from torchnorm.spaces import Path, path_text
from torchnorm.tuning.readers import Inputs, Layers, inputs_of

_BEING_KEPT: "weakref.WeakSet[ObsNorm]" = weakref.WeakSet()


def keeping_outputs(
    module: nn.Module, layers: Layers = None
) -> contextlib.AbstractContextManager[None]:
    """A context in which the observation statistics may change, and the module's outputs do not.

    On leaving it, also by an exception, the layers that read the normalizer are rescaled. The
    module then computes what it did before, except where a value was or is clipped. A feature that
    was constant until now starts with blank statistics, and gets weights of 0 if it has changed.

    Args:
        module: An agent, or a module with one `ObsNorm`.
        layers: As in `remap`.
    """
    return rescaling(inputs_to_keep(module, layers))


def inputs_to_keep(module: nn.Module, layers: Layers) -> Inputs:
    inputs = inputs_of(module, layers)
    if inputs.norm is None:
        raise ValueError("This agent does not normalize observations, so no statistics can move.")
    for path in inputs.leaf_norms:
        inputs.require_vector(path)
        if not any(path in reader.columns(inputs.leaves) for reader in inputs.readers):
            raise ValueError(f"No known layer reads observation{path_text(path)}. Give layers=.")
    if isinstance(inputs.module, Agent) and inputs.module.stacked_frames > 1:
        raise ValueError(
            "This agent stacks frames, and sees zeros for those before an episode's start. No "
            "rescaling keeps what it computes for them."
        )
    return inputs


def is_being_kept(norm: ObsNorm | None) -> bool:
    return norm is not None and norm in _BEING_KEPT


@contextlib.contextmanager
def rescaling(inputs: Inputs) -> Iterator[None]:
    assert inputs.norm is not None
    if is_being_kept(inputs.norm):  # the outer context rescales
        yield
        return
    before = {path: _Before(norm) for path, norm in inputs.leaf_norms.items()}
    _BEING_KEPT.add(inputs.norm)
    try:
        yield
    finally:
        _BEING_KEPT.discard(inputs.norm)
        revived = {path: _rescale(inputs, path, old) for path, old in before.items()}
        inputs.forget_what_is_stale()
        for path, features in revived.items():
            _warn_about_revived(inputs, path, features)


class _Before:
    """One entry's statistics on entering. Those of its constant features are set aside."""

    def __init__(self, norm: ObsNorm) -> None:
        self._norm, self._learned = norm, {n: b.clone() for n, b in learned_buffers(norm).items()}
        self.centre, self.divisor = centre_and_divisor(norm)
        self.was_constant = constant_features(norm) & (norm.running_count > 1)
        self._overwrite(self.was_constant, blank_buffers(norm))

    def put_back_unchanged(self) -> Tensor:
        """Restores the features that are as constant as they were, and gives the other ones."""
        norm = self._norm
        is_in_place = (norm.running_mean - self.centre).abs() <= resolution(self.centre)
        is_unchanged = (norm.running_count == 0) | (constant_features(norm) & is_in_place)
        count = self._learned["running_count"]
        if not self.was_constant.all():  # `limit_count` may have lowered the others'
            count = count.minimum(norm.running_count.max())
        self._overwrite(self.was_constant & is_unchanged, {**self._learned, "running_count": count})
        return self.was_constant & ~is_unchanged

    def _overwrite(self, features: Tensor, values: dict[str, Tensor]) -> None:
        if features.any():
            now = learned_buffers(self._norm)
            names = "running_mean", "running_var", "running_count"
            self._norm.overwrite_learned({n: values[n].where(features, now[n]) for n in names})
            self._norm.sync_history.mark()


@torch.no_grad()
def _rescale(inputs: Inputs, path: Path, before: _Before) -> list[int]:
    """Returns the features whose weights it has set to 0."""
    is_new = before.put_back_unchanged()
    centre, divisor = centre_and_divisor(inputs.leaf_norms[path])
    factor = (divisor / before.divisor).masked_fill(is_new, 0).flatten()
    shift = ((centre - before.centre) / before.divisor).masked_fill(is_new, 0).flatten()
    for reader in inputs.readers:
        if columns := reader.columns(inputs.leaves).get(path):
            weight, bias = reader.layer.weight[:, columns.start : columns.stop], reader.layer.bias
            bias.copy_(bias + weight.double() @ shift.to(weight.device))
            weight.copy_(weight * factor.to(weight.device))
    return is_new.flatten().nonzero().flatten().tolist()


def _warn_about_revived(inputs: Inputs, path: Path, features: list[int]) -> None:
    if features:
        names = inputs.names_at(path)
        warnings.warn(
            f"In observation{path_text(path)}, feature "
            f"{listing([feature_text(i, names) for i in features])} was constant until now, so "
            "its weights never learned. It starts anew, with weights of 0.",
            stacklevel=4,
        )
