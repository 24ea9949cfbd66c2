"""Inputs on which an exported file must give the module's outputs."""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm.exporting.baking import held_constant
from torchnorm.exporting.signature import Runner, Signature, flat_outputs
from torchnorm.normalizers.inputs import CPU, as_tensor
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.spaces import path_text, pick

TOLERANCE = 1e-4  # absolute and relative; float32 networks round differently in each runtime
MAX_STORED_VALUES = 1 << 20
_ROWS = 64
_FINER_THAN_FLOAT32 = ("float64", "int32", "int64", "uint32", "uint64")
_NOTICEABLE, _WRONG = 1e-3, 1e-2  # of an output, by the rounding of its input


def around_the_statistics(module: nn.Module, signature: Signature) -> list[Tensor]:
    """Random inputs near the mean. Far from it all values clip, and any export would pass."""
    generator, inputs = torch.Generator().manual_seed(0), []
    norms = _normalizers_of(signature, module)
    for entry, norm in zip(signature.inputs, norms, strict=True):
        shape = _ROWS, *entry.spec.shape
        if entry.spec.kind == "Box":
            draws = torch.randn(shape, generator=generator, dtype=torch.float32)
            draws[-4:] *= 8
            draws = draws.double() if entry.spec.dtype in _FINER_THAN_FLOAT32 else draws
            if norm is not None:
                draws = ObsNorm.inverse(norm, draws.masked_fill(held_constant(norm), 0))
            inputs.append(draws)
        else:
            low, high = (torch.tensor(bound) for bound in entry.spec.bounds())
            draws = torch.rand(shape, generator=generator)
            inputs.append((low + draws * (high - low + 1)).floor().long())
    return inputs


def _normalizers_of(signature: Signature, module: nn.Module) -> Iterator[ObsNorm | None]:
    """For each entry, the normalizer with its key, or else an unused one with its shape."""
    norms, entries = [n for n in module.modules() if isinstance(n, ObsNorm)], signature.inputs
    by_key = {path: leaf for norm in norms for path, leaf in norm._leaves() if path}
    claimed = [by_key.get(entry.path) for entry in entries]
    left = [norm for norm in norms if not norm._entry_keys() and norm not in claimed]
    for entry, own in zip(entries, claimed, strict=True):
        candidates = [own] if own else [] if entry.path in signature.next_outputs else left
        fitting = [norm for norm in candidates if norm._sample().shape == entry.spec.shape]
        left = [norm for norm in left if norm not in fitting[:1]]
        yield fitting[0] if fitting else None


def read_observations(observations: object, signature: Signature) -> list[Tensor]:
    """Entries that the file does not take are left out. A lone entry may come without its dict."""
    inputs: list[Tensor] = []
    is_bare = len(signature.inputs) == 1 and isinstance(observations, Tensor | np.ndarray)
    for entry in signature.inputs:
        x = as_tensor(observations if is_bare else pick(observations, entry.path), CPU).detach()
        place = f"observations{path_text(entry.path)}"
        rows = len(inputs[0]) if inputs else len(x) if x.ndim else 0
        if not rows or x.shape != (rows, *entry.spec.shape):
            raise ValueError(
                f"{place} must be a batch of {rows if inputs else 'one or more'} with trailing "
                f"shape {entry.spec.shape}, got {tuple(x.shape)}."
            )
        if x.numel() + sum(other.numel() for other in inputs) > MAX_STORED_VALUES:
            raise ValueError(f"observations may hold {MAX_STORED_VALUES} values. Give fewer.")
        if not x.float().isfinite().all():
            raise ValueError(f"{place} holds NaN or infinity. Leave those rows out.")
        is_exact = torch.equal(x.float().double(), x.double())
        inputs.append(
            (x.float() if is_exact else x.double()) if entry.spec.kind == "Box" else x.long()
        )
    return inputs


def as_the_file_takes(inputs: list[Tensor]) -> list[Tensor]:
    return [x.float() if x.is_floating_point() else x for x in inputs]


