"""Sixteen awkward cases, on every library. A clear refusal counts only where no answer exists.

Six concern torch modules, and are not put to the NumPy libraries.
"""

import io
import warnings

import numpy as np
import torch

from benchmarks import peers

CPU = torch.device("cpu")


def data(rows: int = 200, seed: int = 0) -> torch.Tensor:
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed)) * 2 + 3


def feed(norm: peers.Normalizer, x: torch.Tensor):
    return norm.observe(x.numpy() if norm.takes_arrays else x)


def follows(norm: peers.Normalizer, rows: torch.Tensor, tolerance: float = 0.05) -> bool:
    """Whether it now normalizes by the statistics of `rows`, give or take its eps and prior."""
    probe, truth = rows[:9], rows.double()
    output = np.asarray(norm.apply(probe.numpy() if norm.takes_arrays else probe), float)
    expected = (probe - truth.mean(0)) / truth.std(0, correction=0)
    return bool(np.abs(output - expected.numpy()).max() < tolerance)


def survives(first: torch.Tensor):
    def case(norm: peers.Normalizer) -> bool:
        feed(norm, first)
        feed(norm, data())
        return follows(norm, data())

    return case


def spoiled(value: float, whole_row: bool) -> torch.Tensor:
    x = data()
    x[5, slice(None) if whole_row else 0] = value
    return x


def refuses_one_column(norm: peers.Normalizer) -> bool:
    feed(norm, data())
    try:
        feed(norm, torch.full((200, 1), 50.0))
    except Exception:
        return follows(norm, data())
    return False


def unbatched(norm: peers.Normalizer) -> bool:
    for row in (x := data() * torch.tensor([1, 2, 3, 4])):
        feed(norm, row)
    return follows(norm, x)


def one_batch(x: torch.Tensor):
    return lambda norm: feed(norm, x) is not None and follows(norm, x)


def huge_count(norm: peers.Normalizer) -> bool:
    """After 2^24 rows, single ones must still move the mean: 2000 of 1000 move it by 0.119."""
    block = torch.tensor([[-1.0], [1.0]]).repeat(1 << 19, 4)
    for _ in range(16):
        feed(norm, block)
    for _ in range(2000):
        feed(norm, torch.full((1, 4), 1000.0))
    share = 2000 / (2000 + (1 << 24))
    mean, std = 1000 * share, (1 - share + 1e6 * share * (1 - share)) ** 0.5
    zero = torch.zeros(1, 4)
    output = float(norm.apply(zero.numpy() if norm.takes_arrays else zero)[0, 0])
    return abs(output * std / mean + 1) < 0.01


def half(norm: peers.Normalizer) -> bool:
    feed(norm, x := data() * 300)
    norm.holder.half()
    return follows(norm, x)


def requires_grad(norm: peers.Normalizer) -> bool:
    for _ in range(2):
        norm.observe(data().requires_grad_()).sum().backward()
    return not any(buffer.requires_grad for buffer in norm.holder.buffers())


def load_after_inference_mode(norm: peers.Normalizer) -> bool:
    with torch.inference_mode():
        feed(norm, data())
    return loads_weights_only(norm, norm)


def stable_addresses(norm: peers.Normalizer) -> bool:
    feed(norm, data())
    before = list(norm.holder.buffers())
    feed(norm, data())
    return [b.data_ptr() for b in before] == [b.data_ptr() for b in norm.holder.buffers()]


def compiles(norm: peers.Normalizer) -> bool:
    torch.compiler.reset()
    feed(norm, data())
    torch.compile(norm.observe, fullgraph=True, backend="aot_eager")(data(seed=1) + 5)
    return follows(norm, torch.cat([data(), data(seed=1) + 5]))


def loads_weights_only(norm: peers.Normalizer, target: peers.Normalizer) -> bool:
    feed(norm, data())
    torch.save(norm.holder.state_dict(), file := io.BytesIO())
    target.holder.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return follows(target, data())


def cases(build) -> dict:
    single = peers.gymnasium_single if build is peers.gymnasium else build
    return {
        "a NaN row": survives(spoiled(torch.nan, whole_row=True)),
        "an inf row": survives(spoiled(torch.inf, whole_row=True)),
        "one value of 1e30": survives(spoiled(1e30, whole_row=False)),
        "an empty batch": survives(torch.empty(0, 4)),
        "a first batch of one": survives(data()[:1]),
        "(B, 1) into four features is refused": refuses_one_column,
        "an unbatched observation": lambda _: unbatched(single((4,), CPU)),
        "mean 1e6": one_batch(data() + 1e6),
        "a count past 2^24": huge_count,
        "uint8 input": one_batch((data() * 15 + 80).byte()),
    }


def torch_cases(build) -> dict:
    return {
        ".half()": half,
        "input that requires grad": requires_grad,
        "a load after inference_mode": load_after_inference_mode,
        "stable buffer addresses": stable_addresses,
        "torch.compile(fullgraph=True)": compiles,
        "weights_only=True": lambda norm: loads_weights_only(norm, build((4,), CPU)),
    }


def outcomes(build) -> dict[str, str]:
    results = {}
    takes_arrays = build((4,), CPU).takes_arrays
    for name, case in (cases(build) | ({} if takes_arrays else torch_cases(build))).items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                results[name] = "ok" if case(build((4,), CPU)) else "wrong"
        except Exception:
            results[name] = "error"
    return results


if __name__ == "__main__":
    table = {
        name: outcomes(build)
        for name, build in {"torchnorm": peers.ours, **peers.LIBRARIES}.items()
    }
    print(f"| | {' | '.join(table)} |\n{'|---' * (len(table) + 1)}|")
    for title, group in (("any library", cases(None)), ("torch modules", torch_cases(None))):
        for name in group:
            print(f"| {name} | {' | '.join(found.get(name, '') for found in table.values())} |")
        answers = [[found[name] for name in group if name in found] for found in table.values()]
        right = [str(given.count("ok")) if given else "" for given in answers]
        print(f"| **right, of {len(group)} for {title}** | {' | '.join(right)} |")
