"""What `benchmarks.speed` times: rows of calls that do the same job, with the right answer."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchnorm
from benchmarks import peers

# The most important first, in case time runs out.
SHAPES = [(4096, 48), (65536, 128), (1, 17), (98304, 48), (4096, 235), (16, 17), (64, 376)]
SHAPES += [(1024, 151)]  # FastTD3's
OURS, FROM_ARRAY, OURS_COMPILED, COPY = (
    "torchnorm",
    "torchnorm, NumPy in",
    "torchnorm, compiled",
    "copy",
)
THREE_OPS, EMPTY_GRAPH = "three ops, compiled", "empty graph"
YARDSTICKS = COPY, EMPTY_GRAPH  # they do not normalize
Call = Callable[[], Any]


@dataclass
class Row:
    expected: Any
    """What each call gives the first time: an array, or a list of them."""
    calls: dict[str, Call] = field(default_factory=dict)
    outcomes: dict[str, Callable[[], Any]] = field(default_factory=dict)
    """For calls that don't give their own result the first time."""

    def error(self, contender: str, call: Call) -> float:
        if contender in YARDSTICKS:
            return 0.0
        found, expected = self.outcomes.get(contender, call)(), self.expected
        pairs = zip(found, expected, strict=True) if type(expected) is list else [(found, expected)]
        return float(max(np.abs(as_array(y) - e).max() for y, e in pairs))


def as_array(x: Any) -> np.ndarray:
    return x.detach().cpu().double().numpy() if torch.is_tensor(x) else np.asarray(x, np.float64)


def random_batch(device: torch.device, *shape: int) -> Tensor:
    return (torch.randn(shape, device=device) * 70 + 128).clamp(0, 255)


