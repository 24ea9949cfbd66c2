"""`remap`: adds, drops and reorders a module's features, and keeps its policy."""

import copy
import functools
import itertools
import warnings
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import NoReturn, TypeVar

from torch import Tensor, nn

from torchnorm.info.policy_info import carry
from torchnorm.info.step_model import MAX_COLUMNS, StepModel, new_step_model, vector_entries
from torchnorm.normalizers.base import learned_buffers
from torchnorm.normalizers.concat import ConcatObs
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.stats import is_learning
from torchnorm.spaces import Path, entry_text
from torchnorm.tuning.changes import Change, read_changes
from torchnorm.tuning.designs import changed_design
from torchnorm.tuning.input_layers import Inputs, Layers, Leaves, Reader, inputs_of
from torchnorm.tuning.keeping import is_being_kept
from torchnorm.tuning.trials import Entries, require_known_readers, require_same_outputs

Module = TypeVar("Module", bound=nn.Module)
Changes = dict[Path, Change]
Sources = list[int | None]
_NO_STEP_MODEL = (
    "The step model knows nothing of the new features, and is dropped. Training, or "
    "torchnorm.save(module, path, env=env), fits a new one."
)


def remap(
    module: Module,
    sources: object,
    *,
    key: Hashable = None,
    layers: Layers = None,
    space: object = None,
) -> Module:
    """Give a trained module other features, in place, and return it. It acts as it did before.

    A new feature gets blank statistics and weights of 0. A dropped one is held at its mean. Make
    optimizers and target networks afterwards: an older optimizer raises an error.

    Args:
        module: An agent, or a module with one `ObsNorm`.
        sources: For each new feature its old index, or None if it is new. For an agent that has
            names, the new list of names. For a dict observation, also a dict of such lists, in
            which a new key adds an entry and an empty list drops one.
        key: The entry of a dict observation that `sources` is for. A tuple is a nested key.
        layers: The `nn.Linear` layers that read the normalizer, or their names. They are known for
            the built-in networks, and where they follow it in an `nn.Sequential`. For layers that
            also read something else, give a dict with the column where the observation starts.
        space: The new observation space, for its shapes and bounds.
    """
    inputs = inputs_of(module, layers, key)
    changes = read_changes(inputs, sources, key, space)
    _require_possible(inputs, changes)
    require_known_readers(inputs)
    require_same_outputs(inputs, functools.partial(_try_out, changes))
    for remark in _apply(inputs, changes):
        warnings.warn(remark, stacklevel=2)
    return module


def _try_out(changes: Changes, trial: Inputs, entries: Entries) -> tuple[Entries, Entries]:
    """Changes a copy. Gives observations with all that is dropped at its mean, in both forms."""
    old, new, example = dict(entries), dict(entries), next(iter(entries.values()))
    for path, change in changes.items():
        values = old.get(path, example[:, :0].float()).flatten(1)
        if path in old:
            norm, dropped = (
                trial.leaf_norms.get(path),
                sorted({*range(values.shape[1])} - {*change.sources}),
            )
            values[:, dropped] = (
                0 if norm is None else norm.running_mean.flatten()[dropped].to(values)
            )
        if change.leaf is None:
            del new[path]
        else:
            new[path] = _gathered(values, change.sources, 0.3).reshape(-1, *change.leaf.shape)
    _apply(trial, changes)
    return old, new


