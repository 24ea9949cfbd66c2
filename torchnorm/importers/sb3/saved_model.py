"""What is in the `.zip` of an SB3 model. Nothing in it runs."""

import base64
import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

from torch import Tensor

from torchnorm import files
from torchnorm.files.foreign import MAX_TENSOR_BYTES, ForeignFile
from torchnorm.files.inert import MAX_BYTES, Described, operations, parse, real
from torchnorm.files.kinds import Kind, kind_of

# The attributes that `adapters.sb3.normalized` gives a model.
PROBE, CHANNELS = "torchnorm_probe", "torchnorm_channels"
NEEDS_STATISTICS = "torchnorm_needs_statistics"  # which `to_stock` gives its zip
_ADAPTER = "torchnorm.adapters.sb3_extractor.NormalizingExtractor"
_PICKLED = ":serialized:"
_CONSTANT_SCHEDULES = ("ConstantSchedule", "constant_fn.<locals>.func")


class SavedModel:
    def __init__(self, file: BinaryIO) -> None:
        if kind_of(file) is not Kind.SB3_MODEL:
            raise ValueError(
                "it is not an SB3 model, which is a zip file with a member 'data'. "
                "`torchnorm inspect` shows what it is."
            )
        self._archive = zipfile.ZipFile(file)
        self._data = json.loads(files.read_member(self._archive, "data", MAX_BYTES))

    def __contains__(self, name: str) -> bool:
        return name in self._data

    def json_value(self, name: str) -> Any:
        """An attribute of the model as JSON has it; None if it is absent."""
        return self._data.get(name)

    def attribute(self, name: str) -> Any:
        """The pickled form where there is one: the printed one abbreviates long arrays."""
        pickled = self._pickled(name)
        return self.json_value(name) if pickled is None else real(parse(pickled))

    def constant(self, name: str) -> Any:
        """A number, also one that SB3 has wrapped in a schedule. None for a real schedule."""
        if (pickled := self._pickled(name)) is None:
            return self.json_value(name)
        values = [value for _, value in operations(io.BytesIO(pickled))]
        numbers = {value for value in values if type(value) is float}
        is_constant = any(value in _CONSTANT_SCHEDULES for value in values if type(value) is str)
        return numbers.pop() if is_constant and len(numbers) == 1 else None

    def used_vec_normalize(self) -> bool | None:
        return used_vec_normalize(self._data)

    def adapter_arguments(self) -> dict[str, Any] | None:
        """Those of its `NormalizingExtractor`, if `adapters.sb3.normalized` made it."""
        kwargs = self.attribute("policy_kwargs") or {}
        extractor = kwargs.get("features_extractor_class")
        is_adapted = extractor is not None and class_path(extractor) == _ADAPTER
        return kwargs["features_extractor_kwargs"] if is_adapted else None

    def policy_state(self) -> dict[str, Tensor]:
        if (policy := self.member("policy.pth")) is None:
            raise ValueError("it lacks 'policy.pth', which holds an SB3 model's weights.")
        return policy.state_dict()

    def member(self, *names: str) -> ForeignFile | None:
        """The first of these `torch.save` files that it has."""
        for name in names:
            if name in self._archive.namelist():
                content = files.read_member(self._archive, name, MAX_TENSOR_BYTES)
                return ForeignFile(io.BytesIO(content))
        return None

    def _pickled(self, name: str) -> bytes | None:
        value = self.json_value(name)
        is_pickled = isinstance(value, dict) and _PICKLED in value
        return base64.b64decode(value[_PICKLED]) if is_pickled else None


def used_vec_normalize(attributes: Mapping[str, object]) -> bool | None:
    """None if a model does not show it. An off-policy one keeps a raw observation in any case."""
    if attributes.get(NEEDS_STATISTICS):
        return True
    if "n_steps" not in attributes or "buffer_size" in attributes:
        return None
    if not attributes.get("num_timesteps") or "_last_original_obs" not in attributes:
        return None
    return attributes["_last_original_obs"] is not None


def class_path(kind: object) -> str:
    """The import path of a pickled class. One that a script defined is `__main__.<name>`."""
    if not isinstance(kind, Described):
        raise ValueError(f"expected a class, found {type(kind).__name__}.")
    if kind.name.endswith("_class_setstate"):
        kind = kind.args[0]
    is_whole = kind.name.endswith("_make_skeleton_class") and type(kind.args[1]) is str
    return f"__main__.{kind.args[1][:80]}" if is_whole else str(kind.name)