def check_rounding(
    file: Runner, original: Runner, inputs: list[Tensor], signature: Signature
) -> None:
    """Compares the file, whose input is rounded to float32, with the module on the exact input."""
    if all(x.dtype != torch.float64 for x in inputs):
        return
    try:
        expected = outputs_on(inputs, original, signature)
    except RuntimeError:  # the module itself takes only float32
        return
    actual = outputs_on(as_the_file_takes(inputs), file, signature)
    error = max(map(_relative_error, actual, expected))
    if error > _NOTICEABLE:
        message = (
            f"The file takes float32, which is too coarse for {_coarsest(inputs, signature)}: its "
            f"outputs are off by up to {error:.2g}. Subtract a fixed origin from that feature in "
            "the environment, and from its running_mean."
        )
        if error > _WRONG:
            raise RuntimeError(f"{message} No file was written.")
        warnings.warn(message, stacklevel=3)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """For choices, the share that differ beyond a tie."""
    if not expected.is_floating_point():
        return max(int((actual != expected).sum()) - 1, 0) / max(expected.numel(), 1)
    errors = (actual.double() - expected.double()).abs() / expected.double().abs().clamp(min=1)
    return float(errors.nan_to_num(0, 0, 0).max()) if errors.numel() else 0.0


def _coarsest(inputs: list[Tensor], signature: Signature) -> str:
    """The feature that rounding moves furthest, for its spread."""
    found = []
    for entry, x in zip(signature.inputs, inputs, strict=True):
        exact = x.double().reshape(len(x), -1)
        moved = (exact - exact.float()).abs().amax(0) / (exact.std(0, correction=0) + 1e-300)
        found.append((float(moved.max()), f"feature {int(moved.argmax())} of {entry.name!r}"))
    return max(found)[1]


def batches(inputs: list[Tensor], signature: Signature) -> Iterator[list[Tensor]]:
    """All rows, in batches that the file takes. The last one is filled up from the start."""
    rows = len(inputs[0])
    size = signature.batch_size or rows
    for start in range(0, rows, size):
        yield [x[torch.arange(start, start + size) % rows] for x in inputs]


def module_runner(module: nn.Module, signature: Signature) -> Runner:
    return lambda inputs: flat_outputs(module(signature.observation(inputs)))


def outputs_on(inputs: list[Tensor], run: Runner, signature: Signature) -> list[Tensor]:
    columns = zip(*map(run, batches(inputs, signature)), strict=True)
    if signature.batch_size is None:
        return [part for (part,) in columns]
    return [torch.cat([torch.atleast_1d(part) for part in parts]) for parts in columns]


def check(file: Runner, module: Runner, inputs: list[Tensor], signature: Signature) -> None:
    for rows in (slice(1), slice(None)):
        chosen = [x[rows] for x in inputs]
        expected = outputs_on(chosen, module, signature)
        try:
            actual = outputs_on(chosen, file, signature)
        except Exception as error:  # each runtime has its own classes
            raise RuntimeError(
                f"The export fails on a batch of {len(chosen[0])}. If the module takes only one "
                "size, give batch_size=. No file was written."
            ) from error
        for name, *pair in zip(signature.output_names, actual, expected, strict=True):
            if difference := _difference(*pair):
                raise RuntimeError(
                    f"The export does not match the module: {name} {difference}. "
                    "No file was written."
                )


def _difference(actual: Tensor, expected: Tensor) -> str | None:
    if actual.shape != expected.shape:
        return f"has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    is_choice = not expected.is_floating_point() and expected.ndim
    ties = len(expected) // _ROWS if is_choice else 0  # an argmax of equal logits
    actual, expected = actual.double(), expected.double()
    if (~actual.isclose(expected, rtol=TOLERANCE, atol=TOLERANCE)).sum() <= ties:
        return None
    return f"is off by up to {(actual - expected).abs().max():.3g}"
