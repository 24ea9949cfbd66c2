import os
import pickle
import signal
import zipfile

import pytest
import torch

import torchnorm
from tests.support.processes import python
from tests.support.runs import lively_agent
from tests.support.truth import assert_same, snapshot


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def edited(path, **changes):
    torch.save({**torch.load(path), **changes}, path)


def flip_a_weight(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def bomb(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(1 << 24))


@pytest.mark.parametrize(
    "damage,cause",
    [
        (lambda path: path.unlink(), "no such file"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a file"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-500]), "truncated"),
        (lambda path: path.write_text("hello"), "not written by torch.save"),
        (lambda path: path.write_bytes(pickle.dumps(Touch(path.parent / "ran"))), "not written by"),
        (lambda path: torch.save(Touch(path.parent / "ran"), path), "could run code"),
        (lambda path: torch.save([1, 2], path), "neither a torchnorm agent"),
        (lambda path: torch.save(torch.nn.Linear(1, 1).state_dict(), path), "does not describe"),
        (lambda path: edited(path, torchnorm_format=3), "format version 3.*upgrade"),
        (lambda path: edited(path, system={}), "checksum"),
        (flip_a_weight, "damaged"),
        (bomb, "limits"),
    ],
)
def test_bad_files_get_one_line_that_names_the_cause(damage, cause, tmp_path):
    torchnorm.save(lively_agent(), tmp_path / "file")
    damage(tmp_path / "file")
    with pytest.raises(torchnorm.CheckpointError, match=cause) as caught:
        torchnorm.load(tmp_path / "file")
    assert "\n" not in str(caught.value)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("ending", ["full disk", "kill"])
def test_a_save_that_dies_half_way_leaves_the_previous_file_whole(ending, tmp_path):
    agent = lively_agent()
    torchnorm.save(agent, tmp_path / "file")
    code = """
import resource, signal, sys, torchnorm
agent = torchnorm.load(sys.argv[1])
agent.obs_norm.reset()
signal.signal(signal.SIGXFSZ, signal.SIG_DFL if sys.argv[2] == "kill" else signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
torchnorm.save(agent, sys.argv[1])
"""
    result = python("-B", "-c", code, tmp_path / "file", ending, check=False)
    if ending == "kill":
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert "Any earlier file there is unchanged" in result.stderr
        assert os.listdir(tmp_path) == ["file"]
    assert_same(snapshot(torchnorm.load(tmp_path / "file")), snapshot(agent))


def test_saving_through_a_link_keeps_the_link(tmp_path):
    (tmp_path / "latest").symlink_to(tmp_path / "file")
    torchnorm.save(lively_agent(), tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink() and (tmp_path / "file").is_file()
