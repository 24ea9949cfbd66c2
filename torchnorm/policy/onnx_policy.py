"""A policy that exists as an ONNX file, and runs on onnxruntime."""

import dataclasses
import functools
import itertools
import json
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm.agents.stepping import Stepping, state_array
from torchnorm.files.exports import DESCRIPTION_NAME, onnx_model
from torchnorm.kernels.interface import unfit_state
from torchnorm.normalizers.inputs import CPU, Observation, as_tensor
from torchnorm.spaces import Path, Spec, pick, to_spec

_ACTION_NAMES = "actions", "action", "mu"


@dataclasses.dataclass(frozen=True)
class _Port:
    """An input or an output of the file."""

    name: str
    dims: tuple[int | None, ...]  # None for any size
    dtype: str
    batch_dim: int | None  # None where it takes one row, without a dimension for that

    @functools.cached_property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(size or 1 for dim, size in enumerate(self.dims) if dim != self.batch_dim)

    def fed(self, rows: np.ndarray) -> np.ndarray:
        rows = rows.reshape(-1, *self.row_shape).astype(self.dtype, copy=False)
        return rows[0] if self.batch_dim is None else _moved(rows, 0, self.batch_dim)

    def rows_of(self, values: np.ndarray) -> np.ndarray:
        return values[None] if self.batch_dim is None else _moved(values, self.batch_dim, 0)


def _moved(values: np.ndarray, source: int, target: int) -> np.ndarray:
    """`np.moveaxis` takes as long as a small network, even where nothing moves."""
    return values if source == target else np.moveaxis(values, source, target)


