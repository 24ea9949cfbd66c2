"""`fuse` on modules as people write them: what it takes, follows and refuses."""

import copy
import operator
import pickle
import threading
from collections import OrderedDict
from unittest import mock

import numpy as np
import pytest
import tensordict
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode

import torchnorm
from tests.support import cleanrl_agent
from tests.support.truth import assert_close, assert_same, snapshot
from torchnorm import ConcatObs, ObsNorm, fuse
from torchnorm.kernels import torch_policy


class Actor(nn.Module):
    """In the manner of single-file TD3 and SAC scripts."""

    def __init__(self):
        super().__init__()
        self.norm, self.drop = ObsNorm(5), nn.Dropout(0.5)
        self.hidden = nn.ModuleList([nn.Linear(5, 8), nn.Linear(8, 8)])
        self.act, self.mean, self.log_std = nn.ELU(), nn.Linear(8, 2), nn.Linear(8, 2)
        self.register_buffer("scale", torch.tensor([[2.0, 3.0]]))
        self.shift, self.gains, self.limit, self.steps = torch.tensor([0.1, 0.2]), [1.5], 4.0, 0
        self.bounds = np.ones(2)
        self.norm.update(torch.randn(50, 5) * 3 + 1)

    def heads(self, x):
        x = self.norm(x)
        for layer in self.hidden:
            x = self.drop(functional.leaky_relu(self.act(layer(x)), 0.3))
        return self.mean(x), self.log_std(x).exp()

    def forward(self, x):
        action = self.gains[0] * torch.tanh(self.heads(x)[0]) * self.scale + self.shift
        return action.clamp(-self.limit, self.limit)


def add_hook_to_a_new_table(actor):
    actor.mean._forward_hooks = OrderedDict()
    actor.mean.register_forward_hook(lambda *_: None)


def take_a_step(actor):
    actor(torch.randn(4, 5)).sum().backward()
    torch.optim.SGD(actor.parameters(), 0.5).step()


def shrink_in_place(actor):
    layer = actor.hidden[1]
    layer.weight.data, layer.bias.data = layer.weight.data[:3], layer.bias.data[:3]
    actor.mean = nn.Linear(3, 2)
    actor.log_std = nn.Linear(3, 2)


CHANGES = {
    "optimizer": take_a_step,
    "update": lambda actor: actor.norm.update(torch.randn(99, 5) * 9),
    "setting": lambda actor: setattr(actor.norm, "clip", 0.1),
    "load": lambda actor: actor.load_state_dict(Actor().state_dict()),
    "assign": lambda actor: actor.load_state_dict(Actor().state_dict(), assign=True),
    "to_module": lambda actor: tensordict.from_module(Actor()).to_module(actor),
    "data": lambda actor: setattr(actor.mean.weight, "data", torch.randn(2, 8)),
    "swap": lambda actor: torch.utils.swap_tensors(actor.mean.bias, nn.Parameter(torch.randn(2))),
    "shrink": shrink_in_place,
    "no bias": lambda actor: setattr(actor.mean, "bias", None),
    "layer": lambda actor: setattr(actor, "act", nn.Tanh()),
    "more layers": lambda actor: actor.hidden.append(nn.Linear(8, 8)),
    "fewer layers": lambda actor: actor.hidden.pop(1),
    "layer's attribute": lambda actor: setattr(actor.act, "alpha", 5.0),
    "layer's class": lambda actor: setattr(actor.act, "__class__", nn.Sigmoid),
    "number": lambda actor: setattr(actor, "limit", 0.01),
    "list": lambda actor: actor.gains.__setitem__(0, -1.0),
    "buffer": lambda actor: setattr(actor, "scale", torch.tensor([[-1.0, 0.5]])),
    "plain tensor": lambda actor: actor.shift.add_(1),
}


