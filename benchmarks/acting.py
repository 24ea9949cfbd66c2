"""From a raw NumPy observation to a NumPy action: `act` and `fuse` beside every other way.

All ways run the same weights, take turns, and are first checked against float64. The other ways get
the usual line for normalizing, which checks nothing and rounds the statistics to float32.
"""

import copy
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import tyro
from gymnasium.spaces import Box
from torch import Tensor, nn

import torchnorm
from benchmarks.machine import describe_machine
from benchmarks.timing import race
from torchnorm.agents import PPOAgent, SACAgent

Act = Callable[[np.ndarray], np.ndarray]
# The agent's class, the layers' sizes and the activation. The kernel was tuned on the first two.
NETWORKS = {
    "small": (PPOAgent, (17, 64, 64, 6), "tanh"),
    "robot": (PPOAgent, (48, 512, 256, 128, 12), "elu"),
    "sac": (SACAgent, (376, 256, 256, 17), "relu"),
    "odd": (PPOAgent, (105, 400, 300, 8), "gelu"),
    "tiny": (PPOAgent, (3, 20, 1), "mish"),
    "wide": (PPOAgent, (235, 2048, 2048, 29), "silu"),
}
OURS = "act", "fuse", "Compiled, with `ObsNorm`", "Compiled agent"


@dataclass
class Args:
    networks: tuple[str, ...] = ("small", "robot")
    """Any of: small, robot, sac, odd, tiny, wide."""
    rows: tuple[int, ...] = (1, 16, 4096)
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    compiled: bool = True
    """Include torch.compile and AOTInductor, which take a while to build."""
    rounds: int = 21
    out: Path = Path("runs/acting.md")


class UsualLine(nn.Module):
    def __init__(self, norm: torchnorm.ObsNorm) -> None:
        super().__init__()
        self.register_buffer("mean", norm.running_mean.float())
        self.register_buffer("var", norm.running_var.float())

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / torch.sqrt(self.var + 1e-8)).clamp(-10, 10)


def new_agent(name: str, device: str) -> PPOAgent | SACAgent:
    kind, (features, *hidden, actions), activation = NETWORKS[name]
    spaces = Box(-np.inf, np.inf, (features,)), Box(-1, 1, (actions,))
    agent = kind(*spaces, hidden_sizes=hidden, activation=activation)
    agent.obs_norm.update(torch.randn(999, features) * 3 + 2)
    agent.actor.layers[-1].reset_parameters()  # for actions of a usual size
    return agent.to(device).eval().requires_grad_(False)


def layers_of(agent: PPOAgent | SACAgent) -> list[nn.Module]:
    """What follows the normalizer in a module of one's own that acts like the agent."""
    *hidden, head = copy.deepcopy(agent.actor.layers)
    if isinstance(agent, PPOAgent):
        return [*hidden, head, nn.Hardtanh()]
    head.weight.data, head.bias.data = (t.chunk(2)[0].clone() for t in (head.weight, head.bias))
    return [*hidden, head, nn.Tanh()]


def on_arrays(module: Callable[[Tensor], Tensor], device: str) -> Act:
    if device == "cpu":
        return lambda x: module(torch.from_numpy(x)).numpy()
    return lambda x: module(torch.from_numpy(x).to(device)).cpu().numpy()


def in_onnxruntime(agent: nn.Module, folder: str) -> Act:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    torchnorm.export(agent, f"{folder}/agent.onnx")
    session = onnxruntime.InferenceSession(f"{folder}/agent.onnx", options)
    return lambda x: session.run(None, {"obs": x})[0]


def in_aot_inductor(module: nn.Module, x: Tensor, folder: str) -> Callable[[Tensor], Tensor]:
    program = torch.export.export(module, (x,))
    package = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/agent.pt2")
    return torch._inductor.aoti_load_package(package)


def contenders(agent: PPOAgent | SACAgent, x: np.ndarray, args: Args) -> dict[str, Act]:
    layers, device = layers_of(agent), args.device
    own, usual = (nn.Sequential(n, *layers) for n in (agent.obs_norm, UsualLine(agent.obs_norm)))
    ways = {"act": agent.act, "fuse": torchnorm.fuse(own), "Plain torch": on_arrays(usual, device)}
    with tempfile.TemporaryDirectory() as folder:
        if device == "cpu":
            try:
                ways["onnxruntime"] = in_onnxruntime(agent, folder)
            except ImportError as error:
                print(f"onnxruntime is left out: {error}")
        if args.compiled:
            example = torch.from_numpy(x).to(device)
            ways["AOTInductor"] = on_arrays(in_aot_inductor(usual, example, folder), device)
    if args.compiled:
        torch.compiler.reset()
        modules = {"Compiled": usual, "Compiled, with `ObsNorm`": own, "Compiled agent": agent}
        for name, module in modules.items():
            ways[name] = on_arrays(torch.compile(module, dynamic=False, fullgraph=True), device)
    return ways


def measure(agent: PPOAgent | SACAgent, rows: int, args: Args) -> dict[str, float]:
    """Gives each way's median time in microseconds."""
    x = np.random.default_rng(0).normal(2, 3, (rows, *agent._obs_spec.shape)).astype(np.float32)
    exact = copy.deepcopy(nn.Sequential(agent.obs_norm, *layers_of(agent))).cpu().double()
    ways, expected = contenders(agent, x, args), exact(torch.from_numpy(x).double()).numpy()
    for name, act in ways.items():
        np.testing.assert_allclose(act(x), expected, atol=1e-5, err_msg=name)
    is_one_thread = args.device == "cpu" and torch.get_num_threads() == 1
    calls = {name: lambda act=act: act(x) for name, act in ways.items()}
    times = race(calls, args.rounds, time.process_time if is_one_thread else time.perf_counter)
    return {name: timing["median_us"] for name, timing in times.items()}


def table(results: dict[str, dict[str, float]]) -> str:
    """The lead is the fastest time without torchnorm, divided by `act`'s."""
    ways = list(next(iter(results.values())))
    lines = [["µs", *ways, "Lead"], ["---"] * (len(ways) + 2)]
    for case, times in results.items():
        others = [t for way, t in times.items() if way not in OURS]
        cells = (f"{t:.1f}" if t < 100 else f"{t:,.0f}" for t in times.values())
        lines.append([case, *cells, f"{min(others) / times['act']:.2f}"])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main(args: Args) -> None:
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in args.networks:
        agent, (_, sizes, activation) = new_agent(name, args.device), NETWORKS[name]
        for rows in args.rows:
            case = f"{', '.join(map(str, sizes))}; {activation}; {rows} row{'s' * (rows > 1)}"
            results[case] = measure(agent, rows, args)
            args.out.write_text(table(results))
    print(table(results), describe_machine(), sep="\n")


if __name__ == "__main__":
    main(tyro.cli(Args))
