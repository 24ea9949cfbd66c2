"""`keeping_outputs`: the statistics move, and the first layers make up for it."""

import contextlib
import copy
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from torchnorm.features import features_text
from torchnorm.normalizers.base import learned_buffers
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.stats import (
    assign_statistics,
    centre_and_divisor,
    constant_features,
    lower_count,
    overwrite_features,
    resolution,
)
from torchnorm.spaces import Path
from torchnorm.tuning.input_layers import Inputs, Layers, Reader, inputs_of
from torchnorm.tuning.trials import Entries, require_known_readers, require_same_outputs

_NEARLY_ZERO = 1e-300  # a variance of 0 without a count would be taken for damage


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
    inputs = inputs_of(module, layers)
    if inputs.norm is None:
        raise ValueError("This agent does not normalize observations, so no statistics can move.")
    for path in inputs.leaf_norms:
        inputs.require_vector(path)
        inputs.require_reader(path)
    if inputs.agent is not None and inputs.agent._stacked_frames > 1:
        raise ValueError(
            "This agent stacks frames, and sees zeros for those before an episode's start. No "
            "rescaling keeps what it computes for them."
        )
    if not is_being_kept(inputs.norm):  # an outer block may have named further layers
        require_known_readers(inputs)
        require_same_outputs(inputs, _move_statistics)
    return _rescaling(inputs)


def _move_statistics(trial: Inputs, entries: Entries) -> tuple[Entries, Entries]:
    with _rescaling(trial):
        for norm in trial.leaf_norms.values():
            assign_statistics(norm, mean=norm.running_mean - 0.4, var=norm.running_var * 3)
    return entries, entries


def is_being_kept(norm: ObsNorm | None) -> bool:
    return norm is not None and norm._links.kept_weights is not None


def copy_that_follows(network: nn.Module, norm: ObsNorm | None) -> nn.Module:
    """Copies a network, as for a target. `keeping_outputs` on `norm` then rescales both."""
    twin = copy.deepcopy(network)
    if norm is not None:
        pairs = zip(twin.modules(), network.modules(), strict=True)
        norm._links.layer_copies.update(pair for pair in pairs if isinstance(pair[0], nn.Linear))
    return twin


@contextlib.contextmanager
def _rescaling(inputs: Inputs) -> Iterator[None]:
    assert inputs.norm is not None
    links = inputs.norm._links
    is_outermost = links.kept_weights is None
    weights = links.kept_weights = {} if links.kept_weights is None else links.kept_weights
    known = {reader.layer for reader in weights}
    weights |= {r: r.layer.weight.detach().clone() for r in inputs.readers if r.layer not in known}
    if not is_outermost:
        yield
        return
    before = {path: _Before(norm) for path, norm in inputs.leaf_norms.items()}
    try:
        yield
    finally:
        links.kept_weights = None
        revived = {path: old.put_back_unchanged() for path, old in before.items()}
        _require_the_same(weights)
        with inputs.changing_weights():
            for path, old in before.items():
                _rescale(list(weights), inputs, path, old, revived[path])
        for path, is_new in revived.items():
            if is_new.any():
                warnings.warn(
                    f"Until now, {features_text(path, is_new, inputs.names_at(path))} was "
                    "constant, so its weights never learned. It starts anew, with weights of 0.",
                    stacklevel=3,
                )


class _Before:
    """One entry's statistics on entering. Its constant features lose their count meanwhile."""

    def __init__(self, norm: ObsNorm) -> None:
        self._norm, self._learned = norm, {n: b.clone() for n, b in learned_buffers(norm).items()}
        self.centre, self.divisor = centre_and_divisor(norm)
        self._was_constant = constant_features(norm) & (norm.running_count > 1)
        if self._was_constant.any():
            var, count = norm.running_var.clamp(min=_NEARLY_ZERO), norm.running_count * 0
            overwrite_features(
                norm, self._was_constant, {"running_var": var, "running_count": count}
            )

    def put_back_unchanged(self) -> Tensor:
        """Restores the features that are as constant as they were, and gives the other ones."""
        norm, was_constant = self._norm, self._was_constant
        is_in_place = (norm.running_mean - self.centre).abs() <= resolution(self.centre)
        is_unchanged = (norm.running_count == 0) | (constant_features(norm) & is_in_place)
        if was_constant.any():
            others_count = norm.running_count.max()  # which `limit_count` may have lowered
            overwrite_features(norm, was_constant & is_unchanged, self._learned)
            if not was_constant.all():
                lower_count(norm, others_count)
        return was_constant & ~is_unchanged


def _require_the_same(weights: dict[Reader, Tensor]) -> None:
    for reader, weight in weights.items():
        if not torch.equal(reader.layer.weight, weight.to(reader.layer.weight)):
            raise RuntimeError(
                f"The layer {reader.name!r} has changed inside keeping_outputs, so nothing was "
                "rescaled. Change only the statistics there, and train or load outside it."
            )


def _rescale(
    readers: list[Reader], inputs: Inputs, path: Path, before: _Before, is_new: Tensor
) -> None:
    assert inputs.norm is not None
    centre, divisor = centre_and_divisor(inputs.leaf_norms[path])
    originals = inputs.norm._links.layer_copies
    factor = (divisor / before.divisor).masked_fill(is_new, 0).flatten()
    shift = ((centre - before.centre) / before.divisor).masked_fill(is_new, 0).flatten()
    for reader in readers:
        if columns := reader.columns(inputs.leaves).get(path):
            copies = [twin for twin, source in originals.items() if source is reader.layer]
            for layer in (reader.layer, *copies):
                weight = layer.get_parameter("weight")[:, columns.start : columns.stop]
                layer.get_parameter("bias").add_(weight.double() @ shift.to(weight.device))
                weight.mul_(factor.to(weight.device))