class Case:
    """A batch, and normalizers that have all seen the same history."""

    def __init__(self, x: Tensor, compiled: bool) -> None:
        self.x, self.on_cpu = x, x.is_cpu
        self.history = random_batch(x.device, 500, *x.shape[1:])
        self.builders = {OURS: peers.ours, **peers.LIBRARIES, "plain torch": peers.plain_torch}
        if self.on_cpu:
            self.builders[FROM_ARRAY] = peers.ours_from_arrays
        if compiled:
            self.builders[OURS_COMPILED] = peers.ours_compiled
            self.builders["compiled torch"] = peers.compiled_torch
            self.builders["compiled float32"] = peers.compiled_float32
            if x.shape[1:] == (151,):
                self.builders["FastTD3, compiled"] = peers.fast_td3

    def normalizers(self, *only: str) -> dict[str, peers.Normalizer]:
        found = {}
        for name in only or list(self.builders):
            try:
                norm = self.builders[name](tuple(self.x.shape[1:]), self.x.device)
                if self.on_cpu or not norm.takes_arrays:
                    # Uncompiled, so that the history's shape costs no second build.
                    learn = norm.holder.observe if "compiled" in name else norm.observe
                    learn(self.history.numpy() if norm.takes_arrays else self.history)
                    found[name] = norm
            except Exception as error:  # one peer must not cost a rented GPU's whole run
                if OURS in name:
                    raise
                print(f"{name} is left out: {error!r}", file=sys.stderr)
                del self.builders[name]
        return found

    def row(self, learned: Tensor | None) -> Row:
        seen = self.history if learned is None else torch.cat([self.history, learned.float()])
        std, mean = torch.std_mean(seen.double(), 0, correction=0)
        return Row(as_array((self.x.double() - mean) / std))

    def input_for(self, norm: peers.Normalizer) -> Any:
        return self.x.numpy() if norm.takes_arrays else self.x

    def plain(self, verb: str) -> Row:
        row = self.row(self.x if verb == "observe" else None)
        for name, norm in self.normalizers().items():
            call = functools.partial(getattr(norm, verb), self.input_for(norm))
            if self.x.dtype == torch.uint8 and OURS not in name and not norm.takes_arrays:
                call = functools.partial(lambda f: f(self.x.float()), norm.observe)
            row.calls[name] = call
        row.calls[COPY] = self.x.numpy().copy if self.on_cpu else self.x.clone
        if verb == "apply" and OURS_COMPILED in self.builders:
            std, mean = torch.std_mean(self.history, 0, correction=0)
            three_ops = torch.compile(peers.three_ops, dynamic=False)
            row.calls[THREE_OPS] = functools.partial(three_ops, self.x, mean, std)
        return row

    def update(self) -> Row:
        row = self.row(self.x)
        for name, norm in self.normalizers().items():
            if norm.update:
                x = self.input_for(norm)
                row.calls[name] = functools.partial(norm.update, x)
                row.outcomes[name] = lambda norm=norm, x=x: (norm.update(x), norm.apply(x))[1]
        if OURS_COMPILED in self.builders:  # Dynamo would skip a graph with no op at all
            row.calls[EMPTY_GRAPH] = functools.partial(torch.compile(lambda x: -x), self.x[0, :1])
        return row

    def masked(self) -> Row:
        """The peers have no mask, so they learn from the chosen rows and then normalize all."""
        mask = torch.arange(len(self.x), device=self.x.device) % 8 != 7
        row = self.row(self.x[mask])
        for name, norm in self.normalizers(*self._eager()).items():
            x, keep = self.input_for(norm), mask.numpy() if norm.takes_arrays else mask
            if OURS in name:
                row.calls[name] = functools.partial(norm.observe, x, keep)
            elif norm.update:
                row.calls[name] = lambda n=norm, x=x, keep=keep: (n.update(x[keep]), n.apply(x))[1]
        return row

    def with_gradient(self) -> Row:
        """The forward pass only."""
        row, x = self.row(None), self.x.clone().requires_grad_()
        for name, norm in self.normalizers(*self._eager()).items():
            if not norm.takes_arrays and norm.apply(x).requires_grad:
                row.calls[name] = functools.partial(norm.apply, x)
        return row

    def ours_alone(self, x: Tensor, **keywords: Any) -> Row:
        row, norm = self.row(self.x), self.normalizers(OURS)[OURS]
        row.calls[OURS] = functools.partial(norm.observe, x, **keywords)
        return row

    def into_out(self) -> Row:
        row = self.ours_alone(self.x, out=(out := torch.empty_like(self.x)))
        row.calls[COPY] = functools.partial(out.copy_, self.x)
        return row

    def replayed(self, verb: str) -> Row:
        """Leaves out a peer that cannot be captured."""
        row = self.row(self.x if verb == "observe" else None)
        warm = self.normalizers(*self._eager())
        for name, norm in self.normalizers(*self._eager()).items():
            if name in peers.CAPTURABLE:
                getattr(warm[name], verb)(self.x)
                row.calls[name] = captured(functools.partial(getattr(norm, verb), self.x))
        row.calls[COPY] = captured(self.x.clone)
        return row

    def _eager(self) -> list[str]:
        return [name for name in self.builders if "compiled" not in name]


