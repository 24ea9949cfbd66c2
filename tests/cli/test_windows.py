"""What differs on Windows, whose shell has no single quotes, and whose torch has no NCCL."""

import sys
from pathlib import PureWindowsPath
from types import SimpleNamespace

import pytest
import torch

from torchnorm.cli import runs
from torchnorm.kernels import dispatch


def test_the_command_to_resume_is_quoted_for_its_shell(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "win32")
    trainer, run = SimpleNamespace(_out=SimpleNamespace(steps=5)), runs.Run(device="cpu")
    runs._say_how_to_go_on(trainer, run, PureWindowsPath("my runs/a.pt"))
    assert capsys.readouterr().err.endswith('torchnorm resume "my runs\\a.pt" --device cpu\n')


@pytest.mark.parametrize("has_nccl", [False, True])
def test_several_processes_use_their_gpus_only_with_nccl(has_nccl, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert runs._can_use_gpus() is has_nccl
    assert ("no NCCL" in capsys.readouterr().err) is not has_nccl


def test_a_missing_triton_names_the_package_for_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.warns(UserWarning, match="triton-windows"):
        dispatch._warn_about_fall_back("triton", torch.device("cuda"), ImportError("absent"))
