"""One step of a policy with memory, from NumPy to NumPy: `act` beside onnxruntime and TorchScript.

The others run torch's own LSTM or GRU, exported as Isaac Lab does it. onnxruntime also runs our
export, and the lead is over the fastest of them. All are first checked against each other.
"""

import io
import tempfile
import time
import warnings
from collections.abc import Callable

import numpy as np
import onnxruntime
import torch
import tyro
from torch import Tensor, nn

import torchnorm
from benchmarks.acting import UsualLine
from benchmarks.machine import describe_machine
from benchmarks.timing import race
from torchnorm.agents import RecurrentAgent

Act = Callable[[np.ndarray], np.ndarray]
# Features, the kind of RNN with its size and layers, the hidden layers after it, and actions.
NETWORKS = [
    (47, "lstm", 64, 1, (32,), 12),  # Unitree's G1
    (17, "lstm", 256, 1, (64, 64), 6),  # RecurrentPPO's default
    (48, "gru", 256, 1, (256, 128), 12),
    (235, "lstm", 512, 2, (512, 256, 128), 12),
]


class Stock(nn.Module):
    def __init__(self, agent: RecurrentAgent) -> None:
        super().__init__()
        layers, parts, size = agent.actor.state_shape
        self.norm, self.layers = UsualLine(agent.obs_norm), agent.actor.layers
        self.rnn = (nn.LSTM if parts == 2 else nn.GRU)(len(self.norm.mean), size, layers)
        for i, cell in enumerate(agent.actor.cells):
            for side, layer in ("ih", cell.from_input), ("hh", cell.from_state):
                for name, values in layer.state_dict().items():
                    self.rnn.get_parameter(f"{name}_{side}_l{i}").data = values

    def forward(self, obs: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        y, new = self.rnn(self.norm(obs)[None], state if len(state) == 2 else state[0])
        return self.layers(y[0]), *(new if len(state) == 2 else [new])


def in_onnxruntime(model: str | bytes, state: list[np.ndarray]) -> Act:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    names = [port.name for port in session.get_inputs()]

    def act(obs: np.ndarray) -> np.ndarray:
        action, *state[:] = session.run(None, dict(zip(names, [obs, *state], strict=False)))
        return action

    return act


def in_torchscript(module: nn.Module, state: list[Tensor]) -> Act:
    def act(obs: np.ndarray) -> np.ndarray:
        action, *state[:] = module(torch.from_numpy(obs), *state)
        return action.numpy()

    return act


def contenders(agent: RecurrentAgent, obs: np.ndarray) -> dict[str, Act]:
    layers, parts, size = agent.actor.state_shape
    stock, zeros = Stock(agent).requires_grad_(False), [torch.zeros(layers, 1, size)] * parts
    example, file = (torch.from_numpy(obs), *zeros), io.BytesIO()
    torch.onnx.export(stock, example, file, dynamo=False, opset_version=18)
    with tempfile.TemporaryDirectory() as folder:
        torchnorm.export(agent, path := f"{folder}/agent.onnx", like="isaaclab")
        ours = in_onnxruntime(path, [x.numpy() for x in zeros])
    return {
        "`act`": agent.act,
        "onnxruntime": in_onnxruntime(file.getvalue(), [x.numpy() for x in zeros]),
        "onnxruntime, our export": ours,
        "TorchScript": in_torchscript(torch.jit.trace(stock, example), zeros),
    }


def main(rounds: int = 21) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    lines = []
    for features, kind, size, layers, hidden, actions in NETWORKS:
        design = {"rnn_type": kind, "rnn_size": size, "rnn_layers": layers, "hidden_sizes": hidden}
        agent = RecurrentAgent(features, actions, activation="elu", **design).requires_grad_(False)
        agent.obs_norm.update(torch.randn(999, features) * 3 + 2)
        steps = np.random.default_rng(0).normal(2, 3, (5, 1, features)).astype(np.float32)
        ways = contenders(agent, steps[0])
        expected, *others = ([act(obs) for obs in steps] for act in ways.values())
        np.testing.assert_allclose(others, [expected] * len(others), atol=1e-5)
        calls = {name: lambda act=act, obs=steps[0]: act(obs) for name, act in ways.items()}
        ours, *times = (t["median_us"] for t in race(calls, rounds, time.process_time).values())
        after = ", ".join(map(str, (*hidden, actions)))
        case = f"{features}; {layers} x {kind.upper()} {size}; {after}"
        lines.append([case, *(f"{t:.1f}" for t in (ours, *times)), f"{min(times) / ours:.2f}"])
    for line in ["µs", *ways, "Lead"], ["---"] * (len(ways) + 2), *lines:
        print(f"| {' | '.join(line)} |")
    print(describe_machine())


if __name__ == "__main__":
    tyro.cli(main)
