"""Generates Inductor's CUDA code with no GPU, compiles it for sm_90, and prints its launches.

Graphs are recorded on the CPU, and then lowered again with fake CUDA tensors. Nothing runs on them.
It replaces parts of torch for good, so it needs a process of its own.
"""

import json
import re
import sys
import types

import torch
import triton
from functorch.compile import make_boxed_func
from torch._dynamo import device_interface
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import post_grad_passes
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from tests.support.absent_gpu import AbsentDriver
from tests.support.runs import short_run
from tests.support.simulators import Pendulums
from torchnorm import ObsNorm, RewardNorm
from torchnorm.kernels import dispatch
from torchnorm.training import algorithm

CUDA = torch.device("cuda", 0)
H100 = types.SimpleNamespace(
    name="H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=1 << 16,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
)


def recorded_graphs():
    graphs = {}

    def recording(function, name):
        def keep(graph, inputs, **_):
            assert name not in graphs, f"{name} is more than one graph"
            graphs[name] = graph
            return make_boxed_func(graph.forward)

        def backend(graph, inputs):
            return compile_fx(graph, inputs, inner_compile=keep)

        return torch.compile(function, backend=backend, dynamic=False, fullgraph=True)

    obs_norm, reward_norm, x = ObsNorm(48), RewardNorm(num_envs=4096), torch.randn(4096, 48)
    recording(obs_norm.forward, "norm(x)")(x)
    recording(obs_norm.update, "update")(x)
    recording(obs_norm.observe, "observe")(x, x[:, 0] > 0)
    recording(reward_norm.observe, "reward step")(x[:, 0].clone(), x[:, 1] > 0)
    dispatch.policy_kernel = lambda *_: None  # as on a GPU
    envs = algorithm.LEAST_ENVS_TO_COMPILE
    for kind, options in {
        "ppo": {"num_steps": 3},
        "sac": {"buffer_size": 4096, "anneal_lr": False},
    }.items():
        torch.compiler.reset()
        algorithm.compiled = lambda f, device, kind=kind: recording(f, f"{kind} {f.__name__}")
        trainer = short_run(kind, env_fn=lambda: Pendulums(envs, "cpu"), compile=True, **options)
        trainer.learn(envs * (3 if kind == "ppo" else 8))
    return graphs


def pretend_to_have_an_h100():
    triton.runtime.driver.set_active(AbsentDriver("sm_90"))
    triton_helpers.set_driver_to_gpu = lambda: None
    torch.cuda.get_device_properties = lambda *_: H100
    torch.cuda.get_device_capability = lambda *_: (H100.major, H100.minor)
    torch.cuda.get_device_name = lambda *_: H100.name
    torch.cuda.current_device = lambda: 0
    cuda = device_interface.CudaInterface
    cuda.get_device_properties = cuda.Worker.get_device_properties = staticmethod(lambda *_: H100)
    cuda.get_compute_capability = staticmethod(lambda *_: 90)
    cuda.is_triton_capable = staticmethod(lambda *_: True)
    cuda.raise_if_triton_unavailable = staticmethod(lambda *_: None)
    for name, module in list(sys.modules.items()):
        if name.startswith(("torch._inductor", "torch.utils._triton")) and "has_triton" in vars(
            module
        ):
            module.has_triton = lambda *_, **__: True


def cuda_code(graph):
    mode, inputs = FakeTensorMode(shape_env=ShapeEnv()), []
    for node in graph.graph.nodes:
        example, node.meta = node.meta.get("val"), {}
        if node.op == "placeholder":
            with mode:
                layout = example.shape, example.stride()
                inputs.append(torch.empty_strided(*layout, dtype=example.dtype, device=CUDA))
        if "device" in node.kwargs:
            node.update_kwarg("device", CUDA)
    graph.recompile()
    with V.set_fake_mode(mode), DebugContext(), torch.no_grad():
        FakeTensorProp(graph, mode=mode).propagate_dont_convert_inputs(*inputs)
        post_grad_passes(graph, is_inference=True)  # which lets our ops write in place
        lowering = GraphLowering(graph, inputs, shape_env=mode.shape_env, is_inference=True)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            code = lowering.codegen()[0].value
    assert set(lowering.device_types) == {"cuda"}, lowering.device_types
    assert not lowering.disable_cudagraphs_reason, lowering.disable_cudagraphs_reason
    return code


def compiled_launches(code):
    for name, source in re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", code, re.S):
        kernel = getattr(PyCodeCache.load(source), name)
        if kernel.configs:  # none are left if another graph had the same kernel
            kernel.configs = kernel.configs[:1]  # the others are for autotuning
            kernel._precompile_worker()
        assert kernel.compile_results
    lines = [line for line in code.partition("def call(")[2].splitlines() if "#" not in line]
    patterns = r"\.run\(", r"extern_kernels\.|= torch\.ops\.aten\.", r"= torch\.ops\.torchnorm\."
    return [sum(bool(re.search(pattern, line)) for line in lines) for pattern in patterns]


if __name__ == "__main__":
    # The CPU's patterns would put oneDNN's ops into the graphs, and a cache would hide the graphs.
    config.pattern_matcher = config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False
    graphs = recorded_graphs()
    pretend_to_have_an_h100()
    print(json.dumps({name: compiled_launches(cuda_code(g)) for name, g in graphs.items()}))
