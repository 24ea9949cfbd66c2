"""Running statistics of how observations answer each other and the actions."""

import base64
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm import options
from torchnorm.normalizers.inputs import Numbers, Observation, as_tensor, read_flags
from torchnorm.normalizers.state import MAX_ABS
from torchnorm.spaces import Spec, pick

MAX_COLUMNS = 700  # 2 * features + actions. Half their covariance, in float32, is just under 1 MB
MAX_BYTES = 990_000
RECENT_STEPS = 250_000  # how many a trainer's model remembers. Those of early falls matter too
ROWS_PER_UPDATE = 1024


class StepModel(nn.Module):
    """The running mean and covariance of an observation, the action, and the change that follows.

    With it, `diagnose` can tell from a log which joints have changed places. Make it a part of your
    module, and feed it steps with exploration noise. It stays in float64, and needs no host sync.

    Args:
        observation_size: The number of features. For a dict, join the vectors in the keys' order.
        action_size: The number of values in an action.
        max_count: Old steps are forgotten, so that all weigh as much as this many. None keeps all.

    Attributes:
        count (Tensor): The weight of the steps seen so far.
        seconds_per_step (float | None): How long a step takes, if that is known. `diagnose`
            compares a log's times with it.
    """

    count: Tensor
    mean: Tensor
    covariance: Tensor
    seconds_per_step: float | None = None

    def __init__(
        self, observation_size: int, action_size: int, *, max_count: float | None = None
    ) -> None:
        super().__init__()
        self.observation_size = options.count("observation_size", observation_size)
        self.action_size = options.count("action_size", action_size)
        self._max_count = None if max_count is None else options.positive("max_count", max_count)
        if (columns := 2 * self.observation_size + self.action_size) > MAX_COLUMNS:
            raise ValueError(f"2 * observation_size + action_size may be {MAX_COLUMNS} at most.")
        for name, shape in ("count", [1]), ("mean", [columns]), ("covariance", [columns] * 2):
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    @torch.no_grad()
    def update(
        self, obs: Observation, action: object, next_obs: Observation, mask: Numbers | None = None
    ) -> None:
        """Learn from steps, with any batch dimensions. Those with a NaN or infinity are left out.

        Args:
            obs: Raw observations.
            action: The actions that the environment got for them.
            next_obs: The raw observations that followed.
            mask: One flag per step. Make it false where `next_obs` is from a new episode.
        """
        device = self.mean.device
        before, taken, after = (as_tensor(x, device).double() for x in (obs, action, next_obs))
        batch, features = before.shape[:-1], self.observation_size
        fits = before.shape == after.shape == (*batch, features)
        is_bare_action = self.action_size == 1 and taken.shape == batch
        if not fits or not (is_bare_action or taken.shape == (*batch, self.action_size)):
            shapes = ", ".join(str(tuple(x.shape)) for x in (before, taken, after))
            raise ValueError(
                f"StepModel expects {features} features and {self.action_size} actions in each "
                f"step, got the shapes {shapes}."
            )
        parts = before, taken.reshape(*batch, self.action_size), after - before
        rows = torch.cat(parts, -1).reshape(-1, len(self.mean))
        usable = (rows.abs() <= MAX_ABS).all(1, keepdim=True)
        if mask is not None:
            usable &= read_flags(mask, batch, device, "mask").reshape(-1, 1)
        new = usable.sum()
        mean = rows.where(usable, 0).sum(0) / new.clamp(min=1)
        centred = (rows - mean).where(usable, 0)
        share, shift = new / (self.count + new).clamp(min=1), mean - self.mean
        self.covariance.add_(shift.outer(shift) * share)
        products = centred.T @ centred  # of which a file keeps one half, so both must be equal
        self.covariance.lerp_((products + products.T) / (2 * new.clamp(min=1)), share)
        self.mean.lerp_(mean, share)
        self.count.add_(new)
        if self._max_count is not None:
            self.count.clamp_(max=self._max_count)

    def _remap(self, sources: list[int | None]) -> None:
        """Takes these features, by their old indices. With a new one, it forgets all."""
        kept, size = [i for i in sources if i is not None], self.observation_size
        changes_from = size + self.action_size
        columns = [*kept, *range(size, changes_from), *(changes_from + i for i in kept)]
        self.mean, self.covariance = self.mean[columns], self.covariance[columns][:, columns]
        self.observation_size = len(sources)
        if len(kept) < len(sources):
            width = 2 * len(sources) + self.action_size
            self.mean, self.covariance = (
                self.mean.new_zeros(width),
                self.mean.new_zeros(width, width),
            )
            self.count.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "StepModel":
        def keep_float64(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(keep_float64, recurse)

    def extra_repr(self) -> str:
        return f"observation_size={self.observation_size}, action_size={self.action_size}"


def vector_entries(spec: Spec) -> Spec:
    """The part of an observation that a step model is for."""
    if spec.is_nested:
        entries = tuple((key, vector_entries(entry)) for key, entry in spec.entries)
        return Spec(spec.kind, entries=entries)
    return spec if spec.kind == "Box" and len(spec.shape) == 1 else Spec("Dict")


def joined_vectors(obs: object, spec: Spec, device: torch.device) -> Tensor:
    paths = [path for path, _ in vector_entries(spec).leaves()]
    return torch.cat([as_tensor(pick(obs, path), device).double() for path in paths], -1)


def step_model_of(module: nn.Module) -> StepModel | None:
    """An agent's own, or one that is a part of the module."""
    candidates = getattr(module, "step_model", None), *module.modules()
    return next((one for one in candidates if isinstance(one, StepModel)), None)


def new_step_model(obs_spec: Spec, action_spec: Spec) -> StepModel | None:
    """None where there is no vector, or too many features."""
    features = vector_entries(obs_spec).total_size
    if not features or action_spec.is_nested or 2 * features + action_spec.size > MAX_COLUMNS:
        return None
    return StepModel(features, action_spec.size, max_count=RECENT_STEPS)


def add_steps(
    model: StepModel,
    spec: Spec,
    obs: Observation,
    action: Any,
    next_obs: Observation,
    mask: Numbers | None,
) -> None:
    """`update` for one batch dimension of observations and actions of any structure."""
    before, after = (joined_vectors(x, spec, model.mean.device) for x in (obs, next_obs))
    model.update(before, action.reshape(len(before), model.action_size), after, mask)


def step_model_section(model: StepModel | None, is_exact: bool = True) -> dict[str, Any]:
    """For a file. Unless it `is_exact`, it is rounded to float32, and JSON can hold it."""
    if model is None or not model.count:
        return {}
    half = model.covariance.cpu().numpy()[np.triu_indices(len(model.mean))]
    values = np.concatenate([model.mean.cpu().numpy(), half])
    dtype = "<f8" if is_exact and values.nbytes <= MAX_BYTES else "<f4"
    with np.errstate(over="ignore"):
        content = values.astype(dtype).view(np.uint8)
    stored = torch.from_numpy(content) if is_exact else base64.b64encode(content.data).decode()
    sizes: dict[str, float] = {
        "observation_size": model.observation_size,
        "action_size": model.action_size,
    }
    sizes |= {"seconds_per_step": model.seconds_per_step} if model.seconds_per_step else {}
    return {"step_model": {**sizes, "count": float(model.count), "dtype": dtype, "values": stored}}


def step_model_in(sections: Mapping[str, Any]) -> StepModel | None:
    if (stored := sections.get("step_model")) is None:
        return None
    with torch.device("cpu"), torch.inference_mode(False):
        model = StepModel(stored["observation_size"], stored["action_size"], max_count=RECENT_STEPS)
    content, columns = stored["values"], len(model.mean)
    content = base64.b64decode(content) if isinstance(content, str) else content.numpy().tobytes()
    values = np.frombuffer(content, str(options.one_of("<f4", "<f8")("dtype", stored["dtype"])))
    upper, covariance = np.triu_indices(columns), model.covariance.numpy()
    if len(values) != columns + len(upper[0]):
        raise ValueError("its step model is damaged.")
    model.count.fill_(options.positive("count", stored["count"]))
    if "seconds_per_step" in stored:
        model.seconds_per_step = options.positive("seconds_per_step", stored["seconds_per_step"])
    model.mean.numpy()[:] = values[:columns]
    covariance[upper] = covariance.T[upper] = values[columns:]
    return model
