"""Finds `torchnorm.kernels` in a clone where git wrote its link as a text file, as on Windows."""

import sys
from pathlib import Path

_package = Path(__file__).parent
if (_package / "kernels").is_file():
    sys.modules["torchnorm"].__path__.append(str(_package.parent))
