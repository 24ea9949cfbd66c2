import os
import pickle

import pytest

from torchnorm import CheckpointError
from torchnorm.importers import from_gymnasium, from_sb3


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("read", [from_sb3, from_gymnasium])
@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_that_names_a_callable_has_no_effect(read, protocol, tmp_path):
    (tmp_path / "file").write_bytes(pickle.dumps(Touch(tmp_path / "ran"), protocol))
    with pytest.raises(CheckpointError):
        read(tmp_path / "file")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content,cause",
    [
        (lambda: b"\x80\x04N" + b"\x85" * 1000 + b".", "levels of nesting"),
        (lambda: b"\x80\x04" + b"N0" * 300_000 + b"N.", "pickle operations"),
        (lambda: b"\x80\x04" + bytes(1 << 26), "64 MiB"),
        (lambda: b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little") + b".", "bytes"),
        (lambda: b"\x80\x04Nr\xff\xff\xff\xff.", "not a VecNormalize"),
        (lambda: b"\x80\x04}N" + b"q\x00h\x00\x86" * 90 + b"Ns.", "not a VecNormalize"),
    ],
)
def test_pickles_built_to_exhaust_the_reader_are_refused(content, cause, tmp_path):
    (tmp_path / "file").write_bytes(content())
    with pytest.raises(CheckpointError, match=cause):
        from_sb3(tmp_path / "file")
