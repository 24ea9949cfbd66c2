"""A checkpoint, and the config of the run that wrote it."""

import contextlib
import re
import reprlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchnorm import files, options
from torchnorm._compat.torch_internals import uncompiled_key
from torchnorm.files.foreign import ForeignFile, entries_of
from torchnorm.importers.state_dicts import Checkpoint, Unsaved
from torchnorm.importers.weights import Weights
from torchnorm.normalizers.obs import ObsNorm

GivenConfig = files.FilePath | Mapping[str, Any] | None
# Where people keep a run's config, from the checkpoint's folder. All but rsl_rl put their
# checkpoints in a folder inside the run's.
_CONFIGS = "params/agent.yaml", "agent.yaml", "config.yaml"
_FOLDERS = {"rsl_rl": (".",), "skrl": ("..", "."), "rl_games": ("..", ".")}
_SIGNS = {  # a key that only this library's checkpoints have
    "rsl_rl": r"(actor|student)_state_dict\.(mlp|cnns)\.|model_state_dict\.(log_)?std$",
    "skrl": r"policy\.(log_std_parameter|\w+_container\.)",
    "rl_games": r"model\.a2c_network\.",
}


def library_of(content: object) -> str | None:
    """Whose checkpoint it is, if it is one of these libraries'."""
    keys = list(map(uncompiled_key, entries_of(content))) if isinstance(content, dict) else []
    return next((n for n, sign in _SIGNS.items() if any(re.match(sign, k) for k in keys)), None)


class Config:
    """Reaches into nested settings by dotted keys, and names the key in each error."""

    def __init__(self, settings: Mapping[str, object]) -> None:
        self._settings = settings

    def get(self, key: str, default: object = None) -> Any:
        found: Any = self._settings
        for part in key.split("."):
            if isinstance(found, list | tuple) and part.isdigit():
                found = found[int(part)] if int(part) < len(found) else None
            else:
                found = found.get(part) if isinstance(found, Mapping) else None
        return default if found is None else found

    def refusal(self, key: str, wanted: str) -> ValueError:
        found = "nothing" if self.get(key) is None else reprlib.repr(self.get(key))
        return ValueError(f"its config has {found} as {key}, and torchnorm imports {wanted}.")

    def activation(self, key: str, choices: Collection[str]) -> str | None:
        """Gives the name in lower case, or None if the config has none."""
        if (value := self.get(key)) is not None and str(value).lower() not in choices:
            raise self.refusal(key, f"only {', '.join(choices)}")
        return None if value is None else value.lower()

    def choice(self, key: str, choices: Collection[Any], default: object = None) -> Any:
        value = self.get(key, default)
        if not isinstance(value, str | bool) or value not in choices:
            raise self.refusal(key, f"only {', '.join(map(str, choices))}")
        return value

    def number(self, key: str) -> float | None:
        """YAML reads 3e-4 as text."""
        if (value := self.get(key)) is None:
            return None
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            if (number := float(value)) >= 0:
                return number
        raise self.refusal(key, "a number, 0 or more")

    def limit(self, key: str) -> float | None:
        """None for no limit."""
        return value if options.is_number(value := self.number(key)) else None

    def texts(self, key: str) -> tuple[str, ...]:
        value = self.get(key, ())
        if not isinstance(value, list | tuple) or not all(type(item) is str for item in value):
            raise self.refusal(key, "a list of names")
        return tuple(value)

    def require_sizes(self, key: str, sizes: list[int], inputs: int) -> None:
        """A config from another run could have another activation too."""
        stated = self.get(key, sizes)
        is_list = isinstance(stated, list | tuple)
        if not is_list or [inputs if size == -1 else size for size in stated] != sizes:
            raise ValueError(
                f"its weights have hidden layers of {sizes}, but its config has "
                f"{reprlib.repr(stated)} as {key}. Is that from another run?"
            )


class Run:
    """A checkpoint with its config. `entries` has all of its values by dotted key."""

    def __init__(self, checkpoint: ForeignFile, config: Mapping[str, object]) -> None:
        self.config, self.has_config = Config(config), bool(config)
        self.entries = {uncompiled_key(k): v for k, v in entries_of(checkpoint.content).items()}
        self._tensors = {uncompiled_key(k): v for k, v in checkpoint.tensors().items()}
        self._normalizers = Checkpoint(self._tensors, torch.as_tensor)

    def tensors(self, owner: str) -> dict[str, Tensor]:
        start = f"{owner}."
        return {key: value for key, value in self._tensors.items() if key.startswith(start)}

    def weights(self, *owners: str) -> Weights:
        """Those of these networks, without their normalizers."""
        normalizers = tuple(f"{name}." for name in self._normalizers.found)
        found = {key: value for owner in owners for key, value in self.tensors(owner).items()}
        if key := next((key for key in found if re.search(r"cnn|conv\d", key)), None):
            raise ValueError(
                f"its policy is convolutional ({key}), which is not imported. "
                "importers.from_state_dict reads its statistics."
            )
        return Weights({key: v for key, v in found.items() if not key.startswith(normalizers)})

    def normalizer(self, *names: str, settings: Unsaved | None = None) -> ObsNorm | None:
        """The first of these that it has."""
        name = next((name for name in names if name in self._normalizers.found), None)
        return None if name is None else self._normalizers.obs_norm(name, settings or Unsaved())

    def require_config(self) -> None:
        if not self.has_config:
            raise ValueError(
                "weights record neither their activation nor any clipping, and there is no "
                f"{' or '.join(_CONFIGS)} in its folder or the one above. Give the run's config= "
                "(--config), which activation= alone cannot replace."
            )

    def require_normalizer(self, key: str, norm: ObsNorm | None) -> None:
        """The flag `key` must say whether there is one."""
        if isinstance(is_on := self.config.get(key), bool) and is_on != (norm is not None):
            has = "has no" if norm is None else "has"
            raise ValueError(
                f"it {has} statistics where its config has {key}: {is_on}. "
                "Is that from another run?"
            )


def one_activation(
    stated: Collection[str | None], given: str | None, choices: Collection[str]
) -> str:
    """Gives the activation on which the config and the user agree."""
    if given is not None:
        given = str(options.one_of(*choices)("activation", str(given).lower()))
    if len(found := sorted(name for name in {*stated, given} if name is not None)) > 1:
        raise ValueError(
            f"an agent has one activation, but its config and activation= have {found}."
        )
    if not found:
        raise ValueError(
            "weights do not record their activation, and no config names it. Give activation= "
            "(--activation), such as elu, or the run's config= (--config)."
        )
    return found[0]


@contextlib.contextmanager
def opened_run(library: str, path: files.FilePath, config: GivenConfig) -> Iterator[Run]:
    """Any error inside the context names the checkpoint. Without a config, the run's is empty."""
    with files.blaming(path), files.open_for_reading(path) as file, torch.device("cpu"):
        checkpoint = ForeignFile(file)
        if library_of(checkpoint.content) != library:
            raise ValueError(
                f"it has no policy of {library}. `torchnorm inspect` shows what it is."
            )
        if config is None:
            folder = Path(path).expanduser().absolute().parent
            places = (folder / up / name for name in _CONFIGS for up in _FOLDERS[library])
            config = next((place for place in places if place.is_file()), None)
        if config is not None and not isinstance(config, Mapping):
            from torchnorm.files.configs import read_config

            config = read_config(config)
        yield Run(checkpoint, config or {})
