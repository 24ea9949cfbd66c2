"""With `compile=True`, whole steps are graphs that a GPU could replay.

A CUDA graph needs the tensors that it writes to be static and to keep their addresses. Every other
input is copied in, in one launch for each dtype.
"""

import collections

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._inductor.compile_fx import compile_fx
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.support.runs import Recorder, short_run
from tests.support.simulators import IsaacCountersWithFinalObs
from tests.support.truth import assert_close, assert_same
from torchnorm.kernels import dispatch
from torchnorm.training import algorithm

ENVS = algorithm.LEAST_ENVS_TO_COMPILE
OFF_POLICY = {"buffer_size": 4096, "anneal_lr": False, "train_every": 1, "action_bounds": (-1, 1)}
OPTIONS = {"ppo": {"num_steps": 4, "adaptive_kl": 0.01, "target_kl": 0.5}, "sac": OFF_POLICY}
OPTIONS["td3"] = OPTIONS["tqc"] = OFF_POLICY
needs_one_graph = pytest.mark.skipif(
    not hasattr(torch._dynamo.config, "trace_autograd_ops"), reason="gradients break the graph"
)


class Launches(TorchDispatchMode):
    """Counts the ops outside graphs that compute or copy."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in str(op):
            self.names.append(str(op))
        return op(*args, **kwargs or {})


class Graphs:
    """Stands where `torch.compile` would, and runs the graphs that Inductor would be given."""

    def __init__(self):
        self.compiled, self.addresses = collections.Counter(), collections.defaultdict(set)
        self.launches = Launches()

    def __call__(self, function, device):
        name = function.__name__

        def inner(graph, inputs, static_input_idxs, **_):
            self.compiled[name] += 1
            key, places = (name, self.compiled[name]), graph.graph.find_nodes(op="placeholder")
            copies = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
            assert {places.index(node.args[0]) for node in copies} <= set(static_input_idxs)
            assert all(isinstance(tensor, torch.Tensor) for tensor in inputs)

            def run(*tensors):
                self.addresses[key].add(tuple(tensors[i].data_ptr() for i in static_input_idxs))
                moving = {x.dtype for i, x in enumerate(tensors) if i not in static_input_idxs}
                self.launches.names += [f"input of {name}"] * len(moving)
                return graph.forward(*tensors)

            return make_boxed_func(run)

        def backend(graph, inputs):
            return compile_fx(graph, inputs, inner_compile=inner)

        compiled = torch.compile(function, backend=backend, dynamic=False, fullgraph=True)
        return _disable_current_modes()(compiled)


def trainer_of(kind, **options):
    env = IsaacCountersWithFinalObs(ENVS)
    env.step = _disable_current_modes()(env.step)
    options |= {"actor_keys": ["policy"], "total_timesteps": 10**6, **OPTIONS[kind]}
    return short_run(kind, env_fn=lambda: env, **options)


@pytest.fixture
def without_caches():
    """Which would hide the graphs."""
    with torch._inductor.config.patch(force_disable_caches=True):
        yield


@needs_one_graph
@pytest.mark.parametrize("kind", ["ppo", "sac", "td3"])
def test_each_step_is_a_graph_that_could_be_replayed(kind, monkeypatch, without_caches):
    torch.compiler.reset()
    monkeypatch.setattr(dispatch, "policy_kernel", lambda *_: None)  # as on a GPU
    monkeypatch.setattr(algorithm, "compiled", graphs := Graphs())
    trainer = trainer_of(kind, compile=True, callbacks=[seen := Recorder()]).learn(13 * ENVS)
    eager = trainer_of(kind, callbacks=[expected := Recorder()]).learn(13 * ENVS)
    for ours, theirs in zip(trainer.agent.parameters(), eager.agent.parameters(), strict=True):
        assert_close(ours, theirs, 1e-5)
    assert_same(*([step._replace(action=None) for step in r.steps] for r in (seen, expected)))
    assert_close(*(torch.cat([step.action for step in r.steps]) for r in (seen, expected)), 1e-4)
    assert seen.episodes == expected.episodes

    source, learner, launches = trainer._source, trainer._algorithm, graphs.launches
    with learner.collecting(), launches:
        launches.names.clear()
        learner.count(source.step(learner.act(source.observation()), learner.record))
        assert len(launches.names) <= 6, launches.names
        launches.names.clear()
        if kind == "ppo":  # a pass has 3 gradient steps, and then shuffles once
            learner._pass()
            assert len(launches.names) <= 2 * 3, launches.names
        else:
            learner.update(0.5)
            assert len(launches.names) <= 2 * trainer.config.gradient_steps, launches.names
    assert graphs.compiled.pop("_gradient_step") == (2 if kind == "td3" else 1)  # with its actor
    assert set(graphs.compiled.values()) == {1} and "_record_step" in graphs.compiled
    assert all(len(found) == 1 for found in graphs.addresses.values())


def test_torchs_step_marker_is_as_before_afterwards():
    from torch._inductor.cudagraph_trees import MarkStepBox

    with trainer_of("ppo", compile=True)._algorithm.collecting():
        torch.compiler.cudagraph_mark_step_begin()
        assert MarkStepBox.mark_step_counter
    assert not MarkStepBox.mark_step_counter


def test_every_trainer_of_a_sweep_is_compiled(monkeypatch):
    torch.compiler.reset()
    runs = []

    def counting(graph, _):
        return lambda *inputs: runs.append(1) or graph.forward(*inputs)

    monkeypatch.setattr(algorithm, "compiled", lambda f, _: torch.compile(f, backend=counting))
    name = "recompile_limit" if torch.__version__ >= "2.7" else "cache_size_limit"
    with torch._dynamo.config.patch({name: 1}):
        for width in 4, 5, 6:
            runs.clear()
            options = {"num_steps": 6, "update_epochs": 1, "hidden_sizes": (width,)}
            short_run("ppo", "Pendulum-v1", compile=True, clip_coef=1 / width, **options).learn(6)
            assert len(runs) >= 3  # one for each minibatch
        assert getattr(torch._dynamo.config, name) == 1
