"""Whatever was read from the statistics stays as it was read, forward and backward."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.truth import assert_statistics
from torchnorm import ObsNorm, PercentileScale, PopArt, RewardNorm, ValueNorm, frozen

pytestmark = pytest.mark.filterwarnings("ignore")
needs_ops = pytest.mark.skipif(torch.__version__ < "2.7", reason="has no way to keep a value")

NORMALIZERS = {
    "obs": lambda: ObsNorm(3, clip=1.5),
    "value": lambda: ValueNorm(3, momentum=0.3),
    "popart": lambda: PopArt(nn.Linear(3, 3), momentum=0.3),
    "percentile": lambda: PercentileScale(momentum=0.3, min_scale=0.1),
    "reward": lambda: RewardNorm(0.9, num_envs=(4, 3), clip=1.5),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def flags(norm, x):
    return (x[:, 0] > 4,) if isinstance(norm, RewardNorm) else ()


def update_while_frozen(norm, other, x):
    with frozen(norm):
        norm.update(x, *flags(norm, x))


def copy_of_the_statistics(norm, other, x):
    return (norm.running_high if hasattr(norm, "quantiles") else norm.running_var).clone()


CALLS = {
    "forward": lambda norm, other, x: norm(x),
    "inverse": lambda norm, other, x: norm.inverse(x),
    "observe": lambda norm, other, x: norm.observe(x, *flags(norm, x)),
    "observe data": lambda norm, other, x: norm.observe(x.detach(), *flags(norm, x)),
    "update": lambda norm, other, x: norm.update(x, *flags(norm, x)),
    "copy": copy_of_the_statistics,
    "frozen": update_while_frozen,
    "freeze": lambda norm, other, x: norm.freeze() and None,
    "unfreeze": lambda norm, other, x: norm.unfreeze() and None,
    "reset": lambda norm, other, x: norm.reset(),
    "merge": lambda norm, other, x: norm.merge(other),
    "limit_count": lambda norm, other, x: norm.limit_count(2),
    "clip": lambda norm, other, x: setattr(norm, "clip", 0.7),
    "moments": lambda norm, other, x: norm.update_from_moments(x[0], x[1].square(), 5),
    "trajectory": lambda norm, other, x: norm.update_from_trajectory(x, x > 4),
    "reset_returns": lambda norm, other, x: norm.reset_returns(),
    "head": lambda norm, other, x: norm.inverse(norm.layer(x.detach())),
}
READS = ["forward", "inverse", "copy"]
WRITES = [*["observe", "observe data", "update"] * 2, "frozen", "freeze", "unfreeze", "reset"]
MORE_WRITES = {
    "obs": ["merge", "limit_count", "clip", "moments"],
    "value": ["merge", "limit_count", "moments"],
    "popart": ["merge", "moments"],
    "percentile": [],
    "reward": ["merge", "limit_count", "clip", "trajectory", "reset_returns"],
}
BREAK_THE_GRAPH = {"freeze", "unfreeze", "reset", "limit_count", "clip", "trajectory"}


def random_calls(kind, seed, is_one_graph):
    """Each read is followed by a write, and every kind of read occurs."""
    generator = random.Random(f"{kind} {seed}")
    reads = READS + ["head"] * (kind == "popart") + generator.choices(READS, k=2)
    generator.shuffle(reads)
    writes = [w for w in WRITES + MORE_WRITES[kind] if not (is_one_graph and w in BREAK_THE_GRAPH)]
    return [name for read in reads for name in (read, generator.choice(writes))]


def play(calls, norm, other, layer, batches):
    results = []
    for call, x in zip(calls, batches, strict=True):
        if (result := call(norm, other, x)) is not None:
            results.append(layer(result) if result.ndim == 2 else result)
    return results


def outcome(run, modules, batches):
    """Runs twice before the backward pass, so that the statistics also change outside the graph."""
    inputs = [x.clone().requires_grad_() for x in batches]
    results = [y for _ in range(2) for y in run(*modules, inputs)]
    loss = sum(y.sin().sum() for y in results) + inputs[0].sum()
    gradients = torch.autograd.grad(loss, [*inputs, *modules.parameters()], materialize_grads=True)
    return results, gradients, modules.state_dict()


def used(kind):
    norm, x = NORMALIZERS[kind](), torch.randn(4, 3) * 2 + 3
    norm.update(x, *flags(norm, x))
    return norm


@needs_ops
@pytest.mark.parametrize("kind", NORMALIZERS)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 9))]
)
def test_any_sequence_of_calls_compiles_to_what_it_gives_eagerly(kind, seed):
    is_one_graph = seed % 3 < 2
    names = random_calls(kind, seed, is_one_graph)
    calls = [CALLS[name] for name in names]
    modules = nn.ModuleList([used(kind), used(kind), nn.Linear(3, 2)])
    batches = [torch.randn(4, 3) * (i + 1) + i for i in range(len(calls))]

    def run(*arguments):
        return play(calls, *arguments)

    expected = outcome(run, copy.deepcopy(modules), batches)
    found = outcome(torch.compile(run, fullgraph=is_one_graph), modules, batches)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, msg=lambda m: f"{names}: {m}")


def test_the_manuals_popart_step_compiles_to_the_same_loss_gradients_and_head():
    def step(popart, features, returns):
        targets = popart.observe(returns)
        return (popart.layer(features) - targets).square().mean()

    popart, returns = PopArt(nn.Linear(4, 1)), torch.randn(16, 1) * 50 + 100
    features, results = torch.randn(16, 4, requires_grad=True), []
    values = popart.inverse(popart.layer(features))
    for norm, run in (copy.deepcopy(popart), step), (popart, torch.compile(step, fullgraph=True)):
        loss = run(norm, features, returns)
        results.append((loss, torch.autograd.grad(loss, [features, *norm.parameters()])))
    torch.testing.assert_close(*results)
    torch.testing.assert_close(popart.inverse(popart.layer(features)), values, atol=1e-4, rtol=0)


def checkpointed(function, x, reentrant=False):
    return checkpoint(function, x, use_reentrant=reentrant)


@needs_ops
@pytest.mark.parametrize("kind", ["obs", "percentile"])
@pytest.mark.parametrize("call", ["forward", "inverse", "observe", "observe data"])
def test_a_compiled_checkpoint_keeps_what_the_normalizer_gave(kind, call):
    def loss(wrap, norm, layer, x):
        total = wrap(lambda x: layer(CALLS[call](norm, None, x)).square(), x).sum()
        norm.update(x * 9)
        return total

    modules, x = nn.ModuleList([used(kind), nn.Linear(3, 1)]), torch.randn(4, 3, requires_grad=True)
    plain, results = copy.deepcopy(modules), []
    in_graph = torch.compile(loss, backend="aot_eager", fullgraph=True)
    for own, run, wrap in (modules, in_graph, checkpointed), (plain, loss, lambda f, x: f(x)):
        wanted = [x, *own.parameters()]
        gradients = torch.autograd.grad(run(wrap, *own, x), wanted, materialize_grads=True)
        results.append((gradients, own.state_dict()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", NORMALIZERS)
class TestEagerCheckpoints:
    @pytest.fixture(autouse=True)
    def make(self, kind):
        self.norm, self.x = used(kind), torch.randn(4, 3, requires_grad=True)

    def loss(self, call, reentrant):
        return checkpointed(
            lambda x: CALLS[call](self.norm, None, x).sin(), self.x, reentrant
        ).sum()

    @pytest.mark.parametrize("call", ["forward", "inverse"])
    def test_updating_after_each_backward_pass_works(self, call, reentrant):
        for _ in range(2):
            plain = CALLS[call](copy.deepcopy(self.norm), None, self.x).sin().sum()
            self.x.grad = None
            self.loss(call, reentrant).backward()
            torch.testing.assert_close(self.x.grad, torch.autograd.grad(plain, self.x)[0])
            CALLS["update"](self.norm, None, self.x * 9)

    @pytest.mark.parametrize("reads_again", [False, True])
    @pytest.mark.parametrize("call", ["forward", "inverse"])
    def test_updating_before_the_backward_pass_is_refused(self, call, reads_again, reentrant):
        loss, data = self.loss(call, reentrant), self.x.detach()
        CALLS["update"](self.norm, None, data * 9)
        if reads_again:
            self.norm(data)
        with pytest.raises(RuntimeError, match=r"has changed since.*after backward"):
            loss.backward()

    def test_learning_inside_is_refused_and_counts_once(self, reentrant):
        loss = self.loss("observe", reentrant)
        count = self.norm.running_count.clone()
        with pytest.raises(RuntimeError, match="count the batch twice"):
            loss.backward()
        assert torch.equal(self.norm.running_count, count)


@needs_ops
def test_compiled_learning_inside_an_eager_checkpoint_is_refused():
    norm, layer, x = ObsNorm(3), nn.Linear(3, 1), torch.randn(4, 3)
    observe = torch.compile(norm.observe, backend="aot_eager")
    loss = checkpointed(lambda x: layer(observe(x)), x).sum()
    with pytest.raises(RuntimeError, match="count the batch twice"):
        loss.backward()
    assert_statistics(norm, x)


def test_a_backward_hook_may_learn_from_gradients():
    norm, x = ObsNorm(3), torch.randn(4, 3, requires_grad=True)
    x.register_hook(norm.update)
    x.square().sum().backward()
    assert_statistics(norm, 2 * x)