def captured(call: Call) -> Call:
    """Capturing runs nothing, so the first replay is the first call."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay(keep_alive: Call = call) -> Any:
        graph.replay()
        return result

    return replay


def shape_rows(shape: tuple[int, int], device: torch.device, compiled: bool) -> dict[str, Row]:
    torch.compiler.reset()
    case, name = Case(random_batch(device, *shape), compiled), f"{shape[0]} x {shape[1]}"
    rows = {f"observe {name}": case.plain("observe"), f"normalize {name}": case.plain("apply")}
    if shape in ((16, 17), (4096, 48), (98304, 48)):  # the last is rsl_rl's call, once a rollout
        rows[f"update {name}"] = case.update()
    if shape in ((16, 17), (4096, 48)):
        rows[f"observe {name}, with a mask"] = case.masked()
        rows[f"normalize {name}, with a gradient"] = case.with_gradient()
        rows[f"observe {name}, float64"] = case.ours_alone(case.x.double())
        rows[f"observe {name}, strided"] = case.ours_alone(case.x.repeat(1, 2)[:, : shape[1]])
    if shape in ((4096, 235), (65536, 128)):
        rows[f"observe {name}, into out"] = case.into_out()
    if device.type == "cuda":
        rows[f"observe {name}, CUDA graph"] = case.replayed("observe")
        rows[f"normalize {name}, CUDA graph"] = case.replayed("apply")
    return rows


def compiled_rows(shape: tuple[int, int], device: torch.device) -> dict[str, Row]:
    """On a GPU these come last, since building them takes the longest."""
    torch.compiler.reset()
    case, name = Case(random_batch(device, *shape), True), f"{shape[0]} x {shape[1]}"
    case.builders = {n: b for n, b in case.builders.items() if n == OURS or "compiled" in n}
    return {f"observe {name}, Inductor": case.plain("observe")}


def image_rows(device: torch.device, compiled: bool) -> dict[str, Row]:
    torch.compiler.reset()
    case = Case(random_batch(device, 64, 3, 84, 84).byte(), compiled)
    pixels = random_batch(device, 64 if device.type == "cpu" else 1024, 84, 84, 3).byte()
    std, mean = torch.std_mean(pixels.view(-1, 3).double(), 0, correction=0)
    norm = torchnorm.ObsNorm((84, 84, 3), channel_dim=-1).to(device)
    calls = {OURS: functools.partial(norm.observe, pixels), COPY: pixels.float}
    return {
        "uint8 images 64 x 3 x 84 x 84": case.plain("observe"),
        f"uint8 channels {len(pixels)} x 84 x 84 x 3": Row(as_array((pixels - mean) / std), calls),
    }


def dict_rows(device: torch.device, compiled: bool) -> dict[str, Row]:
    """The peers take one normalizer for each entry."""
    torch.compiler.reset()  # past eight graphs, Dynamo would run the rivals eagerly
    cases = dict(enumerate(Case(random_batch(device, 64, n), compiled) for n in (48, 12, 3)))
    entries = [case.plain("observe") for case in cases.values()]
    row = Row([entry.expected for entry in entries])
    for name in entries[0].calls.keys() - {COPY, FROM_ARRAY, OURS_COMPILED}:
        row.calls[name] = lambda calls=[entry.calls[name] for entry in entries]: [
            call() for call in calls
        ]
    norm = torchnorm.ObsNorm({key: case.x.shape[1:] for key, case in cases.items()}).to(device)
    norm.update({key: case.history for key, case in cases.items()})
    observation = {key: case.x for key, case in cases.items()}
    row.calls[OURS] = lambda: list(norm.observe(observation).values())
    return {"dict 64 x (48, 12, 3)": row}


def reward_rows(device: torch.device) -> dict[str, Row]:
    rows = {}
    for envs in (1, 64, 4096) if device.type == "cpu" else (64, 4096, 65536):
        reward, done = np.random.default_rng(0).normal(1, 1, envs), np.zeros(envs, bool)
        returns = np.outer(np.cumsum(0.99 ** np.arange(200)), reward)
        row = Row(reward / returns.std(), peers.reward_steps(reward, done, device))
        for name, step in row.calls.items():
            row.outcomes[name] = lambda step=step: [step() for _ in range(200)][-1]
        rows[f"reward step {envs}"] = row
    return rows


def races(device: torch.device, compiled: bool) -> dict[str, Callable[[], dict[str, Row]]]:
    together = compiled and device.type == "cpu"
    found = {
        f"{shape[0]} x {shape[1]}": functools.partial(shape_rows, shape, device, together)
        for shape in SHAPES
    }
    found["reward"] = functools.partial(reward_rows, device)
    found["images"] = functools.partial(image_rows, device, together)
    found["dict"] = functools.partial(dict_rows, device, together)
    for shape in SHAPES[:3] if compiled and not together else ():
        found[f"Inductor {shape[0]} x {shape[1]}"] = functools.partial(compiled_rows, shape, device)
    return found