def _apply(inputs: Inputs, changes: Changes) -> list[str]:
    """Makes the changes, and gives what the user should know about them."""
    agent = inputs.agent
    design = None if agent is None else changed_design(agent, changes)
    old_leaves, old_vectors = inputs.leaves, _modelled_entries(inputs)
    old_columns = [reader.columns(old_leaves) for reader in inputs.readers]
    remarks = [*_remarks(inputs, changes)]

    with inputs.changing_weights():
        _change_normalizer(inputs, changes)
        _change_joiners(inputs, changes, old_leaves)
        if agent and design:
            agent._take_inputs(design.obs_spec, design.options)
            agent.names, agent._env_record = design.names, None
        for reader, columns in zip(inputs.readers, old_columns, strict=True):
            _change_layer(reader, columns, reader.columns(inputs.leaves), changes)
        carry(inputs.module, None, None)  # what its file knew is about the old features
        if not _follow_with_step_models(inputs, old_vectors, changes):
            remarks.append(_NO_STEP_MODEL)
    for path in changes.keys() & inputs.leaf_norms.keys():
        inputs.leaf_norms[path]._links.remapped_layers = weakref.WeakSet(
            r.layer for r in inputs.readers
        )
    return remarks


def _require_possible(inputs: Inputs, changes: Changes) -> None:
    if is_being_kept(inputs.norm):
        raise RuntimeError("Call remap before or after keeping_outputs, not inside it.")
    leaves, norms = inputs.leaves, inputs.leaf_norms
    dropped = {path for path, change in changes.items() if change.leaf is None}
    added = changes.keys() - leaves.keys()
    if not all(len(path) == 1 and isinstance(path[0], str) for path in dropped | added):
        raise ValueError(
            "Only the outermost entries of a dict, by their names, can be dropped or added."
        )
    if norms and not added and norms.keys() <= dropped:
        raise ValueError("That would leave the normalizer no entry.")
    growth = sum(len(change.sources) for change in changes.values())
    growth -= sum(leaves[path].size for path in changes.keys() - added)
    for model in (part for part in inputs.module.modules() if isinstance(part, StepModel)):
        if len(model.mean) + 2 * growth > MAX_COLUMNS:
            raise ValueError(
                "The module's StepModel cannot take so many features. Remove it first."
            )
    for reader in inputs.readers:
        if reader.columns(leaves).keys() <= dropped:
            raise ValueError(f"That would leave the layer {reader.name!r} nothing to read.")
        if added and isinstance(reader.joiner, tuple):
            raise ValueError(f"The layer {reader.name!r} reads one entry, so none can be added.")
    for path in changes.keys() - added:
        inputs.require_reader(path)
        followers = norms[path]._links.remapped_layers if path in norms else None
        if followers and followers.isdisjoint(reader.layer for reader in inputs.readers):
            raise ValueError(
                "This normalizer has been remapped already, with other layers. Start again from "
                "the saved state, and remap one module that holds all networks that share it."
            )


def _remarks(inputs: Inputs, changes: Changes) -> Iterator[str]:
    leaves, norms, agent = inputs.leaves, inputs.leaf_norms, inputs.agent
    sees_less = agent is not None and agent._actor_spec != agent._obs_spec
    for path, change in changes.items():
        kept = set(change.sources) - {None}
        if path in leaves and path not in norms and len(kept) < leaves[path].size:
            yield (
                f"{entry_text(path)} has no statistics, so what is dropped from it is "
                "held at 0, and not at its mean."
            )
        if path not in leaves and sees_less:
            yield (
                f"The actor now needs {entry_text(path)} too. Give features that are only for "
                "the critic to one of its own entries."
            )
        norm = norms.get(path) if path in leaves else next(iter(norms.values()), None)
        if None in change.sources and norm is not None and not is_learning(norm):
            yield (
                f"The statistics of {entry_text(path)} have stopped learning, so its new "
                "features will not be normalized. Call unfreeze(), or limit_count() after until=."
            )


def _gathered(values: Tensor, sources: Sources, blank: float) -> Tensor:
    """Along the last dimension."""
    padded = nn.functional.pad(values, (0, 1), value=blank)
    return padded[..., [values.shape[-1] if i is None else i for i in sources]]


