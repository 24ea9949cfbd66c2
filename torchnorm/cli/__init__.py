"""The `torchnorm` command."""

from torchnorm.cli.commands import main

__all__ = ["main"]
