import io
import pickle
import zipfile

import pytest
import safetensors.torch
import torch

from tests.support.processes import ROOT
from torchnorm.files.kinds import Kind, kind_of

STATE = {"weight": torch.ones(3)}


def other_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("notes.txt", "")


WRITERS = [
    (Kind.TORCH, lambda file: torch.save(STATE, file)),
    (Kind.PICKLE, lambda file: torch.save(STATE, file, _use_new_zipfile_serialization=False)),
    (Kind.PICKLE, lambda file: pickle.dump(1, file)),
    (Kind.TORCHSCRIPT, lambda file: torch.jit.save(torch.jit.script(torch.nn.Tanh()), file)),
    (Kind.SAFETENSORS, lambda file: file.write(safetensors.torch.save(STATE))),
    (Kind.SB3_MODEL, lambda f: f.write((ROOT / "tests/data/release_2/sb3_model.zip").read_bytes())),
    (Kind.OTHER_ZIP, other_zip),
    (Kind.UNKNOWN, lambda file: file.write(b"mean,std\n")),
]


@pytest.mark.parametrize("kind,write", WRITERS)
def test_a_file_is_known_by_its_content_and_a_cut_off_zip_is_refused(kind, write):
    write(file := io.BytesIO())
    assert (kind_of(file), file.tell()) == (kind, 0)
    if zipfile.is_zipfile(file):
        with pytest.raises(ValueError, match="truncated"):
            kind_of(io.BytesIO(file.getvalue()[:-30]))