class OnnxPolicy(Stepping, nn.Module):
    """What `torchnorm.load` gives for an ONNX file. It has `act`, `reset` and `step`, as an agent.

    The pairs of an input `X_in` and an output `X_out` are its state. It takes any batch size.
    """

    def __init__(self, content: bytes) -> None:
        super().__init__()
        self._content, self._session = content, _session_for(content)
        metadata = self._session.get_modelmeta().custom_metadata_map
        self._description = dict(json.loads(metadata.get(DESCRIPTION_NAME, "{}")))
        inputs = {port.name: port for port in self._session.get_inputs()}
        outputs = {port.name: port for port in self._session.get_outputs()}
        pairs = {name: f"{name[:-3]}_out" for name in inputs if name.endswith("_in")}
        pairs = {a: b for a, b in pairs.items() if b in outputs} | self._description.get(
            "state", {}
        )
        self._entries = [_port(port, 0) for name, port in inputs.items() if name not in pairs]
        is_ours = "inputs" in self._description
        is_batch_first = is_ours and not self._description.get("like")
        self._states = [
            _port(inputs[name], 0) if is_batch_first else _state_port(inputs[name], self._entries)
            for name in pairs
        ]
        others = {name: port for name, port in outputs.items() if name not in pairs.values()}
        action = _action_among(others, self._entries, is_ours)
        self._action = _port(others[action], 0 if self._entries[0].batch_dim == 0 else None)
        self._output_names = [action, *pairs.values()]
        first = self._entries[0]
        self._batch_size = 1 if first.batch_dim is None else first.dims[0]
        if any(p.batch_dim is None or p.dims[p.batch_dim] == 1 for p in self._states):
            self._batch_size = 1
        sizes = [math.prod(port.row_shape) for port in self._states]
        self._state_size = sum(sizes)
        self._state_columns = [*itertools.pairwise(itertools.accumulate(sizes, initial=0))]

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return OnnxPolicy, (self._content,)

    @property
    def _obs_spec(self) -> Spec:
        """Its only input, or a dict of them by their names."""
        entries = {port.name: Spec("Box", port.row_shape, port.dtype) for port in self._entries}
        return to_spec(entries) if len(entries) > 1 else entries[self._entries[0].name]

    def step(
        self, obs: Observation, state: Any = None, deterministic: bool = True
    ) -> tuple[Any, np.ndarray]:
        """The action and the next state, as NumPy. `RecurrentAgent.step` has the arguments."""
        if not deterministic:
            raise ValueError("An ONNX file gives one action for an observation, and cannot sample.")
        entries, batch = self._read(obs)
        rows, shape = math.prod(batch), (*batch, self._state_size)
        is_new = state is None or not self._states
        state = np.zeros(shape, np.float32) if is_new else state_array(state)
        if state.shape != shape:
            raise unfit_state(state.shape, shape)
        parts = [state[..., start:stop].reshape(rows, -1) for start, stop in self._state_columns]
        actions, *parts = self._run([*entries, *parts])
        if parts:
            state = np.concatenate([part.reshape(rows, -1) for part in parts], 1).reshape(shape)
        return actions.reshape((*batch, *actions.shape[1:])), state

    def forward(self, obs: Observation, state: object = None) -> tuple[Tensor, Tensor]:
        action, state = self.step(obs, state)
        return torch.as_tensor(action), torch.as_tensor(state)

    def _read(self, obs: Any) -> tuple[list[np.ndarray], tuple[int, ...]]:
        """Gives each input with one batch dimension, and the batch shape that they came with."""
        entries, batches = [], set()
        for port in self._entries:
            path: Path = tuple(port.name.split("/"))
            if isinstance(obs, tuple) and str(path[0]).isdigit():
                path = (int(str(path[0])), *path[1:])
            if len(self._entries) == 1:
                path = tuple(obs) if isinstance(obs, dict) and len(obs) == 1 else path
            is_bare = len(self._entries) == 1 and not isinstance(obs, dict)
            x = obs if is_bare else pick(obs, path)
            if not (type(x) is np.ndarray and x.dtype.kind == "f"):
                x = as_tensor(x, CPU).numpy(force=True)
            leading = x.ndim - len(port.row_shape)
            if x.shape[leading:] != port.row_shape or not x.size:
                raise ValueError(
                    f"The file's input {port.name!r} needs one or more rows of shape "
                    f"{port.row_shape}, got {x.shape}."
                )
            entries.append(x.reshape(-1, *port.row_shape))
            batches.add(x.shape[:leading])
        if len(batches) > 1:
            raise ValueError(f"The observation's entries differ in their batch: {sorted(batches)}.")
        return entries, batches.pop()

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Gives the action and the state, from as many rows at once as the file takes."""
        rows, size = len(inputs[0]), self._batch_size
        if size and size != rows:  # the last batch is filled up
            batches = np.resize(np.arange(rows), (math.ceil(rows / size), size))
            results = (self._run([x[batch] for x in inputs]) for batch in batches)
            return [np.concatenate(parts)[:rows] for parts in zip(*results, strict=True)]
        ports = zip(self._entries + self._states, inputs, strict=True)
        outputs = self._session.run(self._output_names, {p.name: p.fed(x) for p, x in ports})
        return [p.rows_of(x) for p, x in zip((self._action, *self._states), outputs, strict=True)]

    def extra_repr(self) -> str:
        inputs = [port.name for port in (*self._entries, *self._states)]
        return f"inputs={inputs}, outputs={self._output_names}"


def _session_for(content: bytes) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise ImportError("running an ONNX file needs: pip install onnxruntime") from error
    onnx_model(content, must_be_whole=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1  # a pool of threads costs a small network more than it saves
    return onnxruntime.InferenceSession(content, settings, providers=["CPUExecutionProvider"])


def _port(port: Any, batch_dim: int | None) -> _Port:
    dims = tuple(size if isinstance(size, int) else None for size in port.shape)
    kind = port.type.removeprefix("tensor(").removesuffix(")")
    dtype = {"float": "float32", "double": "float64"}.get(kind, kind)
    if dims.count(None) == 1 and batch_dim is not None:
        batch_dim = dims.index(None)
    elif len(dims) < 2 and dtype.startswith("float") and dims != (1,):
        batch_dim = None
    return _Port(port.name, dims, dtype, batch_dim if batch_dim is None else max(batch_dim, 0))


def _state_port(port: Any, entries: list[_Port]) -> _Port:
    """Finds its batch dimension by that one's size, which is the observation's."""
    size = entries[0].dims[0] if entries and entries[0].batch_dim == 0 else 1
    dims = _port(port, None).dims[:-1]
    fitting = [dim for dim, own in enumerate(dims) if own == size or (own == 1 and size is None)]
    if size not in (None, 1) and len(fitting) != 1:
        raise ValueError(
            f"torchnorm cannot tell which dimension of its state {port.name!r}, {port.shape}, is "
            "the batch. Export it for a batch of 1, or of any size."
        )
    return _port(port, fitting[0] if fitting else None)


def _action_among(outputs: dict[str, Any], entries: list[_Port], is_ours: bool) -> str:
    """Gives the action's name. Refuses inputs and outputs whose roles are not certain."""
    names = [port.name for port in entries]
    if not entries or not outputs:
        raise ValueError("it has no input for an observation, or no output for an action.")
    known = [name for name in _ACTION_NAMES if name in outputs]
    if not (known or is_ours or len(outputs) == 1):
        raise ValueError(
            f"torchnorm cannot tell which of its outputs {[*outputs]} is the action. Name that one "
            "`actions`, and a state's pairs `X_in` and `X_out`."
        )
    action = (known or [*outputs])[0]
    spare = {name: _port(port, 0).dims for name, port in outputs.items() if name != action}
    for entry in entries if len(entries) > 1 else ():
        if entry.dims in spare.values() or entry.name.endswith("_in"):
            raise ValueError(
                f"torchnorm cannot tell whether {entry.name!r}, among its inputs {names}, is an "
                "observation or a state. Name a state's input `X_in`, and its output `X_out`."
            )
    return action