@pytest.fixture(params=["numba", "numba on an older torch", "torch"])
def every_way(request, monkeypatch):
    monkeypatch.setenv("TORCHNORM_BACKEND", request.param.split()[0])
    if "older" in request.param:
        monkeypatch.setattr("torchnorm.kernels.numba_guards.TENSOR_READER", 0)


@pytest.mark.parametrize("change", CHANGES)
def test_it_follows_every_change_of_the_module(change, every_way):
    actor, x = Actor().eval(), torch.randn(6, 5) * 3
    act = fuse(actor)
    before = act(x), act(x.numpy())
    assert_close(before[0], actor(x))
    CHANGES[change](actor)
    assert_close(act(x.numpy()), actor(x))
    assert_close(act(x), actor(x))
    assert (act(x) - before[0]).abs().max() > 1e-3


class Custom(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function, self.fc = function, nn.Linear(3, 4)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def scale_if_given(m, x):
    return m.fc(x) if getattr(m, "scale", None) is None else m.fc(x) * m.scale


@pytest.mark.parametrize("before", [{}, {"scale": None}])
@pytest.mark.parametrize("scale", [3.0, torch.tensor(3.0), nn.Parameter(torch.tensor(3.0))])
def test_it_follows_an_attribute_that_was_none_or_absent(before, scale, every_way):
    module, x = Custom(scale_if_given, **before), torch.randn(2, 3)
    act = fuse(module)
    assert_close(act(x), module.fc(x))
    module.scale = scale
    assert_close(act(x), module.fc(x) * 3)


def test_it_follows_a_number_deep_inside_an_attribute(every_way):
    module = Custom(lambda m, x: m.fc(x) * m.gains["arm"][0][1], gains={"arm": ([1.0, 2.0],)})
    module.gains["all"] = module.gains
    act, x = fuse(module), torch.randn(2, 3)
    act(x)
    module.gains["arm"][0][1] = 5.0
    assert_close(act(x), module.fc(x) * 5)


@pytest.mark.parametrize("part", [lambda m: m.fc, lambda m: m.fc.forward])
def test_the_part_that_acts_may_be_replaced(part):
    module, x = Custom(None), torch.randn(2, 3)
    act = fuse(module, policy=part(module))
    module.fc = nn.Linear(3, 4)
    assert_close(act(x), module.fc(x))


def scale_in_place(m, x):
    y = m.fc(x)
    m.other(y).relu_().clamp_(0, 1)
    z = y.tanh()
    z *= 2
    return z


STYLES = {
    "is_tensor": lambda m, x: m.fc(x) * m.row if torch.is_tensor(m.row) else m.fc(x),
    "a tensor": lambda m, x: m.fc(x).tanh() if isinstance(x, torch.Tensor) else m.fc(x),
    "no array": lambda m, x: m.fc(x).tanh() if isinstance(x, np.ndarray) else m.fc(x),
    "a parameter": lambda m, x: m.fc(x) * (2 if isinstance(m.fc.bias, nn.Parameter) else 1),
    "no parameter": lambda m, x: m.fc(x) * (2 if isinstance(m.row, nn.Parameter) else 1),
    "NumPy's scalar": lambda m, x: np.float32(2) * m.fc(x),
    "relu6": lambda m, x: functional.relu6(m.fc(x) * 9),
    "subtracted": lambda m, x: 1 - (m.row - m.fc(x)),
    "in place": scale_in_place,
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("batch", [(), (2,), (2, 5)])
def test_each_style_gives_the_modules_values_and_shape(style, batch, every_way):
    module = Custom(STYLES[style], row=torch.randn(1, 4), other=nn.Linear(4, 1))
    x = torch.randn(*batch, 3)
    action = fuse(module)(x)
    assert action.shape == module(x).shape and "isinstance" not in globals() | vars(torch)
    assert_close(action, module(x))


@pytest.mark.parametrize(
    "policy", [lambda m, x: m.fc(x).argmax(1), lambda m, x: m.fc(x).flatten(1)]
)
def test_a_policy_that_counts_dimensions_from_the_front_takes_one_batch_dimension(policy):
    module, x = Custom(policy), torch.randn(4, 4, 3)
    assert_close(fuse(module)(x[0]), module(x[0]))
    with pytest.raises(ValueError, match="one batch dimension"):
        fuse(module)(x)


def test_what_a_modules_own_train_sets_is_put_back():
    class Noisy(Custom):
        def train(self, mode=True):
            self.scale = 2.0 if mode else 1.0
            return super().train(mode)

    module, x = Noisy(scale_if_given, scale=2.0), torch.randn(3)
    assert_close(fuse(module)(x), module.fc(x))
    assert module.training and module.scale == 2.0


def test_a_weight_that_is_replaced_just_after_the_reading_is_read_again(every_way):
    module, x = nn.Linear(3, 2), torch.randn(3)
    act, weights = fuse(module), [nn.Parameter(torch.randn(2, 3)) for _ in range(3)]
    read = act._kernel.read_module

    def read_and_replace():
        runner = read()
        module.weight = weights.pop() if weights else module.weight
        return runner

    act._kernel.read_module, module.weight = read_and_replace, weights.pop()
    assert_close(act(x), module(x))
    assert not weights


def turn_in_place(actor):
    actor.hidden[1].weight.data = actor.hidden[1].weight.data.t()


REFUSED_CHANGES = {
    "Linear 'mean'.*hook": lambda actor: actor.mean.register_forward_hook(lambda *_: None),
    "'mean': it has a hook": add_hook_to_a_new_table,
    "the Actor: it has a hook": lambda actor: actor.register_forward_pre_hook(lambda *_: None),
    "ObsNorm 'norm'.*forward was replaced": lambda actor: setattr(actor.norm, "forward", abs),
    "'hidden.0'.*hook": lambda actor: prune.random_unstructured(actor.hidden[0], "weight", 0.5),
    "ParametrizedLinear 'mean'": lambda actor: parametrizations.weight_norm(actor.mean),
    "'hidden.1.weight' is not contiguous": turn_in_place,
    "'hidden.0.weight' is torch.float16": lambda actor: actor.half(),
    r"'mean': it takes shape \(3,\), and gets \(8,\)": (
        lambda actor: setattr(
            actor.mean.weight, "data", actor.mean.weight.data.view(-1)[:6].view(2, 3)
        )
    ),
    "Softmax 'act'.*no such layer": lambda actor: setattr(actor, "act", nn.Softmax(-1)),
}


@pytest.mark.parametrize("message", REFUSED_CHANGES)
def test_a_change_that_it_cannot_follow_is_refused_by_name(message, every_way):
    actor, x = Actor(), np.zeros(5, np.float32)
    act = fuse(actor)
    act(x)
    REFUSED_CHANGES[message](actor)
    for call in lambda: act(x), lambda: fuse(actor):
        with pytest.raises(TypeError, match=f"fuse cannot take .*{message}"):
            call()


@pytest.mark.parametrize("name", ["hidden.0.weight", "mean.bias", "scale", "norm.settings"])
def test_a_freed_weight_is_refused_by_name(name, every_way):
    actor, x = Actor(), np.zeros(5, np.float32)
    act = fuse(actor)
    act(x)
    operator.attrgetter(name)(actor).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"'{name}' has no memory"):
        act(x)


def test_it_acts_in_eval_mode_and_changes_nothing(device):
    actor, x = Actor().to(device), torch.randn(6, 5, requires_grad=True)
    before, attributes = snapshot(actor), set(vars(actor))
    action = fuse(actor)(x)
    assert actor.drop.training and not action.requires_grad and set(vars(actor)) == attributes
    assert_same(snapshot(actor), before)
    assert_close(action, actor.eval()(x))


def test_an_attribute_that_acting_does_not_read_costs_no_new_trace():
    actor, x = Actor(), torch.randn(5)
    calls = []
    act = fuse(actor, policy=lambda x: calls.append(1) or actor(x))
    for _ in range(3):
        actor.steps += 1
        actor.train(not actor.training).load_state_dict(Actor().state_dict())
        act(x)
    assert len(calls) == 1


INPUTS = {
    "one": lambda x: x[0, 0],
    "two batch dimensions": lambda x: x,
    "empty": lambda x: x[0, :0],
    "columns": lambda x: np.concatenate([x, x], -1)[..., :5],
    "backwards": lambda x: x[::-1, ::-1],
    "fortran": np.asfortranarray,
    "read-only": lambda x: np.broadcast_to(x[0, 0], (4, 5)),
    "float16": lambda x: x.astype(np.float16),
    "big-endian": lambda x: x.astype(">f8"),
    "integers": lambda x: x.astype(np.int64),
    "booleans": lambda x: x > 0,
    "list": lambda x: x.tolist(),
    "tensor": torch.from_numpy,
    "transposed tensor": lambda x: torch.from_numpy(x).transpose(0, 1),
    "negated view": lambda x: torch._neg_view(torch.from_numpy(x)),
    "bytes": lambda x: torch.from_numpy(x).abs().byte(),
    "parameter": lambda x: nn.Parameter(torch.from_numpy(x)),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_any_input_gives_the_modules_actions_in_its_own_kind(kind, device):
    module = nn.Sequential(Actor().norm, nn.Linear(5, 3), nn.Tanh()).to(device)
    act, whole = fuse(module), (torch.randn(2, 4, 5) * 3).numpy()
    act(whole), act(torch.from_numpy(whole))
    x = INPUTS[kind](whole)
    for action in act(x), act(x):
        assert type(action) is (torch.Tensor if torch.is_tensor(x) else np.ndarray)
        assert_close(action, module(x))


def freed():
    x = torch.zeros(2, 5)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    "x,message",
    [
        (lambda: np.zeros((2, 4), np.float32), r"trailing shape \(5,\), got \(2, 4\)"),
        (lambda: 1.0, r"trailing shape \(5,\), got \(\)"),
        (lambda: {"a": np.zeros(5)}, "got dict"),
        (lambda: None, "got NoneType"),
        (lambda: np.zeros(5, complex), "real numbers"),
        (lambda: np.ma.zeros(5), "masked array"),
        (lambda: torch.zeros(2, 5).to_sparse(), "sparse"),
        (freed, "no memory"),
    ],
)
def test_a_bad_observation_is_refused_by_name(x, message):
    act = fuse(Actor())
    act(torch.zeros(2, 5))
    with pytest.raises((TypeError, ValueError), match=message):
        act(x())


SPACE = Dict(b=Box(-9, 9, (2, 2)), a=Box(-9, 9, (3,), np.float64), c=Dict(d=Box(-9, 9, ())))


class ByKey(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = ObsNorm(3), nn.Linear(7, 4)

    def forward(self, obs):
        parts = [obs["b"].flatten(1), self.norm(obs["a"]).float()]
        return self.head(torch.cat(parts, dim=1)).argmax(dim=1, keepdim=True)


DICT_POLICIES = {
    "norm first": lambda: nn.Sequential(ObsNorm(SPACE), ConcatObs(SPACE), nn.Linear(8, 2)),
    "concat first": lambda: nn.Sequential(ConcatObs(SPACE), ObsNorm(8), nn.Linear(8, 2)),
    "some keys": lambda: nn.Sequential(
        ObsNorm(SPACE, keys=["a"]), ConcatObs(SPACE, order=["c", "a", "b"]), nn.Linear(8, 2)
    ),
    "by key": ByKey,
}


@pytest.mark.parametrize("kind", DICT_POLICIES)
def test_dicts_are_matched_by_key(kind, device):
    module = DICT_POLICIES[kind]().to(device)
    for norm in torchnorm.normalizers.base.normalizers_in(module):
        norm.update(torch.randn(50, *norm.running_mean.shape) * 2 + 1)
    obs = {"c": {"d": torch.randn(9)}, "b": torch.randn(9, 2, 2), "a": torch.randn(9, 3).double()}
    obs = tensordict.TensorDict(obs, [9], device=device)
    act, expected, arrays = fuse(module, SPACE), module(obs), obs.cpu().numpy()
    for given in obs, obs.to_dict(), arrays, {**arrays, "b": obs["b"], "unused": "text"}:
        assert_close(act(given), expected)
    assert_close(act(obs[0].cpu().numpy()), expected[0])
    with pytest.raises(KeyError, match=r"no \['a'\]"):
        act(obs.exclude("a"))
    with pytest.raises(ValueError, match=r"batch shape \([29],\), but .* has \([29],\)"):
        act({**arrays, "a": arrays["a"][:2]})


def test_a_loaded_order_of_entries_is_followed():
    module, obs = DICT_POLICIES["some keys"](), SPACE.sample()
    act = fuse(module)
    act(obs)
    module[1].load_state_dict(ConcatObs(SPACE, order=["b", "c", "a"]).state_dict())
    assert_close(act(obs), module(obs))


def after(change):
    def policy(actor, x):
        change(y := actor(x))
        return y

    return policy


ELSEWHERE = torch.ones(2)
REFUSED = {
    "exp: the kernel has no such function": lambda actor, x: actor.heads(x)[1],
    "must return one tensor": lambda actor, x: actor.heads(x),
    "add: .*residual": lambda actor, x: actor(x) + actor(x),
    "cannot trace": lambda actor, x: actor(x) if x.sum() > 0 else x,
    "cannot trace.*": lambda actor, x: actor.norm.observe(x),
    "clamp_ changes a value": after(lambda y: y.clamp_(-0.1, 0.1)),
    "Register that as a buffer": lambda actor, x: actor(x) * ELSEWHERE,
    "sub: .*Keep the rest in buffers": lambda actor, x: actor(x) * (actor.scale - actor.shift),
    "argmax: .*dim=-1": lambda actor, x: actor(x).argmax(),
    "getitem: it takes a part": lambda actor, x: actor(x[0]),
    "'norm': .*raw observation": lambda actor, x: actor.norm(actor.norm(x) * 2),
    "add: .*not take these arguments": lambda actor, x: torch.add(actor(x), 1, alpha=2),
    "dropout: ": lambda actor, x: functional.dropout(actor(x)),
    "Give observation_space=": lambda actor, x: x.tanh(),
    "does not depend": lambda actor, x: actor.scale,
    "clamp_ changes": after(lambda y: y[..., -1].clamp_(0, 0.1)),
    "clamp_ changes a": after(lambda y: y.data.clamp_(0, 0.1)),
    "clamp changes": after(lambda y: torch.clamp(y.detach(), 0, 0.1, out=y.detach())),
    "mul_ changes": after(lambda y: operator.imul(y, 2)),
    "add_ changes": after(lambda y: operator.iadd(y.data, 2)),
    "sets a tensor's data": after(lambda y: setattr(y, "data", y.tanh())),
    "sets the attribute 'steps'": lambda actor, x: setattr(actor, "steps", 1) or actor(x),
    "'bounds' is a NumPy array": lambda actor, x: actor(x) * float(actor.bounds[0]),
    "divides by what comes": lambda actor, x: 1 / actor(x),
    "by position": lambda actor, x: torch.tanh(input=actor(x)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_the_kernel_cannot_take_is_refused_by_name(message):
    actor = Actor()
    with pytest.raises(TypeError, match=f"fuse cannot take .*{message}"):
        fuse(actor, policy=lambda x: REFUSED[message](actor, x))
    assert "__getattribute__" not in vars(nn.Module) and actor.training


@pytest.mark.parametrize(
    "module,message",
    [
        (nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), "BatchNorm1d '1'"),
        (ConcatObs(Discrete(3)), "discrete"),
        (ObsNorm((3, 8, 8), channel_dim=0), "per channel"),
        (nn.Linear(3, 3, device="meta"), "no values"),
        (cleanrl_agent.used_agent(), "no forward.*policy="),
        (abs, "or an nn.Module, got"),
    ],
)
def test_a_module_that_it_cannot_take_is_refused_by_name(module, message):
    with pytest.raises(TypeError, match=message):
        fuse(module)


@pytest.mark.parametrize("wrap", [lambda module: module, torch.compile])
def test_cleanrls_agent_is_fused_by_the_part_that_acts(wrap):
    agent, x = cleanrl_agent.used_agent(), np.random.default_rng(0).normal(size=(4, 3))
    assert_close(fuse(wrap(agent), policy=wrap(agent.actor_mean))(x), agent.actor_mean(x))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_copy_reads_the_copied_module(clone):
    actor, x = Actor().eval(), torch.randn(3, 5)
    act = fuse(actor)
    before = act(x)
    other, other_act = clone((actor, act))
    take_a_step(other)
    assert_close(other_act(x), other(x))
    assert_same(act(x), before)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "record",
    [torch.jit.trace, lambda f, x: torch.compile(f, backend="eager"), lambda f, x: torch.vmap(f)],
)
def test_tracers_do_not_take_an_action_for_a_constant(record):
    actor, x = Actor().eval().requires_grad_(False), torch.randn(2, 3, 5)
    act = fuse(actor)
    act(x[0])
    recorded = record(lambda x: act(x) + 1, x[0])
    for batch in x:
        assert_close(recorded(batch).view(3, 2), actor(batch) + 1)


def test_another_thread_may_use_its_modules_during_a_trace():
    actor, other, x = Actor(), Actor().eval(), torch.randn(3, 5)
    results = []

    def policy(obs):
        thread = threading.Thread(target=lambda: results.append(other(x)))
        thread.start(), thread.join()
        return actor(obs)

    fuse(actor, policy=policy)
    assert_same(results, [other(x)])


def test_the_normalizers_warnings_are_still_given():
    actor, x = Actor(), np.zeros(5, np.float32)
    act = fuse(actor)
    actor.norm.reset()
    with pytest.warns(RuntimeWarning, match="never had data"):
        for _ in range(20_000):
            act(x)
    actor.norm.running_var.zero_()
    with pytest.warns(RuntimeWarning, match="no data gives"):
        act(x)


class RecordedGraph:
    """Stands in for a CUDA graph: it runs the ops of a capture again, on the same memory."""

    captures = 0

    class Capture(TorchDispatchMode):
        def __init__(self, graph, **_):
            super().__init__()
            self.ops = graph.ops = []
            RecordedGraph.captures += 1

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op is not torch.ops.aten._local_scalar_dense.default, "a host sync"
            self.ops.append((op, args, kwargs or {}, result := op(*args, **kwargs or {})))
            return result

    def replay(self):
        for op, args, kwargs, result in self.ops:
            if not op.is_view:
                result.copy_(op(*args, **kwargs))


def test_the_cuda_path_captures_once_for_each_size_and_again_after_a_move(monkeypatch):
    monkeypatch.setenv("TORCHNORM_BACKEND", "torch")
    cuda = mock.MagicMock(CUDAGraph=RecordedGraph, graph=RecordedGraph.Capture)
    monkeypatch.setattr(torch_policy, "cuda", cuda)
    monkeypatch.setattr(torch_policy.Launcher, "_may_replay", lambda self: True)
    monkeypatch.setattr(RecordedGraph, "captures", 0)
    actor, results = Actor().eval(), []
    act = fuse(actor)
    for change, rows in ("optimizer", 4), ("update", 9), ("load", 4), ("setting", 9), ("assign", 4):
        CHANGES[change](actor)
        x = torch.randn(rows, 5)
        results.append((act(x), actor(x)))
    for found, expected in results:
        assert_close(found, expected)
    assert RecordedGraph.captures == 3
