"""`obs_rms` and `return_rms`: gymnasium's view of the statistics, onto a module's buffers."""

import copy
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from torchnorm.normalizers.base import learned_buffers
from torchnorm.normalizers.inputs import as_tensor
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.stats import Moments, absorb_moments, assign_statistics

_FIELDS = ("mean", "var", "count")


class RmsView:
    """Stands in for gymnasium's `RunningMeanStd`. Arrays are read-only copies: assign to edit."""

    __slots__ = ("_mirror", "_norm")

    def __init__(self, norm: Moments) -> None:
        self._norm = norm
        self._mirror: Any = None  # an assigned object, which must see our changes

    def __copy__(self) -> "RmsView":
        """A shallow copy of gymnasium's is a snapshot, since its updates replace the arrays."""
        return RmsView(copy.deepcopy(self._norm))

    @property
    def norm(self) -> Moments:
        """The module whose buffers it shows."""
        return self._norm

    @property
    def mirror(self) -> Any:
        """The assigned object that gets a copy of every change, or None."""
        return self._mirror

    def attach(self, norm: Moments, mirror: object) -> None:
        self._norm, self._mirror = norm, mirror

    def _write(self, **fields: object) -> None:
        assign_statistics(self._norm, **fields)
        self.update_mirror()

    def update_mirror(self) -> None:
        if (mirror := self._mirror) is not None:
            mirror.mean, mirror.var, mirror.count = self.mean.copy(), self.var.copy(), self.count

    def _read(self, name: str) -> Any:
        array = self._norm.get_buffer(name).cpu().numpy()
        # Backed by bytes, so that the write flag cannot be switched back on.
        return np.frombuffer(array.tobytes()).reshape(array.shape)[()]

    @property
    def mean(self) -> Any:
        return self._read("running_mean")

    @mean.setter
    def mean(self, value: object) -> None:
        self._write(mean=value)

    @property
    def var(self) -> Any:
        return self._read("running_var")

    @var.setter
    def var(self, value: object) -> None:
        self._write(var=value)

    @property
    def count(self) -> float:
        return float(self._norm.running_count.max())

    @count.setter
    def count(self, value: float) -> None:
        self._write(count=value)

    def update(self, x: object) -> None:
        batch = np.ma.masked_invalid(np.asarray(x, np.float64))
        moments = (np.ma.filled(moment, 0.0) for moment in (batch.mean(0), batch.var(0)))
        self._add(*moments, batch.count(0))  # type: ignore[call-arg]

    def update_from_moments(self, batch_mean: Any, batch_var: Any, batch_count: Any) -> None:
        if not all(np.isfinite(value).all() for value in (batch_mean, batch_var, batch_count)):
            raise ValueError("The moments hold NaN or infinity.")
        self._add(batch_mean, batch_var, batch_count)

    def _add(self, mean: Any, var: object, count: object) -> None:
        like = self._norm.running_mean
        if np.shape(mean) != like.shape:
            raise ValueError(
                f"Expected samples of shape {tuple(like.shape)}, got {np.shape(mean)}."
            )
        given = {"running_mean": mean, "running_var": var, "running_count": count}
        moments = {name: as_tensor(value, like.device).double() for name, value in given.items()}
        absorb_moments(self._norm, {**moments, "skipped_count": torch.zeros_like(like)})
        self.update_mirror()


class RmsByKey(Mapping[Hashable, Any]):
    """For Dict and Tuple spaces. It is read-only: assign to an entry's fields, or the whole."""

    def __init__(self, entries: Mapping[Hashable, object]) -> None:
        self._entries = entries

    def __getitem__(self, key: Hashable) -> Any:
        return self._entries[key]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


class RmsSlot:
    """One wrapper's `obs_rms` or `return_rms`, with gymnasium's behaviour on assignment.

    There, the assigned object is shared from then on, and the replaced one keeps its numbers. An
    object whose memory we cannot share is listed in `foreign`, and copied to and from at each step.
    """

    def __init__(self, norm: Moments, borrowed: bool) -> None:
        self._borrowed = borrowed
        self._norm = norm
        self._views = self._new_views()
        self.foreign: list[tuple[RmsView, list[Any]]] = []  # with their mirror's last values

    def _new_views(self) -> dict[tuple[Hashable, ...], RmsView]:
        leaves = self._norm._leaves() if isinstance(self._norm, ObsNorm) else [((), self._norm)]
        return {path: RmsView(leaf) for path, leaf in leaves}

    def get(self, path: tuple[Hashable, ...] = ()) -> Any:
        self.pull()
        if path in self._views:
            return self._views[path]
        keys = [other[len(path)] for other in self._views if other[: len(path)] == path]
        return RmsByKey({key: self.get((*path, key)) for key in keys})

    def set(self, value: Any) -> None:
        sources = {}
        for path, view in self._views.items():
            source = value
            for key in path:
                source = source[key]
            if not all(hasattr(source, field) for field in _FIELDS):
                raise TypeError(f"Expected an object with mean, var and count, got {source!r}.")
            # A trial on a copy, so that an error changes nothing.
            assign_statistics(copy.deepcopy(view.norm), **_fields(source))
            sources[path] = source
        replaced, self._views, self.foreign = self._views, self._new_views(), []
        for path, source in sources.items():
            if isinstance(source, RmsView) and source.norm is self._views[path].norm:
                self._views[path] = source
            else:
                self._adopt(self._views[path], source, replaced[path])

    def _adopt(self, view: RmsView, source: object, replaced: RmsView) -> None:
        norm = view.norm
        replaced.attach(copy.deepcopy(norm), mirror=None)
        if not self._borrowed:  # an agent's buffers must keep their addresses; ours may change
            copies = learned_buffers(replaced.norm)
            _use_buffers(replaced.norm, learned_buffers(norm))
            _use_buffers(norm, copies)
            if isinstance(source, RmsView) and _interchangeable(source.norm, norm):
                _use_buffers(norm, learned_buffers(source.norm))
                norm._sync_history.mark()
                return
        assign_statistics(norm, **_fields(source))
        view.attach(norm, mirror=source)
        self.foreign.append((view, _values(source)))

    def pull(self) -> None:
        """Take over what was changed in assigned objects whose memory we cannot share."""
        for view, seen in self.foreign:
            if not all(map(np.array_equal, values := _values(view.mirror), seen)):
                assign_statistics(view.norm, **_fields(view.mirror))
                seen[:] = values

    def push(self) -> None:
        for view, seen in self.foreign:
            view.update_mirror()
            seen[:] = _values(view.mirror)


def _use_buffers(norm: Moments, buffers: dict[str, torch.Tensor]) -> None:
    for name, buffer in buffers.items():
        norm.register_buffer(name, buffer)


def _fields(source: object) -> dict[str, object]:
    return {field: getattr(source, field) for field in _FIELDS}


def _values(source: object) -> list[Any]:
    return [np.array(value) for value in _fields(source).values()]


def _interchangeable(a: Moments, b: Moments) -> bool:
    traits = [(type(n), n.running_mean.shape, n.running_mean.device) for n in (a, b)]
    return traits[0] == traits[1]