def _change_normalizer(inputs: Inputs, changes: Changes) -> None:
    if (norm := inputs.norm) is None:
        return
    leaves, norms = inputs.leaves, inputs.leaf_norms
    template = min(norms.values(), key=lambda leaf: len(leaf._sample().shape))  # for its settings
    for path, change in sorted(changes.items(), key=lambda item: item[1].leaf is None):
        if change.leaf is None:
            norm._set_entry(path[0], None)
        elif path not in leaves:
            norm._set_entry(path[0], copy.deepcopy(template)._resized(change.leaf))
        elif path in norms:
            _change_statistics(norms[path], change)


def _change_statistics(norm: ObsNorm, change: Change) -> None:
    assert change.leaf is not None
    old, shape = learned_buffers(norm), change.leaf.shape
    norm._resized(change.leaf)._overwrite_learned(
        {
            name: _gathered(old[name].flatten(), change.sources, blank).reshape(shape)
            for name, blank in norm._LEARNED.items()
        }
    )
    norm._sync_history.mark()
    norm._alerts.start_over(norm.skipped_count)


def _change_joiners(inputs: Inputs, changes: Changes, old: Leaves) -> None:
    """The user's own. An agent sees to its built-in ones."""
    for joiner in {reader.joiner for reader in inputs.readers}:
        if isinstance(joiner, ConcatObs):
            for path, change in changes.items():
                if path in joiner._widths() or path not in old:
                    joiner._set_entry(path, change.leaf)


def _change_layer(
    reader: Reader, old: dict[Path, range], new: dict[Path, range], changes: Changes
) -> None:
    if not changes.keys() & {*old, *new}:
        return
    layer, end = reader.layer, max(columns.stop for columns in old.values())
    sources = [*range(reader.start), *_joined(old, new, changes), *range(end, layer.in_features)]
    weight = layer.weight
    layer.weight = nn.Parameter(_gathered(weight, sources, 0).contiguous(), weight.requires_grad)
    layer.in_features = len(sources)
    weight.__class__ = _Replaced


def _joined(old: dict[Path, range], new: Mapping[Path, object], changes: Changes) -> Sources:
    """The sources of entries that lie side by side. `old` has each one's columns."""
    sources: Sources = []
    for path in new:
        own = changes[path].sources if path in changes else range(len(old[path]))
        sources += [None if i is None else old[path][i] for i in own]
    return sources


class _Replaced(nn.Parameter):
    """A weight that no layer has any more. Every optimizer reads one of these attributes."""

    def _refuse(self) -> NoReturn:
        raise RuntimeError(
            "torchnorm.remap has replaced this weight, so training it would change nothing. Make "
            "a new optimizer or trainer."
        )

    grad = requires_grad = property(_refuse)


def _modelled_entries(inputs: Inputs) -> Leaves:
    if inputs.agent is not None:
        return dict(vector_entries(inputs.agent._actor_spec).leaves())
    return {path: leaf for path, leaf in inputs.leaves.items() if len(leaf.shape) == 1}


def _follow_with_step_models(inputs: Inputs, old: Leaves, changes: Changes) -> bool:
    """False if what one of them had learned is lost."""
    agent, new = inputs.agent, _modelled_entries(inputs)
    if not changes.keys() & {*old, *new}:
        return True
    starts = itertools.accumulate((leaf.size for leaf in old.values()), initial=0)
    columns = dict(zip(old, itertools.starmap(range, itertools.pairwise(starts)), strict=True))
    for path in new.keys() - old.keys():  # it was no vector, if it was there at all
        changes = {**changes, path: Change([None] * new[path].size, new[path], None)}
    sources, size = _joined(columns, new, changes), sum(map(len, columns.values()))
    own = inputs.module.modules() if agent is None else [agent.step_model]
    models = [part for part in own if isinstance(part, StepModel)]
    learned = [model for model in models if model.count]
    for model in models:
        model._remap(sources if model.observation_size == size else [None] * len(sources))
    if agent is not None and not new_step_model(agent._actor_spec, agent._action_spec):
        agent._set_step_model(None)  # it would be too large
    return all(model.count for model in learned)
