import gc
import importlib.util
import multiprocessing
import os
import signal
import sys

import pytest
import torch

pytest.register_assert_rewrite("tests.support")

if not hasattr(torch.jit, "load"):  # gone in torch 2.16. Lint keeps the source from these names
    torch.jit.load, torch.jit.save = torch.jit._serialization.load, torch.jit._serialization.save
    torch.jit.script, torch.jit.trace = torch.jit._script.script, torch.jit._trace.trace

if os.environ.get("TRITON_INTERPRET") == "1":
    BACKENDS = {"interpreter": ("triton", "cpu")}
else:
    BACKENDS = {"numba": ("numba", "cpu"), "torch": ("torch", "cpu")}
    if not importlib.util.find_spec("numba"):
        del BACKENDS["numba"]
    if torch.cuda.is_available():
        BACKENDS |= {"triton-cuda": ("triton", "cuda"), "torch-cuda": ("torch", "cuda")}


def pytest_collection_finish():
    # Importing TorchRL chooses "spawn", with which every worker takes seconds to import torch.
    multiprocessing.set_start_method(None, force=True)
    # The libraries' millions of objects would be searched for garbage again and again.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def heeded_signals():
    """As in a terminal. Under `nohup` or in the background, pytest starts with these ignored."""
    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in defaults.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    """Runs the test on every back end that this machine has, and gives the device to use."""
    backend, device = BACKENDS[request.param]
    monkeypatch.setenv("TORCHNORM_BACKEND", backend)
    return torch.device(device)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in a new folder, checks its exit status, and gives what it has printed."""
    from torchnorm.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(command, code=0):
        try:
            main(command.split())
            assert code == 0
        except SystemExit as ended:
            assert ended.code == code, capsys.readouterr().err
        return capsys.readouterr()

    return run
