"""What torch and gymnasium do to a module that holds `BatchNorm` works on one that holds ours.

After each habit, a module must give the outputs of one that was left alone, and learn as it does.
"""

import concurrent.futures
import copy
import functools
import io
import pickle

import cloudpickle
import gymnasium as gym
import pytest
import safetensors.torch
import torch
import torch.utils.checkpoint
from torch import nn

from tests.support import holders
from tests.support.holders import SUBJECTS, X, behaviour, behaviours, built, trained
from tests.support.truth import assert_close, assert_same, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def loaded(module, state, **options):
    module.load_state_dict(state, **options)
    return module


def on_meta(name):
    with torch.device("meta"):
        return built(name)


def saved_and_loaded(content, **options):
    file = io.BytesIO()
    torch.save(content, file, **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def with_swapped_tensors(module, name):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        return loaded(trained(name), snapshot(module)).double().float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def averaged(module, name):
    average = torch.optim.swa_utils.AveragedModel(module, use_buffers=True)
    for _ in range(2):
        average.update_parameters(module)
    return average.module


def under_default_dtype(module, name):
    torch.set_default_dtype(torch.float64)
    try:
        return copy.deepcopy(module)
    finally:
        torch.set_default_dtype(torch.float32)


def copied_in_inference_mode(module, name):
    with torch.inference_mode():
        return loaded(module, snapshot(module)).cpu()


def with_replaced_data(module, name):
    for buffer in module.buffers():
        buffer.data = buffer.data.clone()
    return module


def in_a_thread(module, name):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(trained, name).result()


def through_safetensors(module, name):
    content = safetensors.torch.save(module.state_dict())
    return loaded(built(name), safetensors.torch.load(content))


CHANGES = {
    "copy": lambda m, _: copy.copy(m),
    "deepcopy": lambda m, _: copy.deepcopy(m),
    "pickle": lambda m, _: pickle.loads(pickle.dumps(m)),
    "cloudpickle": lambda m, _: pickle.loads(cloudpickle.dumps(m)),
    "torch.save": lambda m, _: saved_and_loaded(m),
    "state_dict": lambda m, name: loaded(built(name), saved_and_loaded(m.state_dict())),
    "keep_vars": lambda m, name: loaded(built(name), m.state_dict(keep_vars=True)),
    "safetensors": through_safetensors,
    "meta, assign": lambda m, name: loaded(on_meta(name), snapshot(m), assign=True),
    "meta, to_empty": lambda m, name: loaded(on_meta(name).to_empty(device="cpu"), snapshot(m)),
    "to_empty": lambda m, name: loaded(trained(name).to_empty(device="cpu"), snapshot(m)),
    "to meta and back": lambda m, name: loaded(
        trained(name).to("meta").to_empty(device="cpu"), snapshot(m)
    ),
    "casts": lambda m, _: m.double().to("cpu", torch.float32),
    "type": lambda m, _: m.type(torch.float64).float(),
    "channels_last": lambda m, _: m.to(memory_format=torch.channels_last),
    "share_memory": lambda m, _: m.share_memory(),
    "requires_grad_": lambda m, _: m.requires_grad_(False).requires_grad_(True),
    "swap_tensors": with_swapped_tensors,
    "AveragedModel": averaged,
    "convert_sync_batchnorm": lambda m, _: nn.SyncBatchNorm.convert_sync_batchnorm(m),
    "default dtype": under_default_dtype,
    "inference_mode": copied_in_inference_mode,
    ".data =": with_replaced_data,
    "thread": in_a_thread,
}


@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.parametrize("habit", CHANGES)
def test_a_changed_or_copied_module_acts_and_learns_as_before(habit, name):
    expected = behaviour(trained(name))
    assert abs(expected[1] - expected[0]).max() > 0.01
    assert_close(behaviour(CHANGES[habit](trained(name), name)), expected, 1e-4)


CALLS = {
    "jit.trace": lambda m: torch.jit.trace(m, X[:2]),
    "export": lambda m: torch.export.export(m, (X,)).module(),
    "make_fx": lambda m: torch.fx.experimental.proxy_tensor.make_fx(m)(X + 1),
    "compile": lambda m: torch.compile(m, fullgraph=True, backend="eager"),
    "functional_call": lambda m: lambda x: torch.func.functional_call(m, snapshot(m), x),
    "vmap": lambda m: lambda x: torch.vmap(m)(x.view(2, 2, 3)).reshape(4, 3),
    "jvp": lambda m: lambda x: torch.func.jvp(m, (x,), (x,))[0],
    "checkpoint": lambda m: (
        lambda x: torch.utils.checkpoint.checkpoint(
            m, x.clone().requires_grad_(), use_reentrant=False
        )
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.parametrize("habit", CALLS)
def test_a_transformed_module_gives_the_same_outputs(habit, name):
    torch.compiler.reset()
    assert_close(CALLS[habit](trained(name))(X), trained(name)(X), 1e-4)


@pytest.mark.parametrize("name", SUBJECTS)
def test_symbolic_tracing_works_or_says_what_to_do(name):
    module = trained(name)
    if name == "BatchNorm":
        assert_close(torch.fx.symbolic_trace(module)(X), module(X))
    else:
        with pytest.raises(TypeError, match="leaf"):
            torch.fx.symbolic_trace(module)


def everything():
    return {name: trained(name) for name in SUBJECTS}


def assert_all_behave(found):
    for name, expected in behaviours(everything()).items():
        assert_close(found[name], expected, 1e-4)


START_METHODS = torch.multiprocessing.get_all_start_methods()


@pytest.mark.parametrize("method", START_METHODS)
def test_modules_reach_a_process_as_arguments_and_through_a_queue(method):
    context = torch.multiprocessing.get_context(method)
    inbox, outbox, as_argument, queued = (
        context.Queue(),
        context.Queue(),
        everything(),
        everything(),
    )
    process = context.Process(target=holders.serve, args=(as_argument, inbox, outbox), daemon=True)
    process.start()
    inbox.put(queued)
    process.join(120)
    assert process.exitcode == 0
    for found in outbox.get(timeout=10):
        assert_all_behave(found)
    # Sending moves tensors to shared memory, so the sender sees what the child has learned.
    for name, expected in behaviours(everything()).items():
        assert_close(queued[name](X), expected[1], 1e-4)


@pytest.mark.parametrize("method", [m for m in START_METHODS if m != "forkserver"])
def test_modules_reach_a_data_loaders_worker(method):
    dataset = holders.Modules(everything())
    loader = torch.utils.data.DataLoader(
        dataset, None, num_workers=1, multiprocessing_context=method
    )
    (found,) = loader
    assert_all_behave(found)


@pytest.mark.parametrize("method", [m for m in START_METHODS if m != "forkserver"])
def test_modules_reach_an_async_vector_environments_worker(method):
    make = functools.partial(holders.Carrying, everything())
    envs = gym.vector.AsyncVectorEnv([make], context=method)
    try:
        assert_all_behave(*envs.call("behaviours"))
    finally:
        envs.close()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_modules_are_copied_with_their_environment(clone):
    env = holders.Carrying(everything())
    assert_all_behave(clone(env).behaviours())
    assert_all_behave(env.behaviours())


def reset_parameters(module):
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()


def one_module_at_a_time(module):
    """As FSDP does it."""
    for part in module.modules():
        if [*part.parameters(recurse=False), *part.buffers(recurse=False)]:
            reset_parameters(part.to_empty(device="cpu", recurse=False))
    return module


RESETS = {
    "reset_parameters": lambda name: trained(name).apply(reset_parameters),
    "meta": lambda name: on_meta(name).to_empty(device="cpu").apply(reset_parameters),
    "to_empty": lambda name: trained(name).to_empty(device="cpu").apply(reset_parameters),
    "one at a time": lambda name: one_module_at_a_time(on_meta(name)),
}


@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.parametrize("habit", RESETS)
def test_a_reset_module_has_the_buffers_of_a_new_one(habit, name):
    torch.use_deterministic_algorithms(True)  # fills uninitialized memory with NaN
    try:
        module = RESETS[habit](name)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(dict(module.named_buffers()), dict(built(name).named_buffers()))
