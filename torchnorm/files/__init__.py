"""Reading and writing: atomically, within limits, and never running a file's code."""

from torchnorm.files.atomic import replacing, resolved
from torchnorm.files.errors import CheckpointError, FilePath, blaming
from torchnorm.files.limits import open_for_reading, read_member, read_torch_zip

__all__ = [
    "CheckpointError",
    "FilePath",
    "blaming",
    "open_for_reading",
    "read_member",
    "read_torch_zip",
    "replacing",
    "resolved",
]
