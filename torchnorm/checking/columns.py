"""Names the columns of a table of observations."""

from collections.abc import Sequence

import numpy as np

from torchnorm.checking.findings import MOST_LISTED, Finding, listing
from torchnorm.envs.names import Names, feature_names, feature_text
from torchnorm.spaces import Path, Spec, path_text


class Columns:
    """The features of all entries of an observation, side by side."""

    def __init__(self, obs_spec: Spec, names: Names | None) -> None:
        leaves = obs_spec.leaves()
        self._names = [feature_names(names, path) for path, _ in leaves]
        self.given_names = [
            name
            for known, (_, leaf) in zip(self._names, leaves, strict=True)
            for name in known or [""] * leaf.size
        ]
        self._paths, sizes = [path for path, _ in leaves], [leaf.size for _, leaf in leaves]
        self._entry = np.repeat(np.arange(len(leaves)), sizes)
        self._starts = np.cumsum([0, *sizes])
        self.is_integer = np.repeat([np.dtype(leaf.dtype).kind != "f" for _, leaf in leaves], sizes)

    def name(self, column: int) -> str:
        entry = self._entry[column]
        path, index = self._paths[entry], column - self._starts[entry]
        text = f"feature {feature_text(index, self._names[entry])}"
        return f"{text} of {path_text(path)}" if path else text

    def names(self, columns: Sequence[int]) -> str:
        return listing([self.name(c) if i < MOST_LISTED else "" for i, c in enumerate(columns)])

    def finding(
        self, cause: str, message: str, columns: Sequence[int], sources: Sequence[int] = ()
    ) -> Finding:
        key: Path = ()
        entries, start = np.unique(self._entry[[*columns, *sources]]), 0
        if len(entries) == 1:
            key, start = self._paths[entries[0]], self._starts[entries[0]]
        features, origins = (tuple(int(c - start) for c in part) for part in (columns, sources))
        return Finding(cause, message, features, key, sources=origins)
